"""Uploads: one PUT, or a multipart upload whose parts may also be copied on the server."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from urllib.parse import quote

from modfs.plugin import FileChangedError, Info, WriteRequest
from modfs.plugin.http import (
    PartUpload,
    Request,
    malformed,
    publish_once,
)
from modfs_plugins._objects import (
    HEADER_NAME,
    MIB,
    WRITE_ID,
    completion_xml,
    conflict,
    marked_metadata,
    md5_header,
    receipt,
)
from modfs_plugins.s3.api import Api, RaceError, split_path, target
from modfs_plugins.s3.objects import META, Objects, describe, quoted

COPY_PART_SIZE = 256 * MIB
_MAX_COPIED_PARTS = 5000  # leaves room for what is appended


def copy_source_headers(source: str, info: Info) -> dict[str, str]:
    return {"x-amz-copy-source": quote(source), "x-amz-copy-source-if-match": quoted(info.version or "")}


def _attribute_headers(request: WriteRequest) -> dict[str, str]:
    headers = {"Content-Type": request.content_type or "application/octet-stream"}
    if request.content_encoding:
        headers["Content-Encoding"] = request.content_encoding
    for key, value in marked_metadata(request).items():
        if not HEADER_NAME.fullmatch(key) or not value.isascii():
            raise ValueError(f"S3 keeps metadata in headers, so {key!r} and its value must be plain ASCII")
        headers[META + key.lower()] = value
    return headers


def _described(size: int, attributes: dict[str, str], etag: str) -> Info:
    metadata = {name[len(META) :]: value for name, value in attributes.items() if name.startswith(META)}
    metadata.pop(WRITE_ID, None)
    return Info(
        size=size,
        version=etag.strip('"'),
        content_type=attributes["Content-Type"],
        content_encoding=attributes.get("Content-Encoding"),
        metadata=metadata,
    )


class S3Upload(PartUpload):
    def __init__(self, api: Api, objects: Objects, path: str, request: WriteRequest, part_size: int) -> None:
        super().__init__(api.context, part_size)
        split_path(path)
        self._api, self._objects, self._path, self._request = api, objects, path, request
        self._attributes = _attribute_headers(request)
        self._condition = {"If-None-Match": "*"} if request.exclusive else {}
        if request.if_version is not None:
            if not re.fullmatch(r"[!#-~]+", request.if_version):
                raise conflict(request)
            self._condition = {"If-Match": quoted(request.if_version)}
        self._session: dict[str, object] = {}

    def _landed(self, etag: str | None) -> str | None:
        response = self._objects.head(self._path)
        found = describe(response, None)
        if self._condition:
            is_mine = response.headers.get(META + WRITE_ID) == self._attributes[META + WRITE_ID]
        else:
            mine = _described(self.size, self._attributes, etag or "")
            same_attributes = (found.content_type, found.metadata) == (mine.content_type, mine.metadata)
            is_mine = found.version == etag and same_attributes
        return found.version if is_mine else None

    def _publish(self, send: Callable[[], str], expected_etag: Callable[[], str | None]) -> Info:
        def attempt() -> str:
            try:
                return send()
            except FileNotFoundError as error:
                if self._request.if_version is None or "bucket" in (error.strerror or ""):
                    raise
                raise FileChangedError from error

        etag = publish_once(
            self.context,
            attempt,
            lambda: self._landed(expected_etag()),
            self._request,
        )
        return _described(self.size, self._attributes, etag)

    def put_whole(self, data: memoryview) -> Info:
        headers = {**self._attributes, **self._condition, "Content-MD5": md5_header(data)}
        return self._publish(
            lambda: receipt(self._api.send(Request("PUT", target(self._path), headers, data))),
            lambda: hashlib.md5(data, usedforsecurity=False).hexdigest(),
        )

    def begin(self) -> None:
        root = self.context.retry(
            lambda: self._api.document(Request("POST", target(self._path, {"uploads": ""}), self._attributes))
        )
        if not (upload_id := root.findtext("UploadId")):
            raise malformed("no UploadId")
        self._session = {"uploadId": upload_id}

    def put_part(self, number: int, offset: int, data: memoryview, is_last: bool) -> str:
        query, headers = {**self._session, "partNumber": number}, {"Content-MD5": md5_header(data)}
        return self.context.retry(
            lambda: receipt(self._api.send(Request("PUT", target(self._path, query), headers, data)))
        )

    def copy_from(self, source: str, info: Info) -> None:
        """Adds a whole object as parts of equal size, so that none is below the minimum."""
        size = info.size or 0
        count = min(_MAX_COPIED_PARTS, -(-size // COPY_PART_SIZE))
        for index in range(count):
            headers = copy_source_headers(source, info)
            if count > 1:
                headers["x-amz-copy-source-range"] = (
                    f"bytes={size * index // count}-{size * (index + 1) // count - 1}"
                )
            self.add_part(functools.partial(self._copy_part, headers))
        self.size += size

    def _copy_part(self, headers: dict[str, str], number: int) -> str:
        query = {**self._session, "partNumber": number}
        return self.context.retry(
            lambda: self._api.document(Request("PUT", target(self._path, query), headers))
        ).findtext("ETag", "")

    def finish(self, receipts: list[str]) -> Info:
        def send() -> str:
            version = self._request.if_version
            # Some stores ignore If-Match on this call, and a look first catches all but a close race.
            if version is not None and self._objects.stat(self._path).version != version:
                raise FileChangedError
            headers = {**self._condition, "Content-Type": "application/xml"}
            try:
                root = self._api.document(
                    Request("POST", target(self._path, self._session), headers, completion_xml(receipts))
                )
            except RaceError:  # S3 wants the whole upload again, and its bytes are gone
                raise FileChangedError from None
            if not (etag := root.findtext("ETag")):
                raise malformed("no ETag for the finished upload")
            return etag

        def expected_etag() -> str | None:
            with contextlib.suppress(ValueError):
                digests = b"".join(bytes.fromhex(etag.strip('"')) for etag in receipts)
                return f"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(receipts)}"
            return None

        return self._publish(send, expected_etag)

    def cancel(self) -> None:
        self._api.send(Request("DELETE", target(self._path, self._session)))
