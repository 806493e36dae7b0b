"""Copies directory trees: lists the source, prepares the folders, and copies many files at once."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import queue
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import NamedTuple

from modfs._bulk.filters import Filter
from modfs._bulk.tree import (
    Failures,
    has_directory_beside,
    require_directory,
)
from modfs._files import copying, moving
from modfs._files.attributes import CopyOptions
from modfs._files.copying import Copied
from modfs._files.write_checks import check_request
from modfs._model.errors import os_error, tree_error
from modfs._model.info import Info
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import absolute, as_directory, is_plain_relative
from modfs._runtime import mapping, pool
from modfs._store.driver import Entry
from modfs._store.store import Locate, Location


class Plan(NamedTuple):
    """A tree as it was listed. Names are relative, and a folder's name ends in a slash."""

    files: list[Entry]
    folders: list[str]

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Plan:
        plan = cls([], [])
        for name, info in entries:
            if info.is_dir:
                plan.folders.append(name)
            else:
                plan.files.append((name, info))
        return plan

    def names(self) -> list[str]:
        return [name for name, _ in self.files] + self.folders

    def chosen_by(self, filter: Filter) -> Plan:
        if not filter:
            return self
        files = [(name, info) for name, info in self.files if filter.chooses(name)]
        return Plan(files, [name for name in self.folders if filter.chooses(name)])

    def parents(self) -> set[str]:
        """Returns the folders that hold something, which on a flat store need no marker."""
        found: set[str] = set()
        for name in self.names():
            # This climbs one folder at a time. A folder that was found before has had its parents added.
            while (name := name[: name.rfind("/", 0, -1) + 1]) and name not in found:
                found.add(name)
        return found

    def size(self) -> int:
        return sum(info.size or 0 for _, info in self.files)

    def directories(self) -> set[str]:
        return self.parents().union(self.folders)


def plan(location: Location, *, follow_links: bool = True) -> Plan:
    return Plan.of(location.store.names.descendants(location.path, follow_links=follow_links))


def is_inside(inner: Location, outer: Location) -> bool:
    if not inner.shares_store_with(outer):
        return False
    paths = [as_directory(location.store.real_path(location.path)) for location in (inner, outer)]
    return paths[0].startswith(paths[1])


def check_copy(source: Location, target: Location, options: CopyOptions) -> None:
    require_directory(source)
    target.store.driver.require("create", target.path)
    # ``check_request`` needs a file's path, so we make one up. Nothing is written to it.
    check_request(
        target._replace(path=as_directory(target.path) + "file"),
        dataclasses.replace(options, exclusive=False),
    )
    if is_inside(target, source):
        raise os_error(errno.EINVAL, target.url, "cannot copy or move a directory into itself")


class Job(NamedTuple):
    source: str
    target: str
    listed: Info
    replaces_link: bool = False


def run_job(locate: Locate, job: Job, options: CopyOptions, progress: Progress = SILENT) -> Copied:
    """Copies one file. It runs on a worker of the pool, or of the caller's executor."""
    source, target = locate(job.source), locate(job.target)
    # Using the listing's Info saves a stat, but that Info may lack metadata that the plugin's copy op needs.
    # The gap does not matter if the store keeps no attributes. Nor does it matter if the plugin declares
    # properties, since it then asks the store for the metadata itself (see CopyRequest).
    is_enough = (
        job.listed.metadata is not None
        or not source.store.traits.attributes
        or source.store.traits.properties
    )
    info = job.listed if is_enough and job.listed.size is not None else copying.file_info(source)
    if source.store.is_native and info.version is None:
        raise os_error(errno.EINVAL, job.source, "it is a pipe, a socket or a device")

    def put(location: Location) -> Copied:
        return copying.copy_file(source, location, info, options, progress)

    copied = moving.replace_link(target, put) if job.replaces_link and not options.exclusive else put(target)
    return copied._replace(source=source.describe(copied.source))


Outcomes = Generator[tuple[Job, Copied | BaseException]]


