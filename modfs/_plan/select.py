"""The first step: finds the files and folders that some names, patterns and filters mean.

Filters are relative to a folder that the user named. For a pattern, they are relative to the folder before
the first wildcard, so with ``d/**/*.tmp`` the filter ``keep/`` applies to ``d/keep/a.tmp``.
"""

from __future__ import annotations

import enum
import errno
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from modfs._bulk import glob
from modfs._model.errors import MissingBucketError, os_error
from modfs._model.info import DIRECTORY, MARKER_WITH_DATA, Info
from modfs._model.urls import ancestors, as_directory, base_name, name_of
from modfs._plan.filters import NO_FILTER, Filter
from modfs._plan.lookups import Found, look_up
from modfs._plan.names import Kind, Name, pattern_in, refuse_brackets_alone
from modfs._plan.values import Form, Item, Source
from modfs._runtime.tasks import flatten, wait
from modfs._store.store import Locate, Location

_STAGING_NAME = re.compile(r"\.modfs-[0-9a-f]{16}\.(part|tmp)")


class Purpose(enum.Enum):
    COPY = enum.auto()
    MOVE = enum.auto()
    DELETE = enum.auto()


class Folders(enum.Enum):
    """What becomes of a folder. Except with ENTER, a name that is both a file and a folder is the file."""

    REFUSE = enum.auto()
    SKIP = enum.auto()
    #: The folder is taken without what is in it.
    ALONE = enum.auto()
    ENTER_UNLESS_FILE = enum.auto()
    ENTER = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Wanted:
    purpose: Purpose
    folders: Folders
    #: This is what becomes of a folder that a pattern matches. With None, every name is literal.
    matched_folders: Folders | None = None
    filter: Filter = NO_FILTER
    #: Only the files down to this many levels are taken.
    depth: int | None = None
    follows_links: bool = True
    missing_ok: bool = False
    #: This ends the message for a folder that is refused.
    advice: str = "use copytree"


def select(locate: Locate, names: Sequence[Name], wanted: Wanted) -> list[Source]:
    if wanted.depth is not None and wanted.depth < 1:
        raise ValueError("maxdepth must be at least 1")
    names = list(dict.fromkeys(names))
    patterns = [None if wanted.matched_folders is None else pattern_in(name) for name in names]
    literal = [name for name, pattern in zip(names, patterns, strict=True) if pattern is None]
    selector = _Selector(locate, wanted, is_alone=len(names) == 1)
    found = dict(zip(literal, selector.look_up(literal), strict=True))
    for name, pattern in zip(names, patterns, strict=True):
        try:
            if pattern is None:
                selector.add_named(name, found[name])
            else:
                selector.add_matches(pattern.as_directory() if name.kind is Kind.FOLDER else pattern)
        except _MissingError as missing:
            if not wanted.missing_ok or isinstance(missing.error, MissingBucketError):
                raise missing.error from None
    return selector.finish()


def select_each(locate: Locate, names: Sequence[Name], wanted: Wanted) -> list[Source | None]:
    """Takes each name literally, and returns a Source for each, or None for one that is missing."""
    by_location = {source.top.root: source for source in select(locate, names, wanted)}
    return [by_location.get(name.location) or by_location.get(name.location.as_directory()) for name in names]


def unseen(name: Name) -> Source:
    """Selects a file without looking at it, for a delete that needs no more than its name."""
    return Source(Item.of(name.location, "", Form.FILE, Info()), name.kind, [])


def listing(
    folder: Location, *, follows_links: bool, filter: Filter = NO_FILTER, depth: int | None = None
) -> list[Item]:
    """Returns all that is in a folder, chosen or not. A folder that the filter excludes is not entered."""
    store, root, _ = folder = folder.as_directory()
    items, links = list[Item](), set[str]()

    def enters(name: str, is_link: bool) -> bool:
        if is_link:
            links.add(name)
            if not follows_links:
                return False
        return not filter.excludes(name) and (depth is None or name.count("/") < depth)

    for name, info in flatten(store.everything_in(root, enters, is_deep=depth is None)):
        if info is MARKER_WITH_DATA:
            form = Form.DATA_IN_MARKER
        elif info.is_dir:
            form = Form.LINKED_FOLDER if name in links else Form.FOLDER
        else:
            form = Form.SCRAP if _is_scrap(name) else Form.FILE
        is_behind_link = bool(links) and not links.isdisjoint(ancestors(name))
        items.append(Item.of(folder, name, form, info, is_behind_link))
    return items


