"""Decides what to fetch before it is asked for. It works in block numbers and does no I/O.

It hears of misses and of the first read of each block, never of plain hits, which keeps those cheap.
All the handles of a file share one ReadAhead, so threads that read it together act as one stream.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from modfs import _forks
from modfs._settings import KIB, MIB
from modfs.cache._prefetch import MIN_REQUEST, Capacity, Guess
from modfs.cache._store import MAX_REQUEST, BlockStore, CachedFile, Fetch

MAX_WINDOW = 64 * MIB
_MAX_STREAMS = 16
_PROOF = 128 * KIB  # of progress, before a stream is believed
_GROWTH_FROM_START, _GROWTH_ELSEWHERE = 16, 4  # a read from byte 0 usually goes to the end
_SCAN_PROOF, _GROWTH_OF_A_SCAN = 512 * KIB, 64  # and one that gets past any header, all the more
_KEPT_BEHIND = 4 * MIB
_ACTIVE_SECONDS = 5.0
_SMALL_FILE = MIB


class _Stream:
    __slots__ = ("ahead", "alive", "backward", "behind", "dropped", "forward", "origin", "position")

    def __init__(self, first: int, stop: int) -> None:
        self.origin = self.behind = self.dropped = first
        self.position = self.ahead = stop
        self.forward = self.backward = 0
        self.alive = True

    def resume_forward(self, index: int) -> int | None:
        return max(index, self.position) if self.alive else None

    def resume_backward(self, index: int) -> int | None:
        return index if self.alive and index < self.origin else None


class Shares:
    """Divides a store's room for guesses among the readers that are using it."""

    def __init__(self, store: BlockStore) -> None:
        self._budget = store.budget
        self._streams: dict[_Stream, float] = {}
        self._promoted: set[CachedFile] = set()
        self._swept = 0.0
        self._after_fork()
        _forks.watch(self)

    def _after_fork(self) -> None:
        self.lock = threading.Lock()

    def window(self, stream: _Stream) -> int:
        """A quarter of the budget in all, so that a guess is read before the LRU reaches it."""
        now = self._streams[stream] = time.monotonic()
        if now - self._swept > 0.25:
            self._swept = now
            self._streams = {s: at for s, at in self._streams.copy().items() if now - at < _ACTIVE_SECONDS}
        return min(MAX_WINDOW, self._budget // 4 // max(1, len(self._streams)))

    def end(self, stream: _Stream) -> None:
        stream.alive = False
        self._streams.pop(stream, None)

    def admit(self, file: CachedFile) -> bool:
        """Says whether the whole file fits well beside the other open files that were promoted."""
        self._promoted = {other for other in self._promoted if other.handles and other is not file}
        if file.size + sum(other.size for other in self._promoted) > self._budget // 2:
            return False
        self._promoted.add(file)
        return True


class Advice(NamedTuple):
    guesses: list[Guess]
    through: int = 0  # a miss may as well fetch up to here
    passed: range = range(0)  # blocks that a large scan has left behind
    streaming: bool = False
    quiet: int = 0  # blocks that may be read before the next report


NO_ADVICE = Advice([])


class ReadAhead:
    def __init__(self, file: CachedFile, store: BlockStore, shares: Shares, link: Capacity) -> None:
        self._link = link
        self._file, self._shares, self._budget = file, shares, store.budget
        self._step = store.block_size
        self._end = -(-file.size // store.block_size)
        self._streams: list[_Stream] = []
        self._misses, self._miss_seconds = 0, 0.0
        self._promotion: Guess | None = None

    def close(self) -> None:
        """The last handle is gone. Takes no lock, since a finalizer may be the caller."""
        streams, self._streams, self._promotion = self._streams, [], None
        for stream in streams:
            self._shares.end(stream)

    def advise(self, first: int, stop: int, fetch: Fetch, has_cursor: bool = False) -> Advice:
        with self._shares.lock:
            for stream in reversed(self._streams):
                if stream.origin <= first and stream.position - 2 <= first <= stream.ahead:
                    return self._went_forward(stream, first, stop, fetch)
                if first < stream.origin <= stop and stream.forward * self._step < _PROOF:
                    return self._went_backward(stream, first, stop, fetch)
                if stream.origin <= first < stream.position < stream.ahead and first in self._file.blocks:
                    return Advice([], streaming=True)  # a follower, among blocks that are on their way
            if len(self._streams) >= _MAX_STREAMS:
                weakest = min(self._streams, key=lambda s: max(s.forward, s.backward) * self._step >= _PROOF)
                self._streams.remove(weakest)
                self._shares.end(weakest)
            self._streams.append(stream := _Stream(first, stop))
            if not first:  # likely to go on, so the streams that prove themselves sooner must leave it room
                self._shares.window(stream)
            if first or not has_cursor:
                return NO_ADVICE
            stream.forward = stop // 2  # a large first read from byte 0 is half a proof already
            return self._went_forward(stream, first, stop, fetch)

    def _window(self, stream: _Stream, progress: int, growth: int) -> int:
        if progress * self._step < _PROOF:
            return 0
        if self._streams[-1:] != [stream]:
            self._streams = [*(other for other in self._streams if other is not stream), stream]
        # What lies further ahead than the link can bring soon is only a larger loss if the reader stops.
        most = min(self._shares.window(stream), 2 * self._link.allowance())
        return min(progress * growth, most // self._step)

    def _request_bytes(self, distance: int) -> int:
        """Near requests are short, so that their bytes come soon; far ones are long, to be few."""
        return min(MAX_REQUEST, max(MIN_REQUEST, distance * self._step // 2))

    def _went_forward(self, stream: _Stream, first: int, stop: int, fetch: Fetch) -> Advice:
        if stop > stream.position:
            stream.forward += stop - max(first, stream.position)
            stream.position = stop
        growth = _GROWTH_FROM_START if stream.position * self._step < _SCAN_PROOF else _GROWTH_OF_A_SCAN
        growth = _GROWTH_ELSEWHERE if stream.origin else growth
        window = self._window(stream, stream.forward, growth)
        if not window:
            stream.ahead = max(stream.ahead, stream.position)
            return NO_ADVICE
        target, guesses = min(self._end, stream.position + window), []
        through = min(target, stop + MIN_REQUEST // 2 // self._step)
        ahead = max(stream.ahead, stream.position)
        while ahead < target:
            size = min(self._request_bytes(ahead - stream.position), max(window * self._step // 2, 1))
            # A request never crosses a multiple of the longest, where the disk tier would split it.
            longest = max(1, MAX_REQUEST // self._step)
            count, to_multiple = max(1, size // self._step), longest - ahead % longest
            upto = min(
                self._end, ahead + (to_multiple if to_multiple <= count * 3 // 2 else count)
            )  # no slivers
            if upto > target:
                break
            guesses.append(Guess(self._file, fetch, ahead, upto, size, stream.resume_forward))
            ahead = upto
        stream.ahead = ahead
        return Advice(guesses, through, self._left_behind(stream, first), True, min(window // 16, 15))

    def _left_behind(self, stream: _Stream, first: int) -> range:
        if self._file.size <= self._budget:
            return range(0)
        # Another handle may be following a little way back.
        kept = min(_KEPT_BEHIND, self._budget // 8) if self._file.handles == 1 else self._budget // 2
        upto = first - kept // self._step
        if (upto - stream.dropped) * self._step < min(MIB, kept):
            return range(0)
        passed, stream.dropped = range(stream.dropped, upto), upto
        return passed

    def _went_backward(self, stream: _Stream, first: int, stop: int, fetch: Fetch) -> Advice:
        # One step back proves nothing: that is how a footer is read.
        stream.backward += stream.origin - first if stream.backward else 1
        stream.origin, stream.position, stream.ahead, stream.forward = first, stop, stop, 0
        window = self._window(stream, stream.backward, _GROWTH_ELSEWHERE)
        target, behind, guesses = max(0, first - window), min(stream.behind, first), []
        while behind > target:
            size = self._request_bytes(first - behind)
            downto = max(0, behind - max(1, size // self._step))
            if downto < target:
                break
            guesses.append(Guess(self._file, fetch, downto, behind, size, stream.resume_backward))
            behind = downto
        stream.behind = behind
        passed = range(0)
        if self._file.size > self._budget and self._file.handles == 1 and window:
            kept_upto = stop + _KEPT_BEHIND // self._step
            passed, stream.dropped = range(kept_upto, stream.dropped), min(stream.dropped, kept_upto)
        return Advice(guesses, passed=passed, streaming=bool(window))

    def missed(self, seconds: float, fetch: Fetch, bandwidth: Callable[[], float]) -> list[Guess]:
        """Notes what a random miss will cost, and returns the whole file once that is the better buy."""
        with self._shares.lock:
            self._misses += 1
            self._miss_seconds += seconds * (2 if self._misses == 1 else 1)  # opening was a miss too
            promotion = self._promotion
            if promotion is not None and promotion.first < promotion.stop:
                return []
            if promotion is not None and promotion.first >= self._end:  # done: more misses mean eviction
                self._misses, self._miss_seconds, self._promotion = 0, 0.0, None
            if not self._is_worth_it(bandwidth) or not self._shares.admit(self._file):
                return []
            resume = functools.partial(self._resume_promotion, bandwidth)
            self._promotion = Guess(self._file, fetch, 0, self._end, MAX_REQUEST, resume)
            return [self._promotion]

    def _is_worth_it(self, bandwidth: Callable[[], float]) -> bool:
        rest = self._file.size - len(self._file.blocks) * self._step
        if rest <= _SMALL_FILE:
            return rest > 0
        # At half the cost, since the reader goes on working while the file comes in.
        return self._misses >= 3 and 2 * self._miss_seconds >= rest / bandwidth()

    def _resume_promotion(self, bandwidth: Callable[[], float], index: int) -> int | None:
        if self._promotion is not None and self._is_worth_it(bandwidth):
            return index
        self._promotion = None  # the link is slower than it looked
        return None
