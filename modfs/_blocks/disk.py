"""The disk tier: serves what any process has stored, and shares the fetches that are under way.

Processes that read the same file should download each block only once. So they share a lock file, in which
one byte stands for each block. A process *claims* blocks by locking those bytes while it downloads the
blocks, and the others poll until the blocks are stored.

The claims only save work, so a process that has waited too long downloads the blocks itself. No trouble with
the folder may fail a read: after the first error, the tier warns and turns itself off.
"""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import AsyncIterator, Callable
from typing import ParamSpec, TypeVar

from modfs._blocks.disk_folder import Folder, LedgerBusyError
from modfs._blocks.disk_format import BLOCK, SEGMENT
from modfs._blocks.disk_segments import Segments, object_name, seems_stored
from modfs._blocks.ram import Fill
from modfs._model.errors import describe
from modfs._model.tuning import TUNING
from modfs._runtime import tasks, workers
from modfs._runtime.counters import Counters

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# The low 27 bits of a lock's offset hold the block's number, which is enough for 8 TiB. The 32 bits above
# them come from the object's name, so the offset fits in a signed 64-bit integer.
_BLOCK_BITS = 27


def _lock_offset(name: str, start: int) -> int:
    """Returns the byte of the lock file that stands for a block. A collision only makes someone wait."""
    return (int(name[:8], 16) << _BLOCK_BITS) + 1 + start // BLOCK


class DiskTier:
    block_size = BLOCK

    def __init__(self, path: str, limit: int, counters: Counters) -> None:
        self.folder, self.counters = Folder(path, limit), counters
        self._faults: dict[str, OSError] = {}
        self.safely(self.folder.prepare)

    @property
    def is_working(self) -> bool:
        return not self._faults

    def safely(
        self, action: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result | None:
        """Returns the action's result, or None if the folder is busy or broken, so that no read fails."""
        if self._faults:
            return None
        try:
            return action(*args, **kwargs)
        except LedgerBusyError:
            return None
        except OSError as error:
            # ``setdefault`` is atomic, so only one thread warns even if several fail at once.
            if self._faults.setdefault("first", error) is error:
                message = f"modfs goes on without its disk cache in {self.folder.root}: {describe(error)}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None

    async def safely_off_loop(self, action: Callable[..., _Result], *args: object) -> _Result | None:
        return await workers.run(workers.chores, self.safely, action, *args)

    async def may_hold(self, identity: tuple[str, ...], start: int) -> bool:
        """Says whether any version of the block at ``start`` is stored. A negative start means any block."""
        return bool(await self.safely_off_loop(seems_stored, self.folder, object_name(identity), start))

    @contextlib.asynccontextmanager
    async def first_download(self, identity: tuple[str, ...], start: int) -> AsyncIterator[bool]:
        """Makes other processes wait while this one downloads a block whose version is not yet known.

        It yields True if another process has stored the block meanwhile.
        """
        lock = _lock_offset(object_name(identity), max(0, start))
        deadline = time.monotonic() + TUNING.claim_seconds
        while not (is_locked := self.safely(self.folder.try_lock, lock, 1)):
            if not self.is_working or time.monotonic() > deadline:
                break
            await tasks.sleep(TUNING.disk_poll_seconds)
        is_stored = await self.may_hold(identity, start)
        if is_locked and is_stored:
            # The lock is released early, so that other processes need not wait while we revalidate the file.
            self.folder.unlock(lock, 1)
        try:
            yield is_stored
        finally:
            if is_locked and not is_stored:
                self.folder.unlock(lock, 1)

    def entry(self, identity: tuple[str, ...], version: str, size: int, download: Fill) -> DiskEntry:
        return DiskEntry(self, Segments(self.folder, identity, version, size), download)


class DiskEntry:
    def __init__(self, cache: DiskTier, segments: Segments, download: Fill) -> None:
        self._cache, self._segments, self._download = cache, segments, download
        self._ignore_claims_until = 0.0

    async def keep(self, start: int, data: bytes | memoryview) -> None:
        """Stores the whole blocks among the bytes."""
        end = start + len(data)
        # The range shrinks to whole blocks, but the file's last block counts as whole even if it is short.
        at = start + -start % BLOCK
        stop = end if end == self._segments.size else end - end % BLOCK
        while at < stop:
            upto = min(stop, at - at % SEGMENT + SEGMENT)
            await self._cache.safely_off_loop(
                self._segments.write, at, memoryview(data)[at - start : upto - start]
            )
            at = upto

    def purge(self) -> None:
        for number in range(-(-self._segments.size // SEGMENT)):
            with contextlib.suppress(OSError):
                os.unlink(self._cache.folder.segment_path(self._segments.name, number))

    async def _read(self, start: int, target: memoryview) -> int:
        got = await self._cache.safely_off_loop(self._segments.read_into, start, target) or 0
        self._cache.counters.disk_bytes_read += got
        return got

    async def fill(self, start: int, target: memoryview) -> None:
        stop = start + len(target)
        # Only whole blocks are read and stored, so a range that is not aligned needs a larger buffer.
        first = start - start % BLOCK
        end = min(self._segments.size, stop + -stop % BLOCK)
        blocks = target if (first, end) == (start, stop) else memoryview(bytearray(end - first))
        at, waiting_since = first, time.monotonic()
        while at < end:
            rest = blocks[at - first : at - at % SEGMENT + SEGMENT - first]
            if got := await self._read(at, rest) or await self._fetch(at, rest, waiting_since):
                at, waiting_since = at + got, time.monotonic()
            else:
                await tasks.sleep(TUNING.disk_poll_seconds)
        if blocks is not target:
            target[:] = blocks[start - first : stop - first]

    async def _fetch(self, start: int, target: memoryview, waiting_since: float) -> int:
        """Downloads and stores the missing blocks at ``start``.

        It returns how many bytes it has put in the target, which is 0 while another process is fetching them.
        """
        cache, stop = self._cache, start + len(target)
        stop = await cache.safely_off_loop(self._segments.missing_until, start, stop) or stop
        claimed = self._claim(start, stop)
        if not claimed and cache.is_working and not self._has_waited_enough(waiting_since):
            return 0
        try:
            # The process that held the claim may have stored the blocks just before we took it.
            if got := await self._read(start, target):
                return got
            # Without a claim, we download all the missing bytes, which never exceed one segment.
            await self._download(start, fetched := target[: min(stop - start, claimed * BLOCK or SEGMENT)])
            await self.keep(start, fetched)
            return len(fetched)
        finally:
            if claimed:
                cache.folder.unlock(_lock_offset(self._segments.name, start), claimed)

    def _claim(self, start: int, stop: int) -> int:
        """Locks the blocks from ``start`` up to the first that another process has, and returns how many."""
        cache, offset = self._cache, _lock_offset(self._segments.name, start)
        # The negations make the division round up.
        count = -((start - stop) // BLOCK)
        if cache.safely(cache.folder.try_lock, offset, count):
            return count
        for i in range(count):
            if not cache.safely(cache.folder.try_lock, offset + i, 1):
                return i
        return count

    def _has_waited_enough(self, since: float) -> bool:
        now = time.monotonic()
        # A stopped process may hold many claims. After one timeout we ignore claims for a while, so that we
        # do not wait for each of them in turn.
        if now - since > TUNING.claim_seconds:
            self._ignore_claims_until = now + TUNING.distrust_seconds
        return now < self._ignore_claims_until
