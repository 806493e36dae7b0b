"""Sends HTTP/1.1 requests over pooled connections, directly or through a proxy. It never retries.

It is written here because the general clients cost too much per request and per TLS record, and the
fast ones do not survive a fork. docs/architecture.md has the measurements.
"""

from __future__ import annotations

import errno
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from modfs.plugin import Context
from modfs_plugins._web import replies
from modfs_plugins._web.response import Response
from modfs_plugins._web.routes import UNSENDABLE, Origin, Route, split_url
from modfs_plugins._web.sockets import Socket

Body = Sequence[bytes | bytearray | memoryview]
_Result = TypeVar("_Result")

_MAX_ORIGINS = 16
_JOIN_LIMIT = 64 << 10
_HEADER_LINES = re.compile(r"(?:[-!#$%&'*+.^_`|~0-9A-Za-z]+: [^\r\n\0]*\r\n)*")
_NO_REPLY = "no reply"


class _Message(NamedTuple):
    route: Route
    method: str
    parts: Body
    span: str
    url: str

    def record(self, context: Context, outcome: object) -> None:
        context.record_request(f"{self.method} {self.span} {outcome} {self.url}")


class _Exchange:
    """Sends a message, and holds the connection until the head of the reply is taken."""

    def __init__(self, context: Context, message: _Message, connection: Socket) -> None:
        self._context, self._message, self._connection = context, message, connection
        release: Callable[[Socket], object] = message.route.release
        try:
            for part in message.parts:
                connection.send(memoryview(part))
        except ConnectionError:
            # A server may refuse an upload, say why and hang up without reading it.
            release = Socket.close
        except BaseException as error:
            self.close(error)
            raise
        self._response = Response(connection, message.method, release)

    def response(self, step: Callable[[Response], object]) -> Response | None:
        """Returns the response if ``step`` says that it has come."""
        try:
            if not step(self._response):
                return None
        except BaseException as error:
            self.close(error)
            raise
        self._message.record(self._context, self._response.status)
        return self._response

    def close(self, error: BaseException | None = None) -> None:
        if hasattr(self, "_response"):
            self._response.close()  # which knows whether the connection is still ours
        else:
            self._connection.close()
        if isinstance(error, TimeoutError):  # its idle siblings may be as dead
            self._message.route.idle.clear()
        self._message.record(self._context, _NO_REPLY)


class PendingExchange(_Exchange, Generic[_Result]):
    interpret: Callable[[Response], _Result]
    was_refused = False  # which shows that the server did not act

    def fileno(self) -> int:
        return self._connection.descriptor

    def result(self) -> _Result | None:
        if (response := self.response(Response.has_arrived)) is None:
            return None
        if not 200 <= response.status < 300:  # this need only say whether to pause before the plain op
            self.was_refused = response.status < 500 or response.status == 503
            replies.error_body(response)
            raise replies.status_error(response)
        return self.interpret(response)


_transports: weakref.WeakSet[Transport] = weakref.WeakSet()


def _forget_inherited() -> None:
    for transport in list(_transports):
        transport.close()


os.register_at_fork(after_in_child=_forget_inherited)


class Transport:
    """Takes no lock, so that a finalizer or a forked child can always use it."""

    def __init__(self, context: Context, *, use_proxy: bool = True) -> None:
        self._context, self._use_proxy = context, use_proxy
        self._routes: dict[Origin, Route] = {}
        _transports.add(self)

    def close(self) -> None:
        self._routes = {}

    def _route(self, origin: Origin) -> Route:
        if (route := self._routes.get(origin)) is None:
            for oldest in list(self._routes)[:-_MAX_ORIGINS]:
                self._routes.pop(oldest, None)
            route = self._routes.setdefault(origin, Route(origin, self._context, self._use_proxy))
        return route

    def _compose(self, method: str, url: str, headers: Mapping[str, str], body: Body) -> _Message:
        origin, target = split_url(url)
        route = self._route(origin)
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if (
            UNSENDABLE.search(target)
            or lines.count("\n") != len(headers)
            or not _HEADER_LINES.fullmatch(lines)
        ):
            raise ValueError("a URL or a header holds a line break, or another character that HTTP forbids")
        size = sum(map(len, body))
        if size or method in ("PUT", "POST", "DELETE"):
            lines += f"Content-Length: {size}\r\n"
        shown = f"{'https' if origin.is_tls else 'http'}://{route.authority}{target}"
        if route.proxy and not origin.is_tls:
            target, lines = shown, lines + route.proxy_header
        if "user-agent: " not in lines.lower():
            lines += "User-Agent: modfs\r\n"
        head = f"{method} {target} HTTP/1.1\r\nHost: {route.authority}\r\n{lines}\r\n".encode()
        parts = [b"".join((head, *body))] if size <= _JOIN_LIMIT else [head, *body]
        return _Message(route, method, parts, headers.get("Range", "-"), shown)

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: Body = (), timeout: float | None = None
    ) -> Response:
        """Returns once the headers are in. The caller reads the response to its end, or closes it."""
        message = self._compose(method, url, headers, body)
        try:
            connection = message.route.acquire(timeout or self._context.timeout, method == "GET")
        except BaseException:
            message.record(self._context, _NO_REPLY)
            raise
        response = _Exchange(self._context, message, connection).response(Response.wait_for_head)
        assert response is not None
        return response

    def start(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Body,
        timeout: float | None,
        interpret: Callable[[Response], _Result],
    ) -> PendingExchange[_Result] | None:
        """Sends a request that may be left to fail, if a connection is free. ``interpret`` gets a success."""
        message = self._compose(method, url, headers, body)
        connection = message.route.take_idle(timeout or self._context.timeout, method == "GET")
        if connection is None:
            if message.route.promise_more():
                raise BlockingIOError(errno.EAGAIN, "no connection is free yet")
            return None
        pending: PendingExchange[_Result] = PendingExchange(self._context, message, connection)
        pending.interpret = interpret
        return pending

    def warm_up(self, url: str, connections: int) -> None:
        self._route(split_url(url)[0]).warm_up(connections)
