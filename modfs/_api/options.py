"""Works out which options hold for a URL.

Options come in *tables*, each for a scheme or a URL prefix. All the tables that cover a URL add up, name by
name, in this order: the config file's, then the FileSystem's arguments, then the flags of ``modfs run``, then
a call's own. Within each of those sources, a longer prefix comes after a shorter one.

Credentials are the exception. A mix of two identities would be invalid, so all credentials come from one
table: the last that has any. They also belong to the endpoint that was in force where they were given. If
another table directs the URL to a different endpoint, they are not sent there, and the search for credentials
goes on to earlier tables.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modfs._model.ops import Plugin, with_properties
from modfs._model.settings import Settings

# These names are assumed for a plugin that does not declare its own, such as one that comes through fsspec.
_USUAL_CREDENTIALS = (
    "anon", "anonymous", "profile", "credential", "credentials", "key_file", "access_key_id",
    "secret_access_key", "session_token", "account_key", "sas_token", "connection_string", "client_id",
    "client_secret", "tenant_id", "token", "username", "password", "login", "key", "secret", "api_key",
    "auth", "headers",
)  # fmt: skip
_USUAL_ENDPOINTS = ("endpoint", "endpoint_url", "url", "base_url", "host", "port")


class Source(enum.IntEnum):
    FILE = 0
    ARGUMENTS = 1
    RUN = 2
    CALL = 3


@dataclass(frozen=True, eq=False)
class Table:
    source: Source
    key: str  # This is a prefix such as "s3://bucket/folder", or "s3://" for the whole scheme.
    values: Mapping[str, Any]

    @property
    def scheme(self) -> str:
        return self.key.partition("://")[0]

    @property
    def prefix(self) -> str:
        return self.key.partition("://")[2]


def tables_of(settings: Settings) -> list[Table]:
    sources = [
        (Source.FILE, settings.filed_options),
        (Source.ARGUMENTS, settings.options),
        *((Source.RUN, options) for options in settings.run_options),
        (Source.CALL, settings.call_options),
    ]
    return [Table(source, key, values) for source, found in sources for key, values in (found or {}).items()]


def _is_under(path: str, prefix: str) -> bool:
    return not prefix or (path + "/").startswith(prefix + "/")


class SchemeOptions:
    """The tables of one scheme, under all of its names."""

    def __init__(self, plugin: Plugin, tables: Sequence[Table]) -> None:
        self._plugin = plugin
        self._tables = sorted(tables, key=lambda table: (table.source, len(table.prefix)))
        #: Without prefixes, every path of the scheme has the same options.
        self.has_prefixes = any(table.prefix for table in tables)
        self._prefixes = {table: table.prefix for table in tables}
        if plugin.spellings and self.has_prefixes:
            self._prefixes = {table: table.prefix and self._spellings(table.prefix)[0] for table in tables}
            self._tables.sort(
                key=lambda table: (table.source, bool(table.prefix), self._prefixes[table].count("/"))
            )

    def _spellings(self, path: str) -> Sequence[str]:
        """Returns the path in the plugin's standard form, and then other forms that a prefix may match."""
        if self._plugin.spellings is None:
            return [path]
        as_written = [table for table in self._tables if _is_under(path, table.prefix)]
        return self._plugin.spellings(path, self._without_credentials(as_written))

    def covering(self, path: str) -> tuple[Table, ...]:
        """Returns the tables that apply to a path, in order."""
        names = self._spellings(path) if self.has_prefixes else [path]
        return tuple(t for t in self._tables if any(_is_under(name, self._prefixes[t]) for name in names))

    def added_up(self, tables: Sequence[Table]) -> dict[str, Any]:
        """Merges the tables into one set of options, by the rules at the top of this module."""
        options = self._without_credentials(tables)
        # Some tables do no more than switch a credential off, as anonymous=False does. Such a table names no
        # identity, so the search goes on to earlier tables.
        switched_off: dict[str, Any] = {}
        for index, table in reversed(list(enumerate(tables))):
            credentials = {name: value for name, value in table.values.items() if self._is_credential(name)}
            if not any(credentials.values()):
                switched_off = credentials | switched_off
                continue
            # Credentials belong to the endpoint that this table and the earlier ones set. If this is a call's
            # table, every earlier table counts, since the credentials are meant for whatever URL the call
            # names. Otherwise an earlier table counts only if it covers this table's prefix.
            in_force = tables[: index + 1]
            if table.source < Source.RUN:
                in_force = [other for other in in_force if other in self.covering(table.prefix)]
            given_for = self._endpoint(self._without_credentials(in_force) | credentials)
            # A boolean, such as anonymous=True, holds no secret, so it is safe with any endpoint.
            is_secret = not all(isinstance(value, bool) for value in credentials.values())
            if not is_secret or given_for == self._endpoint(options | credentials):
                return options | credentials | {k: v for k, v in switched_off.items() if v is False}
        return options | switched_off

    def _is_credential(self, name: str) -> bool:
        declared = self._plugin.credential_options
        return name in (_USUAL_CREDENTIALS if declared is None else declared)

    def _endpoint(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._plugin.endpoint_in:
            return self._plugin.endpoint_in(options)
        return {name: options[name] for name in _USUAL_ENDPOINTS if options.get(name)}

    def _without_credentials(self, tables: Sequence[Table]) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for table in tables:
            values = {name: value for name, value in table.values.items() if not self._is_credential(name)}
            if all(isinstance(each.get("properties"), Mapping) for each in (options, values)):
                values["properties"] = with_properties(options["properties"], values["properties"])
            # A credential, such as a connection string, may also name the endpoint. That part is kept.
            options |= values | dict(self._endpoint(table.values))
        return options
