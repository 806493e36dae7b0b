"""Lists all the keys under a directory of a flat store.

The pages of one listing can only be requested one after another, which is slow for a large tree. So if the
first page shows that the folders are large, each folder gets a listing of its own, and those run in parallel.
The keys of the first page are not yielded a second time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from modfs._model.info import DIRECTORY
from modfs._model.tuning import TUNING
from modfs._runtime import mapping
from modfs._store.driver import Driver, Entry


def all_keys(driver: Driver, directory: str, names_only: bool) -> Iterator[Entry]:
    pages = driver.pages("list_recursive", directory, names_only=names_only)
    page, has_more = next(pages)
    first = list(page) if has_more else []
    yield from first if has_more else page
    folders = {name.partition("/")[0] for name, _ in first}
    if (
        not has_more
        or len(first) < len(folders) * TUNING.keys_per_listing
        or not driver.connection.ops.traits.cacheable
    ):
        for entries, _ in pages:
            yield from entries
        return
    seen = {name for name, _ in first}
    yield from (entry for entry in _by_folder(driver, directory, names_only) if entry[0] not in seen)


def _by_folder(driver: Driver, directory: str, names_only: bool) -> Iterator[Entry]:
    def begin(entry: Entry) -> Iterator[Entry]:
        """Lists a folder's first keys on a worker. To bound memory, the rest are listed on demand."""
        name = entry[0]
        keys = ((name + key, info) for key, info in all_keys(driver, directory + name, names_only))
        return itertools.chain(list(itertools.islice(keys, TUNING.keys_ahead)), keys)

    level = rolled_up(driver.entries("list", directory, names_only=names_only))
    for is_folder, entries in itertools.groupby(level, lambda entry: entry[0].endswith("/")):
        if is_folder:
            yield from itertools.chain.from_iterable(
                mapping.in_order(
                    begin, entries, TUNING.requests_per_call, lane=driver.connection.channel(directory).lane
                )
            )
        else:
            yield from entries


def rolled_up(entries: Iterator[Entry]) -> Iterator[Entry]:
    """Reduces entries to one directory level, by replacing the deeper keys with their top folder.

    This allows a simple plugin's ``list`` op to return every key below the directory.
    """
    seen: set[str] = set()
    for entry in entries:
        folder, slash, _ = entry[0].partition("/")
        if not slash:
            yield entry
        elif folder not in seen:
            seen.add(folder)
            yield folder + "/", DIRECTORY
