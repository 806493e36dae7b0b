"""The fsspec adapter's listing cache, which answers ``isfile``, ``info``, ``size`` and ``modified``.

pyarrow and DuckDB make those calls for each file of a listing, and would otherwise spend a round trip on
each. The entries are kept in the same kind of cache that serves ``metadata_ttl``. An entry is therefore
corrected as soon as a later reply contradicts it, or this process changes the file.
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
        # When ``get`` lists a folder and the first batch lacks the wanted file, it records the folder here,
        # so that it does not list that folder again.
        self._long_folder: str | None = None

    @contextlib.contextmanager
    def recording(self, location: Location) -> Iterator[None]:
        """Caches the files that any listing of the location's store returns while the block runs."""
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
        """Returns a file's Info from this cache or from that of ``metadata_ttl``. It sends no request."""
        store = location.store
        cache = self._by_store.get(store.identity)
        known = (cache and cache.get(store.key(location))) or store.trusted(location)
        # A listing that was asked only for names has no times.
        return known.info if known and known.info and known.info.mtime is not None else None

    def get(self, location: Location) -> Info | None:
        """Works like ``peek``, but may list a folder again if its listing expired while a job was using it.

        It lists the folder again after two cache misses in a row on files that were in that listing. One page
        of a listing costs one round trip, as a stat would, and also serves the files that follow.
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
            # An error can be ignored here, since the caller falls back on a stat, which will report it.
            with self.recording(location), contextlib.suppress(OSError):
                list(itertools.islice(store.names.children(folder), TUNING.listing_batch))
            if (info := self.peek(location)) is None:
                self._long_folder = folder
        return info

    def clear(self) -> None:
        self._by_store = {}
