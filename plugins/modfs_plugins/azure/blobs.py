"""Reading and listing blobs."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
from urllib.parse import quote, unquote, urlencode
from xml.etree.ElementTree import Element

from modfs.plugin import Download, Info, ListRequest, Page, ReadRequest
from modfs.plugin.http import Request, Response, expecting, malformed
from modfs_plugins.azure.api import Api

META, WRITE_ID, FOLDER = "x-ms-meta-", "modfs_write_id", "hdi_isfolder"
_PROPERTIES = {
    "cache_control": "cache-control",
    "content_disposition": "content-disposition",
    "content_language": "content-language",
    "storage_class": "x-ms-access-tier",
    "encryption": "x-ms-encryption-scope",
}
# The fields of a listing have the same names as the headers, except for these.
_AS_HEADERS = {
    "accesstier": "x-ms-access-tier",
    "accesstierinferred": "x-ms-access-tier-inferred",
    "encryptionscope": "x-ms-encryption-scope",
    "blobtype": "x-ms-blob-type",
}


def describe(response: Response, size: int | None) -> Info:
    headers, md5 = response.headers, b""
    metadata = {name[len(META) :]: value for name, value in headers.items() if name.startswith(META)}
    write_id = metadata.pop(WRITE_ID, None)
    properties = {name: headers[header] for name, header in _PROPERTIES.items() if headers.get(header)}
    # An inferred tier is the account's default, and not a property of the blob.
    if headers.get("x-ms-access-tier-inferred") == "true":
        properties.pop("storage_class", None)
    # Append and page blobs can change while their stored MD5 stays the same, so it is not trusted.
    if headers.get("x-ms-blob-type", "BlockBlob") == "BlockBlob":
        with contextlib.suppress(ValueError):
            name = "x-ms-blob-content-md5" if "content-range" in headers else "content-md5"
            md5 = base64.b64decode(headers.get(name, ""))
    return Info(
        is_dir=not size and "true" in (metadata.get(FOLDER, "").lower(), metadata.get("is_directory")),
        size=size,
        mtime=response.mtime,
        write_id=write_id,
        version=headers.get("etag", "").strip('"') or None,
        content_type=headers.get("content-type") or None,
        content_encoding=response.content_encoding,
        metadata=metadata,
        checksums={"md5": md5.hex()} if len(md5) == 16 else {},
        properties=properties,
    )


def _listed(item: Element, prefix: str) -> Info:
    is_encoded = item.find("Name[@Encoded='true']") is not None
    name = item.findtext("Name", "")
    if is_encoded:
        name = unquote(name)
    if not name.startswith(prefix):
        raise ValueError(name)
    if item.tag == "BlobPrefix":
        return Info(name=name[len(prefix) :], is_dir=name != prefix)
    fields = {field.tag.lower(): field.text or "" for field in item.findall("Properties/*")}
    headers = {_AS_HEADERS.get(tag, tag): text for tag, text in fields.items()}
    headers |= {META + field.tag.lower(): field.text or "" for field in item.findall("Metadata/*")}
    info = describe(Response(200, headers, b""), int(headers["content-length"]))
    return dataclasses.replace(info, name=name[len(prefix) :], is_dir=info.is_dir and name != prefix)


class Blobs:
    """Reads and lists blobs.

    Hierarchical accounts and some tools store a directory as an empty blob with a flag in its metadata.
    """

    def __init__(self, api: Api, ignore_md5: bool) -> None:
        self._api, self._ignore_md5 = api, ignore_md5

    def _described(self, response: Response, size: int | None) -> Info:
        return self._as_trusted(describe(response, size))

    def _as_trusted(self, info: Info) -> Info:
        return dataclasses.replace(info, checksums={}) if self._ignore_md5 else info

    async def head(self, path: str) -> Response:
        if not (blob := self._api.find(path)).name:
            raise FileNotFoundError
        return await self._api.send(Request("HEAD", self._api.url(blob)))

    async def stat(self, path: str) -> Info:
        response = await self.head(path)
        return self._described(response, response.length)

    async def is_folder(self, directory: str) -> bool:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return (await self.stat(directory.removesuffix("/"))).is_dir
        return False

    async def read(self, path: str, request: ReadRequest) -> Download:
        pin = {"If-Match": f'"{request.version}"'} if request.version else {}
        return await self._api.read(self._api.url(self._api.find(path)), request, self._described, pin)

    async def tags(self, path: str, head: Response) -> dict[str, str]:
        """Returns the blob's tags as the header that sets them on a write."""
        if head.headers.get("x-ms-tag-count", "0") == "0":
            return {}
        root = (await self._api.send(Request("GET", self._api.url(self._api.find(path), comp="tags")))).xml()
        pairs = [(tag.findtext("Key", ""), tag.findtext("Value", "")) for tag in root.iter("Tag")]
        return {"x-ms-tags": urlencode(pairs, quote_via=quote)}

    async def list(self, delimiter: str | None, directory: str, request: ListRequest) -> Page:
        folder = self._api.find(directory)
        url = self._api.url(
            folder._replace(name=""),
            restype="container",
            comp="list",
            include="metadata",
            delimiter=delimiter,
            prefix=folder.name + request.prefix,
            maxresults=request.limit,
            marker=request.token,
            startFrom=folder.name + request.start if request.start else None,
        )
        # Only this parameter needs so new a version, which an older server refuses.
        headers = {"x-ms-version": "2026-02-06"} if request.start else {}
        if (root := (await self._api.send(Request("GET", url, headers))).xml()).tag != "EnumerationResults":
            raise malformed("something other than a listing")
        with expecting("listing"):
            entries = sorted(
                (self._as_trusted(_listed(item, folder.name)) for item in root.findall("Blobs/*")),
                key=lambda info: info.name,
            )
        token = root.findtext("NextMarker") or None
        is_whole = not (token or request.token or request.prefix or request.start)
        if is_whole and not entries and await self.is_folder(directory):
            # The directory exists but is empty. An entry with no name stands for its marker.
            entries = [Info(name="", size=0)]
        return Page(entries=entries, next_token=token)
