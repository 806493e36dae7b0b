"""Walking, copying, moving and deleting directory trees."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import NamedTuple, TypeVar

from modfs import _files, _pool
from modfs._engine import Engine
from modfs._errors import ABSENT, FileChangedError, label, os_error, tree_error
from modfs._info import Info, located
from modfs._layers.backend import Place
from modfs._layers.driver import Entry
from modfs._settings import MIB
from modfs._urls import as_directory, is_plain_relative

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Failures = dict[str, Exception]

_FILES_AT_ONCE = 64
_LARGE_FILE, _LARGE_FILES_AT_ONCE = 4 * MIB, 4  # each has parallel parts, and their memory, of its own
_TASKS_AT_ONCE = 1024
_DELETE_BATCH = 1000


def child_url(directory_url: str, name: str, *, clashes: bool = False) -> str:
    """A directory keeps its slash only where the URL would otherwise name something else."""
    url = directory_url + name
    return url if clashes or url.endswith("//") else url.removesuffix("/")


def scandir(place: Place) -> Iterator[Info]:
    base = place.backend.prefix + as_directory(place.path)
    files: list[str] = []  # in a sorted listing, those that a later "name/" could still clash with
    for name, info in place.backend.names.children(place.path):
        while files and not name.startswith(files[-1]):
            files.pop()
        if info.is_dir:
            yield located(info, child_url(base, name, clashes=name[:-1] in files), name[:-1])
        else:
            files.append(name)
            yield located(info, base + name, name)


def walk(place: Place) -> Iterator[tuple[str, list[str], list[str]]]:
    backend = place.backend
    if native := backend.connection.ops.walk:
        try:
            for folder, folders, files in native(place.path):
                for names in (folders, files):
                    names.sort()  # type: ignore[attr-defined]
                yield backend.prefix + folder, folders, files  # type: ignore[misc]
        except OSError as error:
            raise label(error, backend.prefix + (error.filename or place.path)) from None
        return
    pending = [(place.url, as_directory(place.path))]
    while pending:
        url, directory = pending.pop()
        try:
            listed = sorted(name for name, _ in backend.names.children(directory, names_only=True))
        except ABSENT:
            if url == place.url:
                raise
            continue  # deleted since its parent was listed
        folders = sorted(name[:-1] for name in listed if name.endswith("/"))
        files = [name for name in listed if not name.endswith("/")]
        clashing = set(files)
        yield url, folders, files
        for name in reversed(folders):
            if not backend.is_link(directory + name):
                url = child_url(backend.prefix + directory, name + "/", clashes=name in clashing)
                pending.append((url, f"{directory}{name}/"))


def _each(
    action: Callable[[_Item], _Result], items: Iterable[_Item], limit: int
) -> Iterator[tuple[_Item, Future[_Result]]]:
    return _pool.map_as_completed(lambda item: _pool.submit(action, item), items, limit)


def _require_directory(place: Place) -> None:
    if not place.backend.fresh_stat(place.path).is_dir:
        raise os_error(errno.ENOTDIR, place.url)


def _require_removable(place: Place) -> None:
    place.backend.driver.require("delete", place.path)
    if place.backend.is_link(place.path):
        raise os_error(errno.ENOTDIR, place.url, "it is a symbolic link; use remove")
    _require_directory(place)
    if place.backend.names.is_protected(place.path):
        raise os_error(errno.EPERM, place.url, "modfs never removes a bucket or a root; name what is in it")


def rmtree(engine: Engine, place: Place) -> None:
    _require_removable(place)
    folders = [""]

    def files() -> Iterator[str]:
        for name, info in place.backend.names.descendants(place.path, follow_links=False, names_only=True):
            if info.is_dir:
                folders.append(name)
            else:
                yield name

    delete_names(engine, place, files(), folders)


def delete_names(engine: Engine, tree: Place, files: Iterable[str], folders: list[str]) -> None:
    """``folders`` is read only once ``files`` has run out."""
    failures, root = Failures(), as_directory(tree.path)
    _delete(engine, tree, (root + name for name in files), failures)
    _remove_folders(engine, tree, folders, failures)
    if failures:
        raise tree_error(tree.url, "delete", failures)


def _delete(engine: Engine, tree: Place, paths: Iterable[str], failures: Failures) -> None:
    prefix = tree.backend.prefix
    size = _DELETE_BATCH if tree.backend.driver.has("delete_many") else 1 if tree.backend.is_cached else 256

    def batches() -> Iterator[tuple[Place, list[str]]]:
        for backend, run in itertools.groupby(paths, lambda path: engine.locate(prefix + path).backend):
            while batch := list(itertools.islice(run, size)):
                yield Place(backend, batch[0]), batch

    limit = 8 if size > 1 else _FILES_AT_ONCE
    for (_, batch), done in _each(lambda item: item[0].backend.delete_many(item[1]), batches(), limit):
        try:
            failures.update((prefix + path, error) for path, error in done.result().items())
        except Exception as error:
            failures.update((prefix + path, error) for path in batch)


def _remove_folders(engine: Engine, tree: Place, names: list[str], failures: Failures) -> None:
    backend, root = tree.backend, as_directory(tree.path)
    if backend.is_flat:
        _delete(engine, tree, [root + name for name in names if root + name], failures)
        return
    for name in sorted(names, key=len, reverse=True):
        try:
            backend.names.rmdir(root + name)
        except FileNotFoundError:
            pass
        except OSError as error:
            if not (failures and error.errno == errno.ENOTEMPTY):  # that only follows from the others
                failures[backend.prefix + root + name] = error


class Plan(NamedTuple):
    """A tree as it was listed. Names are relative, and a folder's ends in a slash."""

    files: list[Entry]
    folders: list[str]

    def parents(self) -> set[str]:
        """The folders that hold something, which on a flat store need no marker."""
        names = [name for name, _ in self.files] + self.folders
        return {name[: at + 1] for name in names for at, char in enumerate(name[:-1]) if char == "/"}

    def directories(self) -> set[str]:
        return self.parents().union(self.folders)


