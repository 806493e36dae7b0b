"""An expiring LRU cache with one computation per key."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import cachetools

from modfs._model.errors import duplicate
from modfs._model.tuning import TUNING
from modfs._runtime import forks, threads

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class _Computation(Generic[_Value]):
    def __init__(self) -> None:
        # The lock is held until the computation is over, so taking it waits for the outcome.
        self._running, self._is_over = threading.Lock(), False
        self._running.acquire()
        self.thread = threading.get_ident()
        # The value is wrapped in a tuple, so that a computed None differs from having no result.
        self.result: tuple[_Value] | None = None
        self.error: Exception | None = None

    def end(self) -> None:
        self._is_over = True
        self._running.release()

    def wait(self) -> None:
        """Waits in short steps, as ``Signal`` does, so that Python can run a signal handler.

        An interrupted waiter may keep the lock. The others then see the flag after their current step.
        """
        while not self._is_over:
            if self._running.acquire(timeout=TUNING.signal_seconds):
                self._running.release()


class ExpiringLRUCache(Generic[_Key, _Value]):
    """An entry hits while its age is at most ``max_age`` seconds; 0 turns the cache off.

    An insert restarts the age, and a hit changes only the LRU order. Safe across threads and forks.
    """

    __module__ = "modfs.cache"

    def __init__(
        self, max_age: float, max_entries: int | None = None, *, clock: Callable[[], float] = time.monotonic
    ) -> None:
        if not max_age >= 0:
            raise ValueError(f"max_age must be 0 or more seconds, not {max_age!r}")
        if max_entries is not None and max_entries < 1:
            raise ValueError(f"max_entries must be 1 or more, or None for no limit, not {max_entries!r}")
        self._max_age = max_age
        self._max_entries = max_entries or math.inf
        self._clock = clock
        self._entries = self._new_entries()
        self._lock = threads.new_lock()
        self._computing: dict[_Key, _Computation[_Value]] = {}
        forks.watch(self)

    def _new_entries(self) -> cachetools.TLRUCache[_Key, tuple[float, _Value]]:
        return cachetools.TLRUCache(self._max_entries, lambda key, entry, now: entry[0], self._clock)

    def _after_fork(self) -> None:
        # If the lock is held, another thread was changing the entries when the process forked.
        if self._lock.locked():
            self._entries = self._new_entries()
        self._lock = threads.new_lock()
        self._computing = {}

    def _store(self, key: _Key, value: _Value, created_at: float) -> None:
        # cachetools expires an entry at its deadline, but ours must still hit at exactly max_age. So the
        # deadline is the next float after that time.
        self._entries[key] = (math.nextafter(created_at + self._max_age, math.inf), value)

    def __len__(self) -> int:
        with self._lock:
            return len(self._entries)

    def get(self, key: _Key, default: _Value | None = None) -> _Value | None:
        with self._lock:
            entry = self._entries.get(key)
        return default if entry is None else entry[1]

    def put(self, key: _Key, value: _Value) -> None:
        if self._max_age:
            with self._lock:
                self._computing.pop(key, None)
                self._store(key, value, self._clock())

    def _peek(self, key: _Key) -> _Value | None:
        """Returns an unexpired value or None. It changes nothing, so a signal may safely interrupt it.

        It takes no lock, and it calls the base class's ``__getitem__``, which leaves the LRU order alone.
        """
        try:
            deadline, value = cachetools.Cache.__getitem__(self._entries, key)
        except KeyError:
            return None
        return value if self._clock() < deadline else None

    def get_or_compute(self, key: _Key, compute: Callable[[], _Value]) -> _Value:
        """Callers who ask for one key at the same time share one ``compute()`` and its outcome.

        A failure is not stored. The age counts from the start of the computation.
        """
        if not self._max_age:
            return compute()
        mine: _Computation[_Value] = _Computation()
        created_at = 0.0
        try:
            while True:
                with self._lock:
                    if (entry := self._entries.get(key)) is not None:
                        return entry[1]
                    leader = self._computing.setdefault(key, mine)
                if leader is mine:
                    created_at = self._clock()
                    mine.result = (compute(),)
                    return mine.result[0]
                if leader.thread == mine.thread:
                    raise RuntimeError("a computation asked for its own key")
                leader.wait()
                if leader.error:
                    raise duplicate(leader.error)
                if leader.result:
                    return leader.result[0]
                # The leader was interrupted, so one of its waiters takes over.
        except Exception as error:
            mine.error = error
            raise
        finally:
            with self._lock:
                mine.end()
                if self._computing.get(key) is mine:
                    del self._computing[key]
                    if mine.result:
                        self._store(key, mine.result[0], created_at)

    def delete(self, key: _Key) -> bool:
        """Says whether the key was there. If its value is being computed, that value is not kept."""
        with self._lock:
            self._computing.pop(key, None)
            return self._entries.pop(key, None) is not None

    def clear(self) -> None:
        with self._lock:
            self._computing.clear()
            self._entries = self._new_entries()
