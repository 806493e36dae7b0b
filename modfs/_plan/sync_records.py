"""Remembers which versions ``sync`` has copied, or found to be equal, so that no later run reads them.

A *stamp* names one version of one file. A *record* is a hash of a file's name and of two stamps, the source's
and the target's, and says that those two versions have the same bytes. If either file changes, its stamp
changes, and the record simply no longer matches. So a record that is lost, outdated or damaged can only cost
a comparison, and never cause a file to be skipped.

A local file that is written through a memory map keeps its times until the system has saved the page, so a
stamp that is too young may still name later bytes too. Such a stamp is never recorded.

The records for one pair of folders are one file in the user's cache folder, which each run replaces.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path

from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._model.urls import LOCAL_SCHEME
from modfs._runtime.tasks import wait
from modfs._store.store import Location

_RECORD_BYTES = 16
clock = time.time


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=_RECORD_BYTES).digest()


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "modfs", "sync")


class Records:
    def __init__(self, source: Location, target: Location) -> None:
        self._folders = [
            (each.store.identity, wait(each.store.real_path(each.path))) for each in (source, target)
        ]
        self._path = _folder() / _digest(self._folders).hex()
        try:
            data = self._path.read_bytes()
        except OSError:
            data = b""
        self._old = {data[at : at + _RECORD_BYTES] for at in range(0, len(data), _RECORD_BYTES)}
        self._new: set[bytes] = set()
        self._latest_change = 0.0

    def stamp(self, location: Location, info: Info) -> str | None:
        """Returns the file's stamp, or None if a later version could get the same stamp."""
        if location.store.connection.scheme == LOCAL_SCHEME:
            # The stamp includes the ctime, because tar and cp -p can set a file's mtime back but not its
            # ctime.
            try:
                status = os.stat(location.path)
            except OSError:
                return None
            if (status.st_size, status.st_mtime) != (info.size, info.mtime):
                return None
            stamp, changed_at = f"{info.version} {status.st_ctime_ns}", status.st_ctime
        elif info.version is not None:
            return f"{info.version} {info.size}"
        elif info.mtime is not None:
            stamp, changed_at = f"{info.mtime!r} {info.size}", info.mtime
        else:
            return None
        # A second change within one clock tick would leave the time as it is. A time in whole seconds
        # suggests a coarse clock, so it is trusted only once it is old enough. For a finer clock, ``save``
        # waits until the tick is over.
        if changed_at % 1 == 0:
            return stamp if changed_at < clock() - TUNING.coarse_clock_seconds else None
        self._latest_change = max(self._latest_change, changed_at)
        return stamp

    def settled_stamp(self, location: Location, info: Info) -> str | None:
        """Returns the stamp of a file that is about to be read, unless its bytes may change under it."""
        if (stamp := self.stamp(location, info)) is None:
            return None
        if location.store.connection.scheme == LOCAL_SCHEME:
            changed_at = int(stamp.rpartition(" ")[2]) / 1e9
            return stamp if changed_at < clock() - TUNING.settling_seconds else None
        return stamp if info.version or (info.mtime or 0) < clock() - TUNING.clock_tick_seconds else None

    def keep(self, name: str, source: str | None, target: str | None) -> bool:
        """Says whether an earlier run has recorded these stamps, and keeps that record for the next."""
        if is_recorded := (record := _digest(self._folders, name, source, target)) in self._old:
            self._new.add(record)
        return is_recorded

    def add(self, name: str, source: str | None, target: str | None) -> None:
        if source is not None and target is not None:
            self._new.add(_digest(self._folders, name, source, target))

    def save(self, *, is_partial: bool) -> None:
        """Replaces the saved records with this run's. It does nothing if the cache cannot be written.

        A run that ``is_partial`` has not looked at every file, so the old records stay too.
        """
        if is_partial and len(self._old) < TUNING.partial_sync_records:
            self._new |= self._old
        # Once the clock has ticked, any further change to a file that we wrote gives it a new stamp.
        time.sleep(
            min(TUNING.clock_tick_seconds, max(0, self._latest_change + TUNING.clock_tick_seconds - clock()))
        )
        with contextlib.suppress(OSError):
            folder = self._path.parent
            if self._new == self._old:
                # A fresh mtime keeps the file from being pruned as unused.
                os.utime(self._path)
                return
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.writelines(self._new)
            os.replace(file.name, self._path)
            # Only a new pair of folders adds a file to the cache, so only then are old files pruned.
            if not self._old:
                for other in folder.iterdir():
                    if other.stat().st_mtime < time.time() - TUNING.sync_record_seconds:
                        other.unlink()
