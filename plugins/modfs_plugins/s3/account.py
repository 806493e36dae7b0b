"""Knows the caller's keys and each bucket's address, and signs requests."""

from __future__ import annotations

import _thread
import errno
import functools
import hashlib
import hmac
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from modfs.plugin import Context, PluginError
from modfs.plugin.http import split_url
from modfs_plugins._renewal import Renewing
from modfs_plugins.s3 import credentials

if TYPE_CHECKING:
    from modfs_plugins.s3.sdk import Sdk

# A name with "--" may have an ending that AWS gives a meaning, such as that of a directory bucket.
_PLAIN_BUCKET = re.compile(r"(?!.*--)[a-z0-9][a-z0-9.-]{2,62}")


@functools.lru_cache(maxsize=16)
def _signing_key(secret: str, scope: str) -> hmac.HMAC:
    """The key is cached, as it is valid for a day and costs more than the rest of a signature."""
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


@functools.lru_cache(maxsize=1)
def _stamp_at(moment: int) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(moment))


@functools.lru_cache(maxsize=64)
def _in_signing_order(*names: str) -> tuple[list[tuple[str, str]], str]:
    """Returns each header's name in lower case and as it was given, and the list for SignedHeaders."""
    pairs = sorted((name.lower(), name) for name in names)
    return pairs, ";".join(lower for lower, _ in pairs)


class Address(NamedTuple):
    url: str  # The URL ends in a slash, so that a key can be appended.
    region: str


class Account:
    def __init__(
        self,
        context: Context,
        endpoint: str | None,
        region: str | None,
        profile: str | None,
        source: tuple[str, str, str | None] | Callable[[], Mapping[str, Any]] | None,
        anonymous: bool,
        addressing_style: str | None,
    ) -> None:
        """``source`` is the keys, or a function that returns them, or None for botocore's chain."""
        self._endpoint, self._profile, self._source, self._anonymous = endpoint, profile, source, anonymous
        self._context, self._given_region = context, region
        self._style = addressing_style
        self._keys = Renewing(context, self._fetch)
        self._method = "the options" if source else "the default chain"
        self._addresses: dict[str, Address] = {}
        self.clock_offset = 0.0
        self.after_fork()
        has_keys = source or anonymous or credentials.in_environment()
        may_be_plain = has_keys and not profile and addressing_style in (None, "path")
        plain = credentials.plain_configuration(endpoint, region) if may_be_plain else None
        self._is_plain = plain is not None
        self.endpoint, self.region, self.ca_bundle, self.sends_crcs = plain or self._sdk().configuration(
            region
        )
        # An SDK may be made later, as in a forked child, when the environment names another endpoint.
        self._endpoint = self.endpoint if plain else self._sdk().endpoint

    def after_fork(self) -> None:
        # The lock comes from _thread, because gevent replaces threading's locks with ones that can deadlock
        # between modfs's workers.
        self._lock = _thread.RLock()
        # One of the parent's threads may have been using the SDK at the time of the fork.
        self._loaded: Sdk | None = None

    def _sdk(self) -> Sdk:
        try:
            from modfs_plugins.s3.sdk import Sdk
        except ImportError as error:
            raise PluginError(f"the 's3' plugin needs botocore: install modfs[s3] ({error})") from error
        self._loaded = self._loaded or Sdk(self._endpoint, self._profile, self._style)
        return self._loaded

    async def address(self, bucket: str, region: str | None = None) -> Address:
        """Returns the bucket's URL and region.

        ``bucket`` is percent-encoded. The caller passes ``region`` when S3 has reported the bucket's region.
        """
        known = self._addresses.get(bucket)
        if known and region in (None, known.region):
            return known
        if not bucket:  # The list of buckets is at the endpoint itself.
            return Address(self.endpoint.rstrip("/") + "/", region or self.region)
        name = unquote(bucket)
        region = region or (name.split(":")[3] if name.startswith("arn:") else self.region)
        known = self._addresses[bucket] = await self._context.share_async(
            (self, name, region),
            lambda: self._context.submit_async(lambda: self._resolve(name, region), imports=True),
        )
        return known

    def _resolve(self, name: str, region: str) -> Address:
        if self._is_plain and _PLAIN_BUCKET.fullmatch(name):
            return Address(f"{self.endpoint.rstrip('/')}/{name}/", region)
        with self._lock:
            return Address(self._sdk().bucket_url(name, region), region)

    @property
    def has_given_region(self) -> bool:
        return bool(self._given_region)

    @property
    def name(self) -> str:
        if self._anonymous:
            return "an anonymous caller"
        return f"the profile {self._profile}" if self._profile else f"the credentials from {self._method}"

    def _fetch(self) -> credentials.Fetched:
        if callable(self._source):
            return credentials.from_function(self._source)
        if self._source:
            return credentials.Keys(*self._source), math.inf
        if self._is_plain and (keys := credentials.in_environment()):
            self._method = "env"
            return keys, math.inf
        fetched, self._method = self._sdk().from_chain(self._given_region)
        return fetched

    async def renew(self, headers: Mapping[str, str]) -> bool:
        """Replaces the keys that signed these headers, which S3 calls expired. Says whether it got others."""
        if self._anonymous:
            return False
        keys = await self._keys.get()
        was_used = keys.token == headers.get(
            "x-amz-security-token"
        ) and f"={keys.access_key}/" in headers.get("Authorization", "")
        return not was_used or await self._keys.get(rejected=keys) != keys

    async def presign(self, method: str, url: str, region: str, expires: int) -> str:
        if self._anonymous:
            raise PermissionError(errno.EACCES, "an anonymous caller cannot sign; give keys or a profile")
        keys, sdk = (
            await self._keys.get(),
            self._loaded or await self._context.submit_async(self._sdk, imports=True),
        )
        return sdk.presign(method, url, keys, region, expires, self._stamp())

    def _stamp(self) -> str:
        return _stamp_at(int(time.time() + self.clock_offset))

    async def sign(self, method: str, url: str, headers: dict[str, str], region: str) -> None:
        """Adds a Signature Version 4. The URL is in canonical form already, with its query sorted.

        botocore's add_auth would cost ten times as much, and it logs the session token.
        """
        if self._anonymous:
            return
        keys, stamp = await self._keys.get(), self._stamp()
        headers["x-amz-date"] = stamp
        # The body is not hashed here, because a signed checksum header protects an object's bytes.
        headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD"
        if keys.token:
            headers["x-amz-security-token"] = keys.token
        origin, target = split_url(url)
        path, _, query = target.partition("?")
        fields = {"host": origin.authority, **headers}
        signed, names = _in_signing_order(*fields)
        lines = "".join([f"{lower}:{' '.join(fields[name].split())}\n" for lower, name in signed])
        canonical = f"{method}\n{path}\n{query}\n{lines}\n{names}\nUNSIGNED-PAYLOAD"
        scope = f"{stamp[:8]}/{region}/s3/aws4_request"
        signature = _signing_key(keys.secret_key, scope).copy()
        digest = hashlib.sha256(canonical.encode()).hexdigest()
        signature.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode())
        headers["Authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hexdigest()}"
        )
