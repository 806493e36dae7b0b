"""Runs a coroutine on the loop, and waits for it from anywhere: the loop, a thread, a greenlet or asyncio.

All waiting ends in ``Signal.wait``, so that is the only place that knows of gevent, or of a cancelled worker.
An interrupted caller leaves at once. Its task is cancelled, and cleans up in its own time.
"""

from __future__ import annotations

import asyncio
import collections
import contextvars
import functools
import math
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from modfs._model.tuning import TUNING
from modfs._runtime import forks, gates, loop, threads
from modfs._runtime.collector import collector

_Result = TypeVar("_Result")
Coro = Coroutine[Any, Any, _Result]


class Job:
    """Blocking code on a worker. As with a coroutine, a cancel makes its next wait raise."""

    __slots__ = ("_is_cancelled", "waits_for")

    def __init__(self) -> None:
        self._is_cancelled = False
        self.waits_for: Signal | None = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self.waits_for:
            self.waits_for.send()

    def check(self) -> None:
        if self._is_cancelled:
            self._is_cancelled = False
            raise asyncio.CancelledError


current_job = contextvars.ContextVar[Job | None]("modfs.job", default=None)


def is_callers_thread() -> bool:
    """Says whether this thread is the program's own, where an error may come from a signal handler."""
    return not loop.is_here() and current_job.get() is None


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Signal:
    """Lets the loop wake one waiter. A ``send`` that comes before the ``wait`` is not lost."""

    __slots__ = ("_lock", "_wake")

    def __init__(self) -> None:
        self._lock = threads.new_lock()
        self._lock.acquire()
        self._wake: Callable[[], object] | None = None

    def send(self) -> None:
        if self._lock.locked():
            self._lock.release()
        if wake := self._wake:
            wake()

    async def wait(self, timeout: float | None = None) -> bool:
        """Returns False if the time has run out."""
        if loop.is_here():
            return await self._suspend(timeout)
        if job := current_job.get():
            job.waits_for = self
            job.check()
            is_sent = self._lock.acquire(timeout=-1 if timeout is None else timeout)
            job.check()
            return is_sent
        if loop.has_started() and not loop.get().has_thread:
            return loop.get().run_here(self._suspend(timeout))
        collector.collect_on_caller()
        if "gevent" in sys.modules and (hub := threads.running_hub()):
            return self._yield_to(hub, timeout)
        return self._block(math.inf if timeout is None else timeout)

    def _block(self, seconds: float) -> bool:
        """Waits in short steps, between which Python can run a signal handler.

        The system may deliver a signal to any thread, and only one that this thread gets would end its wait.
        """
        while seconds > TUNING.signal_seconds:
            if self._lock.acquire(timeout=TUNING.signal_seconds):
                return True
            seconds -= TUNING.signal_seconds
        return self._lock.acquire(timeout=seconds)

    async def _suspend(self, timeout: float | None) -> bool:
        if self._lock.locked():
            running = asyncio.get_running_loop()
            self._wake = functools.partial(resolve, future := running.create_future())
            timer = None if timeout is None else running.call_later(timeout, self._wake)
            try:
                await future
            finally:
                if timer:
                    timer.cancel()
        return self._lock.acquire(blocking=False)

    def _yield_to(self, hub: Any, timeout: float | None) -> bool:
        import gevent.event

        # An async watcher is the one part of gevent's event loop that another thread may touch.
        woken, watcher = gevent.event.Event(), hub.loop.async_()
        watcher.start(woken.set)
        self._wake = watcher.send
        try:
            while not self._lock.acquire(blocking=False):
                if not woken.wait(timeout):
                    return False
                woken.clear()
            return True
        finally:
            self._wake = None
            watcher.stop()


async def sleep(seconds: float) -> None:
    await Signal().wait(seconds)


