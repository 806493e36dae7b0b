"""A store with the tiers that keep its bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from modfs._blocks.guesses import GuessQueue
from modfs._blocks.ram import RamTier
from modfs._model.info import Info, located
from modfs._model.settings import Settings
from modfs._model.urls import VersionedPath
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
        self.driver.notes_names = self.uses_ram and settings.prefetch is True and settings.metadata_ttl > 0
        self.ahead: Any = None  # the notes of the read-ahead across files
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

    @property
    def server(self) -> tuple[Connection, str]:
        """A fast path is given only places that have this in common."""
        return self.backend.connection, self.path.partition("/")[0] if self.backend.traits.hosts else ""

    def at_version(self, version_id: str | None) -> Place:
        if version_id is None:
            return self
        if not isinstance(version_id, str) or not version_id:
            raise ValueError(f"version_id takes the str in Info.version_id, not {version_id!r}")
        self.backend.driver.require("versions", self.path)
        path = VersionedPath(self.path)
        path.version_id = version_id
        return Place(self.backend, path)

    def describe(self, info: Info) -> Info:
        return located(info, self.backend.prefix + self.path)


Locate = Callable[[str], Place]
