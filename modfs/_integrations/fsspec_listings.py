"""The fsspec adapter's listing cache, which answers calls about one file, such as ``isfile`` and ``size``.

fsspec, pyarrow and DuckDB make those for each file of a listing, and would otherwise spend a round trip on
each. The entries are kept in the same kind of cache that serves ``metadata_ttl``. An entry is therefore
corrected as soon as a later reply contradicts it, or this process changes the file.

A size from this cache may be outdated, and a caller who reads that many bytes would get a cut file. So each
such size is remembered until the file is read, and a read that finds another size fails, once.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from modfs._model.errors import changed
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._runtime.tasks import flatten
from modfs._store import freshness
from modfs._store.freshness import FileKey, Observation, TrustedVersions
from modfs._store.store import Location


class _Listed(TrustedVersions):
    """Every reply has to update every cache, so all the adapters of one connection share this one."""

    def __init__(self, identity: Hashable, ttl: float) -> None:
        super().__init__(identity, ttl)
        #: For each file, this has the size that each adapter last gave from the cache.
        self.given: dict[FileKey, dict[object, int | None]] = {}
        #: The listings of the current call may add this many more files.
        self.room = 0

    def update(self, observations: Sequence[tuple[FileKey, Observation]], *, is_own: bool) -> None:
        if is_own:
            is_own, self.room = self.room > 0, self.room - len(observations)
        super().update(observations, is_own=is_own)

    def note_own_change(self, key: FileKey) -> None:
        """A job that changes a file itself knows that the old size no longer holds."""
        self.given.pop(key, None)


_shared: weakref.WeakValueDictionary[tuple[object, float], _Listed] = weakref.WeakValueDictionary()


class Listings:
    def __init__(self, options: Mapping[str, Any]) -> None:
        names = ("use_listings_cache", "listings_expiry_time")
        self.options = {name: options[name] for name in names if name in options}
        seconds = options.get("listings_expiry_time", options.get("cache_timeout"))
        self._seconds = TUNING.fsspec_listing_seconds if seconds is None else float(seconds)
        self.is_on = options.get("use_listings_cache", True) is not False and self._seconds > 0
        self._caches: dict[object, _Listed] = {}
        # An entry counts only if it is no older than this adapter's first listing since ``clear``.
        self._since = float("inf")
        self._token = object()
        #: These are the URLs of the folders that pyarrow has listed last.
        self.arrow_folders = collections.deque[str](maxlen=64)
        self._last_miss: Location | None = None
        # When ``get`` lists a folder and the first batch lacks the wanted file, it records the folder here,
        # so that it does not list that folder again.
        self._long_folder: str | None = None

    @contextlib.contextmanager
    def recording(self, location: Location) -> Iterator[None]:
        """Caches the files that any listing of the location's store returns while the block runs."""
        store, connection = location.store, location.store.connection
        if not self.is_on or not store.is_cached:
            yield
            return
        if connection not in self._caches:
            key = (connection, self._seconds)
            self._caches[connection] = _shared.get(key) or _shared.setdefault(
                key, _Listed(store.identity, self._seconds)
            )
        self._since = min(self._since, freshness.clock())
        self._caches[connection].room = TUNING.fsspec_listed_files
        listers = self._caches[connection].listers
        listers.append(connection)
        try:
            yield
        finally:
            listers.remove(connection)

    def peek(self, location: Location) -> Info | None:
        """Returns a file's Info from this cache or from that of ``metadata_ttl``. It sends no request."""
        store = location.store
        cache = self._caches.get(store.connection)
        known = cache.get(store.key(location)) if cache else None
        if known is None or known.asked_at < self._since:
            known = store.trusted(location)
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
        has_listed = store.connection in self._caches and self._since < float("inf")
        if not has_listed or not store.listed or location.path not in store.listed.files:
            return None
        previous, self._last_miss = self._last_miss, location
        if previous is None or previous == location or not previous.path.startswith(folder):
            return None
        if folder != self._long_folder and location.version_id is None:
            # An error can be ignored here, since the caller falls back on a stat, which will report it.
            with self.recording(location), contextlib.suppress(OSError):
                list(itertools.islice(flatten(store.children(folder)), TUNING.listing_batch))
            if (info := self.peek(location)) is None:
                self._long_folder = folder
        return info

    def known_to_arrow(self, location: Location) -> Info | None:
        """Works like ``peek``, for a file whose size pyarrow has been told."""
        is_told = self.has_given_size(location) or location.url.startswith(tuple(self.arrow_folders))
        listed = self.peek(location) if is_told and location.version_id is None else None
        # A store may decompress an encoded file as it sends it, and the listed size is then not the reader's.
        return None if listed is None or listed.content_encoding else listed

    def note_given_size(self, location: Location, size: int | None, *, is_fresh: bool) -> None:
        if cache := self._caches.get(location.store.connection):
            key = location.store.key(location)
            if is_fresh:
                cache.given.get(key, {}).pop(self._token, None)
                return
            if len(cache.given) >= TUNING.trusted_files:
                cache.given = dict(list(cache.given.items())[TUNING.trusted_files // 2 :])
            cache.given.setdefault(key, {})[self._token] = size

    def has_given_size(self, location: Location) -> bool:
        cache = self._caches.get(location.store.connection)
        return cache is not None and self._token in cache.given.get(location.store.key(location), ())

    def check_given_size(self, location: Location, size: int | None) -> None:
        """Raises if a file that is being read has another size than was given for it, but only once."""
        if cache := self._caches.get(location.store.connection):
            sizes = cache.given.get(location.store.key(location), {})
            if (given := sizes.get(self._token, size)) != size:
                sizes.pop(self._token, None)
                raise changed(
                    location.url, f"a listing gave its size as {given}, but it now has {size} bytes"
                )

    def clear(self) -> None:
        self._since = float("inf")
