"""Azure's forms of URL, and the options that say where an account is."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

#: The suffix of each cloud's storage hosts, and the host at which its users log in. A URL can make modfs send
#: credentials to these hosts alone. Any other has to be named in the options.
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
    host: str  # empty if the path names none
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
    """A hierarchical account has a second host, for the calls that only it has."""
    start, found, rest = blob_url.partition(".blob.")
    return f"{start}.dfs.{rest}" if found else None


def endpoint_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns where the options lead, in one form, so that two tables of options can be compared."""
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
    # A key or a SAS token is for one account, whereas a login is good for all of them.
    if options.get("account_name") and any(
        map(options.get, ("connection_string", "account_key", "sas_token"))
    ):
        found["account_name"] = options["account_name"]
    return found


def spellings(path: str, options: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the path under its account, and under no account. A prefix that names none covers them all."""
    host, container, name = split_path(path)
    default = options.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
    rest = "".join(f"/{part}" for part in (container, name) if part)
    return (host.partition(".")[0] or default) + rest, rest
