"""modfs inside fsspec, with the libraries that use it."""

import pickle
import posixpath

import dask.dataframe
import duckdb
import fsspec
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.dataset
import pytest
import xarray
import zarr
from fsspec.tests import abstract

import modfs
from support import MIB, is_listing, noise, race, run_python

FRAME = pd.DataFrame({"group": np.arange(1000) % 3, "value": np.arange(1000.0)})


@pytest.fixture(params=["gs", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


def inside(store, name):
    return "modfs://" + (
        f"file{store.url(name)}" if store.scheme == "file" else store.url(name).replace("://", "/")
    )


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture(params=["file", "gs"])
    def place(self, request):
        return request.getfixturevalue(request.param)

    @pytest.fixture
    def fs(self, place):
        return place.fs.as_fsspec()

    @pytest.fixture
    def fs_path(self, place):
        return f"file{place.root}" if place.scheme == "file" else "gs/bucket/base"

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def supports_empty_directories(self, place):
        return place.scheme == "file"


@pytest.mark.filterwarnings("ignore:nothing was copied")
class TestFsspecsOwnSuite(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    Fixtures,
):
    pass


def test_it_needs_no_import(store):
    code = "import pandas, sys; print(pandas.read_csv(sys.argv[1]).shape)"
    store.put("t.csv", b"a,b\n1,2\n")
    assert run_python(code, inside(store, "t.csv"), env=store.environment) == "(1, 2)\n"


@pytest.mark.parametrize("name", ["d/t.parquet", "d/t.csv.gz"])
def test_pandas(writable, name):
    url, options = inside(writable, name), {"storage_options": writable.options}
    if name.endswith("parquet"):
        FRAME.to_parquet(url, **options)
        assert pd.read_parquet(url, **options).equals(FRAME)
    else:
        FRAME.to_csv(url, index=False, **options)
        assert pd.read_csv(url, **options).equals(FRAME)
    assert writable.fs.listdir(writable.url("d")) == [name[2:]]


def test_dask(store):
    url, options = inside(store, "table"), {"storage_options": store.options}
    dask.dataframe.from_pandas(FRAME, npartitions=3).to_parquet(url, **options)
    dask.dataframe.from_pandas(FRAME, npartitions=3).to_csv(url + "-csv/*.csv", **options)
    assert dask.dataframe.read_parquet(url, **options).value.sum().compute() == FRAME.value.sum()
    assert len(dask.dataframe.read_csv(url + "-csv/*.csv", blocksize=2000, **options)) == 1000
    assert not any(key.endswith("/") for key in store.keys())  # noqa: SIM118


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_zarr_and_xarray(store):
    options, values = {"storage_options": store.options}, np.arange(400).reshape(20, 20)
    zarr.create_array(inside(store, "a.zarr"), data=values, chunks=(5, 5), shards=(10, 10), **options)
    assert (zarr.open_array(inside(store, "a.zarr"), mode="r", **options)[3:7] == values[3:7]).all()
    dataset = xarray.Dataset({"v": (("x", "y"), values)})
    for _ in range(2):
        dataset.to_zarr(inside(store, "x.zarr"), mode="w", **options)
    assert xarray.open_zarr(inside(store, "x.zarr"), **options).equals(dataset)


@pytest.mark.parametrize("as_url", [True, False])
def test_pyarrow_polars_and_duckdb(store, as_url):
    adapter, path = store.fs.as_fsspec(), store.url("t") if as_url else store.url("t").replace("://", "/")
    layout = {"format": "parquet", "filesystem": adapter}
    pa.dataset.write_dataset(
        pa.table(FRAME), path, partitioning=["group"], partitioning_flavor="hive", **layout
    )
    dataset = pa.dataset.dataset(path, partitioning="hive", **layout)
    assert dataset.count_rows(filter=pa.dataset.field("group") == 1) == 333
    assert (
        polars.scan_pyarrow_dataset(dataset).select(polars.col("value").sum()).collect().item()
        == FRAME.value.sum()
    )
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.register_filesystem(adapter)
    assert database.sql(f"SELECT count(*) FROM '{inside(store, 't')}/*/*.parquet'").fetchall() == [(1000,)]
    assert len(store.keys()) == 3


def test_replace_in_fsspec(store, monkeypatch):
    store.use_by_default(monkeypatch)
    modfs.replace_in_fsspec("gs", "s3")
    FRAME.to_csv(store.url("d/t.csv"), index=False)
    assert pd.read_csv(store.url("d/t.csv")).equals(FRAME)
    assert modfs.stats()["requests"] == store.requests
    filesystem, path = fsspec.url_to_fs(store.url("d"), endpoint_url=store.server.url)
    assert pickle.loads(pickle.dumps(filesystem)).glob(path + "/*") == [path + "/t.csv"]
    with pytest.raises(ValueError, match="no plugin of its own"):
        modfs.replace_in_fsspec("sftp")


def test_storage_options_are_checked_and_threads_share_a_cache(gs):
    gs.put("f", b"data")
    reads = race(4, lambda _: fsspec.filesystem("modfs", metadata_ttl=600, **gs.options).cat("gs/bucket/f"))
    assert (reads, gs.requests) == ([b"data"] * 4, 1)
    with pytest.raises(ValueError, match="unknown option 'endpont'"):
        fsspec.filesystem("modfs", endpont="x").cat("gs/bucket/f")


def test_the_fast_paths_are_kept(gs):
    data, adapter = noise(8 * MIB), gs.fs.as_fsspec()
    gs.put("d/2024/f", data)
    starts, ends = [MIB, MIB + 100, 0, -20], [MIB + 10, MIB + 200, 5, -10]
    found = adapter.cat_ranges(["gs/bucket/d/2024/f"] * 4 + ["gs/bucket/no"], [*starts, 0], [*ends, 1])
    assert found[:4] == [data[start:end] for start, end in zip(starts, ends, strict=True)]
    assert isinstance(found[4], FileNotFoundError)
    assert gs.fetched < MIB
    gs.server.log.clear()
    assert adapter.glob("modfs://gs/bucket/d/20*/f*") == adapter.find("gs/bucket/d") == ["gs/bucket/d/2024/f"]
    assert [request.query["prefix"] for request in gs.server.log if is_listing(request)] == [
        "d/20",
        "d/2024/f",
        "d/",
    ]


def test_failures_are_not_swallowed(gs):
    from modfs_conformance._servers import faults

    adapter = gs.fs.as_fsspec()
    gs.server.inject(faults.status(403), times=99)
    for call in (
        adapter.exists,
        adapter.isdir,
        adapter.find,
        lambda p: list(adapter.walk(p)),
        lambda p: adapter.find(p, 1),
    ):
        with pytest.raises(PermissionError):
            call("gs/bucket/d")


def test_moves_and_deletes(writable):
    adapter, base = writable.fs.as_fsspec(), inside(writable, "base")
    adapter.pipe({f"{base}/{name}": b"data" for name in ("d/a", "d/b", "c.txt")})
    adapter.mv(f"{base}/d", f"{base}/e/d", recursive=True)
    adapter.mv(f"{base}/*.txt", f"{base}/e/")
    assert [name.rpartition("base/")[2] for name in adapter.find(base)] == ["e/c.txt", "e/d/a", "e/d/b"]
    adapter.rm(f"{base}/e", recursive=True)
    assert adapter.find(base) == []


def test_a_bridged_protocol_with_etags_gains_the_caches():
    from fsspec.implementations.memory import MemoryFileSystem

    class Tagged(MemoryFileSystem):
        protocol, reads = "tagged", 0

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.replace("tagged://", "memory://"))

        def info(self, path, **kwargs):
            return {**(details := super().info(path)), "etag": str(details.get("created"))}

        def cat_file(self, *args, **kwargs):
            Tagged.reads += 1
            return super().cat_file(*args, **kwargs)

    fsspec.register_implementation("tagged", Tagged, clobber=True)
    fs = modfs.FileSystem(metadata_ttl=600)
    fs.write_bytes("tagged:///tagged/f", b"data")
    assert ([fs.read_bytes("tagged:///tagged/f") for _ in range(3)], Tagged.reads) == ([b"data"] * 3, 1)


def test_a_bridged_protocol_names_its_missing_package():
    with pytest.raises(modfs.PluginError, match="ossfs"):
        modfs.stat("oss://bucket/f")


def test_the_default_adapter_goes_through_json():
    modfs.write_bytes("mem://json/f", b"data")
    assert fsspec.AbstractFileSystem.from_json(modfs.as_fsspec().to_json()).cat_file("mem/json/f") == b"data"


def test_an_exclusive_write_is_never_a_plain_one(mem):
    mem.fs.write_bytes(mem.url("f"), b"old")
    with pytest.raises(FileExistsError):
        mem.fs.as_fsspec().pipe_file(mem.url("f"), b"new", exclusive=True)


@pytest.mark.parametrize("source", ["s/", "s/**", "s/**/*.txt"])
def test_get_never_lands_outside_its_target(gs, tmp_path, source):
    for name in ("s/../up.txt", "s/fine.txt"):
        gs.put(name, b"data")
    with pytest.raises(OSError, match="leads out of the target folder"):
        gs.fs.as_fsspec().get(inside(gs, source), f"{tmp_path}/t/", recursive=True)
    assert list(tmp_path.rglob("*.txt")) == []


def test_get_accepts_a_target_that_the_caller_spells_with_dots(gs, tmp_path):
    gs.put("s/a.txt", b"data")
    (tmp_path / "x").mkdir()
    gs.fs.as_fsspec().get(inside(gs, "s/"), f"{tmp_path}/x/../t/", recursive=True)
    assert (tmp_path / "t/a.txt").read_bytes() == b"data"
