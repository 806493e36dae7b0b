"""Uploads that take one request when small, and otherwise stream in parts within bounded memory."""

from __future__ import annotations

import abc
import base64
import collections
import concurrent.futures
import contextlib
import errno
import functools
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from xml.sax.saxutils import escape

from modfs.plugin import Context, FileChangedError, Info, Upload, WriteRequest
from modfs_plugins._web.replies import BusyError
from modfs_plugins._web.response import Response, malformed
from modfs_plugins._web.transport import PendingExchange

_Result = TypeVar("_Result")

MIB = 1 << 20
MAX_PARTS = 10_000
WRITE_ID = "modfs-write-id"
HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")

_PARTS_PER_DOUBLING = 750  # from 8 MiB, 10,000 parts then hold 18 TiB
_MAX_PART_SIZE = 5 << 30
_BYTES_IN_FLIGHT, _PARTS_IN_FLIGHT = 80 * MIB, 16
_ABORT_SECONDS = 2.0


def check_part_size(part_size: object) -> int:
    if not isinstance(part_size, int) or not 5 * MIB <= part_size <= _MAX_PART_SIZE or part_size % (MIB // 4):
        raise ValueError(f"part_size must be a multiple of 256 KiB from 5 MiB to 5 GiB, not {part_size!r}")
    return part_size


def size_of_part(first_size: int, number: int) -> int:
    return min(_MAX_PART_SIZE, first_size << (number - 1) // _PARTS_PER_DOUBLING)


def md5_header(data: bytes | memoryview) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def completion_xml(etags: Sequence[str]) -> bytes:
    parts = (
        f"<Part><PartNumber>{n}</PartNumber><ETag>{escape(e)}</ETag></Part>" for n, e in enumerate(etags, 1)
    )
    return f"<CompleteMultipartUpload>{''.join(parts)}</CompleteMultipartUpload>".encode()


def receipt(response: Response) -> str:
    response.read()
    if "etag" not in response.headers:
        raise malformed("no ETag for what was uploaded")
    return response.headers["etag"]


def marked_metadata(request: WriteRequest) -> dict[str, str]:
    """A conditional write signs its object, as two racers may well write the same bytes."""
    metadata = dict(request.metadata or {})
    if request.exclusive or request.if_version is not None:
        metadata[WRITE_ID] = os.urandom(12).hex()
    return metadata


def conflict(request: WriteRequest) -> OSError:
    if request.exclusive:
        return FileExistsError(errno.EEXIST, "File exists")
    return FileChangedError(errno.ESTALE, f"the file is no longer at version {request.if_version!r}")


def publish_once(
    context: Context,
    send: Callable[[], _Result],
    landed: Callable[[], _Result | None],
    request: WriteRequest,
    *,
    in_doubt: bool = False,
) -> _Result:
    """Retries a commit. After a try that may have succeeded, it first asks ``landed`` whether it did."""

    def look() -> _Result | None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return landed()
        return None

    def attempt() -> _Result:
        nonlocal in_doubt
        if in_doubt and (result := look()) is not None:
            return result
        try:
            return send()
        except (FileChangedError, FileExistsError, FileNotFoundError) as error:
            if in_doubt and (result := look()) is not None:  # the earlier try was still on its way
                return result
            if in_doubt and request.if_version is not None:
                # Our write may have landed and been replaced. "Conflict" would invite doing it twice.
                raise OSError(
                    errno.EIO, "a commit got no reply, and another writer has followed it"
                ) from error
            if isinstance(error, FileChangedError) and (request.exclusive or request.if_version is not None):
                raise conflict(request) from None
            raise
        except OSError as error:
            in_doubt = in_doubt or not isinstance(error, BusyError)
            raise

    return context.retry(attempt)


class PartUpload(Upload):
    """Cuts the stream into parts. A subclass speaks to the store."""

    def __init__(self, context: Context, part_size: int) -> None:
        self.context, self._first_size = context, part_size
        self.is_parallel = True
        self.is_aborted = self._has_begun = False
        self._buffer, self._filled, self._offset = bytearray(), 0, 0
        self._receipts: list[str] = []
        self._in_flight: collections.deque[tuple[concurrent.futures.Future[str], bytearray]] = (
            collections.deque()
        )
        self._number = 1
        self._early_commit: PendingExchange[Info] | None = None
        self.size = 0

    @abc.abstractmethod
    def put_whole(self, data: memoryview) -> Info: ...

    @abc.abstractmethod
    def start_whole(self, data: memoryview) -> PendingExchange[Info] | None: ...

    @abc.abstractmethod
    def begin(self) -> None: ...

    @abc.abstractmethod
    def put_part(self, number: int, offset: int, data: memoryview, is_last: bool) -> str:
        """Returns the part's receipt."""

    @abc.abstractmethod
    def finish(self, receipts: list[str]) -> Info: ...

    @abc.abstractmethod
    def cancel(self) -> None: ...

    def retry(self, attempt: Callable[[], _Result]) -> _Result:
        def unless_aborted() -> _Result:
            if self.is_aborted:
                raise OSError(errno.ECANCELED, "the upload was aborted")
            return attempt()

        return self.context.retry(unless_aborted)

    def write(self, data: memoryview) -> None:
        self.size += len(data)
        while data:
            room = size_of_part(self._first_size, self._number) - self._filled
            if not room:  # only now is it clear that the full part is not the last
                self._send_buffer(is_last=False)
                continue
            piece, data = data[:room], data[room:]
            self._buffer[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)

    def _send_buffer(self, *, is_last: bool) -> None:
        offset, data = self._offset, memoryview(self._buffer)[: self._filled]
        self._offset += self._filled
        self.add_part(lambda number: self.put_part(number, offset, data, is_last), self._buffer)

    def add_part(self, put: Callable[[int], str], buffer: bytearray | None = None) -> None:
        """Runs ``put(number)`` in the background, once there is room."""
        if not self._has_begun:
            self.begin()
            self._has_begun = True
        if self._number > MAX_PARTS and self.is_parallel:
            raise OSError(errno.EFBIG, f"the file needs over {MAX_PARTS} parts; raise the part_size option")
        size = size_of_part(self._first_size, self._number + 1)
        limit = max(1, min(_PARTS_IN_FLIGHT, _BYTES_IN_FLIGHT // size)) if self.is_parallel else 1
        spare = bytearray()
        while self._in_flight and (len(self._in_flight) >= limit or self._in_flight[0][0].done()):
            spare = self._collect()
        future = self.context.submit(functools.partial(self._run_part, put, self._number))
        self._in_flight.append((future, buffer or bytearray()))
        self._number += 1
        if buffer is not None:
            self._buffer = spare if len(spare) == size else bytearray()
            self._filled = 0

    def _collect(self) -> bytearray:
        self._receipts.append(self._in_flight[0][0].result())
        return self._in_flight.popleft()[1]

    def _run_part(self, put: Callable[[int], str], number: int) -> str:
        try:
            return put(number)
        finally:
            if self.is_aborted:  # a part in flight can outlive the cancel
                self._cancel_quietly()

    def start_commit(self) -> PendingExchange[Info] | None:
        if not self._has_begun:
            self._early_commit = self.start_whole(memoryview(self._buffer)[: self._filled])
        return self._early_commit

    @property
    def is_in_doubt(self) -> bool:
        return self._early_commit is not None and not self._early_commit.was_refused

    def commit(self) -> Info:
        if not self._has_begun:
            return self.put_whole(memoryview(self._buffer)[: self._filled])
        if self._filled:
            self._send_buffer(is_last=True)
        while self._in_flight:
            self._collect()
        return self.finish(self._receipts)

    def abort(self) -> None:
        self.is_aborted, self._buffer = True, bytearray()
        if self._has_begun:
            # Only briefly, as Ctrl-C may be the cause. The clean-up goes on in the background.
            cancelling = self.context.submit(self._cancel_quietly)
            futures: list[concurrent.futures.Future[Any]] = [
                cancelling,
                *(future for future, _ in self._in_flight),
            ]
            self._in_flight.clear()
            if cancelling in concurrent.futures.wait(futures, _ABORT_SECONDS).done:
                cancelling.result()

    def _cancel_quietly(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.context.retry(self.cancel)
