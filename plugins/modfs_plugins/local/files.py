"""Describes local files, and provides the folder lock that conditional changes rely on.

A file system cannot check a version and replace a file in one step, so modfs does both while it holds an
flock on the folder. The lock is advisory, so it does not keep out other programs' writes.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator

from modfs.plugin import FileChangedError, Info

_PLAIN_WAIT, _CONDITIONAL_WAIT = 2.0, 30.0


class _BestEffort:
    """Ignores an error from a system call, but not a signal handler's TimeoutError, which has no errno."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and error.errno is not None


best_effort = _BestEffort()


def describe(status: os.stat_result, name: str = "") -> Info:
    if not stat.S_ISREG(status.st_mode):
        return Info(name=name, is_dir=stat.S_ISDIR(status.st_mode), mtime=status.st_mtime)
    version = f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"
    return Info(name=name, size=status.st_size, mtime=status.st_mtime, version=version)


def check_version(path: str, version: str | None) -> None:
    if version is not None:
        try:
            current = describe(os.stat(path)).version
        except FileNotFoundError:
            current = None
        if current != version:
            raise FileChangedError(errno.ESTALE, f"the file is no longer at version {version!r}")


@contextlib.contextmanager
def folder_lock(path: str, *, required: bool) -> Iterator[None]:
    """Keeps other modfs writers out of the path's folder.

    Unless the lock is ``required``, the caller goes on without it if the folder cannot be locked or another
    program holds the lock.
    """
    try:
        descriptor = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        if required:
            raise
        yield
        return
    try:
        _lock(descriptor, required)
        yield
    finally:
        # Closing alone would not release the lock if a forked child shares the descriptor.
        with best_effort:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _lock(descriptor: int, required: bool) -> None:
    deadline = time.monotonic() + (_CONDITIONAL_WAIT if required else _PLAIN_WAIT)
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # An error with no errno comes from a signal handler, and not from flock.
            if error.errno is None:
                raise
            if isinstance(error, BlockingIOError) and time.monotonic() < deadline:
                time.sleep(0.0005)
            elif required:
                raise OSError(
                    errno.ENOLCK, f"cannot lock the folder for if_version: {error.strerror}"
                ) from None
            else:
                return
