"""Finds out what is at many names, with few requests.

A list of names usually shares a folder, and one listing then answers for them all.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modfs._bulk.tree import has_directory_beside
from modfs._model.errors import ABSENT, os_error
from modfs._model.info import DIRECTORY, Info
from modfs._model.tuning import TUNING
from modfs._model.urls import parent_of
from modfs._plan.names import Kind, Name
from modfs._runtime import mapping
from modfs._runtime.tasks import wait
from modfs._store.listing import collect
from modfs._store.store import Location


class Found(NamedTuple):
    info: Info
    #: On a flat store, a folder can have the same name as a file.
    has_folder_beside: bool = False
    #: This is set if nothing has the name.
    error: OSError | None = None


def look_up(
    names: Sequence[Name], *, wants_folders: bool = False, may_be_blind: bool = False
) -> Iterator[Found]:
    """Yields what each name stands for.

    With ``wants_folders`` it also looks for a folder beside each file. With ``may_be_blind``, a name that the
    caller may not look at counts as a file, since a caller may have the right to delete and none to read.
    """

    async def one(name: Name) -> Found:
        try:
            return known.get(name) or await _stat(name, wants_folders)
        except ABSENT as error:
            store, path, _ = name.location
            absence = (
                await store.explain_absence(path, error) if isinstance(error, FileNotFoundError) else error
            )
            return Found(Info(), error=absence if isinstance(absence, ABSENT) else error)
        except PermissionError:
            if not may_be_blind:
                raise
            return Found(Info())

    siblings: dict[Location, list[Name]] = {}
    for name in names:
        store, path, version_id = name.location
        if store.is_flat and not version_id and not store.names_directory(path):
            siblings.setdefault(Location(store, parent_of(path)), []).append(name)
    known: dict[Name, Found] = {}
    if len(names) < 2 or not any(name.location.store.is_cached for name in names):
        return (wait(one(name)) for name in names)
    groups = [group for group in siblings.items() if len(group[1]) > 1]
    for listed in wait(mapping.gather(lambda group: _listed(*group), groups, TUNING.files_at_once)):
        known.update(listed)
    unknown = [name for name in names if name not in known]
    known.update(zip(unknown, wait(mapping.gather(one, unknown, TUNING.files_at_once)), strict=True))
    return (known[name] for name in names)


async def _stat(name: Name, wants_folders: bool) -> Found:
    location = name.location
    if name.kind is Kind.EITHER:
        info = await location.stat(fresh=True)
        return Found(info, wants_folders and not info.is_dir and await has_directory_beside(location))
    if not location.store.is_flat:
        if not (info := await location.stat(fresh=True)).is_dir:
            raise os_error(errno.ENOTDIR, location.url)
        return Found(info)
    try:
        return Found(await location.as_directory().stat(fresh=True))
    except FileNotFoundError:
        if await location.store.is_file(location.path):
            raise os_error(errno.ENOTDIR, location.url) from None
        raise os_error(errno.ENOENT, location.url) from None


async def _listed(parent: Location, names: list[Name]) -> dict[Name, Found]:
    """Returns what a listing of their folder shows of the names. It gives up on a folder that is too long."""
    wanted = {name.location.path[len(parent.path) :]: name for name in names if name.kind is Kind.EITHER}
    most = max(TUNING.listing_batch, len(wanted) * TUNING.listed_keys_per_stat)
    start = os.path.commonprefix(list(wanted))  # noqa: RUF071
    with contextlib.suppress(PermissionError, *ABSENT):
        entries = dict(await collect(parent.store.children(parent.path, start), most))
        found = {}
        for key, name in wanted.items() if len(entries) < most else ():
            if key in entries or key + "/" in entries:
                found[name] = (
                    Found(entries[key], key + "/" in entries) if key in entries else Found(DIRECTORY)
                )
            elif (
                parent.store.traits.buckets
            ):  # Another store may ignore case, and have it in another spelling.
                found[name] = Found(Info(), error=os_error(errno.ENOENT, name.location.url))
        return found
    return {}
