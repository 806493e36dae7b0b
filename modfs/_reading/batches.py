"""Reads that need no handle: one range, or many ranges of one file."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from modfs import _pool
from modfs._layers.backend import Place
from modfs._reading.handles import open_file, pread
from modfs._reading.remote import RemoteFile, checked_range, clamp
from modfs._reading.snapshot import Snapshot
from modfs._settings import KIB, MIB

FIRST_REQUEST = MIB
_MERGE_GAP, _MERGE_LIMIT = 128 * KIB, 4 * MIB


def _open_for(place: Place, start: int, length: int | None) -> RemoteFile:
    if start < 0:
        return RemoteFile.open(place, first=(0, 1))
    wanted = FIRST_REQUEST if length is None else min(max(1, length), FIRST_REQUEST)
    return RemoteFile.open(place, first=(start, start + wanted))


def read_bytes(place: Place, start: int, length: int | None) -> bytes:
    start, length = checked_range(start, length)
    if place.backend.is_native:
        with open_file(place, "r", None)[0] as raw:
            return raw.readall() if (start, length) == (0, None) else pread(raw, start, length)
    with _open_for(place, start, length) as file:
        return file.read_at(start, length)


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        first, end = merged[-1] if merged else (0, -_MERGE_GAP - 1)
        if start < end or (start - end <= _MERGE_GAP and stop - first <= _MERGE_LIMIT):
            merged[-1] = (first, max(end, stop))
        else:
            merged.append((start, stop))
    return merged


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
        spans = [clamp(start, length, snapshot.size) for start, length in wanted]
        merged = _merged(spans)
        parts = list(
            _pool.map_in_order(lambda s: snapshot.read(*s), merged, place.backend.concurrency // 2 or 1)
        )
        results = []
        for start, stop in spans:
            index = bisect.bisect_right(merged, start, key=lambda span: span[0]) - 1
            results.append(
                parts[index][start - merged[index][0] : stop - merged[index][0]] if start < stop else b""
            )
        return results

    with _open_for(place, *(wanted[0] if wanted else (0, 1))) as file:
        results = file.use(read_all)
    place.backend.counters.bytes_read += sum(map(len, results))
    return results
