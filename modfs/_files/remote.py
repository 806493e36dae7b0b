"""The raw file behind every reader of a store. It adds a cursor to an open version, and two promises.

*One version.* If the file changes before the handle has returned a byte or a size, the handle moves to
the new version silently. From then on it is *pinned*, and a change is a FileChangedError.

*Checked.* A handle that has returned the file in order, from its first byte to its last, has verified the
checksum, if the store gives one.

The logic is in coroutines, which ``read_bytes`` and the copies use too. The methods of ``io`` wait for them.
"""

from __future__ import annotations

import errno
import functools
import io
import operator
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from modfs._files.listing_prefetcher import note_visit
from modfs._files.open_version import OpenVersion
from modfs._files.opening import download, find_version
from modfs._files.verifying import RunningCheck, is_intact, mismatch
from modfs._model.errors import FileChangedError, changed, os_error
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._model.urls import redact
from modfs._prefetch.parquet import is_parquet
from modfs._runtime import threads
from modfs._runtime.tasks import as_coroutine, wait
from modfs._store.fetch import Fetched, RangesIgnoredError, same_version
from modfs._store.freshness import Detail
from modfs._store.retry import Restarts
from modfs._store.store import Location

_Result = TypeVar("_Result")
_NOTHING = memoryview(b"")
_DELETED = "the file was deleted while it was being read"


def checked_range(start: int, length: int | None) -> tuple[int, int | None]:
    try:
        start, length = operator.index(start), None if length is None else operator.index(length)
    except TypeError:
        raise TypeError(f"a range is two integers, not start={start!r} and length={length!r}") from None
    if length is not None and length < 0:
        raise ValueError(f"length must be 0 or more, or None for the rest of the file, not {length}")
    return start, length


def clamp(start: int, length: int | None, size: int) -> tuple[int, int]:
    """Returns the start and stop of a range within the file. A negative start counts from the end."""
    start = max(0, size + start) if start < 0 else min(start, size)
    return start, size if length is None else min(size, start + length)


