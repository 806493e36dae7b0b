"""The default FileSystem, and the module functions that use it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from modfs._api.filesystem import FileSystem

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# This is a dict because setdefault is atomic: threads that race on first use get one instance, with no lock.
_instance: dict[str, FileSystem] = {}


def default() -> FileSystem:
    return _instance.get("default") or _instance.setdefault("default", FileSystem())


def configure(**settings: Any) -> FileSystem:
    """Replaces the default instance with ``FileSystem(**settings)``, and returns it.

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


def _on_default(
    method: Callable[Concatenate[FileSystem, _Arguments], _Result],
) -> Callable[_Arguments, _Result]:
    @functools.wraps(method)
    def function(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return method(_instance.get("default") or default(), *args, **kwargs)

    # Pickle finds a function by its module and name, so these must say where users import it from.
    function.__module__, function.__qualname__ = "modfs", method.__name__
    signature = inspect.signature(method)
    vars(function)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    return function


if TYPE_CHECKING:  # A ParamSpec would lose the overloads, and a bound method keeps them.
    open = FileSystem().open
else:
    open = _on_default(FileSystem.open)
local_path = _on_default(FileSystem.local_path)
read_bytes = _on_default(FileSystem.read_bytes)
read_text = _on_default(FileSystem.read_text)
read_ranges = _on_default(FileSystem.read_ranges)
read_many = _on_default(FileSystem.read_many)
memory_map = _on_default(FileSystem.memory_map)
write_bytes = _on_default(FileSystem.write_bytes)
write_text = _on_default(FileSystem.write_text)
stat = _on_default(FileSystem.stat)
exists = _on_default(FileSystem.exists)
isfile = _on_default(FileSystem.isfile)
isdir = _on_default(FileSystem.isdir)
listdir = _on_default(FileSystem.listdir)
scandir = _on_default(FileSystem.scandir)
walk = _on_default(FileSystem.walk)
glob = _on_default(FileSystem.glob)
glob_escape = _on_default(FileSystem.glob_escape)
mkdir = _on_default(FileSystem.mkdir)
makedirs = _on_default(FileSystem.makedirs)
rmdir = _on_default(FileSystem.rmdir)
remove = _on_default(FileSystem.remove)
rmtree = _on_default(FileSystem.rmtree)
copy = _on_default(FileSystem.copy)
copytree = _on_default(FileSystem.copytree)
sync = _on_default(FileSystem.sync)
signed_url = _on_default(FileSystem.signed_url)
versions = _on_default(FileSystem.versions)
rename = _on_default(FileSystem.rename)
register = _on_default(FileSystem.register)
schemes = _on_default(FileSystem.schemes)
invalidate = _on_default(FileSystem.invalidate)
stats = _on_default(FileSystem.stats)
