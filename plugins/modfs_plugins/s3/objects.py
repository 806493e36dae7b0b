"""Reading and listing objects."""

from __future__ import annotations

import errno
import functools
from collections.abc import Mapping
from datetime import datetime
from urllib.parse import unquote_plus

from modfs.plugin import Download, Info, ListRequest, Page, Pending, ReadRequest
from modfs_plugins._web import replies
from modfs_plugins._web.parts import WRITE_ID
from modfs_plugins._web.response import Response, malformed
from modfs_plugins.s3.api import Api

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
        mtime=replies.http_time(headers.get("last-modified")),
        version=None if etag.startswith("W/") else etag.strip('"') or None,
        content_type=headers.get("content-type"),
        content_encoding=replies.content_encoding(headers.get("content-encoding")),
        metadata=metadata,
    )


def _read_headers(request: ReadRequest) -> dict[str, str]:
    headers = {"Range": replies.range_header(request)}
    if request.version is not None:
        headers["If-Match"] = quoted(request.version)
    return headers


def _download(request: ReadRequest, response: Response) -> Download:
    return replies.as_download(response, request, functools.partial(describe, response))


class Objects:
    def __init__(self, api: Api, forbidden_is_missing: bool) -> None:
        self._api, self._forbidden_is_missing = api, forbidden_is_missing

    def _get(
        self, method: str, path: str, headers: Mapping[str, str], timeout: float | None = None
    ) -> Response:
        try:
            return self._api.send(method, path, None, headers, accept=(416,), timeout=timeout)
        except PermissionError as error:
            reason = error.strerror or ""
            if "HTTP 403" not in reason or not (method == "HEAD" or "AccessDenied" in reason):
                raise
            if self._forbidden_is_missing:
                raise FileNotFoundError(errno.ENOENT, "No such file, or no permission (HTTP 403)") from None
            raise PermissionError(errno.EACCES, f"{reason}. {_HINT}") from None

    def head(self, path: str) -> Response:
        return self._get("HEAD", path, {})

    def stat(self, path: str) -> Info:
        response = self.head(path)
        return describe(response, response.length)

    def start_read(self, path: str, request: ReadRequest) -> Pending[Download] | None:
        interpret = functools.partial(_download, request)
        return self._api.start("GET", path, _read_headers(request), (), interpret, request.timeout)

    def read(self, path: str, request: ReadRequest) -> Download:
        response = self._get("GET", path, _read_headers(request), request.timeout)
        if response.status == 416:
            replies.error_body(response)
            return replies.past_the_end(request, self.stat(path))
        return _download(request, response)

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
        root = self._api.document("GET", bucket, query)
        if root.tag != "ListBucketResult":
            raise malformed("something other than a listing")
        is_encoded = root.findtext("EncodingType") == "url"

        def relative(key: str | None) -> str:
            name = unquote_plus(key or "") if is_encoded else key
            if not name or not name.startswith(prefix):
                raise ValueError(name)
            return name[len(prefix) :]

        with replies.expecting("listing"):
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
