"""Copying and moving directory trees."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import queue
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future
from typing import NamedTuple

from modfs._blocks.backend import Locate, Place
from modfs._bulk.tree import Failures, remove_folders, require_directory, require_removable
from modfs._files import copying
from modfs._model.errors import FileChangedError, os_error, tree_error
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._model.urls import as_directory, is_plain_relative
from modfs._runtime import mapping
from modfs._store.driver import Entry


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


def _copy_task(locate: Locate, source_url: str, target_url: str, listed: Info, overwrite: bool) -> Info:
    """Runs on a thread, or on a worker of the caller's executor."""
    source, target = locate(source_url), locate(target_url)
    # A listing may lack the attributes that a copy has to keep.
    complete = listed.metadata is not None or not source.backend.traits.attributes
    info = listed if complete and listed.size is not None else copying.file_info(source)
    if source.backend.is_native and info.version is None:
        raise os_error(errno.EINVAL, source_url, "it is a pipe, a socket or a device")
    return source.describe(copying.copy_file(source, target, info, overwrite=overwrite))


_Outcomes = Generator[tuple[str, Info | BaseException]]


def _copy_here(
    locate: Locate, source: Place, target: Place, files: list[Entry], overwrite: bool
) -> _Outcomes:
    sources, targets = as_directory(source.url), as_directory(target.url)
    small = [entry for entry in files if (entry[1].size or 0) < TUNING.large_file_bytes]
    large = [entry for entry in files if (entry[1].size or 0) >= TUNING.large_file_bytes]
    at_once = max(TUNING.uncached_at_once, source.backend.concurrency, target.backend.concurrency)

    def copy(entry: Entry) -> Info:
        return _copy_task(locate, sources + entry[0], targets + entry[0], entry[1], overwrite)

    for entries, limit in ((small, at_once), (large, TUNING.large_files_at_once)):
        for (name, _), done in mapping.as_completed(copy, entries, limit):
            yield name, done.error or done.value


def _copy_on(
    executor: Executor, locate: Locate, source: Place, target: Place, files: list[Entry], overwrite: bool
) -> _Outcomes:
    sources, targets = _portable_url(source), _portable_url(target)
    finished: queue.SimpleQueue[Future[Info]] = queue.SimpleQueue()
    remaining, running = iter(files), dict[Future[Info], str]()
    try:
        while True:
            for name, info in itertools.islice(remaining, TUNING.executor_tasks - len(running)):
                future = executor.submit(_copy_task, locate, sources + name, targets + name, info, overwrite)
                running[future] = name
                future.add_done_callback(finished.put)
            if not running:
                return
            future = finished.get()
            yield running.pop(future), future.exception() or future.result()
    finally:
        for future in running:
            future.cancel()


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
        for marker, done in mapping.as_completed(
            backend.put_marker, filter(None, empty), TUNING.files_at_once
        ):
            if isinstance(error := done.error, Exception):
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
    locate: Locate,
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
    work = (locate, source, target, files, overwrite)
    outcomes = _copy_on(executor, *work) if executor else _copy_here(*work)
    try:
        for name, outcome in outcomes:
            if isinstance(outcome, Exception):
                failures[as_directory(source.url) + name] = outcome
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                copied[name] = outcome
                if progress:
                    progress(outcome)
    finally:
        outcomes.close()
        if executor:  # its workers may be other processes
            target.backend.forget_tree(target.path, everywhere=True)
    if failures:
        raise tree_error(source.url, "copy", failures)
    return copied


def rename(locate: Locate, source: Place, target: Place, *, overwrite: bool) -> None:
    source.backend.driver.require("delete", source.path)
    is_link = source.backend.is_link(source.path)
    if is_link and copying.is_same_store(source, target):
        copying.refuse_self_copy(source, target)
        if copying.rename_natively(source, target, Info(), overwrite=overwrite):
            return
    info = source.backend.fresh_stat(source.path)
    if info.is_dir:
        _rename_directory(locate, source, target, info, overwrite)
        return
    copying.refuse_self_copy(source, target)
    copying.check_target(target, overwrite=overwrite)
    with contextlib.suppress(FileChangedError):  # the copy below moves on to the new version
        if copying.rename_natively(source, target, info, overwrite=overwrite):
            return
    copying.delete_copied(source, copying.copy_file(source, target, info, overwrite=overwrite))


def _rename_directory(locate: Locate, source: Place, target: Place, info: Info, overwrite: bool) -> None:
    require_removable(source)
    check_copy(source, target)
    if not source.backend.is_flat and copying.rename_natively(source, target, info, overwrite=overwrite):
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
    copied = copy_plan(locate, source, target, tree, overwrite=overwrite)
    copied.update(
        (name[:-1], Info()) for name in tree.folders if source.backend.is_link(source.path + "/" + name)
    )
    base, failures = as_directory(source.url), Failures()

    def delete(name: str) -> None:
        copying.delete_copied(locate(base + name), copied[name])

    for name, done in mapping.as_completed(
        delete, (name for name, _ in owned.files if name in copied), TUNING.files_at_once
    ):
        if isinstance(error := done.error, Exception):
            failures[base + name] = error
    remove_folders(locate, source, ["", *owned.folders], failures)
    if failures:
        raise tree_error(source.url, "delete, after copying it,", failures)
