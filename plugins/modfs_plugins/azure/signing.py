"""Signs URLs with Microsoft's library, using the account key or a delegation key fetched with a token."""

from __future__ import annotations

import errno
from datetime import UTC, datetime, timedelta

from azure.storage.blob import UserDelegationKey, generate_blob_sas

from modfs.plugin import SignRequest
from modfs.plugin.http import Request
from modfs_plugins.azure.account import Blob
from modfs_plugins.azure.api import Api

_CLOCK_SLACK = timedelta(minutes=15)
_KEY_FIELDS = ("Oid", "Tid", "Start", "Expiry", "Service", "Version")


async def _delegation_key(api: Api, blob: Blob, expiry: datetime) -> UserDelegationKey:
    start, end = (f"{time:%Y-%m-%dT%H:%M:%SZ}" for time in (datetime.now(UTC) - _CLOCK_SLACK, expiry))
    url = api.url(blob._replace(container="", name=""), restype="service", comp="userdelegationkey")
    body = f"<KeyInfo><Start>{start}</Start><Expiry>{end}</Expiry></KeyInfo>".encode()
    root = (await api.send(Request("POST", url, {"Content-Type": "application/xml"}, body))).xml()
    key = UserDelegationKey()
    key.value = root.findtext("Value")
    for field in _KEY_FIELDS:
        setattr(key, f"signed_{field.lower()}", root.findtext(f"Signed{field}"))
    return key


async def sign(api: Api, path: str, request: SignRequest) -> str:
    blob = api.find(path)
    account = blob.account
    if not (account.key or account.tokens):
        remedy = "use an account key, or an identity with the role Storage Blob Delegator"
        raise PermissionError(errno.EACCES, f"cannot sign as {account.caller}; {remedy}")
    expiry = datetime.now(UTC) + timedelta(seconds=request.expires)
    token = generate_blob_sas(
        account.name,
        blob.container,
        blob.name,
        account_key=account.key,
        user_delegation_key=None if account.key else await _delegation_key(api, blob, expiry),
        permission="r" if request.method == "GET" else "cw",
        expiry=expiry,
    )
    return f"{api.url(blob)}?{token}"


async def source_headers(api: Api, blob: Blob, version: str | None) -> dict[str, str]:
    """Names the source of a copy. The service reads it as a client would, and so needs credentials."""
    account, headers = blob.account, {"x-ms-source-if-match": f'"{version}"'}
    url = account.with_sas(api.url(blob))
    if account.key:
        expiry = datetime.now(UTC) + timedelta(hours=1)
        token = generate_blob_sas(
            account.name, blob.container, blob.name, account_key=account.key, permission="r", expiry=expiry
        )
        url = f"{url}?{token}"
    elif account.tokens:
        headers["x-ms-copy-source-authorization"] = f"Bearer {await account.tokens.get()}"
    return headers | {"x-ms-copy-source": url}
