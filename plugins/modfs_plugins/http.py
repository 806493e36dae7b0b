"""http:// and https://, read-only. Every question is a ranged GET, as many servers refuse HEAD."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import email.message
import errno
import functools
import io
import re
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from modfs.plugin import Context, Download, Info, Ops, Plugin, ReadRequest, Traits
from modfs.plugin.http import Client, Request, Response, malformed, split_url

_MAX_REDIRECTS, _MAX_REMEMBERED = 20, 1024
_REDIRECTS = (301, 302, 303, 307, 308)
_UNSENDABLE = re.compile(r"[^\x00-\x1f\x21-\x7f]+")


def _sendable(url: str, encoding: str = "utf-8") -> str:
    """Escapes only what cannot go on the wire, spaces and non-ASCII, so that a signature stays valid."""
    start, path = re.match(r"([^/]*//[^/?#]*)?(.*)", url, re.DOTALL).groups("")  # type: ignore[union-attr]
    return start + _UNSENDABLE.sub(lambda match: quote(match[0], encoding=encoding), path)


def _describe(response: Response, size: int | None) -> Info:
    etag = response.headers.get("etag") or None
    is_weak = etag is not None and etag.startswith("W/")
    return Info(
        size=size,
        mtime=response.mtime,
        version=None if is_weak else etag,
        content_type=response.headers.get("content-type"),
        content_encoding=response.content_encoding,
        metadata={"etag": etag} if etag and is_weak else None,  # no version, but a change still shows
    )


class _Cookies:
    """The cookies that one chain of redirects has set, which is how many archives log their users in.

    They are kept for that URL alone, since another one may carry another user's password.
    """

    def __init__(self) -> None:
        self._jar: Any = None  # Few servers set any, so the jar and its imports wait until one does.

    def take_from(self, url: str, response: Response) -> None:
        if "set-cookie" in response.headers:
            import http.cookiejar
            import urllib.response

            headers = email.message.Message()
            for value in response.each("set-cookie"):
                headers["Set-Cookie"] = value
            self._jar = self._jar or http.cookiejar.CookieJar()
            self._jar.extract_cookies(urllib.response.addinfourl(io.BytesIO(), headers, url), _asking(url))

    def add_to(self, url: str, headers: dict[str, str]) -> None:
        if self._jar:
            self._jar.add_cookie_header(request := _asking(url))
            if cookies := request.get_header("Cookie"):
                given = [headers.pop(name) for name in list(headers) if name.lower() == "cookie"]
                headers["Cookie"] = "; ".join([*given, cookies])


def _asking(url: str) -> urllib.request.Request:
    origin, target = split_url(url)
    return urllib.request.Request(f"{'https' if origin.is_tls else 'http'}://{origin.authority}{target}")


class _Web(Client):
    def __init__(self, scheme: str, context: Context, headers: Mapping[str, str]) -> None:
        super().__init__(context)
        self._scheme, self._headers = scheme, dict(headers)
        # By URL and ETag: where the redirects led, whether they stayed in the origin, and their cookies.
        self._targets: dict[tuple[str, str | None], tuple[str, bool, _Cookies]] = {}

    def _get(self, request: Request, url: str, is_home: bool, cookies: _Cookies) -> Response:
        private = self._headers if is_home else {}
        if is_home and "@" in request.url and (parts := urlsplit(request.url)).username is not None:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            private = {"Authorization": "Basic " + base64.b64encode(pair.encode()).decode(), **private}
        headers = {**private, "Accept-Encoding": "identity", **request.headers}
        cookies.add_to(url, headers)
        return super().exchange(dataclasses.replace(request, url=url, headers=headers))

    def exchange(self, request: Request) -> Response:
        """The later ranges of a version go straight to where it was found, for as long as that works."""
        if (pin := request.headers.get("If-Match")) and (target := self._targets.get((request.url, pin))):
            with contextlib.suppress(OSError):
                if (response := self._get(request, *target)).status < 300:
                    return response
            self._targets.pop((request.url, pin), None)
        url, is_home, home = request.url, True, split_url(request.url)[0]
        cookies, is_redirected = _Cookies(), False
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._get(request, url, is_home, cookies)
            if response.status not in _REDIRECTS or "location" not in response.headers:
                if is_redirected and response.status < 300:
                    if len(self._targets) >= _MAX_REMEMBERED:
                        self._targets = {}
                    self._targets[request.url, response.headers.get("etag")] = (url, is_home, cookies)
                return response
            cookies.take_from(url, response)
            is_redirected = True
            try:
                url = _sendable(urljoin(url, response.headers["location"]), "latin-1")
                origin = split_url(url)[0]
            except ValueError:
                raise malformed("a redirect to something other than a web address") from None
            if home.is_tls and not origin.is_tls:
                raise malformed("a redirect from https to http")
            is_home = is_home and origin == home
        raise OSError(errno.ELOOP, f"the server redirected more than {_MAX_REDIRECTS} times")

    def download(self, path: str, request: ReadRequest) -> Download:
        pin = {"If-Match": request.version} if request.version and request.version.startswith('"') else {}
        return self.read(_sendable(f"{self._scheme}://{path}"), request, _describe, pin)

    def stat(self, path: str) -> Info:
        return self.download(path, ReadRequest(start=0, length=1, timeout=self.context.timeout)).info


def _connect(scheme: str, context: Context, *, headers: Mapping[str, str] | None = None) -> Ops:
    web = _Web(scheme, context, headers or {})
    return Ops(stat=web.stat, read=web.download, close=web.close, traits=Traits(hosts=True), store_id="")


http_plugin = Plugin(scheme="http", ops=functools.partial(_connect, "http"), credential_options=("headers",))
https_plugin = Plugin(
    scheme="https", ops=functools.partial(_connect, "https"), credential_options=("headers",)
)
