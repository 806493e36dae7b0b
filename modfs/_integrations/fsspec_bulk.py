"""The fsspec adapter's calls on many files: ``cat``, ``get``, ``put``, ``copy``, ``rm`` and the like.

fsspec's generic versions handle one file after another, and keep only the names from a listing. These use
modfs's parallel transfers and bulk deletes, and pass on each Info from the listing to save requests.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.implementations.local import make_path_posix

from modfs._bulk import tree
from modfs._bulk.glob import has_magic
from modfs._bulk.tree_copy import Job, copy_in_process
from modfs._files.attributes import CopyOptions
from modfs._files.write_checks import check_request
from modfs._integrations.fsspec_planning import Planning
from modfs._model import urls
from modfs._model.errors import ABSENT, MissingBucketError, os_error, unsupported
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._runtime import mapping
from modfs._runtime.pool import Lane
from modfs._store.store import Location


def _each(lane: Lane, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Calls the function on the items concurrently, and returns each result or exception in order."""

    def outcome(item: Any) -> Any:
        try:
            return function(item)
        except Exception as error:
            return error

    return list(mapping.in_order(outcome, items, TUNING.files_ahead, lane=lane))


def _raise_first(outcomes: Iterable[Any]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome


class Bulk(Planning):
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
            # The plain ranges of a file share one job, under the key -1, so that read_ranges can merge them.
            # A range with a negative bound or with extra arguments gets a job of its own.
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
        for job, outcome in zip(jobs.values(), _each(self._lane(paths), read, jobs), strict=True):
            for at, (index, _, _) in enumerate(job):
                results[index] = outcome if isinstance(outcome, Exception) else outcome[at]
        if on_error != "return":
            _raise_first(results)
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
        if on_error == "raise":
            _raise_first(contents)
        pairs = zip(paths, contents, strict=True)
        return {name: data for name, data in pairs if on_error != "omit" or not isinstance(data, Exception)}

    def sizes(self, paths: Sequence[str]) -> list[Any]:
        found = _each(self._lane(paths), self.size, paths)
        _raise_first(found)
        return found

    def pipe(self, path: Any, value: bytes | None = None, **kwargs: Any) -> None:
        if not isinstance(path, dict):
            return super().pipe(path, value, **kwargs)  # type: ignore[no-any-return]
        _raise_first(_each(self._lane(path), lambda item: self.pipe_file(*item, **kwargs), path.items()))

    # Copying

    def _is_missing_source(self, error: BaseException, source: str) -> bool:
        """Says whether a copy failed for lack of its source. A missing target bucket gives the same error."""
        return isinstance(error, FileNotFoundError) and not self.exists(source)

    def _transfer(
        self, remote: str, jobs: list[Job], request: CopyOptions, callback: Any, missing_ok: bool = False
    ) -> None:
        locate = self._resolve(remote)[0]._engine.locate
        errors: list[BaseException] = []
        folders = {job.target if job.listed.is_dir else job.target.rpartition("/")[0] for job in jobs}
        for folder in sorted(filter(None, folders)):
            if not folder.endswith(":/") and (location := locate(folder + "/")).store.driver.has("mkdir"):
                location.store.names.makedirs(location.path)
        files = [job for job in jobs if not job.listed.is_dir]
        if files:
            check_request(locate(files[0].target), request)
        callback.set_size(len(jobs))
        callback.relative_update(len(jobs) - len(files))
        for job, outcome in copy_in_process(locate, files, request):
            if isinstance(outcome, IsADirectoryError) and job.listed.size is None:
                # The caller named this source in a list, so no listing had shown that it is a directory.
                self._transfer(remote, [job._replace(listed=Info(is_dir=True))], request, DEFAULT_CALLBACK)
            elif isinstance(outcome, BaseException):
                if not (missing_ok and self._is_missing_source(outcome, job.source)):
                    errors.append(outcome)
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
        pairs = self._pairs(AbstractFileSystem.get, rpath, lpath, recursive, maxdepth)
        # A listed key may contain "..", which on the local disk would lead out of the target folder. Older
        # releases of fsspec do not check that. The caller's own path may contain ".." too, so a target is
        # refused only if it has more of them.
        allowed = None if isinstance(lpath, list) else make_path_posix(lpath).split("/").count("..")
        for source, target, _ in pairs:
            if allowed is not None and target.split("/").count("..") > allowed:
                raise os_error(
                    errno.EINVAL, self._resolve(source)[1], "its name leads out of the target folder"
                )
        if len(pairs) == 1 or any(self._resolve_version(source, kwargs)[2] for source, _, _ in pairs):
            callback.set_size(len(pairs))
            for source, target, _ in callback.wrap(pairs):
                with callback.branched(source, target) as child:
                    self.get_file(source, target, callback=child, **kwargs)
        elif pairs:
            jobs = [Job(self._resolve(a)[1], urls.absolute(b), info or Info()) for a, b, info in pairs]
            self._transfer(pairs[0][0], jobs, CopyOptions(keeps_mtime=False), callback)

    def _copy_options(self, arguments: dict[str, Any], *, exclusive: bool = False) -> CopyOptions:
        return CopyOptions(**vars(self._write_request(arguments, exclusive=exclusive)), keeps_mtime=False)

    def _upload_options(self, arguments: dict[str, Any], mode: str | None) -> CopyOptions:
        options = self._copy_options(arguments, exclusive=mode == "create")
        return dataclasses.replace(options, guesses_type=self._mimic)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = self._upload_options(kwargs, kwargs.pop("mode", None))
        # fsspec's put has the same rules as its copy, but only copy lets us expand the sources ourselves.
        source = make_path_posix(lpath) if isinstance(lpath, str) else lpath
        target = rpath if isinstance(rpath, list) else self._as_written(rpath)
        if pairs := self._pairs(AbstractFileSystem.copy, source, target, recursive, maxdepth, is_upload=True):
            stat = self._resolve(pairs[0][1])[0].stat
            jobs = [Job(path := urls.absolute(a), self._resolve(b)[1], stat(path)) for a, b, _ in pairs]
            self._transfer(pairs[0][1], jobs, options, callback)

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
            try:
                self.cp_file(*pairs[0][:2], **kwargs)
            except FileNotFoundError as error:
                if not (missing_ok and self._is_missing_source(error, pairs[0][0])):
                    raise
        elif pairs:
            jobs = [Job(self._resolve(a)[1], self._resolve(b)[1], info or Info()) for a, b, info in pairs]
            targets = {job.target for job in jobs}
            if taken := [job.source for job in jobs if job.source in targets and not job.listed.is_dir]:
                raise os_error(errno.EINVAL, taken[0], "it is both a source and a target of the copy")
            self._transfer(pairs[0][1], jobs, self._copy_options(kwargs), callback, missing_ok)

    # Deleting

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> None:
        self._write_request(kwargs)  # This raises if access is read-only or an argument is unsupported.
        given = list(path) if isinstance(path, list | tuple | set) else [path]
        for each in given:
            self._refuse_version(each)
        listed = (
            self._expand(given, recursive and maxdepth is not None, maxdepth, enters_directories=recursive)
            if path
            else {}
        )
        if maxdepth is not None:
            listed = {name: info for name, info in listed.items() if not (info and info.is_dir)}
        # A name that the caller wrote with a trailing slash must not delete a file, so the slash is restored.
        written = {self._as_written(each) for each in given}
        listed = {
            name + "/" if name + "/" in written and name not in written else name: info
            for name, info in listed.items()
        }
        # When gcsfs is given several names, it raises if none of them exists.
        needs_one = self._mimic and self._scheme == "gs" and len(listed) > 1 and not any(listed.values())
        if needs_one and not any(map(self.exists, listed)):
            raise os_error(errno.ENOENT, self._resolve(next(iter(listed)))[1])
        names = self._delete_files_in_bulk(listed) if len(listed) > 1 else list(listed)

        def remove(name: str) -> None:
            filesystem, url = self._resolve(name)
            try:
                filesystem.remove(url)
                if recursive and tree.has_directory_beside(self._location(name)):
                    filesystem.rmtree(url + "/")
            except IsADirectoryError:
                if recursive:
                    filesystem.rmtree(url)
                elif name in written or not self._mimic:  # s3fs skips directories that match a pattern.
                    filesystem.rmdir(url)
            except MissingBucketError:
                raise
            except ABSENT:
                # If there are several names, this one may have been deleted along with an earlier directory.
                if len(listed) == 1 and (recursive or not self._ignores_missing_files):
                    raise

        if recursive or len(names) == 1:
            for name in names:
                remove(name)
        else:
            _raise_first(_each(self._lane(names), remove, names))

    @property
    def _ignores_missing_files(self) -> bool:
        """S3 itself reports success for the delete of a missing key, and s3fs passes that on."""
        return self._mimic and self._scheme == "s3"

    def _refuse_version(self, path: Any) -> None:
        _, url, version_id = self._resolve_version(path, {})
        if version_id or (url.startswith("s3:") and "?versionId=" in url and not self.exists(path)):
            raise unsupported(url, "modfs cannot delete or move one version of a file")

    def _delete_files_in_bulk(self, listed: dict[str, Info | None]) -> list[str]:
        """Deletes the files of flat stores in bulk, and returns the names that may still be there."""
        left: list[str] = []
        locations: list[tuple[str, Location]] = []
        for name in listed:
            filesystem, url = self._resolve(name)
            location = filesystem._engine.locate(url)
            is_bulk = location.store.is_flat and not location.store.names.names_directory(location.path)
            if is_bulk:
                locations.append((name, location))
            else:
                left.append(name)
        for _, run in itertools.groupby(locations, lambda pair: pair[1].store):
            batch = list(run)
            locate, store = self._resolve(batch[0][0])[0]._engine.locate, batch[0][1].store
            tree.delete_names(locate, Location(store, ""), [location.path for _, location in batch], [])
        # A name that was not listed as a file may be a directory, which the bulk delete has left in place.
        # Such names are grouped by parent, so that one listing can check a whole group.
        siblings: dict[str, dict[str, tuple[str, Location]]] = {}
        for name, location in locations:
            if (info := listed[name]) is None or info.is_dir:
                group = siblings.setdefault(location.url.rpartition("/")[0], {})
                group[urls.base_name(location.path) + "/"] = (name, location)
        found = _each(self._lane(listed), _directories_among, siblings.values())
        _raise_first(found)
        return left + [name for names in found for name in names]


def _directories_among(siblings: dict[str, tuple[str, Location]]) -> list[str]:
    """Returns the names that are directories, among names that share a parent.

    One listing of the parent usually answers for all of them. If that listing is forbidden or longer than
    one batch, each name is checked separately.
    """
    store, path, _ = next(iter(siblings.values()))[1]
    start = os.path.commonprefix(list(siblings)).removesuffix("/")  # noqa: RUF071
    with contextlib.suppress(PermissionError):
        entries = store.driver.entries("list", path[: path.rfind("/") + 1], start, names_only=True)
        if len(found := list(itertools.islice(entries, TUNING.listing_batch))) < TUNING.listing_batch:
            folders = {name[: name.find("/") + 1] for name, _ in found}
            return [name for key, (name, _) in siblings.items() if key in folders]
    return [name for name, location in siblings.values() if location.store.names.is_dir(location.path)]
