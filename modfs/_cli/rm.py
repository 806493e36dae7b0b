"""The commands ``rm``, ``mkdir`` and ``rmdir``."""

from __future__ import annotations

import errno
from typing import NamedTuple

from modfs._bulk import tree, tree_copy
from modfs._bulk.filters import Filter
from modfs._bulk.tree_copy import Plan
from modfs._cli import sources
from modfs._cli.console import Console
from modfs._model.errors import MissingBucketError, os_error
from modfs._model.urls import as_directory
from modfs._store.store import Location


class _Deletions(NamedTuple):
    #: These are all the links, and the files that the user named if no flag calls for a stat. They are
    #: deleted one by one, with no stat first.
    named: list[str]
    #: These files were found by a pattern or a stat, and are deleted in batches.
    matched: list[Location]
    #: Each directory is paired with what the filters choose in it, or with None if all of it is deleted.
    folders: list[tuple[Location, Plan | None]]


def _chosen_in(folder: Location, filter: Filter) -> Plan:
    """Returns what the filters choose in a folder. A subfolder is chosen only if everything in it is."""
    listed = tree_copy.plan(folder, follow_links=False)
    filter.check(listed.names(), folder)
    kept = Plan([], [name for name in listed.names() if not filter.chooses(name)]).directories()
    chosen = listed.chosen_by(filter)
    return Plan(chosen.files, [name for name in chosen.folders if name not in kept])


def _add(console: Console, source: sources.Source, filter: Filter, deletions: _Deletions) -> None:
    args, location = console.args, console.fs._engine.locate(source.url)
    is_alone = len(args.urls) == 1
    needs_no_stat = source.listed is None and not (args.recursive or args.dry_run or filter)
    if not needs_no_stat and source.url.endswith("/") and location.store.is_link(location.path):
        raise os_error(errno.ENOTDIR, source.url, "it is a symbolic link; leave the slash off to delete that")
    if needs_no_stat or location.store.is_link(location.path):
        if sources.is_chosen(source, filter, is_dir=False, is_alone=is_alone):
            # No stat is made, since a user may have permission to delete a file but not to stat it.
            deletions.named.append(source.url)
        return
    info = source.listed or location.stat(fresh=True)
    is_dir = tree.is_directory(location, info) if args.recursive and not source.listed else info.is_dir
    if not sources.is_chosen(source, filter, is_dir=is_dir, is_alone=is_alone):
        return
    if is_dir and not args.recursive:
        raise os_error(errno.EISDIR, source.url, "is a directory; use -r")
    if is_dir:
        if not filter:
            tree.require_removable(location)
        inner = sources.filter_inside(source, filter)
        deletions.folders.append((location, _chosen_in(location, inner) if filter or args.dry_run else None))
    # On a flat store, an empty file can mark a directory of the same name, so ``is_dir`` is true although
    # ``info`` is a file's. That marker is deleted too, unless a filter may keep part of the directory.
    if not info.is_dir and not (is_dir and filter):
        deletions.matched.append(location)


def _choose(console: Console) -> _Deletions:
    """Resolves and checks all the arguments before anything is deleted."""
    filter, deletions, all_found = sources.filter_of(console), _Deletions([], [], []), []
    for text in console.args.urls:
        try:
            found = sources.expand(console, text)
        except FileNotFoundError as error:
            _raise_unless_forced(console, text, error)
            continue
        all_found += found
        for source in sources.outermost(found) if console.args.recursive else found:
            try:
                _add(console, source, filter, deletions)
            except FileNotFoundError as error:
                _raise_unless_forced(console, source.url, error)
    if not deletions.folders or deletions.named or deletions.matched:
        sources.check_filter(console, filter, all_found)
    has_folder_work = any(plan is None or plan.files or plan.folders for _, plan in deletions.folders)
    is_nothing = not (deletions.named or deletions.matched or has_folder_work)
    if filter and is_nothing and not console.args.force:
        raise ValueError("the filters leave nothing to delete")
    return deletions


def _raise_unless_forced(console: Console, url: str, error: FileNotFoundError) -> None:
    """Ignores a missing file under -f. A missing bucket still raises, as it is probably a mistyped URL."""
    if not console.args.force or isinstance(error, MissingBucketError):
        raise error
    store, path, _ = console.fs._engine.locate(url)
    store.names.check_bucket(path)


def rm(console: Console) -> None:
    deletions = _choose(console)
    locate = console.fs._engine.locate
    is_real = not console.args.dry_run
    for url in deletions.named:
        try:
            if is_real:
                console.fs.remove(url)
            console.report("delete", None, url)
        except IsADirectoryError:
            raise os_error(errno.EISDIR, url, "is a directory; use -r") from None
        except FileNotFoundError as error:
            _raise_unless_forced(console, url, error)
    for folder, chosen in deletions.folders:
        if chosen is None:
            tree.rmtree(locate, folder)
            console.report("delete", None, folder.url)
            continue
        if is_real:
            tree.delete_names(locate, folder, [name for name, _ in chosen.files], chosen.folders)
        for name in sorted(chosen.names()):
            console.report("delete", None, as_directory(folder.url) + name)
    for store in dict.fromkeys(location.store for location in deletions.matched):
        paths = [location.path for location in deletions.matched if location.store is store]
        if is_real:
            tree.delete_names(locate, Location(store, ""), paths, [])
        for path in paths:
            console.report("delete", None, store.prefix + path)


def mkdir(console: Console) -> None:
    for url in console.args.urls:
        if console.args.parents:
            console.fs.makedirs(url)
        else:
            console.fs.mkdir(url)
        console.report("mkdir", None, url)


def rmdir(console: Console) -> None:
    for source in sources.expand_all(console, console.args.urls):
        console.fs.rmdir(source.url)
        console.report("rmdir", None, source.url)
