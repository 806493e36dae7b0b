"""The Info of a local file, and the lock that makes its version a condition."""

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


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    """Ignores the system's refusal, but not a signal handler's TimeoutError, which has no errno."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise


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
def folder_lock(path: str, *, required: bool) -> Iterator[int | None]:
    """Keeps other modfs writers out of the path's folder, and gives the folder's descriptor.

    A plain write goes on without it where the folder cannot be locked, or is held by another program.
    """
    try:
        descriptor = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        if required:
            raise
        yield None
        return
    try:
        _lock(descriptor, required)
        yield descriptor
    finally:
        unlock(descriptor)  # closing would not do, as a forked child may share it
        os.close(descriptor)


def unlock(descriptor: int) -> None:
    with best_effort():
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _lock(descriptor: int, required: bool) -> None:
    deadline = time.monotonic() + (_CONDITIONAL_WAIT if required else _PLAIN_WAIT)
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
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
