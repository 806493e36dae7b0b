"""Runs the whole benchmark and prints its tables as Markdown.

    python report.py [PART ...]

The parts are http, tls, data, networks, uploads, disk, local, scale and transports. "tls" draws the chart.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import local
import scale
import transports
from data import MIB
from run import Row, Table, measure, median_run, serve
from workloads import CORE, OTHER

CHART = Path(__file__).parents[1] / "docs/benchmarks.svg"
RUNS = int(os.environ.get("BENCH_RUNS", "3"))
OURS = ("modfs-gs", "modfs-s3")
# The fastest of all the peers. `run.py -c ...` shows the others, some of which take minutes.
BEST_PEER = {
    **dict.fromkeys(("stream", "stampede"), "gcsfs"),
    **dict.fromkeys(("records", "scattered", "parquet"), "pyarrow"),
    **dict.fromkeys(("hdf5", "epochs"), "gcsfs-blocks"),
    **dict.fromkeys(("many", "glob"), "obstore"),
    "lines": "s3fs",
    "one_by_one": "google-client",
}
# On the narrow link, the others move so many bytes that every client takes the link's time.
NARROW = (
    "scattered",
    "parquet",
    "epochs",
    "one_by_one",
    "many",
    "glob",
    "filtered",
    "backward",
    "interrupted",
)


def timed(workload: str, name: str, endpoint: str, limit: float = 60, folder: str | None = None) -> Row:
    """A short run is noisy, so it is the median of several. A long one is bound by the network."""
    rows = [median_run(workload, name, endpoint, 1, limit, folder)]
    while len(rows) < RUNS and rows[0].get("s", 99) < 2.5 and "error" not in rows[-1]:
        rows.append(median_run(workload, name, endpoint, 1, limit, folder))
    return rows[-1] if "error" in rows[-1] else sorted(rows, key=lambda row: row["s"])[len(rows) // 2]


def cell(row: Row) -> str:
    return str(row.get("error") or f"{row['s']:.2f} s, {row.get('bytes', 0) / MIB:.0f} MiB")


def show(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    lines = [list(header), *map(list, rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    print(f"\n### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n", flush=True)


def speed_up(peer: Row, ours: Row) -> float:
    return float(peer.get("s", 0) / ours["s"]) if "s" in ours else 0.0


def _beside_the_best(title: str, *, tls: bool) -> Table:
    with serve(tls) as endpoint:
        table = {w: {c: timed(w, c, endpoint) for c in (BEST_PEER[w], *OURS)} for w in CORE}
    rows = []
    for workload, results in table.items():
        peer = results[BEST_PEER[workload]]
        ratios = " / ".join(f"{speed_up(peer, results[name]):.2f}" for name in OURS)
        rows.append(
            [workload, BEST_PEER[workload], cell(peer), *(cell(results[name]) for name in OURS), ratios]
        )
    show(title, ["Workload", "Best peer", "Its run", *OURS, "Speed-up"], rows)
    return table


def http() -> None:
    _beside_the_best("HTTP", tls=False)


def tls() -> None:
    draw(_beside_the_best("TLS", tls=True))


def draw(table: Table) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for offset, label, colour in ((-0.2, "best peer", "#aaaaaa"), (0.2, "modfs-gs", "#1f6fb2")):
        seconds = [rows.get(label, rows[BEST_PEER[name]]).get("s", 0) for name, rows in table.items()]
        bars = axes.barh(
            [index + offset for index in range(len(table))], seconds, 0.4, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(table)), list(table))
    axes.invert_yaxis()
    axes.set_xlabel("seconds over TLS on a simulated network; shorter is better")
    axes.legend()
    figure.savefig(CHART)


def _beside_gcsfs(workloads: Iterable[str], network: str) -> dict[str, str]:
    """gcsfs is stopped at twice modfs's time."""
    cells = {}
    with serve(network=network) as endpoint:
        for workload in workloads:
            ours = median_run(workload, "modfs-gs", endpoint, 1, 120)
            peer = median_run(workload, "gcsfs", endpoint, 1, 2 * ours.get("s", 30))
            cells[workload] = f"{cell(ours)} | {cell(peer)}"
    return cells


def data() -> None:
    show("Other data", ["Workload", "modfs-gs", "gcsfs"], _beside_gcsfs(OTHER, "default").items())


def networks() -> None:
    for title, network, workloads in (
        ("100 ms latency", "far", CORE),
        ("1 ms latency", "near", CORE),
        ("10 MiB/s in all", "narrow", NARROW),
    ):
        show(title, ["Workload", "modfs-gs", "gcsfs"], _beside_gcsfs(workloads, network).items())


def uploads() -> None:
    names = (*OURS, "gcsfs", "s3fs", "obstore")
    with serve() as endpoint:
        rows = [
            [
                workload,
                *(cell(median_run(workload, name, endpoint, 1, 6)).partition(",")[0] for name in names),
            ]
            for workload in ("upload", "upload_file", "upload_tree")
        ]
    show("Uploads", ["Workload", *names], rows)


def disk() -> None:
    with serve() as endpoint, tempfile.TemporaryDirectory() as folder:
        rows = [
            [f"stream, cold, {name}", cell(timed("stream", name, endpoint))]
            for name in ("modfs-gs", "modfs-disk")
        ]
        measure("stream", "modfs-disk", endpoint, 60, folder)
        rows.append(["stream, warm, modfs-disk", cell(timed("stream", "modfs-disk", endpoint, 60, folder))])
        rows.append(["stream, a local file", cell(timed("stream", "local", endpoint))])
        for name in ("modfs-disk", "modfs-gs", "fsspec-blockcache", "fsspec-simplecache"):
            rows.append([f"workers, {name}", cell(median_run("workers", name, endpoint, 1, 15))])
    show("Disk cache", ["Run", "Result"], rows)


PARTS: dict[str, Callable[[], None]] = {
    **{part.__name__: part for part in (http, tls, data, networks, uploads, disk)},
    **{module.__name__: module.main for module in (local, scale, transports)},
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"unknown part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
