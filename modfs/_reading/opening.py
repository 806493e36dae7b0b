"""The first look at a file: one GET that brings its metadata along with its first bytes."""

from __future__ import annotations

import contextlib

from modfs._layers.backend import Place
from modfs._layers.download import Opened
from modfs._layers.metadata import Known
from modfs._ops import Download
from modfs._reading.cached import CachedSnapshot, disk_identity
from modfs._reading.snapshot import Snapshot, SpooledSnapshot
from modfs._settings import KIB

_HEAD_BYTES = 256 * KIB


def head_bytes(place: Place) -> int:
    """How much to ask for when nothing says what a handle will read. Many handles each get less."""
    store = place.backend.store
    if store.budget < store.block_size:
        return _HEAD_BYTES
    return max(1, min(_HEAD_BYTES, store.budget // 16 // (store.handles + 1)))


def known(snapshot: Snapshot) -> Known:
    return Known(snapshot.info, from_stat=False, has_ranges=isinstance(snapshot, CachedSnapshot))


def take_snapshot(place: Place, start: int, stop: int, *, fresh: bool = False) -> Snapshot:
    """Makes no request for a file seen lately, and otherwise fetches the range with the metadata."""
    backend, path = place
    backend.names.check_file_name(path)
    entries, mine = backend.metadata.entries, list[Snapshot]()

    def look() -> Known:
        mine.append(fresh_snapshot(place, start, stop))
        return known(mine[0])

    if fresh:
        entries.delete(path)
    info, _, has_ranges = entries.get_or_compute(path, look)
    if mine:
        return mine[0]
    if has_ranges and not info.is_dir and info.version is not None and info.size is not None:
        return CachedSnapshot(place, info)
    entries.delete(path)
    return fresh_snapshot(place, start, stop)


def _first(place: Place, start: int, stop: int, reply: Download | None) -> Opened:
    try:
        return place.backend.downloader.first(place.path, start, stop, reply)
    except FileNotFoundError as error:
        raise place.backend.names.explain_absence(place.path, error) from None


def fresh_snapshot(place: Place, start: int, stop: int, reply: Download | None = None) -> Snapshot:
    backend = place.backend
    if backend.is_cached:
        step = backend.store.block_size
        start, stop = start - start % step, stop + -stop % step
    tier = backend.disk.first_look(disk_identity(place), start) if backend.disk else None
    with tier or contextlib.nullcontext(False) as on_disk:
        # One byte proves the version, and that the store still lets this caller read it.
        info, data, spool = _first(place, start, start + 1 if on_disk else stop, reply)
        if spool is not None:
            return SpooledSnapshot(place, info, spool)
        if not backend.is_cached:
            direct = Snapshot(place, info)
            direct.head = (start, data)
            return direct
        snapshot = CachedSnapshot(place, info)
        if not on_disk:
            snapshot.seed(start, data)
            if snapshot.disk:
                snapshot.disk.keep(start, data)
        return snapshot
