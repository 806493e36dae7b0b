"""fsspec's calls on many files, through modfs's parallel paths and with what the listing said."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK

from modfs._bulk import tree
from modfs._bulk.glob import has_magic
from modfs._bulk.tree_copy import Job, copy_here
from modfs._files.copying import GuessingType
from modfs._files.sink import check_request
from modfs._integrations.fsspec_names import Names
from modfs._model import urls
from modfs._model.errors import ABSENT, os_error
from modfs._model.info import Info
from modfs._model.ops import WriteRequest
from modfs._model.tuning import TUNING
from modfs._runtime import mapping
from modfs._store.store import Location


def _each(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Returns each result or error, in order."""

    def outcome(item: Any) -> Any:
        try:
            return function(item)
        except Exception as error:
            return error

    return list(mapping.in_order(outcome, items, TUNING.files_ahead))


def _raise_first(outcomes: Iterable[Any]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome


class Bulk(Names):
    # Reading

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
            is_plain = not kwargs and (end is None or min(start or 0, end) >= 0)
            jobs.setdefault((path, -1 if is_plain else index), []).append((index, start or 0, end))

        def read(key: tuple[str, int]) -> list[bytes]:
            if len(jobs[key]) == 1:
                return [self.cat_file(key[0], *jobs[key][0][1:], **kwargs)]
            filesystem, url, version_id = self._resolve_version(key[0], {})
            return filesystem.read_ranges(
                url,
                [(a, None if b is None else max(0, b - a)) for _, a, b in jobs[key]],
                version_id=version_id,
            )

        results: list[Any] = [None] * len(paths)
        for job, outcome in zip(jobs.values(), _each(read, jobs), strict=True):
            for at, (index, _, _) in enumerate(job):
                results[index] = outcome if isinstance(outcome, Exception) else outcome[at]
        _raise_first(results if on_error != "return" else ())
        return results

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any) -> Any:
        kwargs.pop("batch_size", None)
        if not isinstance(path, list) and not recursive and not has_magic(str(path)):
            return self.cat_file(path, **kwargs)
        expanded = self._expand(path, recursive)
        if not isinstance(path, list) and list(expanded) == [self._strip_protocol(path)]:
            return self.cat_file(*expanded, **kwargs)
        paths = [name for name, info in expanded.items() if not (recursive and info and info.is_dir)]
        contents = self.cat_ranges(paths, kwargs.pop("start", None), kwargs.pop("end", None), **kwargs)
        _raise_first(contents if on_error == "raise" else ())
        pairs = zip(paths, contents, strict=True)
        return {name: data for name, data in pairs if on_error != "omit" or not isinstance(data, Exception)}

    def sizes(self, paths: Sequence[str]) -> list[Any]:
        _raise_first(found := _each(self.size, paths))
        return found

    def pipe(self, path: Any, value: bytes | None = None, **kwargs: Any) -> None:
        if not isinstance(path, dict):
            return super().pipe(path, value, **kwargs)  # type: ignore[no-any-return]
        _raise_first(_each(lambda item: self.pipe_file(*item, **kwargs), path.items()))

    # Copying

    def _pairs(
        self, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> list[tuple[str, str, Info | None]]:
        """Has fsspec's own get, put or copy say what goes where, without doing it."""
        listed, pairs = dict[str, Info | None](), list[tuple[str, str, Info | None]]()

        def expand_path(path: Any, recursive: bool = False, maxdepth: int | None = None) -> list[str]:
            listed.update(self._expand(path, recursive, maxdepth))
            return list(listed)

        def note(source: str, target: str, **_: Any) -> None:
            pairs.append((source, target, listed.get(source)))

        planner = SimpleNamespace(
            expand_path=expand_path, get_file=note, put_file=note, cp_file=note,
            _strip_protocol=self._strip_protocol,
            isdir=lambda path: info.is_dir if (info := listed.get(path)) else self.isdir(path),
        )  # fmt: skip
        call(planner, *args, **kwargs)
        return pairs

    def _transfer(
        self, remote: str, jobs: list[Job], request: WriteRequest, callback: Any, missing_ok: bool = False
    ) -> None:
        locate, errors = self._resolve(remote)[0]._engine.locate, []
        folders = {job.target if job.listed.is_dir else job.target.rpartition("/")[0] for job in jobs}
        for folder in sorted(filter(None, folders)):
            if not folder.endswith(":/") and (location := locate(folder + "/")).store.driver.has("mkdir"):
                location.store.names.makedirs(location.path)
        files = [job for job in jobs if not job.listed.is_dir]
        for job in files[:1]:
            check_request(locate(job.target), request)
        callback.set_size(len(jobs))
        callback.relative_update(len(jobs) - len(files))
        for job, outcome in copy_here(locate, files, request):
            if isinstance(outcome, IsADirectoryError) and job.listed.size is None:  # one of a list
                self._transfer(remote, [job._replace(listed=Info(is_dir=True))], request, DEFAULT_CALLBACK)
            elif isinstance(outcome, BaseException):
                errors += [] if missing_ok and isinstance(outcome, FileNotFoundError) else [outcome]
            else:
                with callback.branched(job.source, job.target) as child:
                    child.set_size(outcome.source.size)
                    child.relative_update(outcome.source.size or 0)
            callback.relative_update(1)
        _raise_first(errors)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        pairs = self._pairs(AbstractFileSystem.get, rpath, lpath, recursive, maxdepth=maxdepth)
        for source, _, info in pairs:
            if info and ".." in source[len(os.path.commonprefix([source, pairs[0][0]])) :].split("/"):  # noqa: RUF071
                raise os_error(
                    errno.EINVAL, self._resolve(source)[1], "its name leads out of the target folder"
                )
        if len(pairs) == 1 or any(self._resolve_version(source, kwargs)[2] for source, _, _ in pairs):
            callback.set_size(len(pairs))
            for source, target, _ in callback.wrap(pairs):
                with callback.branched(source, target) as child:
                    self.get_file(source, target, callback=child, **kwargs)
        elif pairs:
            jobs = [Job(self._resolve(a)[1], os.path.abspath(b), info or Info()) for a, b, info in pairs]
            self._transfer(pairs[0][0], jobs, WriteRequest(), callback)

    def _for_upload(self, request: WriteRequest) -> WriteRequest:
        return GuessingType(**vars(request)) if self._mimic else request

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        request = self._write_request(kwargs, exclusive=kwargs.pop("mode", None) == "create")
        if pairs := self._pairs(AbstractFileSystem.put, lpath, rpath, recursive, maxdepth=maxdepth):
            stat = self._resolve(pairs[0][1])[0].stat
            jobs = [Job(path := os.path.abspath(a), self._resolve(b)[1], stat(path)) for a, b, _ in pairs]
            self._transfer(pairs[0][1], jobs, self._for_upload(request), callback)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **kwargs: Any,
    ) -> None:
        callback = kwargs.pop("callback", DEFAULT_CALLBACK)
        pairs = self._pairs(AbstractFileSystem.copy, path1, path2, recursive, maxdepth)
        missing_ok = on_error == "ignore" or (on_error is None and recursive)
        if len(pairs) == 1:
            with contextlib.suppress(*[FileNotFoundError] * missing_ok):
                self.cp_file(*pairs[0][:2], **kwargs)
        elif pairs:
            jobs = [Job(self._resolve(a)[1], self._resolve(b)[1], info or Info()) for a, b, info in pairs]
            if same := [job.source for job in jobs if job.source == job.target and not job.listed.is_dir]:
                raise os_error(errno.EINVAL, same[0], "it would be copied onto itself")
            self._transfer(pairs[0][1], jobs, self._write_request(kwargs), callback, missing_ok)

    # Deleting

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> None:
        self._write_request(kwargs)
        listed = self._expand(path, recursive and maxdepth is not None, maxdepth) if path else {}
        if maxdepth is not None:
            listed = {name: info for name, info in listed.items() if not (info and info.is_dir)}
        names = self._without_files(listed) if len(listed) > 1 else list(listed)

        def remove(name: str) -> None:
            filesystem, url = self._resolve(name)
            try:
                filesystem.remove(url)
            except IsADirectoryError:
                if recursive or not self._mimic:
                    (filesystem.rmtree if recursive else filesystem.rmdir)(url)
            except ABSENT:
                if len(listed) == 1 and (
                    recursive or not self._mimic
                ):  # among many, it may have gone with another
                    raise

        for _ in (
            map(remove, names)
            if recursive or len(names) == 1
            else mapping.in_order(remove, names, TUNING.files_at_once)
        ):
            pass

    def _without_files(self, listed: dict[str, Info | None]) -> list[str]:
        """Deletes the files of flat stores in bulk, and returns the names that may still be there."""
        left, locations = [], list[tuple[str, Location]]()
        for name in listed:
            filesystem, url = self._resolve(name)
            location = filesystem._engine.locate(url)
            is_bulk = location.store.is_flat and not location.store.names.names_directory(location.path)
            locations.append((name, location)) if is_bulk else left.append(name)
        for _, run in itertools.groupby(locations, lambda pair: pair[1].store):
            batch = list(run)
            locate, store = self._resolve(batch[0][0])[0]._engine.locate, batch[0][1].store
            tree.delete_names(locate, Location(store, ""), [location.path for _, location in batch], [])
        siblings: dict[str, dict[str, tuple[str, Location]]] = {}
        for name, location in locations:
            if (info := listed[name]) is None or info.is_dir:
                siblings.setdefault(location.url.rpartition("/")[0], {})[
                    urls.base_name(location.path) + "/"
                ] = (
                    name,
                    location,
                )
        _raise_first(found := _each(_directories_among, siblings.values()))
        return left + [name for names in found for name in names]


def _directories_among(siblings: dict[str, tuple[str, Location]]) -> list[str]:
    """One listing tells, unless the folder is too long for that to pay."""
    store, path, _ = next(iter(siblings.values()))[1]
    start = os.path.commonprefix(list(siblings)).removesuffix("/")  # noqa: RUF071
    with contextlib.suppress(PermissionError):
        entries = store.driver.entries("list", path[: path.rfind("/") + 1], start, names_only=True)
        if len(found := list(itertools.islice(entries, TUNING.listing_batch))) < TUNING.listing_batch:
            folders = {name[: name.find("/") + 1] for name, _ in found}
            return [name for key, (name, _) in siblings.items() if key in folders]
    return [name for name, location in siblings.values() if location.store.names.is_dir(location.path)]