def first_range(location: Location) -> range:
    """Returns what a new handle's first request asks for: the file's start, or a Parquet file's end."""
    store, ram, length = location.store, location.store.ram, TUNING.head_bytes
    if ram.budget >= ram.block_size:  # The request shrinks when many handles share the cache.
        length = max(1, min(length, int(ram.budget * TUNING.head_share) // (len(ram.handles) + 1)))
    if not (store.uses_ram and store.settings.prefetch and is_parquet(location.path)):
        return range(length)
    tail = min(length, TUNING.parquet_tail_bytes)
    listed = store.listed.files.get(location.path) if store.listed else None
    is_short = listed is not None and listed[1] <= length
    return range(-tail, 0) if store.connection.serves_suffixes and not is_short else range(length)


class RemoteFile(io.RawIOBase):
    mode = "rb"
    # The layers above check this for each line, and a plain attribute is faster than the inherited property.
    closed = False

    def __init__(self, location: Location, version: OpenVersion | None, info: Info) -> None:
        self._location, self._counters = location, location.store.counters
        self._version, self._info = version, info
        self._is_pinned = self._keeps_encoding = self._is_damaged = False
        self._may_promote = True
        self._check: RunningCheck | None = None
        self._position = 0
        # These bytes came with a small read and did not fit in the caller's buffer.
        self._held, self._held_start = _NOTHING, 0
        self._lock = threads.ReentrantLock()

    @classmethod
    async def open(
        cls, location: Location, if_version: str | None = None, *, decodes: bool = False
    ) -> RemoteFile:
        """Opens a file for a user. A handle that ``decodes`` needs to know the Content-Encoding."""
        first = first_range(location)
        note_visit(location, first, is_handle=True)
        needs = Detail.HEADERS if decodes else Detail.VERSION
        file = cls.of(location, await find_version(location, first, if_version, needs), if_version)
        assert file._version is not None
        file._version.release_head()
        return file

    @classmethod
    async def open_to_stream(cls, location: Location, if_version: str | None = None) -> RemoteFile:
        """Opens a file that is about to be copied or hashed whole."""
        found = await find_version(location, range(TUNING.first_read_bytes), if_version)
        return cls.of(location, found, if_version)

    @classmethod
    def of(cls, location: Location, found: Fetched, if_version: str | None = None) -> RemoteFile:
        file = cls(location, OpenVersion(location, found), found.info)
        file._is_pinned = if_version is not None
        return file

    @classmethod
    def resume(cls, location: Location, info: Info) -> RemoteFile:
        """Rebuilds a pickled handle.

        It makes no request yet, because an error inside pickle.loads would hang a multiprocessing pool.
        """
        file = cls(location, None, info)
        file._is_pinned = True
        return file

    @property
    def name(self) -> str:
        return redact(self._location.url)

    @property
    def info(self) -> Info:
        return wait(self.describe())

    async def describe(self) -> Info:
        if self._version is not None and self._version.detail < Detail.HEADERS:
            await self.use(self._complete_info)
        return self._location.describe(self.pin())

    async def _complete_info(self, version: OpenVersion) -> None:
        """Adds the content type and other headers, which a handle lacks if it was opened from a listing."""
        if version.detail < Detail.HEADERS:
            known = self._location.store.trusted(self._location)
            info = known.info if known and known.info and known.detail >= Detail.HEADERS else None
            if not same_version(version.info, info := info or await self._location.stat()):
                raise changed(self._location.url, "the file changed after it was opened; open it again")
            self._info, version.info, version.detail = info, info, Detail.HEADERS

    def pin(self) -> Info:
        """Fixes the handle to its current version, and returns what is known of that version."""
        if not self._is_pinned:
            with self._lock:
                self._is_pinned = True
        return self._info

    def content_encoding(self) -> str | None:
        """Returns the encoding. From now on the handle may move only to a version with the same one."""
        self._keeps_encoding = True
        return self._info.content_encoding

    def prefetch_less(self) -> None:
        """Takes the hint that the caller wants only parts of the file, so that it is never fetched whole."""
        self._may_promote = False
        if self._version:
            self._version.may_promote = False

    def size_hint(self) -> int:
        return self._info.size or 0

    # Keeping to one version

    async def use(
        self, action: Callable[[OpenVersion], Awaitable[_Result]], start: int = 0, length: int | None = 1
    ) -> _Result:
        """Runs an action on the handle's version, and pins the handle to that version.

        If the file has to be reopened, ``start`` and ``length`` say which range to request first.
        """
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if self._is_damaged:
            raise mismatch(self._location)
        restarts = None
        while True:
            version = self._version
            try:
                if version is not None:
                    result = await action(version)
                    self.pin()
                    if self._version is version:
                        return result
                    continue  # Another thread moved the handle to a new version before it was pinned.
            except RangesIgnoredError:
                pass
            except FileChangedError:
                if self._is_pinned and self._version is version:
                    raise
            except FileNotFoundError as error:
                if self._is_pinned and self._version is version:
                    raise changed(self._location.url, _DELETED) from error
            # One reply always holds a single version. So if the file keeps changing, we ask for the whole
            # range in one large request. For an open-ended range we ask for over twice the known size, in
            # case the file has grown.
            is_open_ended = length is None or start < 0
            wanted = 2 * self.size_hint() + TUNING.first_read_bytes if is_open_ended else length or 1
            wanted = min(wanted, TUNING.single_request_bytes if restarts else TUNING.first_read_bytes)
            (restarts := restarts or Restarts(self._location.url)).note()
            await self._reopen(version, range(max(0, start), max(0, start) + wanted))

    async def _reopen(self, old: OpenVersion | None, first: range) -> None:
        """Replaces the open version. ``old`` is None in a handle that was unpickled and has yet to read."""
        if self._version is not old:
            return
        location = self._location
        try:
            found = await find_version(location, first) if old is None else None
            # A trusted version may be out of date, so we ask the store before we report a change.
            if found is None or not same_version(self._info, found.info):
                location.store.distrust(location)
                found = await location.store.run(download, location, first, Detail.HEADERS)
        except FileNotFoundError as error:
            if not self._is_pinned:
                raise
            raise changed(location.url, _DELETED) from error
        new = OpenVersion(location, found)
        new.may_promote = self._may_promote
        unused: OpenVersion | None = new
        with self._lock:
            is_recoded = self._keeps_encoding and new.info.content_encoding != self._info.content_encoding
            is_refused = is_recoded or (self._is_pinned and not same_version(self._info, new.info))
            if not is_refused and self._version is old:
                self._version, self._info, unused = new, new.info, old
        if unused is not None:
            unused.close()
        if is_refused:
            raise changed(location.url, "the file changed after it was opened; open it again")

    async def _hand_out(self, start: int, data: Buffer) -> None:
        """Verifies and counts bytes on their way to the caller. The handle must be pinned by now."""
        # A one-off read of a part never reaches the end, so a request for the checksum would be wasted.
        if self._check is None and start == 0 and (version := self._version) and not version.is_one_off:
            self._check = RunningCheck(self._location, version.info, version.detail)
        if self._check is not None and not await self._check.is_sound_after(start, data):
            # Some of the wrong bytes may be with the caller already, so this handle stays failed.
            await self.use(OpenVersion.discard)
            self._is_damaged, self._held = True, _NOTHING
            raise mismatch(self._location)
        self._counters.bytes_read += len(data)

    # Reading

    def read_at(self, start: int, length: int | None) -> bytes:
        return wait(self.read_range(start, length))

    async def read_range(self, start: int, length: int | None) -> bytes:
        start, length = checked_range(start, length)

        async def read(version: OpenVersion) -> tuple[int, bytes]:
            first, stop = clamp(start, length, version.size)
            if first >= stop:
                return first, b""
            if stop - first == version.size:
                return first, await self.read_whole(version)
            return first, await version.read(first, stop)

        first, data = await self.use(read, start, length)
        if len(data) == self._info.size:  # ``read_whole`` has verified it already.
            self._counters.bytes_read += len(data)
        else:
            await self._hand_out(first, data)
        return data

    async def read_whole(self, version: OpenVersion) -> bytes:
        """Reads and verifies the whole file. The caller has none of it yet, so a mismatch can be retried."""
        for _ in range(TUNING.checksum_tries):
            data = await version.read(0, version.size)
            if await is_intact(self._location, version.info, version.detail, data):
                return data
            await version.discard()
        raise mismatch(self._location)

    def readall(self) -> bytes:
        data = self.read_at(self._position, None)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        """This thread does the copying, since the loop might outlive an interrupted caller's buffer."""
        return wait(self._read_into(buffer))

    async def _read_into(self, buffer: Any) -> int:
        size, position = len(buffer), self._position
        offset = position - self._held_start
        if 0 <= offset < len(self._held):
            piece = self._held[offset : offset + size]
        elif size > TUNING.reader_buffer_bytes:
            return await self._read_large(position, memoryview(buffer).cast("B"))
        else:
            piece = memoryview(await self._read_some(position, size or 1))
            if len(piece) > size:
                self._held, self._held_start, piece = piece, position, piece[:size]
        await self._hand_out(position, piece)
        size = len(piece)
        buffer[:size] = piece
        self._position = position + size
        return size

    async def _read_some(self, position: int, length: int) -> Buffer:
        version = self._version
        if self._is_pinned and version is not None and position < version.size and not self._is_damaged:
            try:
                return await version.read_some(position, length)
            except (FileChangedError, FileNotFoundError, RangesIgnoredError):
                pass  # ``use`` below repeats the read, and handles these errors.

        async def read(version: OpenVersion) -> Buffer:
            return await version.read_some(position, length) if position < version.size else b""

        return await self.use(read, position, length)

    async def _read_large(self, position: int, target: memoryview) -> int:
        async def read(version: OpenVersion) -> list[Buffer]:
            stop = min(version.size, position + min(len(target), TUNING.window_bytes))
            return await version.read_pieces(position, stop) if position < stop else []

        size = 0
        for piece in await self.use(read, position, len(target)):
            await self._hand_out(position + size, piece)
            target[size : size + len(piece)] = piece
            size += len(piece)
        self._position = position + size
        return size

    async def stream(
        self, known: Info | None = None, earlier: Iterable[Buffer] = ()
    ) -> AsyncGenerator[Buffer]:
        """Yields the whole file. ``known`` is from a stat or a listing, and may have its checksums.

        If the caller already has the first bytes of a large file, it passes them as ``earlier``. They count
        towards the checksum, but are not yielded.
        """
        info, done = self.pin(), 0
        if (info.size or 0) <= TUNING.first_read_bytes:
            yield await self.read_range(0, None)
            return
        if known is not None and known.checksums and same_version(known, info):
            self._check = RunningCheck(self._location, known, Detail.FULL)
        for piece in earlier:
            await self._hand_out(done, piece)
            done += len(piece)
        restarts = Restarts(self._location.url)
        while True:
            version = await self.use(functools.partial(as_coroutine, lambda current: current))
            try:
                async for piece in version.stream(done):
                    await self._hand_out(done, piece)
                    done += len(piece)
                    yield piece
                return
            except RangesIgnoredError:
                restarts.note()
                await self._reopen(version, range(done, done + 1))
            except FileNotFoundError as error:
                raise changed(self._location.url, _DELETED) from error

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self.pin().size or 0
        elif whence != io.SEEK_SET:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        if offset < 0:
            raise os_error(errno.EINVAL, self._location.url, "cannot seek before the start of the file")
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    # BufferedReader calls these on every seek. A builtin method that returns True runs no Python code.
    readable = seekable = True.__bool__

    def close(self) -> None:
        version, self._version, self._held, self._check = self._version, None, _NOTHING, None
        super().close()
        self.closed = True
        if version is not None:
            version.close()
