"""Keeps the garbage collector off modfs's threads.

Python collects on whichever thread happens to allocate, and runs the program's finalizers there. One of them
may need a lock that a caller holds while it waits for that very thread, as h5py's do, or may call modfs.
Either would be a deadlock.

So while our threads are at work, the threshold for a collection is put out of reach. It is put back as soon
as the work pauses. Meanwhile a caller collects before it waits, at the program's own thresholds. If no caller
has come by, a thread that nobody waits for does. That is the second choice, because the program's own
``gc.collect()`` does nothing while another thread is collecting.
"""

from __future__ import annotations

import _queue
import gc
import math
import sys
import time

from modfs._model.tuning import TUNING
from modfs._runtime import forks, threads

# The number is finite, so that a program which saves the thresholds now and restores them later still
# collects.
_OUT_OF_REACH = 9_999_991


class _Collector:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()[0]
        self._turns, self._due_at, self._least_blocks = 0, 0.0, math.inf
        self._has_caller_come = False
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        #: This counts the worker threads that are running a job.
        self.jobs = 0
        self.is_loop_busy = False
        self._collecting = threads.ReentrantLock()
        self._wake: _queue.SimpleQueue[None] | None = None
        self._put_back()

    def hold(self) -> None:
        """This is called by whoever wakes the loop, and by the loop at the start of each turn."""
        self._turns += 1
        if (threshold := gc.get_threshold()[0]) == _OUT_OF_REACH and self._wake:
            return
        gc.set_threshold(_OUT_OF_REACH)
        if threshold != _OUT_OF_REACH:
            self._usual = threshold
        if self._wake is None:
            self._wake = _queue.SimpleQueue()
            threads.try_to_start(self._run)
        self._wake.put(None)

    def collect_on_caller(self) -> None:
        self._has_caller_come = True
        self._collect_if_due()

    def stop(self) -> None:
        """At exit, waits for the finalizers that are running, since one may be publishing a file."""
        self._collecting.acquire()

    def _put_back(self) -> None:
        if gc.get_threshold()[0] == _OUT_OF_REACH:
            gc.set_threshold(self._usual)

    def _run(self) -> None:
        assert self._wake
        while True:
            self._wake.get()
            while True:
                turns, self._has_caller_come = self._turns, False
                threads.sleep(TUNING.collection_seconds)
                if not self._has_caller_come:
                    with self._collecting:
                        self._collect_if_due()
                if turns == self._turns and not (self.jobs or self.is_loop_busy):
                    self._put_back()
                    if turns == self._turns:
                        break
                    gc.set_threshold(_OUT_OF_REACH)  # A turn began just before the thresholds were back.

    def _collect_if_due(self) -> None:
        (young, middle, old), began = gc.get_count(), time.monotonic()
        if not gc.isenabled() or not 0 < self._usual < young:
            return
        # A collection goes through all the requests in flight, so collections get a bounded share of the
        # time.
        if began < self._due_at and young < TUNING.uncollected_objects:
            return
        _, most_middle, most_old = gc.get_threshold()
        # Python makes a full collection only once the heap has grown by a quarter, and so do we.
        if old > most_old and (blocks := sys.getallocatedblocks()) > 1.25 * self._least_blocks:
            gc.collect()
            self._least_blocks = sys.getallocatedblocks()
            return
        if old > most_old:
            self._least_blocks = min(self._least_blocks, blocks)
        gc.collect(1 if middle > most_middle else 0)
        self._due_at = began + (time.monotonic() - began) / TUNING.collection_share


collector = _Collector()
