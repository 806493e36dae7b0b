"""Turns the URLs and patterns on a command line into the files and directories that they name.

It also decides which directory the --include and --exclude filters are relative to. If the user named a
directory, the filters are relative to that directory, as in ``sync``. For a pattern, they are relative to the
directory before the first wildcard. So with ``d/**/*.tmp``, the filter ``keep/`` applies to ``d/keep/a.tmp``.
"""

from __future__ import annotations

import errno
from collections.abc import Iterable
from typing import NamedTuple

from modfs._bulk import glob
from modfs._bulk.filters import Filter
from modfs._cli.console import Console
from modfs._model.errors import os_error
from modfs._model.info import Info
from modfs._model.urls import ancestors, as_directory, name_of, redact


class Source(NamedTuple):
    url: str
    #: This is the Info from the listing that matched a pattern. It is None for a name that the user wrote
    #: out, and for a match that is both a file and a directory.
    listed: Info | None = None
    #: This is the path of a match, relative to the directory before the pattern's first wildcard. It is None
    #: for a name that the user wrote out.
    matched_name: str | None = None

    @property
    def name(self) -> str:
        return name_of(self.url) if self.matched_name is None else self.matched_name


def pattern_in(console: Console, text: str) -> str | None:
    """Returns the glob pattern that an argument stands for, or None if the argument is a literal name.

    Text with wildcards is still literal if something has that very name, or if its scheme cannot list.
    """
    if not glob.has_magic(text):
        return None
    location = console.fs._engine.locate(text)
    if not location.store.driver.has("list") or console.fs.exists(text):
        return None
    if location.url.startswith("s3:") and "?versionId=" in text:
        raise ValueError("a URL cannot name a version; cat, stat and cp take --version-id")
    pattern = glob.as_pattern(text, console.fs.isdir)
    # To a shell "[^a]" is anything but "a", while to Python it is "a" or "^", which is nearly the opposite.
    if pattern and "[^" in pattern:
        raise ValueError(f"write '[!' in place of '[^' to leave characters out, in {redact(text)!r}")
    return pattern


def expand(console: Console, text: str) -> list[Source]:
    """Returns what one argument names, and expands it if it is a pattern."""
    if (written := pattern_in(console, text)) is None:
        return [Source(text)]
    locate = console.fs._engine.locate
    pattern, also_directories = locate(written), set[str]()
    found = glob.matches(
        locate, pattern, names_only=False, follow_links=False, also_directories=also_directories
    )
    if not found:
        pattern.store.names.check_bucket(pattern.path)
        raise os_error(errno.ENOENT, text, "nothing matches this pattern")
    start, sources = glob.split_at_wildcard(pattern.url)[0], []
    for url, info in sorted(found.items()):
        name = url[len(start) :].removesuffix("/")
        if info.is_dir and pattern.store.is_flat:
            url = as_directory(url)
        sources.append(Source(url, None if url in also_directories else info, name))
    return sources


def expand_all(console: Console, texts: Iterable[str]) -> list[Source]:
    return [source for text in texts for source in expand(console, text)]


def outermost(sources: list[Source]) -> list[Source]:
    """Drops each match that lies inside a directory that the same pattern matched, as ``**`` can cause."""
    folders = {
        as_directory(source.url)
        for source in sources
        if source.matched_name is not None and (source.listed is None or source.listed.is_dir)
    }
    return [source for source in sources if folders.isdisjoint(ancestors(source.url))]


def filter_of(console: Console) -> Filter:
    return Filter(console.args.include, console.args.exclude)


def check_filter(console: Console, filter: Filter, found: list[Source]) -> None:
    """Raises ValueError if the filters look like a mistake for these sources."""
    bases = {
        source.url.removesuffix("/").removesuffix(source.matched_name) or "."
        for source in found
        if source.matched_name is not None
    }
    filter.check([source.name for source in found], *map(console.fs._engine.locate, sorted(bases)))


def filter_inside(source: Source, filter: Filter) -> Filter:
    """Returns the filter for the names in a source that is a directory."""
    return filter.inside(as_directory(source.matched_name or ""))


def is_chosen(source: Source, filter: Filter, *, is_dir: bool, is_alone: bool) -> bool:
    """Says whether the filters choose a file, or let the command enter a directory.

    A name on the command line may come from a pattern that the shell expanded, and the directory that the
    filters are relative to is then unknown. So the excludes are also matched against each tail of the path:
    for ``d/keep/a``, against ``d/keep/a``, ``keep/a`` and ``a``. A directory is exempt from that if it is the
    only source (``is_alone``).
    """
    slash = "/" if is_dir else ""
    if source.matched_name is None and not (is_dir and is_alone):
        segments = source.url.rstrip("/").split("/")
        if source.url.startswith("/") or "://" in source.url:
            # Only the name and its parent are matched, since an exclude is not meant for distant ancestors
            # such as /tmp or a bucket.
            segments = segments[-2:]
        if any(filter.excludes("/".join(segments[at:]) + slash) for at in range(len(segments))):
            return False
    if not is_dir:
        return filter.chooses(source.name)
    return not source.matched_name or not filter.excludes(source.matched_name + slash)
