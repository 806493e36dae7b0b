"""Finds out which version of a file is there now, in one round trip.

There are three ways, and the first that applies is taken:

1. The user's ``metadata_ttl`` lets us trust what we saw before, and no request is made.
2. The bytes that the caller wants first are cached. A check with no body confirms their version.
3. Otherwise the request for those bytes is the check, since its reply names the version.

In these functions ``first`` is the range that will be read first. If it starts below 0, it counts from the
end of the file. For a handle that range is only a prediction, so with ``is_handle`` the second way is taken
if any part of the file is cached. ``needs`` says how much of the version's Info the caller will look at.
"""

from __future__ import annotations

import errno
import time
from collections.abc import Hashable

from modfs._files.open_version import disk_key, lower_tiers
from modfs._model.errors import changed, os_error
from modfs._runtime.report import AVOIDABLE, report
from modfs._runtime.tasks import Coro
from modfs._store import freshness
from modfs._store.fetch import Fetched, fetch
from modfs._store.freshness import Detail
from modfs._store.store import Location


async def find_version(
    location: Location, first: range, if_version: str | None = None, needs: Detail = Detail.HEADERS
) -> Fetched:
    """Serves a new handle."""
    # A condition must be checked against the store, even within the ``metadata_ttl``.
    if if_version is not None:
        location.store.distrust(location)
    try:
        found = await trusted(location, first, needs) or await ask_store(
            location, first, needs, is_handle=True
        )
    except FileNotFoundError as error:
        raise await location.store.explain_absence(location.path, error) from None
    if if_version is not None and found.info.version != if_version:
        if found.spool:
            found.spool.close()
        raise changed(location.url, f"the version is {found.info.version!r}, not {if_version!r}")
    return found


async def trusted(location: Location, first: range, needs: Detail = Detail.VERSION) -> Fetched | None:
    """Returns the version that ``metadata_ttl`` lets us use without revalidating it, if there is one.

    It makes no request, and stays on the caller's thread.
    """
    known = location.store.trusted(location)
    if known is None or known.info is None or known.detail < needs:
        return None
    if known.info.version is None or known.info.size is None:
        return None
    if known.detail == Detail.VERSION and known.info.size:
        # We know the file only from a listing, which lacks its headers. If its bytes are not cached, we
        # return None, since the download that is needed anyway also brings the headers.
        file = location.store.ram.files.get(location.store.ram_key(location))
        if (file is None or file.version != known.info.version) and not await _is_on_disk(location, first):
            return None
    return Fetched(known.info, known.detail)


def ask_store(
    location: Location, first: range, needs: Detail = Detail.VERSION, *, is_handle: bool = False
) -> Coro[Fetched]:
    """Whatever bytes come with the answer are in the caches when it returns."""
    return location.store.run(
        _ask_and_report if location.store.is_reported else _ask_store, location, first, needs, is_handle
    )


async def _ask_and_report(location: Location, first: range, needs: Detail, is_handle: bool) -> Fetched:
    """Under a ``metadata_ttl``, a cached file needs no request, and listed files are fetched ahead."""
    store = location.store
    if store.trusted_versions:
        return await _ask_store(location, first, needs, is_handle)
    is_in_turn = store.listed and location.path in store.listed.files and not location.channel.requests.held
    is_cached = store.ram_key(location) in store.ram.files or await _is_on_disk(location, first)
    if not (is_in_turn or is_cached):
        return await _ask_store(location, first, needs, is_handle)
    with report.timing(AVOIDABLE, location.url):
        return await _ask_store(location, first, needs, is_handle)


async def _ask_store(location: Location, first: range, needs: Detail, is_handle: bool) -> Fetched:
    store, began, waiting_since = location.store, freshness.clock(), time.monotonic()
    if store.names_directory(location.path):
        await store.check_file_name(location.path)
    if store.is_inline:  # It has no caches, and no request to share.
        return await fetch(location, first.start, len(first))
    key = store.ram_key(location)
    try:
        flights, flight = store.connection.flights, (key, first.start)
        # Callers that open one file together should not each download its start. The others wait for the
        # first, and then find the bytes cached.
        if store.uses_ram and flight in flights:
            await flights.wait(flight)
        may_be_cached = store.disk or store.trusted_versions or key in store.ram.files
        if may_be_cached and (found := await _check(location, key, first, needs, is_handle, began)):
            return found
        if store.uses_ram and flight not in flights:
            return await flights.share(flight, download, location, first, needs, key)
        return await download(location, first, needs, key)
    finally:
        store.counters.add_wait(waiting_since)


async def _check(
    location: Location, key: Hashable, first: range, needs: Detail, is_handle: bool, began: float
) -> Fetched | None:
    """Revalidates the cached bytes by asking for the file's Info alone.

    It returns None if the caller should download instead, as when the bytes are unlikely to be cached.
    """
    store = location.store
    file = store.ram.files.get(key)
    if store.trusted_versions:
        # A reply or a prefetch may have made a trusted version usable since the caller last checked.
        if found := await trusted(location, first, needs):
            return found
        if file and (known := store.trusted(location)) and known.info and known.info.version != file.version:
            return None  # A listing has shown that the cached bytes are outdated.
    if file is None or not file.extents:
        is_cached = False
    elif first.start < 0:
        is_cached = not file.first_gap(max(0, file.size + first.start), file.size)
    else:
        is_cached = is_handle or not file.first_gap(first.start, min(first.stop, file.size))
    if not is_cached and not (store.disk and await _is_on_disk(location, first)):
        return None
    try:
        info = await store.check(location, began)
    except PermissionError:  # A store may allow a download to a caller who may not ask for metadata.
        return None
    if info.is_dir:
        raise os_error(errno.EISDIR, location.url)
    return None if info.version is None or info.size is None else Fetched(info, Detail.FULL)


async def _is_on_disk(location: Location, first: range) -> bool:
    disk = location.store.disk
    return disk is not None and await disk.may_hold(disk_key(location), first.start)


async def download(location: Location, first: range, needs: Detail, key: Hashable = None) -> Fetched:
    """Fetches the range from whichever version is there, and puts it in the caches. See ``Store.run``."""
    store = location.store
    start, length = first.start, len(first)
    if store.is_cached and start >= 0:
        step = store.ram.block_size
        start = first.start - first.start % step
        length = first.stop + -first.stop % step - start
    if store.disk is None:
        found = await fetch(location, start, length)
    else:
        found = await _download_to_disk(location, start, length, needs)
    if store.uses_ram and found.data and found.info.version is not None:
        file = store.ram.entry(
            store.ram_key(location) if key is None else key, found.info.version, found.info.size or 0
        )
        store.ram.seed(file, found.start, found.data)
    return found


async def _download_to_disk(location: Location, start: int, length: int, needs: Detail) -> Fetched:
    """Downloads into the disk cache. If several processes open a file at once, only the first downloads."""
    store = location.store
    assert store.disk is not None
    async with store.disk.first_download(disk_key(location), start) as is_stored_now:
        if is_stored_now and (
            found := await _check(location, None, range(start, start + 1), needs, False, freshness.clock())
        ):
            return found
        # The disk cache keeps only whole blocks, and a range that counts from the end may start inside one.
        # So we fetch an extra block, to be sure that the blocks which are kept cover the range.
        extra = store.disk.block_size if start < 0 else 0
        found = await fetch(location, start, length + extra)
        if found.data and (entry := lower_tiers(location, found.info)[1]):
            await entry.keep(found.start, found.data)
        return found
