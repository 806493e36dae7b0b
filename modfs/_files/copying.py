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
from typing import Any, NamedTuple

from modfs._files import readers
from modfs._files.remote import RemoteFile
from modfs._files.sink import Sink, check_request
from modfs._files.verifying import MismatchError
from modfs._model.checksums import Checksum
from modfs._model.errors import FileChangedError, changed, os_error
from modfs._model.info import Info
from modfs._model.ops import CONTENT_HEADERS, Buffer, CopyRequest, WriteRequest
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import base_name, redact
from modfs._store.store import Location


class GuessingType(WriteRequest):
    """A copy that has no content type gets one by its source's name."""


def type_by_name(path: str) -> str | None:
    import mimetypes

    kind, packing = mimetypes.guess_type(f"/{base_name(path)}")
    return {"gzip": "application/gzip"}.get(packing, f"application/x-{packing}") if packing else kind


class Copied(NamedTuple):
    source: Info
    is_proved: bool  # that the target holds it whole


def write_bytes(location: Location, data: Any, request: WriteRequest) -> Info:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"write_bytes takes bytes, not {type(data).__name__}; see write_text") from None

    def write() -> Info:
        with Sink(location, dataclasses.replace(request, size=view.nbytes)) as sink:
            sink.write(view)
            return sink.commit()

    return location.store.run(write)


def memory_map(location: Location) -> memoryview:
    with contextlib.ExitStack() as stack:
        if location.store.is_native:
            file: Any = stack.enter_context(readers.open_file(location, "r", None)[0])
        else:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(stack.enter_context(RemoteFile.open_to_stream(location)).stream())
            file.flush()
        if not file.seek(0, io.SEEK_END):
            return memoryview(b"")  # the system cannot map nothing
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def remove(location: Location) -> None:
    store, path = location.store, location.path
    store.driver.require("delete", path)
    store.names.check_file_name(path)
    try:
        store.delete(path)
    except FileNotFoundError as error:
        raise store.names.explain_absence(path, error) from None


def refuse_self_copy(source: Location, target: Location) -> None:
    if not source.shares_store_with(target) or source.version_id:
        return
    if source.store.real_path(source.path) == target.store.real_path(target.path):
        raise os_error(errno.EINVAL, target.url, f"{redact(source.url)!r} is this same file")


def check_target(target: Location, request: WriteRequest) -> None:
    check_request(target, request)
    # A flat store would put a file beside the directory, and nobody who copies means that.
    if target.store.is_flat:
        with contextlib.suppress(PermissionError):
            if target.store.names.is_dir(target.path):
                raise os_error(errno.EISDIR, target.url)


def file_info(location: Location) -> Info:
    info = location.stat(fresh=True)
    if info.is_dir:
        raise os_error(errno.EISDIR, location.url, "it is a directory; use copytree")
    return info


def copy(
    source: Location,
    target: Location,
    request: WriteRequest,
    progress: Progress = SILENT,
    info: Info | None = None,
) -> None:
    info = info or file_info(source)
    refuse_self_copy(source, target)
    check_target(target, request)
    copy_file(source, target, info, request, progress)


def copy_file(
    source: Location, target: Location, info: Info, request: WriteRequest, progress: Progress = SILENT
) -> Copied:
    """Copies the version in ``info``, or a newer one if that is gone. The request has what is to change."""
    mismatches = 0
    for _ in range(TUNING.restarts):
        try:
            if not _on_server("copy", source, target, info, request):
                return Copied(_stream(source, target, info, request, progress), is_proved=True)
            progress.advance(info.size or 0)
            return Copied(info, is_proved=False)
        except FileChangedError:
            info = file_info(source)
        except MismatchError:
            if (mismatches := mismatches + 1) == TUNING.checksum_tries:
                raise
    raise changed(source.url, "the file keeps changing while it is copied")


def replace_link(target: Location, put: Callable[[Location], Copied]) -> Copied:
    """Has ``put`` make the file that takes a link's place. What the link leads to is left alone."""
    store = target.store
    if not store.driver.has("rename"):
        store.delete(target.path)
        return put(target)
    copied = put(staged := beside(target))
    rename_natively(staged, target, Info(), overwrite=True)
    return copied


def beside(location: Location) -> Location:
    folder, slash, _ = location.path.rstrip("/").rpartition("/")
    return location._replace(path=f"{folder}{slash}.modfs-{os.urandom(8).hex()}.tmp")


