"""Signed requests to S3, following a bucket to its region."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Callable, Container, Mapping
from typing import TypeVar
from urllib.parse import quote
from xml.etree.ElementTree import Element

from modfs.plugin import Context, TransientError
from modfs_plugins._web import replies
from modfs_plugins._web.response import Response
from modfs_plugins._web.routes import is_url_safe
from modfs_plugins._web.transport import Body, PendingExchange, Transport
from modfs_plugins.s3.account import Account, Address

_Result = TypeVar("_Result")

_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_PASSING = ("RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "BadDigest")
_REGION = re.compile(r"[a-z0-9-]{1,40}")


class RaceError(replies.BusyError):
    """Another conditional write was under way."""


def split_path(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    if len(key.encode()) > 1024:
        raise ValueError(f"S3 forbids keys of over 1024 bytes, and this has {len(key.encode())}")
    return bucket, key


def _bucket_and_target(path: str) -> tuple[str, str]:
    bucket, key = split_path(path)
    return bucket, key if is_url_safe(key) else quote(key)


def _error_document(body: bytes) -> Element:
    with contextlib.suppress(OSError):
        return replies.parse_xml(body)
    return Element("Error")


class Api:
    def __init__(self, context: Context, account: Account, requester_pays: bool) -> None:
        self.context, self.transport, self._account = context, Transport(context), account
        self._always = {"x-amz-request-payer": "requester"} if requester_pays else {}

    def _signed(
        self, method: str, address: Address, tail: str, headers: Mapping[str, str]
    ) -> tuple[str, dict[str, str]]:
        url, sent = address.url + tail, {**headers, **self._always}
        self._account.sign(method, url, sent, address.region)
        return url, sent

    def start(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: Body,
        interpret: Callable[[Response], _Result],
        timeout: float | None = None,
    ) -> PendingExchange[_Result] | None:
        bucket, tail = _bucket_and_target(path)
        url, sent = self._signed(method, self._account.address(bucket), tail, headers)
        return self.transport.start(method, url, sent, body, timeout, interpret)

    def warm_up(self, path: str, requests: int) -> None:
        self.transport.warm_up(self._account.address(split_path(path)[0]).url, requests)

    def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Body = (),
        *,
        accept: Container[int] = (),
        timeout: float | None = None,
    ) -> Response:
        """Raises for any status other than a success or those in ``accept``."""
        bucket, tail = _bucket_and_target(path)
        if query:
            pairs = sorted(
                (name, quote(str(value), safe="")) for name, value in query.items() if value is not None
            )
            tail += "?" + "&".join([f"{name}={value}" for name, value in pairs])
        address, may_move, may_renew = self._account.address(bucket), True, True
        while True:
            url, sent = self._signed(method, address, tail, headers or {})
            response = self.transport.request(method, url, sent, body, timeout)
            if 200 <= response.status < 300 or response.status in accept:
                return response
            error = _error_document(replies.error_body(response))
            region = response.headers.get("x-amz-bucket-region") or error.findtext("Region") or address.region
            # A HEAD's 400 has no body to say that the token has expired.
            expired = error.findtext("Code") in _EXPIRED or (method == "HEAD" and response.status == 400)
            if may_move and region != address.region and _REGION.fullmatch(region):
                address, may_move = self._account.address(bucket, region), False
            elif may_renew and expired and self._account.expire():
                may_renew = False
            else:
                raise self._error(response, error, response.status)

    def document(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Body = (),
    ) -> Element:
        response = self.send(method, path, query, headers, body)
        root = replies.parse_xml(response.read())
        if root.tag == "Error":  # a slow call fails inside its 200
            statuses = {"PreconditionFailed": 412, "AccessDenied": 403, "NoSuchUpload": 404, "NoSuchKey": 404}
            raise self._error(response, root, statuses.get(root.findtext("Code") or "", 500))
        return root

    def _error(self, response: Response, error: Element, status: int) -> OSError:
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
            return replies.status_error(
                response, f"as {self._account.name}, {detail}".rstrip(", "), max(401, status)
            )
        return replies.status_error(response, detail, status)
