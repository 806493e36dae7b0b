"""modfs as an fsspec file system.

A path is ``gs/bucket/key``, which is what ``modfs://gs/bucket/key`` leaves, or a whole URL, or an
absolute local path. Names come back spelled as they went in, which pyarrow insists on.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import fsspec
from fsspec.utils import isfilelike, stringify_path, tokenize

from modfs._api.default import default
from modfs._api.filesystem import FileSystem
from modfs._bulk.glob import has_magic
from modfs._files.readers import Reader
from modfs._integrations import storage_options
from modfs._model import urls
from modfs._model.errors import ABSENT, os_error
from modfs._model.info import DIRECTORY, Info
from modfs._model.tuning import TUNING
from modfs._model.urls import LOCAL_SCHEME
from modfs._runtime import mapping


class _SizedReader(Reader):
    @property
    def size(self) -> int | None:
        return self.info.size


def _details(name: str, info: Info) -> dict[str, Any]:
    kind = "directory" if info.is_dir else "file"
    size = 0 if info.is_dir else info.size
    return {"name": name, "size": size, "type": kind, "mtime": info.mtime, "version": info.version}


def _outcome(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception as error:
        return error


class ModfsFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol: Any = "modfs"
    cachable = False
    _scheme = ""  # set in the classes that stand in for one scheme, whose paths leave it out
    _base: FileSystem | None = None

    def __init__(self, filesystem: FileSystem | None = None, **options: Any) -> None:
        super().__init__()
        self._filesystem = filesystem or self._base
        self._configured: set[FileSystem] = set()
        options = storage_options.without_generic(options)
        self._options = storage_options.respelled(options) if self._scheme else options

    @property
    def _fs_token(self) -> str:
        token = self._filesystem._engine.token if self._filesystem else None
        return str(tokenize(self._scheme, token, self._options))

    def __reduce__(self) -> tuple[Any, ...]:
        # With its FileSystem, so that a worker has the same settings.
        return _rebuild, (self._scheme, self._filesystem or default(), self._options)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        path = getattr(path, "_modfs_url", None) or stringify_path(path)
        for protocol in [cls.protocol] if isinstance(cls.protocol, str) else cls.protocol:
            path = path.removeprefix(f"{protocol}://")
        return path if path.endswith("://") else path.rstrip("/") or path[:1]

    def _resolve(self, path: Any) -> tuple[FileSystem, str]:
        url = self._strip_protocol(path)
        if self._scheme:
            url = os.path.abspath(url) if self._scheme == LOCAL_SCHEME else url
            url = f"{self._scheme}://{url}"
        elif not url.startswith("/") and not url.partition("/")[0].endswith(":"):
            scheme, _, rest = url.partition("/")
            url = f"{scheme}://{'/' * (scheme == LOCAL_SCHEME)}{rest}"
        base = self._filesystem or default()
        if self._options:
            base = storage_options.configured(base, urls.split(url)[0] or LOCAL_SCHEME, self._options)
            self._configured.add(base)
        return base, url

    def _is_flat(self, path: str) -> bool:
        filesystem, url = self._resolve(path)
        return filesystem._engine.locate(url).backend.is_flat

    def _for_writing(self, path: str) -> tuple[FileSystem, str]:
        filesystem, url = self._resolve(path)
        if filesystem._engine.locate(url).backend.driver.has("mkdir"):
            parent = url.rpartition("/")[0]
            if parent and not parent.endswith(("://", ":/")):
                filesystem.makedirs(parent)
        return filesystem, url

    @staticmethod
    def stand_in_for(schemes: Sequence[str], base: FileSystem | None) -> None:
        replace(schemes, base)

    # Looking

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        filesystem, url = self._resolve(path)
        try:
            return _details(self._strip_protocol(path), filesystem.stat(url))
        except NotADirectoryError:
            raise os_error(errno.ENOENT, url) from None

    def exists(self, path: str, **kwargs: Any) -> bool:
        return FileSystem.exists(*self._resolve(path))

    def isfile(self, path: str) -> bool:
        return FileSystem.isfile(*self._resolve(path))

    def isdir(self, path: str) -> bool:
        return FileSystem.isdir(*self._resolve(path))

    def modified(self, path: str) -> datetime:
        if (mtime := self.info(path)["mtime"]) is None:
            raise NotImplementedError("this store gives no time for it")
        return datetime.fromtimestamp(mtime, UTC)

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        base = urls.as_directory(self._strip_protocol(path))
        try:
            entries = [
                _details(base + info.name, info)
                for info in FileSystem.scandir(*self._resolve(path))
                if info.name
            ]
        except NotADirectoryError:
            entries = [self.info(path)]
        entries.sort(key=lambda entry: entry["name"])
        return entries if detail else [entry["name"] for entry in entries]

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **kwargs: Any,
    ) -> Any:
        if maxdepth is not None:
            return super().find(path, maxdepth, withdirs, detail, on_error=_raise_unless_absent)
        path = self._strip_protocol(path)
        filesystem, url = self._resolve(path)
        backend, inner = filesystem._engine.locate(url)
        base, found = urls.as_directory(path), {}
        try:
            for name, info in backend.names.descendants(inner):
                if not info.is_dir:
                    found[base + name] = info
                while withdirs and (name := name.rpartition("/")[0]):
                    found.setdefault(base + name, DIRECTORY)
            if withdirs:
                found[path] = DIRECTORY
        except (NotADirectoryError, io.UnsupportedOperation):
            found = {path: filesystem.stat(url)} if filesystem.isfile(url) else {}
        except FileNotFoundError:
            if found:
                raise
        return {name: _details(name, found[name]) for name in sorted(found)} if detail else sorted(found)

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        **kwargs: Any,
    ) -> Any:
        """fsspec would turn any failure into a shorter listing."""
        return super().walk(
            path, maxdepth, topdown, _raise_unless_absent if on_error == "omit" else on_error, **kwargs
        )

    def glob(self, path: str, maxdepth: int | None = None, **kwargs: Any) -> Any:
        if maxdepth is not None and ("**" in path or maxdepth < 1):
            return super().glob(path, maxdepth, **kwargs)
        pattern = self._strip_protocol(path)
        filesystem, url = self._resolve(pattern)
        shared = len(os.path.commonprefix([url[::-1], pattern[::-1]]))  # noqa: RUF071
        cut, spelling = len(url) - shared, pattern[: len(pattern) - shared]
        matches = filesystem.glob(url + "/" * str(path).endswith("/"))
        names = sorted({self._strip_protocol(spelling + match[cut:]) for match in matches})
        if not kwargs.get("detail"):
            return names
        return dict(zip(names, mapping.in_order(self.info, names, TUNING.files_at_once), strict=True))

    def invalidate_cache(self, path: str | None = None) -> None:
        if path:
            FileSystem.invalidate(*self._resolve(path))
        else:
            for filesystem in {self._filesystem or default(), *self._configured}:
                filesystem.invalidate()

    # Reading

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> Any:
        if not autocommit and "r" not in mode:
            raise io.UnsupportedOperation("modfs does not take part in fsspec transactions")
        filesystem, url = self._resolve(path) if "r" in mode else self._for_writing(path)
        if "x" in mode and filesystem.isfile(url):  # fsspec wants this at open; close still enforces it
            raise os_error(errno.EEXIST, url)
        attributes = {name: kwargs[name] for name in ("content_type", "metadata") if kwargs.get(name)}
        file = filesystem.open(url, mode, **attributes)
        if type(file) is Reader:
            file.__class__ = _SizedReader  # asking for the size pins the version, so do not ask yet
        elif mode == "rb":
            file.size = file.info.size
        file.path, file.fs = path, self
        return file

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        filesystem, url = self._resolve(path)
        start = start or 0
        if end is None or min(start, end) >= 0:
            return filesystem.read_bytes(url, start, None if end is None else max(0, end - start))
        with filesystem.open(url, "rb") as file:
            first, stop, _ = slice(start, end).indices(file.info.size)
            return bytes(file.read_at(first, max(0, stop - first)))

    def cat_ranges(
        self,
        paths: Sequence[str],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[Any]:
        starts, ends = (
            each if isinstance(each, Iterable) else [each] * len(paths) for each in (starts, ends)
        )
        jobs: dict[tuple[str, int], list[tuple[int, Any, Any]]] = {}
        for index, (path, start, end) in enumerate(zip(paths, starts, ends, strict=True)):
            # One job for the plain ranges of a file, which can then be merged.
            is_plain = end is None or min(start or 0, end) >= 0
            jobs.setdefault((path, -1 if is_plain else index), []).append((index, start or 0, end))

        def read(key: tuple[str, int]) -> list[bytes]:
            if key[1] >= 0:
                return [self.cat_file(key[0], *jobs[key][0][1:])]
            ranges = [(start, None if end is None else max(0, end - start)) for _, start, end in jobs[key]]
            return FileSystem.read_ranges(*self._resolve(key[0]), ranges)

        results: list[Any] = [None] * len(paths)
        outcomes = mapping.in_order(lambda key: _outcome(lambda: read(key)), list(jobs), TUNING.files_at_once)
        for job, outcome in zip(jobs.values(), outcomes, strict=True):
            if isinstance(outcome, Exception) and on_error != "return":
                raise outcome
            for at, (index, _, _) in enumerate(job):
                results[index] = outcome if isinstance(outcome, Exception) else outcome[at]
        return results

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any) -> Any:
        if not isinstance(path, list) and not recursive and not has_magic(str(path)):
            return self.cat_file(path, **kwargs)
        paths = self.expand_path(path, recursive=recursive)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], **kwargs)
        contents = self.cat_ranges(paths, kwargs.get("start"), kwargs.get("end"))
        found = {}
        for name, content in zip(paths, contents, strict=True):
            if isinstance(content, Exception):
                if on_error == "omit" or (recursive and isinstance(content, IsADirectoryError)):
                    continue
                if on_error == "raise":
                    raise content
            found[name] = content
        return found

    def get_file(
        self, rpath: str, lpath: Any, callback: Any = None, outfile: Any = None, **kwargs: Any
    ) -> None:
        if outfile is not None or isfilelike(lpath):
            super().get_file(rpath, lpath, outfile=outfile, **kwargs)
            return
        filesystem, url = self._resolve(rpath)
        target = os.path.abspath(lpath)
        if filesystem.isdir(url):
            os.makedirs(target, exist_ok=True)
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        filesystem.copy(url, target)

    # Changing

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **kwargs: Any) -> None:
        with self._open(path, "xb" if mode == "create" else "wb", **kwargs) as file:
            file.write(value)

    def put_file(
        self, lpath: Any, rpath: str, callback: Any = None, mode: str = "overwrite", **kwargs: Any
    ) -> None:
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
            return
        filesystem, url = self._for_writing(rpath)
        filesystem.copy(os.path.abspath(lpath), url, overwrite=mode != "create")

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        if self.isdir(path1):
            self.makedirs(path2, exist_ok=True)
            return
        filesystem, target = self._for_writing(path2)
        filesystem.copy(self._resolve(path1)[1], target)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        if path1 == path2:
            return
        if maxdepth is not None:
            raise io.UnsupportedOperation("a move with maxdepth could delete what it did not copy")
        if isinstance(path2, list):
            pairs = list(zip(path1, path2, strict=True))
        else:
            is_many = isinstance(path1, list) or has_magic(str(path1))
            sources = self.expand_path(path1) if is_many else [self._strip_protocol(path1)]
            into = is_many or str(path2).endswith("/") or self.isdir(path2)
            folder = urls.as_directory(self._strip_protocol(path2))
            pairs = [(source, folder + urls.base_name(source) if into else path2) for source in sources]
            if len({target for _, target in pairs}) < len(pairs):
                raise ValueError("two of the files to move have the same name")
        for source, target in pairs:
            filesystem, url = self._for_writing(target)
            filesystem.rename(self._resolve(source)[1], url)

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        if not self._is_flat(path):  # there, a directory comes with its first file
            if create_parents:
                self._for_writing(path)
            FileSystem.mkdir(*self._resolve(path))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if not exist_ok:
            self.mkdir(path)
        elif not self._is_flat(path):
            FileSystem.makedirs(*self._resolve(path))

    def rmdir(self, path: str) -> None:
        with contextlib.suppress(*[FileNotFoundError] * self._is_flat(path)):
            FileSystem.rmdir(*self._resolve(path))

    def rm_file(self, path: str) -> None:
        FileSystem.remove(*self._resolve(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if maxdepth is not None:
            paths = [name for name in self.expand_path(path, recursive, maxdepth) if self.isfile(name)]
        else:
            paths = self.expand_path(path) if path else []

        def remove(name: str) -> None:
            try:
                self.rm_file(name)
            except IsADirectoryError:
                (FileSystem.rmtree if recursive else FileSystem.rmdir)(*self._resolve(name))
            except ABSENT:
                if len(paths) == 1:  # among many, it may have gone with its directory
                    raise

        for _ in mapping.in_order(remove, paths, 1 if recursive else TUNING.files_at_once):
            pass


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, ABSENT):
        raise error


def _stand_in(names: tuple[str, ...], base: FileSystem | None) -> type[ModfsFileSystem]:
    members = {
        "protocol": names,
        "_scheme": names[0],
        "_base": base,
        "root_marker": "/" * (names[0] == LOCAL_SCHEME),
    }
    return type(f"Modfs{names[0].title()}FileSystem", (ModfsFileSystem,), members)


@functools.cache
def _class_for(scheme: str) -> type[ModfsFileSystem]:
    return _stand_in((scheme,), None) if scheme else ModfsFileSystem


def _rebuild(scheme: str, filesystem: FileSystem, options: dict[str, Any]) -> ModfsFileSystem:
    return _class_for(scheme)(filesystem, **options)


_rebuild.__module__ = "modfs._pickles"


def replace(schemes: Sequence[str], base: FileSystem | None) -> None:
    registry = (base or default())._engine.registry
    if not schemes:
        raise ValueError("name the schemes to replace, as in replace_in_fsspec('gs', 's3')")
    for scheme in map(registry.canonical, schemes):
        if scheme not in registry.schemes():  # the bridge would call fsspec, which would call the bridge
            raise ValueError(
                f"modfs has no plugin of its own for {scheme!r}; it has {', '.join(registry.schemes())}"
            )
    for scheme in map(registry.canonical, schemes):
        names = (
            scheme,
            *(name for name in fsspec.available_protocols() if scheme == registry.canonical(name) != name),
        )
        stand_in = _stand_in(names, base)
        for name in names:
            fsspec.register_implementation(name, stand_in, clobber=True)
