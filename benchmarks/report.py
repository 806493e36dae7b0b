"""Runs the whole benchmark and prints its tables as Markdown.

    python report.py [PART ...]

The parts are http, tls, rates, trusting, uneven, heuristics, by_hand, data, networks, uploads, disk, local,
scale and growth. "tls" draws the chart.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

import growth
import local
import scale
from data import MIB
from heuristics import HEURISTICS
from jobs import JOBS, WIDE
from rates import RATES
from run import NETWORKS, Row, Table, measure, median_run, serve
from workloads import CORE, OTHER, UPLOADED

CHART = Path(__file__).parents[1] / "docs/benchmarks.svg"
RUNS = int(os.environ.get("BENCH_RUNS", "5"))
OURS = ("modfs-gs", "modfs-s3")
# The fastest of all the peers. `run.py -c ...` shows the others, some of which take minutes.
BEST_PEER = {
    **dict.fromkeys(("stream", "stampede", "wide_stream", "sql"), "gcsfs"),
    **dict.fromkeys(("records", "scattered", "parquet", "beside_python", "dataset"), "pyarrow"),
    **dict.fromkeys(("hdf5", "hdf5_larger", "epochs"), "gcsfs-blocks"),
    **dict.fromkeys(("many", "glob", "async_many", "zarr_cube", "zarr_shards", "listed", "find"), "obstore"),
    **dict.fromkeys(("wide_load", "wide_download"), "obstore-ranges"),
    **dict.fromkeys(("lines", "parse_lines", "tar_shards"), "s3fs"),
    "one_by_one": "google-client",
}
# On the narrow link these take a minute, whichever the client.
TOO_LONG_FOR_NARROW = ("stream", "hot_set")
SHORT_SECONDS = 1.9


def _median(rows: list[Row]) -> Row:
    return rows[-1] if "error" in rows[-1] else sorted(rows, key=lambda row: row["s"])[len(rows) // 2]


def side_by_side(
    workload: str,
    names: Iterable[str],
    endpoint: str,
    limit: float = 60,
    folder: str | None = None,
    short: float = SHORT_SECONDS,
) -> dict[str, Row]:
    """Clients take turns, so that a busy spell hits them all. Long runs are steady, and so single."""
    runs: dict[str, list[Row]] = {name: [] for name in names}
    for _ in range(RUNS):
        for name, rows in runs.items():
            if not rows or ("error" not in rows[-1] and min(row["s"] for row in rows) < short):
                rows.append(median_run(workload, name, endpoint, 1, limit, folder))
    return {name: _median(rows) for name, rows in runs.items()}


def cell(row: Row) -> str:
    return str(row.get("error") or f"{row['s']:.2f} s, {row.get('bytes', 0) / MIB:.0f} MiB")


def show(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    lines = [list(header), *map(list, rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    print(f"\n### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n", flush=True)


def speed_up(peer: Row, ours: Row) -> float:
    return float(peer.get("s", 0) / ours["s"]) if "s" in ours else 0.0


def _beside_the_best(title: str, *, tls: bool) -> Table:
    table: Table = {}
    for network, names in (("default", [w for w in CORE | JOBS if w not in WIDE]), ("wide", list(WIDE))):
        with serve(tls, network) as endpoint:
            table |= {w: side_by_side(w, (BEST_PEER[w], *OURS), endpoint) for w in names}
    rows = []
    for workload, results in table.items():
        ratios = " / ".join(f"{speed_up(results[BEST_PEER[workload]], results[name]):.2f}" for name in OURS)
        rows.append([workload, BEST_PEER[workload], *map(cell, results.values()), ratios])
    show(title, ["Workload", "Best peer", "Its run", *OURS, "Speed-up"], rows)
    return table


def http() -> None:
    _beside_the_best("HTTP", tls=False)


def tls() -> None:
    draw(_beside_the_best("TLS", tls=True))


def rates() -> None:
    rows = []
    with serve(True, "nginx") as endpoint:
        for workload in RATES:
            peer, ours = side_by_side(workload, ("obstore-signed", "modfs-s3"), endpoint, short=10).values()
            cells = [
                str(row.get("error") or f"{row['s']:.2f} s, {row['cpu']:.2f} s of CPU")
                for row in (peer, ours)
            ]
            rows.append([workload, *cells, f"{speed_up(peer, ours):.2f}"])
    show("Small requests", ["Workload", "obstore-signed", "modfs-s3", "Speed-up"], rows)


def trusting() -> None:
    """What the check at each open costs on folders of files, and what metadata_ttl gives back."""
    rows = []
    with serve(True) as endpoint:
        for workload in ("listed", "tar_shards", "dataset", "sql", "zarr_shards"):
            names = (BEST_PEER[workload], "modfs-gs", "modfs-trusting")
            peer, *ours = side_by_side(workload, names, endpoint).values()
            ratios = " / ".join(f"{speed_up(peer, row):.2f}" for row in ours)
            rows.append([workload, names[0], *map(cell, (peer, *ours)), ratios])
    show("Trusting", ["Workload", "Best peer", "Its run", "By default", "Trusting", "Speed-up"], rows)


def draw(table: Table) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure((8, 9), layout="constrained")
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


def by_hand() -> None:
    """An expert may fetch the whole file into memory first. That is no library, and so no peer."""
    names, works = (
        ("modfs-gs", "download-first"),
        ("stream", "lines", "scattered", "parquet", "hdf5", "epochs"),
    )
    with serve(True) as endpoint:
        rows = [[name, *map(cell, side_by_side(name, names, endpoint).values())] for name in works]
    show("Downloading first", ["Workload", *names], rows)


def _beside_gcsfs(workload: str, endpoint: str) -> tuple[Row, Row]:
    """gcsfs is stopped at 1.5 times modfs's time. Where it finishes a short run by then, both get medians."""
    ours = median_run(workload, "modfs-gs", endpoint, 1, 120)
    peer = median_run(workload, "gcsfs", endpoint, 1, 1.5 * ours.get("s", 30))
    if "error" in peer or peer["s"] >= SHORT_SECONDS:
        return ours, peer
    ours, peer = side_by_side(workload, ("modfs-gs", "gcsfs"), endpoint).values()
    return ours, peer


