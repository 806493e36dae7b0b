"""Reading and listing objects."""

from __future__ import annotations

import dataclasses
import errno
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from modfs.plugin import Download, Info, ListRequest, Page, ReadRequest
from modfs.plugin.http import (
    Request,
    Response,
    expecting,
)
from modfs_plugins._objects import (
    CONTENT_HEADERS,
    WRITE_ID,
    as_utf8,
    checksums,
    properties_in,
)
from modfs_plugins.gcs.api import Api, document, object_path, split_path

PROPERTIES = {
    "cache_control": "cacheControl",
    "content_disposition": "contentDisposition",
    "content_language": "contentLanguage",
    "custom_time": "customTime",
    "storage_class": "storageClass",
    "kms_key": "kmsKeyName",
}
_FIELDS = "name,size,generation,updated,contentType,contentEncoding,metadata,crc32c,md5Hash"
_LIST_FIELDS = f"nextPageToken,prefixes,items({_FIELDS},{','.join(PROPERTIES.values())})"
_BRIEF_FIELDS = "nextPageToken,prefixes,items(name,size,generation)"
_HASH = re.compile(r"(\w+)=([^,\s]*)")
_HEADERS = {**CONTENT_HEADERS, "storage_class": "x-goog-storage-class"}


def describe(resource: Mapping[str, Any], name: str = "") -> Info:
    """Converts an object resource to an Info. A malformed one raises KeyError or a similar error."""
    metadata, encoding = resource.get("metadata") or {}, resource.get("contentEncoding")
    properties = {name: resource[field] for name, field in PROPERTIES.items() if field in resource}
    # GCS reports a KMS key with its version, but a write must name the key alone, so the version is dropped.
    if "kms_key" in properties:
        properties["kms_key"] = properties["kms_key"].partition("/cryptoKeyVersions/")[0]
    return Info(
        name=name,
        size=int(resource.get("size", 0)),
        mtime=datetime.fromisoformat(resource["updated"]).timestamp() if "updated" in resource else None,
        version=str(resource["generation"]),
        content_type=resource.get("contentType"),
        content_encoding=None if encoding in (None, "", "identity") else encoding,
        metadata={key: value for key, value in metadata.items() if key != WRITE_ID} if metadata else {},
        checksums=checksums(crc32c=resource.get("crc32c"), md5=resource.get("md5Hash")),
        properties=properties,
        version_id=str(resource["generation"]),
        write_id=metadata.get(WRITE_ID),
    )


def _describe_briefly(resource: Mapping[str, Any], name: str) -> Info:
    return Info(name=name, size=int(resource.get("size", 0)), version=str(resource["generation"]))


def checked(resource: Mapping[str, Any]) -> Info:
    with expecting("object description"):
        return describe(resource)


def hashes(response: Response) -> dict[str, str]:
    found = dict(_HASH.findall(response.headers.get("x-goog-hash", "")))
    return checksums(crc32c=found.get("crc32c"), md5=found.get("md5"))


def _generation(version_id: str | None) -> int | None:
    if version_id is not None and not (version_id.isascii() and version_id.isdigit()):
        raise ValueError(f"a version_id on GCS is a generation, not {version_id!r}")
    return None if version_id is None else int(version_id)


def _from_headers(response: Response, size: int | None) -> Info:
    headers, encoding = response.headers, response.content_encoding
    if headers.get("x-goog-stored-content-encoding") == "gzip" and "content-encoding" not in headers:
        # GCS has decompressed the object, so no stated length can be trusted. The encoding "identity" tells
        # the core that this has happened.
        size, encoding = None, "identity"
    return Info(
        size=size,
        mtime=response.mtime,
        version=headers.get("x-goog-generation"),
        content_type=as_utf8(headers.get("content-type", "")) or None,
        content_encoding=encoding,
        checksums={} if encoding == "identity" else hashes(response),
        properties=properties_in(headers, _HEADERS),
        version_id=headers.get("x-goog-generation"),
    )


class Objects:
    def __init__(self, api: Api) -> None:
        self._api = api

    async def resource(self, path: str, version_id: str | None = None) -> dict[str, Any]:
        url = self._api.url("/storage/v1" + object_path(path), generation=_generation(version_id))
        return document(await self._api.send(Request("GET", url)))

    async def stat(self, path: str, version_id: str | None = None) -> Info:
        return checked(await self.resource(path, version_id))

    async def versions(self, path: str) -> list[Info]:
        bucket, name = split_path(path)
        found, token = [], None
        while True:
            # The endOffset sorts just after the name, so the listing leaves out longer names with this
            # prefix.
            query = {"prefix": name, "endOffset": name + "\x01", "versions": "true", "pageToken": token}
            page = document(
                await self._api.send(Request("GET", self._api.url(f"/storage/v1/b/{bucket}/o", **query)))
            )
            with expecting("list of versions"):
                found += [describe(item) for item in page.get("items", ()) if item["name"] == name]
            if not (token := page.get("nextPageToken")):
                return sorted(found, key=lambda info: int(info.version or 0), reverse=True)

    async def read(self, path: str, request: ReadRequest) -> Download:
        url = f"{self._api.endpoint}/download/storage/v1{object_path(path)}?alt=media"
        if request.version is not None:
            url += f"&ifGenerationMatch={int(request.version)}"
        if request.version_id is not None:
            url += f"&generation={_generation(request.version_id)}"
        # Unless we accept gzip, GCS decompresses an object that is stored gzipped, and ignores the range.
        download = await self._api.read(url, request, _from_headers, {"Accept-Encoding": "gzip"})
        if download.info.version is not None:
            return download
        # Some emulators send no generation with the body, so a stat supplies it. A read that named no version
        # is then repeated at that generation, which puts it between two stats. If both give the same
        # generation, the body belongs to that generation.
        info = await self.stat(path, request.version_id)
        if request.version is None:
            return await self.read(path, dataclasses.replace(request, version=info.version))
        if download.info.size != info.size and info.content_encoding == "gzip":
            inflated = dataclasses.replace(info, size=None, content_encoding="identity", checksums={})
            return Download(info=inflated, body=download.body, whole=True)
        return dataclasses.replace(download, info=info)

    async def list_level(self, directory: str, request: ListRequest) -> Page:
        return await self._list(directory, request, "/")

    async def list_all(self, directory: str, request: ListRequest) -> Page:
        return await self._list(directory, request, None)

    async def _list(self, directory: str, request: ListRequest, delimiter: str | None) -> Page:
        bucket, _, prefix = directory.partition("/")
        url = self._api.url(
            f"/storage/v1/b/{split_path(bucket)[0]}/o",
            prefix=prefix + request.prefix,
            delimiter=delimiter,
            maxResults=request.limit,
            pageToken=request.token,
            startOffset=prefix + request.start if request.start else None,
            fields=_BRIEF_FIELDS if request.names_only else _LIST_FIELDS,
        )
        try:
            page = document(await self._api.send(Request("GET", url)))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such bucket") from None
        cut = len(prefix)
        with expecting("listing"):
            # The items are filtered again, because emulators are lax about prefixes.
            items = (item for item in page.get("items", ()) if item["name"].startswith(prefix))
            entries = [
                (_describe_briefly if request.names_only else describe)(item, item["name"][cut:])
                for item in items
            ]
            folders = (name[cut:] for name in page.get("prefixes", ()) if name.startswith(prefix))
            entries += [Info(name=name, is_dir=True) for name in folders if name]
            entries.sort(key=lambda info: info.name)
            return Page(entries=entries, next_token=str(page.get("nextPageToken") or "") or None)
