"""The disk cache's folder: its privacy, its size limit and the locks that processes share."""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator

from modfs._blocks.disk_eviction import History, Segment
from modfs._blocks.disk_format import FORMAT, OPEN_FLAGS, stored_blocks
from modfs._model.tuning import TUNING
from modfs._runtime import forks, threads

_SHARD, _SEGMENT = re.compile(r"[0-9a-f]{2}"), re.compile(r"[0-9a-f]{32}-\d+\.seg")
_PAGE = 4096
# Closing any descriptor of a file drops all the process's locks on it, so these stay open for good.
_lock_files: dict[tuple[int, int], int] = {}


class LedgerBusyError(OSError):
    """Another process has held the ledger for too long. The cache is skipped, but not turned off."""


def footprint(size: int) -> int:
    """Returns the size rounded up to whole pages, as an estimate of the space that it takes on disk."""
    return -(-size // _PAGE) * _PAGE


class Folder:
    def __init__(self, path: str, limit: int) -> None:
        self.root, self.limit = os.path.join(path, FORMAT), limit
        #: If this is set, eviction is plain LRU: new segments always displace the least recently used ones.
        self.is_lru = False
        self._locks = -1
        self._busy_until = 0.0
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._ledger_lock, self._trimming = threads.new_lock(), threads.new_lock()

    def prepare(self) -> None:
        os.makedirs(os.path.dirname(self.root), 0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.root, 0o700)
        status = os.lstat(self.root)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "the cache is not a folder of this user's", self.root)
        if status.st_mode & 0o077:
            os.chmod(self.root, stat.S_IMODE(status.st_mode) & 0o700)
        path = os.path.join(self.root, "locks")
        with contextlib.suppress(FileNotFoundError, KeyError):
            status = os.lstat(path)
            self._locks = _lock_files[status.st_dev, status.st_ino]
            return
        self._locks = os.open(path, OPEN_FLAGS | os.O_CREAT, 0o600)
        status = os.fstat(self._locks)
        _lock_files[status.st_dev, status.st_ino] = self._locks

    def segment_path(self, name: str, number: int) -> str:
        return f"{self.root}/{name[:2]}/{name}-{number}.seg"

    def try_lock(self, offset: int, count: int) -> bool:
        """Claims bytes of the lock file. The system frees them when their process dies."""
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, count, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, offset: int, count: int) -> None:
        with contextlib.suppress(OSError):  # No trouble with the folder may fail a read.
            fcntl.lockf(self._locks, fcntl.LOCK_UN, count, offset)

    @contextlib.contextmanager
    def ledger(self) -> Iterator[Ledger]:
        """Locks the ledger against other writers. Raises LedgerBusyError if one holds it for too long."""
        if self._trimming.locked():
            raise LedgerBusyError(errno.EBUSY, "the disk cache is being trimmed", self.root)
        with self._locked_ledger() as ledger:
            yield ledger

    def trims_in_background(self, target: int) -> bool:
        """Starts to trim a folder whose scan would hold up a read. Nothing is stored until that is done."""
        sample = os.path.join(self.root, "00")  # The segments are spread evenly over 256 such folders.
        count = 256 * len(os.listdir(sample)) if os.path.isdir(sample) else 0
        if self.is_lru or count < TUNING.quickly_scanned_segments:
            return False

        def trim() -> None:
            try:
                with contextlib.suppress(OSError), self._locked_ledger() as ledger:
                    ledger.shrink_to(target)
            finally:
                self._trimming.release()

        if not self._trimming.acquire(blocking=False):
            return True
        if not threads.try_to_start(trim):
            self._trimming.release()
            return False
        # Short jobs would otherwise never get a full cache trimmed.
        atexit.unregister(self.wait_for_trim)
        atexit.register(self.wait_for_trim)
        return True

    def wait_for_trim(self) -> None:
        with self._trimming:
            pass

    @contextlib.contextmanager
    def _locked_ledger(self) -> Iterator[Ledger]:
        with self._ledger_lock:
            if time.monotonic() < self._busy_until:
                raise LedgerBusyError(errno.ETIMEDOUT, "another process holds the disk cache", self.root)
            descriptor = os.open(os.path.join(self.root, "usage"), OPEN_FLAGS | os.O_CREAT, 0o600)
            try:
                self._lock_ledger(descriptor)
                yield Ledger(self, descriptor)
            finally:
                # Closing alone would not release the lock if a forked child shares the descriptor.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)

    def _lock_ledger(self, descriptor: int) -> None:
        deadline = time.monotonic() + TUNING.ledger_seconds
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > deadline:
                self._busy_until = time.monotonic() + TUNING.distrust_seconds
                raise LedgerBusyError(errno.ETIMEDOUT, "another process holds the disk cache", self.root)
            time.sleep(0.0005)

    def segments(self) -> list[Segment]:
        """Leaves out any file that modfs did not make."""
        found = []
        for shard in list(os.scandir(self.root)):
            if _SHARD.fullmatch(shard.name) and shard.is_dir(follow_symlinks=False):
                for entry in list(os.scandir(shard.path)):
                    if _SEGMENT.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            status = entry.stat()
                            found.append(Segment(status.st_mtime_ns, footprint(status.st_size), entry.path))
        return found


class Ledger:
    """The running total of the folder's bytes. It errs on the high side until the next scan."""

    def __init__(self, folder: Folder, descriptor: int) -> None:
        self._folder, self._descriptor = folder, descriptor

    def charge(self, size: int) -> bool:
        """Makes room for ``size`` more bytes, or says that they do not fit."""
        limit = self._folder.limit
        if size > limit:
            return False
        # The total has 20 digits, enough for any 64-bit count. We read more than 20 bytes, so that we notice
        # if the ledger's file is too long.
        record = os.pread(self._descriptor, 32, 0)
        # If the total is missing or damaged, a scan of the folder counts it again.
        used = int(record) if len(record) == 20 and record.isdigit() else self.shrink_to(limit)
        if used + size > limit:
            # Freeing more than is needed lets one scan of the folder pay for many writes.
            target = min(limit - size, int(limit * (1 - TUNING.probation_share / 2)))
            if self._folder.trims_in_background(target):
                return False
            used = self.shrink_to(target)
        self._record(used + size)
        return True

    def shrink_to(self, target: int) -> int:
        """Counts the folder's bytes afresh, and evicts down to the target. Returns what is left."""
        folder = self._folder
        segments = folder.segments()
        descriptor = os.open(os.path.join(folder.root, "history"), OPEN_FLAGS | os.O_CREAT, 0o600)
        with open(descriptor, "r+b") as file:
            data = file.read() if target else b""
            history = History(data, folder.limit)
            used = sum(segment.size for segment in segments)
            victims = segments
            if target:
                excess = used + len(data) - target
                victims = list(history.victims(segments, excess, stored_blocks, is_lru=folder.is_lru))
            for victim in victims:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(victim.path)
                used -= victim.size
            file.seek(0)
            used += file.write(history.to_bytes() if used else b"")
            file.truncate()
        os.ftruncate(self._descriptor, 20)
        self._record(used)
        return used

    def _record(self, used: int) -> None:
        os.pwrite(self._descriptor, b"%020d" % used, 0)
