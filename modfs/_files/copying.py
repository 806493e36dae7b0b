"""Writing, copying, moving and deleting single files."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import mmap
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from modfs._blocks.backend import Place
from modfs._files import readers
from modfs._files.remote import RemoteFile
from modfs._files.sink import Sink, check_request
from modfs._files.verifying import MismatchError
from modfs._model.checksums import Checksum
from modfs._model.errors import FileChangedError, changed, os_error
from modfs._model.info import Info
from modfs._model.ops import CONTENT_HEADERS, Buffer, CopyRequest, WriteRequest
from modfs._model.tuning import TUNING
from modfs._model.urls import base_name, redact, version_id_of

OnBytes = Callable[[int], object] | None


# Hears of the bytes of each copy that is made on its behalf, from whichever thread makes it.
watcher: ContextVar[OnBytes] = ContextVar("watcher", default=None)


class GuessingType(WriteRequest):
    """A copy that has no content type gets one by its source's name."""


def type_by_name(path: str) -> str | None:
    import mimetypes

    kind, packing = mimetypes.guess_type(f"/{base_name(path)}")
    return {"gzip": "application/gzip"}.get(packing, f"application/x-{packing}") if packing else kind


class Copied(NamedTuple):
    source: Info
    is_proved: bool  # that the target holds it whole


def write_bytes(place: Place, data: Any, request: WriteRequest) -> Info:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"write_bytes takes bytes, not {type(data).__name__}; see write_text") from None

    def write() -> Info:
        with Sink(place, dataclasses.replace(request, size=view.nbytes)) as sink:
            sink.write(view)
            return sink.commit()

    return place.backend.run(write)


def memory_map(place: Place) -> memoryview:
    with contextlib.ExitStack() as stack:
        if place.backend.is_native:
            file: Any = stack.enter_context(readers.open_file(place, "r", None)[0])
        else:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(stack.enter_context(RemoteFile.open(place)).stream())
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


def may_overlap(one: Place, other: Place) -> bool:
    """Says whether equal paths would be the same file."""
    ours, theirs = one.backend.connection, other.backend.connection
    return (ours.scheme, ours.ops.store_id) == (theirs.scheme, theirs.ops.store_id)


def refuse_self_copy(source: Place, target: Place) -> None:
    if not may_overlap(source, target) or version_id_of(source.path):
        return
    if source.backend.real_path(source.path) == target.backend.real_path(target.path):
        raise os_error(errno.EINVAL, target.url, f"{redact(source.url)!r} is this same file")


def check_target(target: Place, request: WriteRequest) -> None:
    check_request(target, request)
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
    source: Place, target: Place, request: WriteRequest, on_bytes: OnBytes = None, info: Info | None = None
) -> None:
    info = info or file_info(source)
    refuse_self_copy(source, target)
    check_target(target, request)
    copy_file(source, target, info, request, on_bytes)


def copy_file(
    source: Place, target: Place, info: Info, request: WriteRequest, on_bytes: OnBytes = None
) -> Copied:
    """Copies the version in ``info``, or a newer one if that is gone. The request has what is to change."""
    mismatches, on_bytes = 0, on_bytes or watcher.get()
    for _ in range(TUNING.restarts):
        try:
            if not _on_server("copy", source, target, info, request):
                return Copied(_stream(source, target, info, request, on_bytes), is_proved=True)
            if on_bytes:
                on_bytes(info.size or 0)
            return Copied(info, is_proved=False)
        except FileChangedError:
            info = file_info(source)
        except MismatchError:
            if (mismatches := mismatches + 1) == TUNING.checksum_tries:
                raise
    raise changed(source.url, "the file keeps changing while it is copied")


def replace_link(target: Place, put: Callable[[Place], Copied]) -> Copied:
    """Has ``put`` make the file that takes a link's place. What the link leads to is left alone."""
    backend = target.backend
    if not backend.driver.has("rename"):
        backend.delete(target.path)
        return put(target)
    copied = put(staged := beside(target))
    rename_natively(staged, target, Info(), overwrite=True)
    return copied


def beside(place: Place) -> Place:
    folder, slash, _ = place.path.rstrip("/").rpartition("/")
    return place._replace(path=f"{folder}{slash}.modfs-{os.urandom(8).hex()}.tmp")


def _on_server(op: str, source: Place, target: Place, info: Info, wanted: WriteRequest) -> bool:
    backend = target.backend
    if source.server != target.server or not backend.driver.has(op):
        return False
    if any((wanted.content_type, wanted.content_encoding, wanted.metadata, wanted.if_version)):
        return False
    request = CopyRequest(
        source=info,
        exclusive=wanted.exclusive,
        properties=backend.properties_for(None, wanted.properties) if op == "copy" else None,
        version_id=version_id_of(source.path),
    )

    def attempt() -> None:
        with backend.changing(*((target.path,) if op == "copy" else (source.path, target.path))):
            backend.driver.once(op, target.path, str.__str__(source.path), target.path, request)

    attempts = backend.connection.attempts()
    try:
        backend.run(attempts.run, attempt)
    except io.UnsupportedOperation:
        return False
    except (FileExistsError, FileNotFoundError) as error:
        if attempts.failures and (op == "rename" or isinstance(error, FileExistsError)):
            reason = f"a {op} got no reply and its repeat met a conflict, so it may have succeeded"
            raise os_error(errno.EIO, target.url, reason) from error
        if isinstance(error, FileExistsError):
            raise
        if not source.backend.is_link(source.path):
            source.backend.fresh_stat(source.path)  # raises with its own URL if it is what is missing
        raise
    return True


