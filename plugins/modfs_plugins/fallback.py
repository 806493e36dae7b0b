"""The registry asks this module about a scheme that no registered or installed plugin serves.

The built-in Azure plugin is tried first, if its SDK is installed, and then the bridge to fsspec.
"""

from __future__ import annotations

import functools
import importlib.util

from modfs.plugin import Plugin
from modfs_plugins import azure, bridge

_ALIASES = {"gcs": "gs", "s3a": "s3", "local": "file"}
schemes = bridge.schemes


@functools.cache
def own_plugins() -> dict[str, Plugin]:
    """Returns the built-in plugins that have no entry point, so that any other plugin can override them."""
    try:
        has_extra = all(map(importlib.util.find_spec, ("azure.storage.blob", "azure.identity")))
    except ImportError:
        has_extra = False
    return {"az": azure.plugin} if has_extra else {}


def canonical(scheme: str) -> str:
    return "az" if scheme in ("abfs", "abfss") and own_plugins() else _ALIASES.get(scheme, scheme)


def find(scheme: str) -> Plugin | None:
    return own_plugins().get(scheme) or bridge.find(scheme)
