"""The ranged GET with which plugins read files.

Servers answer a Range header in many ways. Some ignore it, some send the range under the status 200, and some
leave out the file's size. ``read`` handles these cases once for all plugins, and turns each reply into a
Download. It accepts a range only if the Content-Range agrees with what was asked for.
"""

from __future__ import annotations

import dataclasses
import errno
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Mapping

from modfs._model.errors import FileChangedError, malformed
from modfs._model.info import Info
from modfs._model.ops import DirectRead, Download, ReadRequest, Received
from modfs._model.tuning import TUNING
from modfs._runtime import transport, workers
from modfs._runtime.replies import Request, Response

# A number of at most 18 digits always fits in a signed 64-bit integer.
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,18})-(\d{1,18})/(\d{1,18}|\*)", re.ASCII)
Describe = Callable[[Response, int | None], Info]
#: This sends a request, and raises for any status other than a success or those given.
Send = Callable[[Request, Container[int]], Awaitable[Response]]


async def read(
    send: Send, url: str, request: ReadRequest, describe: Describe, headers: Mapping[str, str]
) -> Download:
    if not isinstance(request, DirectRead):  # The plugin has made this request itself.
        request = DirectRead(**vars(request))
    wanted = (
        f"bytes=-{request.suffix}"
        if request.suffix
        else f"bytes={request.start}-{request.start + request.length - 1}"
    )
    response = await send(
        Request("GET", url, {**headers, "Range": wanted}, b"", request.timeout, request), (416,)
    )
    # Azurite answers a range at the very end of a file with an empty 206 instead of a 416.
    if response.status == 206 and response.headers.get("content-length") == "0":
        response.status = 416
    # A 416 seldom gives the file's size or version, so we read the first byte to learn them.
    if response.status == 416 and request.start:
        first = await read(send, url, dataclasses.replace(request, start=0, length=1), describe, headers)
        if not first.whole and (first.info.size or 0) > request.start:
            raise FileChangedError(errno.ESTALE, "the file changed size while it was being read")
        return first if first.whole else Download(info=first.info, body=b"")
    if response.status == 206 or (response.status != 416 and _is_ranged(response)):
        start, stop, size = _checked_span(response, request, wanted)
        if size is not None:
            body = _body(response, request, stop - start)
            return Download(info=describe(response, size), body=body, span=(start, stop))
    plain = Request("GET", url, headers, b"", request.timeout, request)
    # Either the file is empty, or the server sent a range without the file's size. So we ask again for the
    # whole file.
    if response.status == 416 or _is_ranged(response):
        response = _unranged(await send(plain, ()))
    if response.status not in (200, 203):
        raise malformed(f"HTTP {response.status} in place of a file")
    info = describe(response, response.length)
    if isinstance(response._failure, transport.TooLongError):
        return Download(info=info, body=_spooled(send, plain, info, describe), whole=True)
    if request.start == 0 and info.size and info.size <= request.length:
        return Download(info=info, body=_body(response, request, info.size), span=(0, info.size))
    return Download(info=info, body=_body(response, request, None), whole=info.size != 0)


async def _spooled(send: Send, plain: Request, info: Info, describe: Describe) -> AsyncIterator[bytes]:
    """Repeats a download that proved too large for RAM, this time through a temporary file.

    This is a generator, so the request is sent only if the core reads the body.
    """
    with tempfile.TemporaryFile() as file:
        response = _unranged(await send(dataclasses.replace(plain, _file=file), ()))
        if isinstance(response._failure, transport.TooLongError):
            reason = f"the store serves no ranges, and the file is over {TUNING.spool_bytes} bytes"
            raise OSError(errno.EFBIG, reason)
        if response._failure:
            raise response._failure
        if (again := describe(response, response.length)) != dataclasses.replace(info, mtime=again.mtime):
            raise FileChangedError(errno.ESTALE, "the file changed between two requests")
        file.seek(0)
        while piece := await workers.run(workers.chores, file.read, TUNING.piece_bytes):
            yield piece


def _is_ranged(response: Response) -> bool:
    """Says whether a reply holds a range, which some servers send under the status 200.

    The Content-Range "bytes 0--1/0" does not count, since Google's test server sends it for an empty file.
    """
    return response.status == 206 or response.headers.get("content-range", "bytes 0--1/0") != "bytes 0--1/0"


def _unranged(response: Response) -> Response:
    if _is_ranged(response):
        raise malformed("a range when asked for the whole file")
    return response


def _checked_span(response: Response, request: DirectRead, wanted: str) -> tuple[int, int, int | None]:
    if not (match := _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))):
        raise malformed("a range with no valid Content-Range")
    start, stop, size = int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])
    end = stop if size is None else size
    first = max(0, end - request.suffix) if request.suffix else request.start
    asked = min(first + (request.suffix or request.length), end)
    if not first == start < stop <= asked or response.length not in (None, stop - start):
        raise malformed(f"the Content-Range {start}-{stop - 1} when asked for {wanted}")
    return start, stop, size


def _body(response: Response, request: DirectRead, length: int | None) -> Received:
    failure, size = response._failure, response._size
    if length is not None and (size > length or isinstance(failure, transport.TooLongError)):
        raise malformed("more bytes than its Content-Range")
    if length is not None and size < length and not failure:
        failure = ConnectionResetError(errno.ECONNRESET, "the server's reply ended before it was whole")
    # If the reply does not hold the bytes itself, they were received straight into the caller's buffer.
    data = response.body if len(response.body) == size or request.into is None else request.into[:size]
    return Received(data, failure, response._waited)
