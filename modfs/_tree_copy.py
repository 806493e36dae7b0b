"""Copying and moving directory trees."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from modfs import _files, _pool
from modfs._engine import Engine
from modfs._errors import FileChangedError, os_error, tree_error
from modfs._info import Info
from modfs._layers.backend import Place
from modfs._layers.driver import Entry
from modfs._layers.overlap import Job, Overlap, Started
from modfs._ops import Upload
from modfs._settings import MIB
from modfs._tree import FILES_AT_ONCE, Failures, each, remove_folders, require_directory, require_removable
from modfs._urls import as_directory, is_plain_relative

_LARGE_FILE, _LARGE_FILES_AT_ONCE = 4 * MIB, 4  # each has parallel parts, and their memory, of its own
_TASKS_AT_ONCE = 1024


class Plan(NamedTuple):
    """A tree as it was listed. Names are relative, and a folder's ends in a slash."""

    files: list[Entry]
    folders: list[str]

    def parents(self) -> set[str]:
        """The folders that hold something, which on a flat store need no marker."""
        names = [name for name, _ in self.files] + self.folders
        return {name[: at + 1] for name in names for at, char in enumerate(name[:-1]) if char == "/"}

    def directories(self) -> set[str]:
        return self.parents().union(self.folders)


def plan(place: Place, *, follow_links: bool = True) -> Plan:
    entries = list(place.backend.names.descendants(place.path, follow_links=follow_links))
    return Plan(
        [entry for entry in entries if not entry[1].is_dir], [n for n, info in entries if info.is_dir]
    )


def is_inside(inner: Place, outer: Place) -> bool:
    if inner.backend.connection.scheme != outer.backend.connection.scheme:
        return False
    paths = [as_directory(place.backend.real_path(place.path)) for place in (inner, outer)]
    return paths[0].startswith(paths[1])


def check_copy(source: Place, target: Place) -> None:
    require_directory(source)
    target.backend.driver.require("create", target.path)
    if is_inside(target, source):
        raise os_error(errno.EINVAL, target.url, "cannot copy or move a directory into itself")


def _copy_task(engine: Engine, source_url: str, target_url: str, listed: Info, overwrite: bool) -> Info:
    """Runs on a thread, or on a worker of the caller's executor."""
    source, target = engine.locate(source_url), engine.locate(target_url)
    # A listing may lack the attributes that a copy has to keep.
    complete = listed.metadata is not None or not source.backend.traits.attributes
    info = listed if complete and listed.size is not None else _files.file_info(source)
    if source.backend.is_native and info.version is None:
        raise os_error(errno.EINVAL, source_url, "it is a pipe, a socket or a device")
    return source.describe(_files.copy_file(source, target, info, overwrite=overwrite))


