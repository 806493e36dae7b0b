"""An object store on loopback that is as slow as a real one.

It serves one folder as the bucket ``bench`` over three protocols: the GCS JSON API, path-style S3 and
plain HTTP. It delays first bytes, caps bandwidth both ways and counts what it serves.
It measures clients; the real emulators judge protocol correctness.

    python store.py FOLDER [PEM]      # prints its port, runs until standard input closes

With PEM, a private key and its certificate, it speaks HTTPS.

Control, free of delay and uncounted:
    GET  /_ctl/stats                  counters since the last call, then resets them
    POST /_ctl/set    {"latency": 0}  sets the Network
    GET  /_ctl/uploaded               a digest of what was uploaded, then forgets it
"""

from __future__ import annotations

import base64
import bisect
import collections
import hashlib
import itertools
import json
import random
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.client import HTTPMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import google_crc32c

from store_uploads import Uploads, read_body

BUCKET = "bench"
MIB = 1 << 20
PAGE = 1000
SLICE = 512 << 10
ISO_TIME, HTTP_TIME = "2026-01-01T00:00:00.000Z", "Thu, 01 Jan 2026 00:00:00 GMT"


@dataclass
class Network:
    """An object store seen from a small VM in its own region."""

    latency: float = 0.030  # seconds to the first byte of any reply
    handshake: float = 0.010  # extra seconds on a new connection
    connection_rate: float = 50 * MIB  # bytes a second on one connection
    total_rate: float = 500 * MIB  # bytes a second on all of them
    spread: float = 0.0  # the sigma of a log-normal factor on each latency
    late_every: int = 0  # one reply in so many is late, by 0.3 to 0.9 seconds
    slow_every: int = 0  # one body of 1 MiB or more in so many has a tenth of the rate
    request_rate: float = 0.0  # requests a second, above which the answer is 503; 0 for no limit


def one_in(count: int, chance: random.Random) -> Iterator[bool]:
    """Yields exactly one True in each run of that length, so that short runs are as unlucky as long ones."""
    while True:
        unlucky = chance.randrange(count) if count else -1
        yield from (place == unlucky for place in range(count or 1))


class Blob:
    generations = itertools.count(1_700_000_000_000_000)

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.generation = str(next(self.generations))
        md5 = hashlib.md5(data)
        self.etag = f'"{md5.hexdigest()}"'
        self.md5 = base64.b64encode(md5.digest()).decode()
        self.crc32c = base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()

    def resource(self, key: str) -> dict[str, str]:
        return {
            "kind": "storage#object", "bucket": BUCKET, "name": key, "size": str(len(self.data)),
            "generation": self.generation, "metageneration": "1", "etag": self.etag.strip('"'),
            "md5Hash": self.md5, "crc32c": self.crc32c, "updated": ISO_TIME,
            "timeCreated": ISO_TIME, "contentType": "application/octet-stream",
        }  # fmt: skip


class Store(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        files = (p for p in folder.rglob("*") if p.is_file())
        self.blobs = {p.relative_to(folder).as_posix(): Blob(p.read_bytes()) for p in files}
        self.keys = sorted(self.blobs)
        self.chance = random.Random(0)
        self.use(Network())
        self.uploads = Uploads()
        self.stats: collections.Counter[str] = collections.Counter()
        self.lock = threading.Lock()
        self.link_free_at = 0.0

    def use(self, network: Network) -> None:
        self.network, self.tokens, self.refilled_at = network, 0.0, 0.0
        self.late, self.slow = (
            one_in(network.late_every, self.chance),
            one_in(network.slow_every, self.chance),
        )

    def draw_latency(self) -> float:
        with self.lock:
            lateness = next(self.late) * self.chance.uniform(0.3, 0.9)
            return self.network.latency * self.chance.lognormvariate(0, self.network.spread) + lateness

    def draw_rate(self, size: int) -> float:
        with self.lock:
            return self.network.connection_rate / (10 if size >= MIB and next(self.slow) else 1)

    def admits(self) -> bool:
        """Is a token bucket that holds the requests of a quarter of a second."""
        rate, now = self.network.request_rate, time.monotonic()
        with self.lock:
            self.tokens, self.refilled_at = min(rate / 4, self.tokens + (now - self.refilled_at) * rate), now
            has_token = self.tokens >= 1
            self.tokens -= has_token
        return has_token or not rate

    def count(self, name: str, amount: int = 1) -> None:
        with self.lock:
            self.stats[name] += amount

    def reserve_link(self, size: int) -> float:
        """Books the shared link and returns the time at which the bytes have crossed it."""
        with self.lock:
            start = max(self.link_free_at, time.monotonic() - 0.004)
            self.link_free_at = start + size / self.network.total_rate
            return self.link_free_at

    def page(
        self, prefix: str, delimiter: str, start: str, end: str, limit: int
    ) -> tuple[list[str], list[str], str]:
        """Returns the keys, the rolled-up prefixes and the key that the next page starts at."""
        keys: list[str] = []
        prefixes: list[str] = []
        at = bisect.bisect_left(self.keys, max(prefix, start))
        while at < len(self.keys) and (key := self.keys[at]).startswith(prefix):
            if end and key >= end:
                break
            if len(keys) + len(prefixes) >= min(limit, PAGE):
                return keys, prefixes, key
            cut = key.find(delimiter, len(prefix)) if delimiter else -1
            if cut < 0:
                keys.append(key)
                at += 1
            else:
                prefixes.append(key[: cut + 1])
                at = bisect.bisect_left(self.keys, key[: cut + 1] + "\U0010ffff")
        return keys, prefixes, ""

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError | ssl.SSLError):
            super().handle_error(request, client_address)


