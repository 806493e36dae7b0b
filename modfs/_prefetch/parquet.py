"""Predicts the column chunks that a Parquet reader will want next.

A Parquet file is a series of row groups, each with one chunk for each column. A reader of a few columns skips
the other chunks, so its reads look random. But the footer says where every chunk is, and a reader wants the
same columns of each row group that it picks.

For example, a reader has read columns 2 and 7 of row group 0. Since it began at the first row group, it is
taken to be scanning, and those columns of the following row groups are predicted. A reader that began at row
group 40 may be filtering, so it gets later row groups only once it has read consecutive ones.

A wrong prediction wastes bytes, but cannot cause a wrong result.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from modfs._blocks.prefetch_queue import Prediction
from modfs._model.tuning import TUNING
from modfs._prefetch.parquet_footer import Chunk

_MAGIC = b"PAR1"


Span = tuple[int, int]  # These are the first and the last column of a run, both included.


class Spending(NamedTuple):
    """How many bytes may be prefetched for predictions that are nearly sure, and for doubtful ones."""

    sure: int
    doubtful: int


class _Columns:
    """Records which row groups were read or predicted, for a run of columns that are requested together."""

    def __init__(self) -> None:
        self.read: set[int] = set()
        self.predicted: set[int] = set()

    def is_unread(self, group: int) -> bool:
        return group not in self.read


def is_parquet(path: str) -> bool:
    return path.endswith((".parquet", ".parq", ".pq"))


def cached_footer(size: int, cached: Callable[[int, int], bytes | None]) -> bytes | None:
    """Returns the footer if the file is Parquet and the footer is cached, which suggests that it was read."""
    # A Parquet file ends with its footer, the footer's length in 4 bytes, and the magic number.
    # It also starts with the 4-byte magic number, so a file of 12 bytes or fewer has no footer.
    tail = cached(size - 8, size) if size > 12 else None
    if not tail or tail[4:] != _MAGIC:
        return None
    length = int.from_bytes(tail[:4], "little") + 8
    return cached(size - length, size) if length <= min(size, TUNING.parquet_footer_bytes) else None


class ParquetAdvisor:
    def __init__(self, chunks: list[list[Chunk]], spending: Callable[[], Spending]) -> None:
        """``chunks`` is indexed by row group and column. It has no empty row groups."""
        self._chunks, self._spending = chunks, spending
        # The dict serves as a set that remembers the order in which the row groups were first read.
        self._groups_read: dict[int, None] = {}
        # This has an entry for each run of columns that the reader has asked for.
        self._wanted: dict[Span, _Columns] = {}
        self._starts = [group[0][0] for group in chunks]

    def to_end_of_chunk(self, start: int, stop: int) -> int:
        """Returns how far to fetch, so that a small chunk which is read in pieces takes one request."""
        if (group := bisect.bisect_right(self._starts, start) - 1) < 0:
            return stop
        chunks = self._chunks[group]
        end = chunks[bisect.bisect_right(chunks, start, key=lambda chunk: chunk[0]) - 1][1]
        return end if stop < end <= start + TUNING.head_bytes else stop

    def advise(self, start: int, stop: int) -> list[Prediction] | None:
        """Returns the predictions that follow from a read, or None if it covers no column chunk."""
        predictions: list[Prediction] | None = None
        first = max(0, bisect.bisect_right(self._starts, start) - 1)
        for group in range(first, bisect.bisect_left(self._starts, stop)):
            if columns := self._columns_read(group, start, stop):
                predictions = [*(predictions or ()), *self._predict(group, columns)]
        return predictions

    def _columns_read(self, group: int, start: int, stop: int) -> Span | None:
        columns = range(len(self._chunks[group]))
        low = bisect.bisect_right(columns, start, key=lambda c: self._chunks[group][c][1])
        high = bisect.bisect_left(columns, stop, lo=low, key=lambda c: self._chunks[group][c][0]) - 1

        def is_wanted(column: int) -> bool:
            """A chunk counts only if at least half is read, since a buffered read may spill into it."""
            begin, end = self._chunks[group][column]
            return 2 * (min(stop, end) - max(start, begin)) >= end - begin

        if low <= high and not is_wanted(low):
            low += 1
        if low <= high and not is_wanted(high):
            high -= 1
        return (low, high) if low <= high else None

    def _predict(self, group: int, span: Span) -> list[Prediction]:
        is_new_group, is_new_span = group not in self._groups_read, span not in self._wanted
        self._wanted.setdefault(span, _Columns()).read.add(group)
        self._groups_read[group] = None
        read, room = list(self._groups_read), self._spending()
        # A reader wants the same columns of each row group that it picks. So a new row group gets all the
        # known columns, and new columns are predicted for the recent row groups.
        sure = [(group, other) for other in list(self._wanted) if is_new_group]
        sure += [(other, span) for other in read[-TUNING.row_group_disorder :] if is_new_span]
        predictions = self._within(room.sure, sure)
        skipped = max(read) + 1 - len(read)
        # A reader that has read the first row group and skipped few is scanning the file. Its threads may be
        # out of step, so the prediction also covers some earlier row groups.
        if 0 in self._groups_read and skipped <= TUNING.row_group_disorder:
            groups = range(max(0, group - TUNING.row_group_disorder), len(self._starts))
            share = room.sure // max(2, len(self._wanted))
            return predictions + self._within(share, ((g, span) for g in groups))
        return predictions + self._within(room.doubtful, [(g, span) for g in self._after_run(group)])

    def _after_run(self, group: int) -> range:
        """Returns the row groups to predict after the run of consecutive ones that contains ``group``.

        This serves a reader that filters, or is one of many workers. The longer a run is, the likelier it is
        to go on: runs of 1, 2, 3 and 4 row groups predict 0, 1, 2 and 16 more.
        """
        first = last = group
        while first - 1 in self._groups_read and group - first < TUNING.row_group_disorder:
            first -= 1
        while last + 1 in self._groups_read:
            last += 1
        length = last - first + 1
        depth = length - 1 if length < TUNING.growth else TUNING.growth * length
        return range(last + 1, min(last + 1 + depth, len(self._starts)))

    def _within(self, room: int, chunks: Iterable[tuple[int, Span]]) -> list[Prediction]:
        """Predicts the unread chunks, in order, until ``room`` bytes are used up.

        Chunks that were predicted earlier and are still unread count too, but are not predicted again.
        """
        predictions = []
        for group, span in chunks:
            if group in (columns := self._wanted[span]).read:
                continue
            start, stop = self._chunks[group][span[0]][0], self._chunks[group][span[1]][1]
            if (room := room - max(stop - start, TUNING.head_bytes)) < 0:
                break
            if group not in columns.predicted:
                columns.predicted.add(group)
                predictions.append(Prediction(start, stop, functools.partial(columns.is_unread, group)))
        return predictions
