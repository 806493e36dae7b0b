"""Creating, appending to, copying and deleting objects."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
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
    carried,
    checksum_header,
    conflict,
)
from modfs_plugins.s3.api import Api, split_path, target
from modfs_plugins.s3.objects import Objects, describe, quoted
from modfs_plugins.s3.uploads import S3Upload, copy_source_headers, property_headers

_NOT_FOR_XML = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\ufffe\uffff]|^\s|\s$")


COPY_PART_SIZE = 256 * MIB
_MAX_COPIED_PARTS = 5000  # leaves room for what is appended
_ALSO_KEPT = ("expires", "x-amz-website-redirect-location")


def _overridden(kept: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    stale = ("kms_key", "encryption") if "kms_key" in given or given.get("encryption") == "AES256" else ()
    return {**{name: value for name, value in kept.items() if name not in stale}, **given}


@contextlib.contextmanager
def _aborting(upload: S3Upload) -> Iterator[None]:
    try:
        yield
    except BaseException:
        upload.abort()
        raise


class Changes:
    def __init__(self, api: Api, objects: Objects, part_size: int) -> None:
        self._api, self._objects, self._part_size = api, objects, part_size
        self._encrypted: set[str] = set()  # buckets in which an ETag was seen to be no MD5

    def _kept(self, path: str, version_id: str | None = None) -> tuple[Info, dict[str, str]]:
        """Returns an object's Info, and the headers for what it has beyond that."""
        head = self._objects.head(path, version_id)
        kept = {name: head.headers[name] for name in _ALSO_KEPT if name in head.headers}
        if tags := self._objects.tags(path, version_id, head):
            kept["x-amz-tagging"] = tags
        return describe(head, head.length), kept

    def create(self, path: str, request: WriteRequest) -> S3Upload:
        """With an AppendRequest, the core sends the old bytes again."""
        try:
            kept = self._kept(path)[1] if isinstance(request, AppendRequest) else None
        except FileNotFoundError:
            raise conflict(request) from None
        return S3Upload(self._api, self._objects, path, request, self._part_size, kept)

    def append(self, path: str, request: AppendRequest) -> S3Upload:
        """Some stores want parts of one size, so the old object's last bytes come down and go up again."""
        if (base := request.base) is None or (size := base.size or 0) < self._part_size:
            raise io.UnsupportedOperation("the object is smaller than a part")
        part_size = max(self._part_size, -(-size // _MAX_COPIED_PARTS // MIB) * MIB)
        upload = S3Upload(
            self._api, self._objects, path, request, part_size, self._kept(path)[1], has_copies=True
        )
        with _aborting(upload):
            upload.copy_from(copy_source_headers(path, base, None), size, at := size - size % part_size)
            while at < size:
                wanted = ReadRequest(
                    start=at, length=size - at, version=base.version, timeout=self._api.context.timeout
                )
                download = self._objects.read(path, wanted)
                if (
                    download.info.version != base.version
                    or not download.span
                    or isinstance(download.body, bytes)
                ):
                    raise conflict(request)
                upload.write(data := memoryview(b"".join(download.body)))  # type: ignore[arg-type]
                at += len(data)
        return upload

    def copy(self, source: str, destination: str, request: CopyRequest) -> None:
        info, bucket = request.source, split_path(source)[0]
        origin, given = copy_source_headers(source, info, request.version_id), dict(request.properties or {})
        is_plain = not request.exclusive and (info.size or 0) <= 4 * COPY_PART_SIZE
        is_plain &= given.keys().isdisjoint(CONTENT_HEADERS)
        if is_plain and info.metadata is None and bucket == split_path(destination)[0]:
            # A listing does not show a KMS key. Under one, an ETag is no MD5, so a copy's differs.
            if bucket not in self._encrypted and len(info.version or "") == 32:
                if self._copy_plainly(source, destination, origin, info, given) == info.version:
                    return
                self._encrypted.add(bucket)
            info = self._objects.stat(source)
        if is_plain:
            self._copy_plainly(source, destination, origin, info, given)
            return
        # Compatible stores ignore a condition on a plain copy, but heed it on completion.
        info, kept = self._kept(source, request.version_id)
        if info.version != request.source.version:
            raise FileChangedError
        same = WriteRequest(
            exclusive=request.exclusive,
            content_type=info.content_type,
            content_encoding=info.content_encoding,
            metadata=info.metadata,
            properties=_overridden(carried(info.properties, source, destination), given),
            size=(size := info.size or 0),
        )
        upload = S3Upload(
            self._api, self._objects, destination, same, COPY_PART_SIZE, kept, has_copies=size > 0
        )
        with _aborting(upload):
            upload.copy_from(origin, size, size)
            upload.commit()

    def _copy_plainly(
        self, source: str, destination: str, origin: dict[str, str], info: Info, given: dict[str, str]
    ) -> str:
        """S3 carries over the content headers, the metadata and the tags, but not the class or the key."""
        kept = {name: value for name, value in info.properties.items() if name not in CONTENT_HEADERS}
        kept = carried(kept, source, destination)
        request = Request("PUT", target(destination), origin | property_headers(_overridden(kept, given)))
        return self._api.document(request).findtext("ETag", "").strip('"')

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
            if not condition or error.status not in (400, 501):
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
            headers = {"Content-MD5": checksum_header("md5", body), "Content-Type": "application/xml"}
            try:
                root = self._api.document(Request("POST", target(bucket, {"delete": ""}), headers, body))
                failed = [error.findtext("Key", "") for error in root.iterfind("Error")]
            except (RefusedError, PermissionError):
                failed = keys
            # A key that came back mangled cannot be told from the others.
            failed = failed if set(failed) <= set(keys) else keys
            left.update((f"{bucket}/{key}", OSError(errno.EIO, "not deleted")) for key in failed)
        return left
