"""The fsspec adapter's methods that describe, list and find files."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import operator
import os
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime
from typing import Any

from modfs._api.crossing import on_worker
from modfs._api.default import default
from modfs._api.filesystem import FileSystem
from modfs._bulk.glob import has_magic, matches
from modfs._files.closing import calling_module
from modfs._integrations.fsspec_base import ARROW, Adapter, raise_first
from modfs._integrations.fsspec_details import details_of
from modfs._integrations.storage_options import LackingError
from modfs._model import urls
from modfs._model.errors import ABSENT, MissingBucketError, os_error
from modfs._model.info import DIRECTORY, SOME_FILE, Info
from modfs._plan.names import pattern_in
from modfs._runtime.tasks import flatten, wait
from modfs._store.store import Location


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, ABSENT):
        raise error


class Lookups(Adapter):
    #: With this, ``isdir`` does not ask whether a file has a folder's name too.
    _is_folder_enough = False

    # Metadata

    def _details(self, name: str, info: Info, url: str) -> dict[str, Any]:
        return details_of(name, info, url)

    def _info_of(self, path: str, arguments: Mapping[str, Any]) -> tuple[Location, Info, bool]:
        """Describes a path, from a cached listing if it can, and says whether the store was asked."""
        filesystem, url, version_id = self._resolve_version(path, arguments)
        location = filesystem._engine.locate(url, may_be_root=True).at_version(version_id)
        is_refresh = bool(
            arguments.get("refresh") or (self._options.get("version_aware") and url[:3] == "s3:")
        )
        try:
            listed = None if is_refresh else self._listings.get(location)
            return location, listed or wait(location.stat(fresh=is_refresh)), listed is None
        except NotADirectoryError:
            raise os_error(errno.ENOENT, url) from None

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        """``size`` calls this too. The size that it gives is never outdated in silence."""
        location, info, is_fresh = self._info_of(path, kwargs)
        self._listings.note_given_size(location, info.size, is_fresh=is_fresh)
        if readers := self._readers.get(location):
            readers.note_given_size(info.size)
        return self._details(self._strip_protocol(path), info, location.url)

    def ukey(self, path: str) -> str:
        """Identifies a file's content. fsspec's caches rely on it, so it never comes from a listing."""
        filesystem, url, version_id = self._resolve_version(path, {})
        info = wait(filesystem._engine.locate(url, may_be_root=True).at_version(version_id).stat(fresh=True))
        return hashlib.sha256(repr((url, info.size, info.version or info.mtime)).encode()).hexdigest()

    def checksum(self, path: str, refresh: bool = False) -> int:
        return int(self.ukey(path)[:32], 16)

    def exists(self, path: str, **kwargs: Any) -> bool:
        filesystem, url, version_id = self._resolve_version(path, kwargs)
        if version_id is None and not kwargs.get("refresh"):
            return filesystem.exists(url)
        try:
            self.info(path, **{**kwargs, "refresh": True})
        except FileNotFoundError:
            return False
        return True

    async def _exists(self, path: str, **kwargs: Any) -> bool:
        if kwargs or self._options.get("version_aware"):
            return await on_worker(self._gate(path), self.exists, path, **kwargs)
        filesystem, url = self._resolve(path)
        return await filesystem.aio.exists(url)

    def _is_listed_file(self, filesystem: FileSystem, url: str) -> bool:
        return self._listings.get(filesystem._engine.locate(url, may_be_root=True)) is not None

    def isfile(self, path: str) -> bool:
        filesystem, url, version_id = self._resolve_version(path, {})
        if version_id:
            return self.exists(path)
        return self._is_listed_file(filesystem, url) or filesystem.isfile(url)

    def isdir(self, path: str) -> bool:
        filesystem, url = self._resolve(path)
        # ``fsspec.open_files`` asks this of each match of a pattern, one after another.
        if not url.endswith("/") and self._is_listed_file(filesystem, url):
            return False
        if not (is_dir := filesystem.isdir(urls.as_directory(url) if self._is_folder_enough else url)):
            self._reported_missing.append(self._strip_protocol(path))
        return is_dir

    def modified(self, path: str, **kwargs: Any) -> datetime:
        if (mtime := self._info_of(path, kwargs)[1].mtime) is None:
            raise NotImplementedError("this store gives no time for it")
        return datetime.fromtimestamp(mtime, UTC)

    def created(self, path: str) -> datetime:
        """Returns a local file's ctime, or the mtime of an object, since each write creates it anew."""
        if self._location(path).store.is_native:
            return datetime.fromtimestamp(os.stat(self._location(path).path).st_ctime, UTC)
        return self.modified(path)

    def split_path(self, path: str) -> tuple[str, str, str | None]:
        """Returns the bucket, the key and the id of the version, as s3fs, gcsfs and adlfs do."""
        _, url, version_id = self._resolve_version(path, {})
        inner = urls.split(url)[1]
        bucket = urls.bucket_of(inner)
        return bucket, inner[len(bucket) + 1 :], version_id

    def object_version_info(self, path: str) -> list[dict[str, Any]]:
        filesystem, url = self._resolve(path)
        return [self._details(self._strip_protocol(path), info, url) for info in filesystem.versions(url)]

    def sign(self, path: str, expiration: int = 100, method: str = "GET", **kwargs: Any) -> str:
        named = kwargs.pop("client_method", method)
        method = {"get_object": "GET", "put_object": "PUT"}.get(named, named)
        filesystem, url, version_id = self._resolve_version(path, {})
        if kwargs or version_id:
            raise LackingError(f"modfs cannot honour {next(iter(kwargs), 'a version')!r} in a signed URL")
        return filesystem.signed_url(url, method, expiration)

    def url(self, path: str, expires: int = 3600, **kwargs: Any) -> str:
        """Offers ``sign`` under the name that s3fs and adlfs use."""
        return self.sign(path, expires, **kwargs)

    def invalidate_cache(self, path: str | None = None) -> None:
        self._listings.clear()
        if path:
            FileSystem.invalidate(*self._resolve(path))
        else:
            for filesystem in {
                self._filesystem or default(),
                *(made for _, made in self._configured.values()),
            }:
                filesystem.invalidate()

    # Listing

    def ls(self, path: str, detail: bool | None = None, **kwargs: Any) -> list[Any]:
        if kwargs.get("versions"):
            raise LackingError("ls lists no old versions; use object_version_info on a file")
        base = urls.as_directory(self._strip_protocol(path))
        filesystem, url = self._resolve(path)
        if detail is None:
            # fsspec returns details by default, whereas the libraries that are mimicked return names.
            detail = not self._mimic
        try:
            with self._listings.recording(filesystem._engine.locate(url, may_be_root=True)):
                entries: list[Any] = [
                    self._details(base + info.name, info, url) if detail else base + info.name
                    for info in filesystem.scandir(url)
                    if info.name
                ]
        except NotADirectoryError:
            entry = self.info(self._strip_protocol(path), refresh=True)
            entries = [entry if detail else entry["name"]]
        except FileNotFoundError:
            if self._strip_protocol(path) not in self._empty_directories.copy():
                raise
            entries = []
        if detail and self._options.get("version_aware") and url.startswith("s3:"):
            entries = self._each_on_a_worker(self._with_version, entries)
            raise_first(entries)
        return sorted(entries, key=operator.itemgetter("name") if detail else None)

    def _with_version(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Fetches a file's entry again, because S3's plain listing omits the id of the version."""
        with contextlib.suppress(FileNotFoundError):
            return self.info(entry["name"], refresh=True) if entry["type"] == "file" else entry
        return entry

    def _below(
        self, path: str, maxdepth: int | None, withdirs: bool, prefix: str = "", names_only: bool = False
    ) -> dict[str, Info]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        filesystem, url = self._resolve(path)
        location = filesystem._engine.locate(url)
        base = urls.as_directory(path)
        found: dict[str, Info] = {}
        try:
            with contextlib.nullcontext() if names_only else self._listings.recording(location):
                entries = location.store.down_to(location.path, maxdepth, prefix, names_only=names_only)
                for name, info in flatten(entries):
                    if not info.is_dir:
                        found[base + name] = SOME_FILE if names_only else info
                    while withdirs and (name := name.rpartition("/")[0]) and base + name not in found:
                        found[base + name] = DIRECTORY
            # s3fs and gcsfs leave the bucket out, so that to delete all that is found does not remove it.
            if (
                withdirs
                and not prefix
                and not (location.store.is_flat and wait(location.store.is_protected(location.path)))
            ):
                found[path] = DIRECTORY
        except (NotADirectoryError, io.UnsupportedOperation):
            found = {path: filesystem.stat(url)} if filesystem.isfile(url) else {}
        except FileNotFoundError as error:
            store, inner, _ = location
            if isinstance(why := wait(store.explain_absence(inner, error)), MissingBucketError):
                raise why from None
            # If the directory exists, something inside it went missing, and the listing is incomplete.
            if isinstance(why, IsADirectoryError) or (not store.is_flat and wait(store.is_dir(inner))):
                raise
        return found

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        **kwargs: Any,
    ) -> Any:
        found = self._below(
            self._strip_protocol(path), maxdepth, bool(withdirs), prefix, names_only=not detail
        )
        url = self._resolve(path)[1]
        if calling_module() == ARROW:
            self._listings.arrow_folders.append(self._location(path).as_directory().url)
        return (
            {name: self._details(name, found[name], url) for name in sorted(found)}
            if detail
            else sorted(found)
        )

    def du(
        self,
        path: str,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> Any:
        if total and maxdepth is None and (location := self._location(path)).store.is_flat:
            with contextlib.suppress(*ABSENT):  # A total needs no names, which would take most of the memory.
                entries = flatten(location.store.descendants(location.path))
                return sum(info.size or 0 for _, info in entries)
        found = self._below(self._strip_protocol(path), maxdepth, withdirs)
        sizes = {name: 0 if info.is_dir else info.size or 0 for name, info in sorted(found.items())}
        return sum(sizes.values()) if total else sizes

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        **kwargs: Any,
    ) -> Any:
        """By default, skips only missing directories. fsspec would silently skip any that it cannot list."""
        return super().walk(
            path, maxdepth, topdown, _raise_unless_absent if on_error == "omit" else on_error, **kwargs
        )

    def _matches(self, path: Any, maxdepth: int | None, wants_details: bool) -> dict[str, Info]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        pattern = self._strip_protocol(path)
        filesystem, url = self._resolve(pattern)
        # The URL and the pattern end alike and differ only in how they start. Each match is a URL, so its
        # start is replaced with the pattern's, to spell it as the caller did.
        shared = len(os.path.commonprefix([url[::-1], pattern[::-1]]))  # noqa: RUF071
        cut = len(url) - shared
        spelling = pattern[: len(pattern) - shared]
        locate = filesystem._engine.locate
        location = locate(url + "/" if str(path).endswith("/") else url)
        names_only = not (wants_details or self._listings.is_on)
        with self._listings.recording(location):
            found = matches(locate, location, names_only=names_only, keeps_infos=wants_details)
        # A file "a" and a directory "a/" get the same name, and the file wins.
        named: dict[str, Info] = {}
        while found:
            match, info = found.popitem()
            if (name := self._strip_protocol(spelling + match[cut:])) not in named or not info.is_dir:
                named[name] = info
        deepest = (
            None
            if maxdepth is None or "**" not in pattern
            else pattern.partition("**")[0].count("/") + maxdepth
        )
        return (
            named if deepest is None else {name: named[name] for name in named if name.count("/") < deepest}
        )

    def glob(self, path: str, maxdepth: int | None = None, **kwargs: Any) -> Any:
        found = self._matches(path, maxdepth, wants_details=bool(kwargs.get("detail")))
        url = self._resolve(path)[1]
        return (
            {name: self._details(name, found[name], url) for name in sorted(found)}
            if kwargs.get("detail")
            else sorted(found)
        )

    def _expand(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None
    ) -> dict[str, Info | None]:
        """Returns the sorted names, each with its Info if a listing gave one."""
        found: dict[str, Info | None] = {}
        for written in path if isinstance(path, list | tuple | set) else [path]:
            given = self._strip_protocol(written)
            if not has_magic(given) or (pattern := pattern_in(name := self._name(given))) is None:
                found.update(self._below(given, maxdepth, True) if recursive else {given: None})
                continue
            # The pattern differs from the path only in escapes, which lie after the start that they share.
            shared = len(os.path.commonprefix([given[::-1], name.location.path[::-1]]))  # noqa: RUF071
            spelled = given[: len(given) - shared] + pattern.path[len(name.location.path) - shared :]
            found.update(matched := self._matches(spelled, maxdepth, wants_details=True))
            for match, info in matched.items():
                if recursive and info.is_dir and maxdepth != 1:
                    found.update(self._below(match, maxdepth and maxdepth - 1, True))
        if not found:
            raise os_error(errno.ENOENT, str(path))
        return dict(sorted(found.items()))

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        return list(self._expand(path, recursive, maxdepth))

    async def _walk(self, path: str, maxdepth: int | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        steps = self.walk(path, maxdepth, **kwargs)
        while step := await on_worker(self._gate(path), next, steps, None):
            yield step
