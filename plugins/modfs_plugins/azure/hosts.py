"""Parses Azure's forms of URL, and the options that say where an account is."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

#: This maps the suffix of each cloud's storage hosts to its login host, or to None for the default one. A URL
#: can make modfs send credentials only to these hosts. Any other host has to be named in the options.
CLOUDS = {
    "core.windows.net": None,
    "fabric.microsoft.com": None,
    "core.usgovcloudapi.net": "login.microsoftonline.us",
    "core.chinacloudapi.cn": "login.chinacloudapi.cn",
}
KNOWN_HOST = re.compile(rf"([a-z0-9-]+)\.(?:dfs|blob)\.({'|'.join(map(re.escape, CLOUDS))})")
CREDENTIAL_OPTIONS = (
    "connection_string", "credential", "account_key", "sas_token", "client_id", "client_secret", "tenant_id",
    "anon",
)  # fmt: skip


class Parts(NamedTuple):
    host: str  # This is empty if the path names no host.
    container: str
    name: str


def split_path(path: str) -> Parts:
    """Takes ``container/name``, ``container@host/name`` or ``host/container/name``."""
    first, _, name = path.partition("/")
    if KNOWN_HOST.fullmatch(first):
        container, _, name = name.partition("/")
        return Parts(first, container, name)
    container, _, host = first.partition("@")
    return Parts(host, container, name)


def _fields(connection_string: str) -> dict[str, str]:
    pairs = (field.partition("=") for field in connection_string.split(";"))
    return {name.strip().lower(): value for name, _, value in pairs}


def lake_url(blob_url: str) -> str | None:
    """Returns the account's Data Lake URL, which serves the calls that only hierarchical accounts have."""
    start, found, rest = blob_url.partition(".blob.")
    return f"{start}.dfs.{rest}" if found else None


def endpoint_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the endpoint and account that the options name, normalised so that they can be compared."""
    found: dict[str, Any] = {}
    if text := options.get("connection_string"):
        fields = _fields(text)
        if "blobendpoint" in fields:
            found["endpoint"] = fields["blobendpoint"].rstrip("/")
        elif name := fields.get("accountname"):
            scheme, suffix = fields.get("defaultendpointsprotocol", "https"), fields.get("endpointsuffix")
            found["endpoint"] = f"{scheme}://{name}.blob.{suffix or 'core.windows.net'}"
        if "accountname" in fields:
            found["account_name"] = fields["accountname"]
    if options.get("account_host"):
        found["endpoint"] = f"https://{options['account_host']}"
    if options.get("endpoint"):
        found["endpoint"] = options["endpoint"].rstrip("/")
    # The account's name counts only with a connection string, a key or a SAS token. Each of those is for one
    # account, whereas a login is good for all accounts.
    if options.get("account_name") and any(
        map(options.get, ("connection_string", "account_key", "sas_token"))
    ):
        found["account_name"] = options["account_name"]
    return found


def spellings(path: str, options: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the path with its account's name in front, and without it.

    The second form lets a URL prefix that names no account match the path in any account.
    """
    host, container, name = split_path(path)
    default = options.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
    rest = "".join(f"/{part}" for part in (container, name) if part)
    return (host.partition(".")[0] or default) + rest, rest
