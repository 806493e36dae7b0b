"""Signs requests, with the configuration, the credentials and the bucket addresses that botocore finds."""

from __future__ import annotations

import _thread
import errno
import functools
import hashlib
import hmac
import time
from typing import Any, NamedTuple
from urllib.parse import unquote

import botocore
import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.credentials
import botocore.exceptions
import botocore.loaders
import botocore.parsers
import botocore.session

from modfs.plugin import TransientError
from modfs.plugin.http import (
    split_url,
)

_TRANSIENT_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.MetadataRetrievalError,
)
_UNREADABLE = (botocore.parsers.ResponseParserError, RuntimeError, KeyError)
_NO_CREDENTIALS = "no AWS credentials were found; set AWS_PROFILE or keys, or the option anonymous=True"


# All sessions share one loader, because parsing S3's service model takes a tenth of a second.
_loader = functools.cache(botocore.loaders.create_loader)


@functools.lru_cache(maxsize=16)
def _signing_key(secret: str, scope: str) -> hmac.HMAC:
    """The key is cached, as it is valid for a day and costs more than the rest of a signature."""
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


def _credentials_error(error: Exception) -> OSError:
    """Names the credential service that failed, so that the user does not blame the object or its store."""
    details, reply = getattr(error, "kwargs", {}), getattr(error, "response", None)
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(reply, dict) else 0
    source = getattr(error, "operation_name", None) or str(details.get("endpoint_url", "")).partition("?")[0]
    start = "the store was not asked, as fetching AWS credentials failed" + (
        f" at {source}" if source else ""
    )
    is_container = details.get("provider") == "container-role"
    if isinstance(error, _TRANSIENT_ERRORS) or is_container or status >= 500 or "Throttl" in str(error):
        return TransientError(errno.EIO, f"{start}: {type(error).__name__}")
    # A parser error quotes the service's reply, which may hold secrets.
    quotes_reply = isinstance(error, botocore.parsers.ResponseParserError)
    return PermissionError(errno.EACCES, f"{start}: {'its reply is unreadable' if quotes_reply else error}")


class _Resolved(Exception):
    """Carries the URL that botocore was about to call."""


def _stop_with_the_url(params: dict[str, Any], **_: object) -> None:
    raise _Resolved(params["url"])


class Address(NamedTuple):
    url: str  # The URL ends in a slash, so that a key can be appended.
    region: str


class Account:
    def __init__(
        self,
        endpoint: str | None,
        region: str | None,
        profile: str | None,
        keys: tuple[str, str, str | None] | None,
        anonymous: bool,
        addressing_style: str | None,
    ) -> None:
        self._endpoint, self._profile, self._keys, self._anonymous = endpoint, profile, keys, anonymous
        style = {"addressing_style": addressing_style} if addressing_style else None
        self._credentials: Any = botocore.credentials.Credentials(*keys) if keys else None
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
        # Refreshable credentials hold locks and connections, which a child must not share.
        if hasattr(self._credentials, "refresh_needed"):
            self._credentials = None

    def _client(self, region: str, session: Any = None) -> Any:
        if region not in self._clients:
            session = session or self._session()
            self._clients[region] = session.create_client(
                "s3", region, endpoint_url=self._endpoint, config=self._config
            )
            self._clients[region].meta.events.register("before-call.s3", _stop_with_the_url)
        return self._clients[region]

    def address(self, bucket: str, region: str | None = None) -> Address:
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
        with self._lock:
            try:
                # This call sends nothing. The hook _stop_with_the_url raises once botocore has built the URL,
                # and removing the dummy key from that URL leaves the bucket's address.
                self._client(region).get_object(Bucket=name, Key="k")
            except _Resolved as resolved:
                known = self._addresses[bucket] = Address(resolved.args[0].removesuffix("k"), region)
            except botocore.exceptions.BotoCoreError as error:
                raise ValueError(f"malformed URL: {name!r} is not an S3 bucket name ({error})") from error
        assert known is not None
        return known

    @property
    def name(self) -> str:
        if self._anonymous:
            return "an anonymous caller"
        method = "the options" if self._keys else getattr(self._credentials, "method", "the default chain")
        return f"the profile {self._profile}" if self._profile else f"the credentials from {method}"

    def expire(self) -> bool:
        """Drops the cached credentials after S3 has reported an expired token.

        Returns whether a retry could help, which it can only if botocore's provider chain supplied them.
        """
        if self._keys or self._anonymous:
            return False
        self._credentials = None
        return True

    def _frozen_credentials(self) -> Any:
        try:
            if (credentials := self._credentials) is None:
                with self._lock:
                    if (credentials := self._credentials) is None:
                        session = self._session()
                        # A second attempt keeps a throttled metadata server from being mistaken for "no
                        # credentials".
                        if session.get_config_variable("metadata_service_num_attempts") == 1:
                            session.set_config_variable("metadata_service_num_attempts", 2)
                        credentials = self._credentials = session.get_credentials()
            if credentials is None:
                raise PermissionError(errno.EACCES, _NO_CREDENTIALS)
            return credentials.get_frozen_credentials()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, *_UNREADABLE) as error:
            raise _credentials_error(error) from None

    def presign(self, method: str, url: str, region: str, expires: int) -> str:
        if self._anonymous:
            raise PermissionError(errno.EACCES, "an anonymous caller cannot sign; give keys or a profile")
        request = botocore.awsrequest.AWSRequest(method, url)
        botocore.auth.S3SigV4QueryAuth(self._frozen_credentials(), "s3", region, expires).add_auth(request)
        return str(request.url)

    def sign(self, method: str, url: str, headers: dict[str, str], region: str) -> None:
        """Adds a Signature Version 4. The URL is in canonical form already, with its query sorted.

        botocore's add_auth would cost ten times as much, and it logs the session token.
        """
        if self._anonymous:
            return
        credentials = self._frozen_credentials()
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + self.clock_offset))
        headers["x-amz-date"] = stamp
        # The body is not hashed here, because a signed checksum header protects an object's bytes.
        headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD"
        if credentials.token:
            headers["x-amz-security-token"] = credentials.token
        origin, target = split_url(url)
        path, _, query = target.partition("?")
        signed = sorted(
            [("host", origin.authority), *((name.lower(), value) for name, value in headers.items())]
        )
        names = ";".join([name for name, _ in signed])
        lines = "".join([f"{name}:{' '.join(value.split())}\n" for name, value in signed])
        canonical = f"{method}\n{path}\n{query}\n{lines}\n{names}\nUNSIGNED-PAYLOAD"
        scope = f"{stamp[:8]}/{region}/s3/aws4_request"
        signature = _signing_key(credentials.secret_key, scope).copy()
        digest = hashlib.sha256(canonical.encode()).hexdigest()
        signature.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode())
        headers["Authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hexdigest()}"
        )
