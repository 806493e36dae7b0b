"""Reads that need no handle: one range, or many ranges of one file."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from modfs._blocks.backend import Place
from modfs._files.ahead import notice
from modfs._files.opening import look
from modfs._files.readers import open_file, pread
from modfs._files.remote import RemoteFile, checked_range, clamp
from modfs._files.snapshot import Snapshot
from modfs._model.spans import merged
from modfs._model.tuning import TUNING
from modfs._runtime import mapping, pool


def _open_for(place: Place, start: int, length: int | None) -> RemoteFile:
    if start < 0:
        return RemoteFile.open(place, first=(start, 0) if start >= -TUNING.first_read_bytes else (0, 1))
    wanted = TUNING.first_read_bytes if length is None else min(max(1, length), TUNING.first_read_bytes)
    return RemoteFile.open(place, first=(start, start + wanted))


def read_bytes(place: Place, start: int, length: int | None) -> bytes:
    start, length = checked_range(start, length)
    if place.backend.is_native:
        with open_file(place, "r", None)[0] as raw:
            return raw.readall() if (start, length) == (0, None) else pread(raw, start, length)
    if place.backend.metadata.peek(place.path):  # its bytes may be at hand, and then need no worker
        with _open_for(place, start, length) as file:
            return file.read_at(start, length)
    return pool.call(_read_unseen, place, start, length)


def _read_unseen(place: Place, start: int, length: int | None) -> bytes:
    if is_whole := (start, length) == (0, None):
        notice(place, range(TUNING.first_read_bytes))
    found = bytes_or_file(place) if is_whole else _open_for(place, start, length)
    if isinstance(found, bytes):
        return found
    with found:
        return found.read_at(start, length)


def bytes_or_file(place: Place) -> bytes | RemoteFile:
    """Runs on a worker. Returns all of a file that came with the first request, and otherwise opens it."""
    found = look(place, 0, TUNING.first_read_bytes, may_be_bytes=True)
    if isinstance(found, bytes):
        place.backend.counters.bytes_read += len(found)
        return found
    return RemoteFile.over(found)


def read_ranges(place: Place, ranges: Iterable[tuple[int, int | None]]) -> list[bytes]:
    wanted = []
    for pair in ranges:
        if not isinstance(pair, Iterable) or len(pair := tuple(pair)) != 2:  # type: ignore[assignment]
            raise ValueError(f"each range is a pair (start, length), not {pair!r}")
        wanted.append(checked_range(*pair))
    if place.backend.is_native:
        with open_file(place, "r", None)[0] as raw:
            return [pread(raw, start, length) for start, length in wanted]

    def read_all(snapshot: Snapshot) -> list[bytes]:
        snapshot.expect_no_more()
        spans = [range(*clamp(start, length, snapshot.size)) for start, length in wanted]
        runs = merged(spans, TUNING.merge_gap_bytes, TUNING.request_bytes)
        parts = list(
            mapping.in_order(
                lambda run: snapshot.read(run.start, run.stop),
                runs,
                TUNING.requests_per_call,
                pool.Priority.URGENT,
            )
        )

        def cut(span: range) -> bytes:
            index = bisect.bisect_right(runs, span.start, key=lambda run: run.start) - 1
            return parts[index][span.start - runs[index].start : span.stop - runs[index].start]

        return [cut(span) if span else b"" for span in spans]

    with _open_for(place, *(wanted[0] if wanted else (0, 1))) as file:
        results = file.use(read_all)
    place.backend.counters.bytes_read += sum(map(len, results))
    return results
