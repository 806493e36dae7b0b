"""Turns the sums that a job's processes have reported into the summary of ``modfs run --stats``."""

from __future__ import annotations

import collections
import shlex
from collections.abc import Iterator, Mapping

from modfs._cli.console import human_size
from modfs._model.tuning import MIB
from modfs._model.urls import ancestors
from modfs._runtime.counters import NAMES
from modfs._runtime.report import AVOIDABLE

#: This maps each kind of request to its seconds in each folder.
Times = dict[str, dict[str, float]]
_KINDS = {
    "read": "reads", "stat": "lookups", "stat_version": "lookups", "list": "listings",
    "list_recursive": "listings", "create": "writes", "append": "writes", "delete": "deletes",
    "delete_many": "deletes", "copy": "copies", "rename": "copies", AVOIDABLE: AVOIDABLE,
}  # fmt: skip
# A prefix speaks for a kind of request if it has this much of its time.
_MOST = 0.9
# Advice is given only if it concerns this much of the job's time, or this many bytes.
_SHARE_WORTH_ADVICE, _BYTES_WORTH_ADVICE = 0.2, 64 * MIB


def split(sums: Mapping[str, float]) -> tuple[dict[str, int], Times]:
    """Returns the counters, and the times."""
    times: Times = {}
    for name, seconds in sums.items():
        op, is_time, folder = name.partition(" ")
        if is_time:
            folders = times.setdefault(_KINDS.get(op, "other requests"), {})
            folders[folder] = folders.get(folder, 0) + seconds
    return {name: round(sums.get(name, 0)) for name in NAMES}, times


def _main_prefix(folders: Mapping[str, float]) -> tuple[str, float]:
    """Returns the longest prefix that has nearly all the time of the busiest bucket, and its time."""
    below = collections.defaultdict[str, float](float)
    for folder, seconds in folders.items():
        for prefix in ancestors(folder + "/.")[2:]:  # The first two are the scheme's.
            below[prefix[:-1]] += seconds
    most = max(below.values(), default=0)
    prefix = max((each for each in below if below[each] >= _MOST * most), key=len, default="")
    return prefix, below[prefix]


def summary(counts: Mapping[str, int], times: Times, elapsed: float) -> Iterator[str]:
    if not counts["requests"] and not counts["bytes_read"]:
        yield "nothing went through modfs. The job used no store, or reached it through another library"
        return
    yield (
        f"{counts['requests']} requests in {elapsed:.1f} s, with {counts['retries']} retries and "
        f"{counts['hedges']} hedges ({counts['hedges_won']} won)"
    )
    totals = {kind: sum(folders.values()) for kind, folders in times.items() if kind != AVOIDABLE}
    for kind in sorted(totals, key=totals.__getitem__, reverse=True):
        prefix, seconds = _main_prefix(times[kind])
        where = f", {seconds:.1f} s of it under {prefix}" if prefix else ""
        if totals[kind] >= 0.05:
            yield f"{totals[kind]:.1f} s on {kind}{where}"
    yield (
        f"{human_size(counts['bytes_fetched'])} fetched, {human_size(counts['bytes_read'])} read, "
        f"{human_size(counts['bytes_written'])} written"
    )
    yield (
        f"{counts['hits']} cache hits and {counts['misses']} misses, "
        f"{human_size(counts['disk_bytes_read'])} from the disk cache"
    )


def advice(counts: Mapping[str, int], times: Times, elapsed: float, *, saw_all: bool = True) -> Iterator[str]:
    """Yields the one change that would help most. Unless modfs ``saw_all``, any prefix may have changed."""
    prefix, seconds = _main_prefix(times.get(AVOIDABLE, {}))
    changed = [folder for kind in ("writes", "deletes", "copies") for folder in times.get(kind, ())]
    is_written = any(f"{folder}/".startswith(f"{prefix}/") for folder in changed)
    unread = counts["bytes_fetched"] - counts["bytes_read"]
    if prefix and seconds >= _SHARE_WORTH_ADVICE * elapsed and saw_all and not is_written:
        spent = (
            f"{seconds:.1f} s of {elapsed:.1f}"
            if seconds <= elapsed
            else f"{seconds:.1f} s, in all processes,"
        )
        yield (
            f"{spent} went on round trips to files under {prefix}. If they do not change during the job, add "
            f"--immutable {shlex.quote(prefix)}"
        )
    elif unread > max(_BYTES_WORTH_ADVICE, counts["bytes_read"]):
        yield (
            f"{human_size(unread)} were fetched and never read. If bytes cost you more than time, set "
            "MODFS_PREFETCH=sequential"
        )
