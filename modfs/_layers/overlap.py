"""Runs many small jobs at once.

A thread for each request spends more on switching than on the request. So where a plugin can send a request
and leave its reply for later, the caller's own thread drives them all. Any other job, and any that fails
that way, goes to a worker and through the plain ops, which have the retries and the exact errors.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import errno
import functools
import io
import os
import select
import threading
import time
from typing import Any, Generic, TypeVar

from modfs import _forks, _pool
from modfs._layers.backend import Backend, Place
from modfs._ops import Pending
from modfs._settings import KIB

_Result = TypeVar("_Result")

SMALL_BODY = 128 * KIB  # what a socket's buffer takes, so that moving it holds up nobody
_LOOK_SECONDS = 0.25  # between looks for overdue replies
_ASK_AGAIN_SECONDS, _LONGEST_DEFERRAL = 0.004, 1.0  # while a plugin is making connections
_SECONDS_PER_JOB = 0.00035  # of CPU, so more jobs than a round trip has time for would gain nothing
# Starting a job can be slow, as on a network disk. Beyond this average, workers take the excess.
_SECONDS_PER_START, _BURST_SECONDS = 0.001, 0.1


class Job(abc.ABC, Generic[_Result]):
    place: Place  # where its request goes
    changes_the_store = is_done = False
    _value: _Result
    _error: BaseException | None = None

    @abc.abstractmethod
    def start(self) -> Started | None:
        """Sends the job's request without waiting, or declines. After BlockingIOError it is asked again."""

    @abc.abstractmethod
    def accept(self, reply: Any) -> bool:
        """Keeps the reply for ``run``, and says whether that now has nothing to wait for."""

    @abc.abstractmethod
    def run(self) -> _Result:
        """Does the job, or what is left of it."""

    def discard(self) -> None:
        """Is called in place of ``run`` when the result is no longer wanted."""

    def settle(self, caught: type[BaseException] = Exception) -> None:
        try:
            self._value = self.run()
        except caught as error:
            self._error = error

    def result(self) -> _Result:
        if self._error is not None:
            raise self._error
        return self._value


class Started:
    """``patience`` is the silence that it may keep. The plain ops also take over one that only trickles."""

    __slots__ = ("_patience", "backend", "began", "deadline", "pending")

    def __init__(self, pending: Pending[Any], backend: Backend, patience: float) -> None:
        self.pending, self.backend, self._patience = pending, backend, patience
        self.began = time.monotonic()
        self.deadline = self.began + patience

    def goes_on(self) -> bool:
        now = time.monotonic()
        self.deadline = now + self._patience
        return now - self.began < self.backend.connection.timeout


_Job = TypeVar("_Job", bound=Job[Any])


class _Tray(Generic[_Job]):
    """Where workers leave their jobs, and ring."""

    def __init__(self) -> None:
        self.jobs: collections.deque[_Job] = collections.deque()
        self._lock = threading.RLock()  # so that nobody rings on a descriptor that has been reused
        reading, writing = os.pipe()
        self.bell, self._cord = io.FileIO(reading), io.FileIO(writing, "w")

    def close(self) -> None:
        with self._lock, self.bell, self._cord:
            pass

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self.close()

    def work_on(self, job: _Job, failed: tuple[Backend, OSError] | None) -> None:
        if failed:
            with contextlib.suppress(OSError):
                failed[0].connection.attempts().pause_or_raise(failed[1])
        job.settle(BaseException)
        self.jobs.append(job)
        with self._lock:
            if not self._cord.closed:
                self._cord.write(b"\0")


def _see_through(job: Job[Any], started: Started) -> None:
    """A write that was sent may land at any moment, and the caches must hear of it."""
    poller, reply = select.poll(), None
    poller.register(started.pending.fileno(), select.POLLIN)
    with contextlib.suppress(Exception):
        while reply is None and started.goes_on() and poller.poll(started.backend.connection.timeout * 1000):
            reply = started.pending.result()
        if reply is None:
            started.pending.close()
    job.discard()


