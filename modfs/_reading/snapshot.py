"""Random access to one version of one file."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from typing import IO

from modfs._info import Info
from modfs._layers.backend import Place
from modfs._ops import Buffer
from modfs._settings import MIB

_JOIN_LIMIT = 4 * MIB  # above this, a join would hold the bytes twice
_SPOOL_PIECE = MIB


class Snapshot:
    """Reads straight from the plugin. All ranges lie inside the file and are not empty."""

    def __init__(self, place: Place, info: Info) -> None:
        self.place, self.info, self.size = place, info, info.size or 0
        self.head: tuple[int, bytes] = (0, b"")  # what the first request brought, for one-off reads

    def _pieces(self, start: int, stop: int) -> Iterable[Buffer]:
        return map(bytes, self.place.backend.downloader.chunks(self.place.path, self.info, start, stop))

    def _fill(self, start: int, target: memoryview, is_buffered: bool) -> None:
        at = 0
        for piece in self._pieces(start, start + len(target)):
            target[at : (at := at + len(piece))] = piece

    def _from_head(self, start: int, stop: int) -> Buffer:
        at, data = self.head
        if not at <= start < at + len(data):
            return b""
        return data if start == at and stop >= at + len(data) else memoryview(data)[start - at : stop - at]

    def around(self, position: int, length: int) -> tuple[int, Buffer]:
        """Returns a handy piece, and where it starts, that holds at least the byte at ``position``."""
        return position, self.read(position, min(self.size, position + 4 * length))

    def read(self, start: int, stop: int) -> bytes:
        if stop - start <= _JOIN_LIMIT:
            head = self._from_head(start, stop)
            if start + len(head) == stop:
                return bytes(head)
            return b"".join((head, *self._pieces(start + len(head), stop)))
        result = io.BytesIO()
        result.seek(stop - start - 1)
        result.write(b"\0")
        with result.getbuffer() as target:
            self.read_into(start, target)
        return result.getvalue()

    def read_into(self, start: int, target: memoryview, *, is_buffered: bool = False) -> None:
        """``is_buffered`` says that a BufferedReader asks, which will want the read's last bytes next."""
        head = self._from_head(start, start + len(target))
        target[: len(head)] = head
        if len(head) < len(target):
            self._fill(start + len(head), target[len(head) :], is_buffered)

    def expect_no_more(self) -> None:
        """The caller has named all that it wants, so guessing would be waste."""

    def close(self) -> None:
        pass


class SpooledSnapshot(Snapshot):
    """A private copy of a file whose store serves no ranges."""

    def __init__(self, place: Place, info: Info, spool: IO[bytes]) -> None:
        super().__init__(place, info)
        self._spool = spool
        if self.size <= _SPOOL_PIECE:
            spool.seek(0)
            self.head = (0, spool.read())

    def _pieces(self, start: int, stop: int) -> Iterable[Buffer]:
        # By position, since threads and forked children share the descriptor's offset.
        for at in range(start, stop, _SPOOL_PIECE):
            yield os.pread(self._spool.fileno(), min(_SPOOL_PIECE, stop - at), at)

    def close(self) -> None:
        self._spool.close()
