"""Sends one HTTP request over the process's connections. It never retries, and follows no redirect.

The loop drives a small transfer itself, so a request that waits holds no thread. A large one goes to a
worker, where libcurl moves it without the GIL and on another core. Either way, a timer on the loop ends a
transfer that makes no progress.
"""

from __future__ import annotations

import asyncio
import errno
import os
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from modfs._model.errors import UnreachableError, malformed
from modfs._model.tuning import TUNING
from modfs._runtime import forks, gates, loop, watching, workers
from modfs._runtime.curl import Diagnosis, Handle, Outcome, Prepared
from modfs._runtime.libcurl import constants as curl
from modfs._runtime.routes import Route

_E_SOCKS, _E_TOO_LARGE = 97, 100  # pycurl has no names for these.
_UNREACHABLE = (curl.E_COULDNT_CONNECT, curl.E_COULDNT_RESOLVE_HOST, curl.E_COULDNT_RESOLVE_PROXY, _E_SOCKS)
# libcurl gives the last two codes when we stop it from repeating a request whose reply was lost.
_CUT = (curl.E_PARTIAL_FILE, curl.E_GOT_NOTHING, curl.E_ABORTED_BY_CALLBACK, curl.E_SEND_FAIL_REWIND)
_BROKEN = (curl.E_SEND_ERROR, curl.E_RECV_ERROR, curl.E_OPERATION_TIMEDOUT)


class TooLongError(OSError):
    """The body is longer than the caller allowed."""


class _Transfer(watching.Transfer):
    __slots__ = ("_handle", "_loop", "_timeout", "_timer", "_unsent", "_watch")

    def __init__(self, handle: Handle, timeout: float, throttle: gates.Throttle) -> None:
        super().__init__(throttle, is_connecting=not handle.is_connected)
        self._handle, self._timeout, self._unsent = handle, timeout, 0
        self._loop, self._watch = loop.get(), watching.current.get()
        self._timer = self._loop.call_later(self._next_look(0), self._look)

    def _next_look(self, age: float) -> float:
        if self._watch is None:
            return self._timeout / 4
        return min(self._timeout / 4, max(self._watch.after - age, TUNING.watch_seconds, age / 8))

    def _look(self) -> None:
        now, progress = time.monotonic(), self._handle.progress()
        if progress > self.progress:
            self.progress, self.moved_at = progress, now
        # libcurl hands a body to the kernel long before a slow link has carried it.
        elif now - self.moved_at > self._timeout / 4 and (unsent := self._handle.unsent()) != self._unsent:
            self._unsent, self.moved_at = unsent, now
        self._timer = self._loop.call_later(self._next_look(now - self.began), self._look)
        if now - self.moved_at >= self._timeout:
            self.abort(TimeoutError(errno.ETIMEDOUT, f"the server made no progress for {self._timeout:g} s"))
        elif self._watch:
            self._watch.inspect(self, now)

    def abort(self, error: OSError) -> None:
        if not self.is_over:
            self.error, self.is_over = error, True
            self._timer.cancel()
            self._handle.abort()
            self._loop.selector.multi.end(self._handle.pointer, curl.E_PARTIAL_FILE)

    async def run(self, request: Prepared) -> int:
        handle, multi, sink = self._handle, self._loop.selector.multi, request.sink
        size = (
            len(request.body)
            if sink is None
            else len(sink)
            if isinstance(sink, memoryview)
            else request.limit
        )
        try:
            handle.prepare(request)
            share = gates.server.get().threads
            if size >= TUNING.large_body_bytes and workers.has_room() and share.has_room():
                return await workers.run(share, handle.perform, stop=handle.abort)
            return await multi.start(handle.pointer, is_connected=not self.is_connecting)
        finally:
            self.is_over = True
            self._timer.cancel()
            multi.end(handle.pointer, curl.E_PARTIAL_FILE)


class _Idle(NamedTuple):
    route: Route
    handle: Handle
    since: float


