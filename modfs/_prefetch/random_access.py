"""Decides how much to fetch for a reader who jumps about: from only its own bytes to the whole file."""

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
        self._misses, self._miss_seconds = 0, 0.0
        self._promotion: Prediction | None = None
        self._has_had_a_part = False
        self._run, self._runs = range(0), (0,) * TUNING.promotion_misses  # and the lengths of the last
        self._lone_misses, self._proof = 0, TUNING.lone_misses

    def close(self) -> None:
        self._promotion = None

    def wants_blocks(self, start: int, stop: int) -> bool:
        """Small, lone pieces of a file that is too large to keep are fetched without whole blocks."""
        file, step = self._file, self._step
        if file.size <= max(TUNING.huge_file_bytes, self._shares.budget // 2) or stop - start > step // 2:
            return True
        block = start - start % step
        nearby = [part for part in file.survey(block - step, block + 2 * step) if not isinstance(part, range)]
        if not nearby:
            self._lone_misses += 1
            # Other handles could share a block's fetch.
            return self._lone_misses <= self._proof or len(file.handles) > 1
        if self._lone_misses and any(extent.stop - extent.start < step for extent in nearby):
            self._lone_misses, self._proof = 0, 2 * self._proof  # a whole block would have saved a request
        return True

    def missed(self, position: int) -> list[Prediction]:
        """Notes a round trip, and returns the whole file once that is the better buy.

        Of a file that does not fit it returns a part, once, and the less the larger the file is.
        """
        self._misses += 1
        self._miss_seconds += self._link.typical_latency * (2 if self._misses == 1 else 1)  # opening too
        promotion, file = self._promotion, self._file
        if promotion is not None and promotion.start < promotion.stop:
            return []
        if promotion is not None:  # it is done, so more misses mean eviction
            self._misses, self._miss_seconds, self._promotion = 0, 0.0, None
        size = min(file.size, int(2 * self._shares.budget * TUNING.promotion_share) - file.size)
        if size <= 0 or self._has_had_a_part or not self._is_worth_it() or not self._shares.admit(file, size):
            return []
        start, self._has_had_a_part = min(position, file.size - size), size < file.size
        self._promotion = Prediction(start - start % self._step, start + size, self._is_still_worth_it)
        return [self._promotion]

    def rest_of_run(self, start: int, stop: int) -> list[Prediction]:
        """A reader who went on for a while after each of its last jumps, as in an archive, will again."""
        if self._run.start <= start <= self._run.stop + self._step:
            self._run = range(self._run.start, max(stop, self._run.stop))
            return []
        self._runs, self._run = (*self._runs[1:], len(self._run)), range(start, stop)
        if not stop - start + self._step // 2 < (usual := min(self._runs)) <= TUNING.first_read_bytes:
            return []
        span = aligned(start, start + usual, self._step, self._file.size)
        return [Prediction(span.start, span.stop, self._file.handles.__len__)]

    def neighbour(self, wanted: range) -> list[Prediction]:
        """For a caller who names its ranges, one after another: as much again, beside the one it missed."""
        file, link = self._file, self._link
        self._misses += 1
        is_cheap = len(wanted) <= link.connection_rate * link.latency / TUNING.growth
        if self._misses < TUNING.promotion_misses or file.size > TUNING.huge_file_bytes or not is_cheap:
            return []
        wasted = sum(extent.wasted for extent in file.extents.copy())
        if wasted > (file.cached - wasted) * TUNING.waste_share:
            return []
        pair = aligned(
            wanted.start, wanted.start + 1, 2 * (len(wanted) + -len(wanted) % self._step), file.size
        )
        return [Prediction(pair.start, pair.stop, file.handles.__len__)]

    def _is_worth_it(self) -> bool:
        rest = self._file.size - self._file.cached
        if rest <= TUNING.first_read_bytes:
            return rest > 0
        has_paid = TUNING.promotion_eagerness * self._miss_seconds >= rest / self._link.bandwidth
        return self._misses >= TUNING.promotion_misses and has_paid

    def _is_still_worth_it(self) -> bool:
        if self._promotion is not None and not self._is_worth_it():  # the link is slower than it looked
            self._promotion = None
        return self._promotion is not None
