"""Copies one file: on the server where the store can, and otherwise by streaming it through this process."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from modfs._files import readers
from modfs._files.attributes import CopyOptions, request_for_copy
from modfs._files.remote import RemoteFile
from modfs._files.resuming import PartialDownload
from modfs._files.sink import Sink
from modfs._files.verifying import MismatchError
from modfs._files.write_checks import check_request
from modfs._model.checksums import Checksum
from modfs._model.errors import FileChangedError, changed, os_error
from modfs._model.info import Info
from modfs._model.ops import Buffer, CopyRequest, WriteRequest
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import redact
from modfs._store.commits import publish_checked
from modfs._store.store import Location


class Copied(NamedTuple):
    #: The version that was copied.
    source: Info
    #: The version that the copy made, if the store has said which that is.
    target: Info | None = None
    #: Every byte passed through this process, and was counted and checked on its way.
    was_streamed: bool = False


def refuse_self_copy(source: Location, target: Location) -> None:
    if not source.shares_store_with(target) or source.version_id:
        return
    if source.store.real_path(source.path) == target.store.real_path(target.path):
        raise os_error(errno.EINVAL, target.url, f"{redact(source.url)!r} is this same file")


def check_target(target: Location, request: WriteRequest) -> None:
    check_request(target, request)
    # A flat store would create a file with the same name as the directory, which is surely a mistake.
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
    options: CopyOptions,
    progress: Progress = SILENT,
    info: Info | None = None,
) -> None:
    """Checks both ends, and then copies. A caller can pass the source's fresh ``info`` to save a stat."""
    info = info or file_info(source)
    refuse_self_copy(source, target)
    check_target(target, options)
    copy_file(source, target, info, options, progress)


def copy_file(
    source: Location, target: Location, info: Info, options: CopyOptions, progress: Progress = SILENT
) -> Copied:
    """Copies the version in ``info``, or a newer one if that is gone."""
    mismatches = 0
    for _ in range(TUNING.restarts):
        try:
            if copied := on_server("copy", source, target, info, options):
                progress.advance(info.size or 0)
                return copied
            return _stream(source, target, info, options, progress)
        except FileChangedError:
            tried, info = info, file_info(source)
            if options.if_version and info.version == tried.version:
                raise  # It is the target that has changed, so another try would fail too.
        except MismatchError:
            mismatches += 1
            if mismatches == TUNING.checksum_tries:
                raise
    raise changed(source.url, "the file keeps changing while it is copied")


def on_server(op: str, source: Location, target: Location, info: Info, options: CopyOptions) -> Copied | None:
    """Calls the op ``copy`` or ``rename``. Returns None if the store cannot do it."""
    store = target.store
    # Two folders of a bucket may have different options. A move between them still stays on the server,
    # since only the plugin can carry over an ACL and tags.
    is_reachable = source.server == target.server or (options.is_move and source.shares_bucket_with(target))
    if not is_reachable or not store.driver.has(op) or options.changes_content_headers or options.if_version:
        return None
    request = CopyRequest(
        source=info,
        exclusive=options.exclusive,
        properties=store.properties_for(None, options.properties) if op == "copy" else None,
        version_id=source.version_id,
        is_move=options.is_move,
    )

    def attempt() -> object:
        with store.changing(*([target.path] if op == "copy" else [source.path, target.path])):
            return store.driver.once(op, target.path, source.path, target.path, request)

    # If a rename succeeds but its reply is lost, the retry finds no source, so that is a conflict too.
    conflicts = (FileExistsError, FileNotFoundError) if op == "rename" else (FileExistsError,)
    try:
        result = target.run(publish_checked, target, op, attempt, conflicts)
    except io.UnsupportedOperation:
        return None
    except FileNotFoundError:
        if not source.store.is_link(source.path):
            source.stat(fresh=True)  # This raises with the source's URL, if that is what is missing.
        raise
    return Copied(info, result if isinstance(result, Info) else None)


