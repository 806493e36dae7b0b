"""Lets objects start afresh in a forked child, and keeps a fork from coming at a bad moment."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from typing import Protocol

from modfs._imports import PATIENCE_SECONDS, wait_before_other_hooks
from modfs._runtime import threads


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


#: The loop holds this except while it sleeps, so that a child inherits no half-made change.
turn = threads.ReentrantLock()


def _release_turn() -> None:
    # It is not held if the wait ran out, or if this module was imported while the fork was under way.
    with contextlib.suppress(RuntimeError):
        turn.release()


import logging  # noqa: E402, F401

# Before a fork, the hook that was registered last runs first. The logging module's hook takes a lock that a
# turn or an import may need, which is why logging is imported just before, and the wait for imports is
# registered again.
os.register_at_fork(
    before=functools.partial(turn.acquire, timeout=PATIENCE_SECONDS),
    after_in_parent=_release_turn,
    after_in_child=start_afresh,
)
wait_before_other_hooks()
