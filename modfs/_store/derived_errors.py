"""Gives a store with real directories the errors of POSIX, knowing only what its ``stat`` says."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import inspect
import os
from typing import Any

from modfs._model.errors import RefusedError
from modfs._model.info import Info
from modfs._model.ops import CopyRequest, Download, ListRequest, Ops, Page, ReadRequest
from modfs._runtime import tasks


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _blocking(op: Any, /, *args: Any) -> Any:
    return tasks.wait(tasks.call(op, *args))


class _Checked:
    """Wraps a plugin's ops, and calls ``stat`` to find out which error POSIX would give.

    It checks before the op wherever a store might do harm instead of refusing, for example by deleting a
    whole tree. Each public method replaces the op of the same name.
    """

    def __init__(self, ops: Ops) -> None:
        # These checks block, so they call an async op as any blocking code would.
        awaited = {name: op for name, op in vars(ops).items() if inspect.iscoroutinefunction(op)}
        self._ops: Any = dataclasses.replace(
            ops,
            **{name: functools.partial(_blocking, op) for name, op in awaited.items()},  # type: ignore[arg-type]
        )

    def _find(self, path: str) -> Info | None:
        """Returns None for a missing path, but raises NotADirectoryError if one of its parents is a file."""
        try:
            return self._ops.stat(path.rstrip("/") or path)  # type: ignore[no-any-return]
        except FileNotFoundError:
            self._has_parent(path)
            return None

    def _has_parent(self, path: str) -> bool:
        if not (parent := path.rstrip("/").rpartition("/")[0]):
            return True
        try:
            found = self._find(parent)
        except PermissionError:
            return True
        if found and not found.is_dir:
            raise _error(errno.ENOTDIR)
        return found is not None

    def _find_target(self, path: str) -> Info | None:
        """Returns what is at a path that is to be written, or None if something can be created there."""
        with contextlib.suppress(FileNotFoundError):
            return self._ops.stat(path)  # type: ignore[no-any-return]
        if not self._has_parent(path) and not self._ops.traits.creates_parents:
            raise _error(errno.ENOENT)
        return None

    def _require_file_or_absent(self, path: str) -> None:
        if (found := self._find_target(path)) and found.is_dir:
            raise _error(errno.EISDIR)

    def _require_file(self, path: str) -> None:
        if self.stat(path).is_dir:
            raise _error(errno.EISDIR)

    def _require_empty(self, path: str) -> None:
        token = None
        while True:
            listing = self.list(f"{path}/", ListRequest(token=token))
            page = listing if isinstance(listing, Page) else Page(entries=listing)
            if any(info.name for info in page.entries):
                raise _error(errno.ENOTEMPTY)
            if not (token := page.next_token):
                return

    def stat(self, path: str) -> Info:
        if (found := self._find(path)) is None:
            raise _error(errno.ENOENT)
        return found

    def read(self, path: str, request: ReadRequest) -> Download:
        try:
            download: Download = self._ops.read(path, request)
        except (FileNotFoundError, PermissionError, RefusedError):
            self._require_file(path)
            raise
        # A reply with no version and no time may be a page that the server generated for a directory.
        if download.info.version is None and download.info.mtime is None:
            self._require_file(path)
        return download

    def list(self, directory: str, request: ListRequest, op: str = "list") -> Any:
        if request.token is None and not self.stat(directory).is_dir:
            raise _error(errno.ENOTDIR)
        return getattr(self._ops, op)(directory, request)

    def list_recursive(self, directory: str, request: ListRequest) -> Any:
        return self.list(directory, request, "list_recursive")

    def create(self, path: str, request: object) -> Any:
        self._require_file_or_absent(path)
        return self._ops.create(path, request)

    def delete(self, path: str, request: object) -> None:
        if not (self._ops.is_link and self._ops.is_link(path)):
            self._require_file(path)
        self._ops.delete(path, request)

    def mkdir(self, path: str) -> None:
        if self._find_target(path):
            raise _error(errno.EEXIST)
        try:
            self._ops.mkdir(path)
        except OSError:
            # Another client may have created the path since the check above.
            if self._find_target(path):
                raise _error(errno.EEXIST) from None
            raise

    def rmdir(self, path: str) -> None:
        self._require_empty(path)
        self._ops.rmdir(path)

    def copy(self, source: str, target: str, request: CopyRequest) -> None:
        self._require_file_or_absent(target)
        self._ops.copy(source, target, request)

    def rename(self, source: str, target: str, request: CopyRequest) -> None:
        if not request.source.is_dir:
            self._require_file_or_absent(target)
        elif self._find_target(target) and not request.exclusive:
            self._require_empty(target)
        self._ops.rename(source, target, request)


def with_derived_errors(ops: Ops) -> Ops:
    checked = _Checked(ops)
    slots: dict[str, Any] = {
        name: getattr(checked, name) for name in vars(_Checked) if name[0] != "_" and getattr(ops, name)
    }
    return dataclasses.replace(ops, **slots, traits=dataclasses.replace(ops.traits, derive_errors=False))
