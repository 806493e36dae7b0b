"""Turns one prefetch heuristic off, to show what it gains."""

from __future__ import annotations

import pkgutil
from typing import Any, NamedTuple


class Heuristic(NamedTuple):
    #: It is turned off by making this method of modfs._prefetch always give this answer.
    method: str
    answer: Any
    workload: str
    client: str = "modfs-gs"


HEURISTICS = {
    "forward": Heuristic("streams:Streams._went_forward", ([],), "stream"),
    "backward": Heuristic("streams:Streams._went_backward", ([],), "backward"),
    "parquet": Heuristic("parquet:ParquetAdvisor.advise", None, "parquet"),
    "whole file": Heuristic("random_access:RandomAccess.missed", [], "hdf5"),
    "rest of run": Heuristic("random_access:RandomAccess.rest_of_run", [], "members"),
    "next files": Heuristic("file_order:FileOrder.predictions", [], "tar_shards"),
}


def turn_off(name: str) -> None:
    from modfs._prefetch.streams import Advice

    method, answer, _, _ = HEURISTICS[name]
    owner, _, attribute = f"modfs._prefetch.{method}".rpartition(".")
    getattr(cls := pkgutil.resolve_name(owner), attribute)  # This fails if the method has been renamed.
    setattr(cls, attribute, lambda *_: Advice(*answer) if isinstance(answer, tuple) else answer)
