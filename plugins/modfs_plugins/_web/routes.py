"""The way to one origin: its proxy, its idle connections and the pace at which new ones are made."""

from __future__ import annotations

import base64
import collections
import contextlib
import errno
import functools
import queue
import re
import time
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from modfs_plugins._web.response import Response
from modfs_plugins._web.sockets import Socket, tls_context

UNSENDABLE = re.compile(r"[^\x21-\x7e]")
is_url_safe = re.compile(r"[A-Za-z0-9/._~-]*").fullmatch  # ten times as quick as quote

_URL = re.compile(r"(https?://[^/?#]*)([^#]*)", re.IGNORECASE)
_MAX_IDLE, _IDLE_SECONDS, _JUST_USED_SECONDS = 128, 50.0, 0.05
_FIRST_HANDSHAKES, _QUEUE_SECONDS = 8, 1.0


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
    if not host or UNSENDABLE.search(host):
        # Not quoted: with a slash in a password, the "port" is the start of that password.
        raise ValueError("malformed URL: it has no valid host and port; percent-encode any password")
    return Origin(parts.scheme == "https", host, port or (443 if parts.scheme == "https" else 80))


def split_url(url: str) -> tuple[Origin, str]:
    if not (match := _URL.match(url)):
        raise ValueError("an endpoint or a redirect must start with http:// or https://")
    return _origin(match[1]), match[2] if match[2].startswith("/") else "/" + match[2]


def basic_credentials(parts: SplitResult) -> str:
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return "Basic " + base64.b64encode(pair.encode()).decode()


class Route:
    """A handshake can cost more CPU than many requests, so only as many run at once as keep a core busy.
    The other requests take whichever comes first, a turn or a connection that has become free.
    """

    def __init__(self, origin: Origin, use_proxy: bool) -> None:
        self.origin = origin
        self.idle: collections.deque[tuple[Socket, float]] = collections.deque(maxlen=_MAX_IDLE)
        self.proxy: Origin | None = None
        self.proxy_header = ""
        self._tls = tls_context() if origin.is_tls else None
        self._handshakes, self._max_handshakes = 0, _FIRST_HANDSHAKES
        self._quickest = float("inf")
        self._waiting: collections.deque[queue.SimpleQueue[Socket | None]] = collections.deque()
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

    def _hand_over(self, connection: Socket | None) -> bool:
        """Wakes whoever has waited longest, as a reader needs its earliest request first."""
        try:
            self._waiting.popleft().put(connection)
        except IndexError:
            return False
        return True

    def release(self, connection: Socket) -> None:
        if not (self._waiting and self._hand_over(connection)):
            self.idle.append((connection, time.monotonic()))

    def _take_idle(self, is_repeatable: bool) -> Socket | None:
        while self.idle:
            try:
                connection, since = self.idle.pop()
            except IndexError:
                break
            idle = time.monotonic() - since
            # A write on a dead connection would be left in doubt, so only a read may skip the check.
            if (is_repeatable and idle < _JUST_USED_SECONDS) or (
                idle < _IDLE_SECONDS and connection.is_reusable()
            ):
                return connection
            connection.close()
        return None

    def _wait(self) -> Socket | None:
        """Returns a connection, or None for a turn. The time limit is for handshakes that have stalled."""
        signal: queue.SimpleQueue[Socket | None] = queue.SimpleQueue()
        self._waiting.append(signal)
        try:
            if self._handshakes >= self._max_handshakes:
                return signal.get(timeout=_QUEUE_SECONDS)
        except queue.Empty:
            pass
        finally:
            with contextlib.suppress(ValueError):
                self._waiting.remove(signal)
        return None

    def acquire(self, timeout: float, is_repeatable: bool) -> Socket:
        connection = self._take_idle(is_repeatable)
        if connection is None and self._tls and self._handshakes >= self._max_handshakes:
            connection = self._wait()
        if connection is None:
            began, cpu = time.monotonic(), time.thread_time()
            self._handshakes += 1
            try:
                connection = self._connect(timeout)
                if (seconds := time.monotonic() - began) < self._quickest:
                    self._quickest = seconds
                    self._max_handshakes = max(2, round(seconds / max(time.thread_time() - cpu, 1e-4)))
            finally:
                self._handshakes -= 1
                for _ in range(self._max_handshakes - self._handshakes):
                    if not self._hand_over(None):
                        break
        connection.timeout = timeout
        return connection

    def _connect(self, timeout: float) -> Socket:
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
