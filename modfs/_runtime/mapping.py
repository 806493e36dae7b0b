"""Runs one function over many items on the pool. Closing either generator cancels what is left."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from modfs._runtime import forks, pool
from modfs._runtime.pool import Lane, Priority, Task
from modfs._runtime.threads import Signal

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_order(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    limit: int | Callable[[], tuple[int, int]],
    priority: Priority = Priority.BULK,
    *,
    lane: Lane | Callable[[_Item], Lane] | None = None,
) -> Generator[_Result]:
    """Yields each result in turn, and works on up to ``limit`` items ahead of its consumer.

    ``limit`` may be a function that gives two limits: how many items may be unfinished, and how many may be
    ahead in all. If the second is larger, quick items can overtake a slow one.
    """
    remaining, generation = iter(items), forks.generation
    ahead: collections.deque[tuple[_Item, Task[_Result]]] = collections.deque()
    unfinished: set[Task[_Result]] = set()
    progress = Signal()

    def start(item: _Item) -> None:
        task = Task(function, item)
        ahead.append((item, task))
        unfinished.add(task)
        task.when_done(progress.send)
        # Callbacks run in reverse order, so the set is up to date by the time the consumer wakes.
        task.when_done(functools.partial(unfinished.discard, task))
        pool.start(task, priority, lane(item) if callable(lane) else lane)

    try:
        while True:
            if generation != forks.generation:  # The process has forked, so the unfinished tasks are lost.
                generation, inherited = forks.generation, list(ahead)
                ahead.clear()
                unfinished.clear()
                for item, task in inherited:
                    if task.done:
                        ahead.append((item, task))
                    else:
                        start(item)
            if not ahead:  # All the tasks are done, although their callbacks may still be to come.
                unfinished.clear()
            at_once, most = (limit, limit) if isinstance(limit, int) else limit()
            room = min(at_once - len(unfinished), most - len(ahead))
            for item in itertools.islice(remaining, max(0, room)):
                start(item)
            if not ahead:
                return
            # The consumer waits for the oldest task if no item can overtake it, or if the consumer is a
            # worker, which may have to run that task itself. Otherwise it wakes when any task ends, to start
            # another.
            if ahead[0][1].done or pool.current() or at_once >= most:
                ahead[0][1].wait()
                yield ahead.popleft()[1].result()
            else:
                progress.wait()
    finally:
        for _, task in ahead:
            task.cancel()


def as_completed(
    function: Callable[[_Item], _Result], items: Iterable[_Item], limit: int, *, lane: Lane | None = None
) -> Generator[tuple[_Item, Task[_Result]]]:
    """Yields each item with its finished task, and keeps at most ``limit`` tasks unfinished."""
    remaining, progress = iter(items), Signal()
    running: dict[Task[_Result], _Item] = {}
    finished: collections.deque[Task[_Result]] = collections.deque()
    try:
        while True:
            for item in itertools.islice(remaining, limit - len(running)):
                task = Task(function, item)
                running[task] = item
                task.when_done(progress.send)
                # Callbacks run in reverse order, so the task is listed by the time the consumer wakes.
                task.when_done(functools.partial(finished.append, task))
                pool.start(task, Priority.BULK, lane)
            if not running:
                return
            # A worker that waited for queued tasks could deadlock a full pool, so it runs one itself. If all
            # have begun, the call of ``run`` does nothing.
            if pool.current() and not finished:
                next((task for task in running if not task.has_begun), task).run()
            while not finished:
                progress.wait()
            task = finished.popleft()
            if isinstance(task.error, pool.Cancelled):
                raise task.error
            yield running.pop(task), task
    finally:
        for task in running:
            task.cancel()
