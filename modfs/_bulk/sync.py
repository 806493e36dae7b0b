"""Makes one tree like another, copying only what differs.

It lists both trees, and skips a file only on evidence that it is the same on both sides: a record from an
earlier run, equal checksums or equal bytes. It never asks which side is newer, since a source that was rolled
back is older than its target and still has to be copied. It deletes last, and only if the whole source could
be read and every copy has succeeded.
"""

from __future__ import annotations

import dataclasses
import errno
import os
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import NamedTuple

from modfs._bulk import tree, tree_copy, tree_move
from modfs._bulk.comparing import Side, have_same_bytes
from modfs._bulk.filters import Filter
from modfs._bulk.sync_records import Records
from modfs._bulk.tree import Failures
from modfs._bulk.tree_copy import Plan
from modfs._files import moving
from modfs._files.attributes import CopyOptions
from modfs._files.copying import Copied
from modfs._model.errors import os_error, tree_error
from modfs._model.info import Info
from modfs._model.progress import Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import LOCAL_SCHEME, as_directory
from modfs._runtime import mapping, pool
from modfs._store.driver import Entry
from modfs._store.store import Locate, Location


class SyncResult(NamedTuple):
    """The names that ``sync`` copied, deleted and skipped.

    Each list is sorted, and its names are relative to the source and target directories. The name of a
    deleted directory ends in a slash.
    """

    copied: list[str]
    deleted: list[str]
    skipped: list[str]


SyncResult.__module__ = "modfs"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    delete: bool
    checksum: bool
    filter: Filter
    dry_run: bool
    copying: CopyOptions
    executor: Executor | None
    progress: Progress


class _Evidence:
    """Finds out which files are due to be copied, and keeps the records for the next run."""

    def __init__(self, locate: Locate, source: Location, target: Location, options: Options) -> None:
        self._locate, self._options = locate, options
        self._sources, self._targets = as_directory(source.url), as_directory(target.url)
        self.records = Records(source, target)
        self._source_stamps: dict[str, tuple[Info, str | None]] = {}

    def due(self, files: list[Entry], present: dict[str, Info]) -> list[Entry]:
        """Returns the files to copy. Files of equal size that have no record are compared first."""
        due: list[Entry] = []
        to_compare: list[tuple[str, Side, Side, str | None]] = []
        for name, info in files:
            source = Side(self._locate(self._sources + name), info)
            source_stamp = self.records.stamp(*source)
            self._source_stamps[name] = info, source_stamp
            is_chosen = self._options.filter.chooses(name)
            target = Side(self._locate(self._targets + name), present.get(name, Info()))
            store, path, _ = target.location
            if info.size is None or info.size != target.info.size or store.is_link(path):
                if is_chosen:
                    due.append((name, info))
                continue
            target_stamp = self.records.stamp(*target)
            is_recorded = self.records.has(name, source_stamp, target_stamp)
            if is_recorded and not (is_chosen and self._options.checksum):
                self.records.add(name, source_stamp, target_stamp)
            elif is_chosen and info.size:
                to_compare.append((name, source, target, target_stamp))
        self.records.wait_for_next_tick()
        answers = mapping.in_order(
            lambda pair: have_same_bytes(*pair[1:3]),
            to_compare,
            TUNING.requests_per_read,
            lane=pool.lane_of(self._sources, self._targets),
        )
        for (name, source, _, target_stamp), is_same in zip(to_compare, answers, strict=True):
            if is_same:
                self.records.add(name, self._source_stamps[name][1], target_stamp)
            else:
                due.append((name, source.info))
        return due

    def note_copy(self, name: str, copied: Copied) -> None:
        """Records that a file is now the same on both sides.

        The target's stamp comes from the store's reply to the copy, because a later ``stat`` might show
        another writer's version.
        """
        listed, source_stamp = self._source_stamps[name]
        if copied.target is not None and copied.source.version == listed.version:
            target_stamp = self.records.stamp(self._locate(self._targets + name), copied.target)
            self.records.add(name, source_stamp, target_stamp)


def _unreadable(source: Location, listed: Plan, filter: Filter) -> Failures:
    """Returns an error for each dangling link in the source.

    Such a link could lead to a folder on a disk that is not mounted. The target's copy of that folder must
    not be deleted.
    """
    failures = Failures()
    for name, info in listed.files:
        is_excluded = filter.excludes(name) or filter.excludes(name + "/")
        is_unknown = info.size is None and info.mtime is None
        if is_unknown and not is_excluded and source.store.is_link(as_directory(source.path) + name):
            url = as_directory(source.url) + name
            failures[url] = os_error(errno.ENOENT, url, "the link leads nowhere, so nothing was deleted")
    return failures


def _behind_links(wanted: Plan, source: Location, target: Location) -> dict[str, str]:
    """Finds the names in the target that the source's links lead to or through.

    Replacing or deleting one of them would damage the source. Each is mapped to a source name that needs it.
    """
    if source.server != target.server or not source.store.driver.has("is_link"):
        return {}
    root, needed = as_directory(target.store.real_path(target.path)), dict[str, str]()
    for name in wanted.names():
        path, steps = as_directory(source.path) + name.rstrip("/"), list[str]()
        # Linux follows at most 40 links, and the same limit ends a loop of links here.
        while source.store.connection.scheme == LOCAL_SCHEME and os.path.islink(path) and len(steps) < 40:
            folder, last = os.path.split(os.path.join(os.path.dirname(path), os.readlink(path)))
            steps.append(path := os.path.join(os.path.realpath(folder), last))
        slash = "/" if name.endswith("/") else ""
        for step in (*steps, source.store.real_path(path) + slash):
            if step.startswith(root):
                in_target = step[len(root) :]
                # Several source names may lead to one target name. ``sync`` refuses to replace that target
                # only if ``needed`` maps it to a name other than its own, so such an entry must be kept.
                if needed.get(in_target, in_target) == in_target:
                    needed[in_target] = name
    return needed


