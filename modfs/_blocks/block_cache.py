"""Offers the RAM tier to users as a stand-alone cache, with a small interface of its own."""

from __future__ import annotations

import collections
import errno
import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable

from modfs._blocks.ram import Extent, RamTier
from modfs._model.errors import duplicate
from modfs._model.tuning import TUNING
from modfs._runtime import forks, pool, threads
from modfs._runtime.counters import Counters


class _Handle:
    """Stands for one read in progress. The RAM tier keeps a file's entry while it has a handle."""


class BlockCache:
    """Caches blocks of files under one byte budget, least recently used first out.

    ``fetch(key, version, start, length)`` returns exactly those bytes of that version. Readers of one
    block share one fetch, adjacent misses are one fetch, and different blocks are fetched in parallel.
    A ``block_size`` or ``max_bytes`` of 0 turns the cache off. All of a file's blocks are dropped
    ``max_staleness`` seconds after the file was first read. A reader waits up to ``timeout`` seconds for
    another reader's fetch.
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
        self._ram = RamTier(block_size or 1, max_bytes if block_size else 0, Counters())
        self._timeout = timeout
        self._first_reads: collections.OrderedDict[Hashable, tuple[float, Hashable]] = (
            collections.OrderedDict()
        )
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._lock = threads.new_lock()
        self._pruner_running = False

    def read(self, key: Hashable, start: int, length: int, *, size: int, version: Hashable = None) -> bytes:
        """Reads from a file of ``size`` bytes. A new version or size drops the file's other blocks."""
        if min(start, length, size) < 0:
            raise ValueError(f"start, length and size must be 0 or more, not {start}, {length} and {size}")
        stop, ram, step = min(start + length, size), self._ram, self._ram.block_size
        if start >= stop:
            return b""
        if not ram.budget:
            return self._fetched(key, version, start, stop)
        self._prune()
        self._note_first_read(key, version)
        handle = _Handle()
        # The version is wrapped in a tuple, since the tier keeps nothing after a read whose version is None.
        file = ram.attach(key, (version,), size, handle)
        pieces = []
        keep = stop - start <= ram.budget
        ram.tidy()
        try:
            while start < stop:
                tasks: list[pool.Task[None]] = []
                # The range is widened to whole blocks. Adding ``-stop % step`` rounds ``stop`` up.
                blocks = range(start - start % step, min(size, stop + -stop % step))
                extents = ram.claim(file, blocks, step, functools.partial(self._prepare, tasks), keep=keep)
                for task in tasks[1:]:
                    pool.start(task)
                # The first fetch runs on the caller's thread, so a read with only one needs no worker.
                for task in tasks[:1]:
                    task.run()
                for extent in extents:
                    if (data := self._wait_for_block(extent, tasks)) is None:
                        break
                    pieces.append(data[max(0, start - extent.start) : stop - extent.start])
                    start = extent.stop
            return b"".join(pieces)
        finally:
            ram.release(file, handle)

    def _fetched(self, key: Hashable, version: Hashable, start: int, stop: int) -> bytes:
        data = self._fetch(key, version, start, stop - start)
        if len(data) != stop - start:
            raise OSError(errno.EIO, f"asked for {stop - start} bytes at {start}, got {len(data)}", key)
        self._ram.counters.bytes_fetched += len(data)
        return data

    def _prepare(self, tasks: list[pool.Task[None]], blocks: list[Extent]) -> None:
        """Gives adjacent blocks one shared fetch. Each stays an extent, so that it can be evicted alone."""
        run: list[Extent] = []
        for block in blocks:
            if not run or run[-1].stop != block.start or block.start - run[0].start >= TUNING.request_bytes:
                # The task holds this list, so it also gets the blocks that are appended before it starts.
                run = []
                tasks.append(pool.Task(self._land, run, is_shared=True))
            run.append(block)
            block.task = tasks[-1]

    def _land(self, run: list[Extent]) -> None:
        file, start = run[0].file, run[0].start
        try:
            data = self._fetched(file.key, file.version[0], start, run[-1].stop)  # type: ignore[index]
            for block in run:
                self._ram.land(block, bytes(data[block.start - start : block.stop - start]))
        finally:
            self._ram.give_up(run)

    def _wait_for_block(self, block: Extent, mine: list[pool.Task[None]]) -> memoryview | None:
        """Returns None if the block has to be claimed again."""
        if (task := block.task) is not None:
            if task in mine:
                task.result()
            elif not task.wait(self._timeout):
                self._ram.give_up([block])
                raise TimeoutError(errno.ETIMEDOUT, f"a fetch made no progress for {self._timeout:g} s")
            elif isinstance(task.error, Exception):
                raise duplicate(task.error)
        return block.data

    def invalidate(self, key: Hashable) -> None:
        """Drops one file's blocks, including those on their way."""
        with self._lock:
            self._first_reads.pop(key, None)
            self._ram.invalidate(key)

    def clear(self) -> None:
        for key in list(self._ram.files):
            self.invalidate(key)

    def stats(self) -> dict[str, int]:
        """Returns counts of blocks and of bytes. ``cached_bytes`` includes the bytes being fetched."""
        self._prune()
        names = ("hits", "misses", "shared_fetches", "evictions", "bytes_fetched")
        counts = {name: getattr(self._ram.counters, name) for name in names}
        return {**counts, "cached_bytes": self._ram.cached_bytes()}

    def _note_first_read(self, key: Hashable, version: Hashable) -> None:
        if self._max_staleness is None:
            return
        with self._lock:
            if key not in self._first_reads or self._first_reads[key][1] != version:
                self._first_reads[key] = (self._clock(), version)
                self._first_reads.move_to_end(key)
            if not self._pruner_running:
                self._pruner_running = True
                threading.Thread(target=_keep_pruning, args=(weakref.ref(self),), daemon=True).start()

    def _prune(self) -> None:
        if self._max_staleness is None:
            return
        with self._lock:
            while self._first_reads:
                key, (read_at, _) = next(iter(self._first_reads.items()))
                if self._clock() - read_at <= self._max_staleness:
                    return
                del self._first_reads[key]
                self._ram.invalidate(key)


def _keep_pruning(reference: weakref.ref[BlockCache]) -> None:
    """Gives back the memory of a cache that nobody is calling."""
    while (cache := reference()) is not None:
        cache._prune()
        # The thread must not keep the cache alive while it sleeps.
        del cache
        time.sleep(1)
