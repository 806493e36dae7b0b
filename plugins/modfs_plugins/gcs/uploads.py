"""Uploads an object in one request, as parallel parts, or through a resumable session.

A small object takes one request. A large one is sent as parallel parts through the XML API where possible,
but that API takes no precondition and carries metadata only in headers. If the write needs more than that, or
if the server refuses that API, the parts go in order through a resumable session.

The reply to the final request can be lost after the store has acted on it. ``Commit`` then checks whether
the stored object is the result of this upload, and a session is asked how much it has stored.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from modfs.plugin import FileChangedError, Info, TransientError, WriteRequest
from modfs.plugin.http import (
    AsyncCommit,
    AsyncPartUpload,
    RefusedError,
    Request,
    Response,
    malformed,
)
from modfs_plugins._objects import (
    CONTENT_HEADERS,
    HEADER_NAME,
    SLOW_CALL_SECONDS,
    WRITE_ID,
    completion_xml,
    conflict,
    element,
    etag_of,
    to_base64,
)
from modfs_plugins.gcs.api import Api, document, split_path
from modfs_plugins.gcs.objects import PROPERTIES, Objects, checked, hashes

JSON = {"Content-Type": "application/json; charset=UTF-8"}


_IN_RESOURCE = (*CONTENT_HEADERS, "storage_class", "custom_time")
_HEADERS = {
    **CONTENT_HEADERS,
    "storage_class": "x-goog-storage-class",
    "kms_key": "x-goog-encryption-kms-key-name",
    "custom_time": "x-goog-custom-time",
    "acl": "x-goog-acl",
}


def parameters(
    properties: Mapping[str, str] | None, names: tuple[str, str] = ("kmsKeyName", "predefinedAcl")
) -> dict[str, str]:
    """Returns the properties that go in the query. The JSON API spells "public-read" as "publicRead"."""
    given = properties or {}
    acl = re.sub(r"-(\w)", lambda match: match[1].upper(), given.get("acl", ""))
    return {name: value for name, value in zip(names, (given.get("kms_key"), acl), strict=True) if value}


def resource_for(request: WriteRequest, commit: AsyncCommit) -> dict[str, Any]:
    fields = {
        "contentType": request.content_type or "application/octet-stream",
        "contentEncoding": request.content_encoding,
        "metadata": commit.metadata(WRITE_ID),
        **{
            PROPERTIES[name]: value
            for name, value in (request.properties or {}).items()
            if name in _IN_RESOURCE
        },
    }
    return {name: value for name, value in fields.items() if value}


def generation_condition(request: WriteRequest) -> int | None:
    if request.if_version is None:
        return 0 if request.exclusive else None
    # A version that is not a generation can never match, and GCS would take 0 to mean "does not exist".
    if not re.fullmatch(r"[1-9][0-9]{0,18}", request.if_version):
        raise conflict(request)
    return int(request.if_version)


def _uploaded(response: Response) -> Info:
    return checked(document(response))


class GcsUpload(AsyncPartUpload):
    def __init__(
        self,
        api: Api,
        objects: Objects,
        path: str,
        request: WriteRequest,
        part_size: int,
        acl: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(api.context, part_size, request)
        self._api, self._objects, self._path, self._request = api, objects, path, request
        self._bucket, self._name = split_path(path)
        if self._name.startswith(".well-known/acme-challenge/"):
            raise ValueError("GCS forbids names under .well-known/acme-challenge/")
        self._commit = AsyncCommit(api.context, request, lambda: objects.stat(path))
        self._resource = {"name": self._name, **resource_for(request, self._commit), **(acl or {})}
        self._condition = generation_condition(request)
        self._session = ""
        self._result: Info | None = None

    @property
    def _checksum(self) -> str:
        return to_base64(self.crc32c.hexdigest())

    def _upload_url(self, kind: str) -> str:
        path = f"/upload/storage/v1/b/{self._bucket}/o"
        return self._api.url(
            path, uploadType=kind, ifGenerationMatch=self._condition, **parameters(self._request.properties)
        )

    async def put_whole(self, data: memoryview) -> Info:
        boundary = os.urandom(16).hex()
        resource = json.dumps({**self._resource, "crc32c": self._checksum})
        before = (
            f"--{boundary}\r\ncontent-type: application/json; charset=UTF-8\r\n\r\n{resource}\r\n"
            f"--{boundary}\r\ncontent-type: {self._resource['contentType']}\r\n\r\n"
        )
        headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}
        body = b"".join((before.encode(), data, f"\r\n--{boundary}--".encode()))
        call = Request("POST", self._upload_url("multipart"), headers, body)

        async def send() -> Info:
            return _uploaded(await self._api.send(call))

        return await self._commit.publish(send)

    async def begin(self) -> None:
        # Parallel parts take no precondition, and carry metadata only in headers.
        self.is_parallel = (
            self._condition is None and self._fits_in_headers() and await self._begin_parallel()
        )
        if not self.is_parallel:
            with self._as_conflict():
                self._session = await self.context.retry_async(self._begin_session)

    @contextlib.contextmanager
    def _as_conflict(self) -> Iterator[None]:
        try:
            yield
        except FileChangedError:
            raise conflict(self._request) from None

    def _fits_in_headers(self) -> bool:
        return all(
            HEADER_NAME.fullmatch(key) and key == key.lower() and value.isascii() and value == value.strip()
            for key, value in self._resource.get("metadata", {}).items()
        )

    async def _begin_parallel(self) -> bool:
        url = self._api.url(f"/{self._bucket}/{quote(self._name, safe='')}")
        headers = {f"x-goog-meta-{key}": value for key, value in self._resource.get("metadata", {}).items()}
        headers["Content-Type"] = self._resource["contentType"]
        for name, value in (self._request.properties or {}).items():
            headers[_HEADERS[name]] = (
                re.sub("[A-Z]", lambda c: f"-{c[0].lower()}", value) if name == "acl" else value
            )
        if self._request.content_encoding:
            headers["Content-Encoding"] = self._request.content_encoding
        try:
            response = await self.context.retry_async(
                lambda: self._api.send(Request("POST", url + "?uploads", headers))
            )
        except (RefusedError, FileNotFoundError, PermissionError):
            return False
        upload_id = response.xml().findtext("UploadId") if b"<UploadId>" in response.body else None
        self._session = f"{url}?uploadId={quote(upload_id or '', safe='')}"
        return bool(upload_id)

    async def _begin_session(self) -> str:
        response = await self._api.send(
            Request("POST", self._upload_url("resumable"), JSON, json.dumps(self._resource).encode())
        )
        if "location" not in response.headers:
            raise malformed("no URL for the upload session")
        return response.headers["location"]

    async def put_part(self, number: int, offset: int, data: memoryview, is_last: bool) -> str:
        if not self.is_parallel:
            await self._put_chunk(offset, data, is_last)
            return ""
        crc = self.part_crc32c(number).hexdigest()
        request = Request(
            "PUT", f"{self._session}&partNumber={number}", {"X-Goog-Hash": f"crc32c={to_base64(crc)}"}, data
        )

        async def put() -> str:
            if hashes(response := await self._api.send(request)).get("crc32c", crc) != crc:
                raise TransientError(errno.EIO, "the store received other bytes than were sent")
            return element("ETag", etag_of(response))

        return await self.context.retry_async(put)

    async def _put_chunk(self, offset: int, data: memoryview, is_last: bool) -> None:
        stop = offset + len(data)
        total = str(stop) if is_last else "*"
        checksum = {"X-Goog-Hash": f"crc32c={self._checksum}"} if is_last else {}
        # This is how many bytes of the whole upload the server has stored, or None if that is unknown.
        kept: int | None = offset

        async def put(content_range: str, body: memoryview) -> int:
            headers = {"Content-Range": f"bytes {content_range}/{total}", **checksum}
            return self._progress(
                await self._api.send(Request("PUT", self._session, headers, body), accept=(308,)),
                offset,
                stop,
            )

        async def advance() -> None:
            nonlocal kept
            start = kept
            # If this attempt fails, only the server knows how much it kept, so the next one has to ask.
            kept = None
            if start is None:
                # An empty PUT with the range "*" asks the session how many bytes it has stored.
                start = await put("*", data[:0])
            if self._result is None and (start < stop or is_last):
                kept = await put(f"{start}-{stop - 1}" if start < stop else "*", data[start - offset :])
                if kept == start and self._result is None:
                    raise TransientError(errno.EIO, "the server kept none of a chunk")
            else:
                kept = start

        with self._as_conflict():
            while self._result is None and (kept != stop or is_last):
                await self.context.retry_async(advance)

    def _progress(self, response: Response, offset: int, stop: int) -> int:
        if response.status != 308:
            self._result = _uploaded(response)
            if self._result.size != stop:
                raise malformed(f"an object of {self._result.size} bytes for an upload of {stop}")
            return stop
        match = re.fullmatch(r"bytes=0-(\d+)", response.headers.get("range", ""))
        kept = int(match[1]) + 1 if match else 0
        if not offset <= kept <= stop:
            raise malformed(f"the upload offset {kept}, outside the chunk from {offset} to {stop}")
        return kept

    async def finish(self, receipts: list[str]) -> Info:
        if self._result is not None:
            return self._result

        async def send() -> Info:
            headers = {"Content-Type": "application/xml"}
            request = Request("POST", self._session, headers, completion_xml(receipts), SLOW_CALL_SECONDS)
            response = await self._api.send(request)
            if response.xml().tag == "Error":
                raise TransientError(errno.EIO, "the server failed while it joined the parts")
            if hashes(response).get("crc32c", self.crc32c.hexdigest()) != self.crc32c.hexdigest():
                raise OSError(errno.EBADMSG, "the store has joined the parts into other bytes than were sent")
            generation = (
                response.headers.get("x-goog-generation") or (await self._objects.stat(self._path)).version
            )
            return Info(
                size=self.size,
                checksums={"crc32c": self.crc32c.hexdigest()},
                properties=self._request.properties or {},
                version_id=generation,
                version=generation,
                content_type=self._resource["contentType"],
                content_encoding=self._request.content_encoding,
                metadata=self._resource.get("metadata", {}),
            )

        return await self._commit.publish(
            send, lambda found: found.checksums.get("crc32c") == self.crc32c.hexdigest()
        )

    async def cancel(self) -> None:
        if self._result is None:
            await self._api.send(Request("DELETE", self._session), accept=(499, 501))
