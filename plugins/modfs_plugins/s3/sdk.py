"""What botocore does for the plugin: it finds the configuration, the credentials and a bucket's address.

To import it and load its model of S3 takes a third of a second, so ``account`` does that only if it must.
"""

from __future__ import annotations

import errno
import functools
import math
from typing import Any

import botocore
import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.exceptions
import botocore.loaders
import botocore.parsers
import botocore.session

from modfs.plugin import TransientError
from modfs_plugins.s3.credentials import NOT_ASKED, Configuration, Fetched, Keys

# All sessions share one loader, because parsing S3's service model takes a tenth of a second.
_loader = functools.cache(botocore.loaders.create_loader)
_TRANSIENT_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.MetadataRetrievalError,
)
_UNREADABLE = (botocore.parsers.ResponseParserError, RuntimeError, KeyError)
_NO_CREDENTIALS = "no AWS credentials were found; set AWS_PROFILE or keys, or the option anonymous=True"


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


class Sdk:
    """Its methods block. Only one thread at a time may call ``bucket_url``."""

    def __init__(self, endpoint: str | None, profile: str | None, addressing_style: str | None) -> None:
        #: This is None for AWS's own endpoints, which differ by region.
        self.endpoint, self._profile = endpoint, profile
        self._style = {"addressing_style": addressing_style} if addressing_style else None
        self._clients: dict[str, Any] = {}

    def _client(self, region: str, session: Any = None, *, looks_for_endpoint: bool = False) -> Any:
        """Keys must stay with their endpoint, so only the first client looks for one in the environment."""
        ignoring = {} if looks_for_endpoint else {"ignore_configured_endpoint_urls": True}
        config = botocore.config.Config(signature_version=botocore.UNSIGNED, s3=self._style, **ignoring)
        client = (session or _session(self._profile)).create_client(
            "s3", region, endpoint_url=self.endpoint, config=config
        )
        client.meta.events.register("before-call.s3", _stop_with_the_url)
        return client

    def configuration(self, region: str | None) -> Configuration:
        try:
            session = _session(self._profile)
            region = region or session.get_config_variable("region") or "us-east-1"
            self._clients[region] = client = self._client(region, session, looks_for_endpoint=True)
            meta = client.meta
            if not self.endpoint and self._client(region, session).meta.endpoint_url != meta.endpoint_url:
                self.endpoint = meta.endpoint_url
            sends_crcs = getattr(meta.config, "request_checksum_calculation", None) != "when_required"
            return Configuration(
                meta.endpoint_url, region, session.get_config_variable("ca_bundle"), sends_crcs
            )
        except botocore.exceptions.BotoCoreError as error:
            raise ValueError(f"the AWS configuration is wrong: {error}") from None

    def bucket_url(self, name: str, region: str) -> str:
        try:
            if region not in self._clients:
                self._clients[region] = self._client(region)
            # This call sends nothing. The hook _stop_with_the_url raises once botocore has built the URL, and
            # removing the dummy key from that URL leaves the bucket's address.
            self._clients[region].get_object(Bucket=name, Key="k")
        except _Resolved as resolved:
            return str(resolved.args[0]).removesuffix("k")
        except botocore.exceptions.BotoCoreError as error:
            raise ValueError(f"malformed URL: {name!r} is not an S3 bucket name ({error})") from error
        raise AssertionError("botocore has sent a request")

    @staticmethod
    def presign(method: str, url: str, keys: Keys, region: str, expires: int, stamp: str) -> str:
        request = botocore.awsrequest.AWSRequest(method, url)
        _QueryAuth(keys, region, expires, stamp).add_auth(request)
        return str(request.url)

    def from_chain(self, region: str | None) -> tuple[Fetched, str]:
        """Returns the keys of a new botocore session, and the name of their source."""
        try:
            session = _session(self._profile)
            if region:  # botocore asks STS in the session's region.
                session.set_config_variable("region", region)
            # A second attempt keeps a throttled metadata server from being mistaken for "no credentials".
            if session.get_config_variable("metadata_service_num_attempts") == 1:
                session.set_config_variable("metadata_service_num_attempts", 2)
            if (credentials := session.get_credentials()) is None:
                raise PermissionError(errno.EACCES, _NO_CREDENTIALS)
            keys = Keys(*credentials.get_frozen_credentials()[:3])
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, *_UNREADABLE) as error:
            raise _explained(error) from None
        # botocore has no public name for the expiry. Without it, the keys are renewed when S3 calls them
        # expired.
        expiry = getattr(credentials, "_expiry_time", None)
        return (keys, expiry.timestamp() if expiry else math.inf), credentials.method


def _session(profile: str | None) -> Any:
    session = botocore.session.Session(profile=profile)
    session.register_component("data_loader", _loader())
    return session


def _explained(error: Exception) -> OSError:
    """Names the credential service that failed, so that the user does not blame the object or its store."""
    details, reply = getattr(error, "kwargs", {}), getattr(error, "response", None)
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(reply, dict) else 0
    source = getattr(error, "operation_name", None) or str(details.get("endpoint_url", "")).partition("?")[0]
    start = NOT_ASKED + (f" at {source}" if source else "")
    is_busy = status == 429 or status >= 500 or "Throttl" in str(error)
    if isinstance(error, _TRANSIENT_ERRORS) or details.get("provider") == "container-role" or is_busy:
        return TransientError(errno.EIO, f"{start}: {type(error).__name__}")
    # A parser error quotes the service's reply, which may hold secrets.
    quotes_reply = isinstance(error, botocore.parsers.ResponseParserError)
    return PermissionError(errno.EACCES, f"{start}: {'its reply is unreadable' if quotes_reply else error}")
