"""Gives s3fs, gcsfs or adlfs the endpoint and the credentials that modfs itself would use.

A call that is left to the real library would otherwise go to the default account of the environment, and a
delete would then hit another store. If the library cannot be told an option, the call is refused.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from modfs._api.default import default
from modfs._api.engine import find_engine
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
_NOT_FOR_THE_LIBRARY = (SCALAR_NAMES - {"block_size", "timeout"}) | {"filesystem", "options"} | _HARMLESS


def real_options(scheme: str, base: FileSystem | None, given: Mapping[str, Any], lack: str) -> dict[str, Any]:
    """Adds to the options that a job has ``given``. ``lack`` says why the real library is needed."""
    names = _NAMES[scheme]
    # A job may also have used modfs's own name for an option, which the library would ignore.
    ours = {"endpoint", "credentials", "properties", *names} - set(names.values())
    options = {name: value for name, value in given.items() if name not in ours | _NOT_FOR_THE_LIBRARY}
    in_its_words = storage_options.as_connection_options(scheme, options)
    in_force = _in_force(scheme, base, given, lack)
    for name, value in in_force.items():
        if name in in_its_words:
            continue
        is_overruled = scheme == "az" and name in ("account_name", "account_host") and _is_overruled(in_force)
        if name not in names or is_overruled:
            raise ValueError(f"{lack}, and the real library cannot be given the option {name!r}")
        _put(options, names[name], _in_its_form(scheme, name, value))
    return options


def _in_force(scheme: str, base: FileSystem | None, given: Mapping[str, Any], lack: str) -> dict[str, Any]:
    """Returns the options with which modfs would connect, if they are the same for all URLs."""
    chosen = given.get("filesystem") or base or default()
    base = FileSystem._over(find_engine(chosen)) if isinstance(chosen, str) else chosen
    engine = storage_options.configured(base, scheme, {"options": given.get("options")})._engine
    own = {name: value for name, value in given.items() if name not in _NOT_FOR_THE_LIBRARY}
    tables = [table for table in engine.tables if engine.registry.canonical(table.scheme) == scheme]
    tables.append(Table(Source.CALL, f"{scheme}://", storage_options.as_connection_options(scheme, own)))
    rules = SchemeOptions(engine.registry.find(scheme), tables)
    is_endpoint_given = any("endpoint" in table.values for table in tables)

    def under(prefix: str) -> dict[str, Any]:
        merged = rules.added_up(rules.covering(prefix))
        # Azure's plugin derives an endpoint from these, and so does adlfs.
        if merged.keys() & {"connection_string", "account_host"} and not is_endpoint_given:
            merged.pop("endpoint", None)
        return {name: value for name, value in merged.items() if value and name not in _HARMLESS}

    everywhere = under("")
    for table in tables:
        if under(table.prefix) != everywhere:
            reason = f"the real library cannot be given the options for {redact(table.key)}"
            raise ValueError(f"{lack}, and {reason}")
    return everywhere


def _is_overruled(options: Mapping[str, Any]) -> bool:
    """adlfs prefers this variable to any account that it is given, and modfs does not."""
    return bool(os.environ.get("AZURE_STORAGE_CONNECTION_STRING")) and not options.get("connection_string")


def _in_its_form(scheme: str, name: str, value: Any) -> Any:
    if name in ("key_file", "ca_bundle"):
        return os.path.expanduser(value)
    if (scheme, name) == ("gs", "anonymous"):
        return "anon"
    return value.rstrip("/") if name == "endpoint" else value


def _put(options: dict[str, Any], path: str, value: Any) -> None:
    """Sets an option, and leaves the job's own dicts as they are."""
    name, _, rest = path.partition(".")
    if rest:
        options[name] = dict(options.get(name) or {})
        _put(options[name], rest, value)
        return
    options[name] = value
    if inner := options.get("client_kwargs"):  # s3fs refuses a name in both places, even if one is None.
        options["client_kwargs"] = {key: each for key, each in inner.items() if each is not None}
