"""The fsspec file system class, with its file handles, its calls on one file and its directory calls.

fsspec expects an async file system to implement coroutines, and derives the blocking methods from them. Here
it is the other way round: the blocking methods do the work, and each coroutine runs the blocking method of
the same name on modfs's thread pool. A program that only makes blocking calls thus needs no event loop.

The stand-ins for s3fs, gcsfs and adlfs are subclasses that ``stand_in_class`` makes at run time. Pickle
cannot import such a class by name, so an instance is pickled as a call of ``_rebuild``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import io
import json
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import fsspec
from fsspec.asyn import get_loop
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.core import get_compression
from fsspec.implementations.local import make_path_posix
from fsspec.utils import isfilelike, read_block, tokenize

from modfs._api.awaitable import AsyncFile, on_pool
from modfs._api.default import default
from modfs._api.engine import find_engine
from modfs._api.filesystem import FileSystem
from modfs._bulk import tree_move
from modfs._files import copying
from modfs._files.attributes import CopyOptions, type_by_name
from modfs._files.compression import CODECS
from modfs._files.modes import text_options
from modfs._files.ranges import read_bytes
from modfs._files.remote import RemoteFile
from modfs._files.writers import open_writer, write_bytes
from modfs._integrations import storage_options
from modfs._integrations.fsspec_files import FsspecWriter, RangeFile, SharedReader
from modfs._integrations.fsspec_listings import Listings
from modfs._integrations.fsspec_transactions import Transactions
from modfs._model import urls
from modfs._model.errors import MissingBucketError, os_error, unsupported
from modfs._model.progress import Progress
from modfs._model.urls import LOCAL_SCHEME
from modfs._store.store import Location

# Each of these methods gets an async version, which fsspec names with a leading underscore.
_AWAITED = (
    "cat", "cat_file", "cat_ranges", "copy", "cp_file", "du", "exists", "expand_path", "find", "get",
    "get_file", "glob", "info", "isdir", "isfile", "ls", "makedirs", "mkdir", "mv", "mv_file", "pipe",
    "pipe_file", "put", "put_file", "rm", "rm_file", "rmdir", "size", "sizes", "touch",
)  # fmt: skip


class ModfsFileSystem(Transactions):
    cachable = mirror_sync_methods = False
    _base: FileSystem | None = None

    def __init__(self, filesystem: FileSystem | str | None = None, **options: Any) -> None:
        # AsyncFileSystem.__init__ is skipped because it starts an event loop, which would not survive a fork.
        fsspec.AbstractFileSystem.__init__(self)
        self.asynchronous = bool(options.get("asynchronous"))
        self.batch_size = None
        if isinstance(filesystem, str):  # A string is the token that to_dict or to_json wrote.
            filesystem = FileSystem._over(find_engine(filesystem))
        self._filesystem = filesystem or self._base
        self._configured = {}
        self._listings = Listings(options)
        self._slashed_path = options.pop("slashed_path", None)
        self._reported_missing, self._empty_directories = deque(maxlen=1000), deque(maxlen=1000)
        dropped = storage_options.GENERIC | ({"block_size"} if self._mimic else set())
        self._options = {name: value for name, value in options.items() if name not in dropped}

    @property
    def loop(self) -> Any:
        return get_loop()

    @property
    def _fs_token(self) -> str:
        token = (self._filesystem or default())._engine.token
        return str(tokenize(self._scheme, self._mimic, token, self._options))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModfsFileSystem) and self._fs_token == other._fs_token

    def __hash__(self) -> int:
        # A hash must stay constant, and the token changes when configure() replaces the default FileSystem.
        return hash(self._scheme)

    def __reduce__(self) -> tuple[Any, ...]:
        # The pickle includes the FileSystem, so that a worker process has the same settings.
        options = {**self._options, **self._listings.options, "asynchronous": self.asynchronous}
        if self._slashed_path:
            options["slashed_path"] = self._slashed_path
        return _rebuild, (self._scheme, self._filesystem or default(), options, self._mimic)

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """Describes this instance in a form that JSON can hold. zarr uses that to make an async instance.

        The FileSystem is represented by a token, which is valid only within this process.
        """
        options = {**self.storage_options, "filesystem": self._filesystem and self._filesystem._engine.token}
        twin = type(self)(**{name: value for name, value in options.items() if value is not None})
        return fsspec.AbstractFileSystem.to_dict(twin, include_password=include_password)  # type: ignore[no-any-return]

    def to_json(self, *, include_password: bool = True) -> str:
        return json.dumps(self.to_dict(include_password=include_password))

    @staticmethod
    def stand_in_for(schemes: Sequence[str], base: FileSystem | None, mimic: bool) -> None:
        if not schemes:
            raise ValueError("name the schemes to replace, as in replace_in_fsspec('gs', 's3')")
        for stand_in in [stand_in_class(scheme, base, mimic) for scheme in schemes]:
            for name in stand_in.protocol:
                fsspec.register_implementation(name, stand_in, clobber=True)

    def _for_writing(self, path: str) -> Location:
        """Returns the path's location, after making its parents if the store has real directories."""
        store, inner, _ = location = self._location(path)
        if store.driver.has("mkdir") and (parent := inner.rstrip("/").rpartition("/")[0]):
            store.names.makedirs(parent)
        return location

    # Handles

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> Any:
        if (owner := self._transaction_owner()) and owner is not self:
            return owner.open(path, mode, block_size, cache_options, compression, **kwargs)
        kwargs.pop("cache_type", None)
        codec = get_compression(self._strip_protocol(path), compression)
        kind = mode.strip("bt")
        is_layered = codec is not None or "b" not in mode
        if (
            is_layered
            and kind in ("w", "x", "a")
            and codec in (None, *CODECS)
            and kwargs.get("autocommit", not self._intrans)
        ):
            # modfs adds the text and compression layers itself, because fsspec's wrappers would publish the
            # file after an exception, or never close it.
            text = [kwargs.pop(name, None) for name in ("encoding", "errors", "newline")]
            kwargs.pop("autocommit", None)
            return self._writer(
                path,
                kind,
                kwargs,
                None if "b" in mode else text_options(-1, text[0] or "locale", *text[1:]),
                codec,
            )
        return super().open(path, mode, block_size, cache_options, compression, **kwargs)

    def _writer(
        self, path: str, kind: str, arguments: dict[str, Any], text: Any = None, codec: str | None = None
    ) -> Any:
        request = self._write_request(arguments, exclusive=kind == "x")
        location = self._for_writing(path)
        if self._mimic and self._scheme == "gs" and kind != "a" and not request.content_type:
            request = dataclasses.replace(request, content_type=type_by_name(location.path))
        # fsspec expects mode "x" to fail when the file is opened, and not only when it is closed.
        if kind == "x" and location.store.names.is_file(location.path):
            raise os_error(errno.EEXIST, location.url)
        file = open_writer(location, kind, -1, text, codec, request, FsspecWriter)
        file.path, file.fs = path, self
        return file

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> Any:
        file: Any
        if "+" not in mode and "r" not in mode:
            file = self._writer(path, mode.strip("b"), kwargs)
            file.is_deferred = not autocommit
            if not autocommit and file.raw.in_place:
                file.abort()
                raise unsupported(file.name, "it is written in place, so it cannot be part of a transaction")
            return file
        if "+" in mode and not autocommit:
            raise unsupported(path, "mode '+' cannot be part of a transaction")
        filesystem, url, version_id = self._resolve_version(path, kwargs)
        file = filesystem.open(
            url if "r" in mode else self._for_writing(path).url, mode, version_id=version_id
        )
        if mode == "rb" and isinstance(file.raw, RemoteFile) and self._listings.peek(self._location(path)):
            # The caller may get the size from the cached listing, so the handle must not switch to a newer
            # version, whose size could differ.
            file.raw.pin()
        if mode == "rb" and kwargs.get("cache_type") == "none":
            return RangeFile(self, path, file, kwargs.get("block_size"))
        if mode == "rb" and file.seekable() and kwargs.get("is_shared", True):
            file = SharedReader.adopt(file)
        file.path, file.fs = path, self
        return file

    async def open_async(self, path: str, mode: str = "rb", **kwargs: Any) -> AsyncFile[Any]:
        if "r" in mode:
            # Each call runs on whichever worker is free, so a seek must not belong to one thread.
            kwargs["is_shared"] = False
        owner = self._transaction_owner() or self
        return await AsyncFile(self._lane(path), lambda: owner.open(path, mode, **kwargs))

    # One file

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        filesystem, url, version_id = self._resolve_version(path, kwargs)
        start = start or 0
        if end is None or min(start, end) >= 0:
            length = None if end is None else max(0, end - start)
            location = filesystem._engine.locate(url).at_version(version_id)
            # s3fs does not check whether a missing file is a directory, so with ``mimic`` that check is left
            # out. A sparse zarr array would need it for each of its many missing chunks.
            return read_bytes(location, start, length, explains_absence=not self._mimic)
        with filesystem.open(url, "rb", version_id=version_id) as file:
            first, stop, _ = slice(start, end).indices(file.info.size or 0)
            return bytes(file.read_at(first, max(0, stop - first)))

    def read_block(self, fn: str, offset: int, length: int | None, delimiter: bytes | None = None) -> bytes:
        with self.open(fn, "rb") as file:
            rest = max(0, file.size - offset)
            length = rest if length is None else min(length, rest)
            return bytes(read_block(file, offset, length, delimiter)) if rest else b""

    def _copy_one(
        self, source: Location, target: Callable[[], Location], request: CopyOptions, callback: Any
    ) -> bool:
        """Copies a file and returns True, or returns False if the source is a directory.

        ``target`` is a function because it may make parent directories, which must wait until the source is
        known to be a file.
        """
        if (info := source.stat(fresh=True)).is_dir:
            return False
        (callback := callback or DEFAULT_CALLBACK).set_size(info.size)
        copying.copy(source, target(), request, Progress(on_bytes=callback.relative_update), info)
        return True

    def get_file(
        self, rpath: str, lpath: Any, callback: Any = None, outfile: Any = None, **kwargs: Any
    ) -> None:
        filesystem, url, version_id = self._resolve_version(rpath, kwargs)
        if outfile is not None or isfilelike(lpath):
            super().get_file(rpath, lpath, callback or DEFAULT_CALLBACK, outfile, **kwargs)
            return
        locate, path = filesystem._engine.locate, make_path_posix(lpath)

        def target() -> Location:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return locate(path)

        if not self._copy_one(
            locate(url).at_version(version_id), target, CopyOptions(keeps_mtime=False), callback
        ):
            os.makedirs(path, exist_ok=True)

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **kwargs: Any) -> None:
        if self._transaction_owner():
            with self.open(path, "xb" if mode == "create" else "wb", **kwargs) as file:
                file.write(value)
        else:
            request = self._write_request(kwargs, exclusive=mode == "create")
            write_bytes(self._for_writing(path), value, request)

    def put_file(
        self, lpath: Any, rpath: str, callback: Any = None, mode: str = "overwrite", **kwargs: Any
    ) -> None:
        request = self._upload_options(kwargs, mode)
        source = self._resolve(rpath)[0]._engine.locate(make_path_posix(lpath))
        if not self._copy_one(source, lambda: self._for_writing(rpath), request, callback):
            self.makedirs(rpath, exist_ok=True)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        version: dict[str, Any] = {
            name: kwargs.pop(name) for name in ("version_id", "generation") if name in kwargs
        }
        _, url, version_id = self._resolve_version(path1, version)
        source = self._resolve(path2)[0]._engine.locate(url).at_version(version_id)
        callback = kwargs.pop("callback", None)
        if not self._copy_one(source, lambda: self._for_writing(path2), self._copy_options(kwargs), callback):
            self.makedirs(path2, exist_ok=True)

    def touch(self, path: str, truncate: bool = True, **kwargs: Any) -> None:
        if str(path).endswith("/"):
            self._write_request(kwargs)  # This raises if access is read-only or an argument is unsupported.
            filesystem, url = self._resolve(path)
            filesystem.makedirs(urls.as_directory(url))
        else:
            super().touch(path, truncate, **kwargs)

    def rm_file(self, path: str, **kwargs: Any) -> None:
        self._write_request(kwargs)  # This raises if access is read-only or an argument is unsupported.
        self._refuse_version(path)
        try:
            FileSystem.remove(*self._resolve(path))
        except FileNotFoundError as error:
            if isinstance(error, MissingBucketError) or not self._ignores_missing_files:
                raise

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        if path1 == path2:
            return
        if maxdepth is not None:
            raise io.UnsupportedOperation("a move with maxdepth could delete what it did not copy")
        pairs = list(zip(path1, path2, strict=True)) if isinstance(path2, list) else self._moves(path1, path2)
        options = self._copy_options(kwargs)
        for source, target in pairs:
            self._refuse_version(source)
            locate = self._resolve(target)[0]._engine.locate
            old, new = locate(self._resolve(source)[1]), self._for_writing(target)
            rename = tree_move.rename_recursively if recursive else tree_move.rename
            rename(locate, old, new, options)

    def mv_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        self.mv([path1], [path2], **kwargs)

    # Directories

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        store, inner, _ = self._location(path)
        if store.is_flat and store.names.is_protected(inner):  # The path names a bucket.
            self._write_request({})  # This raises if access is read-only.
            if refused := [name for name, value in kwargs.items() if value and name != "exist_ok"]:
                raise ValueError(f"modfs cannot honour the argument {refused[0]!r} for a new bucket")
            # s3fs fails on a bucket that exists already, whereas gcsfs and adlfs do not.
            is_strict = self._mimic and self._scheme == "s3" and not kwargs.get("exist_ok")
            if is_strict or not store.names.is_dir(inner):
                store.names.mkdir(inner)
        elif store.is_flat:
            # On a flat store a directory appears with its first file, so nothing is written. The deque is
            # copied because another thread may append to it during the search.
            if (name := self._strip_protocol(path)) in self._reported_missing.copy():
                self._empty_directories.append(name)
        else:
            if create_parents:
                self._for_writing(path)
            store.names.mkdir(inner)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        store, inner, _ = self._location(path)
        if store.is_flat and store.names.is_protected(inner):
            if not exist_ok:
                # makedirs never makes a bucket, so it has to raise if the bucket is missing.
                store.names.stat(inner)
        elif not exist_ok:
            self.mkdir(path)
        elif not store.is_flat:
            store.names.makedirs(inner)

    def rmdir(self, path: str) -> None:
        self._write_request({})  # This raises if access is read-only.
        with contextlib.suppress(ValueError):  # This ends the loop, once the name is no longer there.
            while True:
                self._empty_directories.remove(self._strip_protocol(path))
        store, inner, _ = self._location(path)
        try:
            store.names.rmdir(inner)
        except FileNotFoundError:
            # On a flat store a directory disappears with its last file, so it may well be gone already. A
            # missing bucket is still an error.
            if not store.is_flat or store.names.is_protected(inner):
                raise

    async def _walk(self, path: str, maxdepth: int | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        steps = self.walk(path, maxdepth, **kwargs)
        while step := await on_pool(self._lane(path), next, steps, None):
            yield step


def _awaiting(name: str) -> Callable[..., Any]:
    async def method(self: ModfsFileSystem, *args: Any, **kwargs: Any) -> Any:
        remote = args[1:2] if name in ("put", "put_file") else args[:1]
        # A write may belong to this thread's transaction. The worker could not find that, so we look here.
        owner = self
        if name in ("pipe", "pipe_file", "touch"):
            owner = self._transaction_owner() or self
        return await on_pool(self._lane(remote[0] if remote else ""), getattr(owner, name), *args, **kwargs)

    method.__name__ = f"_{name}"
    return method


for _name in _AWAITED:
    setattr(ModfsFileSystem, f"_{_name}", _awaiting(_name))


def stand_in_class(scheme: str, base: FileSystem | None, mimic: bool) -> type[ModfsFileSystem]:
    """Makes the fsspec class for a scheme and for its other names."""
    registry = (base or default())._engine.registry
    scheme = registry.canonical(scheme)
    # If modfs has no plugin for a scheme, it hands the scheme to fsspec. With a stand-in for that scheme,
    # fsspec would hand it straight back to modfs.
    if scheme not in registry.schemes():
        known = ", ".join(registry.schemes())
        hint = ". Install modfs[azure]" if scheme in ("az", "abfs", "abfss") else ""
        raise ValueError(f"modfs has no plugin of its own for {scheme!r}; it has {known}{hint}")
    candidates = dict.fromkeys([*fsspec.available_protocols(), "abfs", "abfss"])
    others = [name for name in candidates if name != scheme and registry.canonical(name) == scheme]
    return _stand_in((scheme, *others), base, mimic)


def _stand_in(names: tuple[str, ...], base: FileSystem | None, mimic: bool) -> type[ModfsFileSystem]:
    members = {"protocol": names, "_scheme": names[0], "_base": base, "_mimic": mimic}
    members["root_marker"] = "/" if names[0] == LOCAL_SCHEME else ""
    return type(f"Modfs{names[0].title()}FileSystem", (ModfsFileSystem,), members)


@functools.cache
def _class_for(scheme: str, mimic: bool) -> type[ModfsFileSystem]:
    return _stand_in((scheme,), None, mimic) if scheme else ModfsFileSystem


def _rebuild(
    scheme: str, filesystem: FileSystem, options: dict[str, Any], mimic: bool = False
) -> ModfsFileSystem:
    return _class_for(scheme, mimic)(filesystem=filesystem, **options)


# Pickles refer to this function through modfs._pickles, so they stay valid if it moves.
_rebuild.__module__ = "modfs._pickles"
