"""Keeps Python's import locks working between real threads in a program that gevent has patched.

Workers import plugins and libraries on first use, often several at once. Python then makes all but one wait
for that module's lock. After gevent's patching, that lock is one of gevent's, which can lose a wake-up when
its waiters are on different real threads. The waiters then hang for ever.

So we have importlib make another kind of lock, which is polled. That suits real threads and greenlets alike,
and it is seldom contended, so the polling costs nothing. This relies on importlib getting its locks from its
own global ``_thread``, as every version of Python does so far. A program without gevent is not affected.
"""

from __future__ import annotations

import _thread
import importlib
from typing import Any

from modfs._runtime.threads import Signal, new_lock

_POLL_SECONDS = 0.001


class _PolledLock:
    def __init__(self) -> None:
        self._lock = new_lock()
        self.release = self._lock.release

    def acquire(self, blocking: bool = True) -> bool:
        while not self._lock.acquire(blocking=False):
            if not blocking:
                return False
            Signal().wait(_POLL_SECONDS)  # Nobody sends this signal. It is a pause that lets greenlets run.
        return True

    __enter__ = acquire

    def __exit__(self, *details: object) -> None:
        self.release()


class _ThreadModule:
    """Stands for the module ``_thread`` in importlib."""

    allocate_lock = _PolledLock

    def __getattr__(self, name: str) -> Any:
        return getattr(_thread, name)


def replace_if_patched() -> None:
    bootstrap = vars(importlib)["_bootstrap"]
    if bootstrap._thread is _thread and _thread.allocate_lock is not new_lock:
        bootstrap._thread = _ThreadModule()
