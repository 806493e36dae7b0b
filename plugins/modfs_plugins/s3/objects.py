"""Reading and listing objects."""

from __future__ import annotations

import errno
from collections.abc import Callable
from datetime import datetime
from typing import TypeVar
from urllib.parse import unquote_plus

from modfs.plugin import Download, Info, ListRequest, Page, ReadRequest
from modfs.plugin.http import (
    Request,
    Response,
    expecting,
    malformed,
)
from modfs_plugins._objects import (
    WRITE_ID,
)
from modfs_plugins.s3.api import Api, target

_Result = TypeVar("_Result")
META = "x-amz-meta-"
_HINT = "S3 also says so of a missing key to whoever lacks s3:ListBucket; see the option forbidden_is_missing"


def quoted(version: str) -> str:
    return f'"{version}"'


def describe(response: Response, size: int | None) -> Info:
    headers = response.headers
    etag = headers.get("etag", "")
    metadata = {name[len(META) :]: value for name, value in headers.items() if name.startswith(META)}
    metadata.pop(WRITE_ID, None)
    return Info(
        size=size,
        mtime=response.mtime,
        version=None if etag.startswith("W/") else etag.strip('"') or None,
        content_type=headers.get("content-type"),
        content_encoding=response.content_encoding,
        metadata=metadata,
    )


class Objects:
    def __init__(self, api: Api, forbidden_is_missing: bool) -> None:
        self._api, self._forbidden_is_missing = api, forbidden_is_missing

    def _getting(self, method: str, get: Callable[[], _Result]) -> _Result:
        try:
            return get()
        except PermissionError as error:
            reason = error.strerror or ""
            if "HTTP 403" not in reason or not (method == "HEAD" or "AccessDenied" in reason):
                raise
            if self._forbidden_is_missing:
                raise FileNotFoundError(errno.ENOENT, "No such file, or no permission (HTTP 403)") from None
            raise PermissionError(errno.EACCES, f"{reason}. {_HINT}") from None

    def head(self, path: str) -> Response:
        return self._getting("HEAD", lambda: self._api.send(Request("HEAD", target(path))))

    def stat(self, path: str) -> Info:
        response = self.head(path)
        return describe(response, response.length)

    def read(self, path: str, request: ReadRequest) -> Download:
        pin = {} if request.version is None else {"If-Match": quoted(request.version)}
        return self._getting("GET", lambda: self._api.read(target(path), request, describe, pin))

    def list_level(self, directory: str, request: ListRequest) -> Page:
        return self._list(directory, request, "/")

    def list_all(self, directory: str, request: ListRequest) -> Page:
        return self._list(directory, request, None)

    def _list(self, directory: str, request: ListRequest, delimiter: str | None) -> Page:
        bucket, _, prefix = directory.partition("/")
        query = {
            "list-type": 2,
            "encoding-type": "url",
            "prefix": prefix + request.prefix,
            "delimiter": delimiter,
            "max-keys": request.limit,
            "continuation-token": request.token,
        }
        root = self._api.document(Request("GET", target(bucket, query)))
        if root.tag != "ListBucketResult":
            raise malformed("something other than a listing")
        is_encoded = root.findtext("EncodingType") == "url"

        def relative(key: str | None) -> str:
            name = unquote_plus(key or "") if is_encoded else key
            if not name or not name.startswith(prefix):
                raise ValueError(name)
            return name[len(prefix) :]

        with expecting("listing"):
            entries = [
                Info(
                    name=relative(item.findtext("Key")),
                    size=int(item.findtext("Size", "")),
                    mtime=datetime.fromisoformat(item.findtext("LastModified", "")).timestamp(),
                    version=item.findtext("ETag", "").strip('"') or None,
                )
                for item in root.iterfind("Contents")
            ]
            folders = (relative(item.findtext("Prefix")) for item in root.iterfind("CommonPrefixes"))
            entries += [Info(name=name, is_dir=bool(name)) for name in folders]
        token = root.findtext("NextContinuationToken")
        if root.findtext("IsTruncated") != "true":
            token = None
        elif not token:
            raise malformed("a truncated listing with no token to go on with")
        entries.sort(key=lambda info: info.name)
        return Page(entries=entries, next_token=token)
