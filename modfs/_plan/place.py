"""The second step: gives each selected file and folder its place in the target, by one of a few rules."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import errno
import os
from collections.abc import Iterable, Sequence

from modfs._files.attributes import CopyOptions
from modfs._model.errors import os_error
from modfs._model.urls import LOCAL_SCHEME, ancestors, as_directory, base_name, parent_of
from modfs._plan.lookups import look_up
from modfs._plan.names import Kind, Name
from modfs._plan.select import contents_of, listing
from modfs._plan.values import Copy, Form, Item, Plan, Source, Spot
from modfs._runtime.tasks import wait
from modfs._store.store import Locate, Location


class Rule(enum.Enum):
    #: The source gets the target's name. A folder that is copied merges with what is there.
    EXACT = enum.auto()
    #: Each source goes into the target under its own name.
    INTO = enum.auto()
    #: The sources keep their paths below the deepest folder that holds them all.
    BELOW_COMMON_PARENT = enum.auto()

    # These rules are fsspec's. They place each file by itself, and write no markers.

    #: The files keep their paths below their longest common path, which may be one of them.
    BELOW_COMMON_ROOT = enum.auto()
    #: The same, but the last name of that path is kept too.
    WITH_COMMON_ROOT = enum.auto()
    #: Every file, at whatever depth, goes straight into the target.
    FLATTENED = enum.auto()


def names_a_folder(target: Name) -> bool:
    """Says whether a target was written as a folder, or is one. A caller who may not look gets False."""
    with contextlib.suppress(PermissionError):
        return target.kind is Kind.FOLDER or wait(target.location.store.is_dir(target.location.path))
    return False


def shell_rule(sources: Sequence[Source], target: Name, *, is_one_name: bool) -> Rule:
    """Returns the rule by which a shell's cp and mv would place the sources."""
    is_one_name = is_one_name and all(source.written for source in sources)
    return Rule.EXACT if is_one_name and not names_a_folder(target) else Rule.INTO


def place(
    locate: Locate,
    sources: Sequence[Source],
    target: Name,
    rule: Rule,
    options: CopyOptions,
    *,
    skips_existing: bool = False,
    makes_parents: bool = False,
    merges: bool = False,
    is_no_folder: bool = False,
) -> Plan:
    """``is_no_folder`` says that ``names_a_folder`` has just answered no for the target."""
    plan, root = _empty_plan(locate, sources, options, makes_parents), target.location
    plan.merges, plan.no_folder = merges, root if is_no_folder else None
    if rule in (Rule.BELOW_COMMON_ROOT, Rule.WITH_COMMON_ROOT, Rule.FLATTENED):
        _place_one_by_one(plan, sources, root, rule)
        return plan
    start = len(_common_parent(source.top.location.path for source in sources))
    for source in sources:
        if rule is Rule.EXACT:
            name = ""
        elif rule is Rule.INTO:
            # As in "cp -r . out", a folder that is named by dots has no name to keep.
            name = (
                "" if source.written and source.top.is_folder and source.name in (".", "..") else source.name
            )
        else:
            name = source.top.location.path[start:].removesuffix("/")
        if rule is not Rule.EXACT and not source.top.is_folder and not name:
            raise os_error(errno.EINVAL, source.top.location.url, "it has no name to take into a folder")
        _place_source(plan, source, Spot(root, name), skips_existing)
    if skips_existing:
        _skip_existing(plan)
    return plan


def place_pairs(
    locate: Locate, pairs: Iterable[tuple[Source, Name]], options: CopyOptions, *, makes_parents: bool
) -> Plan:
    """Gives each source a target of its own."""
    unique = {(source.top, target.location): source for source, target in pairs}
    plan = _empty_plan(locate, list(unique.values()), options, makes_parents)
    for (_, target), source in unique.items():
        if source.contents == [] and source.top.is_folder:
            plan.folders += [] if target.store.is_flat else [Copy(source.top, target, "")]
        else:
            _place_source(plan, source, Spot(target, ""), may_merge=False)
    return plan


def deletion(locate: Locate, sources: Sequence[Source]) -> Plan:
    plan = _empty_plan(locate, sources, CopyOptions(), makes_parents=False)
    for source in sources:
        if not source.top.is_folder:
            plan.deletes.append(source.top)
        elif source.contents is None:
            plan.trees.append(source.top.location)
        elif source.contents:
            plan.deletes += source.contents
        else:
            plan.emptied.append(source.top.location)
        if source.marker:
            plan.deletes.append(source.marker)
    return plan


def add_contents(plan: Plan, folder: Item, items: Sequence[Item], spot: Spot) -> None:
    """Adds the copies that put a folder's items at the spot, and the folders that they do not imply."""
    start, holders = as_directory(spot.name), _holders(items)
    for item in items:
        if item.is_folder:
            if item.name not in holders:
                plan.folders.append(Copy(item, spot.root, start + item.name))
        elif _is_data(item, holders, spot.root):
            plan.copies.append(Copy(item, spot.root, start + item.name))
    if all(item.form is Form.SCRAP for item in items):
        plan.folders.append(Copy(folder, spot.root, start))


def _empty_plan(locate: Locate, sources: Sequence[Source], options: CopyOptions, makes_parents: bool) -> Plan:
    is_single = len(sources) == 1 and not sources[0].top.is_folder and sources[0].written is not None
    return Plan(
        locate, options, makes_parents=makes_parents, replaces_links=options.is_move, is_single=is_single
    )


