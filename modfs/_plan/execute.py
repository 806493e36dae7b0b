"""The last step: carries out a checked plan, or says what that would do.

One file that fails does not stop the others, and a TreeError at the end names all that did. A delete cannot
be undone, so the deletes come last, and only if every copy has succeeded.
"""

from __future__ import annotations

import contextlib
import errno
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor

from modfs._model.errors import os_error, tree_error
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import ancestors, as_directory, redact
from modfs._plan import copying, deleting, transfers
from modfs._plan.aliases import Aliases, Place
from modfs._plan.check import CheckedPlan, check, why_unreadable
from modfs._plan.deleting import Failures
from modfs._plan.place import add_move_by_files
from modfs._plan.select import listing
from modfs._plan.transfers import Job
from modfs._plan.values import Copy, Form, Item, Plan, Spot, Step
from modfs._runtime import mapping
from modfs._runtime.tasks import wait
from modfs._store.listing import collect
from modfs._store.store import Location
from modfs._store.upload import put_marker


def execute(
    checked: CheckedPlan,
    *,
    progress: Progress = SILENT,
    executor: Executor | None = None,
    report: Callable[[Step], object] = id,
) -> None:
    """``report`` is called with each step once it is done, on the caller's thread."""
    if not isinstance(checked, CheckedPlan):
        raise TypeError("only a checked plan can be executed")
    _Execution(checked, progress, executor, report).run()


def steps(checked: CheckedPlan) -> Iterator[Step]:
    """Yields what ``execute`` would do, file by file."""
    plan = checked.plan
    action = "move" if plan.options.is_move else "copy"
    for copy in plan.skipped:
        yield Step("skip", copy.source, copy.target)
    for rename in plan.renames:
        items = listing(rename.source.location, follows_links=False)
        for item in sorted((each for each in items if each.form is not Form.FOLDER), key=_in_order) or [
            rename.source
        ]:
            yield Step(action, item, Spot(rename.target, item.name).location)
    for folder in plan.folders:
        yield Step("mkdir", None, folder.target.as_directory())
    for copy in sorted(plan.copies, key=lambda copy: _in_order(copy.source)):
        yield Step(action, copy.source, copy.target)
    if not plan.options.is_move:
        for item in sorted(plan.deletes, key=_in_order):
            yield Step("delete", None, item.location)
        for tree in plan.trees:
            for item in sorted(listing(tree, follows_links=False), key=_in_order):
                yield Step("delete", None, item.location)
        for folder_location in (*plan.trees, *plan.emptied):
            yield Step("delete", None, folder_location.as_directory())


def _in_order(item: Item) -> str:
    return item.name or item.root.path


