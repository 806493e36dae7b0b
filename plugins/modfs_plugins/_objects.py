"""What GCS's XML API has in common with S3."""

from __future__ import annotations

import base64
import errno
import hashlib
import os
import re
from collections.abc import Sequence
from xml.sax.saxutils import escape

from modfs.plugin import FileChangedError, WriteRequest
from modfs.plugin.http import Response, malformed

MIB = 1 << 20
MIN_PART_SIZE = 5 * MIB
WRITE_ID = "modfs-write-id"
HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
is_url_safe = re.compile(r"[A-Za-z0-9/._~-]*").fullmatch  # ten times as quick as quote


def check_part_size(part_size: object) -> int:
    if not isinstance(part_size, int) or not MIN_PART_SIZE <= part_size <= 5 << 30 or part_size % (MIB // 4):
        raise ValueError(f"part_size must be a multiple of 256 KiB from 5 MiB to 5 GiB, not {part_size!r}")
    return part_size


def md5_header(data: bytes | memoryview) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def completion_xml(etags: Sequence[str]) -> bytes:
    parts = (
        f"<Part><PartNumber>{n}</PartNumber><ETag>{escape(e)}</ETag></Part>" for n, e in enumerate(etags, 1)
    )
    return f"<CompleteMultipartUpload>{''.join(parts)}</CompleteMultipartUpload>".encode()


def receipt(response: Response) -> str:
    if "etag" not in response.headers:
        raise malformed("no ETag for what was uploaded")
    return response.headers["etag"]


def marked_metadata(request: WriteRequest) -> dict[str, str]:
    """A conditional write signs its object, as two racers may well write the same bytes."""
    metadata = dict(request.metadata or {})
    if request.exclusive or request.if_version is not None:
        metadata[WRITE_ID] = os.urandom(12).hex()
    return metadata


def conflict(request: WriteRequest) -> OSError:
    if request.exclusive:
        return FileExistsError(errno.EEXIST, "File exists")
    return FileChangedError(errno.ESTALE, f"the file is no longer at version {request.if_version!r}")
