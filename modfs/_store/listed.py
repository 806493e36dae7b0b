"""Remembers the files that recent listings have named.

They are used only to choose what to prefetch, and never to answer a call, so a stale entry cannot give a
wrong result.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from modfs._model.info import Info
from modfs._model.tuning import TUNING


class ListedFiles:
    def __init__(self) -> None:
        #: This maps the path of each file that is not empty to its version and size.
        self.files: dict[str, tuple[str, int]] = {}
        self._had_room_at = time.monotonic()

    def add(self, directory: str, infos: Iterable[Info]) -> None:
        """Records files until the table is full. It keeps a long listing's start, which is read first.

        A table that has been full for ``listed_seconds`` is emptied, to make room for newer listings.
        """
        now = time.monotonic()
        if len(self.files) >= TUNING.listed_files and now - self._had_room_at > TUNING.listed_seconds:
            self.files = {}
        files = self.files
        if len(files) < TUNING.listed_files:
            self._had_room_at = now
        for info in infos:
            if info.size and info.version and not info.is_dir and len(files) < TUNING.listed_files:
                files[directory + info.name] = (info.version, info.size)
