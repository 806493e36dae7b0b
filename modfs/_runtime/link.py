"""Estimates the latency and the bandwidth of the network to one server, from the requests that cross it.

Prefetch uses the estimates to keep the link full without building a queue on it, and hedging uses them to
tell a late reply from a normal one. Most estimates are medians or percentiles, so that one outlier does not
move them. But ``latency`` follows the shortest recent wait, and ``stalled_after`` follows the longest.

A Link reads no clock, so tests can drive it. It takes no lock, since a lost sample only blurs an estimate.
Times are in seconds, and rates in bytes a second.
"""

from __future__ import annotations

import collections
import statistics

from modfs._model.tuning import TUNING


class Link:
    def __init__(self) -> None:
        # Samples of the rate come more slowly than samples of the wait, because a large body gives only one
        # and takes as long as many replies. So we keep fewer rates than waits. We keep the fewest for the
        # estimates that size the prefetch window, since those must adapt soonest.
        count = TUNING.link_samples
        self._waits: collections.deque[float] = collections.deque(maxlen=count)
        self._rates: collections.deque[float] = collections.deque(maxlen=count // 4)
        self._unshared_rates: collections.deque[float] = collections.deque(maxlen=count // 16)
        self._total_rates: collections.deque[float] = collections.deque(maxlen=count // 16)
        self._new_waits = 0
        self._transfers, self._counted_at, self._transfer_seconds = 0, 0.0, 0.0
        #: These are the shortest and the typical wait for the first byte of a reply.
        self.latency = self.typical_latency = TUNING.first_latency_seconds
        #: A reply is late if it has not begun after this long. This is None until there are enough samples.
        self.late_after: float | None = None
        #: A request that is silent for this long is abandoned and sent again on a new connection.
        self.stalled_after = TUNING.first_stall_seconds
        #: These are the rates of one connection that has the link to itself, and of all connections together.
        self.connection_rate = TUNING.first_connection_rate
        self.bandwidth = self.connection_rate * TUNING.assumed_connections
        #: This is the median rate of recent transfers, whatever else was using the link.
        self.typical_rate: float | None = None

    def count_transfers(self, change: int, now: float) -> float:
        """Notes that a transfer starts (1) or ends (-1). Returns the seconds of all transfers, added up.

        A caller can divide the growth of that sum during its transfer by the transfer's duration. The result
        is the average number of transfers that shared the link.
        """
        self._transfer_seconds += self._transfers * max(0.0, now - self._counted_at)
        self._transfers += change
        self._counted_at = now
        return self._transfer_seconds

    def replied(self, waited: float) -> None:
        self._waits.append(waited)
        self._new_waits += 1
        # Sorting for every request would cost too much, so we wait until a sixteenth of the samples are new.
        if self._new_waits * 16 < len(self._waits):
            return
        self._new_waits, waits = 0, sorted(self._waits.copy())
        median = waits[len(waits) // 2]
        self.latency, self.typical_latency = waits[0], min(median, 2 * waits[0])
        self.stalled_after = max(TUNING.least_stall_seconds, TUNING.stall_factor * waits[-1])
        if len(waits) >= TUNING.hedge_samples:
            percentile = waits[int((len(waits) - 1) * (1 - TUNING.hedge_share))]
            self.late_after = max(percentile, 2 * median, median + TUNING.least_lateness_seconds)

    def received(self, size: int, seconds: float, sharers: float) -> None:
        """Notes that a body of ``size`` bytes took ``seconds`` to arrive, and updates the rates.

        ``sharers`` is how many transfers were using the link on average, this one included.
        """
        if size < TUNING.rate_sample_bytes:
            return
        # A short body may have been waiting in a buffer, and then seems far quicker than it was. So its time
        # counts as at least an eighth of the latency, and 1e-4 rules out a division by zero.
        rate = size / max(seconds, self.latency / 8, 1e-4)
        self._rates.append(rate)
        self.typical_rate = statistics.median(self._rates.copy())
        # A low rate among many transfers may be the link's limit, and says nothing about one connection.
        if sharers < TUNING.link_headroom or rate > self.connection_rate:
            self._unshared_rates.append(rate)
            self.connection_rate = statistics.median(self._unshared_rates.copy())
        # A quick connection suggests that the link could carry more of them than we have tried so far.
        untried = TUNING.assumed_connections * min(1.0, rate / TUNING.unhindered_rate)
        self._total_rates.append(rate * max(sharers, untried, 1.0))
        self.bandwidth = statistics.median(self._total_rates.copy())

    def request_bytes(self) -> int:
        """Returns the size, a power of two, at which a request spends most of its time on its body."""
        size = self.connection_rate * max(TUNING.request_seconds, 2 * self.latency)
        return min(TUNING.request_bytes, max(TUNING.least_request_bytes, 1 << round(size).bit_length()))

    def in_flight_bytes(self) -> int:
        """Returns how many bytes in flight fill the link without building a long queue on it."""
        one_request = self.latency + self.request_bytes() / self.connection_rate
        seconds = max(TUNING.queue_seconds, TUNING.link_headroom * one_request)
        return max(2 * TUNING.least_request_bytes, int(self.bandwidth * seconds))

    def window(self) -> int:
        """Returns how many bytes to prefetch ahead of a reader.

        A larger window would only waste more bytes if the reader stops.
        """
        in_flight = self.in_flight_bytes()
        return min(TUNING.window_bytes, max(in_flight, min(2 * in_flight, TUNING.short_window_bytes)))
