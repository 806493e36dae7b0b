"""The file objects that readers hold."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, SupportsIndex

from modfs._files.compression import decompressing, encoding_codec, is_decoding_error, named_codec
from modfs._files.open_version import OpenVersion
from modfs._files.remote import RemoteFile, checked_range, clamp
from modfs._model.errors import changed
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._runtime.tasks import wait
from modfs._store.store import Location


class Text(NamedTuple):
    encoding: str
    errors: str | None
    newline: str | None


class Recipe(NamedTuple):
    """What unpickling needs to reopen a reader. ``locate`` is a method of a FileSystem's engine."""

    locate: Callable[[str], Location]
    url: str
    codecs: tuple[str, ...]
    text: Text | None
    version_id: str | None = None


class _Handle:
    _recipe: Recipe | None = None
    _source: Any
    closed: Any
    tell: Callable[[], int]

    @property
    def info(self) -> Info:
        info: Info = self._source.info
        return info

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if self._recipe is None or self.closed:
            raise TypeError("cannot pickle a closed file or a local one; pickle its URL instead")
        return _resume, (self._recipe, self.info, self.tell())


class Reader(_Handle, io.BufferedReader):
    # A text layer checks this for each line. A plain attribute is faster than the inherited property, which
    # asks the raw file in turn.
    closed = False

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.closed = True

    def detach(self) -> Any:
        raw, self.closed = super().detach(), True
        return raw

    def read_at(self, start: int, length: int | None) -> bytes:
        """Reads without moving the cursor. Threads may call it at the same time."""
        data: bytes = self.raw.read_at(start, length)  # type: ignore[attr-defined]
        return data

    def inflated(self) -> Any:
        """Returns a reader that decompresses this newly opened one as gzip, and takes its place."""
        recipe = self._recipe and self._recipe._replace(codecs=("gzip",))
        return _layered(self, self._source, ("gzip",), None, recipe)


@contextlib.contextmanager
def naming(url: str) -> Iterator[None]:
    """Adds the file's name to the message of a decoder's error, without changing the error's type."""
    try:
        yield
    except Exception as error:
        _name_in(error, url)
        raise


def _name_in(error: BaseException | None, url: str) -> None:
    if url in str(error):
        return
    if isinstance(error, UnicodeDecodeError):
        error.reason += f", in {url}"
    elif error is not None and is_decoding_error(error):
        error.args = (f"{error}, in {url}",)


class TextReader(_Handle, io.TextIOWrapper):
    mode = "r"

    def read(self, size: int | None = -1) -> str:
        with naming(self.name):
            return super().read(size)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # Errors from reading lines get the file's name here, since overriding readline would slow every line.
        if isinstance(error, UnicodeDecodeError) and ", in " not in error.reason:
            _name_in(error, self.name)
        self.close()


class _Decoded(io.RawIOBase):
    """A decompressed view of a file. A seek only sets the position, and the next read moves the stream."""

    mode = "rb"

    def __init__(self, stored: io.BufferedReader, codec: str, source: object) -> None:
        self._stored, self.name, self._source = stored, stored.name, source
        self._stream = decompressing(codec, stored)
        self._position = self._stream_position = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            with self._lock, naming(self.name):
                yield
        except Exception as error:
            # The bytes may have been damaged on the way. The checksum would show that only at the end of the
            # file, which is now never reached, so they must not stay in the caches.
            if is_decoding_error(error) and isinstance(self._source, RemoteFile):
                wait(self._source.use(OpenVersion.discard))
            raise

    def _read(self, start: int, length: int, read: Callable[[int], bytes]) -> bytes:
        with self._decoding():
            # The position is -1, for unknown, until the read has succeeded.
            known, self._stream_position = self._stream_position, -1
            if known < 0:
                self._stream.seek(0)  # A decompressor that has failed may have lost input.
            if known != start:
                self._stream.seek(start)
            data = read(length)
            self._stream_position = start + len(data)
            return data

    def _size(self) -> int:
        with self._decoding():
            self._stream_position = -1
            self._stream_position = self._stream.seek(0, io.SEEK_END)
            return self._stream_position

    def read_at(self, start: int, length: int | None) -> bytes:
        start, length = checked_range(start, length)
        start = max(0, self._size() + start) if start < 0 else start
        return self._read(start, -1 if length is None else length, self._stream.read)

    def readinto(self, buffer: Any) -> int:
        data = self._read(self._position, len(buffer), self._stream.read1)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence not in (io.SEEK_SET, io.SEEK_CUR, io.SEEK_END):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        if whence == io.SEEK_END:
            offset += self._size()
        elif whence == io.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise ValueError("cannot seek before the start of the file")
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stored.seekable()

    def close(self) -> None:
        with self._stored, self._stream:
            super().close()


