"""libcurl from pycurl's wheel, called through ctypes. This module owns every pointer.

pycurl's own API calls back into Python for each piece of a body. Here libcurl reads and writes C streams
over our memory, so a whole transfer needs the GIL only to return. The short calls keep the GIL, because
getting it back from a busy thread takes 5 ms.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
from ctypes import c_char_p, c_int, c_int64, c_long, c_size_t, c_uint, c_uint64, c_void_p
from typing import IO, Any, NamedTuple

from modfs._model.errors import PluginError
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._runtime.memory import address


def _declare(library: ctypes.CDLL, **signatures: tuple[Any, ...]) -> None:
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments


def _load() -> tuple[Any, Any]:
    package = importlib.util.find_spec("pycurl")
    folders = list((package and package.submodule_search_locations) or ())
    spec = importlib.machinery.PathFinder.find_spec("_pycurl", folders)
    try:
        if spec is None:
            raise OSError("it is missing or too old")
        quick, slow = ctypes.PyDLL(spec.origin), ctypes.CDLL(spec.origin)
        _declare(
            quick,
            curl_global_init=(c_int, c_long),
            curl_easy_init=(c_void_p,),
            curl_easy_setopt=(c_int, c_void_p, c_int),
            curl_easy_getinfo=(c_int, c_void_p, c_int),
            curl_slist_append=(c_void_p, c_void_p, c_char_p),
            curl_slist_free_all=(None, c_void_p),
            OPENSSL_init_crypto=(c_int, c_uint64, c_void_p),
            SSL_CTX_set1_cert_store=(None, c_void_p, c_void_p),
            X509_STORE_new=(c_void_p,),
            X509_STORE_set_flags=(c_int, c_void_p, c_long),
            X509_STORE_load_locations=(c_int, c_void_p, c_char_p, c_char_p),
            ERR_clear_error=(None,),
        )
        _declare(slow, curl_easy_perform=(c_int, c_void_p), curl_easy_cleanup=(None, c_void_p))
    except (OSError, AttributeError) as error:
        raise PluginError(
            f"modfs needs the libcurl and OpenSSL in pycurl's wheel; reinstall it ({error})"
        ) from None
    # Before pycurl starts OpenSSL, or that would free its state at exit under the workers' feet.
    quick.OPENSSL_init_crypto(_NO_ATEXIT, None)
    return quick, slow


_NO_ATEXIT, _PARTIAL_CHAIN, _UNBUFFERED, _COPY = 0x80000, 0x80000, 2, 1
_quick, _slow = _load()
libc = ctypes.PyDLL(None)

import pycurl  # noqa: E402

if pycurl.version_info()[2] < 0x080400:  # the first to enforce MAXFILESIZE on a body with no length
    raise PluginError(f"modfs needs libcurl 8.4 or later, as in pycurl's wheel, and found {pycurl.version}")

if _quick.curl_global_init(pycurl.GLOBAL_DEFAULT):  # before any other use of its OpenSSL
    raise PluginError("libcurl failed to start")

_declare(
    libc,
    fmemopen=(c_void_p, c_void_p, c_size_t, c_char_p),
    open_memstream=(c_void_p, c_void_p, c_void_p),
    fdopen=(c_void_p, c_int, c_char_p),
    setvbuf=(c_int, c_void_p, c_void_p, c_int, c_size_t),
    ftell=(c_long, c_void_p),
    fclose=(c_int, c_void_p),
    fflush=(c_int, c_void_p),
    rewind=(None, c_void_p),
    free=(None, c_void_p),
)
# pycurl keeps these to itself. libcurl's ABI fixes their numbers.
_ERRORBUFFER, _XFERINFODATA, _PREREQDATA, _SSL_CTX_FUNCTION, _SSL_CTX_DATA = 10010, 10057, 10313, 20108, 10109


class Trust(NamedTuple):
    bundles: tuple[str, ...]
    folders: tuple[str, ...]


@functools.cache
def _certificates(trust: Trust, process: int) -> int:
    """Loads the CAs once for all connections. A forked child's copy might be locked, so it loads its own."""
    store: int = _quick.X509_STORE_new()
    _quick.X509_STORE_set_flags(store, _PARTIAL_CHAIN)
    for bundle in trust.bundles:
        if not _quick.X509_STORE_load_locations(store, os.fsencode(bundle), None):
            _quick.ERR_clear_error()
            raise ValueError(f"cannot load the CA bundle {bundle!r}")
    for folder in trust.folders:
        _quick.X509_STORE_load_locations(store, None, os.fsencode(folder))
    return store


@ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)  # type: ignore[untyped-decorator]
def _use_certificates(handle: int, context: int, store: int) -> int:
    """Runs once for a new connection, before its handshake."""
    _quick.SSL_CTX_set1_cert_store(context, store)
    return 0


