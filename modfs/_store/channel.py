"""Holds the measurements and the queues of one bucket or host.

Each bucket or host has its own, so that a slow one cannot delay the others.
"""

from __future__ import annotations

from modfs._blocks.prefetch_queue import PrefetchQueue
from modfs._blocks.ram import RamTier
from modfs._runtime import pool
from modfs._runtime.link import Link
from modfs._store.hedging import HedgeBudget


class Channel:
    def __init__(self, root_url: str, ram: RamTier) -> None:
        self.lane = pool.lane_named(root_url)
        self.link = Link()
        self.hedge_budget = HedgeBudget()
        self.prefetches = PrefetchQueue(ram, self.link, self.lane)
