"""The fsspec file system class. It only translates: paths into URLs, and calls into those of the core.

It is put together from ``fsspec_base``, ``fsspec_lookups``, ``fsspec_contents`` and ``fsspec_changes``.

fsspec expects an async file system to implement coroutines, and derives the blocking methods from them. Here
it is the other way round: most coroutines run the blocking method of the same name on a worker. Only the
calls that come in thousands, to read, write or find one file, share a coroutine with their blocking twins.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from modfs import _pickles
from modfs._api.crossing import on_worker
from modfs._integrations.fsspec_changes import Changes
from modfs._integrations.fsspec_contents import Contents

# Each of these methods gets an async version, which fsspec names with a leading underscore.
_AWAITED = (
    "cat", "cat_ranges", "copy", "cp_file", "du", "expand_path", "find", "get",
    "get_file", "glob", "info", "isdir", "isfile", "ls", "makedirs", "mkdir", "mv", "mv_file", "pipe",
    "put", "put_file", "rm", "rm_file", "rmdir", "size", "sizes", "touch",
)  # fmt: skip


class ModfsFileSystem(Contents, Changes):
    """fsspec's interface to a modfs FileSystem, or to the default one. It is blocking and async at once.

    A path is a whole URL, an absolute local path, or of the form ``gs/bucket/key``. ``options`` are modfs's
    settings, a plugin's options, or the storage options of s3fs, gcsfs and adlfs. All instances share the
    FileSystem's caches, and ``modfs.stats()`` counts for them all.
    """


def _awaiting(name: str) -> Callable[..., Any]:
    async def method(self: ModfsFileSystem, *args: Any, **kwargs: Any) -> Any:
        remote = args[1:2] if name in ("put", "put_file") else args[:1]
        return await on_worker(self._gate(remote[0] if remote else ""), getattr(self, name), *args, **kwargs)

    method.__name__ = f"_{name}"
    return method


for _name in _AWAITED:
    setattr(ModfsFileSystem, f"_{_name}", _awaiting(_name))


def __getattr__(name: str) -> Any:
    """The pickles of the first releases look for ``_rebuild`` here."""
    if name != "_rebuild":
        raise AttributeError(name)
    return _pickles._rebuild
