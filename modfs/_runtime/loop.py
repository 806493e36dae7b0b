"""The process's private asyncio loop. It has a thread of its own, and sleeps inside libcurl.

Other threads reach it only through ``post``. A signal handler can run between any two steps of the main
thread, and may call modfs again. So posting takes no lock, and is one atomic append.
"""

from __future__ import annotations

import asyncio
import collections
import functools
import logging
import selectors
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from modfs._imports import Importing, turn
from modfs._runtime import forks, threads
from modfs._runtime.collector import collector

if TYPE_CHECKING:
    from modfs._runtime.multi import Multi

_Result = TypeVar("_Result")
_log = logging.getLogger("modfs")


@functools.cache  # A finalizer may need a new loop at a time when Python can no longer import.
def _multi_class() -> type[Multi]:
    with Importing():
        from modfs._runtime.multi import Multi

    return Multi


class _Selector(selectors.SelectSelector):
    def __init__(self) -> None:
        super().__init__()
        self.multi = _multi_class()()
        self.inbox: collections.deque[tuple[Callable[..., object], tuple[Any, ...]]] = collections.deque()
        self.is_asleep = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # The flag is set before the inbox is checked, and ``post`` does the opposite, so one sees the other.
        self.is_asleep = True
        turn.release()
        collector.is_loop_busy = False
        try:
            ready = self.multi.poll(self.get_map(), 0 if self.inbox else timeout)
        finally:
            collector.hold()
            collector.is_loop_busy = True
            turn.acquire()
            self.is_asleep = False
        self.multi.perform()
        for _ in range(len(self.inbox)):
            function, args = self.inbox.popleft()
            function(*args)
        return ready


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self.selector = _Selector()
        super().__init__(self.selector)
        self.set_debug(False)
        #: asyncio keeps only weak references to its tasks.
        self.tasks: set[Any] = set()
        self.has_thread = False

    def run_here(self, work: Awaitable[_Result]) -> _Result:
        _state.ident = threads.get_ident()
        try:
            with turn:
                return self.run_until_complete(work)
        finally:
            _state.ident = None

    def _serve(self) -> None:
        if _state.loops.setdefault(None, self) is not self:
            return
        while True:
            try:
                self.run_here(self.create_future())
            except BaseException:  # Every caller would hang if this thread ended.
                _log.exception("modfs's loop has met an error")

    def __del__(self) -> None:
        """It lasts as long as the process, so there is no need to warn that it was never closed."""


class _State:
    def __init__(self) -> None:
        #: A dict holds the loop, so that threads which race to start one agree on it with no lock.
        self.loops: dict[None, Loop] = {}
        self.ident: int | None = None
        # A child keeps its parent's loops alive. To finalize their tasks would run their clean-ups, which
        # would close the parent's connections.
        self._inherited: list[Loop] = []
        forks.watch(self)

    def _after_fork(self) -> None:
        self._inherited += self.loops.values()
        self.loops, self.ident = {}, None


_state = _State()


def get() -> Loop:
    """Returns the loop, and starts it if this is its first use."""
    loop = _state.loops.get(None)
    if loop is not None and loop.has_thread and sys.is_finalizing():
        # Python has stopped all other threads, just as a fork does, and a late finalizer is calling us.
        forks.start_afresh()
        loop = None
    if loop is None:
        new = Loop()
        new.has_thread = True
        new.has_thread = threads.try_to_start(new._serve)
        loop = _state.loops.setdefault(None, new)
    return loop


def has_started() -> bool:
    return bool(_state.loops)


def is_here() -> bool:
    return _state.ident == threads.get_ident()


def post(function: Callable[..., object], /, *args: Any) -> None:
    """Has the loop call a function in its next turn. Calls are made in the order of their posts."""
    selector = get().selector
    selector.inbox.append((function, args))
    if selector.is_asleep:
        collector.hold()
        selector.multi.wake()


def soon(function: Callable[..., object], /, *args: Any) -> None:
    """Works like ``post``, but on the loop it calls the function at once."""
    if is_here():
        function(*args)
    else:
        post(function, *args)
