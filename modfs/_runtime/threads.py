"""Real threads and locks, also in a program that gevent has patched.

gevent replaces threads with greenlets, which all run on one real thread. A greenlet inside libcurl would hold
up all the others, so our threads must be real. gevent's locks can deadlock between real threads.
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


_start_thread = _unpatched("_thread", "start_new_thread", _thread.start_new_thread)
new_lock = _unpatched("_thread", "allocate_lock", _thread.allocate_lock)
ReentrantLock = _thread.RLock  # gevent leaves this one alone.
get_ident = _unpatched("_thread", "get_ident", _thread.get_ident)
sleep = _unpatched("time", "sleep", time.sleep)


def try_to_start(function: Callable[[], object]) -> bool:
    """Starts a thread that does not hold up the exit. That fails once Python is exiting, or at a limit."""
    try:
        return not sys.is_finalizing() and bool(_start_thread(function, ()))
    except RuntimeError as error:
        # Starting a thread runs only C code, so a deeper frame shows that a signal handler raised this.
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        return False


def running_hub() -> Any:
    """Returns this thread's gevent loop, if it has one and the caller may yield to it."""
    with contextlib.suppress(KeyError, AttributeError):  # gevent is still being imported.
        hub = sys.modules["gevent._hub_local"].get_hub_if_exists()
        return None if hub is sys.modules["gevent"].getcurrent() else hub
    return None
