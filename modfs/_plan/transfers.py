"""Runs a plan's copies, many at once, on the loop or on the caller's executor."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import queue
import stat
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from modfs._files.attributes import CopyOptions
from modfs._model.errors import FileChangedError
from modfs._model.info import Info
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import absolute, ancestors, as_directory, parent_of
from modfs._plan import copying
from modfs._plan.copying import Copied
from modfs._plan.values import Copy, Plan, Spot
from modfs._runtime import mapping, tasks
from modfs._runtime.tasks import wait
from modfs._store.store import Locate, Location, with_own_options

Outcomes = Generator[tuple[Copy, Copied | Exception]]


class Job(NamedTuple):
    source: Spot
    target: Spot
    info: Info
    replaces_link: bool
    #: The file moves by itself, and not as a part of a folder that has to stay whole until it is all copied.
    may_rename: bool
    is_single: bool


#: This is a job with its source and its target.
_Located = tuple[Job, Location, Location]


def run(
    locate: Locate,
    copies: list[Copy],
    job_for: Callable[[Copy], Job],
    options: CopyOptions,
    progress: Progress,
    executor: Executor | None,
) -> Outcomes:
    if executor is not None:
        yield from _run_on(executor, locate, copies, job_for, options, progress)
    elif len(copies) == 1:
        try:
            outcome: Copied | Exception = wait(
                _run_job(*_located(locate, job_for(copies[0])), options, progress)
            )
        except (OSError, ValueError) as error:
            outcome = error
        yield copies[0], outcome
    else:
        for is_large in (False, True):
            chosen = [
                copy for copy in copies if ((copy.source.size or 0) >= TUNING.large_file_bytes) == is_large
            ]
            stores = {store for copy in chosen for store in (copy.root.store, copy.source.root.store)}
            jobs = ((copy, _located(locate, job_for(copy))) for copy in chosen)
            if chosen and not is_large and all(store.is_inline for store in stores):
                yield from _run_inline(jobs, options, progress)
            elif chosen:
                is_remote = any(store.is_cached for store in stores)
                at_once = TUNING.copies_at_once if is_remote else TUNING.uncached_at_once
                yield from _run_on_loop(
                    jobs, TUNING.large_files_at_once if is_large else at_once, options, progress
                )


def _run_inline(jobs: Iterator[tuple[Copy, _Located]], options: CopyOptions, progress: Progress) -> Outcomes:
    outcomes = mapping.as_completed(lambda job: _run_job(*job[1], options, SILENT), jobs, 1, is_inline=True)
    for (copy, _), outcome in outcomes:
        if isinstance(outcome, Copied):
            progress.advance(outcome.source.size or 0)
        yield copy, outcome


def _located(locate: Locate, job: Job) -> _Located:
    return job, with_own_options(locate, job.source.location), with_own_options(locate, job.target.location)


def _run_on_loop(
    jobs: Iterator[tuple[Copy, _Located]], limit: int, options: CopyOptions, progress: Progress
) -> Outcomes:
    # The counts pass through here, so that the user's callback runs on this thread.
    counts = collections.deque[int]()
    counting = Progress(on_bytes=counts.append) if progress.on_bytes else SILENT

    async def transfer(entry: tuple[Copy, _Located]) -> Copied:
        job, source, target = entry[1]
        if source.store.is_inline and target.store.is_inline:
            return await target.store.run(_run_job, job, source, target, options, counting)
        return await _run_job(job, source, target, options, counting)

    for batch in tasks.iterate(
        mapping.batches(transfer, jobs, limit, in_order=False, pulse=TUNING.progress_seconds)
    ):
        if counts:
            progress.advance(sum(counts.popleft() for _ in range(len(counts))))
        for (copy, _), task in batch:
            yield copy, mapping.outcome(task)


async def _run_job(
    job: Job, source: Location, target: Location, options: CopyOptions, progress: Progress
) -> Copied:
    # The call or the target's options may ask for a change, such as another KMS key, that a rename would
    # skip.
    if (
        job.may_rename
        and not options.changes_attributes
        and target.store.properties == source.store.properties
    ):
        # If the file has changed since it was selected, the copy below takes its new version.
        with contextlib.suppress(FileChangedError):
            is_link = await source.store.is_link(source.path)
            if await copying.rename(
                source, target, Info() if is_link else job.info, exclusive=options.exclusive
            ):
                progress.advance(job.info.size or 0)
                return Copied(job.info, was_renamed=True)
    info = job.info if job.info.size is not None else await copying.file_info(source)

    async def put(location: Location) -> Copied:
        return await copying.copy_file(source, location, info, options, progress)

    copied = (
        await copying.replace_link(target, put)
        if job.replaces_link and not options.exclusive
        else await put(target)
    )
    if options.is_move:
        # The store's reply would do for one file too, but a look at the copy then costs next to nothing.
        await copying.require_whole(source, target, copied._replace(target=None) if job.is_single else copied)
    return copied


def _run_elsewhere(
    locate: Locate, ends: list[tuple[str, str]], rest: tuple[Any, ...], options: CopyOptions
) -> Copied:
    """Runs in an executor's process, to which the roots of a job can travel only as URLs."""
    source, target = (Spot(locate(url), name) for url, name in ends)
    return wait(_run_job(*_located(locate, Job(source, target, *rest)), options, SILENT))


