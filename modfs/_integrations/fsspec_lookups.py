"""The part of the fsspec adapter that turns paths into URLs, fetches metadata and lists directories.

A path is a whole URL, an absolute local path, or of the form ``gs/bucket/key``. The last form is what remains
when fsspec strips the protocol from ``modfs://gs/bucket/key``. A stand-in serves one scheme, so its paths
leave the scheme out. Results spell each name in the form that the caller used, as pyarrow requires.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import hashlib
import io
import os
import re
import sys
from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from fsspec.asyn import AsyncFileSystem
from fsspec.utils import stringify_path

from modfs._api.default import default
from modfs._api.filesystem import FileSystem
from modfs._bulk.glob import as_pattern, has_magic, matches
from modfs._bulk.tree import is_directory
from modfs._integrations import storage_options
from modfs._integrations.fsspec_listings import Listings
from modfs._model import urls
from modfs._model.errors import ABSENT, os_error
from modfs._model.info import DIRECTORY, Info
from modfs._model.ops import CONTENT_HEADERS, WriteRequest
from modfs._model.tuning import TUNING
from modfs._model.urls import LOCAL_SCHEME
from modfs._runtime import mapping, pool
from modfs._store.store import Location

_WEB = re.compile(r"https?(://|/)")
_VERSION_MARKS = {"s3": "?versionId=", "gs": "#"}


def details_of(name: str, info: Info, url: str) -> dict[str, Any]:
    """Returns fsspec's info dict, plus the keys of s3fs, gcsfs or adlfs whose values are known."""
    kind, size = ("directory", 0) if info.is_dir else ("file", info.size)
    details = {"name": name, "size": size, "type": kind, "mtime": info.mtime, "version": info.version}
    if info.is_dir or not url.startswith(("s3:", "gs:", "az:", "abfs:", "abfss:")):
        return details
    time = info.mtime and datetime.fromtimestamp(info.mtime, UTC)
    stored = info.properties.get("storage_class", "STANDARD")
    if url.startswith("s3:"):
        more: dict[str, Any] = {
            "Key": name,
            "Size": size,
            "ETag": f'"{info.version}"',
            "LastModified": time,
            "StorageClass": stored,
        }
        more |= {"ContentType": info.content_type, "VersionId": info.version_id, "Metadata": info.metadata}
    elif not url.startswith("gs:"):
        more = {"etag": f'"{info.version}"', "last_modified": time, "metadata": info.metadata}
        # Azure's SDK is not loaded if another plugin serves these URLs.
        if "azure.storage.blob" in sys.modules:
            more["content_settings"] = _content_settings(info)
    else:
        more = {"generation": info.version, "updated": time and time.isoformat(), "storageClass": stored}
        more |= {
            "contentType": info.content_type,
            "contentEncoding": info.content_encoding,
            "metadata": info.metadata,
        }
        for key, digest in (("crc32c", info.checksums.get("crc32c")), ("md5Hash", info.checksums.get("md5"))):
            more[key] = digest and base64.b64encode(bytes.fromhex(digest)).decode()
    return details | {key: value for key, value in more.items() if value is not None}


def _content_settings(info: Info) -> Any:
    from azure.storage.blob import ContentSettings

    headers: dict[str, Any] = {name: info.properties.get(name) for name in CONTENT_HEADERS}
    md5 = bytearray.fromhex(info.checksums["md5"]) if "md5" in info.checksums else None
    return ContentSettings(info.content_type, info.content_encoding, content_md5=md5, **headers)


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, ABSENT):
        raise error


