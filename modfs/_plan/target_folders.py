"""Looks at what a plan will meet in a target that has real folders: links, and things in its way.

A name from a flat store can hold anything, and a link in the target can lead anywhere. So each name is
followed from the root that the user named, one folder at a time, and each folder is looked at once.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import re

from modfs._model.errors import ABSENT, os_error
from modfs._model.urls import ancestors, as_directory, is_plain_relative, parent_of
from modfs._plan.values import Copy, Plan, Spot
from modfs._runtime.tasks import wait
from modfs._store.store import Location


class TargetFolders:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._roots = plan, set[Location]()
        self._renames = set(plan.renames)
        self._deleted = (
            set() if plan.options.is_move else {Spot(item.root, item.name) for item in plan.deletes}
        )
        #: This maps each folder that the plan needs to whether it is missing, with parents first.
        self.is_missing: dict[Spot, bool] = {}
        #: The target of each of these copies is a link. A copy writes through one only if the user named it.
        self.replaced_links: set[Copy] = set()
        self.written_through: set[Copy] = set()
        #: These names are taken by things of the other kind, a file or a folder, that the plan deletes. Since
        #: deletes come last, what is to get such a name has to wait under a temporary one.
        self.staged: set[Spot] = set()

    @property
    def are_all_new(self) -> bool:
        """Says whether every target lies in a folder that is yet to be made, and so replaces nothing."""
        arriving = itertools.chain(self._plan.renames, self._plan.copies, self._plan.skipped)
        return all(self.is_missing.get(Spot(root, "")) for root in {copy.root for copy in arriving})

    def is_staged(self, copy: Copy) -> bool:
        return bool(self.staged) and any(
            Spot(copy.root, name) in self.staged for name in (*ancestors(copy.name), copy.name)
        )

    def admit(self, copy: Copy) -> None:
        """Raises unless the copy can land at its name, and inside its root."""
        root, name = copy.root, copy.name
        if root not in self._roots:
            self._roots.add(root)
            # Missing folders are made, and in "new/../x" that would make one that nobody has asked for.
            if (dots := re.match(r"(.*/)?\.\.?(/|$)", root.path)) and not wait(root.store.is_dir(dots[0])):
                raise os_error(errno.ENOENT, root.url)
        if name and not is_plain_relative(name):
            is_way_out = ".." in name.split("/")
            reason = (
                "its name leads out of the target folder" if is_way_out else "a file system has no such name"
            )
            raise os_error(errno.EINVAL, copy.target.url, reason)
        is_renamed = copy.source.is_folder and not name.endswith("/") and self._plan.options.is_move
        if copy.source.is_folder and not (is_renamed and copy in self._renames):
            self._is_new(root, name)
        elif not name:
            if self._plan.makes_parents and (parent := parent_of(root.path.rstrip("/"))):
                self._is_new(Location(root.store, parent), "")
            self._admit_file(copy)
        elif not self._is_new(root, parent_of(name)):
            self._admit_file(copy)

    def _is_new(self, root: Location, folder: str) -> bool:
        if (known := self.is_missing.get(Spot(root, folder))) is not None:
            return known
        is_new = False
        for name in ("", *ancestors(folder + ".")):
            if (spot := Spot(root, name)) not in self.is_missing:
                self.is_missing[spot] = is_new or self._is_free(spot)
            is_new = self.is_missing[spot]
        return is_new

    def _is_free(self, folder: Spot) -> bool:
        """Says whether a folder is yet to be made. Its parent exists."""
        store, path, _ = location = folder.location
        is_link = wait(store.is_link(path))
        if not (is_link and folder.name and self._plan.replaces_links):
            try:
                if wait(Location(store, path.rstrip("/") or path).stat(fresh=True)).is_dir:
                    if is_link and folder.name:
                        self._refuse_way_out(folder)
                    return False
            except FileNotFoundError:
                if not is_link:
                    return True
        if self._is_deleted(folder.root, folder.name) or self._is_deleted(folder.root, folder.name[:-1]):
            self.staged.add(folder)
            return True
        taken_by = "a link" if is_link else "a file"
        raise os_error(errno.EEXIST, location.url, f"{taken_by} has the name of this folder")

    def _admit_file(self, copy: Copy) -> None:
        store, path, _ = target = copy.target
        if wait(store.is_link(path)):
            if copy.name and not self._plan.replaces_links:
                self._refuse_way_out(Spot(copy.root, copy.name))
            if copy.name or self._plan.replaces_links:
                self.replaced_links.add(copy)
                return
            self.written_through.add(copy)
        # On a remote store this would cost a request for each file. The write itself then fails instead.
        if copy.source.is_folder or not (store.is_native or self._deleted):
            return
        is_dir = self._is_deleted(copy.root, copy.name + "/")
        if store.is_native:
            with contextlib.suppress(*ABSENT):
                is_dir, size = (info := wait(target.stat(fresh=True))).is_dir, info.size
                if copy.name and size is None and not is_dir:
                    raise os_error(errno.EEXIST, target.url, "a pipe, a socket or a device has this name")
        if is_dir:
            if not self._is_deleted(copy.root, copy.name + "/"):
                raise os_error(errno.EISDIR, target.url)
            self.staged.add(Spot(copy.root, copy.name))

    def _is_deleted(self, root: Location, name: str) -> bool:
        return bool(name) and Spot(root.as_directory(), name) in self._deleted

    def _refuse_way_out(self, link: Spot) -> None:
        inside, end = (
            as_directory(wait(each.store.real_path(each.path))) for each in (link.root, link.location)
        )
        if not end.startswith(inside):
            raise os_error(
                errno.EINVAL, link.location.url, "it is a link that leads out of the target folder"
            )
