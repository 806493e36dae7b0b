"""The compression formats, by name, suffix and Content-Encoding."""

from __future__ import annotations

import io
import sys
import zlib
from typing import IO, Any, Protocol, cast

from modfs._imports import import_module
from modfs._model.errors import unsupported
from modfs._model.urls import name_of

_MODULES = {"gzip": "gzip", "bz2": "bz2", "xz": "lzma"}
_MODULES["zstd"] = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
CODECS = tuple(_MODULES)
_SUFFIXES = {
    "gz": "gzip",
    "tgz": "gzip",
    "bgz": "gzip",
    "bz2": "bz2",
    "xz": "xz",
    "zst": "zstd",
    "zstd": "zstd",
}
_ENCODINGS = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd"}
# Other values, such as "utf-8" and "aws-chunked", are common mistakes that do not affect the bytes.
_UNSUPPORTED_ENCODINGS = ("br", "deflate", "compress")


def is_decoding_error(error: BaseException) -> bool:
    # We compare class names, so that the codecs need not be imported. The one called "error" is zlib's.
    return type(error).__name__ in ("BadGzipFile", "EOFError", "LZMAError", "ZstdError", "error")


class Compressor(Protocol):
    def compress(self, data: Any, /) -> bytes: ...
    def flush(self) -> bytes: ...


def _module(codec: str) -> Any:
    try:
        return import_module(_MODULES[codec])
    except ImportError as error:
        hint = "install modfs with its 'zstd' extra, modfs[zstd]" if codec == "zstd" else str(error)
        raise ImportError(f"{codec} compression is not available: {hint}") from error


def named_codec(compression: str | None, url: str) -> str | None:
    if compression == "infer":
        compression = _SUFFIXES.get(name_of(url).rpartition(".")[2].lower())
    if compression is not None:
        if compression not in _MODULES:
            raise ValueError(f"compression must be 'infer' or one of {list(_MODULES)}, not {compression!r}")
        _module(compression)
    return compression


def encoding_codec(content_encoding: str | None, url: str) -> str | None:
    names = [name.strip() for name in (content_encoding or "").lower().split(",")]
    names = [name for name in names if name in _ENCODINGS or name in _UNSUPPORTED_ENCODINGS]
    if len(names) > 1 or (names and names[0] not in _ENCODINGS):
        raise unsupported(url, f"cannot undo the Content-Encoding {content_encoding!r}; read it as binary")
    return _ENCODINGS[names[0]] if names else None


def decompressing(codec: str, stream: IO[bytes] | io.BufferedIOBase) -> io.BufferedIOBase:
    module, limits = _module(codec), {}
    if codec == "zstd":  # By default it refuses a window of over 128 MiB, which `zstd --long` may use.
        window = module.DecompressionParameter.window_log_max
        limits["options"] = {window: window.bounds()[1]}
    file: io.BufferedIOBase = module.open(stream, "rb", **limits)
    return file


def compressor(codec: str) -> Compressor:
    module = _module(codec)
    name = {"bz2": "BZ2Compressor", "xz": "LZMACompressor"}.get(codec, "ZstdCompressor")
    # With wbits=31, zlib writes the gzip header and trailer.
    return cast(Compressor, zlib.compressobj(wbits=31) if codec == "gzip" else getattr(module, name)())
