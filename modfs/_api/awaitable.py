"""The API for asyncio. Each call is the blocking one, run on the pool and awaited."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import io
import itertools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from typing import Any, Self

from modfs._files.closing import FailureWatch
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._model.urls import Url
from modfs._runtime import pool, threads
from modfs._runtime.pool import Lane, Task


def on_pool(lane: Lane | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
    return pool.start(Task(functools.partial(function, *args, **kwargs)), lane=lane)


async def _acquire(lane: Lane, get: Callable[[], Any], release: Callable[[Any], object]) -> Any:
    """Releases what arrives after its caller has been cancelled."""
    task = on_pool(lane, get)
    try:
        return await task
    except asyncio.CancelledError:
        task.when_done(lambda: task.error or pool.post(release, task.value))
        raise


async def _iterate(lane: Lane, start: Callable[[], Iterator[Any]], batch: int) -> AsyncGenerator[Any]:
    items, step = await on_pool(lane, start), Task[list[Any]](list)
    step.run()
    try:
        while found := await (step := on_pool(lane, list, itertools.islice(items, batch))):
            for item in found:
                yield item
    finally:
        step.when_done(lambda: pool.post(getattr(items, "close", int)))


def _abandon(file: Any) -> None:
    getattr(file, "abort", file.close)()


class AsyncFile:
    """A file whose methods are awaited. A writer that is cancelled in any of them publishes nothing."""

    def __init__(self, lane: Lane, opener: Callable[[], Any]) -> None:
        self._lane, self._opener = lane, opener
        self._file: Any = None
        self._lines: collections.deque[Any] = collections.deque()  # read ahead by iteration
        self._order, self._turn = asyncio.Lock(), threads.new_lock()
        self._is_spoiled = False
        self._watch = FailureWatch()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._file is None:
            self._file = await _acquire(self._lane, self._opener, _abandon)
        return self

    async def __aexit__(self, *details: Any) -> None:
        await self._run(lambda: self._file.__exit__(*details))

    def _in_turn(self, step: Callable[[], Any]) -> Any:
        with self._turn:  # a cancelled step may still be running
            if self._is_spoiled:
                self._file.abort()
            return step()

    async def _run(self, step: Callable[[], Any]) -> Any:
        try:
            async with self._order:
                return await on_pool(self._lane, self._in_turn, step)
        except asyncio.CancelledError:
            if hasattr(self._file, "abort"):
                self._is_spoiled = True
                pool.post(self._in_turn, int)
            raise

    def __getattr__(self, name: str) -> Any:
        if name in ("info", "name", "mode", "closed", "encoding"):
            return getattr(self._file, name)
        raise AttributeError(name)

    def _read(self, size: int | None, read: Callable[[int], Any], most_lines: int | None) -> Any:
        size = -1 if size is None else size
        if not self._lines:
            return read(size)
        lines = [self._lines.popleft() for _ in range(most_lines or len(self._lines))]
        data = lines[0][:0].join(lines)
        if 0 <= size < len(data):
            ends = itertools.accumulate(map(len, lines))
            self._lines.extendleft(
                reversed([line[size - end :] for line, end in zip(lines, ends, strict=True) if end > size])
            )
            return data[:size]
        return data if most_lines else data + read(size if size < 0 else size - len(data))

    async def read(self, size: int | None = -1) -> Any:
        return await self._run(lambda: self._read(size, self._file.read, None))

    async def readline(self, size: int | None = -1) -> Any:
        return await self._run(lambda: self._read(size, self._file.readline, 1))

    async def readlines(self) -> list[Any]:
        return [line async for line in self]

    async def read_at(self, start: int, length: int | None) -> Any:
        """Reads without the cursor. Calls run at the same time."""
        return await on_pool(self._lane, self._file.read_at, start, length)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if not self._lines:
            await self._run(lambda: self._lines.extend(self._file.readlines(TUNING.writer_buffer_bytes)))
        if not self._lines:
            raise StopAsyncIteration
        return self._lines.popleft()

    async def tell(self) -> Any:
        if self._lines and isinstance(self._lines[0], str):
            raise OSError("a text file cannot tell its position during iteration")
        return await self._run(lambda: self._file.tell() - sum(map(len, self._lines)))

    async def seek(self, offset: int, whence: int = io.SEEK_SET) -> Any:
        def seek() -> Any:
            unread, self._lines = sum(map(len, self._lines)), collections.deque()
            return self._file.seek(offset - unread * (whence == io.SEEK_CUR), whence)

        return await self._run(seek)

    async def write(self, data: Any) -> Any:
        return await self._run(lambda: self._file.write(data))

    async def writelines(self, lines: Iterable[Any]) -> None:
        await self._run(lambda: self._file.writelines(lines))

    async def flush(self) -> None:
        await self._run(self._file.flush)

    async def sync(self) -> None:
        await self._run(self._file.sync)

    async def abort(self) -> None:
        await self._run(self._file.abort)

    async def close(self) -> None:
        # The file itself cannot see the calling frames, since it is closed on a worker.
        await self.__aexit__(BaseException if self._watch.is_given_up() else None, None, None)


def _awaited(name: str) -> Callable[..., Awaitable[Any]]:
    async def method(self: Aio, /, *args: Any, **kwargs: Any) -> Any:
        urls = args[: 2 if name in ("copy", "copytree", "sync", "rename") else 1]
        lane = pool.lane_of(*urls, kwargs.get("url"), kwargs.get("src"), kwargs.get("dst"))
        if kwargs.get(
            "executor"
        ):  # The executor's threads need workers too, so these must not take them all.
            lane = pool.lane_named("executor")
        return await pool.start(Task(lambda: getattr(self._filesystem(), name)(*args, **kwargs)), lane=lane)

    method.__name__, method.__doc__ = name, f"Is ``modfs.{name}``, awaited."
    return method


class Aio:
    """A FileSystem's functions, awaited. Callbacks, such as ``progress``, run on a worker."""

    def __init__(self, filesystem: Callable[[], Any]) -> None:
        self._filesystem = filesystem

    def open(self, url: Url, *args: Any, **kwargs: Any) -> AsyncFile:
        """Takes the arguments of ``modfs.open``. Use it in ``async with``, or await it."""
        return AsyncFile(pool.lane_of(url), lambda: self._filesystem().open(url, *args, **kwargs))

    @contextlib.asynccontextmanager
    async def local_path(self, url: Url, mode: str = "r") -> AsyncIterator[str]:
        """Is ``modfs.local_path``, for ``async with``."""
        manager, cancelled = self._filesystem().local_path(url, mode), asyncio.CancelledError()
        path = await _acquire(
            pool.lane_of(url), manager.__enter__, lambda _: manager.__exit__(type(cancelled), cancelled, None)
        )
        try:
            yield path
        except BaseException as error:
            await pool.post(manager.__exit__, type(error), error, None)
            raise
        await on_pool(pool.lane_of(url), manager.__exit__, None, None, None)

    def scandir(self, url: Url) -> AsyncIterator[Info]:
        """Is ``modfs.scandir``, for ``async for``."""
        return _iterate(pool.lane_of(url), lambda: self._filesystem().scandir(url), TUNING.listing_batch)

    def walk(self, url: Url) -> AsyncIterator[tuple[str, list[str], list[str]]]:
        """Is ``modfs.walk``, for ``async for``."""
        return _iterate(
            pool.lane_of(url), lambda: self._filesystem().walk(url), 1
        )  # one at a time, as the caller may prune

    async def read_many(self, urls: Iterable[Url] | AsyncIterable[Url]) -> AsyncIterator[bytes]:
        """Is ``modfs.read_many``, for ``async for``. URLs that come asynchronously are gathered first."""
        wanted = [url async for url in urls] if isinstance(urls, AsyncIterable) else urls
        lane = pool.lane_of(*wanted[:1]) if isinstance(wanted, list | tuple) else pool.lane_named("read_many")
        results = _iterate(lane, lambda: self._filesystem().read_many(wanted), 1)
        async with contextlib.aclosing(results):
            async for data in results:
                yield data

    read_bytes = _awaited("read_bytes")
    read_text = _awaited("read_text")
    read_ranges = _awaited("read_ranges")
    memory_map = _awaited("memory_map")
    write_bytes = _awaited("write_bytes")
    write_text = _awaited("write_text")
    stat = _awaited("stat")
    signed_url = _awaited("signed_url")
    versions = _awaited("versions")
    exists = _awaited("exists")
    isfile = _awaited("isfile")
    isdir = _awaited("isdir")
    listdir = _awaited("listdir")
    glob = _awaited("glob")
    glob_escape = _awaited("glob_escape")
    mkdir = _awaited("mkdir")
    makedirs = _awaited("makedirs")
    rmdir = _awaited("rmdir")
    remove = _awaited("remove")
    rmtree = _awaited("rmtree")
    copy = _awaited("copy")
    copytree = _awaited("copytree")
    sync = _awaited("sync")
    rename = _awaited("rename")
    register = _awaited("register")
    schemes = _awaited("schemes")
    invalidate = _awaited("invalidate")
    stats = _awaited("stats")
    close = _awaited("close")
