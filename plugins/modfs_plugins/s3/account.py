"""Signs requests, with the configuration, the credentials and the bucket addresses that botocore finds."""

from __future__ import annotations

import _thread
import errno
import functools
import hashlib
import hmac
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import botocore
import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.credentials
import botocore.exceptions
import botocore.loaders
import botocore.session

from modfs.plugin import Context
from modfs.plugin.http import (
    split_url,
)
from modfs_plugins._renewal import Renewing
from modfs_plugins.s3 import credentials

# All sessions share one loader, because parsing S3's service model takes a tenth of a second.
_loader = functools.cache(botocore.loaders.create_loader)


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


class _Resolved(Exception):
    """Carries the URL that botocore was about to call."""


def _stop_with_the_url(params: dict[str, Any], **_: object) -> None:
    raise _Resolved(params["url"])


class _QueryAuth(botocore.auth.S3SigV4QueryAuth):  # type: ignore[misc]
    """Presigns a URL with the store's time, where botocore would take the local clock's."""

    def __init__(self, keys: Any, region: str, expires: int, stamp: str) -> None:
        super().__init__(keys, "s3", region, expires)
        self._stamp = stamp

    def _modify_request_before_signing(self, request: Any) -> None:
        request.context["timestamp"] = self._stamp
        super()._modify_request_before_signing(request)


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
        style = {"addressing_style": addressing_style} if addressing_style else None
        self._keys = Renewing(context, self._fetch)
        self._method = "the options" if source else "the default chain"
        self._addresses: dict[str, Address] = {}
        self._clients: dict[str, Any] = {}
        # The lock comes from _thread, because gevent replaces threading's locks with ones that can deadlock
        # between modfs's workers.
        self._lock = _thread.RLock()
        self.clock_offset = 0.0
        try:
            self._config = botocore.config.Config(signature_version=botocore.UNSIGNED, s3=style)
            session = self._session()
            self.region = region or session.get_config_variable("region") or "us-east-1"
            self.ca_bundle: str | None = session.get_config_variable("ca_bundle")
            meta = self._client(self.region, session).meta
            self.endpoint: str = meta.endpoint_url
            self.sends_crcs = getattr(meta.config, "request_checksum_calculation", None) != "when_required"
        except botocore.exceptions.BotoCoreError as error:
            raise ValueError(f"the AWS configuration is wrong: {error}") from None

    def _session(self) -> Any:
        session = botocore.session.Session(profile=self._profile)
        session.register_component("data_loader", _loader())
        return session

    def after_fork(self) -> None:
        self._lock = _thread.RLock()
        # One of the parent's threads may have been using a client at the time of the fork.
        self._clients = {}

    def _client(self, region: str, session: Any = None) -> Any:
        if region not in self._clients:
            session = session or self._session()
            self._clients[region] = session.create_client(
                "s3", region, endpoint_url=self._endpoint, config=self._config
            )
            self._clients[region].meta.events.register("before-call.s3", _stop_with_the_url)
        return self._clients[region]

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
        with self._lock:
            try:
                # This call sends nothing. The hook _stop_with_the_url raises once botocore has built the URL,
                # and removing the dummy key from that URL leaves the bucket's address.
                self._client(region).get_object(Bucket=name, Key="k")
            except _Resolved as resolved:
                return Address(resolved.args[0].removesuffix("k"), region)
            except botocore.exceptions.BotoCoreError as error:
                raise ValueError(f"malformed URL: {name!r} is not an S3 bucket name ({error})") from error
        raise AssertionError("botocore has sent a request")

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
            return botocore.credentials.ReadOnlyCredentials(*self._source), math.inf
        session = self._session()
        if self._given_region:  # botocore asks STS in the session's region.
            session.set_config_variable("region", self._given_region)
        fetched, self._method = credentials.from_chain(session)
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
        request = botocore.awsrequest.AWSRequest(method, url)
        _QueryAuth(await self._keys.get(), region, expires, self._stamp()).add_auth(request)
        return str(request.url)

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
