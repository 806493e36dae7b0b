"""Creating, appending to and deleting blobs."""

from __future__ import annotations

import base64
import errno
import io

from modfs.plugin import AppendRequest, DeleteRequest, FileChangedError, WriteRequest
from modfs.plugin.http import Request, Response, expecting
from modfs_plugins.azure.api import Api, NameRefusedError
from modfs_plugins.azure.blobs import Blobs
from modfs_plugins.azure.uploads import LEAST_BLOCK_ID_BYTES, BlobUpload

_MAX_KEPT_BLOCKS = 40_000  # Azure allows 50,000 blocks, so this limit leaves room for the appended ones.


class Changes:
    def __init__(self, api: Api, blobs: Blobs, part_size: int) -> None:
        self._api, self._blobs, self._part_size = api, blobs, part_size

    async def _old(self, path: str) -> tuple[dict[str, str], Response]:
        """Returns the tags and the headers of a blob that is to be appended to."""
        try:
            head = await self._blobs.head(path)
        except FileNotFoundError:
            raise FileChangedError(errno.ESTALE, "the file no longer exists") from None
        if (kind := head.headers.get("x-ms-blob-type", "BlockBlob")) != "BlockBlob":
            raise io.UnsupportedOperation(f"modfs appends only to block blobs, and this one's type is {kind}")
        return await self._blobs.tags(path, head), head

    async def create(self, path: str, request: WriteRequest) -> BlobUpload:
        """Starts an upload. For an AppendRequest, the core itself writes the old bytes again."""
        tags, head = await self._old(path) if isinstance(request, AppendRequest) else ({}, None)
        return BlobUpload(self._api, self._blobs, path, request, self._part_size, tags, head)

    async def append(self, path: str, request: AppendRequest) -> BlobUpload:
        if (size := (request.base and request.base.size) or 0) < self._part_size:
            raise io.UnsupportedOperation("a small blob is written again, and so keeps an MD5")
        tags, head = await self._old(path)
        url = self._api.url(self._api.find(path), comp="blocklist", blocklisttype="committed")
        root = (await self._api.send(Request("GET", url))).xml()
        with expecting("list of blocks"):
            names = [block.findtext("Name", "") for block in root.iter("Block")]
            lengths = {len(base64.b64decode(name, validate=True)) for name in names}
        if len(lengths) != 1 or min(lengths) < LEAST_BLOCK_ID_BYTES or len(names) > _MAX_KEPT_BLOCKS:
            raise io.UnsupportedOperation("the blob has no blocks that ours could follow")
        return BlobUpload(self._api, self._blobs, path, request, self._part_size, tags, head, (size, names))

    async def delete(self, path: str, request: DeleteRequest) -> None:
        headers = {"x-ms-delete-snapshots": "include"}
        headers |= {"If-Match": f'"{request.if_version}"'} if request.if_version else {}
        if not (blob := self._api.find(path)).name:
            raise FileNotFoundError
        if not path.endswith("/") and not request.if_version and await self._blobs.is_folder(path):
            raise IsADirectoryError
        try:
            await self._api.send(Request("DELETE", self._api.url(blob), headers))
        except (FileNotFoundError, NameRefusedError):
            if not path.endswith("/"):
                raise
            # The directory may instead be stored as a blob whose name has no trailing slash. The request that
            # deletes such a blob must not have the header about snapshots.
            if not await self._blobs.is_folder(path):
                raise FileNotFoundError from None
            await self._api.send(Request("DELETE", self._api.url(self._api.find(path[:-1]))))
