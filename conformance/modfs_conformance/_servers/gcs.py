"""A strict GCS server. Unlike the emulators, it enforces preconditions, checksums and size rules."""

from __future__ import annotations

import email
import gzip
import json
import re
from email.utils import formatdate
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

from modfs_conformance._servers.base import LoopbackServer, Reply, Request, ranged_reply
from modfs_conformance._servers.gcs_store import (
    ApiError,
    Blob,
    Bucket,
    attributes_of,
    json_reply,
    placement_of,
)
from modfs_conformance._servers.gcs_uploads import Uploads

_JSON_PATH = re.compile(
    r"(?:/download|(/upload))?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?(?:/(\w+))?(?:/b/([^/]+))?(?:/o/([^/]+))?"
)
_MAX_BATCH, _MAX_SOURCES = 100, 32


class GcsServer(LoopbackServer):
    def __init__(self, *buckets: str, page_size: int = 1000, **settings: Any) -> None:
        self.buckets = {name: Bucket(name) for name in buckets}
        self.uploads = Uploads()
        self.page_size = page_size
        self.rewrite_step = 4 << 20  # One rewrite call copies this many bytes.
        self.tokens: set[str] | None = None  # If this is set, a request needs one of these bearer tokens.
        super().__init__(**settings)

    def put(self, path: str, data: bytes, content_encoding: str | None = None) -> None:
        """Stores an object as another client would, and logs nothing."""
        bucket, _, name = path.partition("/")
        with self.lock:
            self.buckets[bucket].put(name, data, {"contentEncoding": content_encoding})

    def handle(self, request: Request) -> Reply:
        if self.tokens is not None and request.headers.get("authorization", "")[7:] not in self.tokens:
            return ApiError(401, "Invalid Credentials").reply
        return self._batch(request) if request.path == "/batch/storage/v1" else self._single(request)

    def _single(self, request: Request) -> Reply:
        try:
            with self.lock:
                return self._route(request)
        except ApiError as error:
            return error.reply

    def _bucket(self, name: str, request: Request) -> Bucket:
        if name not in self.buckets:
            raise ApiError(404, "The specified bucket does not exist.")
        is_billed = "userProject" in request.query or "x-goog-user-project" in request.headers
        if self.buckets[name].requester_pays and not is_billed:
            raise ApiError(400, "Bucket is a requester pays bucket but no user project provided.")
        return self.buckets[name]

    def _route(self, request: Request) -> Reply:
        query = request.query
        if request.path == "/storage/v1/b":
            return self._buckets(request)
        if match := re.fullmatch(r"/storage/v1/b/([^/]+)/(storageLayout|folders)/?(.*)", request.path):
            return _folders(request, self._bucket(match[1], request), match[2], unquote(match[3]))
        if not (match := _JSON_PATH.fullmatch(request.path)):
            bucket_name, _, name = request.path[1:].partition("/")
            if "uploads" not in query and "uploadId" not in query:
                raise ApiError(400, "No such API.")
            return self.uploads.xml_api(request, self._bucket(bucket_name, request), unquote(name))
        is_upload, bucket_name, has_objects, name, verb, other_bucket, other_name = match.groups("")
        bucket, name = self._bucket(bucket_name, request), unquote(name)
        if is_upload:
            return self.uploads.json_api(request, bucket, self.url)
        if not name and request.method == "DELETE":
            if bucket.names:
                raise ApiError(409, "The bucket you tried to delete is not empty.")
            del self.buckets[bucket.name]
            return Reply(204)
        if not name:
            about = {"kind": "storage#bucket", "name": bucket.name}
            return json_reply(bucket.page(query, self.page_size) if has_objects else about)
        if verb == "acl":
            if bucket.has_uniform_access:
                raise ApiError(
                    400, "Cannot get legacy ACL for an object when uniform bucket-level access is enabled."
                )
            return json_reply({"items": bucket.get(name).resource.get("acl", [])})
        if verb == "compose":
            return self._compose(request, bucket, name)
        if verb:
            return self._transfer(
                request, verb, bucket, name, other_bucket or bucket_name, unquote(other_name)
            )
        blob = bucket.get(name, query.get("generation"), query.get("ifGenerationMatch"))
        if request.method == "DELETE":
            bucket.delete(name)
            return Reply(204)
        return _download(request, blob) if query.get("alt") == "media" else json_reply(blob.resource)

    def _buckets(self, request: Request) -> Reply:
        if "project" not in request.query:
            raise ApiError(400, "Required parameter: project")
        if request.method == "POST":
            if (name := json.loads(request.body)["name"]) in self.buckets:
                raise ApiError(409, "The requested bucket name is not available.")
            self.buckets[name] = Bucket(name)
            return json_reply({"name": name})
        names = [name for name in sorted(self.buckets) if name >= request.query.get("pageToken", "")]
        more = {"nextPageToken": names[self.page_size]} if len(names) > self.page_size else {}
        return json_reply({"items": [{"name": name} for name in names[: self.page_size]], **more})

    def _compose(self, request: Request, bucket: Bucket, name: str) -> Reply:
        body = json.loads(request.body)
        if not 0 < len(body["sourceObjects"]) <= _MAX_SOURCES:
            raise ApiError(400, "Compose takes 1 to 32 sources.")
        data = b"".join(
            bucket.get(
                s["name"], s.get("generation"), s.get("objectPreconditions", {}).get("ifGenerationMatch")
            ).data
            for s in body["sourceObjects"]
        )
        condition = request.query.get("ifGenerationMatch")
        return json_reply(
            bucket.put(name, data, body["destination"] | placement_of(request.query), condition).resource
        )

    def _transfer(
        self, request: Request, verb: str, bucket: Bucket, name: str, other_bucket: str, other_name: str
    ) -> Reply:
        query, target = request.query, self._bucket(other_bucket, request)
        if verb not in ("rewriteTo", "copyTo", "moveTo") or request.method != "POST":
            raise ApiError(400, "No such API.")
        blob = bucket.get(name, query.get("sourceGeneration"), query.get("ifSourceGenerationMatch"))
        size = len(blob.data)
        done = min(size, int(query.get("rewriteToken", 0)) + self.rewrite_step)
        progress = {"totalBytesRewritten": str(done), "objectSize": str(size), "done": done == size}
        if verb == "rewriteTo" and done < size:
            return json_reply({**progress, "rewriteToken": str(done)})
        # Attributes in the request replace the source's.
        given = json.loads(request.body or "{}")
        attributes = (given or attributes_of(blob.resource)) | placement_of(query)
        if verb == "moveTo":
            attributes |= {
                name: value.partition("/cryptoKeyV")[0] if name == "kmsKeyName" else value
                for name, value in placement_of(blob.resource).items()
            }
        resource = target.put(other_name, blob.data, attributes, query.get("ifGenerationMatch")).resource
        if verb == "moveTo":
            bucket.delete(name)
        return json_reply({**progress, "resource": resource} if verb == "rewriteTo" else resource)

    def _batch(self, request: Request) -> Reply:
        head = f"Content-Type: {request.headers['content-type']}\n\n".encode()
        calls = [
            part for part in email.message_from_bytes(head + request.body).walk() if not part.is_multipart()
        ]
        if len(calls) > _MAX_BATCH:
            return ApiError(400, "A batch takes at most 100 calls.").reply
        body = ""
        for number, call in enumerate(calls):
            method, url = str(call.get_payload()).split()[:2]
            parts = urlsplit(url)
            reply = self._single(Request(method, f"{parts.path}?{parts.query}", request.headers))
            body += (
                f"--batch\r\nContent-Type: application/http\r\nContent-ID: <response-{number}>\r\n\r\n"
                f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}\r\n"
                f"Content-Length: {len(reply.body)}\r\n\r\n{bytes(reply.body).decode()}\r\n"
            )
        return Reply(200, {"Content-Type": "multipart/mixed; boundary=batch"}, f"{body}--batch--".encode())