def _layered(
    stored: Any, source: Any, codecs: tuple[str, ...], text: Text | None, recipe: Recipe | None
) -> Any:
    handle = stored
    for codec in codecs:
        handle = Reader(_Decoded(handle, codec, source), 4 * TUNING.reader_buffer_bytes)
    handle._source = source
    if text:
        handle = TextReader(handle, *text)
        handle._source = source
    handle._recipe = recipe
    return handle


def reader_of(raw: RemoteFile, recipe: Recipe) -> Any:
    return _layered(Reader(raw, TUNING.reader_buffer_bytes), raw, recipe.codecs, recipe.text, recipe)


def _resume(recipe: Recipe, info: Info, position: int) -> Any:
    handle = reader_of(
        RemoteFile.resume(recipe.locate(recipe.url).at_version(recipe.version_id), info), recipe
    )
    if position:
        handle.seek(position)
    return handle


# Pickles refer to these by a stable module name, so that the definitions are free to move.
Text.__module__ = Recipe.__module__ = _resume.__module__ = "modfs._pickles"


def open_remote(
    locate: Callable[[str], Location],
    location: Location,
    text: Text | None,
    compression: str | None,
    if_version: str | None,
) -> Any:
    named = named_codec(compression, location.url)
    raw = wait(RemoteFile.open(location, if_version, decodes=bool(text or compression)))
    try:
        codecs = [named] if named else []
        if text or compression:
            encoding = raw.content_encoding()
            if encoding == "identity" and named == "gzip":  # The store has decompressed it already.
                codecs = []
            elif (undo := encoding_codec(encoding, location.url)) and undo != named:
                codecs.insert(0, undo)
        return reader_of(raw, Recipe(locate, location.url, tuple(codecs), text, location.version_id))
    except BaseException:
        raw.close()
        raise


def pread(file: io.FileIO, start: int, length: int | None) -> bytes:
    start, stop = clamp(*checked_range(start, length), os.fstat(file.fileno()).st_size)
    parts = []
    while start < stop and (part := os.pread(file.fileno(), stop - start, start)):
        parts.append(part)
        start += len(part)
    return b"".join(parts)


def open_file(location: Location, mode: str, if_version: str | None) -> tuple[io.FileIO, Info]:
    """Calls a plugin's native ``open``."""
    store, path = location.store, location.path
    try:
        raw, info = (store.connection.ops or store.connection.connect()).open(path, mode)  # type: ignore[misc]
    except Exception as error:
        store.blame("open", path, error)
    if if_version is not None and info.version != if_version:
        raw.close()
        raise changed(location.url, f"the version is {info.version!r}, not {if_version!r}")
    return raw, location.describe(info)


def open_native(
    location: Location, buffering: int, text: Text | None, compression: str | None, if_version: str | None
) -> Any:
    """Opens a local file with the builtin io classes, since a subclass would lose their fast paths."""
    codec = named_codec(compression, location.url) if compression else None
    raw, info = open_file(location, "r", if_version)
    handle: Any = io.BufferedReader(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    handle.info = info
    if codec:
        return _layered(handle, handle, (codec,), text, None)
    handle.read_at = functools.partial(pread, raw)
    if text:
        handle = io.TextIOWrapper(handle, *text)
        handle.info, handle.mode = info, "r"
    return handle