class Lookups(AsyncFileSystem):  # type: ignore[misc]
    protocol: Any = "modfs"
    _scheme = ""  # A stand-in sets this to its scheme, which its paths leave out.
    _mimic = False
    _slashed_path: str | None = None
    _filesystem: FileSystem | None
    _options: dict[str, Any]
    _listings: Listings
    _configured: dict[tuple[FileSystem, str], FileSystem]
    # On a flat store mkdir writes nothing, but DuckDB finds a directory missing, makes it, and then lists it.
    # So isdir records each name for which it returns False. If mkdir is then called for such a name, ls
    # reports it as an empty directory.
    _reported_missing: deque[str]
    _empty_directories: deque[str]

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        if type(path) is not str:
            path = getattr(path, "_modfs_url", None) or stringify_path(path)
        for protocol in [cls.protocol] if isinstance(cls.protocol, str) else cls.protocol:
            path = path.removeprefix(f"{protocol}://")
        if cls._mimic and cls._scheme in (*_VERSION_MARKS, "az"):
            path = path.lstrip("/")
        is_web_address = cls._scheme in ("http", "https") or (not cls._scheme and _WEB.match(path))
        return path if is_web_address or path.endswith("://") else path.rstrip("/") or path[:1]

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, Any]:
        """fsspec calls this with a URL as the user wrote it, and passes the result to the constructor."""
        if cls._scheme == "s3" and _VERSION_MARKS["s3"] in path:
            return {"version_aware": True}
        if cls._scheme in ("http", "https") and path.endswith("/"):
            # fsspec's caches strip a trailing slash before the adapter sees the path. That slash matters to
            # a web server, so the original path is kept for _resolve to restore.
            return {"slashed_path": cls._strip_protocol(path)}
        return {}

    @classmethod
    def _as_written(cls, path: Any) -> str:
        """Works like ``_strip_protocol``, but keeps a trailing slash, which tells a directory from a file."""
        name: str = cls._strip_protocol(path)
        written = path if type(path) is str else getattr(path, "_modfs_url", "")
        return urls.as_directory(name) if written.endswith("/") else name

    def _resolve(self, path: Any) -> tuple[FileSystem, str]:
        url = self._as_written(path)
        if self._scheme:
            if self._slashed_path and path == self._slashed_path.rstrip("/"):
                url = self._slashed_path
            url = urls.absolute(url) if self._scheme == LOCAL_SCHEME else url
            # fsspec's file system for http:// also takes https:// URLs, and the other way round.
            if self._scheme not in ("http", "https") or not url.startswith(("http://", "https://")):
                url = f"{self._scheme}://{url}"
        elif not url.startswith("/") and not url.partition("/")[0].endswith(":"):
            scheme, _, rest = url.partition("/")
            url = f"{scheme}:///{rest}" if scheme == LOCAL_SCHEME else f"{scheme}://{rest}"
        base = self._filesystem or default()
        if not self._options:
            return base, url
        if (key := (base, urls.split(url)[0] or LOCAL_SCHEME)) not in self._configured:
            self._configured[key] = storage_options.configured(*key, self._options)
        return self._configured[key], url

    def _lane(self, paths: Any) -> pool.Lane:
        """Returns the pool's lane for a path, or for the first of several. It never blocks."""
        path = next(iter(paths), "") if isinstance(paths, list | tuple | dict) else paths
        if not isinstance(path, str) or "://" in (path := path.removeprefix("modfs://")):
            return pool.lane_of(path)
        return pool.lane_of(f"{self._scheme}://{path}" if self._scheme else path.replace("/", "://", 1))

    def _resolve_version(self, path: Any, arguments: Mapping[str, Any]) -> tuple[FileSystem, str, str | None]:
        filesystem, url = self._resolve(path)
        version_id = storage_options.version_in(arguments)
        # A scheme with no version mark gets NUL as its mark, which is assumed never to occur in a URL.
        if self._options.get("version_aware") and (mark := _VERSION_MARKS.get(url[:2], "\0")) in url:
            start, _, end = url.rpartition(mark)
            if mark != "#" or end.isdigit():
                url, version_id = start, version_id or end
        return filesystem, url, version_id

    def _location(self, path: Any) -> Location:
        filesystem, url = self._resolve(path)
        return filesystem._engine.locate(url)

    def _write_request(self, arguments: Mapping[str, Any], *, exclusive: bool = False) -> WriteRequest:
        return storage_options.write_request(self._options, arguments, exclusive=exclusive)

    # Metadata

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        """Describes a path, from a cached listing if it can. ``size`` and ``modified`` call this too."""
        filesystem, url, version_id = self._resolve_version(path, kwargs)
        location = filesystem._engine.locate(url, may_be_root=True).at_version(version_id)
        is_refresh = bool(kwargs.get("refresh") or (self._options.get("version_aware") and url[:3] == "s3:"))
        try:
            info = (not is_refresh and self._listings.get(location)) or location.stat(fresh=is_refresh)
        except NotADirectoryError:
            raise os_error(errno.ENOENT, url) from None
        return details_of(self._strip_protocol(path), info, url)

    def ukey(self, path: str) -> str:
        """Identifies a file's content. fsspec's caches rely on it, so it never comes from a listing."""
        filesystem, url, version_id = self._resolve_version(path, {})
        info = filesystem._engine.locate(url, may_be_root=True).at_version(version_id).stat(fresh=True)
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

    def isfile(self, path: str) -> bool:
        filesystem, url, version_id = self._resolve_version(path, {})
        if version_id:
            return self.exists(path)
        return self._listings.get(filesystem._engine.locate(url)) is not None or filesystem.isfile(url)

    def isdir(self, path: str) -> bool:
        if not (is_dir := FileSystem.isdir(*self._resolve(path))):
            self._reported_missing.append(self._strip_protocol(path))
        return is_dir

    def modified(self, path: str) -> datetime:
        if (mtime := self.info(path)["mtime"]) is None:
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
        return [details_of(self._strip_protocol(path), info, url) for info in filesystem.versions(url)]

    def sign(self, path: str, expiration: int = 100, method: str = "GET", **kwargs: Any) -> str:
        named = kwargs.pop("client_method", method)
        method = {"get_object": "GET", "put_object": "PUT"}.get(named, named)
        filesystem, url, version_id = self._resolve_version(path, {})
        if kwargs or version_id:
            raise ValueError(f"modfs cannot honour {next(iter(kwargs), 'a version')!r} in a signed URL")
        return filesystem.signed_url(url, method, expiration)

    def url(self, path: str, expires: int = 3600, **kwargs: Any) -> str:
        """Offers ``sign`` under the name that s3fs and adlfs use."""
        return self.sign(path, expires, **kwargs)

    def invalidate_cache(self, path: str | None = None) -> None:
        self._listings.clear()
        if path:
            FileSystem.invalidate(*self._resolve(path))
        else:
            for filesystem in {self._filesystem or default(), *self._configured.values()}:
                filesystem.invalidate()

    # Listing

    def ls(self, path: str, detail: bool | None = None, **kwargs: Any) -> list[Any]:
        if kwargs.get("versions"):
            raise ValueError("ls lists no old versions; use object_version_info on a file")
        base = urls.as_directory(self._strip_protocol(path))
        filesystem, url = self._resolve(path)
        try:
            with self._listings.recording(filesystem._engine.locate(url, may_be_root=True)):
                entries = [
                    details_of(base + info.name, info, url) for info in filesystem.scandir(url) if info.name
                ]
        except NotADirectoryError:
            entries = [self.info(self._strip_protocol(path), refresh=True)]
        except FileNotFoundError:
            if self._strip_protocol(path) not in self._empty_directories.copy():
                raise
            entries = []
        if detail and self._options.get("version_aware") and url.startswith("s3:"):
            entries = list(
                mapping.in_order(self._with_version, entries, TUNING.files_at_once, lane=self._lane(path))
            )
        entries.sort(key=lambda entry: entry["name"])
        if detail is None:
            # fsspec returns details by default, whereas the libraries that are mimicked return names.
            detail = not self._mimic
        return entries if detail else [entry["name"] for entry in entries]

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
                entries = list(
                    location.store.names.down_to(location.path, maxdepth, prefix, names_only=names_only)
                )
            for name, info in entries:
                if not info.is_dir:
                    found[base + name] = info
                while withdirs and (name := name.rpartition("/")[0]) and base + name not in found:
                    found[base + name] = DIRECTORY
            if withdirs and not prefix:
                found[path] = DIRECTORY
        except (NotADirectoryError, io.UnsupportedOperation):
            found = {path: filesystem.stat(url)} if filesystem.isfile(url) else {}
        except FileNotFoundError:
            # If the directory exists, something inside it went missing, and the listing is incomplete.
            if location.store.names.is_dir(location.path):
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
        return (
            {name: details_of(name, found[name], url) for name in sorted(found)} if detail else sorted(found)
        )

    def du(
        self,
        path: str,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> Any:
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

    def _matches(
        self, path: Any, maxdepth: int | None, wants_details: bool, enters_directories: bool = False
    ) -> dict[str, Info]:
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
        names_only, also_directories = not (wants_details or self._listings.is_on), set[str]()
        with self._listings.recording(location):
            found = matches(locate, location, names_only=names_only, also_directories=also_directories)
        for match in also_directories:
            if enters_directories and is_directory(locate(match), found[match]):
                found[match] = DIRECTORY
        # A file "a" and a directory "a/" get the same name. In reverse order the file comes last and wins.
        named = {
            self._strip_protocol(spelling + match[cut:]): found[match]
            for match in sorted(found, reverse=True)
        }
        deepest = (
            None
            if maxdepth is None or "**" not in pattern
            else pattern.partition("**")[0].count("/") + maxdepth
        )
        return {name: named[name] for name in sorted(named) if deepest is None or name.count("/") < deepest}

    def glob(self, path: str, maxdepth: int | None = None, **kwargs: Any) -> Any:
        found = self._matches(path, maxdepth, wants_details=bool(kwargs.get("detail")))
        url = self._resolve(path)[1]
        return (
            {name: details_of(name, info, url) for name, info in found.items()}
            if kwargs.get("detail")
            else list(found)
        )

    def _as_pattern(self, path: str) -> str | None:
        """Returns the glob pattern that a path stands for, or None if the path is to be taken literally.

        Real names may contain wildcard characters. So a path that exists is literal, and so is a leading
        part that names an existing directory.
        """
        if not has_magic(path) or self._resolve_version(path, {})[2] or self.exists(path):
            return None
        return as_pattern(path, self.isdir)

    def _is_pattern(self, path: Any) -> bool:
        return self._as_pattern(self._strip_protocol(path)) is not None

    def _expand(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        *,
        enters_directories: bool = False,
    ) -> dict[str, Info | None]:
        """Returns the sorted names, each with its Info if a listing gave one.

        ``enters_directories`` means that the caller will itself recurse into the directories that are
        returned.
        """
        found: dict[str, Info | None] = {}
        for written in path if isinstance(path, list | tuple | set) else [path]:
            given = self._strip_protocol(written)
            if (pattern := self._as_pattern(given)) is None:
                found.update(self._below(given, maxdepth, True) if recursive else {given: None})
                if not recursive and self._as_written(written) != given and self.isdir(written):
                    found[given] = DIRECTORY
                continue
            matched = self._matches(pattern, maxdepth, True, recursive or enters_directories)
            found.update(matched)
            for name, info in matched.items():
                if recursive and info.is_dir and maxdepth != 1:
                    found.update(self._below(name, maxdepth and maxdepth - 1, True))
        if not found:
            raise os_error(errno.ENOENT, str(path))
        return dict(sorted(found.items()))

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        return list(self._expand(path, recursive, maxdepth))
