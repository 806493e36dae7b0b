"""Threads for what would block the loop: local files, large transfers, and other people's blocking code.

A coroutine that is cancelled while a worker runs for it goes on waiting until the worker has stopped. So its
clean-up never overlaps with that work, and needs no lock.
"""

from __future__ import annotations

import _queue
import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from types import CoroutineType
from typing import Any, TypeVar

from modfs._model.tuning import TUNING
from modfs._runtime import forks, gates, loop, tasks, threads
from modfs._runtime.collector import collector
from modfs._runtime.gates import Gate
from modfs._runtime.tasks import Job, Signal, Task, current_job

_Result = TypeVar("_Result")
# No thread can start while Python 3.12 runs its exit hooks. With two in reserve, one can still wait for the
# other, as a blocking plugin's upload does for its parts.
_KEPT_THREADS = 2
#: This gate is for short work on the disk or the CPU, which waits for nothing else.
chores = Gate(gates.threads, TUNING.chores_at_once)


class _Work(Job):
    __slots__ = ("_call", "ended", "error", "is_over", "value")
    value: Any

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__()
        self._call = (contextvars.copy_context(), function, args)
        self.ended, self.is_over = Signal(), False
        self.error: BaseException | None = None

    def run(self) -> None:
        context, function, args = self._call
        try:
            context.run(current_job.set, self)
            self.check()
            self.value = context.run(function, *args)
        except BaseException as error:
            self.error = error
        # These must let go of the caller's buffers before the caller goes on, since it may resize them.
        del self._call, context, function, args
        loop.post(_pool.finish, self)
        del self


class _Pool:
    """The loop alone keeps these counts. The threads only take work from the queue."""

    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._queue = _queue.SimpleQueue[_Work | None]()
        self._threads = self._recent_peak = 0
        self._timer: asyncio.TimerHandle | None = None

    def reserve(self) -> bool:
        """Starts a thread unless one is idle. Says whether more work would get one, now or soon."""
        while self._threads < max(collector.jobs + 1, _KEPT_THREADS) and threads.try_to_start(self._serve):
            self._threads += 1
            self._timer = self._timer or loop.get().call_later(TUNING.worker_idle_seconds, self._retire)
        return self._threads > collector.jobs or self._threads >= _KEPT_THREADS

    def has_idle_thread(self) -> bool:
        return self.reserve() and self._threads > collector.jobs

    def is_usable(self) -> bool:
        return self._threads >= _KEPT_THREADS or self.reserve()

    def start(self, work: _Work) -> None:
        collector.jobs += 1
        self._recent_peak = max(self._recent_peak, collector.jobs)
        self._queue.put(work)

    def _serve(self) -> None:
        while work := self._queue.get():
            work.run()
            del work  # An idle worker must not keep a result alive.

    def finish(self, work: _Work) -> None:
        collector.jobs -= 1
        work.is_over = True
        work.ended.send()

    def _retire(self) -> None:
        while self._threads > max(self._recent_peak, _KEPT_THREADS):
            self._threads -= 1
            self._queue.put(None)
        self._recent_peak, self._timer = collector.jobs, None
        if self._threads > _KEPT_THREADS:
            self._timer = loop.get().call_later(TUNING.worker_idle_seconds, self._retire)


_pool = _Pool()


def has_room() -> bool:
    """Runs on the loop. Says whether work that could do without a thread would get one at once."""
    return gates.threads.used < gates.threads.size * (1 - TUNING.reserved_share) and _pool.has_idle_thread()


def check_cancelled() -> None:
    """On a worker, raises if the work has been cancelled. Long work that never waits has to call this."""
    if not loop.is_here() and (job := current_job.get()):
        job.check()


async def run(
    gate: Gate | None, function: Callable[..., _Result], /, *args: Any, stop: Callable[[], object] = int
) -> _Result:
    """Runs blocking code off the loop. With no gate it starts at once, so the caller must bound such calls.

    ``stop`` is called on a cancel, for code that does not wait through modfs and so would not notice one.
    """
    if not loop.is_here():
        check_cancelled()
        return function(*args)
    gate = gate or Gate(gates.threads)
    await gate.enter()
    work = _Work(function, args)
    try:
        if not _pool.reserve():  # To hold up the loop is better than to lose a file that is closed at exit.
            return function(*args)
        _pool.start(work)
        await work.ended.wait()
    except asyncio.CancelledError:
        work.cancel()
        stop()
        while not work.is_over:
            with contextlib.suppress(asyncio.CancelledError):
                await work.ended.wait()
        raise
    finally:
        gate.leave()
    if work.error is None:
        return work.value  # type: ignore[no-any-return]
    try:
        raise work.error
    finally:
        work.error = None


async def off_loop(gate: Gate | None, function: Callable[..., Awaitable[_Result]], /, *args: Any) -> _Result:
    """Runs a whole coroutine off the loop. That saves a switch of threads for each of its blocking steps."""
    if not loop.is_here() or not _pool.is_usable():
        return await function(*args)
    return await run(gate, lambda: tasks.wait(function(*args)))  # type: ignore[arg-type]


async def crunch(size: int, function: Callable[..., _Result], /, *args: Any) -> _Result:
    """Runs a computation on ``size`` bytes, off the loop if they are many."""
    return function(*args) if size <= TUNING.piece_bytes else await run(chores, function, *args)


def is_async(function: object) -> bool:
    # The usual function has code of its own, and to look at that is five times as quick.
    code = getattr(function, "__code__", None)
    return bool(code.co_flags & inspect.CO_COROUTINE) if code else inspect.iscoroutinefunction(function)


async def invoke(gate: Gate | None, function: Callable[..., Any], /, *args: Any) -> Any:
    """Calls a plugin's function where it belongs: on the loop if it is async, and otherwise off it."""
    if is_async(function):
        return await tasks.call(function, *args)
    result = await run(gate, function, *args)
    # A lambda may stand for an async function.
    return await tasks.call(lambda: result) if type(result) is CoroutineType else result


def submit(function: Callable[[], _Result]) -> Future[_Result]:
    """Runs a function for a blocking plugin. If the threads are running short, it runs at once on this one.

    The plugin may be holding a thread while it waits for the Future, so the function must never be queued.
    """
    future: Future[_Result] = Future()

    def settle() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    async def hand_over() -> bool:
        if not has_room():
            return False
        Task(run, None, settle).start()
        return True

    if loop.is_here():
        Task(run, None, settle).start()
    elif not tasks.wait(tasks.call(hand_over)):
        settle()
    return future
