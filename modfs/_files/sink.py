"""The raw file behind every writer. It compresses the bytes and feeds them to the plugin's upload.

Only ``commit`` and ``sync`` publish the file. Closing or dropping a sink never does, and after any error it
stays failed, so a file with missing bytes cannot be published. The exception is an *in-place* upload, which
writes straight to its target and so has nothing to discard.

In mode 'a', and after ``sync``, the next upload extends the published version. It uses the plugin's
``append`` where it can, and otherwise writes the old bytes again, on condition that the version has not
changed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from modfs._files import compression
from modfs._files.remote import RemoteFile
from modfs._files.write_checks import check_request
from modfs._model.errors import (
    ExistsAfterLostReplyError,
    FileChangedError,
    UnknownOutcomeError,
    changed,
    duplicate,
    os_error,
    unsupported,
)
from modfs._model.info import Info
from modfs._model.ops import AppendRequest, WriteRequest, as_bytes_view
from modfs._model.tuning import TUNING
from modfs._model.urls import redact
from modfs._runtime import forks, tasks
from modfs._runtime.tasks import wait
from modfs._store.store import Location
from modfs._store.upload import CheckedUpload, start_upload

_Result = TypeVar("_Result")

# The garbage collector finalizes the objects of a cycle in any order. This set keeps a sink alive if its
# handle's finalizer is to flush it.
kept_alive: set[Sink] = set()


class Sink(io.RawIOBase):
    # ``claims_to_seek`` makes ``seekable`` return True while the io layers are being built, so that
    # TextIOWrapper asks for the position. ``was_dropped`` says that ``drop`` discarded unpublished bytes.
    _has_started = claims_to_seek = was_dropped = is_published_if_dropped = False

    def __init__(
        self,
        location: Location,
        request: WriteRequest,
        mode: str = "w",
        codec: str | None = None,
        decodes: bool = False,
    ) -> None:
        """``decodes`` says that the file was opened as text or with a compression.

        A reader that is opened that way undoes the file's Content-Encoding. So in mode 'a' the sink applies
        that encoding to the new bytes, unless it is given a ``codec``.
        """
        self._upload: CheckedUpload | None = None
        self._pending = bytearray()
        self._location, self._request, self._codec = location, request, codec
        self.generation = forks.generation
        self._compressor: compression.Compressor | None = None
        self._position, self._is_dirty = 0, True
        self._published: Info | None = None
        self._creates_for_append = False
        self.name, self.mode = redact(location.url), mode + "b"
        self.failure: BaseException | None = None
        self.in_place, self.is_native = False, location.store.is_native
        check_request(location, request)
        if mode == "a":
            self._begin_append(decodes)
        else:
            self._upload = wait(start_upload(location, "create", request))
        self.in_place = self._upload is not None and self._upload.in_place
        self.is_resumable = request.is_resumable and not self.in_place and self._file() is not None
        # TextIOWrapper leaves out the byte order mark only if the file is seekable and its position is not 0.
        self.claims_to_seek = self._position > 0
        self._has_started = True
        if self.in_place:
            kept_alive.add(self)

    def _begin_append(self, decodes: bool) -> None:
        store, request = self._location.store, self._request
        if store.is_native and store.has("append"):
            self._continue_natively()
            return
        # An append is a conditional write. We pass an empty ``if_version`` only to check that the store
        # supports conditional writes.
        check_request(self._location, dataclasses.replace(request, if_version=""))
        try:
            base = wait(self._location.stat(fresh=True))
        except FileNotFoundError:
            if request.if_version is not None:
                raise changed(self._location.url, "the file no longer exists") from None
            request, self._creates_for_append = dataclasses.replace(request, exclusive=True), True
            check_request(self._location, request)
            self._upload = wait(start_upload(self._location, "create", request))
            return
        if base.is_dir:
            raise os_error(errno.EISDIR, self._location.url)
        if request.if_version not in (None, base.version):
            raise changed(self._location.url, f"the version is {base.version!r}, not {request.if_version!r}")
        if decodes:
            self._codec = self._codec or compression.encoding_codec(base.content_encoding, self._location.url)
        self._published, self._position = base, base.size or 0
        self._is_dirty = bool(request.content_type or request.properties) or request.metadata is not None
        self._request = dataclasses.replace(
            request,
            content_type=request.content_type or base.content_type,
            content_encoding=base.content_encoding,
            properties=store.properties_for(base.properties, request.properties),
            metadata=base.metadata if request.metadata is None else request.metadata,
        )

    def _continue_natively(self) -> CheckedUpload:
        base = self._published
        request = AppendRequest(if_version=base.version if base else self._request.if_version, base=base)
        upload = self._upload = wait(start_upload(self._location, "append", request))
        if upload.file and upload.file.seekable():
            self._position = upload.file.tell()
        return upload

    def _current_upload(self) -> CheckedUpload:
        """Returns the upload. After ``sync``, and in mode 'a', it starts one that extends the file."""
        if self._upload is not None:
            return self._upload
        store, base = self._location.store, self._published
        if store.is_native and store.has("append"):
            return self._continue_natively()
        assert base is not None
        request = dataclasses.replace(self._request, exclusive=False, if_version=base.version)
        if store.has("append") and base.size:
            with contextlib.suppress(io.UnsupportedOperation):
                self._upload = wait(
                    start_upload(self._location, "append", AppendRequest(**vars(request), base=base))
                )
                return self._upload
        # We write the whole file again with ``create``, but still pass it an AppendRequest. That names the
        # old version, so that the plugin can keep the properties that Info lacks.
        if store.has("append") and store.traits.properties:
            request = AppendRequest(**vars(request), base=base)
        upload = self._upload = wait(start_upload(self._location, "create", request))
        if base.size:
            try:
                old = wait(RemoteFile.open_to_stream(self._location, base.version))
            except FileNotFoundError:
                raise changed(self._location.url, "the file no longer exists") from None
            with old:
                for piece in tasks.iterate(old.stream(base)):
                    wait(upload.write(piece))
        return upload

    def _send(self, data: Any) -> None:
        """Gathers small writes, since each hand-over to the loop costs a switch of threads.

        If the caller is interrupted, the upload may go on reading. So it gets either a view that
        keeps the caller's memory alive, or a copy of the bytes.
        """
        upload = self._current_upload()
        if self.is_native:
            wait(upload.write(data))
            return
        view = memoryview(data)
        if len(view) >= TUNING.piece_bytes and view.obj is not None:
            self._hand_over()
            wait(upload.write(view))
            return
        for at in range(0, len(view), TUNING.request_bytes):
            self._pending += view[at : at + TUNING.request_bytes]
            if len(self._pending) >= TUNING.piece_bytes or upload.file or upload.in_place:
                self._hand_over()

    def _hand_over(self) -> None:
        data, self._pending = self._pending, bytearray()
        if data:
            wait(self._current_upload().write(data))

    def check(self) -> None:
        if self.failure is not None:
            if isinstance(self.failure, Exception):
                raise duplicate(self.failure) from self.failure
            raise os_error(
                errno.EINTR, self._location.url, "an earlier write was interrupted"
            ) from self.failure
        if self.is_inherited:
            raise os_error(errno.EBADF, self._location.url, "this writer belongs to the parent process")
        if self.closed:
            raise ValueError("I/O operation on closed file")

    @property
    def is_inherited(self) -> bool:
        return self.generation != forks.generation and not self.in_place

    def _step(self, action: Callable[..., _Result], *args: Any) -> _Result:
        """Runs an action. After an error the writer stays failed, since its file might be missing bytes."""
        self.check()
        try:
            return action(*args)
        except BaseException as error:
            self.failure = error
            self._discard()
            raise

    def write(self, data: Any) -> int:
        view = as_bytes_view(data)
        size = len(view)
        self._step(self._write, view)
        self._position += size
        return size

    def _write(self, view: memoryview) -> None:
        if not view:
            return
        self._is_dirty = True
        if self._codec:
            self._compressor = self._compressor or compression.compressor(self._codec)
            for at in range(0, len(view), TUNING.request_bytes):
                self._send(self._compressor.compress(view[at : at + TUNING.request_bytes]))
        else:
            self._send(view)

    def _end_frame(self) -> None:
        # Every codec allows concatenated streams, so later writes can start a new one. An empty file still
        # needs one stream to be valid.
        if self._codec and (self._compressor or not (self._position or self._published)):
            compressor, self._compressor = self._compressor or compression.compressor(self._codec), None
            self._send(compressor.flush())

    def _commit(self) -> Info:
        self._hand_over()
        return wait(self._current_upload().commit())

    def _publish(self) -> Info:
        if self._is_dirty or self._published is None:
            self._end_frame()
            try:
                self._published = self._commit()
            except FileExistsError as error:
                if not self._creates_for_append:
                    raise
                # Our commit may have succeeded, and a FileChangedError would invite the caller to append
                # twice.
                if isinstance(error, ExistsAfterLostReplyError):
                    raise os_error(errno.EIO, self._location.url, UnknownOutcomeError.REASON) from error
                reason = "another writer created the file first"
                raise FileChangedError(errno.ESTALE, reason, self.name) from error
            self._upload, self._is_dirty = None, False
        return self._location.describe(self._published)

    def commit(self) -> Info:
        info = self._step(self._publish)
        self.close()
        return info

    def sync(self) -> None:
        upload, store = self._upload, self._location.store
        if upload is not None and upload.in_place:
            self._step(self._end_frame)
            if upload.file and upload.file.seekable():
                os.fsync(upload.file.fileno())
            return
        # A write after ``sync`` is conditional, so we fail now if the store does not support that.
        if not store.is_native:
            check_request(self._location, WriteRequest(if_version=""))
        self._step(self._publish)

    @property
    def published(self) -> Info | None:
        return self._published and self._location.describe(self._published)

    def _discard(self, *, waits: bool = True) -> None:
        upload, self._upload, self._pending = self._upload, None, bytearray()
        if upload is not None and not self.is_inherited:
            wait(upload.abort(waits=waits))

    def close(self) -> None:
        super().close()
        self._discard()
        kept_alive.discard(self)

    def drop(self, *, waits: bool = True) -> None:
        """Discards a file that its owner never closed, with a warning."""
        if self.closed:
            return
        should_warn = self.failure is None and not self.is_inherited and not self.in_place
        self._discard(waits=waits)
        self.close()
        self.was_dropped = should_warn
        if should_warn:
            # This is not a ResourceWarning, because Python hides those by default.
            message = f"{self.name} was never closed, so what was written to it is discarded"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __del__(self) -> None:
        if self._has_started:
            self.drop()

    def _file(self) -> io.FileIO | None:
        return self._upload.file if self._upload and not self._codec else None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        file = None if self._published else self._file()
        return self.claims_to_seek or (file is not None and file.seekable())

    def tell(self) -> int:
        return file.tell() if (file := self._file()) and file.seekable() else self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._unpublished_file("seek").seek(offset, whence)
        return self._position

    def truncate(self, size: int | None = None) -> int:
        return self._unpublished_file("truncate").truncate(size)

    def fileno(self) -> int:
        return self._needs_file("give a descriptor").fileno()

    def _unpublished_file(self, action: str) -> io.FileIO:
        file = self._needs_file(action)
        if self._published:
            raise unsupported(self._location.url, f"after sync() a writer can only append, and not {action}")
        return file

    def _needs_file(self, action: str) -> io.FileIO:
        if (file := self._file()) is None:
            raise unsupported(
                self._location.url, f"an upload cannot {action}; try modfs.local_path(url, 'w')"
            )
        return file
