"""A non-blocking connection whose every wait has a timeout, with or without TLS."""

from __future__ import annotations

import errno
import functools
import os
import select
import socket
import ssl
import threading
import weakref
from typing import Any

from modfs.plugin import TransientError

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
_RECORD, _INBOX, _SEND_BURST = 16 << 10, 48 << 10, 256 << 10

# Python gives up the GIL for every 16 KiB TLS record, and threads that all do so spend more time
# passing it around than decrypting. So they take turns, each draining what has arrived. Handshakes take
# turns of their own, and so do short messages, lest a request queue behind the bulk. No call made during
# a turn waits for the network, and holding all turns across a fork keeps OpenSSL's locks free in the child.
_tls_turn, _handshake_turn, _short_turn = threading.RLock(), threading.RLock(), threading.RLock()
_open_sockets: weakref.WeakSet[Socket] = weakref.WeakSet()

for _turn in (_tls_turn, _handshake_turn, _short_turn):
    _reset = _turn._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_reset)


def _close_inherited() -> None:
    for connection in list(_open_sockets):
        connection.close()  # closes the child's descriptor, and sends nothing


os.register_at_fork(after_in_child=_close_inherited)


def tls_context() -> ssl.SSLContext:
    """Trusts the bundles that the environment names, or else the system's and certifi's."""
    bundles = tuple(sorted({path for name in _CA_VARIABLES if (path := os.environ.get(name))}))
    with _handshake_turn:
        return _tls_context(bundles, os.environ.get("SSL_CERT_DIR") or None)


@functools.lru_cache(maxsize=8)
def _tls_context(bundles: tuple[str, ...], folder: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not bundles and not folder:
        import certifi

        context.load_default_certs()
        bundles = (certifi.where(),)
    for bundle in bundles:
        try:
            context.load_verify_locations(bundle)
        except OSError as error:
            raise ValueError(f"cannot load the CA bundle {bundle!r}: {error}") from None
    if folder:
        context.load_verify_locations(capath=folder)
    return context


class Socket:
    def __init__(self, host: str, port: int, timeout: float) -> None:
        self.timeout, self._peer = timeout, f"{host}:{port}"
        self._tls: ssl.SSLSocket | None = None
        try:
            self._socket = socket.create_connection((host, port), timeout)
        except OSError as error:
            code = errno.ETIMEDOUT if isinstance(error, TimeoutError) else error.errno
            code = errno.EHOSTUNREACH if isinstance(error, socket.gaierror) else code
            raise TransientError(code, f"cannot connect to {self._peer}: {error.strerror or error}") from None
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # so that a slow upload's progress stays visible
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 4 * _SEND_BURST)
        self.descriptor = self._socket.fileno()
        self._poller, self._awaited = select.poll(), select.POLLIN
        self.inbox = memoryview(bytearray(_INBOX))  # scratch space for whoever holds the connection
        _open_sockets.add(self)

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self.close()

    def close(self) -> None:
        self._socket.close()

    def _wait(self, event: int) -> None:
        self._poller.register(self.descriptor, event)
        if not self._poller.poll(self.timeout * 1000):
            raise TimeoutError(errno.ETIMEDOUT, f"{self._peer} made no progress for {self.timeout:g} s")

    def is_reusable(self) -> bool:
        """An idle connection has nothing to say, unless the server has hung up, or sent TLS tickets."""
        if self._socket.fileno() < 0:
            return False
        self._poller.register(self.descriptor, select.POLLIN)
        if not self._poller.poll(0):
            return True
        try:
            if self._tls:
                with _short_turn:
                    self._tls.read(1)
        except OSError as error:
            return isinstance(error, ssl.SSLWantReadError)
        return False

    def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        with _handshake_turn:
            tls = context.wrap_socket(self._socket, server_hostname=host, do_handshake_on_connect=False)
            self._socket = self._tls = tls
        while True:
            try:
                with _handshake_turn:
                    return tls.do_handshake()
            except ssl.SSLWantReadError:
                self._wait(select.POLLIN)
            except ssl.SSLWantWriteError:
                self._wait(select.POLLOUT)
            except ssl.SSLCertVerificationError as error:
                reason = f"cannot trust {host}: {error.verify_message}; SSL_CERT_FILE names the CAs to trust"
                raise OSError(errno.EPROTO, reason) from None
            except (ssl.SSLEOFError, ssl.SSLSyscallError) as error:
                raise self._broken(error) from None
            except ssl.SSLError as error:
                raise OSError(errno.EPROTO, f"TLS with {self._peer} failed: {error.reason}") from None

    def _broken(self, error: OSError) -> OSError:
        return ConnectionResetError(errno.ECONNRESET, f"the connection to {self._peer} broke: {error}")

    def send(self, data: memoryview) -> None:
        sent = 0
        while sent < len(data):
            try:
                if self._tls is None:
                    sent += self._socket.send(data[sent:])
                    continue
                with _short_turn if len(data) <= _RECORD else _tls_turn:
                    stop = min(len(data), sent + _SEND_BURST)
                    while sent < stop:
                        sent += self._tls.write(data[sent:])
            except (BlockingIOError, ssl.SSLWantWriteError):
                self._wait(select.POLLOUT)
            except ssl.SSLWantReadError:
                self._wait(select.POLLIN)
            except OSError as error:
                raise self._broken(error) from None

    def receive_into(self, target: memoryview, *, is_due: bool = True) -> int:
        """Takes what has arrived, waiting for at least a byte. Returns 0 once the peer has closed."""
        if not is_due:
            self._wait(select.POLLIN)
        while (count := self.take_into(target)) is None:
            self._wait(self._awaited)
        return count

    def take_into(self, target: memoryview) -> int | None:
        """Never waits. Returns None if nothing has arrived."""
        got = 0
        if self._socket.fileno() < 0:  # as after a fork
            raise self._broken(OSError("it was closed"))
        try:
            if self._tls is None:
                return self._socket.recv_into(target)
            # Past the wrapper in Python, which costs a fifth as much as a record does.
            read: Any = getattr(self._tls, "_sslobj", self._tls).read
            size = len(target)
            with _tls_turn:
                while got < size and (count := read(size - got, target[got:])):
                    got += count
            return got
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            self._awaited = select.POLLOUT if isinstance(error, ssl.SSLWantWriteError) else select.POLLIN
            return got or None
        except OSError as error:
            if got:
                return got
            raise self._broken(error) from None
