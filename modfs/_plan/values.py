"""The plain values that the steps hand to each other."""

from __future__ import annotations

import enum
import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

from modfs._files.attributes import CopyOptions
from modfs._model.info import Info
from modfs._model.urls import as_directory, name_of
from modfs._plan.names import Kind
from modfs._store.store import Locate, Location


class Form(enum.IntEnum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    #: A symbolic link to a folder. A copy makes a folder of it, and a delete removes only the link.
    LINKED_FOLDER = enum.auto()
    #: A key that ends in a slash and yet holds data. It can be deleted, but no copy can read it.
    DATA_IN_MARKER = enum.auto()
    #: The staging file of a write that is under way or was killed. It is not the user's data.
    SCRAP = enum.auto()


# Most listings give only the first three, and an item then holds no more.
_FIELDS = (
    "size", "mtime", "version", "is_dir", "content_type", "content_encoding", "metadata", "version_id",
    "checksums", "properties", "write_id",
)  # fmt: skip


def _below(root: Location, name: str) -> Location:
    return Location(root.store, as_directory(root.path) + name) if name else root


class Item(NamedTuple):
    """A file or a folder, as it was seen when it was selected."""

    root: Location
    #: This is relative to the root, and empty for the root itself. A folder's name ends in a slash.
    name: str
    form: Form
    #: A plan may hold millions of items, and an Info takes five times the memory of its pickled fields.
    packed: bytes
    #: It was reached through a link to a folder, so it may be read but never deleted.
    is_behind_link: bool = False

    @classmethod
    def of(cls, root: Location, name: str, form: Form, info: Info, is_behind_link: bool = False) -> Item:
        values: tuple[object, ...] = (info.size, info.mtime, info.version)
        if info.is_dir or info.metadata is not None or info.content_type or info.content_encoding or (
            info.checksums or info.properties or info.version_id
        ):  # fmt: skip
            metadata = None if info.metadata is None else dict(info.metadata)
            values += (info.is_dir, info.content_type, info.content_encoding, metadata, info.version_id)
            values += (dict(info.checksums), dict(info.properties), info.write_id)
        return cls(root, name, form, pickle.dumps(values, 2), is_behind_link)

    @property
    def info(self) -> Info:
        return Info(**dict(zip(_FIELDS, pickle.loads(self.packed), strict=False)))

    @property
    def size(self) -> int | None:
        return pickle.loads(self.packed)[0]  # type: ignore[no-any-return]

    @property
    def location(self) -> Location:
        return _below(self.root, self.name)

    @property
    def is_folder(self) -> bool:
        return self.form in (Form.FOLDER, Form.LINKED_FOLDER)


class Source(NamedTuple):
    """What one name, or one match of a pattern, has selected."""

    top: Item
    #: This is what the user's spelling allowed. It is None for the match of a pattern.
    written: Kind | None
    #: These are the chosen items in a folder. None stands for all of them, which have not been listed.
    contents: list[Item] | None
    #: Some tools mark a folder with an empty file of the same name. That file goes with its folder.
    marker: Item | None = None
    #: A depth has limited the contents, which then have only files.
    is_shallow: bool = False

    @property
    def name(self) -> str:
        return name_of(self.top.location.url)


class Spot(NamedTuple):
    """The file or folder that the user named, and a name relative to it."""

    root: Location
    name: str

    @property
    def location(self) -> Location:
        return _below(self.root, self.name)


class Copy(NamedTuple):
    """Takes one item to a Spot, whose fields are held here directly to save memory."""

    source: Item
    root: Location
    name: str

    @property
    def target(self) -> Location:
        return _below(self.root, self.name)


@dataclass
class Plan:
    """What a call is to do. The fields from ``renames`` to ``emptied`` are in the order of execution."""

    locate: Locate
    options: CopyOptions = field(default_factory=CopyOptions)
    #: These folders move whole, by the store's own rename.
    renames: list[Copy] = field(default_factory=list)
    #: These folders are made, besides those that the copies need.
    folders: list[Copy] = field(default_factory=list)
    #: With ``options.is_move``, each source is deleted in the end, at the version that was copied.
    copies: list[Copy] = field(default_factory=list)
    deletes: list[Item] = field(default_factory=list)
    #: These folders are deleted with all that is in them, as their listings arrive.
    trees: list[Location] = field(default_factory=list)
    #: These folders are removed, and must be empty by then.
    emptied: list[Location] = field(default_factory=list)

    #: These copies are left out because their targets exist.
    skipped: list[Copy] = field(default_factory=list)
    #: These folders go to their targets as a unit.
    mirrored: list[Copy] = field(default_factory=list)
    #: These are sources that need no copy, and must stay as they are.
    kept: list[Item] = field(default_factory=list)
    #: The folders above a named target are made if they are missing.
    makes_parents: bool = False
    #: A link in the target is replaced even if it leads out of the target, and no folder is entered by one.
    replaces_links: bool = False
    #: A folder that moves whole may land in one that has files.
    merges: bool = False
    #: A folder in ``emptied`` that will not be empty stays, with a warning, and is no reason to refuse the
    #: plan.
    spares_full_folders: bool = False
    #: A target that turns out to exist is skipped, and is no failure.
    skips_existing: bool = False
    #: The front end has just found that this target is no folder, so the check need not ask again.
    no_folder: Location | None = None
    #: The call names one file, so its error is raised as it is, and not in a TreeError.
    is_single: bool = False


class Step(NamedTuple):
    """One thing that was done, or that a dry run would do."""

    #: This is "copy", "move", "skip", "mkdir" or "delete".
    action: str
    source: Item | None
    target: Location
    #: After a copy, these describe the version that was read, and the one that was written if that is known.
    read: Info | None = None
    written: Info | None = None
