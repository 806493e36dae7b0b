"""What all the file systems of a process share: worker threads, buffers and HTTP connections.

modfs has to be fast beside busy Python threads, and safe where a program forks, handles signals or runs an
event loop. This package deals with those things once, so that the rest of the code can be written as plain
blocking functions.

- ``pool`` runs functions on worker threads, and ``mapping`` runs one over many items.
- ``http`` is the client that plugins use. Below it, ``throttle`` limits the requests to a busy server,
  ``transport`` keeps and watches the connections, and ``curl`` moves the bytes without holding the GIL.
- ``link`` estimates a network's latency and bandwidth, for the code that decides what to prefetch or hedge.

Nothing here depends on a particular store or on the caches. ``http`` does know how to read a range of a file,
and ``counters`` holds the counts that the caches report.
"""
