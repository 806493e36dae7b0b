"""Decides which listed files a job will read next, and what of them. It does no I/O."""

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
    """``outer`` counts from the end of the file if it starts below 0."""
    start, stop = (size + outer.start, size) if outer.start < 0 else (outer.start, outer.stop)
    blocks = aligned(start, stop, step, size)
    return all(blocks.start <= span.start and span.stop <= blocks.stop for span in spans)


class FileOrder:
    """Follows the reads of one kind of file, by their places in the listing.

    Guesses are paid from a credit that reading earns. One that is read is refunded and one that is not
    stays paid, so a job that does not follow the listing wastes only a share of what it needs anyway.
    """

    def __init__(self, step: int) -> None:
        self._step, self._credit = step, float(TUNING.waste_credit_bytes)
        self._recent: collections.deque[int] = collections.deque(maxlen=4)
        self._footprints: collections.deque[Footprint] = collections.deque(maxlen=2)
        self._stride = self._front = 0
        self._depth = TUNING.least_files_ahead
        self._ahead: dict[int, int] = {}  # the bytes of each guess that the reader has yet to reach
        self._opened: dict[int, int] = {}  # the same, for files of which only the first request was guessed

    def renumber(self) -> None:
        """The listing has changed, and the places with it."""
        self._recent.clear()
        self._stride, self._ahead, self._opened = 0, {}, {}

    def visit(self, index: int) -> int:
        """Returns the bytes that were guessed of this file."""
        self._recent.append(index)
        opened = self._opened.pop(index, 0)
        if index in self._ahead:
            return self._ahead.pop(index)
        if stride := self._stride_of(list(self._recent)):
            following = (max if stride > 0 else min)(list(self._recent)[-2:]) + stride
            is_a_straggler = (
                0 <= (self._front - following) * stride <= 2 * TUNING.most_files_ahead * stride**2
            )
            if stride != self._stride or not is_a_straggler:
                self._stride, self._front, self._ahead = stride, following, {}
        elif not self._ahead:
            self._stride = 0
        return opened

    @staticmethod
    def _stride_of(recent: list[int]) -> int:
        if len(recent) == 2 and recent[1] - recent[0] == 1:
            return 1
        for run, length in ((recent[-3:], 3), (sorted(recent), 4)):  # threads keep the order only roughly
            steps = {after - before for before, after in itertools.pairwise(run)}
            if len(run) == length and len(steps) == 1:
                return steps.pop()
        return 0

    def go_further_ahead(self) -> None:
        """The reader has had to wait for a file that was prefetched."""
        self._depth = min(TUNING.most_files_ahead, 2 * self._depth)

    def learn(self, footprint: Footprint, prefetched: int) -> None:
        used = total(footprint.spans)
        earned = min(used, prefetched) + used * TUNING.waste_share
        self._credit = min(self._credit + earned, TUNING.window_bytes)
        self._footprints.append(footprint)

    def predictions(
        self, count: int, size_of: Callable[[int], int], room: int, free: range
    ) -> Iterator[tuple[int, Spans]]:
        """Yields the places of the files to prefetch, each with its parts.

        ``room`` is for the bytes of all the files that the reader has yet to reach. ``free`` is a range that
        each file's first request brings anyway, so a file of which nothing else is wanted is left out.
        """
        if not self._stride or not self._footprints:
            return
        latest = self._recent[-1]
        for index in [i for i in self._ahead if (latest - i) // self._stride > 2 * self._depth]:
            del self._ahead[index]  # passed over
        most, room = room // 2, room - sum(self._ahead.values())
        while len(self._ahead) < self._depth and 0 <= (index := self._front) < count:
            spans = self._wanted(size_of(index), most)
            if _lies_within(spans, free, size_of(index), self._step):
                spans = []
            if (size := total(spans)) > room:
                return
            if (cost := size - self._opened.get(index, 0)) > self._credit:
                if not free:
                    yield from self._openings(count, size_of, most)
                return
            self._opened.pop(index, None)
            self._ahead[index] = size
            self._front, self._credit, room = index + self._stride, self._credit - cost, room - size
            if spans:
                yield index, spans

    def _openings(self, count: int, size_of: Callable[[int], int], most: int) -> Iterator[tuple[int, Spans]]:
        """What is left of the credit opens the next files, so that each will take a round trip less."""
        stride = self._stride
        following = range(self._front, count if stride > 0 else -1, stride)
        following = following[: len(self._ahead) + TUNING.least_files_ahead]
        self._opened = {index: cost for index, cost in self._opened.items() if index in following}
        for index in [index for index in following if index not in self._opened]:
            spans = [span[: TUNING.head_bytes] for span in self._wanted(size_of(index), most)[:1]]
            if 0 < (cost := total(spans)) <= self._credit:
                self._opened[index], self._credit = cost, self._credit - cost
                yield index, spans

    def _wanted(self, size: int, most: int) -> Spans:
        step, wanted = self._step, list[range]()
        for spans, old_size in self._footprints:
            if total(spans) >= min(old_size * TUNING.whole_file_share, TUNING.short_window_bytes):
                return [range(min(size, max(step, most // step * step)))]
            for span in spans:  # a footer keeps its distance from the end
                start, stop = (size - len(span), size) if span.stop == old_size else (span.start, span.stop)
                wanted.append(aligned(start, stop, step, size))
        wanted = merged(wanted)
        return [
            s
            for s, so_far in zip(wanted, itertools.accumulate(map(len, wanted)), strict=True)
            if so_far <= most
        ]
