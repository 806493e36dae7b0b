"""The retry policy that all requests share.

A transient error is retried after a pause that grows exponentially, with jitter. The limit is a time without
progress and not a number of tries, except that a server which has never answered and cannot be reached gets
only a few. The final error is marked, so that an outer retry loop does not start again.
"""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from modfs._model.errors import RetriesSpentError, TransientError, UnreachableError, changed, describe
from modfs._model.tuning import TUNING
from modfs._runtime import watching
from modfs._runtime.counters import Counters
from modfs._runtime.logs import log
from modfs._runtime.tasks import is_callers_thread, sleep

_Result = TypeVar("_Result")
# SystemRandom differs between forked workers, and does not disturb a program's seeded generator.
_jitter = random.SystemRandom()
_UNREACHABLE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
clock = time.monotonic


class Peer(Protocol):
    timeout: float
    counters: Counters
    has_answered: bool


def is_transient(error: BaseException) -> bool:
    # Work on local files runs on the caller's thread, where a TimeoutError may come from a signal handler,
    # and a broken pipe stays broken.
    if is_callers_thread() and isinstance(error, TimeoutError | BrokenPipeError):
        return False
    kinds = (TransientError, ConnectionError, TimeoutError)
    return isinstance(error, kinds) and not isinstance(error.__cause__, RetriesSpentError)


class Attempts:
    """The tries of one request. They end once it has failed for ``timeout`` seconds with no progress."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._failing_since = self._paused = self._queued = 0.0
        self.failures = self._doublings = 0
        self._queue_time = watching.QueueTime()

    def progressed(self) -> None:
        self.failures = 0

    async def pause_or_raise(self, error: OSError) -> None:
        """Pauses after a transient error, or gives up."""
        watching.queue_time.set(self._queue_time)
        queued = self._queue_time.seconds
        if not self.failures:
            self._failing_since, self._paused = clock() - queued, 0.0
            self._doublings = 0
        # A wait in the queue is a back-off already, so the pause grows only without one.
        elif queued == self._queued:
            self._doublings += 1
        self._queued = queued
        self.failures += 1
        left = self._peer.timeout - max(clock() - queued - self._failing_since, self._paused)
        # The cap on the exponent keeps the product from overflowing a float.
        backoff = min(
            TUNING.longest_pause_seconds, TUNING.first_pause_seconds * 2 ** min(self._doublings, 30)
        )
        pause = max(min(left, backoff * _jitter.uniform(0.5, 1)), getattr(error, "retry_after", None) or 0)
        has_answered = error.has_answered if isinstance(error, UnreachableError) else self._peer.has_answered
        is_unreachable = isinstance(error, UnreachableError) or error.errno in _UNREACHABLE
        is_never_reached = is_unreachable and not has_answered
        if left < 1e-6 or pause > left or (is_never_reached and self.failures >= TUNING.unreachable_tries):
            reason = f"{describe(error)} (gave up after try {self.failures})"
            spent = RetriesSpentError(f"all {self.failures} tries failed")
            spent.__cause__ = error
            raise OSError(error.errno or errno.EIO, reason, error.filename) from spent
        self._peer.counters.retries += 1
        log.debug("retrying in %.2f s: %s", pause, error)
        self._paused += pause
        await sleep(pause)


async def retry(peer: Peer, attempt: Callable[..., Awaitable[_Result]], /, *args: Any) -> _Result:
    attempts = None  # Most requests never fail, so this is made only at the first failure.
    while True:
        try:
            return await attempt(*args)
        except OSError as error:
            if not is_transient(error):
                raise
            attempts = attempts or Attempts(peer)
            await attempts.pause_or_raise(error)


class Restarts:
    """Counts how often a call has had to start again because its file changed."""

    def __init__(self, url: str, action: str = "read") -> None:
        self._url, self._action, self.count = url, action, 0

    def note(self) -> None:
        self.count += 1
        if self.count >= TUNING.restarts:
            raise changed(self._url, f"the file keeps changing while it is {self._action}")
