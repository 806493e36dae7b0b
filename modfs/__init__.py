"""One ``open()`` for every URL."""

# Names load on first use, which keeps the import itself at a millisecond or two.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from modfs import cache, gfile, plugin
    from modfs._default import (
        configure,
        copy,
        copytree,
        exists,
        glob,
        glob_escape,
        invalidate,
        isdir,
        isfile,
        listdir,
        local_path,
        makedirs,
        memory_map,
        mkdir,
        open,
        read_bytes,
        read_many,
        read_ranges,
        read_text,
        register,
        remove,
        rename,
        rmdir,
        rmtree,
        scandir,
        schemes,
        stat,
        stats,
        walk,
        write_bytes,
        write_text,
    )
    from modfs._errors import FileChangedError, PluginError, TreeError, UnknownSchemeError
    from modfs._filesystem import FileSystem
    from modfs._info import Info
    from modfs._integrations.path import Path
    from modfs._integrations.setup import as_fsspec, replace_in_fsspec
del TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "FileChangedError", "FileSystem", "Info", "Path", "PluginError", "TreeError", "UnknownSchemeError",
    "as_fsspec", "cache", "configure", "copy", "copytree", "exists", "gfile", "glob", "glob_escape",
    "invalidate", "isdir", "isfile", "listdir", "local_path", "makedirs", "memory_map", "mkdir", "open",
    "plugin", "read_bytes", "read_many", "read_ranges", "read_text", "register", "remove", "rename",
    "replace_in_fsspec", "rmdir", "rmtree", "scandir", "schemes", "stat", "stats", "walk", "write_bytes",
    "write_text",
]  # fmt: skip

_HOMES = {
    **dict.fromkeys(("FileChangedError", "PluginError", "TreeError", "UnknownSchemeError"), "_errors"),
    **dict.fromkeys(("as_fsspec", "replace_in_fsspec"), "_integrations.setup"),
    "FileSystem": "_filesystem",
    "Info": "_info",
    "Path": "_integrations.path",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module 'modfs' has no attribute {name!r}")
    if name in ("cache", "gfile", "plugin"):
        return import_module(f"modfs.{name}")
    value = globals()[name] = getattr(import_module(f"modfs.{_HOMES.get(name, '_default')}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
