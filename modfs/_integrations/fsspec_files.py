"""The file objects that the fsspec adapter returns.

They are modfs's own readers and writers, with what users of fsspec rely on: its file attributes, and
transactions. Only ``RangeFile`` derives from fsspec's own file class, because ``blockcache::`` needs that.
"""

from __future__ import annotations

import errno
import functools
import io
import threading
import weakref
from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile

from modfs._files.announced import AnnouncedFile
from modfs._files.remote import RemoteFile
from modfs._files.writers import TextWriter, Writer
from modfs._model.errors import changed
from modfs._model.tuning import TUNING
from modfs._runtime.tasks import wait

# A seek that no read has used yet is a list that holds its position.
_Seek = list[int]


class _FsspecFile:
    """The attributes of fsspec's own files, which some libraries rely on."""

    blocksize = AbstractBufferedFile.DEFAULT_BLOCK_SIZE
    fs: Any
    path: str
    _info: Any
    tell: Any

    @property
    def loc(self) -> int:
        return int(self.tell())

    @property
    def full_name(self) -> str:
        return str(self.fs.unstrip_protocol(self.fs._strip_protocol(self.path)))

    @property
    def bucket(self) -> str:
        return str(self.fs.split_path(self.path)[0])

    @property
    def key(self) -> str:
        return str(self.fs.split_path(self.path)[1])

    @property
    def details(self) -> dict[str, Any]:
        if (info := self._info) is None:
            raise AttributeError("a writer has no details until it has been closed")
        return dict(self.fs._details(self.fs._strip_protocol(self.path), info, info.url))

    @property
    def version_id(self) -> str | None:
        return self._info.version_id if self._info else None

    generation = version_id

    def __getattr__(self, name: str) -> Any:
        """These methods of the real libraries' files only call those of their file systems."""
        if name not in ("metadata", "getxattr", "setxattr", "url"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return functools.partial(getattr(self.fs, name), self.path)


class _Cursor:
    """The one position of a reader, in the form that DuckDB needs.

    DuckDB's threads share a handle, and each calls ``seek`` and then ``read`` with no lock but the GIL. So it
    relies on this: no other thread runs between the moment when ``seek`` stores the position and the moment
    when ``read`` takes it. A ``read`` that is written in Python can lose the GIL before its first line. So
    ``read`` is a ``functools.partial``, and ``seek`` stores the position among its keywords as its very last
    act. The call then copies the position before any Python code runs.
    """

    def __init__(self, file: Any) -> None:
        self.file, self._lock, self._is_busy = file, threading.RLock(), False
        #: These are the keywords of the reader's ``read``.
        self.keywords: dict[str, _Seek] = {"seek": []}
        #: If the adapter gives another size for the file than this version has, the next read fails.
        self.is_contradicted = False
        self.peers: OpenReaders | None = None

    def call(self, method: Callable[..., Any], *args: Any, seek: _Seek | None = None) -> Any:
        """Calls a method of the file, after any seek that is due."""
        with self._lock:
            self._is_busy = True
            try:
                if due := self.keywords["seek"] if seek is None else seek:
                    self.file.seek(due.pop())
                return method(*args)
            finally:
                self._is_busy = False

    def check(self) -> None:
        if self.is_contradicted:
            self.is_contradicted = False
            raise changed(self.file.name, "the size that was given for the file is of another version")

    def read(self, size: int | None = -1, length: int | None = None, *, seek: _Seek) -> bytes:
        self.check()
        size = size if length is None else length
        # At the listed end of a file pyarrow asks for no bytes, and that end may be outdated.
        if size == 0 and isinstance(self.file.raw, AnnouncedFile):
            wait(self.file.raw.confirm())
        if seek and self._is_busy:
            # Another thread is using the buffer. A positional read bypasses it, and so need not wait.
            data: bytes = self.file.read_at(position := seek[0], None if size is None or size < 0 else size)
            seek[:] = [position + len(data)]
            return data
        return self.call(self.file.read, size, seek=seek)  # type: ignore[no-any-return]


def _at_the_cursor(name: str) -> Callable[..., Any]:
    def method(self: FsspecReader, *args: Any) -> Any:
        self._cursor.check()
        return self._cursor.call(getattr(self._file, name), *args)

    return method


class FsspecReader(_FsspecFile, io.BufferedIOBase):
    mode = "rb"

    def __init__(self, file: Any) -> None:
        self._file, self._cursor = file, (cursor := _Cursor(file))
        vars(self)["read"] = read = functools.partial(cursor.read, seek=[])
        cursor.keywords = read.keywords
        self.name = file.name

    def __del__(self) -> None:
        """In ``fs.open(path).read()`` this object goes before the call. The file inside closes itself."""

    @property
    def _info(self) -> Any:
        return self._file.info

    def info(self) -> dict[str, Any]:
        return self.details

    @property
    def size(self) -> int | None:
        """The file's size. Reading it pins a remote file's version, so that the answer stays true."""
        raw = self._file.raw
        if isinstance(raw, RemoteFile):
            return raw.pin().size
        position, size = self.tell(), self.seek(0, io.SEEK_END)
        self.seek(position)
        return size

    def prefetch_less(self) -> None:
        if isinstance(raw := self._file.raw, RemoteFile):
            raw.prefetch_less()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or offset < 0 or self._file.closed:
            try:
                return int(self._cursor.call(self._file.seek, offset, whence))
            except OSError as error:
                # fsspec's files raise ValueError for a seek before the start, and the builtin ones OSError.
                if error.errno != errno.EINVAL:
                    raise
                raise io.UnsupportedOperation(errno.EINVAL, error.strerror, self.name) from None
        self._cursor.keywords["seek"] = [offset]
        return offset

    def tell(self) -> int:
        due = self._cursor.keywords["seek"].copy()
        return due[0] if due and not self._file.closed else int(self._file.tell())

    def read_at(self, start: int, length: int | None) -> bytes:
        self._cursor.check()
        return self._file.read_at(start, length)  # type: ignore[no-any-return]

    read1, readinto, readinto1 = map(_at_the_cursor, ("read1", "readinto", "readinto1"))
    readline, readlines, peek = map(_at_the_cursor, ("readline", "readlines", "peek"))
    readuntil = AbstractBufferedFile.readuntil

    def readable(self) -> bool:
        return not self._file.closed

    def seekable(self) -> bool:
        return bool(self._file.seekable())

    def fileno(self) -> int:
        return int(self._file.fileno())

    @property
    def closed(self) -> bool:
        return bool(self._file.closed)

    def close(self) -> None:
        self._file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._cursor.call(self._file.tell)
        return (
            _share,
            (self._file,),
            {name: vars(self)[name] for name in ("fs", "path") if name in vars(self)},
        )


class OpenReaders:
    """The readers of one file. They keep this object alive, and it does not keep them."""

    def __init__(self) -> None:
        self._cursors: set[weakref.ref[_Cursor]] = set()

    def add(self, reader: FsspecReader) -> None:
        reader._cursor.peers = self
        self._cursors.add(weakref.ref(reader._cursor, self._cursors.discard))

    def note_given_size(self, size: int | None) -> None:
        for reference in self._cursors.copy():
            if (cursor := reference()) and not cursor.file.closed and isinstance(cursor.file.raw, RemoteFile):
                cursor.is_contradicted = cursor.file.raw.pin().size not in (size, None)


def _share(file: Any) -> FsspecReader:
    return FsspecReader(file)


# Pickles refer to this function through modfs._pickles, so they stay valid if it moves.
_share.__module__ = "modfs._pickles"


class RangeFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file for fsspec's ``blockcache::``, which installs its own cache in an AbstractBufferedFile."""

    def __init__(self, fs: Any, path: str, file: FsspecReader, block_size: int | None) -> None:
        self._file = file
        super().__init__(
            fs, path, block_size=block_size or TUNING.piece_bytes, cache_type="none", size=file.size
        )

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._file.read_at(start, end - start)

    def close(self) -> None:
        super().close()
        self._file.close()


class _Deferrable(_FsspecFile):
    """A writer for transactions, in which ``close`` ends the writing and ``commit`` publishes."""

    is_deferred = _is_waiting = False
    _sink: Any
    abort: Callable[[], None]

    @property
    def _info(self) -> Any:
        return self._sink.published

    @property
    def autocommit(self) -> bool:
        return not self.is_deferred

    @property
    def closed(self) -> bool:
        return self._is_waiting or bool(self._sink.closed)

    def _publish(self) -> None:
        if not self.is_deferred:
            super()._publish()  # type: ignore[misc]
        elif not self.closed:
            self.flush()
            self._is_waiting = True

    def write(self, data: Any) -> int:
        if self._is_waiting:
            raise ValueError("write to closed file")
        return super().write(data)  # type: ignore[misc, no-any-return]

    def flush(self, force: bool = False) -> None:
        """With ``force``, fsspec's own files end the upload. This one publishes what it has so far."""
        super().flush()  # type: ignore[misc]
        if force and not self.is_deferred:
            self._sink.sync()

    def commit(self) -> None:
        self.is_deferred = self._is_waiting = False
        self._publish()

    def discard(self) -> None:
        self.abort()


class FsspecWriter(_Deferrable, Writer):
    pass


class FsspecTextWriter(_Deferrable, TextWriter):
    pass
