"""What needs no slow network: a warm cache, and local files beside the standard library."""

from __future__ import annotations

import os
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import modfs
from data import DATA, MIB
from run import serve

Open = Callable[..., Any]


def random_reads(opener: Open, url: str) -> None:
    with opener(url, "rb") as file:
        for offset in OFFSETS:
            file.seek(offset)
            file.read(4096)


def pieces(opener: Open) -> None:
    with opener(DATA / "big.bin", "rb") as file:
        while file.read(MIB):
            pass


def lines(opener: Open) -> None:
    with opener(DATA / "log.jsonl", encoding="utf-8") as file:
        for _ in file:
            pass


def opens(opener: Open, paths: list[str]) -> None:
    for path in paths:
        with opener(path, "rb") as file:
            file.read()


def compare(what: str, standard: Callable[[], object], ours: Callable[[], object]) -> None:
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(9):  # in turn, so that a busy spell hits both
        for action, taken in zip((standard, ours), times, strict=True):
            began = time.perf_counter()
            action()
            taken.append(time.perf_counter() - began)
    base, mine = map(statistics.median, times)
    print(f"| {what} | {base * 1000:.0f} ms | {mine * 1000:.0f} ms | {mine / base:.2f} |", flush=True)


OFFSETS = random.Random(0).sample(range(64 * MIB - 4096), 50_000)


def main() -> None:
    print("| Work | Standard library, local file | modfs | Ratio |\n|---|---|---|---|")
    with serve(network="near") as endpoint:
        fs = modfs.FileSystem(metadata_ttl=600, options={"gs": {"endpoint": endpoint, "anonymous": True}})
        fs.read_bytes("gs://bench/shared.bin")
        local = partial(random_reads, open, str(DATA / "shared.bin"))
        compare(
            "50,000 random reads of 4 KiB, warm `gs://`",
            local,
            partial(random_reads, fs.open, "gs://bench/shared.bin"),
        )
    small = [str(path) for path in (DATA / "small").iterdir()] * 5
    compare("512 MiB in reads of 1 MiB", partial(pieces, open), partial(pieces, modfs.open))
    compare("400,000 lines", partial(lines, open), partial(lines, modfs.open))
    compare(
        "Walk 24,300 files", lambda: list(os.walk(DATA / "tree")), lambda: list(modfs.walk(DATA / "tree"))
    )
    compare(
        "Open and read 5,000 files of 32 kB", partial(opens, open, small), partial(opens, modfs.open, small)
    )


if __name__ == "__main__":
    main()
