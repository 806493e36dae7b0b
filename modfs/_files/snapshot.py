"""Random access to one version of one file, without the cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from modfs._blocks.backend import Place
from modfs._blocks.ram import Fill
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._runtime import mapping, memory, pool


class Snapshot:
    """Reads straight from the plugin. All ranges lie inside the file and are not empty."""

    is_one_off = False  # its caller names the bytes that it wants, so the whole file is no good guess

    def __init__(self, place: Place, info: Info, fill: Fill) -> None:
        self.place, self.info, self.size, self._fill = place, info, info.size or 0, fill
        self.head: tuple[int, bytes] = (0, b"")  # what the first request brought
        self._reached = 0
        self.purge: Callable[[], object] = int  # deletes the file from the tiers below

    def seed(self, start: int, data: bytes) -> None:
        self.head = (start, data)

    def _at_hand(self, start: int, stop: int) -> Iterable[tuple[int, Buffer]]:
        """The pieces of a range that need no request, in order, each with its offset."""
        at, data = self.head
        first, end = max(start, at), min(stop, at + len(data))
        return [(first, memoryview(data)[first - at : end - at])] if first < end else []

    def _from_head(self, start: int, stop: int) -> bytes | None:
        at, data = self.head
        return data[start - at : stop - at] if at <= start and stop <= at + len(data) else None

    def read(self, start: int, stop: int) -> bytes:
        return self._from_head(start, stop) or self._read_in_place(start, stop)

    @pool.on_worker
    def _read_in_place(self, start: int, stop: int) -> bytes:
        """Fetches ranges in parallel, each into its place in the result."""
        result, target = memory.blank_bytes(stop - start)
        gaps, reached = [], start
        for at, piece in self._at_hand(start, stop):
            target[at - start : at - start + len(piece)] = piece
            gaps.append(range(reached, at))
            reached = at + len(piece)
        step = min(TUNING.direct_request_bytes, 2 * self.place.backend.link.request_bytes())
        step = min(step, max(TUNING.first_read_bytes, (stop - start) // TUNING.requests_per_read))
        spans = [
            (at, min(at + step, gap.stop)) for gap in (*gaps, range(reached, stop)) for at in gap[::step]
        ]

        def fetch(span: tuple[int, int]) -> None:
            self._fill(span[0], target[span[0] - start : span[1] - start])

        at_once = TUNING.requests_per_call if self.place.backend.is_cached else 1
        for _ in mapping.in_order(fetch, spans, at_once, pool.Priority.URGENT):
            pass
        return result[: stop - start]

    def pieces(self, start: int, stop: int) -> list[Buffer]:
        """For a reader with a cursor."""
        return [self.read(start, stop)]

    def around(self, position: int, length: int) -> Buffer:
        """Returns bytes from ``position`` on for a small read, and perhaps more for it to keep."""
        at, data = self.head
        if at <= position < at + len(data):
            self._reached = at + len(data)
            return memoryview(data)[position - at :]
        goes_on = position == self._reached and self.place.backend.settings.prefetch
        self._reached = min(self.size, position + (TUNING.piece_bytes if goes_on else 4 * length))
        return self.read(position, self._reached)

    def stream(self, start: int = 0) -> Iterator[Buffer]:
        """Yields the rest of the file, for a reader who is sure to want it all."""
        step = TUNING.request_bytes
        yield from mapping.in_order(
            lambda at: self.read(at, min(self.size, at + step)),
            range(start, self.size, step),
            TUNING.large_files_at_once,
        )

    def discard(self) -> None:
        """Forgets all that was fetched, as some of it is wrong."""
        self.head = (0, b"")
        pool.call(self.purge)

    def expect_no_more(self) -> None:
        """The caller has named all that it wants, so guessing would be waste."""

    def close(self) -> None:
        pass


class SpooledSnapshot(Snapshot):
    """A private copy of a file whose store serves no ranges."""

    def __init__(self, place: Place, info: Info, spool: IO[bytes]) -> None:
        # By position, since threads and forked children share the descriptor's offset.
        super().__init__(place, info, lambda start, target: os.preadv(spool.fileno(), [target], start))
        self._spool = spool
        if self.size <= TUNING.piece_bytes:
            spool.seek(0)
            self.head = (0, spool.read())

    def discard(self) -> None:
        pass  # there is nothing else to read

    def close(self) -> None:
        self._spool.close()
