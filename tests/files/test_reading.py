"""What the read path asks of the server: counts of requests and bytes."""

import io
import logging
import random
import threading

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import modfs
from modfs_conformance._servers import faults
from support import KIB, MIB, is_download, is_listing, noise, race, settle


def scan(fs, url, step=256 * KIB):
    with fs.open(url, "rb") as file:
        return b"".join(iter(lambda: file.read(step), b""))


@pytest.fixture
def slow_misses(steady_link):
    """The whole file costs less than a miss."""
    steady_link(bandwidth=1e12)


@pytest.mark.parametrize("cache_bytes", [None, 0])
def test_a_small_object_is_one_request_and_a_seek_is_none(remote, cache_bytes):
    url = remote.seeded("f", noise(200_000))
    with remote.filesystem(cache_bytes=cache_bytes).open(url, "rb") as file:
        assert isinstance(file, io.BufferedReader)
        assert (file.seek(0, io.SEEK_END), file.seek(0), file.read()) == (200_000, 0, noise(200_000))
    assert remote.requests == 1


def test_a_warm_read_is_no_request_and_a_cache_that_is_off_keeps_nothing(gs):
    url = gs.seeded("f", noise(1000))
    warm, off = gs.filesystem(metadata_ttl=60), gs.filesystem(cache_bytes=0)
    for fs in (warm, warm, off, off):
        assert fs.read_bytes(url) == noise(1000)
    assert (gs.requests, off.stats()["cached_bytes"]) == (3, 0)


def test_tiny_objects_are_one_get_each(remote):
    urls = [remote.seeded(f"f{index}", noise(index + 1)) for index in range(100)]
    assert list(remote.fs.read_many(urls)) == [noise(index + 1) for index in range(100)]
    assert [is_download(request) for request in remote.server.log] == [True] * 100


def test_both_ends_of_a_large_object_are_two_small_requests(gs):
    data = noise(32 * MIB)
    assert gs.fs.read_ranges(gs.seeded("f", data), [(0, 500), (-500, 500)]) == [data[:500], data[-500:]]
    assert (gs.requests, gs.fetched) == (2, 128 * KIB)


def test_near_ranges_merge_and_far_ones_go_in_parallel(gs):
    data, barrier = noise(16 * MIB), threading.Barrier(3, timeout=30)
    url, fs = gs.seeded("f", data), gs.filesystem(metadata_ttl=600)
    fs.stat(url)
    gs.server.inject(lambda request, handle: (barrier.wait(), handle(request))[1], times=3)
    ranges = [(base * MIB + at, 1000) for base in (2, 8, 14) for at in (0, 70_000, 140_000)]
    assert fs.read_ranges(url, ranges) == [data[at : at + size] for at, size in ranges]
    assert (gs.requests, gs.fetched) == (4, 9 * 64 * KIB)


def test_many_tiny_reads_in_a_small_object(gs):
    data, chance = noise(300_000), random.Random(0)
    with gs.fs.open(gs.seeded("f", data), "rb") as file:
        for at in (chance.randrange(300_000) for _ in range(10_000)):
            assert (file.seek(0, io.SEEK_END), file.seek(at), file.read(5)) == (
                300_000,
                at,
                data[at : at + 5],
            )
    assert gs.requests == 2


def test_scattered_pieces_fetch_little_and_are_kept(gs):
    data, offsets = noise(32 * MIB), random.Random(1).sample(range(MIB, 31 * MIB, MIB), 10)
    with gs.filesystem(prefetch="sequential").open(gs.seeded("f", data), "rb") as file:
        for at in offsets * 3:
            file.seek(at + 999)
            assert file.read(150_000) == data[at + 999 :][:150_000]
    assert gs.requests == 11
    assert gs.fetched <= 11 * 256 * KIB


@pytest.fixture
def huge(gs):
    """Too large for its cache to hold."""
    data = noise(MIB + 1) * 70
    with gs.filesystem(cache_bytes=16 * MIB).open(gs.seeded("f", data), "rb") as file:
        yield file, data


