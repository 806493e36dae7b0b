"""Runs one coroutine function over many items, a bounded number at a time.

The items are drawn, and the results are taken, wherever the consumer runs. So a user's iterator or callback
stays on the user's thread.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from modfs._model.tuning import TUNING
from modfs._runtime import forks, gates, tasks, workers
from modfs._runtime.gates import Gate, Priority
from modfs._runtime.tasks import Signal, Task

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_BATCH = 32
cpu_clock = time.process_time


async def batches(
    function: Callable[[_Item], Awaitable[_Result]],
    items: Iterable[_Item],
    limit: int | Callable[[], tuple[int, int]],
    *,
    in_order: bool = True,
    priority: Priority = Priority.BULK,
    pulse: float | None = None,
) -> AsyncGenerator[list[tuple[_Item, Task[_Result]]]]:
    """Yields the items that are done, each with its task. Closing the generator cancels what is left.

    ``limit`` may be a function that gives two limits: how many items may be unfinished, and how many may be
    ahead of the consumer in all. If the second is larger, quick items can overtake a slow one.
    With a ``pulse``, a batch comes after that many seconds even if it is empty.
    """
    remaining, generation, progress = iter(items), forks.generation, Signal()
    ahead: dict[Task[_Result], _Item] = {}
    unfinished: set[Task[_Result]] = set()
    ended: collections.deque[Task[_Result]] = collections.deque()
    finished: list[Task[_Result]] = []

    def end(task: Task[_Result]) -> None:
        ended.append(task)
        progress.send()

    def start(item: _Item) -> None:
        ahead[task := Task(function, item)] = item
        unfinished.add(task)
        task.when_done(functools.partial(end, task))
        task.start(priority)

    try:
        while True:
            if generation != forks.generation:  # The process has forked, so the unfinished tasks are lost.
                generation, remaining = forks.generation, itertools.chain(list(ahead.values()), remaining)
                for held in (ahead, unfinished, ended, finished):
                    held.clear()
            for _ in range(len(ended)):
                unfinished.remove(task := ended.popleft())
                if not in_order:
                    finished.append(task)
            at_once, most = (limit, limit) if isinstance(limit, int) else limit()
            for item in itertools.islice(
                remaining, max(0, min(at_once - len(unfinished), most - len(ahead)))
            ):
                start(item)
            if not ahead:
                return
            # A batch is short, so that new items are started while a slow consumer works through the results.
            if in_order:
                first = itertools.islice(ahead, _BATCH)
                done = list(itertools.takewhile(lambda task: task not in unfinished, first))
            else:
                done, finished = finished[:_BATCH], finished[_BATCH:]
            if done or not await progress.wait(pulse):
                yield [(ahead.pop(task), task) for task in done]
    finally:
        for task in ahead:
            task.cancel()


async def gather(
    function: Callable[[_Item], Awaitable[_Result]],
    items: Iterable[_Item],
    limit: int,
    priority: Priority = Priority.BULK,
) -> list[_Result]:
    """Returns the results in order, or raises the first error. Work that cannot overlap stays here."""
    items, results = list(items), list[_Result]()
    if limit == 1 or len(items) < 2:
        return [await function(item) for item in items]
    steps = batches(function, items, lambda: (limit, len(items)), priority=priority)
    async with contextlib.aclosing(steps):
        async for batch in steps:
            results += [task.result() for _, task in batch]
    return results


def as_completed(
    function: Callable[[_Item], Awaitable[_Result]],
    items: Iterable[_Item],
    limit: int,
    *,
    is_inline: bool = False,
) -> Iterator[tuple[_Item, _Result | Exception]]:
    """Yields each item with its result or its error, for a consumer that blocks.

    ``is_inline`` says that the work is short and blocks, as on local files. It then needs no ``limit``.
    """
    if is_inline:
        yield from _in_runs(function, items)
        return
    for item, task in tasks.flatten(batches(function, items, limit, in_order=False)):
        yield item, outcome(task)


def _in_runs(
    function: Callable[[_Item], Awaitable[_Result]], items: Iterable[_Item]
) -> Iterator[tuple[_Item, _Result | Exception]]:
    """Has a worker take a run of items at a time.

    More workers would only fight for the GIL, so there are several only while the process mostly waits, as it
    does for a slow disk.
    """
    remaining, gate = iter(items), Gate(gates.threads)
    began, cpu_began = time.monotonic(), cpu_clock()

    async def work(run: list[_Item]) -> list[_Result | Exception]:
        outcomes: list[_Result | Exception] = []
        for item in run:
            workers.check_cancelled()
            try:
                outcomes.append(await function(item))
            except Exception as error:
                outcomes.append(error)
        return outcomes

    def is_waiting() -> bool:
        return time.monotonic() - began > 2 * (cpu_clock() - cpu_began) + TUNING.lone_work_seconds

    def limits() -> tuple[int, int]:
        return TUNING.uncached_at_once if is_waiting() else 1, TUNING.files_ahead

    def runs() -> Iterator[list[_Item]]:
        length = 1
        while run := list(itertools.islice(remaining, length)):
            yield run
            length = 1 if is_waiting() else min(2 * length, TUNING.run_length)

    on_a_worker = functools.partial(workers.off_loop, gate, work)
    for run, task in tasks.flatten(batches(on_a_worker, runs(), limits, pulse=TUNING.lone_work_seconds)):
        yield from zip(run, task.result(), strict=True)


def outcome(task: Task[_Result]) -> _Result | Exception:
    return task.error if isinstance(task.error, Exception) else task.result()