class Headers(HTTPMessage):
    def get_content_maintype(self) -> str:
        """For "multipart", the parser would compile a regular expression per upload, which no store does."""
        return "application"


class Handler(BaseHTTPRequestHandler):
    MessageClass = Headers
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Store
    fresh = True
    due = rate = 0.0

    def log_message(self, *args: Any) -> None:
        pass

    def await_first_byte(self) -> None:
        network = self.server.network
        self.server.count("requests")
        self.server.count("connections", self.fresh)
        time.sleep(self.server.draw_latency() + network.handshake * self.fresh)
        self.fresh = False

    def pace(self, size: int) -> None:
        self.due = max(self.due, time.monotonic() - 0.004) + size / self.rate
        time.sleep(max(0.0, max(self.due, self.server.reserve_link(size)) - time.monotonic()))
        self.server.count("bytes", size)

    def read_paced(self, size: int) -> bytes:
        pieces = []
        for at in range(0, size, SLICE):
            pieces.append(self.rfile.read(min(SLICE, size - at)))
            if len(pieces[-1]) < min(SLICE, size - at):
                raise ConnectionResetError
            self.pace(len(pieces[-1]))
        return b"".join(pieces)

    def do_POST(self) -> None:
        if self.path == "/_ctl/set":
            self.server.use(Network(**json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            return self.reply(200)
        self.due, self.rate = (
            time.monotonic(),
            self.server.draw_rate(int(self.headers.get("Content-Length", 0))),
        )
        body = read_body(self.headers, self.read_paced, self.rfile.readline)
        self.await_first_byte()
        url = urlsplit(self.path)
        base = f"{'https' if isinstance(self.connection, ssl.SSLSocket) else 'http'}://{self.headers['Host']}"
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        status, answer, headers = self.server.uploads.handle(base, url.path, query, self.headers, body)
        # It vouches for the client's checksum unseen, since the client's CPU is what we measure.
        sums = {
            name: value for name, value in self.headers.items() if name.lower().startswith("x-amz-checksum-")
        }
        self.reply(status, answer, **headers, **sums)

    do_PUT = do_POST

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/_ctl/stats":
            with self.server.lock:
                stats, self.server.stats = self.server.stats, collections.Counter()
            return self.reply(200, json.dumps(stats).encode())
        if url.path == "/_ctl/uploaded":
            return self.reply_json({"digest": self.server.uploads.take_digest()})
        is_admitted = self.server.admits()
        self.await_first_byte()
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        path = url.path.removeprefix("/download")
        self.is_gcs = path.startswith("/storage/v1/b/")
        bucket, _, rest = path.removeprefix("/storage/v1/b").lstrip("/").partition("/")
        if not is_admitted:
            self.server.count("refused")
            self.error(503, "SlowDown")
        elif unquote(bucket) != BUCKET:
            self.error(404, "NoSuchBucket")
        elif not self.is_gcs:
            self.download(unquote(rest), query) if rest else self.list_s3(query)
        elif rest.rstrip("/") == "o":
            self.list_gcs(query)
        elif not rest.startswith("o/"):
            self.reply_json({"kind": "storage#bucket", "name": BUCKET, "location": "US"})
        elif query.get("alt") == "media":
            self.download(unquote(rest[2:]), query)
        elif blob := self.find(unquote(rest[2:]), query):
            self.reply_json(blob.resource(unquote(rest[2:])))

    do_HEAD = do_GET

    def find(self, key: str, query: dict[str, str]) -> Blob | None:
        """Returns the object, or replies with why not."""
        blob = self.server.blobs.get(key)
        if blob is None or query.get("generation", blob.generation) != blob.generation:
            self.error(404, "NoSuchKey")
        elif query.get("ifGenerationMatch", blob.generation) != blob.generation or (
            self.headers.get("If-Match", blob.etag).strip('"') != blob.etag.strip('"')
        ):
            self.error(412, "PreconditionFailed")
        else:
            return blob
        return None

    def download(self, key: str, query: dict[str, str]) -> None:
        if not (blob := self.find(key, query)):
            return
        size = len(blob.data)
        status, start, stop = 200, 0, size
        headers = {
            "ETag": blob.etag, "Last-Modified": HTTP_TIME, "Accept-Ranges": "bytes",
            "Content-Type": "application/octet-stream", "x-goog-generation": blob.generation,
            "x-goog-metageneration": "1", "x-goog-stored-content-length": str(size),
            "x-goog-stored-content-encoding": "identity",
            "x-goog-hash": f"crc32c={blob.crc32c},md5={blob.md5}",
        }  # fmt: skip
        if (wanted := self.headers.get("Range")) and self.headers.get("If-Range", blob.etag) == blob.etag:
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            start = int(first) if first else max(0, size - int(last))
            stop = min(size, int(last) + 1) if first and last else size
            if start >= size:
                return self.error(416, "InvalidRange", **{"Content-Range": f"bytes */{size}"})
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
        body = memoryview(blob.data)[start:stop]
        self.send_head(status, len(body), headers)
        if self.command == "GET":
            self.send_paced(body)

    def send_paced(self, body: memoryview) -> None:
        self.due, self.rate = time.monotonic(), self.server.draw_rate(len(body))
        for at in range(0, len(body), SLICE):
            piece = body[at : at + SLICE]
            self.pace(len(piece))
            self.connection.sendall(piece)

    def list_gcs(self, query: dict[str, str]) -> None:
        if "matchGlob" in query:
            return self.error(400, "matchGlob is not served here")
        start = query.get("pageToken") or query.get("startOffset", "")
        keys, prefixes, token = self.server.page(
            query.get("prefix", ""), query.get("delimiter", ""), start,
            query.get("endOffset", ""), int(query.get("maxResults", PAGE)),
        )  # fmt: skip
        items = [self.server.blobs[key].resource(key) for key in keys]
        page = {"kind": "storage#objects", "items": items, "prefixes": prefixes, "nextPageToken": token}
        self.reply_json({name: value for name, value in page.items() if value})

    def list_s3(self, query: dict[str, str]) -> None:
        after = query.get("start-after", "")
        keys, prefixes, token = self.server.page(
            query.get("prefix", ""), query.get("delimiter", ""),
            query.get("continuation-token") or (after and after + "\0"), "",
            int(query.get("max-keys", PAGE)),
        )  # fmt: skip
        encoded = query.get("encoding-type") == "url"
        text: Callable[[str], str] = quote if encoded else escape
        xml = [
            f"<ListBucketResult><Name>{BUCKET}</Name><KeyCount>{len(keys) + len(prefixes)}</KeyCount>",
            f"<IsTruncated>{str(bool(token)).lower()}</IsTruncated>",
            f"<NextContinuationToken>{escape(token)}</NextContinuationToken>" * bool(token),
            "<EncodingType>url</EncodingType>" * encoded,
            *(
                f"<Contents><Key>{text(key)}</Key><LastModified>{ISO_TIME}</LastModified>"
                f"<ETag>{self.server.blobs[key].etag}</ETag>"
                f"<Size>{len(self.server.blobs[key].data)}</Size></Contents>"
                for key in keys
            ),
            *(f"<CommonPrefixes><Prefix>{text(p)}</Prefix></CommonPrefixes>" for p in prefixes),
            "</ListBucketResult>",
        ]
        self.reply(200, "".join(xml).encode(), **{"Content-Type": "application/xml"})

    def error(self, status: int, code: str, **headers: str) -> None:
        if self.is_gcs:
            error = {"code": status, "message": code, "errors": [{"reason": code}]}
            body, kind = json.dumps({"error": error}), "application/json"
        else:
            body, kind = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", "application/xml"
        self.reply(status, body.encode(), **{"Content-Type": kind}, **headers)

    def reply_json(self, value: dict[str, Any]) -> None:
        self.reply(200, json.dumps(value).encode(), **{"Content-Type": "application/json"})

    def reply(self, status: int, body: bytes = b"", **headers: str) -> None:
        self.send_head(status, len(body), headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_head(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()


if __name__ == "__main__":
    store = Store(Path(sys.argv[1]))
    if sys.argv[2:]:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(sys.argv[2])
        store.socket = context.wrap_socket(store.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=store.serve_forever, daemon=True).start()
    print(store.server_port, flush=True)
    sys.stdin.read()
