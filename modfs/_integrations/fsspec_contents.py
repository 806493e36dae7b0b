"""The fsspec adapter's methods that open, read and write files."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import gzip
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fsspec.core import get_compression
from fsspec.utils import read_block

from modfs._api.async_file import AsyncFile
from modfs._api.crossing import at_store, located, on_worker
from modfs._bulk.glob import has_magic
from modfs._files.announced import AnnouncedFile
from modfs._files.attributes import inner_type_by_name
from modfs._files.closing import calling_module, is_opened_by_a_closer
from modfs._files.compression import CODECS
from modfs._files.modes import text_options
from modfs._files.ranges import read_bytes, read_ranges
from modfs._files.readers import Recipe, reader_of
from modfs._files.remote import RemoteFile
from modfs._files.writers import open_writer, write_bytes
from modfs._integrations.fsspec_base import ARROW, make_parents, outcomes_of, raise_first
from modfs._integrations.fsspec_files import (
    FsspecReader,
    FsspecTextWriter,
    FsspecWriter,
    OpenReaders,
    RangeFile,
)
from modfs._integrations.fsspec_lookups import Lookups
from modfs._model import urls
from modfs._model.errors import os_error, unsupported
from modfs._model.info import Info
from modfs._model.ops import WriteRequest
from modfs._model.tuning import TUNING
from modfs._runtime import mapping, workers
from modfs._runtime.tasks import wait
from modfs._store.store import Location


class Contents(Lookups):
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
            if calling_module() == ARROW and (listed := self._listings.known_to_arrow(location)):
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
        await make_parents(location)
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
            raise_first(results)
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

        outcomes = mapping.as_completed(
            lambda job: job[0].store.run(read, job),
            jobs,
            TUNING.files_ahead,
            is_inline=all(location.store.is_inline for location, _ in jobs),
        )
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
            raise_first(contents)
        pairs = zip(paths, contents, strict=True)
        return {name: data for name, data in pairs if on_error != "omit" or not isinstance(data, Exception)}

    def sizes(self, paths: Sequence[str]) -> list[Any]:
        found = self._each_on_a_worker(self.size, paths)
        raise_first(found)
        return found

    def pipe(self, path: Any, value: bytes | None = None, **kwargs: Any) -> None:
        files = path if isinstance(path, dict) else {path: value}
        if len(files) == 1:
            self.pipe_file(*next(iter(files.items())), **kwargs)
        elif kwargs or self._intrans:
            raise_first(self._each_on_a_worker(lambda item: self.pipe_file(*item, **kwargs), files.items()))
        else:
            jobs = [(self._location(name), data, self._write_request({})) for name, data in files.items()]
            raise_first(outcomes_of(lambda job: job[0].store.run(self._write_file, *job), jobs))
