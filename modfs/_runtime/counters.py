"""The counters behind ``stats()``."""

from __future__ import annotations

import time
from dataclasses import dataclass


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
    wasted_prefetch_bytes: int = 0
    disk_bytes_read: int = 0
    # Sums over all threads
    download_ms: float = 0
    listing_ms: float = 0
    stat_ms: float = 0
    read_wait_ms: float = 0

    def add_wait(self, began: float) -> None:
        waited = (time.monotonic() - began) * 1000
        self.read_wait_ms += waited
