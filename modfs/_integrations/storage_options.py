"""Turns fsspec's ``storage_options`` into a FileSystem, the same one for the same options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from modfs._api.filesystem import FileSystem
from modfs._model.settings import SCALAR_NAMES
from modfs._runtime import pool
from modfs._store.expiring import ExpiringLRUCache

# fsspec and its users pass these to any file system.
_GENERIC = {"asynchronous", "loop", "auto_mkdir", "use_listings_cache", "listings_expiry_time", "max_paths"}
# As gcsfs and s3fs spell them. pandas adds "anon" by itself after a refusal.
_SPELLINGS = {
    "anon": "anonymous",
    "endpoint_url": "endpoint",
    "key": "access_key_id",
    "secret": "secret_access_key",
}

# fsspec makes an instance for each thread, and they should share one cache.
_made: ExpiringLRUCache[str, FileSystem] = ExpiringLRUCache(float("inf"), 16)


def without_generic(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _GENERIC}


def respelled(options: Mapping[str, Any]) -> dict[str, Any]:
    return {_SPELLINGS.get(name, name): value for name, value in options.items()}


def configured(base: FileSystem, scheme: str, given: Mapping[str, Any]) -> FileSystem:
    """Settings go to the FileSystem, the rest to the scheme's plugin, both on top of the base's."""
    engine = base._engine

    def make() -> FileSystem:
        settings = {name: given.get(name, getattr(engine.settings, name)) for name in SCALAR_NAMES}
        options = {**engine.settings.options, **given.get("options", {})}
        if extra := {name: value for name, value in given.items() if name not in (*SCALAR_NAMES, "options")}:
            inherited = options.pop(f"{scheme}://", {})
            options[scheme] = {**inherited, **options.get(scheme, {}), **extra}
        filesystem = FileSystem(**settings, options=options)
        for plugin in engine.registry.registered.values():
            filesystem.register(plugin, replace=True)
        return filesystem

    key = repr((engine.token, scheme, sorted(given.items())))
    return _made._peek(key) or pool.call(_made.get_or_compute, key, make)
