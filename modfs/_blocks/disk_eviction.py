"""Decides which segments leave a full disk cache.

Training jobs read one data set again and again. If that set is a little larger than the cache, LRU evicts
each file just before it is needed again, and so never hits. It is better to keep one part for good.

So, as in W-TinyLFU, most of the cache is *protected*. A new segment starts on *probation* in the small
remaining part, where other processes that want it now can still find it. A *visit* is an earlier stay of a
segment in the cache, which ended with its eviction from probation.

When a new segment is pushed out of probation, it replaces the least recently used protected segment only if
that one is no longer in use. We count the protected segment as no longer in use if it has gone unread:

- since the new segment's second-last visit (the time since then spans a whole training epoch, in whatever
  order the files are read); or
- since the new segment's last visit, and half a cache of other new segments has come by meanwhile; or
- for a day.

The second rule admits a large new data set on its second pass. The first rule admits any other new data set
on its third pass.

The file ``history`` says which segments are protected, and when the evicted ones last came. It only guides
eviction. If it is lost, the most recently used segments become the protected ones.
"""

from __future__ import annotations

import collections
import hashlib
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from modfs._model.tuning import TUNING

# The header holds the turnover. A record holds a segment's key and the four fields of ``_Visits``.
_HEADER, _RECORD = struct.Struct("<Q"), struct.Struct("<8sQQQQ")
_MOST_RECORDS = 500_000


class Segment(NamedTuple):
    last_use: int  # This is a Unix time in nanoseconds.
    size: int
    path: str


class _Visits(NamedTuple):
    """What we remember of a segment that has been evicted from probation."""

    last: int = 0
    before_last: int = 0
    turnover: int = 0  # This is the value that ``History._turnover`` had at the last visit.
    blocks: int = 0  # It has a bit for each block that the last visit stored.


def _key(segment: Segment) -> bytes:
    return hashlib.blake2b(os.path.basename(segment.path).encode(), digest_size=8).digest()


class History:
    def __init__(self, data: bytes, limit: int) -> None:
        self._limit = limit
        self._protected: set[bytes] = set()
        self._evicted: dict[bytes, _Visits] = {}  # The oldest come first.
        self._turnover = 0  # This counts all the bytes that ``victims`` has chosen for eviction.
        if len(data) % _RECORD.size == _HEADER.size:
            # The modulo keeps a damaged count from overflowing its 64 bits as it grows.
            self._turnover = _HEADER.unpack_from(data)[0] % 2**63
            for key, *fields in _RECORD.iter_unpack(data[_HEADER.size :]):
                # The record of a protected segment has zeros in all its fields.
                if fields[0]:
                    self._evicted[key] = _Visits(*fields)
                else:
                    self._protected.add(key)

    def to_bytes(self) -> bytes:
        """Returns the file's contents. The records of evicted segments may take a hundredth of the cache."""
        room = min(_MOST_RECORDS, max(64, self._limit // 100 // _RECORD.size))
        records = [_RECORD.pack(key, *_Visits()) for key in self._protected]
        records += [_RECORD.pack(key, *visits) for key, visits in list(self._evicted.items())[-room:]]
        return _HEADER.pack(self._turnover) + b"".join(records)

    def victims(
        self, segments: Iterable[Segment], excess: int, stored_blocks: Callable[[str], int], *, is_lru: bool
    ) -> Iterator[Segment]:
        """Yields segments to evict, which total at least ``excess`` bytes.

        With ``is_lru``, every segment on probation displaces a protected one.
        """
        protected, probation = self._divide(sorted(segments))
        while excess > 0 and (probation or protected):
            if not probation:
                victim = protected.popleft()
            elif protected and (is_lru or self._displaces(probation[0], protected[0], stored_blocks)):
                protected.append(probation.popleft())
                victim = protected.popleft()
            else:
                victim = probation.popleft()
                self._remember(victim, stored_blocks(victim.path))
            self._turnover += victim.size
            excess -= victim.size
            yield victim
        self._protected = {_key(segment) for segment in protected}

    def _divide(
        self, segments: list[Segment]
    ) -> tuple[collections.deque[Segment], collections.deque[Segment]]:
        """Returns the protected segments and the others, each with the least recently used first."""
        room = self._limit * (1 - TUNING.probation_share)
        protected, others = [], []
        # Segments that are already protected get the room first, and the newest of the others fill what is
        # left. If the protected segments no longer fit, the newest of them lose their place, since pushing
        # out the oldest would be LRU again.
        known = [segment for segment in segments if _key(segment) in self._protected]
        new = [segment for segment in reversed(segments) if _key(segment) not in self._protected]
        for segment in known + new:
            if segment.size <= room:
                protected.append(segment)
                room -= segment.size
            else:
                others.append(segment)
        return collections.deque(sorted(protected)), collections.deque(sorted(others))

    def _displaces(self, newcomer: Segment, oldest: Segment, stored_blocks: Callable[[str], int]) -> bool:
        if oldest.last_use < time.time_ns() - TUNING.disk_unused_seconds * 1e9:
            return True
        visits = self._evicted.get(_key(newcomer))
        # An earlier visit counts only if it stored some of the same blocks. Otherwise nothing was read twice.
        if visits is None or not visits.blocks & stored_blocks(newcomer.path):
            return False
        has_turned_over = self._turnover - visits.turnover >= self._limit // 2
        return oldest.last_use < (visits.last if has_turned_over else visits.before_last)

    def _remember(self, segment: Segment, blocks: int) -> None:
        # The time stored below is at least 1, because 0 marks the record of a protected segment.
        old = self._evicted.pop(_key(segment), _Visits())
        if old.blocks & blocks:
            new = _Visits(max(1, segment.last_use), old.last, self._turnover, blocks)
        else:  # One pass may store a segment in several pieces, and those count as one visit.
            new = _Visits(max(1, segment.last_use), old.before_last, self._turnover, old.blocks | blocks)
        self._evicted[_key(segment)] = new
