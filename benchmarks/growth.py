"""How time grows with the size of a file, and with the number of files."""

from __future__ import annotations

import os
import random
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import h5py
import numpy as np

import jobs
import modfs
from clients import Client, Modfs, loopback_environment
from data import DATA, MIB, ensure_data
from run import serve
from workloads import drain, walk_hdf5

SIZES = (1, 4, 16, 64, 128, 192, 256, 320, 384, 512, 1024)  # MiB, up to four times the cache


def _make_files(folder: Path, size: int) -> None:
    rng = np.random.default_rng(size)
    side = max(301, int((size * MIB / 60 / 8) ** 0.5))  # the walk reads [300, 300]
    with h5py.File(folder / "grid.h5", "w") as out:
        for i in range(min(60, size * MIB // (8 * side**2))):
            data = out.create_dataset(f"run{i % 6}/v{i}", data=rng.random((side, side)), chunks=(64, 64))
            data.attrs["units"] = f"unit {i}"
    with zipfile.ZipFile(folder / "images.zip", "w") as archive:
        for i in range(size * MIB // 100_000):
            archive.writestr(f"{i}.jpg", rng.bytes(100_000))


def _sample_zip(client: Client) -> None:
    with client.open("images.zip") as file, zipfile.ZipFile(file) as archive:
        for name in random.Random(1).choices(archive.namelist(), k=200):
            archive.read(name)


def _timed(folder: Path, *works: Callable[[Client], object]) -> list[float]:
    seconds = []
    with serve(True, data=folder) as endpoint, mock.patch.dict(os.environ, loopback_environment(endpoint)):
        for work in works:
            with modfs.configure():
                modfs.exists("gs://bench/none")
                began = time.perf_counter()
                work(Modfs(endpoint, folder))
                seconds.append(time.perf_counter() - began)
    return seconds


def _link_files(folder: Path, times: int) -> None:
    """Each file of these jobs, so many times over, under names that the jobs still match."""
    for pattern in ("small/0[01]*.bin", "tree/*/*/*", "table/*/*"):
        for path in DATA.glob(pattern):
            (target := folder / path.relative_to(DATA)).parent.mkdir(parents=True, exist_ok=True)
            for copy in range(times):
                os.link(path, target.with_stem(f"{path.stem}-{copy}"))


def main() -> None:
    ensure_data()
    print("| MiB | Sequential | HDF5 walk | 200 zip members |\n|---|---|---|---|")
    for size in SIZES:
        with tempfile.TemporaryDirectory() as name:
            _make_files(Path(name), size)
            works = (lambda c: drain(c, "images.zip"), lambda c: walk_hdf5(c, "grid.h5"), _sample_zip)
            print(f"| {size} |", *(f"{s:.2f} s |" for s in _timed(Path(name), *works)), flush=True)
    print("\n| Files | listed | find | dataset |\n|---|---|---|---|")
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            _link_files(Path(name), times)
            seconds = _timed(Path(name), jobs.listed, jobs.find, jobs.dataset)
            print(f"| {times} times |", *(f"{s:.2f} s |" for s in seconds), flush=True)


if __name__ == "__main__":
    main()
