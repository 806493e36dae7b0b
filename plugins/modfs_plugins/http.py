"""The read-only plugin for http:// and https://.

Every request is a ranged GET, even for ``stat``, because many servers refuse HEAD. Redirects are followed
here, and the final URL is remembered so that later ranges of the same version can skip them.

The user's headers and the URL's password go only to the URL's own origin. Once a redirect has left that
origin, no later request in the chain carries them.
"""

from __future__ import annotations

import base64
import contextlib
import email.message
import errno
import functools
import hashlib
import http.cookiejar
import io
import netrc
import os
import re
import time
import urllib.request
import urllib.response
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from modfs.plugin import Context, Download, Info, Ops, Plugin, ReadRequest, Traits
from modfs.plugin.http import AsyncClient, Request, Response, malformed, split_url

_MAX_REDIRECTS, _MAX_REMEMBERED = 20, 1024
_REDIRECTS = (301, 302, 303, 307, 308)
# An ETag of this length is taken to be a digest of the content, which is the same wherever the file lies.
_DIGEST_CHARACTERS = 32
_FOUND_AT = " found at "
_UNSENDABLE = re.compile(r"[^\x00-\x1f\x21-\x7f]+")


def _sendable(url: str, encoding: str = "utf-8") -> str:
    """Escapes only spaces and non-ASCII characters, which cannot be sent, so a signed URL stays valid."""
    start, path = re.match(r"([^/]*//[^/?#]*)?(.*)", url, re.DOTALL).groups("")  # type: ignore[union-attr]
    return start + _UNSENDABLE.sub(lambda match: quote(match[0], encoding=encoding), path)


def _is_unique(etag: str) -> bool:
    """Says whether an ETag needs no more to tell versions apart. A weak one is never taken for a version."""
    # Azure's ETags are short too, but they count ten millionths of a second, so two files seldom share one.
    return len(etag) >= _DIGEST_CHARACTERS or etag.startswith(("W/", '"0x'))


def _version_at(url: str, etag: str, pin: str | None) -> str:
    """Returns the version of a file that a redirect has led to. ``pin`` is the version that was asked for.

    The redirect may lead to another file tomorrow, and a short ETag tells apart only the versions of one
    file: nginx makes it from the mtime and the size. So such a version also says where the file was found.
    """
    if _is_unique(etag) or etag == pin:
        return etag
    name, place = (
        hashlib.sha256(text.encode()).hexdigest()[:12]
        for text in (urlsplit(url).path.rpartition("/")[2], url)
    )
    same_name = f"{etag}{_FOUND_AT}{name}-"
    # An open handle goes on with a file of the same name and ETag, as on a mirror or under a new signature.
    return pin if pin and pin.startswith(same_name) else same_name + place


def _is_young(response: Response, etag: str) -> bool:
    """Says whether the file may change again and keep this ETag.

    nginx makes its ETag from the size and the mtime in whole seconds, so it tells apart only the versions of
    different seconds. Its Date may lag a little, and so the next second is in doubt too.
    """
    if _is_unique(etag.partition(_FOUND_AT)[0]) or response.mtime is None:
        return False
    return (response.date or time.time()) - response.mtime < 2


def _describe(response: Response, size: int | None) -> Info:
    etag = response.headers.get("etag") or None
    is_weak = etag is not None and (etag.startswith("W/") or _is_young(response, etag))
    return Info(
        size=size,
        mtime=response.mtime,
        version=None if is_weak else etag,
        content_type=response.headers.get("content-type"),
        content_encoding=response.content_encoding,
        # A weak ETag cannot serve as a version, but keeping it here still lets a change be noticed.
        metadata={"etag": etag.partition(_FOUND_AT)[0]} if etag and is_weak else None,
    )


class _Cookies:
    """Holds the cookies that one chain of redirects has set. Many archives log their users in this way.

    The cookies are kept only for the URL that began the chain, because another URL may carry another user's
    password.
    """

    def __init__(self) -> None:
        self._jar: Any = None  # Few servers set any.

    def take_from(self, url: str, response: Response) -> None:
        if "set-cookie" in response.headers:
            headers = email.message.Message()
            for value in response.each("set-cookie"):
                headers["Set-Cookie"] = value
            self._jar = self._jar or http.cookiejar.CookieJar()
            self._jar.extract_cookies(
                urllib.response.addinfourl(io.BytesIO(), headers, url), _urllib_request(url)
            )

    def add_to(self, url: str, headers: dict[str, str]) -> None:
        if self._jar:
            self._jar.add_cookie_header(request := _urllib_request(url))
            if cookies := request.get_header("Cookie"):
                given = [headers.pop(name) for name in list(headers) if name.lower() == "cookie"]
                headers["Cookie"] = "; ".join([*given, cookies])


