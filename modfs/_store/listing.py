"""Helpers for listings, and the listing of all the keys under a directory of a flat store.

The pages of one listing can only be requested one after another, which is slow for a large tree. So if the
first page shows that the folders are large, each folder gets a listing of its own, and those run in parallel.
The keys of the first page are not yielded a second time.
"""

from __future__ import annotations

import contextlib
import itertools

from modfs._model.info import DIRECTORY
from modfs._model.tuning import TUNING
from modfs._runtime import mapping
from modfs._store.driver import Driver, Entry, Listing


async def collect(listing: Listing, least: float = float("inf")) -> list[Entry]:
    """Returns a listing's entries. It stops at the end of the batch that brings them to ``least``."""
    found: list[Entry] = []
    while len(found) < least and (batch := await anext(listing, None)) is not None:
        found += batch
    return found


async def all_keys(store: Driver, directory: str, names_only: bool) -> Listing:
    pages = store.pages("list_recursive", directory, names_only=names_only)
    yield (first := await anext(pages))
    folders = {name.partition("/")[0] for name, _ in first} if first.has_more else ()
    if not folders or len(first) < len(folders) * TUNING.keys_per_listing or not store.traits.cacheable:
        async for page in pages:
            yield page
        return
    seen = {name for name, _ in first}
    async for batch in _by_folder(store, directory, names_only):
        yield [entry for entry in batch if entry[0] not in seen]


async def _by_folder(store: Driver, directory: str, names_only: bool) -> Listing:
    async def begin(entry: Entry) -> tuple[list[Entry], Listing]:
        """Lists a folder's first keys. To bound memory, the rest are listed on demand."""
        keys = all_keys(store, directory + entry[0], names_only)
        return await collect(keys, TUNING.keys_ahead), keys

    async for level in rolled_up(store.pages("list", directory, names_only=names_only)):
        for is_folder, entries in itertools.groupby(level, lambda entry: entry[0].endswith("/")):
            if not is_folder:
                yield list(entries)
                continue
            async with contextlib.aclosing(
                mapping.batches(begin, entries, TUNING.requests_per_call)
            ) as begun:
                async for batch in begun:
                    for (folder, _), task in batch:
                        first, rest = task.result()
                        yield [(folder + name, info) for name, info in first]
                        async for page in rest:
                            yield [(folder + name, info) for name, info in page]


async def rolled_up(listing: Listing) -> Listing:
    """Reduces entries to one directory level, by replacing the deeper keys with their top folder.

    This allows a simple plugin's ``list`` op to return every key below the directory.
    """
    seen: set[str] = set()
    async for batch in listing:
        level = []
        for entry in batch:
            folder, slash, _ = entry[0].partition("/")
            if not slash:
                level.append(entry)
            elif folder not in seen:
                seen.add(folder)
                level.append((folder + "/", DIRECTORY))
        yield level
