"""The GCS server's uploads: single requests, resumable sessions and the XML API's multipart uploads."""

from __future__ import annotations

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from modfs_conformance._servers.base import Reply, Request
from modfs_conformance._servers.gcs_store import (
    ApiError,
    Blob,
    Bucket,
    check_name,
    crc32c,
    json_reply,
    md5,
    placement_of,
)

_HEADERS = {
    "contentEncoding": "content-encoding",
    "cacheControl": "cache-control",
    "contentDisposition": "content-disposition",
    "contentLanguage": "content-language",
    "storageClass": "x-goog-storage-class",
    "kmsKeyName": "x-goog-encryption-kms-key-name",
    "predefinedAcl": "x-goog-acl",
}
_QUANTUM, _MIN_PART = 256 << 10, 5 << 20


@dataclass
class _Session:
    bucket: Bucket
    resource: dict[str, Any]
    condition: str | None = None
    data: bytearray = field(default_factory=bytearray)
    parts: dict[int, bytes] = field(default_factory=dict)
    result: Blob | None = None


def _etag(part: bytes) -> str:
    return f'"{hashlib.md5(part).hexdigest()}"'


class Uploads:
    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}

    @property
    def unfinished(self) -> int:
        # A test may ask while a request is adding or deleting a session.
        return sum(session.result is None for session in self._sessions.copy().values())

    def _begin(self, session: _Session) -> str:
        check_name(session.resource["name"])
        self._sessions[token := os.urandom(12).hex()] = session
        return token

    def _find(self, token: str) -> _Session:
        if token not in self._sessions:
            raise ApiError(404, "No such upload.")
        return self._sessions[token]

    def json_api(self, request: Request, bucket: Bucket, base_url: str) -> Reply:
        query = request.query
        condition, kind = query.get("ifGenerationMatch"), query.get("uploadType")
        if "upload_id" in query:
            return self._resume(request, query["upload_id"])
        if kind == "resumable":
            resource = {
                "name": query.get("name"),
                "contentType": request.headers.get("x-upload-content-type"),
            }
            resource |= json.loads(request.body or "{}") | placement_of(query)
            bucket.check(str(resource["name"]), condition)
            token = self._begin(_Session(bucket, resource, condition))
            return Reply(
                200, {"Location": f"{base_url}{request.path}?uploadType=resumable&upload_id={token}"}
            )
        if kind == "media":
            resource, data = {"contentType": request.headers.get("content-type")}, request.body
        else:
            resource, data = _split_related(request)
        return json_reply(
            bucket.put(
                resource.get("name") or query["name"], data, resource | placement_of(query), condition
            ).resource
        )

    def _resume(self, request: Request, token: str) -> Reply:
        session = self._find(token)
        if request.method == "DELETE":
            del self._sessions[token]
            return Reply(499)
        if session.result:
            return json_reply(session.result.resource)
        match = re.fullmatch(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)", request.headers.get("content-range", ""))
        if not match:
            raise ApiError(400, "Invalid Content-Range.")
        if match[1]:
            start, stop = int(match[1]), int(match[2]) + 1
            if stop - start != len(request.body) or start > len(session.data):
                raise ApiError(400, "The chunk does not follow the bytes received.")
            if match[3] != str(stop) and len(request.body) % _QUANTUM:
                raise ApiError(400, "A chunk other than the last must be a multiple of 256 KiB.")
            session.data += request.body[len(session.data) - start :]
        if match[3] != str(len(session.data)):
            return Reply(308, {"Range": f"bytes=0-{len(session.data) - 1}"} if session.data else {})
        hashes = dict(
            item.strip().split("=", 1) for item in request.headers.get("x-goog-hash", "").split(",") if item
        )
        resource = {**session.resource, **hashes}
        session.result = session.bucket.put(
            resource["name"], bytes(session.data), resource, session.condition
        )
        session.data.clear()
        return json_reply(session.result.resource)

    def xml_api(self, request: Request, bucket: Bucket, name: str) -> Reply:
        query, headers = request.query, request.headers
        if "x-goog-if-generation-match" in headers:
            raise ApiError(400, "Multipart uploads take no preconditions.")
        if "uploads" in query:
            resource = {
                "name": name,
                "contentType": headers.get("content-type"),
                **{field: headers.get(header) for field, header in _HEADERS.items()},
                "metadata": {
                    key[12:]: value for key, value in headers.items() if key.startswith("x-goog-meta-")
                },
            }
            token = self._begin(_Session(bucket, resource))
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{token}</UploadId>")
        session = self._find(query.get("uploadId", ""))
        if request.method == "PUT":
            crc = f"crc32c={crc32c(request.body)}"
            if headers.get("x-goog-hash", crc) not in (crc, f"md5={md5(request.body)}") or (
                "content-md5" in headers and headers["content-md5"] != md5(request.body)
            ):
                raise ApiError(400, "BadDigest")
            session.parts[int(query["partNumber"])] = request.body
            return Reply(200, {"ETag": _etag(request.body), "x-goog-hash": f"{crc},md5={md5(request.body)}"})
        if request.method == "DELETE":
            del self._sessions[query["uploadId"]]
            return Reply(204)
        blob = bucket.put(name, _joined(session, request.body), session.resource)
        del self._sessions[query["uploadId"]]
        reply = _xml("CompleteMultipartUploadResult", "")
        reply.headers["x-goog-generation"] = blob.resource["generation"]
        return reply


def _xml(tag: str, inner: str) -> Reply:
    body = f'<?xml version="1.0"?><{tag} xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{inner}</{tag}>'
    return Reply(200, {"Content-Type": "application/xml"}, body.encode())


def _joined(session: _Session, completion: bytes) -> bytes:
    listed = [
        (int(p.findtext("PartNumber", "")), p.findtext("ETag")) for p in ElementTree.fromstring(completion)
    ]
    if listed != sorted(listed) or any(
        n not in session.parts or _etag(session.parts[n]) != e for n, e in listed
    ):
        raise ApiError(400, "InvalidPart")
    parts = [session.parts[number] for number, _ in listed]
    if any(len(part) < _MIN_PART for part in parts[:-1]):
        raise ApiError(400, "EntityTooSmall")
    return b"".join(parts)


def _split_related(request: Request) -> tuple[dict[str, Any], bytes]:
    boundary = request.headers["content-type"].partition("boundary=")[2].strip('"').encode()
    # GCS also takes lines that end in a bare line feed, which is what gcsfs sends.
    end = b"\r\n" if request.body.partition(b"\n")[0].endswith(b"\r") else b"\n"
    _, first, second, _ = (end + request.body).split(end + b"--" + boundary)
    head, _, data = second.partition(end * 2)
    resource = {"contentType": head.partition(b":")[2].strip().decode()}
    return resource | json.loads(first.partition(end * 2)[2]), data
