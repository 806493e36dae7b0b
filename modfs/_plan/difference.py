"""Makes the plan that would make one folder like another. This is ``sync``.

It lists both folders, and skips a file only on evidence that it is the same on both sides: a record from an
earlier run, equal checksums or equal bytes. It never asks which side is newer, since a source that was rolled
back is older than its target and still has to be copied.
"""

from __future__ import annotations

import errno
from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

from modfs._files.attributes import CopyOptions
from modfs._model.errors import os_error, tree_error
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import LOCAL_SCHEME, ancestors, as_directory
from modfs._plan.aliases import Aliases, folded
from modfs._plan.check import check
from modfs._plan.comparing import Side, have_same_bytes
from modfs._plan.execute import execute, steps
from modfs._plan.filters import Filter
from modfs._plan.names import Name
from modfs._plan.place import add_contents
from modfs._plan.select import Folders, Purpose, Wanted, deletable, listing, select
from modfs._plan.sync_records import Records
from modfs._plan.values import Copy, Form, Item, Plan, Spot, Step
from modfs._runtime import mapping
from modfs._runtime.tasks import wait
from modfs._store.store import Locate, Location, with_own_options


class SyncResult(NamedTuple):
    """The names that ``sync`` copied, deleted and skipped.

    Each list is sorted, and its names are relative to the source and target directories. The name of a
    deleted directory ends in a slash.
    """

    copied: list[str]
    deleted: list[str]
    skipped: list[str]


SyncResult.__module__ = "modfs"


def sync(
    locate: Locate,
    source: Name,
    target: Name,
    options: CopyOptions,
    filter: Filter,
    *,
    delete: bool,
    checksum: bool,
    dry_run: bool,
    progress: Progress = SILENT,
    executor: Executor | None = None,
    report: Callable[[Step], object] = id,
) -> SyncResult:
    (folder,) = select(locate, [source.as_folder()], Wanted(purpose=Purpose.COPY, folders=Folders.ENTER))
    difference = _Difference(locate, folder.top, target.location, options, filter, delete, checksum)
    checked = check(plan := difference.plan)

    def note(step: Step) -> None:
        difference.note(step)
        report(step)

    if dry_run:
        for step in steps(checked):
            report(step)
    else:
        try:
            execute(checked, progress=progress, executor=executor, report=note)
        finally:
            difference.records.save(is_partial=bool(filter))
    if difference.unreadable:
        raise tree_error(source.location.url, "read, and so deleted nothing:", difference.unreadable)
    return SyncResult(
        sorted(copy.name for copy in plan.copies),
        sorted(_as_stored(item) for item in plan.deletes),
        sorted(difference.skipped),
    )


def _as_stored(item: Item) -> str:
    """Returns the name of something in the target, where a link counts as a file."""
    return item.name[:-1] if item.form is Form.LINKED_FOLDER else item.name


