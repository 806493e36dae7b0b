"""Whole jobs, through the libraries and on the links that people use. Each returns a digest."""

from __future__ import annotations

import contextlib
import json
import os
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Iterator
from io import TextIOWrapper

import duckdb
import pyarrow.compute as pc
import pyarrow.dataset as ds
import zarr

from clients import Client, read_concurrently
from data import MIB
from workloads import by_name, drain, walk_hdf5


def _sample(data: bytes) -> int:
    return zlib.crc32(bytes(memoryview(data)[::4099]), len(data))


def wide_stream(client: Client) -> object:
    """512 MiB in reads of 1 MiB, on a link with no total limit."""
    return drain(client, "big.bin")


def wide_load(client: Client) -> object:
    """512 MiB into memory with one call, on that link, as a model is loaded."""
    return _sample(client.read("big.bin"))


def wide_download(client: Client) -> object:
    """512 MiB to a local file with one call, on that link."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        client.download("big.bin", path := f"{folder}/big.bin")
        with open(path, "rb") as file:
            return [zlib.crc32(os.pread(file.fileno(), 64, at)) for at in range(0, 512 * MIB, 8 * MIB - 1)]


@contextlib.contextmanager
def busy_thread() -> Iterator[None]:
    done = threading.Event()

    def compute() -> None:
        while not done.is_set():
            sum(range(200))

    threading.Thread(target=compute, daemon=True).start()
    yield
    done.set()


def beside_python(client: Client) -> object:
    """64 MiB in reads of 8 MiB while another thread runs Python, as a training loop or a Dask task does."""
    digest = 0
    with busy_thread(), client.open("shared.bin") as file:
        while chunk := file.read(8 * MIB):
            digest += _sample(chunk)
    return digest


def parse_lines(client: Client) -> object:
    """400,000 JSON lines, each parsed: the download should hide behind the parsing."""
    with client.open("log.jsonl") as file:
        return sum(json.loads(line)["id"] for line in TextIOWrapper(file, encoding="utf-8"))


def async_many(client: Client) -> object:
    """1,000 files of 32 kB from asyncio, 128 at a time."""
    return zlib.crc32(b"".join(read_concurrently(client, [f"small/{i:04}.bin" for i in range(1000)], 128)))


def zarr_cube(client: Client) -> object:
    """A zarr array of 1,024 chunks of 64 KiB, with zarr's concurrency raised to 128."""
    with zarr.config.set({"async.concurrency": 128}):
        return float(client.array("cube.zarr")[:].sum(dtype="f8"))


def zarr_shards(client: Client) -> object:
    """A band and a column through a sharded zarr array, at zarr's default concurrency."""
    array = client.array("sharded.zarr")
    return [float(array[1000:1300].sum(dtype="f8")), float(array[:, 2000:2100].sum(dtype="f8"))]


def dataset(client: Client) -> object:
    """2 of 20 columns of 200 partitioned Parquet files, through pyarrow.dataset."""
    filesystem, root = client.arrow()
    table = ds.dataset(root + "table", filesystem=filesystem, partitioning="hive").to_table(["c3", "c11"])
    return [round(pc.sum(column).as_py(), 3) for column in table.columns]


def sql(client: Client) -> object:
    """The same columns through DuckDB."""
    connection = duckdb.connect()
    root = client.register_with(connection)
    query = f"SELECT round(sum(c3), 3), round(sum(c11), 3) FROM '{root}table/*/*.parquet'"
    return connection.sql(query).fetchall()


def listed(client: Client) -> object:
    """The commonest loop: a glob, then each of its 200 small files in turn."""
    return zlib.crc32(b"".join(client.read(key) for key in sorted(client.glob("small/0[01]*.bin"))))


def tar_shards(client: Client) -> object:
    """A glob, then each of its 32 tar files of 4 MB streamed in turn, as WebDataset does."""
    digest = 0
    for key in sorted(client.glob("shards/*.tar")):
        with client.open(key) as file, tarfile.open(fileobj=file, mode="r|") as shard:
            for member in shard:
                content = shard.extractfile(member)
                assert content
                digest = zlib.crc32(content.read()[:64], digest)
    return digest


def hdf5_larger(client: Client) -> object:
    """The hdf5 walk on a file of 152 MiB in place of 120."""
    return walk_hdf5(client, "larger.h5")


def find(client: Client) -> object:
    """Every one of 24,300 objects under a prefix."""
    return zlib.crc32(repr(sorted(client.keys_under("tree"))).encode())


WIDE = by_name(wide_stream, wide_load, wide_download)  # these run on the network of that name
JOBS = WIDE | by_name(
    beside_python, parse_lines, async_many, zarr_cube, zarr_shards, dataset, sql, listed, tar_shards,
    hdf5_larger, find,
)  # fmt: skip
