"""Uploads a blob with one PUT, or by staging blocks and then committing their list.

Staged blocks are invisible to readers, so the blob changes only with the final request, which carries the
write's conditions. An append lists the old blob's committed blocks before the new ones.

Azure has no upload sessions, so all writers of a name share its uncommitted blocks. Each upload therefore
starts its block ids with random bytes.
"""

from __future__ import annotations

import base64
import dataclasses
import errno
import os
import re
from collections.abc import Callable, Mapping, Sequence

from modfs.plugin import FileChangedError, Info, WriteRequest
from modfs.plugin.http import AsyncCommit, AsyncPartUpload, Checksum, Request, Response, expecting
from modfs_plugins.azure.api import Api, BlockIdError, NameRefusedError
from modfs_plugins.azure.blobs import FOLDER, META, WRITE_ID, Blobs, describe

# All uncommitted blocks of a blob need ids of the same length, whoever sent them, so we use adlfs's length.
_BLOCK_ID_BYTES = 32
# An id needs two bytes for the block's number, and enough random bytes to tell two uploads apart.
LEAST_BLOCK_ID_BYTES = 6
_QUICK_MD5_BYTES = 1 << 18  # A longer MD5 would hold up the loop.
_STORED = "x-ms-blob-"
_HEADERS = {"storage_class": "x-ms-access-tier", "encryption": "x-ms-encryption-scope"}


def _in_base64(checksum: Checksum) -> str:
    return base64.b64encode(bytes.fromhex(checksum.hexdigest())).decode()


def attribute_headers(request: WriteRequest) -> dict[str, str]:
    given = {"content_type": request.content_type, "content_encoding": request.content_encoding}
    headers = {
        _HEADERS.get(name) or _STORED + name.replace("_", "-"): value
        for name, value in {**given, **(request.properties or {})}.items()
        if value
    }
    for key, value in (request.metadata or {}).items():
        if not re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII):
            raise ValueError(f"Azure takes only letters, digits and '_' in a key of metadata, not {key!r}")
        if headers.setdefault(META + key.lower(), value) != value:
            raise ValueError(f"Azure cannot keep two keys of metadata that differ only in case: {key!r}")
    for name, value in headers.items():
        if not value.isascii() or value != value.strip():
            raise ValueError(f"Azure keeps {name} as a header, so it must be ASCII with no space at its ends")
    return headers


def with_original_case(headers: Mapping[str, str], old: Response | None) -> dict[str, str]:
    """Azure keeps the case of the keys of metadata, so a rewrite spells them as the old blob does."""
    return {
        META + old.spelling(name)[len(META) :] if old and name.startswith(META) else name: value
        for name, value in headers.items()
    }


async def publish(
    api: Api,
    blobs: Blobs,
    path: str,
    call: Request,
    request: WriteRequest,
    described: Callable[[Response], Info],
) -> Info:
    """Sends the request that makes a blob appear, under the write's conditions."""
    commit = AsyncCommit(api.context, request, lambda: blobs.stat(path), marks_all=True)
    headers = {**call.headers, META + WRITE_ID: str(commit.write_id)}
    if request.exclusive:
        headers["If-None-Match"] = "*"
    if request.if_version is not None:
        if not re.fullmatch(r"\w+", request.if_version, re.ASCII):
            raise FileChangedError(f"the file is not at version {request.if_version!r}")
        headers["If-Match"] = f'"{request.if_version}"'

    async def send() -> Info:
        try:
            return described(await api.send(dataclasses.replace(call, headers=headers)))
        except FileNotFoundError as error:
            if request.if_version is None or "container" in (error.strerror or ""):
                raise
            raise FileChangedError from error

    return await commit.publish(send)


