"""Runs guesses in the background, no more at once than the link can carry."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from modfs import _forks, _pool
from modfs._settings import MIB
from modfs.cache._store import MAX_REQUEST, BlockStore, CachedFile, Fetch, Flight

MIN_REQUEST, _MIN_ON_A_SLOW_LINK = MIB, MIB // 2
_MAX_FLIGHTS = 48


class Capacity(Protocol):
    def set_saturated(self, is_saturated: bool) -> None: ...

    def allowance(self) -> int: ...


@dataclass(slots=True)
class Guess:
    """Blocks that a reader may want. They are claimed only when their turn comes, so that a reader who
    gets there first fetches them itself and waits in no queue.

    ``resume`` gets the next block and returns where to go on, or None if the guess is dead.
    """

    file: CachedFile
    fetch: Fetch
    first: int
    stop: int
    request_bytes: int
    resume: Callable[[int], int | None]


class Prefetcher:
    def __init__(self, store: BlockStore, link: Capacity) -> None:
        self._store, self._link = store, link
        self._after_fork()
        _forks.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._queue: collections.deque[Guess] = collections.deque()
        self._flying: set[Flight] = set()

    def add(self, guesses: Iterable[Guess]) -> None:
        self._queue.extend(guesses)
        self._launch(self._take())

    def _launch(self, flights: list[Flight]) -> None:
        try:
            while flights:
                _pool.start(functools.partial(self._fly, flights[0]))
                del flights[0]
        finally:
            if flights:
                self._store.abandon(flights)

    def _take(self) -> list[Flight]:
        store, flights = self._store, list[Flight]()
        allowance = min(self._link.allowance(), store.budget // 2)
        largest = min(MAX_REQUEST, max(_MIN_ON_A_SLOW_LINK, allowance // 8))
        with self._lock:
            try:
                self._flying = {flight for flight in self._flying if not flight.done}
                room = allowance - sum(flight.size for flight in self._flying)
                while self._queue and room > 0 and len(self._flying) + len(flights) < _MAX_FLIGHTS:
                    guess, before = self._queue[0], len(flights)
                    first = guess.resume(guess.first) if guess.file.handles else None
                    if first is not None:
                        run = max(1, min(largest, guess.request_bytes) // store.block_size)
                        indexes = range(first, min(guess.stop, first + run))
                        store.claim(guess.file, indexes, guess.fetch, flights, needed=0, run=run)
                        room -= sum(flight.size for flight in flights[before:])
                        guess.first = indexes.stop
                    if first is None or guess.first >= guess.stop:
                        self._queue.popleft()
                self._flying.update(flights)
                self._link.set_saturated(bool(self._queue) and room <= 0)
            except BaseException:
                store.abandon(flights)
                raise
        return flights

    def _fly(self, flight: Flight) -> None:
        while True:
            file = flight.blocks[0].file if flight.blocks else None
            self._store.run(flight)
            if flight.error and file is not None:
                self._cancel(file)
            flights = self._take() if self._queue else []
            if not flights:
                if not self._queue:
                    self._link.set_saturated(False)
                return
            flight = flights.pop(0)
            self._launch(flights)

    def _cancel(self, file: CachedFile) -> None:
        """The file's other guesses would most likely fail the same way."""
        with self._lock:
            for guess in self._queue.copy():
                if guess.file is file:
                    guess.stop = 0
