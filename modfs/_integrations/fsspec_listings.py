"""fsspec's usual listing cache, which answers ``isfile``, ``info``, ``size`` and ``modified``.

pyarrow and DuckDB make those calls for each file of a listing, and would otherwise spend a round trip on
each. The entries are kept in the same kind of cache that serves ``metadata_ttl``. So whatever a later reply
shows, and whatever this process changes, corrects them at once.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._store.freshness import TrustedVersions
from modfs._store.store import Location


class Listings:
    def __init__(self, options: Mapping[str, Any]) -> None:
        names = ("use_listings_cache", "listings_expiry_time")
        self.options = {name: options[name] for name in names if name in options}
        seconds = options.get("listings_expiry_time")
        self._seconds = TUNING.fsspec_listing_seconds if seconds is None else float(seconds)
        self.is_on = options.get("use_listings_cache", True) is not False and self._seconds > 0
        self._by_store: dict[Hashable, TrustedVersions] = {}
        self._last_miss: Location | None = None
        self._long_folder: str | None = None  # one in which renewing the listing did not help

    @contextlib.contextmanager
    def recording(self, location: Location) -> Iterator[None]:
        """Remembers the files in the listings that are made of that store inside the block."""
        store = location.store
        if not self.is_on or not store.is_cached:
            yield
            return
        if store.identity not in self._by_store:
            self._by_store.setdefault(store.identity, TrustedVersions(store.identity, self._seconds))
        listers = self._by_store[store.identity].listers
        listers.append(store.connection)
        try:
            yield
        finally:
            listers.remove(store.connection)

    def peek(self, location: Location) -> Info | None:
        """Returns a file's Info if a listing of this adapter vouches for it, or ``metadata_ttl`` does."""
        store = location.store
        cache = self._by_store.get(store.identity)
        known = (cache and cache.get(store.key(location))) or store.trusted(location)
        # A listing that was asked only for names has no times.
        return known.info if known and known.info and known.info.mtime is not None else None

    def get(self, location: Location) -> Info | None:
        """Is like ``peek``, but may renew a listing that has expired under a job which is still using it.

        It takes the second miss in a row among the listed files of a folder as the sign of such a job. One
        page of a listing costs the same round trip as the stat would, and also serves the files that follow.
        """
        if info := self.peek(location):
            return info
        store, folder = location.store, location.path[: location.path.rfind("/") + 1]
        if (
            store.identity not in self._by_store
            or not store.listed
            or location.path not in store.listed.files
        ):
            return None
        previous, self._last_miss = self._last_miss, location
        if previous is None or previous == location or not previous.path.startswith(folder):
            return None
        if folder != self._long_folder and location.version_id is None:
            with self.recording(location), contextlib.suppress(OSError):  # the stat will tell what is wrong
                list(itertools.islice(store.names.children(folder), TUNING.listing_batch))
            if (info := self.peek(location)) is None:
                self._long_folder = folder
        return info

    def clear(self) -> None:
        self._by_store = {}