def copy_in_process(
    locate: Locate, jobs: list[Job], options: CopyOptions, progress: Progress = SILENT
) -> Outcomes:
    small = [job for job in jobs if (job.listed.size or 0) < TUNING.large_file_bytes]
    large = [job for job in jobs if (job.listed.size or 0) >= TUNING.large_file_bytes]
    ends = (jobs[0].source, jobs[0].target) if jobs else ()
    at_once = max([TUNING.uncached_at_once, *(locate(url).store.concurrency for url in ends)])
    for chosen, limit in ((small, at_once), (large, TUNING.large_files_at_once)):
        for job, done in mapping.as_completed(
            lambda job: run_job(locate, job, options, progress), chosen, limit, lane=pool.lane_of(*ends)
        ):
            yield job, done.error or done.value


def _copy_on(executor: Executor, locate: Locate, jobs: list[Job], options: CopyOptions) -> Outcomes:
    finished: queue.SimpleQueue[Future[Copied]] = queue.SimpleQueue()
    remaining, running = iter(jobs), dict[Future[Copied], Job]()
    try:
        while True:
            for job in itertools.islice(remaining, TUNING.executor_tasks - len(running)):
                running[future := executor.submit(run_job, locate, job, options)] = job
                future.add_done_callback(finished.put)
            if not running:
                return
            future = finished.get()
            yield running.pop(future), future.exception() or future.result()
    finally:
        for future in running:
            future.cancel()


def _portable_url(location: Location) -> str:
    """Returns a URL that an executor's processes can use, although their working directory may differ."""
    return as_directory(location.url if location.store.prefix else absolute(location.path))


def _prepare_flat(target: Location, tree: Plan, failures: Failures) -> None:
    store, root = target.store, as_directory(target.path)
    with contextlib.suppress(PermissionError):
        if store.names.is_file(target.path) and not has_directory_beside(target):
            raise os_error(errno.EEXIST, target.url, "a file has the directory's name")
    empty = [root + name for name in set(tree.folders) - tree.parents()] if any(tree) else [root]
    for marker, done in mapping.as_completed(
        store.put_marker, filter(None, empty), TUNING.files_at_once, lane=target.channel.lane
    ):
        if isinstance(done.error, Exception):
            failures[store.prefix + marker] = done.error


def _prepare_real(target: Location, tree: Plan, failures: Failures, replaces_links: bool) -> dict[str, bool]:
    """Makes the target's directories, on a store that has real ones.

    Returns the names of the files that may be copied, each mapped to whether a link now has that name.
    """
    store, root = target.store, as_directory(target.path)
    store.names.makedirs(target.path)
    inside, allowed = as_directory(store.real_path(target.path)), {}
    # A folder maps to True if it is new, to False if it may have existed, or to the error that ruled it out.
    # A new folder cannot hold a link.
    folders: dict[str, bool | Exception] = {"": False}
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
    options: CopyOptions,
    *,
    progress: Progress = SILENT,
    executor: Executor | None = None,
    renamed: Callable[[str], str] = str,
    replaces_links: bool = False,
    on_copied: Callable[[str, Copied], object] | None = None,
) -> dict[str, Copied]:
    """Copies every file it can, and returns the results by name, or raises TreeError if any failed.

    ``renamed`` maps a source name to its name in the target. The default, ``str``, leaves it unchanged.
    """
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
        _copy_on(executor, locate, jobs, options)
        if executor
        else copy_in_process(locate, jobs, options, progress)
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
                if on_copied:
                    on_copied(name, outcome)
                # The executor's workers may be other processes, so a file's bytes are counted only when it is
                # done.
                if executor:
                    progress.advance(outcome.source.size or 0)
                progress.finish_file(outcome.source)
    finally:
        outcomes.close()
        # Writes from the executor's other processes have not invalidated this process's caches.
        if executor:
            target.store.forget_tree(target.path)
    if failures:
        raise tree_error(source.url, "copy", failures)
    return copied


def copy_tree(
    locate: Locate,
    source: Location,
    target: Location,
    options: CopyOptions,
    progress: Progress = SILENT,
    executor: Executor | None = None,
) -> None:
    check_copy(source, target, options)
    progress.expect((tree := plan(source)).size())
    copy_plan(locate, source, target, tree, options, progress=progress, executor=executor)
