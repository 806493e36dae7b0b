"""Deletes files so that a repeated request spares what another writer has put there since.

A lock file is the usual case: its holder deletes it, the reply is lost, and the next holder has made its own
before the request is sent again. So a delete first learns which file it means. ``commits`` has the rule.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from modfs._model.errors import ABSENT, FileChangedError, TransientError, UnknownOutcomeError, label
from modfs._model.info import Info
from modfs._model.ops import DeleteRequest
from modfs._model.tuning import TUNING
from modfs._runtime import mapping
from modfs._store.commits import CONFLICTS, settle
from modfs._store.store import Location, Store

#: This maps each path to what a listing or a lookup has shown of it, if anything.
Listed = Mapping[str, Info | None]
_MISSING = Info()
# A listing and a stat may differ by this much on the mtime of one file.
_MTIME_SLACK_SECONDS = 2


async def _is_still_there(store: Store, path: str, seen: Info, listed_mtime: float | None = None) -> bool:
    """Asks the store itself. It compares more than versions, as S3 gives every empty lock file the same."""
    try:
        found = await store.stat_op(path)
    except ABSENT:
        return False
    except PermissionError:  # A caller who may delete but not read has no means to tell files apart.
        return True
    if listed_mtime and found.mtime and found.mtime > listed_mtime + _MTIME_SLACK_SECONDS:
        return False
    marks = ("version", "size", "mtime", "version_id", "write_id")
    return all(getattr(seen, mark) in (None, getattr(found, mark)) for mark in marks)


async def delete(location: Location, if_version: str | None = None, listed: Info | None = None) -> None:
    """Deletes the file. Raises FileChangedError if ``if_version`` is given and the file is at another.

    ``listed`` saves a look at the file.
    """
    await location.store.run(_delete, location.store, location.path, if_version, listed)


async def _delete(store: Store, path: str, if_version: str | None, listed: Info | None) -> None:
    try:
        if if_version:
            await _send(store, path, DeleteRequest(if_version=if_version), None)
            return
        for _ in range(TUNING.restarts):
            seen = _marks(listed) if listed and listed.version else await _current(store, path)
            if seen is None or seen is _MISSING:
                break
            pin = seen.version if store.traits.conditional_write and not store.has("is_link") else None
            # No try is in doubt at a conflict, so it only means that the file was replaced after we looked.
            with contextlib.suppress(FileChangedError):
                await _send(store, path, DeleteRequest(if_version=pin, was_seen=True), seen)
                return
            listed = None
        await _send(store, path, DeleteRequest(), seen if seen is _MISSING else None)
    finally:
        store.forget(path)


def _marks(listed: Info | None) -> Info:
    """Keeps what a stat would give in the same form. A listing's mtime may be more precise."""
    return Info(version=listed.version, write_id=listed.write_id) if listed else Info()


async def _current(store: Store, path: str) -> Info | None:
    """Returns the file that a delete is about to take, or None if there is no need or no way to know it."""
    # A delete in this process has no reply to lose, and the marker of a directory is nobody's file.
    if store.is_inline or path.endswith("/"):
        return None
    try:
        info = await store.stat_op(path)
    except FileNotFoundError as error:
        if store.is_flat and not isinstance(error.__cause__, PermissionError):
            raise
        # The op still gets its say, as this may be a link that leads nowhere, or a file that we may not read.
        return _MISSING
    except (PermissionError, IsADirectoryError):
        return None
    return None if info.is_dir else info


async def _send(store: Store, path: str, request: DeleteRequest, seen: Info | None) -> None:
    async def send() -> bool:
        await store.once("delete", path, path, request)
        return True

    async def is_done() -> bool | None:
        if seen is _MISSING:  # A file that is there now is another writer's.
            return await _is_still_there(store, path, seen) or None
        return True if seen and not await _is_still_there(store, path, seen) else None

    try:
        await settle(store.connection, send, () if seen is _MISSING else CONFLICTS, is_done)
    except UnknownOutcomeError as error:
        # If the file is gone, it does not matter who has deleted it. But a caller who gave a version has to
        # learn that another may have taken its place.
        if seen is None and not isinstance(error.__cause__, FileNotFoundError):
            raise label(error, store.prefix + path) from error.__cause__


async def delete_many(store: Store, files: Listed) -> dict[str, Exception]:
    """Returns the errors by path. A file that is already gone does not count as an error."""
    return await store.run(_delete_many, store, files)


async def _delete_many(store: Store, files: Listed) -> dict[str, Exception]:
    failures: dict[str, Exception] = {}
    if len(files) > 1 and store.has("delete_many"):
        # The paths that are left are deleted singly below, so that each gets its own retries and error.
        files = {path: files[path] for path in await _delete_at_once(store, files)}
    for path, listed in files.items():
        try:
            await _delete(store, path, None, listed)
        except FileNotFoundError:
            pass
        except OSError as error:
            failures[path] = label(error, store.prefix + path)
    return failures


async def _delete_at_once(store: Store, files: Listed) -> list[str]:
    """Calls the op ``delete_many``, and returns the paths that it has left."""
    pending = list(files)

    async def send() -> list[str]:
        refused = await store.once("delete_many", pending[0], pending)
        errors = store.expect("delete_many", pending[0], refused, Mapping)  # type: ignore[type-abstract]
        in_doubt = [path for path, error in errors.items() if isinstance(error, TransientError)]
        left = [path for path, error in errors.items() if not isinstance(error, (*ABSENT, TransientError))]
        return left + await _still_there(store, files, in_doubt)

    async def landed() -> list[str] | None:
        pending[:] = await _still_there(store, files, pending)
        return None if pending else []

    try:
        return await settle(store.connection, send, (), landed)
    finally:
        store.forget(*files)


async def _still_there(store: Store, files: Listed, paths: list[str]) -> list[str]:
    async def look(path: str) -> bool:
        listed = files[path]
        return path.endswith("/") or await _is_still_there(
            store, path, _marks(listed), listed.mtime if listed else None
        )

    looks = await mapping.gather(look, paths, store.concurrency)
    return [path for path, found in zip(paths, looks, strict=True) if found]
