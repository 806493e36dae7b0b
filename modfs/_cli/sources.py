"""Expands the patterns among the arguments of a command that changes no file."""

from __future__ import annotations

import errno
from collections.abc import Iterable
from typing import NamedTuple

from modfs._bulk import glob
from modfs._cli.console import Console
from modfs._model.errors import os_error
from modfs._model.info import Info
from modfs._model.urls import as_directory
from modfs._plan.names import parse, pattern_in
from modfs._runtime.tasks import wait


class Match(NamedTuple):
    url: str
    #: This is the Info from the listing that matched a pattern. It is None for a name that the user wrote
    #: out, and for a match that is both a file and a directory.
    listed: Info | None = None
    is_literal: bool = False


def expand(console: Console, text: str) -> list[Match]:
    """Returns what one argument names, and expands it if it is a pattern."""
    locate, also_directories = console.fs._engine.locate, set[str]()
    if not glob.has_magic(text) or (pattern := pattern_in(parse(locate, text))) is None:
        return [Match(text, is_literal=True)]
    found = glob.matches(
        locate, pattern, names_only=False, follow_links=False, also_directories=also_directories
    )
    if not found:
        wait(pattern.store.check_bucket(pattern.path))
        raise os_error(errno.ENOENT, text, "nothing matches this pattern")
    return [
        Match(
            as_directory(url) if info.is_dir and pattern.store.is_flat else url,
            None if url in also_directories else info,
        )
        for url, info in sorted(found.items())
    ]


def expand_all(console: Console, texts: Iterable[str]) -> list[Match]:
    return [match for text in texts for match in expand(console, text)]
