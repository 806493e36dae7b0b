"""Turns the URLs and patterns on a command line into the files and directories that they name."""

from __future__ import annotations

import errno
from collections.abc import Iterable
from typing import NamedTuple

from modfs._bulk import glob
from modfs._bulk.filters import Filter
from modfs._cli.console import Console
from modfs._model.errors import os_error
from modfs._model.info import Info
from modfs._model.urls import as_directory, name_of


class Source(NamedTuple):
    url: str
    #: This is the Info from the listing that matched a pattern. It is None for a literal name.
    listed: Info | None = None


def expand(console: Console, text: str) -> list[Source]:
    """Returns what one argument names, and expands it if it is a pattern.

    The text is taken literally if something has that exact name, or if its scheme cannot list.
    """
    if not glob.has_magic(text):
        return [Source(text)]
    locate = console.fs._engine.locate
    pattern = locate(text)
    if not pattern.store.driver.has("list") or console.fs.exists(text):
        return [Source(text)]
    if pattern.url.startswith("s3:") and "?versionId=" in text:
        raise ValueError("a URL cannot name a version; cat, stat and cp take --version-id")
    found = glob.matches(locate, pattern, names_only=False, follow_links=False)
    if not found:
        pattern.store.names.check_bucket(pattern.path)
        raise os_error(errno.ENOENT, text, "nothing matches this pattern")
    # With its slash, a directory cannot be taken for a file of the same name.
    is_flat = pattern.store.is_flat
    return [
        Source(as_directory(url) if info.is_dir and is_flat else url, info)
        for url, info in sorted(found.items())
    ]


def expand_all(console: Console, texts: Iterable[str]) -> list[Source]:
    return [source for text in texts for source in expand(console, text)]


def outermost(sources: list[Source]) -> list[Source]:
    """Leaves out each source that is inside another source, as happens with ``**``."""
    folders = {as_directory(source.url) for source in sources if source.listed and source.listed.is_dir}

    def is_inside(url: str) -> bool:
        return any(url[: at + 1] in folders for at in range(len(url) - 1) if url[at] == "/")

    return [source for source in sources if not is_inside(source.url)]


def filter_of(console: Console) -> Filter:
    return Filter(console.args.include, console.args.exclude)


def is_chosen(source: Source, filter: Filter, *, is_dir: bool) -> bool:
    """Applies the filters to a source's own name. A directory that the user named is always entered."""
    if not is_dir:
        return filter.chooses(name_of(source.url))
    return source.listed is None or not filter.excludes(name_of(source.url) + "/")