def plan(place: Place, *, follow_links: bool = True) -> Plan:
    entries = list(place.backend.names.descendants(place.path, follow_links=follow_links))
    return Plan(
        [entry for entry in entries if not entry[1].is_dir], [n for n, info in entries if info.is_dir]
    )


def is_inside(inner: Place, outer: Place) -> bool:
    if inner.backend.connection.scheme != outer.backend.connection.scheme:
        return False
    paths = [as_directory(place.backend.real_path(place.path)) for place in (inner, outer)]
    return paths[0].startswith(paths[1])


def check_copy(source: Place, target: Place) -> None:
    _require_directory(source)
    target.backend.driver.require("create", target.path)
    if is_inside(target, source):
        raise os_error(errno.EINVAL, target.url, "cannot copy or move a directory into itself")


def _copy_task(engine: Engine, source_url: str, target_url: str, listed: Info, overwrite: bool) -> Info:
    """Runs on a thread, or on a worker of the caller's executor."""
    source, target = engine.locate(source_url), engine.locate(target_url)
    # A listing may lack the attributes that a copy has to keep.
    complete = listed.metadata is not None or not source.backend.traits.attributes
    info = listed if complete and listed.size is not None else _files.file_info(source)
    if source.backend.is_native and info.version is None:
        raise os_error(errno.EINVAL, source_url, "it is a pipe, a socket or a device")
    return source.describe(_files.copy_file(source, target, info, overwrite=overwrite))


def _portable_url(place: Place) -> str:
    """Another process may have another working directory."""
    return as_directory(place.url if place.backend.prefix else os.path.abspath(place.path))


def _prepare_target(target: Place, tree: Plan, failures: Failures) -> list[Entry]:
    """Makes the directories, and returns the files that may be copied."""
    backend, root = target.backend, as_directory(target.path)
    if backend.is_flat:
        with contextlib.suppress(PermissionError):
            if backend.names.is_file(target.path):
                raise os_error(errno.EEXIST, target.url, "a file has the directory's name")
        empty = [root + name for name in set(tree.folders) - tree.parents()] if any(tree) else [root]
        for marker, done in _each(backend.put_marker, filter(None, empty), _FILES_AT_ONCE):
            if isinstance(error := done.exception(), Exception):
                failures[backend.prefix + marker] = error
        return tree.files
    backend.names.makedirs(target.path)
    inside, made = as_directory(backend.real_path(target.path)), {""}
    allowed = []
    for name, info in [*((folder, None) for folder in tree.folders), *tree.files]:
        try:
            if not is_plain_relative(name):
                raise os_error(errno.EINVAL, target.url, f"a file system has no place for the name {name!r}")
            if not as_directory(backend.real_path(root + name)).startswith(inside):
                raise os_error(errno.EINVAL, target.url, f"a link leads {name!r} out of the target folder")
            if (folder := name.rpartition("/")[0]) not in made:
                backend.names.makedirs(root + folder)
                made.add(folder)
            if info is not None:
                allowed.append((name, info))
        except (OSError, ValueError) as error:
            failures[backend.prefix + root + name] = error
    return allowed


