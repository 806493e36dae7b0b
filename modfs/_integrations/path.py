"""``modfs.Path``, which offers pathlib's interface for any URL.

pathlib normalises a path, but in a store's key a dot or a doubled slash is part of the name. A Path therefore
keeps its URL as text and derives the parts from that. Its I/O goes through a FileSystem, except for features
that only the local disk has, which it leaves to pathlib.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import os
import pathlib
import re
import stat
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, Self

from modfs._api.default import default
from modfs._api.filesystem import FileSystem
from modfs._bulk.glob import escape, matches
from modfs._files.attributes import CopyOptions
from modfs._model import urls
from modfs._model.errors import PluginError, unsupported
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.urls import LOCAL_SCHEME, Url
from modfs._plan.check import check
from modfs._plan.execute import execute
from modfs._plan.select import Folders
from modfs._runtime.tasks import wait

# URLs of these schemes are known to start with a bucket or a host, so the plugin need not be asked.
_HOSTED = ("gs", "s3", "http", "https")
_PLAIN_NAME = re.compile(r"[^/:.][^/:]*")


class _Stat(Info):
    """An Info with ``st_size``, ``st_mtime`` and ``st_mode``. For a local path it has every ``st_`` field."""

    __module__ = "modfs._pickles"
    _status: os.stat_result | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("st_") and self._status is not None:
            return getattr(self._status, name)
        known = {"st_size": self.size, "st_mtime": self.mtime}
        known["st_mode"] = stat.S_IFDIR if self.is_dir else stat.S_IFREG
        if name not in known:
            raise AttributeError(f"only a local file's Info has {name!r}" if name[:3] == "st_" else name)
        return known[name]

    __hash__ = Info.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Info) and dataclasses.astuple(self) == dataclasses.astuple(other)


def _only_locally(name: str) -> Callable[..., Any]:
    """Makes a method that calls pathlib's method of this name on a local path.

    On any other path, an ``is_...`` method returns False and the others raise UnsupportedOperation.
    """

    def method(self: Path, *args: Any, **kwargs: Any) -> Any:
        is_always_false = name.startswith("is_") and not self._is_local
        return False if is_always_false else getattr(self._local(name), name)(*args, **kwargs)

    return method


def _without_last_slash(path: str) -> str:
    # "a//" is the directory with an empty name inside "a". Without its last slash it would be "a" itself.
    return path if path == "/" or path.endswith("//") else path.removesuffix("/")


def _joined_text(segment: Url) -> str:
    """Returns what a segment adds to a path. A relative path object adds no "./", which a key would keep."""
    text = urls.as_text(segment)
    return text if isinstance(segment, str) else re.sub(r"^(\.(/+|$))+", "", text)


@functools.total_ordering
class Path:
    """pathlib's interface for any URL. It keeps a name as it is written.

    A trailing slash is dropped, except from a web address, so that equal paths behave alike. If a file and a
    directory of a store share a name, the path is both.
    """

    __module__ = "modfs"
    __slots__ = ("_filesystem", "_modfs_url", "_parts")

    def __init__(self, url: Url = ".", *segments: Url, filesystem: FileSystem | None = None) -> None:
        text = urls.as_text(url) or "."
        for segment in filter(None, map(_joined_text, filter(None, segments))):
            if segment.startswith("/") and not urls.split(text)[0]:
                text = segment
            elif segment.startswith("/"):
                text = urls.as_directory(Path(text, filesystem=filesystem).anchor) + segment[1:]
            else:
                text = (
                    segment
                    if "://" in segment and urls.split(segment)[0]
                    else urls.as_directory(text) + segment
                )
        scheme, path = urls.split(text)
        if scheme in ("", LOCAL_SCHEME):
            path = re.sub(r"(?<=.)(/\.?)+$", "", path)
        elif scheme not in ("http", "https") or "/" not in path.removesuffix("/"):
            path = _without_last_slash(path)
        self._modfs_url: str = f"{scheme}://{path}" if scheme else path
        self._filesystem: FileSystem | None = filesystem or getattr(url, "_filesystem", None)

    @property
    def _compared(self) -> str:
        """The text that equality and hashing use.

        A plain local path is normalised, since a dot or a doubled slash means nothing there. In a store's
        key they are part of the name.
        """
        if urls.split(self._modfs_url)[0] or self._modfs_url.startswith(
            "./~"
        ):  # Without its dot, that is the home.
            return self._modfs_url
        is_normal = "./" not in self._modfs_url and "//" not in self._modfs_url
        return self._modfs_url if is_normal else str(pathlib.PurePosixPath(self._modfs_url))

    @property
    def _fs(self) -> FileSystem:
        return self._filesystem or default()

    def _at(self, url: Url, *segments: Url) -> Self:
        return type(self)(url, *segments, filesystem=self._filesystem)

    def _in_this_folder(self, folder: str, name: str) -> Self:
        """Joins a name. A plain one needs none of the care in ``__init__``, and so skips it."""
        is_plain = _PLAIN_NAME.fullmatch(name) and len(folder) + len(name) < urls.MAX_URL_LENGTH
        if not (is_plain and folder.endswith("/") and type(self) is Path and not folder.endswith(":/")):
            return self._at(folder + name)
        path = object.__new__(type(self))
        path._modfs_url, path._filesystem = folder + name, self._filesystem
        return path

    def __str__(self) -> str:
        return self._modfs_url

    def __repr__(self) -> str:
        return f"modfs.Path({urls.redact(self._modfs_url)!r})"

    def __fspath__(self) -> str:
        scheme, path = urls.split(self._modfs_url)
        if scheme not in ("", LOCAL_SCHEME):
            raise TypeError(f"{self!r} is not on the local disk; use its open(), or modfs.local_path()")
        return urls.expand_home(path) if not scheme and path.startswith("~") else path

    def __eq__(self, other: object) -> bool:
        return self._compared == other._compared if isinstance(other, Path) else NotImplemented

    def __lt__(self, other: Path) -> bool:
        return self.parts < other.parts and self != other if isinstance(other, Path) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._compared)

    def __truediv__(self, segment: Url) -> Self:
        if type(segment) is str and _PLAIN_NAME.fullmatch(segment):
            return self._in_this_folder(urls.as_directory(self._modfs_url), segment)
        return self._at(self, segment)

    def __rtruediv__(self, start: Url) -> Self:
        return self._at(start, self)

    def __bytes__(self) -> bytes:
        return os.fsencode(self._modfs_url)

    def _local(self, action: str) -> pathlib.Path:
        if not self._is_local:
            raise unsupported(self._modfs_url, f"only a local path has {action}")
        return pathlib.Path(self)

    @property
    def _is_local(self) -> bool:
        return urls.split(self._modfs_url)[0] in ("", LOCAL_SCHEME)

    @classmethod
    def cwd(cls) -> Self:
        return cls(os.getcwd())

    @classmethod
    def home(cls) -> Self:
        return cls(pathlib.Path.home())

    @classmethod
    def from_uri(cls, uri: str) -> Self:
        """Undoes ``as_uri``."""
        if not urls.split(uri)[0]:
            raise ValueError(f"{uri!r} is no URI")
        return cls(urllib.parse.unquote(urls.split(uri)[1]) if uri.startswith("file:") else uri)

    def as_uri(self) -> str:
        """Returns a local path as a percent-encoded URI, as pathlib does, and any other URL as it is."""
        return self._local("").as_uri() if self._is_local else self._modfs_url

    def with_segments(self, *segments: Url) -> Self:
        return self._at(*segments)

    def expanduser(self) -> Self:
        return self._at(os.path.expanduser(self._modfs_url))

    # Parts of the name

    @property
    def drive(self) -> str:
        return self.anchor.removesuffix(self.root)

    @property
    def root(self) -> str:
        return "/" if self.anchor.endswith("/") and not self.anchor.endswith("://") else ""

    @property
    def anchor(self) -> str:
        """The scheme with the bucket or host, or the local root."""
        scheme, path = urls.split(self._modfs_url)
        start = f"{scheme}://" if scheme else ""
        if scheme in ("", LOCAL_SCHEME):
            return start + "/" if path.startswith("/") else start
        return start + urls.as_directory(path.partition("/")[0]) if self._has_host(scheme) else start

    def _has_host(self, scheme: str) -> bool:
        engine = self._fs._engine
        if scheme in _HOSTED or scheme not in engine.registry.schemes():
            return True
        # A placeholder URL is located only to read the store's traits. That can fail, for example for lack of
        # a real bucket, and the scheme is then assumed to have hosts.
        with contextlib.suppress(OSError, ValueError, PluginError):
            traits = engine.locate(f"{scheme}://any").store.traits
            return traits.buckets or traits.hosts
        return True

    @property
    def _names(self) -> list[str]:
        rest = self._modfs_url[len(self.anchor) :]
        return rest.removesuffix("/").split("/") if rest not in ("", ".") else []

    @property
    def parts(self) -> tuple[str, ...]:
        if not hasattr(self, "_parts"):  # A sort asks for them again and again.
            names = self._names[1:] if self._modfs_url.startswith("./") else self._names
            self._parts: tuple[str, ...] = (*filter(None, [self.anchor]), *names)
        return self._parts

    @property
    def name(self) -> str:
        # After a scheme and a host, no slash is part of the anchor, so the last one starts the name.
        start, _, last = self._modfs_url.rpartition("/")
        return last if last and start[-1:] not in ("", "/") else "".join(self._names[-1:])

    @property
    def suffix(self) -> str:
        _, dot, ending = self.name.lstrip(".").rpartition(".")
        return dot + ending if dot and ending else ""

    @property
    def suffixes(self) -> list[str]:
        return (
            [] if self.name.endswith(".") else ["." + part for part in self.name.lstrip(".").split(".")[1:]]
        )

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def parent(self) -> Self:
        return self._at(
            _without_last_slash(self.anchor + "".join(name + "/" for name in self._names[:-1]))
            if self._names[:-1]
            else self.anchor or "."
        )

    @property
    def parents(self) -> tuple[Self, ...]:
        return (self.parent, *self.parent.parents) if self._names else ()

    def joinpath(self, *segments: Url) -> Self:
        return self._at(self, *segments)

    def with_name(self, name: str) -> Self:
        if not ((old := self.name) or self._names) or not name or "/" in name:
            raise ValueError(f"cannot give {self!r} the name {name!r}")
        return self._in_this_folder(self._modfs_url.removesuffix(old), name)

    def with_stem(self, stem: str) -> Self:
        return self.with_name(stem + self.suffix)

    def with_suffix(self, suffix: str) -> Self:
        if suffix and (suffix == "." or not suffix.startswith(".")):
            raise ValueError(f"invalid suffix {suffix!r}")
        return self.with_name(self.stem + suffix)

    def is_relative_to(self, other: Url) -> bool:
        base = self._at(other)
        return self.anchor == base.anchor and self.parts[: len(base.parts)] == base.parts

    def relative_to(self, other: Url, *, walk_up: bool = False) -> Self:
        if walk_up:
            start = self._at(other)
            for up, base in enumerate((start, *start.parents)):
                if self.is_relative_to(base):
                    return self._at("/".join([".."] * up + list(self.parts[len(base.parts) :])) or ".")
        if not self.is_relative_to(other):
            raise ValueError(f"{self!r} is not under {Path(other)!r}")
        rest = "/".join(self.parts[len(self._at(other).parts) :])
        # A doubled slash would make the result absolute. On the local disk it means nothing, but in a key it
        # is an empty name.
        if rest.startswith("/") and not self._is_local:
            raise ValueError(f"{self!r} has an empty name after {Path(other)!r}, so it has no relative form")
        return self._at(rest.lstrip("/") or ".")

    def match(self, pattern: str) -> bool:
        """Matches from the right, one segment at a time."""
        wanted = Path(pattern)
        if len(wanted.parts) > len(self.parts) or (wanted.anchor and len(wanted.parts) != len(self.parts)):
            return False
        return all(map(fnmatch.fnmatchcase, reversed(self.parts), reversed(wanted.parts)))

    def full_match(self, pattern: str) -> bool:
        """Matches the whole path. ``**`` stands for any number of segments."""
        # A number n is in this set if the pattern's parts so far can match the path's first n segments.
        reached = {0}
        for part in self._at(pattern).parts:
            if part == "**":
                reached = set(range(min(reached, default=len(self.parts) + 1), len(self.parts) + 1))
            else:
                reached = {
                    at + 1 for at in reached if self.parts[at:] and fnmatch.fnmatchcase(self.parts[at], part)
                }
        return len(self.parts) in reached

    def is_absolute(self) -> bool:
        return bool(self.anchor)

    def absolute(self) -> Self:
        if self.anchor:
            return self
        return self._at(
            os.getcwd(), os.fspath(self) if self._modfs_url.startswith("~") else "/".join(self._names)
        )

    def resolve(self, strict: bool = False) -> Self:
        if strict:
            self.stat()
        return self if "://" in self.anchor else self._at(os.path.realpath(self))

    def as_posix(self) -> str:
        return self._modfs_url

    # Metadata and listings

    def stat(self, *, follow_symlinks: bool = True) -> Info:
        is_link = not follow_symlinks and self._is_local and self.is_symlink()
        info = (
            Info(url=self._modfs_url, name=self.name, mtime=os.lstat(self).st_mtime)
            if is_link
            else self._fs.stat(self)
        )
        result = _Stat(**vars(info))
        if self._is_local:
            # An Info is frozen, so the attribute is set through the instance's dict.
            vars(result)["_status"] = os.stat(self._fs._engine.locate(self).path, follow_symlinks=not is_link)
        return result

    def lstat(self) -> Info:
        return self.stat(follow_symlinks=False)

    def is_symlink(self) -> bool:
        store, path, _ = self._fs._engine.locate(self)
        return wait(store.is_link(path))

    def samefile(self, other: Url) -> bool:
        ours, theirs = self.resolve(strict=True), self._at(other).resolve(strict=True)
        return os.path.samefile(ours, theirs) if ours._is_local and theirs._is_local else ours == theirs

    def readlink(self) -> Self:
        return self._at(self._local("links").readlink())

    is_mount = _only_locally("is_mount")
    is_socket = _only_locally("is_socket")
    is_fifo = _only_locally("is_fifo")
    is_block_device = _only_locally("is_block_device")
    is_char_device = _only_locally("is_char_device")
    chmod = _only_locally("chmod")
    owner = _only_locally("owner")
    group = _only_locally("group")
    symlink_to = _only_locally("symlink_to")
    hardlink_to = _only_locally("hardlink_to")

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._fs.exists(self) or (not follow_symlinks and self.is_symlink())

    def is_file(self) -> bool:
        return self._fs.isfile(self)

    def is_dir(self) -> bool:
        store, path, _ = self._fs._engine.locate(self, may_be_root=True)
        return wait(store.is_dir(urls.as_directory(path) if store.is_flat else path))

    def iterdir(self) -> Iterator[Self]:
        return (self._at(info.url) for info in self._fs.scandir(self))

    def glob(self, pattern: str) -> Iterator[Self]:
        """As in pathlib, ``**`` does not lead into linked folders."""
        locate = self._fs._engine.locate
        location = locate(urls.as_directory(escape(self._modfs_url)) + pattern)
        return map(self._at, sorted(matches(locate, location, follow_links=False)))

    def rglob(self, pattern: str) -> Iterator[Self]:
        return self.glob("**/" + pattern)

    def walk(self, top_down: bool = True) -> Iterator[tuple[Self, list[str], list[str]]]:
        steps = ((self._at(folder), folders, files) for folder, folders, files in self._fs.walk(self))
        return steps if top_down else reversed(list(steps))

    # Reading and writing

    def open(self, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return self._fs.open(self, mode, *args, **kwargs)

    def read_bytes(self) -> bytes:
        return self._fs.read_bytes(self)

    def read_text(
        self, encoding: str | None = None, errors: str | None = None, newline: str | None = None
    ) -> str:
        return self._fs.read_text(self, encoding, errors, newline)

    def write_bytes(self, data: Buffer) -> int:
        self._fs.write_bytes(self, data)
        return memoryview(data).nbytes

    def write_text(
        self, data: str, encoding: str | None = None, errors: str | None = None, newline: str | None = None
    ) -> int:
        self._fs.write_text(self, data, encoding, errors, newline)
        return len(data)

    # Changing

    def touch(self, exist_ok: bool = True, *, mode: int | None = None) -> None:
        """Creates a missing file. An existing one keeps its content, and gets a new mtime only if local."""
        try:
            if mode is None:
                self._fs.open(self, "xb").close()
            else:
                self._local("modes").touch(mode, exist_ok=False)
        except FileExistsError:
            if not exist_ok:
                raise
            with contextlib.suppress(TypeError):  # __fspath__ raises this for a path that is not local.
                os.utime(self)

    def mkdir(self, mode: int = 0o777, *, parents: bool = False, exist_ok: bool = False) -> None:
        if parents and self._names:
            self._fs.makedirs(self.parent)
        try:
            if mode == 0o777:
                self._fs.mkdir(self)
            else:
                self._local("modes").mkdir(mode)
        except FileExistsError:
            if not exist_ok or not self.is_dir():
                raise

    def rmdir(self) -> None:
        self._fs.rmdir(self)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._fs.remove(self)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def rename(self, target: Url) -> Self:
        self._transfer(target, CopyOptions(is_move=True))
        return self._at(target)

    replace = move = rename

    def move_into(self, folder: Url) -> Self:
        return self.move(self._at(folder, self.name))

    def copy_into(self, folder: Url) -> Self:
        return self.copy(self._at(folder, self.name))

    def copy(self, target: Url) -> Self:
        self._transfer(target, CopyOptions())
        return self._at(target)

    def _transfer(self, target: Url, options: CopyOptions) -> None:
        execute(check(self._fs._plan(self._fs._name(self), target, Folders.ENTER, options)))
