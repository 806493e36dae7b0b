"""The process's worker threads, and two ways to map over them.

The pool grows on demand, so that a task may wait for another without deadlock; each caller bounds its
own concurrency. Its threads are daemons, unlike the standard executor's, so a stalled request cannot
hold up Ctrl-C or exit.
"""

from __future__ import annotations

import collections
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from modfs import _forks

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Task = Callable[[], object]

_IDLE_SECONDS = 10.0
_THREAD_NAME = "modfs-worker"


class _Pool:
    """Takes no lock, as finalizers submit work from anywhere: whoever removes an inbox owns it."""

    def __init__(self) -> None:
        self._after_fork()
        _forks.watch(self)

    def _after_fork(self) -> None:
        self._idle: list[queue.SimpleQueue[_Task]] = []

    def start(self, task: _Task) -> None:
        try:
            self._idle.pop().put(task)
        except IndexError:
            inbox: queue.SimpleQueue[_Task] = queue.SimpleQueue()
            inbox.put(task)
            try:
                threading.Thread(target=self._work, args=(inbox,), name=_THREAD_NAME, daemon=True).start()
            except RuntimeError:  # the interpreter is exiting, or is out of threads
                task()

    def _work(self, inbox: queue.SimpleQueue[_Task]) -> None:
        while True:
            try:
                task = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                try:
                    self._idle.remove(inbox)
                except ValueError:
                    continue  # a task is on its way
                return
            task()
            del task
            self._idle.append(inbox)


start = _Pool().start


def in_worker() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def submit(function: Callable[..., _Result], /, *args: Any) -> Future[_Result]:
    future: Future[_Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)

    start(run)
    return future


def map_in_order(
    function: Callable[[_Item], _Result], items: Iterable[_Item], limit: int
) -> Generator[_Result]:
    """Yields each result in turn, working at most ``limit`` items ahead."""
    if limit == 1 or (isinstance(items, list) and len(items) == 1):
        yield from map(function, items)
        return
    remaining = iter(items)
    ahead = collections.deque(submit(function, item) for item in itertools.islice(remaining, limit))
    while ahead:
        result = ahead.popleft().result()
        ahead.extend(submit(function, item) for item in itertools.islice(remaining, 1))
        yield result


def map_as_completed(
    launch: Callable[[_Item], Future[_Result]], items: Iterable[_Item], limit: int
) -> Generator[tuple[_Item, Future[_Result]]]:
    """Yields each item with its finished future, with at most ``limit`` running."""
    finished: queue.SimpleQueue[Future[_Result]] = queue.SimpleQueue()
    running: dict[Future[_Result], _Item] = {}
    remaining = iter(items)
    try:
        while True:
            for item in itertools.islice(remaining, limit - len(running)):
                future = launch(item)
                running[future] = item
                future.add_done_callback(finished.put)
            if not running:
                return
            future = finished.get()
            yield running.pop(future), future
    finally:
        for future in running:
            future.cancel()
