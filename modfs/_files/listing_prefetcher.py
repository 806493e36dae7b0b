"""Prefetches the files that follow in a listing, for a job that reads them in turn.

A ``FileOrder`` says which files come next and which parts of them the job will want. This module queues those
parts under the version that the listing gave. That is safe however old the listing is: the bytes are cached
under that version, and ``open`` still finds out for itself which version is current.
"""

from __future__ import annotations

import bisect
import collections
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from modfs._blocks.prefetch_queue import Prediction
from modfs._files.open_version import lower_tiers
from modfs._model.info import Info
from modfs._model.spans import aligned, merged
from modfs._model.tuning import TUNING
from modfs._prefetch.file_order import FileOrder, Footprint, Spans
from modfs._prefetch.parquet import is_parquet
from modfs._runtime import forks, loop
from modfs._store.store import Location, Store


class _Visit(NamedTuple):
    """A file that the job has opened, and whose footprint the ``FileOrder`` has not been given yet."""

    path: str
    # This is the range of a one-off read, which the cache does not mark as read.
    asked: range
    prefetched: int  # This many bytes of the file were predicted.


@dataclass
class _Kind:
    """The listed files with one extension. A job often reads one kind of file and skips the others."""

    order: FileOrder
    paths: list[str] = field(default_factory=list)  # They are kept sorted.
    # This is the store's map of the listed files of all kinds, from path to version and size.
    listed: dict[str, tuple[str, int]] = field(default_factory=dict)
    seen: int = 0  # This many entries of ``listed`` have been considered for ``paths``.
    # A visit waits here until its file is closed. The limit drops those of files that stay open for good.
    visits: collections.deque[_Visit] = field(default_factory=lambda: collections.deque(maxlen=32))


def _extension(path: str) -> str:
    ending = path.rpartition(".")[2]
    return ending if ending[:1].isalpha() and ending.isalnum() else ""


def note_visit(location: Location, first: range, *, is_handle: bool = False) -> None:
    """Reports that a file is about to be read. ``first`` is the range of its first request."""
    store = location.store
    if store.listed and location.path in store.listed.files and location.version_id is None:
        store.listing_prefetcher = store.listing_prefetcher or ListingPrefetcher(store)
        loop.soon(store.listing_prefetcher.visit, location.path, first, is_handle)


class ListingPrefetcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._kinds: dict[str, _Kind] = {}
        # This keeps the predictions for each path until the job opens that file.
        self._queued: dict[str, list[Prediction]] = {}

    def visit(self, path: str, first: range, is_handle: bool) -> None:
        store = self._store
        kind = self._kind_of(path)
        index, order = bisect.bisect_left(kind.paths, path), kind.order
        if kind.paths[index : index + 1] != [path] or any(path == visit.path for visit in kind.visits):
            return
        for visit in list(kind.visits):
            if footprint := self._footprint(visit, order.step):
                order.learn(footprint, visit.prefetched)
                kind.visits.remove(visit)
        kind.visits.append(_Visit(path, range(0) if is_handle else first, order.visit(index)))
        if (predictions := self._queued.pop(path, None)) and self._is_late(path, predictions):
            order.go_further_ahead()
        room = min(int(store.ram.budget * TUNING.window_share), Location(store, path).channel.link.window())
        # Without a ``metadata_ttl``, each file costs a round trip anyway. Its reply brings the first
        # range, so prefetching that range would save nothing.
        free = range(0) if store.trusted_versions else first
        for at, spans in order.predictions(
            len(kind.paths), lambda at: kind.listed[kind.paths[at]][1], room, free
        ):
            self._queue(kind.paths[at], *kind.listed[kind.paths[at]], spans)
        # The entries of files that the job skips are never popped, so we drop the oldest. The limit
        # leaves room for several kinds of file, each at its greatest distance ahead.
        while len(self._queued) > 4 * TUNING.most_files_ahead:
            del self._queued[next(iter(self._queued))]

    def _kind_of(self, path: str) -> _Kind:
        """Returns the kind of a path, after bringing its sorted paths up to date with the listings."""
        assert self._store.listed is not None
        extension, listed = _extension(path), self._store.listed.files
        if (kind := self._kinds.get(extension)) is None:
            if len(self._kinds) >= TUNING.followed_extensions:
                extension = ""
            # Whole blocks of a Parquet file would be mostly the bytes of other columns.
            step = self._store.ram.block_size
            step = min(step, TUNING.reader_buffer_bytes) if is_parquet(f".{extension}") else step
            kind = self._kinds.setdefault(extension, _Kind(FileOrder(step)))
        if kind.listed is not listed:
            kind.paths, kind.listed, kind.seen = [], listed, 0
            kind.order.forget_indexes()
        # A walk lists another folder after every few files, so we sort only the new names.
        if len(listed) > kind.seen:
            new = list(listed)[kind.seen :]
            kind.seen += len(new)
            new = sorted(each for each in new if _extension(each) == extension)
            is_in_order = not new or new[:1] > kind.paths[-1:]
            kind.paths += new
            if not is_in_order:
                kind.paths.sort()
                kind.order.forget_indexes()
        return kind

    def _footprint(self, visit: _Visit, step: int) -> Footprint | None:
        """Returns the blocks of a file that were read, or None while it is still being read."""
        ram = self._store.ram
        file = ram.files.get(self._store.ram_key(Location(self._store, visit.path)))
        if file is None or file.handles:
            return None
        asked = visit.asked if visit.asked.start >= 0 else range(file.size)[visit.asked.start :]
        read = [asked, *(span for extent in file.extents.copy() for span in extent.read_spans())]
        spans = merged(aligned(span.start, span.stop, step, file.size) for span in read if span)
        return Footprint(spans, file.size) if spans else None

    def _is_late(self, path: str, predictions: list[Prediction]) -> bool:
        """Says whether the job has reached a file before its prefetched bytes have arrived."""
        file = self._store.ram.files.get(self._store.ram_key(Location(self._store, path)))
        if file is None:
            # No prefetch has started, so the reader is downloading the start itself. We empty the
            # predictions, so that those bytes are not fetched twice.
            for prediction in predictions:
                prediction.start = prediction.stop
            return True
        is_waiting = any(prediction.start < prediction.stop for prediction in predictions)
        return is_waiting or any(extent.data is None for extent in file.extents.copy())

    def _queue(self, path: str, version: str, size: int, spans: Spans) -> None:
        store, location = self._store, Location(self._store, path)
        find_file = functools.partial(store.ram.entry_unless_other, store.ram_key(location), version, size)
        fill = lower_tiers(location, Info(version=version, size=size))[0]
        predictions = []
        # A long span is split into a few parallel requests, since the job will need it soon.
        for span in spans:
            step = max(TUNING.first_read_bytes, len(span) // 4)
            step += -step % store.ram.block_size
            predictions += [Prediction(at, min(at + step, span.stop), lambda: True) for at in span[::step]]
        self._queued[path] = predictions
        location.channel.prefetches.add(find_file, fill, predictions, is_open=False)
