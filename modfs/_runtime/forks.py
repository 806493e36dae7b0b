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

# Grows in each child: a cheaper test than os.getpid() for "was this made by my parent?".
generation = 0


def watch(target: ForkAware) -> None:
    _watched.add(target)


def _in_child() -> None:
    global generation
    generation += 1
    for target in list(_watched):
        target._after_fork()


# The latest hook runs first. So wait again here, before logging's takes a lock that most imports need.
os.register_at_fork(before=wait_for_imports, after_in_child=_in_child)
