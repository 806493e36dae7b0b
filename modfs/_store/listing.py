"""Helpers for listings."""

from __future__ import annotations

from modfs._model.info import DIRECTORY
from modfs._store.driver import Entry, Listing


async def collect(listing: Listing, least: float = float("inf")) -> list[Entry]:
    """Returns a listing's entries. It stops at the end of the batch that brings them to ``least``."""
    found: list[Entry] = []
    while len(found) < least and (batch := await anext(listing, None)) is not None:
        found += batch
    return found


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