def _urllib_request(url: str) -> urllib.request.Request:
    origin, target = split_url(url)
    return urllib.request.Request(f"{'https' if origin.is_tls else 'http'}://{origin.authority}{target}")


def _basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _netrc_logins() -> dict[str, str]:
    """Returns an Authorization header for each host that the user's .netrc names.

    Its ``default`` entry is left out, because a redirect could lead that password to any server.
    """
    path = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
    try:
        hosts = netrc.netrc(path).hosts
    except FileNotFoundError:
        return {}
    except netrc.NetrcParseError as error:  # Its text may quote a password.
        raise ValueError(f"{path} is not a valid .netrc file, at line {error.lineno}") from None
    return {
        host.lower(): _basic(user, password)
        for host, (user, _, password) in hosts.items()
        if host != "default"
    }


class _Web(AsyncClient):
    def __init__(
        self, scheme: str, context: Context, headers: Mapping[str, str], logins: Mapping[str, str]
    ) -> None:
        super().__init__(context)
        self._scheme, self._headers, self._logins = scheme, dict(headers), logins
        # This maps a URL and an ETag to the final URL of its redirects, whether they all stayed in the first
        # origin, and the cookies that they set.
        self._targets: dict[tuple[str, str | None], tuple[str, bool, _Cookies]] = {}

    async def _get(self, request: Request, url: str, same_origin: bool, cookies: _Cookies) -> Response:
        private = self._headers if same_origin else {}
        if same_origin and "@" in request.url and (parts := urlsplit(request.url)).username is not None:
            private = {
                "Authorization": _basic(unquote(parts.username), unquote(parts.password or "")),
                **private,
            }
        login = self._logins and self._logins.get(split_url(url)[0].host)
        if login and "authorization" not in map(str.lower, private):
            private = {"Authorization": login, **private}
        headers = {**private, "Accept-Encoding": "identity", **request.headers}
        cookies.add_to(url, headers)
        if pin := request.headers.get("If-Match"):
            headers["If-Match"] = pin.partition(_FOUND_AT)[0]
        response = await super().exchange(request.to(url, headers))
        if url != request.url and (etag := response.headers.get("etag")):
            response.headers["etag"] = _version_at(url, etag, pin)
        return response

    async def exchange(self, request: Request) -> Response:
        """Sends a request and follows its redirects.

        A request that is pinned to a version goes straight to the URL where that version was found. If that
        fails, as it does when a signed URL expires, the redirects are followed again.
        """
        if (pin := request.headers.get("If-Match")) and (target := self._targets.get((request.url, pin))):
            with contextlib.suppress(OSError):
                if (response := await self._get(request, *target)).status < 300:
                    return response
            self._targets.pop((request.url, pin), None)
        url = request.url
        first_origin = split_url(url)[0]
        cookies = _Cookies()
        same_origin = True
        is_redirected = False
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._get(request, url, same_origin, cookies)
            if response.status not in _REDIRECTS or "location" not in response.headers:
                if is_redirected and response.status < 300:
                    if len(self._targets) >= _MAX_REMEMBERED:
                        self._targets = {}
                    self._targets[request.url, response.headers.get("etag")] = (url, same_origin, cookies)
                return response
            cookies.take_from(url, response)
            is_redirected = True
            try:
                url = _sendable(urljoin(url, response.headers["location"]), "latin-1")
                origin = split_url(url)[0]
            except ValueError:
                raise malformed("a redirect to something other than a web address") from None
            if first_origin.is_tls and not origin.is_tls:
                raise malformed("a redirect from https to http")
            same_origin = same_origin and origin == first_origin
        raise OSError(errno.ELOOP, f"the server redirected more than {_MAX_REDIRECTS} times")

    async def download(self, path: str, request: ReadRequest) -> Download:
        pin = {"If-Match": request.version} if request.version and request.version.startswith('"') else {}
        return await self.read(_sendable(f"{self._scheme}://{path}"), request, _describe, pin)

    async def stat(self, path: str) -> Info:
        return (await self.download(path, ReadRequest(start=0, length=1, timeout=self.context.timeout))).info


def _connect(
    scheme: str, context: Context, *, headers: Mapping[str, str] | None = None, netrc: bool = False
) -> Ops:
    web = _Web(scheme, context, headers or {}, _netrc_logins() if netrc else {})
    return Ops(stat=web.stat, read=web.download, close=web.close, traits=Traits(hosts=True), store_id="")


http_plugin = Plugin(scheme="http", ops=functools.partial(_connect, "http"), credential_options=("headers",))
https_plugin = Plugin(
    scheme="https", ops=functools.partial(_connect, "https"), credential_options=("headers",)
)
