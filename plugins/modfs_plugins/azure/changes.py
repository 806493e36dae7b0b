"""Creating, appending to, copying and deleting blobs."""

from __future__ import annotations

import base64
import errno
import io
import time
import warnings

from modfs.plugin import AppendRequest, CopyRequest, DeleteRequest, FileChangedError, WriteRequest
from modfs.plugin.http import Request, expecting
from modfs_plugins.azure.api import Api
from modfs_plugins.azure.blobs import Blobs, describe
from modfs_plugins.azure.uploads import BLOCK_ID_BYTES, BlobUpload, attribute_headers, publish

_MAX_KEPT_BLOCKS = 40_000  # of 50,000, which leaves room for an upload's
_POLL_SECONDS = 0.25


class Changes:
    def __init__(self, api: Api, blobs: Blobs, part_size: int) -> None:
        self._api, self._blobs, self._part_size = api, blobs, part_size

    def _tags(self, path: str) -> dict[str, str]:
        try:
            head = self._blobs.head(path)
        except FileNotFoundError:
            raise FileChangedError(errno.ESTALE, "the file no longer exists") from None
        if (kind := head.headers.get("x-ms-blob-type", "BlockBlob")) != "BlockBlob":
            raise io.UnsupportedOperation(f"modfs appends only to block blobs, and this one's type is {kind}")
        return self._blobs.tags(path, head)

    def create(self, path: str, request: WriteRequest) -> BlobUpload:
        """With an AppendRequest, the core sends the old bytes again."""
        tags = self._tags(path) if isinstance(request, AppendRequest) else {}
        return BlobUpload(self._api, self._blobs, path, request, self._part_size, tags)

    def append(self, path: str, request: AppendRequest) -> BlobUpload:
        if (size := (request.base and request.base.size) or 0) < self._part_size:
            raise io.UnsupportedOperation("a small blob is written again, and so keeps an MD5")
        tags = self._tags(path)
        url = self._api.url(self._api.find(path), comp="blocklist", blocklisttype="committed")
        root = self._api.send(Request("GET", url)).xml()
        with expecting("list of blocks"):
            names = [block.findtext("Name", "") for block in root.iter("Block")]
            lengths = {len(base64.b64decode(name, validate=True)) for name in names}
        if lengths != {BLOCK_ID_BYTES} or len(names) > _MAX_KEPT_BLOCKS:
            raise io.UnsupportedOperation("the blob has no blocks that ours could follow")
        return BlobUpload(self._api, self._blobs, path, request, self._part_size, tags, (size, names))

    def copy(self, source: str, target: str, request: CopyRequest) -> None:
        api, origin, blob = self._api, self._api.find(source), self._api.find(target)
        info = describe(head := self._blobs.head(source), head.length)
        # The service carries the source's other properties over, so asking for them again changes nothing.
        given = {
            name: value
            for name, value in (request.properties or {}).items()
            if name == "storage_class" or value != info.properties.get(name)
        }
        if (
            origin.account.url != blob.account.url
            or given.keys() - {"storage_class"}
            or "encryption" in info.properties
        ):
            if head.headers.get("x-ms-tag-count", "0") != "0":
                warnings.warn(f"{target} is streamed, and so lacks its source's tags", RuntimeWarning, 2)
            raise io.UnsupportedOperation("the service cannot make this copy")
        if info.version != request.source.version:
            raise FileChangedError
        is_near = origin.container == blob.container
        kept = {name: value for name, value in info.properties.items() if is_near and name == "storage_class"}
        same = WriteRequest(exclusive=request.exclusive, metadata=info.metadata, properties={**kept, **given})
        headers = attribute_headers(same) | self._blobs.tags(source, head)
        headers["x-ms-copy-source"] = origin.account.with_sas(api.url(origin))
        headers["x-ms-source-if-match"] = f'"{info.version}"'
        try:
            reply = publish(api, self._blobs, target, Request("PUT", api.url(blob), headers), same)
        except FileExistsError:
            if self._blobs.stat(source).version != info.version:  # either condition fails in the same way
                raise FileChangedError from None
            raise
        copy_id = reply.headers.get("x-ms-copy-id")
        while (status := reply.headers.get("x-ms-copy-status")) == "pending":
            time.sleep(_POLL_SECONDS)
            reply = api.context.retry(lambda: self._blobs.head(target))
        if status != "success" or reply.headers.get("x-ms-copy-id") != copy_id:
            detail = reply.headers.get("x-ms-copy-status-description", "its target was replaced")
            raise OSError(errno.EIO, f"the service did not finish the copy: {detail}")

    def delete(self, path: str, request: DeleteRequest) -> None:
        headers = {"x-ms-delete-snapshots": "include"}
        headers |= {"If-Match": f'"{request.if_version}"'} if request.if_version else {}
        if not (blob := self._api.find(path)).name:
            raise FileNotFoundError
        if not path.endswith("/") and not request.if_version and self._blobs.is_folder(path):
            raise IsADirectoryError
        try:
            self._api.send(Request("DELETE", self._api.url(blob), headers))
        except FileNotFoundError:
            if not (path.endswith("/") and self._blobs.is_folder(path)):
                raise
            self._api.send(Request("DELETE", self._api.url(self._api.find(path[:-1]))))