def _stream(
    source: Location, target: Location, info: Info, options: CopyOptions, progress: Progress
) -> Copied:
    with contextlib.ExitStack() as stack:
        if source.store.is_native:
            raw, opened = readers.open_file(source, "r", None)
            pieces = _steady_pieces(source, stack.enter_context(raw), opened)
        else:
            reader = stack.enter_context(RemoteFile.open_to_stream(source, info.version))
            pieces, opened = reader.stream(info), reader.info
        info = _with_attributes(source, target, info, opened)
        # The encoding "identity" says that the store has decompressed the object, so the copy gets no
        # Content-Encoding.
        sent = (
            dataclasses.replace(info, content_encoding=None)
            if opened.content_encoding == "identity"
            else info
        )
        sink = stack.enter_context(_start(source, target, sent, options))
        if sink.is_resumable:
            _resume(reader, sink, PartialDownload(sink.fileno(), source, opened), info, progress)
        else:
            _write_pieces(pieces, sink, source, progress)
        return Copied(info, sink.commit(), was_streamed=True)


def _write_pieces(pieces: Iterator[Buffer], sink: Sink, source: Location, progress: Progress) -> None:
    has_written = False
    try:
        for piece in pieces:
            has_written = True
            sink.write(piece)
            progress.advance(len(piece))
    except (FileChangedError, MismatchError) as error:
        # These errors would make the copy start again, but a pipe cannot take back what it was given.
        if sink.in_place and has_written:
            reason = f"{error.strerror}; some bytes have already been written to {sink.name}"
            raise os_error(errno.EIO, source.url, reason) from error
        raise


def _resume(reader: RemoteFile, sink: Sink, partial: PartialDownload, info: Info, progress: Progress) -> None:
    progress.advance(sink.seek(partial.done))
    for piece in reader.stream(info, partial.pieces()):
        sink.write(piece)
        partial.note_written(piece)
        progress.advance(len(piece))
    partial.finish()


def _with_attributes(source: Location, target: Location, listed: Info, opened: Info) -> Info:
    """Returns the Info to copy from, with a stat if neither the listing nor the download had the metadata."""
    info = listed
    if opened.version != listed.version or (listed.metadata is None and opened.metadata is not None):
        info = opened
    if info.metadata is None and source.store.traits.attributes and target.store.traits.attributes:
        info = file_info(source)
        if info.version != opened.version:
            raise changed(source.url, "the file changed while it was being copied")
    return info


def _start(source: Location, target: Location, info: Info, options: CopyOptions) -> Sink:
    """Starts the upload. If another store refuses the source's metadata, a copy goes on without it.

    A move fails instead, because the metadata would be lost with the source.
    """
    request = request_for_copy(source, target, info, options)
    try:
        return Sink(target, request)
    except ValueError as refusal:
        is_carried = request.metadata and options.metadata is None
        if not is_carried or options.is_move or source.shares_store_with(target):
            raise
        sink = Sink(target, dataclasses.replace(request, metadata=None))
        message = f"{redact(target.url)} does not get its source's metadata: {refusal}"
        warnings.warn(message, RuntimeWarning, stacklevel=6)
        return sink


def _steady_pieces(source: Location, file: io.FileIO, info: Info) -> Iterator[Buffer]:
    """Yields a local file's bytes, and fails at the end if they were edited meanwhile. Appending is safe."""

    def read(checksum: Checksum) -> Iterator[bytes]:
        left = info.size or None  # Pipes, and files such as those in /proc, tell no size.
        while left != 0 and (piece := file.read(min(left or TUNING.piece_bytes, TUNING.piece_bytes))):
            checksum.update(piece)
            left = left and left - len(piece)
            yield piece

    before, sent = os.fstat(file.fileno()), Checksum("crc32c")
    yield from read(sent)
    after = os.fstat(file.fileno())
    # An append also changes the ctime and the size, so we read again to see whether the sent bytes changed.
    if info.size and (before.st_ctime_ns, info.size) != (after.st_ctime_ns, after.st_size):
        file.seek(0)
        again = Checksum("crc32c")
        if sum(map(len, read(again))) != info.size or again.hexdigest() != sent.hexdigest():
            raise changed(source.url, "the file changed while it was being copied")
