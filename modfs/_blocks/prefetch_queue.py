"""The queue that runs all prefetch for one bucket or host, within files and across them.

It keeps no more bytes in flight than the link can carry, so that a reader's own request never waits long
behind them. A predicted range is claimed in the RAM tier only when its request starts. Until then it costs
no memory, and a reader who gets there first fetches it itself instead of waiting in this queue.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from modfs._blocks.ram import CachedFile, Fill, RamTier
from modfs._model.tuning import TUNING
from modfs._runtime import forks
from modfs._runtime.link import Link
from modfs._runtime.tasks import Task


@dataclass(slots=True)
class Prediction:
    """Bytes that a reader may want. The queue moves ``start`` forward as it sends requests for them."""

    start: int
    stop: int
    #: The queue calls this before each request, to ask whether the bytes are still worth fetching.
    is_alive: Callable[[], object]


class _Item(NamedTuple):
    #: This returns the file's entry in the RAM tier, or None if that now holds another version.
    find_file: Callable[[], CachedFile | None]
    fill: Fill
    prediction: Prediction


class PrefetchQueue:
    def __init__(self, ram: RamTier, link: Link) -> None:
        self._ram, self._link = ram, link
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        # The files that are being read come before those that have yet to be opened.
        self._open, self._unopened = collections.deque[_Item](), collections.deque[_Item]()
        self._running: dict[Task[None], tuple[CachedFile, Fill, int]] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._open or self._unopened or self._running)

    def add(
        self,
        find_file: Callable[[], CachedFile | None],
        fill: Fill,
        predictions: Iterable[Prediction],
        *,
        is_open: bool = True,
    ) -> None:
        items = [_Item(find_file, fill, prediction) for prediction in predictions]
        (self._open if is_open else self._unopened).extend(items)
        self._launch()

    def cancel(self, file: CachedFile) -> None:
        """Stops the requests in flight for a file that nobody reads any more. Any thread may call this."""
        for task, (other, _, _) in self._running.copy().items():
            if other is file:
                task.cancel()

    def _launch(self) -> None:
        ram = self._ram
        allowance = min(self._link.in_flight_bytes(), ram.budget // 2)
        longest = min(self._link.request_bytes(), allowance)
        longest = max(ram.block_size, longest - longest % ram.block_size)
        room = allowance - sum(size for _, _, size in self._running.values())
        while room > 0 and len(self._running) < TUNING.prefetches_in_flight:
            if not (waiting := self._open or self._unopened):
                break
            find_file, fill, prediction = waiting[0]
            file = find_file() if prediction.start < prediction.stop and prediction.is_alive() else None
            gap = file and file.first_gap(prediction.start, prediction.stop)
            if file is None or not gap:
                waiting.popleft()
                continue
            gap = gap[:longest]
            for extent in ram.claim(file, gap, longest, ram.fetch_with(fill), is_prefetch=True):
                assert extent.task is not None
                self._running[extent.task] = (file, fill, len(gap))
                extent.task.when_done(functools.partial(self._ended, extent.task))
                room -= len(gap)
            prediction.start = gap.stop

    def _ended(self, task: Task[None]) -> None:
        _, fill, _ = self._running.pop(task)
        # After an error the file's other ranges would most likely fail too. So their predictions are emptied,
        # which makes ``_launch`` skip them.
        if isinstance(task.error, Exception):
            for item in (*self._open, *self._unopened):
                if item.fill is fill:
                    item.prediction.start = item.prediction.stop
        self._launch()
