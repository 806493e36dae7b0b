"""One ``open()`` for every URL: local paths, mem://, gs://, s3://, az://, http(s):// and fsspec's protocols.

    with modfs.open("s3://bucket/table.parquet", "rb") as file:
        ...

Remote reads are cached and prefetched, and a handle sees only one version of its file. A write appears whole
at ``close()``, or not at all.

- The functions of this module use a default ``FileSystem``. ``configure`` changes its settings and options.
- ``modfs.aio`` has the same functions for asyncio, ``Path`` is pathlib for any URL, and ``gfile`` is
  TensorFlow's interface.
- ``as_fsspec`` gives a file system for pyarrow, DuckDB and others. ``replace_in_fsspec``, or the command
  ``modfs run``, puts modfs in the place of s3fs, gcsfs and adlfs.
- ``stats`` shows what the caches and the network have done.
- ``modfs.plugin`` has what you need to add a scheme.
"""

# ruff: noqa: F405

import os as _os

if not hasattr(_os, "register_at_fork"):
    raise ImportError("modfs needs a POSIX system, such as Linux or macOS; on Windows, use it inside WSL")

from modfs._imports import Importing as _Importing

# Names load on first use, which keeps the import itself at a millisecond or two. Type checkers treat any
# TYPE_CHECKING as true, so defining it here saves the import of typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from modfs import aio, cache, gfile, plugin
    from modfs._api.default import configure
    from modfs._api.filesystem import FileSystem
    from modfs._api.functions import *  # noqa: F403
    from modfs._integrations.fsspec_entry import as_fsspec, replace_in_fsspec
    from modfs._integrations.path import Path
    from modfs._model.errors import FileChangedError, PluginError, TreeError, UnknownSchemeError
    from modfs._model.info import Info
    from modfs._plan.difference import SyncResult
del TYPE_CHECKING

__version__ = "0.1.0"

# A method of FileSystem that is listed here becomes a function of this module, and of ``modfs.aio``.
__all__ = [
    "FileChangedError", "FileSystem", "Info", "Path", "PluginError", "SyncResult", "TreeError",
    "UnknownSchemeError",
    "aio", "as_fsspec", "cache", "configure", "copy", "copytree", "exists", "gfile", "glob", "glob_escape",
    "invalidate", "isdir", "isfile", "listdir", "local_path", "makedirs", "memory_map", "mkdir", "open",
    "plugin", "read_bytes", "read_many", "read_ranges", "read_text", "register", "remove", "rename",
    "replace_in_fsspec", "rmdir", "rmtree", "scandir", "schemes", "signed_url", "stat", "stats", "sync",
    "versions", "walk", "write_bytes", "write_text",
]  # fmt: skip

_HOMES = {
    **dict.fromkeys(("FileChangedError", "PluginError", "TreeError", "UnknownSchemeError"), "_model.errors"),
    **dict.fromkeys(("as_fsspec", "replace_in_fsspec"), "_integrations.fsspec_entry"),
    "configure": "_api.default",
    "FileSystem": "_api.filesystem",
    "Info": "_model.info",
    "SyncResult": "_plan.difference",
    "Path": "_integrations.path",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'modfs' has no attribute {name!r}")
    with _Importing():
        from importlib import import_module

        import_module("modfs._runtime.forks")  # Its hooks have to be in place during the imports below.
        if name in ("aio", "cache", "gfile", "plugin"):
            return import_module(f"modfs.{name}")
        if name in _HOMES:
            value = getattr(import_module(f"modfs.{_HOMES[name]}"), name)
        else:
            value = import_module("modfs._api.default").module_function(name)
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# This is imported for its side effect: it registers the module names that old pickles refer to.
__import__("modfs._pickles")
