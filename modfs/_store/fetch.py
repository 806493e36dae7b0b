"""The one function that downloads a file's bytes.

A plugin's ``read`` op makes a single try. ``fetch`` turns that into a request which is retried, resumes
where a body was cut, stays on one version of the file and brings exactly the bytes that were asked for.
A try that is late is hedged. Whatever a plugin or a server does wrong becomes an error here, so the caches
above can trust the result.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import IO, Any

from modfs._model.errors import FileChangedError, RefusedError, changed, os_error
from modfs._model.info import Info
from modfs._model.ops import Buffer, DirectRead, Download, Received
from modfs._model.tuning import TUNING
from modfs._runtime import memory, tasks, workers
from modfs._store import freshness
from modfs._store.freshness import Detail
from modfs._store.hedging import OvertakenError, Race
from modfs._store.retry import Attempts, Restarts, is_transient
from modfs._store.store import Location


@dataclass(slots=True)
class Fetched:
    """``data`` are the file's bytes from ``start`` on, unless they went into the caller's memory.

    From a store that serves no ranges, ``spool`` is a temporary copy of the whole file instead.
    """

    info: Info
    detail: Detail
    start: int = 0
    data: bytes = b""
    spool: IO[bytes] | None = None


class RangesIgnoredError(Exception):
    """The store answered a range of a known version with the whole file, which has to be spooled."""


class _NoSuffixError(Exception):
    """The store did not give the end of the file when it was asked to."""


def same_version(old: Info, new: Info) -> bool:
    # A web server's ETag is no version while the file is only a second old, so a file may gain one.
    if old.version is None and new.version and (etag := (old.metadata or {}).get("etag")):
        is_alike = (old.size, old.mtime, old.content_encoding) == (new.size, new.mtime, new.content_encoding)
        return is_alike and new.version.startswith(etag)
    if (old.version, old.size) != (new.version, new.size):
        return False
    if old.version is not None:
        # The encoding "identity" marks an object that the store has decompressed. Its bytes differ from the
        # stored ones, although the version is the same.
        return (old.content_encoding == "identity") == (new.content_encoding == "identity")
    return (old.mtime, old.metadata, old.content_encoding) == (new.mtime, new.metadata, new.content_encoding)


def fetch(
    location: Location, start: int, length: int, into: memoryview | None = None, known: Info | None = None
) -> tasks.Coro[Fetched]:
    """Fetches ``length`` bytes at ``start``, or fewer at the end of the file.

    - A negative ``start`` asks for the last ``length`` bytes. If the store cannot do that, the result has
      only the first byte, and tells the size.
    - With ``known``, the bytes must be of that version, and they go ``into`` the memory given. If the file
      has changed, it raises FileChangedError. After any error, that memory holds nothing to trust.
    - Without it, the bytes are of whichever version is there, and come back in the result.
    """
    return location.store.run(_Download(location, start, length, into, known).run)


class _Download:
    """The state of one download across its tries."""

    __slots__ = (
        "attempts",
        "channel",
        "done",
        "info",
        "into",
        "is_pinned",
        "length",
        "location",
        "start",
        "suffix",
    )

    def __init__(
        self, location: Location, start: int, length: int, into: memoryview | None, known: Info | None
    ) -> None:
        self.location, self.channel, self.into = location, location.channel, into
        self.start, self.length, self.suffix = start, length, 0
        if start < 0:
            # Only the shared HTTP client understands ``suffix``. A plugin that does not use it sees a request
            # for the first byte, whose reply at least gives the size.
            self.start, self.length = 0, 1
            self.suffix = length if location.store.connection.serves_suffixes else 0
        #: ``info`` is the version that all the bytes must belong to. Either the caller has pinned it, or the
        #: first reply sets it.
        self.info, self.is_pinned = known, known is not None
        #: This counts the bytes that have arrived.
        self.done = 0
        # This is created at the first failure, because most transfers never fail.
        self.attempts: Attempts | None = None

    async def run(self) -> Fetched:
        location, store, asked_at = self.location, self.location.store, freshness.clock()
        try:
            fetched = await self._until_whole()
        except (FileNotFoundError, FileChangedError):
            store.observe(location, None, asked_at)
            raise
        if store.version_caches:
            store.observe(location, fetched.info if fetched.spool is None else None, asked_at, fetched.detail)
        return fetched

    async def _until_whole(self) -> Fetched:
        store, restarts = self.location.store, None
        while True:
            done_before = self.done
            try:
                if fetched := await (self._try() if store.is_inline else self._hedged_try()):
                    return fetched
            except _NoSuffixError:
                self.suffix = 0
            except (FileChangedError, RangesIgnoredError):
                if self.is_pinned:
                    raise
                # The file changed before an interrupted body could be resumed. The caller has seen none of
                # the old bytes, so the download can start again.
                self.info, self.into, self.done = None, None, 0
                (restarts := restarts or Restarts(self.location.url)).note()
            except OSError as error:
                if not is_transient(error):
                    raise
                self.attempts = self.attempts or Attempts(store.connection)
                if self.done > done_before:
                    self.attempts.progressed()
                await self.attempts.pause_or_raise(error)

    def _placed_try(self) -> Awaitable[Fetched | None]:
        """A blocking op's body may block too, so the whole try goes to one worker."""
        if self.location.store.reads_on_loop:
            return self._try()
        return workers.off_loop(self.channel.threads, self._try)

    def _hedged_try(self) -> Awaitable[Fetched | None]:
        channel, done_before, known = self.channel, self.done, self.info
        end = None if self.into is None else len(self.into)

        async def hedge(skip: int) -> Fetched | None:
            if end is None:  # No version is known yet, so the hedge starts afresh and may find another one.
                start, length = (-self.suffix, self.suffix) if self.suffix else (self.start, self.length)
                hedge_download = _Download(self.location, start, length, None, None)
            else:
                offset = min(done_before + skip, end - 1)
                private = memory.allocate(end - offset)
                hedge_download = _Download(self.location, self.start + offset, len(private), private, known)
            if (fetched := await hedge_download._placed_try()) is None:
                raise OSError(errno.EIO, "the hedge has brought only a part")
            return fetched if end is None else dataclasses.replace(fetched, data=private)  # type: ignore[arg-type]

        def adopt_hedge(won: Fetched | None) -> Fetched | None:
            """Copies the bytes of a winning hedge into place.

            The first request has been aborted and has returned, so nothing else writes to ``into``.
            """
            if end is None or won is None:
                return won
            # The hedge skipped the bytes that the first request had received. If ``self.done`` does not
            # count all of those as verified, a gap remains, and another try has to fill it.
            if self.into is None or won.start - self.start > self.done:
                return None
            self.into[won.start - self.start :] = won.data
            return Fetched(won.info, Detail.HEADERS, self.start, b"" if self.is_pinned else bytes(self.into))

        # Until the file's size is known, ``length`` is only an upper limit, and most files that end before it
        # are far shorter. So the race is given 0, which means an unknown size.
        size = 0 if end is None else end - done_before
        race = Race(channel.link, channel.hedge_budget, self.location.store.counters, size, hedge)
        return race.run(self._placed_try(), adopt_hedge)

    async def _try(self) -> Fetched | None:
        """Makes one request for what is missing. Returns None if the store sent only a part of that."""
        connection = self.location.store.connection
        link = self.channel.link
        failures = self.attempts.failures if self.attempts else 0
        rest = None if self.into is None else self.into[self.done :]
        request = DirectRead(
            start=self.start + self.done,
            length=self.length if rest is None else len(rest),
            version=self.info.version if self.info else None,
            # An early try is given up sooner than the timeout, since a new connection usually cures a stall.
            # The cap on the exponent keeps the power from overflowing.
            timeout=min(connection.timeout, link.stalled_after * TUNING.stall_growth ** min(failures, 9)),
            version_id=self.location.version_id,
            into=rest,
            suffix=self.suffix,
        )
        began, done_before = time.monotonic(), self.done
        is_bulk = rest is not None and len(rest) >= TUNING.rate_sample_bytes
        # A request of unknown size is not counted as a transfer, but it may still give a sample of the rate.
        busy_before = (
            link.count_transfers(1 if is_bulk else 0, began)
            if max(request.length, self.suffix) >= TUNING.rate_sample_bytes
            else 0.0
        )
        size, waited = 0, 0.0
        try:
            download = await self._ask(request)
            body = download.body
            waited = body.waited if type(body) is Received else time.monotonic() - began
            if not self.location.store.is_inline:
                link.replied(waited)
            try:
                fetched = await (
                    self._handle_first_reply(download)
                    if self.info is None
                    else self._handle_known_version(download)
                )
            finally:
                if hasattr(body, "close"):
                    body.close()
                elif isinstance(body, AsyncGenerator):
                    await tasks.call(body.aclose)
            size = len(fetched.data) if fetched and rest is None else self.done - done_before
            return fetched
        finally:
            if is_bulk or size >= TUNING.rate_sample_bytes:
                now = time.monotonic()
                busy = link.count_transfers(-1 if is_bulk else 0, now) - busy_before
                link.received(size, now - began - waited, busy / max(now - began, 1e-6))

    async def _ask(self, request: DirectRead) -> Download:
        store, path = self.location.store, self.location.path
        try:
            download = await store.once("read", path, path, request)
        except OSError as error:
            if not self.suffix or isinstance(error, FileNotFoundError | OvertakenError):
                raise
            if isinstance(error, RefusedError):
                store.connection.serves_suffixes = False
            raise _NoSuffixError from None
        if not isinstance(download, Download):
            raise store.wrong_type("read", path, download, Download)
        store.checked_info("read", path, download.info)
        return download

    async def _handle_first_reply(self, download: Download) -> Fetched | None:
        """Handles the reply that tells which version is there."""
        store, info, body = self.location.store, download.info, download.body
        size = info.size or 0
        start = max(0, size - self.suffix) if self.suffix else self.start
        stop = max(start, min(size, start + (self.suffix or self.length)))
        is_received = type(body) is Received and download.span == (start, stop) and not info.is_dir
        if is_received and not body.failure:  # type: ignore[union-attr]
            # This is the usual case. The HTTP client has checked the length, and the bytes need no copy.
            store.counters.bytes_fetched += stop - start
            detail = Detail.FULL if download.is_described else Detail.HEADERS
            return Fetched(info, detail, start, bytes(body.data))  # type: ignore[union-attr]
        if self.suffix:
            if isinstance(failure := getattr(body, "failure", None), OvertakenError):
                raise failure
            if size and not is_received:
                store.connection.serves_suffixes = False
            raise _NoSuffixError
        if info.is_dir:
            raise os_error(errno.EISDIR, self.location.url)
        if download.whole:
            return await self._spool(download)
        if info.size is None:
            raise store.fault("read", self.location.path, "gave a range with no size for the file")
        if isinstance(body, Buffer) and download.span is None and len(body) == stop - start:
            store.counters.bytes_fetched += stop - start
            return Fetched(info, Detail.HEADERS, start, bytes(body))
        self.info, self.into = info, memoryview(bytearray(stop - start))
        try:
            return await self._handle_known_version(download)
        except OSError:
            # A download can resume only if a version or a modification time can show that the next reply is
            # of the same file. Otherwise it starts again.
            if not self.done or (info.version is None and info.mtime is None):
                self.info, self.into, self.done = None, None, 0
            raise

    async def _handle_known_version(self, download: Download) -> Fetched | None:
        """Handles a reply that has to be of the version in ``self.info``."""
        assert self.info is not None and self.into is not None
        start, stop, span = self.start + self.done, self.start + len(self.into), download.span
        if download.whole and (start, stop) != (0, download.info.size):
            raise RangesIgnoredError
        if not same_version(self.info, download.info):
            raise changed(self.location.url, "the file changed while it was being read; open it again")
        if span is not None and not span[0] == start < span[1] <= stop:
            fault = f"gave the span {span} when asked for {(start, stop)}"
            raise self.location.store.fault("read", self.location.path, fault)
        is_in_place = type(download.body) is Received and type(download.body.data) is memoryview
        done = self.done
        async for piece in self._pieces(download, (span[1] if span else stop) - start):
            if not is_in_place:
                self.into[done : done + len(piece)] = piece
            done += len(piece)
            # Without a span, only the total length shows that these are the right bytes. So they count as
            # progress only once the whole body has arrived.
            if span:
                self.done = done
        self.done = done
        if done < len(self.into):
            return None
        return Fetched(download.info, Detail.HEADERS, self.start, b"" if self.is_pinned else bytes(self.into))

    async def _pieces(self, download: Download, expected: int | None) -> AsyncIterator[Buffer]:
        """Yields the pieces of a body, and raises PluginError unless they add up to ``expected`` bytes."""
        store, path, body, size = self.location.store, self.location.path, download.body, 0
        is_async = isinstance(body, AsyncIterable)
        try:
            pieces: Any = aiter(body) if is_async else iter([body] if isinstance(body, Buffer) else body)  # type: ignore[arg-type]
        except Exception as error:
            store.blame("read", path, error)
        while True:
            try:
                # The iterator serves as its own end marker, since no plugin would yield it as a piece.
                piece = await tasks.call(anext, pieces, pieces) if is_async else next(pieces, pieces)
            except Exception as error:
                store.blame("read", path, error)
            if piece is pieces:
                break
            if not isinstance(piece, Buffer):
                raise store.fault("read", path, f"gave {type(piece).__name__} in place of bytes")
            size += len(piece)
            if expected is not None and size > expected:
                raise store.fault("read", path, f"gave more than the {expected} bytes that were due")
            store.counters.bytes_fetched += len(piece)
            yield piece
            workers.check_cancelled()
        if expected is not None and size != expected:
            raise store.fault("read", path, f"gave {size} bytes where {expected} were due")

    async def _spool(self, download: Download) -> Fetched:
        reason = f"the store serves no ranges, and the file is over {TUNING.spool_bytes} bytes"
        too_large = os_error(errno.EFBIG, self.location.url, reason)
        if (download.info.size or 0) > TUNING.spool_bytes:
            raise too_large
        with contextlib.ExitStack() as on_failure:
            spool = on_failure.enter_context(tempfile.SpooledTemporaryFile(TUNING.piece_bytes))
            async for piece in self._pieces(download, download.info.size):
                if spool.tell() + len(piece) > TUNING.spool_bytes:
                    raise too_large
                await workers.run(workers.chores, spool.write, piece)
            spool.flush()
            on_failure.pop_all()
        return Fetched(dataclasses.replace(download.info, size=spool.tell()), Detail.HEADERS, spool=spool)
