"""A stand-in for ``tf.io.gfile`` that needs no TensorFlow. It raises Python's builtin errors."""

from __future__ import annotations

import codecs as _codecs
import errno as _errno
import io as _io
import os as _os
import re as _re
import typing as _t
from collections import abc as _abc

from modfs._api.default import default as _default
from modfs._files.closing import FailureWatch as _FailureWatch
from modfs._model import urls
from modfs._model.errors import ABSENT as _ABSENT
from modfs._model.errors import os_error as _os_error
from modfs._runtime.tasks import wait

__all__ = [
    "Copy",
    "DeleteRecursively",
    "Exists",
    "FastGFile",
    "GFile",
    "Glob",
    "IsDirectory",
    "ListDirectory",
    "MakeDirs",
    "MkDir",
    "Open",
    "Remove",
    "Rename",
    "Stat",
    "Walk",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]  # fmt: skip

_Path = str | bytes | _os.PathLike[str]
_Step = tuple[str, list[str], list[str]]


class _FileStatistics(_t.NamedTuple):
    length: int
    mtime_nsec: int
    is_directory: bool


def _text(path: _Path) -> str:
    return urls.as_text(path)  # type: ignore[arg-type]


def exists(path: _Path) -> bool:
    return bool(_text(path)) and _default().exists(_text(path))


def isdir(path: _Path) -> bool:
    return bool(_text(path)) and _default().isdir(_text(path))


def stat(path: _Path) -> _FileStatistics:
    info = _default().stat(_text(path))
    return _FileStatistics(info.size or 0, int((info.mtime or 0) * 1e9), info.is_dir)


def listdir(path: _Path) -> list[str]:
    try:
        return _default().listdir(_text(path))
    except NotADirectoryError:
        raise _os_error(_errno.ENOENT, _text(path), "No such directory") from None


def glob(pattern: _Path | _abc.Iterable[_Path]) -> list[str]:
    patterns = [pattern] if isinstance(pattern, str | bytes | _os.PathLike) else pattern
    # In TensorFlow, "**" matches one level, as "*" does. Code that deletes its matches relies on that.
    return [url for each in patterns for url in _default().glob(_re.sub(r"\*+", "*", _text(each)))]


def walk(
    top: _Path, topdown: bool = True, onerror: _abc.Callable[[OSError], object] | None = None
) -> _abc.Iterator[_Step]:
    try:
        entries = sorted((info.name, info.is_dir) for info in _default().scandir(_text(top)))
    except _ABSENT:
        if onerror:
            onerror(_os_error(_errno.ENOENT, _text(top), "No such directory"))
        return
    step = (
        _text(top),
        [name for name, is_dir in entries if is_dir],
        [name for name, is_dir in entries if not is_dir],
    )
    if topdown:
        yield step
    store, path, _ = _default()._engine.locate(step[0])
    for name in step[1]:
        if not wait(store.is_link(urls.as_directory(path) + name)):
            # A directory on a flat store can have an empty name, and its URL then ends in two slashes.
            yield from walk(urls.as_directory(step[0]) + (name or "/"), topdown, onerror)
    if not topdown:
        yield step


def mkdir(path: _Path) -> None:
    try:  # noqa: SIM105
        _default().mkdir(_text(path))
    except FileExistsError:
        pass


def makedirs(path: _Path) -> None:
    if _text(path):  # The common call makedirs(os.path.dirname("name")) passes an empty path.
        _default().makedirs(_text(path))


def remove(path: _Path) -> None:
    _default().remove(_text(path))


def rmtree(path: _Path) -> None:
    try:
        _default().rmtree(_text(path))
    except NotADirectoryError:
        remove(path)


def copy(src: _Path, dst: _Path, overwrite: bool = False) -> None:
    _default().copy(_text(src), _text(dst), overwrite=overwrite)


def rename(src: _Path, dst: _Path, overwrite: bool = False) -> None:
    _default().rename(_text(src), _text(dst), overwrite=overwrite)


def join(path: _Path, *paths: _Path) -> str:
    return _os.path.join(_text(path), *map(_text, paths))


def get_registered_schemes() -> list[str]:
    return ["", *_default().schemes()]


