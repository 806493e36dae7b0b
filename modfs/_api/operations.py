"""The methods of FileSystem. Each is written only here.

``aio`` and the module functions are made from them, and their docstrings make the API reference.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import operator
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from datetime import timedelta
from typing import IO, Any, Literal, ParamSpec, TypeVar, overload

from modfs._api.engine import Engine
from modfs._api.local_path import local_path
from modfs._bulk import many, tree
from modfs._bulk.glob import escape, matches
from modfs._files.attributes import CopyOptions
from modfs._files.compression import is_decoding_error
from modfs._files.modes import Unset, condition, open_location
from modfs._files.ranges import memory_map, read_bytes, read_ranges
from modfs._files.readers import Reader, TextReader, naming
from modfs._files.signed_urls import signed_url
from modfs._files.verifying import MismatchError
from modfs._files.writers import TextWriter, Writer, write_bytes
from modfs._imports import Importing
from modfs._model import urls
from modfs._model.errors import ABSENT, FileChangedError, os_error
from modfs._model.info import Info, located
from modfs._model.ops import Buffer, Plugin, WriteRequest
from modfs._model.progress import Progress
from modfs._model.urls import Url
from modfs._plan import difference
from modfs._plan.check import check
from modfs._plan.execute import execute
from modfs._plan.filters import Filter
from modfs._plan.names import Name, parse
from modfs._plan.place import Rule, deletion, place
from modfs._plan.select import Folders, Purpose, Wanted, select, unseen
from modfs._plan.values import Plan
from modfs._runtime.tasks import wait
from modfs._store.retry import Restarts

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
TextRead = Literal["r", "rt"]
TextWrite = Literal["w", "wt", "x", "xt", "a", "at"]
BinaryWrite = Literal["wb", "xb", "ab"]


def _blocking(
    coroutine: Callable[_Arguments, Coroutine[Any, Any, _Result]],
) -> Callable[_Arguments, _Result]:
    """Makes the blocking method for a coroutine on one URL. ``aio`` runs the coroutine itself."""

    @functools.wraps(coroutine)
    def method(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return wait(coroutine(*args, **kwargs))

    vars(method)["coroutine"] = coroutine
    return method


class Operations:
    """Each method turns its URLs into Locations, and calls the code that does the work."""

    _engine: Engine

    # Files

    @overload
    def open(
        self, url: Url, mode: TextRead = "r", buffering: int = -1,
        encoding: str | None = None, errors: str | None = None, newline: str | None = None,
        *, compression: str | None = None, if_version: str | Unset = ..., version_id: str | None = None,
    ) -> TextReader: ...  # fmt: skip

    @overload
    def open(
        self, url: Url, mode: Literal["rb"], buffering: int = -1,
        *, compression: str | None = None, if_version: str | Unset = ..., version_id: str | None = None,
    ) -> Reader: ...  # fmt: skip

    @overload
    def open(
        self, url: Url, mode: TextWrite, buffering: int = -1,
        encoding: str | None = None, errors: str | None = None, newline: str | None = None,
        *, compression: str | None = None, if_version: str | Unset = ..., content_type: str | None = None,
        metadata: Mapping[str, str] | None = None, properties: Mapping[str, str] | None = None,
    ) -> TextWriter: ...  # fmt: skip

    @overload
    def open(
        self, url: Url, mode: BinaryWrite, buffering: int = -1,
        *, compression: str | None = None, if_version: str | Unset = ..., content_type: str | None = None,
        metadata: Mapping[str, str] | None = None, properties: Mapping[str, str] | None = None,
    ) -> Writer: ...  # fmt: skip

    @overload
    def open(
        self, url: Url, mode: str, buffering: int = -1,
        encoding: str | None = None, errors: str | None = None, newline: str | None = None,
        *, compression: str | None = None, if_version: str | Unset = ..., content_type: str | None = None,
        metadata: Mapping[str, str] | None = None, properties: Mapping[str, str] | None = None,
        version_id: str | None = None,
    ) -> IO[Any]: ...  # fmt: skip

    def open(
        self,
        url: Url,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        *,
        compression: str | None = None,
        if_version: str | Unset = Unset.UNSET,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        properties: Mapping[str, str] | None = None,
        version_id: str | None = None,
    ) -> Any:
        """Opens a file as the builtin ``open`` does. Text is UTF-8 unless ``encoding`` says otherwise.

        A reader sees a single version of the file. A writer in mode ``w`` or ``x`` publishes the whole file
        at ``close()``, or nothing if it fails. ``compression`` is gzip, bz2, xz, zstd or ``"infer"``.
        """
        locate = self._engine.locate
        return open_location(
            locate, locate(url).at_version(version_id), mode, buffering, (encoding, errors, newline),
            compression, condition(if_version), content_type, metadata, properties,
        )  # fmt: skip

    @contextlib.contextmanager
    def local_path(self, url: Url, mode: str = "r") -> Iterator[str]:
        """Provides a local path for a file or a directory, for a library that cannot take a URL.

        Use it in a ``with`` statement. In mode ``"r"``, a remote URL is downloaded to a temporary path. In
        mode ``"w"``, what you write at the path is published to the URL if the block ends without an error.
        """
        yield from local_path(self._engine.locate, self._engine.locate(url), mode)

    # Reading

    @_blocking
    async def read_bytes(
        self, url: Url, start: int = 0, length: int | None = None, *, version_id: str | None = None
    ) -> bytes:
        """Reads a file's bytes as they are stored, or at most ``length`` of them from ``start``.

        A negative ``start`` counts from the end. A range that starts past the end gives empty bytes.
        """
        location = self._engine.locate(url)
        return await read_bytes(
            location if version_id is None else location.at_version(version_id), start, length
        )

    def read_text(
        self,
        url: Url,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        *,
        compression: str | None = None,
        version_id: str | None = None,
    ) -> str:
        """Reads a whole file as text."""

        def read() -> str:
            with (
                self.open(
                    url, "r", -1, encoding, errors, newline, compression=compression, version_id=version_id
                ) as file,
                naming(str(file.name)),
            ):
                return str(file.read())

        # Decompression reads in several steps, so the file can change midway, or turn out to have been
        # damaged on the way. The read then starts again. If it is damaged twice, the stored file is at fault.
        restarts, was_damaged = Restarts(urls.as_text(url)), False
        while True:
            try:
                return read()
            except FileChangedError:
                restarts.note()
            except Exception as error:
                if was_damaged or not (is_decoding_error(error) or isinstance(error, MismatchError)):
                    raise
                was_damaged = True

    @_blocking
    async def read_ranges(
        self, url: Url, ranges: Iterable[tuple[int, int | None]], *, version_id: str | None = None
    ) -> list[bytes]:
        """Reads several ``(start, length)`` ranges, all from the same version of a file.

        The ranges are fetched in parallel, and those that lie close together share a request.
        """
        return await read_ranges(self._engine.locate(url).at_version(version_id), ranges)

    def read_many(self, urls: Iterable[Url]) -> Iterator[bytes]:
        """Yields each file's bytes in order. Later files are prefetched concurrently, in bounded memory."""
        return (data for batch in self._read_batches(urls) for data in batch)

    def _read_batches(self, urls: Iterable[Url]) -> Iterator[list[bytes]]:
        if isinstance(urls, str | bytes | os.PathLike):
            raise TypeError("read_many takes several URLs; use read_bytes for one")
        return many.read_many(map(self._engine.locate, urls), operator.length_hint(urls))

    def memory_map(self, url: Url) -> memoryview:
        """Maps a file into memory, read-only. A remote file is mapped from a temporary local copy."""
        return memory_map(self._engine.locate(url))

    # Writing

    @_blocking
    async def write_bytes(
        self,
        url: Url,
        data: Buffer,
        *,
        if_version: str | Unset = Unset.UNSET,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> Info:
        """Creates or replaces a file with ``data``, all at once, and returns its Info."""
        request = WriteRequest(
            if_version=condition(if_version),
            content_type=content_type,
            metadata=metadata,
            properties=properties,
        )
        return await write_bytes(self._engine.locate(url), data, request)

    def write_text(
        self,
        url: Url,
        text: str,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        *,
        compression: str | None = None,
        if_version: str | Unset = Unset.UNSET,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> Info:
        """Creates or replaces a file with ``text``, all at once, and returns its Info."""
        with self.open(
            url, "w", -1, encoding, errors, newline,
            compression=compression, if_version=if_version, content_type=content_type, metadata=metadata,
            properties=properties,
        ) as file:  # fmt: skip
            file.write(text)
        assert file.info is not None
        return file.info

    # Metadata and listing

    @_blocking
    async def stat(self, url: Url, *, version_id: str | None = None) -> Info:
        """Describes a file or a directory."""
        store, path, _ = location = self._engine.locate(url, may_be_root=True)
        info = await (store.stat(path) if version_id is None else location.at_version(version_id).stat())
        return located(info, store.prefix + path)

    @_blocking
    async def versions(self, url: Url) -> list[Info]:
        """Describes the versions of a file that its store keeps, newest first."""
        store, path, _ = location = self._engine.locate(url)
        await store.check_file_name(path)
        if not (found := await store.call("versions", path)):
            raise os_error(errno.ENOENT, location.url)
        return [location.describe(store.checked_info("versions", path, info)) for info in found]

    @_blocking
    async def signed_url(self, url: Url, method: str = "GET", expires: float | timedelta = 3600) -> str:
        """Returns a signed URL with which anyone can GET or PUT the file, without credentials.

        ``expires`` is how long the URL works, in seconds or as a timedelta, and may be a week at most.
        """
        return await signed_url(self._engine.locate(url), method, expires)

    @_blocking
    async def exists(self, url: Url) -> bool:
        """Says whether there is a file or a directory at the URL.

        It returns False only if nothing is there. A denied permission or any other failure raises an error.
        """
        location = self._engine.locate(url, may_be_root=True)
        try:
            if not location.store.trusted(location):
                await location.stat()
        except ABSENT:
            return False
        return True

    @_blocking
    async def isfile(self, url: Url) -> bool:
        """Says whether there is a file at the URL."""
        location = self._engine.locate(url, may_be_root=True)
        return location.store.trusted(location) is not None or await location.store.is_file(location.path)

    @_blocking
    async def isdir(self, url: Url) -> bool:
        """Says whether there is a directory at the URL."""
        store, path, _ = self._engine.locate(url, may_be_root=True)
        return await store.is_dir(path)

    @_blocking
    async def listdir(self, url: Url) -> list[str]:
        """Returns the sorted names in a directory. A bare scheme, such as ``s3://``, gives its buckets."""
        store, path, _ = self._engine.locate(url, may_be_root=True)
        batches = store.children(path, names_only=True)
        return sorted({name.removesuffix("/") async for batch in batches for name, _ in batch})

    def scandir(self, url: Url) -> Iterator[Info]:
        """Yields an Info for each entry of a directory, as the listing arrives from the store."""
        return tree.scandir(self._engine.locate(url, may_be_root=True))

    def walk(self, url: Url) -> Iterator[tuple[str, list[str], list[str]]]:
        """Walks a tree as ``os.walk`` does, top down, but with sorted names. A failure raises an error."""
        return tree.walk(self._engine.locate(url))

    def glob(self, pattern: Url) -> list[str]:
        """Returns the sorted matches, as ``glob.glob(recursive=True, include_hidden=True)`` finds them."""
        return sorted(matches(self._engine.locate, self._engine.locate(pattern)))

    def glob_escape(self, url: Url) -> str:
        """Escapes the wildcards in a URL, and so returns a glob pattern that matches only that URL."""
        return escape(urls.as_text(url))

    # Changing

    @_blocking
    async def mkdir(self, url: Url) -> None:
        """Makes one directory or bucket, which must not exist."""
        store, path, _ = self._engine.locate(url)
        await store.mkdir(path)

    @_blocking
    async def makedirs(self, url: Url, exist_ok: bool = True) -> None:
        """Makes a directory and its missing parents, but never a bucket."""
        store, path, _ = location = self._engine.locate(url)
        if not exist_ok and await store.is_dir(path):
            raise os_error(errno.EEXIST, location.url)
        await store.makedirs(path)

    @_blocking
    async def rmdir(self, url: Url) -> None:
        """Removes an empty directory or bucket."""
        store, path, _ = self._engine.locate(url)
        await store.rmdir(path)

    def remove(self, url: Url) -> None:
        """Deletes one file."""
        execute(check(deletion(self._engine.locate, [unseen(self._name(url))])))

    def rmtree(self, url: Url) -> None:
        """Deletes a directory and everything in it. It follows no link, and refuses to empty a bucket."""
        locate, wanted = self._engine.locate, Wanted(purpose=Purpose.DELETE, folders=Folders.ENTER)
        execute(check(deletion(locate, select(locate, [self._name(url).as_folder()], wanted))))

    def _name(self, url: Url, version_id: str | None = None) -> Name:
        return parse(self._engine.locate, url, version_id=version_id)

    def _plan(self, source: Name, dst: Url, folders: Folders, options: CopyOptions) -> Plan:
        """Plans a copy or a move in which the source gets exactly the name ``dst``."""
        locate, purpose = self._engine.locate, Purpose.MOVE if options.is_move else Purpose.COPY
        target = parse(locate, dst, is_target=True)
        return place(
            locate,
            select(locate, [source], Wanted(purpose=purpose, folders=folders)),
            target,
            Rule.EXACT,
            options,
        )

    def copy(
        self,
        src: Url,
        dst: Url,
        *,
        overwrite: bool = True,
        properties: Mapping[str, str] | None = None,
        version_id: str | None = None,
    ) -> None:
        """Copies one file's bytes as they are stored.

        Within one store, the server makes the copy if it can. Otherwise the bytes pass through this process.
        """
        options = CopyOptions(exclusive=not overwrite, properties=properties)
        execute(check(self._plan(self._name(src, version_id), dst, Folders.REFUSE, options)))

    def copytree(
        self,
        src: Url,
        dst: Url,
        *,
        overwrite: bool = True,
        progress: Callable[[Info], object] | None = None,
        executor: Executor | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> None:
        """Copies the contents of the directory ``src`` into ``dst``, many files at a time.

        A file that fails does not stop the others, and a TreeError at the end lists all the failures.
        ``progress`` is called in the calling thread with the Info of each source file once it is copied.
        """
        options = CopyOptions(exclusive=not overwrite, properties=properties)
        plan = self._plan(self._name(src).as_folder(), dst, Folders.ENTER, options)
        execute(check(plan), progress=Progress(on_file=progress), executor=executor)

    def sync(
        self,
        src: Url,
        dst: Url,
        *,
        delete: bool = False,
        checksum: bool = False,
        include: Iterable[str] = (),
        exclude: Iterable[str] = (),
        dry_run: bool = False,
        progress: Callable[[Info], object] | None = None,
        executor: Executor | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> difference.SyncResult:
        """Copies the files of ``src`` that are missing or different in ``dst``.

        It returns the names that it copied, deleted and skipped. A file is skipped only if a record from an
        earlier run, equal checksums or equal bytes show that it is the same. With ``checksum``, the records
        are ignored. With ``delete``, what ``src`` lacks is deleted from ``dst``, but only after every copy
        has succeeded.
        """
        locate = self._engine.locate
        return difference.sync(
            locate, parse(locate, src), parse(locate, dst, is_target=True),
            CopyOptions(properties=properties),
            Filter(include, exclude), delete=delete, checksum=checksum, dry_run=dry_run,
            progress=Progress(on_file=progress), executor=executor,
        )  # fmt: skip

    def rename(self, src: Url, dst: Url, *, overwrite: bool = True) -> None:
        """Moves a file or a directory.

        If the store cannot rename it, it is copied and then deleted. Nothing is deleted that was not copied.
        """
        options = CopyOptions(exclusive=not overwrite, is_move=True)
        execute(check(self._plan(self._name(src), dst, Folders.ENTER_UNLESS_FILE, options)))

    # Control

    def register(self, plugin: Plugin, *, replace: bool = False) -> None:
        """Adds a plugin's scheme to this FileSystem. Other instances are not affected."""
        self._engine.register(plugin, replace=replace)

    def schemes(self) -> list[str]:
        """Returns the schemes that have a plugin. fsspec's protocols work too."""
        with Importing():
            return self._engine.registry.schemes()

    def invalidate(self, url: Url | None = None) -> None:
        """Drops what is cached about a file or a directory's files, or about all files if no URL is given.

        The next use of those files asks the store again.
        """
        self._engine.invalidate(url)

    def stats(self) -> dict[str, int]:
        """Returns request and cache counters. Hits, misses, shared fetches and evictions are in blocks."""
        return self._engine.stats()

    def close(self) -> None:
        """Frees the cache and the connections. A later call connects again."""
        self._engine.close()


NAMES = [name for name in vars(Operations) if not name.startswith("_")]
