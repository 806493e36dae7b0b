"""Stands a local file or directory in for a remote one."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator

from modfs._blocks.backend import Locate, Place
from modfs._bulk.tree_copy import copy_tree
from modfs._files import copying
from modfs._files.sink import check_request
from modfs._model import urls
from modfs._model.ops import WriteRequest


def local_path(locate: Locate, place: Place, mode: str) -> Iterator[str]:
    def copy(source: Place, target: Place) -> None:
        if source.backend.names.stat(source.path).is_dir:
            copy_tree(locate, source, target, WriteRequest())
        else:
            copying.copy(source, target, WriteRequest())

    if mode not in ("r", "w"):
        raise ValueError(f"the mode of local_path is 'r' or 'w', not {mode!r}")
    if mode == "w":
        check_request(place._replace(path=place.path.removesuffix("/")), WriteRequest())
    elif place.backend.connection.scheme == urls.LOCAL_SCHEME:
        place.backend.names.stat(place.path)
        yield place.path
        return
    with tempfile.TemporaryDirectory(prefix="modfs-") as folder:
        name = urls.name_of(place.url)[-60:]  # libraries look at the suffix
        path = os.path.join(folder, name if urls.is_plain_relative(name) else "file")
        if mode == "r":
            copy(place, locate(path))
        yield path
        if mode == "w":
            copy(locate(path), place)
