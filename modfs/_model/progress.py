"""How a copy reports its progress."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from modfs._model.info import Info


@dataclass(frozen=True)
class Progress:
    """Each callback is optional."""

    #: This is called with the number of bytes to be copied, once that is known.
    on_total: Callable[[int], object] | None = None
    #: This is called with a count of bytes as they are copied, on whichever thread copies them.
    on_bytes: Callable[[int], object] | None = None
    #: This is called with each source file once it has been copied, on the caller's thread.
    on_file: Callable[[Info], object] | None = None

    def expect(self, size: int) -> None:
        if self.on_total:
            self.on_total(size)

    def advance(self, size: int) -> None:
        if self.on_bytes:
            self.on_bytes(size)


SILENT = Progress()
