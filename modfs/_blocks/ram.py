"""The RAM tier: the budget, the LRU order, and one fetch for all who want the same bytes.

An *extent* is the run of a file's bytes that one request brings. It is *claimed* before it is fetched,
which reserves its memory and makes later readers wait for it. The extent *lands* when its bytes arrive. An
extent that the budget cannot hold belongs to the read that needs it, and never enters the cache.

Only the loop changes the tier, so it has no lock. But a hit must not cost a switch of threads. So any thread
may use ``attach``, ``release``, ``find``, ``ready`` and ``touch``, whose every step is atomic.
Any thread may also ``survey`` a file. If the loop changes the file just then, an extent may be taken for a
gap, which costs at most a request.
"""

from __future__ import annotations

import bisect
import collections
import functools
import operator
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from typing import Any

from modfs._model.errors import duplicate
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._runtime import forks, loop, memory, tasks
from modfs._runtime.counters import Counters
from modfs._runtime.gates import Priority
from modfs._runtime.tasks import Task

# A Fill puts a file's bytes, from an offset on, into the buffer given. Each tier below RAM provides one, and
# so does the store itself.
Fill = Callable[[int, memoryview], Awaitable[object]]
_START = operator.attrgetter("start")
_GRAIN = 12  # ``Extent.unread`` has a bit for each ``1 << _GRAIN`` bytes, which is 4 KiB.


class CachedFile:
    """One version of one file."""

    __slots__ = ("cached", "extents", "handles", "is_read_once", "key", "policy", "size", "version")

    def __init__(self, key: Hashable, version: Hashable, size: int) -> None:
        self.key, self.version, self.size = key, version, size
        self.extents: list[Extent] = []  # These are in order of offset, and include those in flight.
        self.cached = 0  # This is the total size of the extents.
        self.handles: set[weakref.ref[Any]] = set()
        # This is set while the file is scanned in turn with others, and they do not all fit in the budget.
        self.is_read_once = False
        # The prefetch policy keeps its state here, so that the state lives as long as the extents.
        self.policy: Any = None

    def find(self, position: int) -> Extent | None:
        try:
            extent = self.extents[bisect.bisect_right(self.extents, position, key=_START) - 1]
        except IndexError:
            # The list is empty, or the loop has just changed it.
            return None
        return extent if extent.start <= position < extent.stop else None

    def ready(self, start: int, stop: int) -> list[Extent] | None:
        """Returns the extents of a range if they have all arrived."""
        found = []
        while start < stop:
            if (extent := self.find(start)) is None or extent.data is None:
                return None
            found.append(extent)
            start = extent.stop
        return found

    def first_gap(self, start: int, stop: int) -> range | None:
        """Returns the first part of a range that is neither here nor on its way."""
        for part in self.survey(start, stop):
            if isinstance(part, range):
                return part
        return None

    def survey(self, start: int, stop: int) -> Iterator[Extent | range]:
        """Yields the extents of a range and the gaps between them, in order."""
        for extent in self._around(start, stop):
            if extent.stop > start and extent.start < stop:
                if extent.start > start:
                    yield range(start, extent.start)
                yield extent
                start = extent.stop
        if start < stop:
            yield range(start, stop)

    def _around(self, start: int, stop: int) -> list[Extent]:
        while True:
            try:
                first = max(0, bisect.bisect_right(self.extents, start, key=_START) - 1)
                return self.extents[first : bisect.bisect_left(self.extents, stop, key=_START)]
            except IndexError:  # Without the GIL, the loop can shorten the list during a search.
                continue


