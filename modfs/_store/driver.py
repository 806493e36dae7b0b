"""Calls a plugin's ops: with retries, with the URL on each error, and with each result checked."""

from __future__ import annotations

import errno
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from modfs._model.errors import PluginError, label, os_error, unsupported
from modfs._model.info import DIRECTORY, MARKER_WITH_DATA, Info
from modfs._model.ops import ListRequest, Page
from modfs._model.tuning import TUNING
from modfs._model.urls import redact, version_id_of
from modfs._runtime import pool
from modfs._store.connection import Connection
from modfs._store.listed import Listed

_Result = TypeVar("_Result")

# A name relative to the listed directory. A directory's ends in "/"; a flat store's own marker is "".
Entry = tuple[str, Info]

_ABILITIES = {"list": "cannot list directories", "create": "is read-only", "delete": "cannot delete"}
_ABILITIES |= {"versions": "offers no old versions", "sign": "has no signed URLs"}


class Driver:
    def __init__(self, connection: Connection, prefix: str) -> None:
        self.connection, self.prefix = connection, prefix
        self.listed, self.notes_names = Listed(), False
        self.is_local = connection.ops.open is not None

    def run(self, function: Callable[..., _Result], /, *args: Any) -> _Result:
        """Runs work on this store where it belongs: on a worker, unless the system does it for us."""
        return function(*args) if self.is_local else pool.call(function, *args)

    def has(self, op: str) -> bool:
        return getattr(self.connection.ops, op) is not None

    def require(self, op: str, path: str) -> None:
        if not self.has(op):
            lack = _ABILITIES.get(op, f"has no {op!r} op")
            raise unsupported(self.prefix + path, f"{self.connection.scheme}:// {lack}")

    def fault(self, op: str, path: str, text: str) -> PluginError:
        url = redact(self.prefix + path)
        return PluginError(f"the {op!r} op of the {self.connection.scheme!r} plugin {text}, for {url!r}")

    def guarded(self, op: str, path: str, action: Callable[..., _Result], /, *args: Any) -> _Result:
        """Runs a plugin's code. A ValueError is its way to refuse a name or an option."""
        try:
            return action(*args)
        except OSError as error:
            if pool.current() or not isinstance(error, TimeoutError) or error.errno:
                label(error, self.prefix + path)
            raise
        except (ValueError, PluginError, MemoryError):
            raise
        except Exception as error:
            if pool.current() is None:  # on a caller's thread it may be a signal handler's
                raise
            raise self.fault(op, path, f"raised {error!r}") from error

    def once(self, op: str, path: str, /, *args: Any) -> Any:
        """Calls an op with ``args``; ``path`` is what an error is about."""
        action = getattr(self.connection.ops, op)
        if action is None:
            self.require(op, path)
        began = time.monotonic()
        try:
            result = self.guarded(op, path, action, *args)
            self.connection.has_answered = True
            return result
        finally:
            spent, counters = (time.monotonic() - began) * 1000, self.connection.counters
            if op == "read":
                counters.download_ms += spent
            elif op == "stat":
                counters.stat_ms += spent
            elif op.startswith("list"):
                counters.listing_ms += spent
            if op not in ("create", "append"):  # an upload counts at its commit
                self.count(op, path, f" {spent:.0f} ms")

    def count(self, op: str, path: str, duration: str = "") -> None:
        if not self.connection.records_requests and self.connection.ops.traits.cacheable:
            self.connection.count_request(f"{op} {self.prefix}{path}{duration}")

    def call(self, op: str, path: str, /, *args: Any) -> Any:
        """Calls ``op(path, *args)`` until it gives an answer."""
        return self.run(self.connection.retry, lambda: self.once(op, path, path, *args))

    def expect(self, op: str, path: str, value: object, kind: type[_Result]) -> _Result:
        if not isinstance(value, kind):
            raise self.fault(op, path, f"returned {type(value).__name__} in place of {kind.__name__}")
        return value

    def checked_info(self, op: str, path: str, value: object) -> Info:
        info = self.expect(op, path, value, Info)
        if info.size is not None and (not isinstance(info.size, int) or info.size < 0):
            raise self.fault(op, path, f"gave the size {info.size!r}")
        if info.version is not None and not isinstance(info.version, str):
            raise self.fault(op, path, f"gave the version {info.version!r}, which is no str")
        return info

    def stat(self, path: str) -> Info:
        if (version_id := version_id_of(path)) is not None:
            return self.checked_info(
                "stat_version", path, self.call("stat_version", str.__str__(path), version_id)
            )
        return self.checked_info("stat", path, self.call("stat", path))

    def entries(
        self, op: str, directory: str, prefix: str = "", limit: int | None = None, names_only: bool = False
    ) -> Iterator[Entry]:
        for entries, _ in self.pages(op, directory, prefix, limit, names_only):
            yield from entries

    def _named(self, op: str, directory: str, prefix: str, infos: Iterable[Info]) -> Iterator[Entry]:
        room = self.listed.room() if self.notes_names else 0
        sizes = self.listed.sizes
        for info in infos:
            name = self.checked_info(op, directory, info).name
            if info.size and not info.is_dir and (room := room - 1) >= 0:
                sizes[directory + name] = info.size
            if info.is_dir and not name.endswith("/"):
                name += "/"
            if name.startswith(prefix):
                is_marker = name.endswith("/") and not info.is_dir
                yield name, (MARKER_WITH_DATA if info.size else DIRECTORY) if is_marker else info

    def pages(
        self, op: str, directory: str, prefix: str = "", limit: int | None = None, names_only: bool = False
    ) -> Iterator[tuple[Iterable[Entry], bool]]:
        """Yields what a listing op gives, page after page, and whether more follow."""
        token: str | None = None
        seen: set[str] = set()
        while True:
            request = ListRequest(prefix=prefix, limit=limit, names_only=names_only, token=token)
            infos, token = self.run(
                self.connection.retry, functools.partial(self._page, op, directory, request)
            )
            yield self._named(op, directory, prefix, infos), bool(token)
            if not token:
                return
            if token in seen:
                raise os_error(errno.EPROTO, self.prefix + directory, "the store repeated a page token")
            seen.add(token)

    def _page(self, op: str, directory: str, request: ListRequest) -> tuple[Iterable[Info], str | None]:
        listing = self.once(op, directory, directory, request)
        if isinstance(listing, Page):
            return listing.entries, listing.next_token
        infos, size = self.guarded(op, directory, iter, listing), request.limit or TUNING.listing_batch

        def take() -> list[Info]:
            return self.guarded(op, directory, list, itertools.islice(infos, size))

        def resumed(batch: list[Info]) -> Iterator[Info]:
            yield from batch
            while len(batch) == size:
                yield from (batch := self.run(take))

        return resumed(take()), None  # a generator does its work on the first step, so that one is retried
