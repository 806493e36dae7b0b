"""Copies and renames blobs within an account.

Azure's plain Copy Blob runs in the background. It empties the target at once, and leaves it empty if it
fails. So modfs copies a small blob with the synchronous form of that call instead. Any other blob is
staged block by block, and then published by one request, as an upload is.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
from urllib.parse import quote

from modfs.plugin import CopyRequest, FileChangedError, Info, ReadRequest, WriteRequest
from modfs.plugin.http import RefusedError, Request, Response, split_url
from modfs_plugins.azure.account import Blob
from modfs_plugins.azure.api import Api
from modfs_plugins.azure.blobs import Blobs, describe
from modfs_plugins.azure.signing import source_headers
from modfs_plugins.azure.uploads import BlobUpload, attribute_headers, publish, with_original_case

_MAX_SYNCHRONOUS_BYTES = 256 << 20
_PLACEMENT = {"storage_class", "encryption"}
_COPY_SECONDS = 600.0  # The service sends nothing while it copies.


class Copies:
    def __init__(self, api: Api, blobs: Blobs, part_size: int) -> None:
        self._api, self._blobs, self._part_size = api, blobs, part_size

    async def copy(self, source: str, target: str, request: CopyRequest) -> Info:
        origin, blob = self._api.find(source), self._api.find(target)
        if origin.account.url != blob.account.url:
            raise io.UnsupportedOperation("the blobs are in different accounts")
        head = await self._blobs.head(source)
        info = describe(head, head.length)
        if info.version != request.source.version:
            raise FileChangedError
        headers = {name: value for name, value in info.properties.items() if name not in _PLACEMENT}
        properties = headers | dict(request.properties or {})
        same = WriteRequest(
            exclusive=request.exclusive,
            content_type=info.content_type,
            content_encoding=info.content_encoding,
            metadata=info.metadata,
            properties=properties,
            size=info.size,
        )
        kept = await self._blobs.tags(source, head)
        changes_headers = any(
            properties[name] != headers.get(name) for name in properties.keys() - _PLACEMENT
        )
        is_block_blob = head.headers.get("x-ms-blob-type", "BlockBlob") == "BlockBlob"
        if (info.size or 0) <= _MAX_SYNCHRONOUS_BYTES and is_block_blob and not changes_headers:
            # A firewall, or a server that lacks the synchronous copy, refuses it before anything has changed.
            # The blob is then copied in blocks.
            with contextlib.suppress(RefusedError):
                return await self._copy_at_once(source, target, head, same, kept)
        return await self._copy_in_blocks(source, target, head, same, kept)

    async def _copy_at_once(
        self, source: str, target: str, head: Response, request: WriteRequest, tags: dict[str, str]
    ) -> Info:
        api, info = self._api, describe(head, head.length)
        headers = with_original_case(attribute_headers(request), head) | tags | {"x-ms-requires-sync": "true"}
        headers |= await source_headers(api, api.find(source), info.version)
        call = Request("PUT", api.url(api.find(target)), headers, timeout=_COPY_SECONDS)

        def described(reply: Response) -> Info:
            if reply.headers.get("x-ms-copy-status", "success") != "success":
                raise OSError(errno.EIO, "the service did not finish the copy")
            return Info(size=info.size, version=reply.headers.get("etag", "").strip('"') or None)

        try:
            return await publish(api, self._blobs, target, call, request, described)
        except FileExistsError:
            # Azure gives the same error whether the condition on the source or on the target failed. A stat
            # of the source shows which it was.
            if (await self._blobs.stat(source)).version != info.version:
                raise FileChangedError from None
            raise

    async def _copy_in_blocks(
        self, source: str, target: str, head: Response, request: WriteRequest, kept: dict[str, str]
    ) -> Info:
        api, info = self._api, describe(head, head.length)
        size = info.size or 0
        if "md5" in info.checksums and size:
            kept = kept | {"x-ms-blob-content-md5": head.headers["content-md5"]}
        upload = BlobUpload(api, self._blobs, target, request, self._part_size, kept, head)
        # This is cleared if the service cannot read the source, and we then relay the blocks ourselves.
        can_fetch = True

        async def copy_block(span: range, number: int) -> str:
            nonlocal can_fetch
            if can_fetch:
                origin = await source_headers(api, api.find(source), info.version)
                try:
                    return await upload.stage(
                        number, origin | {"x-ms-source-range": f"bytes={span[0]}-{span[-1]}"}
                    )
                except RefusedError:
                    can_fetch = False
            data = await api.context.retry_async(lambda: self._download(source, info, span))
            return await upload.put_part(number, span.start, data, span.stop == size)

        try:
            for start in range(0, size, upload.part_size):
                await upload.add_part(
                    functools.partial(copy_block, range(start, min(size, start + upload.part_size)))
                )
            upload.copied_bytes = size
            return await upload.commit()
        except BaseException:
            await upload.abort()
            raise

    async def _download(self, path: str, info: Info, span: range) -> memoryview:
        timeout = self._api.context.timeout
        request = ReadRequest(start=span.start, length=len(span), version=info.version, timeout=timeout)
        download = await self._blobs.read(path, request)
        data = b"".join(download.body)  # type: ignore[arg-type]
        if download.info.version != info.version or len(data) != len(span):
            raise FileChangedError
        return memoryview(data)

    async def rename(self, source: str, target: str, request: CopyRequest) -> None:
        """In a hierarchical account, renames a file or a directory in one step, with its owner and ACL."""
        api = self._api
        origin, blob = api.find(source.removesuffix("/")), api.find(target.removesuffix("/"))
        if origin.account.url != blob.account.url or not blob.account.lake_url or not blob.name:
            raise io.UnsupportedOperation("the service cannot rename this")
        if "x-ms-resource-type" not in (await self._blobs.head(source.removesuffix("/"))).headers:
            raise io.UnsupportedOperation("the account is not hierarchical")
        headers = {"x-ms-rename-source": origin.account.with_sas(quote(f"/{origin.container}/{origin.name}"))}
        if request.exclusive or request.source.is_dir:
            headers["If-None-Match"] = "*"
        if not request.source.is_dir:
            headers["x-ms-source-if-match"] = f'"{request.source.version}"'
        url = blob.account.lake_url + api.url(blob, mode="legacy").removeprefix(blob.account.url)
        await self._make_parent(blob)
        try:
            await api.send(Request("PUT", url, headers))
        except PermissionError as error:
            # A copy and a delete through the blob host would lose the owner and the ACL.
            advice = (
                f"a rename goes to the account's dfs host, {split_url(url)[0].host}, which needs its own "
                "firewall rule or private endpoint; without one, copy and then delete"
            )
            raise PermissionError(errno.EACCES, f"{error.strerror}; {advice}") from None
        except FileExistsError:
            if request.exclusive:
                raise
            # The core has checked that the target directory is empty. The DELETE fails if it no longer is.
            await api.send(Request("DELETE", api.url(blob)))
            await api.send(Request("PUT", url, headers))

    async def _make_parent(self, blob: Blob) -> None:
        """Unlike a write, a rename needs its target's directory to be there."""
        if parent := blob.name.rpartition("/")[0]:
            url = self._api.url(blob._replace(name=parent))
            if (await self._api.send(Request("HEAD", url), accept=(404,))).status == 404:
                headers = {
                    "x-ms-blob-type": "BlockBlob",
                    "x-ms-meta-hdi_isfolder": "true",
                    "If-None-Match": "*",
                }
                await self._api.send(Request("PUT", url, headers), accept=(409, 412))
