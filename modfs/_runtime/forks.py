"""Lets objects rebuild their locks, threads and connections in a forked child."""

from __future__ import annotations

import logging  # noqa: F401
import os
import weakref
from typing import Protocol

from modfs._imports import wait_for_imports


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()

# This number grows in each forked child. An object that remembers it can tell whether it was made in a parent
# process, more cheaply than with os.getpid().
generation = 0


def watch(target: ForkAware) -> None:
    _watched.add(target)


def _in_child() -> None:
    global generation
    generation += 1
    for target in list(_watched):
        target._after_fork()


# Before a fork, the hook that was registered last runs first. The logging module's hook takes a lock that
# most imports need, so we must wait for imports before it runs. That is why logging is imported above, and
# why wait_for_imports is registered again here.
os.register_at_fork(before=wait_for_imports, after_in_child=_in_child)
