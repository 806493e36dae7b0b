"""Copying and moving directory trees."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import os
import queue
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future
from typing import NamedTuple

from modfs._bulk.tree import Failures, remove_folders, require_directory, require_removable
from modfs._files import copying
from modfs._files.copying import Copied
from modfs._files.sink import check_request
from modfs._model.errors import FileChangedError, os_error, tree_error
from modfs._model.info import MARKER_WITH_DATA, Info
from modfs._model.ops import WriteRequest
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import as_directory, is_plain_relative
from modfs._runtime import mapping
from modfs._store.driver import Entry
from modfs._store.store import Locate, Location


class Plan(NamedTuple):
    """A tree as it was listed. Names are relative, and a folder's ends in a slash."""

    files: list[Entry]
    folders: list[str]

    def parents(self) -> set[str]:
        """The folders that hold something, which on a flat store need no marker."""
        found: set[str] = set()
        for name in (*(name for name, _ in self.files), *self.folders):
            while (name := name[: name.rfind("/", 0, -1) + 1]) and name not in found:
                found.add(name)
        return found

    def size(self) -> int:
        return sum(info.size or 0 for _, info in self.files)

    def directories(self) -> set[str]:
        return self.parents().union(self.folders)


def plan(location: Location, *, follow_links: bool = True) -> Plan:
    return _planned(list(location.store.names.descendants(location.path, follow_links=follow_links)))


def _planned(entries: list[Entry]) -> Plan:
    return Plan(
        [entry for entry in entries if not entry[1].is_dir], [n for n, info in entries if info.is_dir]
    )


def is_inside(inner: Location, outer: Location) -> bool:
    if not inner.shares_store_with(outer):
        return False
    paths = [as_directory(location.store.real_path(location.path)) for location in (inner, outer)]
    return paths[0].startswith(paths[1])


def check_copy(source: Location, target: Location, request: WriteRequest) -> None:
    require_directory(source)
    target.store.driver.require("create", target.path)
    check_request(
        target._replace(path=as_directory(target.path) + "file"),
        dataclasses.replace(request, exclusive=False),
    )
    if is_inside(target, source):
        raise os_error(errno.EINVAL, target.url, "cannot copy or move a directory into itself")


class Job(NamedTuple):
    source: str
    target: str
    listed: Info
    replaces_link: bool = False


def _copy_task(locate: Locate, job: Job, request: WriteRequest, progress: Progress = SILENT) -> Copied:
    """Runs on a worker of the pool, or of the caller's executor."""
    source, target = locate(job.source), locate(job.target)
    # Another's copy op may count on all that a stat gives.
    is_enough = (
        job.listed.metadata is not None
        or not source.store.traits.attributes
        or source.store.traits.properties
    )
    info = job.listed if is_enough and job.listed.size is not None else copying.file_info(source)
    if source.store.is_native and info.version is None:
        raise os_error(errno.EINVAL, job.source, "it is a pipe, a socket or a device")

    def put(location: Location) -> Copied:
        return copying.copy_file(source, location, info, request, progress)

    copied = copying.replace_link(target, put) if job.replaces_link and not request.exclusive else put(target)
    return copied._replace(source=source.describe(copied.source))


Outcomes = Generator[tuple[Job, Copied | BaseException]]


def copy_here(
    locate: Locate, jobs: list[Job], request: WriteRequest, progress: Progress = SILENT
) -> Outcomes:
    small = [job for job in jobs if (job.listed.size or 0) < TUNING.large_file_bytes]
    large = [job for job in jobs if (job.listed.size or 0) >= TUNING.large_file_bytes]
    at_once = max(
        [
            TUNING.uncached_at_once,
            *(locate(url).store.concurrency for job in jobs[:1] for url in (job.source, job.target)),
        ]
    )
    for chosen, limit in ((small, at_once), (large, TUNING.large_files_at_once)):
        for job, done in mapping.as_completed(
            lambda job: _copy_task(locate, job, request, progress), chosen, limit
        ):
            yield job, done.error or done.value


def _copy_on(executor: Executor, locate: Locate, jobs: list[Job], request: WriteRequest) -> Outcomes:
    finished: queue.SimpleQueue[Future[Copied]] = queue.SimpleQueue()
    remaining, running = iter(jobs), dict[Future[Copied], Job]()
    try:
        while True:
            for job in itertools.islice(remaining, TUNING.executor_tasks - len(running)):
                running[future := executor.submit(_copy_task, locate, job, request)] = job
                future.add_done_callback(finished.put)
            if not running:
                return
            future = finished.get()
            yield running.pop(future), future.exception() or future.result()
    finally:
        for future in running:
            future.cancel()


