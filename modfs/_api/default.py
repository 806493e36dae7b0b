"""The default FileSystem, and the module functions that use it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from modfs._api.filesystem import FileSystem

# This is a dict because setdefault is atomic: threads that race on first use get one instance, with no lock.
_instance: dict[str, FileSystem] = {}


def default() -> FileSystem:
    return _instance.get("default") or _instance.setdefault("default", FileSystem())


def configure(**settings: Any) -> FileSystem:
    """Replaces the default instance with ``FileSystem(**settings)``, and returns it.

    The settings are ``cache_bytes``, ``block_size``, ``prefetch``, ``metadata_ttl``, ``timeout``,
    ``disk_cache``, ``disk_cache_bytes`` and ``options``, which ``help(modfs.FileSystem)`` explains. Those
    that are left out go back to their defaults. For example,
    ``configure(cache_bytes="2GiB", options={"s3": {"profile": "lab"}})``.

    Plugins that were registered with the old default instance carry over to the new one.
    """
    filesystem, old = FileSystem(**settings), _instance.get("default")
    if old is not None:
        registry = filesystem._engine.registry
        registry.registered.update(old._engine.registry.registered)
        # A program may register these plugins again after ``configure``, and that must not be a conflict.
        registry.inherited.update(registry.registered)
    _instance["default"] = filesystem
    return filesystem


configure.__module__ = "modfs"


def module_function(name: str) -> Callable[..., Any]:
    """Makes the function that calls a method of the default instance."""
    method = getattr(FileSystem, name)

    @functools.wraps(method, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return method(_instance.get("default") or default(), *args, **kwargs)

    # Pickle finds a function by its module and name, so these must say where users import it from.
    function.__module__, function.__qualname__ = "modfs", name
    signature = inspect.signature(method)
    vars(function)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    return function
