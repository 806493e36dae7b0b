"""The public functions that lead to fsspec. They import it only when they are called."""

from __future__ import annotations

from typing import Any

from modfs._api.filesystem import FileSystem
from modfs._imports import Importing


def as_fsspec(filesystem: FileSystem | None = None) -> Any:
    """Returns an fsspec file system that works through a FileSystem, or through the default one."""
    with Importing():
        from modfs._integrations.fsspec import ModfsFileSystem

    return filesystem.as_fsspec() if filesystem else ModfsFileSystem()


def replace_in_fsspec(*schemes: str, mimic: bool = True) -> None:
    """Makes fsspec serve these schemes' plain URLs through the default FileSystem, in this process.

    The file system that fsspec then hands out behaves as s3fs, gcsfs or adlfs does. With
    ``mimic=False`` it keeps fsspec's own conventions.
    """
    with Importing():
        from modfs._integrations import stand_ins

    stand_ins.replace(schemes, None, mimic)


as_fsspec.__module__ = replace_in_fsspec.__module__ = "modfs"
