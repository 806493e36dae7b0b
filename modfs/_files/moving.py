"""Renames and deletes single files."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable

from modfs._files.attributes import CopyOptions
from modfs._files.copying import Copied, on_server
from modfs._model.errors import os_error, unsupported
from modfs._model.info import Info
from modfs._model.urls import redact
from modfs._store.store import Location


def remove(location: Location) -> None:
    store, path = location.store, location.path
    store.driver.require("delete", path)
    store.names.check_file_name(path)
    try:
        store.delete(path)
    except FileNotFoundError as error:
        raise store.names.explain_absence(path, error) from None


def rename_on_server(source: Location, target: Location, info: Info, *, overwrite: bool) -> bool:
    """Renames with the store's own op. Returns False if the store has none that can make this move."""
    options = CopyOptions(exclusive=not overwrite, is_move=True)
    if on_server("rename", source, target, info, options) is None:
        return False
    if info.is_dir:
        source.store.forget_tree(source.path)
        target.store.forget_tree(target.path)
    return True


def temporary_beside(location: Location) -> Location:
    folder, slash, _ = location.path.rstrip("/").rpartition("/")
    return location._replace(path=f"{folder}{slash}.modfs-{os.urandom(8).hex()}.tmp")


def replace_link(target: Location, put: Callable[[Location], Copied]) -> Copied:
    """Replaces a link with the file that ``put`` writes. The file that the link points to is left alone."""
    store = target.store
    if not store.driver.has("rename"):
        store.delete(target.path)
        return put(target)
    staged = temporary_beside(target)
    copied = put(staged)
    try:
        if not rename_on_server(staged, target, Info(), overwrite=True):
            raise unsupported(target.url, "the store cannot rename a file over this link")
    except BaseException:
        with contextlib.suppress(OSError):
            store.delete(staged.path)
        raise
    return copied


def delete_copied(source: Location, target: Location, copied: Copied) -> None:
    """Deletes the source of a move, unless it is no longer what was copied, or its copy is not whole."""
    info = copied.source
    if not copied.was_streamed:
        # A caller who may not stat the target has to rely on the store's report that the copy succeeded.
        with contextlib.suppress(PermissionError):
            found = target.stat(fresh=True)
            kinds = found.checksums.keys() & info.checksums.keys()
            if found.size != info.size or any(found.checksums[k] != info.checksums[k] for k in kinds):
                reason = f"it is kept, as its copy {redact(target.url)!r} differs"
                raise os_error(errno.EIO, source.url, reason)
    with contextlib.suppress(FileNotFoundError):
        source.store.delete(source.path, None if source.store.is_link(source.path) else info.version)
