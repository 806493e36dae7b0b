"""The write side of the benchmark's store: just enough of GCS and S3 for each client to upload."""

from __future__ import annotations

import io
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping
from email.message import Message
from typing import NamedTuple
from urllib.parse import unquote


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = {}


def _unchunked(read: Callable[[int], bytes], readline: Callable[[], bytes]) -> bytes:
    pieces = []
    while size := int(readline().split(b";")[0], 16):
        pieces.append(read(size))
        readline()
    while readline().strip():
        pass
    return b"".join(pieces)


def read_body(headers: Message, read: Callable[[int], bytes], readline: Callable[[], bytes]) -> bytes:
    is_chunked = headers.get("Transfer-Encoding") == "chunked"
    body = _unchunked(read, readline) if is_chunked else read(int(headers.get("Content-Length", 0)))
    if "aws-chunked" in headers.get("Content-Encoding", ""):
        stream = io.BytesIO(body)
        return _unchunked(stream.read, stream.readline)
    return body


class Uploads:
    """Keeps the pieces as they came, and checks them only when the clock has stopped."""

    def __init__(self) -> None:
        self._objects: dict[str, list[bytes]] = {}
        self._sessions: dict[str, tuple[str, dict[int, bytes]]] = {}

    def take_digest(self) -> int:
        objects, self._objects, digest = self._objects, {}, 0
        for key in sorted(objects):
            for piece in objects[key]:
                digest = zlib.crc32(piece, digest)
        return digest

    def _begin(self, key: str) -> str:
        self._sessions[token := os.urandom(8).hex()] = (key, {})
        return token

    def _finish(self, token: str) -> str:
        key, parts = self._sessions.pop(token)
        self._objects[key] = [parts[number] for number in sorted(parts)]
        return key

    def _resource(self, key: str) -> Answer:
        size = sum(map(len, self._objects[key]))
        resource = {"bucket": "bench", "name": key, "size": str(size), "generation": "1"}
        return Answer(200, json.dumps(resource).encode(), {"Content-Type": "application/json"})

    def handle(
        self, base_url: str, path: str, query: dict[str, str], headers: Message, body: bytes
    ) -> Answer:
        if path.startswith("/upload/"):
            return self._gcs(base_url + path, query, headers, body)
        key, etag = unquote(path.split("/", 2)[2]), {"ETag": '"0"', "x-goog-generation": "1"}
        if "uploads" in query:
            inner = f"<UploadId>{self._begin(key)}</UploadId>"
            return Answer(
                200, f"<InitiateMultipartUploadResult>{inner}</InitiateMultipartUploadResult>".encode()
            )
        if "partNumber" in query:
            if session := self._sessions.get(query["uploadId"]):  # A try that was given up may come late.
                session[1][int(query["partNumber"])] = body
        elif "uploadId" in query:
            self._finish(query["uploadId"])
            return Answer(
                200, b"<CompleteMultipartUploadResult><ETag>0</ETag></CompleteMultipartUploadResult>", etag
            )
        else:
            self._objects[key] = [body]
        return Answer(200, b"", etag)

    def _gcs(self, url: str, query: dict[str, str], headers: Message, body: bytes) -> Answer:
        if "upload_id" in query:
            token = query["upload_id"]
            parts = self._sessions[token][1]
            parts[len(parts)] = body
            size = sum(map(len, parts.values()))
            if headers["Content-Range"].endswith(f"/{size}"):
                return self._resource(self._finish(token))
            return Answer(308, b"", {"Range": f"bytes=0-{size - 1}"})
        if query["uploadType"] == "resumable":
            token = self._begin(query.get("name") or json.loads(body)["name"])
            return Answer(200, b"", {"Location": f"{url}?uploadType=resumable&upload_id={token}"})
        boundary = headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
        description, data = (
            re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in body.split(b"--" + boundary)[1:3]
        )
        key = json.loads(description)["name"]
        self._objects[key] = [data[:-2] if description.endswith(b"\r\n") else data[:-1]]
        return self._resource(key)
