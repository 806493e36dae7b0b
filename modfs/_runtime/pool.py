"""The process's one bounded pool of workers, and the futures that callers wait on.

A signal can land between any two calls on the main thread, and its handler may call modfs again. So
``submit`` and ``wait`` take no shared lock, and each of their steps is whole by itself. All that needs a
lock, and every op of a remote plugin, runs on a worker, where no signal lands.

A worker that waits for a task which has not begun runs it itself. So tasks may wait for tasks in a pool of
any size, and a guess is promoted as soon as somebody needs it.
"""

from __future__ import annotations

import _thread
import atexit
import collections
import contextvars
import enum
import functools
import operator
import resource
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, ParamSpec, TypeVar

from modfs._model.tuning import TUNING
from modfs._runtime import forks

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_DESCRIPTORS_PER_WORKER = 3  # a socket, and two that libcurl keeps beside it


class Priority(enum.IntEnum):
    URGENT = 0  # a caller waits for it
    BULK = 1
    PREFETCH = 2


class Cancelled(BaseException):
    """Unwinds a task that nobody wants any more."""


class _Current(threading.local):
    task: Task[Any] | None = None


_current = _Current()


class _Mailbox:
    """Wakes an event loop once for all the tasks that end before it gets to run."""

    def __init__(self) -> None:
        self._futures, self._is_woken = collections.deque[Any](), False

    def post(self, future: Any) -> None:
        self._futures.append(future)
        if not self._is_woken:
            self._is_woken = True
            try:
                future.get_loop().call_soon_threadsafe(self._deliver)
            except RuntimeError:  # the loop has closed
                self._is_woken = False
                self._futures.clear()

    def _deliver(self) -> None:
        self._is_woken = False
        while self._futures:
            if not (future := self._futures.popleft()).done():
                future.set_result(None)


_mailboxes: weakref.WeakKeyDictionary[Any, _Mailbox] = weakref.WeakKeyDictionary()


class Task(Generic[_Result]):
    """A call and its outcome. It is cancelled with the task that made it, unless it ``is_shared``."""

    __slots__ = ("_call", "_cancelled", "_generation", "_parent", "_waiters", "done", "error", "value")
    value: _Result

    def __init__(self, function: Callable[..., _Result], /, *args: Any, is_shared: bool = False) -> None:
        # In a list, as whoever pops it has the sole right to run it.
        self._call = [(contextvars.copy_context(), function, args)]
        self._parent = None if is_shared else _current.task
        self._waiters: list[Callable[[], object]] = []
        self._generation = forks.generation
        self._cancelled = self.done = False
        self.error: BaseException | None = None

    def start(self, priority: Priority = Priority.URGENT) -> Task[_Result]:
        _pool.queues[priority].append(self)
        _pool.wake()
        return self

    def run(self) -> None:
        """Runs it on this thread, unless it has begun."""
        try:
            context, function, args = self._call.pop()
        except IndexError:
            return
        outer, _current.task = _current.task, self
        try:
            if self._cancelled or (self._parent is not None and self._parent.is_cancelled):
                raise Cancelled
            self.value = context.run(function, *args)
        except BaseException as error:
            self.error = error
        finally:
            _current.task, self.done = outer, True
            while self._waiters:
                try:
                    callback = self._waiters.pop()
                except IndexError:  # when_done has taken it back this instant
                    break
                callback()

    def when_done(self, callback: Callable[[], object]) -> None:
        self._waiters.append(callback)
        if self.done:
            try:
                self._waiters.remove(callback)
            except ValueError:
                return  # the worker has taken it
            callback()

    def cancel(self) -> None:
        self._cancelled = True

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.is_cancelled)

    @property
    def has_begun(self) -> bool:
        return not self._call

    @property
    def is_lost(self) -> bool:
        """Its worker stayed behind in the parent process."""
        return not self.done and self._generation != forks.generation

    def wait(self, timeout: float = -1) -> bool:
        """Raises nothing of the task's, so that a signal handler's exception cannot pass for that."""
        if not self.done and (sys.is_finalizing() or (_current.task is not None and timeout < 0)):
            self.run()
        if not self.done and not sys.is_finalizing():
            finished = _thread.allocate_lock()
            finished.acquire()
            self.when_done(finished.release)
            finished.acquire(timeout=timeout)
        return self.done

    def result(self) -> _Result:
        if not self.done:
            self.wait()
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            del self  # or the traceback would keep itself, and the frames' buffers, alive

    def __await__(self) -> Generator[Any, None, _Result]:
        import asyncio

        loop = asyncio.get_running_loop()
        finished, mailbox = (
            loop.create_future(),
            _mailboxes.get(loop) or _mailboxes.setdefault(loop, _Mailbox()),
        )
        self.when_done(functools.partial(mailbox.post, finished))
        try:
            yield from finished
        except BaseException:
            self.cancel()
            raise
        return self.result()


