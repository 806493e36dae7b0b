"""Blocks in RAM: the budget, the LRU order, and one fetch for all who wait on a block.

A block is *claimed* before it is fetched, which reserves its memory and makes later readers wait for
it. A Flight fetches a run of claimed blocks. A block that the budget cannot hold is *detached*: it
belongs to the read that needs it and never enters the cache.
"""

from __future__ import annotations

import collections
import errno
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from modfs import _forks
from modfs._errors import duplicate
from modfs._ops import Buffer
from modfs._settings import MIB
from modfs._stats import Counters
from modfs.cache._arena import Run, allocate

# Gives the memory where the next bytes belong. A fetch that receives into it saves a copy.
Room = Callable[[], memoryview]
Fetch = Callable[[int, int, Room | None], Iterable[Buffer]]

MAX_REQUEST = 4 * MIB
_BYTES_PER_ENTRY = 2048  # bounds the bookkeeping for a multitude of tiny files
_NO_RUN = Run(memoryview(b""), [], 0)


class CachedFile:
    """One version of one file."""

    __slots__ = ("advice", "blocks", "handles", "key", "size", "version")

    def __init__(self, key: Hashable, version: Hashable, size: int) -> None:
        self.key, self.version, self.size = key, version, size
        self.blocks: dict[int, Block] = {}
        self.handles = 0
        self.advice: Any = None  # the read-ahead policy's notes, which live as long as the blocks


class Block:
    __slots__ = ("address", "data", "file", "flight", "index", "reserved", "speculative", "unread")

    def __init__(self, file: CachedFile, index: int, flight: Flight | None, speculative: bool) -> None:
        self.file, self.index, self.flight, self.speculative = file, index, flight, speculative
        self.data: memoryview | None = None
        self.reserved = self.address = 0
        self.unread = True


class Piece(Block):
    """Less than a block, from anywhere in a file."""

    __slots__ = ("start",)
    start: int


class Flight:
    """One request for a run of adjacent blocks."""

    __slots__ = ("arrived", "blocks", "done", "error", "fetch", "heard", "size", "waiters")

    def __init__(self, fetch: Fetch, lock: threading.Lock) -> None:
        self.fetch = fetch
        self.blocks: list[Block] = []
        self.size = 0
        self.arrived = threading.Condition(lock)
        self.waiters = 0
        self.heard = 0
        self.done = False
        self.error: Exception | None = None


