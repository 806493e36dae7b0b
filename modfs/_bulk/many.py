"""Reads many files at once, and yields them in order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from modfs._files.ranges import bytes_or_file, read_bytes
from modfs._files.remote import RemoteFile
from modfs._model.tuning import TUNING
from modfs._runtime import mapping
from modfs._store.store import Location


def read_many(locations: Iterator[Location]) -> Iterator[bytes]:
    large: dict[object, int] = {}  # the sizes of large files that have been read and not yet consumed
    failure: list[Exception] = []  # the iterator's, which waits for its turn like any other
    typical_size, latency = float(TUNING.first_read_bytes), TUNING.first_latency_seconds

    def until_failure() -> Iterator[Location]:
        try:
            yield from locations
        except Exception as error:
            failure.append(error)

    def read(location: Location) -> tuple[bytes | RemoteFile | Location, object]:
        """Reads a file whole, or only opens it if it is large and there is no room."""
        nonlocal latency
        if not location.store.is_cached:
            return location, None
        latency = location.channel.link.latency
        if isinstance(file := bytes_or_file(location), bytes):
            return file, None
        token = object()
        if file.size_hint() > TUNING.first_read_bytes:
            large[token] = file.size_hint()
            if sum(large.values()) > TUNING.bytes_ahead:
                del large[token]
                return file, None
        with file:
            return file.readall(), token

    def limits() -> tuple[int, int]:
        """More requests than a round trip has the CPU for would only cost connections."""
        ahead = min(TUNING.files_ahead, int(TUNING.bytes_ahead / typical_size))
        return max(TUNING.least_files_at_once, int(latency / TUNING.file_cpu_seconds)), ahead

    results = mapping.in_order(read, until_failure(), limits, lane=lambda location: location.channel.lane)
    with contextlib.closing(results):
        for result, token in results:
            large.pop(token, None)
            if isinstance(result, Location):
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
