"""Predicts which files of a listing a job will read next, and which parts of them. It does no I/O.

A job that reads many small files waits a round trip for each, and prefetch within a file cannot help. So we
look for a constant *stride* between the indexes of the files in the sorted listing, and assume that the next
files will be read in the same places as the last two were (their *footprints*).

For example, a job reads only the footers of files 0, 4 and 8. The stride is 4, so the footers of files 12 and
16 are predicted. The number of files ahead doubles whenever the job still has to wait.

A *credit* of bytes limits the waste. Each prediction is charged to the credit. When the job reads the file,
the bytes that it reads are refunded, up to that charge. The credit also grows by a share of all the bytes
read. So a job that does not follow the listing wastes only the initial credit and a share of what it needs
anyway.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from modfs._model.spans import aligned, merged
from modfs._model.tuning import TUNING

Spans = list[range]


class Footprint(NamedTuple):
    """The blocks of a file that were read."""

    spans: Spans
    size: int


def total(spans: Iterable[range]) -> int:
    return sum(map(len, spans))


def _lies_within(spans: Spans, outer: range, size: int, step: int) -> bool:
    """Says whether the blocks of ``outer`` cover all the spans.

    ``outer`` counts from the end of the file if it starts below 0.
    """
    start, stop = (size + outer.start, size) if outer.start < 0 else (outer.start, outer.stop)
    blocks = aligned(start, stop, step, size)
    return all(blocks.start <= span.start and span.stop <= blocks.stop for span in spans)


class FileOrder:
    """Follows the reads of one kind of file, by their indexes in the listing."""

    def __init__(self, step: int) -> None:
        self.step, self._credit = step, float(TUNING.waste_credit_bytes)
        # These are the indexes of the files that the job opened last, oldest first.
        # ``_stride_of`` needs at most four of them.
        self._recent: collections.deque[int] = collections.deque(maxlen=4)
        self._footprints: collections.deque[Footprint] = collections.deque(maxlen=2)
        # The stride is 0 while there is no pattern. The next index is the first that is not yet predicted.
        self._stride = self._next_index = 0
        # At most this many predicted files may be waiting for the reader.
        self._depth = TUNING.least_files_ahead
        # This maps each predicted file that the reader has yet to reach to the number of bytes predicted.
        self._ahead: dict[int, int] = {}
        # This does the same for files of which only the head (the first request) was predicted.
        self._heads: dict[int, int] = {}

    def forget_indexes(self) -> None:
        """Forgets every index, because the listing has changed and they now mean other files."""
        self._recent.clear()
        self._stride, self._ahead, self._heads = 0, {}, {}

    def visit(self, index: int) -> int:
        """Notes that the job has opened a file, and returns how many bytes of it were predicted."""
        self._recent.append(index)
        head_bytes = self._heads.pop(index, 0)
        if index in self._ahead:
            return self._ahead.pop(index)
        if stride := self._stride_of(list(self._recent)):
            following = (max if stride > 0 else min)(list(self._recent)[-2:]) + stride
            # A slow thread may open a file that the predictions have already passed. That must not restart
            # them, so we test whether ``(_next_index - following) / stride`` lies between 0 and
            # ``2 * most_files_ahead``. The code multiplies that test by the stride squared, which is positive
            # even for a negative stride.
            is_already_predicted = (
                0 <= (self._next_index - following) * stride <= 2 * TUNING.most_files_ahead * stride**2
            )
            if stride != self._stride or not is_already_predicted:
                self._stride, self._next_index, self._ahead = stride, following, {}
        elif not self._ahead:
            self._stride = 0
        return head_bytes

    @staticmethod
    def _stride_of(recent: list[int]) -> int:
        """Returns the constant step between the recent indexes, or 0 if there is none.

        A step of 1 between the first two files is enough. Otherwise it takes three files in order, or four in
        any order, since threads keep the order only roughly.
        """
        if len(recent) == 2 and recent[1] - recent[0] == 1:
            return 1
        for run, length in ((recent[-3:], 3), (sorted(recent), 4)):
            steps = {after - before for before, after in itertools.pairwise(run)}
            if len(run) == length and len(steps) == 1:
                return steps.pop()
        return 0

    def go_further_ahead(self) -> None:
        """Doubles the depth, because the reader has had to wait for a file that was prefetched."""
        self._depth = min(TUNING.most_files_ahead, 2 * self._depth)

    def learn(self, footprint: Footprint, prefetched: int) -> None:
        """Records how a file was read, refunds its prediction as far as it was used, and earns credit."""
        used = total(footprint.spans)
        earned = min(used, prefetched) + used * TUNING.waste_share
        self._credit = min(self._credit + earned, TUNING.window_bytes)
        self._footprints.append(footprint)

    def predictions(
        self, count: int, size_of: Callable[[int], int], room: int, free: range
    ) -> Iterator[tuple[int, Spans]]:
        """Yields the indexes of the files to prefetch, each with the ranges to fetch.

        ``count`` is the number of listed files. ``room`` limits the predicted bytes of all the files that the
        reader has yet to reach, and one file may take half of it. ``free`` is a range that each file's first
        request brings anyway, so a file of which nothing else is wanted is left out.
        """
        if not self._stride or not self._footprints:
            return
        latest = self._recent[-1]
        for index in [i for i in self._ahead if (latest - i) // self._stride > 2 * self._depth]:
            del self._ahead[index]  # The reader is far past this file, so it has skipped it.
        most, room = room // 2, room - sum(self._ahead.values())
        while len(self._ahead) < self._depth and 0 <= (index := self._next_index) < count:
            spans = self._wanted(size_of(index), most)
            if _lies_within(spans, free, size_of(index), self.step):
                spans = []
            if (size := total(spans)) > room:
                return
            if (cost := size - self._heads.get(index, 0)) > self._credit:
                if not free:
                    yield from self._predict_heads(count, size_of, most)
                return
            self._heads.pop(index, None)
            self._ahead[index] = size
            self._next_index, self._credit, room = index + self._stride, self._credit - cost, room - size
            if spans:
                yield index, spans

    def _predict_heads(
        self, count: int, size_of: Callable[[int], int], most: int
    ) -> Iterator[tuple[int, Spans]]:
        """Predicts only the first request of the next files, when the credit is too low for more.

        Each of those files then takes one round trip less.
        """
        stride = self._stride
        following = range(self._next_index, count if stride > 0 else -1, stride)
        following = following[: len(self._ahead) + TUNING.least_files_ahead]
        self._heads = {index: cost for index, cost in self._heads.items() if index in following}
        for index in [index for index in following if index not in self._heads]:
            spans = [span[: TUNING.head_bytes] for span in self._wanted(size_of(index), most)[:1]]
            if 0 < (cost := total(spans)) <= self._credit:
                self._heads[index], self._credit = cost, self._credit - cost
                yield index, spans

    def _wanted(self, size: int, most: int) -> Spans:
        """Applies the recent footprints to a file of this size, and keeps up to about ``most`` bytes.

        If the job read most of a recent file, or at least ``short_window_bytes`` of it, then this file is
        predicted as one range from its start.
        """
        step, wanted = self.step, list[range]()
        for spans, old_size in self._footprints:
            if total(spans) >= min(old_size * TUNING.whole_file_share, TUNING.short_window_bytes):
                return [range(min(size, max(step, most // step * step)))]
            # A span that reached the end of its file is taken for a footer, so it moves to the end of this
            # one.
            for span in spans:
                start, stop = (size - len(span), size) if span.stop == old_size else (span.start, span.stop)
                wanted.append(aligned(start, stop, step, size))
        wanted = merged(wanted)
        return [
            s
            for s, so_far in zip(wanted, itertools.accumulate(map(len, wanted)), strict=True)
            if so_far <= most
        ]
