import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modfs.cache import BlockCache
from support import eventually, noise

DATA = noise(8192)


class Source:
    def __init__(self, **settings):
        self.calls, self.now, self.hook = [], 1.0, lambda: None
        self.cache = BlockCache(self.fetch, clock=lambda: self.now, **settings)

    def fetch(self, key, version, start, length):
        self.calls.append((key, version, start, length))
        self.hook()
        return DATA[start : start + length]

    def read(self, start, length, key="a", size=4096, version=None):
        return self.cache.read(key, start, length, size=size, version=version)

    def hold(self):
        """Makes fetches wait for the event that is returned."""
        gate = threading.Event()
        self.hook = gate.wait
        return gate

    def count(self, name):
        return self.cache.stats()[name]

    @property
    def starts(self):
        return [call[2] for call in self.calls]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as executor:
        yield executor


@pytest.mark.parametrize(("block", "budget"), [(0, 0), (16, 0), (0, 32)])
def test_off_passes_each_read_through(block, budget):
    source = Source(block_size=block, max_bytes=budget)
    assert [source.read(3, 5), source.read(3, 5)] == [DATA[3:8]] * 2
    assert source.calls == [("a", None, 3, 5)] * 2


def test_oversized_read_evicts_nothing():
    source = Source(block_size=16, max_bytes=32)
    source.read(0, 32)
    assert source.read(100, 1000) == DATA[100:1100]
    source.calls.clear()
    assert source.read(0, 32) == DATA[:32]
    assert (source.calls, source.count("cached_bytes")) == ([], 32)


@pytest.mark.parametrize("block", [2, 3, 4])
def test_alignment(block):
    source = Source(block_size=block, max_bytes=block * 2)
    for start in range(14):
        for length in range(14):
            assert source.read(start, length, size=11) == DATA[:11][start : start + length]
    assert all(at % block == 0 and ((at + n) % block == 0 or at + n == 11) for _, _, at, n in source.calls)


def test_blocks_read_twice_are_fetched_once():
    source = Source(block_size=16, max_bytes=4096)
    for start in [*range(0, 4096, 16)] * 2:
        assert source.read(start, 16) == DATA[start : start + 16]
    assert source.starts == list(range(0, 4096, 16))
    assert (source.count("hits"), source.count("misses")) == (256, 256)


def test_end_of_file():
    source = Source(block_size=16, max_bytes=16)
    assert source.read(16, 16, size=24) == DATA[16:24]
    assert source.read(28, 4, size=24) == b""
    assert source.read(0, 24, size=24) == DATA[:24]


def test_short_block_is_an_error_and_is_not_kept():
    replies = [b"short", DATA[:16]]
    cache = BlockCache(lambda *_: replies.pop(0), block_size=16, max_bytes=32)
    with pytest.raises(OSError, match="got 5"):
        cache.read("a", 0, 4, size=64)
    assert cache.stats()["cached_bytes"] == 0
    assert cache.read("a", 0, 4, size=64) == DATA[:4]


def test_lru_order():
    source = Source(block_size=16, max_bytes=32)
    for start in (0, 0, 16, 16, 32, 32, 0, 32, 16, 0):
        source.read(start, 1)
    assert source.starts == [0, 16, 32, 0, 16, 0]


def test_staleness():
    source, fetched_at = Source(block_size=8, max_bytes=16, max_staleness=2), []
    source.hook = lambda: fetched_at.append(source.now)
    for source.now in range(1, 12):
        source.read(0, 1)
    assert fetched_at == [1, 4, 7, 10]


def test_no_staleness_limit():
    source = Source(block_size=8, max_bytes=16)
    source.read(0, 1)
    source.now += 365 * 86_400
    source.read(0, 1)
    assert source.starts == [0]


def test_stale_files_are_pruned_with_no_call():
    source = Source(block_size=8, max_bytes=32, max_staleness=1)
    source.read(0, 16, "a")
    source.now += 1
    source.read(0, 8, "b")
    source.now += 1
    assert eventually(lambda: source.cache._ram.used == 8)
    source.now += 1
    assert source.count("cached_bytes") == 0


def test_new_version_drops_the_old_blocks():
    source = Source(block_size=16, max_bytes=32)
    for start, version in ((0, 1), (0, 1), (16, 1), (0, 2)):
        source.read(start, 1, version=version)
    assert [call[1:3] for call in source.calls] == [(1, 0), (1, 16), (2, 0)]
    assert source.count("cached_bytes") == 16


