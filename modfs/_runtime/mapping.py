"""Runs one function over many items on the pool. Closing either generator cancels what is left."""

from __future__ import annotations

import collections
import functools
import itertools
import queue
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from modfs._runtime import forks, pool
from modfs._runtime.pool import Priority, Task

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_order(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    limit: int | Callable[[], tuple[int, int]],
    priority: Priority = Priority.BULK,
) -> Generator[_Result]:
    """Yields each result in turn, and carries on after a fork.

    It works at most ``limit`` items ahead. A function gives two limits: on those unfinished, and on all.
    """
    remaining, ahead = iter(items), collections.deque[tuple[_Item, Task[_Result]]]()
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()
    running, generation = set[Task[_Result]](), forks.generation

    def start(item: _Item) -> None:
        ahead.append((item, task := Task(function, item)))
        running.add(task)
        task.when_done(functools.partial(finished.put, None))
        task.when_done(functools.partial(running.discard, task))  # which runs first
        task.start(priority)

    try:
        while True:
            if generation != forks.generation:  # the unfinished ones stayed behind
                generation, finished, running, inherited = (
                    forks.generation,
                    queue.SimpleQueue(),
                    set(),
                    list(ahead),
                )
                ahead.clear()
                for item, task in inherited:
                    ahead.append((item, task)) if task.done else start(item)
            if not ahead:  # a callback may be yet to run
                running.clear()
            at_once, most = (limit, limit) if isinstance(limit, int) else limit()
            for item in itertools.islice(remaining, max(0, min(at_once - len(running), most - len(ahead)))):
                start(item)
            if not ahead:
                return
            if ahead[0][1].done or pool.current() or at_once >= most:
                ahead[0][1].wait()
                yield ahead.popleft()[1].result()
            else:
                finished.get()
            while finished.qsize() > 1:
                finished.get()
    finally:
        for _, task in ahead:
            task.cancel()


def as_completed(
    function: Callable[[_Item], _Result], items: Iterable[_Item], limit: int
) -> Generator[tuple[_Item, Task[_Result]]]:
    """Yields each item with its finished task, with at most ``limit`` unfinished."""
    finished: queue.SimpleQueue[Task[_Result]] = queue.SimpleQueue()
    remaining, running = iter(items), dict[Task[_Result], _Item]()
    try:
        while True:
            for item in itertools.islice(remaining, limit - len(running)):
                running[task := Task(function, item)] = item
                task.when_done(functools.partial(finished.put, task))
                task.start(Priority.BULK)
            if not running:
                return
            if pool.current() and finished.empty():  # a worker must not wait for what has no worker
                next((task for task in running if not task.has_begun), task).run()
            task = finished.get()
            if isinstance(task.error, pool.Cancelled):
                raise task.error
            yield running.pop(task), task
    finally:
        for task in running:
            task.cancel()
