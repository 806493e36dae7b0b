"""FileSystem: its settings, and its doors to asyncio and fsspec. Its other methods are in ``operations``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from modfs._api.engine import Engine
from modfs._api.operations import Operations
from modfs._model.settings import Options, Prefetch, load
from modfs._model.urls import Url

if TYPE_CHECKING:
    from modfs._api.awaitable import Aio


def _fsspec_adapter() -> Any:
    """The adapter is built on this class. So we find it as fsspec's users do, and do not import it."""
    import fsspec

    return fsspec.get_filesystem_class("modfs")


class FileSystem(Operations):
    """Opens any URL, through caches of its own. It is safe across threads, forks and pickling.

    A setting that is left out comes from its ``MODFS_`` variable, the config file or the default, in
    that order. ``options`` maps a scheme or a URL prefix to its plugin's options.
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
        """The same methods for asyncio, on the same caches."""
        from modfs._api.awaitable import Aio  # This imports asyncio, which most programs do not need.

        return Aio(lambda: self)

    def as_fsspec(self) -> Any:
        """Returns an fsspec file system that works through this one, for pyarrow, DuckDB and others."""
        return _fsspec_adapter()(filesystem=self)

    def replace_in_fsspec(self, *schemes: str, mimic: bool = True) -> None:
        """Makes fsspec serve these schemes' plain URLs through this FileSystem, in this process."""
        _fsspec_adapter().stand_in_for(schemes, self, mimic)
