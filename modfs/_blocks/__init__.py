"""The caches of file contents: a tier in RAM, and an optional one on disk that processes share.

Both tiers keep bytes under a file's *version*. So they can never mix two versions, and they never have to
decide whether something is stale. Finding out which version is current is the job of ``_store``.

Both also make sure that bytes are fetched only once, however many readers want them at the same time. The
first reader *claims* the range, and the others wait for it.

- ``ram`` has the budget and the LRU order, and ``prefetch_queue`` fills it ahead of the readers.
- ``disk`` is the disk tier, with its files, its folder and its eviction in the modules beside it.
- ``block_cache`` offers the RAM tier to users as a class of its own.
"""