def sync(locate: Locate, source: Location, target: Location, options: Options) -> SyncResult:
    tree_copy.check_copy(source, target, options.copying)
    if options.delete and tree_copy.is_inside(source, target):
        raise os_error(errno.EINVAL, target.url, "deleting would delete the source, which lies inside it")
    listed = tree_copy.plan(source)
    inner, outer = as_directory(source.path), as_directory(target.path)
    if options.delete and inner.startswith(outer) and inner != outer:
        # If the two host names lead to one server, the source lies inside the target and would be deleted.
        for name, info in listed.files[:1]:
            path = inner + name
            tree_move.refuse_host_alias(source._replace(path=path), target._replace(path=path), info)
    is_there = target.store.names.is_dir(as_directory(target.path))
    present = tree_copy.plan(target, follow_links=False) if is_there else Plan([], [])
    options.filter.check(listed.names() + (present.names() if options.delete else []), source, target)

    evidence = _Evidence(locate, source, target, options)
    due = evidence.due(listed.files, dict(present.files))
    copied = {name for name, _ in due}
    needed = _behind_links(listed, source, target) if is_there else {}
    for name in sorted(copied):
        if needed.get(name, name) != name:
            reason = f"the source's {needed[name]!r} is a link to it, so replacing it would lose that file"
            raise os_error(errno.EINVAL, as_directory(target.url) + name, reason)
    unreadable = _unreadable(source, listed, options.filter) if options.delete else {}
    to_delete = (
        _names_to_delete(listed, present, needed, options.filter) if options.delete and not unreadable else []
    )

    wanted = listed.chosen_by(options.filter)
    if not options.dry_run:
        # On a flat store, a folder that only its files imply disappears when they are deleted.
        deleted = set(to_delete)
        staying = Plan([entry for entry in present.files if entry[0] not in deleted], present.folders)
        missing = Plan(due, sorted(set(wanted.folders) - staying.directories()))
        options.progress.expect(missing.size())
        try:
            _apply(locate, source, target, missing, to_delete, options, evidence, is_new=not is_there)
        finally:
            evidence.records.save()
    if unreadable:
        raise tree_error(source.url, "read", unreadable)
    return SyncResult(
        sorted(copied), to_delete, sorted(name for name, _ in wanted.files if name not in copied)
    )


def _names_to_delete(listed: Plan, present: Plan, needed: Iterable[str], filter: Filter) -> list[str]:
    """Returns the names in the target that are to be deleted. A folder stays if anything in it does."""
    spared = [name for name in present.names() if not filter.chooses(name)]
    kept = (
        {name for name, _ in listed.files} | listed.directories() | Plan([], [*needed, *spared]).directories()
    )
    return sorted(name for name in present.names() if name not in kept)


def _apply(
    locate: Locate,
    source: Location,
    target: Location,
    missing: Plan,
    to_delete: list[str],
    options: Options,
    evidence: _Evidence,
    is_new: bool,
) -> None:
    """Copies what is missing, and deletes only when every copy has succeeded.

    With real directories, a new file may need the name of a folder that is to be deleted, or the reverse. It
    is then copied to a temporary name beside it, and renamed after the deletion.
    """
    root = target._replace(path=as_directory(target.path))
    staged: dict[str, str] = {}
    if not target.store.is_flat:
        arriving = {name for name, _ in missing.files} | missing.directories()
        for name in to_delete:
            if (clashing := name.removesuffix("/") if name.endswith("/") else name + "/") in arriving:
                temporary = moving.temporary_beside(root._replace(path=name)).path
                staged[clashing] = temporary + "/" if clashing.endswith("/") else temporary

    def place_of(name: str) -> str:
        clashing = next(
            (
                clashing
                for clashing in staged
                if name == clashing or (clashing[-1] == "/" and name.startswith(clashing))
            ),
            None,
        )
        return name if clashing is None else staged[clashing] + name[len(clashing) :]

    try:
        if any(missing) or is_new:
            tree_copy.copy_plan(
                locate, source, target, missing, options.copying, on_copied=evidence.note_copy,
                progress=options.progress, executor=options.executor, renamed=place_of, replaces_links=True,
            )  # fmt: skip
        files = [name for name in to_delete if not name.endswith("/")]
        tree.delete_names(locate, target, files, [name for name in to_delete if name.endswith("/")])
        for name in list(staged):
            old, new = (
                root._replace(path=(root.path + each).removesuffix("/")) for each in (staged[name], name)
            )
            tree_move.rename(locate, old, new, CopyOptions())
            del staged[name]
    finally:
        # Copies that a failure left under temporary names are safe to delete, since the source still has
        # them.
        for name in staged.values():
            leftover = root._replace(path=root.path + name)
            if leftover.store.names.is_dir(leftover.path):
                tree.rmtree(locate, leftover)
            elif leftover.store.names.is_file(leftover.path):
                moving.remove(leftover)
