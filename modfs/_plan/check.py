"""The third step: refuses a plan that could lose or misplace data. It looks, and changes nothing.

Each rule is one function, and ``check`` lists them. A file that merely cannot be read, such as a socket, does
not stop a copy of the others. It is reported when the plan is executed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from modfs._bulk.tree import has_directory_beside
from modfs._files.attributes import CopyOptions
from modfs._files.write_checks import check_request
from modfs._model.errors import ABSENT, os_error, tree_error
from modfs._model.info import MARKER_WITH_DATA
from modfs._model.urls import ancestors, as_directory, base_name, parent_of, redact
from modfs._plan.aliases import Aliases, Index, Place, folded
from modfs._plan.target_folders import TargetFolders
from modfs._plan.values import Copy, Form, Item, Plan
from modfs._runtime.tasks import flatten, wait
from modfs._store.store import Location


@dataclass(frozen=True)
class CheckedPlan:
    """A plan that has passed ``check``, which alone makes one, with what the check has found out."""

    plan: Plan
    target_folders: TargetFolders
    #: The target of each of these copies differs from those of earlier ones only in case or Unicode form.
    #: Whether the store can tell them apart shows only once the earlier ones exist.
    lookalikes: dict[Copy, Sequence[Copy]]
    #: These folders were to be removed, and stay because they will not be empty.
    spared_folders: set[Location]


def check(plan: Plan) -> CheckedPlan:
    aliases = Aliases(destroys=plan.options.is_move or bool(plan.deletes))
    _stores_can_do_it(plan)
    _removed_folders_may_go(plan)
    _no_folder_goes_into_itself(plan, aliases)
    _moves_take_everything(plan)
    _moved_folders_replace_nothing(plan)
    _named_targets_have_the_right_kind(plan)
    target_folders = _targets_stay_inside(plan)
    targets = Index[Copy](aliases, functools.partial(_target_place, aliases, target_folders))
    lookalikes = _no_two_share_a_target(plan, targets)
    _no_file_takes_a_folders_name(plan, targets)
    _no_source_is_harmed(plan, aliases, targets, target_folders)
    _moved_names_are_apart(plan, aliases, targets)
    _the_way_to_each_name_stays(plan, aliases, targets)
    return CheckedPlan(plan, target_folders, lookalikes, _emptied_folders_will_be_empty(plan))


def why_unreadable(item: Item, options: CopyOptions) -> OSError | None:
    """Returns the error for an item that no copy can read, if the listing has shown that."""
    location = item.location
    if item.form is Form.DATA_IN_MARKER:
        return os_error(
            errno.EINVAL, location.url, "a key that ends in a slash holds data, which a copy would lose"
        )
    if item.size is None and location.store.is_native:
        # A move can take a link by itself as it is, and a copy can read a pipe that the user has named.
        if item.info.mtime is None and (item.name or not options.is_move):
            return os_error(errno.ENOENT, location.url, "the link leads nowhere")
        if item.name:
            return os_error(errno.EINVAL, location.url, "it is a pipe, a socket or a device")
    return None


def _stores_can_do_it(plan: Plan) -> None:
    arriving = itertools.chain(plan.renames, plan.folders, plan.copies)
    for root, is_file in {(copy.root, not copy.name and not copy.source.is_folder) for copy in arriving}:
        if is_file:
            check_request(root, plan.options)
        else:
            # ``check_request`` needs a file's path, so we make one up. Nothing is written to it.
            options = plan.options if plan.copies else dataclasses.replace(plan.options, exclusive=False)
            check_request(root._replace(path=as_directory(root.path) + "file"), options)
    leaving = [copy.source.root for copy in (*plan.renames, *plan.copies)] if plan.options.is_move else []
    for root in {*leaving, *plan.trees, *plan.emptied, *(item.root for item in plan.deletes)}:
        root.store.require("delete", root.path)
        if root.version_id:
            raise os_error(errno.ENOTSUP, root.url, "modfs cannot delete or move one version of a file")


def _removed_folders_may_go(plan: Plan) -> None:
    moved = plan.emptied if plan.options.is_move else []
    whole = [*plan.trees, *moved, *(rename.source.location for rename in plan.renames)]
    for store, path, _ in (*whole, *plan.emptied):
        if not store.is_flat and base_name(path.rstrip("/")) in (".", ".."):
            reason = "a directory cannot be removed by the name '.' or '..'"
            raise os_error(errno.EINVAL, store.prefix + path, reason)
    for folder in whole:
        if wait(folder.store.is_protected(folder.path)):
            reason = (
                "modfs never empties a bucket or a root by its name; delete what is in it, and then use rmdir"
            )
            raise os_error(errno.EPERM, folder.url, reason)


def _is_respelling(copy: Copy, plan: Plan) -> bool:
    """Says whether a local move changes only the case of a name, which the system does right on any disk."""
    source, target = copy.source.location, copy.target
    old, new = source.path.rstrip("/"), target.path.rstrip("/")
    is_local_move = plan.options.is_move and source.store.is_native and source.server == target.server
    is_alone = len(plan.copies) + len(plan.renames) == 1 and not copy.source.name
    return (
        is_local_move
        and is_alone
        and old != new
        and folded(old) == folded(new)
        and parent_of(old) == parent_of(new)
    )


def _no_folder_goes_into_itself(plan: Plan, aliases: Aliases) -> None:
    for whole in plan.mirrored:
        source, target = whole.source.location, whole.target
        if not source.surely_shares_store_with(target) or _is_respelling(whole, plan):
            continue
        old, new = aliases.end(source), aliases.end(target)
        if aliases.is_inside(new, old):
            raise os_error(errno.EINVAL, whole.target.url, "cannot copy or move a directory into itself")
        if plan.deletes and not plan.options.is_move and aliases.is_inside(old, new):
            raise os_error(
                errno.EINVAL, whole.target.url, "deleting would delete the source, which lies inside it"
            )


def _are_hard_links(source: Location, target: Location) -> bool:
    """The system's rename does nothing for two names of one file, and reports success."""
    with contextlib.suppress(OSError):
        if source.store.is_native and target.store.is_native:
            return os.path.samestat(os.lstat(source.path), os.lstat(target.path))
    return False


