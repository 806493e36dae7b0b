"""Estimates of a link's latency and bandwidth, from the requests that cross it."""

from __future__ import annotations

import collections
import statistics
import time

from modfs._settings import KIB, MIB
from modfs.cache._store import MAX_REQUEST

_TYPICAL_LATENCY, _TYPICAL_RATE = 0.03, 50 * MIB
_PARALLEL_GAIN = 8  # how much more than one connection a link is taken to carry, until it shows
_UNHINDERED_RATE = 32 * MIB  # of one connection; below this, less is expected of more
_SAMPLE_BYTES = 128 * KIB  # a shorter body says nothing about a rate
_SAMPLE_SECONDS = 0.1
_QUEUE_SECONDS = 0.15  # how long a reader's own miss may wait behind prefetch on a full link
_HEADROOM = 1.5  # over what is needed, so that a link which could carry more can show it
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
        self.latency, self._patience = _TYPICAL_LATENCY, _FIRST_PATIENCE
        self._is_saturated = False

    def set_saturated(self, is_saturated: bool) -> None:
        """Prefetch has more to ask than it may. Only then does a low rate tell of the link."""
        if is_saturated and not self._is_saturated:  # so drop the sample that began in easier times
            self._sample_start, self._sample_bytes = time.monotonic() + self.latency, 0
        self._is_saturated = is_saturated

    def replied(self, seconds: float) -> None:
        self._waits.append(seconds)
        self.latency = min(self._waits.copy())

    def finished(self, size: int, seconds: float, longest_pause: float) -> None:
        self._pauses.append(longest_pause)
        if max(4 * longest_pause, self._patience) > _LEAST_PATIENCE:
            self._patience = max(_LEAST_PATIENCE, 4 * max(self._pauses.copy()))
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
            if rate > estimate or self._is_saturated:
                self._measured = max(rate, estimate / 2)
            self._sample_start, self._sample_bytes = now, 0

    @property
    def bandwidth(self) -> float:
        """Bytes a second on all connections together."""
        if self._measured:
            return self._measured
        # A connection that is far slower than usual suggests that the link is the limit, not the store.
        rate = max(self._rates.copy(), default=_TYPICAL_RATE)
        return rate * min(_PARALLEL_GAIN, max(2, _PARALLEL_GAIN * rate / _UNHINDERED_RATE))

    def typical_latency(self) -> float:
        """``latency`` is the least, and this is what a request takes in practice."""
        return min(statistics.median(self._waits.copy() or [_TYPICAL_LATENCY]), 2 * self.latency)

    def allowance(self) -> int:
        """The bytes in flight that fill the link without building a long queue on it."""
        bandwidth, seconds = self.bandwidth, max(_QUEUE_SECONDS, 3 * self.latency)
        if bandwidth > 2 * _TYPICAL_RATE:  # many connections fill it, and each request takes time of its own
            seconds = max(seconds, _HEADROOM * (self.latency + MAX_REQUEST / _TYPICAL_RATE))
        return max(MIB, int(bandwidth * seconds))

    def patience(self) -> float:
        """The silence after which a request counts as stalled, judging by its recent peers."""
        return self._patience

    def is_straggler(self, size: int, seconds: float) -> bool:
        """Says whether a body that trickles in is far slower than its recent peers."""
        if seconds < _STRAGGLER_SECONDS or len(self._rates) < 3:
            return False
        return size / seconds * _STRAGGLER_FACTOR < min(statistics.median(self._rates.copy()), MIB)
