"""The plugin for file:// and plain paths.

Local files get the guarantees of an object store where the file system allows it. A write is staged and then
renamed into place, so that a reader sees either the old content or the new (see ``uploads``).

A file's version is made from its inode, mtime and size. A conditional change checks the version while it
holds a lock on the folder (see ``files``).
"""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import os
import stat
from collections.abc import Iterator, Sequence

from modfs.plugin import (
    CopyRequest,
    DeleteRequest,
    Download,
    FileChangedError,
    Info,
    ListRequest,
    Ops,
    Plugin,
    ReadRequest,
    Traits,
    WriteRequest,
)
from modfs_plugins.local import uploads
from modfs_plugins.local.files import check_version, describe, folder_lock

_COPY_PIECE = 1 << 20


def _open(path: str, mode: str) -> tuple[io.FileIO, Info]:
    file = io.FileIO(path, mode)
    return file, describe(os.fstat(file.fileno()))


def _read(path: str, request: ReadRequest) -> Download:
    file, info = _open(path, "r")
    with file:
        return Download(info=info, body=os.pread(file.fileno(), request.length, request.start))


def _list(directory: str, request: ListRequest) -> Iterator[Info]:
    with os.scandir(directory or ".") as entries:
        for entry in entries:
            if not entry.name.startswith(request.prefix):
                continue
            try:
                if request.names_only:
                    yield Info(name=entry.name, is_dir=entry.is_dir())
                else:
                    yield describe(entry.stat(), entry.name)
            except OSError as error:
                if entry.is_symlink():  # A broken link is still an entry of the folder.
                    yield Info(name=entry.name)
                elif not isinstance(error, FileNotFoundError):
                    raise


def _folders_and_files(folder: str) -> tuple[list[str], list[str]]:
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                if entry.is_dir():
                    folders.append(entry.name)
                    continue
            except OSError:  # A link that cannot be followed counts as a file.
                pass
            files.append(entry.name)
    return folders, files


def _walk(top: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Works like os.walk, but faster. The gain partly makes up for the time the core takes to sort names."""
    pending = [top]
    while pending:
        try:
            folders, files = _folders_and_files(folder := pending.pop())
        except FileNotFoundError:
            if folder == top:
                raise
            continue
        yield folder, folders, files
        base = folder if folder.endswith("/") else folder + "/"
        # The subfolders are queued only after the yield, because the caller may prune ``folders``.
        pending += [base + name for name in reversed(folders) if not os.path.islink(base + name)]


def _delete(path: str, request: DeleteRequest) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):  # On macOS, unlink would report a directory as EPERM.
        raise IsADirectoryError
    # A move gives a version here, and it must also work in a folder that cannot be locked.
    with folder_lock(path, required=False):
        check_version(path, request.if_version)
        os.unlink(path)


def _delete_many(paths: Sequence[str]) -> dict[str, OSError]:
    """Locks a folder once for a run of its files, since the lock costs more than a delete."""
    failures: dict[str, OSError] = {}
    for _, siblings in itertools.groupby(paths, lambda path: path.rpartition("/")[0]):
        run = list(siblings)
        # If the folder is gone, so are its files.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), folder_lock(run[0], required=False):
            for path in run:
                try:
                    os.unlink(path)
                except OSError as error:
                    if error.errno is None:  # It comes from a signal handler.
                        raise
                    failures[path] = error
    return failures


def _copy(source: str, target: str, request: CopyRequest) -> Info:
    """Copies a file, and gives a new target the source's permissions, as cp does. A move always keeps them.

    The core could stream the file instead, but that would not keep the permissions.
    """
    if request.source.version is None or uploads.is_written_in_place(target):
        raise io.UnsupportedOperation("a pipe or a device is streamed")
    with io.FileIO(source) as file:
        info = describe(status := os.fstat(file.fileno()))
        if info.version != request.source.version:
            raise FileChangedError
        if not info.size and file.read(1):
            raise io.UnsupportedOperation("a file that tells no size, as in /proc, is streamed")
        same = WriteRequest(exclusive=request.exclusive, mtime=info.mtime if request.is_move else None)
        upload = uploads.create(
            target, same, status.st_mode & 0o777, access_from=source if request.is_move else None
        )
        try:
            # The bound ends the loop even if another process keeps appending to the source.
            left = status.st_size
            while left and (piece := file.read(min(left, _COPY_PIECE))):
                upload.write(memoryview(piece))
                left -= len(piece)
            after = os.fstat(file.fileno())
            if (after.st_mtime_ns, after.st_size) != (status.st_mtime_ns, status.st_size):
                if request.is_move:
                    raise FileChangedError
                # The source changed during the copy. Declining makes the core stream it instead, and the core
                # can tell whether the file only grew or was edited.
                raise io.UnsupportedOperation("the core can tell growth from an edit")
            return upload.commit()
        finally:
            upload.abort()


def _rename(source: str, target: str, request: CopyRequest) -> None:
    # An exclusive move takes two steps, so it also keeps writers away from its source. Each folder is locked
    # once, and always in the same order, so that two moves do not wait for each other.
    paths = [target.rstrip("/")]
    if request.exclusive:
        by_folder = {os.path.realpath(os.path.dirname(path)): path for path in (source.rstrip("/"), *paths)}
        paths = [by_folder[folder] for folder in sorted(by_folder)]
    try:
        with contextlib.ExitStack() as locks:
            for path in paths:
                locks.enter_context(folder_lock(path, required=False))
            uploads.move(source, target, exclusive=request.exclusive)
    except OSError as error:
        if error.errno == errno.EXDEV:
            raise io.UnsupportedOperation("the paths are on different file systems") from None
        raise


plugin = Plugin(
    scheme="file",
    ops=Ops(
        stat=lambda path: describe(os.stat(path)),
        read=_read,
        list=_list,
        create=uploads.create,
        delete=_delete,
        delete_many=_delete_many,
        mkdir=os.mkdir,
        rmdir=os.rmdir,
        is_link=os.path.islink,
        real_path=os.path.realpath,
        open=_open,
        walk=_walk,
        copy=_copy,
        rename=_rename,
        append=uploads.append,
        traits=Traits(versions=True, exclusive_create=True, conditional_write=True, cacheable=False),
    ),
)
