"""Puts one file's policies together."""

from __future__ import annotations

from modfs._blocks.prefetch_queue import Prediction
from modfs._blocks.ram import CachedFile
from modfs._model.settings import Prefetch
from modfs._model.spans import aligned
from modfs._model.tuning import TUNING
from modfs._prefetch.parquet import ParquetAdvisor, Spending
from modfs._prefetch.random_access import RandomAccess
from modfs._prefetch.streams import NO_ADVICE, Advice, Shares, Streams
from modfs._runtime.link import Link


class Policy:
    def __init__(self, file: CachedFile, step: int, prefetch: Prefetch, shares: Shares, link: Link) -> None:
        self._file, self._step, self._prefetch, self._shares, self._link = file, step, prefetch, shares, link
        self._streams, self._random_access = (
            Streams(file, step, shares, link),
            RandomAccess(file, step, shares, link),
        )
        self._parquet: ParquetAdvisor | None = None

    def close(self) -> None:
        """The file's last handle is gone."""
        self._streams.close()
        self._random_access.close()

    def aligned(self, start: int, stop: int) -> range:
        return aligned(start, stop, self._step, self._file.size)

    def on_miss(
        self, start: int, stop: int, slack: int, has_cursor: bool, may_promote: bool = True
    ) -> tuple[range, Advice]:
        """Returns what to fetch now, and what later. ``slack`` is what a buffer will ask for next."""
        if self._prefetch and not self._parquet:
            self._parquet = ParquetAdvisor.from_cache(self._file.size, self._cached, self._spending)
        advice, end = self.on_first_read(start, stop, has_cursor), min(self._file.size, stop + slack)
        if advice.is_stream or self._parquet:
            return self.aligned(start, end), advice
        wanted = (
            self.aligned(start, end) if self._random_access.wants_blocks(start, end) else range(start, end)
        )
        if self._prefetch is True:
            more = self._random_access.missed(start) if may_promote else self._random_access.neighbour(wanted)
            advice = advice._replace(predictions=advice.predictions + more)
        return wanted, advice

    def on_first_read(self, start: int, stop: int, has_cursor: bool) -> Advice:
        if not self._prefetch:
            return NO_ADVICE
        if self._parquet and (predictions := self._parquet.advise(start, stop)) is not None:
            spans = [
                (self.aligned(prediction.start, prediction.stop), prediction.is_alive)
                for prediction in predictions
            ]
            return Advice([Prediction(span.start, span.stop, is_alive) for span, is_alive in spans])
        advice = self._streams.advise(start, stop, has_cursor)
        if self._prefetch is True and (rest := self._random_access.rest_of_run(start, stop)):
            return advice._replace(predictions=advice.predictions + rest)
        return advice

    def _spending(self) -> Spending:
        link = self._link
        sure = min(
            TUNING.window_bytes, int(self._shares.budget * TUNING.window_share), link.in_flight_bytes()
        )
        # A doubtful guess may take as long as the round trip that it would save.
        return Spending(sure, min(sure, int(link.bandwidth * link.latency)))

    def _cached(self, start: int, stop: int) -> bytes | None:
        extents = self._file.ready(start, stop)
        return (
            extents and b"".join(e.data[max(0, start - e.start) : stop - e.start] for e in extents if e.data)
        ) or None
