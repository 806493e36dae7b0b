"""One libcurl handle with its one connection, called through ctypes. This module owns every pointer.

pycurl's own API calls back into Python for each piece of a body, and each such call has to wait for the GIL.
Here we give libcurl no such callback. It then reads and writes C streams, and we open those streams on our
own memory. So a whole transfer needs no GIL.

Python is called back only when a connection opens or closes. From those callbacks we know the socket, and the
loop can end a transfer that runs on a worker by shutting that socket down.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import os
import socket
import sys
import termios
from ctypes import byref, c_char_p, c_int, c_int64, c_long, c_size_t, c_ssize_t, c_uint, c_void_p
from typing import IO, Any, NamedTuple

from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._runtime import threads
from modfs._runtime.libcurl import UNBUFFERED, blocking, libc, openssl, quick
from modfs._runtime.libcurl import constants as curl
from modfs._runtime.memory import address

# pycurl does not export these constants. libcurl's ABI fixes their numbers.
_ERRORBUFFER, _SSL_CTX_FUNCTION, _SSL_CTX_DATA = 10010, 20108, 10109
_SOCKOPTDATA, _CLOSESOCKETDATA, _USED_PROXY, _BLOB_COPY = 10149, 10209, 0x200000 + 66, 1
_PREREQFUNCTION, _PREREQDATA, _QUICK_EXIT = 20312, 10313, 322
# libcurl silently repeats a request whose reused connection has died, so a write could happen twice. But it
# first calls the PREREQFUNCTION, and goes on only if that returns 0. Ours is C's fgetc, on a stream that
# holds one zero byte and is rewound for each request. A function in Python would have to wait for the GIL.
_ONE_ZERO = b"\0"
# This OpenSSL flag lets a chain end at any trusted certificate, even one that is not a root.
_X509_PARTIAL_CHAIN = 0x80000


class Trust(NamedTuple):
    """Where the certificates of the trusted authorities are."""

    bundles: tuple[str, ...]
    folders: tuple[str, ...]


class Prepared(NamedTuple):
    method: str
    url: str
    lines: list[bytes]
    body: Buffer
    sink: memoryview | IO[bytes] | None  # The reply's body goes here, if this is set.
    limit: int  # The transfer fails if that body has more bytes.
    timeout: float  # It may go this many seconds without progress.


class Outcome(NamedTuple):
    code: int  # This is libcurl's error code, which is 0 for success.
    status: int  # This is the HTTP status, or 0 if no reply began.
    headers: dict[str, str]
    head: bytes  # These are the final reply's headers, as they came.
    body: bytes  # It is empty if the body went to the caller's sink.
    size: int
    waited: float  # These are the seconds from sending the request to the reply.


class Diagnosis(NamedTuple):
    text: str
    errno: int
    used_proxy: bool
    tunnel_status: int


@functools.cache
def _certificates(trust: Trust, process: int) -> int:
    """Parses the authorities once for all connections, since that takes longer than a handshake.

    ``process`` serves only as a part of the cache's key. It makes a forked child parse them again, because a
    thread of its parent may have held the lock of OpenSSL's certificate store.
    """
    store: int = openssl.X509_STORE_new()
    openssl.X509_STORE_set_flags(store, _X509_PARTIAL_CHAIN)
    for bundle in trust.bundles:
        if not openssl.X509_STORE_load_locations(store, os.fsencode(bundle), None):
            openssl.ERR_clear_error()
            raise ValueError(f"cannot load the CA bundle {bundle!r}")
    for folder in trust.folders:
        openssl.X509_STORE_load_locations(store, None, os.fsencode(folder))
    return store


# libcurl holds pointers into each handle's buffers, so a handle stays here until it has been closed. A forked
# child never closes the handles that it inherits, since that would end its parent's TLS sessions.
_open_handles: dict[int, Handle] = {}


@ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)  # type: ignore[untyped-decorator]
def _before_handshake(pointer: int, context: int, store: int) -> int:
    openssl.SSL_CTX_set1_cert_store(context, store)
    return 0


@ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_int)  # type: ignore[untyped-decorator]
def _before_connecting(handle_id: int, descriptor: int, purpose: int) -> int:
    # libcurl goes on if this returns 0, and abandons the connection if it returns 1.
    return int(not _open_handles[handle_id].accept_socket(descriptor))


@ctypes.CFUNCTYPE(c_int, c_void_p, c_int)  # type: ignore[untyped-decorator]
def _close_socket(handle_id: int, descriptor: int) -> int:
    # libcurl may take a moment to end a TLS session, and the handle can be gone by then.
    handle = _open_handles.get(handle_id)
    return handle.close_socket(descriptor) if handle else int(libc.close(descriptor))


class _Blob(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("len", c_size_t), ("flags", c_uint))


class _GrowingStream:
    """A C stream that writes into memory of its own."""

    def __init__(self) -> None:
        self._start, self._size = ctypes.POINTER(ctypes.c_char)(), c_size_t()
        self.stream = c_void_p(libc.open_memstream(byref(self._start), byref(self._size)))
        if not self.stream.value:
            raise MemoryError

    def take(self) -> bytes:
        """Returns what has been written, and starts afresh."""
        libc.fflush(self.stream)
        data: bytes = self._start[: self._size.value]  # type: ignore[assignment]
        libc.rewind(self.stream)
        return data

    def close(self) -> None:
        libc.fclose(self.stream)
        libc.free(self._start)


class Handle:
    """Only the loop uses a handle, except that a worker may run ``perform``."""

    def __init__(
        self, proxy: str, no_proxy: str, trust: Trust | None, certificate: tuple[bytes, bytes] | None
    ) -> None:
        store = None if trust is None else _certificates(trust, os.getpid())
        # This keeps the loop from using a socket that a worker's callback is closing.
        self._lock = threads.new_lock()
        self._sockets: set[int] = set()  # There may be two while libcurl tries both IPv6 and IPv4.
        # libcurl requires an error buffer of CURL_ERROR_SIZE bytes, which is 256.
        self._message = ctypes.create_string_buffer(256)
        self._number = (c_int64 * 1)()
        self._head, self._body = _GrowingStream(), _GrowingStream()
        self._permit = c_void_p(libc.fmemopen(_ONE_ZERO, 1, b"r"))
        # These belong to the current request.
        self._streams: list[int] = []
        self._lines, self._target = None, self._body.stream
        # The options of the last request stay set, and most need no change for the next.
        self._kind: tuple[str, bool, int] | None = None
        self.is_aborted = False
        # A connection that is kept in a "share" of its own stays with the handle, whoever drives it.
        self.pointer, self._share = quick.curl_easy_init(), quick.curl_share_init()
        if not (self.pointer and self._share and self._permit.value):
            raise MemoryError
        _open_handles[id(self)] = self
        for kind in (curl.LOCK_DATA_CONNECT, curl.LOCK_DATA_SSL_SESSION):
            quick.curl_share_setopt(self._share, curl.SH_SHARE, c_int(kind))
        options = {
            curl.SHARE: c_void_p(self._share),
            curl.WRITEHEADER: self._head.stream,
            curl.NOSIGNAL: c_long(1),
            _QUICK_EXIT: c_long(1),  # Without this, an abort would wait for a slow lookup of the name.
            curl.HTTP_VERSION: c_long(curl.CURL_HTTP_VERSION_1_1),
            curl.PROTOCOLS: c_long(curl.PROTO_HTTP | curl.PROTO_HTTPS),
            curl.PATH_AS_IS: c_long(1),
            curl.HTTP_CONTENT_DECODING: c_long(0),
            curl.TCP_KEEPALIVE: c_long(1),
            curl.BUFFERSIZE: c_long(TUNING.socket_buffer_bytes),
            curl.USERAGENT: b"modfs",
            curl.PROXY: proxy.encode(),
            curl.NOPROXY: no_proxy.encode(),
            curl.SOCKOPTFUNCTION: _before_connecting,
            curl.CLOSESOCKETFUNCTION: _close_socket,
            _PREREQFUNCTION: libc.fgetc,
            _PREREQDATA: self._permit,
            _SOCKOPTDATA: c_void_p(id(self)),
            _CLOSESOCKETDATA: c_void_p(id(self)),
            _ERRORBUFFER: self._message,
        }
        if store is not None:
            # With no CA location at all, libcurl would load the system's bundle for each connection. So it
            # gets a dummy folder, and ``_before_handshake`` supplies the real certificates.
            options |= dict.fromkeys((curl.CAINFO, curl.PROXY_CAINFO))
            options |= dict.fromkeys((curl.CAPATH, curl.PROXY_CAPATH), os.devnull.encode())
            options |= {_SSL_CTX_FUNCTION: _before_handshake, _SSL_CTX_DATA: c_void_p(store)}
        for option, pem in zip((curl.SSLCERT_BLOB, curl.SSLKEY_BLOB), certificate or (), strict=False):
            options[option] = byref(_Blob(pem, len(pem), _BLOB_COPY))
        try:
            self._set(options)
        except ValueError:
            self.close()
            raise

    def _set(self, options: dict[int, Any]) -> None:
        for option, value in options.items():
            if code := quick.curl_easy_setopt(self.pointer, option, value):
                raise ValueError(f"{curl.version} refuses its option {option}, with error {code}")

    def _get(self, what: int) -> int:
        self._number[0] = 0  # Where a long has 32 bits, libcurl writes only the lower half.
        quick.curl_easy_getinfo(self.pointer, what, self._number)
        return self._number[0]

    @property
    def is_connected(self) -> bool:
        return bool(self._sockets)

    def accept_socket(self, descriptor: int) -> bool:
        with self._lock:
            self._sockets.add(descriptor)
            return not self.is_aborted

    def close_socket(self, descriptor: int) -> int:
        with self._lock:
            self._sockets.discard(descriptor)
            return int(libc.close(descriptor))

    def _as_sink(self, stream: int | None) -> c_void_p:
        if not stream:
            raise MemoryError
        self._streams.append(stream)
        # A buffer would cost a copy, and a forked child would flush it at its exit.
        libc.setvbuf(stream, None, UNBUFFERED, 0)
        return c_void_p(stream)

    def _stream_into(self, sink: memoryview | IO[bytes]) -> c_void_p:
        if isinstance(sink, memoryview):  # In mode "w", the stream would put a NUL in the last byte.
            return self._as_sink(libc.fmemopen(address(sink), len(sink), b"r+"))
        return self._as_sink(libc.fdopen(os.dup(sink.fileno()), b"w"))

    def prepare(self, request: Prepared) -> None:
        """The caller must call ``finish``, even after an error, and keep the request alive until then."""
        method, url, lines, body, sink, limit, timeout = request
        self._target = self._body.stream if sink is None else self._stream_into(sink)
        for line in lines:
            self._lines = quick.curl_slist_append(self._lines, line)
        libc.rewind(self._permit)
        options = {
            curl.URL: url.encode(),
            curl.HTTPHEADER: c_void_p(self._lines),
            curl.WRITEDATA: self._target,
        }
        has_body = method != "HEAD" and (method != "GET" or len(body) > 0)
        if self._kind != (method, has_body, limit):
            self._kind = (method, has_body, limit)
            # HTTPGET clears the NOBODY or UPLOAD of the last request.
            options |= {curl.HTTPGET: c_long(1), curl.CUSTOMREQUEST: method.encode()}
            options[curl.MAXFILESIZE_LARGE] = c_int64(0 if method == "HEAD" else limit)
            if has_body or method == "HEAD":
                options[curl.UPLOAD if has_body else curl.NOBODY] = c_long(1)
        if has_body:
            options[curl.INFILESIZE_LARGE] = c_int64(len(body))
            options[curl.UPLOAD_BUFFERSIZE] = c_long(min(len(body), TUNING.socket_buffer_bytes))
            source = body or _ONE_ZERO  # fmemopen may refuse a size of 0.
            start = source if isinstance(source, bytes) else _start_of(memoryview(source))
            if not (stream := libc.fmemopen(start, len(source), b"r")):
                raise MemoryError
            self._streams.append(stream)
            options[curl.READDATA] = c_void_p(stream)
        # While a worker resolves a name, ``abort`` has no socket to shut down. So libcurl needs a timeout of
        # its own, which is a second longer than ours.
        if not self._sockets:
            options[curl.CONNECTTIMEOUT_MS] = c_long(int(timeout * 1000) + 1000)
        self._set(options)

    def perform(self) -> int:
        """Runs the whole transfer on this thread, and returns libcurl's code."""
        return int(blocking.curl_easy_perform(self.pointer))

    def finish(self, code: int) -> Outcome:
        size = libc.ftell(self._target)
        received = self._body.take() if self._target is self._body.stream else b""
        while self._streams:
            libc.fclose(self._streams.pop())
        quick.curl_slist_free_all(self._lines)
        self._lines = None
        if len(received) > TUNING.idle_buffer_bytes:
            self._body.close()
            self._body = _GrowingStream()
        self._target = self._body.stream
        if self.is_aborted:  # To libcurl, a shutdown looks like the proper end of a body that has no length.
            code = code or curl.E_PARTIAL_FILE
        # A short body takes no time to carry, so a delay before it is as much latency as one before its head.
        until = curl.STARTTRANSFER_TIME_T if size > TUNING.reader_buffer_bytes else curl.TOTAL_TIME_T
        waited = (self._get(until) - self._get(curl.PRETRANSFER_TIME_T)) / 1e6
        head = _final_head(self._head.take())
        return Outcome(code, self._get(curl.RESPONSE_CODE), _fields(head), head, received, size, waited)

    def progress(self) -> int:
        """Counts the bytes of body that have been sent or received.

        This is safe while libcurl is using the streams, because the C library locks each stream.
        """
        return sum(map(libc.ftell, self._streams)) + int(libc.ftell(self._body.stream))

    def unsent(self) -> int:
        """Counts the bytes that the kernel holds for the server, which has yet to acknowledge them."""
        total = 0
        with self._lock, contextlib.suppress(OSError):
            for descriptor in self._sockets:
                total += int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return total

    def abort(self) -> None:
        """Makes ``perform`` fail now. The handle is then of no more use."""
        with self._lock:
            self.is_aborted = True
            for descriptor in self._sockets:
                libc.shutdown(descriptor, int(socket.SHUT_RDWR))

    def diagnosis(self) -> Diagnosis:
        text = self._message.value.decode(errors="replace").strip()
        return Diagnosis(
            text, self._get(curl.OS_ERRNO), bool(self._get(_USED_PROXY)), self._get(curl.HTTP_CONNECTCODE)
        )

    def close(self) -> None:
        quick.curl_easy_cleanup(self.pointer)
        quick.curl_share_cleanup(self._share)
        del _open_handles[id(self)]
        libc.fclose(self._permit)
        self._head.close()
        self._body.close()