def copy_plan(
    engine: Engine,
    source: Place,
    target: Place,
    tree: Plan,
    *,
    overwrite: bool,
    progress: Callable[[Info], object] | None = None,
    executor: Executor | None = None,
) -> dict[str, Info]:
    """Copies all that can be, and then raises TreeError if anything could not. Returns what it copied."""
    failures, copied = Failures(), {}
    if is_inside(source, target):
        outer, inner = (as_directory(place.backend.real_path(place.path)) for place in (target, source))
        if any((outer + name).startswith(inner) for name, _ in tree.files):
            raise os_error(errno.EINVAL, target.url, "the copy would write into its own source")
    files = _prepare_target(target, tree, failures)
    sources, targets = as_directory(source.url), as_directory(target.url)
    bases = (_portable_url(source), _portable_url(target)) if executor else (sources, targets)

    def launch(entry: Entry) -> Future[Info]:
        submit = executor.submit if executor else _pool.submit
        return submit(_copy_task, engine, bases[0] + entry[0], bases[1] + entry[0], entry[1], overwrite)

    rounds = [(files, _TASKS_AT_ONCE)]
    if not executor:
        small = [entry for entry in files if (entry[1].size or 0) < _LARGE_FILE]
        large = [entry for entry in files if (entry[1].size or 0) >= _LARGE_FILE]
        at_once = max(8, source.backend.concurrency, target.backend.concurrency)
        rounds = [(small, at_once), (large, _LARGE_FILES_AT_ONCE)]
    try:
        for entries, limit in rounds:
            for (name, _), done in _pool.map_as_completed(launch, entries, limit):
                try:
                    copied[name] = done.result()
                except Exception as error:
                    failures[sources + name] = error
                    continue
                if progress:
                    progress(copied[name])
    finally:
        if executor:  # its workers may be other processes
            target.backend.forget_tree(target.path, everywhere=True)
    if failures:
        raise tree_error(source.url, "copy", failures)
    return copied


def rename(engine: Engine, source: Place, target: Place, *, overwrite: bool) -> None:
    source.backend.driver.require("delete", source.path)
    is_link = source.backend.is_link(source.path)
    if is_link and _files.is_same_store(source, target):
        _files.refuse_self_copy(source, target)
        if _files.rename_natively(source, target, Info(), overwrite=overwrite):
            return
    info = source.backend.fresh_stat(source.path)
    if info.is_dir:
        _rename_directory(engine, source, target, info, overwrite)
        return
    _files.refuse_self_copy(source, target)
    _files.check_target(target, overwrite=overwrite)
    with contextlib.suppress(FileChangedError):  # the copy below moves on to the new version
        if _files.rename_natively(source, target, info, overwrite=overwrite):
            return
    _files.delete_copied(source, _files.copy_file(source, target, info, overwrite=overwrite))


def _rename_directory(engine: Engine, source: Place, target: Place, info: Info, overwrite: bool) -> None:
    _require_removable(source)
    check_copy(source, target)
    if not source.backend.is_flat and _files.rename_natively(source, target, info, overwrite=overwrite):
        return
    with contextlib.suppress(FileNotFoundError):
        existing = target.backend.fresh_stat(target.path)
        if not overwrite or not existing.is_dir:
            raise os_error(errno.ENOTDIR if overwrite else errno.EEXIST, target.url)
        if next(target.backend.names.children(target.path), None):
            raise os_error(errno.ENOTEMPTY, target.url)
    tree = plan(source)
    # What lies behind a link is copied, but only the link is deleted.
    owned = plan(source, follow_links=False) if source.backend.driver.has("is_link") else tree
    copied = copy_plan(engine, source, target, tree, overwrite=overwrite)
    copied.update(
        (name[:-1], Info()) for name in tree.folders if source.backend.is_link(source.path + "/" + name)
    )
    base, failures = as_directory(source.url), Failures()

    def delete(name: str) -> None:
        _files.delete_copied(engine.locate(base + name), copied[name])

    for name, done in _each(delete, (name for name, _ in owned.files if name in copied), _FILES_AT_ONCE):
        if isinstance(error := done.exception(), Exception):
            failures[base + name] = error
    _remove_folders(engine, source, ["", *owned.folders], failures)
    if failures:
        raise tree_error(source.url, "delete, after copying it,", failures)
