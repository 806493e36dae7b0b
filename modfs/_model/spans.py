"""Arithmetic on ranges of bytes."""

from __future__ import annotations

from collections.abc import Iterable


def aligned(start: int, stop: int, step: int, size: int) -> range:
    """Widens a range to whole steps, within a file of that size."""
    return range(max(0, start - start % step), min(size, stop + -stop % step))


def merged(spans: Iterable[range], gap: int = 0, longest: float = float("inf")) -> list[range]:
    """Joins ranges that overlap.

    It also joins ranges that are at most ``gap`` apart, if the joined range is no longer than ``longest``.
    """
    found: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        distance = span.start - found[-1].stop if found else gap + 1
        if distance < 0 or (distance <= gap and span.stop - found[-1].start <= longest):
            found[-1] = range(found[-1].start, max(found[-1].stop, span.stop))
        else:
            found.append(span)
    return found
