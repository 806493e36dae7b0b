"""A snapshot that reads through the tiers, and acts on the read-ahead policy's advice."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator

from modfs._blocks.backend import Place
from modfs._blocks.guesses import Guess
from modfs._blocks.ram import Extent, Fill, RamTier
from modfs._files.snapshot import Snapshot
from modfs._model.errors import PluginError
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._prefetch.policy import Policy
from modfs._prefetch.streams import NO_ADVICE, Advice, Shares
from modfs._runtime import pool

_shares: weakref.WeakKeyDictionary[RamTier, Shares] = weakref.WeakKeyDictionary()


def identity(place: Place, info: Info) -> tuple[Hashable, Hashable, int]:
    """The key, the version and the size under which the RAM tier keeps a file."""
    if info.version is None:  # nothing shows that another handle sees the same bytes
        return object(), None, info.size or 0
    return tuple(place), (info.version, info.content_encoding), info.size or 0


class CachedSnapshot(Snapshot):
    """A hit takes no lock and no worker. A miss goes to a worker, which returns the extents."""

    def __init__(self, place: Place, info: Info, fill: Fill) -> None:
        super().__init__(place, info, fill)
        self._ram, self._counters = place.backend.ram, place.backend.counters
        self._is_guessing, self._last_block = True, -1
        self._file = self._ram.attach(*identity(place, info), self)

    @property
    def _policy(self) -> Policy:
        ram, file, backend = self._ram, self._file, self.place.backend
        if file.policy is None:
            shares = _shares.get(ram) or _shares.setdefault(ram, Shares(ram.budget))
            file.policy = Policy(file, ram.block_size, backend.settings.prefetch, shares, backend.link)
        policy: Policy = file.policy
        return policy

    def seed(self, start: int, data: bytes) -> None:
        super().seed(start, data)
        self._ram.seed(self._file, start, data)
        self._last_block = start // self._ram.block_size  # it has been counted as a miss

    def discard(self) -> None:
        super().discard()
        pool.call(self._ram.drop, self._file, 0, self.size)

    def guess(self, spans: Iterable[range]) -> list[pool.Task[None]]:
        """Starts on parts of a file that nobody has opened yet."""
        ram, file, tasks = self._ram, self._file, list[pool.Task[None]]()
        for extent in file.extents.copy() if self.head[1] and len(file.handles) == 1 else ():
            extent.is_guess = True
        for span in spans:
            longest = min(max(TUNING.first_read_bytes, len(span) // 4), TUNING.request_bytes)
            longest += -longest % ram.block_size
            wanted = range(span.start, min(span.stop, self.size))
            ram.claim(file, wanted, longest, ram.fetch_with(self._fill, tasks), is_guess=True)
        for task in tasks:
            task.start(pool.Priority.GUESS)
        return tasks

    def expect_no_more(self) -> None:
        self._is_guessing = False

    def close(self) -> None:
        file = self._file
        self._ram.release(file, self)
        if not file.handles and file.policy:
            file.policy.close()
            if not self.is_one_off:  # whose guesses are for the next call
                self.place.backend.guesses.cancel(file)

    def _at_hand(self, start: int, stop: int) -> Iterable[tuple[int, Buffer]]:
        extents = [part for part in self._file.survey(start, stop) if isinstance(part, Extent) and part.data]
        offsets = [max(start, extent.start) for extent in extents]
        return zip(offsets, _slices(extents, start, stop)[0], strict=True)

    def read(self, start: int, stop: int) -> bytes:
        if stop - start > self._ram.budget * TUNING.cached_read_share and not self._file.ready(start, stop):
            return super().read(start, stop)
        if self.head[1] and (data := self._from_head(start, stop)):
            return data
        return b"".join(self._pieces(start, stop, 0, has_cursor=False))

    def pieces(self, start: int, stop: int) -> list[Buffer]:
        # A BufferedReader asks for the last bytes of a long read in a second step.
        return self._pieces(start, stop, TUNING.reader_buffer_bytes, has_cursor=True)

    def around(self, position: int, length: int) -> Buffer:
        extent = self._file.find(position)
        if extent is None or (data := extent.data) is None:
            # All of it, as a crowded cache may not keep the rest until it is read.
            extents = self._miss(position, min(self.size, position + length), length, has_cursor=False)
            return b"".join(_slices(extents, position, position + self._ram.block_size)[0])
        self._ram.touch(extent)
        if (block := position // self._ram.block_size) != self._last_block:
            self._counters.hits += 1
            self._last_block = block
        offset = position - extent.start
        piece = data[offset : offset + length]  # no more, since a view keeps the whole extent in memory
        if extent.unread and extent.mark_read(offset, offset + len(piece)):
            self._act_on(self._policy.on_first_read(position, position + len(piece), has_cursor=False))
        return piece

    def _pieces(self, start: int, stop: int, slack: int, *, has_cursor: bool) -> list[Buffer]:
        if (extents := self._file.ready(start, stop)) is None:
            return _slices(self._miss(start, stop, slack, has_cursor=has_cursor), start, stop)[0]
        for extent in extents:
            self._ram.touch(extent)
        self._counters.hits += self._ram.blocks(start, stop)
        pieces, is_news = _slices(extents, start, stop)
        if is_news and self._is_guessing:
            self._act_on(self._policy.on_first_read(start, stop, has_cursor))
        return pieces

    @pool.on_worker
    def _miss(self, start: int, stop: int, slack: int, *, has_cursor: bool) -> list[Extent]:
        wanted, advice = self._policy.aligned(start, stop), NO_ADVICE
        if self._is_guessing and any(isinstance(part, range) for part in self._file.survey(start, stop)):
            wanted, advice = self._policy.on_miss(start, stop, slack, has_cursor, not self.is_one_off)
        elif self._is_guessing:
            wanted, advice = range(start, stop), self._policy.on_first_read(start, stop, has_cursor)
        if len(self._ram.handles) * 4 * self._ram.block_size > max(
            self._ram.budget, TUNING.request_bytes
        ):  # so crowded that the rest would not last
            wanted = range(start, min(self.size, stop + slack))
        self._last_block = (stop - 1) // self._ram.block_size
        return self._fetched(wanted, start, stop, advice)

    def _fetched(self, wanted: range, start: int, stop: int, advice: Advice) -> list[Extent]:
        """Claims what is wanted, and waits for the part from ``start`` to ``stop``."""
        ram, step, found = self._ram, self._ram.block_size, list[Extent]()
        longest = max(TUNING.first_read_bytes + step, len(wanted) // TUNING.requests_per_read)
        longest = max(step, min(longest, TUNING.request_bytes, ram.budget // 2) // step * step)
        while start < stop:
            tasks: list[pool.Task[None]] = []
            keep = len(wanted) <= ram.budget * TUNING.cached_read_share or len(wanted) <= step
            extents = ram.claim(self._file, wanted, longest, ram.fetch_with(self._fill, tasks), keep=keep)
            for task in tasks:
                task.start()
            self._act_on(advice)  # only now, so that this read's own requests go first
            try:
                for extent in (extent for extent in extents if extent.stop > start and extent.start < stop):
                    if not ram.wait(extent):
                        break
                    found.append(extent)
                    start = extent.stop
            except PluginError:
                ram.drop(self._file, 0, self.size)
                raise
            pool.check_cancelled()
            wanted, advice = wanted[max(0, start - wanted.start) :], NO_ADVICE
        return found

    def stream(self, start: int = 0) -> Iterator[Buffer]:
        ram, file, link = self._ram, self._file, self.place.backend.link
        ahead = kept = start
        while start < self.size:
            window = min(int(ram.budget * TUNING.window_share), link.window())
            upto = min(self.size, start + window - (start + window) % min(link.request_bytes(), window or 1))
            advice = Advice([Guess(ahead, upto, file.handles.__len__)] if upto > ahead else [])
            if self.size > ram.budget:
                advice, kept = advice._replace(passed=range(kept, start)), start
            extent, ahead = file.find(start), max(ahead, upto)
            stop = (
                extent.stop if extent else self._policy.aligned(start, start + TUNING.first_read_bytes).stop
            )
            if extent and extent.data is not None:
                self._act_on(advice)
                extents = [extent]
            else:
                extents = pool.call(self._fetched, range(start, stop), start, stop, advice)
            yield from _slices(extents, start, stop)[0]
            start = stop

    def _act_on(self, advice: Advice) -> None:
        if advice.passed and pool.current() is None:
            pool.post(self._act_on, advice)
            return
        if advice.passed:  # first, to make room for the guesses
            self._ram.drop(self._file, advice.passed.start, advice.passed.stop, guesses_only=True)
        if advice.guesses:
            self.place.backend.guesses.add(self._file, self._fill, advice.guesses)


def _slices(extents: list[Extent], start: int, stop: int) -> tuple[list[Buffer], bool]:
    """Also says whether any of the bytes are read for the first time."""
    pieces, is_news = list[Buffer](), False
    for extent in extents:
        assert extent.data is not None
        first, end = max(0, start - extent.start), min(stop, extent.stop) - extent.start
        if first < end:
            pieces.append(extent.data[first:end])
            is_news |= extent.unread != 0 and extent.mark_read(first, end)
            start = extent.start + end  # one that was evicted meanwhile may overlap its successor
    return pieces, is_news
