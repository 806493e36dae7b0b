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


class Prediction(NamedTuple):
    start: int
    stop: int
    is_alive: Callable[[], bool]


class _Columns:
    """A run of neighbouring columns that the reader asks for together."""

    def __init__(self, group: int) -> None:
        self.group = self.predicted = group
        self.streak = 0
        self.era = 0


class ParquetAdvisor:
    def __init__(self, metadata: Any, window: int) -> None:
        self._metadata, self._window = metadata, window
        self._groups = [i for i in range(metadata.num_row_groups) if metadata.row_group(i).num_rows]
        self._starts = [self._chunk(group, 0)[0] for group in range(len(self._groups))]
        self._wanted: dict[tuple[int, int], _Columns] = {}

    @classmethod
    def from_cache(
        cls, size: int, cached: Callable[[int, int], bytes | None], window: int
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
        chunk = self._metadata.row_group(self._groups[group]).column(column)
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        return start, start + chunk.total_compressed_size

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
        columns = self._wanted.get(span)
        if columns is None:
            columns = self._wanted[span] = _Columns(group)
            # A reader who starts at the first row group usually wants all; others may want just one.
            room, depth = self._window // max(4, len(self._wanted)), 0 if group else len(self._starts)
        elif group == columns.group:
            return []
        else:
            if group == columns.group + 1:
                columns.streak += 1
            else:  # a filter skipped some, so what is still queued is suspect
                columns.streak, columns.predicted, columns.era = 0, group, columns.era + 1
            room, depth = self._window // len(self._wanted), 4**columns.streak if columns.streak else 0
        columns.group = group
        predictions = []
        for later in range(group + 1, min(len(self._starts), group + 1 + depth)):
            start, stop = self._chunk(later, span[0])[0], self._chunk(later, span[1])[1]
            if (room := room - max(stop - start, 1 << 16)) < 0:
                break
            if later > columns.predicted:
                columns.predicted = later
                is_alive = functools.partial(_is_ahead, columns, later, columns.era)
                predictions.append(Prediction(start, stop, is_alive))
        return predictions


def _is_ahead(columns: _Columns, group: int, era: int) -> bool:
    return columns.era == era and group > columns.group


class _NoRowGroups:
    num_row_groups = 0
