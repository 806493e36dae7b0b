"""Time and memory of a huge stream and a huge listing, against a tenth of each. The server makes them up."""

from __future__ import annotations

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import modfs
from data import MIB
from modfs_conformance._servers.base import LoopbackServer, Reply, Request, byte_range
from modfs_conformance._servers.gcs_store import json_reply
from run import memory_mib

ZEROS = memoryview(bytes(8 * MIB))


class MadeUpGcs(LoopbackServer):
    """The object named N has N MiB, and the directory named N has N keys."""

    def handle(self, request: Request) -> Reply:
        self.log.clear()
        if "prefix" in request.query:
            prefix, first = request.query["prefix"], int(request.query.get("pageToken", 0))
            items = [
                {"name": f"{prefix}{key:07}", "size": "1", "generation": "1"}
                for key in range(first, first + 1000)
            ]
            return json_reply(
                {"items": items, "nextPageToken": first + 1000 < int(prefix[:-1]) and first + 1000}
            )
        size = int(request.path.rpartition("/")[2]) * MIB
        wanted = byte_range(request.headers["range"], size) or range(0)
        headers = {
            "x-goog-generation": "1",
            "Content-Range": f"bytes {wanted.start}-{wanted.stop - 1}/{size}",
        }
        return Reply(206, headers, ZEROS[: len(wanted)])


def job(endpoint: str, unit: str, count: int) -> str:
    fs = modfs.FileSystem(options={"gs": {"endpoint": endpoint, "anonymous": True}})
    fs.read_bytes("gs://b/1", 0, 1)
    before, began = memory_mib("VmRSS"), time.perf_counter()
    if unit == "keys":
        done = sum(1 for _ in fs.scandir(f"gs://b/{count}"))
    else:
        with fs.open(f"gs://b/{count}", "rb") as file:
            done = sum(1 for _ in iter(lambda: file.read(MIB), b""))
    return (
        f"| {done:,} {unit} | {time.perf_counter() - began:.2f} s | {memory_mib('VmHWM') - before:.0f} MiB |"
    )


def main() -> None:
    print("| Job | Time | Memory growth |\n|---|---|---|")
    with (
        MadeUpGcs() as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for unit, count in (("MiB", 512), ("MiB", 5120), ("keys", 100_000), ("keys", 1_000_000)):
            print(pool.submit(job, server.url, unit, count).result(), flush=True)


if __name__ == "__main__":
    main()
