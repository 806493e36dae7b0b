"""Reading and listing objects."""

from __future__ import annotations

import dataclasses
import errno
import functools
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from modfs.plugin import Download, Info, ListRequest, Page, Pending, ReadRequest
from modfs_plugins._web import replies
from modfs_plugins._web.parts import WRITE_ID
from modfs_plugins._web.response import Response
from modfs_plugins.gcs.api import Api, document, object_path, split_path

_LIST_FIELDS = (
    "nextPageToken,prefixes,items(name,size,generation,updated,contentType,contentEncoding,metadata)"
)


def describe(resource: Mapping[str, Any], name: str = "") -> Info:
    """Raises KeyError and the like for a broken resource."""
    metadata = resource.get("metadata") or {}
    return Info(
        name=name,
        size=int(resource["size"]),
        mtime=datetime.fromisoformat(resource["updated"]).timestamp() if "updated" in resource else None,
        version=str(resource["generation"]),
        content_type=resource.get("contentType"),
        content_encoding=replies.content_encoding(resource.get("contentEncoding")),
        metadata={key: value for key, value in metadata.items() if key != WRITE_ID} if metadata else {},
    )


def checked(resource: Mapping[str, Any]) -> Info:
    with replies.expecting("object description"):
        return describe(resource)


def _from_headers(response: Response, size: int | None) -> Info:
    headers = response.headers
    return Info(
        size=size,
        mtime=replies.http_time(headers.get("last-modified")),
        version=headers["x-goog-generation"],
        content_type=headers.get("content-type"),
        content_encoding=replies.content_encoding(headers.get("content-encoding")),
    )


class Objects:
    def __init__(self, api: Api) -> None:
        self._api, self._is_lax = api, False

    def resource(self, path: str) -> dict[str, Any]:
        return document(self._api.send("GET", self._api.url("/storage/v1" + object_path(path))))

    def stat(self, path: str) -> Info:
        return checked(self.resource(path))

    def _media(self, path: str, request: ReadRequest) -> tuple[str, dict[str, str]]:
        url = f"{self._api.endpoint}/download/storage/v1{object_path(path)}?alt=media"
        if request.version is not None:
            url += f"&ifGenerationMatch={int(request.version)}"
        # Without "gzip", GCS inflates an object that is stored so, and ignores the range.
        return url, {"Range": replies.range_header(request), "Accept-Encoding": "gzip"}

    def start_read(self, path: str, request: ReadRequest) -> Pending[Download] | None:
        if self._is_lax:  # each read then takes several requests
            return None
        interpret = functools.partial(self._download, path, request)
        return self._api.start("GET", *self._media(path, request), (), interpret, request.timeout)

    def read(self, path: str, request: ReadRequest) -> Download:
        response = self._api.send("GET", *self._media(path, request), accept=(416,), timeout=request.timeout)
        if response.status == 416:
            replies.error_body(response)
            return replies.past_the_end(request, self.stat(path))
        return self._download(path, request, response)

    def _download(self, path: str, request: ReadRequest, response: Response) -> Download:
        if "x-goog-generation" not in response.headers:
            self._is_lax = True
            return self._from_lax_server(path, request, response)
        stored = response.headers.get("x-goog-stored-content-encoding")
        if stored == "gzip" and "content-encoding" not in response.headers:
            # Inflated on the way. No stated length can be trusted, and "identity" tells the core.
            info = dataclasses.replace(_from_headers(response, None), content_encoding="identity")
            return Download(info=info, body=response, whole=True)
        return replies.as_download(response, request, functools.partial(_from_headers, response))

    def _from_lax_server(self, path: str, request: ReadRequest, response: Response) -> Download:
        """Some emulators name no generation. If it is the same before and after, it is the body's."""
        download = replies.as_download(response, request, lambda size: Info(size=size))
        body = None if download.whole else download.body
        if not isinstance(body, bytes | None):
            body = response.read()
        info = self.stat(path)
        if request.version is None:
            response.close()
            return self.read(path, dataclasses.replace(request, version=info.version))
        if download.info.size != info.size and info.content_encoding == "gzip":
            inflated = dataclasses.replace(info, size=None, content_encoding="identity")
            return Download(info=inflated, body=response if body is None else body, whole=True)
        return dataclasses.replace(download, info=info, body=response if body is None else body)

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
            page = document(self._api.send("GET", url))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such bucket") from None
        cut = len(prefix)
        with replies.expecting("listing"):
            # Filtered again, because emulators are lax about prefixes.
            items = (item for item in page.get("items", ()) if item["name"].startswith(prefix))
            entries = [describe(item, item["name"][cut:]) for item in items]
            folders = (name[cut:] for name in page.get("prefixes", ()) if name.startswith(prefix))
            entries += [Info(name=name, is_dir=True) for name in folders if name]
            entries.sort(key=lambda info: info.name)
            return Page(entries=entries, next_token=str(page.get("nextPageToken") or "") or None)
