"""Writing, copying, moving and deleting single files."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import mmap
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from modfs._blocks.backend import Place
from modfs._files import readers
from modfs._files.remote import RemoteFile
from modfs._files.sink import Sink, check_request
from modfs._model.errors import FileChangedError, changed, os_error
from modfs._model.info import Info
from modfs._model.ops import Buffer, CopyRequest, WriteRequest
from modfs._model.tuning import TUNING
from modfs._model.urls import redact


def write_bytes(place: Place, data: Any, request: WriteRequest) -> Info:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"write_bytes takes bytes, not {type(data).__name__}; see write_text") from None

    def write() -> Info:
        with Sink(place, request) as sink:
            sink.write(view)
            return sink.commit()

    return place.backend.run(write)


def _open_stored(place: Place, version: str | None) -> io.RawIOBase:
    if place.backend.is_native:
        return readers.open_file(place, "r", version)[0]
    return RemoteFile.open(place, version)


def memory_map(place: Place) -> memoryview:
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(_open_stored(place, None))
        if not place.backend.is_native:
            source, file = file, stack.enter_context(tempfile.TemporaryFile())
            file.writelines(source.stream())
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
    for _ in range(TUNING.restarts):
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

    def attempt() -> None:
        with backend.changing(*((target.path,) if op == "copy" else (source.path, target.path))):
            backend.driver.once(op, target.path, source.path, target.path, request)

    try:
        backend.run(backend.connection.retry, attempt)
    except io.UnsupportedOperation:
        return False
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not source.backend.is_link(source.path):
            source.backend.fresh_stat(
                source.path
            )  # raises with the right URL if the source is what is missing
        raise
    return True


def _pieces(reader: io.RawIOBase) -> Iterator[Buffer]:
    return (
        reader.stream()
        if isinstance(reader, RemoteFile)
        else iter(lambda: reader.read(TUNING.piece_bytes), b"")
    )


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
            for piece in _pieces(reader):
                sink.write(piece)
                if on_bytes:
                    on_bytes(len(piece))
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
