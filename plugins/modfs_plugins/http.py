"""http:// and https://, read-only. Every question is a ranged GET, as many servers refuse HEAD."""

from __future__ import annotations

import contextlib
import errno
import functools
import re
from collections.abc import Mapping
from urllib.parse import quote, urljoin, urlsplit

from modfs.plugin import Context, Download, Info, Ops, Plugin, ReadRequest
from modfs_plugins._web import replies
from modfs_plugins._web.response import Response, malformed
from modfs_plugins._web.routes import basic_credentials, split_url
from modfs_plugins._web.transport import Transport

MAX_REDIRECTS = 20
_REDIRECTS = (301, 302, 303, 307, 308)
_UNSENDABLE = re.compile(r"[^\x00-\x1f\x21-\x7f]+")


def _sendable(url: str, encoding: str = "utf-8") -> str:
    """Escapes only what cannot go on the wire, spaces and non-ASCII, so that a signature stays valid."""
    start, path = re.match(r"([^/]*//[^/?#]*)?(.*)", url, re.DOTALL).groups("")  # type: ignore[union-attr]
    return start + _UNSENDABLE.sub(lambda match: quote(match[0], encoding=encoding), path)


def _describe(response: Response, size: int | None) -> Info:
    headers = response.headers
    etag = headers.get("etag") or None
    is_weak = etag is not None and etag.startswith("W/")
    return Info(
        size=size,
        mtime=replies.http_time(headers.get("last-modified")),
        version=None if is_weak else etag,
        content_type=headers.get("content-type"),
        content_encoding=replies.content_encoding(headers.get("content-encoding")),
        metadata={"etag": etag} if etag and is_weak else None,  # no version, but a change still shows
    )


class _Web:
    def __init__(self, scheme: str, context: Context, headers: Mapping[str, str]) -> None:
        self._scheme, self._headers = scheme, dict(headers)
        self.transport, self._redirects = Transport(context), False

    def _get(self, path: str, headers: dict[str, str], timeout: float | None = None) -> Response:
        url = _sendable(f"{self._scheme}://{path}")
        home, private = split_url(url)[0], self._headers
        if "@" in path and (parts := urlsplit(url)).username is not None:
            private = {"Authorization": basic_credentials(parts), **private}
        for _ in range(MAX_REDIRECTS + 1):
            response = self.transport.request(
                "GET", url, {**private, "Accept-Encoding": "identity", **headers}, (), timeout
            )
            if response.status in (200, 203, 206, 416):
                return response
            replies.error_body(response)
            if response.status not in _REDIRECTS or "location" not in response.headers:
                # The body is left out of the message, as it may quote a signed URL.
                raise replies.status_error(response)
            try:
                url = _sendable(urljoin(url, response.headers["location"]), "latin-1")
                origin = split_url(url)[0]
            except ValueError:
                raise malformed("a redirect to something other than a web address") from None
            if home.is_tls and not origin.is_tls:
                raise malformed("a redirect from https to http")
            if origin != home:
                private, self._redirects = {}, True
        raise OSError(errno.ELOOP, f"the server redirected more than {MAX_REDIRECTS} times")

    def warm_up(self, path: str, requests: int) -> None:
        if not self._redirects:  # or these would be connections to the wrong host
            self.transport.warm_up(f"{self._scheme}://{path}", requests)

    def _whole(self, path: str, timeout: float | None = None) -> Response:
        response = self._get(path, {}, timeout)
        if response.status not in (200, 203):
            response.close()
            raise malformed(f"HTTP {response.status} when asked for no range")
        return response

    def stat(self, path: str) -> Info:
        response = self._get(path, {"Range": "bytes=0-0"})
        if response.status == 416:
            replies.error_body(response)
            response = self._whole(path)
        with contextlib.closing(response):
            if response.length == 1:
                response.read()  # which keeps the connection
            return _describe(response, replies.total_size(response))

    def read(self, path: str, request: ReadRequest) -> Download:
        headers = {"Range": replies.range_header(request)}
        if request.version is not None and request.version.startswith('"'):
            headers["If-Match"] = request.version
        response = self._get(path, headers, request.timeout)
        if response.status == 416:
            replies.error_body(response)
            if (info := self.stat(path)).size is not None:
                return replies.past_the_end(request, info)
        else:
            download = replies.as_download(response, request, functools.partial(_describe, response))
            if download.whole or download.info.size is not None:
                return download
            response.close()  # ranges are no use without a size
        response = self._whole(path, request.timeout)
        return Download(info=_describe(response, response.length), body=response, whole=True)


def _connect(scheme: str, context: Context, *, headers: Mapping[str, str] | None = None) -> Ops:
    web = _Web(scheme, context, headers or {})
    return Ops(stat=web.stat, read=web.read, warm_up=web.warm_up, close=web.transport.close, store_id="")


http_plugin = Plugin(scheme="http", ops=functools.partial(_connect, "http"))
https_plugin = Plugin(scheme="https", ops=functools.partial(_connect, "https"))
