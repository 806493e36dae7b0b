"""The files that the workloads read."""

from __future__ import annotations

import io
import json
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

MIB = 1 << 20
BIG = 512 * MIB
DATA = Path(tempfile.gettempdir()) / "modfs-benchmark-data-3"
WRITTEN = Path("/dev/shm/modfs-benchmark-written")


def ensure_data() -> None:
    if not (DATA / "done").exists():
        _make_data(DATA)
        _make_jobs(DATA)
        _make_events(DATA / "events.parquet")
        (DATA / "done").write_text("done")


def _make_events(path: Path) -> None:
    """Compressed, with nested columns and 24 row groups of uneven size."""
    rng = np.random.default_rng(2)
    groups = []
    for day, rows in enumerate(rng.integers(5_000, 120_000, 24).tolist()):
        place = pa.StructArray.from_arrays([rng.random(rows), rng.random(rows)], ["x", "y"])
        tags = pa.ListArray.from_arrays(
            np.arange(rows + 1, dtype="int32") * 3, rng.integers(0, 999, rows * 3)
        )
        columns = {"day": np.full(rows, day), "place": place, "tags": tags}
        groups.append(pa.table(columns | {f"m{i}": rng.random(rows).round(5) for i in range(12)}))
    with pq.ParquetWriter(path, groups[0].schema, compression="zstd") as writer:
        for group in groups:
            writer.write_table(group)


def _make_data(folder: Path) -> None:
    rng = np.random.default_rng(1)
    for name in ("small", "tree"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "big.bin").write_bytes(rng.bytes(BIG))
    (folder / "shared.bin").write_bytes(rng.bytes(64 * MIB))
    with open(folder / "log.jsonl", "w") as out:
        for i in range(400_000):
            out.write(json.dumps({"id": i, "text": "lorem ipsum " * (5 + i % 30)}) + "\n")
    with open(folder / "records.bin", "wb") as out:
        for size in rng.integers(200, 1800, 100_000).tolist():
            out.write(struct.pack("<Q", size) + rng.bytes(size))
    table = pa.table({f"c{i}": rng.random(1_600_000) for i in range(20)})
    pq.write_table(table, folder / "wide.parquet", row_group_size=100_000, use_dictionary=False)
    with h5py.File(folder / "grid.h5", "w") as out:
        for i in range(60):
            data = out.create_dataset(f"run{i % 6}/v{i}", data=rng.random((512, 512)), chunks=(64, 64))
            data.attrs["units"] = f"unit {i}"
    with zipfile.ZipFile(folder / "images.zip", "w") as out:
        for i in range(2000):
            out.writestr(f"{i}.jpg", rng.bytes(30_000))
    for i in range(1000):
        (folder / f"small/{i:04}.bin").write_bytes(rng.bytes(32_000))
    (folder / "copies").mkdir(exist_ok=True)
    for copy in range(10):
        (folder / f"copies/{copy}").symlink_to("../small")
    for day in range(60):
        for table_name, count in (("events", 5), ("raw", 400)):
            leaf = folder / f"tree/day={day:02}/{table_name}"
            leaf.mkdir(parents=True, exist_ok=True)
            for i in range(count):
                (leaf / f"part-{i}.parquet").write_bytes(b"x")


def _make_jobs(folder: Path) -> None:
    rng = np.random.default_rng(2)
    for name, shards in (("cube.zarr", None), ("sharded.zarr", (1024, 1024))):
        array = zarr.create_array(
            folder / name, shape=(4096, 4096), chunks=(128, 128), shards=shards, dtype="f4", compressors=None
        )
        array[:] = rng.random(array.shape, "f4")
    for part in range(200):
        leaf = folder / f"table/day={part // 10}"
        leaf.mkdir(parents=True, exist_ok=True)
        table = pa.table({f"c{i}": rng.random(8000) for i in range(20)})
        pq.write_table(table, leaf / f"{part}.parquet", row_group_size=4000, use_dictionary=False)
    (folder / "shards").mkdir(exist_ok=True)
    for number in range(32):
        with tarfile.open(folder / f"shards/{number:03}.tar", "w") as shard:
            for member in range(40):
                info = tarfile.TarInfo(f"{member}.jpg")
                info.size = 100_000
                shard.addfile(info, io.BytesIO(rng.bytes(info.size)))
    with h5py.File(folder / "larger.h5", "w") as out:
        for i in range(60):
            data = out.create_dataset(f"run{i % 6}/v{i}", data=rng.random((576, 576)), chunks=(64, 64))
            data.attrs["units"] = f"unit {i}"
