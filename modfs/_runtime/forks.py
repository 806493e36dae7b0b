"""Lets objects start afresh in a forked child, and keeps a fork from coming at a bad moment."""

from __future__ import annotations

import logging  # noqa: F401
import os
import weakref
from typing import Protocol

from modfs._imports import turn, wait_before_other_hooks


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()

# This number grows in each forked child. An object that remembers it can tell whether it was made in a parent
# process, more cheaply than with os.getpid().
generation = 0


def watch(target: ForkAware) -> None:
    _watched.add(target)


def start_afresh() -> None:
    global generation
    generation += 1
    turn._at_fork_reinit()  # type: ignore[attr-defined]
    for target in list(_watched):
        target._after_fork()


# Before a fork, the hook that was registered last runs first. The logging module's hook takes a lock that a
# turn or an import may need, which is why logging is imported here, and our wait is registered again.
wait_before_other_hooks()
os.register_at_fork(after_in_child=start_afresh)