class _Difference:
    def __init__(
        self, locate: Locate, source: Item, target: Location, options: CopyOptions, filter: Filter,
        delete: bool, checksum: bool,
    ) -> None:  # fmt: skip
        self._source, self._target, self._filter, self._checksum = source.location, target, filter, checksum
        self._aliases = Aliases(destroys=delete)
        self.records = Records(self._source, target)
        self._stamps: dict[str, str | None] = {}
        self.skipped: list[str] = []
        self.unreadable: dict[str, Exception] = {}
        self.plan = plan = Plan(locate, options, mirrored=[Copy(source, target, "")], replaces_links=True)
        # A mistake in the two names is refused before two trees are listed and compared in vain.
        check(plan)

        offered = listing(self._source, follows_links=True, filter=filter)
        is_there = wait(target.store.is_dir(as_directory(target.path)))
        listed = listing(target, follows_links=False, filter=filter) if is_there else []
        filter.check([item.name for item in offered + (listed if delete else [])], self._source, target)
        wanted = {item.name for item in offered if item.form is not Form.SCRAP}
        wanted.update([folder for name in wanted for folder in ancestors(name)])
        present = self._by_the_sources_names(listed, wanted)

        add_contents(plan, source, [item for item in offered if filter.chooses(item.name)], Spot(target, ""))
        self._leave_out_equal_files(present)
        if is_there:
            due = {copy.name for copy in plan.copies}
            plan.kept = [item for item in offered if item.form is Form.FILE and item.name not in due]
        self.unreadable = self._dangling_links(offered) if delete else {}
        if delete and not self.unreadable:
            # The folder's own key, whose name is empty, stays with the folder.
            spared = [item.name for name, item in present.items() if name in wanted or not name]
            plan.deletes = deletable(listed, filter, [*spared, *self._behind_links(offered, present)])
        # On a flat store, a folder that only its files imply disappears when they are deleted.
        deleted = {item.name for item in plan.deletes}
        staying = {name for name, item in present.items() if item.name not in deleted}
        staying.update([folder for name in staying for folder in ancestors(name)])
        if is_there and (staying or not deleted or not target.store.is_flat):
            staying.add("")
        plan.folders = [folder for folder in plan.folders if folder.name not in staying]

    def _by_the_sources_names(self, listed: list[Item], wanted: set[str]) -> dict[str, Item]:
        """Keys the target's items by name. A target that ignores case may spell a name otherwise."""
        present = {_as_stored(item): item for item in listed}
        strangers = {folded(name): name for name in present if name not in wanted}
        for name in sorted(wanted - present.keys()) if strangers else ():
            if (stored := strangers.get(folded(name))) is not None:
                ours, theirs = (Spot(self._target, each).location for each in (stored, name))
                if self._aliases.are_one(self._aliases.place(ours), self._aliases.place(theirs)):
                    present[name] = present.pop(strangers.pop(folded(name)))
        return present

    def _leave_out_equal_files(self, present: dict[str, Item]) -> None:
        plan, records = self.plan, self.records
        due: list[Copy] = []
        to_compare: list[tuple[Copy, Item, str | None]] = []
        for copy in plan.copies:
            source, there = copy.source, present.get(copy.name)
            is_alike = there is not None and source.size is not None and source.size == there.size
            if there is None or not is_alike or {source.form, there.form} != {Form.FILE} or _is_link(there):
                self._stamp_early(source)
                due.append(copy)
                continue
            stamps = [records.stamp(item.location, item.info) for item in (source, there)]
            if not source.size or (not self._checksum and records.keep(copy.name, *stamps)):
                self.skipped.append(copy.name)
            else:
                self._stamp_early(source)
                to_compare.append((copy, there, records.settled_stamp(there.location, there.info)))

        def side(item: Item) -> Side:
            return Side(with_own_options(plan.locate, item.location), item.info)

        pairs = ((side(copy.source), side(there), copy, stamp) for copy, there, stamp in to_compare)
        are_inline = all(
            copy.root.store.is_inline
            and copy.source.root.store.is_inline
            and (copy.source.size or 0) < TUNING.large_file_bytes
            for copy, _, _ in to_compare
        )
        for (_, _, copy, target_stamp), is_equal in mapping.as_completed(
            lambda pair: have_same_bytes(*pair[:2]), pairs, TUNING.requests_per_read, is_inline=are_inline
        ):
            if isinstance(is_equal, Exception):
                raise is_equal
            if is_equal:
                records.add(copy.name, self._stamp_of(copy.source), target_stamp)
                self.skipped.append(copy.name)
            else:
                due.append(copy)
        plan.copies = due

    def note(self, step: Step) -> None:
        """Records that a file that was copied is now the same on both sides.

        The target's stamp comes from the store's reply to the copy, because a later ``stat`` might show
        another writer's version.
        """
        if step.source and step.read and step.written and step.read.version == step.source.info.version:
            target_stamp = self.records.stamp(step.target, step.written)
            self.records.add(step.source.name, self._stamp_of(step.source), target_stamp)

    def _stamp_early(self, source: Item) -> None:
        """A stamp that rests on times must be taken before the file is read. One from a version can wait."""
        if source.root.store.connection.scheme == LOCAL_SCHEME or source.info.version is None:
            self._stamps[source.name] = self.records.settled_stamp(source.location, source.info)

    def _stamp_of(self, source: Item) -> str | None:
        if source.name in self._stamps:
            return self._stamps.pop(source.name)
        return self.records.stamp(source.location, source.info)

    def _dangling_links(self, offered: list[Item]) -> dict[str, Exception]:
        """Such a link could lead to a disk that is not mounted, whose copy must not be deleted."""
        found: dict[str, Exception] = {}
        for item in offered:
            if item.size is not None or item.is_folder or item.info.mtime is not None or not _is_link(item):
                continue
            if not (self._filter.excludes(item.name) or self._filter.excludes(item.name + "/")):
                found[item.location.url] = os_error(errno.ENOENT, item.location.url, "the link leads nowhere")
        return found

    def _behind_links(self, offered: list[Item], present: dict[str, Item]) -> list[str]:
        """Returns the names in the target that the source's links lead to or through, which must stay."""
        if self._source.server != self._target.server or not self._source.store.has("is_link"):
            return []
        root, found = self._aliases.end(self._target).real + "/", []
        for item in offered:
            for _, path in self._aliases.chain(item.location):
                if path.startswith(root):
                    name = path[len(root) :]
                    found += [present[each].name for each in (name, name + "/") if each in present]
        return found


def _is_link(item: Item) -> bool:
    return wait(item.root.store.is_link(item.location.path))
