"""Turns the ``read`` op into downloads that resume, stay on one version and bring the right length."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from modfs._model.errors import FileChangedError, RefusedError, changed, os_error
from modfs._model.info import Info
from modfs._model.ops import Buffer, Download, ReadRequest
from modfs._model.tuning import TUNING
from modfs._model.urls import version_id_of
from modfs._runtime import pool
from modfs._runtime.placement import Destination, Received, destination
from modfs._store.driver import Driver
from modfs._store.link import Link
from modfs._store.retry import Attempts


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
        self.driver = driver
        self.link, self._serves_tails = Link(), True

    def first(self, path: str, start: int, stop: int) -> Opened:
        """Fetches a range of whichever version is there. It runs on a worker."""
        attempts, restarts = self.driver.connection.attempts(), 0
        while restarts < TUNING.restarts:
            pool.check_cancelled()
            try:
                return self._first(path, start, stop, attempts)
            except (FileChangedError, RangesIgnoredError):  # between a cut and its resumption
                restarts += 1
            except OSError as error:
                attempts.pause_or_raise(error)
        raise changed(self.driver.prefix + path, "the file keeps changing while it is read")

    def last(self, path: str, length: int) -> Opened | None:
        """Tries once for the end of a file whose size is unknown. Only the checked GET can bring that."""
        if not self._serves_tails:
            return None
        try:
            download = self._ask(path, 0, 1, None, None, 0, tail=length)
        except FileNotFoundError:
            raise
        except OSError as error:
            self._serves_tails = not isinstance(error, RefusedError)
            return None
        with _closing(download):
            body, size = download.body, download.info.size or 0
            if type(body) is not Received or download.span != (max(0, size - length), size):
                self._serves_tails = not size
                return None
        self.driver.connection.counters.bytes_fetched += len(body.data)
        return None if body.failure else Opened(download.info, bytes(body.data))

    def _first(self, path: str, start: int, stop: int, attempts: Attempts) -> Opened:
        download, parts = self._ask(path, start, stop - start, None, None, attempts.failures), list[bytes]()
        info, body = download.info, download.body
        if type(body) is Received and download.span == (0, len(body.data)) == (start, info.size):
            self.driver.connection.counters.bytes_fetched += len(body.data)
            return Opened(info, bytes(body.data))  # a small file, which the checked GET vouches for
        with _closing(download):
            if info.is_dir:
                raise os_error(errno.EISDIR, self.driver.prefix + path)
            if download.whole:
                return self._spool(path, download)
            if info.size is None:
                raise self.driver.fault("read", path, "gave a range with no size for the file")
            stop = max(start, min(stop, info.size))
            try:
                parts.extend(
                    map(bytes, self._body(path, download, self._length(path, download, start, stop)))
                )
            except OSError as error:
                if not parts or not download.span or (info.version is None and info.mtime is None):
                    raise
                attempts.pause_or_raise(error)
        if (reached := start + sum(map(len, parts))) < stop:
            rest = memoryview(bytearray(stop - reached))
            self.fill(path, info, reached, rest, may_straggle=attempts.failures > 0)
            parts.append(bytes(rest))
        return Opened(info, b"".join(parts))

    @pool.on_worker
    def fill(self, path: str, info: Info, start: int, target: memoryview, may_straggle: bool = False) -> None:
        """Fetches a range of the version that ``info`` describes. After an error, trust none of it."""
        attempts, done = self.driver.connection.attempts(), 0
        while done < len(target):
            before, at, download = done, start + done, None
            try:
                rest = target[done:]
                download = self._ask(path, at, len(rest), info, rest, attempts.failures, may_straggle)
                with _closing(download):
                    if download.whole and (at, len(rest)) != (0, download.info.size):
                        raise RangesIgnoredError
                    if not same_version(info, download.info):
                        reason = "the file changed while it was being read; open it again"
                        raise changed(self.driver.prefix + path, reason)
                    is_in_place = (
                        isinstance(download.body, Received) and type(download.body.data) is memoryview
                    )
                    for piece in self._body(path, download, self._length(path, download, at, at + len(rest))):
                        if not is_in_place:
                            target[done : done + len(piece)] = piece
                        done += len(piece)
            except OSError as error:
                if download is None or not download.span:  # nothing vouches for such bytes but their number
                    done = before
                if done > before:
                    attempts.progressed()
                may_straggle = True  # if the second connection is as slow, the link is
                attempts.pause_or_raise(error)

    def _ask(
        self,
        path: str,
        start: int,
        length: int,
        info: Info | None,
        memory: memoryview | None,
        failures: int,
        may_straggle: bool = False,
        tail: int = 0,
    ) -> Download:
        """Calls the op once, and tells the link how that went."""
        driver, link = self.driver, self.link
        # The first try is given up early, since a new connection usually cures a stall.
        timeout = min(driver.connection.timeout, link.patience * TUNING.patience_growth ** min(failures, 9))
        version = info.version if info else None
        request = ReadRequest(
            start=start, length=length, version=version, timeout=timeout, version_id=version_id_of(path)
        )
        into = Destination(request, memory, 0 if may_straggle or failures else link.least_rate, tail)
        meter = _Meter(link, is_bulk=memory is not None and length >= TUNING.sample_bytes)
        token = destination.set(into)
        try:
            download = driver.expect(
                "read", path, driver.once("read", path, str.__str__(path), request), Download
            )
            driver.checked_info("read", path, download.info)
        except BaseException:
            meter.stop(0)
            raise
        finally:
            destination.reset(token)
        body = download.body
        if isinstance(body, Received):
            link.replied(waited := body.waited)
            meter.stop(0 if body.failure else len(body.data), waited)
            return download
        link.replied(waited := time.monotonic() - meter.began)
        if isinstance(body, Buffer):
            meter.stop(len(body), waited)
            return download
        return dataclasses.replace(download, body=_Metered(body, meter, waited))

    def _length(self, path: str, download: Download, start: int, stop: int) -> int:
        span = download.span
        if span is not None and not span[0] == start < span[1] <= stop:
            raise self.driver.fault("read", path, f"gave the span {span} when asked for {(start, stop)}")
        return (stop if span is None else span[1]) - start

    def _body(self, path: str, download: Download, expected: int | None) -> Iterator[Buffer]:
        driver, body, size = self.driver, download.body, 0
        pieces = driver.guarded("read", path, iter, [body] if isinstance(body, Buffer) else body)
        while (piece := driver.guarded("read", path, next, pieces, pieces)) is not pieces:
            if not isinstance(piece, Buffer):
                raise driver.fault("read", path, f"gave {type(piece).__name__} in place of bytes")
            size += len(piece)
            if expected is not None and size > expected:
                raise driver.fault("read", path, f"gave more than the {expected} bytes that were due")
            driver.connection.counters.bytes_fetched += len(piece)
            yield piece
            pool.check_cancelled()
        if expected is not None and size != expected:
            raise driver.fault("read", path, f"gave {size} bytes where {expected} were due")

    def _spool(self, path: str, download: Download) -> Opened:
        reason = f"the store serves no ranges, and the file is over {TUNING.spool_bytes} bytes"
        too_large = os_error(errno.EFBIG, self.driver.prefix + path, reason)
        if (download.info.size or 0) > TUNING.spool_bytes:
            raise too_large
        with contextlib.ExitStack() as on_failure:
            spool = on_failure.enter_context(tempfile.SpooledTemporaryFile(TUNING.piece_bytes))
            for piece in self._body(path, download, download.info.size):
                if spool.tell() + len(piece) > TUNING.spool_bytes:
                    raise too_large
                spool.write(piece)
            spool.flush()
            on_failure.pop_all()
        return Opened(dataclasses.replace(download.info, size=spool.tell()), b"", spool)


class _Meter:
    """Times one request for the link's estimates."""

    __slots__ = ("_busy", "_is_bulk", "_link", "began")

    def __init__(self, link: Link, *, is_bulk: bool) -> None:
        self._link, self._is_bulk, self.began = link, is_bulk, time.monotonic()
        self._busy = link.count_transfers(is_bulk, self.began)

    def stop(self, size: int, waited: float = 0.0) -> None:
        if self._is_bulk or size >= TUNING.sample_bytes:
            busy = self._link.count_transfers(-self._is_bulk, now := time.monotonic()) - self._busy
            self._link.received(size, now - self.began - waited, busy / max(now - self.began, 1e-6))


class _Metered:
    """A body that is still on its way."""

    def __init__(self, body: Iterable[Buffer], meter: _Meter, waited: float) -> None:
        self._body, self._meter, self._waited, self._size = body, meter, waited, 0

    def __iter__(self) -> Iterator[Buffer]:
        for piece in self._body:
            yield piece
            self._size += len(piece)

    def close(self) -> None:
        self._meter.stop(self._size, self._waited)
        getattr(self._body, "close", int)()


def _closing(download: Download) -> contextlib.AbstractContextManager[object]:
    return (
        contextlib.closing(download.body) if isinstance(download.body, _Metered) else contextlib.nullcontext()
    )
