"""Memory for full blocks.

Blocks from malloc are given back to the system and faulted in again all through a scan, which costs as
much as receiving them. These come from huge pages, and are reused once the last view of one is gone.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import mmap

from modfs._settings import MIB

_REGION = 32 * MIB
_SPARE_BYTES = 16 * MIB  # free slots beyond this go back to the system


class Arena:
    """Takes no lock, as slots are freed by finalizers."""

    def __init__(self, size: int) -> None:
        self._size = size
        warm = self._warm = collections.deque[tuple[mmap.mmap, int]]()
        cold = self._cold = collections.deque[tuple[mmap.mmap, int]]()
        spare, advice = _SPARE_BYTES // size, mmap.MADV_DONTNEED

        def free(slot: _Slot) -> None:
            if len(warm) < spare:
                warm.append(slot.home)
            else:
                slot.home[0].madvise(advice, slot.home[1], size)
                cold.append(slot.home)

        self._slot_class = type("Slot", (ctypes.c_ubyte * size,), {"__del__": free})

    def take(self) -> memoryview:
        while True:
            try:
                home = (self._warm or self._cold).pop()
            except IndexError:
                self._grow()
                continue
            slot = self._slot_class.from_buffer(*home)  # type: ignore[attr-defined]
            slot.home = home
            return memoryview(slot).cast("B")

    def _grow(self) -> None:
        region = mmap.mmap(-1, _REGION, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
        self._cold.extend([(region, at) for at in reversed(range(0, _REGION - self._size + 1, self._size))])


class _Slot:
    home: tuple[mmap.mmap, int]


_arena = functools.cache(Arena)


def allocate(size: int, block_size: int) -> memoryview:
    if size == block_size and size % mmap.PAGESIZE == 0 and size <= _SPARE_BYTES:
        return _arena(size).take()
    return memoryview(bytearray(size))
