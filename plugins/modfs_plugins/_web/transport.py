"""Sends HTTP/1.1 requests over pooled connections, directly or through a proxy. It never retries.

It is written here because the general clients cost too much per request and per TLS record, and the
fast ones do not survive a fork. docs/architecture.md has the measurements.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import errno
import functools
import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from modfs.plugin import Context
from modfs_plugins._web.response import Response
from modfs_plugins._web.sockets import Socket, tls_context

Body = Sequence[bytes | bytearray | memoryview]

_MAX_IDLE, _MAX_ORIGINS, _IDLE_SECONDS = 128, 16, 50.0
_JOIN_LIMIT = 64 << 10
_URL = re.compile(r"(https?://[^/?#]*)([^#]*)", re.IGNORECASE)
_BAD_TARGET = re.compile(r"[^\x21-\x7e]")
_HEADER_LINES = re.compile(r"(?:[-!#$%&'*+.^_`|~0-9A-Za-z]+: [^\r\n\0]*\r\n)*")


class Origin(NamedTuple):
    is_tls: bool
    host: str
    port: int

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        return self.address.removesuffix(":443" if self.is_tls else ":80")


@functools.lru_cache(maxsize=256)
def _origin(start: str) -> Origin:
    try:
        parts = urlsplit(start)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        host, port = "", None
    if not host or _BAD_TARGET.search(host):
        raise ValueError(f"malformed URL: {start.rpartition('@')[2]!r} has no valid host and port")
    return Origin(parts.scheme == "https", host, port or (443 if parts.scheme == "https" else 80))


def split_url(url: str) -> tuple[Origin, str]:
    if not (match := _URL.match(url)):
        raise ValueError("an endpoint or a redirect must start with http:// or https://")
    return _origin(match[1]), match[2] if match[2].startswith("/") else "/" + match[2]


def basic_credentials(parts: SplitResult) -> str:
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return "Basic " + base64.b64encode(pair.encode()).decode()


class _Route:
    """The way to one origin, and the idle connections on it."""

    def __init__(self, origin: Origin, use_proxy: bool) -> None:
        self.origin = origin
        self.idle: collections.deque[tuple[Socket, float]] = collections.deque(maxlen=_MAX_IDLE)
        self.proxy: Origin | None = None
        self.proxy_header = ""
        self._tls = tls_context() if origin.is_tls else None
        if use_proxy:
            self._find_proxy()

    def _find_proxy(self) -> None:
        from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

        proxies = getproxies_environment()
        proxy = proxies.get("https" if self.origin.is_tls else "http") or proxies.get("all")
        if not proxy or proxy_bypass_environment(self.origin.address, proxies):
            return
        proxy = proxy if "://" in proxy else "http://" + proxy
        if not proxy.lower().startswith("http://"):
            raise ValueError(f"only http:// proxies are supported, not {proxy.partition(':')[0]}://")
        self.proxy = split_url(proxy)[0]
        if (parts := urlsplit(proxy)).username:
            self.proxy_header = f"Proxy-Authorization: {basic_credentials(parts)}\r\n"

    def release(self, connection: Socket) -> None:
        self.idle.append((connection, time.monotonic()))

    def acquire(self, timeout: float) -> Socket:
        with contextlib.suppress(IndexError):
            while True:
                connection, since = self.idle.pop()
                if time.monotonic() - since < _IDLE_SECONDS and connection.is_reusable():
                    connection.timeout = timeout
                    return connection
                connection.close()
        peer = self.proxy or self.origin
        connection = Socket(peer.host, peer.port, timeout)
        try:
            if self._tls:
                if self.proxy:
                    self._tunnel(connection)
                connection.start_tls(self._tls, self.origin.host)
        except BaseException:
            connection.close()
            raise
        return connection

    def _tunnel(self, connection: Socket) -> None:
        address = self.origin.address
        head = f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n{self.proxy_header}\r\n"
        connection.send(memoryview(head.encode()))
        status = Response(connection, "CONNECT", lambda kept: None).status
        if status != 200:
            code = errno.EACCES if status in (403, 407) else errno.ECONNREFUSED
            raise OSError(code, f"the proxy answered HTTP {status} when asked for {address}")


class Transport:
    """Takes no lock, so that a finalizer or a forked child can always use it."""

    def __init__(self, context: Context, *, use_proxy: bool = True) -> None:
        self._context, self._use_proxy = context, use_proxy
        self._routes: dict[Origin, _Route] = {}

    def close(self) -> None:
        self._routes = {}

    def _route(self, origin: Origin) -> _Route:
        if (route := self._routes.get(origin)) is None:
            for oldest in list(self._routes)[:-_MAX_ORIGINS]:
                self._routes.pop(oldest, None)
            route = self._routes.setdefault(origin, _Route(origin, self._use_proxy))
        return route

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: Body = (), timeout: float | None = None
    ) -> Response:
        """Returns once the headers are in. The caller reads the response to its end, or closes it."""
        origin, target = split_url(url)
        route = self._route(origin)
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if (
            _BAD_TARGET.search(target)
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

    def _exchange(self, route: _Route, method: str, parts: Body, timeout: float) -> Response:
        connection = route.acquire(timeout)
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
