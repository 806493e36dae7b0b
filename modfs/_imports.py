"""Makes a fork wait while another thread may be importing a part of modfs, a plugin or a plugin's SDK.

The child would inherit that module's lock without the thread that holds it, and would wait for it for ever.
This module is loaded by ``import modfs``, so it has to stay tiny.
"""

import _thread
import os

#: A fork waits no longer than this, because what it waits for may itself be waiting for the thread that
#: forks.
PATIENCE_SECONDS = 10.0
_blocks: set[_thread.RLock] = set()
# The thread that forks holds this from the moment at which no block is left, so that no new one begins.
_forking = _thread.RLock()


class Importing:
    """Marks a ``with`` block in which modules may be imported."""

    def __enter__(self) -> None:
        self._lock = _thread.RLock()
        self._lock.acquire()
        with _forking:
            _blocks.add(self._lock)

    def __exit__(self, *details: object) -> None:
        _blocks.discard(self._lock)
        self._lock.release()


def _wait_for_imports() -> None:
    passed: set[_thread.RLock] = set()
    _forking.acquire()
    # One block may need another, so new ones can begin for as long as we wait.
    while waiting := _blocks - passed:
        _forking.release()
        passed.add(lock := waiting.pop())
        if lock.acquire(timeout=PATIENCE_SECONDS):
            lock.release()
        _forking.acquire()


def _after_fork_in_parent() -> None:
    # It is not held if the hooks were registered while the fork was under way.
    while _forking._is_owned():  # type: ignore[attr-defined]
        _forking.release()


def _after_fork_in_child() -> None:
    _forking._at_fork_reinit()  # type: ignore[attr-defined]
    _blocks.clear()


def wait_before_other_hooks() -> None:
    """Has the wait come before all the fork hooks that are registered by now."""
    os.register_at_fork(before=_wait_for_imports)


wait_before_other_hooks()
os.register_at_fork(after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
