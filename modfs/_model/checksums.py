"""Computes the checksums that stores report."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable
from typing import Any

from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING

_CRCS = {"crc32c": ("CRC32C", 8), "crc64nvme": ("CRC64-NVME", 16), "crc32": ("CRC32", 8)}
_QUICKEST_FIRST = (*_CRCS, "sha256", "sha1", "md5")


@functools.cache
def _crc(kind: str) -> Any:
    import anycrc

    return anycrc.Model(_CRCS[kind][0])


def quickest(kinds: Iterable[str]) -> str | None:
    return min((kind for kind in kinds if kind in _QUICKEST_FIRST), key=_QUICKEST_FIRST.index, default=None)


class Checksum:
    """A running checksum, of a kind that ``Info.checksums`` names."""

    __module__ = "modfs.plugin.http"

    def __init__(self, kind: str, data: Buffer = b"") -> None:
        self._kind, self._value = kind, 0  # the CRC of nothing
        self._hash = None if kind in _CRCS else hashlib.new(kind, usedforsecurity=False)
        self.update(data)

    def update(self, data: Buffer) -> None:
        if self._hash:
            self._hash.update(data)
            return
        view, step = memoryview(data), TUNING.request_bytes
        for at in range(0, len(view), step):  # in steps, as it keeps the GIL
            self._value = _crc(self._kind).calc(view[at : at + step], self._value)

    def hexdigest(self) -> str:
        return self._hash.hexdigest() if self._hash else f"{self._value:0{_CRCS[self._kind][1]}x}"