def test_invalidate_and_clear():
    source = Source(block_size=8, max_bytes=32)
    for step in (lambda: None, lambda: source.cache.invalidate("a"), source.cache.clear):
        step()
        source.read(0, 8, "a")
        source.read(0, 8, "b")
    assert [call[0] for call in source.calls] == ["a", "b", "a", "a", "b"]
    source.cache.clear()
    assert source.count("cached_bytes") == 0


def test_different_blocks_are_fetched_in_parallel(pool):
    source, barrier = Source(block_size=8, max_bytes=64), threading.Barrier(4, timeout=30)
    source.hook = barrier.wait
    assert b"".join(pool.map(lambda start: source.read(start, 8), range(0, 32, 8))) == DATA[:32]


def test_adjacent_misses_are_one_request_and_gaps_are_parallel():
    source = Source(block_size=8, max_bytes=640)
    source.read(24, 8)
    source.hook = threading.Barrier(2, timeout=30).wait
    assert source.read(0, 64) == DATA[:64]
    assert sorted(call[2:] for call in source.calls) == [(0, 24), (24, 8), (32, 32)]


def start_sharing(source, pool, readers):
    gate = source.hold()
    reads = [pool.submit(source.read, 0, 8) for _ in range(readers)]
    eventually(lambda: source.count("shared_fetches") == readers - 1 and source.calls)
    return gate, reads


def test_coalescing(pool):
    source = Source(block_size=16, max_bytes=16)
    gate, reads = start_sharing(source, pool, 3)
    gate.set()
    assert [read.result() for read in reads] == [DATA[:8]] * 3
    assert source.starts == [0]


def test_waiters_share_a_failure_and_it_is_not_cached(pool):
    gate, calls = threading.Event(), []

    def fetch(*args):
        calls.append(args)
        if gate.wait() and len(calls) == 1:
            raise PermissionError("no")
        return DATA[:16]

    cache = BlockCache(fetch, block_size=16, max_bytes=16)
    reads = [pool.submit(cache.read, "a", 0, 8, size=16) for _ in range(4)]
    eventually(lambda: cache.stats()["shared_fetches"] == 3)
    gate.set()
    assert [type(read.exception()) for read in reads] == [PermissionError] * 4
    assert len(calls) == 1
    assert cache.read("a", 0, 8, size=16) == DATA[:8]


def test_a_waiter_has_a_deadline(pool):
    source = Source(block_size=16, max_bytes=16, timeout=0.05)
    gate = source.hold()
    first = pool.submit(source.read, 0, 8)
    eventually(lambda: source.calls)
    with pytest.raises(TimeoutError):
        source.read(0, 8)
    gate.set()
    first.exception()
    assert source.read(0, 8) == DATA[:8]
    assert source.count("cached_bytes") == 16


def test_clear_during_a_fetch_keeps_the_books(pool):
    source = Source(block_size=16, max_bytes=32)
    gate, reads = start_sharing(source, pool, 2)
    source.cache.clear()
    gate.set()
    assert [read.result() for read in reads] == [DATA[:8]] * 2
    assert source.count("cached_bytes") == 0
    source.read(0, 8)
    assert (source.starts, source.count("cached_bytes")) == ([0, 0], 16)


def test_blocks_in_flight_count_against_the_budget(pool):
    source = Source(block_size=16, max_bytes=32)
    gate = source.hold()
    reads = [pool.submit(source.read, start, 16) for start in range(0, 80, 16)]
    eventually(lambda: len(source.calls) == 5)
    assert source.count("cached_bytes") == 32
    gate.set()
    assert b"".join(read.result() for read in reads) == DATA[:80]
    assert source.count("cached_bytes") == 32


def test_an_interrupted_fetch_passes_to_a_waiter(pool):
    source, gate = Source(block_size=16, max_bytes=16), threading.Event()

    def interrupt_the_first():
        if len(source.calls) == 1 and gate.wait():
            raise KeyboardInterrupt

    source.hook = interrupt_the_first
    reads = [pool.submit(source.read, 0, 8) for _ in range(2)]
    eventually(lambda: source.count("shared_fetches"))
    gate.set()
    assert sorted(repr(read.exception() or read.result() == DATA[:8]) for read in reads) == [
        "KeyboardInterrupt()",
        "True",
    ]


def test_a_multitude_of_tiny_files_is_bounded():
    source = Source(block_size=65_536, max_bytes=1 << 20)
    for key in range(3000):
        source.read(0, 1, key, size=1)
    assert len(source.cache._ram.files) <= 1024


def test_bad_arguments():
    with pytest.raises(ValueError, match="0 or more"):
        Source(block_size=-1, max_bytes=1)
    with pytest.raises(ValueError, match="0 or more"):
        Source(block_size=1, max_bytes=1).read(-1, 1)
