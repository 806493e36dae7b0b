"""Turns the ``read`` op into downloads that resume, stay on one version and bring the right length."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from typing import IO, NamedTuple

from modfs._errors import FileChangedError, TransientError, changed, label, os_error
from modfs._info import Info
from modfs._layers.driver import Driver
from modfs._layers.link import Link
from modfs._layers.retry import Attempts
from modfs._ops import Buffer, Download, Pending, ReadRequest
from modfs._settings import GIB, MIB
from modfs.cache._store import Room

MAX_SPOOL_BYTES = 64 * GIB
MAX_RESTARTS = 10
_SPOOL_IN_RAM = MIB


class Opened(NamedTuple):
    """A first look: the bytes that were asked for, or the whole file where the store has no ranges."""

    info: Info
    data: bytes
    spool: IO[bytes] | None = None


class RangesIgnoredError(Exception):
    """The store answered a range with the whole file, so the handle has to spool it."""


def same_version(old: Info, new: Info) -> bool:
    if (old.version, old.size, old.content_encoding) != (new.version, new.size, new.content_encoding):
        return False
    return old.version is not None or (old.mtime, old.metadata) == (new.mtime, new.metadata)


class Downloader:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.link = Link()

    def start_first(self, path: str, stop: int) -> Pending[Download] | None:
        request = ReadRequest(start=0, length=stop, timeout=self.timeout())
        return self._driver.start("start_read", path, path, request)

    def first(self, path: str, start: int, stop: int, reply: Download | None = None) -> Opened:
        """Fetches a range of whichever version is there. ``reply`` is what ``start_first`` brought."""
        if (
            reply
            and isinstance(data := reply.body, bytes)
            and reply.span == (0, reply.info.size) == (start, len(data))
        ):
            self._driver.connection.counters.bytes_fetched += len(data)
            return Opened(reply.info, data)
        attempts = self._driver.connection.attempts()

        def attempt() -> Opened:
            nonlocal reply
            download, reply = reply, None
            waited = self.link.latency
            if download is None:
                download, waited = self._ask(path, start, stop, None, attempts)
            return self._first(path, range(start, stop), download, waited, attempts)

        for _ in range(MAX_RESTARTS):
            with contextlib.suppress(FileChangedError):  # between a cut body and its resumption
                return attempts.run(attempt)
        raise changed(self._driver.prefix + path, "the file keeps changing while it is read")

    def _first(
        self, path: str, wanted: range, download: Download, waited: float, attempts: Attempts
    ) -> Opened:
        start, stop, info, parts = wanted.start, wanted.stop, download.info, list[bytes]()
        with _closing_body(download):
            if info.is_dir:
                raise os_error(errno.EISDIR, self._driver.prefix + path)
            if download.whole:
                return self._spool(path, download, waited)
            if info.size is None:
                raise self._driver.fault("read", path, "gave a range with no size for the file")
            stop = max(start, min(stop, info.size))
            try:
                parts.extend(
                    map(
                        bytes,
                        self._range_body(path, download, range(start, stop), waited, not _can_resume(info)),
                    )
                )
            except OSError as error:
                if not parts or not _can_resume(info):
                    raise
                attempts.pause_or_raise(error)
        try:
            if (reached := start + sum(map(len, parts))) < stop:
                parts.extend(map(bytes, self.chunks(path, info, reached, stop)))
        except RangesIgnoredError:
            raise changed(self._driver.prefix + path, "the server stopped serving ranges") from None
        return Opened(info, b"".join(parts))

    def chunks(
        self, path: str, info: Info, start: int, stop: int, room: Room | None = None
    ) -> Generator[Buffer]:
        """Yields a range of the version that ``info`` describes. A piece is valid until the next."""
        attempts, url = self._driver.connection.attempts(), self._driver.prefix + path
        may_straggle = False
        while start < stop:
            try:
                download, waited = self._ask(path, start, stop, info.version, attempts)
                with _closing_body(download):
                    if download.whole and (start, stop) != (0, download.info.size):
                        raise RangesIgnoredError
                    if not same_version(info, download.info):
                        raise changed(url, "the file changed while it was being read; open it again")
                    for chunk in self._range_body(
                        path, download, range(start, stop), waited, may_straggle, room
                    ):
                        start += len(chunk)
                        attempts.progressed()
                        yield chunk
            except OSError as error:
                # If the second connection is as slow, the link is, and a third would not help.
                may_straggle = may_straggle or isinstance(error, _StragglerError)
                attempts.pause_or_raise(error)

    def timeout(self, failures: int = 0) -> float:
        """The first try is given up early, since a new connection usually cures a stall."""
        return min(self._driver.connection.timeout, self.link.patience() * 8.0**failures)

    def checked(self, op: str, path: str, reply: object) -> Download:
        download = self._driver.expect(op, path, reply, Download)
        self._driver.checked_info(op, path, download.info)
        return download

    def _ask(
        self, path: str, start: int, stop: int, version: str | None, attempts: Attempts
    ) -> tuple[Download, float]:
        timeout = self.timeout(attempts.failures)
        request = ReadRequest(start=start, length=stop - start, version=version, timeout=timeout)
        began = time.monotonic()
        download = self.checked("read", path, self._driver.once("read", path, path, request))
        waited = time.monotonic() - began
        self.link.replied(waited)
        return download, waited

    def _range_body(
        self,
        path: str,
        download: Download,
        wanted: range,
        waited: float,
        may_straggle: bool,
        room: Room | None = None,
    ) -> Iterator[Buffer]:
        start, stop, span = wanted.start, wanted.stop, download.span
        if span is None:
            # Nothing vouches for these bytes but their number, so count before any is used.
            yield from [*map(bytes, self._body(path, download, stop - start, waited, may_straggle))]
        elif span[0] == start < span[1] <= stop:
            yield from self._body(path, download, span[1] - start, waited, may_straggle, room)
        else:
            raise self._driver.fault("read", path, f"gave the span {span} when asked for {(start, stop)}")

    def _body(
        self,
        path: str,
        download: Download,
        expected: int | None,
        waited: float,
        may_straggle: bool,
        room: Room | None = None,
    ) -> Iterator[Buffer]:
        driver, link, body = self._driver, self.link, download.body
        if room is not None and expected is not None and hasattr(body, "readinto"):
            body = _received_in_place(body.readinto, room, expected)
        chunks = driver.guarded("read", path, iter, [body] if isinstance(body, Buffer) else body)
        size, busy, longest_pause = 0, 0.0, waited
        while True:
            began = time.monotonic()
            chunk = driver.guarded("read", path, next, chunks, _END)
            if chunk is _END:
                break
            if not isinstance(chunk, Buffer):
                raise driver.fault("read", path, f"gave {type(chunk).__name__} in place of bytes")
            now = time.monotonic()
            size, busy, longest_pause = size + len(chunk), busy + now - began, max(longest_pause, now - began)
            if expected is not None and size > expected:
                raise driver.fault("read", path, f"gave more than the {expected} bytes that were due")
            driver.connection.counters.bytes_fetched += len(chunk)
            link.received(len(chunk), now)
            yield chunk
            if not may_straggle and size != expected and link.is_straggler(size, busy):
                slow = _StragglerError(errno.ETIMEDOUT, "the reply is far slower than its peers")
                raise label(slow, driver.prefix + path)
        if expected is not None and size != expected:
            raise driver.fault("read", path, f"gave {size} bytes where {expected} were due")
        link.finished(size, busy, longest_pause)

    def _spool(self, path: str, download: Download, waited: float) -> Opened:
        with contextlib.ExitStack() as on_failure:
            spool = on_failure.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_IN_RAM))
            for chunk in self._body(path, download, download.info.size, waited, may_straggle=True):
                if max(spool.tell() + len(chunk), download.info.size or 0) > MAX_SPOOL_BYTES:
                    reason = f"the store serves no ranges, and the file is over {MAX_SPOOL_BYTES} bytes"
                    raise os_error(errno.EFBIG, self._driver.prefix + path, reason)
                spool.write(chunk)
            spool.flush()
            on_failure.pop_all()
        return Opened(dataclasses.replace(download.info, size=spool.tell()), b"", spool)


class _StragglerError(TransientError):
    pass


_END = object()


def _received_in_place(readinto: Callable[[memoryview], int], room: Room, left: int) -> Iterator[memoryview]:
    while left and (count := readinto(target := room()[:left])):
        left -= count
        yield target[:count]


def _can_resume(info: Info) -> bool:
    return info.version is not None or info.mtime is not None


@contextlib.contextmanager
def _closing_body(download: Download) -> Iterator[None]:
    try:
        yield
    finally:
        if close := getattr(download.body, "close", None):
            close()
