"""The plugin for gs://, Google Cloud Storage.

Requests go through modfs's HTTP client (``api``), mostly to the JSON API. Google's libraries supply the
credentials (``auth``) and the endpoint (``service``), sign URLs, and encode batches (``batch``). ``objects``
reads and lists, while ``changes`` and ``uploads`` write.

An object's version is its generation, which the server checks for a conditional change.
"""

from __future__ import annotations

import os
from typing import Any

from modfs.plugin import Context, Ops, Plugin, Traits

_TRAITS = Traits(
    versions=True,
    exclusive_create=True,
    conditional_write=True,
    attributes=True,
    buckets=True,
    ordered_listing=True,
    properties=(
        "cache_control",
        "content_disposition",
        "content_language",
        "storage_class",
        "kms_key",
        "acl",
        "custom_time",
    ),
)


def connect(
    context: Context,
    *,
    endpoint: str | None = None,
    credentials: Any = None,
    key_file: str | os.PathLike[str] | None = None,
    anonymous: bool = False,
    project: str | None = None,
    user_project: str | None = None,
    location: str | None = None,
    drop_unreadable: bool = False,
    part_size: int = 8 << 20,
) -> Ops:
    from modfs_plugins._objects import check_part_size
    from modfs_plugins.gcs.api import Api
    from modfs_plugins.gcs.auth import Identity
    from modfs_plugins.gcs.buckets import Buckets
    from modfs_plugins.gcs.changes import Changes
    from modfs_plugins.gcs.objects import Objects
    from modfs_plugins.gcs.service import find_service

    if sum(map(bool, (credentials, key_file, anonymous))) > 1:
        raise ValueError("give gs:// only one of the options credentials, key_file and anonymous")
    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    anonymous = anonymous or bool(emulator and not (endpoint or credentials or key_file))
    service = find_service(endpoint or emulator)
    identity = Identity(context, credentials, key_file, anonymous, service)
    api = Api(context, service, identity, user_project)
    objects = Objects(api)
    changes = Changes(api, identity, objects, check_part_size(part_size), drop_unreadable)
    buckets = Buckets(api, identity, project, location)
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
        rename=changes.rename,
        list_buckets=buckets.list,
        make_bucket=buckets.make,
        remove_bucket=buckets.remove,
        versions=objects.versions,
        stat_version=objects.stat,
        sign=api.sign,
        caller=lambda _: identity.name,
        close=api.close,
        after_fork=identity.after_fork,
        traits=_TRAITS,
        store_id=api.endpoint,
        identity=api.identity,
    )


plugin = Plugin(scheme="gs", ops=connect, credential_options=("credentials", "key_file", "anonymous"))