def _holders(items: Sequence[Item]) -> set[str]:
    """Returns the names of the folders that hold something."""
    found: set[str] = set()
    for item in items:
        name = item.name if item.form is not Form.SCRAP else ""
        # This climbs one folder at a time. A folder that was found before has had its parents added.
        while (name := name[: name.rfind("/", 0, -1) + 1]) and name not in found:
            found.add(name)
    return found


def _is_data(item: Item, holders: set[str], target: Location) -> bool:
    """An empty file with a folder's name only marks that folder, and a file system has no room for both."""
    is_marker = item.size == 0 and not target.store.is_flat and item.name + "/" in holders
    return item.form is not Form.SCRAP and not is_marker


def _place_source(plan: Plan, source: Source, spot: Spot, may_merge: bool) -> None:
    top = source.top
    if not top.is_folder:
        plan.copies.append(Copy(top, *spot))
        return
    store, path, _ = spot.location
    plan.mirrored.append(whole := Copy(top, *spot))
    merges = may_merge and wait(store.is_dir(as_directory(path)))
    if not plan.options.is_move or source.contents is not None or merges:
        add_contents(plan, top, contents_of(source), spot)
        return
    is_taken = plan.merges and wait(store.is_dir(as_directory(path)))
    if not is_taken and _may_be_renamed(top, spot.location, plan.options):
        plan.renames.append(whole)
    else:
        add_move_by_files(plan, whole)
    if source.marker:
        plan.deletes.append(source.marker)


def add_move_by_files(plan: Plan, whole: Copy) -> None:
    """Moves a whole folder by copying it. What lies behind a link is copied, but only the link is deleted."""
    items = listing(whole.source.location, follows_links=True)
    add_contents(plan, whole.source, items, Spot(whole.root, whole.name))
    holders = _holders(items)
    for item in items:
        if not item.is_behind_link and (item.is_folder or not _is_data(item, holders, whole.root)):
            plan.deletes.append(item)
    plan.emptied.append(whole.source.location)


def _may_be_renamed(folder: Item, target: Location, options: CopyOptions) -> bool:
    """Says whether the store may be able to move the folder in one step.

    On a flat store a folder is usually only a prefix of keys. It exists in its own right only if the plugin's
    own ``stat`` reports it.
    """
    store, path, _ = source = folder.location
    if source.server != target.server or not store.has("rename") or options.changes_attributes:
        return False
    if store.connection.scheme == LOCAL_SCHEME and _disk_of(path) != _disk_of(
        parent_of(target.path.rstrip("/"))
    ):
        return False
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return not store.is_flat or (
            not wait(store.is_protected(path)) and wait(store.stat_op(path.removesuffix("/"))).is_dir
        )
    return False


def _disk_of(path: str) -> int | None:
    """Returns the device of a local folder or, if it is yet to be made, of the nearest one above it."""
    for folder in reversed([".", *ancestors(as_directory(path) + ".")]):
        with contextlib.suppress(OSError):
            return os.stat(folder).st_dev
    return None


def _common_parent(paths: Iterable[str]) -> str:
    common: str | None = None
    for path in paths:
        if common is None or not path.removesuffix("/").startswith(common):
            folders = ancestors(path)
            common = next((f for f in reversed(folders) if common is None or common.startswith(f)), "")
    return common or ""


def _place_one_by_one(plan: Plan, sources: Sequence[Source], root: Location, rule: Rule) -> None:
    items: list[Item] = []
    for source in sources:
        contents = contents_of(source) if source.top.is_folder else []
        holders = _holders(contents)
        # With a depth, fsspec leaves the folders out, which can make the common root a deeper one.
        items += [source.top] if not source.is_shallow else []
        items += [item for item in contents if item.is_folder or _is_data(item, holders, root)]
    if len(sources) > 1:  # A file may have been selected by itself, and again with its folder.
        items = list({item.location: item for item in items}.values())
    # Each path counts as a folder here, so the common root may be one of the paths themselves.
    common = _common_parent(as_directory(item.location.path) + "." for item in items)
    # A file that a pattern or a folder has yielded keeps its name, even if it is the only one.
    is_lone_find = len(items) == 1 and not items[0].is_folder and (items[0].name or not sources[0].written)
    if rule is Rule.WITH_COMMON_ROOT or is_lone_find:
        common = _common_parent([common])
    for item in items:
        path = item.location.path
        name = base_name(path) if rule is Rule.FLATTENED else path[len(common) :]
        if not root.store.is_flat:
            # A doubled slash or a dot in a key means nothing to a file system.
            name = "/".join(part for part in name.split("/") if part not in ("", "."))
        if not item.is_folder:
            plan.copies.append(Copy(item, root, item.name if name == item.name else name))
        elif not root.store.is_flat:
            plan.folders.append(Copy(item, root, as_directory(name)))


def _skip_existing(plan: Plan) -> None:
    """Leaves out the copies whose targets exist. If the call names one file, that is an error instead."""
    plan.options, plan.skips_existing = dataclasses.replace(plan.options, exclusive=True), not plan.is_single
    named = [copy for copy in plan.copies if not copy.source.name]
    found = look_up([Name(copy.target, Kind.EITHER) for copy in named], may_be_blind=True)
    present = {copy.name for copy, each in zip(named, found, strict=True) if each.info.size is not None}
    if present and plan.is_single:
        raise os_error(errno.EEXIST, plan.copies[0].target.url)
    for whole in plan.mirrored:
        if wait(whole.root.store.is_dir(as_directory(whole.target.path))):
            start = as_directory(whole.name)
            present.update(start + item.name for item in listing(whole.target, follows_links=True))
    plan.skipped = [copy for copy in plan.copies if copy.name in present]
    plan.copies = [copy for copy in plan.copies if copy.name not in present]
