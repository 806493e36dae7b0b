"""Reads many files at once, and yields them in order.

Reading small files one by one would cost a round trip each, so the files that come next are prefetched. The
number of requests in flight follows the latency, and the number of files held follows their typical size.

Large files could exhaust memory, so they are prefetched only while their total fits in
``TUNING.results_ahead_bytes``. The others are only opened, and are read when the consumer reaches them.
Files of uncached stores, such as local ones, are not prefetched at all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from modfs._files.ranges import bytes_or_file, read_bytes
from modfs._files.remote import RemoteFile
from modfs._model.tuning import TUNING
from modfs._runtime import mapping, tasks
from modfs._runtime.tasks import wait
from modfs._store.store import Location


def read_many(locations: Iterator[Location], expected: int) -> Iterator[list[bytes]]:
    """Yields the files in batches of those that are ready. ``expected`` is a hint of their number, or 0."""
    # This holds the size of each large file that has been prefetched and not yet consumed.
    large: dict[object, int] = {}
    # An error from ``locations`` is held here, so that the files before it are yielded first.
    failure: list[Exception] = []
    typical_size, latency = float(TUNING.first_read_bytes), TUNING.first_latency_seconds
    taken = 0

    def until_failure() -> Iterator[Location]:
        try:
            yield from locations
        except Exception as error:
            failure.append(error)

    async def read(location: Location) -> tuple[bytes | RemoteFile | Location, object]:
        """Returns the bytes, or else an open file or a Location to read later, and a key for ``large``."""
        nonlocal latency
        if not location.store.is_cached:
            return location, None
        latency = location.channel.link.latency
        if isinstance(file := await bytes_or_file(location), bytes):
            return file, None
        token = object()
        if file.size_hint() > TUNING.first_read_bytes:
            # The size is added before the check, so that concurrent reads cannot claim the same room.
            large[token] = file.size_hint()
            if sum(large.copy().values()) > TUNING.results_ahead_bytes:
                del large[token]
                return file, None
        with file:
            return await file.read_range(0, None), token

    def limits() -> tuple[int, int]:
        """Returns how many requests may be in flight, and how many files may be prefetched in all.

        Enough are in flight to keep the CPU half busy. To keep it fully busy takes several times as many
        connections, and those pay for themselves only in a long batch.
        """
        ahead = min(TUNING.files_ahead, int(TUNING.results_ahead_bytes / typical_size))
        worthwhile = max(expected, taken) // TUNING.files_per_connection
        return max(TUNING.least_files_at_once, int(latency / TUNING.file_seconds), worthwhile), ahead

    remaining = until_failure()
    for first in remaining:  # Until a file is remote, there is no need for the loop.
        if first.store.is_cached:
            remaining = itertools.chain([first], remaining)
            break
        yield [wait(read_bytes(first, 0, None))]
    for batch in tasks.iterate(mapping.batches(read, remaining, limits)):
        ready: list[bytes] = []
        for _, task in batch:
            if task.error or not isinstance(task.value[0], bytes):
                yield ready
                ready = []
            result, token = task.result()
            large.pop(token, None)
            if isinstance(result, Location):
                result = wait(read_bytes(result, 0, None))
            elif isinstance(result, RemoteFile):
                with result:
                    result = result.readall()
            # This is a moving average. The added byte keeps it above zero, since limits() divides by it.
            typical_size += (
                min(len(result), TUNING.first_read_bytes) + 1 - typical_size
            ) / TUNING.files_at_once
            ready.append(result)
            taken += 1
        yield ready
    if failure:
        raise failure[0]
