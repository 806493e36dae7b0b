"""The disk tier: serves what any process has stored, and shares the fetches that are under way."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from modfs._errors import describe
from modfs._ops import Buffer
from modfs._stats import Counters
from modfs.cache._disk_folder import BusyError, Folder
from modfs.cache._disk_segments import BLOCK, SEGMENT, Segments, object_name
from modfs.cache._store import Fetch, Room

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_PATIENCE = 2.0  # with another process that holds a claim and delivers nothing
_DISTRUST_SECONDS = 10.0
_POLL_SECONDS = 0.004
_BLOCK_BITS = 27  # of a lock's offset; the rest comes from the object's name


def _lock_offset(name: str, start: int) -> int:
    """Offset 0 of an object stands for its first look. A collision only makes someone wait."""
    return (int(name[:8], 16) << _BLOCK_BITS) + 1 + start // BLOCK


class DiskCache:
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
        """No trouble with the folder may fail a read."""
        if self._faults:
            return None
        try:
            return action(*args, **kwargs)
        except BusyError:
            return None
        except OSError as error:
            if self._faults.setdefault("first", error) is error:
                message = f"modfs goes on without its disk cache in {self.folder.root}: {describe(error)}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None

    @contextlib.contextmanager
    def first_look(self, identity: tuple[str, ...], start: int) -> Iterator[bool]:
        """Says whether the object was stored before. If not, other processes wait for this look."""
        name = object_name(identity)
        path, lock = self.folder.segment_path(name, start // SEGMENT), _lock_offset(name, 0) - 1
        deadline = time.monotonic() + _PATIENCE
        while not (stored := os.path.exists(path)) and self.is_working and time.monotonic() < deadline:
            if self.safely(self.folder.try_lock, lock, 1):
                try:
                    if not (stored := os.path.exists(path)):
                        yield False
                        return
                finally:
                    self.folder.unlock(lock, 1)
            time.sleep(_POLL_SECONDS)
        yield stored and self.is_working

    def entry(self, identity: tuple[str, ...], version: str, size: int, download: Fetch) -> DiskEntry:
        return DiskEntry(self, Segments(self.folder, identity, version, size), download)


class DiskEntry:
    def __init__(self, cache: DiskCache, segments: Segments, download: Fetch) -> None:
        self._cache, self._segments, self._download = cache, segments, download
        self._distrust_until = 0.0

    def keep(self, start: int, data: bytes) -> None:
        """Stores the whole blocks among bytes that came some other way."""
        end = start + len(data)
        at, stop = start + -start % BLOCK, end if end == self._segments.size else end - end % BLOCK
        while at < stop:
            upto = min(stop, at - at % SEGMENT + SEGMENT)
            for _ in self._stored(at, upto, iter([memoryview(data)[at - start : upto - start]])):
                pass
            at = upto

    def read_into(self, start: int, target: memoryview) -> int:
        """Copies straight from disk as far as it has the bytes, and returns how many those were."""
        done, size = 0, self._segments.size
        while done < len(target):
            at, left = start + done, len(target) - done
            whole = min(left if at + left == size else left - left % BLOCK, SEGMENT - at % SEGMENT)
            if at % BLOCK or not whole:
                block = memoryview(bytearray(min(BLOCK, size - at + at % BLOCK)))
                part = block[: self._read(at - at % BLOCK, block)][at % BLOCK :][:left]
                target[done : done + len(part)], got = part, len(part)
            else:
                got = self._read(at, target[done : done + whole])
            if not got:
                break
            done += got
        return done

    def _read(self, start: int, target: memoryview) -> int:
        got = self._cache.safely(self._segments.read_into, start, target) or 0
        self._cache.counters.disk_bytes_read += got
        return got

    def fetch(self, start: int, stop: int, room: Room | None = None) -> Iterator[Buffer]:
        at, end = start - start % BLOCK, min(self._segments.size, stop + -stop % BLOCK)
        for piece in self._blocks(at, end, room if (at, end) == (start, stop) else None):
            if wanted := memoryview(piece)[max(0, start - at) : max(0, stop - at)]:
                yield wanted
            at += len(piece)

    def _blocks(self, start: int, stop: int, room: Room | None) -> Iterator[Buffer]:
        cache, waiting_since = self._cache, time.monotonic()
        scratch = memoryview(bytearray(BLOCK if room else min(stop - start, 4 * BLOCK)))
        while start < stop:
            if not cache.is_working:
                yield from self._download(start, stop, room)
                return
            upto = min(stop, start - start % SEGMENT + SEGMENT)
            claimed, target = 0, (room() if room else scratch)[: upto - start]
            if (
                len(target) % BLOCK and len(target) < upto - start
            ):  # the RAM cache's blocks are of another size
                target = scratch[: upto - start]
            if not (got := self._read(start, target)):
                upto = cache.safely(self._segments.missing_until, start, upto) or upto
                claimed = self._claim(start, upto)
            try:
                # The process that held the claim may have finished just before it was taken.
                if got or (claimed and (got := self._read(start, target))):
                    yield target[:got]
                elif claimed or self._has_waited_enough(waiting_since):
                    got = min(upto - start, claimed * BLOCK or SEGMENT)
                    yield from self._stored(
                        start, start + got, iter(self._download(start, start + got, room))
                    )
                else:
                    time.sleep(_POLL_SECONDS)
                    continue
            finally:
                if claimed:
                    cache.folder.unlock(_lock_offset(self._segments.name, start), claimed)
            start, waiting_since = start + got, time.monotonic()

    def _claim(self, start: int, stop: int) -> int:
        """Locks as many blocks from ``start`` on as no other process is fetching."""
        cache, offset = self._cache, _lock_offset(self._segments.name, start)
        count = -((start - stop) // BLOCK)
        if cache.safely(cache.folder.try_lock, offset, count):
            return count
        return next(
            (i for i in range(count) if not cache.safely(cache.folder.try_lock, offset + i, 1)), count
        )

    def _has_waited_enough(self, since: float) -> bool:
        now = time.monotonic()
        if now - since > _PATIENCE:  # a stopped process holds many claims, so pay for it once
            self._distrust_until = now + _DISTRUST_SECONDS
        return now < self._distrust_until

    def _stored(self, start: int, stop: int, pieces: Iterator[Buffer]) -> Iterator[Buffer]:
        writer = self._cache.safely(self._segments.writer, start, stop)
        try:
            for piece in pieces:
                if writer:
                    self._cache.safely(writer.write, piece)
                yield piece
        finally:
            if writer:
                writer.close()