def _portable_url(location: Location) -> str:
    """Returns a URL that an executor's processes can use, although their working directory may differ."""
    return location.url if location.store.prefix else absolute(location.path)


def _run_on(
    executor: Executor,
    locate: Locate,
    copies: list[Copy],
    job_for: Callable[[Copy], Job],
    options: CopyOptions,
    progress: Progress,
) -> Outcomes:
    finished: queue.SimpleQueue[Future[Copied]] = queue.SimpleQueue()
    remaining, running = iter(copies), dict[Future[Copied], Copy]()
    try:
        while True:
            for copy in itertools.islice(remaining, TUNING.executor_tasks - len(running)):
                job = job_for(copy)
                ends = [(_portable_url(root), name) for root, name in (job.source, job.target)]
                running[future := executor.submit(_run_elsewhere, locate, ends, job[2:], options)] = copy
                future.add_done_callback(finished.put)
            if not running:
                return
            try:
                future = finished.get(timeout=TUNING.signal_seconds)
            except queue.Empty:  # Python can now run the handler of a signal that another thread has got.
                continue
            if isinstance(error := future.exception(), Exception):
                yield running.pop(future), error
            else:
                # The workers may be other processes, so a file's bytes are counted only when it is done.
                progress.advance(future.result().source.size or 0)
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()
        # Writes from other processes have not invalidated this process's caches.
        for root in {copy.root for copy in copies}:
            root.store.forget_tree(root.path)


@contextlib.contextmanager
def keeping_folder_modes(plan: Plan) -> Iterator[None]:
    """Gives the local folders that a move creates the permissions of their sources."""
    modes: dict[str, int] = {}
    for copy in (*plan.folders, *plan.copies) if plan.options.is_move else ():
        source, name = copy.source, copy.source.name
        if source.root.store.is_native and copy.root.store.is_native and (name or source.is_folder):
            old = as_directory(source.root.path)
            new = as_directory(copy.root.path) + copy.name.removesuffix(name)
            for folder in ("", *ancestors(name + ".")):
                if new + folder not in modes and not os.path.lexists(new + folder):
                    modes[new + folder] = stat.S_IMODE(os.stat(old + folder).st_mode)
    # The modes are set at the end, since a folder may be read-only. Until then a new tree is private.
    for path in modes:
        if parent_of(path[:-1]) not in modes:
            os.makedirs(path, 0o700, exist_ok=True)
    try:
        yield
    finally:
        for path in sorted(modes, reverse=True):
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                os.chmod(path, modes[path])
