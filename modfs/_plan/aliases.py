"""Finds out whether two names lead to one file.

Different names can do so in three ways:

- through a link, or through another spelling that the plugin's ``real_path`` knows;
- on a store that ignores case or the Unicode form, as the usual disks of macOS do;
- through two host names or two remotes for one server.

Equal names may also lead to different files, as when two tenants of one server each have a bucket of one
name. So names only nominate a pair, and where they leave a doubt, the store is asked.
"""

from __future__ import annotations

import contextlib
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from modfs._model.errors import ABSENT
from modfs._model.urls import LOCAL_SCHEME, as_directory, is_plain_relative, parent_of
from modfs._runtime.tasks import flatten, wait
from modfs._store.store import Location, Store

_Value = TypeVar("_Value")
_MAX_LINKS = 40  # Linux follows no more, and the same limit ends a loop of links here.


def folded(path: str) -> str:
    """Returns one spelling for all the paths that some store takes to be the same."""
    return path.lower() if path.isascii() else unicodedata.normalize("NFD", path.upper().casefold())


class Place(NamedTuple):
    """A name, with the real path by which it is compared. Only the name can be given to a store."""

    location: Location
    #: This has no host, and no last slash.
    real: str

    def above(self) -> Iterator[Place]:
        """Yields the folders that hold it, from the innermost outwards."""
        path, real = self.location.path.removesuffix("/"), self.real
        while "/" in real:
            path, real = path.rpartition("/")[0], real.rpartition("/")[0]
            yield Place(Location(self.location.store, path + "/" if path else real + "/"), real)


class Aliases:
    def __init__(self, *, destroys: bool) -> None:
        """``destroys`` says that the plan deletes, so a second host name is worth unmasking."""
        self._destroys = destroys
        self._real_folders: dict[tuple[Store, str], str] = {}
        self._one_store: dict[tuple[object, object], bool] = {}

    def place(self, location: Location) -> Place:
        """Returns the place of a name itself. If it is a link, it is not followed."""
        store, path = location.store, location.path
        if store.has("is_link"):
            path = path.rstrip("/") or path
            folder = parent_of(path)
            if folder != path and path[len(folder) :] not in (".", ".."):
                return _place(location, self._real_folder(store, folder) + path[len(folder) :])
        return _place(location, wait(store.real_path(path)))

    def _real_folder(self, store: Store, folder: str) -> str:
        if (real := self._real_folders.get((store, folder))) is None:
            # To resolve a whole path takes a step for each level, so a known parent is used if there is one.
            parent = parent_of(folder[:-1])
            above, name = self._real_folders.get((store, parent)), folder[len(parent) :]
            is_plain = above is not None and is_plain_relative(name) and not wait(store.is_link(folder))
            real = f"{above}{name}" if is_plain else as_directory(wait(store.real_path(folder or ".")))
            self._real_folders[store, folder] = real
        return real

    def end(self, location: Location) -> Place:
        """Works like ``place``, but follows a link to its end."""
        if wait(location.store.is_link(location.path)):
            return _place(location, wait(location.store.real_path(location.path)))
        return self.place(location)

    def chain(self, location: Location) -> Iterator[Place]:
        """Yields the place of a name and, if it is a link, every place that it leads through or to."""
        yield (step := self.place(location))
        if not wait(location.store.is_link(location.path)):
            return
        for _ in range(_MAX_LINKS):
            if location.store.connection.scheme != LOCAL_SCHEME or not os.path.islink(step.real):
                break
            path = os.path.join(parent_of(step.real), os.readlink(step.real))
            yield (step := self.place(location._replace(path=path)))
        if (end := self.end(location)).real != step.real:
            yield end

    def are_one(self, first: Place, second: Place) -> bool:
        """Says whether two places are the same. Where that needs a look, the first should exist."""
        if folded(first.real) != folded(second.real) or not self._is_one_store(
            first.location, second.location
        ):
            return False
        return first.real == second.real or _store_equates(first.location, second.location)

    def is_inside(self, inner: Place, outer: Place) -> bool:
        """Says whether a place is a folder, or lies in it."""
        return not outer.real or any(self.are_one(each, outer) for each in (inner, *inner.above()))

    def _is_one_store(self, first: Location, second: Location) -> bool:
        if first.surely_shares_store_with(second):
            return True
        is_same_scheme = first.store.connection.scheme == second.store.connection.scheme
        if not (first.shares_store_with(second) or (is_same_scheme and self._destroys)):
            return False
        if (servers := (first.server, second.server)) not in self._one_store:
            if (is_same := wait(first.looks_like(second))) is None:
                return False
            self._one_store[servers] = is_same
        return self._one_store[servers]


def _place(location: Location, real: str) -> Place:
    real = real.partition("/")[2] if location.store.traits.hosts else real
    return Place(location, real.removesuffix("/"))


def _store_equates(first: Location, second: Location) -> bool:
    """Says whether a store takes two spellings for one name.

    It does if it finds something under both, although its listing does not show both. So the answer for two
    names that do not exist yet is no.
    """
    try:
        for location in (first, second):
            if not wait(location.store.is_link(location.path)):
                wait(location.stat(fresh=True))
    except ABSENT:
        return False
    ours, theirs = (each.path.removesuffix("/").split("/") for each in (first, second))
    while ours and theirs and folded(one := ours.pop()) == folded(other := theirs.pop()):
        folder = "".join(name + "/" for name in theirs)
        if one != other and _is_listed(second.store, folder, one) and _is_listed(second.store, folder, other):
            return False
    return True


def _is_listed(store: Store, folder: str, name: str) -> bool:
    with contextlib.suppress(*ABSENT):
        entries = flatten(store.children(folder, name, names_only=True))
        return any(each in (name, name + "/") for each, _ in entries)
    return False


class Index(Generic[_Value]):
    """Finds the values that are at a place.

    To save memory it keeps only a hash of each place, and works out the place again when the hash is hit.
    """

    def __init__(self, aliases: Aliases, place_of: Callable[[_Value], Place]) -> None:
        self._aliases, self.place_of = aliases, place_of
        self._first: dict[int, _Value] = {}
        self._others: dict[int, list[_Value]] = {}

    def add(self, place: Place, value: _Value) -> Sequence[_Value]:
        """Returns earlier values whose places are spelled like this one, but for case and Unicode form."""
        if earlier := self._near(key := hash(folded(place.real))):
            self._others.setdefault(key, []).append(value)
        else:
            self._first[key] = value
        return earlier

    def _near(self, key: int) -> Sequence[_Value]:
        return [self._first[key], *self._others.get(key, ())] if key in self._first else ()

    def among(self, values: Sequence[_Value], place: Place) -> Sequence[_Value]:
        return [value for value in values if self._aliases.are_one(place, self.place_of(value))]

    def at(self, place: Place) -> Sequence[_Value]:
        near = self._near(hash(folded(place.real)))
        return near and self.among(near, place)