def _on_server(op: str, source: Location, target: Location, info: Info, wanted: WriteRequest) -> bool:
    store = target.store
    if source.server != target.server or not store.driver.has(op):
        return False
    if any((wanted.content_type, wanted.content_encoding, wanted.metadata, wanted.if_version)):
        return False
    request = CopyRequest(
        source=info,
        exclusive=wanted.exclusive,
        properties=store.properties_for(None, wanted.properties) if op == "copy" else None,
        version_id=source.version_id,
    )

    def attempt() -> None:
        with store.changing(*((target.path,) if op == "copy" else (source.path, target.path))):
            store.driver.once(op, target.path, source.path, target.path, request)

    attempts = store.connection.attempts()
    try:
        store.run(attempts.run, attempt)
    except io.UnsupportedOperation:
        return False
    except (FileExistsError, FileNotFoundError) as error:
        if attempts.failures and (op == "rename" or isinstance(error, FileExistsError)):
            reason = f"a {op} got no reply and its repeat met a conflict, so it may have succeeded"
            raise os_error(errno.EIO, target.url, reason) from error
        if isinstance(error, FileExistsError):
            raise
        if not source.store.is_link(source.path):
            source.stat(fresh=True)  # raises with its own URL if it is what is missing
        raise
    return True


def _stream(
    source: Location, target: Location, info: Info, request: WriteRequest, progress: Progress
) -> Info:
    with contextlib.ExitStack() as stack:
        if source.store.is_native:
            raw, opened = readers.open_file(source, "r", None)
            pieces = _steady_pieces(source, stack.enter_context(raw), opened)
        else:
            reader = stack.enter_context(RemoteFile.open_to_stream(source, info.version))
            pieces, opened = reader.stream(info), reader.info
        if opened.version != info.version or (info.metadata is None and opened.metadata is not None):
            info = opened  # a listing may lack the attributes that a download has
        needs_more = (
            info.metadata is None and source.store.traits.attributes and target.store.traits.attributes
        )
        if needs_more and (info := file_info(source)).version != opened.version:
            raise changed(source.url, "the file changed while it was being copied")
        # "identity" says that the store has inflated it.
        encoding = None if opened.content_encoding == "identity" else info.content_encoding
        carried = _carried(source, target, info, encoding, request)
        try:
            sink = stack.enter_context(Sink(target, carried))
        except ValueError as refusal:
            if request.metadata is not None or not carried.metadata or source.shares_store_with(target):
                raise
            sink = stack.enter_context(Sink(target, dataclasses.replace(carried, metadata=None)))
            message = f"{redact(target.url)} does not get its source's metadata: {refusal}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        for piece in pieces:
            sink.write(piece)
            progress.advance(len(piece))
        sink.commit()
    return info


def _carried(
    source: Location, target: Location, info: Info, encoding: str | None, wanted: WriteRequest
) -> WriteRequest:
    """A class or a key means nothing to another store."""
    is_one_store = source.shares_store_with(target) and source.server[1] == target.server[1]
    kept = {name: value for name, value in info.properties.items() if is_one_store or name in CONTENT_HEADERS}
    request = dataclasses.replace(
        wanted, size=info.size, properties=target.store.properties_for(kept, wanted.properties)
    )
    if target.store.traits.attributes:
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


def _steady_pieces(source: Location, file: io.FileIO, info: Info) -> Iterator[Buffer]:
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


def rename_natively(source: Location, target: Location, info: Info, *, overwrite: bool) -> bool:
    done = _on_server("rename", source, target, info, WriteRequest(exclusive=not overwrite))
    if done and info.is_dir:
        source.store.forget_tree(source.path)
    return done


def delete_copied(source: Location, target: Location, copied: Copied) -> None:
    """Deletes the source of a move, unless it is no longer what was copied, or its copy is not whole."""
    info = copied.source
    if not copied.is_proved:
        with contextlib.suppress(PermissionError):  # whoever may not look has the store's word
            found = target.stat(fresh=True)
            shared = found.checksums.keys() & info.checksums.keys()
            if found.size != info.size or any(
                found.checksums[kind] != info.checksums[kind] for kind in shared
            ):
                raise os_error(
                    errno.EIO, source.url, f"it is kept, as its copy {redact(target.url)!r} differs"
                )
    with contextlib.suppress(FileNotFoundError):
        source.store.delete(source.path, None if source.store.is_link(source.path) else info.version)
