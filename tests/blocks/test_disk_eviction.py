"""Epochs over data sets that are too large for the disk cache."""

import contextlib
import itertools
import os
import random
import threading
import time

import pytest

from modfs._blocks.disk import DiskTier
from modfs._runtime.counters import Counters
from modfs._runtime.tasks import as_coroutine, wait
from support import KIB

FILE_BYTES = 256 * KIB


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """It holds 80 files. Its clock is exact, where a file system's stands still for milliseconds."""
    tier, ticks, utime = (
        DiskTier(str(tmp_path), 80 * FILE_BYTES, Counters()),
        itertools.count(time.time_ns()),
        os.utime,
    )

    def read(names):
        """Returns the share that had to be fetched. Each file comes in two pieces, as under a handle."""
        fetched = []
        for name in names:
            entry = tier.entry(
                ("s", "e", name), "1", FILE_BYTES, lambda _, into: as_coroutine(fetched.append, len(into))
            )
            for start, stop in ((0, 64 * KIB), (64 * KIB, FILE_BYTES)):
                wait(entry.fill(start, memoryview(bytearray(stop - start))))
                now = next(ticks)
                with contextlib.suppress(FileNotFoundError):  # Nothing is stored during a trim.
                    utime(tier.folder.segment_path(entry._segments.name, 0), ns=(now, now))
        return sum(fetched) / FILE_BYTES / len(names)

    tier.read = read
    return tier


def data_set(name, count):
    return [f"{name}/{number}" for number in range(count)]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_later_epochs_fetch_little_more_than_what_does_not_fit(cache, is_shuffled):
    names, chance, shares = data_set("a", 100), random.Random(0), []
    for _ in range(6):
        if is_shuffled:
            chance.shuffle(names)
        shares.append(cache.read(names))
    assert shares[0] == 1
    assert max(shares[1:]) <= 0.3
    files = [os.path.join(folder, name) for folder, _, names in os.walk(cache.folder.root) for name in names]
    assert sum(map(os.path.getsize, files)) <= cache.folder.limit


@pytest.mark.parametrize(("count", "passes", "most"), [(100, 2, 0.3), (60, 2, 0), (20, 3, 0), (1, 1, 0)])
def test_a_new_data_set_takes_the_cache_over(cache, count, passes, most):
    for _ in range(3):
        cache.read(data_set("old", 100))
    for _ in range(passes):
        cache.read(data_set("new", count))
    assert cache.read(data_set("new", count)) <= most


def test_a_single_scan_does_not_push_out_the_set_in_use(cache):
    cache.read(data_set("kept", 70))
    cache.read(data_set("kept", 70))
    cache.read(data_set("filler", 10))
    cache.read(data_set("scanned", 200))
    assert cache.read(data_set("kept", 70)) <= 0.1


def test_what_has_lain_unused_for_a_day_gives_way_at_once(cache):
    cache.read(data_set("old", 100))
    for segment in cache.folder.segments():
        os.utime(segment.path, (0, time.time() - 90_000))
    cache.read(data_set("new", 50))
    assert cache.read(data_set("new", 50)) == 0


@pytest.mark.parametrize("content", [b"", b"junk", random.Random(0).randbytes(8 + 40 * 9)], ids=len)
def test_a_damaged_history_costs_only_hits(cache, content):
    cache.read(names := data_set("a", 100))
    with open(f"{cache.folder.root}/history", "wb") as file:
        file.write(content)
    cache.read(names)
    assert (cache.is_working, cache.read(names) <= 0.3) == (True, True)


def test_a_large_cache_is_trimmed_beside_the_reads(cache, tune, monkeypatch):
    tune(quickly_scanned_segments=0)
    cache.read(data_set("a", 70))
    may_scan, scan = threading.Event(), cache.folder.segments
    monkeypatch.setattr(cache.folder, "segments", lambda: (may_scan.wait(30), scan())[1])
    assert cache.read(data_set("b", 20)) == 1
    full = len(scan())
    may_scan.set()
    cache.folder.wait_for_trim()
    assert len(scan()) < full <= 80
