"""Spots readers who go forward or backward through a file, and gives each a window that grows."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from modfs._blocks.prefetch_queue import Prediction
from modfs._blocks.ram import CachedFile
from modfs._model.tuning import TUNING
from modfs._runtime.link import Link


class Advice(NamedTuple):
    predictions: list[Prediction]
    passed: range = range(0)  # what a large scan has left behind
    is_stream: bool = False


NO_ADVICE, _CARRY_ON = Advice([]), Advice([], is_stream=True)


class _Stream:
    __slots__ = (
        "ahead", "alive", "backward", "behind", "dropped", "file", "forward", "origin", "position", "quiet",
    )  # fmt: skip

    def __init__(self, file: CachedFile, start: int, stop: int) -> None:
        self.file = file
        self.origin = self.behind = self.dropped = start
        self.position = self.ahead = stop
        self.forward = self.backward = self.quiet = 0
        self.alive = True

    def is_alive(self) -> bool:
        return self.alive


class Shares:
    """Divides the budget's room for guesses among the readers that are using it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._streams: dict[_Stream, int] = {}
        self._reports = itertools.count(1)
        self._promoted: dict[CachedFile, int] = {}

    def window(self, stream: _Stream) -> int:
        """Returns how far a stream may run ahead, and notes that it is still active."""
        now = self._streams[stream] = next(self._reports)
        if not now % TUNING.idle_stream_reports:
            oldest = now - TUNING.idle_stream_reports * len(self._streams)
            self._streams = {other: at for other, at in self._streams.copy().items() if at > oldest}
        return int(self.budget * TUNING.window_share) // max(1, len(self._streams))

    def is_contended(self) -> bool:
        """Says whether several files are being scanned in turn, and do not all fit."""
        files = {stream.file for stream in self._streams.copy()}
        return len(files) > 1 and sum(file.size for file in files) > self.budget

    def end(self, stream: _Stream) -> None:
        stream.alive = False
        self._streams.pop(stream, None)

    def admit(self, file: CachedFile, size: int) -> bool:
        """Says whether so much of the file fits well beside what was fetched of the other open ones."""
        others = {
            each: held for each, held in self._promoted.copy().items() if each.handles and each is not file
        }
        if fits := size + sum(others.values()) <= self.budget * TUNING.promotion_share:
            others[file] = size
        self._promoted = others
        return fits


class Streams:
    """All the handles of a file share one, so threads that read it together act as one stream.

    It hears of misses and of bytes that are read for the first time. It takes no lock, so a race or an
    interruption can spoil a guess, and nothing more.
    """

    def __init__(self, file: CachedFile, step: int, shares: Shares, link: Link) -> None:
        self._file, self._step, self._shares, self._link = file, step, shares, link
        self._streams: list[_Stream] = []

    def close(self) -> None:
        streams, self._streams = self._streams, []
        self._file.is_read_once = False
        for stream in streams:
            self._shares.end(stream)

    def advise(self, start: int, stop: int, has_cursor: bool) -> Advice:
        streams, step = self._streams, self._step
        start, stop = start - start % step, stop + -stop % step
        for stream in reversed(streams):
            if stream.origin <= start and stream.position - 2 * step <= start <= stream.ahead:
                return self._went_forward(stream, start, stop)
            if start < stream.origin <= stop and stream.forward < TUNING.stream_proof_bytes:
                return self._went_backward(stream, start, stop)
            if stream.origin <= start < stream.position < stream.ahead and self._file.find(start):
                return _CARRY_ON  # a follower, among bytes that are on their way
        if len(streams) >= TUNING.streams_per_file:
            weakest = min(streams, key=lambda s: max(s.forward, s.backward) >= TUNING.stream_proof_bytes)
            streams = [other for other in streams if other is not weakest]
            self._shares.end(weakest)
        self._streams = [*streams, stream := _Stream(self._file, start, stop)]
        if not start:  # likely to go on, so the streams that prove themselves sooner must leave it room
            self._shares.window(stream)
        if start or not has_cursor:
            return NO_ADVICE
        stream.forward = stop // 2  # a large first read from byte 0 is half a proof already
        return self._went_forward(stream, start, stop)

    def _window(self, stream: _Stream, progress: int, growth: int) -> int:
        if progress < TUNING.stream_proof_bytes:
            return 0
        if self._streams[-1:] != [stream]:
            self._streams = [*(other for other in self._streams if other is not stream), stream]
        return min(progress * growth, self._shares.window(stream), self._link.window())

    def _request_bytes(self, distance: int, window: int) -> int:
        """Near requests are short, so that their bytes come soon; far ones are long, to be few."""
        size = min(
            self._link.request_bytes(), max(2 * TUNING.least_request_bytes, distance // 2), window // 2
        )
        return max(self._step, (1 << max(1, size).bit_length() - 1) // self._step * self._step)

    def _went_forward(self, stream: _Stream, start: int, stop: int) -> Advice:
        if stop > stream.position:
            stream.forward += stop - max(start, stream.position)
            stream.position = stop
        if stop < stream.quiet:
            return _CARRY_ON
        growth = TUNING.growth_from_start if stop < TUNING.scan_proof_bytes else TUNING.growth_of_scan
        window = self._window(stream, stream.forward, TUNING.growth if stream.origin else growth)
        self._file.is_read_once = len(self._file.handles) == 1 and self._shares.is_contended()
        ahead, predictions = max(stream.ahead, stream.position), []
        while window and ahead < self._file.size:
            size = self._request_bytes(ahead - stream.position, window)
            # Aligned requests come in few sizes, whose buffers can be reused, and fit the disk's segments.
            upto = min(self._file.size, ahead + size - ahead % size // self._step * self._step)
            if upto > stream.position + window:
                break
            predictions.append(Prediction(ahead, upto, stream.is_alive))
            ahead = upto
        stream.ahead, stream.quiet = ahead, stream.position + min(window // 16, TUNING.piece_bytes)
        return Advice(predictions, self._left_behind(stream, start), True) if window else NO_ADVICE

    def _left_behind(self, stream: _Stream, start: int) -> range:
        """Returns what a scan of a file that is larger than the budget has passed, and should drop."""
        budget = self._shares.budget
        # Another handle may be following a little way back.
        kept = min(TUNING.kept_behind_bytes, budget // 16) if len(self._file.handles) == 1 else budget // 2
        if self._file.size <= budget or start - kept - stream.dropped < min(
            TUNING.request_bytes, budget // 32
        ):
            return range(0)
        passed, stream.dropped = range(stream.dropped, start - kept), start - kept
        return passed

    def _went_backward(self, stream: _Stream, start: int, stop: int) -> Advice:
        # One step back proves nothing: that is how a footer is read.
        stream.backward += stream.origin - start if stream.backward else 1
        stream.origin, stream.position, stream.ahead, stream.forward, stream.quiet = start, stop, stop, 0, 0
        window = self._window(stream, stream.backward, TUNING.growth)
        behind, predictions = min(stream.behind, start), []
        while window and behind > 0:
            downto = max(0, behind - self._request_bytes(start - behind, window))
            if downto < start - window:
                break
            predictions.append(Prediction(downto, behind, stream.is_alive))
            behind = downto
        stream.behind, passed = behind, range(0)
        if self._file.size > self._shares.budget and len(self._file.handles) == 1 and window:
            kept_upto = stop + TUNING.kept_behind_bytes
            passed = range(kept_upto + TUNING.request_bytes, stream.dropped + 2 * TUNING.request_bytes)
            stream.dropped = min(stream.dropped, kept_upto)
        return Advice(predictions, passed, bool(window))
