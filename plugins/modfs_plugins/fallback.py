"""What the registry turns to for a scheme that no registered or installed plugin has."""

from __future__ import annotations

import functools
import importlib.util

from modfs.plugin import Plugin
from modfs_plugins import azure, bridge

_ALIASES = {"gcs": "gs", "s3a": "s3", "local": "file"}
schemes = bridge.schemes


@functools.cache
def own_plugins() -> dict[str, Plugin]:
    """These have no entry point, so that they give way to anybody's own plugin for the scheme."""
    try:
        has_extra = all(map(importlib.util.find_spec, ("azure.storage.blob", "azure.identity")))
    except ImportError:
        has_extra = False
    return {"az": azure.plugin} if has_extra else {}


def canonical(scheme: str) -> str:
    return "az" if scheme in ("abfs", "abfss") and own_plugins() else _ALIASES.get(scheme, scheme)


def find(scheme: str) -> Plugin | None:
    return own_plugins().get(scheme) or bridge.find(scheme)