class BlockStore:
    def __init__(self, block_size: int, budget: int, counters: Counters, patience: float) -> None:
        self.block_size, self.budget, self.counters = block_size, budget, counters
        self.patience = patience
        self._max_blocks = max(1024, budget // min(block_size, _BYTES_PER_ENTRY))
        self._lock = threading.Lock()
        self.handles = 0
        self._empty()
        _forks.watch(self)

    def _empty(self) -> None:
        self.used = 0
        # Readers reorder this without the lock, so nothing may iterate over it.
        self.lru: collections.OrderedDict[Block, None] = collections.OrderedDict()
        self._files: dict[Hashable, CachedFile] = {}
        self._flights: set[Flight] = set()
        self._released: collections.deque[CachedFile] = collections.deque()

    def _after_fork(self) -> None:
        torn, self._lock = self._lock.locked(), threading.Lock()
        for flight in list(self._flights):
            flight.waiters = 0
            self._finish(flight)
        if torn:  # another thread was half way through a change, so trust no count
            for file in {*self._files.values(), *(block.file for block in self.lru)}:
                file.blocks.clear()
            self._empty()

    # Files

    def attach(self, key: Hashable, version: Hashable, size: int) -> CachedFile:
        """Returns the file's entry, to be released. Another version's blocks are dropped."""
        with self._lock:
            self._collect_released()
            file = self._files.get(key)
            if file is None or file.version != version or file.size != size:
                if file is not None:
                    self._drop(file, list(file.blocks))
                file = self._files[key] = CachedFile(key, version, size)
            file.handles += 1
            self.handles += 1
            return file

    def release(self, file: CachedFile) -> None:
        # A finalizer may call this in a thread that holds the lock, so never wait for it.
        self._released.append(file)
        if self._lock.acquire(blocking=False):
            try:
                self._collect_released()
            finally:
                self._lock.release()

    def _collect_released(self) -> None:
        while self._released:
            file = self._released.popleft()
            file.handles -= 1
            self.handles -= 1
            # No later handle could trust, or find, these blocks.
            if not file.handles and (file.version is None or self._files.get(file.key) is not file):
                self._drop(file, list(file.blocks))
            self._forget_if_unused(file)

    def _forget_if_unused(self, file: CachedFile) -> None:
        if not file.blocks and not file.handles and self._files.get(file.key) is file:
            del self._files[file.key]

    def invalidate(self, key: Hashable) -> None:
        with self._lock:
            if (file := self._files.pop(key, None)) is not None:
                self._drop(file, list(file.blocks))

    def keys(self) -> list[Hashable]:
        with self._lock:
            return list(self._files)

    def drop(self, file: CachedFile, indexes: Iterable[int], *, speculative_only: bool = False) -> None:
        with self._lock:
            if speculative_only:
                indexes = [i for i in indexes if (b := file.blocks.get(i)) and b.speculative and b.data]
            self._drop(file, indexes)

    def _drop(self, file: CachedFile, indexes: Iterable[int]) -> None:
        for index in indexes:
            block = file.blocks.pop(index, None)
            # A block in flight keeps its reservation until it lands.
            if block is not None and self.lru.pop(block, True) is None:
                self._free(block)

    def _free(self, block: Block) -> None:
        if block.unread and block.speculative and block.data:
            self.counters.wasted_prefetch_bytes += block.reserved
        self.used -= block.reserved
        block.reserved = 0

    def _reserve(self, block: Block, size: int) -> bool:
        while self.lru and (self.used + size > self.budget or len(self.lru) >= self._max_blocks):
            oldest = self.lru.popitem(last=False)[0]
            oldest.file.blocks.pop(oldest.index, None)
            self._free(oldest)
            self._forget_if_unused(oldest.file)
            self.counters.evictions += 1
        if self.used + size > self.budget:
            return False
        self.used += size
        block.reserved = size
        block.file.blocks[block.index] = block
        return True

    def seed(self, file: CachedFile, start: int, data: bytes) -> None:
        """Keeps bytes that came with the file's metadata. ``start`` lies on a block boundary."""
        view, step = memoryview(data), self.block_size
        with self._lock:
            for at in range(0, len(view), step):
                piece, block = view[at : at + step], Block(file, (start + at) // step, None, False)
                complete = len(piece) == min(step, file.size - start - at) <= self.budget
                if complete and block.index not in file.blocks and self._reserve(block, len(piece)):
                    block.data = view if len(piece) == len(data) else allocate(len(piece), step).slots[0]
                    if block.data is not view:
                        block.data[:] = piece
                    self.lru[block] = None
                    self.counters.misses += 1

    def keep_piece(self, file: CachedFile, start: int, data: memoryview) -> None:
        piece = Piece(file, ~(start // self.block_size), None, False)
        piece.start, piece.data = start, data
        with self._lock:
            self.counters.misses += 1
            if piece.index not in file.blocks and self._reserve(piece, len(data)):
                self.lru[piece] = None

    # Fetching

    def claim(
        self,
        file: CachedFile,
        indexes: range,
        fetch: Fetch,
        flights: list[Flight],
        *,
        needed: int,
        run: int,
        keep: bool = True,
    ) -> list[Block]:
        """Returns the blocks, and adds to ``flights`` those that the caller must now run.

        Blocks from ``needed`` on are a guess, and are left out when there is no room for them. A
        flight has at most ``run`` blocks.
        """
        blocks: list[Block] = []
        flight, counters, step = None, self.counters, self.block_size
        with self._lock:
            for index in range(indexes.start, min(needed, indexes.stop)):
                # First, so that the claims below do not evict what this same read needs.
                if (block := file.blocks.get(index)) is not None and block in self.lru:
                    self.lru.move_to_end(block)
            for index in indexes:
                guess = index >= needed
                if (block := file.blocks.get(index)) is not None:
                    flight = None
                    if not guess and block.data is None:
                        counters.shared_fetches += 1
                    elif not guess and (block.speculative or not block.unread):
                        counters.hits += 1
                else:
                    block = Block(file, index, None, guess)
                    size = min(step, file.size - index * step)
                    if flight is None or len(flight.blocks) >= run:
                        flight = Flight(fetch, self._lock)
                    if not (keep and size <= self.budget and self._reserve(block, size)) and guess:
                        break
                    if not flight.blocks:
                        flights.append(flight)
                        self._flights.add(flight)
                    flight.blocks.append(block)
                    flight.size += size
                    block.flight = flight
                    counters.misses += not guess
                if not guess:
                    blocks.append(block)
        return blocks

    def run(self, flight: Flight) -> None:
        """Fetches the flight's blocks and lands each as it arrives. A failure goes to the waiters."""
        try:
            self._receive(flight)
        except Exception as error:
            flight.error = error
        finally:
            self.abandon([flight])

    def _receive(self, flight: Flight) -> None:
        blocks, step = flight.blocks, self.block_size
        if flight.done:
            return
        start, left = blocks[0].index * step, flight.size
        run, filled, full, landed = _NO_RUN, 0, 0, 0

        def room() -> memoryview:
            nonlocal run, filled, full
            if filled == len(run.whole):
                run, filled, full = allocate(left, step), 0, 0
            return run.whole[filled:]

        for chunk in flight.fetch(start, start + left, room):
            flight.heard += 1
            view = memoryview(chunk)
            if len(view) > left:
                raise OSError(errno.EIO, f"the source sent more than the {flight.size} bytes at {start}")
            while view:
                count = len(target := room()[: len(view)])
                if view.obj is not target.obj:
                    target[:] = view[:count]
                view, left, filled = view[count:], left - count, filled + count
                if (now_full := filled // step if left else len(run.slots)) > full:
                    if not self._land(flight, landed, run, range(full, now_full)):
                        return
                    landed, full = landed + now_full - full, now_full
        if left:
            raise OSError(
                errno.EIO, f"the source sent {flight.size - left} of {flight.size} bytes at {start}"
            )

    def _land(self, flight: Flight, first: int, run: Run, slots: range) -> bool:
        with self._lock:
            if flight.done:
                return False
            for block, slot in zip(flight.blocks[first : first + len(slots)], slots, strict=True):
                block.address = run.address and run.address + slot * self.block_size
                block.data, block.flight = run.slots[slot], None
                if block.file.blocks.get(block.index) is block:
                    self.lru[block] = None
                else:
                    self._free(block)
            if flight.waiters:
                flight.arrived.notify_all()
            return True

    def abandon(self, flights: Iterable[Flight]) -> None:
        """Gives up the claims that have not landed. Their waiters get the flight's error, or try again."""
        with self._lock:
            for flight in flights:
                self._finish(flight)

    def _finish(self, flight: Flight) -> None:
        flight.done = True
        self._flights.discard(flight)
        for block in flight.blocks:
            if block.data is None:
                if block.file.blocks.get(block.index) is block:
                    del block.file.blocks[block.index]
                self._free(block)
                self._forget_if_unused(block.file)
        flight.blocks = []
        if flight.waiters:
            flight.arrived.notify_all()

    def wait(self, block: Block) -> memoryview | None:
        """Returns the block's bytes, or None if it has to be claimed again."""
        flight = block.flight
        if flight is None:
            return block.data
        if not flight.done:
            with self._lock:
                flight.waiters += 1
                heard, deadline = flight.heard, time.monotonic() + self.patience
                while block.data is None and not flight.done:
                    flight.arrived.wait(deadline - time.monotonic())
                    if flight.heard != heard:
                        heard, deadline = flight.heard, time.monotonic() + self.patience
                    elif time.monotonic() >= deadline:
                        reason = f"a fetch made no progress for {self.patience:g} s"
                        flight.error = TimeoutError(errno.ETIMEDOUT, reason)
                        self._finish(flight)
                flight.waiters -= 1
        # A guess that failed is no verdict on a read that has yet to ask.
        if block.data is None and flight.error and not block.speculative:
            raise duplicate(flight.error)
        return block.data
