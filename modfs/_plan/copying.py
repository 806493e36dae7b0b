"""Copies or renames one file: on the server where the store can, and otherwise through this process."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import io
import os
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple

from modfs._files import readers
from modfs._files.attributes import CopyOptions, keeps_placement, properties_of_copy, request_for_copy
from modfs._files.compression import decompressing
from modfs._files.opening import find_version
from modfs._files.ranges import is_whole
from modfs._files.remote import RemoteFile
from modfs._files.verifying import MismatchError
from modfs._files.write_checks import check_request
from modfs._model.checksums import Checksum
from modfs._model.errors import FileChangedError, UnknownOutcomeError, changed, label, os_error, unsupported
from modfs._model.info import Info
from modfs._model.ops import Buffer, CopyRequest, WriteRequest
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import parent_of, redact
from modfs._plan.resuming import PartialDownload
from modfs._runtime import tasks, workers
from modfs._store import deletes
from modfs._store.commits import CONFLICTS, settle
from modfs._store.retry import Restarts
from modfs._store.store import Location
from modfs._store.upload import CheckedUpload, start_upload


class Copied(NamedTuple):
    #: The version that was copied.
    source: Info
    #: The version that the copy made, if the store has said which that is.
    target: Info | None = None
    #: Every byte passed through this process, and was counted and checked on its way.
    was_streamed: bool = False
    was_renamed: bool = False


MOVE = CopyOptions(is_move=True)


async def file_info(location: Location) -> Info:
    info = await location.stat(fresh=True)
    if info.is_dir:
        raise os_error(errno.EISDIR, location.url, "it is a directory; use copytree")
    return info


async def copy_file(
    source: Location, target: Location, info: Info, options: CopyOptions, progress: Progress = SILENT
) -> Copied:
    """Copies the version in ``info``, or a newer one if that is gone."""
    mismatches, restarts = 0, Restarts(source.url, "copied")
    while True:
        try:
            if copied := await _on_server("copy", source, target, info, options):
                progress.advance(info.size or 0)
                return copied
            return await _stream(source, target, info, options, progress)
        except FileChangedError:
            tried, info = info, await file_info(source)
            if options.if_version and info.version == tried.version:
                raise  # It is the target that has changed, so another try would fail too.
        except MismatchError:
            mismatches += 1
            if mismatches == TUNING.checksum_tries:
                raise
        restarts.note()


async def rename(source: Location, target: Location, info: Info, *, exclusive: bool) -> bool:
    """Renames with the store's own op. Returns False if the store has none that can make this move."""
    if (
        await _on_server("rename", source, target, info, dataclasses.replace(MOVE, exclusive=exclusive))
        is None
    ):
        return False
    if info.is_dir:
        source.store.forget_tree(source.path)
        target.store.forget_tree(target.path)
    return True


def temporary_beside(path: str) -> str:
    return f"{parent_of(path.rstrip('/'))}.modfs-{os.urandom(8).hex()}.tmp"


async def replace_link(target: Location, put: Callable[[Location], Awaitable[Copied]]) -> Copied:
    """Replaces a link with the file that ``put`` writes. The file that the link points to is left alone."""
    store = target.store
    if not store.has("rename"):
        await deletes.delete(target)
        return await put(target)
    staged = Location(store, temporary_beside(target.path))
    copied = await put(staged)
    try:
        if not await rename(staged, target, Info(), exclusive=False):
            raise unsupported(target.url, "the store cannot rename a file over this link")
    except BaseException:
        with contextlib.suppress(OSError):
            await deletes.delete(staged)
        raise
    return copied


async def require_whole(source: Location, target: Location, copied: Copied) -> None:
    """Raises unless a copy is whole, so that its source may be deleted."""
    if copied.was_streamed:
        return
    info, found = copied.source, copied.target
    # A caller who may not stat the target has to rely on the store's report that the copy succeeded.
    with contextlib.suppress(PermissionError):
        if found is None or found.version is None:
            found = await target.stat(fresh=True)
        kinds = found.checksums.keys() & info.checksums.keys()
        if found.size != info.size or any(found.checksums[kind] != info.checksums[kind] for kind in kinds):
            raise os_error(errno.EIO, source.url, f"it is kept, as its copy {redact(target.url)!r} differs")


async def _is_reachable(source: Location, target: Location, options: CopyOptions) -> bool:
    """Says whether the target's connection can be asked to copy the source.

    Two folders of a bucket may have different options. A move between them still stays on the server, since
    only the plugin can carry over an ACL and tags.
    """
    if source.server == target.server:
        return True
    if not (options.is_move and await source.shares_bucket_with(target)):
        return False
    return source.surely_shares_store_with(target) or bool(
        await source.looks_like(source._replace(store=target.store))
    )


async def _on_server(
    op: str, source: Location, target: Location, info: Info, options: CopyOptions
) -> Copied | None:
    """Calls the op ``copy`` or ``rename``. Returns None if the store cannot do it."""
    store = target.store
    if not store.has(op) or options.changes_content_headers or options.if_version:
        return None
    if not await _is_reachable(source, target, options):
        return None
    # A listing may lack a file's attributes. A plugin that declares properties keeps the content headers by
    # itself, so it needs no stat unless we have to tell it the storage class and the encryption.
    is_brief = op == "copy" and info.metadata is None and store.traits.attributes
    if is_brief and (not store.traits.properties or await keeps_placement(source, target, options)):
        info = await file_info(source)
    request = CopyRequest(
        source=info,
        exclusive=options.exclusive,
        properties=await properties_of_copy(source, target, info, options) if op == "copy" else None,
        version_id=source.version_id,
        is_move=options.is_move,
    )

    async def attempt() -> object:
        try:
            return await store.once(op, target.path, source.path, target.path, request)
        finally:
            store.forget(*([target.path] if op == "copy" else [source.path, target.path]))

    # The repeat of a rename that has landed finds no source, or another writer's. A copy that may overwrite
    # can simply start again.
    conflicts = CONFLICTS if op == "rename" or options.exclusive else ()
    try:
        result = await store.run(settle, store.connection, attempt, conflicts)
    except UnknownOutcomeError as error:
        raise label(error, target.url) from error.__cause__
    except io.UnsupportedOperation:
        return None
    except FileNotFoundError:
        if not await source.store.is_link(source.path):
            await source.stat(fresh=True)  # This raises with the source's URL, if that is what is missing.
        raise
    return Copied(info, result if isinstance(result, Info) else None)


