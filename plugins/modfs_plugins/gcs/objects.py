"""Reading and listing objects."""

from __future__ import annotations

import dataclasses
import errno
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
    WRITE_ID,
)
from modfs_plugins.gcs.api import Api, document, object_path, split_path

_LIST_FIELDS = (
    "nextPageToken,prefixes,items(name,size,generation,updated,contentType,contentEncoding,metadata)"
)


def describe(resource: Mapping[str, Any], name: str = "") -> Info:
    """Raises KeyError and the like for a broken resource."""
    metadata, encoding = resource.get("metadata") or {}, resource.get("contentEncoding")
    return Info(
        name=name,
        size=int(resource["size"]),
        mtime=datetime.fromisoformat(resource["updated"]).timestamp() if "updated" in resource else None,
        version=str(resource["generation"]),
        content_type=resource.get("contentType"),
        content_encoding=None if encoding in (None, "", "identity") else encoding,
        metadata={key: value for key, value in metadata.items() if key != WRITE_ID} if metadata else {},
    )


def checked(resource: Mapping[str, Any]) -> Info:
    with expecting("object description"):
        return describe(resource)


def _from_headers(response: Response, size: int | None) -> Info:
    headers, encoding = response.headers, response.content_encoding
    if headers.get("x-goog-stored-content-encoding") == "gzip" and "content-encoding" not in headers:
        # Inflated on the way. No stated length can be trusted, and "identity" tells the core.
        size, encoding = None, "identity"
    return Info(
        size=size,
        mtime=response.mtime,
        version=headers.get("x-goog-generation"),
        content_type=headers.get("content-type"),
        content_encoding=encoding,
    )


class Objects:
    def __init__(self, api: Api) -> None:
        self._api = api

    def resource(self, path: str) -> dict[str, Any]:
        return document(self._api.send(Request("GET", self._api.url("/storage/v1" + object_path(path)))))

    def stat(self, path: str) -> Info:
        return checked(self.resource(path))

    def read(self, path: str, request: ReadRequest) -> Download:
        url = f"{self._api.endpoint}/download/storage/v1{object_path(path)}?alt=media"
        if request.version is not None:
            url += f"&ifGenerationMatch={int(request.version)}"
        # Without "gzip", GCS inflates an object that is stored so, and ignores the range.
        download = self._api.read(url, request, _from_headers, {"Accept-Encoding": "gzip"})
        if download.info.version is not None:
            return download
        # Some emulators name no generation. If it is the same before and after, it is the body's.
        info = self.stat(path)
        if request.version is None:
            return self.read(path, dataclasses.replace(request, version=info.version))
        if download.info.size != info.size and info.content_encoding == "gzip":
            inflated = dataclasses.replace(info, size=None, content_encoding="identity")
            return Download(info=inflated, body=download.body, whole=True)
        return dataclasses.replace(download, info=info)

    def list_level(self, directory: str, request: ListRequest) -> Page:
        return self._list(directory, request, "/")

    def list_all(self, directory: str, request: ListRequest) -> Page:
        return self._list(directory, request, None)

    def _list(self, directory: str, request: ListRequest, delimiter: str | None) -> Page:
        bucket, _, prefix = directory.partition("/")
        url = self._api.url(
            f"/storage/v1/b/{split_path(bucket)[0]}/o",
            prefix=prefix + request.prefix,
            delimiter=delimiter,
            maxResults=request.limit,
            pageToken=request.token,
            fields=_LIST_FIELDS,
        )
        try:
            page = document(self._api.send(Request("GET", url)))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such bucket") from None
        cut = len(prefix)
        with expecting("listing"):
            # Filtered again, because emulators are lax about prefixes.
            items = (item for item in page.get("items", ()) if item["name"].startswith(prefix))
            entries = [describe(item, item["name"][cut:]) for item in items]
            folders = (name[cut:] for name in page.get("prefixes", ()) if name.startswith(prefix))
            entries += [Info(name=name, is_dir=True) for name in folders if name]
            entries.sort(key=lambda info: info.name)
            return Page(entries=entries, next_token=str(page.get("nextPageToken") or "") or None)
