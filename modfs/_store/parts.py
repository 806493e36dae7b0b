"""An upload that takes one request if it is small, and otherwise goes in parts, many at a time.

The upload can end only when its slowest part has. So a part that takes far longer than the others is sent
again. Unlike a hedged read, the first try is aborted before that, because the store keeps whichever try
arrives last, and under a KMS key each try gets a different receipt. If both tries ran, the receipt that we
hold might not match the part that the store kept.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import errno
import functools
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

from modfs._model.checksums import Checksum
from modfs._model.errors import TransientError
from modfs._model.info import Info
from modfs._model.ops import AsyncUpload, Context, Upload, WriteRequest, as_bytes_view
from modfs._model.tuning import GIB, MIB, TUNING
from modfs._runtime import gates, tasks, watching, workers
from modfs._runtime.tasks import Signal, Task
from modfs._store.part_memory import PartBuffer

MAX_PARTS, _MAX_PART_SIZE = 10_000, 5 * GIB


def size_of_part(first_size: int, number: int) -> int:
    # The division binds tighter than the shift, so the size doubles every ``parts_per_doubling`` parts.
    return min(_MAX_PART_SIZE, first_size << (number - 1) // TUNING.parts_per_doubling)


class _Pace:
    """The times of an upload's recent parts, and how many more parts may be aborted for being late."""

    def __init__(self) -> None:
        self.seconds: collections.deque[float] = collections.deque(maxlen=TUNING.upload_parts)
        self.credit = 2.0


class _LateWatch:
    """Aborts the request of a part that is late, but only once. A second slow try is the network's fault."""

    after = TUNING.least_lateness_seconds

    def __init__(self, pace: _Pace, size: int) -> None:
        self._pace, self._size, self._has_aborted = pace, size, False

    def inspect(self, transfer: watching.Transfer, now: float) -> None:
        pace = self._pace
        if len(pace.seconds) < TUNING.hedge_samples or pace.credit < 1 or transfer.throttle.is_narrowed:
            return
        usual = statistics.median(pace.seconds)
        is_late = now - transfer.began > TUNING.late_part_factor * usual + TUNING.least_lateness_seconds
        # A part whose last bytes have just gone out is likely to be answered before a new try could be.
        is_nearly_done = transfer.progress >= self._size and now - transfer.moved_at < usual
        if is_late and not is_nearly_done and not self._has_aborted:
            pace.credit, self._has_aborted = pace.credit - 1, True
            transfer.abort(TransientError(errno.ETIMEDOUT, "the part was far slower than the others"))


async def _contents(buffer: PartBuffer) -> memoryview:
    return await workers.run(workers.chores, buffer.contents) if buffer.is_on_disk else buffer.contents()


