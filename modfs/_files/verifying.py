"""Compares a whole file with the checksum that its store keeps, whether it is read at once or in pieces."""

from __future__ import annotations

import contextlib
import errno

from modfs._model.checksums import Checksum, quickest
from modfs._model.errors import ABSENT, RefusedError, label
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.tuning import TUNING
from modfs._runtime import workers
from modfs._store.freshness import Detail
from modfs._store.store import Location


class MismatchError(OSError):
    __module__ = "modfs._pickles"


def mismatch(location: Location) -> OSError:
    reason = "the bytes do not match the store's checksum; the link, a proxy or the stored object is damaged"
    if advice := location.store.traits.unverified_checksums:
        reason += f", or the checksum is out of date. {advice}"
    return label(MismatchError(errno.EBADMSG, reason), location.url)


def _needs_stat(location: Location, info: Info, detail: Detail) -> bool:
    """Says whether a stat may give a checksum. Some stores omit it from listings and ranged reads."""
    is_lacking = not info.checksums and detail < Detail.FULL and info.content_encoding != "identity"
    return is_lacking and location.store.traits.checksums


async def with_checksums(location: Location, info: Info, detail: Detail = Detail.VERSION) -> Info:
    """Returns an Info of the same version that has whatever checksums the store keeps."""
    if _needs_stat(location, info, detail):
        # If the file has gone or the stat is refused, the bytes still belong to their version, so we go on
        # without a checksum.
        with contextlib.suppress(PermissionError, RefusedError, *ABSENT):
            if (full := await location.stat()).version == info.version:
                return full
    return info


async def is_intact(location: Location, info: Info, detail: Detail, data: Buffer) -> bool:
    if not info.checksums and _needs_stat(location, info, detail):
        # The version may be an ETag, which need not be an MD5. But if it equals the MD5 of the bytes, they
        # are intact and we save a request.
        if len(data) <= TUNING.first_read_bytes and Checksum("md5", data).hexdigest() == info.version:
            return True
        info = await with_checksums(location, info, detail)
    kind = quickest(info.checksums)
    return (
        kind is None
        or (await workers.crunch(len(data), Checksum, kind, data)).hexdigest() == info.checksums[kind]
    )


class RunningCheck:
    """Keeps a checksum as a handle reads a version from the start, and verifies it at the last byte.

    It takes no lock. The offset reached and the checksum up to there are replaced together, in one
    assignment, so neither another thread nor an interruption can leave one without the other.
    """

    def __init__(self, location: Location, info: Info, detail: Detail) -> None:
        self._location, self._info, self._detail = location, info, detail
        # The state is the offset reached and the checksum so far. Finding the checksum's algorithm may take a
        # request, which would be wasted on a caller who reads only a header. So until the algorithm is known,
        # the state holds the bytes themselves. None means that nothing is left to check.
        self._state: tuple[int, Checksum | bytes | None] = (0, b"")

    async def is_sound_after(self, start: int, data: Buffer) -> bool:
        """Notes bytes on their way to the caller. Returns False if they are the last and the check fails."""
        reached, so_far = self._state
        stop = start + len(data)
        if so_far is None or not start <= reached < stop:
            return True
        if start < reached:
            data = memoryview(data)[reached - start :]
        is_last = stop == self._info.size
        if isinstance(so_far, bytes):
            if _needs_stat(self._location, self._info, self._detail) and stop <= TUNING.head_bytes:
                so_far += data
                if is_last and not await is_intact(self._location, self._info, self._detail, so_far):
                    return False
                self._state = (stop, None if is_last else so_far)
                return True
            self._info, self._detail = (
                await with_checksums(self._location, self._info, self._detail),
                Detail.FULL,
            )
            if (kind := quickest(self._info.checksums)) is None:
                self._state = (stop, None)
                return True
            so_far = Checksum(kind, so_far)
        checksum = await workers.crunch(len(data), so_far.continued, data)
        if is_last and checksum.hexdigest() != self._info.checksums[checksum.kind]:
            return False
        self._state = (stop, checksum)
        return True