def _final_head(heads: bytes) -> bytes:
    """Picks out the final reply's headers, without a proxy's reply, interim replies or trailers."""
    heads = heads.replace(b"\r", b"")
    return heads[heads.rfind(b"\n\nHTTP/") + 1 :].lstrip().partition(b"\n\n")[0]


def _fields(head: bytes) -> dict[str, str]:
    lines = [line.partition(":") for line in head.decode("latin-1").split("\n")[1:]]
    fields = {name.lower(): value.strip() for name, _, value in lines}
    if len(fields) < len(lines):
        fields = {}
        for name, _, value in lines:
            if (earlier := fields.setdefault(name.lower(), value.strip())) != value.strip():
                fields[name.lower()] = f"{earlier},{value.strip()}"
    return fields


class _PyBuffer(ctypes.Structure):
    """Python's Py_buffer, whose layout is a part of the stable ABI."""

    _fields_ = (
        ("buf", c_void_p), ("obj", c_void_p), ("len", c_ssize_t), ("itemsize", c_ssize_t),
        ("readonly", c_int), ("ndim", c_int), ("format", c_char_p), ("shape", c_void_p),
        ("strides", c_void_p), ("suboffsets", c_void_p), ("internal", c_void_p),
    )  # fmt: skip


def _start_of(view: memoryview) -> int:
    """Returns the address of a view's first byte, which stays valid for as long as the view is alive.

    Unlike ``memory.address``, this also works on a read-only view, which ctypes refuses.
    """
    found = _PyBuffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), byref(found), 0)
    start: int = found.buf
    ctypes.pythonapi.PyBuffer_Release(byref(found))
    return start