class _Parts:
    """The logic of both kinds of upload. The methods that a plugin writes may block or be async."""

    put_whole: Any
    begin: Any
    put_part: Any
    finish: Any
    cancel: Any

    def __init__(
        self, context: Context, part_size: int, request: WriteRequest, *, may_grow: bool = True
    ) -> None:
        """With ``may_grow``, the parts of a file of unknown size get larger as the upload goes on."""
        # This is the smallest part size, in whole MiB, at which the file fits in MAX_PARTS parts. It allows
        # for a tenth more, as the size is only a hint. The two negations make the divisions round up.
        needed = -(-(request.size or 0) * 11 // 10 // MAX_PARTS // MIB) * MIB
        self.context, self.part_size = context, min(_MAX_PART_SIZE, max(part_size, needed))
        self._may_grow = may_grow and request.size is None
        self._buffered_parts = 0
        #: ``begin`` may clear this, and the parts are then sent one at a time.
        self.is_parallel = True
        #: This counts the bytes written so far.
        self.size = 0
        self._beginning: Task[object] | None = None
        self._buffer = PartBuffer(self.part_size, is_likely_full=(request.size or 0) > TUNING.piece_bytes)
        self._offset = 0
        # Each byte is read once, for its part's CRC. The CRC of the whole is combined from those.
        self._buffer_crc, self._sent_crc = Checksum("crc32c"), Checksum("crc32c")
        self._part_crcs: dict[int, Checksum] = {}
        self._parts: list[Task[str]] = []
        self._unfinished: list[Task[str]] = []

    # Most uploads have one part, and need none of these.

    @functools.cached_property
    def _part_pace(self) -> _Pace:
        return _Pace()

    @functools.cached_property
    def _part_threads(self) -> gates.Gate:
        return gates.Gate(gates.threads)

    @property
    def crc32c(self) -> Checksum:
        """The checksum of the bytes written so far."""
        if not self._offset:
            return self._buffer_crc
        whole = self._sent_crc.continued(b"")
        whole.extend(self._buffer_crc, self._buffer.filled)
        return whole

    def part_crc32c(self, number: int) -> Checksum:
        """Returns the checksum of the data that ``put_part`` is given for that number."""
        return self._part_crcs[number]

    async def _write_parts(self, data: memoryview) -> None:
        data = as_bytes_view(data)
        self.size += len(data)
        while data:
            buffer = self._buffer
            if buffer.filled == buffer.capacity:  # Only now is it clear that the full part is not the last.
                await tasks.call(self._send_buffer, False)
                continue
            room = buffer.capacity - buffer.filled
            piece, data = data[:room], data[room:]
            await workers.crunch(
                buffer.capacity if buffer.is_on_disk else len(piece), self._add_to_buffer, piece
            )

    def _add_to_buffer(self, piece: memoryview) -> None:
        self._buffer.add(piece)
        self._buffer_crc.update(piece)

    async def _send_buffer(self, is_last: bool) -> None:
        buffer, offset, size, number = self._buffer, self._offset, self._buffer.filled, len(self._parts) + 1

        async def send() -> str:
            data = await _contents(buffer)
            buffer.free()
            put = functools.partial(
                workers.invoke, self._part_threads, self.put_part, number, offset, data, is_last
            )
            return await (self._timed_part(put, size, is_last) if self.is_parallel else put())

        # The task cannot run before this coroutine next suspends, so it finds the state below in place.
        (await self._start_part(size, send)).when_done(buffer.free)
        self._part_crcs[number] = self._buffer_crc
        self._sent_crc.extend(self._buffer_crc, size)
        self._offset, self._buffer_crc = offset + size, Checksum("crc32c")
        self._buffered_parts += 1
        next_size = (
            size_of_part(self.part_size, self._buffered_parts + 1) if self._may_grow else self.part_size
        )
        self._buffer = PartBuffer(next_size, is_likely_full=True)

    async def _timed_part(self, put: Callable[[], Awaitable[str]], size: int, is_last: bool) -> str:
        pace, began = self._part_pace, time.monotonic()
        watching.current.set(_LateWatch(pace, size))
        receipt = await self.context.retry_async(put)
        if not is_last:
            pace.seconds.append(time.monotonic() - began)
        # Each finished part earns a fraction of an abort, which bounds the share of parts sent twice.
        pace.credit = min(pace.credit + TUNING.hedge_share, TUNING.upload_parts / 4)
        return receipt

    async def _add_part(self, put: Callable[[int], Any]) -> None:
        await self._start_part(
            0, functools.partial(workers.invoke, self._part_threads, put, len(self._parts) + 1)
        )

    async def _start_part(self, size: int, send: Callable[[], Awaitable[str]]) -> Task[str]:
        # ``begin`` has a task of its own, which outlives an interruption, so an abort can undo what it opens.
        if self._beginning is None or self._beginning.error:
            self._beginning = Task(workers.invoke, None, self.begin).start()
        await self._beginning.wait()
        self._beginning.result()
        if len(self._parts) >= MAX_PARTS and self.is_parallel:
            raise OSError(errno.EFBIG, f"the file needs over {MAX_PARTS} parts; raise the part_size option")
        at_once = min(TUNING.upload_parts, TUNING.upload_bytes // self._buffer.capacity)
        await self._wait_for_parts(max(0, at_once - 1) if self.is_parallel else 0)
        await (room := gates.server.get().parts).enter(size)
        (task := Task(send).start(gates.Priority.BULK)).when_done(functools.partial(room.leave, size))
        self._parts.append(task)
        self._unfinished.append(task)
        return task

    async def _wait_for_parts(self, most: int = 0) -> None:
        while True:
            for task in [task for task in self._unfinished if task.done]:
                task.result()
                self._unfinished.remove(task)
            if len(self._unfinished) <= most:
                return
            progress = Signal()
            for task in self._unfinished:
                task.when_done(progress.send)
            await progress.wait()

    async def _has_begun(self) -> bool:
        return self._beginning is not None and await self._beginning.wait() and not self._beginning.error

    async def _commit_parts(self) -> Info:
        if not await self._has_begun():
            info: Info = await workers.invoke(None, self.put_whole, await _contents(self._buffer))
            self._buffer.free()
            return info
        if self._buffer.filled:
            await tasks.call(self._send_buffer, True)
        await tasks.call(self._wait_for_parts)
        return await workers.invoke(None, self.finish, [task.result() for task in self._parts])  # type: ignore[no-any-return]

    async def _abort_parts(self) -> None:
        self._buffer.free()
        unfinished = [task for task in self._unfinished if not task.done]
        for task in unfinished:
            task.cancel()
        if await self._has_begun():
            await self._cancel_quietly()
        if unfinished:  # A part that was in flight can arrive after the cancel, and would then be kept.
            for task in unfinished:
                await task.wait()
            await self._cancel_quietly()

    async def _cancel_quietly(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self.context.retry_async(lambda: workers.invoke(None, self.cancel))


class PartUpload(_Parts, Upload):
    """Cuts the stream into parts, and sends them in parallel. A subclass speaks to the store."""

    __module__ = "modfs.plugin.http"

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

    def add_part(self, put: Callable[[int], str]) -> None:
        """Runs ``put(number)`` in the background, once there is room."""
        tasks.wait(tasks.call(self._add_part, put))

    def wait_for_parts(self, most: int = 0) -> None:
        """Waits until at most ``most`` parts are unfinished, and raises the error of any that has failed."""
        tasks.wait(tasks.call(self._wait_for_parts, most))

    def write(self, data: memoryview) -> None:
        tasks.wait(self._write_parts(data))

    def commit(self) -> Info:
        return tasks.wait(self._commit_parts())

    def abort(self) -> None:
        tasks.wait(self._abort_parts())


class AsyncPartUpload(_Parts, AsyncUpload):
    """Is ``PartUpload`` for an async op. It has the same methods, as coroutines."""

    __module__ = "modfs.plugin.http"

    @abc.abstractmethod
    async def put_whole(self, data: memoryview) -> Info: ...

    async def begin(self) -> None: ...

    @abc.abstractmethod
    async def put_part(self, number: int, offset: int, data: memoryview, is_last: bool) -> str: ...

    @abc.abstractmethod
    async def finish(self, receipts: list[str]) -> Info: ...

    async def cancel(self) -> None: ...

    add_part, wait_for_parts = _Parts._add_part, _Parts._wait_for_parts
    write, commit, abort = _Parts._write_parts, _Parts._commit_parts, _Parts._abort_parts
