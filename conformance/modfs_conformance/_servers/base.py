"""An HTTP server that logs its requests and injects latency and faults.

A subclass implements ``handle``, which turns a Request into a Reply. A fault is a function that is given the
request and ``handle``, so it can change the request, change the reply, or answer without calling ``handle``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes = b""
    connection: int = 0  # This is the client's port, which tells its connections apart.
    # In the log, these two record the reply's status and how many bytes of its body were sent.
    status: int = 0
    sent: int = 0

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))


@dataclass
class Reply:
    """The response to send. With status 0, the server closes the connection and sends nothing.

    If ``pieces`` is set, those are sent in place of the body, and the connection then closes.
    """

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | memoryview = b""
    pieces: Iterable[bytes | memoryview] | None = None
    has_length: bool = True


Handle = Callable[[Request], Reply]
Fault = Callable[[Request, Handle], Reply]


@dataclass
class _Rule:
    fault: Fault
    when: Callable[[Request], object]
    left: float


class LoopbackServer:
    def __init__(self, *, latency: float = 0.0, tls: ssl.SSLContext | None = None) -> None:
        self.latency = latency
        self.log: list[Request] = []
        self.lock = threading.RLock()
        self.stopping = threading.Event()
        self._rules: list[_Rule] = []
        self._server = _Server(self, tls)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self._server.connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle(self, request: Request) -> Reply:
        raise NotImplementedError

    # The default ``when``, bool, matches every request, because a Request is always truthy.
    def inject(self, *faults: Fault, when: Callable[[Request], object] = bool, times: float = 1) -> None:
        """Each fault in turn takes over the next ``times`` requests for which ``when`` holds."""
        with self.lock:
            self._rules += [_Rule(fault, when, times) for fault in faults]

    def heal(self) -> int:
        """Removes the faults, and returns how many had not been used up."""
        with self.lock:
            rules, self._rules = self._rules, []
        return sum(rule.left > 0 for rule in rules)

    def serve(self, request: Request) -> tuple[Reply, Request]:
        record = dataclasses.replace(request, body=request.body if len(request.body) < 4096 else b"")
        with self.lock:
            self.log.append(record)
            rule = next((rule for rule in self._rules if rule.left > 0 and rule.when(request)), None)
            if rule:
                rule.left -= 1
        if self.latency:
            self.stopping.wait(self.latency)
        reply = rule.fault(request, self.handle) if rule else self.handle(request)
        record.status = reply.status
        return reply, record


def byte_range(header: str | None, size: int) -> range | None:
    """Returns None for no range, and an empty range for one that cannot be satisfied."""
    if not (match := re.fullmatch(r"bytes=(\d*)-(\d*)", header or "")):
        return None
    if not match[1]:
        return range(max(0, size - int(match[2])), size)
    return range(int(match[1]), min(size, int(match[2]) + 1) if match[2] else size)


def ranged_reply(request: Request, data: bytes, headers: dict[str, str]) -> Reply:
    wanted = byte_range(request.headers.get("range"), len(data))
    if wanted is None:
        return Reply(200, headers, data)
    if not wanted:
        return Reply(416)
    headers = {**headers, "Content-Range": f"bytes {wanted.start}-{wanted.stop - 1}/{len(data)}"}
    return Reply(206, headers, memoryview(data)[wanted.start : wanted.stop])


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, owner: LoopbackServer, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.owner = owner
        self.connections: set[socket.socket] = set()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def log_message(self, *args: Any) -> None:
        pass

    def _serve(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        # self.path cannot be used, because http.server collapses its leading slashes.
        target = self.requestline.split(" ")[1]
        request = Request(self.command, target, headers, self.rfile.read(length), self.client_address[1])
        self.close_connection = True
        if len(request.body) < length:
            return
        reply, record = self.server.owner.serve(request)
        if not reply.status:
            return
        self.send_response_only(reply.status)
        framing = (
            {"Content-Length": str(len(reply.body))} if reply.has_length else {"Transfer-Encoding": "chunked"}
        )
        # The names are put in one case, so that a header of the reply overrides the framing header.
        sent_headers = {name.title(): text for name, text in (*framing.items(), *reply.headers.items())}
        for name, value in sent_headers.items():
            self.send_header(name, value)
        self.end_headers()
        pieces: Iterable[bytes | memoryview] = ()
        if self.command != "HEAD":
            pieces = [reply.body] if reply.pieces is None else reply.pieces
        for piece in pieces:
            record.sent += len(piece)
            if piece:
                self.wfile.write(piece if reply.has_length else b"%x\r\n%b\r\n" % (len(piece), bytes(piece)))
        if reply.pieces is None:
            self.close_connection = False
            if not reply.has_length:
                self.wfile.write(b"0\r\n\r\n")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = _serve
