"""Detects sequential reading, forward or backward, and prefetches a growing window ahead of it.

A file may have several sequential readers at once, such as one for each thread or column. Each is tracked as
a *stream*. A read that continues a stream advances it, and any other read starts a new one.

A stream's *window* is how far ahead of the reader we prefetch. It is zero until the stream has read enough to
count as sequential, and then a multiple of what it has read, so the waste stays in proportion if the reader
stops. The link's capacity and the stream's share of the cache both limit it.

For example, a reader seeks into a file and reads 64 KiB at a time. Its first read starts a stream. Two reads
later the stream has advanced by 128 KiB, and gets a window of 512 KiB. After 1 MiB the window is 4 MiB. A
stream that starts at byte 0 grows faster, since it is likely to read the whole file.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from modfs._blocks.prefetch_queue import Prediction
from modfs._blocks.ram import CachedFile
from modfs._model.tuning import TUNING
from modfs._runtime.link import Link


class Advice(NamedTuple):
    predictions: list[Prediction]
    # A scan of a large file has left this range behind, so the cache may drop what was prefetched of it.
    passed: range = range(0)
    # This is true if the read belongs to a sequential stream.
    is_stream: bool = False


NO_ADVICE, _NOTHING_NEW = Advice([]), Advice([], is_stream=True)


class _Stream:
    """The state of one sequential reader.

    These fields are offsets in the file:

    - ``origin`` is where the stream began. It moves down with a backward reader.
    - ``position`` is the end of the furthest read, or of the latest read of a backward reader.
    - ``ahead`` and ``behind`` are how far the predictions reach, forward and backward.
    - ``dropped`` is how far the cache has been told to drop the bytes that the reader has passed.
    - ``quiet_until`` is where the window is next computed, which saves doing that on every small read.

    ``forward`` and ``backward`` count the bytes of progress in each direction, and set the size of the
    window. ``alive`` is cleared when the stream ends, which cancels its queued predictions.
    """

    __slots__ = (
        "ahead", "alive", "backward", "behind", "dropped", "file", "forward", "origin", "position",
        "quiet_until",
    )  # fmt: skip

    def __init__(self, file: CachedFile, start: int, stop: int) -> None:
        self.file = file
        self.origin = self.behind = self.dropped = start
        self.position = self.ahead = stop
        self.forward = self.backward = self.quiet_until = 0
        self.alive = True

    def is_alive(self) -> bool:
        return self.alive


class Shares:
    """Divides the cache's room for prefetched bytes among the streams and files that are using it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        # The calls of ``window`` are numbered, and the numbers serve as a clock. This maps each active
        # stream to the number of its latest call, so that an idle stream can lose its share.
        self._streams: dict[_Stream, int] = {}
        self._clock = itertools.count(1)
        # This holds the bytes granted to each file that ``RandomAccess`` prefetches whole or in part.
        self._promoted: dict[CachedFile, int] = {}

    def window(self, stream: _Stream) -> int:
        """Returns how far a stream may run ahead, and notes that it is still active."""
        now = self._streams[stream] = next(self._clock)
        if not now % TUNING.idle_stream_moves:
            oldest = now - TUNING.idle_stream_moves * len(self._streams)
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
        """Reserves ``size`` bytes for promoting a file, if they fit beside the other open, promoted files."""
        others = {
            each: held for each, held in self._promoted.copy().items() if each.handles and each is not file
        }
        if fits := size + sum(others.values()) <= self.budget * TUNING.promotion_share:
            others[file] = size
        self._promoted = others
        return fits


