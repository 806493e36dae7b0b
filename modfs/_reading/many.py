"""Reads many files at once, and yields them in order."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from modfs import _forks
from modfs._layers.backend import Place
from modfs._layers.metadata import Known
from modfs._layers.overlap import SMALL_BODY, Job, Overlap, Started
from modfs._ops import Download
from modfs._reading.batches import FIRST_REQUEST, read_bytes
from modfs._reading.opening import fresh_snapshot, known
from modfs._reading.remote import RemoteFile
from modfs._settings import MIB

_FILES_AT_ONCE = 64
# Small files may overtake a slow one, so that it does not leave the connections idle.
_FILES_AHEAD, _SMALL_BYTES_AHEAD = 256, 8 * MIB
_LARGE_BYTES_AHEAD = 64 * MIB


class _Room:
    """For the large files that have been read and not yet consumed."""

    def __init__(self) -> None:
        self._held: dict[object, int] = {}
        self._after_fork()
        _forks.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def take(self, holder: object, size: int) -> bool:
        with self._lock:
            self._held.pop(holder, None)
            if fits := size + sum(self._held.values()) <= _LARGE_BYTES_AHEAD:
                self._held[holder] = size
            return fits

    def give_back(self, holder: object) -> None:
        with self._lock:
            self._held.pop(holder, None)


class _Read(Job[bytes | RemoteFile]):
    """Reads a file whole, or only opens it if it is large and there is no room."""

    def __init__(self, place: Place, room: _Room) -> None:
        self.place, self._room, self.size = place, room, 0
        self._reply: Download | None = None
        self._remember: Callable[[Known], None]

    def start(self) -> Started | None:
        backend, path = self.place
        entries, downloader = backend.metadata.entries, backend.downloader
        if not backend.driver.has("start_read") or backend.disk or entries.get(path):
            return None
        if backend.names.names_directory(path):
            return None
        self._remember = entries._put_later(path)
        pending = downloader.start_first(path, FIRST_REQUEST + -FIRST_REQUEST % backend.store.block_size)
        return None if pending is None else Started(pending, backend, downloader.timeout())

    def accept(self, reply: Any) -> bool:
        self._reply = self.place.backend.downloader.checked("start_read", self.place.path, reply)
        return self._reply.info.size is not None and self._reply.info.size <= SMALL_BODY

    def run(self) -> bytes | RemoteFile:
        reply, self._reply = self._reply, None
        if reply is None:
            return self._from_file(RemoteFile.open(self.place, first=(0, FIRST_REQUEST)))
        snapshot = fresh_snapshot(self.place, 0, FIRST_REQUEST, reply)
        self._remember(known(snapshot))
        if len(data := snapshot.head[1]) < snapshot.size:
            return self._from_file(RemoteFile.over(snapshot))
        snapshot.close()
        self.size = len(data)
        self.place.backend.counters.bytes_read += len(data)
        return data

    def _from_file(self, file: RemoteFile) -> bytes | RemoteFile:
        self.size = min(file.size_hint(), FIRST_REQUEST)
        if file.size_hint() > FIRST_REQUEST and not self._room.take(self, file.size_hint()):
            return file
        with file:
            return file.readall()

    def consume(self) -> bytes:
        if not self.place.backend.is_cached:
            return read_bytes(self.place, 0, None)
        self._room.give_back(self)
        if isinstance(result := self.result(), bytes):
            return result
        with result:
            return result.readall()


def read_many(places: Iterator[Place]) -> Iterator[bytes]:
    room, ahead, held = _Room(), collections.deque[_Read](), 0
    failure: Exception | None = None  # of the iterator, which waits for its turn like any other
    with contextlib.closing(Overlap[_Read]()) as running:
        while True:
            while not failure and running.room(_FILES_AT_ONCE):
                if len(ahead) >= (_FILES_AHEAD if held < _SMALL_BYTES_AHEAD else _FILES_AT_ONCE):
                    break
                try:
                    ahead.append(read := _Read(next(places), room))
                except Exception as error:
                    failure = error
                    break
                if read.place.backend.is_cached:
                    running.add(read)
                else:
                    read.is_done = True
            if not ahead:
                break
            if running:
                held += sum(read.size for read in running.collect(wait=not ahead[0].is_done))
            if ahead[0].is_done:
                held -= ahead[0].size
                yield ahead.popleft().consume()
    if failure and not isinstance(failure, StopIteration):
        raise failure
