"""The counters behind ``stats()``."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """No lock guards these: the interpreter does not switch threads inside ``+=`` on an int."""

    hits: int = 0
    misses: int = 0
    shared_fetches: int = 0
    evictions: int = 0
    requests: int = 0
    retries: int = 0
    bytes_fetched: int = 0
    bytes_read: int = 0
    wasted_prefetch_bytes: int = 0
    disk_bytes_read: int = 0
