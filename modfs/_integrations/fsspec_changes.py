"""The fsspec adapter's methods that copy, move and delete files, and make and remove directories."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Mapping
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.implementations.local import make_path_posix
from fsspec.utils import isfilelike, stringify_path

from modfs._api.filesystem import FileSystem
from modfs._bulk.glob import has_magic
from modfs._files.attributes import CopyOptions, inner_type_by_name
from modfs._integrations import fsspec_plans
from modfs._integrations.fsspec_lookups import Lookups
from modfs._integrations.fsspec_plans import Names
from modfs._integrations.storage_options import LackingError
from modfs._model.errors import ABSENT, MissingBucketError, unsupported
from modfs._plan.names import Name, parse
from modfs._runtime.tasks import wait
from modfs._store.store import Locate


class Changes(Lookups):
    # Copying, moving and deleting

    def _locate(self, paths: Any) -> Locate:
        """Returns the function that locates a call's URLs, with this instance's options for the first."""
        return self._resolve(_first(paths))[0]._engine.locate

    def _sources(self, paths: Any, version: Mapping[str, Any] | None = None) -> Names:
        if isinstance(paths, list | tuple | set):
            return [self._name(path, version=version) for path in paths]
        return self._name(paths, version=version)

    def _targets(self, paths: Any) -> Names:
        if isinstance(paths, list | tuple):
            return [self._name(path, is_target=True) for path in paths]
        return self._name(paths, is_target=True)

    def _copy_options(
        self,
        arguments: dict[str, Any],
        *,
        mode: str | None = None,
        is_upload: bool = False,
        is_move: bool = False,
    ) -> CopyOptions:
        request = self._write_request(arguments, exclusive=mode == "create")
        guess_type = inner_type_by_name if is_upload and self._mimic else None
        return CopyOptions(**vars(request), keeps_mtime=False, guess_type=guess_type, is_move=is_move)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        locate, options = self._locate(rpath), CopyOptions(keeps_mtime=False, inflates=self._inflates)
        plan = fsspec_plans.copying(
            locate, self._sources(rpath, kwargs), _local(locate, lpath, is_target=True), options,
            recursive=recursive, maxdepth=maxdepth,
        )  # fmt: skip
        fsspec_plans.carry_out(plan, callback)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        locate = self._locate(rpath)
        options = self._copy_options(kwargs, mode=kwargs.pop("mode", None), is_upload=True)
        # To fsspec, a source that is no str is a list, and so its target is a folder.
        sources = _local(locate, [lpath] if isinstance(lpath, os.PathLike) else lpath)
        plan = fsspec_plans.copying(
            locate, sources, self._targets(rpath), options, recursive=recursive, maxdepth=maxdepth,
            follows_links=False,
        )  # fmt: skip
        fsspec_plans.carry_out(plan, callback)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **kwargs: Any,
    ) -> None:
        callback, version = kwargs.pop("callback", None), _pop_version(kwargs)
        missing_ok = on_error == "ignore" or (on_error is None and recursive)
        plan = fsspec_plans.copying(
            self._locate(path2), self._sources(path1, version), self._targets(path2),
            self._copy_options(kwargs), recursive=recursive, maxdepth=maxdepth, missing_ok=missing_ok,
        )  # fmt: skip
        fsspec_plans.carry_out(plan, callback, missing_ok=missing_ok)

    def _copy_one(
        self, locate: Locate, source: Names, target: Names, options: CopyOptions, callback: Any
    ) -> None:
        assert not isinstance(target, list)
        plan = fsspec_plans.copying(locate, source, [target], options, recursive=False, maxdepth=None)
        fsspec_plans.carry_out(plan, callback, counts_bytes=True)

    def get_file(
        self, rpath: str, lpath: Any, callback: Any = None, outfile: Any = None, **kwargs: Any
    ) -> None:
        if outfile is not None or isfilelike(lpath):
            super().get_file(rpath, lpath, callback or DEFAULT_CALLBACK, outfile, **kwargs)
            return
        locate, options = self._locate(rpath), CopyOptions(keeps_mtime=False, inflates=self._inflates)
        self._copy_one(
            locate, self._sources(rpath, kwargs), _local(locate, lpath, is_target=True), options, callback
        )

    def put_file(
        self, lpath: Any, rpath: str, callback: Any = None, mode: str = "overwrite", **kwargs: Any
    ) -> None:
        locate, options = self._locate(rpath), self._copy_options(kwargs, mode=mode, is_upload=True)
        self._copy_one(locate, _local(locate, lpath), self._targets(rpath), options, callback)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        callback, source = kwargs.pop("callback", None), self._sources(path1, _pop_version(kwargs))
        self._copy_one(
            self._locate(path2), source, self._targets(path2), self._copy_options(kwargs), callback
        )

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        if path1 == path2:
            return
        if maxdepth is not None:
            raise io.UnsupportedOperation("a move with maxdepth could delete what it did not copy")
        options = self._copy_options(kwargs, is_move=True)
        locate = self._for_rewriting(_first(path2))._engine.locate

        def relocated(names: Names) -> Any:
            if isinstance(names, list):
                return [relocated(name) for name in names]
            return names._replace(location=locate(names.location.url).at_version(names.location.version_id))

        sources, targets = relocated(self._sources(path1)), relocated(self._targets(path2))
        plan = fsspec_plans.moving(locate, sources, targets, options, recursive=recursive, merges=self._mimic)
        fsspec_plans.carry_out(plan)

    def mv_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        self.mv([path1], [path2], **kwargs)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> Any:
        self._write_request(kwargs)  # This raises if access is read-only or an argument is unsupported.
        is_list = isinstance(path, list | tuple | set)
        if not (is_list or recursive or has_magic(str(path))):
            # Most such calls name a file, which needs no look before it is deleted.
            with contextlib.suppress(IsADirectoryError):
                self.rm_file(path)
                return [self._strip_protocol(path)] if self._mimic else None
        names = [self._name(each) for each in (path if is_list else [path])]
        plan = fsspec_plans.deleting(
            self._locate(path), names, recursive=recursive, maxdepth=maxdepth, as_on_s3=self._mimic,
            missing_ok=len(names) > 1 or (self._ignores_missing_files and not recursive),
        )  # fmt: skip
        fsspec_plans.carry_out(plan)
        deleted = [*(item.location for item in plan.deletes), *plan.trees, *plan.emptied]
        return [location.path for location in deleted] if self._mimic else None

    def rm_file(self, path: str, **kwargs: Any) -> None:
        self._write_request(kwargs)  # This raises if access is read-only or an argument is unsupported.
        location = self._name(path).location
        if location.version_id or (
            location.url.startswith("s3:") and "?versionId=" in location.path and not self.exists(path)
        ):
            raise unsupported(location.url, "modfs cannot delete one version of a file")
        # zarr deletes each empty chunk, and most of those do not exist.
        may_skip = self._ignores_missing_files and self._expects_absence
        if may_skip and wait(location.store.is_surely_absent(location.path)):
            location.store.forget(location.path)
            return
        try:
            FileSystem.remove(*self._resolve(path))
            self._expects_absence = False
        except ABSENT as error:
            self._expects_absence = True
            if isinstance(error, MissingBucketError) or not self._ignores_missing_files:
                raise
            if wait(location.store.is_protected(location.path)):  # It is the bucket that is missing.
                raise

    # Directories

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        store, inner, _ = self._location(path)
        if store.is_flat and wait(store.is_protected(inner)):  # The path names a bucket.
            self._write_request({})  # This raises if access is read-only.
            if refused := [
                name for name, value in kwargs.items() if value and name not in ("exist_ok", "mode")
            ]:
                raise LackingError(f"modfs cannot honour the argument {refused[0]!r} for a new bucket")
            if not wait(store.is_dir(inner)):
                wait(store.mkdir(inner))
        elif store.is_flat:
            # On a flat store a directory appears with its first file, so nothing is written. The deque is
            # copied because another thread may append to it during the search.
            if (name := self._strip_protocol(path)) in self._reported_missing.copy():
                self._empty_directories.append(name)
        else:
            if create_parents:
                self._for_writing(path)
            wait(store.mkdir(inner))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        store, inner, _ = self._location(path)
        if store.is_flat and wait(store.is_protected(inner)):
            if not exist_ok:
                # makedirs never makes a bucket, so it has to raise if the bucket is missing.
                wait(store.stat(inner))
        elif not exist_ok:
            self.mkdir(path)
        elif not store.is_flat:
            wait(store.makedirs(inner))

    def rmdir(self, path: str) -> None:
        self._write_request({})  # This raises if access is read-only.
        with contextlib.suppress(ValueError):  # This ends the loop, once the name is no longer there.
            while True:
                self._empty_directories.remove(self._strip_protocol(path))
        store, inner, _ = self._location(path)
        try:
            wait(store.rmdir(inner))
        except FileNotFoundError:
            # On a flat store a directory disappears with its last file, so it may well be gone already. A
            # missing bucket is still an error.
            if not store.is_flat or wait(store.is_protected(inner)):
                raise


def _first(paths: Any) -> Any:
    return (next(iter(paths), None) if isinstance(paths, list | tuple | set) else paths) or "/"


def _local(locate: Locate, paths: Any, *, is_target: bool = False) -> Names:
    def name(path: Any) -> Name:
        text = path and stringify_path(path)
        return parse(locate, text and make_path_posix(text.removeprefix("file://")), is_target=is_target)

    return [name(path) for path in paths] if isinstance(paths, list | tuple | set) else name(paths)


def _pop_version(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: arguments.pop(name) for name in ("version_id", "generation") if name in arguments}
