"""Predicts a Parquet reader: whoever reads a column chunk wants that column in the next row groups.

The footer is parsed by pyarrow, and only when the program has imported it. A wrong guess costs bytes,
never correctness.
"""

from __future__ import annotations

import bisect
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from modfs._blocks.prefetch_queue import Prediction
from modfs._model.tuning import TUNING

_MAGIC = b"PAR1"


Span = tuple[int, int]  # a first and a last column


class Spending(NamedTuple):
    """The bytes to spend on guesses."""

    sure: int
    doubtful: int


class _Columns:
    """A run of neighbouring columns that the reader asks for together, and its row groups so far."""

    def __init__(self) -> None:
        self.read: set[int] = set()
        self.predicted: set[int] = set()

    def is_unread(self, group: int) -> bool:
        return group not in self.read


class ParquetAdvisor:
    def __init__(self, metadata: Any, spending: Callable[[], Spending]) -> None:
        self._metadata, self._spending = metadata, spending
        self._groups = [i for i in range(metadata.num_row_groups) if metadata.row_group(i).num_rows]
        self._groups_read: dict[int, None] = {}  # in order
        self._chunks: dict[tuple[int, int], tuple[int, int]] = {}
        self._wanted: dict[Span, _Columns] = {}
        self._starts = [self._chunk(group, 0)[0] for group in range(len(self._groups))]

    @classmethod
    def from_cache(
        cls, size: int, cached: Callable[[int, int], bytes | None], spending: Callable[[], Spending]
    ) -> ParquetAdvisor | None:
        """Needs the footer to be in the cache already, which shows that someone has read it."""
        parquet = sys.modules.get("pyarrow.parquet")
        tail = cached(size - 8, size) if parquet and size > 12 else None
        if not parquet or not tail or tail[4:] != _MAGIC:
            return None
        length = int.from_bytes(tail[:4], "little") + 8
        if length > size or not (footer := cached(size - length, size)):
            return None
        try:
            return cls(parquet.read_metadata(sys.modules["pyarrow"].BufferReader(footer)), spending)
        except Exception:  # the file only ends like Parquet, or its footer is encrypted
            return cls(_NoRowGroups, spending)

    def _chunk(self, group: int, column: int) -> tuple[int, int]:
        if (group, column) not in self._chunks:
            chunk = self._metadata.row_group(self._groups[group]).column(column)
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            self._chunks[group, column] = (start, start + chunk.total_compressed_size)
        return self._chunks[group, column]

    def advise(self, start: int, stop: int) -> list[Prediction] | None:
        """Returns None for a read that is no column chunk."""
        predictions: list[Prediction] | None = None
        first = max(0, bisect.bisect_right(self._starts, start) - 1)
        for group in range(first, bisect.bisect_left(self._starts, stop)):
            if columns := self._columns_read(group, start, stop):
                predictions = [*(predictions or ()), *self._predict(group, columns)]
        return predictions

    def _columns_read(self, group: int, start: int, stop: int) -> Span | None:
        columns = range(self._metadata.num_columns)
        low = bisect.bisect_right(columns, start, key=lambda c: self._chunk(group, c)[1])
        high = bisect.bisect_left(columns, stop, lo=low, key=lambda c: self._chunk(group, c)[0]) - 1

        def is_wanted(column: int) -> bool:  # and not just grazed by a buffer
            begin, end = self._chunk(group, column)
            return 2 * (min(stop, end) - max(start, begin)) >= end - begin

        low += low <= high and not is_wanted(low)
        high -= low <= high and not is_wanted(high)
        return (low, high) if low <= high else None

    def _predict(self, group: int, span: Span) -> list[Prediction]:
        is_new_group, is_new_span = group not in self._groups_read, span not in self._wanted
        self._wanted.setdefault(span, _Columns()).read.add(group)
        self._groups_read[group] = None
        read, room = list(self._groups_read), self._spending()
        # Whichever row groups a reader picks, it wants the same columns of each.
        sure = [(group, other) for other in list(self._wanted) if is_new_group]
        sure += [(other, span) for other in read[-TUNING.row_group_disorder :] if is_new_span]
        predictions = self._within(room.sure, sure)
        skipped = max(read) + 1 - len(read)
        if (
            0 in self._groups_read and skipped <= TUNING.row_group_disorder
        ):  # a scan, by threads that are out of step
            groups = range(max(0, group - TUNING.row_group_disorder), len(self._starts))
            share = room.sure // max(2, len(self._wanted))
            return predictions + self._within(share, ((g, span) for g in groups))
        return predictions + self._within(room.doubtful, [(g, span) for g in self._after_run(group)])

    def _after_run(self, group: int) -> range:
        """For a filter, or one of many workers: the longer a run of row groups, the likelier it goes on."""
        first = last = group
        while first - 1 in self._groups_read and group - first < TUNING.row_group_disorder:
            first -= 1
        while last + 1 in self._groups_read:
            last += 1
        length = last - first + 1
        depth = length - 1 if length < TUNING.growth else TUNING.growth * length
        return range(last + 1, min(last + 1 + depth, len(self._starts)))

    def _within(self, room: int, chunks: Iterable[tuple[int, Span]]) -> list[Prediction]:
        """Earlier guesses that are still unread use up the room too."""
        predictions = []
        for group, span in chunks:
            if group in (columns := self._wanted[span]).read:
                continue
            start, stop = self._chunk(group, span[0])[0], self._chunk(group, span[1])[1]
            if (room := room - max(stop - start, TUNING.head_bytes)) < 0:
                break
            if group not in columns.predicted:
                columns.predicted.add(group)
                predictions.append(Prediction(start, stop, functools.partial(columns.is_unread, group)))
        return predictions


class _NoRowGroups:
    num_row_groups = 0