class _Pool:
    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self.size, descriptors = TUNING.workers, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if descriptors != resource.RLIM_INFINITY:
            self.size = min(self.size, int(descriptors * TUNING.descriptor_share) // _DESCRIPTORS_PER_WORKER)
        self.queues = [collections.deque[Task[Any]]() for _ in Priority]
        self.running: dict[Task[Any], int] = {}
        self._background_slots = [None] * (self.size - int(self.size * TUNING.urgent_share))
        # Threads of _thread, which start without a wait and, unlike an executor's, do not hold up exit.
        self._spawn = functools.partial(_thread.start_new_thread, self._work, ())
        # Each entry starts a new worker or, at the top, wakes an idle one.
        self.standby: list[Callable[[], object]] = [self._spawn] * self.size
        # This takes an entry and calls it with no Python code between, and so with no signal.
        self._wakes = map(operator.call, iter(self.standby.pop, None))

    def wake(self) -> None:
        urgent, bulk, prefetch = self.queues
        has_work = urgent or ((bulk or prefetch) and self._background_slots)
        if has_work and self.standby and not sys.is_finalizing():
            try:
                next(self._wakes)
            except IndexError:
                pass
            except RuntimeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # a signal handler's
                    raise
                self._drain()  # the interpreter is exiting, or is out of threads
                self.standby.insert(0, self._spawn)

    def _drain(self) -> None:
        """Runs tasks until there is none that this worker may take. Another worker may win any pop."""
        urgent, bulk, prefetch = self.queues
        while urgent or ((bulk or prefetch) and self._background_slots):
            priority = Priority.URGENT if urgent else Priority.BULK if bulk else Priority.PREFETCH
            needs_slot, has_slot = priority != Priority.URGENT, False
            try:
                if needs_slot:
                    self._background_slots.pop()
                    has_slot = True
                task = self.queues[priority].popleft()
            except IndexError:
                pass
            else:
                self.running[task] = priority
                task.run()
                self.running.pop(task, None)
                del task  # or an idle worker would keep its result alive
            if has_slot:
                self._background_slots.append(None)

    def _work(self) -> None:
        idle = _thread.allocate_lock()
        idle.acquire()
        while True:
            self._drain()
            self.standby.append(idle.release)
            self.wake()  # for a task that came while this worker was neither looking nor listed
            if not idle.acquire(timeout=TUNING.worker_idle_seconds):
                try:
                    self.standby.remove(idle.release)
                except ValueError:  # woken this instant
                    idle.acquire()
                    continue
                self.standby.insert(0, self._spawn)
                self.wake()
                return


_pool = _Pool()


@atexit.register
def _cancel_prefetches() -> None:
    for task, priority in _pool.running.copy().items():
        if priority == Priority.PREFETCH:
            task.cancel()


def size() -> int:
    return _pool.size


def current() -> Task[Any] | None:
    """The task that this thread is running. A caller's thread has none."""
    return _current.task


def check_cancelled() -> None:
    task = _current.task
    while task is not None:
        if task._cancelled:
            raise Cancelled
        task = task._parent


def call(function: Callable[..., _Result], /, *args: Any) -> _Result:
    """Runs a function on a worker, which may be this thread. An interrupted caller cancels it."""
    if _current.task is not None:
        return function(*args)
    task = Task(function, *args)
    try:
        return task.start().result()
    finally:
        if not task.done:
            task.cancel()
        del task


def on_worker(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if _current.task is not None:
            return function(*args, **kwargs)
        return call(functools.partial(function, *args, **kwargs))

    return wrapper


def post(function: Callable[..., _Result], /, *args: Any) -> Task[_Result]:
    """Starts what must happen whatever becomes of the caller, such as a clean-up."""
    return Task(function, *args, is_shared=True).start()


class _Future(Future[_Result]):
    task: Task[None]

    def result(self, timeout: float | None = None) -> _Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if _current.task is not None and timeout is None:
            self.task.run()
        return super().exception(timeout)


def submit_future(function: Callable[[], _Result]) -> Future[_Result]:
    """For plugins. They may wait in ways that the pool cannot see, so a full pool runs the task at once."""
    future: _Future[_Result] = _Future()

    def settle() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    future.task = Task(settle, is_shared=True)
    if _current.task is not None and not _pool.standby:
        future.task.run()
    else:
        future.task.start()
    return future