def _stream(source: Place, target: Place, info: Info, request: WriteRequest, on_bytes: OnBytes) -> Info:
    with contextlib.ExitStack() as stack:
        if source.backend.is_native:
            raw, opened = readers.open_file(source, "r", None)
            pieces = _steady_pieces(source, stack.enter_context(raw), opened)
        else:
            reader = stack.enter_context(RemoteFile.open(source, info.version, is_all_wanted=True))
            pieces, opened = reader.stream(info), reader.info
        if opened.version != info.version or (info.metadata is None and opened.metadata is not None):
            info = opened  # a listing may lack the attributes that a download has
        needs_more = (
            info.metadata is None and source.backend.traits.attributes and target.backend.traits.attributes
        )
        if needs_more and (info := file_info(source)).version != opened.version:
            raise changed(source.url, "the file changed while it was being copied")
        # "identity" says that the store has inflated it.
        encoding = None if opened.content_encoding == "identity" else info.content_encoding
        carried = _carried(source, target, info, encoding, request)
        try:
            sink = stack.enter_context(Sink(target, carried))
        except ValueError as refusal:
            if request.metadata is not None or not carried.metadata or may_overlap(source, target):
                raise
            sink = stack.enter_context(Sink(target, dataclasses.replace(carried, metadata=None)))
            message = f"{redact(target.url)} does not get its source's metadata: {refusal}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        for piece in pieces:
            sink.write(piece)
            if on_bytes:
                on_bytes(len(piece))
        sink.commit()
    return info


def _carried(
    source: Place, target: Place, info: Info, encoding: str | None, wanted: WriteRequest
) -> WriteRequest:
    """A class or a key means nothing to another store."""
    is_one_store = may_overlap(source, target) and source.server[1] == target.server[1]
    kept = {name: value for name, value in info.properties.items() if is_one_store or name in CONTENT_HEADERS}
    request = dataclasses.replace(
        wanted, size=info.size, properties=target.backend.properties_for(kept, wanted.properties)
    )
    if target.backend.traits.attributes:
        metadata = info.metadata if wanted.metadata is None else wanted.metadata
        content_type, encoding = wanted.content_type or info.content_type, wanted.content_encoding or encoding
        if not content_type and isinstance(wanted, GuessingType):
            content_type = type_by_name(source.path)
        return dataclasses.replace(
            request, content_type=content_type, content_encoding=encoding, metadata=metadata
        )
    if encoding:
        message = f"{redact(target.url)} cannot record that its bytes are {encoding}-encoded"
        warnings.warn(message, RuntimeWarning, stacklevel=6)
    return request


def _steady_pieces(source: Place, file: io.FileIO, info: Info) -> Iterator[Buffer]:
    """Yields a local file, and fails at its end if it was edited meanwhile. Growth does no harm."""

    def read(checksum: Checksum) -> Iterator[bytes]:
        left = info.size or None  # pipes, and files such as those in /proc, tell no size
        while left != 0 and (piece := file.read(min(left or TUNING.piece_bytes, TUNING.piece_bytes))):
            checksum.update(piece)
            left = left and left - len(piece)
            yield piece

    before = os.fstat(file.fileno())
    yield from read(sent := Checksum("crc32c"))
    after = os.fstat(file.fileno())
    if info.size and (before.st_ctime_ns, info.size) != (after.st_ctime_ns, after.st_size):
        file.seek(0)
        if (
            sum(map(len, read(again := Checksum("crc32c")))) != info.size
            or again.hexdigest() != sent.hexdigest()
        ):
            raise changed(source.url, "the file changed while it was being copied")


def rename_natively(source: Place, target: Place, info: Info, *, overwrite: bool) -> bool:
    done = _on_server("rename", source, target, info, WriteRequest(exclusive=not overwrite))
    if done and info.is_dir:
        source.backend.forget_tree(source.path, everywhere=True)
    return done


def delete_copied(source: Place, target: Place, copied: Copied) -> None:
    """Deletes the source of a move, unless it is no longer what was copied, or its copy is not whole."""
    info = copied.source
    if not copied.is_proved:
        with contextlib.suppress(PermissionError):  # whoever may not look has the store's word
            found = target.backend.fresh_stat(target.path)
            shared = found.checksums.keys() & info.checksums.keys()
            if found.size != info.size or any(
                found.checksums[kind] != info.checksums[kind] for kind in shared
            ):
                raise os_error(
                    errno.EIO, source.url, f"it is kept, as its copy {redact(target.url)!r} differs"
                )
    with contextlib.suppress(FileNotFoundError):
        source.backend.delete(source.path, None if source.backend.is_link(source.path) else info.version)