class Outcome(NamedTuple):
    code: int  # libcurl's, which is 0 for success
    status: int  # 0 if no reply began
    headers: dict[str, str]
    head: bytes  # the headers as they came
    body: bytes  # unless it went to the caller's sink
    size: int
    waited: float  # seconds from the request to its reply


class _Blob(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("len", c_size_t), ("flags", c_uint))


class _Growing:
    """A C stream into memory that grows."""

    def __init__(self) -> None:
        self._start, self._size = ctypes.POINTER(ctypes.c_char)(), c_size_t()
        self.stream = c_void_p(libc.open_memstream(ctypes.byref(self._start), ctypes.byref(self._size)))
        if not self.stream:
            raise MemoryError
        _growing.add(self)

    def take(self) -> bytes:
        libc.fflush(self.stream)
        data: bytes = self._start[: self._size.value]  # type: ignore[assignment]
        libc.rewind(self.stream)
        return data

    def close(self) -> None:
        libc.fclose(self.stream)
        libc.free(self._start)
        _growing.discard(self)


# An open stream points into its object, so that must live on, in a forked child too.
_growing: set[_Growing] = set()


class Handle:
    """One connection, for one thread at a time. Others may call ``progress`` and ``abort``."""

    def __init__(
        self, proxy: str, no_proxy: str, trust: Trust | None, certificate: tuple[bytes, bytes] | None
    ) -> None:
        store = None if trust is None else _certificates(trust, os.getpid())
        self._handle = _quick.curl_easy_init()
        if not self._handle:
            raise MemoryError
        self._message, self._abort = ctypes.create_string_buffer(256), ctypes.create_string_buffer(2)
        self._once, self._streams = (c_int64 * 16)(), list[int]()
        self._head, self._body = _Growing(), _Growing()
        libc.pthread_mutex_init(self._once, None)
        fixed = {
            pycurl.WRITEHEADER: self._head.stream,
            pycurl.HEADERFUNCTION: libc.fwrite,
            pycurl.NOSIGNAL: c_long(1),
            pycurl.HTTP_VERSION: c_long(pycurl.CURL_HTTP_VERSION_1_1),
            pycurl.PROTOCOLS: c_long(pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS),
            pycurl.PATH_AS_IS: c_long(1),
            pycurl.HTTP_CONTENT_DECODING: c_long(0),
            pycurl.MAXCONNECTS: c_long(1),
            pycurl.TCP_KEEPALIVE: c_long(1),
            pycurl.BUFFERSIZE: c_long(TUNING.socket_buffer_bytes),
            pycurl.UPLOAD_BUFFERSIZE: c_long(TUNING.socket_buffer_bytes),
            pycurl.USERAGENT: b"modfs",
            pycurl.PROXY: proxy.encode(),
            pycurl.NOPROXY: no_proxy.encode(),
            _ERRORBUFFER: self._message,
            # C functions as callbacks. strlen is above 0, which aborts, once the flag is set.
            pycurl.NOPROGRESS: c_long(0),
            pycurl.XFERINFOFUNCTION: libc.strlen,
            _XFERINFODATA: self._abort,
            # libcurl would silently send a request again if its reply was lost. The second try finds this
            # mutex taken, and so fails before it sends.
            pycurl.PREREQFUNCTION: libc.pthread_mutex_trylock,
            _PREREQDATA: self._once,
        }
        if store is not None:
            # With no location at all, libcurl would load the system's bundle for each connection.
            fixed |= dict.fromkeys((pycurl.CAINFO, pycurl.PROXY_CAINFO))
            fixed |= dict.fromkeys((pycurl.CAPATH, pycurl.PROXY_CAPATH), os.devnull.encode())
            fixed |= {_SSL_CTX_FUNCTION: _use_certificates, _SSL_CTX_DATA: c_void_p(store)}
        for option, pem in zip((pycurl.SSLCERT_BLOB, pycurl.SSLKEY_BLOB), certificate or (), strict=False):
            fixed[option] = ctypes.byref(_Blob(pem, len(pem), _COPY))
        self._set(fixed)

    def _set(self, options: dict[int, Any]) -> None:
        for option, value in options.items():
            if code := _quick.curl_easy_setopt(self._handle, option, value):
                raise ValueError(f"libcurl refuses its option {option}, with error {code}")

    def _get(self, what: int, kind: Any = c_long) -> int:
        _quick.curl_easy_getinfo(self._handle, what, ctypes.byref(value := kind()))
        return int(value.value)

    def _open(self, stream: int | None) -> c_void_p:
        if not stream:
            raise MemoryError
        self._streams.append(stream)
        return c_void_p(stream)

    def perform(
        self,
        method: str,
        url: str,
        lines: list[bytes],
        body: Buffer,
        sink: memoryview | IO[bytes] | None,
        limit: int,
    ) -> Outcome:
        """The reply's body goes to the sink, or with none to memory that grows. It fails past ``limit``."""
        source, headers = memoryview(body), None
        self._abort[0] = b"\0"
        try:
            if isinstance(sink, memoryview):  # mode "w" would put a NUL in the last byte
                target = self._open(libc.fmemopen(address(sink), len(sink), b"r+"))
                libc.setvbuf(target, None, _UNBUFFERED, 0)
            elif sink is None:
                target = self._body.stream
            else:
                target = self._open(libc.fdopen(os.dup(sink.fileno()), b"w"))
                libc.setvbuf(target, None, _UNBUFFERED, 0)  # a forked child would flush a buffer at its exit
            for line in lines:
                headers = _quick.curl_slist_append(headers, line)
            options: dict[int, Any] = {
                pycurl.HTTPGET: c_long(1),
                pycurl.URL: url.encode(),
                pycurl.CUSTOMREQUEST: method.encode(),
                pycurl.HTTPHEADER: c_void_p(headers),
                pycurl.WRITEDATA: target,
                pycurl.MAXFILESIZE_LARGE: c_int64(0 if method == "HEAD" else limit),
            }
            if method == "HEAD":
                options[pycurl.NOBODY] = c_long(1)
            elif source or method != "GET":
                options |= {pycurl.UPLOAD: c_long(1), pycurl.INFILESIZE_LARGE: c_int64(len(source))}
                options[pycurl.READDATA] = self._open(
                    libc.fmemopen(*_span(source or memoryview(b"\0")), b"r")
                )
            self._set(options)
            code = _slow.curl_easy_perform(self._handle)
            size = libc.ftell(target)
        finally:
            libc.pthread_mutex_init(self._once, None)
            while self._streams:
                libc.fclose(self._streams.pop())
            _quick.curl_slist_free_all(headers)
        received = self._body.take() if sink is None else b""
        if len(received) > TUNING.head_bytes:  # too much to keep for the next reply
            spent, self._body = self._body, _Growing()
            spent.close()
        sent_at, answered_at, status = c_int64(), c_int64(), c_long()
        _quick.curl_easy_getinfo(self._handle, pycurl.PRETRANSFER_TIME_T, ctypes.byref(sent_at))
        _quick.curl_easy_getinfo(self._handle, pycurl.STARTTRANSFER_TIME_T, ctypes.byref(answered_at))
        _quick.curl_easy_getinfo(self._handle, pycurl.RESPONSE_CODE, ctypes.byref(status))
        waited = (answered_at.value - sent_at.value) / 1e6
        head = self._head.take()
        return Outcome(code, status.value, _fields(head), head, received, size, waited)

    def progress(self) -> int:
        """The bytes sent and received so far. Each call keeps the GIL, so no stream can close under it."""
        return sum(map(libc.ftell, self._streams)) + int(libc.ftell(self._body.stream))

    def abort(self) -> None:
        """libcurl notices at once while bytes flow, and otherwise within a second."""
        self._abort[0] = b"!"

    def diagnosis(self) -> tuple[str, int, int]:
        """After a failure: libcurl's words, the system's errno, and the status of a proxy's tunnel."""
        text = self._message.value.decode(errors="replace").strip()
        return text, self._get(pycurl.OS_ERRNO), self._get(pycurl.HTTP_CONNECTCODE)

    def close(self) -> None:
        handle, self._handle = self._handle, None
        _slow.curl_easy_cleanup(handle)
        self._head.close()
        self._body.close()


def _fields(heads: bytes) -> dict[str, str]:
    """Takes the last of the heads that libcurl has checked and passed on, without any trailers."""
    text, fields = heads.decode("latin-1").replace("\r", ""), dict[str, str]()
    for line in text[text.rfind("\n\nHTTP/") + 1 :].lstrip().partition("\n\n")[0].split("\n")[1:]:
        name, _, value = line.partition(":")
        if (earlier := fields.setdefault(name := name.lower(), value := value.strip())) != value:
            fields[name] = f"{earlier},{value}"
    return fields


class _PyBuffer(ctypes.Structure):
    _fields_ = (("buf", c_void_p), ("rest", c_void_p * 16))


def _span(view: memoryview) -> tuple[int, int]:
    """Also for a read-only view, which ctypes refuses. It holds for as long as the view does."""
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), ctypes.byref(found := _PyBuffer()), 0)
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(found))
    return found.buf, len(view)


codes = pycurl
