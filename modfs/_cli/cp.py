"""The commands ``cp`` and ``mv``, which choose their sources and targets in the same way.

Both first pair each source with its target and list the directories, so that a mistake in any argument is
found before anything has changed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import select
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

from modfs._bulk import tree, tree_copy, tree_move
from modfs._bulk.filters import Filter
from modfs._bulk.tree_copy import Plan
from modfs._cli import sources
from modfs._cli.console import Console, write_all
from modfs._files import copying
from modfs._files.attributes import CopyOptions, type_by_name
from modfs._files.writers import open_writer
from modfs._model.errors import TreeError, os_error, tree_error
from modfs._model.info import Info
from modfs._model.progress import Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import as_directory, is_plain_relative, name_of
from modfs._runtime import mapping, pool
from modfs._store.store import Location


class _Pair(NamedTuple):
    source: Location
    target: Location
    info: Info
    is_dir: bool
    #: This is the filter for the names inside a directory.
    filter: Filter


@contextlib.contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--dask needs Dask: install modfs with its 'dask' extra, modfs[dask]") from None
    with Client(address, set_as_default=False) as client:
        yield client.get_executor(pure=False)


def copy_options(console: Console, *, exclusive: bool = False) -> CopyOptions:
    args = console.args
    return CopyOptions(
        guesses_type=args.guess_type,
        exclusive=exclusive,
        content_type=args.content_type,
        metadata=dict(args.metadata) or None,
        properties=dict(args.property) or None,
        is_resumable=True,
    )


def _is_one_name(found: list[sources.Source]) -> bool:
    return len(found) == 1 and found[0].matched_name is None


def _pairs(
    console: Console, by_argument: list[list[sources.Source]], filter: Filter, *, is_move: bool
) -> list[_Pair]:
    """Pairs each source with its target, and checks all of them before anything is changed.

    If the target is a directory, each source goes into it under its own name.
    """
    args, locate = console.args, console.fs._engine.locate
    recursive = is_move or args.recursive
    found = [source for matches in by_argument for source in matches]
    is_folder = args.target.endswith("/") or not _is_one_name(found)
    with contextlib.suppress(PermissionError):
        is_folder = is_folder or console.fs.isdir(args.target)
    outermost = [source for matches in by_argument for source in sources.outermost(matches)]
    pairs = []
    for source in outermost if recursive else found:
        location = locate(source.url).at_version(args.version_id)
        info = source.listed or _stat_unless_dangling(location)
        is_dir = tree.is_directory(location, info) if recursive and not source.listed else info.is_dir
        # mv moves a symbolic link itself, even if the link points to a directory.
        if is_move and location.store.is_link(location.path):
            is_dir = False
        if not sources.is_chosen(source, filter, is_dir=is_dir, is_alone=len(found) == 1):
            continue
        if is_dir and not recursive:
            raise os_error(errno.EISDIR, source.url, "is a directory; use -r")
        name = name_of(source.url)
        if source.matched_name and not is_plain_relative(name):
            raise os_error(errno.EINVAL, source.url, "its name cannot be that of a file in a folder")
        target = (
            as_directory(args.target) + ("" if name in (".", "..") else name) if is_folder else args.target
        )
        pairs.append(_Pair(location, locate(target), info, is_dir, sources.filter_inside(source, filter)))
        if not is_dir:
            copying.refuse_self_copy(location, locate(target))
    if len({pair.target.url for pair in pairs}) < len(pairs):
        raise ValueError("two sources have the same name, so one would replace the other")
    return pairs


def _stat_unless_dangling(location: Location) -> Info:
    """Returns an empty Info for a dangling link instead of raising, since mv can move such a link."""
    try:
        return location.stat(fresh=True)
    except FileNotFoundError:
        if not location.store.is_link(location.path):
            raise
        return Info()


def _chosen_in(pair: _Pair) -> Plan:
    """Lists a directory, without the names that the filters reject."""
    tree_copy.check_copy(pair.source, pair.target, CopyOptions())
    listed = tree_copy.plan(pair.source)
    pair.filter.check(listed.names(), pair.source)
    return listed.chosen_by(pair.filter)


def _without_present(console: Console, pair: _Pair, chosen: Plan) -> Plan:
    """Leaves out the files that the target has, for -n."""
    if not pair.target.store.names.is_dir(as_directory(pair.target.path)):
        return chosen
    return _skipping(console, pair, chosen, set(tree_copy.plan(pair.target).names()))


def _skipping(console: Console, pair: _Pair, chosen: Plan, present: set[str]) -> Plan:
    """Reports the files whose names are in ``present`` as skipped, and returns the plan without them."""
    for name in sorted(present.intersection(name for name, _ in chosen.files)):
        console.report("skip", as_directory(pair.source.url) + name, as_directory(pair.target.url) + name)
    return Plan([(name, info) for name, info in chosen.files if name not in present], chosen.folders)


def _plan(console: Console, action: str, pair: _Pair) -> Plan | None:
    """Checks a directory's transfer, and returns the files and folders to copy or move.

    It returns None for a directory that moves whole. That needs no listing, as some stores can rename it.
    """
    merges = console.args.no_clobber and pair.target.store.names.is_dir(as_directory(pair.target.path))
    if action == "copy" or pair.filter or merges:
        return _chosen_in(pair)
    tree.require_removable(pair.source)
    tree_copy.check_copy(pair.source, pair.target, CopyOptions())
    tree_move.require_empty(pair.target)
    return _chosen_in(pair) if console.args.dry_run else None


def _report_files(console: Console, action: str, pair: _Pair, chosen: Plan) -> None:
    for name in sorted(name for name, _ in chosen.files):
        console.report(action, as_directory(pair.source.url) + name, as_directory(pair.target.url) + name)


def _each_file(
    console: Console, action: str, pairs: list[_Pair], options: CopyOptions, *, may_skip: bool
) -> None:
    """Copies or moves single files, many at a time. One that fails does not stop the others.

    ``may_skip`` is False if the user named just one source, so ``pairs`` has at most one item. Its error is
    then raised as it is, and under -n an existing target is an error instead of being skipped.
    """
    if not pairs:
        return
    locate, failures = console.fs._engine.locate, tree.Failures()

    def transfer(pair: _Pair, progress: Progress) -> None:
        if options.exclusive and console.args.dry_run and pair.target.store.names.is_file(pair.target.path):
            raise os_error(errno.EEXIST, pair.target.url)
        if console.args.dry_run:
            return
        if action == "move":
            tree_move.rename(locate, pair.source, pair.target, options, Progress(on_bytes=progress.on_bytes))
        else:
            copying.copy(pair.source, pair.target, options, progress)

    with console.progress(sum(pair.info.size or 0 for pair in pairs)) as progress:
        if not may_skip:
            transfer(pairs[0], progress)
            console.report(action, pairs[0].source.url, pairs[0].target.url)
            return
        is_large = max(pair.info.size or 0 for pair in pairs) >= TUNING.large_file_bytes
        limit = TUNING.large_files_at_once if is_large else TUNING.files_at_once
        lane = pool.lane_of(pairs[0].source.url, pairs[0].target.url)
        for pair, done in mapping.as_completed(
            lambda pair: transfer(pair, progress), pairs, limit, lane=lane
        ):
            if options.exclusive and isinstance(done.error, FileExistsError):
                console.report("skip", pair.source.url, pair.target.url)
            elif isinstance(done.error, Exception):
                failures[pair.source.url] = done.error
            else:
                console.report(action, pair.source.url, pair.target.url)
    if failures:
        raise tree_error(console.args.target, action, failures)


def _refuse_replacing_a_source(files: list[_Pair], folders: list[tuple[_Pair, Plan | None]]) -> None:
    """Raises if one file would land on another that is still to be copied or moved."""
    groups = [(pair, [""]) for pair in files]
    groups += [(pair, ["/" + name for name, _ in chosen.files]) for pair, chosen in folders if chosen]
    if len(groups) < 2:  # A single source is checked against its own target elsewhere.
        return

    def places(location: Location, names: list[str]) -> list[tuple[object, str]]:
        root = location.store.real_path(location.path).removesuffix("/")
        return [(location.store.identity, root + name) for name in names]

    taken = {place for pair, names in groups for place in places(pair.source, names)}
    for pair, names in groups:
        for name, place in zip(names, places(pair.target, names), strict=True):
            if place in taken:
                url = pair.target.url.removesuffix("/") + name
                raise os_error(errno.EINVAL, url, "it is one of the sources, and another would replace it")


def _transfer(console: Console, action: str, options: CopyOptions) -> None:
    filter = sources.filter_of(console)
    by_argument = [sources.expand(console, text) for text in console.args.sources]
    found = [source for matches in by_argument for source in matches]
    pairs = _pairs(console, by_argument, filter, is_move=action == "move")
    files = [pair for pair in pairs if not pair.is_dir]
    folders = [(pair, _plan(console, action, pair)) for pair in pairs if pair.is_dir]
    if files or not folders:
        sources.check_filter(console, filter, found)
    if filter:
        folders = [(pair, chosen) for pair, chosen in folders if chosen and chosen.names()]
    if not files and not folders:
        raise ValueError(f"the filters leave nothing to {action}")
    if not options.exclusive:
        _refuse_replacing_a_source(files, folders)
    is_into_folder = console.args.target.endswith("/") or not _is_one_name(found)
    if is_into_folder and not console.args.dry_run and pairs[0].target.store.driver.has("mkdir"):
        console.fs.makedirs(console.args.target)
    # A symbolic link has to move before the file that it points to. Directories may hold such links, so the
    # order is links, then directories, then the other files.
    links = [pair for pair in files if action == "move" and pair.source.store.is_link(pair.source.path)]
    _each_file(console, action, links, options, may_skip=not _is_one_name(found))
    _each_folder(console, action, folders, options)
    linked = {pair.source for pair in links}
    others = [pair for pair in files if pair.source not in linked]
    _each_file(console, action, others, options, may_skip=not _is_one_name(found))


def _each_folder(
    console: Console, action: str, folders: list[tuple[_Pair, Plan | None]], options: CopyOptions
) -> None:
    for pair, chosen in folders:
        if chosen is not None and options.exclusive:
            chosen = _without_present(console, pair, chosen)
        if not console.args.dry_run and action == "move":
            _move_folder(console, pair, chosen, options)
        elif not console.args.dry_run:
            assert chosen is not None
            chosen = _copy_folder(console, pair, chosen, options)
        if chosen is not None and (console.args.dry_run or console.args.verbose):
            _report_files(console, action, pair, chosen)
        else:
            console.report(action, pair.source.url, pair.target.url)


def _copy_folder(console: Console, pair: _Pair, chosen: Plan, options: CopyOptions) -> Plan:
    """Returns the part of ``chosen`` that was copied."""
    locate = console.fs._engine.locate
    with executor_at(console.args.dask) as executor, console.progress(chosen.size()) as progress:
        try:
            tree_copy.copy_plan(
                locate, pair.source, pair.target, chosen, options, progress=progress, executor=executor
            )
        except TreeError as error:
            # With -n, a file that has appeared since the listing is skipped like those that were in it.
            is_skipped = [isinstance(failure, FileExistsError) for failure in error.failures.values()]
            if not (options.exclusive and all(is_skipped)):
                raise
            folder = as_directory(pair.source.url)
            return _skipping(console, pair, chosen, {url.removeprefix(folder) for url in error.failures})
    return chosen


def _move_folder(console: Console, pair: _Pair, chosen: Plan | None, options: CopyOptions) -> None:
    locate = console.fs._engine.locate
    with console.progress(None) as progress:
        if chosen is None:
            tree_move.rename_recursively(locate, pair.source, pair.target, options, progress)
            return
        # Files that are reached through a link are copied but not deleted. The source's folders also stay.
        real_names = (
            set(tree_copy.plan(pair.source, follow_links=False).names())
            if pair.source.store.driver.has("is_link")
            else None
        )
        deleted = Plan([entry for entry in chosen.files if real_names is None or entry[0] in real_names], [])
        moved = dataclasses.replace(options, is_move=True)
        tree_move.move_plan(locate, pair.source, pair.target, chosen, deleted, moved, progress)


def _pipe(console: Console, source: str, options: CopyOptions) -> None:
    fs, version_id, target = console.fs, console.args.version_id, console.args.target
    with contextlib.ExitStack() as stack:
        reader, writer = sys.stdin.buffer, sys.stdout.buffer
        if source != "-":
            reader = stack.enter_context(fs.open(source, "rb", version_id=version_id))
        if target != "-":
            location = fs._engine.locate(target)
            request = dataclasses.replace(options, is_resumable=False)
            if options.guesses_type and not options.content_type and location.store.traits.attributes:
                request = dataclasses.replace(request, content_type=type_by_name(target))
            mode = "x" if options.exclusive else "w"
            writer = stack.enter_context(open_writer(location, mode, -1, None, None, request))
        progress = stack.enter_context(console.progress(None, is_wanted=not writer.isatty()))
        while (piece := reader.read(TUNING.piece_bytes)) != b"":
            if piece is None:  # Standard input may be non-blocking, and None then means "nothing yet".
                select.select([reader], [], [])
                continue
            write_all(writer, piece)
            progress.advance(len(piece))


def _check_pipe(console: Console, options: CopyOptions) -> None:
    args = console.args
    if args.include or args.exclude or args.dry_run:
        raise ValueError("a pipe takes no filters, and has no dry run")
    if args.target == "-" and (options.content_type or options.metadata or options.properties):
        raise ValueError("standard output takes no content type, metadata or properties")
    if "-" in args.sources and args.version_id:
        raise ValueError("standard input has no versions")
    if args.target != "-":
        is_folder = len(args.sources) > 1 or args.target.endswith("/")
        with contextlib.suppress(PermissionError):
            is_folder = is_folder or console.fs.isdir(args.target)
        if is_folder:
            raise ValueError("standard input has no name, so the target must be a file")


def cp(console: Console) -> None:
    args = console.args
    options = copy_options(console, exclusive=args.no_clobber)
    if args.version_id and args.recursive:
        raise ValueError("a version is one file's, so --version-id does not go with -r")
    if "-" in (*args.sources, args.target):
        _check_pipe(console, options)
        for source in sources.expand_all(console, args.sources):
            _pipe(console, source.url, options)
    else:
        _transfer(console, "copy", options)


def mv(console: Console) -> None:
    if "-" in (*console.args.sources, console.args.target):
        raise ValueError("mv takes no pipe; use cp")
    options = CopyOptions(exclusive=console.args.no_clobber, is_resumable=True)
    _transfer(console, "move", options)
