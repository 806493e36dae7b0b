"""The file objects that writers hold. They decide whether a close publishes the file or discards it."""

from __future__ import annotations

import atexit
import contextlib
import errno
import io
import os
import sys
import threading
import time
import weakref
from typing import Any, NoReturn

from modfs._files.closing import FailureWatch, close_with_wrappers, warn_if_unseen
from modfs._files.compression import named_codec
from modfs._files.readers import Text, open_file, pread
from modfs._files.sink import Sink, kept_alive
from modfs._files.write_checks import check_request
from modfs._model.errors import os_error, unsupported
from modfs._model.info import Info
from modfs._model.ops import WriteRequest, as_bytes_view, replaced
from modfs._model.tuning import TUNING
from modfs._runtime import forks
from modfs._runtime.collector import collector
from modfs._runtime.tasks import wait
from modfs._store.store import Location
from modfs._store.upload import aborts, put

_unfinished: weakref.WeakSet[Sink] = weakref.WeakSet()
_published_at_exit: weakref.WeakSet[_Publishing] = weakref.WeakSet()


def _is_crashing() -> bool:
    """Says whether an uncaught error is ending the process. An interactive session outlives its errors."""
    return hasattr(sys, "last_value") and _LastExitHook.has_run and not hasattr(sys, "ps1")


class _Publishing:
    #: This is set for the binary writer under a text one, which leaves it to that to finalize the sink.
    _is_under_text = False
    _sink: Sink
    _watch: FailureWatch
    closed: Any
    flush: Any

    @property
    def info(self) -> Info | None:
        """Describes what was published. It is None until ``close`` or ``sync``.

        In mode 'a', a remote file that exists already is described from the start.
        """
        return self._sink.published

    def close(self) -> None:
        if self._sink.was_dropped and _LastExitHook.has_run:
            raise os_error(errno.EIO, self._sink.name, "it was still open at exit, and has been discarded")
        self._finish(self._watch.failure())

    def _finish(self, failure: BaseException | None) -> None:
        if failure is None or (self._sink.in_place and self._sink.failure is None):
            self._publish()
        elif not self.closed:
            self.abort()
            warn_if_unseen(failure, self._sink.name)

    def _publish(self) -> None:
        sink = self._sink
        if sink.closed:
            return
        try:
            if not sink.is_inherited:
                sink.check()
                self.flush()
                sink.commit()
        finally:
            self.abort()

    def abort(self) -> None:
        """Closes the file and discards what was written since it was opened, or since ``sync``.

        A file that is written in place keeps the bytes that have reached it.
        """
        self._sink.close()

    def sync(self) -> None:
        """Publishes what is written so far. Later writes are appended to it."""
        self.flush()
        self._sink.sync()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not self.closed and not self._sink.seekable():
            raise unsupported(self._sink.name, "an upload cannot seek; try modfs.local_path(url, 'w')")
        return int(super().seek(offset, whence))  # type: ignore[misc]

    def __exit__(self, kind: object, error: BaseException | None = None, traceback: object = None) -> None:
        self._finish(error)

    def publish_if_dropped(self) -> None:
        """Makes the collector and the process's exit publish the file, as they do for fsspec's own files."""
        self._sink.is_published_if_dropped = True
        kept_alive.add(self._sink)
        _published_at_exit.add(self)

    def __del__(self) -> None:
        if not (sink := getattr(self, "_sink", None)) or sink.closed or self._is_under_text:
            return
        if sink.in_place:
            self.close()
        elif not sink.is_published_if_dropped or sink.failure or sink.is_inherited or _is_crashing():
            sink.drop()
        else:
            self._publish()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("cannot pickle a file that is open for writing; pickle its URL instead")

    def detach(self) -> NoReturn:
        raise io.UnsupportedOperation("a modfs writer cannot be detached, since only its close() publishes")


class Writer(_Publishing, io.BufferedWriter):
    # This lock keeps other threads' writes from coming between a large write and the flush before it.
    _turn: threading.RLock

    def write(self, data: Any) -> int:
        sink = self._sink
        # The buffer would accept the data silently, so we raise the sink's error now.
        if sink.failure is not None or sink.is_inherited:
            sink.check()
        with self._turn:
            if (type(data) is bytes and len(data) < TUNING.piece_bytes) or sink.is_native:
                return super().write(data)
            if memoryview(data).nbytes < TUNING.piece_bytes:
                return super().write(data)
            # A large write bypasses BufferedWriter, because BufferedWriter passes on a view with no reference
            # to the memory's owner. The sink would have to copy such a view.
            super().flush()
            return sink.write(data)


