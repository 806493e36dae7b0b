"""What an instance of the fsspec adapter is, and how it turns fsspec's paths into URLs.

A path is a whole URL, an absolute local path, or of the form ``gs/bucket/key``. The last form is what remains
when fsspec strips the protocol from ``modfs://gs/bucket/key``. A stand-in serves one scheme, so its paths
leave the scheme out. Results spell each name in the form that the caller used, as pyarrow requires.
"""

from __future__ import annotations

import functools
import json
import os
import re
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem, get_loop
from fsspec.utils import stringify_path, tokenize

from modfs import _pickles
from modfs._api.crossing import gate_for
from modfs._api.default import default
from modfs._api.engine import find_engine
from modfs._api.filesystem import FileSystem
from modfs._integrations import storage_options
from modfs._integrations.fsspec_files import (
    OpenReaders,
)
from modfs._integrations.fsspec_listings import Listings
from modfs._model import urls
from modfs._model.ops import WriteRequest
from modfs._model.tuning import TUNING
from modfs._model.urls import LOCAL_SCHEME
from modfs._plan.names import Name, parse
from modfs._runtime import gates, mapping, workers
from modfs._runtime.gates import Gate
from modfs._runtime.tasks import flatten, wait
from modfs._store.store import Location

_WEB = re.compile(r"https?(://|/)")
ARROW = "pyarrow.fs"
_VERSION_MARKS = {"s3": "?versionId=", "gs": "#"}


def outcomes_of(function: Callable[[Any], Awaitable[Any]], items: Iterable[Any]) -> list[Any]:
    """Runs a coroutine function on the items concurrently, and returns each result or exception in order."""
    return [
        mapping.outcome(task) for _, task in flatten(mapping.batches(function, items, TUNING.files_ahead))
    ]


def raise_first(outcomes: Iterable[Any]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome


async def make_parents(location: Location) -> None:
    """fsspec's writes make the missing folders, on a store that has real ones."""
    if location.store.has("mkdir") and (parent := location.path.rstrip("/").rpartition("/")[0]):
        await location.store.makedirs(parent)


class AdapterType(type(AsyncFileSystem)):  # type: ignore[misc]
    def __call__(cls, /, *args: Any, **options: Any) -> Any:
        # fsspec tells its cached instances apart by the text of their options, which FileSystems may share.
        if any(isinstance(each, FileSystem) for each in (*args, options.get("filesystem"))):
            options["skip_instance_cache"] = True
        return super().__call__(*args, **options)


class Adapter(AsyncFileSystem, metaclass=AdapterType):  # type: ignore[misc]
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
        return isinstance(other, Adapter) and self._fs_token == other._fs_token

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
        return outcomes_of(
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

    def _name(self, path: Any, *, is_target: bool = False, version: Mapping[str, Any] | None = None) -> Name:
        filesystem, url, version_id = self._resolve_version(path or "/", version or {})
        return parse(filesystem._engine.locate, path and url, is_target=is_target, version_id=version_id)

    def _for_writing(self, path: str) -> Location:
        wait(make_parents(location := self._location(path)))
        return location
