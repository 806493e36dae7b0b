"""Carries out a plan's deletes, in bulk where the store can."""

from __future__ import annotations

import contextlib
import errno
import itertools
from collections.abc import Iterable, Iterator, Sequence

from modfs._model.errors import ABSENT
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._model.urls import as_directory
from modfs._plan.values import Form, Item
from modfs._runtime import mapping
from modfs._runtime.tasks import flatten, wait
from modfs._store import deletes
from modfs._store.listing import rolled_up
from modfs._store.store import Locate, Location, Store, with_own_options

Failures = dict[str, Exception]
_Listed = tuple[Location, Info | None]  # This is a file, with what was seen of it.


def remove(location: Location) -> None:
    """Deletes one file, which must exist."""
    store, path = location.store, location.path
    wait(store.check_file_name(path))
    try:
        wait(deletes.delete(location))
    except FileNotFoundError as error:
        raise wait(store.explain_absence(path, error)) from None


def delete_versions(locate: Locate, files: Sequence[tuple[Item, str | None]]) -> Failures:
    """Deletes each file unless it is no longer at its version."""
    if not files:
        return {}

    async def delete(file: tuple[Item, Location, str | None]) -> None:
        _, location, version = file
        with contextlib.suppress(FileNotFoundError):
            await deletes.delete(location, None if await location.store.is_link(location.path) else version)

    located = ((item, with_own_options(locate, item.location), version) for item, version in files)
    outcomes = mapping.as_completed(
        lambda file: file[1].store.run(delete, file),
        located,
        TUNING.files_at_once,
        is_inline=all(item.root.store.is_inline for item, _ in files),
    )
    return {item.location.url: error for (item, _, _), error in outcomes if error}


def delete_items(locate: Locate, items: Sequence[Item], failures: Failures) -> None:
    files = (
        (_as_file(item), item.info) for item in items if item.form not in (Form.FOLDER, Form.DATA_IN_MARKER)
    )
    _delete_files(locate, files, failures)
    folders = [item.location for item in items if item.form in (Form.FOLDER, Form.DATA_IN_MARKER)]
    _remove_listed_folders(locate, folders, failures)


def delete_tree(locate: Locate, tree: Location, failures: Failures) -> None:
    store, root, folders = tree.store, as_directory(tree.path), list[Location]()

    def files() -> Iterator[_Listed]:
        for name, info in flatten(store.descendants(root, follow_links=False, names_only=True)):
            if info.is_dir:
                folders.append(Location(store, root + name))
            else:
                yield Location(store, root + name), info

    # The tree may have gone with another one that the same plan has deleted.
    with contextlib.suppress(*ABSENT):
        _delete_files(locate, files(), failures)
    _remove_listed_folders(locate, folders, failures)
    remove_folders([tree], failures)


def discard(locate: Locate, location: Location) -> None:
    """Deletes a temporary file or folder, if it is there."""
    if location.path.endswith("/"):
        delete_tree(locate, location, Failures())
    else:
        wait(deletes.delete_many(location.store, {location.path: None}))


def remove_folders(folders: Iterable[Location], failures: Failures) -> None:
    """Removes folders that should be empty by now."""
    for store, path, _ in sorted(folders, key=_depth, reverse=True):
        if not store.is_flat or wait(store.is_protected(path)):
            _rmdir(store, path, failures)
        elif not failures:
            _sweep(store, as_directory(path), failures)


def _as_file(item: Item) -> Location:
    location = item.location
    return location._replace(path=location.path[:-1]) if item.form is Form.LINKED_FOLDER else location


def _depth(folder: Location) -> int:
    return as_directory(folder.path).count("/")


def _delete_files(locate: Locate, files: Iterable[_Listed], failures: Failures) -> None:
    def batches() -> Iterator[tuple[Store, deletes.Listed]]:
        located = ((with_own_options(locate, file), info) for file, info in files)
        for (store, _), run in itertools.groupby(located, lambda each: (each[0].store, each[0].server)):
            while batch := {file.path: info for file, info in itertools.islice(run, _batch_size(store))}:
                yield store, batch

    waiting = batches()
    if (first := next(waiting, None)) is None:
        return
    leading = first[0]
    limit = TUNING.uncached_at_once if _batch_size(leading) > 1 else TUNING.files_at_once
    for (store, paths), outcome in mapping.as_completed(
        lambda batch: deletes.delete_many(*batch),
        itertools.chain([first], waiting),
        limit,
        is_inline=leading.is_inline,
    ):
        failed = dict.fromkeys(paths, outcome) if isinstance(outcome, Exception) else outcome
        failures.update((store.prefix + path, error) for path, error in failed.items())


def _batch_size(store: Store) -> int:
    if store.is_inline:
        return TUNING.inline_delete_batch
    if store.has("delete_many"):
        return TUNING.delete_batch
    # A remote delete is a request, so each gets a task of its own. Others are too quick to be worth one.
    return 1 if store.is_cached else 256


def _remove_listed_folders(locate: Locate, folders: list[Location], failures: Failures) -> None:
    # The deepest go first, also on a flat store: a hierarchical Azure account deletes only an empty folder.
    for _, level in itertools.groupby(sorted(folders, key=_depth, reverse=True), _depth):
        markers = []
        for folder in level:
            if folder.store.is_flat:
                markers.append((folder, None))
            else:
                _rmdir(folder.store, folder.path, failures)
        _delete_files(locate, markers, failures)


def _rmdir(store: Store, path: str, failures: Failures) -> None:
    try:
        wait(store.rmdir(path))
    except FileNotFoundError:
        pass
    except OSError as error:
        # A folder that is not empty after earlier failures is their consequence, and not a new error.
        if not (failures and error.errno == errno.ENOTEMPTY):
            failures[store.prefix + path] = error


def _sweep(store: Store, directory: str, failures: Failures) -> None:
    """Deletes a directory's marker, and the emptied directories that some flat stores keep with no marker."""
    with contextlib.suppress(*ABSENT, PermissionError):
        entries = flatten(rolled_up(store.pages("list", directory)))
        for name in [name for name, info in entries if name and info.is_dir]:
            _sweep(store, directory + name, failures)
    if directory:
        failures.update(
            (store.prefix + path, error)
            for path, error in wait(deletes.delete_many(store, {directory: None})).items()
        )
