"""The requests and bytes that common jobs cost, and the round trips that they do not wait for."""

import gzip
import io
import pickle
import threading

import fsspec
import numpy
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet
import pytest

import modfs
from modfs_conformance._servers import faults
from support import KIB, MIB, is_download, noise, rest


def parquet(rows, columns, seed=0):
    table = pyarrow.table({f"c{n}": numpy.random.default_rng(seed + n).random(rows) for n in range(columns)})
    pyarrow.parquet.write_table(table, data := io.BytesIO(), use_dictionary=False, write_statistics=False)
    return data.getvalue()


def listed_by_arrow(store):
    arrow = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(store.fs.as_fsspec()))
    arrow.get_file_info(pyarrow.fs.FileSelector("gs/bucket/t"))
    return arrow


@pytest.fixture(autouse=True)
def lasting_listings(tune):
    tune(fsspec_listing_seconds=600)


def test_pyarrow_overlaps_the_files_of_a_scan(gs):
    for day in range(24):
        gs.put(f"t/day={day}/0.parquet", parquet(100, 2))
    dataset = pyarrow.dataset.dataset("gs/bucket/t", filesystem=gs.fs.as_fsspec())
    together, before = threading.Barrier(3, timeout=20), gs.requests
    gs.server.inject(lambda request, handle: (together.wait(), handle(request))[1], times=3)
    assert (dataset.to_table().num_rows, together.broken, gs.requests - before) == (2400, False, 24)


def test_a_file_that_changed_after_pyarrows_listing_is_never_stale_or_cut(gs):
    urls = [gs.seeded(f"t/{name}", b"old") for name in ("same", "longer", "gone")]
    assert list(gs.fs.read_many(urls)) == [b"old"] * 3
    arrow = listed_by_arrow(gs)
    gs.put("t/same", b"new")
    gs.put("t/longer", b"newer")
    gs.filesystem().remove(urls[2])
    with pytest.raises(modfs.FileChangedError, match="since it was listed"):
        arrow.open_input_file("gs/bucket/t/longer").read()
    assert arrow.open_input_file("gs/bucket/t/longer").read() == b"newer"
    assert arrow.open_input_file("gs/bucket/t/same").read() == b"new"
    with pytest.raises(FileNotFoundError):
        arrow.open_input_file("gs/bucket/t/gone").read()


@pytest.mark.parametrize("old", [b"", b"old"])
def test_the_listed_end_of_a_file_is_not_taken_for_its_end(gs, old):
    gs.put("t/f", old)
    arrow = listed_by_arrow(gs)
    gs.put("t/f", old + b"more")
    with arrow.open_input_file("gs/bucket/t/f") as file, pytest.raises(modfs.FileChangedError):
        file.seek(len(old))
        file.read()


def test_a_size_that_pyarrow_was_given_fails_only_once(gs):
    adapter = gs.fs.as_fsspec()
    gs.put("t/f", b"old")
    adapter.ls("gs/bucket/t")
    gs.put("t/f", b"longer")
    arrow = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(adapter))
    assert arrow.get_file_info("gs/bucket/t/f").size == 3
    with pytest.raises(modfs.FileChangedError):
        arrow.open_input_file("gs/bucket/t/f").read()
    assert arrow.open_input_file("gs/bucket/t/f").read() == b"longer"


def test_pyarrow_reads_a_listed_file_that_the_store_inflates(gs):
    def inflate(request, handle):
        request.headers.pop("accept-encoding", None)
        return handle(request)

    gs.put("t/f", gzip.compress(b"a" * 1000), "gzip")
    gs.server.inject(inflate, when=is_download, times=9)
    assert listed_by_arrow(gs).open_input_file("gs/bucket/t/f").read() == b"a" * 1000


def test_a_jobs_tuning_holds_for_a_file_that_pyarrow_has_listed(s3, stand_in, steady_link, monkeypatch):
    s3.use_by_default(monkeypatch)
    s3.put("t/f", noise(16 * MIB))
    arrow = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(stand_in("s3", default_cache_type="none")))
    arrow.get_file_info(pyarrow.fs.FileSelector(f"{s3.bucket}/t"))
    with arrow.open_input_file(f"{s3.bucket}/t/f") as file:
        for offset in range(2 * MIB, 16 * MIB, 2 * MIB):
            file.read_at(100_000, offset)
            rest()
    assert s3.fetched < 2 * MIB


def test_a_reader_that_pyarrow_has_not_used_yet_describes_and_pickles_the_real_version(gs, monkeypatch):
    url, adapter = gs.seeded("t/f", b"old"), gs.fs.as_fsspec()
    for module in ("fsspec_lookups", "fsspec_contents"):
        monkeypatch.setattr(f"modfs._integrations.{module}.calling_module", lambda: "pyarrow.fs")
    adapter.find("gs/bucket/t", detail=True)
    gs.put("t/f", b"new")
    with adapter.open(url) as file:
        assert pickle.loads(pickle.dumps(file)).read() == b"new"
        assert file.details["version"] == gs.fs.stat(url).version


