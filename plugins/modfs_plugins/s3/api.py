"""Signed requests to S3, following a bucket to its region."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import re
from collections.abc import Mapping
from urllib.parse import quote
from xml.etree.ElementTree import Element

from modfs.plugin import Context, TransientError
from modfs.plugin.http import (
    BusyError,
    Client,
    Request,
    Response,
)
from modfs_plugins._objects import (
    is_url_safe,
)
from modfs_plugins.s3.account import Account

_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_PASSING = ("RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "BadDigest")
_REGION = re.compile(r"[a-z0-9-]{1,40}")


class RaceError(BusyError):
    """Another conditional write was under way."""


def split_path(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    if len(key.encode()) > 1024:
        raise ValueError(f"S3 forbids keys of over 1024 bytes, and this has {len(key.encode())}")
    return bucket, key


def target(path: str, query: Mapping[str, object] | None = None) -> str:
    """What stands for the URL in a request: the bucket, then the key and the query in canonical form."""
    bucket, key = split_path(path)
    text = f"{quote(bucket, safe='')}/{key if is_url_safe(key) else quote(key)}"
    if not query:
        return text
    pairs = sorted((name, quote(str(value), safe="")) for name, value in query.items() if value is not None)
    return text + "?" * bool(pairs) + "&".join([f"{name}={value}" for name, value in pairs])


def _error_document(response: Response) -> Element:
    with contextlib.suppress(OSError):
        return response.xml()
    return Element("Error")


class Api(Client):
    def __init__(self, context: Context, account: Account, requester_pays: bool) -> None:
        super().__init__(context, ca_bundle=account.ca_bundle)
        self._account = account
        self._always = {"x-amz-request-payer": "requester"} if requester_pays else {}

    def exchange(self, request: Request) -> Response:
        bucket, _, tail = request.url.partition("/")
        address, may_move, may_renew = self._account.address(bucket), True, True
        while True:
            url, headers = address.url + tail, {**request.headers, **self._always}
            self._account.sign(request.method, url, headers, address.region)
            response = super().exchange(dataclasses.replace(request, url=url, headers=headers))
            if response.status < 300 or response.status == 416:
                return response
            error = _error_document(response)
            region = response.headers.get("x-amz-bucket-region") or error.findtext("Region") or address.region
            # A HEAD's 400 has no body to say that the token has expired.
            expired = error.findtext("Code") in _EXPIRED or (request.method, response.status) == ("HEAD", 400)
            if may_move and region != address.region and _REGION.fullmatch(region):
                address, may_move = self._account.address(bucket, region), False
            elif may_renew and expired and self._account.expire():
                may_renew = False
            else:
                return response

    def document(self, request: Request) -> Element:
        root = (response := self.send(request)).xml()
        if root.tag == "Error":  # a slow call fails inside its 200
            statuses = {"PreconditionFailed": 412, "AccessDenied": 403, "NoSuchUpload": 404, "NoSuchKey": 404}
            response.status = statuses.get(root.findtext("Code") or "", 500)
            raise self.error(request, response)
        return root

    def error(self, request: Request, response: Response) -> OSError:
        error, status = _error_document(response), response.status
        # Only these two fields: the others may quote the token and the signature.
        code = error.findtext("Code") or ""
        detail = ": ".join(filter(None, (code, error.findtext("Message"))))
        if code == "NoSuchBucket":
            return FileNotFoundError(errno.ENOENT, "No such bucket")
        if code == "ConditionalRequestConflict":
            return RaceError(errno.EIO, detail)
        if code in _PASSING and status < 500:
            return TransientError(errno.EIO, detail)
        if status in (401, 403) or code in (*_EXPIRED, "InvalidToken"):
            return response.error(f"as {self._account.name}, {detail}".rstrip(", "), max(401, status))
        return response.error(detail)
