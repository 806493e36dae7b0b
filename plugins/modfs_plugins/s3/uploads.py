"""Uploads an object with one PUT, or as a multipart upload whose parts may also be copied on the server.

Uploaded bytes carry a checksum. CRC32C is the fastest, but some stores ignore or refuse it, so an MD5 is sent
too until the store has shown that it verifies CRCs.

The reply to the final request can be lost after the store has acted on it. ``Commit`` then checks, where it
can, whether the stored object is the result of this upload.

Some stores enforce a condition only on a plain PUT. A large conditional write is then gathered in a temporary
file, and sent in one request.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import mmap
import re
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from typing import IO
from urllib.parse import quote

from modfs.plugin import FileChangedError, Info, TransientError, WriteRequest
from modfs.plugin.http import (
    AsyncCommit,
    AsyncPartUpload,
    Checksum,
    RefusedError,
    Request,
    Response,
    expecting,
    malformed,
)
from modfs_plugins._objects import (
    HEADER_NAME,
    SLOW_CALL_SECONDS,
    WRITE_ID,
    completion_xml,
    conflict,
    element,
    etag_of,
    md5_header,
    to_base64,
)
from modfs_plugins.s3.api import Api, RaceError, split_path, target
from modfs_plugins.s3.conditions import Conditions
from modfs_plugins.s3.objects import META, PROPERTIES, Objects, describe, quoted

_CRC, _COPY_RANGE = "x-amz-checksum-crc32c", "x-amz-copy-source-range"
_MAX_PUT_BYTES = 5 * 10**9
_WHOLE_CRC = {"x-amz-checksum-algorithm": "CRC32C", "x-amz-checksum-type": "FULL_OBJECT"}


def copy_source_headers(source: str, info: Info, version_id: str | None) -> dict[str, str]:
    bucket, key = split_path(source)
    name = f"{bucket}/object/{quote(key)}" if bucket.startswith("arn:") else quote(source)
    name += f"?versionId={quote(version_id, safe='')}" if version_id else ""
    return {"x-amz-copy-source": name, "x-amz-copy-source-if-match": quoted(info.version or "")}


def property_headers(properties: Mapping[str, str] | None) -> dict[str, str]:
    implied = {"encryption": "aws:kms"} if properties and "kms_key" in properties else {}
    return {PROPERTIES[name]: value for name, value in {**implied, **(properties or {})}.items()}


def attribute_headers(request: WriteRequest, commit: AsyncCommit) -> dict[str, str]:
    headers = {"content-type": request.content_type or "application/octet-stream"}
    if request.content_encoding:
        headers["content-encoding"] = request.content_encoding
    for key, value in commit.metadata(WRITE_ID).items():
        if not HEADER_NAME.fullmatch(key) or not value.isascii():
            raise ValueError(f"S3 keeps metadata in headers, so {key!r} and its value must be plain ASCII")
        if value != value.strip():
            raise ValueError(f"S3 would drop the spaces at the ends of the metadata {key!r}")
        if headers.setdefault(META + key.lower(), value) != value:
            raise ValueError(f"S3 cannot keep two keys of metadata that differ only in case: {key!r}")
    return headers | property_headers(request.properties)


class S3Upload(AsyncPartUpload):
    """Uploads one object.

    ``kept`` holds extra headers that the object inherits from an older one. ``has_copies`` says that some
    parts are copied on the server, so the checksum of the whole object cannot be computed here.
    """

    def __init__(
        self, api: Api, objects: Objects, conditions: Conditions, path: str, request: WriteRequest,
        part_size: int, kept: Mapping[str, str] | None = None, *, has_copies: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(api.context, part_size, request, may_grow=not api.needs_equal_parts)
        split_path(path)  # This rejects an invalid key before anything is sent.
        self._api, self._objects, self._path, self._request = api, objects, path, request
        self._conditions = conditions
        self._commit = AsyncCommit(api.context, request, lambda: objects.stat(path))
        self._attributes = {**(kept or {}), **attribute_headers(request, self._commit)}
        self._has_copies = has_copies
        self._has_crcs = self._is_on_trial = False
        self._spool: IO[bytes] | None = None
        self._condition = {"If-None-Match": "*"} if request.exclusive else {}
        if request.if_version is not None:
            if not re.fullmatch(r"[!#-~]+", request.if_version):
                raise conflict(request)
            self._condition = {"If-Match": quoted(request.if_version)}
        self._session: dict[str, object] = {}

    def _described(self, etag: str, version_id: str | None) -> Info:
        headers = {
            **self._attributes,
            "etag": etag,
            **({"x-amz-version-id": version_id} if version_id else {}),
        }
        known = {} if self._has_copies else {"crc32c": self.crc32c.hexdigest()}
        return describe(Response(200, headers, b""), self.size, known)

    async def _publish(
        self, send: Callable[[], Awaitable[Info]], has_my_bytes: Callable[[Info], bool] | None = None
    ) -> Info:
        async def attempt() -> Info:
            try:
                return await send()
            except FileNotFoundError as error:
                if self._request.if_version is None or "bucket" in (error.strerror or ""):
                    raise
                raise FileChangedError from error

        return await self._commit.publish(attempt, has_my_bytes)

    async def _send_with_crc(self, request: Request, crc_headers: Mapping[str, str]) -> Response:
        """Adds the CRC headers to a request. If the store refuses them, they are no longer sent."""
        api = self._api
        if api.sends_crcs and crc_headers:
            try:
                return await api.send(request.to(request.url, {**request.headers, **crc_headers}))
            except (RefusedError, io.UnsupportedOperation) as error:
                blames_checksum = "checksum" in str(error).lower() or "HTTP 501" in str(error)
                if api.checks_crcs or not blames_checksum:
                    raise
            response = await api.send(request)
            api.sends_crcs = False
            return response
        return await api.send(request)

    async def _put(self, url: str, headers: Mapping[str, str], data: memoryview, crc: str | None) -> Response:
        """PUTs the data with its CRC. An MD5 goes too if no CRC is sent, or until the store has echoed one.

        Every store verifies an MD5, but an MD5 takes ten times as long to compute as a CRC.
        """
        if not (crc and self._api.checks_crcs and self._api.sends_crcs):
            headers = {**headers, "Content-MD5": await md5_header(self.context, data)}
        response = await self._send_with_crc(Request("PUT", url, headers, data), {_CRC: crc} if crc else {})
        if crc and _CRC in response.headers:
            if response.headers[_CRC] != crc:
                raise TransientError(errno.EIO, "the store received other bytes than were sent")
            self._api.checks_crcs = True
        return response

    async def put_whole(self, data: memoryview) -> Info:
        for header in self._condition:
            await self._conditions.require_on_put(self._path, header)

        async def send() -> Info:
            if "If-Match" in self._condition and self._conditions.revives_objects:
                await self._objects.head(self._path)
            headers, crc = {**self._attributes, **self._condition}, to_base64(self.crc32c.hexdigest())
            response = await self._put(target(self._path), headers, data, crc)
            return self._described(etag_of(response), response.headers.get("x-amz-version-id"))

        return await self._publish(send)

    async def is_multipart(self) -> bool:
        """Says whether the store would enforce this write's condition on a multipart upload."""
        return all(
            [await self._conditions.holds_on_completion(self._path, header) for header in self._condition]
        )

    async def begin(self) -> None:
        if not await self.is_multipart():
            for header in self._condition:
                await self._conditions.require_on_put(self._path, header)
            self._refuse_over_one_put(self._request.size or 0)
            self._spool, self.is_parallel = tempfile.TemporaryFile(), False
            return
        request = Request("POST", target(self._path, {"uploads": ""}), self._attributes)
        crc_headers = _WHOLE_CRC if self._api.joins_crcs and not self._has_copies else {}
        response = await self.context.retry_async(lambda: self._send_with_crc(request, crc_headers))
        if not (upload_id := response.xml().findtext("UploadId")):
            raise malformed("no UploadId")
        self._session = {"uploadId": upload_id}
        self._has_crcs = bool(crc_headers and self._api.sends_crcs)
        self._is_on_trial = True
        if self._has_crcs and not await self._honours_crc(response):
            # The upload starts over without CRCs. Clearing the flag keeps the call below from recursing
            # again.
            self._api.joins_crcs = False
            with contextlib.suppress(OSError):
                await self._api.send(Request("DELETE", target(self._path, self._session)))
            await self.begin()
        self._is_on_trial = False

    async def _honours_crc(self, begun: Response) -> bool:
        """Says whether the store will really record a CRC32C of the whole object.

        One that accepts the request but records another checksum would fail every later read. Uploading an
        empty part shows whether the store echoes CRCs. The real part 1 replaces it.
        """
        if begun.headers.get("x-amz-checksum-type") != "FULL_OBJECT":
            return False
        if not self._api.checks_crcs:
            with contextlib.suppress(RefusedError):
                await self._put_part(1, memoryview(b""), Checksum("crc32c"))
        return self._api.checks_crcs

    async def put_part(self, number: int, offset: int, data: memoryview, is_last: bool) -> str:
        if self._spool:
            self._refuse_over_one_put(offset + len(data))
            await self.context.submit_async(functools.partial(self._spool.write, data))
            return ""
        return await self._put_part(number, data, self.part_crc32c(number))

    def _refuse_over_one_put(self, size: int) -> None:
        if size > _MAX_PUT_BYTES:
            reason = (
                "this store enforces a condition only on a write of up to 5 GB, which fits in one request"
            )
            raise OSError(errno.EFBIG, reason)

    async def _put_part(self, number: int, data: memoryview, checksum: Checksum) -> str:
        url = target(self._path, {**self._session, "partNumber": number})
        crc = to_base64(checksum.hexdigest()) if self._has_crcs else None
        response = await self.context.retry_async(lambda: self._put(url, {}, data, crc))
        return element("ETag", etag_of(response)) + (
            element("ChecksumCRC32C", crc) if crc and _CRC in response.headers else ""
        )

    async def copy_from(self, source: Mapping[str, str], size: int, stop: int) -> None:
        """Copies the source's first ``stop`` bytes on the server, in parts as large as uploaded ones."""
        for start in range(0, stop, self.part_size):
            span = f"bytes={start}-{min(stop, start + self.part_size) - 1}"
            is_all = stop == size <= self.part_size
            await self.add_part(
                functools.partial(self._copy_part, source if is_all else {**source, _COPY_RANGE: span})
            )
        self.size += stop
        await self.wait_for_parts()

    async def _copy_part(self, headers: Mapping[str, str], number: int) -> str:
        request = Request(
            "PUT",
            target(self._path, {**self._session, "partNumber": number}),
            headers,
            timeout=SLOW_CALL_SECONDS,
        )
        return element(
            "ETag", (await self.context.retry_async(lambda: self._api.document(request))).findtext("ETag", "")
        )

    async def finish(self, receipts: list[str]) -> Info:
        if self._spool:
            self._spool.flush()
            info = await self.put_whole(
                memoryview(mmap.mmap(self._spool.fileno(), 0, access=mmap.ACCESS_READ))
            )
            self._spool.close()
            return info

        async def send() -> Info:
            # Some stores take If-Match to hold for a missing object.
            if "If-Match" in self._condition and not self._api.is_aws:
                await self._objects.head(self._path)
            headers = {**self._condition, "Content-Type": "application/xml"}
            if self._has_crcs:
                headers |= {_CRC: to_base64(self.crc32c.hexdigest()), "x-amz-checksum-type": "FULL_OBJECT"}
            request = Request(
                "POST",
                target(self._path, self._session),
                headers,
                completion_xml(receipts),
                SLOW_CALL_SECONDS,
            )
            try:
                root = await self._api.document(request, response := await self._api.send(request))
            except RaceError:
                # S3 requires the whole upload to be repeated, but its bytes are no longer buffered.
                raise FileChangedError from None
            if not (etag := root.findtext("ETag")):
                raise malformed("no ETag for the finished upload")
            return self._described(etag, response.headers.get("x-amz-version-id"))

        def has_my_bytes(found: Info) -> bool:
            if not self._has_copies and found.checksums.get("crc32c") == self.crc32c.hexdigest():
                return True
            # The ETag of a multipart object is the MD5 of its parts' MD5s, followed by the number of parts.
            digests = bytes.fromhex("".join(re.findall(r'<ETag>"?([0-9a-f]{32})', "".join(receipts))))
            return found.version == f"{Checksum('md5', digests).hexdigest()}-{len(receipts)}"

        try:
            return await self._publish(send, has_my_bytes)
        except RefusedError as error:
            if "InvalidPart:" not in str(error):
                raise
        receipts = await self._current_receipts(receipts)
        return await self._publish(send, has_my_bytes)

    async def _current_receipts(self, receipts: list[str]) -> list[str]:
        """Returns the receipts with the ETags that the parts have now.

        An attempt that we gave up on may still reach the store after its retry, and replace the part. It has
        the same bytes, but under a KMS key it gets another ETag.
        """
        receipts, query = list(receipts), dict(self._session)
        while True:
            request = Request("GET", target(self._path, query))
            root = await self.context.retry_async(functools.partial(self._api.document, request))
            for part in root.iterfind("Part"):
                with expecting("list of parts"):
                    index = int(part.findtext("PartNumber", "")) - 1
                if 0 <= index < len(receipts):
                    rest = receipts[index].partition("</ETag>")[2]
                    receipts[index] = element("ETag", part.findtext("ETag", "")) + rest
            marker = root.findtext("NextPartNumberMarker")
            if root.findtext("IsTruncated") != "true" or marker == query.get("part-number-marker"):
                return receipts
            query["part-number-marker"] = marker

    async def abort(self) -> None:
        await super().abort()
        # ``begin`` was interrupted after it had opened the upload, which the base class cannot know.
        if self._is_on_trial:
            with contextlib.suppress(FileNotFoundError):
                await self.context.retry_async(self.cancel)

    async def cancel(self) -> None:
        if self._spool:
            self._spool.close()
            return
        await self._api.send(Request("DELETE", target(self._path, self._session)))
