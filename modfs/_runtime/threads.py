"""Real threads, and a way to wait for them, that also work in a program which gevent has patched.

gevent replaces threads with greenlets, which all run on one real thread. A greenlet inside libcurl would hold
up all the others, so our workers must be real threads. And a greenlet that waits for a worker must let its
siblings run meanwhile. gevent's own locks can deadlock between real threads, so the locks that workers share
come from here too.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function")


def _unpatched(module: str, name: str, current: _Function) -> _Function:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else current


start_thread = _unpatched("_thread", "start_new_thread", _thread.start_new_thread)
new_lock = _unpatched("_thread", "allocate_lock", _thread.allocate_lock)
new_reentrant_lock = _thread.RLock  # gevent leaves this one alone.
sleep = _unpatched("time", "sleep", time.sleep)


class Signal:
    """Lets any thread wake one waiting thread. A ``send`` that comes before the ``wait`` is not lost."""

    __slots__ = ("_lock", "_wake_hub")

    def __init__(self) -> None:
        self._lock = new_lock()
        self._lock.acquire()
        self._wake_hub: Callable[[], object] | None = None

    def send(self) -> None:
        try:  # noqa: SIM105  (Every request comes here, and a context manager is ten times as slow.)
            self._lock.release()
        except RuntimeError:  # The last signal has yet to be received.
            pass
        if wake_hub := self._wake_hub:
            wake_hub()

    def wait(self, timeout: float = -1) -> bool:
        """Returns False if the time has run out."""
        if "gevent" in sys.modules and (hub := _running_hub()):
            return self._wait_in_hub(hub, timeout)
        return self._lock.acquire(timeout=timeout)

    def _wait_in_hub(self, hub: Any, timeout: float) -> bool:
        import gevent.event

        # An async watcher is the one part of gevent's event loop that another thread may touch.
        woken, watcher = gevent.event.Event(), hub.loop.async_()
        watcher.start(woken.set)
        self._wake_hub = watcher.send
        try:
            while not self._lock.acquire(blocking=False):
                if not woken.wait(None if timeout < 0 else timeout):
                    return False
                woken.clear()
            return True
        finally:
            self._wake_hub = None
            watcher.stop()


def _running_hub() -> Any:
    """Returns this thread's gevent loop, if it has one and the caller may yield to it."""
    with contextlib.suppress(KeyError, AttributeError):  # gevent is still being imported.
        hub = sys.modules["gevent._hub_local"].get_hub_if_exists()
        return None if hub is sys.modules["gevent"].getcurrent() else hub
    return None
