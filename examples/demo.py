"""Reads Python's own largest library files through gs://, cold and then warm. No cloud is involved."""

import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import modfs
from modfs_conformance._servers.gcs import GcsServer

FILES, THREADS, LATENCY = 40, 8, 0.03


def main() -> None:
    library = Path(sysconfig.get_path("stdlib"))
    candidates = [*library.glob("*.py"), *library.glob("lib-dynload/*"), *library.glob("ensurepip/*/*.whl")]
    largest = sorted(candidates, key=lambda path: path.stat().st_size)[-FILES:]
    contents = {f"gs://demo/{path.name}": path.read_bytes() for path in largest}
    with GcsServer("demo", latency=LATENCY) as server:
        for url, data in contents.items():
            server.put(url.removeprefix("gs://"), data)
        modfs.configure(options={"gs": {"endpoint": server.url, "anonymous": True}})
        urls = modfs.glob("gs://demo/*")

        def read_all(thread: int) -> None:
            for url in urls[thread * 5 :] + urls[: thread * 5]:
                with modfs.open(url, "rb") as file:
                    if file.read() != contents[url]:
                        raise SystemExit(f"wrong bytes from {url}")

        size = sum(map(len, contents.values())) / 2**20
        print(f"{THREADS} threads each read {len(urls)} files ({size:.1f} MiB) and check every byte.")
        print(f"gs://demo/ is served at {server.url} and takes {LATENCY * 1000:.0f} ms to answer.\n")
        print(f"{'':6}{'seconds':>9}{'requests':>10}{'MiB fetched':>13}{'MiB read':>10}{'hit rate':>10}")
        for label in ("cold", "warm"):
            before, began = modfs.stats(), time.perf_counter()
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(read_all, range(THREADS)))
            seconds = time.perf_counter() - began
            spent = {name: count - before[name] for name, count in modfs.stats().items()}
            rate = spent["hits"] / (spent["hits"] + spent["misses"] + spent["shared_fetches"])
            fetched, read = spent["bytes_fetched"] / 2**20, spent["bytes_read"] / 2**20
            print(f"{label:6}{seconds:9.2f}{spent['requests']:10}{fetched:13.1f}{read:10.1f}{rate:10.0%}")
        print("\nEach warm open asked the store whether its file had changed, and fetched nothing.")


if __name__ == "__main__":
    main()
