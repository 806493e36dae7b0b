"""Creating, appending to, copying and deleting objects."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import io
import itertools
import logging
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from modfs.plugin import (
    AppendRequest,
    CopyRequest,
    DeleteRequest,
    FileChangedError,
    Info,
    ReadRequest,
    WriteRequest,
)
from modfs.plugin.http import (
    RefusedError,
    Request,
)
from modfs_plugins._objects import (
    CONTENT_HEADERS,
    MIB,
    SLOW_CALL_SECONDS,
    checksum_header,
    conflict,
    properties_in,
)
from modfs_plugins.s3.api import Api, split_path, target
from modfs_plugins.s3.conditions import Conditions
from modfs_plugins.s3.inherited import Inherited
from modfs_plugins.s3.objects import Objects, describe, quoted
from modfs_plugins.s3.uploads import S3Upload, copy_source_headers, property_headers

# A key that matches this pattern may not survive the XML body of a bulk delete, so it is deleted on its own.
_NOT_FOR_XML = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\ufffe\uffff]|^\s|\s$")


COPY_PART_SIZE = 256 * MIB
_RELAYED_BYTES = 32 * MIB
_MAX_COPIED_PARTS = 5000  # S3 allows 10,000 parts, so this limit leaves room for the appended data.
_log = logging.getLogger("modfs")


class _Source(NamedTuple):
    path: str
    info: Info
    version_id: str | None


@contextlib.asynccontextmanager
async def _aborting(upload: S3Upload) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        try:
            await upload.abort()
        except OSError as error:  # A failed clean-up must not hide the error that caused it.
            _log.warning("could not delete the parts of an aborted copy: %s", error)
        raise


class Changes:
    def __init__(
        self, api: Api, objects: Objects, conditions: Conditions, inherited: Inherited, part_size: int
    ) -> None:
        self._api, self._objects, self._inherited, self._part_size = api, objects, inherited, part_size
        self._conditions = conditions
        # Each of these is cleared once the store has answered 501.
        self._copies_parts = self._pins_deletes = True

    async def _kept_by_append(self, path: str, request: WriteRequest) -> dict[str, str]:
        try:
            head = await self._objects.head(path)
        except FileNotFoundError:
            raise conflict(request) from None
        acl = {} if "acl" in (request.properties or {}) else await self._inherited.acl(path)
        return await self._inherited.headers_and_tags(path, None, head) | acl

    def _upload(
        self,
        path: str,
        request: WriteRequest,
        part_size: int,
        kept: Mapping[str, str] | None,
        has_copies: bool = False,
    ) -> S3Upload:
        return S3Upload(
            self._api, self._objects, self._conditions, path, request, part_size, kept, has_copies=has_copies
        )

    async def create(self, path: str, request: WriteRequest) -> S3Upload:
        """Starts an upload. For an AppendRequest, the core itself writes the old bytes again."""
        kept = await self._kept_by_append(path, request) if isinstance(request, AppendRequest) else None
        return self._upload(path, request, self._part_size, kept)

    async def append(self, path: str, request: AppendRequest) -> S3Upload:
        """Appends by copying the old object's whole parts on the server.

        Some stores require parts of equal size, so the old bytes that do not fill a part are downloaded and
        uploaded again with the new data.
        """
        if (base := request.base) is None or (size := base.size or 0) < self._part_size:
            raise io.UnsupportedOperation("the object is smaller than a part")
        # The two negations make the division round up, to a whole number of MiB.
        part_size = max(self._part_size, -(-size // _MAX_COPIED_PARTS // MIB) * MIB)
        source = _Source(path, base, None)
        return await self._starting_with(
            source,
            size - size % part_size,
            path,
            request,
            part_size,
            await self._kept_by_append(path, request),
        )

    async def _starting_with(
        self,
        source: _Source,
        copied: int,
        path: str,
        request: WriteRequest,
        part_size: int,
        kept: Mapping[str, str],
    ) -> S3Upload:
        """Returns an upload with the source's bytes. The server copies the first ``copied`` if it can."""
        size = source.info.size or 0
        upload = self._upload(path, request, part_size, kept, has_copies=True)
        can_copy = copied > 0 and self._copies_parts and await upload.is_multipart()
        if not (can_copy and await self._copied(upload, source, copied)):
            upload = self._upload(path, dataclasses.replace(request, size=size), self._part_size, kept)
            copied = 0
        async with _aborting(upload):
            while copied < size:
                data = await self._api.context.retry_async(functools.partial(self._download, source, copied))
                await upload.write(memoryview(data))
                copied += len(data)
        return upload

    async def _copied(self, upload: S3Upload, source: _Source, stop: int) -> bool:
        """Copies the source's first bytes on the server. Aborts the upload and returns False if it cannot."""
        try:
            async with _aborting(upload):
                await upload.copy_from(copy_source_headers(*source), source.info.size or 0, stop)
                # R2 has no condition on the source of a part, so the parts might be of different versions.
                if not self._api.is_aws:
                    found = await self._api.context.retry_async(
                        lambda: self._objects.stat(source.path, source.version_id)
                    )
                    if found.version != source.info.version:
                        raise FileChangedError
        except RefusedError as error:
            if error.status != 501:
                raise
            self._copies_parts = False
            return False
        return True

    async def _download(self, source: _Source, start: int) -> bytes:
        version, length = source.info.version, min(_RELAYED_BYTES, (source.info.size or 0) - start)
        wanted = ReadRequest(
            start=start,
            length=length,
            version=version,
            version_id=source.version_id,
            timeout=self._api.context.timeout,
        )
        download = await self._objects.read(source.path, wanted)
        if download.info.version != version or not download.span or isinstance(download.body, bytes):
            raise FileChangedError
        return b"".join(download.body)  # type: ignore[arg-type]

    async def copy(self, source: str, destination: str, request: CopyRequest) -> Info:
        info, properties = request.source, dict(request.properties or {})
        acl = await self._inherited.acl(source) if request.is_move and "acl" not in properties else {}
        # A plain copy is a single request. Compatible stores ignore a condition on it, so an exclusive copy
        # is never plain.
        is_plain = not request.exclusive and (info.size or 0) <= 4 * COPY_PART_SIZE
        is_plain = is_plain and all(
            properties.get(name) == info.properties.get(name) for name in CONTENT_HEADERS
        )
        if is_plain:
            # S3 itself carries over the content headers, the metadata and the tags.
            placement = {name: value for name, value in properties.items() if name not in CONTENT_HEADERS}
            headers = (
                copy_source_headers(source, info, request.version_id) | property_headers(placement) | acl
            )
            root = await self._api.document(
                Request("PUT", target(destination), headers, timeout=SLOW_CALL_SECONDS)
            )
            return Info(size=info.size, version=root.findtext("ETag", "").strip('"') or None)
        head = await self._objects.head(source, request.version_id)
        if (info := describe(head, head.length)).version != request.source.version:
            raise FileChangedError
        size = info.size or 0
        same = WriteRequest(
            exclusive=request.exclusive,
            content_type=info.content_type,
            content_encoding=info.content_encoding,
            metadata=info.metadata,
            properties=properties_in(head.headers, CONTENT_HEADERS) | properties,
            size=size,
        )
        kept = await self._inherited.headers_and_tags(source, request.version_id, head) | acl
        upload = await self._starting_with(
            _Source(source, info, request.version_id), size, destination, same, COPY_PART_SIZE, kept
        )
        async with _aborting(upload):
            return await upload.commit()

    async def delete(self, path: str, request: DeleteRequest) -> None:
        # A HEAD comes first, because S3 reports success for deleting a missing key, and some stores ignore
        # If-Match on a DELETE. A caller who may delete but not read goes on without this check.
        if not request.was_seen:
            with contextlib.suppress(PermissionError):
                head = await self._api.send(Request("HEAD", target(path)))
                if request.if_version not in (None, head.headers.get("etag", "").strip('"')):
                    raise FileChangedError(errno.ESTALE, "the file has changed, so it was not deleted")
        if request.if_version is not None and self._pins_deletes:
            try:
                await self._api.send(
                    Request("DELETE", target(path), {"If-Match": quoted(request.if_version)})
                )
                return
            except RefusedError as error:
                if error.status not in (400, 501):
                    raise
                self._pins_deletes = error.status != 501
            # AWS wants the right to read for a conditional delete. A listing needs less, and its version is
            # only a precaution.
            except PermissionError:
                if not request.was_seen:
                    raise
        await self._api.send(Request("DELETE", target(path)))

    async def delete_many(self, paths: Sequence[str]) -> dict[str, OSError]:
        """Returns the paths that may not have been deleted. The core retries each of them on its own."""
        left = {
            path: OSError(errno.EIO, "not fit for XML")
            for path in paths
            if _NOT_FOR_XML.search(split_path(path)[1])
        }
        split = [split_path(path) for path in paths if path not in left]
        for bucket, pairs in itertools.groupby(split, lambda pair: pair[0]):
            keys = [key for _, key in pairs]
            objects = "".join(f"<Object><Key>{escape(key)}</Key></Object>" for key in keys)
            body = f"<Delete><Quiet>true</Quiet>{objects}</Delete>".encode()
            headers = {"Content-MD5": checksum_header("md5", body), "Content-Type": "application/xml"}
            try:
                root = await self._api.document(
                    Request("POST", target(bucket, {"delete": ""}), headers, body)
                )
                failed = [error.findtext("Key", "") for error in root.iterfind("Error")]
            except (RefusedError, PermissionError):
                failed = keys
            # If the reply names a key that we did not send, the store has mangled it, and any key may be the
            # one that failed.
            failed = failed if set(failed) <= set(keys) else keys
            left.update((f"{bucket}/{key}", OSError(errno.EIO, "not deleted")) for key in failed)
        return left
