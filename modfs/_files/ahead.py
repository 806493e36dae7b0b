"""Fetches the files that follow in a listing, as a Series advises."""

from __future__ import annotations

import bisect
import collections
import contextlib
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from modfs._blocks.backend import Backend, Place
from modfs._files.cached import CachedSnapshot
from modfs._files.opening import Abandoned, look, snapshot_of
from modfs._model.spans import aligned, merged
from modfs._model.tuning import TUNING
from modfs._prefetch.series import Footprint, Series, Spans
from modfs._runtime import forks, pool
from modfs._runtime.pool import Priority, Task


class _Visit(NamedTuple):
    path: str
    asked: range
    guessed: int


@dataclass
class _Kind:
    """The listed files with one extension, since a job that reads the one may well skip the others."""

    series: Series
    paths: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # of all that is listed
    seen: int = 0  # how many of those have been sorted in
    visits: collections.deque[_Visit] = field(default_factory=lambda: collections.deque(maxlen=32))


def _extension(path: str) -> str:
    ending = path.rpartition(".")[2]
    return ending if ending[:1].isalpha() and ending.isalnum() else ""


def notice(place: Place, asked: range = range(0)) -> None:
    """Tells of a file that is about to be read. ``asked`` is what the caller is known to want."""
    backend = place.backend
    if place.path in backend.driver.listed.sizes:
        backend.ahead = backend.ahead or Ahead(backend)
        pool.post(backend.ahead.visit, place.path, asked, backend.metadata.peek(place.path) is not None)


class Ahead:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stats_asked, self._statless = backend.stats_asked, 2  # visits since the job asked for a stat
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._kinds: dict[str, _Kind] = {}
        self._tasks: dict[str, Task[list[Task[None]]]] = {}

    def _kind_of(self, path: str) -> _Kind:
        extension, sizes = _extension(path), self._backend.driver.listed.sizes
        if (kind := self._kinds.get(extension)) is None:
            if len(self._kinds) >= TUNING.series_kinds:
                extension = ""
            kind = self._kinds.setdefault(extension, _Kind(Series(self._backend.ram.block_size)))
        if kind.sizes is not sizes:
            kind.paths, kind.sizes, kind.seen = [], sizes, 0
            kind.series.renumber()
        if len(sizes) > kind.seen:  # only the news, as a walk lists again before every few files
            news = list(sizes)[kind.seen :]
            kind.seen += len(news)
            news = sorted(each for each in news if _extension(each) == extension)
            is_in_order = not news or news[:1] > kind.paths[-1:]
            kind.paths += news
            if not is_in_order:
                kind.paths.sort()
                kind.series.renumber()
        return kind

    def visit(self, path: str, asked: range, was_known: bool) -> None:
        backend = self._backend
        with self._lock:
            kind = self._kind_of(path)
            index, series = bisect.bisect_left(kind.paths, path), kind.series
            if kind.paths[index : index + 1] != [path] or any(path == visit.path for visit in kind.visits):
                return
            for visit in list(kind.visits):
                if footprint := self._footprint(visit):
                    series.learn(footprint, visit.guessed)
                    kind.visits.remove(visit)
            kind.visits.append(_Visit(path, asked, series.visit(index)))
            if task := self._tasks.pop(path, None):
                is_done = task.done and (task.error is not None or all(rest.done for rest in task.result()))
                series.pace(was_late=not is_done, was_early=not was_known)
            asked_before, self._stats_asked = self._stats_asked, backend.stats_asked
            self._statless = 0 if self._stats_asked > asked_before else self._statless + 1
            room = min(int(backend.ram.budget * TUNING.window_share), backend.link.window())
            for index, spans in series.guesses(len(kind.paths), lambda at: kind.sizes[kind.paths[at]], room):
                place = Place(backend, kind.paths[index])
                self._tasks[place.path] = task = Task(_fetch, place, spans, self._statless < 2)
                task.start(Priority.GUESS)
            while len(self._tasks) > 4 * TUNING.series_files:
                del self._tasks[next(iter(self._tasks))]

    def _footprint(self, visit: _Visit) -> Footprint | None:
        """None while the file is still being read."""
        file, step = self._backend.ram.files.get((self._backend, visit.path)), self._backend.ram.block_size
        if file is None or file.handles:
            return None
        asked = visit.asked if visit.asked.start >= 0 else range(file.size)[visit.asked.start :]
        read = [asked, *(span for extent in file.extents.copy() for span in extent.read_spans())]
        spans = merged(aligned(span.start, span.stop, step, file.size) for span in read if span)
        return Footprint(spans, file.size) if spans else None


def _fetch(place: Place, spans: Spans, wants_stat: bool) -> list[Task[None]]:
    """Asks the store as a reader would, so the listing's age is no matter. Returns what is to come."""
    backend, path = place
    with contextlib.suppress(Exception, Abandoned):  # the reader will meet it, if it lasts
        if wants_stat:
            snapshot = snapshot_of(
                place, backend.metadata.stat(path, Abandoned.instead(backend.driver.stat, path))
            )
        else:
            first = spans[0] if len(spans[0]) <= TUNING.first_read_bytes else spans[0][: TUNING.head_bytes]
            snapshot = look(place, first.start, first.stop, is_guess=True)  # type: ignore[assignment]
        with contextlib.closing(snapshot):
            if isinstance(snapshot, CachedSnapshot) and snapshot.info.version is not None:
                return snapshot.guess(spans)
    return []
