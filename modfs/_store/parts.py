"""Uploads that take one request when small, and otherwise stream in parts within bounded memory."""

from __future__ import annotations

import abc
import collections
import contextlib
import errno
from collections.abc import Callable

from modfs._model.checksums import Checksum
from modfs._model.info import Info
from modfs._model.ops import Context, Upload, WriteRequest, as_bytes_view
from modfs._model.tuning import GIB, MIB, TUNING
from modfs._runtime import memory
from modfs._runtime.pool import Priority, Task

MAX_PARTS, _MAX_PART_SIZE = 10_000, 5 * GIB


def size_of_part(first_size: int, number: int) -> int:
    return min(_MAX_PART_SIZE, first_size << (number - 1) // TUNING.parts_per_doubling)


class PartUpload(Upload):
    """Cuts the stream into parts, and sends them in parallel. A subclass speaks to the store."""

    __module__ = "modfs.plugin.http"

    def __init__(
        self, context: Context, part_size: int, request: WriteRequest, *, may_grow: bool = True
    ) -> None:
        """Parts are equal if the size is known, or without ``may_grow``. Otherwise they grow."""
        # With a tenth to spare, as the size is only a hint.
        needed = -(-(request.size or 0) * 11 // 10 // MAX_PARTS // MIB) * MIB
        self.context, self.part_size = context, min(_MAX_PART_SIZE, max(part_size, needed))
        self._may_grow, self._added = may_grow and request.size is None, 0
        #: Of the bytes written so far.
        self.crc32c = Checksum("crc32c")
        #: ``begin`` may clear it, and parts then go one at a time.
        self.is_parallel = True
        #: The bytes written so far.
        self.size = 0
        self._has_begun = False
        self._buffer: bytearray | memoryview = bytearray()
        self._filled = self._offset = 0
        self._receipts: list[str] = []
        self._in_flight: collections.deque[Task[str]] = collections.deque()

    @abc.abstractmethod
    def put_whole(self, data: memoryview) -> Info:
        """Publishes a file of one part. None of the other methods is called then."""

    def begin(self) -> None:
        """Runs once, before the first part."""

    @abc.abstractmethod
    def put_part(self, number: int, offset: int, data: memoryview, is_last: bool) -> str:
        """Returns the part's receipt. Numbers start at 1. Retry its request with ``context.retry``."""

    @abc.abstractmethod
    def finish(self, receipts: list[str]) -> Info:
        """Publishes the parts, whose receipts are in order."""

    def cancel(self) -> None:
        """Deletes the parts of an upload that has begun. The core retries it."""

    @property
    def _number(self) -> int:
        return len(self._receipts) + len(self._in_flight) + 1

    def _next_size(self) -> int:
        return size_of_part(self.part_size, self._added + 1) if self._may_grow else self.part_size

    def write(self, data: memoryview) -> None:
        data = as_bytes_view(data)
        self.size += len(data)
        self.crc32c.update(data)
        while data:
            size = self._next_size()
            if self._filled == size:  # only now is it clear that the full part is not the last
                self._send_buffer(is_last=False)
                continue
            piece, data = data[: size - self._filled], data[size - self._filled :]
            if len(piece) == size and type(piece.obj) is bytes:  # which cannot change, so needs no copy
                self._buffer = piece
            else:
                if self._has_begun and not self._filled:
                    self._buffer = memory.allocate(size)
                self._buffer[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)

    def _send_buffer(self, *, is_last: bool) -> None:
        offset, data = self._offset, memoryview(self._buffer)[: self._filled]
        self.add_part(lambda number: self.put_part(number, offset, data, is_last))
        self._offset, self._buffer, self._filled = offset + len(data), bytearray(), 0
        self._added += 1

    def add_part(self, put: Callable[[int], str]) -> None:
        """Runs ``put(number)`` in the background, once there is room."""
        if not self._has_begun:
            self.begin()
            self._has_begun = True
        if self._number > MAX_PARTS and self.is_parallel:
            raise OSError(errno.EFBIG, f"the file needs over {MAX_PARTS} parts; raise the part_size option")
        fitting = TUNING.upload_bytes // self._next_size()
        limit = max(1, min(TUNING.upload_parts, fitting)) if self.is_parallel else 1
        while self._in_flight and (len(self._in_flight) >= limit or self._in_flight[0].done):
            self._collect()
        self._in_flight.append(Task(put, self._number, is_shared=True).start(Priority.BULK))

    def _collect(self) -> None:
        self._receipts.append(self._in_flight[0].result())
        self._in_flight.popleft()

    def commit(self) -> Info:
        if not self._has_begun:
            return self.put_whole(memoryview(self._buffer)[: self._filled])
        if self._filled:
            self._send_buffer(is_last=True)
        while self._in_flight:
            self._collect()
        return self.finish(self._receipts)

    def abort(self) -> None:
        self._buffer, unfinished = bytearray(), [task for task in self._in_flight if not task.done]
        for task in unfinished:
            task.cancel()
        if self._has_begun:
            self._cancel_quietly()
        if unfinished:  # a part in flight can outlive the cancel
            for task in unfinished:
                task.wait()
            self._cancel_quietly()

    def _cancel_quietly(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.context.retry(self.cancel)
