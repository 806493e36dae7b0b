"""Moves a file or a directory: by the store's own rename, or else by copying it and then deleting it."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import stat
from collections.abc import Iterator

from modfs._bulk import tree, tree_copy
from modfs._bulk.tree import Failures
from modfs._bulk.tree_copy import Job, Plan
from modfs._files import copying, moving
from modfs._files.attributes import CopyOptions
from modfs._files.copying import Copied
from modfs._model.errors import FileChangedError, os_error, tree_error
from modfs._model.info import DIRECTORY, MARKER_WITH_DATA, Info
from modfs._model.progress import SILENT, Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import as_directory
from modfs._runtime import mapping
from modfs._store.store import Locate, Location


def rename(
    locate: Locate, source: Location, target: Location, options: CopyOptions, progress: Progress = SILENT
) -> None:
    source.store.driver.require("delete", source.path)
    options, overwrite = dataclasses.replace(options, is_move=True), not options.exclusive
    if source.store.is_link(source.path) and source.server == target.server:
        copying.refuse_self_copy(source, target)
        if moving.rename_on_server(source, target, Info(), overwrite=overwrite):
            return
    info = source.stat(fresh=True)
    if info.is_dir:
        _rename_directory(locate, source, target, info, options, progress)
        return
    copying.refuse_self_copy(source, target)
    refuse_host_alias(source, target, info)
    copying.check_target(target, options)
    # The call or the target's options may ask for a change, such as another KMS key. A native rename would
    # not apply that change, so the file is copied instead.
    changes_properties = options.properties or target.store.properties != source.store.properties
    if not changes_properties and not options.changes_content_headers and not options.if_version:
        # If the file has changed since the stat, the copy below takes its new version.
        with contextlib.suppress(FileChangedError):
            if moving.rename_on_server(source, target, info, overwrite=overwrite):
                return
    progress.expect(info.size or 0)
    job = Job(source.url, target.url, info, target.store.is_link(target.path))
    moving.delete_copied(source, target, tree_copy.run_job(locate, job, options, progress))


def rename_recursively(
    locate: Locate, source: Location, target: Location, options: CopyOptions, progress: Progress = SILENT
) -> None:
    """Works like ``rename``, but treats an empty file with a directory's name as that directory's marker."""
    info = source.stat(fresh=True) if source.store.is_flat else DIRECTORY
    if info.is_dir or not tree.is_directory(source, info):
        rename(locate, source, target, options, progress)
    else:
        rename(locate, source.as_directory(), target, options, progress)
        source.store.delete(source.path, info.version)


def refuse_host_alias(source: Location, target: Location, info: Info) -> None:
    """Raises if the target may be the source itself under another host name.

    Two host names can lead to one server, where a move would overwrite the file and then delete it.
    """
    is_same_scheme = source.store.connection.scheme == target.store.connection.scheme
    paths = {
        each.path.partition("/")[2] if each.store.traits.hosts else each.path for each in (source, target)
    }
    if is_same_scheme and len(paths) == 1:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            found = target.stat(fresh=True)
            if (found.size, int(found.mtime or 0), found.version) == (
                info.size,
                int(info.mtime or 0),
                info.version,
            ):
                raise os_error(errno.EINVAL, target.url, "it may be the same file under another host name")


def _rename_directory(
    locate: Locate, source: Location, target: Location, info: Info, options: CopyOptions, progress: Progress
) -> None:
    tree.require_removable(source)
    tree_copy.check_copy(source, target, options)
    # An existing target is refused here, since a plugin's rename may ignore the request not to overwrite.
    if options.exclusive:
        with contextlib.suppress(FileNotFoundError):
            target.stat(fresh=True)
            raise os_error(errno.EEXIST, target.url)
    if source.store.is_flat:
        require_empty(target)
    if _is_real(source, info) and moving.rename_on_server(
        source, target, info, overwrite=not options.exclusive
    ):
        return
    if not source.store.is_flat:
        require_empty(target)
    entries = list(source.store.names.descendants(source.path))
    for name, found in entries:
        if found is MARKER_WITH_DATA:
            reason = "a key that ends in a slash holds data, which a rename would lose"
            raise os_error(errno.EINVAL, as_directory(source.url) + name, reason)
    listed = Plan.of(entries)
    # What lies behind a link is copied, but only the link is deleted.
    owned = tree_copy.plan(source, follow_links=False) if source.store.driver.has("is_link") else listed
    move_plan(locate, source, target, listed, Plan(owned.files, ["", *owned.folders]), options, progress)


@contextlib.contextmanager
def _keeping_folder_modes(source: Location, target: Location, listed: Plan) -> Iterator[None]:
    """Gives the local folders that a move creates the permissions of their sources."""
    if not (source.store.is_native and target.store.is_native):
        yield
        return
    old, new = as_directory(source.path), as_directory(target.path)
    created = [name for name in ("", *listed.directories()) if not os.path.lexists(new + name)]
    modes = {name: stat.S_IMODE(os.stat(old + name).st_mode) for name in created}
    # The modes are set at the end, since a folder may be read-only. Until then a new tree is private.
    if "" in modes:
        target.store.names.makedirs(target.path)
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            os.chmod(new, 0o700)
    try:
        yield
    finally:
        for name in sorted(modes, reverse=True):
            with contextlib.suppress(OSError):
                os.chmod(new + name, modes[name])


def _is_real(directory: Location, info: Info) -> bool:
    """Says whether the directory exists in its own right, so that the store may be able to rename it.

    On a flat store, a directory is usually only a prefix of keys. It counts as real only if the plugin's own
    ``stat`` reports it.
    """
    store = directory.store
    if not store.is_flat or info is not DIRECTORY:
        return True
    if directory.path.endswith("/") and store.driver.has("rename"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return store.driver.stat(directory.path[:-1]).is_dir
    return False


def require_empty(target: Location) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not target.stat(fresh=True).is_dir:
            raise os_error(errno.ENOTDIR, target.url)
        if target.store.is_link(target.path):
            raise os_error(errno.ENOTDIR, target.url, "it is a symbolic link")
        if next(target.store.names.children(target.path), None):
            raise os_error(errno.ENOTEMPTY, target.url)


def move_plan(
    locate: Locate,
    source: Location,
    target: Location,
    listed: Plan,
    owned: Plan,
    options: CopyOptions,
    progress: Progress,
) -> None:
    """Copies what is ``listed``, and deletes what is ``owned`` only if every copy has succeeded.

    ``owned`` is the part of the source to delete. It leaves out what was reached through a link.
    """
    sources, targets, failures = as_directory(source.url), as_directory(target.url), Failures()
    # If two host names lead to the same tree, every file is its own target, so checking one is enough.
    for name, info in listed.files[:1]:
        refuse_host_alias(locate(sources + name), locate(targets + name), info)
    progress.expect(listed.size())
    with _keeping_folder_modes(source, target, listed):
        copied = tree_copy.copy_plan(locate, source, target, listed, options, progress=progress)
    # A link to a folder is a folder in ``listed`` but a file in ``owned``. It is marked as copied so that the
    # link is deleted below.
    for name in listed.folders:
        if source.store.is_link(as_directory(source.path) + name):
            copied[name[:-1]] = Copied(Info(), was_streamed=True)

    def delete(name: str) -> None:
        moving.delete_copied(locate(sources + name), locate(targets + name), copied[name])

    names = (name for name, _ in owned.files if name in copied)
    for name, done in mapping.as_completed(delete, names, TUNING.files_at_once, lane=source.channel.lane):
        if isinstance(done.error, Exception):
            failures[sources + name] = done.error
    tree.remove_folders(locate, source, owned.folders, failures)
    if failures:
        raise tree_error(source.url, "delete, after copying it,", failures)
