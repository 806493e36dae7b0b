"""Walking and deleting directory trees."""

from __future__ import annotations

import contextlib
import errno
import itertools
from collections.abc import Iterable, Iterator

from modfs._model.errors import ABSENT, label, os_error, tree_error
from modfs._model.info import Info, located
from modfs._model.tuning import TUNING
from modfs._model.urls import as_directory
from modfs._runtime import mapping
from modfs._store.store import Locate, Location, Store

Failures = dict[str, Exception]


def child_url(directory_url: str, name: str, *, clashes: bool = False) -> str:
    """Returns the URL of a directory's entry, normally without a trailing slash.

    The slash stays where the URL would otherwise name something else, as when a file has the same name
    (``clashes``).
    """
    url = directory_url + name
    return url if clashes or url.endswith("//") else url.removesuffix("/")


def scandir(location: Location) -> Iterator[Info]:
    base = location.store.prefix + as_directory(location.path)
    # This stack holds the files that a later directory "name/" could still clash with. In a sorted listing,
    # a file can still clash only if its name is a prefix of the current name, so the stack stays small.
    files: list[str] = []
    for name, info in location.store.names.children(location.path):
        while files and not name.startswith(files[-1]):
            files.pop()
        if info.is_dir:
            yield located(info, child_url(base, name, clashes=name[:-1] in files), name[:-1])
        else:
            files.append(name)
            yield located(info, base + name, name)


def walk(location: Location) -> Iterator[tuple[str, list[str], list[str]]]:
    store = location.store
    if native := store.connection.ops.walk:
        try:
            for folder, folders, files in native(location.path):
                for names in (folders, files):
                    names.sort()  # type: ignore[attr-defined]
                yield store.prefix + folder, folders, files  # type: ignore[misc]
        except OSError as error:
            raise label(error, store.prefix + (error.filename or location.path)) from None
        return
    pending = [(location.url, as_directory(location.path))]
    while pending:
        url, directory = pending.pop()
        try:
            listed = sorted(name for name, _ in store.names.children(directory, names_only=True))
        except ABSENT:
            if url == location.url:
                raise
            continue  # The directory was deleted after its parent was listed.
        folders = sorted(name[:-1] for name in listed if name.endswith("/"))
        files = [name for name in listed if not name.endswith("/")]
        clashing = set(files)
        yield url, folders, files
        for name in reversed(folders):
            if not store.is_link(directory + name):
                url = child_url(store.prefix + directory, name + "/", clashes=name in clashing)
                pending.append((url, f"{directory}{name}/"))


def has_directory_beside(location: Location) -> bool:
    """Says whether a directory has the same name as this file, which is possible on a flat store."""
    if not location.store.is_flat:
        return False
    try:
        return location.store.names.is_dir(as_directory(location.path))
    except PermissionError:
        return False


def is_directory(location: Location, info: Info) -> bool:
    """Says whether a recursive command, whose argument has this Info, is to work on a directory.

    Some tools mark a directory with an empty file of its name. If that file has data, the name is
    ambiguous, and this raises.
    """
    if info.is_dir or not has_directory_beside(location):
        return info.is_dir
    if info.size:
        reason = "both a file and a directory have this name; add a slash for the directory"
        raise os_error(errno.EINVAL, location.url, reason)
    return True


def require_directory(location: Location) -> None:
    if not location.stat(fresh=True).is_dir and not has_directory_beside(location):
        raise os_error(errno.ENOTDIR, location.url)


def require_removable(location: Location) -> None:
    location.store.driver.require("delete", location.path)
    if location.store.is_link(location.path):
        raise os_error(errno.ENOTDIR, location.url, "it is a symbolic link; use remove")
    if not location.store.is_flat and location.path.rstrip("/").rpartition("/")[2] in (".", ".."):
        raise os_error(errno.EINVAL, location.url, "a directory cannot be removed by the name '.' or '..'")
    require_directory(location)
    if location.store.names.is_protected(location.path):
        raise os_error(
            errno.EPERM,
            location.url,
            "modfs never empties a bucket or a root by its name; delete what is in it, and then use rmdir",
        )


def rmtree(locate: Locate, location: Location) -> None:
    require_removable(location)
    folders = [""]

    def files() -> Iterator[str]:
        for name, info in location.store.names.descendants(
            location.path, follow_links=False, names_only=True
        ):
            if info.is_dir:
                folders.append(name)
            else:
                yield name

    delete_names(locate, location, files(), folders)


def delete_names(locate: Locate, tree: Location, files: Iterable[str], folders: list[str]) -> None:
    """Deletes the files and then the folders, and raises TreeError if any could not be deleted.

    ``folders`` is read only after ``files`` is exhausted, so the iterator of files may still append to it.
    """
    failures, root = Failures(), as_directory(tree.path)
    _delete(locate, tree, (root + name for name in files), failures)
    remove_folders(locate, tree, folders, failures)
    if failures:
        raise tree_error(tree.url, "delete", failures)


def _delete(locate: Locate, tree: Location, paths: Iterable[str], failures: Failures) -> None:
    prefix = tree.store.prefix
    if tree.store.driver.has("delete_many"):
        size = TUNING.delete_batch
    elif tree.store.is_cached:
        size = 1  # Each deletion is a request, so each gets its own task and they run concurrently.
    else:
        size = 256  # These deletions are too quick to be worth a task each.

    def place_of(path: str) -> Location:
        # A subfolder may have options of its own, such as credentials. If they name another endpoint, its
        # file of this name is not the one that was listed.
        found = locate(prefix + path)
        return found if found.store.identity == tree.store.identity else Location(tree.store, path)

    def batches() -> Iterator[tuple[Location, list[str]]]:
        for _, run in itertools.groupby(paths, lambda path: place_of(path).server):
            while batch := list(itertools.islice(run, size)):
                yield place_of(batch[0]), batch

    limit = TUNING.uncached_at_once if size > 1 else TUNING.files_at_once
    for (_, batch), done in mapping.as_completed(
        lambda item: item[0].store.delete_many(item[1]), batches(), limit, lane=tree.channel.lane
    ):
        failed = dict.fromkeys(batch, done.error) if isinstance(done.error, Exception) else done.result()
        failures.update((prefix + path, error) for path, error in failed.items())


def _sweep(store: Store, directory: str, failures: Failures) -> None:
    """Deletes a directory's marker, and the emptied directories that some flat stores keep with no marker."""
    with contextlib.suppress(*ABSENT, PermissionError):
        for name in [name for name, info in store.names.children(directory) if info.is_dir]:
            _sweep(store, directory + name, failures)
    if directory:
        failures.update(
            (store.prefix + path, error) for path, error in store.delete_many([directory]).items()
        )


def _depth(name: str) -> int:
    return name.count("/")


def remove_folders(locate: Locate, tree: Location, names: list[str], failures: Failures) -> None:
    store, root = tree.store, as_directory(tree.path)
    if store.is_flat:
        # The deepest folders go first, since an Azure account with a hierarchical namespace deletes a folder
        # only if it is empty.
        by_depth = sorted(filter(None, names), key=_depth, reverse=True)
        for _, level in itertools.groupby(by_depth, _depth):
            _delete(locate, tree, [root + name for name in level], failures)
        if "" in names and not failures:
            _sweep(store, root, failures)
        return
    for name in sorted(names, key=len, reverse=True):
        try:
            store.names.rmdir(root + name)
        except FileNotFoundError:
            pass
        except OSError as error:
            # A folder that is not empty after earlier failures is their consequence, and not a new error.
            if not (failures and error.errno == errno.ENOTEMPTY):
                failures[store.prefix + root + name] = error