class Streams:
    """The streams of one file. Its handles share them, so threads that read it together act as one stream.

    It is told of misses and of bytes that are read for the first time. It takes no lock, because a race or an
    interruption can only spoil a prediction.
    """

    def __init__(self, file: CachedFile, step: int, shares: Shares, link: Link) -> None:
        self._file, self._step, self._shares, self._link = file, step, shares, link
        # The newest stream, or the one that last got a window, is at the end and is tried first.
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
            # A read goes forward if it starts no earlier than two blocks before ``position``, and no later
            # than ``ahead``. It goes backward if it extends the origin downwards, unless the stream is
            # already established as a forward one.
            if stream.origin <= start and stream.position - 2 * step <= start <= stream.ahead:
                return self._went_forward(stream, start, stop)
            if start < stream.origin <= stop and stream.forward < TUNING.stream_proof_bytes:
                return self._went_backward(stream, start, stop)
            if stream.origin <= start < stream.position < stream.ahead and self._file.find(start):
                # This reader trails the stream, among bytes that are cached or on their way.
                return _NOTHING_NEW
        if len(streams) >= TUNING.streams_per_file:
            # False sorts first, so this picks the oldest stream that is not yet sequential, or else the
            # oldest.
            weakest = min(streams, key=lambda s: max(s.forward, s.backward) >= TUNING.stream_proof_bytes)
            streams = [other for other in streams if other is not weakest]
            self._shares.end(weakest)
        self._streams = [*streams, stream := _Stream(self._file, start, stop)]
        if not start:
            # A read from byte 0 is likely to go on. We register its stream now, so that streams which are
            # established sooner leave it a share of the cache.
            self._shares.window(stream)
        if start or not has_cursor:
            return NO_ADVICE
        # A first read from byte 0 counts as progress of half its length, so a large one gets a window at
        # once.
        stream.forward = stop // 2
        return self._went_forward(stream, start, stop)

    def _window(self, stream: _Stream, progress: int, growth: int) -> int:
        """Returns how far to prefetch for a stream that has advanced by ``progress`` bytes."""
        if progress < TUNING.stream_proof_bytes:
            return 0
        if self._streams[-1:] != [stream]:
            self._streams = [*(other for other in self._streams if other is not stream), stream]
        return min(progress * growth, self._shares.window(stream), self._link.window())

    def _request_bytes(self, distance: int, window: int) -> int:
        """Returns the size of a request that starts ``distance`` bytes from the reader.

        Near requests are short, so that their bytes arrive soon. Far ones are long, so that there are few.
        The size is rounded down to a power of two, and then to whole blocks.
        """
        size = min(
            self._link.request_bytes(), max(2 * TUNING.least_request_bytes, distance // 2), window // 2
        )
        return max(self._step, (1 << max(1, size).bit_length() - 1) // self._step * self._step)

    def _went_forward(self, stream: _Stream, start: int, stop: int) -> Advice:
        if stop > stream.position:
            stream.forward += stop - max(start, stream.position)
            stream.position = stop
        if stop < stream.quiet_until:
            return _NOTHING_NEW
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
        # Moving the window on every read would cost too much, so it next moves after a sixteenth is used up.
        stream.ahead, stream.quiet_until = ahead, stream.position + min(window // 16, TUNING.piece_bytes)
        return Advice(predictions, self._left_behind(stream, start), True) if window else NO_ADVICE

    def _left_behind(self, stream: _Stream, start: int) -> range:
        """Returns the range that a scan has passed and the cache should drop, if the file does not fit."""
        budget = self._shares.budget
        # A lone reader keeps a little for a step back. A second handle may be following at any distance, so
        # half the cache is then kept for it.
        kept = min(TUNING.kept_behind_bytes, budget // 16) if len(self._file.handles) == 1 else budget // 2
        # The passed bytes are dropped in batches, so nothing is returned until enough have gathered.
        if self._file.size <= budget or start - kept - stream.dropped < min(
            TUNING.request_bytes, budget // 32
        ):
            return range(0)
        passed, stream.dropped = range(stream.dropped, start - kept), start - kept
        return passed

    def _went_backward(self, stream: _Stream, start: int, stop: int) -> Advice:
        # The first step back counts as only one byte, because a reader of a footer also steps back once.
        stream.backward += stream.origin - start if stream.backward else 1
        stream.origin = start
        stream.position = stream.ahead = stop
        stream.forward = stream.quiet_until = 0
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
            # An extent is up to ``request_bytes`` long, and is dropped if it ends in the range. So the
            # range starts that far past the kept bytes, and overlaps the previous range by as much.
            passed = range(kept_upto + TUNING.request_bytes, stream.dropped + 2 * TUNING.request_bytes)
            stream.dropped = min(stream.dropped, kept_upto)
        return Advice(predictions, passed, bool(window))
