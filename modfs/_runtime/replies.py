"""An HTTP request, its reply, and what the reply's status means."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from typing import IO, Any
from xml.etree import ElementTree

from modfs._model.errors import BusyError, FileChangedError, RefusedError, TransientError, malformed
from modfs._model.ops import Buffer, DirectRead, as_bytes_view
from modfs._model.tuning import TUNING

# A datetime cannot hold the year 10000. A day is taken off so that the limit holds in any time zone.
_YEAR_10000 = 253_402_300_800 - 86_400


@dataclass(slots=True)
class Request:
    """An HTTP request. To change one, use ``dataclasses.replace``.

    ``timeout`` is how many seconds the request may go without progress.
    """

    method: str
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Buffer = b""
    timeout: float | None = None
    _read: DirectRead | None = None
    _file: IO[bytes] | None = None

    def __post_init__(self) -> None:
        if type(self.body) is not bytes:
            self.body = as_bytes_view(self.body)

    def to(self, url: str, headers: Mapping[str, str]) -> Request:
        """Returns this request with another URL and other headers. It is quicker than ``replace``."""
        return Request(self.method, url, headers, self.body, self.timeout, self._read, self._file)


@dataclass(slots=True)
class Response:
    """Header names are in lower case."""

    status: int
    headers: dict[str, str]
    body: bytes
    # These fields are private to the client. ``Client.read`` needs them because it can use an incomplete
    # body, and may have the body received into the caller's buffer instead of ``body``.
    _size: int = 0
    _failure: OSError | None = None
    _waited: float = 0.0
    _head: bytes = b""

    def spelling(self, name: str) -> str:
        """Returns a header's name with the capitals that the server gave it."""
        match = re.search(rb"(?im)^(%b):" % re.escape(name.encode()), self._head)
        return match[1].decode() if match else name

    def each(self, name: str) -> list[str]:
        """Returns each value of a repeated header, such as Set-Cookie, whose values must not be joined."""
        values = re.findall(rb"(?im)^%b:(.*)$" % re.escape(name.encode()), self._head)
        return [value.strip().decode("latin-1") for value in values]

    @property
    def length(self) -> int | None:
        text = "" if "transfer-encoding" in self.headers else self.headers.get("content-length", "")
        if text and not (text.isascii() and text.isdigit() and len(text) <= 18):
            raise malformed("a Content-Length that is no number")
        return int(text) if text else None

    @property
    def mtime(self) -> float | None:
        return _http_time(self.headers.get("last-modified"))

    @property
    def date(self) -> float | None:
        """The server's own time."""
        return _http_time(self.headers.get("date"))

    @property
    def content_encoding(self) -> str | None:
        value = self.headers.get("content-encoding")
        return None if not value or value.lower() == "identity" else value

    def xml(self) -> ElementTree.Element:
        """Returns the root, with no namespaces on the tags."""
        if b"<!DOCTYPE" in self.body:
            raise malformed("a page or a DTD in place of the store's XML")
        self._check_complexity(b"<=")
        try:
            return ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", self.body.lstrip(), count=1))
        except (ElementTree.ParseError, LookupError, ValueError):
            raise malformed("broken XML") from None

    def json(self) -> Any:
        self._check_complexity(b",[{")
        with expecting("JSON document"):
            return json.loads(self.body)

    def _check_complexity(self, marks: bytes) -> None:
        """Refuses a document that has too many tags or values.

        A limit on size is not enough, because a parsed item takes about a hundred bytes however short it is.
        """
        limit = TUNING.document_items
        # Each byte in ``marks`` signals an item, so their count estimates the items without parsing.
        if len(self.body) > limit and sum(map(self.body.count, marks)) > limit:
            raise malformed(f"a document of more than {limit} tags or values")

    def error(self, detail: str = "", status: int | None = None) -> OSError:
        """Returns the error that the reply's status stands for, or that ``status`` does if it is given."""
        status = status or self.status
        reason = f"HTTP {status}" + (f": {' '.join(detail.split())[:400]}" if detail else "")
        if status in (404, 410):
            return FileNotFoundError(errno.ENOENT, f"No such file ({reason})")
        if status in (401, 403, 407):
            return PermissionError(errno.EACCES, f"Permission denied ({reason})")
        if status == 412:
            return FileChangedError(errno.ESTALE, f"the file is at another version (HTTP {status})")
        if status in (408, 429) or (status >= 500 and status not in (501, 505, 507)):
            # A gateway also sends a 503 when it has lost the reply to a request that did take effect.
            kind = BusyError if status == 429 else TransientError
            return kind(errno.EIO, reason, retry_after=_retry_after(self.headers.get("retry-after", "")))
        error = RefusedError({413: errno.EFBIG, 507: errno.ENOSPC}.get(status, errno.EIO), reason)
        error.status = status
        return error


@functools.lru_cache(maxsize=256)
def _http_time(text: str | None) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if text and (parsed := parsedate_tz(text)) and 0 <= (moment := mktime_tz(parsed)) < _YEAR_10000:
            return float(moment)
    return None


def _retry_after(text: str) -> float | None:
    if text.isascii() and text.isdigit():
        return float(text)
    return moment - time.time() if (moment := _http_time(text)) else None


@contextlib.contextmanager
def expecting(what: str) -> Iterator[None]:
    """Reports a document that lacks a field, or has a wrong one, as the server's fault."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        raise malformed(f"a broken {what}") from None
