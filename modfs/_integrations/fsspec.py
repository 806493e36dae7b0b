"""The fsspec file system class. It only translates: paths into URLs, and calls into those of the core.

A path is a whole URL, an absolute local path, or of the form ``gs/bucket/key``. The last form is what remains
when fsspec strips the protocol from ``modfs://gs/bucket/key``. A stand-in serves one scheme, so its paths
leave the scheme out. Results spell each name in the form that the caller used, as pyarrow requires.

fsspec expects an async file system to implement coroutines, and derives the blocking methods from them. Here
it is the other way round: most coroutines run the blocking method of the same name on a worker. Only the
calls that come in thousands, to read, write or find one file, share a coroutine with their blocking twins.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import gzip
import hashlib
import io
import json
import operator
import os
import re
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem, get_loop
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.core import get_compression
from fsspec.implementations.local import make_path_posix
from fsspec.utils import isfilelike, read_block, stringify_path, tokenize

from modfs import _pickles
from modfs._api.async_file import AsyncFile
from modfs._api.crossing import at_store, gate_for, located, on_worker
from modfs._api.default import default
from modfs._api.engine import find_engine
from modfs._api.filesystem import FileSystem
from modfs._bulk.glob import has_magic, matches
from modfs._files.announced import AnnouncedFile
from modfs._files.attributes import CopyOptions, inner_type_by_name
from modfs._files.closing import calling_module, is_opened_by_a_closer
from modfs._files.compression import CODECS
from modfs._files.modes import text_options
from modfs._files.ranges import read_bytes, read_ranges
from modfs._files.readers import Recipe, reader_of
from modfs._files.remote import RemoteFile
from modfs._files.writers import open_writer, write_bytes
from modfs._integrations import fsspec_plans, storage_options
from modfs._integrations.fsspec_details import details_of
from modfs._integrations.fsspec_files import (
    FsspecReader,
    FsspecTextWriter,
    FsspecWriter,
    OpenReaders,
    RangeFile,
)
from modfs._integrations.fsspec_listings import Listings
from modfs._integrations.fsspec_plans import Names
from modfs._integrations.storage_options import LackingError
from modfs._model import urls
from modfs._model.errors import ABSENT, MissingBucketError, os_error, unsupported
from modfs._model.info import DIRECTORY, SOME_FILE, Info
from modfs._model.ops import WriteRequest
from modfs._model.tuning import TUNING
from modfs._model.urls import LOCAL_SCHEME
from modfs._plan.names import Name, parse, pattern_in
from modfs._runtime import gates, mapping, workers
from modfs._runtime.gates import Gate
from modfs._runtime.tasks import flatten, wait
from modfs._store.store import Locate, Location

_WEB = re.compile(r"https?(://|/)")
_ARROW = "pyarrow.fs"
_VERSION_MARKS = {"s3": "?versionId=", "gs": "#"}
# Each of these methods gets an async version, which fsspec names with a leading underscore.
_AWAITED = (
    "cat", "cat_ranges", "copy", "cp_file", "du", "expand_path", "find", "get",
    "get_file", "glob", "info", "isdir", "isfile", "ls", "makedirs", "mkdir", "mv", "mv_file", "pipe",
    "put", "put_file", "rm", "rm_file", "rmdir", "size", "sizes", "touch",
)  # fmt: skip


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, ABSENT):
        raise error


def _each(function: Callable[[Any], Awaitable[Any]], items: Iterable[Any]) -> list[Any]:
    """Runs a coroutine function on the items concurrently, and returns each result or exception in order."""
    return [
        mapping.outcome(task) for _, task in flatten(mapping.batches(function, items, TUNING.files_ahead))
    ]


def _raise_first(outcomes: Iterable[Any]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome


class AdapterType(type(AsyncFileSystem)):  # type: ignore[misc]
    def __call__(cls, /, *args: Any, **options: Any) -> Any:
        # fsspec tells its cached instances apart by the text of their options, which FileSystems may share.
        if any(isinstance(each, FileSystem) for each in (*args, options.get("filesystem"))):
            options["skip_instance_cache"] = True
        return super().__call__(*args, **options)


class ModfsFileSystem(AsyncFileSystem, metaclass=AdapterType):  # type: ignore[misc]
    """fsspec's interface to a modfs FileSystem, or to the default one. It is blocking and async at once.

    A path is a whole URL, an absolute local path, or of the form ``gs/bucket/key``. ``options`` are modfs's
    settings, a plugin's options, or the storage options of s3fs, gcsfs and adlfs. All instances share the
    FileSystem's caches, and ``modfs.stats()`` counts for them all.
    """

    mirror_sync_methods = False
    _base: FileSystem | None = None
    protocol: Any = "modfs"
    _scheme = ""  # A stand-in sets this to its scheme, which its paths leave out.
    # A stand-in for another library sets these, to have that library's habits.
    _mimic = _ignores_missing_files = _inflates = _guesses_on_open = False
    _expects_absence = True  # The last delete found no file.
    _transaction_process: int | None = None
    _slashed_path: str | None = None
    #: For each scheme, this has the base FileSystem and the one that adds this instance's options to it.
    _configured: dict[str, tuple[FileSystem, FileSystem]]
    # On a flat store mkdir writes nothing, but DuckDB finds a directory missing, makes it, and then lists it.
    # So isdir records each name for which it returns False. If mkdir is then called for such a name, ls
    # reports it as an empty directory.
    _reported_missing: deque[str]
    _empty_directories: deque[str]

    def __init__(self, filesystem: FileSystem | str | None = None, **options: Any) -> None:
        # AsyncFileSystem.__init__ is skipped because it starts an event loop, which would not survive a fork.
        fsspec.AbstractFileSystem.__init__(self)
        self.asynchronous = bool(options.get("asynchronous"))
        self.batch_size = None
        if isinstance(filesystem, str):  # A string is the token that to_dict or to_json wrote.
            filesystem = FileSystem._over(find_engine(filesystem))
        self._filesystem = filesystem or self._base
        self._configured = {}
        self._readers: weakref.WeakValueDictionary[Location, OpenReaders] = weakref.WeakValueDictionary()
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

    def __repr__(self) -> str:
        """Shows only the names of the options, since their values may be secrets."""
        serves = f" for {self._scheme}://" if self._scheme else ""
        options = f", with the options {', '.join(sorted(self._options))}" if self._options else ""
        return f"<modfs's fsspec file system{serves}, over {self._filesystem or default()!r}{options}>"

    def __hash__(self) -> int:
        # A hash must stay constant, and the token changes when configure() replaces the default FileSystem.
        return hash(self._scheme)

    def __reduce__(self) -> tuple[Any, ...]:
        # The pickle includes the FileSystem, so that a worker process has the same settings.
        options = {**self._options, **self._listings.options, "asynchronous": self.asynchronous}
        if self._slashed_path:
            options["slashed_path"] = self._slashed_path
        return _pickles._rebuild, (self._scheme, self._filesystem or default(), options, self._mimic)

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """Describes this instance in a form that JSON can hold. zarr uses that to make an async instance.

        The FileSystem is represented by a token, which is valid only within this process.
        """
        options = {**self.storage_options, "filesystem": self._filesystem and self._filesystem._engine.token}
        twin = type(self)(**{name: value for name, value in options.items() if value is not None})
        return fsspec.AbstractFileSystem.to_dict(twin, include_password=include_password)  # type: ignore[no-any-return]

    def to_json(self, *, include_password: bool = True) -> str:
        return json.dumps(self.to_dict(include_password=include_password))

    @property
    def _intrans(self) -> bool:
        """fsspec sets this during a transaction. A forked child stays out, since it would never commit."""
        return self._transaction_process == os.getpid()

    @_intrans.setter
    def _intrans(self, is_open: bool) -> None:
        self._transaction_process = os.getpid() if is_open else None

    # Paths

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        if type(path) is not str:
            path = getattr(path, "_modfs_url", None) or stringify_path(path)
        for protocol in [cls.protocol] if isinstance(cls.protocol, str) else cls.protocol:
            path = path.removeprefix(f"{protocol}://")
        if cls._mimic and cls._scheme in (*_VERSION_MARKS, "az"):
            path = path.lstrip("/")
        is_web_address = cls._scheme in ("http", "https") or (not cls._scheme and _WEB.match(path))
        return path if is_web_address or path.endswith("://") else path.rstrip("/") or path[:1]

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, Any]:
        """fsspec calls this with a URL as the user wrote it, and passes the result to the constructor."""
        if cls._scheme == "s3" and _VERSION_MARKS["s3"] in path:
            return {"version_aware": True}
        if cls._scheme in ("http", "https") and path.endswith("/"):
            # fsspec's caches strip a trailing slash before the adapter sees the path. That slash matters to
            # a web server, so the original path is kept for _resolve to restore.
            return {"slashed_path": cls._strip_protocol(path)}
        return {}

    @classmethod
    def _as_written(cls, path: Any) -> str:
        """Works like ``_strip_protocol``, but keeps a trailing slash, which tells a directory from a file."""
        name: str = cls._strip_protocol(path)
        written = path if type(path) is str else getattr(path, "_modfs_url", "")
        return urls.as_directory(name) if written.endswith("/") else name

    def _resolve(self, path: Any) -> tuple[FileSystem, str]:
        url = self._as_written(path)
        if self._scheme:
            if self._slashed_path and path == self._slashed_path.rstrip("/"):
                url = self._slashed_path
            url = urls.absolute(url) if self._scheme == LOCAL_SCHEME else url
            # fsspec's file system for http:// also takes https:// URLs, and the other way round.
            if self._scheme not in ("http", "https") or not url.startswith(("http://", "https://")):
                url = f"{self._scheme}://{url}"
        elif not url.startswith("/") and not url.partition("/")[0].endswith(":"):
            scheme, _, rest = url.partition("/")
            url = f"{scheme}:///{rest}" if scheme == LOCAL_SCHEME else f"{scheme}://{rest}"
        base = self._filesystem or default()
        scheme = url.partition("://")[0] if self._scheme else urls.split(url)[0] or LOCAL_SCHEME
        if (known := self._configured.get(scheme)) is None or known[0] is not base:
            known = self._configured[scheme] = base, storage_options.configured(base, scheme, self._options)
        return known[1], url

    def _for_rewriting(self, path: Any) -> FileSystem:
        """A stand-in's moves and appends go on without an ACL that they may not read, as the real ones do."""
        if not self._mimic or self._scheme not in ("s3", "gs"):
            return self._resolve(path)[0]
        options = {**self._options, "drop_unreadable": True}
        return storage_options.configured(self._filesystem or default(), self._scheme, options)

    def _gate(self, paths: Any) -> Gate:
        """Returns the gate for the threads of calls on a path, or on the first of several."""
        path = next(iter(paths), "") if isinstance(paths, list | tuple | dict) else paths
        if not isinstance(path, str) or "://" in (path := path.removeprefix("modfs://")):
            return gate_for(path)
        return gate_for(f"{self._scheme}://{path}" if self._scheme else path.replace("/", "://", 1))

    def _each_on_a_worker(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return _each(
            functools.partial(workers.run, Gate(gates.threads, TUNING.files_at_once), function), items
        )

    def _resolve_version(self, path: Any, arguments: Mapping[str, Any]) -> tuple[FileSystem, str, str | None]:
        filesystem, url = self._resolve(path)
        version_id = storage_options.version_in(arguments)
        # A scheme with no version mark gets NUL as its mark, which is assumed never to occur in a URL.
        if self._options.get("version_aware") and (mark := _VERSION_MARKS.get(url[:2], "\0")) in url:
            start, _, end = url.rpartition(mark)
            if mark != "#" or end.isdigit():
                url, version_id = start, version_id or end
        return filesystem, url, version_id

    def _location(self, path: Any) -> Location:
        filesystem, url = self._resolve(path)
        return filesystem._engine.locate(url)

    def _write_request(self, arguments: Mapping[str, Any], *, exclusive: bool = False) -> WriteRequest:
        return storage_options.write_request(self._options, arguments, exclusive=exclusive)

    def _for_writing(self, path: str) -> Location:
        wait(_make_parents(location := self._location(path)))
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
        # To ``_open``, the cache type "none" means a call from fsspec's ``blockcache::``, so it stops here.
        is_uncached = kwargs.pop("cache_type", None) == "none"
        codec, kind = get_compression(self._strip_protocol(path), compression), mode.strip("bt")
        if kind not in ("w", "x", "a") or codec not in (None, *CODECS):
            file = super().open(path, mode, block_size, cache_options, compression, **kwargs)
            if is_uncached and isinstance(file, FsspecReader):
                file.prefetch_less()
            return file
        # modfs adds the text and compression layers itself, because fsspec's wrappers would publish the file
        # after an exception, or never close it.
        encoding, errors, newline = (kwargs.pop(name, None) for name in ("encoding", "errors", "newline"))
        text = None if "b" in mode else text_options(-1, encoding or "locale", errors, newline)
        is_autocommit = kwargs.pop("autocommit", None)
        file = self._writer(
            path, kind, kwargs, not self._intrans if is_autocommit is None else is_autocommit, text, codec
        )
        file.blocksize = block_size or getattr(self, "default_block_size", file.blocksize)
        if file.is_deferred and is_autocommit is None:
            self.transaction.files.append(file)
        return file

    def _writer(
        self, path: str, kind: str, arguments: dict[str, Any], autocommit: bool, text: Any = None,
        codec: str | None = None,
    ) -> Any:  # fmt: skip
        request = self._write_request(arguments, exclusive=kind == "x")
        location = self._for_writing(path)
        if kind == "a":
            location = self._for_rewriting(path)._engine.locate(location.url)
        elif self._guesses_on_open and not request.content_type:
            request = dataclasses.replace(request, content_type=inner_type_by_name(location.path))
        # fsspec expects mode "x" to fail when the file is opened, and not only when it is closed.
        if kind == "x" and wait(location.store.is_file(location.path)):
            raise os_error(errno.EEXIST, location.url)
        file = open_writer(location, kind, -1, text, codec, request, FsspecWriter, FsspecTextWriter)
        file.path, file.fs, file.is_deferred = self._strip_protocol(path), self, not autocommit
        if not autocommit and file._sink.in_place:
            file.abort()
            raise unsupported(file.name, "it is written in place, so it cannot be part of a transaction")
        if self._mimic and autocommit and not is_opened_by_a_closer():
            file.publish_if_dropped()
        return file

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> Any:
        if "+" not in mode and "r" not in mode:
            return self._writer(path, mode.strip("b"), kwargs, autocommit)
        filesystem, url, version_id = self._resolve_version(path, kwargs)
        if "+" in mode:
            if not autocommit:
                raise unsupported(path, "mode '+' cannot be part of a transaction")
            file: Any = filesystem.open(url if "r" in mode else self._for_writing(path).url, mode)
            file.path, file.fs = path, self
            return file
        location = filesystem._engine.locate(url).at_version(version_id)
        try:
            if calling_module() == _ARROW and (listed := self._listings.known_to_arrow(location)):
                raw = AnnouncedFile(location, listed, self._listings.check_given_size)
                file = reader_of(raw, Recipe(filesystem._engine.locate, url, (), None))
            else:
                file = filesystem.open(url, "rb", version_id=version_id)
        except IsADirectoryError:
            # To the other libraries, a directory of a store is just a key that is missing.
            if not self._mimic:
                raise
            raise os_error(errno.ENOENT, url, "No such file; it is a directory") from None
        if isinstance(file.raw, RemoteFile) and self._listings.has_given_size(location):
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(file.close)
                self._listings.check_given_size(location, file.raw.pin().size)
                on_failure.pop_all()
        reader = FsspecReader(self._decoded(file))
        reader.path, reader.fs = path, self
        if self._is_frugal(kwargs):
            reader.prefetch_less()
        reader.blocksize = kwargs.get("block_size") or getattr(self, "default_block_size", reader.blocksize)
        self._readers.setdefault(location, OpenReaders()).add(reader)
        return (
            RangeFile(self, path, reader, kwargs.get("block_size"))
            if kwargs.get("cache_type") == "none"
            else reader
        )

    def _is_frugal(self, arguments: Mapping[str, Any]) -> bool:
        """Says whether the job has tuned fsspec to fetch little more than it reads."""
        options = self.storage_options
        kind = arguments.get("cache_type") or options.get("default_cache_type") or options.get("cache_type")
        size = arguments.get("block_size") or options.get("default_block_size")
        size = size or (self._mimic and options.get("block_size"))
        return kind == "none" or (isinstance(size, int) and 0 < size < TUNING.frugal_block_bytes)

    def _decoded(self, file: Any) -> Any:
        return file

    async def open_async(self, path: str, mode: str = "rb", **kwargs: Any) -> AsyncFile[Any]:
        return await AsyncFile(self._gate(path), lambda: self.open(path, mode, **kwargs))

    # One file

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        filesystem, url, version_id = self._resolve_version(path, kwargs)
        return wait(self._read_file(filesystem._engine.locate(url).at_version(version_id), start, end))

    async def _cat_file(self, path: str, *args: Any, **kwargs: Any) -> bytes:
        if args or kwargs.keys() - {"start", "end"}:
            return await on_worker(self._gate(path), self.cat_file, path, *args, **kwargs)
        filesystem, url, version_id = self._resolve_version(path, {})
        location = (await located(filesystem._engine, url)).at_version(version_id)
        return await at_store(location, self._read_file, location, kwargs.get("start"), kwargs.get("end"))

    async def _read_file(self, location: Location, start: int | None, end: int | None) -> bytes:
        start = start or 0
        is_plain = end is None or min(start, end) >= 0
        if is_plain and not self._listings.has_given_size(location):
            length = None if end is None else max(0, end - start)
            # s3fs does not check whether a missing file is a directory, so with ``mimic`` that check is left
            # out. A sparse zarr array would need it for each of its many missing chunks.
            data = await read_bytes(location, start, length, explains_absence=not self._mimic)
            # Only a handle tells the encoding of the very version that it reads. The bytes are cached by now.
            if not (self._inflates and not start and end is None and data.startswith(b"\x1f\x8b")):
                return data
        if location.store.is_native:
            first, stop, _ = slice(start, end).indices((await location.stat()).size or 0)
            return await read_bytes(location, first, max(0, stop - first))
        with await RemoteFile.open(location) as file:
            self._listings.check_given_size(location, size := (info := await file.describe()).size)
            first, stop, _ = slice(start, end).indices(size or 0)
            data = await file.read_range(first, max(0, stop - first))
        is_inflated = self._inflates and not start and end is None and info.content_encoding == "gzip"
        return await workers.run(workers.chores, gzip.decompress, data) if is_inflated else data

    def read_block(self, fn: str, offset: int, length: int | None, delimiter: bytes | None = None) -> bytes:
        with self.open(fn, "rb") as file:
            rest = max(0, file.size - offset)
            length = rest if length is None else min(length, rest)
            return bytes(read_block(file, offset, length, delimiter)) if rest else b""

    def pipe_file(self, path: str, value: Any = None, mode: str = "overwrite", **kwargs: Any) -> Any:
        value = kwargs.pop("data", value)  # s3fs and gcsfs have this name for it.
        if self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb", **kwargs) as file:
                file.write(value)
            return None
        request = self._write_request(kwargs, exclusive=mode == "create")
        return wait(self._write_file(self._location(path), value, request))

    async def _pipe_file(self, path: str, value: Any = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or self._intrans:
            return await on_worker(self._gate(path), self.pipe_file, path, value, *args, **kwargs)
        filesystem, url = self._resolve(path)
        location = await located(filesystem._engine, url)
        return await at_store(location, self._write_file, location, value, self._write_request({}))

    async def _write_file(self, location: Location, value: Any, request: WriteRequest) -> Any:
        await _make_parents(location)
        data = value.encode() if isinstance(value, str) and self._mimic else value
        return self._reply_to_write(await write_bytes(location, data, request))

    def _reply_to_write(self, info: Info) -> Any:
        return None

    def touch(self, path: str, truncate: bool = True, **kwargs: Any) -> Any:
        if str(path).endswith("/"):
            self._write_request(kwargs)  # This raises if access is read-only or an argument is unsupported.
            filesystem, url = self._resolve(path)
            return filesystem.makedirs(urls.as_directory(url))
        if not truncate and self.exists(path):
            raise (ValueError if self._mimic else NotImplementedError)("an existing file cannot be touched")
        return self.pipe_file(path, b"", **kwargs)

    # Many files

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
        ranges = list(zip(paths, starts, ends, strict=True))
        if kwargs:
            results = self._each_on_a_worker(
                lambda r: self.cat_file(r[0], start=r[1], end=r[2], **kwargs), ranges
            )
        else:
            results = self._read_ranges(ranges)
        if on_error != "return":
            _raise_first(results)
        return results

    def _read_ranges(self, ranges: list[tuple[str, Any, Any]]) -> list[Any]:
        results: list[Any] = [None] * len(ranges)
        # The plain ranges of a file share one job, under the key -1, so that read_ranges can merge them. A
        # range with a negative bound gets a job of its own.
        jobs: dict[tuple[Location, int], list[int]] = {}
        for index, (path, start, end) in enumerate(ranges):
            try:
                filesystem, url, version_id = self._resolve_version(path, {})
                location = filesystem._engine.locate(url).at_version(version_id)
            except (OSError, ValueError) as error:
                results[index] = error
                continue
            is_plain = end is None or min(start or 0, end) >= 0
            jobs.setdefault((location, -1 if is_plain else index), []).append(index)

        async def read(job: tuple[Location, int]) -> list[bytes]:
            location, wanted = job[0], [(ranges[index][1] or 0, ranges[index][2]) for index in jobs[job]]
            if len(wanted) == 1 or self._listings.has_given_size(location):
                return [await self._read_file(location, start, end) for start, end in wanted]
            spans = [(start, None if end is None else max(0, end - start)) for start, end in wanted]
            return await read_ranges(location, spans, explains_absence=not self._mimic)

        if all(location.store.is_inline for location, _ in jobs):
            outcomes = mapping.in_runs(read, jobs)
        else:
            outcomes = mapping.as_completed(lambda job: job[0].store.run(read, job), jobs, TUNING.files_ahead)
        for job, outcome in outcomes:
            for at, index in enumerate(jobs[job]):
                results[index] = outcome if isinstance(outcome, Exception) else outcome[at]
        return results

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any) -> Any:
        kwargs.pop("batch_size", None)
        if not isinstance(path, list) and not recursive and not has_magic(str(path)):
            return self.cat_file(path, **kwargs)
        expanded = self._expand(path, recursive)
        if not isinstance(path, list) and list(expanded) == [self._strip_protocol(path)]:
            return self.cat_file(path, **kwargs)
        paths = [name for name, info in expanded.items() if not (recursive and info and info.is_dir)]
        contents = self.cat_ranges(paths, kwargs.pop("start", None), kwargs.pop("end", None), **kwargs)
        if on_error == "raise":
            _raise_first(contents)
        pairs = zip(paths, contents, strict=True)
        return {name: data for name, data in pairs if on_error != "omit" or not isinstance(data, Exception)}

    def sizes(self, paths: Sequence[str]) -> list[Any]:
        found = self._each_on_a_worker(self.size, paths)
        _raise_first(found)
        return found

    def pipe(self, path: Any, value: bytes | None = None, **kwargs: Any) -> None:
        files = path if isinstance(path, dict) else {path: value}
        if len(files) == 1:
            self.pipe_file(*next(iter(files.items())), **kwargs)
        elif kwargs or self._intrans:
            _raise_first(self._each_on_a_worker(lambda item: self.pipe_file(*item, **kwargs), files.items()))
        else:
            jobs = [(self._location(name), data, self._write_request({})) for name, data in files.items()]
            _raise_first(_each(lambda job: job[0].store.run(self._write_file, *job), jobs))

    # Copying, moving and deleting

    def _locate(self, paths: Any) -> Locate:
        """Returns the function that locates a call's URLs, with this instance's options for the first."""
        return self._resolve(_first(paths))[0]._engine.locate

    def _name(self, path: Any, *, is_target: bool = False, version: Mapping[str, Any] | None = None) -> Name:
        filesystem, url, version_id = self._resolve_version(path or "/", version or {})
        return parse(filesystem._engine.locate, path and url, is_target=is_target, version_id=version_id)

    def _sources(self, paths: Any, version: Mapping[str, Any] | None = None) -> Names:
        if isinstance(paths, list | tuple | set):
            return [self._name(path, version=version) for path in paths]
        return self._name(paths, version=version)

    def _targets(self, paths: Any) -> Names:
        if isinstance(paths, list | tuple):
            return [self._name(path, is_target=True) for path in paths]
        return self._name(paths, is_target=True)

    def _copy_options(
        self,
        arguments: dict[str, Any],
        *,
        mode: str | None = None,
        is_upload: bool = False,
        is_move: bool = False,
    ) -> CopyOptions:
        request = self._write_request(arguments, exclusive=mode == "create")
        guess_type = inner_type_by_name if is_upload and self._mimic else None
        return CopyOptions(**vars(request), keeps_mtime=False, guess_type=guess_type, is_move=is_move)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        locate, options = self._locate(rpath), CopyOptions(keeps_mtime=False, inflates=self._inflates)
        plan = fsspec_plans.copying(
            locate, self._sources(rpath, kwargs), _local(locate, lpath, is_target=True), options,
            recursive=recursive, maxdepth=maxdepth,
        )  # fmt: skip
        fsspec_plans.carry_out(plan, callback)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        locate = self._locate(rpath)
        options = self._copy_options(kwargs, mode=kwargs.pop("mode", None), is_upload=True)
        # To fsspec, a source that is no str is a list, and so its target is a folder.
        sources = _local(locate, [lpath] if isinstance(lpath, os.PathLike) else lpath)
        plan = fsspec_plans.copying(
            locate, sources, self._targets(rpath), options, recursive=recursive, maxdepth=maxdepth,
            follows_links=False,
        )  # fmt: skip
        fsspec_plans.carry_out(plan, callback)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **kwargs: Any,
    ) -> None:
        callback, version = kwargs.pop("callback", None), _pop_version(kwargs)
        missing_ok = on_error == "ignore" or (on_error is None and recursive)
        plan = fsspec_plans.copying(
            self._locate(path2), self._sources(path1, version), self._targets(path2),
            self._copy_options(kwargs), recursive=recursive, maxdepth=maxdepth, missing_ok=missing_ok,
        )  # fmt: skip
        fsspec_plans.carry_out(plan, callback, missing_ok=missing_ok)

    def _copy_one(
        self, locate: Locate, source: Names, target: Names, options: CopyOptions, callback: Any
    ) -> None:
        assert not isinstance(target, list)
        plan = fsspec_plans.copying(locate, source, [target], options, recursive=False, maxdepth=None)
        fsspec_plans.carry_out(plan, callback, counts_bytes=True)

    def get_file(
        self, rpath: str, lpath: Any, callback: Any = None, outfile: Any = None, **kwargs: Any
    ) -> None:
        if outfile is not None or isfilelike(lpath):
            super().get_file(rpath, lpath, callback or DEFAULT_CALLBACK, outfile, **kwargs)
            return
        locate, options = self._locate(rpath), CopyOptions(keeps_mtime=False, inflates=self._inflates)
        self._copy_one(
            locate, self._sources(rpath, kwargs), _local(locate, lpath, is_target=True), options, callback
        )

    def put_file(
        self, lpath: Any, rpath: str, callback: Any = None, mode: str = "overwrite", **kwargs: Any
    ) -> None:
        locate, options = self._locate(rpath), self._copy_options(kwargs, mode=mode, is_upload=True)
        self._copy_one(locate, _local(locate, lpath), self._targets(rpath), options, callback)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        callback, source = kwargs.pop("callback", None), self._sources(path1, _pop_version(kwargs))
        self._copy_one(
            self._locate(path2), source, self._targets(path2), self._copy_options(kwargs), callback
        )

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        if path1 == path2:
            return
        if maxdepth is not None:
            raise io.UnsupportedOperation("a move with maxdepth could delete what it did not copy")
        options = self._copy_options(kwargs, is_move=True)
        locate = self._for_rewriting(_first(path2))._engine.locate

        def relocated(names: Names) -> Any:
            if isinstance(names, list):
                return [relocated(name) for name in names]
            return names._replace(location=locate(names.location.url).at_version(names.location.version_id))

        sources, targets = relocated(self._sources(path1)), relocated(self._targets(path2))
        plan = fsspec_plans.moving(locate, sources, targets, options, recursive=recursive, merges=self._mimic)
        fsspec_plans.carry_out(plan)

    def mv_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        self.mv([path1], [path2], **kwargs)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> Any:
        self._write_request(kwargs)  # This raises if access is read-only or an argument is unsupported.
        is_list = isinstance(path, list | tuple | set)
        if not (is_list or recursive or has_magic(str(path))):
            # Most such calls name a file, which needs no look before it is deleted.
            with contextlib.suppress(IsADirectoryError):
                self.rm_file(path)
                return [self._strip_protocol(path)] if self._mimic else None
        names = [self._name(each) for each in (path if is_list else [path])]
        plan = fsspec_plans.deleting(
            self._locate(path), names, recursive=recursive, maxdepth=maxdepth, as_on_s3=self._mimic,
            missing_ok=len(names) > 1 or (self._ignores_missing_files and not recursive),
        )  # fmt: skip
        fsspec_plans.carry_out(plan)
        deleted = [*(item.location for item in plan.deletes), *plan.trees, *plan.emptied]
        return [location.path for location in deleted] if self._mimic else None

    def rm_file(self, path: str, **kwargs: Any) -> None:
        self._write_request(kwargs)  # This raises if access is read-only or an argument is unsupported.
        location = self._name(path).location
        if location.version_id or (
            location.url.startswith("s3:") and "?versionId=" in location.path and not self.exists(path)
        ):
            raise unsupported(location.url, "modfs cannot delete one version of a file")
        # zarr deletes each empty chunk, and most of those do not exist.
        may_skip = self._ignores_missing_files and self._expects_absence
        if may_skip and wait(location.store.is_surely_absent(location.path)):
            location.store.forget(location.path)
            return
        try:
            FileSystem.remove(*self._resolve(path))
            self._expects_absence = False
        except ABSENT as error:
            self._expects_absence = True
            if isinstance(error, MissingBucketError) or not self._ignores_missing_files:
                raise
            if wait(location.store.is_protected(location.path)):  # It is the bucket that is missing.
                raise

    # Directories

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        store, inner, _ = self._location(path)
        if store.is_flat and wait(store.is_protected(inner)):  # The path names a bucket.
            self._write_request({})  # This raises if access is read-only.
            if refused := [
                name for name, value in kwargs.items() if value and name not in ("exist_ok", "mode")
            ]:
                raise LackingError(f"modfs cannot honour the argument {refused[0]!r} for a new bucket")
            if not wait(store.is_dir(inner)):
                wait(store.mkdir(inner))
        elif store.is_flat:
            # On a flat store a directory appears with its first file, so nothing is written. The deque is
            # copied because another thread may append to it during the search.
            if (name := self._strip_protocol(path)) in self._reported_missing.copy():
                self._empty_directories.append(name)
        else:
            if create_parents:
                self._for_writing(path)
            wait(store.mkdir(inner))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        store, inner, _ = self._location(path)
        if store.is_flat and wait(store.is_protected(inner)):
            if not exist_ok:
                # makedirs never makes a bucket, so it has to raise if the bucket is missing.
                wait(store.stat(inner))
        elif not exist_ok:
            self.mkdir(path)
        elif not store.is_flat:
            wait(store.makedirs(inner))

    def rmdir(self, path: str) -> None:
        self._write_request({})  # This raises if access is read-only.
        with contextlib.suppress(ValueError):  # This ends the loop, once the name is no longer there.
            while True:
                self._empty_directories.remove(self._strip_protocol(path))
        store, inner, _ = self._location(path)
        try:
            wait(store.rmdir(inner))
        except FileNotFoundError:
            # On a flat store a directory disappears with its last file, so it may well be gone already. A
            # missing bucket is still an error.
            if not store.is_flat or wait(store.is_protected(inner)):
                raise

    # Metadata

    def _details(self, name: str, info: Info, url: str) -> dict[str, Any]:
        return details_of(name, info, url)

    def _info_of(self, path: str, arguments: Mapping[str, Any]) -> tuple[Location, Info, bool]:
        """Describes a path, from a cached listing if it can, and says whether the store was asked."""
        filesystem, url, version_id = self._resolve_version(path, arguments)
        location = filesystem._engine.locate(url, may_be_root=True).at_version(version_id)
        is_refresh = bool(
            arguments.get("refresh") or (self._options.get("version_aware") and url[:3] == "s3:")
        )
        try:
            listed = None if is_refresh else self._listings.get(location)
            return location, listed or wait(location.stat(fresh=is_refresh)), listed is None
        except NotADirectoryError:
            raise os_error(errno.ENOENT, url) from None

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        """``size`` calls this too. The size that it gives is never outdated in silence."""
        location, info, is_fresh = self._info_of(path, kwargs)
        self._listings.note_given_size(location, info.size, is_fresh=is_fresh)
        if readers := self._readers.get(location):
            readers.note_given_size(info.size)
        return self._details(self._strip_protocol(path), info, location.url)

    def ukey(self, path: str) -> str:
        """Identifies a file's content. fsspec's caches rely on it, so it never comes from a listing."""
        filesystem, url, version_id = self._resolve_version(path, {})
        info = wait(filesystem._engine.locate(url, may_be_root=True).at_version(version_id).stat(fresh=True))
        return hashlib.sha256(repr((url, info.size, info.version or info.mtime)).encode()).hexdigest()

    def checksum(self, path: str, refresh: bool = False) -> int:
        return int(self.ukey(path)[:32], 16)

    def exists(self, path: str, **kwargs: Any) -> bool:
        filesystem, url, version_id = self._resolve_version(path, kwargs)
        if version_id is None and not kwargs.get("refresh"):
            return filesystem.exists(url)
        try:
            self.info(path, **{**kwargs, "refresh": True})
        except FileNotFoundError:
            return False
        return True

    async def _exists(self, path: str, **kwargs: Any) -> bool:
        if kwargs or self._options.get("version_aware"):
            return await on_worker(self._gate(path), self.exists, path, **kwargs)
        filesystem, url = self._resolve(path)
        return await filesystem.aio.exists(url)

    def isfile(self, path: str) -> bool:
        filesystem, url, version_id = self._resolve_version(path, {})
        if version_id:
            return self.exists(path)
        return self._listings.get(
            filesystem._engine.locate(url, may_be_root=True)
        ) is not None or filesystem.isfile(url)

    def isdir(self, path: str) -> bool:
        if not (is_dir := FileSystem.isdir(*self._resolve(path))):
            self._reported_missing.append(self._strip_protocol(path))
        return is_dir

    def modified(self, path: str, **kwargs: Any) -> datetime:
        if (mtime := self._info_of(path, kwargs)[1].mtime) is None:
            raise NotImplementedError("this store gives no time for it")
        return datetime.fromtimestamp(mtime, UTC)

    def created(self, path: str) -> datetime:
        """Returns a local file's ctime, or the mtime of an object, since each write creates it anew."""
        if self._location(path).store.is_native:
            return datetime.fromtimestamp(os.stat(self._location(path).path).st_ctime, UTC)
        return self.modified(path)

    def split_path(self, path: str) -> tuple[str, str, str | None]:
        """Returns the bucket, the key and the id of the version, as s3fs, gcsfs and adlfs do."""
        _, url, version_id = self._resolve_version(path, {})
        inner = urls.split(url)[1]
        bucket = urls.bucket_of(inner)
        return bucket, inner[len(bucket) + 1 :], version_id

    def object_version_info(self, path: str) -> list[dict[str, Any]]:
        filesystem, url = self._resolve(path)
        return [self._details(self._strip_protocol(path), info, url) for info in filesystem.versions(url)]

    def sign(self, path: str, expiration: int = 100, method: str = "GET", **kwargs: Any) -> str:
        named = kwargs.pop("client_method", method)
        method = {"get_object": "GET", "put_object": "PUT"}.get(named, named)
        filesystem, url, version_id = self._resolve_version(path, {})
        if kwargs or version_id:
            raise LackingError(f"modfs cannot honour {next(iter(kwargs), 'a version')!r} in a signed URL")
        return filesystem.signed_url(url, method, expiration)

    def url(self, path: str, expires: int = 3600, **kwargs: Any) -> str:
        """Offers ``sign`` under the name that s3fs and adlfs use."""
        return self.sign(path, expires, **kwargs)

    def invalidate_cache(self, path: str | None = None) -> None:
        self._listings.clear()
        if path:
            FileSystem.invalidate(*self._resolve(path))
        else:
            for filesystem in {
                self._filesystem or default(),
                *(made for _, made in self._configured.values()),
            }:
                filesystem.invalidate()

    # Listing

    def ls(self, path: str, detail: bool | None = None, **kwargs: Any) -> list[Any]:
        if kwargs.get("versions"):
            raise LackingError("ls lists no old versions; use object_version_info on a file")
        base = urls.as_directory(self._strip_protocol(path))
        filesystem, url = self._resolve(path)
        if detail is None:
            # fsspec returns details by default, whereas the libraries that are mimicked return names.
            detail = not self._mimic
        try:
            with self._listings.recording(filesystem._engine.locate(url, may_be_root=True)):
                entries: list[Any] = [
                    self._details(base + info.name, info, url) if detail else base + info.name
                    for info in filesystem.scandir(url)
                    if info.name
                ]
        except NotADirectoryError:
            entry = self.info(self._strip_protocol(path), refresh=True)
            entries = [entry if detail else entry["name"]]
        except FileNotFoundError:
            if self._strip_protocol(path) not in self._empty_directories.copy():
                raise
            entries = []
        if detail and self._options.get("version_aware") and url.startswith("s3:"):
            entries = self._each_on_a_worker(self._with_version, entries)
            _raise_first(entries)
        return sorted(entries, key=operator.itemgetter("name") if detail else None)

    def _with_version(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Fetches a file's entry again, because S3's plain listing omits the id of the version."""
        with contextlib.suppress(FileNotFoundError):
            return self.info(entry["name"], refresh=True) if entry["type"] == "file" else entry
        return entry

    def _below(
        self, path: str, maxdepth: int | None, withdirs: bool, prefix: str = "", names_only: bool = False
    ) -> dict[str, Info]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        filesystem, url = self._resolve(path)
        location = filesystem._engine.locate(url)
        base = urls.as_directory(path)
        found: dict[str, Info] = {}
        try:
            with contextlib.nullcontext() if names_only else self._listings.recording(location):
                entries = location.store.down_to(location.path, maxdepth, prefix, names_only=names_only)
                for name, info in flatten(entries):
                    if not info.is_dir:
                        found[base + name] = SOME_FILE if names_only else info
                    while withdirs and (name := name.rpartition("/")[0]) and base + name not in found:
                        found[base + name] = DIRECTORY
            # s3fs and gcsfs leave the bucket out, so that to delete all that is found does not remove it.
            if (
                withdirs
                and not prefix
                and not (location.store.is_flat and wait(location.store.is_protected(location.path)))
            ):
                found[path] = DIRECTORY
        except (NotADirectoryError, io.UnsupportedOperation):
            found = {path: filesystem.stat(url)} if filesystem.isfile(url) else {}
        except FileNotFoundError as error:
            store, inner, _ = location
            if isinstance(why := wait(store.explain_absence(inner, error)), MissingBucketError):
                raise why from None
            # If the directory exists, something inside it went missing, and the listing is incomplete.
            if isinstance(why, IsADirectoryError) or (not store.is_flat and wait(store.is_dir(inner))):
                raise
        return found

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        **kwargs: Any,
    ) -> Any:
        found = self._below(
            self._strip_protocol(path), maxdepth, bool(withdirs), prefix, names_only=not detail
        )
        url = self._resolve(path)[1]
        if calling_module() == _ARROW:
            self._listings.arrow_folders.append(self._location(path).as_directory().url)
        return (
            {name: self._details(name, found[name], url) for name in sorted(found)}
            if detail
            else sorted(found)
        )

    def du(
        self,
        path: str,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> Any:
        if total and maxdepth is None and (location := self._location(path)).store.is_flat:
            with contextlib.suppress(*ABSENT):  # A total needs no names, which would take most of the memory.
                entries = flatten(location.store.descendants(location.path))
                return sum(info.size or 0 for _, info in entries)
        found = self._below(self._strip_protocol(path), maxdepth, withdirs)
        sizes = {name: 0 if info.is_dir else info.size or 0 for name, info in sorted(found.items())}
        return sum(sizes.values()) if total else sizes

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        **kwargs: Any,
    ) -> Any:
        """By default, skips only missing directories. fsspec would silently skip any that it cannot list."""
        return super().walk(
            path, maxdepth, topdown, _raise_unless_absent if on_error == "omit" else on_error, **kwargs
        )

    def _matches(self, path: Any, maxdepth: int | None, wants_details: bool) -> dict[str, Info]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        pattern = self._strip_protocol(path)
        filesystem, url = self._resolve(pattern)
        # The URL and the pattern end alike and differ only in how they start. Each match is a URL, so its
        # start is replaced with the pattern's, to spell it as the caller did.
        shared = len(os.path.commonprefix([url[::-1], pattern[::-1]]))  # noqa: RUF071
        cut = len(url) - shared
        spelling = pattern[: len(pattern) - shared]
        locate = filesystem._engine.locate
        location = locate(url + "/" if str(path).endswith("/") else url)
        names_only = not (wants_details or self._listings.is_on)
        with self._listings.recording(location):
            found = matches(locate, location, names_only=names_only, keeps_infos=wants_details)
        # A file "a" and a directory "a/" get the same name, and the file wins.
        named: dict[str, Info] = {}
        while found:
            match, info = found.popitem()
            if (name := self._strip_protocol(spelling + match[cut:])) not in named or not info.is_dir:
                named[name] = info
        deepest = (
            None
            if maxdepth is None or "**" not in pattern
            else pattern.partition("**")[0].count("/") + maxdepth
        )
        return (
            named if deepest is None else {name: named[name] for name in named if name.count("/") < deepest}
        )

    def glob(self, path: str, maxdepth: int | None = None, **kwargs: Any) -> Any:
        found = self._matches(path, maxdepth, wants_details=bool(kwargs.get("detail")))
        url = self._resolve(path)[1]
        return (
            {name: self._details(name, found[name], url) for name in sorted(found)}
            if kwargs.get("detail")
            else sorted(found)
        )

    def _expand(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None
    ) -> dict[str, Info | None]:
        """Returns the sorted names, each with its Info if a listing gave one."""
        found: dict[str, Info | None] = {}
        for written in path if isinstance(path, list | tuple | set) else [path]:
            given = self._strip_protocol(written)
            if not has_magic(given) or (pattern := pattern_in(name := self._name(given))) is None:
                found.update(self._below(given, maxdepth, True) if recursive else {given: None})
                continue
            # The pattern differs from the path only in escapes, which lie after the start that they share.
            shared = len(os.path.commonprefix([given[::-1], name.location.path[::-1]]))  # noqa: RUF071
            spelled = given[: len(given) - shared] + pattern.path[len(name.location.path) - shared :]
            found.update(matched := self._matches(spelled, maxdepth, wants_details=True))
            for match, info in matched.items():
                if recursive and info.is_dir and maxdepth != 1:
                    found.update(self._below(match, maxdepth and maxdepth - 1, True))
        if not found:
            raise os_error(errno.ENOENT, str(path))
        return dict(sorted(found.items()))

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        return list(self._expand(path, recursive, maxdepth))

    async def _walk(self, path: str, maxdepth: int | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        steps = self.walk(path, maxdepth, **kwargs)
        while step := await on_worker(self._gate(path), next, steps, None):
            yield step


async def _make_parents(location: Location) -> None:
    """fsspec's writes make the missing folders, on a store that has real ones."""
    if location.store.has("mkdir") and (parent := location.path.rstrip("/").rpartition("/")[0]):
        await location.store.makedirs(parent)


def _first(paths: Any) -> Any:
    return (next(iter(paths), None) if isinstance(paths, list | tuple | set) else paths) or "/"


def _local(locate: Locate, paths: Any, *, is_target: bool = False) -> Names:
    def name(path: Any) -> Name:
        text = path and stringify_path(path)
        return parse(locate, text and make_path_posix(text.removeprefix("file://")), is_target=is_target)

    return [name(path) for path in paths] if isinstance(paths, list | tuple | set) else name(paths)


def _pop_version(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: arguments.pop(name) for name in ("version_id", "generation") if name in arguments}


def _awaiting(name: str) -> Callable[..., Any]:
    async def method(self: ModfsFileSystem, *args: Any, **kwargs: Any) -> Any:
        remote = args[1:2] if name in ("put", "put_file") else args[:1]
        return await on_worker(self._gate(remote[0] if remote else ""), getattr(self, name), *args, **kwargs)

    method.__name__ = f"_{name}"
    return method


for _name in _AWAITED:
    setattr(ModfsFileSystem, f"_{_name}", _awaiting(_name))


def __getattr__(name: str) -> Any:
    """The pickles of the first releases look for ``_rebuild`` here."""
    if name != "_rebuild":
        raise AttributeError(name)
    return _pickles._rebuild
