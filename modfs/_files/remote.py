"""The raw file behind every reader of a store. It keeps the promise of one version."""

from __future__ import annotations

import errno
import io
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from modfs._blocks.backend import Place
from modfs._files.ahead import notice
from modfs._files.cached import CachedSnapshot
from modfs._files.opening import take_snapshot
from modfs._files.snapshot import Snapshot
from modfs._files.verifying import is_intact, mismatch, with_checksums
from modfs._model.checksums import Checksum, quickest
from modfs._model.errors import FileChangedError, changed, os_error
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._model.urls import redact
from modfs._store.download import RangesIgnoredError, same_version

_Result = TypeVar("_Result")
_NOTHING = memoryview(b"")


def checked_range(start: int, length: int | None) -> tuple[int, int | None]:
    try:
        start, length = operator.index(start), None if length is None else operator.index(length)
    except TypeError:
        raise TypeError(f"a range is two integers, not start={start!r} and length={length!r}") from None
    if length is not None and length < 0:
        raise ValueError(f"length must be 0 or more, or None for the rest of the file, not {length}")
    return start, length


def clamp(start: int, length: int | None, size: int) -> tuple[int, int]:
    """A negative start counts from the end."""
    start = max(0, size + start) if start < 0 else min(start, size)
    return start, size if length is None else min(size, start + length)


