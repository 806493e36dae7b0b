"""Reading and listing objects."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Awaitable, Mapping
from datetime import datetime
from typing import TypeVar
from urllib.parse import unquote_plus
from xml.etree.ElementTree import Element

from modfs.plugin import Download, Info, ListRequest, Page, ReadRequest
from modfs.plugin.http import (
    RefusedError,
    Request,
    Response,
    expecting,
    malformed,
)
from modfs_plugins._objects import (
    CONTENT_HEADERS,
    WRITE_ID,
    as_utf8,
    checksums,
)
from modfs_plugins.s3.api import CHECKSUM_MODE, Api, split_bucket, split_path, target

_Result = TypeVar("_Result")
META = "x-amz-meta-"
PROPERTIES = {
    **CONTENT_HEADERS,
    "storage_class": "x-amz-storage-class",
    "encryption": "x-amz-server-side-encryption",
    "kms_key": "x-amz-server-side-encryption-aws-kms-key-id",
    "acl": "x-amz-acl",
    "website_redirect": "x-amz-website-redirect-location",
}
_PROPERTY_IN = {header: name for name, header in PROPERTIES.items()}
_CHECKSUM_IN = {f"x-amz-checksum-{kind}": kind for kind in ("crc32c", "crc64nvme", "crc32", "sha256", "sha1")}
_WITH_CHECKSUMS = {CHECKSUM_MODE: "ENABLED"}
_HINT = "S3 also says so of a missing key to whoever lacks s3:ListBucket; see the option forbidden_is_missing"


def quoted(version: str) -> str:
    return f'"{version}"'


def describe(response: Response, size: int | None, known_checksums: Mapping[str, str] | None = None) -> Info:
    headers = response.headers
    etag, version_id = headers.get("etag", ""), headers.get("x-amz-version-id")
    metadata, stored, properties = {}, {}, {}
    for name, value in headers.items():
        if name in _PROPERTY_IN:
            properties[_PROPERTY_IN[name]] = as_utf8(value)
        elif name in _CHECKSUM_IN:
            stored[_CHECKSUM_IN[name]] = value
        elif name.startswith(META):
            metadata[name[len(META) :]] = as_utf8(value)
    write_id = metadata.pop(WRITE_ID, None)
    # The reply to a ranged read may carry the checksum of one part, and not of the whole object.
    is_whole = (
        headers.get("content-length") == str(size) and headers.get("x-amz-checksum-type") != "COMPOSITE"
    )
    is_multipart = "-" in etag and headers.get("x-amz-checksum-type") != "FULL_OBJECT"
    return Info(
        size=size,
        mtime=response.mtime,
        version=None if etag.startswith("W/") else etag.strip('"') or None,
        content_type=as_utf8(headers.get("content-type", "")) or None,
        content_encoding=response.content_encoding,
        metadata=metadata,
        checksums=checksums(**stored) if stored and is_whole and not is_multipart else known_checksums or {},
        properties=properties,
        version_id=version_id,
        write_id=write_id,
    )


def _listed(item: Element, name: str) -> Info:
    storage_class = item.findtext("StorageClass")
    return Info(
        name=name,
        size=int(item.findtext("Size", "")),
        mtime=datetime.fromisoformat(item.findtext("LastModified", "")).timestamp(),
        version=item.findtext("ETag", "").strip('"') or None,
        properties={"storage_class": storage_class} if storage_class and storage_class != "STANDARD" else {},
        version_id=item.findtext("VersionId"),
    )


_unquoted = functools.lru_cache(maxsize=64)(unquote_plus)


def _decoded(key: str) -> str:
    """Decodes a key from a listing.

    Decoding is slow, and neighbouring keys mostly differ only after their last escape. So the part up to that
    escape goes through a cache, and the rest needs only its "+" signs replaced.
    """
    end = key.rfind("%") + 3 if "%" in key else 0
    return _unquoted(key[:end]) + key[end:].replace("+", " ")


def _listed_briefly(item: Element, name: str) -> Info:
    return Info(
        name=name, size=int(item.findtext("Size", "")), version=item.findtext("ETag", "").strip('"') or None
    )


class Objects:
    def __init__(self, api: Api, forbidden_is_missing: bool) -> None:
        self._api, self._forbidden_is_missing = api, forbidden_is_missing
        # This is set once the store has sent a checksum with a range that covered a whole object.
        self._gets_show_checksums = False

    async def _explaining_403(self, method: str, get: Awaitable[_Result]) -> _Result:
        try:
            return await get
        except PermissionError as error:
            reason = error.strerror or ""
            is_unexplained = method == "HEAD" and self._api.has_been_accepted
            if "HTTP 403" not in reason or not (is_unexplained or "AccessDenied" in reason):
                raise
            if self._forbidden_is_missing:
                raise FileNotFoundError(errno.ENOENT, "No such file, or no permission (HTTP 403)") from error
            raise PermissionError(errno.EACCES, f"{reason}. {_HINT}") from None

    async def head(self, path: str, version_id: str | None = None) -> Response:
        url = target(path, {"versionId": version_id} if version_id else None)
        try:
            # If an object is encrypted with a KMS key, S3 shows its checksum only to callers who may decrypt
            # it. So a refused request is sent again without asking for checksums.
            with contextlib.suppress(PermissionError):
                return await self._api.send(Request("HEAD", url, _WITH_CHECKSUMS))
            return await self._explaining_403("HEAD", self._plain_head(url))
        except RefusedError as error:
            # A 400 may stand for an expired token, or for throttling.
            if error.status != 400:
                raise
        if reason := await self._reason_for_refusal(url):
            raise reason
        return await self._api.send(Request("HEAD", url))

    async def _plain_head(self, url: str) -> Response:
        try:
            return await self._api.send(Request("HEAD", url))
        except PermissionError:
            if self._api.has_been_accepted:
                raise
        error = await self._reason_for_refusal(url)
        raise error if isinstance(error, PermissionError) else PermissionError()

    async def _reason_for_refusal(self, url: str) -> OSError | None:
        """The reply to a HEAD has no body to say why it was refused. A GET's has, unless it succeeds."""
        request = Request("GET", url, {"Range": "bytes=0-0"})
        if (response := await self._api.exchange(request)).status < 300 or response.status == 416:
            return None
        return self._api.error(request, response)

    async def stat(self, path: str, version_id: str | None = None) -> Info:
        response = await self.head(path, version_id)
        return describe(response, response.length)

    async def read(self, path: str, request: ReadRequest) -> Download:
        headers = _WITH_CHECKSUMS if request.version is None else {"If-Match": quoted(request.version)}
        url = target(path, {"versionId": request.version_id} if request.version_id else None)
        download = await self._explaining_403("GET", self._api.read(url, request, describe, headers))
        if request.version is None and download.span == (0, download.info.size):
            if download.info.checksums:
                self._gets_show_checksums = True
            elif self._gets_show_checksums:
                return dataclasses.replace(download, is_described=True)
        return download

    async def versions(self, path: str) -> list[Info]:
        bucket, key = split_path(path)
        found, query = [], {"versions": "", "encoding-type": "url", "prefix": key}
        while True:
            root = await self._api.document(Request("GET", target(bucket, query)))
            decode = unquote_plus if root.findtext("EncodingType") == "url" else str
            with expecting("list of versions"):
                found += [
                    _listed(item, "")
                    for item in root.iterfind("Version")
                    if decode(item.findtext("Key", "")) == key
                ]
            if root.findtext("IsTruncated") != "true" or decode(root.findtext("NextKeyMarker", "")) != key:
                return found
            query |= {"key-marker": key, "version-id-marker": root.findtext("NextVersionIdMarker", "")}

    async def list_level(self, directory: str, request: ListRequest) -> Page:
        return await self._list(directory, request, "/")

    async def list_all(self, directory: str, request: ListRequest) -> Page:
        return await self._list(directory, request, None)

    async def _list(self, directory: str, request: ListRequest, delimiter: str | None) -> Page:
        bucket, prefix = split_bucket(directory)
        query = {
            "list-type": 2,
            "encoding-type": "url",
            "prefix": prefix + request.prefix,
            "delimiter": delimiter,
            "max-keys": request.limit,
            "continuation-token": request.token,
            "start-after": prefix + request.start if request.start else None,
        }
        try:
            root = await self._api.document(Request("GET", target(bucket, query)))
        except RefusedError as error:
            # Storj cannot filter encrypted names. The prefix is only a hint, since the core filters too.
            if error.status != 501 or not request.prefix:
                raise
            return await self._list(directory, dataclasses.replace(request, prefix=""), delimiter)
        if root.tag != "ListBucketResult":
            raise malformed("something other than a listing")
        is_encoded = root.findtext("EncodingType") == "url"

        def relative(key: str | None) -> str:
            name = _decoded(key) if is_encoded and key else key
            if not name or not name.startswith(prefix):
                raise ValueError(name)
            return name[len(prefix) :]

        with expecting("listing"):
            info = _listed_briefly if request.names_only else _listed
            entries = [info(item, relative(item.findtext("Key"))) for item in root.findall("Contents")]
            folders = (relative(item.findtext("Prefix")) for item in root.findall("CommonPrefixes"))
            entries += [Info(name=name, is_dir=bool(name)) for name in folders]
        token = root.findtext("NextContinuationToken")
        if root.findtext("IsTruncated") != "true":
            token = None
        elif not token:
            raise malformed("a truncated listing with no token to go on with")
        entries.sort(key=lambda info: info.name)
        return Page(entries=entries, next_token=token)
