"""Helpers that the S3 and GCS plugins share, because GCS's XML API follows S3's."""

from __future__ import annotations

import base64
import binascii
import contextlib
import errno
import os
import re
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

from modfs.plugin import Context, FileChangedError, WriteRequest
from modfs.plugin.http import Checksum, Response, malformed

MIB = 1 << 20
MIN_PART_SIZE = 5 * MIB
#: A store may send nothing for this long while it copies or joins large objects.
SLOW_CALL_SECONDS = 600.0
# This metadata key holds the random id of a conditional write. See ``Commit``.
WRITE_ID = "modfs-write-id"
CONTENT_HEADERS = {
    "cache_control": "cache-control",
    "content_disposition": "content-disposition",
    "content_language": "content-language",
}
_DIGEST_SIZES = {"crc32c": 4, "crc32": 4, "crc64nvme": 8, "md5": 16, "sha1": 20, "sha256": 32}
HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
# Most names need no escaping, and this test is ten times as quick as calling quote.
is_url_safe = re.compile(r"[A-Za-z0-9/._~-]*").fullmatch


def check_part_size(part_size: object) -> int:
    if not isinstance(part_size, int) or not MIN_PART_SIZE <= part_size <= 5 << 30 or part_size % (MIB // 4):
        raise ValueError(
            f"part_size must be an int, a multiple of 256 KiB from 5 MiB to 5 GiB, not {part_size!r}"
        )
    return part_size


def checksum_header(kind: str, data: bytes | memoryview) -> str:
    return to_base64(Checksum(kind, data).hexdigest())


async def md5_header(context: Context, data: bytes | memoryview) -> str:
    """A long MD5 would hold up the loop, so it goes to a worker."""
    if len(data) <= MIB // 4:
        return checksum_header("md5", data)
    return await context.submit_async(lambda: checksum_header("md5", data))


def to_base64(digits: str) -> str:
    return base64.b64encode(bytes.fromhex(digits)).decode()


def checksums(**in_base64: str | None) -> dict[str, str]:
    """Converts checksums from base64 to hex, and leaves out any that is malformed or has the wrong length.

    For example, a multipart object may have a checksum that is computed from the checksums of its parts. That
    value ends in "-N", and is left out.
    """
    found = {}
    for kind, text in in_base64.items():
        try:
            digest = binascii.a2b_base64(text or "", strict_mode=True)
        except ValueError:
            continue
        if len(digest) == _DIGEST_SIZES[kind]:
            found[kind] = digest.hex()
    return found


def properties_in(headers: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    """Returns the properties that the headers hold, decoded as UTF-8.

    Headers are read as Latin-1 but sent as UTF-8, so a non-ASCII value would otherwise grow each time the
    object is rewritten.
    """
    found = {}
    for name, header in names.items():
        if (value := headers.get(header)) is not None:
            found[name] = as_utf8(value)
    return found


def as_utf8(header_value: str) -> str:
    if header_value.isascii():
        return header_value
    with contextlib.suppress(UnicodeError):
        return header_value.encode("latin-1").decode()
    return header_value


def completion_xml(receipts: Sequence[str]) -> bytes:
    parts = (
        f"<Part><PartNumber>{number}</PartNumber>{receipt}</Part>"
        for number, receipt in enumerate(receipts, 1)
    )
    return f"<CompleteMultipartUpload>{''.join(parts)}</CompleteMultipartUpload>".encode()


def element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def etag_of(response: Response) -> str:
    if "etag" not in response.headers:
        raise malformed("no ETag for what was uploaded")
    return response.headers["etag"]


def temporary_beside(path: str) -> str:
    """Returns a new name in the same folder, of the form that copies and syncs know to skip."""
    return f"{path.rpartition('/')[0]}/.modfs-{os.urandom(8).hex()}.tmp"


def conflict(request: WriteRequest) -> OSError:
    if request.exclusive:
        return FileExistsError(errno.EEXIST, "File exists")
    return FileChangedError(errno.ESTALE, f"the file is no longer at version {request.if_version!r}")
