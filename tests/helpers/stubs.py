"""Writes the stubs from which editors learn the types of the functions that are made at run time."""

import modfs
from modfs._api.awaitable import Aio
from modfs._api.operations import NAMES

HEADER = "# This file is generated from modfs/_api/operations.py. CONTRIBUTING.md says how.\n\n"
AWAITED = """from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from modfs._api.operations import Operations

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

def _awaited(
    blocking: Callable[Concatenate[Operations, _Arguments], _Result],
) -> Callable[Concatenate[AwaitedMethods, _Arguments], Coroutine[Any, Any, _Result]]: ...

class AwaitedMethods:
"""


def _functions(module, kind):
    lines = [f"{name} = _instance.{name}\n" for name in modfs.aio.__all__]
    return f"{HEADER}from modfs._api.{module} import {kind}\n\n_instance: {kind}\n" + "".join(lines)


def stubs():
    made = [name for name in NAMES if hasattr(getattr(Aio, name), "__wrapped__") and name != "local_path"]
    methods = "".join(f"    {name} = _awaited(Operations.{name})\n" for name in made)
    return {
        "modfs/_api/functions.pyi": _functions("filesystem", "FileSystem"),
        "modfs/aio.pyi": _functions("awaitable", "Aio"),
        "modfs/_api/awaited_methods.pyi": HEADER + AWAITED + methods,
    }
