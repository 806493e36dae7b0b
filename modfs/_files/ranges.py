"""Reads that need no handle: a whole file, one range, or many ranges of one file."""

from __future__ import annotations

import bisect
import contextlib
import io
import mmap
import tempfile
from collections.abc import Iterable
from typing import Any

from modfs._files.listing_prefetcher import note_visit
from modfs._files.open_version import OpenVersion
from modfs._files.opening import ask_store, trusted
from modfs._files.readers import open_file, pread
from modfs._files.remote import RemoteFile, checked_range, clamp
from modfs._files.verifying import is_intact
from modfs._model.spans import merged
from modfs._model.tuning import TUNING
from modfs._runtime import mapping, tasks
from modfs._runtime.gates import Priority
from modfs._runtime.tasks import wait
from modfs._store.fetch import Fetched
from modfs._store.store import Location


def _first_range(location: Location, start: int, length: int | None) -> range:
    """Returns the part of a read that its first request asks for. The rest follows in parallel."""
    if start < 0:
        # A long suffix cannot be split until the size is known, so a request for one byte finds that out.
        return range(start, 0) if start >= -TUNING.first_read_bytes else range(1)
    usual = TUNING.first_read_bytes
    if length is None or length <= usual:
        return range(start, start + (usual if length is None else max(1, length)))
    # A second step costs a round trip and the time of one more request. A range that takes less goes whole.
    link = location.channel.link
    longest = min(2 * usual + link.latency * link.connection_rate, TUNING.request_bytes)
    return range(start, start + (length if length <= longest else usual))


def _one_off(location: Location, found: Fetched) -> RemoteFile:
    version = OpenVersion(location, found)
    version.is_one_off = True
    return RemoteFile(location, version, found.info)


async def read_bytes(
    location: Location, start: int, length: int | None, *, explains_absence: bool = True
) -> bytes:
    """Reads a range.

    If no file is found, ``explains_absence`` allows one more request, to see whether the path is a directory.
    """
    store = location.store
    if start != 0 or length is not None or type(start) is not int:
        start, length = checked_range(start, length)
    if store.is_native:
        with open_file(location, "r", None)[0] as raw:
            return raw.readall() if (start, length) == (0, None) else pread(raw, start, length)
    first = _first_range(location, start, length)
    if store.listed and location.path in store.listed.files:
        note_visit(location, first)
    try:
        # With a trusted version, cached bytes can be read on this thread, without the loop.
        if store.trusted_versions and (found := await trusted(location, first)):
            with _one_off(location, found) as file:
                return await file.read_range(start, length)
        return await store.run(_ask_and_read, location, first, start, length)
    except FileNotFoundError as error:
        raise (await store.explain_absence(location.path, error) if explains_absence else error) from None


async def _ask_and_read(location: Location, first: range, start: int, length: int | None) -> bytes:
    found = await ask_store(location, first)
    if start == 0 and length is None and await is_whole(location, found):
        return found.data
    with _one_off(location, found) as file:
        return await file.read_range(start, length)


async def is_whole(location: Location, found: Fetched) -> bool:
    """Says whether the first reply holds the whole file intact, and if so counts its bytes as read."""
    if len(found.data) != found.info.size or not await is_intact(
        location, found.info, found.detail, found.data
    ):
        return False
    location.store.counters.bytes_read += len(found.data)
    return True


async def bytes_or_file(location: Location) -> bytes | RemoteFile:
    """Returns the bytes if the first reply holds the whole file, or else an open file."""
    first = range(TUNING.first_read_bytes)
    try:
        found = (location.store.trusted_versions and await trusted(location, first)) or await ask_store(
            location, first
        )
    except FileNotFoundError as error:
        raise await location.store.explain_absence(location.path, error) from None
    if await is_whole(location, found):
        return found.data
    return RemoteFile.of(location, found)


async def read_ranges(
    location: Location, ranges: Iterable[tuple[int, int | None]], *, explains_absence: bool = True
) -> list[bytes]:
    wanted = []
    for pair in ranges:
        if not isinstance(pair, Iterable) or len(pair := tuple(pair)) != 2:  # type: ignore[assignment]
            raise ValueError(f"each range is a pair (start, length), not {pair!r}")
        wanted.append(checked_range(*pair))
    if location.store.is_native:
        with open_file(location, "r", None)[0] as raw:
            return [pread(raw, start, length) for start, length in wanted]

    async def read_all(version: OpenVersion) -> list[bytes]:
        version.may_prefetch = False
        spans = [range(*clamp(start, length, version.size)) for start, length in wanted]
        runs = merged(spans, TUNING.merge_gap_bytes, TUNING.request_bytes)

        async def read(run: range) -> bytes:
            return (
                await file.read_whole(version)
                if len(run) == version.size
                else await version.read(run.start, run.stop)
            )

        at_once = 1 if location.store.is_inline else TUNING.requests_per_call
        parts = await mapping.gather(read, runs, at_once, Priority.URGENT)

        def cut(span: range) -> bytes:
            index = bisect.bisect_right(runs, span.start, key=lambda run: run.start) - 1
            return parts[index][span.start - runs[index].start : span.stop - runs[index].start]

        return [cut(span) if span else b"" for span in spans]

    first = _first_range(location, *wanted[0]) if wanted else range(1)
    note_visit(location, first)
    try:
        found = await trusted(location, first) or await ask_store(location, first)
    except FileNotFoundError as error:
        raise (
            await location.store.explain_absence(location.path, error) if explains_absence else error
        ) from None
    with _one_off(location, found) as file:
        results = await file.use(read_all)
    location.store.counters.bytes_read += sum(map(len, results))
    return results


def memory_map(location: Location) -> memoryview:
    with contextlib.ExitStack() as stack:
        if location.store.is_native:
            file: Any = stack.enter_context(open_file(location, "r", None)[0])
        else:
            file = stack.enter_context(tempfile.TemporaryFile())
            source = stack.enter_context(wait(RemoteFile.open_to_stream(location)))
            file.writelines(tasks.iterate(source.stream()))
            file.flush()
        if not file.seek(0, io.SEEK_END):
            return memoryview(b"")  # The system cannot map an empty file.
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
