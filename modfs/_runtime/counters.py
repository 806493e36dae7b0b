"""The counters behind ``stats()``."""

from __future__ import annotations

import dataclasses
import os
import time
from dataclasses import dataclass

from modfs._runtime.report import FOLDER, report


@dataclass(slots=True)
class Counters:
    """No lock guards these. With the GIL they are exact, and without it a rare update may be lost."""

    hits: int = 0
    misses: int = 0
    shared_fetches: int = 0
    evictions: int = 0
    requests: int = 0
    retries: int = 0
    hedges: int = 0
    hedges_won: int = 0
    bytes_fetched: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    wasted_prefetch_bytes: int = 0
    disk_bytes_read: int = 0
    # These times are summed over all threads, so they can exceed the time that has passed.
    download_ms: float = 0
    listing_ms: float = 0
    stat_ms: float = 0
    read_wait_ms: float = 0

    def add_wait(self, began: float) -> None:
        self.read_wait_ms += (time.monotonic() - began) * 1000


NAMES = tuple(field.name for field in dataclasses.fields(Counters))


class ReportedCounters(Counters):
    """These also add to the sums of ``modfs run --stats``."""

    def __setattr__(self, name: str, value: float) -> None:
        change = value - getattr(self, name, 0)
        super().__setattr__(name, value)
        if change > 0:
            report.add(name, change)


def new_counters() -> Counters:
    return ReportedCounters() if os.environ.get(FOLDER) else Counters()
