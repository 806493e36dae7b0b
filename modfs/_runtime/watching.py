"""Lets the core see the requests that a plugin makes for it, although the plugin passes nothing along.

The link is a context variable, which follows a call onto a worker and back to the loop. So a blocking plugin
is watched just as an async one is.
"""

from __future__ import annotations

import abc
import contextvars
import time
from typing import Protocol

from modfs._runtime.gates import Throttle


class Transfer(abc.ABC):
    """A request in flight."""

    __slots__ = ("began", "error", "is_connecting", "is_over", "moved_at", "progress", "throttle")

    def __init__(self, throttle: Throttle, *, is_connecting: bool) -> None:
        self.throttle, self.is_connecting, self.is_over = throttle, is_connecting, False
        self.began = self.moved_at = time.monotonic()
        #: This counts the bytes of body that have been sent or received.
        self.progress = 0
        self.error: OSError | None = None

    @abc.abstractmethod
    def abort(self, error: OSError) -> None:
        """Makes the request fail with this error. It does nothing once the request is over."""


class Watch(Protocol):
    #: A request is first inspected after this many seconds, since most are over by then.
    after: float

    def inspect(self, transfer: Transfer, now: float) -> None:
        """Is called on the loop every few milliseconds, while a request is in flight."""


class QueueTime:
    """Counts the seconds that requests have waited for their turn, while a busy server was serving others."""

    seconds = 0.0


current = contextvars.ContextVar[Watch | None]("modfs.watch", default=None)
queue_time = contextvars.ContextVar[QueueTime | None]("modfs.queue_time", default=None)


def note_queued(seconds: float) -> None:
    if counted := queue_time.get():
        counted.seconds += seconds
