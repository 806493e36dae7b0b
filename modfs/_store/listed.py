"""The names and sizes that listings gave lately. They are hints for reading ahead, and answer nothing."""

from __future__ import annotations

import time

from modfs._model.tuning import TUNING


class Listed:
    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self._since = time.monotonic()

    def room(self) -> int:
        """A listing that is too long keeps its start, which is what is read first."""
        now = time.monotonic()
        if len(self.sizes) >= TUNING.listed_files and now - self._since > TUNING.listed_seconds:
            self.sizes = {}
        if len(self.sizes) < TUNING.listed_files:
            self._since = now
        return TUNING.listed_files - len(self.sizes)
