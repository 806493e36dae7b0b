"""Sends signed requests to S3, and translates its errors.

Some failures are caused by something that the client can correct, such as a wrong region, an expired token or
a skewed clock. The request is then corrected and sent again, at most once for each cause. Regions, the clock
offset and the quirks of a compatible store are remembered for later requests.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import re
import time
from collections.abc import Mapping
from urllib.parse import quote, urljoin
from xml.etree.ElementTree import Element

from modfs.plugin import Context, SignRequest, TransientError
from modfs.plugin.http import (
    AsyncClient,
    BusyError,
    Request,
    Response,
    expecting,
    malformed,
    split_url,
)
from modfs_plugins._objects import (
    is_url_safe,
)
from modfs_plugins.s3.account import Account

_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_TRANSIENT_CODES = (
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "ThrottledException",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestLimitExceeded",
    "TooManyRequests",
    "TooManyRequestsException",
    "BandwidthLimitExceeded",
    "InternalError",
    "OperationAborted",
    "BadDigest",
    "XAmzContentChecksumMismatch",
)
CHECKSUM_MODE = "x-amz-checksum-mode"
# An error reply to a HEAD has no body, so these codes are assumed from its status.
_HEAD_CODES = {400: "ExpiredToken", 403: "RequestTimeTooSkewed"}
_AWS = (".amazonaws.com", ".amazonaws.com.cn")
_SKEW_SECONDS = 300
_ACCESS_POINT = re.compile(r"arn:[\w-]+:s3:[\w-]+:\d+:accesspoint")
_REGION = re.compile(r"[a-z0-9-]{1,40}")


class RaceError(BusyError):
    """Another conditional write was under way."""


def split_bucket(path: str) -> tuple[str, str]:
    """Splits a path into bucket and key. The bucket may be an access point's ARN, which has a slash."""
    bucket, _, key = path.partition("/")
    if bucket.startswith("arn:"):
        if not _ACCESS_POINT.fullmatch(bucket):
            raise ValueError(f"malformed URL: {bucket!r} is not the ARN of an access point in one region")
        name, _, key = key.partition("/")
        bucket = f"{bucket}/{name}"
    return bucket, key


def split_path(path: str) -> tuple[str, str]:
    bucket, key = split_bucket(path)
    if len(key.encode()) > 1024:
        raise ValueError(f"S3 forbids keys of over 1024 bytes, and this has {len(key.encode())}")
    return bucket, key


def target(path: str, query: Mapping[str, object] | None = None) -> str:
    """Returns the bucket, the key and the query in canonical form, for use as a Request's URL.

    ``Api`` replaces the bucket with its address when it sends the request.
    """
    bucket, key = split_path(path)
    is_plain = is_url_safe(path)
    text = f"{bucket}/{key}" if is_plain else f"{quote(bucket, safe='')}/{quote(key)}"
    if not query:
        return text
    pairs = sorted((name, quote(str(value), safe="")) for name, value in query.items() if value is not None)
    if not pairs:
        return text
    return text + "?" + "&".join([f"{name}={value}" for name, value in pairs])


def _error_document(response: Response) -> Element:
    with contextlib.suppress(OSError):
        return response.xml()
    return Element("Error")