class Extent:
    __slots__ = ("data", "file", "is_listed", "is_prefetch", "start", "stop", "task", "unread", "waiters")

    def __init__(self, file: CachedFile, start: int, stop: int, is_prefetch: bool) -> None:
        self.file, self.start, self.stop, self.is_prefetch = file, start, stop, is_prefetch
        #: This is the object that holds the bytes, which may have room to spare. See ``view``.
        self.data: Any = None
        self.task: Task[None] | None = None
        self.waiters = 0
        # This is true while the extent is in its file's ``extents``.
        self.is_listed = False
        # Each 4 KiB has a bit, which is set until it is read. ``(2 << n) - 1`` sets the bits 0 to n.
        self.unread = (2 << ((stop - start - 1) >> _GRAIN)) - 1

    def view(self, start: int, stop: int) -> memoryview:
        """Returns some of the bytes. Offsets are within the extent.

        Each reader makes a view of its own. Without the GIL, threads that slice one memoryview can corrupt
        its count of users, and Python then frees the bytes too early.
        """
        return memoryview(self.data).cast("B")[start : min(stop, self.stop - self.start)]

    def mark_read(self, start: int, stop: int) -> bool:
        """Says whether any of these bytes are read for the first time. Offsets are within the extent."""
        newly_read = self.unread & ((2 << ((stop - 1) >> _GRAIN)) - (1 << (start >> _GRAIN)))
        self.unread &= ~newly_read
        return newly_read != 0

    def read_spans(self) -> Iterator[range]:
        read = ~self.unread & ((2 << ((self.stop - self.start - 1) >> _GRAIN)) - 1)
        # The binary digits are reversed so that digit n is bit n. Each run of ones is then a span.
        for run in re.finditer("1+", f"{read:b}"[::-1]):
            yield range(
                self.start + (run.start() << _GRAIN), min(self.stop, self.start + (run.end() << _GRAIN))
            )

    @property
    def wasted(self) -> int:
        is_waste = self.is_prefetch and self.data is not None
        return min(self.unread.bit_count() << _GRAIN, self.stop - self.start) if is_waste else 0