class _Copy(Job[Info]):
    changes_the_store = True

    def __init__(self, engine: Engine, bases: tuple[str, str], entry: Entry, overwrite: bool) -> None:
        self._engine, self._overwrite = engine, overwrite
        self.name, self._listed = entry
        self._urls = (bases[0] + self.name, bases[1] + self.name)
        self._upload: Upload | None = None
        self._has_landed = False

    def start(self) -> Started | None:
        if self._upload is None:
            self._source, self.place = map(self._engine.locate, self._urls)
            self._upload = _files.staged_copy(
                self._source, self.place, self._listed, overwrite=self._overwrite
            )
        backend, path = self.place
        if (
            self._upload is None
            or (pending := backend.driver.start("start_commit", path, self._upload)) is None
        ):
            return None
        return Started(pending, backend, backend.connection.timeout)

    def accept(self, reply: Any) -> bool:
        backend, path = self.place
        backend.forget(path)
        backend.driver.checked_info("start_commit", path, reply)
        self._has_landed = True
        return True

    def run(self) -> Info:
        if self._upload is None:
            return _copy_task(self._engine, *self._urls, self._listed, self._overwrite)
        try:
            if not self._has_landed:
                self.place.backend.commit(self.place.path, self._upload)
        except BaseException:
            self.discard()
            raise
        self._upload = None
        return self._source.describe(self._listed)

    def discard(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None:
            self.place.backend.forget(self.place.path)
            with contextlib.suppress(Exception):  # it must not hide the error that led here
                upload.abort()


_Outcomes = Generator[tuple[str, Future[Info] | _Copy]]


def _copy_here(
    engine: Engine, source: Place, target: Place, files: list[Entry], overwrite: bool
) -> _Outcomes:
    bases = (as_directory(source.url), as_directory(target.url))
    small = [entry for entry in files if (entry[1].size or 0) < _LARGE_FILE]
    large = [entry for entry in files if (entry[1].size or 0) >= _LARGE_FILE]
    at_once = max(8, source.backend.concurrency, target.backend.concurrency)
    with contextlib.closing(Overlap[_Copy]()) as running:
        for entries, limit in ((iter(small), at_once), (iter(large), _LARGE_FILES_AT_ONCE)):
            while True:
                for entry in itertools.islice(entries, running.room(limit)):
                    running.add(_Copy(engine, bases, entry, overwrite))
                if not running:
                    break
                yield from ((job.name, job) for job in running.collect(wait=True))


def _copy_on(
    executor: Executor, engine: Engine, source: Place, target: Place, files: list[Entry], overwrite: bool
) -> _Outcomes:
    sources, targets = _portable_url(source), _portable_url(target)

    def launch(entry: Entry) -> Future[Info]:
        return executor.submit(
            _copy_task, engine, sources + entry[0], targets + entry[0], entry[1], overwrite
        )

    for (name, _), done in _pool.map_as_completed(launch, files, _TASKS_AT_ONCE):
        yield name, done


def _portable_url(place: Place) -> str:
    """Another process may have another working directory."""
    return as_directory(place.url if place.backend.prefix else os.path.abspath(place.path))


def _prepare_target(target: Place, tree: Plan, failures: Failures) -> list[Entry]:
    """Makes the directories, and returns the files that may be copied."""
    backend, root = target.backend, as_directory(target.path)
    if backend.is_flat:
        with contextlib.suppress(PermissionError):
            if backend.names.is_file(target.path):
                raise os_error(errno.EEXIST, target.url, "a file has the directory's name")
        empty = [root + name for name in set(tree.folders) - tree.parents()] if any(tree) else [root]
        for marker, done in each(backend.put_marker, filter(None, empty), FILES_AT_ONCE):
            if isinstance(error := done.exception(), Exception):
                failures[backend.prefix + marker] = error
        return tree.files
    backend.names.makedirs(target.path)
    inside, made = as_directory(backend.real_path(target.path)), {""}
    allowed = []
    for name, info in [*((folder, None) for folder in tree.folders), *tree.files]:
        try:
            if not is_plain_relative(name):
                raise os_error(errno.EINVAL, target.url, f"a file system has no place for the name {name!r}")
            if not as_directory(backend.real_path(root + name)).startswith(inside):
                raise os_error(errno.EINVAL, target.url, f"a link leads {name!r} out of the target folder")
            if (folder := name.rpartition("/")[0]) not in made:
                backend.names.makedirs(root + folder)
                made.add(folder)
            if info is not None:
                allowed.append((name, info))
        except (OSError, ValueError) as error:
            failures[backend.prefix + root + name] = error
    return allowed


def copy_plan(
    engine: Engine,
    source: Place,
    target: Place,
    tree: Plan,
    *,
    overwrite: bool,
    progress: Callable[[Info], object] | None = None,
    executor: Executor | None = None,
) -> dict[str, Info]:
    """Copies all that can be, and then raises TreeError if anything could not. Returns what it copied."""
    failures, copied = Failures(), {}
    if is_inside(source, target):
        outer, inner = (as_directory(place.backend.real_path(place.path)) for place in (target, source))
        if any((outer + name).startswith(inner) for name, _ in tree.files):
            raise os_error(errno.EINVAL, target.url, "the copy would write into its own source")
    files = _prepare_target(target, tree, failures)
    work = (engine, source, target, files, overwrite)
    outcomes = _copy_on(executor, *work) if executor else _copy_here(*work)
    try:
        for name, done in outcomes:
            try:
                copied[name] = done.result()
            except Exception as error:
                failures[as_directory(source.url) + name] = error
                continue
            if progress:
                progress(copied[name])
    finally:
        outcomes.close()
        if executor:  # its workers may be other processes
            target.backend.forget_tree(target.path, everywhere=True)
    if failures:
        raise tree_error(source.url, "copy", failures)
    return copied


def rename(engine: Engine, source: Place, target: Place, *, overwrite: bool) -> None:
    source.backend.driver.require("delete", source.path)
    is_link = source.backend.is_link(source.path)
    if is_link and _files.is_same_store(source, target):
        _files.refuse_self_copy(source, target)
        if _files.rename_natively(source, target, Info(), overwrite=overwrite):
            return
    info = source.backend.fresh_stat(source.path)
    if info.is_dir:
        _rename_directory(engine, source, target, info, overwrite)
        return
    _files.refuse_self_copy(source, target)
    _files.check_target(target, overwrite=overwrite)
    with contextlib.suppress(FileChangedError):  # the copy below moves on to the new version
        if _files.rename_natively(source, target, info, overwrite=overwrite):
            return
    _files.delete_copied(source, _files.copy_file(source, target, info, overwrite=overwrite))


def _rename_directory(engine: Engine, source: Place, target: Place, info: Info, overwrite: bool) -> None:
    require_removable(source)
    check_copy(source, target)
    if not source.backend.is_flat and _files.rename_natively(source, target, info, overwrite=overwrite):
        return
    with contextlib.suppress(FileNotFoundError):
        existing = target.backend.fresh_stat(target.path)
        if not overwrite or not existing.is_dir:
            raise os_error(errno.ENOTDIR if overwrite else errno.EEXIST, target.url)
        if next(target.backend.names.children(target.path), None):
            raise os_error(errno.ENOTEMPTY, target.url)
    tree = plan(source)
    # What lies behind a link is copied, but only the link is deleted.
    owned = plan(source, follow_links=False) if source.backend.driver.has("is_link") else tree
    copied = copy_plan(engine, source, target, tree, overwrite=overwrite)
    copied.update(
        (name[:-1], Info()) for name in tree.folders if source.backend.is_link(source.path + "/" + name)
    )
    base, failures = as_directory(source.url), Failures()

    def delete(name: str) -> None:
        _files.delete_copied(engine.locate(base + name), copied[name])

    for name, done in each(delete, (name for name, _ in owned.files if name in copied), FILES_AT_ONCE):
        if isinstance(error := done.exception(), Exception):
            failures[base + name] = error
    remove_folders(engine, source, ["", *owned.folders], failures)
    if failures:
        raise tree_error(source.url, "delete, after copying it,", failures)
