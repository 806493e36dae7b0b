"""Sends HTTP/1.1 requests over pooled connections, directly or through a proxy. It never retries.

It is written here because the general clients cost too much per request and per TLS record, and the
fast ones do not survive a fork. docs/architecture.md has the measurements.
"""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Mapping, Sequence

from modfs.plugin import Context
from modfs_plugins._web.response import Response
from modfs_plugins._web.routes import UNSENDABLE, Origin, Route, split_url
from modfs_plugins._web.sockets import Socket

Body = Sequence[bytes | bytearray | memoryview]

_MAX_ORIGINS = 16
_JOIN_LIMIT = 64 << 10
_HEADER_LINES = re.compile(r"(?:[-!#$%&'*+.^_`|~0-9A-Za-z]+: [^\r\n\0]*\r\n)*")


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
            route = self._routes.setdefault(origin, Route(origin, self._use_proxy))
        return route

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: Body = (), timeout: float | None = None
    ) -> Response:
        """Returns once the headers are in. The caller reads the response to its end, or closes it."""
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
        shown = f"{'https' if origin.is_tls else 'http'}://{origin.authority}{target}"
        if route.proxy and not origin.is_tls:
            target, lines = shown, lines + route.proxy_header
        if "user-agent: " not in lines.lower():
            lines += "User-Agent: modfs\r\n"
        head = f"{method} {target} HTTP/1.1\r\nHost: {origin.authority}\r\n{lines}\r\n".encode()
        outcome: object = "no reply"
        try:
            parts = [b"".join((head, *body))] if size <= _JOIN_LIMIT else [head, *body]
            response = self._exchange(route, method, parts, timeout or self._context.timeout)
            outcome = response.status
            return response
        finally:
            self._context.record_request(f"{method} {headers.get('Range', '-')} {outcome} {shown}")

    def _exchange(self, route: Route, method: str, parts: Body, timeout: float) -> Response:
        connection = route.acquire(timeout, method == "GET")
        try:
            try:
                for part in parts:
                    connection.send(memoryview(part))
            except ConnectionError:
                # A server may refuse an upload, say why and hang up without reading it.
                return Response(connection, method, Socket.close)
            return Response(connection, method, route.release)
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):  # its idle siblings may be as dead
                route.idle.clear()
            raise
