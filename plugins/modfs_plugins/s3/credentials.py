"""Gets the keys and the configuration where that needs no SDK: from a function, or from the environment."""

from __future__ import annotations

import datetime
import errno
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from modfs.plugin import TransientError

NOT_ASKED = "the store was not asked, as fetching AWS credentials failed"
_FIELDS = ("access_key_id", "secret_access_key", "session_token", "expires_at")
_PLAIN_VARIABLES = {
    "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_DEFAULT_REGION", "AWS_CA_BUNDLE", "AWS_EC2_METADATA_DISABLED", "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
}  # fmt: skip
_PLAIN_ENDPOINT = re.compile(
    r"https?://[a-z0-9]+([.-][a-z0-9]+)*(:[0-9]{1,4}|:[1-5][0-9]{4}|:6[0-4][0-9]{3})?/?"
)
_PLAIN_REGION = re.compile(r"[a-z]+(-[a-z0-9]+)*")


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


class Configuration(NamedTuple):
    endpoint: str
    region: str
    ca_bundle: str | None
    sends_crcs: bool


#: These are the keys, and the time at which they expire.
Fetched = tuple[Keys, float]


def from_function(function: Callable[[], Mapping[str, Any]]) -> Fetched:
    try:
        given = function()
    except (TransientError, ConnectionError, TimeoutError):
        raise
    # Any other OSError must not pass as it is, or a missing token file would be taken for a missing object.
    except Exception as error:
        reason = f"{NOT_ASKED}: the credentials function raised {type(error).__name__}"
        raise PermissionError(errno.EACCES, reason) from error
    if (
        not isinstance(given, Mapping)
        or given.keys() - _FIELDS
        or not all(isinstance(given.get(name), str) for name in _FIELDS[:2])
    ):
        raise ValueError(
            "the credentials function must return a dict of access_key_id and secret_access_key, "
            "and optionally session_token and expires_at"
        )
    expires_at = given.get("expires_at")
    if isinstance(expires_at, datetime.datetime) and expires_at.tzinfo:
        expires_at = expires_at.timestamp()
    if not isinstance(expires_at, int | float | None):
        raise ValueError("expires_at must be a datetime with a time zone, or seconds since the epoch")
    keys = Keys(given["access_key_id"], given["secret_access_key"], given.get("session_token"))
    return keys, math.inf if expires_at is None else expires_at


def in_environment() -> Keys | None:
    access_key, secret_key = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    token = os.environ.get("AWS_SESSION_TOKEN") or None
    return Keys(access_key, secret_key, token) if access_key and secret_key else None


def plain_configuration(endpoint: str | None, region: str | None) -> Configuration | None:
    """Returns what botocore would, if nothing but an endpoint, a region and keys can have a say in that."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    config_file = os.path.expanduser(os.path.expandvars(variables.get("AWS_CONFIG_FILE", "~/.aws/config")))
    keys_file = variables.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    # The file of keys may hold settings too.
    if os.path.isfile(config_file) or os.path.isfile(os.path.expanduser(os.path.expandvars(keys_file))):
        return None
    if endpoint is None:
        endpoint = variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL") or ""
    region = region or variables.get("AWS_DEFAULT_REGION") or "us-east-1"
    if (
        variables.keys() - _PLAIN_VARIABLES
        or not _PLAIN_ENDPOINT.fullmatch(endpoint)
        or "amazonaws" in endpoint
    ):
        return None
    if not _PLAIN_REGION.fullmatch(region) or "fips" in region or "global" in region:
        return None
    return Configuration(endpoint, region, variables.get("AWS_CA_BUNDLE"), sends_crcs=True)
