"""Buffers that bytes are received into.

Fresh memory is faulted in page by page, which costs as much as receiving into it. So large buffers are
reused once the last view of one is gone.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import errno
import mmap
import weakref
from typing import Any

from modfs._model.tuning import TUNING


class _Lease(weakref.ref[Any]):
    __slots__ = ("slab",)
    slab: mmap.mmap


_leases: dict[int, _Lease] = {}
# Appending is the leases' callback. It is no Python code, so it cannot swallow a signal's exception.
_returned: collections.deque[_Lease] = collections.deque()


def address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def allocate(size: int) -> memoryview:
    if size < TUNING.slab_bytes:
        return memoryview(bytearray(size))
    rounded, slab = size + -size % TUNING.slab_bytes, None
    with contextlib.suppress(IndexError):
        for _ in range(len(_returned)):
            if len((lease := _returned.pop()).slab) == rounded:
                slab = lease.slab
                break
            _returned.appendleft(lease)
    if slab is None:
        slab = mmap.mmap(-1, rounded, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    owner = (ctypes.c_char * rounded).from_buffer(slab)
    lease = _leases[id(slab)] = _Lease(owner, _returned.append)
    lease.slab = slab
    trim(TUNING.spare_bytes)
    return memoryview(owner).cast("B")[:size]


def trim(spare_bytes: int = 0) -> None:
    """Gives unused buffers back to the system."""
    excess = sum(len(lease.slab) for lease in _returned.copy()) - spare_bytes
    with contextlib.suppress(IndexError):
        while excess > 0 or len(_returned) > TUNING.spare_buffers:
            excess -= len(_leases.pop(id(_returned.popleft().slab)).slab)


def blank_bytes(size: int) -> tuple[bytes, memoryview]:
    """Returns a new bytes object, and a view through which to fill it before anyone else sees it."""
    try:
        data = bytes(max(2, size))  # shorter ones are shared by the whole process
    except (MemoryError, OverflowError):
        raise OSError(errno.ENOMEM, f"{size} bytes do not fit in memory; read the file in parts") from None
    start = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
    owner: Any = (ctypes.c_char * size).from_address(start)
    owner.data = data
    return data, memoryview(owner).cast("B")