def _moves_take_everything(plan: Plan) -> None:
    for copy in plan.copies if plan.options.is_move else ():
        if error := why_unreadable(copy.source, plan.options):
            raise error
        source = copy.source.location
        if not copy.source.name and _are_hard_links(source, copy.target) and not _is_respelling(copy, plan):
            raise os_error(
                errno.EINVAL, copy.target.url, f"it is a hard link to {source.url!r}, and so this same file"
            )
        if not copy.source.name and source.server != copy.target.server:
            # A link moves as a link only within its store. Elsewhere it becomes the file that it leads to.
            if copy.source.info.is_dir:
                raise os_error(errno.ENOTDIR, source.url, "it is a symbolic link to a directory")
            if copy.source.size is None and wait(source.store.is_link(source.path)):
                raise os_error(errno.ENOENT, source.url, "the link leads nowhere")


def _moved_folders_replace_nothing(plan: Plan) -> None:
    """A folder that moves whole may replace only an empty one, as with the system's rename."""
    whole = {*plan.emptied, *(rename.source.location for rename in plan.renames)}
    for move in plan.mirrored:
        if plan.merges or move.source.location not in whole or _is_respelling(move, plan):
            continue
        store, path, _ = target = move.target
        if wait(store.is_link(path)):
            raise os_error(errno.ENOTDIR, target.url, "it is a symbolic link")
        with contextlib.suppress(FileNotFoundError):
            is_dir = wait(target.stat(fresh=True)).is_dir
            # A plugin's rename may ignore the request not to overwrite, so that is refused here too.
            if plan.options.exclusive and not plan.skips_existing:
                raise os_error(errno.EEXIST, target.url)
            if not is_dir:
                raise os_error(errno.ENOTDIR, target.url)
            if next(flatten(store.children(path)), None):
                raise os_error(errno.ENOTEMPTY, target.url)


def _named_targets_have_the_right_kind(plan: Plan) -> None:
    """A flat store would let a file and a folder share a name, which is surely a mistake."""
    with contextlib.suppress(PermissionError):
        if plan.is_single and plan.copies:
            target = plan.copies[0].target
            if target.store.is_flat and target != plan.no_folder and wait(target.store.is_dir(target.path)):
                raise os_error(errno.EISDIR, target.url)
        for whole in plan.mirrored:
            target = whole.target
            if (
                target.store.is_flat
                and wait(target.store.is_file(target.path))
                and not wait(has_directory_beside(target))
            ):
                raise os_error(errno.EEXIST, target.url, "a file has the directory's name")