class _Execution:
    def __init__(
        self,
        checked: CheckedPlan,
        progress: Progress,
        executor: Executor | None,
        report: Callable[[Step], object],
    ) -> None:
        self._checked, self._plan = checked, checked.plan
        self._progress, self._executor, self._report = progress, executor, report
        self._failures = Failures()
        #: These are the sources of a move that have been copied, each with the version that was read.
        self._copied: list[tuple[Item, str | None]] = []
        self._temporary = {spot: _temporary_name(spot) for spot in checked.target_folders.staged}

    def run(self) -> None:
        plan = self._plan
        for copy in plan.skipped:
            self._report(Step("skip", copy.source, copy.target))
        self._progress.expect(sum(copy.source.size or 0 for copy in plan.copies))
        try:
            with transfers.keeping_folder_modes(plan):
                self._make_folders()
                self._rename_folders()
                self._copy_files()
            self._raise_failures("move" if plan.options.is_move else "copy")
            self._delete()
            self._raise_failures("delete, after copying it," if plan.options.is_move else "delete")
            for spot in list(self._temporary):
                self._unstage(spot)
        finally:
            # The source still has what a failure has left under a temporary name.
            for spot, name in self._temporary.items():
                deleting.discard(plan.locate, Spot(spot.root, name).location)

    def _raise_failures(self, action: str) -> None:
        plan = self._plan
        if self._failures and plan.is_single:
            raise next(iter(self._failures.values()))
        if self._failures:
            roots = [copy.source.root for copy in (*plan.mirrored[:1], *plan.copies[:1])]
            roots += [*plan.trees, *plan.emptied, *(item.root for item in plan.deletes[:1])]
            raise tree_error(roots[0].url if roots else next(iter(self._failures)), action, self._failures)

    def _staged(self, root: Location, name: str) -> Spot:
        """Returns where a name is written for now."""
        for start in (*ancestors(name), name) if self._temporary else ():
            if (temporary := self._temporary.get(Spot(root, start))) is not None:
                return Spot(root, temporary + name[len(start) :])
        return Spot(root, name)

    def _make_folders(self) -> None:
        for spot, is_missing in self._checked.target_folders.is_missing.items():
            if is_missing:
                store, path, _ = self._staged(*spot).location
                wait(store.makedirs(path))
        flat = [folder.target.as_directory() for folder in self._plan.folders if folder.root.store.is_flat]
        for folder, error in mapping.as_completed(_mark, flat, TUNING.files_at_once) if flat else ():
            if error:
                self._failures[folder.url] = error

    def _rename_folders(self) -> None:
        plan = self._plan
        for rename in plan.renames:
            source, target = rename.source.location, rename.target
            if wait(copying.rename(source, target, rename.source.info, exclusive=plan.options.exclusive)):
                self._report(Step("move", rename.source, target))
                continue
            # Only now has the store declined, as between two mounts of one disk. The folder needs a plan of
            # its own.
            by_files = Plan(plan.locate, plan.options, mirrored=[rename], replaces_links=True)
            add_move_by_files(by_files, rename)
            execute(check(by_files), progress=self._progress, executor=self._executor, report=self._report)

    def _copy_files(self) -> None:
        lookalikes = self._checked.lookalikes
        self._transfer([copy for copy in self._plan.copies if not lookalikes or copy not in lookalikes])
        # A copy's lookalikes all came before it, so their number is the round in which it can go.
        rounds: dict[int, list[Copy]] = {}
        for copy, earlier in lookalikes.items():
            if not copy.source.is_folder:
                rounds.setdefault(len(earlier), []).append(copy)
        for _, copies in sorted(rounds.items()):
            self._transfer([copy for copy in copies if self._has_its_own_name(copy)])

    def _has_its_own_name(self, copy: Copy) -> bool:
        aliases = Aliases(destroys=False)

        def place(copy: Copy) -> Place:
            return aliases.place(self._staged(copy.root, copy.name).location)

        for other in self._checked.lookalikes[copy]:
            if aliases.are_one(place(other), place(copy)):
                reason = f"the target does not tell this name from {redact(other.target.url)!r}"
                self._failures[copy.source.location.url] = os_error(errno.EEXIST, copy.target.url, reason)
                return False
        return True

    def _job(self, copy: Copy) -> Job:
        plan, source = self._plan, copy.source
        return Job(
            Spot(source.root, source.name), self._staged(copy.root, copy.name), source.info,
            replaces_link=copy in self._checked.target_folders.replaced_links,
            is_single=plan.is_single,
            may_rename=plan.options.is_move and not source.name,
        )  # fmt: skip

    def _transfer(self, copies: list[Copy]) -> None:
        plan, readable = self._plan, []
        for copy in copies:
            if error := why_unreadable(copy.source, plan.options):
                self._failures[copy.source.location.url] = error
            else:
                readable.append(copy)
        # A store that is as fast as RAM, such as mem://, may exist in this process alone.
        stores = {root.store for copy in readable for root in (copy.root, copy.source.root)}
        is_portable = all(store.is_native or store.traits.cacheable for store in stores)
        executor = self._executor if is_portable and not plan.is_single else None
        outcomes = transfers.run(plan.locate, readable, self._job, plan.options, self._progress, executor)
        with contextlib.closing(outcomes):
            for copy, outcome in outcomes:
                if isinstance(outcome, FileExistsError) and plan.skips_existing:
                    self._report(Step("skip", copy.source, copy.target))
                elif isinstance(outcome, Exception):
                    self._failures[copy.source.location.url] = outcome
                else:
                    if plan.options.is_move and not outcome.was_renamed and not copy.source.is_behind_link:
                        self._copied.append((copy.source, outcome.source.version))
                    if self._progress.on_file:
                        self._progress.on_file(copy.source.location.describe(outcome.source))
                    action = "move" if plan.options.is_move else "copy"
                    self._report(Step(action, copy.source, copy.target, outcome.source, outcome.target))

    def _delete(self) -> None:
        plan, failures = self._plan, self._failures
        # The only files that a move deletes without a copy are empty markers, which must still be empty.
        markers = [item for item in plan.deletes if plan.options.is_move and item.form is Form.FILE]
        failures |= deleting.delete_versions(
            plan.locate, [*self._copied, *((m, m.info.version) for m in markers)]
        )
        if plan.is_single and plan.deletes:
            deleting.remove(plan.deletes[0].location)
        else:
            others = [item for item in plan.deletes if not (plan.options.is_move and item.form is Form.FILE)]
            deleting.delete_items(plan.locate, others, failures)
        for tree in plan.trees:
            deleting.delete_tree(plan.locate, tree, failures)
        for folder in self._checked.spared_folders:
            message = f"{redact(folder.url)!r} is not empty, and so is not deleted without recursive=True"
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        deleting.remove_folders(set(plan.emptied) - self._checked.spared_folders, failures)
        if not plan.options.is_move and self._report is not id:
            for location in (*(item.location for item in plan.deletes), *plan.trees, *plan.emptied):
                if location.url not in failures and not (failures and location.path.endswith("/")):
                    self._report(Step("delete", None, location))

    def _unstage(self, spot: Spot) -> None:
        old, new = (Spot(spot.root, name.removesuffix("/")) for name in (self._temporary[spot], spot.name))
        form = Form.FOLDER if spot.name.endswith("/") else Form.FILE
        move = Copy(Item.of(old.location, "", form, wait(old.location.stat(fresh=True))), *new)
        plan = Plan(self._plan.locate, copying.MOVE, replaces_links=True)
        (plan.renames if form is Form.FOLDER else plan.copies).append(move)
        execute(check(plan))
        del self._temporary[spot]


def _temporary_name(spot: Spot) -> str:
    name = copying.temporary_beside(spot.name)
    return as_directory(name) if spot.name.endswith("/") else name


async def _mark(folder: Location) -> None:
    """Writes a folder's marker on a flat store. One that is there is left alone, since it might hold data."""
    store, path, _ = folder
    with contextlib.suppress(PermissionError, FileNotFoundError):
        if any(not name for name, _ in (await collect(store.pages("list", path, limit=1), 1))[:1]):
            return
    if path:
        await put_marker(store, path)
