"""Provides a temporary local copy of a remote file or directory, for code that needs a real path."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator

from modfs._files.attributes import CopyOptions
from modfs._files.write_checks import check_request
from modfs._model import urls
from modfs._model.ops import WriteRequest
from modfs._plan.check import check
from modfs._plan.execute import execute
from modfs._plan.names import parse
from modfs._plan.place import Rule, place
from modfs._plan.select import Folders, Purpose, Wanted, select
from modfs._runtime.tasks import wait
from modfs._store.store import Locate, Location


def local_path(locate: Locate, location: Location, mode: str) -> Iterator[str]:
    def copy(source: str, target: str) -> None:
        wanted = Wanted(purpose=Purpose.COPY, folders=Folders.ENTER_UNLESS_FILE)
        sources = select(locate, [parse(locate, source)], wanted)
        execute(check(place(locate, sources, parse(locate, target), Rule.EXACT, CopyOptions())))

    if mode not in ("r", "w"):
        raise ValueError(f"the mode of local_path is 'r' or 'w', not {mode!r}")
    if mode == "w":
        check_request(location._replace(path=location.path.removesuffix("/")), WriteRequest())
    elif location.store.connection.scheme == urls.LOCAL_SCHEME:
        wait(location.store.stat(location.path))
        yield location.path
        return
    url = location.url if location.store.prefix else urls.absolute(location.path)
    with tempfile.TemporaryDirectory(prefix="modfs-") as folder:
        # We keep the end of a long name, because libraries tell the format by the suffix. Sixty characters
        # take at most 240 bytes in UTF-8, which fits the usual limit of 255 bytes for a file name.
        name = urls.name_of(location.url)[-60:]
        path = os.path.join(folder, name if urls.is_plain_relative(name) else "file")
        if mode == "r":
            copy(url, path)
        yield path
        if mode == "w":
            copy(path, url)
