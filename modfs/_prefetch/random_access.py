"""Decides how much to fetch for a reader that jumps about: from only the bytes it asks for to the whole file.

We cannot predict where such a reader goes next, but we can weigh round trips against bytes. There are three
rules:

- ``missed`` *promotes* the file, which means that it prefetches all of it, once the misses have taken a
  quarter of the time that the download would. For example, at 30 ms a request and 100 MiB/s, 60 MiB take
  600 ms. So that file is promoted after 150 ms of round trips: one to open it, and four for misses.
- ``rest_of_run`` predicts that the reader will read on after a jump as far as it did after its last jumps.
- ``wants_blocks`` stops rounding small reads up to whole blocks where the rest of each block is wasted.

A prediction whose ``is_alive`` is ``file.handles.__len__`` stays alive while the file has an open handle.
"""

from __future__ import annotations

from modfs._blocks.prefetch_queue import Prediction
from modfs._blocks.ram import CachedFile
from modfs._model.spans import aligned
from modfs._model.tuning import TUNING
from modfs._prefetch.streams import Shares
from modfs._runtime.link import Link


class RandomAccess:
    def __init__(self, file: CachedFile, step: int, shares: Shares, link: Link) -> None:
        self._file, self._step, self._shares, self._link = file, step, shares, link
        # These count the misses, and estimate the time that their round trips have cost.
        self._misses, self._miss_seconds = 0, 0.0
        # This is the prediction of the whole file, or of a part of one that does not fit in the cache.
        self._promotion: Prediction | None = None
        self._was_partly_promoted = False
        # A run is the range that is read between two jumps. We keep the current run, and the lengths of the
        # last few runs.
        self._run = range(0)
        self._run_lengths = (0,) * TUNING.promotion_misses
        # A miss is lone if nothing is cached in its block or the two beside it. Once the count of lone misses
        # passes the limit, a lone miss no longer fetches its whole block.
        self._lone_misses = 0
        self._lone_miss_limit = TUNING.lone_misses

    def close(self) -> None:
        self._promotion = None

    def wants_blocks(self, start: int, stop: int) -> bool:
        """Says whether to round a miss up to whole blocks.

        The answer is no only for small, isolated reads of a file that is larger than both ``huge_file_bytes``
        and half the cache.
        """
        file, step = self._file, self._step
        if file.size <= max(TUNING.huge_file_bytes, self._shares.budget // 2) or stop - start > step // 2:
            return True
        block = start - start % step
        nearby = [part for part in file.survey(block - step, block + 2 * step) if not isinstance(part, range)]
        if not nearby:
            self._lone_misses += 1
            # With several handles we keep to whole blocks, since another handle may use the rest.
            return self._lone_misses <= self._lone_miss_limit or len(file.handles) > 1
        if self._lone_misses and any(extent.stop - extent.start < step for extent in nearby):
            # A whole block would have saved this request, so we now require twice as much evidence.
            self._lone_misses, self._lone_miss_limit = 0, 2 * self._lone_miss_limit
        return True

    def missed(self, position: int) -> list[Prediction]:
        """Notes a miss, and predicts the whole file once that looks cheaper than further misses.

        If the file does not fit in its share of the cache, a part of it is predicted instead, and only once.
        The size of that part is twice the share minus the file's size. So it shrinks as the file grows, and a
        file of twice the share gets nothing.
        """
        self._misses += 1
        # The first miss counts twice, to include the round trip that opened the file.
        self._miss_seconds += self._link.typical_latency * (2 if self._misses == 1 else 1)
        promotion, file = self._promotion, self._file
        # The queue advances ``start`` as it sends requests, so a promotion is under way until its ``start``
        # reaches its ``stop``.
        if promotion is not None and promotion.start < promotion.stop:
            return []
        if promotion is not None:  # It has all been requested, so this miss means an eviction.
            self._misses, self._miss_seconds, self._promotion = 0, 0.0, None
        size = min(file.size, int(2 * self._shares.budget * TUNING.promotion_share) - file.size)
        if (
            size <= 0
            or self._was_partly_promoted
            or not self._is_worth_it()
            or not self._shares.admit(file, size)
        ):
            return []
        start = min(position, file.size - size)
        self._was_partly_promoted = size < file.size
        self._promotion = Prediction(start - start % self._step, start + size, self._is_still_worth_it)
        return [self._promotion]

    def rest_of_run(self, start: int, stop: int) -> list[Prediction]:
        """Notes a read. If it is a jump, predicts as much as the shortest of the last runs.

        For example, a reader of an archive has read 300, 200 and 400 KiB after its last three jumps. At its
        next jump, 200 KiB are predicted.
        """
        if self._run.start <= start <= self._run.stop + self._step:
            self._run = range(self._run.start, max(stop, self._run.stop))
            return []
        self._run_lengths, self._run = (*self._run_lengths[1:], len(self._run)), range(start, stop)
        # The prediction must add more than half a block to this read, and must fit in one short request.
        if not stop - start + self._step // 2 < (usual := min(self._run_lengths)) <= TUNING.first_read_bytes:
            return []
        span = aligned(start, start + usual, self._step, self._file.size)
        return [Prediction(span.start, span.stop, self._file.handles.__len__)]

    def _is_worth_it(self) -> bool:
        rest = self._file.size - self._file.cached
        if rest <= TUNING.first_read_bytes:
            return rest > 0
        misses_cost_enough = TUNING.promotion_eagerness * self._miss_seconds >= rest / self._link.bandwidth
        return self._misses >= TUNING.promotion_misses and misses_cost_enough

    def _is_still_worth_it(self) -> bool:
        if self._promotion is not None and not self._is_worth_it():  # The link is slower than estimated.
            self._promotion = None
        return self._promotion is not None
