"""Runs workloads against clients, side by side.

    python benchmarks/run.py [-w stream,hdf5] [-c modfs-gs,gcsfs] [-n 3] [--tls] [--network far]

Every run is a new process with cold caches. One unrelated small read comes before the clock starts,
so imports and client set-up are not timed. A result that differs from the local file's fails.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import trustme

import heuristics
from clients import CLIENTS, loopback_environment
from data import DATA, MIB, ensure_data
from jobs import JOBS
from rates import RATES, nginx, take_written
from workloads import CORE, UPLOADED
from workloads import WORKLOADS as SIMPLE

WORKLOADS = SIMPLE | JOBS | RATES
Row = dict[str, Any]
Table = dict[str, dict[str, Row]]

NETWORKS: dict[str, dict[str, float]] = {
    "default": {},
    "far": {"latency": 0.1},
    "near": {"latency": 0.001},
    "narrow": {"total_rate": 10 * MIB},
    "wide": {"connection_rate": 100 * MIB, "total_rate": 1e12},
    # The spread is S3's, as published: a median of 27 ms and a 99th percentile of 113. The rest are guesses.
    "uneven": {"spread": 0.6, "late_every": 100, "slow_every": 50},
    "uneven-far": {"latency": 0.1, "spread": 0.6, "late_every": 100, "slow_every": 50},
    "uneven-near": {"latency": 0.005, "spread": 0.6, "late_every": 100, "slow_every": 50},
    "often-late": {"spread": 0.3, "late_every": 20, "slow_every": 10},
    "seldom-late": {"spread": 0.3, "late_every": 500, "slow_every": 250},
    "throttled": {"request_rate": 300},
    "nginx": {},  # This is for the rate_ workloads.
}


@contextlib.contextmanager
def _python_store(certificate: str | None, data: Path) -> Iterator[int]:
    command = [
        sys.executable,
        str(Path(__file__).with_name("store.py")),
        str(data),
        *filter(None, [certificate]),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as store:
        assert store.stdout
        yield int(store.stdout.readline())


@contextlib.contextmanager
def serve(tls: bool = False, network: str = "default", data: Path = DATA) -> Iterator[str]:
    ensure_data()
    with tempfile.TemporaryDirectory() as folder:
        certificate = f"{folder}/key.pem" if tls else None
        if certificate:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(f"{folder}/ca.pem")
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
        names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "CURL_CA_BUNDLE") if tls else ()
        with (
            mock.patch.dict(os.environ, dict.fromkeys(names, f"{folder}/ca.pem")),
            nginx(certificate) if network == "nginx" else _python_store(certificate, data) as port,
        ):
            endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
            control(endpoint, "set", json.dumps(NETWORKS[network]).encode())
            yield endpoint


def control(endpoint: str, what: str, body: bytes | None = None) -> Row:
    with urllib.request.build_opener().open(f"{endpoint}/_ctl/{what}", body) as reply:
        return dict(json.loads(reply.read() or "{}"))


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _child(workload: str, name: str, endpoint: str, limit: str) -> None:
    client = CLIENTS[name](endpoint, DATA)
    client.again = functools.partial(CLIENTS[name], endpoint, DATA)
    if heuristic := os.environ.get("BENCH_WITHOUT"):
        heuristics.turn_off(heuristic)
    if workload != "workers":  # they make their own clients
        client.read("done")
    control(endpoint, "stats")
    os.setpgid(0, 0)
    signal.setitimer(signal.ITIMER_REAL, float(limit))
    before, cpu, start = memory_mib("VmRSS"), time.process_time(), time.perf_counter()
    digest = WORKLOADS[workload](client)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    print(
        json.dumps({"digest": digest, "s": seconds, "cpu": cpu, "rss": memory_mib("VmHWM") - before}),
        flush=True,
    )
    os._exit(0)


def measure(workload: str, name: str, endpoint: str, limit: float, cache_folder: str | None = None) -> Row:
    command = [sys.executable, __file__, "--child", workload, name, endpoint, str(limit)]
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryFile("w+") as output:
        environment = {**loopback_environment(endpoint), "BENCH_CACHE_FOLDER": cache_folder or cold}
        child = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            child.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        last_line = ["crashed", *output.read().strip().splitlines()][-1]
    uploaded = control(endpoint, "uploaded") if workload in UPLOADED else {}
    if workload == "rate_put":
        uploaded = {"digest": take_written()}
    if child.returncode == -signal.SIGALRM:
        while control(endpoint, "stats"):  # or what it had asked for would hold up the next client
            time.sleep(1)
        return {"error": f"over {limit:.1f} s", "over": limit}
    if child.returncode:
        return {"error": last_line[:100]}
    return dict(json.loads(last_line)) | control(endpoint, "stats") | uploaded


@functools.cache
def truth(workload: str) -> object:
    if workload == "rate_put":
        return True
    if workload in UPLOADED:
        return functools.reduce(
            lambda crc, p: zlib.crc32(p.read_bytes(), crc), sorted(DATA.glob(UPLOADED[workload])), 0
        )
    client = CLIENTS["local"]("", DATA)
    client.again = lambda: client
    return json.loads(json.dumps(WORKLOADS[workload](client)))


def median_run(
    workload: str, name: str, endpoint: str, runs: int, limit: float, cache_folder: str | None = None
) -> Row:
    rows = []
    for _ in range(runs):
        rows.append(measure(workload, name, endpoint, limit, cache_folder))
        if rows[-1].get("digest", truth(workload)) != truth(workload):
            rows[-1] = {"error": "WRONG RESULT"}
        if "error" in rows[-1]:
            break
    row = rows[-1] if "error" in rows[-1] else sorted(rows, key=lambda each: each["s"])[len(rows) // 2]
    print(f"{workload:12} {name:18}", row.get("error") or _describe(row), flush=True)
    return row


def _describe(row: Row) -> str:
    return (
        f"{row['s']:6.2f} s {row['cpu']:6.2f} cpu {row.get('requests', 0):5} requests "
        f"{row.get('bytes', 0) / MIB:7.1f} MiB moved {row['rss']:6.0f} MiB peak growth"
        + f" {row.get('refused')} refused"
        * ("refused" in row)
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-w", default=",".join(CORE), help=f"workloads, of {', '.join(WORKLOADS)}")
    parser.add_argument("-c", default="modfs-gs,modfs-s3,gcsfs", help=f"clients, of {', '.join(CLIENTS)}")
    parser.add_argument("-n", type=int, default=1, help="runs of each; the median is shown")
    parser.add_argument("--timeout", type=float, default=30)
    parser.add_argument("--tls", action="store_true", help="serve over HTTPS")
    parser.add_argument("--network", choices=NETWORKS, default="default")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.child:
        _child(*args.child)
    with serve(args.tls, args.network) as endpoint:
        for workload in args.w.split(","):
            for name in args.c.split(","):
                median_run(workload, name, endpoint, args.n, args.timeout)


if __name__ == "__main__":
    main()
