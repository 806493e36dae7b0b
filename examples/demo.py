"""Reads a zip of Python's own library through gs://, with and without modfs's cache. No cloud is involved."""

import io
import random
import sysconfig
import time
import zipfile
from pathlib import Path

import modfs
from modfs_conformance._servers.gcs import GcsServer

URL, MEMBERS, LATENCY = "gs://demo/library.zip", 200, 0.03


def read_members(fs: modfs.FileSystem, expected: dict[str, bytes]) -> None:
    with fs.open(URL, "rb") as file, zipfile.ZipFile(file) as archive:
        for name, data in expected.items():
            if archive.read(name) != data:
                raise SystemExit(f"wrong bytes in {name}")


def main() -> None:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path for depth in ("*.py", "*/*.py") for path in sorted(library.glob(depth))]
    contents = {str(path.relative_to(library)): path.read_bytes() for path in paths}
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    wanted = dict(random.Random(0).sample(list(contents.items()), MEMBERS))

    with GcsServer("demo", latency=LATENCY) as server:
        server.put(URL.removeprefix("gs://"), zipped.getvalue())
        options = {"gs": {"endpoint": server.url, "anonymous": True}}
        plain, cached = (
            modfs.FileSystem(cache_bytes=0, prefetch=False, options=options),
            modfs.FileSystem(options=options),
        )
        print(
            f"zipfile reads {MEMBERS} random members of {URL} ({zipped.tell() >> 20} MiB), and checks each."
        )
        print(f"The store is served at {server.url}, and takes {LATENCY * 1000:.0f} ms to answer.\n")
        print(f"{'':24}{'seconds':>9}{'requests':>10}{'MiB fetched':>13}")
        for label, fs in (("no cache or prefetch", plain), ("modfs, cold", cached), ("modfs, warm", cached)):
            fs.stat(URL)  # The first call also loads the plugin, which is not what we time.
            before, began = fs.stats(), time.perf_counter()
            read_members(fs, wanted)
            seconds = time.perf_counter() - began
            requests, fetched = (fs.stats()[name] - before[name] for name in ("requests", "bytes_fetched"))
            print(f"{label:24}{seconds:9.2f}{requests:10}{fetched / 2**20:13.1f}")
        print("\nCold, modfs saw that the reads jump about, and fetched the file in parallel.")
        print("Warm, it only asked the store whether the file had changed.")


if __name__ == "__main__":
    main()