class TextWriter(_Publishing, io.TextIOWrapper):
    def write(self, text: str) -> int:
        sink = self._sink
        if sink.failure is not None or sink.generation != forks.generation:
            sink.check()
        return io.TextIOWrapper.write(self, text)


def _drop_unfinished() -> None:
    """Discards the open writers at exit, while connections still work, and waits briefly for the aborts."""
    collector.stop()
    for writer in () if _is_crashing() else list(_published_at_exit):
        if not (writer.closed or writer._sink.is_inherited or writer._sink.failure):
            try:
                close_with_wrappers(writer)
            except Exception as error:
                print(f"modfs: {writer._sink.name} could not be written: {error}", file=sys.stderr)
    sinks = [sink for sink in list(_unfinished) if not (sink.closed or sink.in_place or sink.is_inherited)]
    for sink in sinks:
        # If warnings are turned into errors, the remaining sinks must still be dropped.
        with contextlib.suppress(RuntimeWarning):
            sink.drop(waits=False)
    deadline = time.monotonic() + TUNING.exit_seconds
    for task in aborts.copy():
        if not task.is_lost:
            wait(task.wait(max(0, deadline - time.monotonic())))


class _LastExitHook:
    """Discards the writers that are still open once every exit hook has had its chance to close them.

    Hooks run in the reverse order of their registration, so an ordinary one would run before those that the
    program, or ``logging``, registered earlier. But ``atexit`` lets go of its hooks' arguments only after the
    last hook has run, while threads and connections still work. So the work is done in a finalizer.
    """

    has_run = False

    def __del__(self) -> None:
        _LastExitHook.has_run = True
        _drop_unfinished()


# ``id`` is only a harmless function. The registration exists to keep its argument alive until the end.
atexit.register(id, _LastExitHook())


async def write_bytes(location: Location, data: Any, request: WriteRequest) -> Info:
    try:
        view = as_bytes_view(data)
    except TypeError:
        raise TypeError(f"write_bytes takes bytes, not {type(data).__name__}; see write_text") from None
    check_request(location, request)
    return location.describe(await put(location, replaced(request, size=len(view)), view))


def open_writer(
    location: Location,
    mode: str,
    buffering: int,
    text: Text | None,
    compression: str | None,
    request: WriteRequest,
    kind: type[Writer] = Writer,
    text_kind: type[TextWriter] = TextWriter,
) -> Any:
    codec = named_codec(compression, location.url)
    sink = Sink(location, request, mode, codec, decodes=bool(text or compression))
    watch = FailureWatch()
    try:
        handle: Any = (Writer if text else kind)(
            sink, buffering if buffering > 1 else TUNING.writer_buffer_bytes if buffering else 1
        )
        handle._sink, handle._watch, handle._turn = sink, watch, threading.RLock()
        if text:
            # TextIOWrapper writes a byte order mark correctly only where it can ask for the position.
            sink.claims_to_seek = True
            handle._is_under_text = True
            handle = text_kind(handle, *text, line_buffering=buffering == 1)
            handle._sink, handle._watch, handle.mode, sink.claims_to_seek = sink, watch, mode, False
    except BaseException:
        sink.close()
        raise
    _unfinished.add(sink)
    return handle


class _InPlace:
    """Gives a '+' handle the methods of a writer. It changes the file in place, so it cannot undo a write."""

    flush: Any
    close: Any
    fileno: Any
    _location: Location

    @property
    def info(self) -> Info:
        return self._location.describe(wait(self._location.stat(fresh=True)))

    def sync(self) -> None:
        self.flush()
        os.fsync(self.fileno())

    def abort(self) -> None:
        self.close()


class Updater(_InPlace, io.BufferedRandom):
    def read_at(self, start: int, length: int | None) -> bytes:
        self.flush()
        return pread(self.raw, start, length)  # type: ignore[arg-type]


class TextUpdater(_InPlace, io.TextIOWrapper):
    pass


def open_updater(location: Location, mode: str, buffering: int, text: Text | None) -> Any:
    if not location.store.is_native:
        raise unsupported(location.url, "mode '+' works only on local files; try modfs.local_path")
    raw = open_file(location, mode + "+", None)[0]
    handle: Any = Updater(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    handle._location = location
    if text:
        handle = TextUpdater(handle, *text, line_buffering=buffering == 1)
        handle._location, handle.mode = location, mode + "+"
    return handle
