"""Turns replies into what the core expects: errors by kind, and downloads with a checked range."""

from __future__ import annotations

import contextlib
import errno
import functools
import re
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from xml.etree import ElementTree

from modfs.plugin import Download, FileChangedError, Info, ReadRequest, TransientError
from modfs_plugins._web.response import Response, cut_short, malformed

_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,20})-(\d{1,20})/(\d{1,20}|\*)", re.ASCII)
_ERROR_BYTES = 64 << 10


class RefusedError(OSError):
    """A status with no builtin error of its own."""

    status = 0


class BusyError(TransientError):
    """The server said that it did not act."""


def range_header(request: ReadRequest) -> str:
    return f"bytes={request.start}-{request.start + request.length - 1}"


@functools.lru_cache(maxsize=256)
def http_time(text: str | None) -> float | None:
    try:
        return float(mktime_tz(parsed)) if text and (parsed := parsedate_tz(text)) else None
    except (ValueError, OverflowError):
        return None


def content_encoding(value: str | None) -> str | None:
    return None if not value or value.lower() == "identity" else value


def error_body(response: Response) -> bytes:
    try:
        return response.read(_ERROR_BYTES)
    except OSError:  # the status is the news
        return b""


def status_error(response: Response, detail: str = "", status: int | None = None) -> OSError:
    status = status or response.status
    reason = f"HTTP {status}" + (f": {' '.join(detail.split())[:400]}" if detail else "")
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, f"No such file ({reason})")
    if status in (401, 403, 407):
        return PermissionError(errno.EACCES, f"Permission denied ({reason})")
    if status == 412:
        return FileChangedError(errno.ESTALE, f"the file is at another version (HTTP {status})")
    if status in (408, 429) or (status >= 500 and status not in (501, 505, 507)):
        kind = BusyError if status in (429, 503) else TransientError
        return kind(errno.EIO, reason, retry_after=_retry_after(response.headers.get("retry-after", "")))
    error = RefusedError({413: errno.EFBIG, 507: errno.ENOSPC}.get(status, errno.EIO), reason)
    error.status = status
    return error


def _retry_after(text: str) -> float | None:
    if text.isascii() and text.isdigit():
        return float(text)
    return moment - time.time() if (moment := http_time(text)) else None


def parse_xml(body: bytes) -> ElementTree.Element:
    """Returns the root, with no namespaces on the tags."""
    if b"<!DOCTYPE" in body:
        raise malformed("a page or a DTD in place of the store's XML")
    try:
        return ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", body.lstrip(), count=1))
    except (ElementTree.ParseError, LookupError, ValueError):
        raise malformed("broken XML") from None


@contextlib.contextmanager
def expecting(what: str) -> Iterator[None]:
    """Reports a document that lacks a field, or has a wrong one, as the server's fault."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        raise malformed(f"a broken {what}") from None


def _span(response: Response) -> tuple[int, int, int | None]:
    if not (match := _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))):
        raise malformed("a range with no valid Content-Range")
    return int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])


def total_size(response: Response) -> int | None:
    return _span(response)[2] if response.status == 206 else response.length


def as_download(response: Response, request: ReadRequest, describe: Callable[[int | None], Info]) -> Download:
    """Takes a 200 or a 206. ``describe`` makes the Info from the file's size."""
    try:
        if response.status != 206:
            info = describe(response.length)
            if request.start == 0 and info.size is not None and info.size <= request.length:
                return Download(info=info, body=response, span=(0, info.size) if info.size else None)
            return Download(info=info, body=response, whole=True)
        start, stop, size = _span(response)
        info = describe(size)
        asked = min(request.start + request.length, stop if info.size is None else info.size)
        if not request.start == start < stop <= asked or response.length not in (None, stop - start):
            raise malformed(f"the Content-Range {start}-{stop - 1} when asked for {range_header(request)}")
        body = response.body() if response.length is not None else _counted(response, stop - start)
        return Download(info=info, body=body, span=(start, stop))
    except BaseException:
        response.close()
        raise


def _counted(response: Response, left: int) -> Iterator[memoryview]:
    with contextlib.closing(response):
        for piece in response:
            if (left := left - len(piece)) < 0:
                raise malformed("more bytes than its Content-Range")
            yield piece
    if left:
        raise cut_short()


def past_the_end(request: ReadRequest, info: Info) -> Download:
    """Answers a 416, which seldom says the size or the version, from a stat."""
    if info.size is None or info.size > request.start:
        raise FileChangedError(errno.ESTALE, "the file changed size while it was being read")
    return Download(info=info, body=b"")