def contents_of(source: Source) -> list[Item]:
    if source.contents is None:
        return listing(source.top.location, follows_links=True)
    return source.contents


def deletable(items: list[Item], filter: Filter, spared: Sequence[str] = ()) -> list[Item]:
    """Returns the items that a filter chooses for a delete. A folder stays if anything in it does."""
    if not filter and not spared:
        return items
    staying = {item.name for item in items if not _is_chosen(item, filter)}.union(spared)
    staying.update([folder for name in staying for folder in ancestors(name)])
    return [item for item in items if item.name not in staying]


def _is_chosen(item: Item, filter: Filter) -> bool:
    """A link to a folder is a file to git, and a folder to most people. An exclude of either spares it."""
    if item.form is Form.LINKED_FOLDER and filter.excludes(item.name.removesuffix("/")):
        return False
    return filter.chooses(item.name)


def _is_scrap(name: str) -> bool:
    return ".modfs-" in name and _STAGING_NAME.fullmatch(base_name(name)) is not None


class _MissingError(Exception):
    """A name that was given means nothing. ``missing_ok`` pardons only this, and no failure further down."""

    def __init__(self, error: OSError) -> None:
        self.error = error


class _Selector:
    def __init__(self, locate: Locate, wanted: Wanted, is_alone: bool) -> None:
        self._locate, self._wanted, self._is_alone = locate, wanted, is_alone
        self._sources: dict[Location, Source] = {}
        # The filter is checked against the names of the files that were given or matched, and their bases.
        self._top_names: list[str] = []
        self._bases: set[Location] = set()
        self._has_files = self._has_folders = False

    def look_up(self, names: Sequence[Name]) -> Iterator[Found]:
        wanted = self._wanted
        is_plain_delete = wanted.purpose is Purpose.DELETE and wanted.folders is not Folders.ENTER
        return look_up(names, wants_folders=wanted.folders is Folders.ENTER, may_be_blind=is_plain_delete)

    def add_named(self, name: Name, found: Found) -> None:
        store, path, _ = location = name.location
        is_link = self._wanted.purpose is not Purpose.COPY and wait(store.is_link(path))
        if is_link and name.kind is Kind.FOLDER:
            reason = "it is a symbolic link; to take the link itself, use remove or leave the slash off"
            raise os_error(errno.ENOTDIR, location.url, reason)
        if found.error and not is_link:
            raise _MissingError(found.error)
        self._add(location, found, name.kind, None, self._wanted.folders, is_link)

    def add_matches(self, pattern: Location) -> None:
        wanted, store, twins = self._wanted, pattern.store, set[str]()
        assert wanted.matched_folders is not None
        matches = glob.matches(
            self._locate, pattern, names_only=False, follow_links=False, also_directories=twins
        )
        base = glob.split_at_wildcard(pattern.url)[0]
        if wanted.depth is not None and "**" in pattern.url:
            deepest = pattern.url.partition("**")[0].count("/") + wanted.depth
            matches = {url: info for url, info in matches.items() if url.rstrip("/").count("/") < deepest}
        if wanted.purpose is not Purpose.COPY:
            matches = _not_behind_links(matches, pattern, base)
            if matches:
                refuse_brackets_alone(pattern, min(matches))
        if not matches:
            wait(store.check_bucket(pattern.path))
            raise _MissingError(os_error(errno.ENOENT, pattern.url, "nothing matches this pattern"))
        self._bases.add(Location(store, base.removeprefix(store.prefix) or "."))
        entered: set[str] = set()
        for url in sorted(matches):
            info, name = matches.pop(url), url[len(base) :].removesuffix("/")
            if not entered.isdisjoint(ancestors(url)) or as_directory(url) in entered:
                continue
            if wanted.purpose is not Purpose.DELETE and _is_scrap(name):
                continue
            path = url.removeprefix(store.prefix)
            location = Location(store, as_directory(path) if info.is_dir and store.is_flat else path)
            is_link = wanted.purpose is not Purpose.COPY and wait(store.is_link(path))
            if is_link and not name:  # "link/**" matches the link itself, but it means what lies behind it.
                continue
            if self._add(location, Found(info, url in twins), None, name, wanted.matched_folders, is_link):
                entered.add(as_directory(url))

    def _add(
        self, location: Location, found: Found, written: Kind | None, matched: str | None, folders: Folders,
        is_link: bool,
    ) -> bool:  # fmt: skip
        """Adds a file or a folder, and says whether it stands for everything below it."""
        info, marker = found.info, None
        if folders is Folders.ENTER and found.has_folder_beside:
            if info.size:
                reason = "both a file and a directory have this name; add a slash for the directory"
                raise os_error(errno.EINVAL, location.url, reason)
            info, marker = DIRECTORY, Item.of(location, "", Form.FILE, info)
        is_folder = info.is_dir and not is_link
        self._top_names.append(name_of(location.url) if matched is None else matched)
        is_entered = is_folder and folders in (Folders.ENTER, Folders.ENTER_UNLESS_FILE)
        if not self._passes_filter(location, matched, info.is_dir, is_folder):
            return is_entered
        if not is_folder:
            self._has_files = True
            self._sources[location] = Source(Item.of(location, "", Form.FILE, info), written, [])
            return False
        if folders is Folders.REFUSE:
            raise os_error(errno.EISDIR, location.url, f"it is a directory; {self._wanted.advice}")
        if folders is Folders.SKIP:
            return False
        self._has_folders = True
        contents = self._contents(location, matched) if is_entered else []
        is_shallow = self._wanted.depth is not None
        is_partial = bool(self._wanted.filter) or is_shallow
        if contents or not (is_entered and is_partial):
            top = Item.of(location.as_directory() if marker else location, "", Form.FOLDER, info)
            self._sources[top.root] = Source(
                top, written, contents, None if is_partial else marker, is_shallow
            )
        return is_entered and not is_shallow

    def _contents(self, folder: Location, matched: str | None) -> list[Item] | None:
        wanted = self._wanted
        filter = wanted.filter.inside(as_directory(matched or ""))
        follows_links = wanted.follows_links and wanted.purpose is not Purpose.DELETE
        if not filter and wanted.depth is None:
            return None if wanted.follows_links else listing(folder, follows_links=False)
        # A match is itself one level below the pattern's folder.
        depth = wanted.depth and wanted.depth - (matched is not None)
        items = [] if depth == 0 else listing(folder, follows_links=follows_links, filter=filter, depth=depth)
        filter.check([item.name for item in items], folder)
        if depth is not None:
            items = [item for item in items if not item.is_folder]
        if wanted.purpose is Purpose.DELETE:
            return deletable(items, filter)
        return [item for item in items if filter.chooses(item.name)]

    def _passes_filter(self, location: Location, matched: str | None, is_dir: bool, is_folder: bool) -> bool:
        """Says whether the filter chooses a file, or lets the call enter a folder.

        A name may come from a pattern that a shell expanded, and the folder that the filter is relative to is
        then unknown. So the excludes are also matched against each tail of the path: for ``d/keep/a``,
        against ``d/keep/a``, ``keep/a`` and ``a``. A folder is exempt from that if it is the only source.
        """
        filter, slash, url = self._wanted.filter, "/" if is_dir else "", location.url
        if not filter:
            return True
        if matched is None and not (is_folder and self._is_alone):
            segments = url.rstrip("/").split("/")
            if url.startswith("/") or location.store.prefix:
                # An exclude is not meant for distant ancestors, such as /tmp or a bucket.
                segments = segments[-2:]
            if any(filter.excludes("/".join(segments[at:]) + slash) for at in range(len(segments))):
                return False
        if matched and filter.excludes(matched + slash):
            return False
        return is_folder or filter.chooses(name_of(url) if matched is None else matched)

    def finish(self) -> list[Source]:
        if self._has_files or not self._has_folders:
            self._wanted.filter.check(self._top_names, *self._bases)
        return list(self._sources.values())


def _not_behind_links(matches: dict[str, Info], pattern: Location, base: str) -> dict[str, Info]:
    """Drops the matches that a wildcard has reached through a link, since they lie in another folder."""
    store = pattern.store
    if not store.has("is_link"):
        return matches
    folders = {folder for url in matches for folder in (*ancestors(url), url) if len(folder) > len(base)}
    links = {
        folder
        for folder in folders
        if folder.endswith("/") and wait(store.is_link(folder.removeprefix(store.prefix)))
    }
    return {url: info for url, info in matches.items() if links.isdisjoint((*ancestors(url), url))}
