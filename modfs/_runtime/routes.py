"""Works out the route to an origin: which proxy to use, and which CAs to trust."""

from __future__ import annotations

import functools
import os
import re
import ssl
import urllib.request
from typing import NamedTuple
from urllib.parse import urlsplit

import certifi

from modfs._runtime.curl import Trust

UNSENDABLE = re.compile(r"[^\x21-\x7e]")
_URL = re.compile(r"(https?://[^/?#]*)([^#]*)", re.IGNORECASE)


class Origin(NamedTuple):
    is_tls: bool
    host: str
    port: int
    address: str  # This is "host:port".
    authority: str  # This is the address without the port, if that is the scheme's default.


class Route(NamedTuple):
    """Requests with equal routes may share a connection."""

    origin: Origin
    proxy: str
    no_proxy: str
    trust: Trust | None
    certificate: tuple[bytes, bytes] | None = None


@functools.lru_cache(maxsize=256)
def _origin(start: str) -> Origin:
    try:
        parts = urlsplit(start)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        host, port = "", None
    if not host or UNSENDABLE.search(host):
        # The message does not quote the URL. If a password holds a slash, the start of that password is
        # parsed as the port.
        raise ValueError("malformed URL: it has no valid host and port; percent-encode any password")
    is_tls, name = parts.scheme == "https", f"[{host}]" if ":" in host else host
    usual = 443 if is_tls else 80
    address = f"{name}:{port or usual}"
    return Origin(is_tls, host, port or usual, address, address.removesuffix(f":{usual}"))


def split_url(url: str) -> tuple[Origin, str]:
    """Splits a URL into its origin and its path with the query. An origin has ``host`` and ``authority``."""
    if not (match := _URL.match(url)):
        raise ValueError("an endpoint or a redirect must start with http:// or https://")
    return _origin(match[1]), match[2] if match[2].startswith("/") else "/" + match[2]


def _named(*variables: str) -> list[str]:
    return [path for name in variables if (path := os.environ.get(name))]


def _trust(ca_bundle: str | None) -> Trust:
    bundles, folders = _named("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), _named("SSL_CERT_DIR")
    if not bundles and not folders:
        system = ssl.get_default_verify_paths()
        bundles, folders = [certifi.where(), *filter(None, [system.cafile])], [*filter(None, [system.capath])]
    more = [*_named("AWS_CA_BUNDLE"), *filter(None, [ca_bundle])]
    places = sorted({os.path.expanduser(place) for place in (*bundles, *more)})
    # The requests library accepts a folder in place of a bundle, so we do too.
    folders += filter(os.path.isdir, places)
    return Trust(tuple(place for place in places if place not in folders), tuple(folders))


def _with_port(proxy: str) -> str:
    """libcurl assumes port 1080 for an HTTP proxy, where other clients assume 80."""
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    has_port = ":" in parts.netloc.rpartition("@")[2].rpartition("]")[2]
    return f"http://{parts.netloc}:80" if parts.scheme == "http" and not has_port else proxy


def find_route(origin: Origin, ca_bundle: str | None, use_proxy: bool) -> Route:
    """Chooses the proxy and the CAs from the environment.

    libcurl could read the proxy variables itself, but it ignores HTTP_PROXY, and any port in NO_PROXY.
    """
    proxies = urllib.request.getproxies_environment() if use_proxy else {}
    proxy = proxies.get("https" if origin.is_tls else "http") or proxies.get("all", "")
    if proxy and urllib.request.proxy_bypass_environment(origin.address, proxies):  # type: ignore[attr-defined]
        proxy = ""
    proxy = proxy and _with_port(proxy)
    needs_trust = origin.is_tls or proxy.startswith("https:")
    return Route(
        origin, proxy, proxies.get("no", "") if proxy else "", _trust(ca_bundle) if needs_trust else None
    )
