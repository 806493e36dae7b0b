"""The plugin for mem://, a flat object store in RAM.

A process has one shared store, and the option ``private`` makes a separate one. The keys are kept sorted, so
that a listing can bisect them. Replaced and deleted versions stay readable, up to a limit on their number and
total size.

A file is stored as one (Info, bytes) pair that is replaced whole, so reading it needs no lock.

The ops run on the caller's thread, where a signal handler can raise or come back in between any two steps. So
a key is listed before its file is stored and until after that is gone, and a listing skips keys with no file.
"""

from __future__ import annotations

import _thread
import bisect
import collections
import contextlib
import dataclasses
import errno
import functools
import os
import time
from collections.abc import Callable

from modfs.plugin import (
    BufferedUpload,
    Context,
    CopyRequest,
    DeleteRequest,
    Download,
    FileChangedError,
    Info,
    ListRequest,
    Ops,
    Page,
    Plugin,
    ReadRequest,
    Traits,
    WriteRequest,
)

_PAGE, _OLD_BYTES, _OLD_VERSIONS = 1000, 16 << 20, 1000
_TRAITS = Traits(
    versions=True,
    exclusive_create=True,
    conditional_write=True,
    attributes=True,
    cacheable=False,
    properties=(
        "cache_control",
        "content_disposition",
        "content_language",
        "storage_class",
        "kms_key",
        "encryption",
        "acl",
    ),
)

# All stores share one lock, which is held across a fork so that a child never sees a half-made change.
# The lock comes from _thread, because gevent replaces threading's locks with ones that can deadlock
# between modfs's workers.
_lock = _thread.RLock()


def _release_after_fork() -> None:
    # The lock is not held if this module was imported while the fork was already under way.
    with contextlib.suppress(RuntimeError):
        _lock.release()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_release_after_fork, after_in_child=_release_after_fork
)


class _Store:
    def __init__(self) -> None:
        self._files: dict[str, tuple[Info, bytes]] = {}
        self._keys: list[str] = []
        # Old versions are kept in the order in which they were replaced, so the oldest is evicted first.
        self._old = collections.OrderedDict[tuple[str, str | None], tuple[Info, bytes]]()
        self._old_bytes = 0

    def _get(self, key: str, version: str | None = None, version_id: str | None = None) -> tuple[Info, bytes]:
        file = self._files.get(key)
        if version_id is not None and (file is None or file[0].version_id != version_id):
            file = self._old.get((key, version_id))
        if file is None:
            raise FileNotFoundError
        if version not in (None, file[0].version):
            raise FileChangedError(errno.ESTALE, f"the file is no longer at version {version!r}")
        return file

    def _retire(self, key: str) -> None:
        if (file := self._files.get(key)) and len(file[1]) <= _OLD_BYTES:
            self._old[key, file[0].version_id] = file
            self._old_bytes += len(file[1])
        while self._old and (self._old_bytes > _OLD_BYTES or len(self._old) > _OLD_VERSIONS):
            self._old_bytes -= len(self._old.popitem(last=False)[1][1])

    def _is_listed(self, key: str) -> bool:
        at = bisect.bisect_left(self._keys, key)
        return self._keys[at : at + 1] == [key]

    def stat(self, key: str, version_id: str | None = None) -> Info:
        return self._get(key, None, version_id)[0]

    def versions(self, key: str) -> list[Info]:
        with _lock:
            old = [info for (other, _), (info, _) in reversed(self._old.copy().items()) if other == key]
            return [self._files[key][0], *old] if key in self._files else old

    def read(self, key: str, request: ReadRequest) -> Download:
        info, data = self._get(key, None, request.version_id)
        return Download(info=info, body=memoryview(data)[request.start : request.start + request.length])

    def listing(self, recursive: bool, directory: str, request: ListRequest) -> Page:
        entries: list[Info] = []
        prefix, keys = directory + request.prefix, self._keys
        with _lock:
            at = bisect.bisect_left(keys, request.token or prefix)
            while at < len(keys) and (key := keys[at]).startswith(prefix):
                if len(entries) == (request.limit or _PAGE):
                    return Page(entries=entries, next_token=key)
                name = key[len(directory) :]
                folder, slash, _ = name.partition("/")
                if (file := self._files.get(key)) is None:
                    at += 1
                elif slash and not recursive:
                    entries.append(Info(name=folder, is_dir=True))
                    # The character "0" sorts right after "/", so this skips every key inside the folder.
                    at = bisect.bisect_left(keys, f"{directory}{folder}0")
                else:
                    entries.append(Info(**{**vars(file[0]), "name": name}))
                    at += 1
        return Page(entries=entries)

    def put(self, key: str, request: WriteRequest, data: bytes) -> Info:
        info = Info(
            size=len(data),
            mtime=time.time(),
            version=(version := os.urandom(8).hex()),
            version_id=version,
            properties=dict(request.properties or {}),
            content_type=request.content_type,
            content_encoding=request.content_encoding,
            metadata=dict(request.metadata or {}),
        )
        with _lock:
            old = self._files.get(key)
            if request.exclusive and old:
                raise FileExistsError
            if request.if_version is not None and (not old or old[0].version != request.if_version):
                raise FileChangedError(
                    errno.ESTALE, f"the file is no longer at version {request.if_version!r}"
                )
            if not old and not self._is_listed(key):
                bisect.insort(self._keys, key)
            self._retire(key)
            self._files[key] = (info, data)
        return info

    def create(self, key: str, request: WriteRequest) -> BufferedUpload:
        return BufferedUpload(functools.partial(self.put, key, request))

    def delete(self, key: str, request: DeleteRequest) -> None:
        with _lock:
            self._get(key, request.if_version)
            self._retire(key)
            self._files.pop(key, None)
            if self._is_listed(key):
                unlisted = self._keys.pop(bisect.bisect_left(self._keys, key))
                if unlisted in self._files:  # A signal handler has changed the keys under us.
                    bisect.insort(self._keys, unlisted)

    def copy(self, source: str, target: str, request: CopyRequest) -> Info:
        info, data = self._get(source, request.source.version, request.version_id)
        same = WriteRequest(
            exclusive=request.exclusive,
            content_type=info.content_type,
            content_encoding=info.content_encoding,
            metadata=info.metadata,
            properties=request.properties,
        )
        return self.put(target, same, data)

    def rename(self, source: str, target: str, request: CopyRequest) -> None:
        with _lock:
            kept = self.stat(source).properties
            self.copy(source, target, dataclasses.replace(request, properties=kept))
            self.delete(source, DeleteRequest())


_shared = _Store()


def connect(context: Context, *, private: bool = False) -> Ops:
    store = _Store() if private else _shared
    listing: Callable[..., Page] = store.listing
    return Ops(
        stat=store.stat,
        read=store.read,
        list=functools.partial(listing, False),
        list_recursive=functools.partial(listing, True),
        create=store.create,
        delete=store.delete,
        copy=store.copy,
        rename=store.rename,
        versions=store.versions,
        stat_version=store.stat,
        # The hook has no work to do, but having one lets a forked child keep its copy of the files.
        after_fork=lambda: None,
        traits=_TRAITS,
    )


plugin = Plugin(scheme="mem", ops=connect)
