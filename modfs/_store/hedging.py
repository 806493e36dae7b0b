"""Sends a late read again on another connection, and uses whichever reply ends first.

A batch waits for its slowest request, and object stores have a long tail. But the same request is seldom
late twice, so a second request, the *hedge*, usually wins.

The first request runs on the reader's worker, and receives straight into the reader's memory. Every few
milliseconds, the transport's monitor shows that request to a ``Race``. When a hedge is due, the race starts
it on another worker. A hedge receives into memory of its own. If it wins, the race aborts the first request,
and the hedge's bytes are copied into place only after that request has returned. So the losing request can
never overwrite bytes that a reader can see.

Hedges are extra load, so ``HedgeBudget`` keeps them to a tenth of the requests. If they seldom win, which is
what happens when the whole server or our own process is slow, it allows far fewer.
"""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from modfs._model.tuning import TUNING
from modfs._runtime import pool
from modfs._runtime.counters import Counters
from modfs._runtime.link import Link
from modfs._runtime.tasks import Task

if TYPE_CHECKING:
    from modfs._runtime.transport import Transfer

_Result = TypeVar("_Result")
_MOST_HEDGES = 2  # The first hedge may be late too.
# A new connection needs a round trip for TCP and one for TLS, before the one for the request.
_CONNECTING_ROUND_TRIPS = 3


class OvertakenError(OSError):
    """Ends a request whose hedge has won. It is never a failure that a caller sees."""


class HedgeBudget:
    """Each request earns a fraction of a hedge. It takes no lock, since a lost update does little harm."""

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
    """Supervises one request, and hedges it if it is late. ``size`` is that of its body, or 0 if unknown.

    ``hedge(skip)`` makes the same request again. It may leave out the first ``skip`` bytes, which the first
    request has received.
    """

    __slots__ = ("_budget", "_counters", "_hedge", "_hedged_at", "_hedges", "_link", "_size")

    def __init__(
        self, link: Link, budget: HedgeBudget, counters: Counters, size: int, hedge: Callable[[int], _Result]
    ) -> None:
        self._link, self._budget, self._counters = link, budget, counters
        self._size, self._hedge = size, hedge
        self._hedges: list[Task[_Result]] = []
        self._hedged_at = 0.0

    def run(self, first: Callable[[], _Result], take: Callable[[_Result], _Result]) -> _Result:
        """Returns the result of ``first()``, or passes that of a winning hedge through ``take``."""
        task = pool.current()
        if task is None:
            return first()
        self._budget.earn()
        task.supervisor = self._supervise
        task.supervise_after = min(self._link.late_after or TUNING.poll_seconds, TUNING.poll_seconds)
        winner = None
        try:
            return first()
        except OSError:
            if (winner := self._winner()) is None:
                raise
            self._counters.hedges_won += 1
            return take(winner.value)
        finally:
            task.supervisor = None
            for hedge in self._hedges:
                self._budget.record(has_won=hedge is winner)
                hedge.cancel()

    def _winner(self) -> Task[_Result] | None:
        for hedge in self._hedges:
            if hedge.done and hedge.error is None:
                return hedge
        return None

    def _supervise(self, transfer: Transfer, now: float) -> None:
        """Runs on the monitor's thread, and only while the first request is in flight."""
        if self._hedges and self._winner():
            # The time that the aborted request has waited is recorded as a latency sample. Otherwise the
            # percentiles would leave out all late replies.
            if not transfer.progress:
                self._link.replied(now - transfer.began)
            transfer.abort(OvertakenError(errno.ECANCELED, "a second request was quicker"))
        elif len(self._hedges) < _MOST_HEDGES and not transfer.is_throttled:
            lateness = self._lateness(transfer, now)
            if lateness > 1 and self._budget.spend(is_very_late=lateness > 2 or bool(self._hedges)):
                self._counters.hedges += 1
                self._hedged_at = now
                self._hedges.append(pool.post(self._hedge, transfer.progress))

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
        if transfer.handle.has_connected:
            allowed += (_CONNECTING_ROUND_TRIPS - 1) * link.late_after
        return age / allowed
