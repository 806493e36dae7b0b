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
import weakref
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from modfs.plugin import Context
from modfs_plugins._web.response import Response
from modfs_plugins._web.sockets import Socket, tls_context

UNSENDABLE = re.compile(r"[^\x21-\x7e]")
is_url_safe = re.compile(r"[A-Za-z0-9/._~-]*").fullmatch  # ten times as quick as quote

_URL = re.compile(r"(https?://[^/?#]*)([^#]*)", re.IGNORECASE)
_MAX_IDLE, _IDLE_SECONDS, _JUST_USED_SECONDS = 128, 50.0, 0.05
_FIRST_HANDSHAKES, _QUEUE_SECONDS = 8, 1.0
_CROWDED = 2  # times the quickest handshake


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
    """A TLS handshake can cost more CPU than many requests, so only as many run at once as keep a core busy.
    They run in the background, and requests take turns for whichever connection is free first.
    """

    def __init__(self, origin: Origin, context: Context, use_proxy: bool) -> None:
        self.origin, self.authority, self._context = origin, origin.authority, context
        self.idle: collections.deque[tuple[Socket, float]] = collections.deque(maxlen=_MAX_IDLE)
        self.proxy: Origin | None = None
        self.proxy_header = ""
        self._tls = tls_context() if origin.is_tls else None
        self._connections: weakref.WeakSet[Socket] = weakref.WeakSet()
        self._makers: list[None] = []  # one for each task that makes connections; a list needs no lock
        self._max_makers = self._pace = _FIRST_HANDSHAKES
        self._quickest, self._is_failing = float("inf"), False
        self._waiting: collections.deque[queue.SimpleQueue[Socket | None]] = collections.deque()
        self._warmed_at, self._warmed_to, self._spares_due = -_IDLE_SECONDS, 0, 0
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

    def take_idle(self, timeout: float, is_repeatable: bool) -> Socket | None:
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
                connection.timeout = timeout
                return connection
            connection.close()
        return None

    def acquire(self, timeout: float, is_repeatable: bool) -> Socket:
        connection = self.take_idle(timeout, is_repeatable)
        if connection is None and self._tls and not (self._connections or self._makers):
            self._makers.append(None)  # nothing else could come sooner
            connection = self._make(timeout, is_spare=False)
        elif connection is None and self._tls:
            connection = self._wait(min(timeout, max(_QUEUE_SECONDS, 3 * self._quickest)))
        connection = connection or self._connect(timeout)
        connection.timeout = timeout
        return connection

    def _wait(self, seconds: float) -> Socket | None:
        """Returns None if handshakes fail or stall. The caller then tries one itself, and meets the error."""
        signal: queue.SimpleQueue[Socket | None] = queue.SimpleQueue()
        self._waiting.append(signal)
        try:
            self._start_makers()
            return signal.get(timeout=seconds)
        except queue.Empty:
            return None
        finally:
            with contextlib.suppress(ValueError):
                self._waiting.remove(signal)

    def warm_up(self, wanted: int) -> None:
        """Makes TLS connections ahead of need. It does not replace those that a server keeps dropping."""
        now = time.monotonic()
        is_stale = now - self._warmed_at > _IDLE_SECONDS
        if self._tls and (wanted > self._warmed_to or is_stale):
            self._warmed_at, self._warmed_to = now, wanted
            self._spares_due = max(self._spares_due, min(wanted, _MAX_IDLE) - len(self._connections))
            self._start_makers()

    def promise_more(self) -> bool:
        """Has more connections made, and says whether they can be expected."""
        if not self._tls or self._is_failing:
            return False
        self._spares_due, self._warmed_to = max(self._spares_due, 1), 0  # the core will say how many
        self._start_makers()
        return True

    def _makers_needed(self) -> int:
        return min(self._max_makers, max(len(self._waiting), self._spares_due))

    def _start_makers(self) -> None:
        while len(self._makers) < self._makers_needed():
            self._makers.append(None)
            self._context.submit(functools.partial(self._make, self._context.timeout, is_spare=True))

    def _make(self, timeout: float, *, is_spare: bool) -> Socket:
        began, cpu = time.monotonic(), time.thread_time()
        try:
            connection = self._connect(timeout)
            self._set_pace(time.monotonic() - began, time.thread_time() - cpu)
            self._spares_due = max(0, self._spares_due - 1)
            if is_spare:
                self.release(connection)
            return connection
        except Exception:
            self._spares_due, self._is_failing = 0, True
            while self._hand_over(None):
                pass
            raise
        finally:
            self._makers.pop()
            self._start_makers()

    def _set_pace(self, seconds: float, cpu_seconds: float) -> None:
        if seconds < self._quickest:
            self._quickest, self._pace = seconds, max(2, round(seconds / max(cpu_seconds, 1e-4)))
        # A slow handshake shows that the CPU or the link is full, and then more connections help little.
        self._max_makers = self._pace if seconds < _CROWDED * self._quickest else self._pace // 2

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
        self._connections.add(connection)
        self._is_failing = False
        return connection

    def _tunnel(self, connection: Socket) -> None:
        address = self.origin.address
        head = f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n{self.proxy_header}\r\n"
        connection.send(memoryview(head.encode()))
        status = Response(connection, "CONNECT", lambda kept: None).wait_for_head().status
        if status != 200:
            code = errno.EACCES if status in (403, 407) else errno.ECONNREFUSED
            raise OSError(code, f"the proxy answered HTTP {status} when asked for {address}")
