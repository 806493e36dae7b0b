"""Offers the RAM tier to users as a stand-alone cache, with a small interface of its own."""

from __future__ import annotations

import collections
import errno
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Hashable

from modfs._blocks.ram import Extent, RamTier, slices
from modfs._model.spans import aligned
from modfs._model.tuning import TUNING
from modfs._runtime import forks, gates, loop, tasks, workers
from modfs._runtime.counters import Counters
from modfs._runtime.tasks import Task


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
        self._threads = gates.Gate(gates.threads, TUNING.workers_per_server)
        self._pruned_in: int | None = (
            None  # This is the process, by its generation, that has a pruning timer.
        )

    def read(self, key: Hashable, start: int, length: int, *, size: int, version: Hashable = None) -> bytes:
        """Reads from a file of ``size`` bytes. A new version or size drops the file's other blocks."""
        if min(start, length, size) < 0:
            raise ValueError(f"start, length and size must be 0 or more, not {start}, {length} and {size}")
        stop, ram = min(start + length, size), self._ram
        if start >= stop:
            return b""
        if not ram.budget:
            return self._fetched(key, version, start, stop)
        # The version is wrapped in a tuple, since the tier keeps nothing after a read whose version is None.
        file = ram.files.get(key)
        is_current = file is not None and (file.version, file.size) == ((version,), size)
        if file and is_current and not self._is_stale(key) and (blocks := file.ready(start, stop)):
            ram.counters.hits += len(blocks)
            for block in blocks:
                ram.touch(block)
        else:
            blocks = tasks.wait(tasks.call(self._miss, key, version, size, start, stop))
        return b"".join(slices(blocks, start, stop)[0])

    async def _miss(self, key: Hashable, version: Hashable, size: int, start: int, stop: int) -> list[Extent]:
        ram, step, handle, found = self._ram, self._ram.block_size, _Handle(), list[Extent]()
        self._prune()
        self._note_first_read(key, version)
        file, keep = ram.attach(key, (version,), size, handle), stop - start <= ram.budget
        try:
            while start < stop:
                mine: list[Task[None]] = []
                wanted, prepare = aligned(start, stop, step, size), functools.partial(self._prepare, mine)
                for block in ram.claim(file, wanted, step, prepare, keep=keep):
                    if (task := block.task) and task in mine:
                        await task.wait()
                        task.result()
                    elif task and not await task.wait(self._timeout):
                        ram.give_up([block])
                        raise TimeoutError(
                            errno.ETIMEDOUT, f"a fetch made no progress for {self._timeout:g} s"
                        )
                    if not await ram.wait(block):
                        break
                    found.append(block)
                    start = block.stop
            return found
        finally:
            ram.release(file, handle)

    def _fetched(self, key: Hashable, version: Hashable, start: int, stop: int) -> bytes:
        data = self._fetch(key, version, start, stop - start)
        if len(data) != stop - start:
            raise OSError(errno.EIO, f"asked for {stop - start} bytes at {start}, got {len(data)}", key)
        self._ram.counters.bytes_fetched += len(data)
        return data

    def _prepare(self, started: list[Task[None]], blocks: list[Extent]) -> None:
        """Gives adjacent blocks one shared fetch. Each stays an extent, so that it can be evicted alone."""
        run: list[Extent] = []
        for block in blocks:
            if not run or run[-1].stop != block.start or block.start - run[0].start >= TUNING.request_bytes:
                # The task holds this list, so it also gets the blocks that are appended before it begins.
                run = []
                started.append(Task(self._land, run).start())
            run.append(block)
            block.task = started[-1]

    async def _land(self, run: list[Extent]) -> None:
        file, start = run[0].file, run[0].start
        try:
            version = file.version[0]  # type: ignore[index]
            data = await workers.run(self._threads, self._fetched, file.key, version, start, run[-1].stop)
            for block in run:
                self._ram.land(block, bytes(data[block.start - start : block.stop - start]))
        finally:
            self._ram.give_up(run)

    def invalidate(self, key: Hashable) -> None:
        """Drops one file's blocks, including those on their way."""
        tasks.do(self._drop, [key])

    def clear(self) -> None:
        tasks.do(self._drop, list(self._ram.files))

    def _drop(self, keys: list[Hashable]) -> None:
        for key in keys:
            self._first_reads.pop(key, None)
            self._ram.invalidate(key)

    def stats(self) -> dict[str, int]:
        """Returns counts of blocks and of bytes. ``cached_bytes`` includes the bytes being fetched."""
        tasks.do(self._prune)
        names = ("hits", "misses", "shared_fetches", "evictions", "bytes_fetched")
        return {**{name: getattr(self._ram.counters, name) for name in names}, "cached_bytes": self._ram.used}

    def _note_first_read(self, key: Hashable, version: Hashable) -> None:
        if self._max_staleness is None:
            return
        if key not in self._first_reads or self._first_reads[key][1] != version:
            self._first_reads[key] = (self._clock(), version)
            self._first_reads.move_to_end(key)
        if self._pruned_in != forks.generation:
            self._pruned_in = forks.generation
            _keep_pruning(weakref.ref(self))

    def _is_stale(self, key: Hashable) -> bool:
        first_read = self._first_reads.get(key)
        return first_read is not None and self._clock() - first_read[0] > (self._max_staleness or 0)

    def _prune(self) -> None:
        self._drop(list(itertools.takewhile(self._is_stale, self._first_reads)))


def _keep_pruning(reference: weakref.ref[BlockCache]) -> None:
    """Gives back the memory of a cache that nobody is calling."""
    if cache := reference():
        cache._prune()
        loop.get().call_later(1, _keep_pruning, reference)
