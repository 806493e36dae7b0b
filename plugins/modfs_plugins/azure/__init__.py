"""The plugin for az:// and abfs://, Azure Blob Storage. It takes adlfs's options and environment variables.

A path may name its own storage account, so one connection can serve several accounts (``hosts`` and
``account``). Microsoft's libraries resolve endpoints, fetch tokens and sign URLs, while requests go through
modfs's HTTP client (``api``). ``blobs`` reads and lists, and ``changes``, ``uploads`` and ``copies`` write.

A blob's version is its ETag. A hierarchical account (Data Lake Storage) has real directories, which appear as
empty blobs with a metadata flag.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from modfs.plugin import Context, Ops, Plugin, Traits
from modfs_plugins.azure import hosts

_TRAITS = Traits(
    versions=True,
    exclusive_create=True,
    conditional_write=True,
    attributes=True,
    buckets=True,
    ordered_listing=True,
    unverified_checksums="Correct or clear the blob's Content-MD5, or set the option ignore_md5",
    properties=("cache_control", "content_disposition", "content_language", "storage_class", "encryption"),
)
# These tuning options of adlfs are accepted but have no effect here. docs/schemes.md lists them.
_IGNORED_OPTIONS = {
    "assume_container_exists", "asynchronous", "blocksize", "connection_timeout", "default_cache_type",
    "default_fill_cache", "listings_expiry_time", "loop", "max_concurrency", "max_paths", "read_timeout",
    "request_session", "skip_instance_cache", "socket_timeout", "timeout", "use_listings_cache",
    "version_aware",
}  # fmt: skip
_FOR_THE_DEFAULT_CREDENTIAL = re.compile(
    r"exclude_\w+_credential|\w+_(client|tenant)_id"
    r"|authority|additionally_allowed_tenants|process_timeout|require_envvar|shared_cache_username"
)
_MAX_PART_SIZE = 4000 << 20


def connect(context: Context, *, part_size: int = 8 << 20, ignore_md5: bool = False, **options: Any) -> Ops:
    from modfs_plugins.azure.account import OPTIONS, Accounts
    from modfs_plugins.azure.api import Api
    from modfs_plugins.azure.blobs import Blobs
    from modfs_plugins.azure.changes import Changes
    from modfs_plugins.azure.containers import Containers
    from modfs_plugins.azure.copies import Copies
    from modfs_plugins.azure.signing import sign

    for_default = {k: v for k, v in options.items() if _FOR_THE_DEFAULT_CREDENTIAL.fullmatch(k)}
    if unknown := sorted(options.keys() - {*OPTIONS, *_IGNORED_OPTIONS, *for_default}):
        known = ", ".join((*OPTIONS, "part_size", "ignore_md5"))
        raise ValueError(f"unknown option {unknown[0]!r} for az://, which takes {known}")
    if not isinstance(part_size, int) or not 0 < part_size <= _MAX_PART_SIZE:
        raise ValueError(f"part_size must be a number of bytes up to 4000 MiB, not {part_size!r}")
    accounts = Accounts(context, options, for_default)
    api = Api(context, accounts)
    blobs = Blobs(api, ignore_md5)
    changes = Changes(api, blobs, part_size)
    copies = Copies(api, blobs, part_size)
    containers = Containers(api, accounts)
    return Ops(
        stat=blobs.stat,
        read=blobs.read,
        list=functools.partial(blobs.list, "/"),
        list_recursive=functools.partial(blobs.list, None),
        create=changes.create,
        append=changes.append,
        delete=changes.delete,
        copy=copies.copy,
        rename=copies.rename,
        list_buckets=containers.list,
        make_bucket=containers.make,
        remove_bucket=containers.remove,
        sign=functools.partial(sign, api),
        caller=lambda path: accounts.find(path).account.caller,
        real_path=accounts.real_path,
        close=api.close,
        # The hook has no work to do, but having one lets a forked child keep its tokens.
        after_fork=lambda: None,
        traits=_TRAITS,
        store_id=accounts.store_id,
        identity="azure",  # One identity covers all accounts, because real_path includes the account.
    )


plugin = Plugin(
    scheme="az",
    ops=connect,
    credential_options=hosts.CREDENTIAL_OPTIONS,
    endpoint_in=hosts.endpoint_in,
    spellings=hosts.spellings,
)
