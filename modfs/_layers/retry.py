"""The one retry policy."""

from __future__ import annotations

import errno
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from modfs._errors import TransientError, describe
from modfs._stats import Counters

_Result = TypeVar("_Result")
_log = logging.getLogger("modfs")
_jitter = random.SystemRandom()  # differs between forked workers, and leaves a seeded program alone

MAX_TRIES = 10
_MAX_TRIES_UNREACHABLE = 6  # more often a wrong address than an outage
_UNREACHABLE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_SPENT = "_modfs_retries_spent"

sleep, clock = time.sleep, time.monotonic


def is_passing(error: BaseException) -> bool:
    passing = isinstance(error, TransientError | ConnectionError | TimeoutError)
    return passing and not hasattr(error, _SPENT)


class Attempts:
    """The tries of one request. They end ``deadline`` seconds into a run of failures with no progress."""

    def __init__(self, deadline: float, counters: Counters) -> None:
        self._deadline, self._counters = deadline, counters
        self._failing_since = 0.0
        self.failures = 0

    def progressed(self) -> None:
        self.failures = 0

    def pause_or_raise(self, error: OSError) -> None:
        if not is_passing(error):
            raise error
        now = clock()
        if not self.failures:
            self._failing_since = now
        self.failures += 1
        backoff = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** (self.failures - 1)) * _jitter.uniform(0.5, 1)
        pause = max(backoff, getattr(error, "retry_after", None) or 0)
        most = _MAX_TRIES_UNREACHABLE if error.errno in _UNREACHABLE else MAX_TRIES
        if self.failures >= most or now + pause - self._failing_since > self._deadline:
            reason = f"{describe(error)} (gave up after try {self.failures})"
            final = OSError(error.errno or errno.EIO, reason, error.filename)
            setattr(final, _SPENT, True)  # an outer retry must not multiply the tries
            raise final from error
        self._counters.retries += 1
        _log.debug("retrying in %.2f s: %s", pause, error)
        sleep(pause)

    def run(self, attempt: Callable[[], _Result]) -> _Result:
        while True:
            try:
                return attempt()
            except OSError as error:
                self.pause_or_raise(error)