def _head_bytes(place: Place) -> int:
    """How much to ask for when nothing says what a handle will read. Many handles each get less."""
    ram = place.backend.ram
    if ram.budget < ram.block_size:
        return TUNING.head_bytes
    return max(1, min(TUNING.head_bytes, int(ram.budget * TUNING.head_share) // (len(ram.handles) + 1)))


class RemoteFile(io.RawIOBase):
    """Moves to a newer version silently until it is *pinned* by handing out a byte or a size."""

    mode = "rb"
    closed = False  # the layers above ask for each line, and the inherited property is slower

    def __init__(self, place: Place) -> None:
        self._place, self._counters = place, place.backend.counters
        self._snapshot: Snapshot | None = None
        self._info = Info()
        self._pinned = self._keeps_encoding = False
        self._position = self._held_start = 0
        self._held = _NOTHING
        self._lock = threading.RLock()

    @classmethod
    def open(
        cls,
        place: Place,
        if_version: str | None = None,
        first: tuple[int, int] | None = None,
        *,
        is_all_wanted: bool = False,
    ) -> RemoteFile:
        """``first`` is the range that a one-off read is about to ask for. It may count from the end."""
        head = first or (0, TUNING.first_read_bytes if is_all_wanted else _head_bytes(place))
        if if_version is None and not is_all_wanted:  # a copy has its own parallelism, and looks afresh
            notice(place, range(*first) if first else range(0))
        snapshot = take_snapshot(place, *head, fresh=if_version is not None)
        if first is None and isinstance(snapshot, CachedSnapshot):
            snapshot.head = (0, b"")  # the cache has it, inside the budget
        snapshot.is_one_off = first is not None
        file = cls.over(snapshot)
        if if_version is not None:
            file._pinned = True
            if snapshot.info.version != if_version:
                file.close()
                raise changed(place.url, f"the version is {snapshot.info.version!r}, not {if_version!r}")
        return file

    @classmethod
    def over(cls, snapshot: Snapshot) -> RemoteFile:
        file = cls(snapshot.place)
        file._snapshot, file._info = snapshot, snapshot.info
        return file

    @classmethod
    def resume(cls, place: Place, info: Info) -> RemoteFile:
        """Makes no request yet: a failure inside pickle.loads would hang a multiprocessing pool."""
        file = cls(place)
        file._info, file._pinned = info, True
        return file

    @property
    def name(self) -> str:
        return redact(self._place.url)

    @property
    def info(self) -> Info:
        return self._place.describe(self._pin())

    def _pin(self) -> Info:
        if not self._pinned:
            with self._lock:
                self._pinned = True
        return self._info

    def content_encoding(self) -> str | None:
        """The handle may still move on, but only to a version that is encoded the same way."""
        self._keeps_encoding = True
        return self._info.content_encoding

    def size_hint(self) -> int:
        return self._info.size or 0

    def use(self, action: Callable[[Snapshot], _Result], start: int = 0, length: int | None = 1) -> _Result:
        """Runs an action on the handle's version, and pins it. The range says what to fetch on a restart."""
        if self.closed:
            raise ValueError("I/O operation on closed file")
        for restarts in range(TUNING.restarts):
            snapshot = self._snapshot
            try:
                if snapshot is not None:
                    result = action(snapshot)
                    self._pin()
                    if self._snapshot is snapshot:
                        return result
                    continue
            except RangesIgnoredError:
                pass
            except (FileChangedError, FileNotFoundError) as error:
                self._place.backend.expire(self._place.path)
                if self._pinned and self._snapshot is snapshot:
                    if isinstance(error, FileChangedError):
                        raise
                    raise changed(self._place.url, "the file was deleted while it was being read") from error
            # A single request cannot be torn, so it ends a chase after a file that keeps changing.
            wanted = (
                2 * self.size_hint() + TUNING.first_read_bytes
                if length is None or start < 0
                else max(1, length)
            )
            self._move_on(
                snapshot,
                max(0, start),
                min(wanted, TUNING.single_request_bytes if restarts else TUNING.first_read_bytes),
            )
        raise changed(self._place.url, "the file keeps changing while it is read")

    def _move_on(self, old: Snapshot | None, start: int, length: int) -> None:
        if self._snapshot is not old:
            return
        try:
            new = take_snapshot(self._place, start, start + length, fresh=old is not None)
            if old is None and not same_version(self._info, new.info):  # the cache may be the stale one
                new.close()
                new = take_snapshot(self._place, start, start + length, fresh=True)
        except FileNotFoundError as error:
            if not self._pinned:
                raise
            raise changed(self._place.url, "the file was deleted while it was being read") from error
        with self._lock:
            recoded = self._keeps_encoding and new.info.content_encoding != self._info.content_encoding
            refused = recoded or (self._pinned and not same_version(self._info, new.info))
            unused = new
            if not refused and self._snapshot is old:
                self._snapshot, self._info, unused = new, new.info, old  # type: ignore[assignment]
        if unused is not None:
            unused.close()
        if refused:
            raise changed(self._place.url, "the file changed after it was opened; open it again")

    def read_at(self, start: int, length: int | None) -> bytes:
        start, length = checked_range(start, length)

        def read(snapshot: Snapshot) -> bytes:
            first, stop = clamp(start, length, snapshot.size)
            if (first, stop) != (0, snapshot.size) or not stop:
                return snapshot.read(first, stop) if first < stop else b""
            for _ in range(TUNING.checksum_tries):
                if is_intact(self._place, snapshot.info, data := snapshot.read(0, stop)):
                    return data
                snapshot.discard()
            raise mismatch(self._place)

        data = self.use(read, start, length)
        self._counters.bytes_read += len(data)
        return data

    def readall(self) -> bytes:
        data = self.read_at(self._position, None)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        """This thread does the copying. A worker might outlive an interrupted caller's buffer."""
        size, position = len(buffer), self._position
        offset = position - self._held_start
        if 0 <= offset < len(self._held):
            piece = self._held[offset : offset + size]
        elif size > TUNING.reader_buffer_bytes:
            return self._read_large(position, memoryview(buffer).cast("B"))
        else:
            piece = memoryview(self._around(position, size or 1))
            if len(piece) > size:
                self._held, self._held_start, piece = piece, position, piece[:size]
        size = len(piece)
        buffer[:size] = piece
        self._position = position + size
        self._counters.bytes_read += size
        return size

    def _around(self, position: int, length: int) -> Buffer:
        snapshot = self._snapshot
        if self._pinned and snapshot is not None and position < snapshot.size:
            try:
                return snapshot.around(position, length)
            except (FileChangedError, FileNotFoundError, RangesIgnoredError):
                pass  # the slow way below knows what to do
        return self.use(
            lambda new: new.around(position, length) if position < new.size else b"", position, length
        )

    def _read_large(self, position: int, target: memoryview) -> int:
        def pieces(snapshot: Snapshot) -> list[Buffer]:
            stop = min(snapshot.size, position + min(len(target), TUNING.window_bytes))
            return snapshot.pieces(position, stop) if position < stop else []

        size = 0
        for piece in self.use(pieces, position, len(target)):
            target[size : (size := size + len(piece))] = piece
        self._position = position + size
        self._counters.bytes_read += size
        return size

    def stream(self, known: Info | None = None) -> Iterator[Buffer]:
        """Yields the whole file, and fails at its end if that does not match its checksum.

        ``known`` is from a stat or a listing of this version.
        """
        info = self._pin()
        if (info.size or 0) <= TUNING.first_read_bytes:
            yield self.read_at(0, None)
            return
        if known is None or not known.checksums or not same_version(known, info):
            known = with_checksums(self._place, info)
        kind = quickest(known.checksums)
        checksum = Checksum(kind) if kind else None
        for piece in self._all_pieces():
            if checksum:
                checksum.update(piece)
            yield piece
        if kind and checksum and checksum.hexdigest() != known.checksums[kind]:
            self.use(lambda snapshot: snapshot.discard())
            raise mismatch(self._place)

    def _all_pieces(self) -> Iterator[Buffer]:
        done = 0
        for _ in range(TUNING.restarts):
            snapshot = self.use(lambda current: current)
            try:
                for piece in snapshot.stream(done):
                    done += len(piece)
                    self._counters.bytes_read += len(piece)
                    yield piece
                return
            except RangesIgnoredError:
                self._move_on(snapshot, done, 1)
            except FileNotFoundError as error:
                raise changed(self._place.url, "the file was deleted while it was being read") from error
        raise changed(self._place.url, "the file keeps changing while it is read")

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._pin().size or 0
        elif whence != io.SEEK_SET:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        if offset < 0:
            raise os_error(errno.EINVAL, self._place.url, "cannot seek before the start of the file")
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    # BufferedReader asks on every seek, so answer without entering Python.
    readable = seekable = True.__bool__

    def close(self) -> None:
        snapshot, self._snapshot, self._held = self._snapshot, None, _NOTHING
        super().close()
        self.closed = True
        if snapshot is not None:
            snapshot.close()
