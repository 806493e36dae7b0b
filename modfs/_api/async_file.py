"""The file object of ``aio.open``. Each call is that of a blocking file, run on a worker."""

from __future__ import annotations

import asyncio
import collections
import errno
import io
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any, AnyStr, Generic, Self, TypeVar

from modfs._api.crossing import acquire, on_worker
from modfs._files.closing import FailureWatch
from modfs._model.errors import os_error
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._runtime import threads, workers
from modfs._runtime.gates import Gate
from modfs._runtime.tasks import Task

_Result = TypeVar("_Result")


def _abandon(file: Any) -> None:
    getattr(file, "abort", file.close)()


class AsyncFile(Generic[AnyStr]):
    """A file whose methods are awaited.

    If a call on a writer is cancelled, the write is aborted and nothing is published. If a call on a reader
    is cancelled, it may have consumed bytes, so reading fails until the next ``seek`` to a known position.
    """

    def __init__(self, gate: Gate, opener: Callable[[], Any]) -> None:
        self._gate, self._opener = gate, opener
        self._file: Any = None
        # Iteration buffers lines here, so that each line does not cost a trip to a worker.
        self._lines: collections.deque[AnyStr] = collections.deque()
        self._order = asyncio.Lock()  # This runs the calls in the order in which they were made.
        self._step_lock = threads.new_lock()
        self._must_abort = self._is_position_lost = False
        self._watch = FailureWatch()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._file is None:
            self._file = await acquire(self._gate, self._opener, _abandon)
        return self

    async def __aexit__(self, *details: Any) -> None:
        await self._run(lambda: self._file.__exit__(*details))

    def _run_locked(self, step: Callable[[], _Result]) -> _Result:
        # A cancelled call releases ``_order`` while its step may still be running, so workers need a lock
        # too.
        with self._step_lock:
            if self._must_abort:
                self._file.abort()
            workers.check_cancelled()  # A later call may have overtaken this one at the lock.
            return step()

    async def _run(self, step: Callable[[], _Result]) -> _Result:
        try:
            async with self._order:
                try:
                    return await on_worker(self._gate, self._run_locked, step)
                except asyncio.CancelledError:
                    self._is_position_lost = True
                    raise
        except asyncio.CancelledError:
            if hasattr(self._file, "abort"):
                self._must_abort = True
                # This no-op step aborts the file as soon as any running step has ended.
                Task(workers.run, None, self._run_locked, int).start()
            raise

    def _check_position(self) -> None:
        # A writer that was interrupted has been aborted, and reports that itself.
        if self._is_position_lost and not self._must_abort:
            reason = "an interrupted call left the position unknown; seek before you go on"
            raise os_error(errno.EINTR, str(self._file.name), reason)

    def _tell(self) -> int:
        self._check_position()
        if self._lines and isinstance(self._lines[0], str):
            raise OSError("a text file cannot tell its position during iteration")
        return int(self._file.tell()) - sum(map(len, self._lines))

    def _unread_lines(self) -> None:
        """Moves the file back to the caller's position, from which iteration has read ahead."""
        self._check_position()
        if self._lines:
            self._file.seek(self._tell())
            self._lines.clear()

    def __getattr__(self, name: str) -> Any:
        if name in ("info", "name", "mode", "closed", "encoding", "size", "loc", "path", "details"):
            return getattr(self._file, name)
        raise AttributeError(name)

    def _read(self, size: int | None, read: Callable[[int], AnyStr], most_lines: int | None) -> AnyStr:
        """Reads from the lines that iteration has buffered first, and only then from the file.

        ``most_lines`` is 1 for ``readline``, and None for ``read``, which may take every buffered line.
        """
        self._check_position()
        size = -1 if size is None else size
        if not self._lines:
            return read(size)
        lines = [self._lines.popleft() for _ in range(most_lines or len(self._lines))]
        # The empty slice is "" or b"", whichever the file's mode needs.
        data = lines[0][:0].join(lines)
        if 0 <= size < len(data):
            # What lies beyond ``size`` goes back into the buffer, still split into lines.
            ends = itertools.accumulate(map(len, lines))
            self._lines.extendleft(
                reversed([line[size - end :] for line, end in zip(lines, ends, strict=True) if end > size])
            )
            return data[:size]
        return data if most_lines else data + read(size if size < 0 else size - len(data))

    async def read(self, size: int | None = -1) -> AnyStr:
        return await self._run(lambda: self._read(size, self._file.read, None))

    async def readline(self, size: int | None = -1) -> AnyStr:
        return await self._run(lambda: self._read(size, self._file.readline, 1))

    async def readlines(self) -> list[AnyStr]:
        return [line async for line in self]

    async def read_at(self, start: int, length: int | None) -> bytes:
        """Reads a range without using or moving the file position, so calls can run concurrently."""
        data: bytes = await on_worker(self._gate, self._file.read_at, start, length)
        return data

    def __aiter__(self) -> Self:
        return self

    def _buffer_lines(self) -> None:
        self._check_position()
        try:
            self._lines.extend(self._file.readlines(TUNING.writer_buffer_bytes))
        except BaseException:
            self._is_position_lost = True  # The lines that were read before the error are gone.
            raise

    async def __anext__(self) -> AnyStr:
        if not self._lines or self._is_position_lost:
            await self._run(self._buffer_lines)
        if not self._lines:
            raise StopAsyncIteration
        return self._lines.popleft()

    async def tell(self) -> int:
        return await self._run(self._tell)

    async def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        def seek() -> int:
            if whence == io.SEEK_CUR:
                self._unread_lines()
            position = int(self._file.seek(offset, whence))
            self._lines.clear()
            self._is_position_lost = False
            return position

        return await self._run(seek)

    def _write(self, write: Callable[[Any], _Result], data: Any) -> _Result:
        self._unread_lines()
        return write(data)

    async def write(self, data: AnyStr | Buffer) -> int:
        return int(await self._run(lambda: self._write(self._file.write, data)))

    async def writelines(self, lines: Iterable[Any]) -> None:
        await self._run(lambda: self._write(self._file.writelines, lines))

    async def flush(self) -> None:
        await self._run(self._file.flush)

    async def sync(self) -> None:
        await self._run(self._file.sync)

    async def abort(self) -> None:
        await self._run(self._file.abort)

    async def close(self) -> None:
        # A close() that is called by a failing ``with`` statement must abort the write. The file cannot
        # detect that itself, since it is closed on a worker, which does not have the caller's frames.
        failure = self._watch.failure()
        await self.__aexit__(None if failure is None else type(failure), failure, None)
