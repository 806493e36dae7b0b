"""The plugin for s3://, which serves Amazon S3 and the stores that speak its protocol.

botocore only finds the configuration, the credentials and the bucket addresses, and presigns URLs
(``sdk``). The requests themselves go through modfs's HTTP client (``api``). ``objects`` reads and lists,
while ``changes`` and ``uploads`` write.

An object's version is its ETag. Compatible stores differ from AWS in how they treat conditions and checksums,
so the plugin learns from the replies what a store supports and remembers it. ``conditions`` finds out what no
reply would show.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from modfs.plugin import Context, Ops, Plugin, Traits

_TRAITS = Traits(
    versions=True,
    exclusive_create=True,
    conditional_write=True,
    attributes=True,
    buckets=True,
    ordered_listing=True,
    checksums=True,
    properties=(
        "cache_control",
        "content_disposition",
        "content_language",
        "storage_class",
        "kms_key",
        "encryption",
        "acl",
        "website_redirect",
    ),
)


def connect(
    context: Context,
    *,
    endpoint: str | None = None,
    region: str | None = None,
    profile: str | None = None,
    access_key_id: str | None = None,
    secret_access_key: str | None = None,
    session_token: str | None = None,
    credentials: Callable[[], Mapping[str, Any]] | None = None,
    anonymous: bool = False,
    requester_pays: bool = False,
    addressing_style: str | None = None,
    forbidden_is_missing: bool = False,
    drop_unreadable: bool = False,
    trust_conditions: bool = False,
    part_size: int = 8 << 20,
    ca_bundle: str | None = None,
) -> Ops:
    from modfs_plugins._objects import check_part_size
    from modfs_plugins.s3.account import Account
    from modfs_plugins.s3.api import Api
    from modfs_plugins.s3.buckets import Buckets
    from modfs_plugins.s3.changes import Changes
    from modfs_plugins.s3.conditions import Conditions
    from modfs_plugins.s3.inherited import Inherited
    from modfs_plugins.s3.objects import Objects

    if bool(access_key_id) != bool(secret_access_key):
        raise ValueError("give s3:// both access_key_id and secret_access_key, or neither")
    if sum(map(bool, (anonymous, access_key_id, credentials))) > 1:
        raise ValueError("give s3:// either anonymous or keys or credentials, not several")
    if not (credentials is None or callable(credentials)):
        raise ValueError("the credentials option of s3:// takes a function that returns the keys")
    keys = (access_key_id, secret_access_key, session_token) if access_key_id and secret_access_key else None
    account = Account(context, endpoint, region, profile, credentials or keys, anonymous, addressing_style)
    api = Api(context, account, requester_pays, ca_bundle or account.ca_bundle)
    objects = Objects(api, forbidden_is_missing)
    changes = Changes(
        api,
        objects,
        Conditions(api, trust_conditions or api.is_aws),
        Inherited(api, drop_unreadable),
        check_part_size(part_size),
    )
    buckets = Buckets(api, account)
    return Ops(
        stat=objects.stat,
        read=objects.read,
        list=objects.list_level,
        list_recursive=objects.list_all,
        create=changes.create,
        append=changes.append,
        delete=changes.delete,
        delete_many=changes.delete_many,
        copy=changes.copy,
        list_buckets=buckets.list,
        make_bucket=buckets.make,
        remove_bucket=buckets.remove,
        versions=objects.versions,
        stat_version=objects.stat,
        sign=api.sign,
        caller=lambda _: account.name,
        close=api.close,
        after_fork=account.after_fork,
        traits=_TRAITS,
        store_id=account.endpoint,
        identity=api.identity,
    )


plugin = Plugin(
    scheme="s3",
    ops=connect,
    credential_options=(
        "profile",
        "access_key_id",
        "secret_access_key",
        "session_token",
        "credentials",
        "anonymous",
    ),
)
