"""What people do with remote files. Each workload returns a digest of what it read."""

from __future__ import annotations

import io
import multiprocessing
import random
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import h5py
import pyarrow.compute as pc
import pyarrow.dataset  # noqa: F401  (read_table would import it on the clock)
import pyarrow.parquet as pq

from clients import Client
from data import BIG, DATA, MIB


def drain(client: Client, key: str) -> int:
    digest = 0
    with client.open(key) as f:
        while chunk := f.read(MIB):
            digest = zlib.crc32(chunk[::4099], digest + len(chunk) & 0xFFFFFFFF)
    return digest


def stream(client: Client) -> object:
    """512 MiB front to back in reads of 1 MiB."""
    return drain(client, "big.bin")


def lines(client: Client) -> object:
    """400,000 lines of text, 100 MiB."""
    with client.open("log.jsonl") as f:
        return sum(len(line) for line in io.TextIOWrapper(f, encoding="utf-8"))


def records(client: Client) -> object:
    """100,000 length-prefixed records, two small reads each, as in TFRecord."""
    digest = 0
    with client.open("records.bin") as f:
        while head := f.read(8):
            digest = zlib.crc32(f.read(struct.unpack("<Q", head)[0])[:16], digest)
    return digest


def scattered(client: Client) -> object:
    """100 reads of 16 KiB all over 512 MiB, none repeated: here the bytes fetched count too."""
    rng, digest = random.Random(2), 0
    with client.open("big.bin") as f:
        for _ in range(100):
            f.seek(rng.randrange(BIG - 16384))
            digest = zlib.crc32(f.read(16384), digest)
    return digest


def stampede(client: Client) -> object:
    """16 threads each read the same 64 MiB through a handle of their own."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda _: drain(client, "shared.bin"), range(16)))


def parquet(client: Client) -> object:
    """2 of 20 columns in 16 row groups, through pyarrow."""
    with client.open("wide.parquet") as f:
        table = pq.read_table(f, columns=["c3", "c11"])
    return [round(pc.sum(column).as_py(), 3) for column in table.columns]


def hdf5(client: Client) -> object:
    """Walks 60 datasets with h5py, reading an attribute and one chunk of each."""
    return walk_hdf5(client, "grid.h5")


def walk_hdf5(client: Client, key: str) -> object:
    seen = []
    with client.open(key) as f, h5py.File(f) as root:
        for group in root.values():
            seen += [(data.attrs["units"], float(data[300, 300])) for data in group.values()]
    return zlib.crc32(repr(seen).encode())


def epochs(client: Client) -> object:
    """Three shuffled passes over 300 members of a 57 MiB zip, reopened for each pass."""
    rng, digest = random.Random(3), 0
    members = rng.sample(range(2000), 300)
    for _ in range(3):
        rng.shuffle(members)
        with client.open("images.zip") as f, zipfile.ZipFile(f) as archive:
            for member in members:
                digest = zlib.crc32(archive.read(f"{member}.jpg")[:64], digest)
    return digest


def one_by_one(client: Client) -> object:
    """Opens and reads 60 files of 32 kB, one after another."""
    digest = 0
    for i in range(60):
        with client.open(f"small/{i:04}.bin") as f:
            digest = zlib.crc32(f.read(), digest)
    return digest


def many(client: Client) -> object:
    """1,000 files of 32 kB through the client's batch call."""
    return zlib.crc32(b"".join(client.read_many([f"small/{i:04}.bin" for i in range(1000)])))


def glob(client: Client) -> object:
    """300 matches among 24,300 objects in 180 directories."""
    return zlib.crc32(repr(sorted(client.glob("tree/day=*/events/*.parquet"))).encode())


def filtered(client: Client) -> object:
    """3 columns, 2 of them nested, of a zstd Parquet file, with a filter that keeps 7 of 24 row groups."""
    with client.open("events.parquet") as f:
        days = [("day", "in", [2, 3, 4, 11, 17, 18, 23])]
        table = pq.read_table(f, columns=["place", "tags", "m5"], filters=days)
    return [
        table.num_rows,
        round(pc.sum(table["m5"]).as_py(), 3),
        pc.sum(pc.list_flatten(table["tags"])).as_py(),
    ]


def nested(client: Client) -> object:
    """The same 3 columns from all 24 row groups."""
    with client.open("events.parquet") as f:
        table = pq.read_table(f, columns=["place", "tags", "m5"])
    return [table.num_rows, round(pc.sum(table["m5"]).as_py(), 3)]