def _portable_url(location: Location) -> str:
    """Another process may have another working directory."""
    return as_directory(location.url if location.store.prefix else os.path.abspath(location.path))


def _prepare_flat(target: Location, tree: Plan, failures: Failures) -> None:
    store, root = target.store, as_directory(target.path)
    with contextlib.suppress(PermissionError):
        if store.names.is_file(target.path):
            raise os_error(errno.EEXIST, target.url, "a file has the directory's name")
    empty = [root + name for name in set(tree.folders) - tree.parents()] if any(tree) else [root]
    for marker, done in mapping.as_completed(store.put_marker, filter(None, empty), TUNING.files_at_once):
        if isinstance(done.error, Exception):
            failures[store.prefix + marker] = done.error


def _prepare_real(target: Location, tree: Plan, failures: Failures, replaces_links: bool) -> dict[str, bool]:
    """Makes the directories. Returns the files that may be copied, and whether a link has each one's name."""
    store, root = target.store, as_directory(target.path)
    store.names.makedirs(target.path)
    inside, allowed = as_directory(store.real_path(target.path)), {}
    folders: dict[str, bool | Exception] = {"": False}  # whether each is new, and so holds no link
    for name in (*sorted(tree.directories()), *(name for name, _ in tree.files)):
        state = folders[name[: name.rfind("/", 0, -1) + 1]]
        try:
            if not is_plain_relative(name[name.rfind("/", 0, -1) + 1 :]):
                raise os_error(errno.EINVAL, target.url, f"a file system has no place for the name {name!r}")
            if isinstance(state, Exception):
                raise state
            is_link = not state and store.is_link(root + name)
            if is_link and replaces_links and name.endswith("/"):
                raise os_error(
                    errno.EEXIST, target.url, f"a link has the name of {name!r}; delete replaces it"
                )
            if (
                is_link
                and not replaces_links
                and not as_directory(store.real_path(root + name)).startswith(inside)
            ):
                raise os_error(errno.EINVAL, target.url, f"a link leads {name!r} out of the target folder")
            if name.endswith("/"):
                folders[name] = bool(state) or not store.names.is_dir(root + name)
                store.names.makedirs(root + name)
            else:
                allowed[name] = is_link
        except (OSError, ValueError) as error:
            if name.endswith("/"):
                folders[name] = error
            if not name.endswith("/") or name in tree.folders:
                failures[store.prefix + root + name] = error
    return allowed


def copy_plan(
    locate: Locate,
    source: Location,
    target: Location,
    tree: Plan,
    request: WriteRequest,
    *,
    progress: Progress = SILENT,
    executor: Executor | None = None,
    renamed: Callable[[str], str] = str,
    replaces_links: bool = False,
) -> dict[str, Copied]:
    """Copies all that can be, and then raises TreeError if anything could not. Returns what it copied."""
    failures, copied = Failures(), {}
    if is_inside(source, target):
        outer, inner = (
            as_directory(location.store.real_path(location.path)) for location in (target, source)
        )
        if any((outer + name).startswith(inner) for name, _ in tree.files):
            raise os_error(errno.EINVAL, target.url, "the copy would write into its own source")
    arriving = Plan([(renamed(name), info) for name, info in tree.files], list(map(renamed, tree.folders)))
    if target.store.is_flat:
        _prepare_flat(target, arriving, failures)
        links = {name: False for name, _ in arriving.files}
    else:
        links = _prepare_real(target, arriving, failures, replaces_links)
    sources, targets = (
        _portable_url(location) if executor else as_directory(location.url) for location in (source, target)
    )
    jobs = [
        Job(sources + name, targets + new, info, links[new])
        for (name, info), (new, _) in zip(tree.files, arriving.files, strict=True)
        if new in links
    ]
    outcomes = (
        _copy_on(executor, locate, jobs, request) if executor else copy_here(locate, jobs, request, progress)
    )
    try:
        for job, outcome in outcomes:
            name = job.source[len(sources) :]
            if isinstance(outcome, Exception):
                failures[as_directory(source.url) + name] = outcome
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                copied[name] = outcome
                if executor:  # its workers may be other processes, whose bytes are counted only at the end
                    progress.advance(outcome.source.size or 0)
                progress.finish_file(outcome.source)
    finally:
        outcomes.close()
        if executor:  # its workers may be other processes
            target.store.forget_tree(target.path)
    if failures:
        raise tree_error(source.url, "copy", failures)
    return copied