def _folders(request: Request, bucket: Bucket, call: str, name: str) -> Reply:
    if call == "storageLayout":
        return json_reply({"hierarchicalNamespace": {"enabled": bucket.folders is not None}})
    if bucket.folders is None:
        raise ApiError(409, "The bucket does not support hierarchical namespace.")
    if request.method == "GET":
        prefix = request.query.get("prefix", "")
        return json_reply(
            {"items": [{"name": each} for each in sorted(bucket.folders) if each.startswith(prefix)]}
        )
    if any(other != name and other.startswith(name) for other in (*bucket.folders, *bucket.names)):
        raise ApiError(409, "The folder is not empty.")
    bucket.folders.discard(name)
    return Reply(204)


def _download(request: Request, blob: Blob) -> Reply:
    resource = blob.resource
    encoding = resource.get("contentEncoding", "identity")
    headers = {
        "Content-Type": resource.get("contentType", "application/octet-stream"),
        "Last-Modified": formatdate(blob.created, usegmt=True),
        "x-goog-generation": resource["generation"],
        "x-goog-metageneration": "1",
        "x-goog-hash": f"crc32c={resource['crc32c']}",
        "x-goog-stored-content-length": resource["size"],
        "x-goog-stored-content-encoding": encoding,
    }
    is_protected = "no-transform" in resource.get("cacheControl", "")
    if encoding == "gzip" and "gzip" not in request.headers.get("accept-encoding", "") and not is_protected:
        return Reply(200, headers, gzip.decompress(blob.data), has_length=False)
    if encoding != "identity":
        headers["Content-Encoding"] = encoding
    return ranged_reply(request, blob.data, headers)
