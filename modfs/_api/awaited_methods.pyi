# This file is generated from modfs/_api/operations.py. CONTRIBUTING.md says how.

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from modfs._api.operations import Operations

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

def _awaited(
    blocking: Callable[Concatenate[Operations, _Arguments], _Result],
) -> Callable[Concatenate[AwaitedMethods, _Arguments], Coroutine[Any, Any, _Result]]: ...

class AwaitedMethods:
    read_bytes = _awaited(Operations.read_bytes)
    read_text = _awaited(Operations.read_text)
    read_ranges = _awaited(Operations.read_ranges)
    memory_map = _awaited(Operations.memory_map)
    write_bytes = _awaited(Operations.write_bytes)
    write_text = _awaited(Operations.write_text)
    stat = _awaited(Operations.stat)
    versions = _awaited(Operations.versions)
    signed_url = _awaited(Operations.signed_url)
    exists = _awaited(Operations.exists)
    isfile = _awaited(Operations.isfile)
    isdir = _awaited(Operations.isdir)
    listdir = _awaited(Operations.listdir)
    glob = _awaited(Operations.glob)
    glob_escape = _awaited(Operations.glob_escape)
    mkdir = _awaited(Operations.mkdir)
    makedirs = _awaited(Operations.makedirs)
    rmdir = _awaited(Operations.rmdir)
    remove = _awaited(Operations.remove)
    rmtree = _awaited(Operations.rmtree)
    copy = _awaited(Operations.copy)
    copytree = _awaited(Operations.copytree)
    sync = _awaited(Operations.sync)
    rename = _awaited(Operations.rename)
    register = _awaited(Operations.register)
    schemes = _awaited(Operations.schemes)
    invalidate = _awaited(Operations.invalidate)
    stats = _awaited(Operations.stats)
    close = _awaited(Operations.close)