class BlobUpload(AsyncPartUpload):
    """Uploads one block blob.

    ``kept`` holds extra headers for the blob. ``old`` is the HEAD reply of the blob that is being copied or
    appended to, and gives the case of the metadata keys. ``base`` holds the size and the block ids of a blob
    to extend.
    """

    def __init__(
        self, api: Api, blobs: Blobs, path: str, request: WriteRequest, part_size: int,
        kept: Mapping[str, str], old: Response | None = None, base: tuple[int, Sequence[str]] = (0, ()),
    ) -> None:  # fmt: skip
        super().__init__(api.context, part_size, request)
        self._api, self._blobs, self._path, self._request = api, blobs, path, request
        #: ``copied_bytes`` counts the bytes that do not pass through ``write``, and so are not in our MD5.
        self.copied_bytes, self._base_blocks = base
        self._blob = api.find(path)
        self._headers = with_original_case(attribute_headers(request), old) | dict(kept)
        if path.endswith("/"):
            self._headers[META + FOLDER] = "true"
        self._md5 = Checksum("md5")
        self._id_bytes = len(base64.b64decode(base[1][0])) if base[1] else _BLOCK_ID_BYTES
        # Our block ids start with these bytes, so that no other writer's block is mistaken for ours.
        self._random = os.urandom(64)

    async def write(self, data: memoryview) -> None:
        await self._hash(self._md5, data)
        await super().write(data)

    async def _hash(self, md5: Checksum, data: memoryview) -> Checksum:
        if len(data) <= _QUICK_MD5_BYTES:
            md5.update(data)
        else:
            await self.context.submit_async(lambda: md5.update(data))
        return md5

    async def _publish(self, url: str, more: Mapping[str, str], body: bytes | memoryview) -> Info:
        call = Request("PUT", url, {**self._headers, **more}, body)
        return await publish(self._api, self._blobs, self._path, call, self._request, self._described)

    def _described(self, reply: Response) -> Info:
        stored = {name.lower().removeprefix(_STORED): value for name, value in self._headers.items()}
        stored |= {name: reply.headers.get(name, "") for name in ("etag", "last-modified")}
        info = describe(Response(200, stored, b""), self.copied_bytes + self.size)
        return (
            info if self.copied_bytes else dataclasses.replace(info, checksums={"md5": self._md5.hexdigest()})
        )

    async def put_whole(self, data: memoryview) -> Info:
        if self._base_blocks:
            return await self.finish([await self.put_part(1, 0, data, True)] if data else [])
        headers = {"x-ms-blob-type": "BlockBlob", "Content-MD5": _in_base64(self._md5)}
        try:
            return await self._publish(self._api.url(self._blob), headers, data)
        except NameRefusedError:
            if not self._path.endswith("/"):
                raise
        # In a hierarchical account a directory's name has no trailing slash. The write is exclusive so that
        # it cannot replace a file of that name.
        if not await self._blobs.is_folder(self._path):
            self._path = self._path[:-1]
            self._request = dataclasses.replace(self._request, exclusive=True)
            try:
                await self._publish(self._api.url(self._api.find(self._path)), headers, data)
            except FileExistsError:
                if not await self._blobs.is_folder(
                    self._path
                ):  # Another caller may just have made the directory.
                    raise
        return Info(size=0)

    async def put_part(self, number: int, offset: int, data: memoryview, is_last: bool) -> str:
        return await self.stage(
            number, {"Content-MD5": _in_base64(await self._hash(Checksum("md5"), data))}, data
        )

    async def stage(self, number: int, headers: Mapping[str, str], data: bytes | memoryview = b"") -> str:
        scope = {key: value for key, value in self._headers.items() if key == _HEADERS["encryption"]}

        async def put() -> str:
            name = base64.b64encode(self._random[: self._id_bytes - 2] + number.to_bytes(2)).decode()
            url = self._api.url(self._blob, comp="block", blockid=name)
            await self._api.send(Request("PUT", url, {**scope, **headers}, data))
            return f"<Latest>{name}</Latest>"

        try:
            return await self.context.retry_async(put)
        except BlockIdError:
            self._id_bytes = await self.context.retry_async(self._length_of_other_ids)
            return await self.context.retry_async(put)

    async def _length_of_other_ids(self) -> int:
        """Returns the id length of the blocks that another client's interrupted upload has left.

        Azure keeps such blocks for a week, and refuses ids of any other length in the meantime.
        """
        url = self._api.url(self._blob, comp="blocklist", blocklisttype="all")
        root = (await self._api.send(Request("GET", url))).xml()
        name = root.findtext("UncommittedBlocks/Block/Name") or root.findtext("CommittedBlocks/Block/Name")
        with expecting("list of blocks"):
            length = len(base64.b64decode(name or ""))
        if length < LEAST_BLOCK_ID_BYTES or self._base_blocks:
            reason = (
                "another upload has left blocks whose ids ours cannot match; write the blob anew, in one part"
            )
            raise OSError(errno.EBUSY, reason)
        return length

    async def finish(self, receipts: list[str]) -> Info:
        blocks = "".join([*(f"<Committed>{name}</Committed>" for name in self._base_blocks), *receipts])
        headers = {} if self.copied_bytes else {"x-ms-blob-content-md5": _in_base64(self._md5)}
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'.encode()
        return await self._publish(self._api.url(self._blob, comp="blocklist"), headers, body)
