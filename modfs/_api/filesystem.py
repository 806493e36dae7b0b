"""FileSystem, with its settings and its asyncio and fsspec interfaces. ``operations`` has the rest."""

from __future__ import annotations

from typing import Any, Self

from modfs._api.awaitable import Aio
from modfs._api.engine import Engine
from modfs._api.operations import Operations
from modfs._imports import import_module
from modfs._model.settings import Options, Prefetch, load
from modfs._model.urls import Url


def _stand_ins() -> Any:
    """The adapters depend on FileSystem, and on fsspec, so they are imported only once they are asked for."""
    return import_module("modfs._integrations.stand_ins")


class FileSystem(Operations):
    """Reads and writes files at any URL, with its own settings, caches and connections.

    An instance can be shared between threads, used after a fork, and pickled.

    A setting that is left out comes from its ``MODFS_`` environment variable, the config file or the default,
    in that order. A size may be text, such as ``"2GiB"``.

    - ``cache_bytes`` is the RAM for cached and prefetched blocks, and ``block_size`` the size of a block.
    - ``prefetch`` is True, False, or ``"sequential"`` to read ahead only of scans.
    - ``metadata_ttl`` is the seconds for which a file is trusted not to change. By default each call asks.
    - ``timeout`` is the seconds that a request may go without progress.
    - ``disk_cache`` is a folder for a cache that processes share, of up to ``disk_cache_bytes``.
    - ``options`` maps a scheme or a URL prefix to its plugin's options.
    """

    __module__ = "modfs"

    def __init__(
        self,
        *,
        cache_bytes: int | str | None = None,
        block_size: int | str | None = None,
        prefetch: Prefetch | None = None,
        metadata_ttl: float | None = None,
        timeout: float | None = None,
        disk_cache: Url | None = None,
        disk_cache_bytes: int | str | None = None,
        options: Options | None = None,
    ) -> None:
        settings = load(
            options, cache_bytes=cache_bytes, block_size=block_size, prefetch=prefetch,
            metadata_ttl=metadata_ttl, timeout=timeout, disk_cache=disk_cache,
            disk_cache_bytes=disk_cache_bytes,
        )  # fmt: skip
        self._engine = Engine(settings)
        self._engine.check_options()

    @classmethod
    def _over(cls, engine: Engine) -> Self:
        filesystem = cls.__new__(cls)
        filesystem._engine = engine
        return filesystem

    def __repr__(self) -> str:
        return repr(self._engine.settings).replace("Settings", "modfs.FileSystem", 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def aio(self) -> Aio:
        """This FileSystem's methods as asyncio coroutines, which share its caches."""
        return Aio(lambda: self)

    def as_fsspec(self) -> Any:
        """Returns an fsspec file system that works through this one, for pyarrow, DuckDB and others."""
        return _stand_ins().ModfsFileSystem(filesystem=self, skip_instance_cache=True)

    def replace_in_fsspec(self, *schemes: str, mimic: bool = True) -> None:
        """Makes fsspec use this FileSystem for ordinary URLs of these schemes, throughout this process.

        The file system that fsspec then hands out behaves as s3fs, gcsfs or adlfs does. With
        ``mimic=False`` it keeps fsspec's own conventions.
        """
        _stand_ins().replace(schemes, self, mimic)
