"""Runs one function over many items on the pool. Closing either generator cancels what is left."""

from __future__ import annotations

import collections
import functools
import itertools
import queue
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from modfs._runtime import pool
from modfs._runtime.pool import Priority, Task

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_order(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    limit: int | Callable[[], int],
    priority: Priority = Priority.BULK,
) -> Generator[_Result]:
    """Yields each result in turn, working at most ``limit`` items ahead. It carries on after a fork."""
    remaining, ahead = iter(items), collections.deque[tuple[_Item, Task[_Result]]]()
    try:
        while True:
            wanted = (limit if isinstance(limit, int) else limit()) - len(ahead)
            for item in itertools.islice(remaining, max(0, wanted)):
                ahead.append((item, Task(function, item)))
                ahead[-1][1].start(priority)
            if not ahead:
                return
            if ahead[0][1].is_lost:
                ahead[0] = (ahead[0][0], Task(function, ahead[0][0]).start(priority))
            ahead[0][1].wait()
            yield ahead.popleft()[1].result()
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