def _targets_stay_inside(plan: Plan) -> TargetFolders:
    folders, failures = TargetFolders(plan), dict[str, Exception]()
    for copy in itertools.chain(plan.renames, plan.folders, plan.copies):
        if copy.root.store.is_flat or (copy.source.form is Form.DATA_IN_MARKER):
            continue
        try:
            folders.admit(copy)
        except OSError as error:
            if plan.is_single or error.filename == redact(copy.root.url):
                raise
            failures[copy.target.url] = error
            root = copy.root
    if failures:
        raise tree_error(root.url, "place", failures)
    return folders


def _target_place(aliases: Aliases, folders: TargetFolders, copy: Copy) -> Place:
    """Returns the place that a copy writes, with each link resolved as the write will resolve it."""
    if folders.is_staged(copy):
        # What now has the name of one of its folders will be deleted first, so no link is followed.
        return Place(copy.target, f"{aliases.end(copy.root).real}/{copy.name.removesuffix('/')}")
    return aliases.end(copy.target) if copy in folders.written_through else aliases.place(copy.target)


def _no_two_share_a_target(plan: Plan, targets: Index[Copy]) -> dict[Copy, Sequence[Copy]]:
    """Adds each copy to the index of targets, and returns the lookalikes."""
    lookalikes: dict[Copy, Sequence[Copy]] = {}
    for copy in itertools.chain(plan.renames, plan.copies):
        if copy.source.form is Form.DATA_IN_MARKER:
            continue
        place = targets.place_of(copy)
        if not (others := targets.add(place, copy)):
            continue
        for other in targets.among(others, place):
            names = " and ".join(repr(redact(each.source.location.url)) for each in (other, copy))
            raise ValueError(f"{names} would get the same name, {redact(copy.target.url)!r}")
        lookalikes[copy] = others
    return lookalikes


def _no_file_takes_a_folders_name(plan: Plan, targets: Index[Copy]) -> None:
    """Nor may anything land inside the target of a folder that is renamed, which has to stay empty."""
    seen, renames, last_parent = set[str](), set(plan.renames), None
    for copy in itertools.chain(plan.renames, plan.copies, plan.folders):
        if copy.root.store.is_flat and not plan.renames:
            continue
        # Files that follow each other into one folder lie below the same places.
        parent = (copy.root, parent_of(copy.name)) if copy.name and not copy.source.is_folder else None
        if parent and parent == last_parent:
            continue
        place, last_parent = targets.place_of(copy), parent
        is_made = copy.source.is_folder and copy not in renames
        for folder in itertools.chain([place] if is_made else [], place.above()):
            if folder.real in seen:
                break
            seen.add(folder.real)
            for other in targets.at(folder):
                reason = (
                    f"it would be replaced, but {redact(copy.source.location.url)!r} needs it as a folder"
                )
                raise os_error(errno.EEXIST, other.target.url, reason)


def _no_source_is_harmed(plan: Plan, aliases: Aliases, targets: Index[Copy], folders: TargetFolders) -> None:
    """No source may be overwritten or deleted on another's account, nor may what it is a link to."""
    if not plan.deletes and folders.are_all_new:
        return
    deleted = Index[Item](aliases, lambda item: aliases.place(item.location))
    if not plan.options.is_move and (plan.copies or plan.kept):
        for item in plan.deletes:
            deleted.add(deleted.place_of(item), item)
    roots = {copy.root for copy in (*plan.renames, *plan.copies)} | {item.root for item in plan.deletes}
    schemes = {root.store.connection.scheme for root in roots}
    copies = itertools.chain(plan.renames, plan.copies, plan.skipped)
    for item in itertools.chain((copy.source for copy in copies), plan.kept):
        source = item.location
        if source.store.connection.scheme not in schemes or source.version_id:
            continue
        for step, place in enumerate(aliases.chain(source)):
            for copy in targets.at(place):
                if copy.source is not item:
                    reason = (
                        f"the call would overwrite its own source {redact(source.url)!r}, and would lose it"
                    )
                    raise os_error(errno.EINVAL, copy.target.url, reason)
                # A link on the way to a source may be replaced with a copy of that same source.
                is_link_on_the_way = (
                    step and not plan.options.is_move and wait(source.store.is_link(copy.target.path))
                )
                if not (is_link_on_the_way and copy.name) and not _is_respelling(copy, plan):
                    raise os_error(errno.EINVAL, copy.target.url, f"{redact(source.url)!r} is this same file")
            for doomed in deleted.at(place):
                reason = f"the source {redact(source.url)!r} is this same file, so it cannot be deleted"
                raise os_error(errno.EINVAL, doomed.location.url, reason)


