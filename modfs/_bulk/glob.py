"""Expands glob patterns with as few listings as possible, since each remote listing costs requests.

A pattern is matched one segment at a time, against the directories that have matched so far. A literal
segment needs no listing. A segment with wildcards lists each of those directories (``_Level``). At the first
``**``, one recursive listing of each directory serves the whole rest of the pattern (``_Deep``).
"""

from __future__ import annotations

import errno
import fnmatch
import functools
import re
from collections.abc import Awaitable, Callable

from modfs._bulk.tree import child_url, has_directory_beside
from modfs._model.errors import ABSENT
from modfs._model.info import DIRECTORY, SOME_FILE, Info
from modfs._model.urls import as_directory
from modfs._runtime import mapping
from modfs._runtime.tasks import wait
from modfs._store.driver import Listing
from modfs._store.store import Locate, Location

_Place = tuple[str, Location]  # This is a path as the pattern spells it, and where that is.
MAX_SEGMENTS, MAX_WILDCARDS = 256, 256
_MAGIC = re.compile(r"[*?[]")
_ESCAPED = re.compile(r"\[([*?[])\]")
_LITERAL_START = re.compile(r"(?:\[[*?[]\]|[^*?[])*")


def escape(text: str) -> str:
    return _MAGIC.sub(r"[\g<0>]", text)


def has_magic(text: str) -> bool:
    return _MAGIC.search(text) is not None


def has_only_brackets(segment: str) -> bool:
    """Says whether a segment has wildcards, and brackets are the only ones."""
    unescaped = _ESCAPED.sub("", segment)
    return "[" in unescaped and "*" not in unescaped and "?" not in unescaped


def as_pattern(text: str, is_dir: Callable[[str], bool]) -> str | None:
    """Escapes the longest prefix that names an existing directory. Returns None if no wildcard is left."""
    folder = text
    while has_magic(folder := folder.rpartition("/")[0]):
        if is_dir(folder):
            rest = text[len(folder) :]
            return escape(folder) + rest if has_magic(rest) else None
    return text


def split_at_wildcard(pattern: str) -> tuple[str, str]:
    """Returns the directory before the first wildcard, unescaped, and the rest of the pattern."""
    literal = _LITERAL_START.match(pattern)[0]  # type: ignore[index]
    end = literal.rfind("/") + 1
    return _ESCAPED.sub(r"\1", literal[:end]), pattern[end:]


def _literal_start(segment: str) -> tuple[str, bool]:
    """Returns the text before the first wildcard, and whether that is the whole segment."""
    start = _LITERAL_START.match(segment)[0]  # type: ignore[index]
    return _ESCAPED.sub(r"\1", start), len(start) == len(segment)


def _matcher(segment: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(segment)).match


def matches(
    locate: Locate,
    pattern: Location,
    *,
    names_only: bool = True,
    keeps_infos: bool = True,
    follow_links: bool = True,
    also_directories: set[str] | None = None,
) -> dict[str, Info]:
    """Returns each matching URL with the Info from its listing, in no particular order.

    A caller who wants details only for a cache that watches the listings can turn ``keeps_infos`` off.

    ``follow_links`` says whether ``**`` descends into links to directories. On a flat store a URL may name
    both a file and a directory. The result then has the file, and the URL is added to ``also_directories``.
    """
    store = pattern.store
    segments = pattern.path.split("/")
    if len(segments) > MAX_SEGMENTS or len(_MAGIC.findall(_ESCAPED.sub("", pattern.path))) > MAX_WILDCARDS:
        raise ValueError(f"a pattern may have {MAX_SEGMENTS} segments and {MAX_WILDCARDS} wildcards at most")
    if store.traits.buckets and not _literal_start(segments[0])[1]:
        raise ValueError(f"a pattern cannot match buckets: {pattern.url!r}")
    only_directories = len(segments) > 1 and not segments[-1]
    if only_directories:
        segments.pop()
    search = _Search(locate, store.prefix, only_directories, names_only, keeps_infos)
    directories = [""]
    for index, segment in enumerate(segments):
        literal, is_literal = _literal_start(segment)
        is_last = index == len(segments) - 1
        if is_literal and not is_last:
            directories = [f"{directory}{literal}/" for directory in directories]
            continue
        step: Callable[[_Place], Awaitable[list[str]]]
        if is_literal:
            step = functools.partial(search.existing, finds_markers=also_directories is not None)
            directories = [directory + literal + "/" * only_directories for directory in directories]
        elif segment == "**":
            step = _Deep(search, _listed_segments(segments[index:], pattern), follow_links).matches
        else:
            step = _Level(search, segment, literal, is_last).matches
        places = [(directory, search.locate(directory)) for directory in directories]
        directories = [
            path for paths in wait(mapping.gather(step, places, store.concurrency)) for path in paths
        ]
        if segment == "**":
            break
    if also_directories is not None:
        also_directories.update(store.prefix + path for path in search.folders if path in search.files)
    found: dict[str, Info] = {}
    while directories:  # Each path is let go as its URL is made, which halves the memory of a long listing.
        if path := directories.pop():
            found.setdefault(store.prefix + path, search.files.pop(path, DIRECTORY))
    return found


