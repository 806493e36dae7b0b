"""An Azure account with a hierarchical namespace, which Azurite cannot be. It checks no signatures.

It follows Microsoft's documentation of the Blob and the Data Lake APIs:

- A directory is a real entry. A write makes the missing ones, and they outlive their files.
- No name ends in a slash, and a file and a directory cannot share a name.
- A directory is deleted only when it is empty, and only with no header about snapshots.
- The uncommitted blocks of a name have ids of one length.
- A rename goes to the account's second host. Here the first segment of the path stands for the host.
"""

import base64
import dataclasses
import hashlib
import itertools
import re
from email.utils import formatdate
from urllib.parse import quote, unquote, urlsplit
from xml.sax.saxutils import escape

from modfs_conformance._servers.base import LoopbackServer, Reply, byte_range, ranged_reply

_STORED = ("content-type", "content-encoding", "content-language", "content-disposition", "cache-control")
_etags = itertools.count(1)


class Refusal(Exception):
    def __init__(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.reply = Reply(status, {"x-ms-error-code": code}, body)


@dataclasses.dataclass
class Entry:
    data: bytes = b""
    headers: dict = dataclasses.field(default_factory=dict)
    blocks: dict = dataclasses.field(default_factory=dict)
    etag: str = dataclasses.field(default_factory=lambda: f'"0x{next(_etags):X}"')
    modified: str = dataclasses.field(default_factory=lambda: formatdate(usegmt=True))

    @property
    def is_dir(self):
        return "x-ms-meta-hdi_isfolder" in self.headers

    def described(self):
        kind = {"x-ms-resource-type": "directory" if self.is_dir else "file"}
        return self.headers | kind | {"etag": self.etag, "last-modified": self.modified}


def _md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def _attributes(request):
    given = request.headers
    kept = ("x-ms-meta-", "x-ms-access-tier", "x-ms-encryption-scope")
    found = {name: value for name, value in given.items() if name.startswith(kept)}
    return found | {
        name: given[f"x-ms-blob-{name}"] for name in (*_STORED, "content-md5") if f"x-ms-blob-{name}" in given
    }


class Lake(LoopbackServer):
    """It has one container, named ``box``."""

    def __init__(self):
        self.entries, self.staged = {}, {}
        super().__init__()
        self.options = {
            "endpoint": f"{self.url}/acct.blob.test",
            "account_name": "acct",
            "account_key": "AAAA",
        }

    def put(self, name, data, headers=()):
        parents = [name[:at] for at, char in enumerate(name) if char == "/"]
        if any(parent in self.entries and not self.entries[parent].is_dir for parent in parents):
            raise Refusal(409, "PathConflict")
        if name in self.entries and self.entries[name].is_dir:
            raise Refusal(409, "DirectoryIsNotEmpty" if self._below(name) else "PathConflict")
        for parent in parents:
            self.entries.setdefault(parent, Entry(headers={"x-ms-meta-hdi_isfolder": "true"}))
        self.entries[name] = Entry(data, dict(headers))
        self.staged.pop(name, None)
        return self.entries[name]

    def handle(self, request):
        try:
            with self.lock:
                return self._route(request)
        except Refusal as refusal:
            return refusal.reply

    def _below(self, name):
        return [other for other in self.entries if other.startswith(name + "/")]

    def _find(self, name, etag=None):
        if name not in self.entries:
            raise Refusal(404, "BlobNotFound")
        if etag not in (None, self.entries[name].etag):
            raise Refusal(412, "ConditionNotMet")
        return self.entries[name]

    def _route(self, request):
        _, host, container, name = (unquote(request.path) + "/" * (request.path.count("/") < 3)).split("/", 3)
        if container != "box":
            raise Refusal(404, "ContainerNotFound")
        if (call := request.query.get("comp")) == "list":
            return self._list(request.query)
        if name.endswith("/") or "//" in "/" + name:
            raise Refusal(400, "InvalidUri")
        if request.method == "PUT":
            return self._rename(request, name) if ".dfs." in host else self._write(request, name, call)
        entry = self._find(name, request.headers.get("if-match"))
        if request.method == "DELETE":
            if entry.is_dir and "x-ms-delete-snapshots" in request.headers:
                raise Refusal(400, "OperationNotSupportedOnDirectory")
            if self._below(name):
                raise Refusal(409, "DirectoryIsNotEmpty")
            del self.entries[name]
            return Reply(202)
        if call == "blocklist":
            blocks = "".join(f"<Block><Name>{block}</Name></Block>" for block in entry.blocks)
            return Reply(
                200, {}, f"<BlockList><CommittedBlocks>{blocks}</CommittedBlocks></BlockList>".encode()
            )
        headers = entry.described()
        if "range" in request.headers and "content-md5" in headers:
            headers["x-ms-blob-content-md5"] = headers.pop("content-md5")
        return ranged_reply(request, entry.data, headers)

    def _check_target(self, request, name):
        if "if-none-match" in request.headers and name in self.entries:
            raise Refusal(409, "BlobAlreadyExists")
        self._find(name, request.headers["if-match"]) if "if-match" in request.headers else None

    def _write(self, request, name, call):
        data, headers, blocks = request.body, _attributes(request), {}
        if request.headers.get("content-md5", _md5(data)) != _md5(data):
            raise Refusal(400, "Md5Mismatch")
        if url := request.headers.get("x-ms-copy-source"):
            assert call or request.headers["x-ms-requires-sync"], "the plain copy empties its target first"
            source = unquote(urlsplit(url).path).split("/", 3)[3]
            source = self._find(source, request.headers.get("x-ms-source-if-match"))
            span = byte_range(request.headers.get("x-ms-source-range", "bytes=0-"), len(source.data))
            data = source.data[span.start : span.stop]
            headers |= {k: v for k, v in source.headers.items() if k in (*_STORED, "content-md5")}
        staged = self.staged.setdefault(name, {})
        if call == "block":
            if any(len(other) != len(request.query["blockid"]) for other in staged):
                raise Refusal(400, "InvalidBlobOrBlock")
            staged[request.query["blockid"]] = data
            return Reply(201)
        self._check_target(request, name)
        if call == "blocklist":
            known = self.entries.get(name, Entry()).blocks | staged
            named = re.findall(r"<(?:Latest|Committed)>([^<]*)", data.decode())
            if not known.keys() >= set(named):
                raise Refusal(400, "InvalidBlockList")
            blocks = {block: known[block] for block in named}
            data = b"".join(blocks.values())
        elif not url:
            headers["content-md5"] = _md5(data)
        entry = self.put(name, data, headers)
        entry.blocks = blocks
        return Reply(201, {"etag": entry.etag, "last-modified": entry.modified})

    def _rename(self, request, name):
        source = unquote(request.headers["x-ms-rename-source"]).removeprefix("/box/")
        entry = self._find(source, request.headers.get("x-ms-source-if-match"))
        if "if-none-match" in request.headers and name in self.entries:
            raise Refusal(409, "PathAlreadyExists")
        if (parent := name.rpartition("/")[0]) and parent not in self.entries:
            raise Refusal(404, "RenameDestinationParentPathNotFound")
        if parent and not self.entries[parent].is_dir:
            raise Refusal(409, "PathConflict")
        if name in self.entries and self.entries[name].is_dir != entry.is_dir:
            raise Refusal(409, "InvalidSourceOrDestinationResourceType")
        for old in (source, *self._below(source)):
            self.entries[name + old[len(source) :]] = self.entries.pop(old)
        return Reply(201)

    def _list(self, query):
        prefix, items, marker = query.get("prefix", ""), [], ""
        for name in sorted(self.entries):
            is_deeper = "delimiter" in query and "/" in name[len(prefix) :]
            if not name.startswith(prefix) or is_deeper or name < unquote(query.get("marker", "")):
                continue
            if len(items) == int(query.get("maxresults", 5000)):
                marker = quote(name)
                break
            entry = self.entries[name]
            if entry.is_dir and "delimiter" in query:
                items.append(f"<BlobPrefix><Name Encoded='true'>{quote(name)}/</Name></BlobPrefix>")
                continue
            fields = entry.described() | {"content-length": str(len(entry.data))}
            fields["accesstier"] = fields.get("x-ms-access-tier", "")
            properties = "".join(f"<{k}>{escape(v)}</{k}>" for k, v in fields.items() if "x-ms-" not in k)
            metadata = "".join(
                f"<{k[10:]}>{escape(v)}</{k[10:]}>" for k, v in fields.items() if k.startswith("x-ms-meta-")
            )
            items.append(
                f"<Blob><Name Encoded='true'>{quote(name)}</Name><Properties>{properties}</Properties>"
                f"<Metadata>{metadata}</Metadata></Blob>"
            )
        body = f"<EnumerationResults><Blobs>{''.join(items)}</Blobs><NextMarker>{marker}</NextMarker>"
        return Reply(200, {}, f"{body}</EnumerationResults>".encode())