async def _stream(
    source: Location, target: Location, listed: Info, options: CopyOptions, progress: Progress
) -> Copied:
    """A small file is read whole and then written, each in one step. A large one is pumped by a worker."""
    with contextlib.ExitStack() as stack:
        if source.store.is_native:
            opened, pieces = await source.store.run(_open_local, source, stack)
        else:
            found = await find_version(source, range(TUNING.first_read_bytes), listed.version)
            # Most files come whole with the first reply, and need no handle.
            if not (options.inflates and found.info.content_encoding) and await is_whole(source, found):
                opened, pieces = found.info, [found.data]
            else:
                reader = stack.enter_context(RemoteFile.of(source, found, listed.version))
                opened, pieces = await reader.describe(), tasks.iterate(reader.stream(listed))
        info = await _with_attributes(source, target, listed, opened)
        is_inflated = options.inflates and opened.content_encoding == "gzip"
        if is_inflated:
            unpacked = stack.enter_context(decompressing("gzip", io.BufferedReader(reader)))
            pieces = iter(functools.partial(unpacked.read, TUNING.piece_bytes), b"")
        elif _is_small(opened) and not source.store.is_native and not isinstance(pieces, list):
            pieces = [await reader.read_range(0, None)]
        # The encoding "identity" says that the store has decompressed the object.
        is_plain = is_inflated or opened.content_encoding == "identity"
        sent = dataclasses.replace(info, content_encoding=None) if is_plain else info
        request = await request_for_copy(source, target, sent, options)

        async def write() -> Info:
            async with await _start(source, target, request, options) as upload:
                if request.is_resumable and upload.file and not upload.in_place:
                    await _resume(
                        reader, upload, PartialDownload(upload.file.fileno(), source, opened), info, progress
                    )
                else:
                    await _write_pieces(pieces, upload, source, target, progress)
                return await upload.commit()

        written = await (
            target.store.run(write) if isinstance(pieces, list) else workers.off_loop(None, write)
        )
        return Copied(info, target.describe(written), was_streamed=True)


def _is_small(info: Info) -> bool:
    return info.size is not None and info.size <= TUNING.first_read_bytes


async def _open_local(source: Location, stack: contextlib.ExitStack) -> tuple[Info, Iterable[Buffer]]:
    raw, info = readers.open_file(source, "r", None)
    pieces = _steady_pieces(source, stack.enter_context(raw), info)
    # A size of 0 may hide any number of bytes, as in /proc.
    return info, list(pieces) if info.size and _is_small(info) else pieces


async def _write_pieces(
    pieces: Iterable[Buffer], upload: CheckedUpload, source: Location, target: Location, progress: Progress
) -> None:
    written = 0
    try:
        for piece in filter(None, pieces):
            await upload.write(piece)
            written += len(piece)
            progress.advance(len(piece))
    except (FileChangedError, MismatchError) as error:
        # These errors make the copy start again, but a pipe cannot take back what it was given.
        if upload.in_place and written:
            reason = f"{error.strerror}; some bytes have already been written to {redact(target.url)}"
            raise os_error(errno.EIO, source.url, reason) from error
        progress.advance(-written)
        raise


async def _resume(
    reader: RemoteFile, upload: CheckedUpload, partial: PartialDownload, info: Info, progress: Progress
) -> None:
    assert upload.file is not None
    progress.advance(upload.file.seek(partial.done))
    try:
        for piece in tasks.iterate(reader.stream(info, partial.pieces())):
            await upload.write(piece)
            partial.note_written(piece)
            progress.advance(len(piece))
    except (FileChangedError, MismatchError):
        progress.advance(-partial.done)
        raise
    partial.finish()


async def _with_attributes(source: Location, target: Location, listed: Info, opened: Info) -> Info:
    """Returns the Info to copy from, with a stat if neither the listing nor the download had the metadata."""
    info = listed
    if opened.version != listed.version or (listed.metadata is None and opened.metadata is not None):
        info = opened
    if info.metadata is None and source.store.traits.attributes and target.store.traits.attributes:
        info = await file_info(source)
        if info.version != opened.version:
            raise changed(source.url, "the file changed while it was being copied")
    return info


async def _start(
    source: Location, target: Location, request: WriteRequest, options: CopyOptions
) -> CheckedUpload:
    """Starts the upload. If another store refuses the source's metadata, a copy goes on without it.

    A move fails instead, because the metadata would be lost with the source.
    """
    try:
        check_request(target, request)
        return await start_upload(target, "create", request)
    except ValueError as refusal:
        is_carried = request.metadata and options.metadata is None
        if not is_carried or options.is_move or source.shares_store_with(target):
            raise
        check_request(target, request := dataclasses.replace(request, metadata=None))
        upload = await start_upload(target, "create", request)
        message = f"{redact(target.url)} does not get its source's metadata: {refusal}"
        warnings.warn(message, RuntimeWarning, stacklevel=6)
        return upload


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
