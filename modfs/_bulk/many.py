"""Reads many files at once, and yields them in order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from modfs._blocks.backend import Place
from modfs._files.ranges import read_bytes
from modfs._files.remote import RemoteFile
from modfs._model.tuning import TUNING
from modfs._runtime import mapping


def read_many(places: Iterator[Place]) -> Iterator[bytes]:
    large: dict[object, int] = {}  # the sizes of large files that have been read and not yet consumed
    failure: list[Exception] = []  # the iterator's, which waits for its turn like any other
    typical_size = float(TUNING.first_read_bytes)

    def until_failure() -> Iterator[Place]:
        try:
            yield from places
        except Exception as error:
            failure.append(error)

    def read(place: Place) -> tuple[bytes | RemoteFile | Place, object]:
        """Reads a file whole, or only opens it if it is large and there is no room."""
        if not place.backend.is_cached:
            return place, None
        file, token = RemoteFile.open(place, first=(0, TUNING.first_read_bytes)), object()
        if file.size_hint() > TUNING.first_read_bytes:
            large[token] = file.size_hint()
            if sum(large.values()) > TUNING.bytes_ahead:
                del large[token]
                return file, None
        with file:
            return file.readall(), token

    def files_ahead() -> int:
        return min(TUNING.files_ahead, int(TUNING.bytes_ahead / typical_size))

    with contextlib.closing(mapping.in_order(read, until_failure(), files_ahead)) as results:
        for result, token in results:
            large.pop(token, None)
            if isinstance(result, Place):
                result = read_bytes(result, 0, None)
            elif isinstance(result, RemoteFile):
                with result:
                    result = result.readall()
            typical_size += (
                min(len(result), TUNING.first_read_bytes) + 1 - typical_size
            ) / TUNING.files_at_once
            yield result
    if failure:
        raise failure[0]
