"""Estimates of a link's latency and bandwidth, from the requests that cross it. It reads no clock."""

from __future__ import annotations

import collections
import statistics

from modfs._model.tuning import TUNING


class Link:
    """Takes no lock: a lost sample only blurs an estimate. Rates are in bytes a second."""

    def __init__(self) -> None:
        self._waits, self._rates, self._best_rates, self._totals = (
            collections.deque[float](maxlen=TUNING.link_samples // share) for share in (1, 1, 4, 4)
        )
        self._active, self._changed_at, self._busy_seconds = 0, 0.0, 0.0
        #: The least wait for a reply, and the silence after which a request counts as stalled.
        self.latency, self.patience = TUNING.latency_seconds, TUNING.first_patience_seconds
        #: Of one connection at its best, and of all together.
        self.connection_rate = TUNING.connection_bytes_per_second
        self.bandwidth = self.connection_rate * TUNING.parallel_gain
        #: A body that is slower than this is a straggler.
        self.least_rate = 0.0

    def count_transfers(self, change: int, now: float) -> float:
        """Returns a running total of transfer-seconds. Its slope is the number that share the link."""
        self._busy_seconds += self._active * max(0.0, now - self._changed_at)
        self._active += change
        self._changed_at = now
        return self._busy_seconds

    def replied(self, waited: float) -> None:
        self._waits.append(waited)
        waits = self._waits.copy()
        self.latency = min(waits)
        self.patience = max(TUNING.least_patience_seconds, TUNING.patience_factor * max(waits))

    def received(self, size: int, seconds: float, sharers: float) -> None:
        if size < TUNING.sample_bytes:
            return
        # A short body may have lain in a buffer, and then seems far quicker than it was.
        rate = size / max(seconds, self.latency / 8, 1e-4)
        self._rates.append(rate)
        # A low rate in company may be the link's, and to go by it would only lengthen the queue there.
        if sharers < TUNING.headroom or rate > self.connection_rate:
            self._best_rates.append(rate)
            self.connection_rate = statistics.median(self._best_rates.copy())
        if len(rates := self._rates.copy()) >= 3:
            self.least_rate = min(statistics.median(rates), TUNING.piece_bytes) / TUNING.straggler_factor
        untried = TUNING.parallel_gain * min(1.0, rate / TUNING.unhindered_bytes_per_second)
        self._totals.append(rate * max(sharers, untried, 1.0))
        self.bandwidth = statistics.median(self._totals.copy())

    def typical_latency(self) -> float:
        """What a request waits in practice."""
        return min(statistics.median(self._waits.copy() or [self.latency]), 2 * self.latency)

    def request_bytes(self) -> int:
        """The size at which a request spends most of its time on its body."""
        size = self.connection_rate * max(TUNING.request_seconds, 2 * self.latency)
        step = TUNING.least_request_bytes
        return min(TUNING.request_bytes, max(step, 1 << round(max(1.0, size)).bit_length()))

    def allowance(self) -> int:
        """The bytes in flight that fill the link without building a long queue on it."""
        one_request = self.latency + self.request_bytes() / self.connection_rate
        seconds = max(TUNING.queue_seconds, TUNING.headroom * one_request)
        return max(2 * TUNING.least_request_bytes, int(self.bandwidth * seconds))

    def window(self) -> int:
        """What lies further ahead than the link can bring soon is only a larger loss if the reader stops."""
        allowance = self.allowance()
        return min(TUNING.window_bytes, max(allowance, min(2 * allowance, TUNING.short_window_bytes)))
