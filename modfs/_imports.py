"""Makes a fork wait while another thread may be importing for modfs, or while the loop is in a turn.

The child would inherit a module's lock without the thread that holds it, and would wait for it for ever. So
each import that is put off until its first use has to be made by ``import_module``, or in an ``Importing``
block. This module is loaded by ``import modfs``, so it has to stay tiny.

In a program that gevent has patched, such blocks also run one at a time. A module's lock is then one of
gevent's, which can lose the wake-up of a real thread that waits for it.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

#: No wait here is longer than this, because what a thread waits for may itself be waiting for that thread.
PATIENCE_SECONDS = 10.0
_blocks: set[_thread.RLock] = set()
# The thread that forks holds this from the moment at which no block is left, so that no new one begins.
_forking = _thread.RLock()
#: The loop holds this except while it sleeps, so that a child inherits no half-made change. It is made here
#: because the loop may start while a fork is already waiting, and a hook that is registered then is not run.
turn = _thread.RLock()
_one_at_a_time = _thread.RLock()


class Importing:
    """Marks a ``with`` block in which modules may be imported."""

    def __enter__(self) -> None:
        self._lock = _thread.RLock()
        self._lock.acquire()
        # A fork waits for the loop's turn anyway, and may be holding ``_forking`` while it does.
        if not turn._is_owned():  # type: ignore[attr-defined]
            with _forking:
                _blocks.add(self._lock)
        self._is_alone = "gevent.monkey" in sys.modules and _one_at_a_time.acquire(timeout=PATIENCE_SECONDS)

    def __exit__(self, *details: object) -> None:
        # A child that was forked inside the block has a new lock.
        if self._is_alone and _one_at_a_time._is_owned():  # type: ignore[attr-defined]
            _one_at_a_time.release()
        _blocks.discard(self._lock)
        self._lock.release()


def import_module(name: str) -> "ModuleType":
    with Importing():
        import importlib

        return importlib.import_module(name)


def _before_fork() -> None:
    if _forking._is_owned():  # type: ignore[attr-defined]
        return  # This hook is registered twice.
    passed: set[_thread.RLock] = set()
    _forking.acquire()
    # One block may need another, so new ones can begin for as long as we wait.
    while waiting := _blocks - passed:
        _forking.release()
        passed.add(lock := waiting.pop())
        if lock.acquire(timeout=PATIENCE_SECONDS):
            lock.release()
        _forking.acquire()
    turn.acquire(timeout=PATIENCE_SECONDS)


def _after_fork_in_parent() -> None:
    # They are not held if the wait ran out, or if the hooks were registered while the fork was under way.
    for lock in (_forking, turn):
        if lock._is_owned():  # type: ignore[attr-defined]
            lock.release()


def _after_fork_in_child() -> None:
    for lock in (_forking, turn, _one_at_a_time):
        lock._at_fork_reinit()  # type: ignore[attr-defined]
    _blocks.clear()


def wait_before_other_hooks() -> None:
    """Has the wait come before all the fork hooks that are registered by now."""
    os.register_at_fork(before=_before_fork)


wait_before_other_hooks()
os.register_at_fork(after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
