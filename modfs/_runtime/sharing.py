"""Lets concurrent callers on the loop share one request."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from modfs._model.errors import duplicate
from modfs._runtime import forks
from modfs._runtime.tasks import Signal

_Result = TypeVar("_Result")


class _Flight:
    __slots__ = ("began", "outcome", "waiters")

    def __init__(self, began: float) -> None:
        self.began = began
        #: This is the result and the error. It stays None if the leader is cancelled.
        self.outcome: tuple[Any, Exception | None] | None = None
        self.waiters: list[Signal] = []


class Flights:
    """Runs one coroutine at a time for each key. The first caller runs it, and the others wait."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._flights: dict[Hashable, _Flight] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._flights

    async def wait(self, key: Hashable) -> None:
        """Waits for the key's flight to end, whatever its outcome."""
        if flight := self._flights.get(key):
            flight.waiters.append(ended := Signal())
            await ended.wait()

    async def share(
        self,
        key: Hashable,
        function: Callable[..., Awaitable[_Result]],
        /,
        *args: Any,
        after: float = -math.inf,
    ) -> _Result:
        """Returns the outcome of a call that began after the time ``after``.

        Callers who are too late for the flight that is under way share the next. If a leader is cancelled,
        one of its waiters takes over.
        """
        while flight := self._flights.get(key):
            await self.wait(key)
            if flight.outcome and flight.began > after:
                if error := flight.outcome[1]:
                    raise duplicate(error)
                return flight.outcome[0]  # type: ignore[no-any-return]
        flight = self._flights[key] = _Flight(self._clock())
        try:
            flight.outcome = (result := await function(*args), None)
            return result
        except Exception as error:
            flight.outcome = (None, duplicate(error)) if flight.waiters else None
            raise
        finally:
            self._flights.pop(key, None)
            for waiter in flight.waiters:
                waiter.send()
