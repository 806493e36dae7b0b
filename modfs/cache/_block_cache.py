"""The block store behind a small interface of its own."""

from __future__ import annotations

import collections
import errno
import threading
import time
import weakref
from collections.abc import Callable, Hashable

from modfs import _forks
from modfs._stats import Counters
from modfs.cache._reads import read_blocks, slices
from modfs.cache._store import BlockStore

_PRUNE_SECONDS = 1.0


class BlockCache:
    """Caches blocks of files under one byte budget, least recently used first out.

    ``fetch(key, version, start, length)`` returns exactly those bytes of that version. Readers of one
    block share one fetch, adjacent misses are one fetch, and different blocks are fetched in parallel.
    A ``block_size`` or ``max_bytes`` of 0 turns the cache off. A file's blocks are dropped once the
    first is older than ``max_staleness``. A reader waits ``timeout`` seconds for another's fetch.
    """

    __module__ = "modfs.cache"

    def __init__(
        self,
        fetch: Callable[[Hashable, Hashable, int, int], bytes],
        *,
        block_size: int,
        max_bytes: int,
        max_staleness: float | None = None,
        timeout: float = 60.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if min(block_size, max_bytes, max_staleness or 0) < 0 or timeout <= 0:
            raise ValueError("block_size, max_bytes and max_staleness must be 0 or more, and timeout above 0")
        self._fetch, self._max_staleness, self._clock = fetch, max_staleness, clock
        self._store = BlockStore(block_size or 1, max_bytes if block_size else 0, Counters(), timeout)
        self._born: collections.OrderedDict[Hashable, tuple[float, Hashable]] = collections.OrderedDict()
        self._after_fork()
        _forks.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._pruner_running = False

    def read(self, key: Hashable, start: int, length: int, *, size: int, version: Hashable = None) -> bytes:
        """Reads from a file of ``size`` bytes. A new version or size drops the file's other blocks."""
        if min(start, length, size) < 0:
            raise ValueError(f"start, length and size must be 0 or more, not {start}, {length} and {size}")
        stop, store = min(start + length, size), self._store
        if start >= stop:
            return b""

        def fetch(first: int, end: int, room: object = None) -> tuple[bytes]:
            data = self._fetch(key, version, first, end - first)
            if len(data) != end - first:
                raise OSError(errno.EIO, f"asked for {end - first} bytes at {first}, got {len(data)}", key)
            store.counters.bytes_fetched += len(data)
            return (data,)

        if not store.budget:
            return fetch(start, stop)[0]
        self._prune()
        self._note_birth(key, version)
        # In a tuple, since the store takes a bare None to mean "keep nothing".
        file = store.attach(key, (version,), size)
        try:
            return b"".join(
                slices(read_blocks(store, file, start, stop, fetch), store.block_size, start, stop)
            )
        finally:
            store.release(file)

    def invalidate(self, key: Hashable) -> None:
        """Drops one file's blocks, including those on their way."""
        with self._lock:
            self._born.pop(key, None)
            self._store.invalidate(key)

    def clear(self) -> None:
        for key in self._store.keys():  # noqa: SIM118
            self.invalidate(key)

    def stats(self) -> dict[str, int]:
        """Counts blocks, except in the names that say bytes. ``cached_bytes`` includes those in flight."""
        self._prune()
        names = ("hits", "misses", "shared_fetches", "evictions", "bytes_fetched")
        counts = {name: getattr(self._store.counters, name) for name in names}
        return {**counts, "cached_bytes": self._store.used}

    def _note_birth(self, key: Hashable, version: Hashable) -> None:
        if self._max_staleness is None:
            return
        with self._lock:
            if key not in self._born or self._born[key][1] != version:
                self._born[key] = (self._clock(), version)
                self._born.move_to_end(key)
            if not self._pruner_running:
                self._pruner_running = True
                threading.Thread(target=_keep_pruning, args=(weakref.ref(self),), daemon=True).start()

    def _prune(self) -> None:
        if self._max_staleness is None:
            return
        with self._lock:
            while self._born:
                key, (born, _) = next(iter(self._born.items()))
                if self._clock() - born <= self._max_staleness:
                    return
                del self._born[key]
                self._store.invalidate(key)


def _keep_pruning(reference: weakref.ref[BlockCache]) -> None:
    """Gives back the memory of a cache that nobody is calling."""
    while (cache := reference()) is not None:
        cache._prune()
        del cache
        time.sleep(_PRUNE_SECONDS)
