"""Estimates of a link's latency and bandwidth, from the requests that cross it."""

from __future__ import annotations

import collections
import statistics

from modfs._settings import KIB, MIB

_TYPICAL_LATENCY, _TYPICAL_RATE = 0.03, 50 * MIB
_PARALLEL_GAIN = 8  # how much more than one connection a link is taken to carry, until it shows
_SAMPLE_BYTES = 128 * KIB  # a shorter body says nothing about a rate
_SAMPLE_SECONDS = 0.1
_QUEUE_SECONDS = 0.15  # how long a reader's own miss may wait behind prefetch on a full link
_FIRST_PATIENCE, _LEAST_PATIENCE = 4.0, 2.0
_STRAGGLER_SECONDS, _STRAGGLER_FACTOR = 3.0, 20


class Link:
    """Takes no lock: a lost sample only blurs an estimate."""

    def __init__(self) -> None:
        self._waits: collections.deque[float] = collections.deque(maxlen=32)
        self._pauses: collections.deque[float] = collections.deque(maxlen=32)
        self._rates: collections.deque[float] = collections.deque(maxlen=16)
        self._measured: float | None = None
        self._sample_start, self._sample_bytes, self._last_arrival = 0.0, 0, 0.0
        self.saturated = False  # set while prefetch has more to ask than it may

    def replied(self, seconds: float) -> None:
        self._waits.append(seconds)

    def finished(self, size: int, seconds: float, longest_pause: float) -> None:
        self._pauses.append(longest_pause)
        if size >= _SAMPLE_BYTES and seconds > 0:
            self._rates.append(min(size / seconds, 4 * _TYPICAL_RATE))

    def received(self, size: int, now: float) -> None:
        if now - self._last_arrival > 1:  # an idle spell is no measure of the link
            self._sample_start, self._sample_bytes = now, 0
        self._last_arrival = now
        self._sample_bytes += size
        elapsed = now - self._sample_start
        if elapsed >= _SAMPLE_SECONDS and elapsed >= 2 * self.latency:
            rate, estimate = self._sample_bytes / elapsed, self.bandwidth
            if rate > estimate or self.saturated:
                self._measured = max(rate, estimate / 2)
            self._sample_start, self._sample_bytes = now, 0

    @property
    def latency(self) -> float:
        return min(self._waits.copy(), default=_TYPICAL_LATENCY)

    @property
    def bandwidth(self) -> float:
        """Bytes a second on all connections together."""
        return self._measured or _PARALLEL_GAIN * max(self._rates.copy(), default=_TYPICAL_RATE)

    def allowance(self) -> int:
        """The bytes in flight that fill the link without building a long queue on it."""
        return max(MIB, int(self.bandwidth * max(_QUEUE_SECONDS, 3 * self.latency)))

    def patience(self) -> float:
        """The silence after which a request counts as stalled, judging by its recent peers."""
        if not self._pauses:
            return _FIRST_PATIENCE
        return max(_LEAST_PATIENCE, 4 * max(self._pauses.copy()))

    def is_straggler(self, size: int, seconds: float) -> bool:
        """Says whether a body that trickles in is far slower than its recent peers."""
        if seconds < _STRAGGLER_SECONDS or len(self._rates) < 3:
            return False
        return size / seconds * _STRAGGLER_FACTOR < min(statistics.median(self._rates.copy()), MIB)
