"""Memory for full blocks.

Blocks from malloc are given back to the system and faulted in again all through a scan, which costs as
much as receiving them. These are reused once the last view of one is gone, and mostly lie side by
side, so that many are received or copied in one call without the GIL.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import mmap
import sys
from typing import Any, NamedTuple

from modfs._settings import KIB, MIB

_REGION = 32 * MIB
_SPARE_BYTES = 64 * MIB  # free slots beyond this go back to the system
_TAKES_PER_SORT = 8
_WORTH_A_CALL = 256 * KIB  # giving up the GIL costs more than a shorter copy

# One call without the GIL brings in fresh pages for less than a fault on each, and on another core.
_POPULATE_WRITE = 23
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None
if _madvise:
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Run(NamedTuple):
    """Adjacent slots. ``whole`` may be used only while ``slots`` are held. ``address`` is 0 if unknown."""

    whole: memoryview
    slots: list[memoryview]
    address: int


class _Arena:
    """Takes no lock, as slots are freed by finalizers."""

    def __init__(self, size: int) -> None:
        self._size, self._takes = size, 0
        warm = self._warm = collections.deque[tuple[mmap.mmap, int]]()
        cold = self._cold = collections.deque[tuple[mmap.mmap, int]]()
        spare, advice = _SPARE_BYTES // size, mmap.MADV_DONTNEED

        def free(slot: Any) -> None:
            if len(warm) < spare:
                warm.append(slot.home)
            else:
                slot.home[0].madvise(advice, slot.home[1], size)
                cold.append(slot.home)

        self._slot_class: Any = type(
            "Slot", (ctypes.c_ubyte * size,), {"__del__": free, "__slots__": ("home",)}
        )

    def _sort(self) -> None:
        """Requests finish out of order, which over a long scan would shuffle the slots into runs of one."""
        homes = []
        with contextlib.suppress(IndexError):
            while True:
                homes.append(self._warm.popleft())
        self._warm.extend(sorted(homes, key=lambda home: (id(home[0]), home[1])))

    def take(self, most: int) -> Run:
        self._takes += 1
        if self._takes % _TAKES_PER_SORT == 0:
            self._sort()
        while True:
            free = self._warm or self._cold
            try:
                homes = [free.popleft()]
                break
            except IndexError:
                self._grow()
        region, start = homes[0]
        with contextlib.suppress(IndexError):
            while len(homes) < most:
                if (home := free.popleft()) != (region, start + len(homes) * self._size):
                    free.appendleft(home)
                    break
                homes.append(home)
        slots = []
        for home in homes:
            slot = self._slot_class.from_buffer(*home)
            slot.home = home
            slots.append(memoryview(slot).cast("B"))
        stop = start + len(homes) * self._size
        address = ctypes.addressof(slot) - (stop - start - self._size)
        if free is self._cold and _madvise and stop - start >= _WORTH_A_CALL:
            _madvise(address, stop - start, _POPULATE_WRITE)  # an old kernel refuses, which does no harm
        return Run(memoryview(region)[start:stop], slots, address)

    def trim(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                region, at = home = self._warm.popleft()
                region.madvise(mmap.MADV_DONTNEED, at, self._size)
                self._cold.append(home)

    def _grow(self) -> None:
        region = mmap.mmap(-1, _REGION, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._cold.extend([(region, at) for at in range(0, _REGION - self._size + 1, self._size)])


_arena = functools.cache(_Arena)


def allocate(size: int, block_size: int) -> Run:
    """Returns room for the first block of ``size`` bytes, and for as many more as lie beside it."""
    if size >= block_size and block_size % mmap.PAGESIZE == 0 and block_size <= _REGION:
        return _arena(block_size).take(size // block_size)
    view = memoryview(bytearray(min(size, block_size)))
    return Run(view, [view], 0)


def trim(block_size: int) -> None:
    """Gives the spare slots back to the system."""
    if block_size <= _REGION:
        _arena(block_size).trim()


def gather(target: memoryview, pieces: list[memoryview], address: int) -> None:
    """Fills the target with pieces that follow one another in memory from ``address``, if that is known."""
    size = sum(map(len, pieces))
    if size != len(target):
        raise ValueError("the pieces do not fit")
    if address and size >= _WORTH_A_CALL:
        ctypes.memmove(ctypes.byref(ctypes.c_char.from_buffer(target)), address, size)
        return
    at = 0
    for piece in pieces:
        target[at : (at := at + len(piece))] = piece