class Overlap(Generic[_Job]):
    """Is for one thread at a time. Its length is the number of jobs that ``collect`` has yet to return."""

    def __init__(self) -> None:
        self._debt = self._looked_at = self._refused_at = self._started_at = 0.0
        self._quickest: float | None = None
        self._freed = 0  # connections, since a plugin last said that it had none
        self._reset()

    def _reset(self) -> None:
        self._generation = _forks.generation
        self._started: dict[int, tuple[_Job, Started]] = {}
        self._deferred: collections.deque[_Job] = collections.deque()
        self._on_workers: set[_Job] = set()
        self._tray: _Tray[_Job] = _Tray()
        self._poller = select.poll()
        self._poller.register(self._tray.bell, select.POLLIN)

    def __len__(self) -> int:
        return len(self._started) + len(self._deferred) + len(self._on_workers)

    def room(self, limit: int) -> int:
        """How many jobs to add now. Where replies are slow, up to twice the limit may wait for theirs."""
        pending = min(2 * limit, max(limit, int((self._quickest or 0) / _SECONDS_PER_JOB)))
        return max(0, min(limit - len(self._on_workers), pending - len(self)))

    def _check_for_fork(self) -> None:
        if self._generation != _forks.generation:  # the threads and the connections are the parent's
            jobs = [*self._on_workers, *self._deferred, *(job for job, _ in self._started.values())]
            self._tray.after_fork()
            self._reset()
            for job in jobs:
                self._hand_over(job)

    def _hand_over(self, job: _Job, failed: tuple[Backend, OSError] | None = None) -> None:
        self._on_workers.add(job)
        _pool.start(functools.partial(self._tray.work_on, job, failed))

    def add(self, job: _Job) -> None:
        self._check_for_fork()
        if not self._deferred:
            self._started_at = time.monotonic()
        self._deferred.append(job)
        self._start_deferred()

    def _start_deferred(self) -> None:
        while self._deferred:
            began = time.monotonic()
            if self._freed <= 0 and began - self._refused_at < _ASK_AGAIN_SECONDS:
                return
            try:
                is_started = self._debt < _BURST_SECONDS and self._start(self._deferred[0])
            except BlockingIOError:
                if began - self._started_at < _LONGEST_DEFERRAL:
                    self._refused_at, self._freed = began, 0
                    backend, path = self._deferred[0].place
                    backend.driver.warm_up(path, len(self))
                    return
                is_started = False
            except Exception:  # the plain ops will meet it too, and report it
                is_started = False
            self._debt = max(0.0, self._debt + time.monotonic() - began - _SECONDS_PER_START)
            job = self._deferred.popleft()
            if is_started:
                self._started_at, self._freed = began, max(0, self._freed - 1)
            else:
                self._hand_over(job)

    def _start(self, job: _Job) -> bool:
        if started := job.start():
            self._poller.register(descriptor := started.pending.fileno(), select.POLLIN)
            self._started[descriptor] = (job, started)
        return started is not None

    def collect(self, *, wait: bool) -> list[_Job]:
        """Returns finished jobs. With ``wait``, it waits for news first, and may still return none."""
        self._check_for_fork()
        done: list[_Job] = []
        now = time.monotonic()  # before the poll, so that the caller's own pauses make nothing overdue
        seconds = _ASK_AGAIN_SECONDS if self._deferred else _LOOK_SECONDS
        ready = {descriptor for descriptor, _ in self._poller.poll(seconds * 1000 if wait else 0)}
        if now - self._looked_at >= _LOOK_SECONDS:
            self._looked_at = now
            self._give_up_on(
                [d for d, (_, s) in self._started.items() if s.deadline < now and d not in ready]
            )
        for descriptor in ready:
            if descriptor == self._tray.bell.fileno():
                self._tray.bell.read(4096)
                while self._tray.jobs:
                    done.append(self._tray.jobs.popleft())
                    self._on_workers.remove(done[-1])
            elif job := self._receive(descriptor):
                done.append(job)
        for job in done:
            job.is_done = True
        self._start_deferred()
        return done

    def _remove(self, descriptor: int) -> tuple[_Job, Started]:
        self._poller.unregister(descriptor)
        return self._started.pop(descriptor)

    def _receive(self, descriptor: int) -> _Job | None:
        job, started = self._started[descriptor]
        try:
            if (reply := started.pending.result()) is None:
                if not started.goes_on():
                    self._give_up_on([descriptor])
                return None
            self._remove(descriptor)
            is_quick = job.accept(reply)
        except Exception as error:
            if descriptor in self._started:
                self._remove(descriptor)
            self._hand_over(job, (started.backend, error) if isinstance(error, OSError) else None)
            return None
        if not is_quick:
            self._hand_over(job)
            return None
        job.settle()
        seconds = time.monotonic() - started.began
        self._quickest = min(self._quickest or seconds, seconds)
        self._freed += 1
        return job

    def _give_up_on(self, descriptors: list[int]) -> None:
        for job, started in map(self._remove, descriptors):
            started.pending.close()
            self._hand_over(job, (started.backend, TimeoutError(errno.ETIMEDOUT, "no reply")))

    def close(self) -> None:
        if self._generation != _forks.generation:
            self._tray.after_fork()
            return
        self._tray.close()
        for job, started in map(self._remove, list(self._started)):
            if job.changes_the_store:
                _pool.start(functools.partial(_see_through, job, started))
            else:
                started.pending.close()
        while self._deferred:
            self._deferred.pop().discard()
