"""The one retry policy."""

from __future__ import annotations

import errno
import logging
import random
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from modfs._model.errors import RetriesSpentError, TransientError, UnreachableError, describe
from modfs._model.tuning import TUNING
from modfs._runtime import pool, threads
from modfs._runtime.counters import Counters

_Result = TypeVar("_Result")
_log = logging.getLogger("modfs")
_jitter = random.SystemRandom()  # differs between forked workers, and leaves a seeded program alone
_UNREACHABLE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
clock = time.monotonic


def sleep(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        pool.check_cancelled()
        (threads.sleep if pool.current() else time.sleep)(min(left, TUNING.poll_seconds))


class Peer(Protocol):
    timeout: float
    counters: Counters
    has_answered: bool


def is_passing(error: BaseException) -> bool:
    # On a caller's thread, where local files are used, a TimeoutError may be a signal handler's.
    kinds = (TransientError, ConnectionError, TimeoutError) if pool.current() else TransientError
    return isinstance(error, kinds) and not isinstance(error.__cause__, RetriesSpentError)


class Attempts:
    """The tries of one request. They end ``timeout`` seconds into a run of failures with no progress."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._failing_since = self._paused = 0.0
        self.failures = 0

    def progressed(self) -> None:
        self.failures = 0

    def pause_or_raise(self, error: OSError) -> None:
        if not is_passing(error):
            raise error
        if not self.failures:
            self._failing_since, self._paused = clock(), 0.0
        self.failures += 1
        left = self._peer.timeout - max(clock() - self._failing_since, self._paused)
        backoff = min(
            TUNING.longest_pause_seconds, TUNING.first_pause_seconds * 2 ** min(self.failures - 1, 30)
        )
        pause = max(min(left, backoff * _jitter.uniform(0.5, 1)), getattr(error, "retry_after", None) or 0)
        has_answered = error.has_answered if isinstance(error, UnreachableError) else self._peer.has_answered
        is_unknown = (isinstance(error, UnreachableError) or error.errno in _UNREACHABLE) and not has_answered
        if left < 1e-6 or pause > left or (is_unknown and self.failures >= TUNING.unreachable_tries):
            reason = f"{describe(error)} (gave up after try {self.failures})"
            spent = RetriesSpentError(f"all {self.failures} tries failed")
            spent.__cause__ = error
            raise OSError(error.errno or errno.EIO, reason, error.filename) from spent
        self._peer.counters.retries += 1
        _log.debug("retrying in %.2f s: %s", pause, error)
        self._paused += pause
        sleep(pause)

    def run(self, attempt: Callable[[], _Result]) -> _Result:
        while True:
            pool.check_cancelled()
            try:
                return attempt()
            except OSError as error:
                self.pause_or_raise(error)
