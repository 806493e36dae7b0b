"""Combines the prefetch heuristics for one file, which all its handles share.

The policy is told of two events: a miss, and the first read of bytes that are cached or on their way. A read
of a Parquet column chunk is left to ``ParquetAdvisor``. Any other goes to ``Streams``, and ``RandomAccess``
adds predictions of its own unless the ``prefetch`` setting is "sequential".

Throughout this package, ``step`` is the cache's block size. ``has_cursor`` is true for a long read at a
handle's position, and false for a read of an explicit range or the refill of a handle's small buffer.
"""

from __future__ import annotations

from modfs._blocks.ram import CachedFile
from modfs._model.settings import Prefetch
from modfs._model.spans import aligned
from modfs._model.tuning import TUNING
from modfs._prefetch.parquet import ParquetAdvisor, Spending, cached_footer
from modfs._prefetch.parquet_footer import chunks_by_row_group
from modfs._prefetch.random_access import RandomAccess
from modfs._prefetch.streams import NO_ADVICE, Advice, Shares, Streams
from modfs._runtime.link import Link


class Policy:
    def __init__(self, file: CachedFile, step: int, prefetch: Prefetch, shares: Shares, link: Link) -> None:
        self._file, self._step, self._prefetch, self._shares, self._link = file, step, prefetch, shares, link
        self._streams = Streams(file, step, shares, link)
        self._random_access = RandomAccess(file, step, shares, link)
        self._parquet: ParquetAdvisor | None = None
        self._has_seen_footer = False

    def close(self) -> None:
        """Ends the predictions, because the file's last handle has been closed."""
        self._streams.close()
        self._random_access.close()

    def aligned(self, start: int, stop: int) -> range:
        return aligned(start, stop, self._step, self._file.size)

    def on_miss(
        self, start: int, stop: int, slack: int, has_cursor: bool, may_promote: bool = True
    ) -> tuple[range, Advice]:
        """Returns the range to fetch now, and advice on what to prefetch.

        ``slack`` is how many more bytes the handle's buffer is about to ask for. ``may_promote`` allows the
        whole file to be predicted.
        """
        if (
            self._prefetch
            and not self._has_seen_footer
            and (footer := cached_footer(self._file.size, self._cached))
        ):
            self._has_seen_footer, chunks = True, chunks_by_row_group(footer, self._file.size)
            self._parquet = ParquetAdvisor(chunks, self._spending) if chunks else None
        if self._parquet:  # Whole blocks would be mostly the bytes of other columns.
            stop = self._parquet.to_end_of_chunk(start, stop)
        advice = self.on_first_read(start, stop, has_cursor)
        end = min(self._file.size, stop + slack)
        if self._parquet and not advice.is_stream:
            return range(start, end if has_cursor else stop), advice
        if advice.is_stream:
            return self.aligned(start, end), advice
        wanted = (
            self.aligned(start, end) if self._random_access.wants_blocks(start, end) else range(start, end)
        )
        if self._prefetch is True and may_promote:
            advice = advice._replace(predictions=advice.predictions + self._random_access.missed(start))
        return wanted, advice

    def on_first_read(self, start: int, stop: int, has_cursor: bool) -> Advice:
        if not self._prefetch:
            return NO_ADVICE
        if self._parquet and (predictions := self._parquet.advise(start, stop)) is not None:
            return Advice(predictions)
        advice = self._streams.advise(start, stop, has_cursor)
        if self._prefetch is True and (rest := self._random_access.rest_of_run(start, stop)):
            return advice._replace(predictions=advice.predictions + rest)
        return advice

    def _spending(self) -> Spending:
        link = self._link
        sure = min(
            TUNING.window_bytes, int(self._shares.budget * TUNING.window_share), link.in_flight_bytes()
        )
        # A doubtful prediction may occupy the link for as long as the round trip that it would save.
        return Spending(sure, min(sure, int(link.bandwidth * link.latency)))

    def _cached(self, start: int, stop: int) -> bytes | None:
        extents = self._file.ready(start, stop)
        return (
            extents and b"".join(e.view(max(0, start - e.start), stop - e.start) for e in extents)
        ) or None
