"""Gives s3fs, gcsfs or adlfs the endpoint and the credentials that modfs itself would use.

A call that is left to the real library would otherwise go to the default account of the environment, and a
delete would then hit another store. If the library cannot be told an option, the call is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from modfs._api.default import default
from modfs._api.filesystem import FileSystem
from modfs._api.options import SchemeOptions, Source, Table
from modfs._integrations import storage_options
from modfs._model.settings import SCALAR_NAMES
from modfs._model.urls import redact

# This has each library's name for a plugin's option. A dot leads into a nested dict.
_NAMES = {
    "s3": {
        "endpoint": "endpoint_url", "profile": "profile", "access_key_id": "key",
        "secret_access_key": "secret", "session_token": "token", "anonymous": "anon",
        "requester_pays": "requester_pays", "region": "client_kwargs.region_name",
        "ca_bundle": "client_kwargs.verify", "addressing_style": "config_kwargs.s3.addressing_style",
    },
    "gs": {
        "endpoint": "endpoint_url", "credentials": "token", "key_file": "token", "anonymous": "token",
        "project": "project", "user_project": "requester_pays", "location": "default_location",
    },
    "az": {
        name: name for name in (
            "account_name", "account_key", "connection_string", "sas_token", "client_id", "client_secret",
            "tenant_id", "credential", "anon", "account_host", "location_mode",
        )
    },
}  # fmt: skip
# These options affect only how modfs itself works.
_HARMLESS = {
    "metadata_ttl", "part_size", "forbidden_is_missing", "drop_unreadable", "trust_conditions", "ignore_md5",
}  # fmt: skip
_NOT_FOR_THE_LIBRARY = (SCALAR_NAMES - {"block_size", "timeout"}) | {"filesystem", "options"}


def real_options(scheme: str, base: FileSystem | None, given: Mapping[str, Any], lack: str) -> dict[str, Any]:
    """Adds to the options that a job has ``given``. ``lack`` says why the real library is needed."""
    base = given["filesystem"] if isinstance(given.get("filesystem"), FileSystem) else base or default()
    engine = storage_options.configured(base, scheme, {"options": given.get("options")})._engine
    own = Table(Source.CALL, f"{scheme}://", storage_options.as_connection_options(scheme, given))
    tables = [table for table in engine.tables if engine.registry.canonical(table.scheme) == scheme]
    rules = SchemeOptions(engine.registry.find(scheme), [*tables, own])
    is_endpoint_given = any("endpoint" in table.values for table in tables)

    def in_force(prefix: str) -> dict[str, Any]:
        merged = rules.added_up(rules.covering(prefix))
        # Azure's plugin derives an endpoint from these, and so does adlfs.
        if merged.keys() & {"connection_string", "account_host"} and not is_endpoint_given:
            merged.pop("endpoint", None)
        return {name: value for name, value in merged.items() if value and name not in _HARMLESS}

    options = {name: value for name, value in given.items() if name not in _NOT_FOR_THE_LIBRARY}
    everywhere = in_force("")
    for table in tables:
        if in_force(table.prefix) != everywhere:
            raise ValueError(
                f"{lack}, and the real library cannot be given the options for {redact(table.key)}"
            )
    for name, value in everywhere.items():
        if name in own.values:
            continue
        if name not in _NAMES[scheme]:
            raise ValueError(f"{lack}, and the real library cannot be given the option {name!r}")
        *outer, last = _NAMES[scheme][name].split(".")
        inner = options
        for key in outer:
            inner[key] = dict(inner.get(key) or {})
            inner = inner[key]
        inner[last] = "anon" if (scheme, name) == ("gs", "anonymous") else value
    return options
