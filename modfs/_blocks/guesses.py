"""Runs guesses in the background, no more at once than the link can carry."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from modfs._blocks.ram import CachedFile, Fill, RamTier
from modfs._model.tuning import TUNING
from modfs._runtime import forks, pool
from modfs._runtime.pool import Priority, Task
from modfs._store.link import Link


@dataclass(slots=True)
class Guess:
    """Bytes that a reader may want. They are claimed only when their turn comes, so that a reader who gets
    there first fetches them itself and waits in no queue."""

    start: int
    stop: int
    is_alive: Callable[[], object]


class GuessQueue:
    def __init__(self, ram: RamTier, link: Link) -> None:
        self._ram, self._link = ram, link
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self.waiting: collections.deque[tuple[CachedFile, Fill, Guess]] = collections.deque()
        self.running: dict[Task[None], tuple[CachedFile, int]] = {}

    def add(self, file: CachedFile, fill: Fill, guesses: Iterable[Guess]) -> None:
        self.waiting.extend([(file, fill, guess) for guess in guesses])
        if pool.current():
            self._launch()
        else:
            pool.post(self._launch)

    def cancel(self, file: CachedFile) -> None:
        """Nobody will wait for the file's guesses."""
        for task, (other, _) in self.running.copy().items():
            if other is file:
                task.cancel()

    def _launch(self) -> None:
        ram, tasks = self._ram, list[Task[None]]()
        allowance = min(self._link.allowance(), ram.budget // 2)
        longest = max(
            ram.block_size, min(self._link.request_bytes(), allowance) // ram.block_size * ram.block_size
        )
        with self._lock:
            room = allowance - sum(size for _, size in self.running.values())
            while self.waiting and room > 0 and len(self.running) < TUNING.guesses_in_flight:
                file, fill, guess = self.waiting[0]
                gaps = (part for part in file.survey(guess.start, guess.stop) if isinstance(part, range))
                if (gap := next(gaps, None)) is None or not guess.is_alive():
                    self.waiting.popleft()
                    continue
                gap, before = gap[:longest], len(tasks)
                ram.claim(file, gap, longest, ram.fetch_with(fill, tasks), is_guess=True)
                for task in tasks[before:]:
                    self.running[task], room = (file, len(gap)), room - len(gap)
                guess.start = gap.stop
        for task in tasks:
            task.when_done(functools.partial(self._ended, task))
            task.start(Priority.GUESS)

    def _ended(self, task: Task[None]) -> None:
        with self._lock:
            file = self.running.pop(task)[0]
            if isinstance(task.error, Exception):  # the file's other guesses would most likely fail too
                for other, _, guess in self.waiting.copy():
                    guess.stop *= other is not file
        if self.waiting:
            self._launch()
