"""Opening, copying, moving and deleting single files."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import enum
import errno
import io
import mmap
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from modfs._errors import FileChangedError, changed, os_error
from modfs._info import Info
from modfs._layers.backend import Place
from modfs._layers.download import MAX_RESTARTS
from modfs._layers.overlap import SMALL_BODY
from modfs._ops import CopyRequest, Upload, WriteRequest
from modfs._reading import handles
from modfs._reading.remote import RemoteFile
from modfs._settings import MIB
from modfs._urls import redact
from modfs._writing.handles import open_updater, open_writer
from modfs._writing.sink import Sink, check_request

_COPY_PIECE = MIB


class Unset(enum.Enum):
    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "<any>"


def condition(if_version: str | Unset) -> str | None:
    if if_version is Unset.UNSET:
        return None
    if if_version is None or if_version == "":
        raise ValueError(f"if_version is {if_version!r}; leave it out if you want no condition")
    if not isinstance(if_version, str):
        raise TypeError(f"if_version takes the str in Info.version, not {type(if_version).__name__}")
    return if_version


_MODES = {
    "".join(letters): (kind, "b" in letters, "+" in letters)
    for kind in "rwxa"
    for form in ("", "b", "t")
    for plus in ("", "+")
    for letters in ((kind, form, plus), (kind, plus, form), (form, kind, plus), (form, plus, kind))
}


def open_place(
    locate: Callable[[str], Place],
    place: Place,
    mode: str,
    buffering: int,
    text: tuple[str | None, str | None, str | None],
    compression: str | None,
    version: str | None,
    content_type: str | None,
    metadata: Mapping[str, str] | None,
) -> Any:
    if mode not in _MODES:
        raise ValueError(
            f"invalid mode {mode!r}: use one of r, w, x and a, with b or t, and + on local files"
        )
    kind, binary, updating = _MODES[mode]
    if binary and text != (None, None, None):
        raise ValueError("binary mode takes no encoding, errors or newline")
    as_text = None if binary else _text_options(buffering, *text)
    if (kind == "r" or updating) and (content_type is not None or metadata is not None):
        raise ValueError(f"content_type and metadata are for modes w, x and a, not {mode!r}")
    if updating:
        if compression or version:
            raise ValueError("mode '+' takes no compression or if_version")
        return open_updater(place, kind, buffering, as_text)
    if kind != "r":
        request = WriteRequest(
            exclusive=kind == "x", if_version=version, content_type=content_type, metadata=metadata
        )
        return open_writer(place, kind, buffering, as_text, compression, request)
    if place.backend.is_native:
        return handles.open_native(place, buffering, as_text, compression, version)
    return handles.open_remote(locate, place, as_text, compression, version)


def _text_options(
    buffering: int, encoding: str | None, errors: str | None, newline: str | None
) -> handles.Text:
    """Checks these before anything is opened, let alone truncated."""
    if buffering == 0:
        raise ValueError("text mode cannot be unbuffered")
    if newline not in (None, "", "\n", "\r", "\r\n"):
        raise ValueError(f"illegal newline value {newline!r}")
    if encoding not in (None, "locale"):
        codecs.lookup(encoding)
    return handles.Text(encoding or "utf-8", errors, newline)


def write_bytes(place: Place, data: Any, request: WriteRequest) -> Info:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"write_bytes takes bytes, not {type(data).__name__}; see write_text") from None
    with Sink(place, request) as sink:
        sink.write(view)
        return sink.commit()


def _open_stored(place: Place, version: str | None) -> io.RawIOBase:
    if place.backend.is_native:
        return handles.open_file(place, "r", version)[0]
    return RemoteFile.open(place, version)


def memory_map(place: Place) -> memoryview:
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(_open_stored(place, None))
        if not place.backend.is_native:
            source, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, file, _COPY_PIECE)
            file.flush()
        if not file.seek(0, io.SEEK_END):
            return memoryview(b"")  # the system cannot map nothing
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def remove(place: Place) -> None:
    backend, path = place
    backend.driver.require("delete", path)
    backend.names.check_file_name(path)
    try:
        backend.delete(path)
    except FileNotFoundError as error:
        raise backend.names.explain_absence(path, error) from None


def is_same_store(source: Place, target: Place) -> bool:
    return source.backend.connection is target.backend.connection


def refuse_self_copy(source: Place, target: Place) -> None:
    if source.backend.connection.scheme == target.backend.connection.scheme and (
        source.backend.real_path(source.path) == target.backend.real_path(target.path)
    ):
        raise os_error(errno.EINVAL, target.url, f"{redact(source.url)!r} is this same file")


def check_target(target: Place, *, overwrite: bool) -> None:
    check_request(target, WriteRequest(exclusive=not overwrite))
    # A flat store would put a file beside the directory, and nobody who copies means that.
    if target.backend.is_flat:
        with contextlib.suppress(PermissionError):
            if target.backend.names.is_dir(target.path):
                raise os_error(errno.EISDIR, target.url)


def file_info(place: Place) -> Info:
    info = place.backend.fresh_stat(place.path)
    if info.is_dir:
        raise os_error(errno.EISDIR, place.url, "it is a directory; use copytree")
    return info


def copy(
    source: Place, target: Place, *, overwrite: bool, on_bytes: Callable[[int], object] | None = None
) -> None:
    info = file_info(source)
    refuse_self_copy(source, target)
    check_target(target, overwrite=overwrite)
    copy_file(source, target, info, overwrite=overwrite, on_bytes=on_bytes)


def copy_file(
    source: Place,
    target: Place,
    info: Info,
    *,
    overwrite: bool,
    on_bytes: Callable[[int], object] | None = None,
) -> Info:
    """Copies the version in ``info``, or a newer one if that is gone. Returns the one that it copied."""
    for _ in range(MAX_RESTARTS):
        try:
            if not _on_server("copy", source, target, CopyRequest(source=info, exclusive=not overwrite)):
                _stream(source, target, info, overwrite, on_bytes)
            elif on_bytes:
                on_bytes(info.size or 0)
            return info
        except FileChangedError:
            info = file_info(source)
    raise changed(source.url, "the file keeps changing while it is copied")


def _on_server(op: str, source: Place, target: Place, request: CopyRequest) -> bool:
    backend = target.backend
    if not is_same_store(source, target) or not backend.driver.has(op):
        return False
    changing = (target.path,) if op == "copy" else (source.path, target.path)
    try:
        with backend.changing(*changing):
            backend.connection.retry(
                lambda: backend.driver.once(op, target.path, source.path, target.path, request)
            )
    except io.UnsupportedOperation:
        return False
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not source.backend.is_link(source.path):
            source.backend.fresh_stat(
                source.path
            )  # raises with the right URL if the source is what is missing
        raise
    return True


def staged_copy(source: Place, target: Place, info: Info, *, overwrite: bool) -> Upload | None:
    """Returns an upload that holds a small local file and lacks only its commit, if that can be started."""
    is_small = info.version is not None and info.size is not None and info.size <= SMALL_BODY
    if not (is_small and source.backend.is_native and target.backend.driver.has("start_commit")):
        return None
    if info.content_encoding or source.backend.traits.attributes:  # the listing may lack some of them
        return None
    check_request(target, request := WriteRequest(exclusive=not overwrite))
    with _open_stored(source, info.version) as reader:
        data = reader.readall()
    upload = target.backend.start_upload("create", target.path, request)
    try:
        target.backend.driver.guarded("create", target.path, upload.write, memoryview(data))
    except BaseException:
        upload.abort()
        raise
    return upload


def _stream(
    source: Place, target: Place, info: Info, overwrite: bool, on_bytes: Callable[[int], object] | None
) -> None:
    request = WriteRequest(exclusive=not overwrite)
    if target.backend.traits.attributes:
        request = WriteRequest(
            exclusive=not overwrite,
            content_type=info.content_type,
            content_encoding=info.content_encoding,
            metadata=info.metadata,
        )
    with _open_stored(source, info.version) as reader:
        if isinstance(reader, RemoteFile) and reader.content_encoding() == "identity":
            request = dataclasses.replace(request, content_encoding=None)  # the store inflated it
        elif info.content_encoding and not target.backend.traits.attributes:
            message = f"{redact(target.url)} cannot record that its bytes are {info.content_encoding}-encoded"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        with Sink(target, request) as sink:
            buffer = memoryview(bytearray(min(_COPY_PIECE, max(info.size or _COPY_PIECE, 1 << 15))))
            while count := reader.readinto(buffer):
                sink.write(buffer[:count])
                if on_bytes:
                    on_bytes(count)
            sink.commit()


def rename_natively(source: Place, target: Place, info: Info, *, overwrite: bool) -> bool:
    done = _on_server("rename", source, target, CopyRequest(source=info, exclusive=not overwrite))
    if done and info.is_dir:
        source.backend.forget_tree(source.path, everywhere=True)
    return done


def delete_copied(source: Place, copied: Info) -> None:
    """Deletes the source of a move, unless it is no longer what was copied."""
    with contextlib.suppress(FileNotFoundError):
        source.backend.delete(source.path, None if source.backend.is_link(source.path) else copied.version)
