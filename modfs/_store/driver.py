"""Calls a plugin's ops: with retries, with the URL on each error, and with each result checked."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from modfs._model.errors import PluginError, label, os_error, unsupported
from modfs._model.info import DIRECTORY, MARKER_WITH_DATA, Info
from modfs._model.ops import ListRequest, Page, replaced
from modfs._model.tuning import TUNING
from modfs._model.urls import MEMORY_SCHEME, redact
from modfs._runtime import gates, loop, tasks, workers
from modfs._runtime.counters import ReportedCounters
from modfs._runtime.report import report
from modfs._runtime.tasks import Coro
from modfs._store import freshness
from modfs._store.connection import Channel, Connection
from modfs._store.list_ranges import in_ranges
from modfs._store.retry import retry

_Result = TypeVar("_Result")

# An entry's name is relative to the listed directory, and ends in "/" for a subdirectory. On a flat store,
# the marker of the listed directory itself has the name "".
Entry = tuple[str, Info]

#: A listing comes in batches, which saves a switch of threads for each entry. ``tasks.flatten`` undoes that.
Listing = AsyncIterator[list[Entry]]

_UNTIMED = contextlib.nullcontext()
_MISSING_OP_MESSAGES = {
    "list": "cannot list directories",
    "create": "is read-only",
    "delete": "cannot delete",
}
_MISSING_OP_MESSAGES |= {"versions": "offers no old versions", "sign": "has no signed URLs"}


class ListedPage(NamedTuple):
    """A part of a listing, for the caches. The names are relative to the directory."""

    directory: str
    infos: Sequence[Info]
    asked_at: float
    is_recursive: bool
    #: This is the time at which the listing's first request was sent. It is set only on the last page of a
    #: listing that has left no name out.
    complete_since: float | None


class Driver:
    """``prefix`` turns a path back into a URL. It is the scheme with ``://``, or empty for a plain path."""

    #: If this is set, no listing asks for names only.
    _wants_details = False

    def __init__(self, connection: Connection, prefix: str) -> None:
        #: This table says what the store can do. A forked child may have to call the ops of a newer one.
        self.ops = ops = connection.connect()
        self.connection, self.prefix = connection, prefix
        self.traits, self.counters = ops.traits, connection.counters
        #: A native store hands out the operating system's own files.
        self.is_native = ops.open is not None
        #: The ops of an inline store wait for no network, and are safe beside a signal handler. So they run
        #: on the caller's thread.
        self.is_inline = self.is_native or (connection.scheme == MEMORY_SCHEME and not ops.traits.cacheable)
        self.is_reported = isinstance(self.counters, ReportedCounters) and not self.is_inline
        self.reads_on_loop = workers.is_async(ops.read)
        self._has_roots = ops.traits.buckets or ops.traits.hosts

    def channel(self, path: str) -> Channel:
        return self.connection.channel(path.partition("/")[0] if self._has_roots else "")

    def run(self, function: Callable[..., Coro[_Result]], /, *args: Any) -> Coro[_Result]:
        """Runs work that uses this store where that belongs: off the loop if it is inline, or else on it."""
        if loop.is_here() != self.is_inline:
            return function(*args)
        if self.is_inline:
            return workers.off_loop(self.channel("").threads, function, *args)
        return tasks.call(function, *args)

    def has(self, op: str) -> bool:
        return getattr(self.ops, op) is not None

    def require(self, op: str, path: str) -> None:
        if not self.has(op):
            lack = _MISSING_OP_MESSAGES.get(op, f"has no {op!r} op")
            raise unsupported(self.prefix + path, f"{self.connection.scheme}:// {lack}")

    def fault(self, op: str, path: str, text: str) -> PluginError:
        url = redact(self.prefix + path)
        return PluginError(f"the {op!r} op of the {self.connection.scheme!r} plugin {text}, for {url!r}")

    def blame(self, op: str, path: str, error: Exception) -> NoReturn:
        """Raises a plugin's error, with the URL on an OSError, and any surprise as a PluginError.

        A ValueError passes unchanged, because that is how a plugin refuses a name or an option. So does what
        may have come from a signal handler.
        """
        if isinstance(error, OSError):
            if error.errno or not isinstance(error, TimeoutError) or not tasks.is_callers_thread():
                label(error, self.prefix + path)
        elif not isinstance(error, ValueError | PluginError | MemoryError) and not tasks.is_callers_thread():
            raise self.fault(op, path, f"raised {error!r}") from error
        try:
            raise error
        finally:
            del error  # The traceback would otherwise form a cycle, which keeps the frames' buffers alive.

    async def guarded(self, op: str, path: str, action: Callable[..., Any], /, *args: Any) -> Any:
        """Runs a plugin's code, whether that blocks or is async."""
        try:
            if self.is_inline and not loop.is_here():
                if job := tasks.current_job.get():
                    job.check()
                return action(*args)
            gates.server.set(channel := self.channel(path))
            with report.timing(op, self.prefix + path) if self.is_reported else _UNTIMED:
                if workers.is_async(action) and loop.is_here():
                    return await action(*args)
                return await workers.invoke(channel.threads, action, *args)
        except Exception as error:
            self.blame(op, path, error)

    async def once(self, op: str, path: str, /, *args: Any) -> Any:
        """Calls an op with ``args``, without retries. ``path`` is the path that an error will name."""
        connection = self.connection
        action = getattr(connection.ops or await workers.run(None, connection.connect), op)
        if action is None:
            self.require(op, path)
        began = time.monotonic()
        try:
            result = await self.guarded(op, path, action, *args)
            connection.has_answered = True
            return result
        finally:
            spent, counters = (time.monotonic() - began) * 1000, self.counters
            if op == "read":
                counters.download_ms += spent
            elif op == "stat":
                counters.stat_ms += spent
            elif op.startswith("list"):
                counters.listing_ms += spent
            # An upload is counted when it is committed, and not when it is created.
            if self.traits.cacheable and not connection.records_requests and op not in ("create", "append"):
                self.count(op, path, f" {spent:.0f} ms")

    def count(self, op: str, path: str, duration: str = "") -> None:
        if not self.connection.records_requests and self.traits.cacheable:
            self.connection.record_request(f"{op} {self.prefix}{path}{duration}", is_estimate=True)

    def call(self, op: str, path: str, /, *args: Any) -> Coro[Any]:
        """Calls ``op(path, *args)``, and retries it after transient errors."""
        return self.run(retry, self.connection, self.once, op, path, path, *args)

    def wrong_type(self, op: str, path: str, value: object, kind: type) -> PluginError:
        return self.fault(op, path, f"returned {type(value).__name__} in place of {kind.__name__}")

    def expect(self, op: str, path: str, value: object, kind: type[_Result]) -> _Result:
        if not isinstance(value, kind):
            raise self.wrong_type(op, path, value, kind)
        return value

    def checked_info(self, op: str, path: str, info: object) -> Info:
        if not isinstance(info, Info):
            raise self.wrong_type(op, path, info, Info)
        if info.size is not None and (not isinstance(info.size, int) or info.size < 0):
            raise self.fault(op, path, f"gave the size {info.size!r}")
        if info.version is not None and not isinstance(info.version, str):
            raise self.fault(op, path, f"gave the version {info.version!r}, which is no str")
        return info

    async def stat_op(self, path: str, version_id: str | None = None, *, retries: bool = True) -> Info:
        """Asks the plugin itself, past all caches. On a flat store it knows only files."""
        op, args = ("stat", ()) if version_id is None else ("stat_version", (version_id,))
        info = await (self.call(op, path, *args) if retries else self.once(op, path, path, *args))
        return self.checked_info(op, path, info)

    async def buckets(self) -> list[Entry]:
        async def ask() -> list[Info]:
            found = await self.once("list_buckets", "")
            return await self.guarded("list_buckets", "", list, found)  # type: ignore[no-any-return]

        infos = [
            self.checked_info("list_buckets", "", i) for i in await self.run(retry, self.connection, ask)
        ]
        return sorted(((i.name + "/", Info(is_dir=True, mtime=i.mtime)) for i in infos), key=lambda e: e[0])

    async def pages(
        self, op: str, directory: str, prefix: str = "", limit: int | None = None, names_only: bool = False
    ) -> Listing:
        """Yields what a listing op gives, page after page. A page may be empty."""
        request = ListRequest(prefix=prefix, limit=limit, names_only=names_only and not self._wants_details)
        began, tokens = freshness.clock(), set[tuple[str, str]]()

        async def ask(start: str, token: str | None) -> tuple[Sequence[Info], Any]:
            asked = replaced(request, start=start, token=token)
            infos, cursor = await self.run(
                retry, self.connection, self._page, op, directory, asked, began, None
            )
            if token:
                tokens.add((start, token))
            if (start, cursor) in tokens:
                raise os_error(errno.EPROTO, self.prefix + directory, "the store repeated a page token")
            return infos, cursor

        infos, cursor = await ask("", None)
        # These are the first and the last name of each page. They show whether the store really keeps order.
        edges: list[str] = []
        while True:
            yield list(_as_entries(infos, prefix))
            if cursor is None:
                return
            if isinstance(cursor, Iterator):  # A generator that has failed cannot be tried again.
                infos, cursor = await self.run(self._page, op, directory, request, began, cursor)
                continue
            if infos and self.traits.ordered_listing and limit is None:
                edges += infos[0].name, infos[-1].name
                if len(edges) == 2 * TUNING.pages_before_ranges and edges == sorted(edges):
                    break
            infos, cursor = await ask("", cursor)
        async with contextlib.aclosing(in_ranges(ask, edges[0], len(edges) // 2, infos, cursor)) as rest:
            async for infos in rest:
                yield list(_as_entries(infos, prefix))
        if not prefix:
            ended = ListedPage(directory, [], began, op == "list_recursive", began)
            await self.run(tasks.as_coroutine, functools.partial(self._note_listing, ended))

    async def _page(
        self, op: str, directory: str, request: ListRequest, began: float, rest: Iterator[Info] | None
    ) -> tuple[Sequence[Info], str | Iterator[Info] | None]:
        """Returns one page, and how to go on: with a token, or with the rest of the op's iterator."""
        # An iterator may hold what its op learnt at the very start.
        asked_at = began if rest else freshness.clock()
        listing = rest or await self.once(op, directory, directory, request)
        if isinstance(listing, Page):
            infos, cursor = listing.entries, listing.next_token or None
        else:
            size = request.limit or TUNING.listing_batch
            infos, cursor = await self.guarded(op, directory, _take, listing, size)
        infos = [self.checked_info(op, directory, info) for info in infos]
        is_complete = cursor is None and not (request.prefix or request.start) and request.limit is None
        self._note_listing(
            ListedPage(directory, infos, asked_at, op == "list_recursive", began if is_complete else None)
        )
        return infos, cursor

    def _note_listing(self, page: ListedPage) -> None:
        """Tells the caches of a page, in a store that has any."""


def _take(listing: Iterable[Info], size: int) -> tuple[list[Info], Iterator[Info] | None]:
    rest = iter(listing)
    batch = list(itertools.islice(rest, size))
    return batch, rest if len(batch) == size else None


def _as_entries(infos: Iterable[Info], prefix: str) -> Iterator[Entry]:
    for info in infos:
        name = info.name
        if info.is_dir and not name.endswith("/"):
            name += "/"
        if name.startswith(prefix):
            is_marker = (not name or name.endswith("/")) and not info.is_dir
            yield name, (MARKER_WITH_DATA if info.size else DIRECTORY) if is_marker else info
