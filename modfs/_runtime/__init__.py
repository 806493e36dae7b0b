"""What all the file systems of a process share: one event loop, worker threads, buffers and HTTP connections.

The logic of modfs is written once, as coroutines. A coroutine can run in two places:

- On the private asyncio ``loop``. Its one thread makes every request, and alone changes the state that
  requests share, which therefore needs no locks.
- On any other thread, under ``tasks.wait``. There a coroutine never suspends: where it has to wait, it
  blocks. That is how local files, ``mem://`` and cache hits are served with no switch of threads.

Two functions lead from one place to the other. ``tasks.call`` runs a coroutine on the loop, and
``workers.run`` runs blocking code off it. Each is a plain call if we are in the right place already.

- ``mapping`` runs a coroutine over many items, ``sharing`` lets callers share one, and ``gates`` bound what
  each server may hold.
- ``http`` is the client that plugins use. Below it, ``transport`` keeps the connections and times the
  requests, and ``curl`` moves the bytes.
- ``collector`` keeps the program's finalizers off our threads, and ``forks`` starts a child afresh.
- ``link`` estimates a network's latency and bandwidth, for the code that decides what to prefetch or hedge.

Nothing here depends on a particular store or on the caches.
"""
