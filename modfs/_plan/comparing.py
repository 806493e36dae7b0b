"""Finds out whether two files have the same bytes, with as little reading as the stores allow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from modfs._files import readers
from modfs._files.remote import RemoteFile
from modfs._files.verifying import MismatchError, with_checksums
from modfs._model.checksums import Checksum, quickest
from modfs._model.errors import FileChangedError
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._runtime import tasks, workers
from modfs._runtime.tasks import wait
from modfs._store.store import Location


class Side(NamedTuple):
    """One of the two files, as its listing described it."""

    location: Location
    info: Info


async def have_same_bytes(source: Side, target: Side) -> bool:
    """Compares two files whose sizes the caller has already found to be equal.

    A file that is damaged, or has changed since it was listed, counts as different.
    """
    try:
        if (is_same := await _by_checksums(source, target)) is not None:
            return is_same
        return await _digest(source, "sha256") == await _digest(target, "sha256")
    except (FileChangedError, MismatchError):
        return False


async def _digest(side: Side, kind: str) -> str:
    return await workers.run(None, _read_digest, side, kind)


def _read_digest(side: Side, kind: str) -> str:
    checksum = Checksum(kind)
    if side.location.store.is_native:
        with readers.open_file(side.location, "r", side.info.version)[0] as raw:
            while data := raw.read(min((side.info.size or 0) + 1, TUNING.piece_bytes)):
                checksum.update(data)
    else:
        with wait(RemoteFile.open_to_stream(side.location, side.info.version)) as file:
            for piece in tasks.iterate(file.stream()):
                checksum.update(piece)
    return checksum.hexdigest()


async def _stored_checksums(side: Side, *, may_ask: bool) -> Mapping[str, str]:
    if side.location.store.traits.unverified_checksums:
        return {}
    return (await with_checksums(side.location, side.info) if may_ask else side.info).checksums


async def _by_checksums(*sides: Side) -> bool | None:
    """Compares two files by their stored checksums, or returns None if only a download can tell.

    A file that is not remote is cheap to read, so it is hashed with an algorithm that the remote one has.
    """
    remote = [side for side in sides if side.location.store.is_cached]
    nearby = [side for side in sides if not side.location.store.is_cached]
    if not remote:
        return None
    md5 = None
    # The first pass uses only the checksums in the listings, which costs no request.
    for may_ask in (False, True):
        known = [await _stored_checksums(side, may_ask=may_ask) for side in remote]
        # With only one remote file, known[0] and known[-1] are the same, so any of its checksums will do.
        if kind := quickest(known[0].keys() & known[-1].keys()):
            return known[0][kind] == (await _digest(nearby[0], kind) if nearby else known[1][kind])
        # A file's tag is its stored MD5, or else its version, such as an ETag. A tag that equals the other
        # file's MD5 proves that the files are equal. A tag that differs proves nothing.
        tags = [sums.get("md5", side.info.version or "") for sums, side in zip(known, remote, strict=True)]
        # An MD5 has 32 hex digits, so a tag of any other length cannot be one.
        if len(tags[0]) == 32 and (nearby or _may_compare_tags(remote, known)):
            md5 = (md5 or await _digest(nearby[0], "md5")) if nearby else tags[1]
            if md5 == tags[0]:
                return True
    return None


def _may_compare_tags(remote: list[Side], known: list[Mapping[str, str]]) -> bool:
    """Says whether equal tags prove that two remote files have the same bytes.

    A tag may be only a version string, and different files can share one by chance, for example if it is a
    counter. So one tag must be a real MD5, or both stores must keep checksums. S3 is such a store, and its
    ETags are derived from the content.
    """
    return any("md5" in sums for sums in known) or all(
        side.location.store.traits.checksums for side in remote
    )
