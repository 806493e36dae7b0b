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


class Importing:
    """Marks a ``with`` block in which modules may be imported."""

    def __enter__(self) -> None:
        self._lock = _thread.RLock()
        self._lock.acquire()
        _blocks.add(self._lock)

    def __exit__(self, *details: object) -> None:
        _blocks.discard(self._lock)
        self._lock.release()


def wait_for_imports() -> None:
    passed: set[_thread.RLock] = set()
    # One block often leads to the next, so we go on until no new one has begun.
    while waiting := _blocks - passed:
        passed.add(lock := waiting.pop())
        if lock.acquire(timeout=PATIENCE_SECONDS):
            lock.release()


os.register_at_fork(before=wait_for_imports, after_in_child=_blocks.clear)
