"""Sends one HTTP request over the process's connections. It never retries, and follows no redirect.

Only workers send, so there are never more requests in flight, or connections, than workers.
"""

from __future__ import annotations

import _thread
import contextlib
import errno
import sys
import time
from collections.abc import Callable
from typing import IO, NamedTuple

from modfs._model.errors import TransientError, UnreachableError, malformed
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._runtime import forks, pool
from modfs._runtime.curl import Handle, Outcome, codes
from modfs._runtime.routes import Route

_E_SOCKS, _E_TOO_LARGE = 97, 100  # which pycurl does not name
_UNREACHABLE = (
    codes.E_COULDNT_CONNECT,
    codes.E_COULDNT_RESOLVE_HOST,
    codes.E_COULDNT_RESOLVE_PROXY,
    _E_SOCKS,
)
_CUT = (codes.E_PARTIAL_FILE, codes.E_GOT_NOTHING, codes.E_ABORTED_BY_CALLBACK, codes.E_SEND_FAIL_REWIND)
_BROKEN = (codes.E_SEND_ERROR, codes.E_RECV_ERROR, codes.E_OPERATION_TIMEDOUT)
# What libcurl reports as a failure to receive, or to connect, although trying again would not help.
_LASTING = ("hunk", "hex", "eader", "version number", "protocol", "handshake failure", "certificate")


class TooLongError(OSError):
    """The body is longer than the caller allowed."""


class StragglerError(TransientError):
    pass


class Limits(NamedTuple):
    size: int
    timeout: float  # without progress
    least_rate: float = 0.0  # of a body that trickles in


class _Watch:
    __slots__ = ("began", "handle", "limits", "moved_at", "progress", "task", "verdict")

    def __init__(self, handle: Handle, limits: Limits) -> None:
        self.handle, self.limits, self.task = handle, limits, pool.current()
        self.began = self.moved_at = time.monotonic()
        self.progress = 0
        self.verdict: BaseException | None = None

    def judge(self, now: float) -> BaseException | None:
        if (progress := self.handle.progress()) != self.progress:
            self.began = self.began if self.progress else now
            self.progress, self.moved_at = progress, now
        if self.task is not None and self.task.is_cancelled:
            return pool.Cancelled()
        if now - self.moved_at > self.limits.timeout:
            return TimeoutError(errno.ETIMEDOUT, f"the server made no progress for {self.limits.timeout:g} s")
        age = now - self.began
        if age > TUNING.straggler_seconds and 0 < progress < self.limits.least_rate * age:
            return StragglerError(errno.ETIMEDOUT, "the reply is far slower than its peers")
        return None


class _Connections:
    """A monitor thread runs while there are any. It ends stalled transfers and closes idle connections."""

    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        """Forgets the parent's handles. Cleaning one up would end the parent's TLS session."""
        self._lock = _thread.allocate_lock()
        self._idle: list[tuple[Route, Handle, float]] = []  # the longest idle first
        self._busy: dict[Handle, _Watch] = {}
        self._is_monitored = False

    def take(self, route: Route, limits: Limits) -> _Watch:
        surplus = None
        with self._lock:
            idle = self._idle
            at = len(idle) - 1
            while at >= 0 and idle[at][0] != route:  # the one used last is the least likely to be closed
                at -= 1
            if at >= 0:
                handle = idle.pop(at)[1]
            else:
                handle = Handle(route.proxy, route.no_proxy, route.trust, route.certificate)
                if idle and len(idle) + len(self._busy) >= pool.size():
                    surplus = idle.pop(0)[1]
            watch = self._busy[handle] = _Watch(handle, limits)
            if not self._is_monitored:
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    _thread.start_new_thread(self._monitor, ())
                    self._is_monitored = True
        if surplus:
            surplus.close()
        return watch

    def give_back(self, route: Route, handle: Handle, *, is_sound: bool) -> None:
        with self._lock:
            del self._busy[handle]
            if is_sound:
                self._idle.append((route, handle, time.monotonic()))
        if not is_sound:
            handle.close()

    def close_idle(self, is_due: Callable[[Route, float], bool]) -> None:
        with self._lock:
            due = [entry for entry in self._idle if is_due(entry[0], entry[2])]
            self._idle = [entry for entry in self._idle if entry not in due] if due else self._idle
        for _, handle, _ in due:
            handle.close()

    def _monitor(self) -> None:
        while True:
            time.sleep(TUNING.monitor_seconds)
            now = time.monotonic()
            with self._lock:
                for watch in self._busy.values():
                    if verdict := watch.verdict or watch.judge(now):
                        watch.verdict = verdict
                        watch.handle.abort()
                if not self._busy and not self._idle:
                    self._is_monitored = False
                    return
            self.close_idle(lambda _, since: time.monotonic() - since > TUNING.connection_idle_seconds)


_connections = _Connections()
close_idle = _connections.close_idle


def send(
    route: Route,
    method: str,
    url: str,
    lines: list[bytes],
    body: Buffer,
    sink: memoryview | IO[bytes] | None,
    limits: Limits,
) -> tuple[Outcome, OSError | None]:
    """Returns what came, and why it is incomplete if it is."""
    pool.check_cancelled()
    # libcurl raises none of the socket module's events, so whoever audits connections gets this one.
    sys.audit("modfs.request", route.origin.host, route.proxy, route.no_proxy)
    watch, outcome = _connections.take(route, limits), None
    try:
        outcome = watch.handle.perform(method, url, lines, body, sink, limits.size)
        if not outcome.code:
            return outcome, None
        if isinstance(watch.verdict, TimeoutError):  # its idle siblings may be as dead
            close_idle(lambda other, _: other == route)
        if watch.verdict is not None and not isinstance(watch.verdict, OSError):
            raise watch.verdict
        return outcome, watch.verdict or _failure(route, outcome.code, *watch.handle.diagnosis())
    finally:
        _connections.give_back(route, watch.handle, is_sound=outcome is not None and not outcome.code)


def _failure(route: Route, code: int, text: str, number: int, tunnel: int) -> OSError:
    address = route.origin.address
    if tunnel >= 300:
        number = errno.EACCES if tunnel in (403, 407) else errno.ECONNREFUSED
        return OSError(number, f"the proxy answered HTTP {tunnel} when asked for {address}")
    if code in _UNREACHABLE:
        peer = f"the proxy for {address}" if route.proxy and "proxy" in text.lower() else address
        return UnreachableError(
            number or errno.EHOSTUNREACH, f"cannot connect to {peer}: {text.split(': ')[-1]}"
        )
    if code == codes.E_PEER_FAILED_VERIFICATION:
        reason = f"cannot trust {route.origin.host}: {text}; SSL_CERT_FILE names the CAs to trust"
        return OSError(errno.EPROTO, reason)
    if code == codes.E_FILESIZE_EXCEEDED:
        return TooLongError(errno.EPROTO, "the server sent a longer reply than is allowed")
    if code == _E_TOO_LARGE:
        return malformed("too many bytes of headers")
    if code == codes.E_WRITE_ERROR:
        return OSError(errno.ENOSPC, f"there is no room for the server's reply: {text}")
    if code in _CUT:
        return ConnectionResetError(
            errno.ECONNRESET, "the server closed the connection before its reply was whole"
        )
    if code in (*_BROKEN, codes.E_SSL_CONNECT_ERROR) and not any(word in text for word in _LASTING):
        return ConnectionResetError(
            errno.ECONNRESET, f"the server closed the connection, or it broke: {text}"
        )
    return malformed(f"a reply that libcurl refuses: {text or f'error {code}'}")
