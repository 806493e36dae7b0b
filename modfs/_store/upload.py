"""A plugin's Upload as the core uses it: one call at a time, and with its errors labelled."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import errno
import functools
import io
from collections.abc import Callable
from typing import Any

from modfs._model.errors import (
    ExistsAfterLostReplyError,
    FileChangedError,
    UnknownOutcomeError,
    label,
    os_error,
)
from modfs._model.info import Info
from modfs._model.ops import AsyncUpload, Buffer, Upload, WriteRequest
from modfs._model.tuning import TUNING
from modfs._model.urls import redact
from modfs._runtime import workers
from modfs._runtime.logs import log
from modfs._runtime.tasks import Coro, Task
from modfs._store import freshness
from modfs._store.commits import settle
from modfs._store.fetch import fetch
from modfs._store.store import Location, Store

# These are the aborts in progress. The process waits for them when it exits.
aborts: set[Task[None]] = set()


async def start_upload(location: Location, op: str, request: WriteRequest) -> CheckedUpload:
    store = location.store
    if store.properties:
        request = dataclasses.replace(request, properties=store.properties_for(None, request.properties))
    if store.is_inline or workers.is_async(getattr(store.ops, op)):
        return await _start(location, op, request)
    # A blocking op runs to its end after an interruption, and what it then returns has to be aborted.
    starting = Task(_start, location, op, request)
    try:
        await starting.start().wait()
    except BaseException:
        _in_background(_abort_once_started, starting)
        raise
    return starting.result()


async def _start(location: Location, op: str, request: WriteRequest) -> CheckedUpload:
    store, path = location.store, location.path
    if not isinstance(upload := await store.call(op, path, request), Upload | AsyncUpload):
        raise store.wrong_type(op, path, upload, Upload)
    return CheckedUpload(
        location, upload, (getattr(request, "base", None) or Info()).size if op == "append" else 0
    )


async def _abort_once_started(starting: Task[CheckedUpload]) -> None:
    if await starting.wait(TUNING.exit_seconds) and starting.error is None:
        await starting.value.abort()
    starting.cancel()


def _in_background(function: Callable[..., Coro[None]], /, *args: object) -> Task[None]:
    aborts.add(task := Task(function, *args))
    task.when_done(functools.partial(aborts.discard, task))
    return task.start()


async def put(location: Location, request: WriteRequest, data: Buffer) -> Info:
    """Publishes a file whose bytes are at hand, or nothing."""

    async def write() -> Info:
        async with await start_upload(location, "create", request) as upload:
            if data:
                await upload.write(data)
            return await upload.commit()

    return await location.store.run(write)


async def put_marker(store: Store, directory: str) -> None:
    await put(Location(store, directory), WriteRequest(), b"")


class CheckedUpload:
    def __init__(self, location: Location, upload: Upload | AsyncUpload, base_size: int | None) -> None:
        self._location, self._upload, self._base_size = location, upload, base_size
        self._store, self._path = location.store, location.path
        self._written, self._first_bytes = 0, b""
        self.file: io.FileIO | None = getattr(upload, "file", None)
        self.in_place: bool = getattr(upload, "in_place", False)
        # A step takes a moment to unwind after its caller has been interrupted, and an abort must wait for
        # it.
        self._turn = None if self._store.is_inline else asyncio.Lock()

    async def __aenter__(self) -> CheckedUpload:
        return self

    async def __aexit__(self, kind: object, *details: object) -> None:
        if kind not in (None, GeneratorExit):  # GeneratorExit comes only as the interpreter shuts down.
            await self.abort()

    async def write(self, data: Buffer) -> None:
        """Writes data whose memory the caller will not reuse, since it may be read after an interruption."""
        await self._store.run(self._step, self._upload.write, view := memoryview(data))
        if not self._written:
            self._first_bytes = bytes(view[: TUNING.entry_bytes])
        self._written += len(view)
        if not self._store.is_native:
            self._store.counters.bytes_written += len(view)

    def _step(self, step: Any, *args: object) -> Coro[Any]:
        if self._turn is None:
            return self._store.guarded("create", self._path, step, *args)
        return self._in_turn(self._turn, step, *args)

    async def _in_turn(self, turn: asyncio.Lock, step: Any, *args: object) -> Any:
        async with turn:
            return await self._store.guarded("create", self._path, step, *args)

    def commit(self) -> Coro[Info]:
        return self._store.run(self._commit)

    async def _commit(self) -> Info:
        store, path, url = self._store, self._path, self._location.url
        commit = functools.partial(self._step, self._upload.commit)
        try:
            info = await settle(store.connection, commit, (FileExistsError, FileChangedError))
        except UnknownOutcomeError as error:
            if isinstance(error.__cause__, FileExistsError) and await self._is_another_writers_file():
                raise ExistsAfterLostReplyError(errno.EEXIST, "File exists", url) from None
            raise label(error, url) from error.__cause__
        except asyncio.CancelledError:
            # The commit may still reach the store within one timeout. So we record the change as happening
            # when that timeout ends. The caches then trust no reply to a request that was sent earlier.
            store.observe(self._location, None, freshness.clock() + store.connection.timeout)
            raise
        finally:
            # Even a commit that failed may have taken effect.
            store.forget(path)
        store.count("commit", path)
        info = store.checked_info("create", path, info)
        expected = None if self.file or self._base_size is None else self._base_size + self._written
        if None not in (info.size, expected) and info.size != expected:
            raise os_error(errno.EIO, url, f"the store has {info.size} bytes where {expected} were written")
        return info

    async def _is_another_writers_file(self) -> bool:
        """Says whether the stored file differs from ours in its size or its first bytes."""
        with contextlib.suppress(OSError):
            found = await fetch(self._location, 0, max(1, len(self._first_bytes)))
            return (found.info.size, found.data) != (self._written, self._first_bytes)
        return False

    async def abort(self, *, waits: bool = True) -> None:
        """Starts the clean-up, which goes on in the background.

        It waits for that only briefly, and not at all if an interrupted step is still running.
        """
        if self._turn is None:
            await self._store.run(self._abort)
            return
        waits = waits and not self._turn.locked()
        await _in_background(self._abort).wait(TUNING.abort_seconds if waits else 0)

    async def _abort(self) -> None:
        try:
            await self._step(self._upload.abort)
        # A failed clean-up is only logged, so that it does not hide the error that caused the abort.
        except Exception as error:
            log.warning("could not clean up the aborted write of %s: %s", redact(self._location.url), error)
