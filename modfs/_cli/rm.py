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
from modfs._model.urls import as_directory, name_of
from modfs._store.store import Location


class _Doomed(NamedTuple):
    #: Files that the user wrote out, and files that a pattern has matched.
    named: list[str]
    matched: list[Location]
    #: Each directory has what the filters choose in it, or None if it goes whole.
    folders: list[tuple[Location, Plan | None]]


def _chosen_in(folder: Location, filter: Filter) -> Plan:
    """A folder goes only if all that is in it goes."""
    listed = tree_copy.plan(folder, follow_links=False)
    filter.check(listed.names(), folder)
    kept = Plan([], [name for name in listed.names() if not filter.chooses(name)]).directories()
    chosen = listed.chosen_by(filter)
    return Plan(chosen.files, [name for name in chosen.folders if name not in kept])


def _add(console: Console, source: sources.Source, filter: Filter, doomed: _Doomed) -> None:
    args, location = console.args, console.fs._engine.locate(source.url)
    is_plain = source.listed is None and not (args.recursive or args.dry_run or filter)
    if is_plain or location.store.is_link(location.path):
        if sources.is_chosen(source, filter, is_dir=False):
            doomed.named.append(source.url)  # A caller who may delete need not be allowed to look.
        return
    info = source.listed or location.stat(fresh=True)
    is_dir = tree.is_directory(location, info) if args.recursive and not source.listed else info.is_dir
    if not sources.is_chosen(source, filter, is_dir=is_dir):
        return
    if is_dir and not args.recursive:
        raise os_error(errno.EISDIR, source.url, "is a directory; use -r")
    if is_dir:
        if not filter:
            tree.require_removable(location)
        doomed.folders.append((location, _chosen_in(location, filter) if filter or args.dry_run else None))
    if not info.is_dir and not (is_dir and filter):  # An empty file may mark the directory of its name.
        doomed.matched.append(location)


def _choose(console: Console) -> _Doomed:
    """Looks at all the arguments before anything is deleted."""
    filter, doomed, names = sources.filter_of(console), _Doomed([], [], []), []
    for text in console.args.urls:
        try:
            found = sources.expand(console, text)
            names += [name_of(source.url) for source in found]
            for source in sources.outermost(found) if console.args.recursive else found:
                _add(console, source, filter, doomed)
        except FileNotFoundError as error:
            _raise_unless_forced(console, text, error)
    if not doomed.folders:
        filter.check(names)
    is_nothing = not (doomed.named or doomed.matched or any(any(plan or [1]) for _, plan in doomed.folders))
    if filter and is_nothing and not console.args.force:
        raise ValueError("the filters leave nothing to delete")
    return doomed


def _raise_unless_forced(console: Console, url: str, error: FileNotFoundError) -> None:
    """-f forgives a missing file. A missing bucket is more likely a mistake in the URL."""
    if not console.args.force or isinstance(error, MissingBucketError):
        raise error
    store, path, _ = console.fs._engine.locate(url)
    store.names.check_bucket(path)


def rm(console: Console) -> None:
    doomed, locate, is_real = _choose(console), console.fs._engine.locate, not console.args.dry_run
    for url in doomed.named:
        try:
            if is_real:
                console.fs.remove(url)
            console.report("delete", None, url)
        except IsADirectoryError:
            raise os_error(errno.EISDIR, url, "is a directory; use -r") from None
        except FileNotFoundError as error:
            _raise_unless_forced(console, url, error)
    for folder, chosen in doomed.folders:
        if chosen is None:
            tree.rmtree(locate, folder)
            console.report("delete", None, folder.url)
            continue
        if is_real:
            tree.delete_names(locate, folder, [name for name, _ in chosen.files], chosen.folders)
        for name in sorted(chosen.names()):
            console.report("delete", None, as_directory(folder.url) + name)
    for store in dict.fromkeys(location.store for location in doomed.matched):
        paths = [location.path for location in doomed.matched if location.store is store]
        if is_real:
            tree.delete_names(locate, Location(store, ""), paths, [])
        for path in paths:
            console.report("delete", None, store.prefix + path)


def mkdir(console: Console) -> None:
    for url in console.args.urls:
        (console.fs.makedirs if console.args.parents else console.fs.mkdir)(url)
        console.report("mkdir", None, url)


def rmdir(console: Console) -> None:
    for source in sources.expand_all(console, console.args.urls):
        console.fs.rmdir(source.url)
        console.report("rmdir", None, source.url)
