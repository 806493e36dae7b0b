"""Computes the checksums that stores report."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Container
from typing import Any

from modfs._imports import import_module
from modfs._model.ops import Buffer, as_bytes_view
from modfs._model.tuning import TUNING

# This maps each kind of CRC to its name in anycrc and its length in hex digits.
_CRCS = {"crc32c": ("CRC32C", 8), "crc64nvme": ("CRC64-NVME", 16), "crc32": ("CRC32", 8)}
_QUICKEST_FIRST = (*_CRCS, "sha256", "sha1", "md5")


@functools.cache
def _crc(kind: str) -> Any:
    return import_module("anycrc").Model(_CRCS[kind][0])


def quickest(kinds: Container[str]) -> str | None:
    for kind in _QUICKEST_FIRST:
        if kind in kinds:
            return kind
    return None


class Checksum:
    """A running checksum, of a kind that ``Info.checksums`` names."""

    __module__ = "modfs.plugin.http"

    def __init__(self, kind: str, data: Buffer = b"") -> None:
        self.kind = kind
        self._value = 0  # This is the CRC of no bytes.
        self._hash = None if kind in _CRCS else hashlib.new(kind, usedforsecurity=False)
        if len(data):
            self.update(data)

    def update(self, data: Buffer) -> None:
        if self._hash:
            self._hash.update(data)
            return
        step = TUNING.request_bytes
        if type(data) is bytes and len(data) <= step:
            self._value = _crc(self.kind).calc(data, self._value)
            return
        view = as_bytes_view(data)
        # anycrc holds the GIL, so we work in steps to let other threads run between them.
        for at in range(0, len(view), step):
            self._value = _crc(self.kind).calc(view[at : at + step], self._value)

    def continued(self, data: Buffer) -> Checksum:
        """Returns a copy that has been updated with the data, and leaves this one as it is."""
        copy = object.__new__(Checksum)
        copy.kind, copy._value, copy._hash = self.kind, self._value, self._hash and self._hash.copy()
        copy.update(data)
        return copy

    def extend(self, other: Checksum, size: int) -> None:
        """Updates a CRC with ``size`` bytes whose own CRC is known, without reading them again."""
        self._value = _crc(self.kind).combine(self._value, other._value, size)

    def hexdigest(self) -> str:
        return self._hash.hexdigest() if self._hash else f"{self._value:0{_CRCS[self.kind][1]}x}"