@pytest.mark.parametrize(("length", "is_buffered"), [(1, True), (20_000, True), (5_000, False)])
def test_lone_pieces_of_a_huge_file_take_no_whole_blocks_and_are_kept(gs, huge, length, is_buffered):
    file, data = huge
    offsets = [at * MIB + 9000 + at * 100 for at in random.Random(1).sample(range(1, 69), 40)]
    for at in [*offsets, len(data) - 3] * 2:
        found = (file.seek(at), file.read(length))[1] if is_buffered else file.read_at(at, length)
        assert found == data[at : at + length]
    assert gs.requests == 42
    assert gs.fetched == (256 + 4 * 64) * KIB + 36 * (32 * KIB if is_buffered else length) + 3


def test_a_reader_that_looks_beside_its_pieces_gets_blocks_again(gs, huge):
    file, data = huge
    for at in random.Random(1).sample(range(MIB, 69 * MIB, MIB), 60):
        assert [file.read_at(at + by, 10) for by in (0, 9000)] == [data[at + by :][:10] for by in (0, 9000)]
    assert gs.requests <= 1 + 60 + 4
    requests = gs.requests
    file.seek(start := 30 * MIB + MIB // 2)
    assert b"".join(file.read(1000) for _ in range(4000)) == data[start : start + 4_000_000]
    assert gs.requests - requests < 30


def test_a_scan_runs_ahead_in_parallel_and_fetches_each_byte_once(gs):
    data, barrier = noise(24 * MIB), threading.Barrier(2, timeout=30)
    url = gs.seeded("f", data)
    together = lambda request, handle: (barrier.wait(), handle(request))[1]  # noqa: E731
    gs.server.inject(
        together, times=2, when=lambda request: not request.headers["range"].startswith("bytes=0-")
    )
    assert scan(gs.fs, url, 8 * KIB) == data
    assert gs.fetched == len(data)
    assert gs.requests <= 50


def test_a_stampede_fetches_each_byte_once(remote):
    data = noise(8 * MIB)
    url, fs = remote.seeded("f", data), remote.filesystem(metadata_ttl=60)
    assert race(16, lambda _: scan(fs, url) == data) == [True] * 16
    assert remote.fetched == fs.stats()["bytes_fetched"] == len(data)
    assert fs.stats()["bytes_read"] == 16 * len(data)


@pytest.mark.parametrize(
    "offsets",
    [
        range(16 * MIB - 100_000, 0, -100_000),
        [base + at for at in range(0, 8_000_000, 100_000) for base in (0, 8 * MIB)],
    ],
    ids=["backward", "two regions"],
)
def test_other_streams_are_seen(gs, offsets):
    data, fs = noise(16 * MIB), gs.filesystem(prefetch="sequential")
    with fs.open(gs.seeded("f", data), "rb") as file:
        for at in offsets:
            file.seek(at)
            assert file.read(100_000) == data[at : at + 100_000]
    assert gs.requests < len(offsets) / 3
    assert gs.fetched <= len(data)


def test_a_hot_set_survives_a_large_scan(gs):
    fs = gs.filesystem(cache_bytes=8 * MIB, metadata_ttl=600)
    hot, large = gs.seeded("hot", noise(3 * MIB)), gs.seeded("large", noise(40 * MIB))
    assert [len(scan(fs, url)) for url in (hot, large, hot)] == [3 * MIB, 40 * MIB, 3 * MIB]
    assert gs.fetched == 43 * MIB


def test_a_read_larger_than_the_cache(gs):
    fs = gs.filesystem(cache_bytes=MIB)
    assert fs.read_bytes(gs.seeded("f", noise(12 * MIB))) == noise(12 * MIB)
    assert gs.fetched == 12 * MIB
    assert fs.stats()["cached_bytes"] <= MIB


def test_a_slow_consumer_holds_prefetch_back_and_waste_is_counted(gs):
    fs = gs.filesystem(cache_bytes=16 * MIB)
    with fs.open(gs.seeded("f", noise(40 * MIB)), "rb") as file:
        for _ in range(16):
            file.read(128 * KIB)
        settle(fs)
        assert 3 * MIB < gs.fetched <= 8 * MIB
    fs.invalidate()
    assert fs.stats()["wasted_prefetch_bytes"] == gs.fetched - 2 * MIB


@pytest.mark.parametrize(("prefetch", "is_promoted"), [(True, True), ("sequential", False), (False, False)])
def test_a_busy_random_reader_gets_the_whole_file(gs, slow_misses, prefetch, is_promoted):
    fs = gs.filesystem(prefetch=prefetch)
    with fs.open(gs.seeded("f", noise(16 * MIB)), "rb") as file:
        for index in (9, 3, 12, 6, 14):
            file.read_at(index * MIB, 10)
        settle(fs)
    assert gs.fetched == (16 * MIB if is_promoted else (256 + 5 * 64) * KIB)


def test_hdf5_fetches_no_block_twice(gs, slow_misses):
    packed = io.BytesIO()
    with h5py.File(packed, "w") as out:
        for index in range(60):
            out.create_dataset(f"v{index}", data=np.full((128, 128), index), chunks=(32, 32))
    with gs.fs.open(gs.seeded("f.h5", packed.getvalue()), "rb") as file, h5py.File(file) as root:
        assert sum(data[100, 100] for data in root.values()) == sum(range(60))
    assert gs.requests < 30
    assert gs.fetched <= len(packed.getvalue())


@pytest.fixture(scope="module")
def parquet():
    rng, packed = np.random.default_rng(0), io.BytesIO()
    table = pa.table(
        {"day": np.arange(400_000) // 50_000} | {f"c{index}": rng.random(400_000) for index in range(8)}
    )
    pq.write_table(table, packed, row_group_size=50_000, use_dictionary=False)
    return table, packed.getvalue()


def test_a_parquet_column_is_predicted_in_the_next_row_groups(gs, parquet, steady_link):
    with gs.fs.open(gs.seeded("f", parquet[1]), "rb") as file:
        reader = pq.ParquetFile(file)
        reader.read_row_group(0, ["c2"])
        settle(gs.fs)
        requests = gs.requests
        assert reader.read(["c2"]) == parquet[0].select(["c2"])
    assert gs.requests == requests
    assert gs.fetched < 1.5 * 8 * 400_000


def test_one_parquet_row_group_fetches_no_others(gs, parquet):
    with gs.fs.open(gs.seeded("f", parquet[1]), "rb") as file:
        assert pq.ParquetFile(file).read_row_group(3, ["c2"]) == parquet[0].select(["c2"]).slice(
            150_000, 50_000
        )
        settle(gs.fs)
    assert gs.fetched < MIB


def test_a_filter_that_skips_row_groups_fetches_few_of_them(gs, parquet, slow_misses):
    with gs.fs.open(gs.seeded("f", parquet[1]), "rb") as file:
        reader = pq.ParquetFile(file)
        assert reader.read_row_group(1, ["c2", "c6"]).num_rows == 50_000
        reader.read_row_group(5, ["c2"])
        settle(gs.fs)
        requests = gs.requests
        assert reader.read_row_group(5, ["c6"]) == parquet[0].select(["c6"]).slice(250_000, 50_000)
        settle(gs.fs)
    assert gs.requests == requests  # the group's other column was foreseen
    assert gs.fetched < 5.5 * 470_000


@pytest.mark.parametrize(("bandwidth", "is_foreseen"), [(1e12, True), (1e5, False)])
def test_a_run_of_row_groups_is_taken_to_go_on_where_bytes_are_cheap(
    gs, parquet, steady_link, bandwidth, is_foreseen
):
    steady_link(bandwidth=bandwidth)
    with gs.fs.open(gs.seeded("f", parquet[1]), "rb") as file:
        (reader := pq.ParquetFile(file)).read_row_groups([2, 3], ["c2"], use_threads=False)
        settle(gs.fs)
        assert gs.requests == 4 + is_foreseen
        assert reader.read_row_group(4, ["c2"]) == parquet[0].select(["c2"]).slice(200_000, 50_000)


def test_a_narrow_link_gets_a_short_window(gs, steady_link):
    steady_link(bandwidth=5 * MIB, connection_rate=5 * MIB)
    with gs.fs.open(gs.seeded("f", noise(40 * MIB)), "rb") as file:
        for _ in range(32):
            file.read(128 * KIB)
        settle(gs.fs)
    assert 4 * MIB < gs.fetched <= 6.5 * MIB


def test_a_file_that_only_ends_like_parquet(gs):
    data = noise(4 * MIB) + (100).to_bytes(4, "little") + b"PAR1"
    with gs.fs.open(gs.seeded("f", data), "rb") as file:
        assert (file.read_at(-8, 8), file.read_at(MIB, MIB)) == (data[-8:], data[MIB : 2 * MIB])


def test_own_changes_show_at_once_in_every_filesystem(cloud):
    url, other = cloud.seeded("d/f", b"old"), cloud.filesystem(metadata_ttl=600)
    assert (other.read_bytes(url), other.isdir(cloud.url("d"))) == (b"old", True)
    cloud.fs.write_bytes(url, b"new")
    assert other.read_bytes(url) == b"new"
    cloud.fs.remove(url)
    assert (other.exists(url), other.exists(cloud.url("d"))) == (False, False)


def test_absence_is_never_cached(gs):
    gs.put("a", b"")
    assert (gs.fs.listdir(gs.root), gs.fs.exists(gs.url("new"))) == (["a"], False)
    assert gs.fs.read_bytes(gs.seeded("new", b"here")) == b"here"


@pytest.mark.parametrize("mode", ["rb", "r"])
def test_a_handle_moves_on_until_it_has_given_something(remote, mode):
    url, fs = remote.seeded("f", b"old"), remote.filesystem(metadata_ttl=600)
    fs.stat(url)
    with fs.open(url, mode) as silent, fs.open(url, mode) as pinned:
        assert pinned.info.size == 3
        remote.put("f", b"a longer one")
        assert len(silent.read()) == silent.info.size == 12
        with pytest.raises(modfs.FileChangedError):
            pinned.read()


def test_a_whole_read_restarts_by_itself(remote):
    url = remote.seeded("f", b"a" * 3 * MIB)
    remote.server.inject(lambda request, handle: (handle(request), remote.put("f", b"b" * 4 * MIB))[0])
    assert remote.fs.read_bytes(url) == b"b" * 4 * MIB


def test_a_read_needs_no_other_permission(cloud):
    url = cloud.seeded("f", b"data")
    cloud.server.inject(faults.status(403), when=lambda request: not is_download(request), times=99)
    assert cloud.fs.read_bytes(url) == b"data"
    assert not any(map(is_listing, cloud.server.log))
    with pytest.raises(FileNotFoundError):
        cloud.fs.read_bytes(cloud.url("no"))


def test_missing_object_missing_bucket_and_refusal_differ(cloud):
    with pytest.raises(FileNotFoundError, match="No such file"):
        cloud.fs.open(cloud.url("no"))
    for call in (cloud.fs.open, cloud.fs.stat, cloud.fs.listdir, lambda url: cloud.fs.write_bytes(url, b"")):
        with pytest.raises(FileNotFoundError, match="No such bucket"):
            call(f"{cloud.scheme}://no-bucket/f")
    cloud.server.inject(faults.status(403))
    with pytest.raises(PermissionError, match=cloud.url("no")):
        cloud.fs.open(cloud.url("no"))


def test_requests_are_logged_and_counted(remote, caplog):
    url = remote.seeded("f", b"data")
    with caplog.at_level(logging.DEBUG, "modfs"):
        remote.fs.read_bytes(url)
    assert [record.message.split()[:3] for record in caplog.records] == [["GET", "bytes=0-1048575", "206"]]
    assert remote.fs.stats()["requests"] == 1
