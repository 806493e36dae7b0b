"""The state of the GCS server: buckets, generations and preconditions."""

from __future__ import annotations

import base64
import bisect
import hashlib
import itertools
import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import anycrc

from modfs_conformance._servers.base import Reply

_CRC32C = anycrc.Model("CRC32C")

_ATTRIBUTES = (
    "contentType",
    "contentEncoding",
    "cacheControl",
    "contentDisposition",
    "contentLanguage",
    "metadata",
)
# A rewrite does not carry these fields over from its source.
_PLACEMENT = ("storageClass", "kmsKeyName", "predefinedAcl", "acl")
_generations = itertools.count(time.time_ns() // 1000)


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.reply = json_reply({"error": {"code": status, "message": message}}, status)


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply(status, {"Content-Type": "application/json; charset=UTF-8"}, json.dumps(value).encode())


def crc32c(data: bytes) -> str:
    return base64.b64encode(_CRC32C.calc(data).to_bytes(4, "big")).decode()


def md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data).digest()).decode()


@dataclass(frozen=True)
class Blob:
    data: bytes
    resource: dict[str, Any]
    created: float


@dataclass
class Bucket:
    name: str
    requester_pays: bool = False
    has_uniform_access: bool = False
    blobs: dict[str, Blob] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    old: dict[tuple[str, str], Blob] | None = None  # If this is set, the bucket keeps replaced versions.
    folders: set[str] | None = None  # If this is set, the bucket has a hierarchical namespace.

    def check(self, name: str, wanted: str | int | None) -> None:
        blob = self.blobs.get(name)
        if wanted is not None and str(wanted) != (blob.resource["generation"] if blob else "0"):
            raise ApiError(412, "At least one of the pre-conditions you specified did not hold.")

    def get(self, name: str, generation: str | int | None = None, condition: str | int | None = None) -> Blob:
        blob = (self.old or {}).get((name, str(generation))) or self.blobs.get(name)
        if blob is None or (generation is not None and str(generation) != blob.resource["generation"]):
            raise ApiError(404, f"No such object: {self.name}/{name}")
        if condition is not None and str(condition) != blob.resource["generation"]:
            raise ApiError(412, "At least one of the pre-conditions you specified did not hold.")
        return blob

    def put(self, name: str, data: bytes, given: Mapping[str, Any], condition: str | None = None) -> Blob:
        check_name(name)
        self.check(name, condition)
        checksum = crc32c(data)
        if given.get("crc32c", checksum) != checksum or (
            "md5Hash" in given and given["md5Hash"] != md5(data)
        ):
            raise ApiError(400, "The provided checksum does not match the data.")
        now = time.time()
        stamp = datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        resource = {
            "kind": "storage#object",
            "bucket": self.name,
            "name": name,
            "size": str(len(data)),
            "generation": str(next(_generations)),
            "metageneration": "1",
            "crc32c": checksum,
            "updated": stamp,
            "timeCreated": stamp,
            **attributes_of(given),
            **placement_of(given),
        }
        if "kmsKeyName" in resource:
            if "/cryptoKeyVersions/" in resource["kmsKeyName"]:
                raise ApiError(400, "A write names a key, and not a version of it.")
            resource["kmsKeyName"] += "/cryptoKeyVersions/1"
        if self.folders is not None:
            self.folders |= {name[: at + 1] for at, char in enumerate(name) if char == "/"}
        self._retire(name)
        if name not in self.blobs:
            bisect.insort(self.names, name)
        blob = self.blobs[name] = Blob(data, resource, now)
        return blob

    def _retire(self, name: str) -> None:
        if self.old is not None and (blob := self.blobs.get(name)):
            self.old[name, blob.resource["generation"]] = blob

    def delete(self, name: str) -> None:
        self._retire(name)
        del self.blobs[name], self.names[bisect.bisect_left(self.names, name)]

    def page(self, query: Mapping[str, str], page_size: int) -> dict[str, Any]:
        prefix, delimiter, end = query.get("prefix", ""), query.get("delimiter"), query.get("endOffset")
        after = base64.urlsafe_b64decode(query.get("pageToken", "")).decode()
        limit = min(page_size, int(query.get("maxResults", page_size)))
        page: dict[str, Any] = {"kind": "storage#objects"}
        at = bisect.bisect_left(self.names, max(prefix, after, query.get("startOffset", "")))
        for count in itertools.count():
            if (
                at == len(self.names)
                or not (name := self.names[at]).startswith(prefix)
                or (end and name >= end)
            ):
                break
            if count == limit:
                page["nextPageToken"] = base64.urlsafe_b64encode(name.encode()).decode()
                break
            if delimiter and (cut := name.find(delimiter, len(prefix))) >= 0:
                page.setdefault("prefixes", []).append(name[: cut + 1])
                # The character after the delimiter sorts past every name under this prefix.
                at = bisect.bisect_left(self.names, name[:cut] + chr(ord(delimiter) + 1))
            else:
                page.setdefault("items", []).append(self.blobs[name].resource)
                at += 1
        if query.get("versions") == "true" and "pageToken" not in query:
            old = [blob.resource for (name, _), blob in (self.old or {}).items() if name.startswith(prefix)]
            page["items"] = old + page.get("items", [])
        return page


def attributes_of(resource: Mapping[str, Any]) -> dict[str, Any]:
    return {name: resource[name] for name in _ATTRIBUTES if resource.get(name)}


def placement_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the ``_PLACEMENT`` fields of a resource or a query.

    A query may put "destination" before a name, as in "destinationKmsKeyName". That prefix is removed.
    """
    plain = {
        re.sub(r"^destination(.)", lambda match: match[1].lower(), name): value
        for name, value in given.items()
    }
    return {name: plain[name] for name in _PLACEMENT if plain.get(name)}


def check_name(name: str) -> None:
    is_reserved = name in (".", "..") or name.startswith(".well-known/acme-challenge/")
    if is_reserved or "\r" in name or "\n" in name or not 0 < len(name.encode()) <= 1024:
        raise ApiError(400, "The specified object name is not valid.")
