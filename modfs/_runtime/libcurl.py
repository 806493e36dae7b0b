"""Loads the libcurl and the OpenSSL that pycurl's wheel brings, and checks what ``curl`` assumes of them.

There are two views of the same library. A call through ``quick`` keeps the GIL, and one through ``blocking``
releases it. Short calls keep it because a busy thread takes 5 ms to hand it back.
"""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import platform
from ctypes import c_char_p, c_int, c_long, c_short, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from modfs._model.errors import PluginError

# libcurl 8.7 is the first version that can limit a body of unknown length and report whether it used a proxy.
_LEAST_LIBCURL = 0x080700
_INIT_NO_ATEXIT, _OPENSSL_VERSION_STRING = 0x80000, 6


class WaitFd(ctypes.Structure):
    _fields_ = (("fd", c_int), ("events", c_short), ("revents", c_short))


class _Message(ctypes.Structure):
    _fields_ = (("kind", c_int), ("handle", c_void_p), ("code", c_int))


def _refusal(reason: str) -> PluginError:
    try:
        found = f"pycurl {importlib.metadata.version('pycurl')}"
    except importlib.metadata.PackageNotFoundError:
        found = "no pycurl"
    return PluginError(
        f"modfs needs the wheel of pycurl 7.49 or later from PyPI, and found {found} on Python "
        f"{platform.python_version()}: {reason}. Try pip install --upgrade --only-binary pycurl pycurl"
    )


def _declare(library: ctypes.CDLL, **signatures: tuple[Any, ...]) -> None:
    for name, (result, *arguments) in signatures.items():
        try:
            function = getattr(library, name)
        except AttributeError:
            raise _refusal(f"the function {name} is missing") from None
        function.restype, function.argtypes = result, arguments


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


def _load_mode(process: ctypes.CDLL) -> int:
    """Keeps the wheel's libcurl with its own OpenSSL, in a process that has loaded another one globally.

    RTLD_DEEPBIND does that. But it would also bypass a malloc that the user has preloaded, and memory would
    then be freed by the wrong allocator. In that case libcurl has to use the process's OpenSSL.
    """
    if not hasattr(process, "SSL_CTX_new") or platform.libc_ver()[0] != "glibc":
        return os.RTLD_LOCAL
    has_own_malloc = _address(process.malloc) != _address(ctypes.CDLL("libc.so.6").malloc)
    return os.RTLD_LOCAL if has_own_malloc else os.RTLD_DEEPBIND


def _load(process: ctypes.CDLL) -> tuple[ctypes.PyDLL, ctypes.CDLL]:
    package = importlib.util.find_spec("pycurl")
    folders = list((package and package.submodule_search_locations) or ())
    extension = importlib.machinery.PathFinder.find_spec("_pycurl", folders)
    if extension is None:
        raise _refusal("it has no module pycurl._pycurl")
    try:
        return ctypes.PyDLL(extension.origin, _load_mode(process)), ctypes.CDLL(extension.origin)
    except OSError as error:
        raise _refusal(str(error)) from None


def _openssl_of_libcurl(*candidates: ctypes.PyDLL) -> Any:
    """Finds the OpenSSL that libcurl really calls. Objects from another OpenSSL would crash it."""
    described = quick.curl_version().decode()
    for library in candidates:
        if hasattr(library, "OpenSSL_version"):
            _declare(library, OpenSSL_version=(c_char_p, c_int))
            if f"OpenSSL/{library.OpenSSL_version(_OPENSSL_VERSION_STRING).decode()}" in described.split():
                return library
    raise _refusal(f"its libcurl does not use OpenSSL 3 alone ({described})")


def _check_memory_streams() -> None:
    """A stream over our memory must fill it to its last byte, and must refuse to go beyond."""
    memory = ctypes.create_string_buffer(b"---", 3)
    stream = libc.fmemopen(memory, 2, b"r+")
    libc.setvbuf(stream, None, UNBUFFERED, 0)
    counts = [libc.fwrite(piece, 1, len(piece), stream) for piece in (b"ab", b"c")]
    libc.fclose(stream)
    if (counts, memory.raw) != ([2, 0], b"ab-"):
        raise PluginError(f"modfs cannot use the fmemopen of this C library, {' '.join(platform.libc_ver())}")


UNBUFFERED = 2
libc: Any = ctypes.PyDLL(None)
_declare(
    libc,
    fmemopen=(c_void_p, c_void_p, c_size_t, c_char_p),
    open_memstream=(c_void_p, c_void_p, c_void_p),
    fdopen=(c_void_p, c_int, c_char_p),
    setvbuf=(c_int, c_void_p, c_void_p, c_int, c_size_t),
    fwrite=(c_size_t, c_char_p, c_size_t, c_size_t, c_void_p),
    ftell=(c_long, c_void_p),
    fclose=(c_int, c_void_p),
    fflush=(c_int, c_void_p),
    rewind=(None, c_void_p),
    free=(None, c_void_p),
    shutdown=(c_int, c_int, c_int),
    close=(c_int, c_int),
)
_check_memory_streams()

quick: Any
blocking: Any
quick, blocking = _load(libc)
_declare(
    quick,
    curl_version=(c_char_p,),
    curl_global_init=(c_int, c_long),
    curl_easy_init=(c_void_p,),
    curl_easy_setopt=(c_int, c_void_p, c_int),
    curl_easy_getinfo=(c_int, c_void_p, c_int),
    curl_easy_cleanup=(None, c_void_p),
    curl_share_init=(c_void_p,),
    curl_share_setopt=(c_int, c_void_p, c_int),
    curl_share_cleanup=(c_int, c_void_p),
    curl_multi_init=(c_void_p,),
    curl_multi_add_handle=(c_int, c_void_p, c_void_p),
    curl_multi_remove_handle=(c_int, c_void_p, c_void_p),
    curl_multi_perform=(c_int, c_void_p, c_void_p),
    curl_multi_info_read=(ctypes.POINTER(_Message), c_void_p, c_void_p),
    curl_multi_wakeup=(c_int, c_void_p),
    curl_slist_append=(c_void_p, c_void_p, c_char_p),
    curl_slist_free_all=(None, c_void_p),
)
_declare(
    blocking,
    curl_easy_perform=(c_int, c_void_p),
    curl_multi_perform=(c_int, c_void_p, c_void_p),
    curl_multi_poll=(c_int, c_void_p, c_void_p, c_uint, c_int, c_void_p),
)

openssl = _openssl_of_libcurl(quick, libc)
_declare(
    openssl,
    OPENSSL_init_crypto=(c_int, c_uint64, c_void_p),
    SSL_CTX_set1_cert_store=(None, c_void_p, c_void_p),
    X509_STORE_new=(c_void_p,),
    X509_STORE_set_flags=(c_int, c_void_p, c_long),
    X509_STORE_load_locations=(c_int, c_void_p, c_char_p, c_char_p),
    ERR_clear_error=(None,),
)
# This call has to come before pycurl starts OpenSSL. Otherwise OpenSSL would free its state at exit, while
# workers still use it.
openssl.OPENSSL_init_crypto(_INIT_NO_ATEXIT, None)

import pycurl  # noqa: E402

#: pycurl serves only as the table of libcurl's constants.
constants = pycurl

if pycurl.version_info()[2] < _LEAST_LIBCURL:
    raise _refusal(f"it has {pycurl.version}, and libcurl 8.7 is the oldest that works")
if quick.curl_global_init(pycurl.GLOBAL_DEFAULT):
    raise _refusal(f"libcurl failed to start ({pycurl.version})")
