"""Bare transports over TLS, with no cache above them: the measurement behind the choice of ours."""

from __future__ import annotations

import ssl
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import pycurl
import urllib3

from data import BIG, MIB
from modfs_plugins._web.transport import Transport
from run import serve

Get = Callable[[str, dict[str, str]], int]
PART = 4 * MIB


def ours() -> Get:
    context: Any = SimpleNamespace(timeout=30, record_request=len, submit=ThreadPoolExecutor(64).submit)
    transport = Transport(context)
    return lambda url, headers: sum(map(len, transport.request("GET", url, headers)))


def with_urllib3() -> Get:
    pool = urllib3.PoolManager(maxsize=64, ssl_context=ssl.create_default_context())
    return lambda url, headers: len(pool.request("GET", url, headers=headers).data)


def with_pycurl() -> Get:
    idle: list[Any] = []

    def get(url: str, headers: dict[str, str]) -> int:
        try:
            curl = idle.pop()
        except IndexError:
            curl = pycurl.Curl()
            curl.setopt(pycurl.CAINFO, ssl.get_default_verify_paths().cafile)
            curl.setopt(pycurl.BUFFERSIZE, 512 << 10)
        curl.setopt(pycurl.URL, url)
        curl.setopt(pycurl.HTTPHEADER, [f"{name}: {value}" for name, value in headers.items()])
        size = len(curl.perform_rb())
        idle.append(curl)
        return size

    return get


def _time(
    make: Callable[[], Get], requests: list[tuple[str, dict[str, str]]], threads: int, size: int
) -> str:
    walls, cpus = [], []
    for _ in range(3):
        get, began, cpu = make(), time.perf_counter(), time.process_time()
        with ThreadPoolExecutor(threads) as pool:
            if sum(pool.map(get, *zip(*requests, strict=True))) != size:
                raise SystemExit("wrong number of bytes")
        walls.append(time.perf_counter() - began)
        cpus.append(time.process_time() - cpu)
    return f"{statistics.median(walls):.2f} s ({statistics.median(cpus):.2f} s CPU)"


def main() -> None:
    with serve(tls=True) as endpoint:
        large = [
            (f"{endpoint}/bench/big.bin", {"Range": f"bytes={at}-{at + PART - 1}"})
            for at in range(0, BIG, PART)
        ]
        small = [(f"{endpoint}/bench/small/{index:04}.bin", dict[str, str]()) for index in range(1000)]
        print("| Transport | 512 MiB, 16 threads | 1,000 small files, 64 threads |\n|---|---|---|")
        for name, make in (("modfs", ours), ("urllib3", with_urllib3), ("pycurl", with_pycurl)):
            print(
                f"| {name} | {_time(make, large, 16, BIG)} | {_time(make, small, 64, 32_000_000)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
