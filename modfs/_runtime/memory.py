"""Buffers that bytes are received into.

Fresh memory is faulted in page by page, which costs as much as receiving into it. So large buffers, called
slabs, are reused.

Callers never free a buffer. All the views of a slab keep one ctypes array alive, and a *lease* is a weak
reference to that array. When the last view is gone, the lease's callback lists the slab for reuse. So a slab
is never handed out while anyone can still see it.

No lock is taken. Each pop from the deque is atomic, and an IndexError means that another thread emptied it.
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
# A lease's callback is this deque's ``append``, which is a C function, so no signal handler can run inside
# it. A callback written in Python could swallow a handler's exception, because Python ignores exceptions in
# weak reference callbacks.
_returned: collections.deque[_Lease] = collections.deque()


def address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def allocate(size: int) -> memoryview:
    if size < TUNING.slab_bytes:
        return memoryview(bytearray(size))
    rounded = size + -size % TUNING.slab_bytes  # This rounds up to a multiple of slab_bytes.
    slab = None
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
        # Python shares bytes objects of length 0 or 1 across the process, so we must never write into one.
        data = bytes(max(2, size))
    except (MemoryError, OverflowError):
        raise OSError(errno.ENOMEM, f"{size} bytes do not fit in memory; read the file in parts") from None
    start = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
    owner: Any = (ctypes.c_char * size).from_address(start)
    owner.data = data  # This keeps the bytes alive for as long as the view is.
    return data, memoryview(owner).cast("B")