def test_any_other_open_waits_for_the_store(gs):
    url, adapter = gs.seeded("t/f", b"old"), gs.fs.as_fsspec()
    adapter.find("gs/bucket/t", detail=True)
    gs.put("t/f", b"newer")
    assert adapter.open(url).size == 5


@pytest.mark.parametrize("store", ["gs", "s3", "az"])
def test_one_column_of_a_parquet_file_costs_little_more_than_itself(request, store):
    store = request.getfixturevalue(store)
    store.fs.read_bytes(store.seeded("first", noise(100)), -10)  # This shows whether the store serves tails.
    with store.fs.open(store.seeded("t.parquet", data := parquet(5000, 40)), "rb") as file:
        column = pyarrow.parquet.ParquetFile(file).read(["c20"])
        assert column == pyarrow.parquet.read_table(io.BytesIO(data), columns=["c20"])
        assert store.fs.stats()["bytes_fetched"] <= (450 if store.scheme == "az" else 150) * KIB
        assert file.read_at(0, None) == data


@pytest.mark.parametrize(
    ("options", "arguments", "is_whole"),
    [
        ({}, {}, True),
        ({}, {"block_size": 8 * MIB}, True),
        ({}, {"block_size": "default"}, True),
        ({}, {"cache_type": "none"}, False),
        ({}, {"block_size": 64 * KIB}, False),
        ({"default_cache_type": "none"}, {}, False),
        ({"default_block_size": 64 * KIB}, {}, False),
    ],
)
def test_a_jobs_own_tuning_limits_prefetch(s3, steady_link, options, arguments, is_whole):
    url = s3.seeded("f", data := noise(16 * MIB))
    s3.fs.replace_in_fsspec("s3")
    with fsspec.filesystem("s3", **options).open(url, **arguments) as file:
        for offset in range(2 * MIB, 16 * MIB, 2 * MIB):
            file.seek(offset)
            assert file.read(100_000) == data[offset : offset + 100_000]
            rest()
    assert s3.fetched == len(data) if is_whole else s3.fetched < 2 * MIB


def test_tuning_is_accepted_in_text_mode(gs):
    with gs.fs.as_fsspec().open(gs.seeded("f", b"text"), "r", cache_type="none", block_size=10) as file:
        assert file.read() == "text"


def test_a_file_that_is_read_once_is_no_cache_hit(gs):
    url = gs.seeded("f", noise(20_000))
    for hits in (0, 1):
        with gs.fs.open(url, "rb") as file:
            file.read()
        assert gs.fs.stats()["hits"] == hits


def test_a_delete_of_a_missing_chunk_takes_one_request(s3):
    s3.fs.replace_in_fsspec("s3")
    stand_in, url = fsspec.filesystem("s3"), s3.seeded("c/10", b"data")
    for number in range(2, 9):
        stand_in.rm(s3.url(f"c/{number}"))
    assert s3.requests == 7
    stand_in.rm(s3.url("c/1"))
    assert s3.fs.exists(url)
    stand_in.rm(url)
    assert not s3.fs.exists(url)


def test_a_small_file_takes_one_request_where_etags_are_not_md5s(s3):
    urls = [s3.seeded(str(number), b"data") for number in range(4)]
    under_kms = {"etag": f'"{"5" * 32}"'}
    s3.server.inject(faults.with_headers(**under_kms, **{"x-amz-checksum-crc32": "rfPzYw=="}))
    assert s3.fs.read_bytes(urls[0]) == b"data"

    def bare(request, handle):
        reply = handle(request)
        headers = {name: value for name, value in reply.headers.items() if "checksum" not in name.lower()}
        return faults.with_headers(**under_kms)(
            request, lambda _: type(reply)(reply.status, headers, reply.body)
        )

    s3.server.inject(bare, times=6)
    assert [s3.fs.read_bytes(url) for url in urls[1:]] == [b"data"] * 3
    assert [is_download(request) for request in s3.server.log] == [True] * 4


@pytest.mark.parametrize(("start", "length"), [(0, 900 * KIB), (0, 1400 * KIB), (2 * MIB, 1400 * KIB)])
def test_a_range_of_a_shard_takes_one_request(s3, start, length):
    url = s3.seeded("shard", data := noise(4 * MIB))
    assert (s3.fs.read_bytes(url, start, length), s3.requests) == (data[start : start + length], 1)


@pytest.mark.parametrize("door", ["api", "command", "stand-in"])
def test_an_upload_looks_at_its_target_once(s3, door, run, stand_in, tmp_path, monkeypatch):
    s3.use_by_default(monkeypatch)
    (source := tmp_path / "f").write_bytes(b"data")
    doors = {"api": modfs.copy, "command": lambda *names: run("cp", *names), "stand-in": stand_in("s3").put}
    doors[door](str(source), s3.url("f"))
    assert ([request.method for request in s3.server.log], s3.keys()) == (["GET", "PUT"], ["f"])