def _listed_segments(segments: list[str], pattern: Location) -> list[str]:
    """Prepares segments that are to be matched against a listing, which has no "." or ".." in it."""
    if pattern.store.is_flat:  # In a key they are ordinary names.
        return segments
    if ".." in segments or segments[-1] in ("", "."):
        raise ValueError(f"after '**', a pattern cannot have '..', or end in '.' or '//': {pattern.url!r}")
    return [segment for segment in segments if segment not in ("", ".")]


class _Search:
    def __init__(
        self, locate: Locate, prefix: str, only_directories: bool, names_only: bool, keeps_infos: bool
    ) -> None:
        self.files: dict[str, Info] = {}
        self.folders: set[str] = set()
        self.names_only, self.keeps_infos = names_only, keeps_infos and not names_only
        self._locate, self._prefix, self.only_directories = locate, prefix, only_directories

    def locate(self, path: str) -> Location:
        # The leading "./" keeps a local name such as "a:/" from being parsed as a URL.
        return self._locate(self._prefix + path if self._prefix or path[:1] == "/" else "./" + path)

    async def existing(self, place: _Place, *, finds_markers: bool) -> list[str]:
        """With ``finds_markers``, it asks whether an empty file stands for a directory of its name."""
        path, location = place
        store, located, _ = location
        try:
            info = self.files[path] = await store.stat(located)
        except ABSENT:
            self.files[path] = Info()
            # A dangling link has no stat, but its name exists and so it matches.
            return [path] if not self.only_directories and await store.is_link(located) else []
        if finds_markers and info.size == 0 and not info.is_dir and await has_directory_beside(location):
            self.folders.add(path)
        return [path]

    async def listed(self, listing: Listing) -> Listing:
        """Yields the entries. A missing directory or a link loop has none, and other errors are raised."""
        try:
            async for batch in listing:
                yield batch
        except OSError as error:
            if not isinstance(error, ABSENT) and error.errno != errno.ELOOP:
                raise

    def result(self, directory: str, name: str) -> str:
        path = directory + name if self.only_directories else child_url(directory, name)
        if name.endswith("/"):
            self.folders.add(path)
        return path


class _Level:
    """Matches one segment that has wildcards against the children of a directory."""

    def __init__(self, search: _Search, segment: str, literal: str, is_last: bool) -> None:
        self._search, self._match, self._literal, self._is_last = search, _matcher(segment), literal, is_last

    async def matches(self, place: _Place) -> list[str]:
        search = self._search
        directory, (store, path, _) = place
        found = []
        async for batch in search.listed(store.children(path, self._literal, names_only=search.names_only)):
            for name, info in batch:
                if not name or not self._match(name.removesuffix("/")):
                    continue
                if not self._is_last or search.only_directories:
                    found += [directory + name] if name.endswith("/") else []
                    continue
                found.append(match := search.result(directory, name))
                if not info.is_dir:
                    search.files[match] = info if search.keeps_infos else SOME_FILE
        return found


class _Deep:
    """Matches the rest of a pattern, from its first ``**`` on, against one recursive listing.

    It works as a nondeterministic automaton. A state is the number of segments that a path has matched. Since
    ``**`` (None in ``_matchers``) can match any number of names, a path has a set of states. Each folder's
    set is computed once and reused for everything in that folder.
    """

    def __init__(self, search: _Search, segments: list[str], follow_links: bool) -> None:
        self._search, self._follow_links = search, follow_links
        self._matchers = [None if segment == "**" else _matcher(segment) for segment in segments]

    def _closure(self, states: set[int]) -> frozenset[int]:
        """Adds the states that are reached when a ``**`` matches no name at all."""
        for state, matcher in enumerate(self._matchers):
            if matcher is None and state in states:
                states.add(state + 1)
        return frozenset(states)

    def _advance(self, states: frozenset[int], name: str) -> set[int]:
        live = ((state, self._matchers[state]) for state in states if state < len(self._matchers))
        return {
            state if match is None else state + 1 for state, match in live if match is None or match(name)
        }

    async def matches(self, place: _Place) -> list[str]:
        search, end = self._search, len(self._matchers)
        directory, (store, path, _) = place
        states, found = {"": self._closure({0})}, []
        ends_deep = (last := self._matchers[-1]) is None
        entries = store.descendants(path, follow_links=self._follow_links, names_only=search.names_only)

        def enter(path: str) -> None:
            parent = ""
            for folder in path.split("/")[:-1]:
                if (child := f"{parent}{folder}/") not in states:
                    before = states[parent]
                    advanced = self._advance(before, folder)
                    states[child] = self._closure(set(advanced))
                    if end in advanced or (ends_deep and end - 1 in before):
                        found.append(search.result(directory, child))
                    if ends_deep and end - 1 in self._closure(self._advance(before - {end - 1}, folder)):
                        # A pattern such as "d/**" also matches "d/" itself.
                        found.append(directory + child)
                parent = child

        async for batch in search.listed(entries):
            for name, info in batch:
                if (folder := name[: (cut := name.rfind("/") + 1)]) not in states:
                    enter(folder)
                is_candidate = cut < len(name) and end - 1 in states[folder] and not search.only_directories
                if is_candidate and (last is None or last(name[cut:])):
                    found.append(match := directory + name)
                    search.files[match] = info if search.keeps_infos else SOME_FILE
        if end in states[""] and directory and await store.is_dir(as_directory(path)):
            found.append(directory)
        return found
