"""Reads a name as the user wrote it: what its last slash says, and whether it is a pattern.

A name that could mean two things is refused here, with a message that shows how to write each of them.
"""

from __future__ import annotations

import enum
import os
import re
from typing import NamedTuple

from modfs._bulk import glob
from modfs._model import urls
from modfs._model.errors import ABSENT, unsupported
from modfs._model.urls import Url
from modfs._runtime.tasks import wait
from modfs._store.store import Locate, Location

# rclone and scp write a remote as "name:path". The colon of a time, as in "run-12:30", is no such sign.
_REMOTE_WITHOUT_SLASHES = re.compile(r"([a-z][\w.+@-]+)(?:(?<!\d\d):|:(?!\d\d))(?!/)", re.IGNORECASE)


class Kind(enum.Enum):
    """What a name may stand for."""

    FOLDER = enum.auto()
    EITHER = enum.auto()


class Name(NamedTuple):
    location: Location
    kind: Kind

    def as_folder(self) -> Name:
        return Name(self.location, Kind.FOLDER)


def parse(locate: Locate, url: Url, *, is_target: bool = False, version_id: str | None = None) -> Name:
    text = urls.as_text(url)
    if not text:
        raise ValueError(
            "a name is empty, as an unset variable would be; write '.' for the working directory"
        )
    # A path object cannot keep a leading "./", so it is always taken as local.
    remote = _REMOTE_WITHOUT_SLASHES.match(text) if isinstance(url, str) else None
    if remote and (is_target or not os.path.lexists(text.partition("/")[0])):
        as_url = urls.redact(f"{remote[1]}://{text[remote.end() :]}")
        raise ValueError(
            f"{text!r} is ambiguous; write {as_url!r} for a store, or './{text}' for a local path"
        )
    location = locate(text).at_version(version_id)
    # On a web server, which has no folders, a last slash is part of a file's address.
    has_folders = is_target or location.store.has("list")
    return Name(location, Kind.FOLDER if has_folders and text.endswith("/") else Kind.EITHER)


def _exists(location: Location) -> bool:
    try:
        wait(location.stat(fresh=True))
    except ABSENT:
        return wait(location.store.is_link(location.path))
    return True


def pattern_in(name: Name) -> Location | None:
    """Returns the glob pattern that a name stands for, or None if it is to be taken literally.

    Real names may hold wildcard characters. So a name that exists is literal, and so is a leading part that
    names an existing folder.
    """
    store, path, version_id = location = name.location
    if not glob.has_magic(path) or version_id or not store.has("list") or _exists(location):
        return None
    if store.connection.scheme == "s3" and "?versionId=" in path:
        reason = "a name cannot hold a version here; where one can be chosen, use version_id or --version-id"
        raise unsupported(location.url, reason)
    pattern = glob.as_pattern(path, lambda folder: wait(store.is_dir(folder + "/")))
    if pattern is None:
        return None
    # To a shell "[^a]" is anything but "a", while to Python it is "a" or "^", which is nearly the opposite.
    if "[^" in pattern:
        raise ValueError(f"write '[!' in place of '[^' to leave characters out, in {location.url!r}")
    return Location(store, pattern)


def refuse_brackets_alone(pattern: Location, match: str) -> None:
    """Raises if a pattern that is about to delete ``match`` may be the name of something that is gone.

    Once "scan[1].pdf" has been deleted, the same call would otherwise go on to delete "scan1.pdf".
    """
    folder, rest = glob.split_at_wildcard(pattern.url)
    first, slash, below = rest.partition("/")
    if glob.has_only_brackets(first):
        as_name = glob.escape(folder + first) + slash + below
        as_pattern = f"{glob.escape(folder)}{first}*{slash}{below}"
        raise ValueError(
            f"nothing has the name {folder + first!r}, and in a delete or a move brackets alone make no "
            f"pattern. Write {as_name!r} for that name. For what it matches, write out each name, such as "
            f"{match!r}, or add a wildcard, as in {as_pattern!r}"
        )