class Api(AsyncClient):
    def __init__(
        self, context: Context, account: Account, requester_pays: bool, ca_bundle: str | None
    ) -> None:
        super().__init__(context, ca_bundle=ca_bundle)
        self._account = account
        self._common_headers = {"x-amz-request-payer": "requester"} if requester_pays else {}
        host = split_url(account.endpoint)[0].host
        self.is_aws = host.endswith(_AWS)
        #: A bucket's name means the same at all of AWS's endpoints, so they share one identity.
        self.identity = "aws" if self.is_aws else split_url(account.endpoint)[0].address
        self.needs_equal_parts = host.endswith(".r2.cloudflarestorage.com")
        #: This is cleared once the store refuses a CRC. R2 does not accept a CRC together with an MD5.
        self.sends_crcs = account.sends_crcs and not self.needs_equal_parts
        #: This is set once the store has echoed a CRC, which shows that it verifies them.
        self.checks_crcs = self.is_aws
        #: This is cleared once the store proves unable to keep a whole-object CRC for a multipart upload.
        self.joins_crcs = True
        # This is cleared once the store refuses the header that asks for an object's checksums.
        self._shows_checksums = True
        #: This is set once the store has accepted the credentials.
        self.has_been_accepted = False
        self._located_buckets: set[str] = set()  # The region of these buckets is certain.
        # This records, for each HTTP method, whether the store wants quotes around the ETag in If-Match.
        self._wants_quotes: dict[str, bool] = {}

    async def exchange(self, request: Request) -> Response:
        """Sends a request, and learns whether the store wants the ETag in If-Match to be quoted.

        Some stores, such as Ceph, never match a quoted ETag on a write. So after a 412, a HEAD checks whether
        the ETag is in fact current, and if it is, the request is sent again without the quotes.
        """
        method, etag = request.method, request.headers.get("If-Match")
        if etag is None or self.is_aws or method == "GET" or self._wants_quotes.get(method):
            return await self._routed(request)
        bare = dataclasses.replace(request, headers={**request.headers, "If-Match": etag.strip('"')})
        if method in self._wants_quotes:
            return await self._routed(bare)
        if (response := await self._routed(request)).status < 300:
            self._wants_quotes[method] = True
        elif response.status == 412:
            head = await self._routed(Request("HEAD", request.url.partition("?")[0]))
            if (
                head.headers.get("etag", "").strip('"') == etag.strip('"')
                and (response := await self._routed(bare)).status < 300
            ):
                self._wants_quotes[method] = False
        return response

    async def _routed(self, request: Request) -> Response:
        """Sends a request to the bucket's address, and retries once for each error that it can correct."""
        bucket, _, tail = request.url.partition("/")
        address = await self._account.address(bucket)
        corrected: set[str] = set()
        url = address.url + tail
        is_signed = True
        while True:
            headers = {**request.headers, **self._common_headers}
            if "mode" in corrected or not self._shows_checksums:
                headers.pop(CHECKSUM_MODE, None)
            if is_signed:
                await self._account.sign(request.method, url, headers, address.region)
            response = await super().exchange(request.to(url, headers))
            if response.status < 300 or response.status in (404, 412, 416):
                self._located_buckets.add(bucket)
                self.has_been_accepted = True
                if "mode" in corrected:
                    self._shows_checksums = False
                return response
            error = _error_document(response)
            region = response.headers.get("x-amz-bucket-region") or error.findtext("Region") or address.region
            code = error.findtext("Code") or (request.method == "HEAD" and _HEAD_CODES.get(response.status))
            is_wrong_region = code == "IllegalLocationConstraintException" or response.status == 301
            # If the error does not name the right region, the reply to a HEAD of the bucket does.
            if is_wrong_region and tail and region == address.region:
                asked = await super().exchange(Request("HEAD", address.url))
                region = asked.headers.get("x-amz-bucket-region", region)
            if "region" not in corrected and region != address.region and _REGION.fullmatch(region):
                corrected.add("region")
                address = await self._account.address(bucket, region)
                url = address.url + tail
            elif "host" not in corrected and response.status == 307 and "location" in response.headers:
                corrected.add("host")
                url, is_signed = self._redirected(url, response.headers["location"])
            elif "token" not in corrected and code in _EXPIRED and await self._account.renew(headers):
                corrected.add("token")
            elif "clock" not in corrected and code == "RequestTimeTooSkewed" and self._set_clock(response):
                corrected.add("clock")
            elif response.status in (400, 501) and CHECKSUM_MODE in headers and not self.is_aws:
                corrected.add("mode")
            else:
                return response

    def _redirected(self, url: str, location: str) -> tuple[str, bool]:
        """Returns the URL to try next, in which only the origin has changed, and whether to sign it.

        The request is signed again only within AWS, or for the same origin.
        """
        old, rest = split_url(url)
        with expecting("redirect"):
            new = split_url(urljoin(url, location))[0]
        if old.is_tls and not new.is_tls:
            raise malformed("a redirect from https to http")
        is_trusted = new == old or (self.is_aws and new.host.endswith(_AWS))
        return f"{'https' if new.is_tls else 'http'}://{new.authority}{rest}", is_trusted

    def _set_clock(self, response: Response) -> bool:
        if response.date is not None:
            offset = response.date - time.time()
            if abs(offset) > _SKEW_SECONDS or self._account.clock_offset:
                self._account.clock_offset = offset if abs(offset) > _SKEW_SECONDS else 0.0
                return True
        return False

    async def sign(self, path: str, request: SignRequest) -> str:
        bucket, _, tail = target(path, self._common_headers).partition("/")
        # S3 would refuse a URL that is signed for the wrong region, so the region is found first.
        if self.is_aws and bucket not in self._located_buckets:
            await self._routed(Request("HEAD", f"{bucket}/"))
            self._located_buckets.add(bucket)
        address = await self._account.address(bucket)
        return await self._account.presign(
            request.method, address.url + tail, address.region, request.expires
        )

    async def document(self, request: Request, response: Response | None = None) -> Element:
        root = (response := response or await self.send(request)).xml()
        if root.tag == "Error":  # A slow call sends its 200 early, and reports a later failure in the body.
            statuses = {"PreconditionFailed": 412, "AccessDenied": 403, "NoSuchUpload": 404, "NoSuchKey": 404}
            response.status = statuses.get(root.findtext("Code") or "", 500)
            raise self.error(request, response)
        return root

    def error(self, request: Request, response: Response) -> OSError:
        error, status = _error_document(response), response.status
        # Only Code and Message are reported, because the other fields may quote the token and the signature.
        code = error.findtext("Code") or ""
        detail = ": ".join(filter(None, (code, error.findtext("Message"))))
        if code == "NoSuchBucket":
            return FileNotFoundError(errno.ENOENT, "No such bucket")
        if (
            status == 501
            and request.method != "DELETE"
            and {"If-Match", "If-None-Match"} & request.headers.keys()
        ):
            return io.UnsupportedOperation(errno.ENOTSUP, "this store has no conditional writes (HTTP 501)")
        if code == "ConditionalRequestConflict":
            return RaceError(errno.EIO, detail)
        if code in _TRANSIENT_CODES and status < 500 and status != 429:
            return TransientError(errno.EIO, detail)
        if status in (401, 403) or code in (*_EXPIRED, "InvalidToken"):
            return response.error(f"as {self._account.name}, {detail}".rstrip(", "), max(401, status))
        return response.error(detail)
