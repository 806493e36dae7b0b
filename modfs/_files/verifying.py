"""Checks a whole file against its store's checksum."""

from __future__ import annotations

import contextlib
import errno

from modfs._blocks.backend import Place
from modfs._model.checksums import Checksum, quickest
from modfs._model.errors import ABSENT, RefusedError, label
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING


class MismatchError(OSError):
    __module__ = "modfs._pickles"


def mismatch(place: Place) -> OSError:
    reason = "the bytes do not match the store's checksum; the link, a proxy or the stored object is damaged"
    return label(MismatchError(errno.EBADMSG, reason), place.url)


def with_checksums(place: Place, info: Info) -> Info:
    """Some stores tell a checksum to a stat, and not to a listing or a ranged read."""
    backend = place.backend
    if info.checksums or not backend.traits.checksums or info.content_encoding == "identity":
        return info
    with contextlib.suppress(
        PermissionError, RefusedError, *ABSENT
    ):  # the bytes are still those of their version
        if (full := backend.names.stat(place.path)).version == info.version:
            return full
    return info


def is_intact(place: Place, info: Info, data: Buffer) -> bool:
    # An ETag is no checksum, but one that happens to be the MD5 is proof, and saves a request.
    is_worth_a_try = (
        not info.checksums and place.backend.traits.checksums and len(data) <= TUNING.first_read_bytes
    )
    if is_worth_a_try and Checksum("md5", data).hexdigest() == info.version:
        return True
    checksums = with_checksums(place, info).checksums
    return (kind := quickest(checksums)) is None or Checksum(kind, data).hexdigest() == checksums[kind]
