"""Predicts a Parquet reader: whoever reads a column chunk wants that column in the next row groups.

The footer is parsed by pyarrow, and only when the program has imported it. A wrong guess costs bytes,
never correctness.
"""

from __future__ import annotations

import bisect
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

_MAGIC = b"PAR1"
_DISORDER = 16
_LEAST_COST = 256 << 10  # of a request, which bounds their number


class Prediction(NamedTuple):
    start: int
    stop: int
    is_alive: Callable[[], bool]


class _Columns:
    """A run of neighbouring columns that the reader asks for together, and its row groups so far."""

    def __init__(self) -> None:
        self.read: set[int] = set()
        self.predicted: set[int] = set()

    def is_unread(self, group: int) -> bool:
        return group not in self.read


class ParquetAdvisor:
    def __init__(self, metadata: Any, window: Callable[[], int]) -> None:
        self._metadata, self._window = metadata, window
        self._groups = [i for i in range(metadata.num_row_groups) if metadata.row_group(i).num_rows]
        self._groups_read: set[int] = set()
        self._chunks: dict[tuple[int, int], tuple[int, int]] = {}
        self._wanted: dict[tuple[int, int], _Columns] = {}
        self._starts = [self._chunk(group, 0)[0] for group in range(len(self._groups))]

    @classmethod
    def from_cache(
        cls, size: int, cached: Callable[[int, int], bytes | None], window: Callable[[], int]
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
            return cls(parquet.read_metadata(sys.modules["pyarrow"].BufferReader(footer)), window)
        except Exception:  # the file only ends like Parquet, or its footer is encrypted
            return cls(_NoRowGroups, window)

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

    def _columns_read(self, group: int, start: int, stop: int) -> tuple[int, int] | None:
        columns = range(self._metadata.num_columns)
        low = bisect.bisect_right(columns, start, key=lambda c: self._chunk(group, c)[1])
        high = bisect.bisect_left(columns, stop, lo=low, key=lambda c: self._chunk(group, c)[0]) - 1

        def is_wanted(column: int) -> bool:  # and not just grazed by a buffer
            begin, end = self._chunk(group, column)
            return 2 * (min(stop, end) - max(start, begin)) >= end - begin

        low += low <= high and not is_wanted(low)
        high -= low <= high and not is_wanted(high)
        return (low, high) if low <= high else None

    def _predict(self, group: int, span: tuple[int, int]) -> list[Prediction]:
        columns = self._wanted.setdefault(span, _Columns())
        columns.read.add(group)
        self._groups_read.add(group)
        # Whoever starts further in may be one of many workers that each want a single row group.
        if group and len(self._groups_read) == 1:
            return []
        # A reader's threads ask a little out of order. Row groups that a filter skipped use up the room.
        first = max(min(self._groups_read.copy()), group - _DISORDER)
        room, predictions = self._window() // max(2, len(self._wanted)), []
        for other in filter(columns.is_unread, range(first, len(self._starts))):
            start, stop = self._chunk(other, span[0])[0], self._chunk(other, span[1])[1]
            if (room := room - max(stop - start, _LEAST_COST)) < 0:
                break
            if other not in columns.predicted:
                columns.predicted.add(other)
                predictions.append(Prediction(start, stop, functools.partial(columns.is_unread, other)))
        return predictions


class _NoRowGroups:
    num_row_groups = 0
