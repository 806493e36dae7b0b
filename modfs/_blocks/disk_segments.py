"""The disk cache's files. docs/disk-cache.md describes the format.

A block counts only once its slot holds a checksum that matches, and the checksum is seeded with the
object, the version and the block's number. So a torn, damaged or misplaced block is simply absent.
"""

from __future__ import annotations

import contextlib
import hashlib
import os

import xxhash

from modfs._blocks.disk_folder import Folder, footprint
from modfs._blocks.disk_format import (
    BLOCK,
    HEADER_SIZE,
    MAGIC,
    OPEN_FLAGS,
    SEGMENT,
    SLOT,
    SLOTS,
    TABLE,
    TAG_SIZE,
    stored_blocks,
)


def object_name(identity: tuple[str, ...]) -> str:
    return _digest(identity).hex()[:32]


def _digest(parts: tuple[str, ...]) -> bytes:
    encoded = [part.encode(errors="surrogatepass") for part in parts]
    return hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in encoded)).digest()


def seems_stored(folder: Folder, name: str, start: int) -> bool:
    """Says whether the block's slot is in use, without verifying its version or its checksum.

    With a negative ``start``, it says whether any segment of the object exists.
    """
    path = folder.segment_path(name, max(0, start) // SEGMENT)
    if start >= 0:
        return bool((stored_blocks(path) >> (start // BLOCK % SLOTS)) & 1)
    try:
        return any(other.startswith(name) for other in os.listdir(os.path.dirname(path)))
    except FileNotFoundError:
        return False


class Segments:
    """The stored blocks of one version of one object."""

    def __init__(self, folder: Folder, identity: tuple[str, ...], version: str, size: int) -> None:
        self._folder, self.size = folder, size
        self.name = object_name(identity)
        digest = _digest((*identity, version, str(size)))
        self._tag, self._seed = MAGIC + digest, int.from_bytes(digest[:8], "little")

    def _table(self, descriptor: int) -> tuple[int, ...] | None:
        """Returns each slot's offset and checksum in turn, or None for another version or a bad header."""
        header = os.pread(descriptor, HEADER_SIZE, 0)
        valid = len(header) == HEADER_SIZE and header.startswith(self._tag)
        return TABLE.unpack_from(header, TAG_SIZE) if valid else None

    def _open(self, start: int) -> int | None:
        try:
            return os.open(self._folder.segment_path(self.name, start // SEGMENT), OPEN_FLAGS)
        except FileNotFoundError:
            return None

    def missing_until(self, start: int, stop: int) -> int:
        """Returns where the next block after ``start`` that seems to be stored begins, or ``stop``."""
        if (descriptor := self._open(start)) is None:
            return stop
        try:
            table = self._table(descriptor)
        finally:
            os.close(descriptor)
        stored = (
            at for at in range(start + BLOCK, stop, BLOCK) if table and table[at % SEGMENT // BLOCK * 2]
        )
        return next(stored, stop)

    def read_into(self, start: int, target: memoryview) -> int:
        """Fills the target with whole blocks of one segment, up to the first that is absent."""
        if (descriptor := self._open(start)) is None:
            return 0
        try:
            table = self._table(descriptor)
            # ``slot`` and ``after`` index the flat table, where each block has an offset and then a checksum.
            done, slot = 0, start % SEGMENT // BLOCK * 2
            while table and done < len(target) and (offset := table[slot]):
                # Blocks that are adjacent in the segment file are read with one system call.
                length, after = BLOCK, slot + 2
                while done + length < len(target) and table[after] == offset + length:
                    length, after = length + BLOCK, after + 2
                run = target[done : done + length]
                # Only a damaged slot has so large an offset, and the system call might reject it.
                if offset > 1 << 40:
                    break
                got = os.preadv(descriptor, [run], offset)
                for at in range(0, len(run), BLOCK):
                    block = run[at : at + BLOCK]
                    seed = self._seed ^ (start + done) // BLOCK
                    if at + len(block) > got or xxhash.xxh3_64_intdigest(block, seed) != table[slot + 1]:
                        return done
                    done, slot = done + len(block), slot + 2
            if done:
                # Eviction takes the modification time as the time of the last use.
                os.utime(descriptor)
            return done
        finally:
            os.close(descriptor)

    def write(self, start: int, data: memoryview) -> None:
        """Stores whole blocks of one segment, unless they exceed the limit."""
        if (reserved := self._reserve(start, start + len(data))) is None:
            return
        descriptor, offset = reserved
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], offset + written)
            slots = (
                SLOT.pack(
                    offset + at,
                    xxhash.xxh3_64_intdigest(data[at : at + BLOCK], self._seed ^ (start + at) // BLOCK),
                )
                for at in range(0, len(data), BLOCK)
            )
            os.pwrite(descriptor, b"".join(slots), TAG_SIZE + start // BLOCK % SLOTS * SLOT.size)
        finally:
            os.close(descriptor)

    def _reserve(self, start: int, stop: int) -> tuple[int, int] | None:
        """Returns the segment's descriptor, and where in it the bytes may go."""
        path = self._folder.segment_path(self.name, start // SEGMENT)
        with self._folder.ledger() as ledger:
            # The ledger is charged before the segment is opened, because making room may delete it.
            if not ledger.charge(footprint(stop - start + HEADER_SIZE)):
                return None
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), 0o700)
            descriptor = self._open(start)
            # A segment that is damaged or holds another version is replaced.
            if descriptor is not None and self._table(descriptor) is None:
                os.close(descriptor)
                os.unlink(path)
                descriptor = None
            fresh = descriptor is None
            if descriptor is None:
                descriptor = os.open(path, OPEN_FLAGS | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                if fresh:
                    os.pwrite(descriptor, self._tag, 0)
                offset = max(HEADER_SIZE, os.fstat(descriptor).st_size)
                os.ftruncate(descriptor, offset + stop - start)
            except BaseException:
                os.close(descriptor)
                raise
        return descriptor, offset
