"""Creating, appending to, copying and deleting objects."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import re
from collections.abc import Sequence
from xml.sax.saxutils import escape

from modfs.plugin import (
    AppendRequest,
    CopyRequest,
    DeleteRequest,
    FileChangedError,
    WriteRequest,
)
from modfs.plugin.http import (
    RefusedError,
    Request,
)
from modfs_plugins._objects import (
    MIN_PART_SIZE,
    md5_header,
)
from modfs_plugins.s3.api import Api, split_path, target
from modfs_plugins.s3.objects import Objects, quoted
from modfs_plugins.s3.uploads import COPY_PART_SIZE, S3Upload, copy_source_headers

_NOT_FOR_XML = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\ufffe\uffff]|^\s|\s$")


class Changes:
    def __init__(self, api: Api, objects: Objects, part_size: int) -> None:
        self._api, self._objects, self._part_size = api, objects, part_size

    def create(self, path: str, request: WriteRequest) -> S3Upload:
        return S3Upload(self._api, self._objects, path, request, self._part_size)

    def append(self, path: str, request: AppendRequest) -> S3Upload:
        if request.base is None or (request.base.size or 0) < MIN_PART_SIZE:
            raise io.UnsupportedOperation("the object is too small to be a part")
        upload = self.create(path, request)
        try:
            upload.copy_from(path, request.base)
        except BaseException:
            upload.abort()
            raise
        return upload

    def copy(self, source: str, destination: str, request: CopyRequest) -> None:
        info = request.source
        if not request.exclusive and (info.size or 0) <= 4 * COPY_PART_SIZE:
            self._api.document(Request("PUT", target(destination), copy_source_headers(source, info)))
            return
        # Compatible stores ignore a condition on a plain copy, but heed it on completion.
        same = WriteRequest(
            exclusive=request.exclusive,
            content_type=info.content_type,
            content_encoding=info.content_encoding,
            metadata=info.metadata,
        )
        upload = self.create(destination, same)
        try:
            upload.copy_from(source, info)
            upload.commit()
        except BaseException:
            upload.abort()
            raise

    def delete(self, path: str, request: DeleteRequest) -> None:
        # S3 deletes a missing key without complaint, and some stores ignore If-Match here.
        with contextlib.suppress(PermissionError):
            head = self._api.send(Request("HEAD", target(path)))
            if request.if_version not in (None, head.headers.get("etag", "").strip('"')):
                raise FileChangedError(errno.ESTALE, "the file has changed, so it was not deleted")
        condition = {} if request.if_version is None else {"If-Match": quoted(request.if_version)}
        try:
            self._api.send(Request("DELETE", target(path), condition))
        except RefusedError as error:
            if not condition or error.status != 501:
                raise
            self._api.send(Request("DELETE", target(path)))

    def delete_many(self, paths: Sequence[str]) -> dict[str, OSError]:
        """Whatever is returned, the core tries again one by one."""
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
            headers = {"Content-MD5": md5_header(body), "Content-Type": "application/xml"}
            try:
                root = self._api.document(Request("POST", target(bucket, {"delete": ""}), headers, body))
                failed = [error.findtext("Key", "") for error in root.iterfind("Error")]
            except (RefusedError, PermissionError):
                failed = keys
            # A key that came back mangled cannot be told from the others.
            failed = failed if set(failed) <= set(keys) else keys
            left.update((f"{bucket}/{key}", OSError(errno.EIO, "not deleted")) for key in failed)
        return left
