"""The API for asyncio. Its methods are made from those in ``operations``, so the logic exists once."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from modfs._api.async_file import AsyncFile
from modfs._api.crossing import acquire, at_store, gate_for, iterate, located, on_worker
from modfs._api.operations import NAMES, BinaryWrite, Operations, TextRead, TextWrite
from modfs._files.modes import Unset
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._model.urls import Url, as_text

if TYPE_CHECKING:
    from modfs._api.awaited_methods import AwaitedMethods
else:
    AwaitedMethods = object


class Aio(AwaitedMethods):
    """A FileSystem's methods as coroutines. Callbacks, such as ``progress``, run on a worker thread."""

    def __init__(self, filesystem: Callable[[], Operations]) -> None:
        self._filesystem = filesystem

    @overload
    def open(
        self, url: Url, mode: TextRead | TextWrite = "r", *args: Any, **kwargs: Any
    ) -> AsyncFile[str]: ...

    @overload
    def open(
        self, url: Url, mode: Literal["rb"] | BinaryWrite, *args: Any, **kwargs: Any
    ) -> AsyncFile[bytes]: ...

    @overload
    def open(self, url: Url, mode: str, *args: Any, **kwargs: Any) -> AsyncFile[Any]: ...

    def open(
        self,
        url: Url,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        *,
        compression: str | None = None,
        if_version: str | Unset = Unset.UNSET,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        properties: Mapping[str, str] | None = None,
        version_id: str | None = None,
    ) -> AsyncFile[Any]:
        """Opens a file as ``modfs.open`` does. Use the result in ``async with``, or await it."""

        def opener() -> Any:
            return self._filesystem().open(
                url, mode, buffering, encoding, errors, newline, compression=compression,
                if_version=if_version, content_type=content_type, metadata=metadata, properties=properties,
                version_id=version_id,
            )  # fmt: skip

        return AsyncFile(gate_for(url), opener)

    @contextlib.asynccontextmanager
    async def local_path(self, url: Url, mode: str = "r") -> AsyncIterator[str]:
        """Provides a local path as ``modfs.local_path`` does. Use it in ``async with``."""
        manager, cancelled = self._filesystem().local_path(url, mode), asyncio.CancelledError()
        path = await acquire(
            gate_for(url), manager.__enter__, lambda _: manager.__exit__(type(cancelled), cancelled, None)
        )
        try:
            yield path
        except BaseException as error:
            await on_worker(None, manager.__exit__, type(error), error, None)
            raise
        await on_worker(gate_for(url), manager.__exit__, None, None, None)

    def scandir(self, url: Url) -> AsyncIterator[Info]:
        """Yields a directory's entries as ``modfs.scandir`` does. Use it in ``async for``."""
        return iterate(gate_for(url), lambda: self._filesystem().scandir(url), TUNING.listing_batch)

    def walk(self, url: Url) -> AsyncIterator[tuple[str, list[str], list[str]]]:
        """Walks a tree as ``modfs.walk`` does. Use it in ``async for``."""
        # Directories come one at a time, since the caller may prune the folders before the next step.
        return iterate(gate_for(url), lambda: self._filesystem().walk(url), 1)

    async def read_many(self, urls: Iterable[Url] | AsyncIterable[Url]) -> AsyncIterator[bytes]:
        """Yields each file's bytes as ``modfs.read_many`` does. Use it in ``async for``.

        If ``urls`` is an asynchronous iterable, all of it is collected before the first read.
        """
        wanted = [url async for url in urls] if isinstance(urls, AsyncIterable) else urls
        gate = gate_for(*wanted[:1]) if isinstance(wanted, list | tuple) else gate_for("read_many://")
        async with contextlib.aclosing(
            iterate(gate, lambda: self._filesystem()._read_batches(wanted), 1)
        ) as batches:
            async for batch in batches:
                for data in batch:
                    yield data


def _awaited(name: str) -> Callable[..., Any]:
    """Makes the coroutine method that has a blocking method's signature and docstring."""
    blocking = getattr(Operations, name)

    async def on_a_worker(self: Aio, /, *args: Any, **kwargs: Any) -> Any:
        gate = gate_for(*args[: 1 if name == "write_text" else 2], *map(kwargs.get, ("url", "src", "dst")))
        return await on_worker(gate, lambda: getattr(self._filesystem(), name)(*args, **kwargs))

    async def at_its_store(self: Aio, /, url: Url, *args: Any, **kwargs: Any) -> Any:
        filesystem, url = self._filesystem(), as_text(url)
        # An iterator is the user's code, which must not run on modfs's loop.
        args = tuple(list(each) if isinstance(each, Iterator) else each for each in args) if args else args
        kwargs = {key: list(each) if isinstance(each, Iterator) else each for key, each in kwargs.items()}
        work = functools.partial(blocking.coroutine, filesystem, url, *args, **kwargs)
        return await at_store(await located(filesystem._engine, url), work)

    method = functools.wraps(blocking, updated=())(
        at_its_store if hasattr(blocking, "coroutine") else on_a_worker
    )
    method.__module__, method.__qualname__ = __name__, f"Aio.{name}"
    return method


for _name in NAMES:
    if _name not in vars(Aio):
        setattr(Aio, _name, _awaited(_name))