def copy_tree(
    locate: Locate,
    source: Location,
    target: Location,
    request: WriteRequest,
    progress: Progress = SILENT,
    executor: Executor | None = None,
) -> None:
    check_copy(source, target, request)
    progress.expect((tree := plan(source)).size())
    copy_plan(locate, source, target, tree, request, progress=progress, executor=executor)


def rename(
    locate: Locate,
    source: Location,
    target: Location,
    request: WriteRequest,
    progress: Progress = SILENT,
) -> None:
    source.store.driver.require("delete", source.path)
    overwrite, is_plain = not request.exclusive, request == WriteRequest(exclusive=request.exclusive)
    is_link = source.store.is_link(source.path)
    if is_link and source.server == target.server:
        copying.refuse_self_copy(source, target)
        if copying.rename_natively(source, target, Info(), overwrite=overwrite):
            return
    info = source.stat(fresh=True)
    if info.is_dir:
        _rename_directory(locate, source, target, info, request, progress)
        return
    copying.refuse_self_copy(source, target)
    _refuse_twin(source, target, info)
    copying.check_target(target, request)
    with contextlib.suppress(FileChangedError):  # the copy below moves on to the new version
        if is_plain and copying.rename_natively(source, target, info, overwrite=overwrite):
            return
    progress.expect(info.size or 0)
    job = Job(source.url, target.url, info, target.store.is_link(target.path))
    copying.delete_copied(source, target, _copy_task(locate, job, request, progress))


def _refuse_twin(source: Location, target: Location, info: Info) -> None:
    """Two host names may be one server, where a move would write over the file and then delete it."""
    names = {
        (location.store.connection.scheme, location.path.partition("/")[2]) for location in (source, target)
    }
    if source.store.traits.hosts and len(names) == 1:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            found = target.stat(fresh=True)
            if (found.size, found.mtime, found.version) == (info.size, info.mtime, info.version):
                raise os_error(errno.EINVAL, target.url, "it may be the same file under another host name")


def _rename_directory(
    locate: Locate,
    source: Location,
    target: Location,
    info: Info,
    request: WriteRequest,
    progress: Progress,
) -> None:
    overwrite = not request.exclusive
    require_removable(source)
    check_copy(source, target, request)
    if not overwrite:  # before the plugin's rename, which need not heed the condition
        with contextlib.suppress(FileNotFoundError):
            target.stat(fresh=True)
            raise os_error(errno.EEXIST, target.url)
    if not source.store.is_flat and copying.rename_natively(source, target, info, overwrite=overwrite):
        return
    if overwrite:
        with contextlib.suppress(FileNotFoundError):
            if not target.stat(fresh=True).is_dir:
                raise os_error(errno.ENOTDIR, target.url)
            if target.store.is_link(target.path):
                raise os_error(errno.ENOTDIR, target.url, "it is a symbolic link")
            if next(target.store.names.children(target.path), None):
                raise os_error(errno.ENOTEMPTY, target.url)
    entries = list(source.store.names.descendants(source.path))
    if odd := [name for name, info in entries if info is MARKER_WITH_DATA]:
        reason = "a key that ends in a slash holds data, which a rename would lose"
        raise os_error(errno.EINVAL, as_directory(source.url) + odd[0], reason)
    progress.expect((tree := _planned(entries)).size())
    # What lies behind a link is copied, but only the link is deleted.
    owned = plan(source, follow_links=False) if source.store.driver.has("is_link") else tree
    copied = copy_plan(locate, source, target, tree, request, progress=progress)
    copied.update(
        (name[:-1], Copied(Info(), True))
        for name in tree.folders
        if source.store.is_link(source.path + "/" + name)
    )
    base, failures = as_directory(source.url), Failures()

    def delete(name: str) -> None:
        copying.delete_copied(locate(base + name), locate(as_directory(target.url) + name), copied[name])

    for name, done in mapping.as_completed(
        delete, (name for name, _ in owned.files if name in copied), TUNING.files_at_once
    ):
        if isinstance(error := done.error, Exception):
            failures[base + name] = error
    remove_folders(locate, source, ["", *owned.folders], failures)
    if failures:
        raise tree_error(source.url, "delete, after copying it,", failures)