class Task(Generic[_Result]):
    """A coroutine on the loop, and its outcome. Any thread may start it, cancel it and wait for it."""

    __slots__ = (
        "_args", "_callbacks", "_function", "_generation", "_is_cancelled", "_running", "done", "error",
        "value",
    )  # fmt: skip
    value: _Result

    def __init__(self, function: Callable[..., Awaitable[_Result]], /, *args: Any) -> None:
        self._function: Any = function
        self._args = args
        self._callbacks: list[Callable[[], object]] = []
        self._running: asyncio.Task[None] | None = None
        self._generation = forks.generation
        self._is_cancelled = self.done = False
        self.error: BaseException | None = None

    def start(self, priority: gates.Priority | None = None) -> Task[_Result]:
        """Without a ``priority``, its requests have that of the code that starts it."""
        context = contextvars.copy_context()
        if priority is not None:
            context.run(gates.priority.set, priority)
        loop.soon(self._start, context)
        return self

    def _start(self, context: contextvars.Context) -> None:
        running = loop.get()
        self._running = asyncio.Task(self._run(running.tasks), loop=running, context=context)
        running.tasks.add(self)

    async def _run(self, unfinished: set[Any]) -> None:
        function, args, self._function, self._args = self._function, self._args, None, ()
        try:
            if self._is_cancelled:
                raise asyncio.CancelledError
            self.value = await function(*args)
        except GeneratorExit:  # The interpreter is exiting.
            raise
        except asyncio.CancelledError:  # Its traceback would keep the buffers of abandoned requests alive.
            self.error = asyncio.CancelledError()
        except BaseException as error:
            self.error = error
        del function, args  # A caller who is woken may at once resize a buffer that these refer to.
        unfinished.discard(self)
        self.done, self._running = True, None
        while self._callbacks:
            self._callbacks.pop(0)()
        del self  # The traceback would otherwise form a cycle, which keeps the frames' buffers alive.

    def when_done(self, callback: Callable[[], object]) -> None:
        """Has the loop call a function. Another thread may be too late, and so checks ``done`` afterwards."""
        self._callbacks.append(callback)

    def cancel(self) -> None:
        if not self.done and not self.is_lost:
            loop.soon(self._cancel)

    def _cancel(self) -> None:
        # asyncio would end a task that has not begun without running a line of it, so ``_run`` is told
        # instead.
        if self._running and self._function is None and not self._is_cancelled:
            self._running.cancel()
        self._is_cancelled = True

    @property
    def is_lost(self) -> bool:
        """Says whether it will never finish, because this process was forked and the loop stayed behind."""
        return not self.done and self._generation != forks.generation

    async def wait(self, timeout: float | None = None) -> bool:
        """Says whether the task is done. It goes on if the waiter is cancelled, so waiters can share it."""
        if not self.done:
            self.when_done((finished := Signal()).send)
            if not self.done:
                await finished.wait(timeout)
        return self.done

    def result(self) -> _Result:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            del self  # See ``_run``.


async def call(function: Callable[..., Awaitable[_Result]], /, *args: Any) -> _Result:
    """Runs a coroutine function on the loop."""
    if loop.is_here():
        return await function(*args)
    task = Task(function, *args)
    try:
        await task.start().wait()
        return task.result()
    finally:
        task.cancel()
        del task


async def as_coroutine(function: Callable[..., _Result], /, *args: Any) -> _Result:
    return function(*args)


def do(function: Callable[..., _Result], /, *args: Any) -> _Result:
    """Runs a quick function on the loop, because it changes the loop's state, and returns its result."""
    return function(*args) if loop.is_here() else wait(call(as_coroutine, function, *args))


def wait(coroutine: Coro[_Result]) -> _Result:
    """Runs a coroutine on this thread. This is how blocking code calls the rest of modfs."""
    if loop.is_here():
        coroutine.close()
        raise RuntimeError("a blocking call cannot be made on modfs's own loop, as from an async op")
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError("a coroutine has suspended although it is not on the loop")


def iterate(steps: AsyncIterator[_Result]) -> Generator[_Result]:
    """Runs an async generator on this thread, as ``wait`` does a coroutine."""
    try:
        while (step := _advance(anext, steps, steps)) is not steps:
            yield step
    finally:
        # On the loop, whose finalizer has come here, asyncio closes the generator by itself.
        if hasattr(steps, "aclose") and not loop.is_here():
            wait(steps.aclose())


def _advance(function: Callable[..., Any], /, *args: Any) -> Any:
    # An event loop of the caller's would adopt the generator, and close it half way when that loop ends.
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(None, None)
        return wait(function(*args))
    finally:
        sys.set_asyncgen_hooks(*hooks)


def flatten(batches: AsyncIterator[Iterable[_Result]]) -> Iterator[_Result]:
    for batch in iterate(batches):
        yield from batch


def wait_until_idle(seconds: float) -> None:
    """Gives the tasks that have been cancelled time to clean up, for a process that is about to exit."""

    async def drain() -> None:
        while others := [task for task in loop.get().tasks if task is not draining]:
            await others[0].wait()

    if loop.has_started():
        draining = Task(drain)
        wait(draining.start().wait(seconds))


class _Mailbox:
    """Wakes a caller's event loop only once for all the tasks that end before it gets to run."""

    def __init__(self) -> None:
        self._futures: collections.deque[asyncio.Future[None]] = collections.deque()
        self._is_woken = False

    def post(self, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._is_woken:
            self._is_woken = True
            # To wake the caller releases the GIL, so it is put off until the other tasks of this turn are
            # done.
            loop.get().call_soon(self._wake, future.get_loop())

    def _wake(self, theirs: asyncio.AbstractEventLoop) -> None:
        try:
            theirs.call_soon_threadsafe(self._deliver)
        except RuntimeError:  # Their loop has closed.
            self._futures.clear()

    def _deliver(self) -> None:
        self._is_woken = False
        while self._futures:
            resolve(self._futures.popleft())


_mailboxes: weakref.WeakKeyDictionary[Any, _Mailbox] = weakref.WeakKeyDictionary()


async def from_asyncio(task: Task[_Result]) -> _Result:
    """Starts a task, and awaits it on the caller's own event loop."""
    if loop.is_here() or not loop.get().has_thread:
        await task.start().wait()
        return task.result()
    theirs = asyncio.get_running_loop()
    mailbox = _mailboxes.get(theirs) or _mailboxes.setdefault(theirs, _Mailbox())
    task.when_done(functools.partial(mailbox.post, finished := theirs.create_future()))
    try:
        task.start()
        await finished
        return task.result()
    finally:
        task.cancel()
        del task
