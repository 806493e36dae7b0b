"""Lets a download go on from where a killed process left it.

The download is staged in a file that has a name. Just past the place where its last byte will be lies a short
record, which is cut off at the end. It names the source's version, and says how many bytes have been written
and what their CRC is. After a power cut the record may be ahead of the bytes, and the CRC then shows that.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Iterator

from modfs._model.checksums import Checksum
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._store.store import Location

_RECORD = struct.Struct("<32sQ8s")


class PartialDownload:
    def __init__(self, descriptor: int, source: Location, info: Info) -> None:
        """Keeps what the file has of that version, and empties it if it has anything else."""
        self._descriptor, self._size = descriptor, info.size or 0
        version = (source.store.identity, source.store.key(source), info.version, info.size)
        self._stamp = hashlib.sha256(ascii(version).encode()).digest()
        self.done, self._crc = 0, Checksum("crc32c")
        if os.fstat(descriptor).st_size == self._size + _RECORD.size:
            self._load()
        if not self.done:
            os.ftruncate(descriptor, 0)

    def _load(self) -> None:
        stamp, done, crc = _RECORD.unpack(os.pread(self._descriptor, _RECORD.size, self._size))
        if stamp == self._stamp and done <= self._size:
            self.done = done
            for piece in self.pieces():
                self._crc.update(piece)
            if self._crc.hexdigest().encode() != crc:
                self.done, self._crc = 0, Checksum("crc32c")

    def pieces(self) -> Iterator[bytes]:
        """Yields the bytes that are there already."""
        for start in range(0, self.done, TUNING.piece_bytes):
            yield os.pread(self._descriptor, min(TUNING.piece_bytes, self.done - start), start)

    def note_written(self, piece: Buffer) -> None:
        self.done += len(piece)
        self._crc.update(piece)
        record = _RECORD.pack(self._stamp, self.done, self._crc.hexdigest().encode())
        os.pwrite(self._descriptor, record, self._size)

    def finish(self) -> None:
        os.ftruncate(self._descriptor, self._size)
