"""Uploads: one PUT, or blocks and then their list."""

from __future__ import annotations

import base64
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence

from modfs.plugin import FileChangedError, Info, WriteRequest
from modfs.plugin.http import Checksum, PartUpload, Request, Response, publish_once
from modfs_plugins.azure.api import Api
from modfs_plugins.azure.blobs import FOLDER, META, WRITE_ID, Blobs, describe

BLOCK_ID_BYTES = 48  # all the blocks of a blob need names of one length, and Microsoft's clients have this
_STORED = "x-ms-blob-"
_HEADERS = {"storage_class": "x-ms-access-tier", "encryption": "x-ms-encryption-scope"}


def _in_base64(checksum: Checksum) -> str:
    return base64.b64encode(bytes.fromhex(checksum.hexdigest())).decode()


def attribute_headers(request: WriteRequest) -> dict[str, str]:
    """Each write signs its blob, and so knows it again after a lost reply."""
    given = {"content_type": request.content_type, "content_encoding": request.content_encoding}
    headers = {
        _HEADERS.get(name) or _STORED + name.replace("_", "-"): value
        for name, value in {**given, **(request.properties or {})}.items()
        if value
    }
    for key, value in (request.metadata or {}).items():
        if not re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII):
            raise ValueError(f"Azure takes only letters, digits and '_' in a key of metadata, not {key!r}")
        headers[META + key.lower()] = value
    for name, value in headers.items():
        if not value.isascii() or value != value.strip():
            raise ValueError(f"Azure keeps {name} as a header, so it must be ASCII with no space at its ends")
    return headers | {META + WRITE_ID: os.urandom(12).hex()}


def publish(api: Api, blobs: Blobs, path: str, call: Request, request: WriteRequest) -> Response:
    """Sends the request that makes a blob appear, under the write's conditions."""
    condition = {"If-None-Match": "*"} if request.exclusive else {}
    if request.if_version is not None:
        if not re.fullmatch(r"\w+", request.if_version, re.ASCII):
            raise FileChangedError(f"the file is not at version {request.if_version!r}")
        condition = {"If-Match": f'"{request.if_version}"'}

    def send() -> Response:
        try:
            return api.send(dataclasses.replace(call, headers={**call.headers, **condition}))
        except FileNotFoundError as error:
            if request.if_version is None or "container" in (error.strerror or ""):
                raise
            raise FileChangedError from error

    def landed() -> Response | None:
        head = blobs.head(path)
        return head if head.headers.get(META + WRITE_ID) == call.headers[META + WRITE_ID] else None

    return publish_once(api.context, send, landed, request)


class BlobUpload(PartUpload):
    """``base`` is a blob to extend, with the names of its blocks."""

    def __init__(
        self, api: Api, blobs: Blobs, path: str, request: WriteRequest, part_size: int,
        tags: Mapping[str, str], base: tuple[int, Sequence[str]] = (0, ()),
    ) -> None:  # fmt: skip
        super().__init__(api.context, part_size, request)
        self._api, self._blobs, self._path, self._request = api, blobs, path, request
        self._blob, (self._base_size, self._base_blocks) = api.find(path), base
        self._headers = {**attribute_headers(request), **tags} | (
            {META + FOLDER: "true"} if path[-1] == "/" else {}
        )
        self._md5 = Checksum("md5")
        self._name = os.urandom(BLOCK_ID_BYTES - 4)  # so that no other writer's block can pass for ours

    def write(self, data: memoryview) -> None:
        self._md5.update(data)
        super().write(data)

    def _publish(self, url: str, more: Mapping[str, str], body: bytes | memoryview) -> Info:
        headers = {**self._headers, **more}
        reply = publish(self._api, self._blobs, self._path, Request("PUT", url, headers, body), self._request)
        stored = {name.removeprefix(_STORED): value for name, value in self._headers.items()}
        stored |= {name: reply.headers.get(name, "") for name in ("etag", "last-modified")}
        info = describe(Response(200, stored, b""), self._base_size + self.size)
        return dataclasses.replace(
            info, checksums={} if self._base_blocks else {"md5": self._md5.hexdigest()}
        )

    def put_whole(self, data: memoryview) -> Info:
        if self._base_blocks:
            return self.finish([self.put_part(1, 0, data, True)] if data else [])
        headers = {"x-ms-blob-type": "BlockBlob", "Content-MD5": _in_base64(self._md5)}
        return self._publish(self._api.url(self._blob), headers, data)

    def put_part(self, number: int, offset: int, data: memoryview, is_last: bool) -> str:
        name = base64.b64encode(self._name + number.to_bytes(4)).decode()
        url = self._api.url(self._blob, comp="block", blockid=name)
        scope = {key: value for key, value in self._headers.items() if key == _HEADERS["encryption"]}
        request = Request("PUT", url, {**scope, "Content-MD5": _in_base64(Checksum("md5", data))}, data)
        self.context.retry(lambda: self._api.send(request))
        return f"<Latest>{name}</Latest>"

    def finish(self, receipts: list[str]) -> Info:
        blocks = "".join([*(f"<Committed>{name}</Committed>" for name in self._base_blocks), *receipts])
        headers = {} if self._base_blocks else {"x-ms-blob-content-md5": _in_base64(self._md5)}
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'.encode()
        return self._publish(self._api.url(self._blob, comp="blocklist"), headers, body)