def data() -> None:
    with serve() as endpoint:
        rows = [
            [name, *map(cell, side_by_side(name, ("modfs-gs", "gcsfs"), endpoint).values())] for name in OTHER
        ]
    show("Other data", ["Workload", "modfs-gs", "gcsfs"], rows)


def networks() -> None:
    rows = {workload: [workload] for workload in CORE | OTHER}
    titles = {"far": "100 ms", "near": "1 ms", "narrow": "10 MiB/s"}
    for network in titles:
        with serve(network=network) as endpoint:
            for workload, row in rows.items():
                is_skipped = network == "narrow" and workload in TOO_LONG_FOR_NARROW
                row += ["", ""] if is_skipped else map(cell, _beside_gcsfs(workload, endpoint))
    header = [name for title in titles.values() for name in (f"{title}: modfs-gs", "gcsfs")]
    show("Other networks", ["Workload", *header], rows.values())


def uneven() -> None:
    runs: list[tuple[str, str, tuple[str, ...]]]
    runs = [
        ("batches", network, ("obstore", "awscrt"))
        for network in NETWORKS
        if "uneven" in network or "late" in network
    ]
    runs += [("stream", "uneven", ("gcsfs",)), ("wide_load", "uneven", ("obstore-ranges",))]
    runs += [("upload_file", "uneven", ("obstore", "awscrt")), ("many", "throttled", ("obstore", "awscrt"))]
    rows = []
    for network in dict.fromkeys(network for _, network, _ in runs):
        with serve(True, network) as endpoint:
            for workload, _, peers in (run for run in runs if run[1] == network):
                results = side_by_side(workload, ("modfs-s3", *peers), endpoint)
                cells = [f"{name}: {_with_requests(row)}" for name, row in results.items()]
                rows.append([workload, network, cells[0].removeprefix("modfs-s3: "), "; ".join(cells[1:])])
    show("An uneven network", ["Workload", "Network", "modfs-s3", "Peers"], rows)


def _with_requests(row: Row) -> str:
    return str(row.get("error") or f"{row['s']:.2f} s, {row['requests']} requests")


def heuristics() -> None:
    rows = []
    with serve(True) as endpoint:
        for name, (_, _, workload, client) in HEURISTICS.items():
            (on,) = side_by_side(workload, [client], endpoint).values()
            with mock.patch.dict(os.environ, BENCH_WITHOUT=name):
                (off,) = side_by_side(workload, [client], endpoint, 20).values()
            rows.append([name, workload, cell(on), cell(off)])
    show("Heuristics", ["Heuristic", "Workload", "With it", "Without it"], rows)


def uploads() -> None:
    names, rows = (*OURS, "obstore", "awscrt", "gcsfs", "s3fs"), []
    with serve(True, "wide") as endpoint:
        for workload in UPLOADED:
            able = [name for name in names if (workload, name) != ("upload", "awscrt")]
            results = side_by_side(workload, able, endpoint, 20)
            rows.append([workload, *(cell(results[n]).partition(",")[0] if n in able else "" for n in names)])
    show("Uploads", ["Workload", *names], rows)


def disk() -> None:
    with serve() as endpoint, tempfile.TemporaryDirectory() as folder:
        cold = side_by_side("stream", ("modfs-gs", "modfs-disk"), endpoint)
        measure("stream", "modfs-disk", endpoint, 60, folder)
        warm = side_by_side("stream", ("modfs-disk", "local"), endpoint, 60, folder)
        rows = [[f"stream, cold, {name}", cell(row)] for name, row in cold.items()]
        rows += [[f"stream, warm, {name}", cell(row)] for name, row in warm.items()]
        for name in ("modfs-disk", "modfs-gs", "fsspec-blockcache", "fsspec-simplecache"):
            rows.append([f"workers, {name}", cell(median_run("workers", name, endpoint, 1, 15))])
    show("Disk cache", ["Run", "Result"], rows)


PARTS: dict[str, Callable[[], None]] = {
    **{
        part.__name__: part
        for part in (http, tls, rates, trusting, uneven, heuristics, by_hand, data, networks, uploads, disk)
    },
    **{module.__name__: module.main for module in (local, scale, growth)},
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"unknown part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
