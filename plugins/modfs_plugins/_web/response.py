"""Reads one HTTP/1.1 response from a socket."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterator
from typing import Self

from modfs_plugins._web.sockets import Socket

MAX_HEAD_BYTES = 256 << 10
MAX_DOCUMENT_BYTES = 64 << 20
_PIECE, _IN_PLACE_PIECE = 256 << 10, 2 << 20
_SMALL_BODY = 128 << 10
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) (\d{3})(?: |$)", re.ASCII)
_HEAD_END = re.compile(rb"\n\r?\n")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(?:;|\r?$)")


def malformed(what: str) -> OSError:
    return OSError(errno.EPROTO, f"the server sent {what}")


def cut_short() -> OSError:
    return ConnectionResetError(
        errno.ECONNRESET, "the server closed the connection before its reply was whole"
    )


class Response:
    """Iterating gives the body in pieces, each valid until the next. Header names are in lower case."""

    def __init__(self, connection: Socket, method: str, release: Callable[[Socket], object]) -> None:
        self._connection: Socket | None = connection
        self._method, self._release = method, release
        self._unread, self._taken = b"", 0
        self._scratch = memoryview(b"")
        self.status = 100

    def wait_for_head(self) -> Self:
        assert self._connection is not None
        while not self._parse_head():
            self._read_more(self._connection, is_due=bool(self._unread))
        return self

    def has_arrived(self) -> bool:
        """Takes in what is there. Says whether that is the head, and the body too if that is small."""
        connection = self._connection
        while connection is not None and (count := connection.take_into(connection.inbox)) is not None:
            if not count:
                raise cut_short()
            self._unread += connection.inbox[:count]
            if self._parse_head() and not (self._connection and self._lacks_a_small_body()):
                return True
            if count < len(connection.inbox):
                break
        return False

    def _lacks_a_small_body(self) -> bool:
        return len(self._unread) < (self.length or 0) <= _SMALL_BODY

    def _parse_head(self) -> bool:
        """Says whether the final head is in."""
        while self.status < 200:
            if not (end := _HEAD_END.search(self._unread)):
                if len(self._unread) > MAX_HEAD_BYTES:
                    raise malformed(f"over {MAX_HEAD_BYTES} bytes of headers")
                return False
            head, self._unread = self._unread[: end.start()], self._unread[end.end() :]
            self._parse_fields(head.decode("latin-1"))
            if self.status >= 200:
                self._begin_body()
        return True

    def _begin_body(self) -> None:
        self._is_chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        self.length: int | None = None
        if not self._is_chunked and (length := self.headers.get("content-length")) is not None:
            if not (length.isascii() and length.isdigit()):
                raise malformed("a Content-Length that is no number")
            self.length = int(length)
        if self._method == "CONNECT":
            self._connection = None  # it now belongs to the tunnel
        elif self._method == "HEAD" or self.status in (204, 304) or self.length == 0:
            self._finish()

    def _parse_fields(self, head: str) -> None:
        first, *lines = head.split("\n")
        if not (status := _STATUS_LINE.match(first.rstrip())):
            raise malformed("something other than HTTP/1")
        self.status = int(status[2])
        headers: dict[str, str] = {}
        for line in lines:
            name, _, value = line.partition(":")
            if (earlier := headers.setdefault(name := name.lower(), value := value.strip())) != value:
                headers[name] = f"{earlier},{value}"
        self.headers = headers
        wish = headers.get("connection", "").lower()
        self._keeps_alive = "close" not in wish if status[1] == "1" else "keep-alive" in wish

    def _read_more(self, connection: Socket, *, is_due: bool = True) -> None:
        if not (count := connection.receive_into(connection.inbox, is_due=is_due)):
            raise cut_short()
        self._unread += connection.inbox[:count]

    def _finish(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self._release(connection) if self._keeps_alive and not self._unread else connection.close()

    def close(self) -> None:
        self._keeps_alive = False
        self._finish()

    def __iter__(self) -> Iterator[memoryview]:
        if (connection := self._connection) is None:
            return
        try:
            if self._is_chunked:
                yield from self._chunks(connection)
                self._finish()
            else:
                yield from self._exactly(connection, self.length, is_last=True)
        finally:
            self.close()

    def _exactly(self, connection: Socket, left: int | None, *, is_last: bool) -> Iterator[memoryview]:
        """With ``left`` None, reads until the server closes."""
        while left is None or left > 0:
            if self._unread:
                piece = memoryview(self._unread)[:left]
                self._unread = self._unread[len(piece) :]
            else:
                if len(self._scratch) < min(_PIECE, left or _PIECE):
                    self._scratch = memoryview(bytearray(min(_PIECE, left or _PIECE)))
                piece = self._scratch[: connection.receive_into(self._scratch[:left])]
                if not piece:
                    if left is None:
                        return
                    raise cut_short()
            if left is not None:
                left -= len(piece)
                if is_last and not left:  # now, so that the reader's next request finds it free
                    self._finish()
            yield piece

    def readinto(self, target: memoryview) -> int:
        """For a body of known length, in place of iterating."""
        if self._connection is None or self.length is None:
            return 0
        target = target[: self.length - self._taken]
        if count := min(len(target), len(self._unread)):
            target[:count], self._unread = self._unread[:count], self._unread[count:]
        elif not (count := self._connection.receive_into(target[:_IN_PLACE_PIECE])):
            raise cut_short()
        self._taken += count
        if self._taken == self.length:
            self._finish()
        return count

    def _line(self, connection: Socket) -> bytes:
        while b"\n" not in self._unread:
            if len(self._unread) > MAX_HEAD_BYTES:
                raise malformed("a broken chunk")
            self._read_more(connection)
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _chunks(self, connection: Socket) -> Iterator[memoryview]:
        while True:
            if not (match := _CHUNK_SIZE.match(self._line(connection))):
                raise malformed("a broken chunk")
            if not (size := int(match[1], 16)):
                break
            yield from self._exactly(connection, size, is_last=False)
            if self._line(connection).strip():
                raise malformed("a broken chunk")
        while self._line(connection).strip():  # trailers
            pass

    def body(self) -> bytes | Self:
        """The bytes themselves if they have all come, which is the cheapest form."""
        if self._connection is None or len(self._unread) != self.length:
            return self
        whole, self._unread = self._unread, b""
        self._finish()
        return whole

    def read(self, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        """Returns a body that is a document, not a file."""
        if isinstance(whole := self.body(), bytes):
            return whole
        body = bytearray()
        for piece in self:
            body += piece
            if len(body) > limit:
                self.close()
                raise malformed(f"a document of over {limit} bytes")
        return bytes(body)
