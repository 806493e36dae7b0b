"""The files that recent listings have named. They say what to prefetch, and never answer a call."""

from __future__ import annotations

import time
from collections.abc import Iterable

from modfs._model.info import Info
from modfs._model.tuning import TUNING


class ListedFiles:
    def __init__(self) -> None:
        #: The version and the size of each file that is not empty, by its path.
        self.files: dict[str, tuple[str, int]] = {}
        self._had_room_at = time.monotonic()

    def add(self, directory: str, infos: Iterable[Info]) -> None:
        """A listing that is too long keeps its start, since that is read first."""
        now = time.monotonic()
        if len(self.files) >= TUNING.listed_files and now - self._had_room_at > TUNING.listed_seconds:
            self.files = {}
        files = self.files
        if len(files) < TUNING.listed_files:
            self._had_room_at = now
        for info in infos:
            if info.size and info.version and not info.is_dir and len(files) < TUNING.listed_files:
                files[directory + info.name] = (info.version, info.size)
