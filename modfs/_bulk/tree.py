"""Lists and walks directory trees."""

from __future__ import annotations

from collections.abc import Iterator

from modfs._model.errors import ABSENT, label
from modfs._model.info import Info, located
from modfs._model.urls import as_directory
from modfs._runtime.tasks import flatten, wait
from modfs._store.store import Location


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
    for name, info in flatten(location.store.children(location.path)):
        while files and not name.startswith(files[-1]):
            files.pop()
        if info.is_dir:
            yield located(info, child_url(base, name, clashes=name[:-1] in files), name[:-1])
        else:
            files.append(name)
            yield located(info, base + name, name)


def walk(location: Location) -> Iterator[tuple[str, list[str], list[str]]]:
    store = location.store
    if native := store.ops.walk:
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
            listed = sorted(name for name, _ in flatten(store.children(directory, names_only=True)))
        except ABSENT:
            if url == location.url:
                raise
            continue  # The directory was deleted after its parent was listed.
        folders = sorted(name[:-1] for name in listed if name.endswith("/"))
        files = [name for name in listed if not name.endswith("/")]
        clashing = set(files)
        yield url, folders, files
        for name in reversed(folders):
            if not wait(store.is_link(directory + name)):
                url = child_url(store.prefix + directory, name + "/", clashes=name in clashing)
                pending.append((url, f"{directory}{name}/"))


async def has_directory_beside(location: Location) -> bool:
    """Says whether a directory has the same name as this file, which is possible on a flat store."""
    if not location.store.is_flat:
        return False
    try:
        return await location.store.is_dir(as_directory(location.path))
    except PermissionError:
        return False