class _Connections:
    """The process's idle connections."""

    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        """Forgets the parent's handles. Closing one would end the parent's TLS session."""
        self._idle: list[_Idle] = []  # The one that has been idle for longest comes first.
        self._timer: asyncio.TimerHandle | None = None

    def take(self, route: Route) -> Handle:
        # The connection that was used last is the least likely to have been closed by the server.
        for at in range(len(self._idle) - 1, -1, -1):
            if self._idle[at].route == route:
                return self._idle.pop(at).handle
        if self._idle and len(self._idle) + gates.connections.used > gates.connections.size:
            self._idle.pop(0).handle.close()
        return Handle(route.proxy, route.no_proxy, route.trust, route.certificate)

    def give_back(self, route: Route, handle: Handle) -> None:
        self._idle.append(_Idle(route, handle, time.monotonic()))
        self._timer = self._timer or loop.get().call_later(TUNING.connection_idle_seconds, self._expire)

    def close_idle(self, is_due: Callable[[_Idle], bool]) -> None:
        for idle in filter(is_due, self._idle):
            idle.handle.close()
        self._idle = [idle for idle in self._idle if not is_due(idle)]

    def _expire(self) -> None:
        oldest_allowed, self._timer = time.monotonic() - TUNING.connection_idle_seconds, None
        self.close_idle(lambda idle: idle.since <= oldest_allowed)
        if self._idle:
            self._timer = loop.get().call_later(self._idle[0].since - oldest_allowed, self._expire)


_connections = _Connections()


def close_idle(routes: set[Route]) -> None:
    _connections.close_idle(lambda idle: idle.route in routes)


async def send(route: Route, request: Prepared) -> tuple[Outcome, OSError | None]:
    """Runs on the loop. Returns whatever has arrived and, if that is incomplete, the reason."""
    # libcurl raises none of the socket module's audit events, so whoever audits connections gets this one.
    sys.audit("modfs.request", route.origin.host, route.proxy, route.no_proxy)
    throttle, code = gates.server.get().requests, curl.E_PARTIAL_FILE
    if not throttle.try_to_enter():
        queued_at = gates.clock()
        await throttle.enter()
        watching.note_queued(max(0.0, throttle.served_at - queued_at))
    try:
        handle = _connections.take(route)
        try:
            code = await (transfer := _Transfer(handle, request.timeout, throttle)).run(request)
        except asyncio.CancelledError:
            if request.method == "GET":
                gates.server.get().note_abandoned(handle.progress())
            raise
        finally:
            outcome = handle.finish(code)
            diagnosis = handle.diagnosis() if outcome.code else None
            if diagnosis:
                handle.close()
            else:
                _connections.give_back(route, handle)
        if outcome.status:
            throttle.note(outcome.status)
    finally:
        throttle.leave()
    if diagnosis is None:
        return outcome, None
    if isinstance(transfer.error, TimeoutError):  # The idle connections on this route may be dead too.
        close_idle({route})
    return outcome, transfer.error or _failure(route, outcome, diagnosis)


def _failure(route: Route, outcome: Outcome, diagnosis: Diagnosis) -> OSError:
    """Returns the error for a failed transfer.

    libcurl's codes decide whether a retry could help. Its text is only used in the message.
    """
    code, text, address = outcome.code, diagnosis.text, route.origin.address
    if diagnosis.tunnel_status >= 300:
        number = errno.EACCES if diagnosis.tunnel_status in (403, 407) else errno.ECONNREFUSED
        return OSError(number, f"the proxy answered HTTP {diagnosis.tunnel_status} when asked for {address}")
    if code in _UNREACHABLE:
        peer = f"the proxy for {address}" if route.proxy and diagnosis.used_proxy else address
        reason = os.strerror(diagnosis.errno) if diagnosis.errno else text
        return UnreachableError(diagnosis.errno or errno.EHOSTUNREACH, f"cannot connect to {peer}: {reason}")
    if code == curl.E_PEER_FAILED_VERIFICATION:
        reason = f"cannot trust {route.origin.host}: {text}; SSL_CERT_FILE names the CAs to trust"
        return OSError(errno.EPROTO, reason)
    # Under TLS 1.3, a server that rejects our certificate says so only after the handshake.
    is_rejected = (
        code == curl.E_RECV_ERROR and route.origin.is_tls and not (outcome.status or diagnosis.errno)
    )
    if code == curl.E_SSL_CONNECT_ERROR or is_rejected:
        return UnreachableError(errno.EPROTO, f"the TLS connection to {address} failed: {text}")
    if code == curl.E_FILESIZE_EXCEEDED:
        return TooLongError(errno.EPROTO, "the server sent a longer reply than is allowed")
    if code == _E_TOO_LARGE:
        return malformed("too many bytes of headers")
    if code == curl.E_WRITE_ERROR:
        return OSError(errno.ENOSPC, f"there is no room for the server's reply: {text}")
    if code in _CUT:
        reason = "the server closed the connection before its reply was whole"
        return ConnectionResetError(errno.ECONNRESET, reason)
    if code in _BROKEN:
        return ConnectionResetError(
            errno.ECONNRESET, f"the server closed the connection, or it broke: {text}"
        )
    return malformed(f"a reply that libcurl refuses: {text or f'error {code}'}")