class GFile:
    """A file that is opened on first use, as TensorFlow's is.

    Writes always go to the end, and ``flush()``, ``close()`` or a read publishes them. A read after
    ``close()`` opens the file again.
    """

    _is_dirty = False

    def __init__(self, name: _Path, mode: str = "r") -> None:
        kind = mode.replace("b", "", 1)
        if kind not in ("r", "w", "a", "r+", "w+", "a+"):
            raise ValueError(f"mode must be r, w or a, each with an optional + and b, not {mode!r}")
        self._name = name
        self._mode = mode
        self._url = _text(name)
        self._reader: _t.Any = None
        self._writer: _t.Any = None
        self._position = 0
        self._is_closed = False
        self._watch = _FailureWatch()

    @property
    def name(self) -> _Path:
        return self._name

    @property
    def mode(self) -> str:
        return self._mode

    def _check(self, is_allowed: bool, action: str) -> None:
        if self._is_closed:
            raise ValueError("I/O operation on closed file")
        if not is_allowed:
            raise _os_error(_errno.EACCES, self._url, f"File isn't open for {action}")

    @property
    def _can_read(self) -> bool:
        return "r" in self._mode or "+" in self._mode

    def _reading(self) -> _t.Any:
        if self._is_dirty and self._can_read:
            self.flush()
        if self._reader is None:
            if not self._can_read:
                self._check(False, "reading")
            if "r" not in self._mode and not self._is_closed and not exists(self._url):
                # Modes "w+" and "a+" create a missing file, so an empty one is published for the reader.
                self._writing().sync()
            self._reader = _default().open(self._url, "rb")
            self._reader.seek(self._position)
        return self._reader

    def _writing(self) -> _t.Any:
        if self._writer is None:
            self._check("r" not in self._mode or "+" in self._mode, "writing")
            self._writer = _default().open(self._url, "ab" if "a" in self._mode else "wb")
        return self._writer

    def read(self, n: int = -1) -> _t.Any:
        """Reads up to ``n`` bytes, even in text mode, where it reads on to complete the last character."""
        data = self._reading().read(n)
        if "b" in self._mode:
            return data
        decoder = _codecs.getincrementaldecoder("utf-8")()
        text = decoder.decode(data)
        while decoder.getstate()[0]:  # The decoder still holds the first bytes of a character.
            more = self._reader.read(1)
            text += decoder.decode(more, final=not more)
        return text

    def readline(self) -> _t.Any:
        line = self._reading().readline()
        if "b" in self._mode:
            return line
        return (line[:-2] + b"\n" if line.endswith(b"\r\n") else line).decode()

    def readlines(self) -> list[_t.Any]:
        return list(self)

    def __iter__(self) -> _t.Self:
        return self

    def __next__(self) -> _t.Any:
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def write(self, file_content: str | bytes) -> None:
        self._writing().write(file_content.encode() if isinstance(file_content, str) else file_content)
        self._is_dirty = True

    def seek(self, offset: int | None = None, whence: int = 0, position: int | None = None) -> None:
        if (offset is None) == (position is None):
            raise TypeError("seek takes exactly one of offset and position")
        if whence not in (_io.SEEK_SET, _io.SEEK_CUR, _io.SEEK_END):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        self._reading().seek(position if offset is None else offset, whence)

    def tell(self) -> int:
        return int((self._reading() if self._can_read else self._writing()).tell())

    def size(self) -> int:
        """Returns the size of the published file, which leaves out writes that have not been flushed."""
        return stat(self._url).length

    def seekable(self) -> bool:
        return True

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.sync()
            self._is_dirty = False
            self._close_reader()  # The reader still shows the version from before this flush.

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            self._position = reader.tell()
            reader.close()

    def close(self) -> None:
        # An object that wraps this file calls close() even when its own `with` block fails. Nothing must be
        # published in that case.
        failure = self._watch.failure()
        self.__exit__(None if failure is None else type(failure), failure, None)

    def __enter__(self) -> _t.Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None and not self._is_closed and "r" not in self._mode:
                self._writing()  # This creates the file even if nothing was written.
        finally:
            writer, self._writer, self._is_closed = self._writer, None, True
            self._close_reader()
            self._position, self._is_dirty = 0, False
        if writer is not None:
            writer.__exit__(kind, *details)


# The names below are TensorFlow 1's. The functions are wrappers because their parameters are named
# differently too.
Open = FastGFile = GFile


def Exists(filename: _Path) -> bool:
    return exists(filename)


def IsDirectory(dirname: _Path) -> bool:
    return isdir(dirname)


def Stat(filename: _Path) -> _FileStatistics:
    return stat(filename)


def ListDirectory(dirname: _Path) -> list[str]:
    return listdir(dirname)


def Glob(filename: _Path | _abc.Iterable[_Path]) -> list[str]:
    return glob(filename)


def Walk(top: _Path, in_order: bool = True) -> _abc.Iterator[_Step]:
    return walk(top, in_order)


def MkDir(dirname: _Path) -> None:
    mkdir(dirname)


def MakeDirs(dirname: _Path) -> None:
    makedirs(dirname)


def Remove(filename: _Path) -> None:
    remove(filename)


def DeleteRecursively(dirname: _Path) -> None:
    rmtree(dirname)


def Copy(oldpath: _Path, newpath: _Path, overwrite: bool = False) -> None:
    copy(oldpath, newpath, overwrite)


def Rename(oldname: _Path, newname: _Path, overwrite: bool = False) -> None:
    rename(oldname, newname, overwrite)
