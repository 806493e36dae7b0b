"""Makes MinIO behave as other S3-compatible stores are documented to. docs/schemes.md lists the sources."""

import dataclasses
import hashlib
import os
import re
from xml.etree import ElementTree

from modfs_conformance._servers.base import Reply, Request
from modfs_conformance._servers.web import Relay
from modfs_plugins.s3.account import Account
from support import on_loop, plugin_context

CONDITIONS = ("if-match", "if-none-match")


def refusal(status, code, message=""):
    return Reply(status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


NOT_IMPLEMENTED = refusal(501, "NotImplemented")


def without(request, *names):
    return dataclasses.replace(request, headers={k: v for k, v in request.headers.items() if k not in names})


def is_copied_part(request):
    return "partNumber" in request.query and "x-amz-copy-source" in request.headers


def has_condition(request):
    return request.method in ("PUT", "POST", "DELETE") and any(name in request.headers for name in CONDITIONS)


class Compatible(Relay):
    """A subclass changes or refuses requests in ``quirks``. They are then signed anew, for MinIO."""

    def __init__(self, port):
        super().__init__(port)
        keys = (os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"], None)
        self.account = Account(plugin_context(), self.url, None, None, keys, False, None)

    def handle(self, request):
        changed = self.quirks(request)
        return changed if isinstance(changed, Reply) else self.forward(changed)

    def forward(self, request):
        headers = without(request, "host", "authorization", "x-amz-date", "x-amz-content-sha256").headers
        on_loop(self.account.sign, request.method, self.url + request.target, headers, "us-east-1")
        headers["host"] = self.url.removeprefix("http://")
        reply = super().handle(dataclasses.replace(request, headers=headers))
        reply.headers.pop("Server", None)
        return reply


class Ceph(Compatible):
    """Before Tentacle, it heeds a condition only on a plain PUT, and matches only an ETag with no quotes."""

    def quirks(self, request):
        if request.method in ("POST", "DELETE") or "x-amz-copy-source" in request.headers:
            return without(request, *CONDITIONS)
        if request.method == "PUT" and request.headers.get("if-match", "").startswith('"'):
            return refusal(412, "PreconditionFailed")
        if request.method == "PUT" and "if-match" in request.headers:  # MinIO would create a missing object.
            head = self.forward(Request("HEAD", request.path, {}))
            return request if head.status == 200 else refusal(404, "NoSuchKey")
        return request


class R2(Compatible):
    """It has no ACLs or tags, wants parts of one size, and has no condition on the source of a part."""

    def __init__(self, port):
        super().__init__(port)
        self.part_sizes = {}

    def quirks(self, request):
        query, headers = request.query, request.headers
        if {"max-buckets", "acl", "tagging", "ownershipControls"} & query.keys():
            return NOT_IMPLEMENTED
        if "content-md5" in headers and "x-amz-checksum-crc32c" in headers:
            return refusal(400, "InvalidRequest", "You can only specify one non-default checksum at a time.")
        if "partNumber" in query:
            span = re.findall(r"\d+", headers.get("x-amz-copy-source-range", ""))
            size = int(span[1]) - int(span[0]) + 1 if span else len(request.body)
            self.part_sizes.setdefault(query["uploadId"], {})[int(query["partNumber"])] = size
        elif request.method == "POST" and "uploadId" in query:
            sizes = [size for _, size in sorted(self.part_sizes.get(query["uploadId"], {}).items())]
            if len(set(sizes[:-1])) > 1:
                return refusal(400, "InvalidPart", "All non-trailing parts must have the same length.")
        return without(request, "x-amz-copy-source-if-match") if is_copied_part(request) else request


class B2(Compatible):
    """It refuses conditions, and in some regions every checksum but the MD5."""

    def quirks(self, request):
        if has_condition(request):
            return NOT_IMPLEMENTED
        if name := next((name for name in request.headers if name.startswith("x-amz-checksum-")), None):
            return refusal(400, "InvalidArgument", f"Unsupported header '{name}' received for this API call.")
        return request


class Storj(Compatible):
    """It copies no parts and has no ACLs. It lists encrypted names, which it cannot filter or sort."""

    def quirks(self, request):
        query = request.query
        if is_copied_part(request) or {"acl", "ownershipControls"} & query.keys():
            return NOT_IMPLEMENTED
        if "list-type" not in query:
            return request
        if query["prefix"] and not query["prefix"].endswith("/"):
            return NOT_IMPLEMENTED
        return self.shuffled_page(request)

    def shuffled_page(self, request):
        """Pages through all that MinIO lists at once, in the order of a hash of each name."""
        query = request.query
        target = re.sub(r"(?<=[?&])(max-keys|continuation-token)=[^&]*&", "", request.target)
        if (reply := self.forward(dataclasses.replace(request, target=target))).status != 200:
            return reply
        root = ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", bytes(reply.body)))
        assert root.findtext("IsTruncated") == "false"
        entries = {}
        for item in [*root.findall("Contents"), *root.findall("CommonPrefixes")]:
            entries[hashlib.md5((item.findtext("Key") or item.findtext("Prefix")).encode()).hexdigest()] = (
                item
            )
            root.remove(item)
        later = sorted(mark for mark in entries if mark > query.get("continuation-token", ""))
        page = later[: min(3, int(query.get("max-keys", 3)))]
        root.extend(entries[mark] for mark in page)
        if page != later:
            root.find("IsTruncated").text = "true"
            ElementTree.SubElement(root, "NextContinuationToken").text = page[-1]
        return Reply(200, {}, ElementTree.tostring(root))


class Careless(Compatible):
    """It ignores every condition on a change, and has no bulk delete or copy of parts."""

    def quirks(self, request):
        if "delete" in request.query or is_copied_part(request):
            return NOT_IMPLEMENTED
        return without(request, *CONDITIONS) if has_condition(request) else request
