"""A store with the tiers that keep its bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from modfs._blocks.guesses import GuessQueue
from modfs._blocks.ram import RamTier
from modfs._model.info import Info, located
from modfs._model.settings import Settings
from modfs._store.connection import Connection
from modfs._store.store import Store

if TYPE_CHECKING:
    from modfs._blocks.disk import DiskTier


class Backend(Store):
    def __init__(
        self, connection: Connection, prefix: str, settings: Settings, ram: RamTier, disk: DiskTier | None
    ) -> None:
        super().__init__(connection, prefix, settings)
        self.ram, self.guesses = ram, GuessQueue(ram, self.link)
        self.uses_ram = self.is_cached and ram.budget >= ram.block_size
        self.disk = disk if connection.ops.store_id is not None and self.traits.cacheable else None

    def _drop(self, path: str) -> None:
        self.ram.invalidate((self, path))

    def _drop_tree(self, path: str) -> None:
        for key in list(self.ram.files):
            if isinstance(key, tuple) and key[0] is self and key[1].startswith(path):
                self.ram.invalidate(key)


class Place(NamedTuple):
    """A URL, resolved."""

    backend: Backend
    path: str

    @property
    def url(self) -> str:
        return self.backend.prefix + self.path

    def describe(self, info: Info) -> Info:
        return located(info, self.backend.prefix + self.path)


Locate = Callable[[str], Place]
