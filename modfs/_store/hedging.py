"""Sends a late read again on another connection, and uses whichever reply ends first.

A batch waits for its slowest request, and object stores have a long tail. But the same request is seldom
late twice, so a second request, the *hedge*, usually wins.

The first request receives straight into the reader's memory. When it is late, a ``Race`` starts the hedge as
a second task, which receives into memory of its own. If the hedge wins, the race aborts the first request,
and the hedge's bytes are copied into place only after that request has returned. So the losing request can
never overwrite bytes that a reader can see.

Hedges are extra load, so ``HedgeBudget`` keeps them to a tenth of the requests. If they seldom win, which is
what happens when the whole server or our own process is slow, it allows far fewer.
"""

from __future__ import annotations

import errno
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from modfs._model.tuning import TUNING
from modfs._runtime import watching
from modfs._runtime.counters import Counters
from modfs._runtime.link import Link
from modfs._runtime.tasks import Task
from modfs._runtime.watching import Transfer

_Result = TypeVar("_Result")
_MOST_HEDGES = 2  # The first hedge may be late too.
# A new connection needs a round trip for TCP and one for TLS, before the one for the request.
_CONNECTING_ROUND_TRIPS = 3


class OvertakenError(OSError):
    """Ends a request whose hedge has won. It is never a failure that a caller sees."""


class HedgeBudget:
    """Each request earns a fraction of a hedge."""

    def __init__(self) -> None:
        self._credit = TUNING.hedge_burst / 2
        self._win_share = 2 * TUNING.useful_win_share

    def earn(self) -> None:
        is_useful = self._win_share >= TUNING.useful_win_share
        share = TUNING.hedge_share if is_useful else TUNING.useless_hedge_share
        self._credit = min(self._credit + share, TUNING.hedge_burst)

    def spend(self, *, is_very_late: bool) -> bool:
        """The last of the credit is kept for the very late requests, where a hedge gains the most."""
        is_useful = self._win_share >= TUNING.useful_win_share
        if self._credit < 1 or not (is_very_late or (is_useful and self._credit > TUNING.hedge_burst / 4)):
            return False
        self._credit -= 1
        return True

    def record(self, *, has_won: bool) -> None:
        # This is a moving average, in which a win counts as 1 and a loss as 0.
        self._win_share += (has_won - self._win_share) / TUNING.hedge_burst


class Race(Generic[_Result]):
    """Watches one request, and hedges it if it is late. ``size`` is that of its body, or 0 if unknown.

    ``hedge(skip)`` makes the same request again. It may leave out the first ``skip`` bytes, which the first
    request has received.
    """

    __slots__ = (
        "_budget",
        "_counters",
        "_hedge",
        "_hedged_at",
        "_hedges",
        "_late",
        "_link",
        "_size",
        "after",
    )

    def __init__(
        self, link: Link, budget: HedgeBudget, counters: Counters, size: int,
        hedge: Callable[[int], Awaitable[_Result]],
    ) -> None:  # fmt: skip
        self._link, self._budget, self._counters = link, budget, counters
        self._size, self._hedge = size, hedge
        self._hedges: list[Task[_Result]] = []
        self._hedged_at = 0.0
        self._late: Transfer | None = None
        self.after = link.late_after or TUNING.first_latency_seconds

    async def run(self, first: Awaitable[_Result], take: Callable[[_Result], _Result]) -> _Result:
        """Runs on the loop. Returns the result of ``first``, or passes a winning hedge's through ``take``."""
        self._budget.earn()
        outer, winner = watching.current.set(self), None
        try:
            return await first
        except OSError:
            if (winner := self._winner()) is None:
                raise
            self._counters.hedges_won += 1
            return take(winner.value)
        finally:
            watching.current.reset(outer)
            for hedge in self._hedges:
                self._budget.record(has_won=hedge is winner)
                hedge.cancel()
            self._late, self._hedges = (
                None,
                [],
            )  # They refer to the race, and a cycle would keep its buffer alive.

    def _winner(self) -> Task[_Result] | None:
        for hedge in self._hedges:
            if hedge.done and hedge.error is None:
                return hedge
        return None

    def inspect(self, transfer: Transfer, now: float) -> None:
        self._late = transfer
        if self._winner():
            self._abort_if_overtaken()
        elif len(self._hedges) < _MOST_HEDGES and not transfer.throttle.is_narrowed:
            lateness = self._lateness(transfer, now)
            if lateness > 1 and self._budget.spend(is_very_late=lateness > 2 or bool(self._hedges)):
                self._counters.hedges += 1
                self._hedged_at = now
                self._hedges.append(task := Task(self._run_hedge, transfer.progress).start())
                task.when_done(self._abort_if_overtaken)

    async def _run_hedge(self, skip: int) -> _Result:
        watching.current.set(None)
        return await self._hedge(skip)

    def _abort_if_overtaken(self) -> None:
        if (late := self._late) and not late.is_over and self._winner():
            # The time that the aborted request has waited is recorded as a latency sample. Otherwise the
            # percentiles would leave out all late replies.
            if not late.progress:
                self._link.replied(time.monotonic() - late.began)
            late.abort(OvertakenError(errno.ECANCELED, "a second request was quicker"))

    def _lateness(self, transfer: Transfer, now: float) -> float:
        """Returns the request's age as a multiple of the age that we allow it. Above 1, a hedge is due."""
        link, age, received = self._link, now - transfer.began, transfer.progress
        rate = link.typical_rate or link.connection_rate
        if link.late_after is None or (received and link.typical_rate is None):
            return 0
        time_for_rest = link.late_after + max(0, self._size - received) / rate
        if 0 < received <= self._size and age * (self._size - received) / received < time_for_rest:
            return 0  # At its present rate, it will be done before a hedge could be.
        if self._hedges:
            return (now - self._hedged_at) / (2 * time_for_rest)
        # A hedge of a large range costs more, and has to make up for more, so we wait longer for one.
        allowed = link.late_after + (TUNING.slow_body_factor * received + self._size / 2) / rate
        if transfer.is_connecting:
            allowed += (_CONNECTING_ROUND_TRIPS - 1) * link.late_after
        return age / allowed