def _moved_names_are_apart(plan: Plan, aliases: Aliases, targets: Index[Copy]) -> None:
    """What moves cannot move twice, or lie in a folder that moves, or arrive in one.

    A folder that is renamed is never listed, so the other rules have not seen what is in it.
    """
    if not plan.options.is_move:
        return
    named = [*plan.mirrored, *(copy for copy in plan.copies if not copy.source.name)]
    if len(named) < 2:
        return
    sources = Index[Copy](aliases, lambda copy: aliases.place(copy.source.location))
    for copy in named:
        if sources.at(place := sources.place_of(copy)):
            raise os_error(errno.EINVAL, copy.source.location.url, "it cannot move to two places")
        sources.add(place, copy)
    for copy in named if plan.mirrored else ():
        target = targets.place_of(copy)
        for place in (
            *sources.place_of(copy).above(),
            *([target] if copy.source.is_folder else []),
            *target.above(),
        ):
            for other in sources.at(place):
                if other.source.is_folder:
                    reason = (
                        f"it moves, so {redact(copy.source.location.url)!r} cannot move out of it or into it"
                    )
                    raise os_error(errno.EINVAL, other.source.location.url, reason)


def _the_way_to_each_name_stays(plan: Plan, aliases: Aliases, targets: Index[Copy]) -> None:
    """A name must mean the same from the first step to the last.

    It would not if the plan removed or replaced a link that it leads through, or a folder that it leaves
    again by "..", which may be the working directory.
    """
    if len(plan.renames) + len(plan.copies) + len(plan.deletes) == 1 and not (plan.emptied or plan.trees):
        return
    roots = {*plan.trees, *plan.emptied, *(item.root for item in plan.deletes)}
    for copy in itertools.chain(plan.mirrored, plan.copies, plan.folders):
        roots.add(copy.root.as_directory() if copy.name or copy.source.is_folder else copy.root)
        roots.add(copy.source.root)
    ways = {
        Location(store, way) for store, path, _ in roots if not store.is_flat for way in ancestors(path + ".")
    }
    passed: list[Place] = []
    for store, way, _ in ways:
        if base_name(way) == "..":
            passed.append(aliases.place(Location(store, way.removesuffix("../") or ".")))
        elif wait(store.is_link(way)):
            passed += list(aliases.chain(Location(store, way.rstrip("/"))))[:-1]
    needed = Index[Place](aliases, lambda place: place)
    reason = "another name of the call leads through it, so it has to stay; write that name in another way"
    for place in passed:
        if wait(place.location.store.is_link(place.location.path)) and targets.at(place):
            raise os_error(errno.EINVAL, place.location.url, reason)
        for each in (place, *place.above()):
            needed.add(each, each)
    moved = (
        copy.source.location for copy in itertools.chain(plan.renames, plan.copies) if plan.options.is_move
    )
    deleted = (item.location for item in plan.deletes)
    for location in itertools.chain(plan.trees, plan.emptied, moved, deleted) if passed else ():
        if needed.at(aliases.place(location)):
            raise os_error(errno.EINVAL, location.url, reason)


def _emptied_folders_will_be_empty(plan: Plan) -> set[Location]:
    """Returns those that will not, if the plan spares them."""
    if plan.options.is_move or not plan.emptied:  # A move has listed all that is in its folders.
        return set()
    going, spared = {as_directory(folder.url) for folder in plan.emptied}, set()
    going.update(item.location.url for item in plan.deletes)
    for folder in sorted(plan.emptied, key=lambda folder: folder.path, reverse=True):
        store, start = folder.store, as_directory(folder.url)
        with contextlib.suppress(*ABSENT):
            entries = flatten(store.everything_in(as_directory(folder.path), lambda *_: False, is_deep=False))
            if all(
                info is not MARKER_WITH_DATA and {start + name, start + name.removesuffix("/")} & going
                for name, info in entries
            ):
                continue
            if not plan.spares_full_folders or wait(store.is_protected(folder.path)):
                raise os_error(errno.ENOTEMPTY, folder.url)
            spared.add(folder)
            going.discard(start)
    return spared
