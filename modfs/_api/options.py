"""Which options hold for a URL: the config file's, with the arguments' on top."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from modfs._model.settings import Settings
from modfs._store.registry import Registry

_IDENTITY = (
    "anon", "anonymous", "profile", "credential", "credentials", "key_file", "access_key_id",
    "secret_access_key", "session_token", "account_key", "sas_token", "connection_string", "client_id",
    "client_secret", "tenant_id", "token", "username", "password",
)  # fmt: skip


def longest_match(prefixes: Iterable[tuple[str, str]], path: str) -> str:
    """Returns the key that goes with the first prefix to cover the path, or "" if none does."""
    for prefix, key in prefixes:
        if path.startswith(prefix) and (not prefix or path[len(prefix) : len(prefix) + 1] in ("", "/")):
            return key
    return ""


class OptionTables:
    """A key is a URL prefix, such as "s3://" or "s3://bucket"."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._filed, self._given, self._registry = settings.filed_options or {}, settings.options, registry
        self.keys = list({**self._filed, **self._given})

    def prefixes(self, scheme: str, keys: Iterable[str]) -> list[tuple[str, str]]:
        """Each path prefix with its key, the longest first. Those under the scheme's other names count too.

        Names whose URLs are spelt alike get the same list, since bulk calls locate those URLs again.
        """
        canonical, spelling = self._registry.canonical, self._registry.spelling
        parts = [(key, *key.split("://", 1)) for key in keys]
        ours = [part for part in parts if canonical(part[1]) == canonical(scheme)]
        ours.sort(key=lambda part: spelling(part[1]) == spelling(scheme))
        return sorted({prefix: key for key, _, prefix in ours}.items(), key=lambda pair: -len(pair[0]))

    def layers(self, key: str) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Returns the options from the file, and those from the arguments."""
        if not key:
            return {}, {}
        scheme, path = key.split("://", 1)
        filed, given = (
            table.get(key if key in table else longest_match(self.prefixes(scheme, table), path), {})
            for table in (self._filed, self._given)
        )
        if any(given.get(name) for name in _IDENTITY):  # half of one and half of another is neither
            filed = {name: value for name, value in filed.items() if name not in _IDENTITY}
        return filed, given

    def merged(self, key: str) -> Mapping[str, Any]:
        filed, given = self.layers(key)
        if all(isinstance(layer.get("properties"), Mapping) for layer in (filed, given)):
            return {**filed, **given, "properties": {**filed["properties"], **given["properties"]}}
        return {**filed, **given}