def _digest_at(client: Client, key: str, offsets: Iterable[int], length: int) -> int:
    digest = 0
    with client.open(key) as f:
        for offset in offsets:
            f.seek(offset)
            digest = zlib.crc32(f.read(length)[::4099], digest)
    return digest


def two_regions(client: Client) -> object:
    """Two regions of 32 MiB in one file, read in turn in steps of 256 KiB."""
    steps = range(0, 32 * MIB, MIB // 4)
    return _digest_at(client, "big.bin", (base + at for at in steps for base in (MIB, 300 * MIB)), MIB // 4)


def backward(client: Client) -> object:
    """The last 64 MiB of a log of 512 MiB, from back to front in reads of 500 kB, as in a search by time."""
    return _digest_at(client, "big.bin", range(BIG - 500_000, BIG - 64 * MIB, -500_000), 500_000)


def hot_set(client: Client) -> object:
    """64 MiB, then a scan of 512 MiB, then the 64 MiB again."""
    return [drain(client, key) for key in ("shared.bin", "big.bin", "shared.bin")]


def interrupted(client: Client) -> object:
    """A scan of 16 MiB that stops after each MiB for a small read from another file."""
    rng, digest = random.Random(4), 0
    with client.open("shared.bin") as scan, client.open("big.bin") as index:
        for _ in range(16):
            index.seek(rng.randrange(BIG - 4096))
            digest = zlib.crc32(scan.read(MIB)[::4099] + index.read(4096), digest)
    return digest


def members(client: Client) -> object:
    """60 members of 400 kB from an archive of 512 MiB, each read in small pieces, as by an image decoder."""
    starts, digest = random.Random(5).sample(range(0, BIG - MIB, 400_000), 60), 0
    with client.open("big.bin") as file:
        for start in starts:
            file.seek(start)
            for _ in range(50):
                digest = zlib.crc32(file.read(8000), digest)
    return digest


def batches(client: Client) -> object:
    """15 batches of 64 small files, each awaited whole, as a training step does."""
    digest = 0
    for batch in range(15):
        keys = [f"small/{(batch * 64 + index) * 7 % 1000:04}.bin" for index in range(64)]
        digest = zlib.crc32(b"".join(client.read_many(keys)), digest)
    return digest


def _worker_epochs(client: Client, worker: int, digests: Any) -> None:
    digest = 0
    for epoch in range(2):
        members = random.Random(epoch).sample(range(2000), 2000)[worker::4]
        with client.open("images.zip") as f, zipfile.ZipFile(f) as archive:
            for member in members:
                digest = zlib.crc32(archive.read(f"{member}.jpg")[:64], digest)
    digests[worker] = digest


def workers(client: Client) -> object:
    """4 processes share two shuffled epochs over all of a 57 MiB zip."""
    context = multiprocessing.get_context("fork")
    digests = context.Array("q", 4)
    # Each makes its own client, as gcsfs does not survive a fork.
    processes = [
        context.Process(target=lambda w=w: _worker_epochs(client.again(), w, digests)) for w in range(4)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise RuntimeError("a worker failed")
    return digests[:]


def upload(client: Client) -> None:
    """512 MiB in writes of 1 MiB."""
    with open(DATA / "big.bin", "rb") as source, client.create("out/big.bin") as target:
        shutil.copyfileobj(source, target, MIB)


def upload_file(client: Client) -> None:
    """A local file of 512 MiB through the client's own call for that."""
    client.put_file(DATA / "big.bin", "out/big.bin")


def upload_tree(client: Client) -> None:
    """A local folder of 1,000 files of 32 kB."""
    client.put_tree(DATA / "small", "out/small")


def by_name(*works: Callable[[Client], object]) -> dict[str, Callable[[Client], object]]:
    return {work.__name__: work for work in works}


CORE = by_name(stream, lines, records, scattered, stampede, parquet, hdf5, epochs, one_by_one, many, glob)
OTHER = by_name(filtered, nested, two_regions, backward, hot_set, interrupted, members)
WORKLOADS = CORE | OTHER | by_name(batches, workers, upload, upload_file, upload_tree)
UPLOADED = {"upload": "big.bin", "upload_file": "big.bin", "upload_tree": "small/*"}
