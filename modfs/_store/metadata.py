"""Remembers the Info of files for a short while, and forgets it everywhere when this process writes.

Absence, directories and listings are never remembered, so a change concerns one key.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._store.expiring import ExpiringLRUCache


class Known(NamedTuple):
    info: Info
    from_stat: bool  # a download's Info may lack fields, so it cannot answer a stat
    has_ranges: bool = True


_caches: dict[str, list[weakref.ref[MetadataCache]]] = {}


class MetadataCache:
    def __init__(self, scheme: str, ttl: float) -> None:
        self.entries: ExpiringLRUCache[str, Known] = ExpiringLRUCache(ttl, TUNING.metadata_entries)
        self.peek = self.entries._peek
        self._peers = _caches.setdefault(scheme, [])
        self._peers.append(weakref.ref(self, self._peers.remove))

    def stat(self, path: str, look: Callable[[], Info]) -> Info:
        def compute() -> Known:
            return Known(look(), from_stat=True)

        known = self.entries.get_or_compute(path, compute)
        if not known.from_stat:
            self.entries.delete(path)
            known = self.entries.get_or_compute(path, compute)
        if known.info.is_dir:
            self.entries.delete(path)
        return known.info if known.from_stat else look()

    def everywhere(self) -> list[ExpiringLRUCache[str, Known]]:
        """Other FileSystems of this process, and other credentials, must see a change too."""
        return [cache.entries for reference in self._peers.copy() if (cache := reference())]
