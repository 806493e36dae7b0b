"""The first look at a file: one GET that brings its metadata along with its first bytes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from modfs._blocks.backend import Place
from modfs._blocks.ram import Fill
from modfs._files.cached import CachedSnapshot, identity
from modfs._files.snapshot import Snapshot, SpooledSnapshot
from modfs._files.verifying import is_intact
from modfs._model.info import Info
from modfs._runtime import pool
from modfs._store.metadata import Known

_Result = TypeVar("_Result")
# Telling a directory from a missing file costs a request, which not every caller wants to pay.
explains_absence = ContextVar("explains_absence", default=True)


class Abandoned(BaseException):
    """A guess has failed. As it is no Exception, a reader who shares the look asks the store for itself."""

    @classmethod
    def instead(cls, function: Callable[..., _Result], *args: object) -> Callable[[], _Result]:
        def call() -> _Result:
            try:
                return function(*args)
            except Exception:
                raise cls from None

        return call


def _disk_identity(place: Place) -> tuple[str, ...]:
    connection = place.backend.connection
    return (connection.scheme, connection.ops.store_id or "", place.path)


def snapshot_of(place: Place, info: Info, head: tuple[int, bytes] = (0, b"")) -> Snapshot:
    """Stacks the tiers on the store. ``head`` is bytes that have come already, with their offset."""
    backend, path = place
    fill: Fill = functools.partial(backend.downloader.fill, path, info)
    entry = None
    if backend.disk and info.version is not None:
        entry = backend.disk.entry(_disk_identity(place), info.version, info.size or 0, fill)
        entry.keep(*head)
        fill = entry.fill
    if backend.uses_ram:
        snapshot: Snapshot = CachedSnapshot(place, info, fill)
    else:
        snapshot = Snapshot(place, info, fill)
    if entry:
        snapshot.purge = entry.purge
    if head[1]:
        snapshot.seed(*head)
    return snapshot


def _is_enough(known: Known) -> bool:
    info = known.info
    return known.has_ranges and not info.is_dir and info.version is not None and info.size is not None


def take_snapshot(place: Place, start: int, stop: int, *, fresh: bool = False) -> Snapshot:
    """Makes no request for a file seen lately, and otherwise fetches the range with the metadata."""
    if not fresh and (known := place.backend.metadata.peek(place.path)) and _is_enough(known):
        return snapshot_of(place, known.info)
    found = pool.call(look, place, start, stop, fresh)
    assert isinstance(found, Snapshot)
    return found


def look(
    place: Place,
    start: int,
    stop: int,
    fresh: bool = False,
    may_be_bytes: bool = False,
    is_guess: bool = False,
) -> Snapshot | bytes:
    """Runs on a worker. With ``may_be_bytes``, a file that comes whole needs no snapshot."""
    backend, path = place
    backend.names.check_file_name(path)
    entries, mine = backend.metadata.entries, list[Snapshot | bytes]()

    def fetch() -> Known:
        info, found = _fetch(place, start, stop, may_be_bytes)
        mine.append(found)
        return Known(info, False, not isinstance(found, SpooledSnapshot))

    if fresh:
        entries.delete(path)
    began = time.monotonic()
    try:
        known = entries.get_or_compute(path, Abandoned.instead(fetch) if is_guess else fetch)
        if not mine and not _is_enough(known):
            entries.delete(path)
            known = fetch()
        if not is_guess:
            backend.counters.add_wait(began)
        if mine and isinstance(mine[0], bytes):
            return _kept_if_intact(place, known.info, mine[0])
        return mine[0] if mine else snapshot_of(place, known.info)
    except FileNotFoundError as error:  # out here, as a stat may share the look and wants the plain answer
        raise (backend.names.explain_absence(path, error) if explains_absence.get() else error) from None


def _kept_if_intact(place: Place, info: Info, data: bytes) -> Snapshot | bytes:
    if not is_intact(place, info, data):
        return snapshot_of(place, info)
    if place.backend.uses_ram and info.version is not None:
        place.backend.ram.seed(place.backend.ram.entry(*identity(place, info)), 0, data)
    return data


def _fetch(place: Place, start: int, stop: int, may_be_bytes: bool) -> tuple[Info, Snapshot | bytes]:
    backend, path = place
    if start < 0:
        if not backend.disk and (tail := backend.downloader.last(path, -start)):
            return tail.info, snapshot_of(
                place, tail.info, ((tail.info.size or 0) - len(tail.data), tail.data)
            )
        start, stop = 0, 1
    if backend.is_cached:
        step = backend.ram.block_size
        start, stop = start - start % step, stop + -stop % step
    if backend.disk:
        with backend.disk.first_look(_disk_identity(place), start) as is_on_disk:
            # One byte proves the version, and that the store still lets this caller read it.
            info, data, spool = backend.downloader.first(path, start, start + 1 if is_on_disk else stop)
            if spool is None:
                return info, snapshot_of(place, info, (start, b"" if is_on_disk else data))
    else:
        info, data, spool = backend.downloader.first(path, start, stop)
    if spool is not None:
        return info, SpooledSnapshot(place, info, spool)
    if not may_be_bytes or len(data) != info.size:
        return info, snapshot_of(place, info, (start, data))
    return info, data
