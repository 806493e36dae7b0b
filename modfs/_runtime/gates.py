"""Bounds what one server may hold of the process's connections, threads and memory.

Each resource is a ``Pool``, and each server has a ``Gate`` to it. A gate may hold at most twice as much as it
leaves free, so a silent server cannot take all. A gate that holds nothing always admits, so whoever waits
does so only for their own server. Only the loop uses gates.
"""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
import enum
import heapq
import itertools
import math
import resource
import threading
import time

from modfs._model.tuning import MIB, TUNING
from modfs._runtime import forks

_M_ARENA_MAX = -8  # This is glibc's number for the setting.
_arrivals = itertools.count()
clock = time.monotonic


class Priority(enum.IntEnum):
    URGENT = 0  # A caller is waiting for it.
    BULK = 1  # It is a part of a larger job, such as a tree copy.
    PREFETCH = 2  # Nobody has asked for it yet.


priority = contextvars.ContextVar("modfs.priority", default=Priority.URGENT)


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self.used = 0


class Gate:
    def __init__(self, pool: Pool, limit: float = math.inf) -> None:
        self._pool, self.limit = pool, limit
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self.held = 0
        self._waiting: list[tuple[Priority, int, int, asyncio.Future[None]]] = []  # This is a heap.

    def _fits(self, amount: int, urgency: Priority) -> bool:
        # Prefetch comes last in the queue, and also leaves room for the reads that are still to come.
        limit = self.limit / 2 if urgency == Priority.PREFETCH else self.limit
        return not self.held or self.held + amount <= min(limit, 2 * (self._pool.size - self._pool.used))

    def has_room(self, amount: int = 1) -> bool:
        urgency = priority.get()
        return not (self._waiting and self._waiting[0][0] <= urgency) and self._fits(amount, urgency)

    def try_to_enter(self, amount: int = 1) -> bool:
        if not self.has_room(amount):
            return False
        self._take(amount)
        return True

    async def enter(self, amount: int = 1) -> None:
        if self.try_to_enter(amount):
            return
        admitted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority.get(), next(_arrivals), amount, admitted))
        try:
            await admitted
        except asyncio.CancelledError:
            self.leave(0 if admitted.cancelled() else amount)
            raise

    def leave(self, amount: int = 1) -> None:
        self._take(-amount)
        while self._waiting:
            urgency, _, wanted, admitted = self._waiting[0]
            if not admitted.cancelled():
                if not self._fits(wanted, urgency):
                    return
                self._take(wanted)
                admitted.set_result(None)
            heapq.heappop(self._waiting)

    def _take(self, amount: int) -> None:
        self.held += amount
        self._pool.used += amount


class Throttle(Gate):
    """The gate for a server's requests, which narrows once the server has said that it is busy.

    If each request only backed off by itself, the others would go on at full speed, and the server would
    refuse about half of them.

    The limit starts from the number of requests in flight, or from ``first_request_limit`` if that is more,
    and each refusal lowers it by one. After a large burst, the limit is therefore the number of requests that
    the server has accepted. Each success raises it by a small fraction, so it settles where a few requests in
    a hundred are refused. When the refusals stop it grows quickly, and after a while it is lifted.
    """

    def __init__(self) -> None:
        super().__init__(connections, TUNING.requests_per_server)
        self._refused_at = self.served_at = -math.inf

    @property
    def is_narrowed(self) -> bool:
        return self.limit < TUNING.requests_per_server

    def note(self, status: int) -> None:
        """Notes the status of a reply, before its request leaves."""
        now = clock()
        if status in (429, 503):
            # One stray refusal in a quiet moment must not hold back the batch that comes next.
            start = max(self.held, TUNING.first_request_limit)
            self.limit, self._refused_at = max(TUNING.least_request_limit, min(self.limit, start) - 1), now
            return
        self.served_at, calm = now, now - self._refused_at
        growth = TUNING.calm_limit_growth if calm > TUNING.calm_seconds else TUNING.limit_growth
        is_lifted = calm > TUNING.throttle_memory_seconds
        self.limit = min(TUNING.requests_per_server, math.inf if is_lifted else self.limit + growth)


def _affordable(most: int, descriptor_share: float, address_space_each: int) -> int:
    descriptors, address_space = (resource.getrlimit(kind)[0] for kind in _LIMITS)
    if descriptors != resource.RLIM_INFINITY:
        most = min(most, int(descriptors * descriptor_share))
    if address_space != resource.RLIM_INFINITY:
        most = min(most, int(address_space * TUNING.address_space_share) // address_space_each)
        # By default glibc reserves a 64 MiB arena for each thread that allocates, up to eight for each core.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 2)
    return max(1, most)


def _stack_bytes() -> int:
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    # A call of stack_size() with no argument also resets the size to the default, so we restore it.
    threading.stack_size(chosen := threading.stack_size())
    return chosen or (8 * MIB if limit == resource.RLIM_INFINITY else limit)


_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_AS)
connections = Pool(_affordable(TUNING.connections, TUNING.connection_descriptor_share, MIB))
threads = Pool(_affordable(TUNING.workers, TUNING.worker_descriptor_share, _stack_bytes() + MIB))
upload_memory = Pool(TUNING.all_uploads_bytes // 2)


class Server:
    """The gates of one bucket or host."""

    def __init__(self) -> None:
        self.requests = Throttle()
        #: These threads run a plugin's blocking code.
        self.threads = Gate(threads, TUNING.workers_per_server)
        #: These are the bytes of the parts that are being uploaded.
        self.parts = Gate(upload_memory)

    def note_abandoned(self, size: int) -> None:
        """Is told of the bytes of a download that was cancelled, such as a hedge that lost."""


_unknown_server = Server()
#: The core sets this around a plugin's code, so that the plugin's requests need not name their bucket.
server = contextvars.ContextVar("modfs.server", default=_unknown_server)
