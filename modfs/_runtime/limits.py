"""Works out how many worker threads fit within the limits that the process runs under."""

from __future__ import annotations

import ctypes
import resource
import threading

from modfs._model.tuning import MIB, TUNING

_DESCRIPTORS_PER_WORKER = 3  # A connection has its socket, and two more that libcurl keeps beside it.
_M_ARENA_MAX = -8  # This is glibc's number for the setting.


def affordable_workers() -> int:
    count = TUNING.workers
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors != resource.RLIM_INFINITY:
        count = min(count, int(descriptors * TUNING.descriptor_share) // _DESCRIPTORS_PER_WORKER)
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        per_worker = _stack_bytes() + MIB  # The MiB is for a connection's buffers.
        count = min(count, int(address_space * TUNING.address_space_share) // per_worker)
        _share_malloc_arenas()
    return max(1, count)


def _stack_bytes() -> int:
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    chosen = threading.stack_size()
    # A call of stack_size() with no argument also resets the size to the default, so we restore it.
    threading.stack_size(chosen)
    return chosen or (8 * MIB if limit == resource.RLIM_INFINITY else limit)


def _share_malloc_arenas() -> None:
    """Limits glibc to two malloc arenas, to save address space.

    By default it reserves a 64 MiB arena for each thread that allocates, up to eight arenas for each core.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 2)