class RamTier:
    def __init__(self, block_size: int, budget: int, counters: Counters) -> None:
        self.block_size, self.budget, self.counters = block_size, budget, counters
        self._most_extents = max(1024, budget // min(block_size, TUNING.entry_bytes))
        self.handles: set[weakref.ref[Any]] = set()
        self.used = 0
        self.files: dict[Hashable, CachedFile] = {}
        # Readers reorder this from their own threads, so nothing may iterate over it.
        self._lru: collections.OrderedDict[Extent, None] = collections.OrderedDict()
        self.in_flight: set[Extent] = set()
        forks.watch(self)

    def _after_fork(self) -> None:
        self.give_up(list(self.in_flight))

    def blocks(self, start: int, stop: int) -> int:
        return (stop - 1) // self.block_size - start // self.block_size + 1

    # Files

    def entry(self, key: Hashable, version: Hashable, size: int) -> CachedFile:
        """Returns the entry for this version of a file, and drops the extents of any other version."""
        file = self.files.get(key) or self.files.setdefault(key, CachedFile(key, version, size))
        if file.version != version or file.size != size:
            old, file = file, CachedFile(key, version, size)
            self.files[key] = file
            loop.soon(self._tidy, old)
        return file

    def entry_unless_other(self, key: Hashable, version: Hashable, size: int) -> CachedFile | None:
        """Returns None if another version is cached. This suits a caller who cannot tell which is newer."""
        file = self.files.get(key) or self.files.setdefault(key, CachedFile(key, version, size))
        return file if (file.version, file.size) == (version, size) else None

    def attach(self, key: Hashable, version: Hashable, size: int, handle: object) -> CachedFile:
        """Returns the file's entry, and keeps it until ``release`` is called with the same handle."""
        file = self.entry(key, version, size)
        for handles in (file.handles, self.handles):
            handles.add(weakref.ref(handle, handles.discard))
        return file

    def release(self, file: CachedFile, handle: object) -> None:
        file.handles.discard(reference := weakref.ref(handle))
        self.handles.discard(reference)
        if self._is_orphan(file) or (not file.handles and not file.extents):
            loop.soon(self._tidy, file)

    def _is_orphan(self, file: CachedFile) -> bool:
        """Says whether the entry is of no use to later readers.

        They cannot find one that has been replaced or invalidated, and cannot revalidate one with no version.
        """
        return self.files.get(file.key) is not file or (file.version is None and not file.handles)

    def cached_bytes(self) -> int:
        # The loop may have yet to drop what a reader has just released.
        return tasks.do(lambda: self.used) if self.used else 0

    def unread_prefetch_bytes(self) -> int:
        """Counts the prefetched bytes that lie unread in files which nobody has open."""
        return sum(
            e.wasted for file in self.files.copy().values() if not file.handles for e in file.extents.copy()
        )

    def _tidy(self, file: CachedFile) -> None:
        if self._is_orphan(file):
            self._drop(file.extents.copy())
        self._forget_if_unused(file)

    def _forget_if_unused(self, file: CachedFile) -> None:
        if not file.extents and not file.handles and self.files.get(file.key) is file:
            self.files.pop(file.key, None)

    def invalidate(self, key: Hashable) -> None:
        if (file := self.files.pop(key, None)) is not None:
            self.drop(file, 0, file.size)

    def drop(self, file: CachedFile, start: int, stop: int, *, prefetched_only: bool = False) -> None:
        inside = (e for e in file.survey(start, stop) if isinstance(e, Extent) and e.stop <= stop)
        self._drop([e for e in inside if not prefetched_only or (e.is_prefetch and e.data is not None)])

    def _drop(self, extents: Iterable[Extent]) -> None:
        for extent in extents:
            if extent.is_listed:
                file, extent.is_listed = extent.file, False
                del file.extents[bisect.bisect_left(file.extents, extent.start, key=_START)]
                file.cached -= extent.stop - extent.start
                self._forget_if_unused(file)
            # The values in ``_lru`` are all None, so ``pop`` returns None only if the extent was there. An
            # extent in flight is not in ``_lru``, and it keeps its reservation until it lands.
            if self._lru.pop(extent, True) is None:
                self.counters.wasted_prefetch_bytes += extent.wasted
                self.used -= extent.stop - extent.start

    # Extents

    def touch(self, extent: Extent) -> None:
        """Notes a use. An extent that a scan has finished with is evicted first, and not last.

        Otherwise scans that take turns would evict each other's prefetched bytes before those were read.
        """
        is_finished = extent.file.is_read_once and not extent.unread
        # Using ``contextlib.suppress`` would double the cost of a hit.
        try:  # noqa: SIM105
            self._lru.move_to_end(extent, last=not is_finished)
        except KeyError:
            # The extent is in flight or has just been evicted. Its bytes are valid in either case.
            pass

    def _reserve(self, extent: Extent) -> bool:
        file, size = extent.file, extent.stop - extent.start
        if size > self.budget:
            return False
        # The extent is listed before any eviction, which would forget a file that has no extents left.
        bisect.insort(file.extents, extent, key=_START)
        file.cached, extent.is_listed = file.cached + size, True
        while self._lru and (self.used + size > self.budget or len(self._lru) >= self._most_extents):
            # Iterating over ``_lru`` is unsafe while readers reorder it, so we find the oldest extent with
            # ``popitem``. We put it back because ``_drop`` frees an extent's memory only if it is in
            # ``_lru``.
            self._lru[oldest := self._lru.popitem(last=False)[0]] = None
            self._drop([oldest])
            self.counters.evictions += self.blocks(oldest.start, oldest.stop)
        if self.used + size > self.budget:
            self._drop([extent])
            return False
        self.used += size
        return True

    def claim(
        self,
        file: CachedFile,
        wanted: range,
        longest: int,
        prepare: Callable[[list[Extent]], object],
        *,
        is_prefetch: bool = False,
        keep: bool = True,
    ) -> list[Extent]:
        """Returns the extents of a range, with new ones of at most ``longest`` bytes in its gaps.

        ``prepare`` gives the new ones their tasks. A prefetch is left out when there is no room for it.
        """
        extents, new = list[Extent](), list[Extent]()
        parts = list(file.survey(wanted.start, wanted.stop))
        # Existing extents are touched first, so that the claims below do not evict what this read needs.
        for part in parts:
            if isinstance(part, Extent) and not is_prefetch:
                self.touch(part)
                count = self.blocks(max(part.start, wanted.start), min(part.stop, wanted.stop))
                if part.data is None:
                    self.counters.shared_fetches += count
                else:
                    self.counters.hits += count
        for part in parts:
            if isinstance(part, Extent):
                extents.append(part)
                continue
            for start in part[::longest]:
                extent = Extent(file, start, min(start + longest, part.stop), is_prefetch)
                if keep and self._reserve(extent):
                    self.in_flight.add(extent)
                if extent.is_listed or not is_prefetch:
                    if not is_prefetch:
                        self.counters.misses += self.blocks(start, extent.stop)
                    new.append(extent)
                    extents.append(extent)
        prepare(new)
        self._forget_if_unused(file)
        return extents

    def land(self, extent: Extent, data: object) -> None:
        extent.data, extent.task = data, None
        if extent in self.in_flight:
            self.in_flight.remove(extent)
            self._lru[extent] = None
            if not extent.is_listed:  # It was dropped in flight, and its reservation can now be freed.
                self._drop([extent])

    def give_up(self, extents: Iterable[Extent]) -> None:
        """Frees the claims that have not landed."""
        for extent in extents:
            if extent in self.in_flight:
                self.in_flight.remove(extent)
                self.used -= extent.stop - extent.start
                self._drop([extent])

    def seed(self, file: CachedFile, start: int, data: bytes) -> None:
        """Keeps bytes that came with the file's metadata."""
        stop = start + len(data)
        for gap in list(file.survey(start, stop)) if file.extents else [range(start, stop)]:
            if not isinstance(gap, range):
                continue
            extent = Extent(file, gap.start, gap.stop, False)
            if self._reserve(extent):
                extent.data = data[gap.start - start : gap.stop - start]
                self._lru[extent] = None
                self.counters.misses += self.blocks(gap.start, gap.stop)
        if not file.extents:
            self._forget_if_unused(file)

    def fetch_with(self, fill: Fill) -> Callable[[list[Extent]], None]:
        """Returns a ``prepare`` for ``claim`` that starts a task for each extent."""

        def prepare(extents: list[Extent]) -> None:
            for extent in extents:
                priority = Priority.PREFETCH if extent.is_prefetch else Priority.URGENT
                extent.task = Task(self._fetch, extent, fill).start(priority)
                extent.task.when_done(functools.partial(self.give_up, [extent]))

        return prepare

    async def _fetch(self, extent: Extent, fill: Fill) -> None:
        await fill(extent.start, data := memory.allocate(extent.stop - extent.start))
        self.land(extent, data.obj)

    async def wait(self, extent: Extent) -> bool:
        """Says whether the extent has arrived. If not, it has to be claimed again."""
        if (task := extent.task) is not None:
            began = time.monotonic()
            extent.waiters += 1
            try:
                await task.wait()
            finally:
                extent.waiters -= 1
            self.counters.add_wait(began)
            # The error of a prefetch is not passed on, because the reader's own request may still succeed.
            if isinstance(task.error, Exception) and not extent.is_prefetch:
                raise duplicate(task.error)
        return extent.data is not None


def slices(extents: list[Extent], start: int, stop: int) -> tuple[list[Buffer], bool]:
    """Cuts a range out of its extents. Also says whether any of the bytes are read for the first time."""
    pieces, is_first_read = list[Buffer](), False
    for extent in extents:
        assert extent.data is not None
        first, end = max(0, start - extent.start), min(stop, extent.stop) - extent.start
        if first < end:
            pieces.append(extent.view(first, end))
            is_first_read |= extent.unread != 0 and extent.mark_read(first, end)
            # An extent that was evicted meanwhile may overlap the next one, so we skip what is already
            # covered.
            start = extent.start + end
    return pieces, is_first_read
