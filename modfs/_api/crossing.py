"""Takes a call from the caller's event loop to where it can run, and awaits it there."""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, TypeVar

from modfs._api.engine import Engine, NotConnectedError
from modfs._model.tuning import TUNING
from modfs._model.urls import as_text
from modfs._runtime import gates, tasks, workers
from modfs._runtime.gates import Gate
from modfs._runtime.tasks import Coro, Task
from modfs._store.store import Location

_Result = TypeVar("_Result")


@functools.lru_cache(maxsize=4096)
def _gate_named(name: str, limit: int) -> Gate:
    return Gate(gates.threads, limit)


def gate_for(*urls: object) -> Gate:
    """Returns the gate for the threads of calls on these URLs. It reads only their text."""
    texts = [getattr(url, "_modfs_url", url) for url in urls]
    servers = ["/".join(text.split("/", 3)[:3]) for text in texts if isinstance(text, str) and "://" in text]
    return _gate_named(" ".join(servers), TUNING.workers_per_server)


async def on_worker(
    gate: Gate | None, function: Callable[..., _Result], /, *args: Any, **kwargs: Any
) -> _Result:
    return await tasks.from_asyncio(Task(workers.run, gate, functools.partial(function, *args, **kwargs)))


async def located(engine: Engine, url: Any) -> Location:
    """Locates a URL. The first use of a scheme starts its plugin, which is left to one worker."""
    text = as_text(url)
    try:
        return engine.locate(text, may_be_root=True, connects=False)
    except NotConnectedError:
        gate = _gate_named(text.partition("://")[0] if "://" in text else "", 1)
    return await on_worker(gate, engine.locate, text, may_be_root=True)


async def at_store(location: Location, function: Callable[..., Coro[_Result]], /, *args: Any) -> _Result:
    """Runs a coroutine that uses one store. It needs a thread only for local files."""
    store = location.store
    if store.is_inline and not store.is_native:  # The files are in memory, so there is nothing to wait for.
        return tasks.wait(function(*args))
    return await tasks.from_asyncio(Task(store.run, function, *args))


def clean_up_after(task: Task[Any], clean_up: Callable[[], object]) -> None:
    """Runs a clean-up in the background, once the work of a cancelled call has stopped."""

    async def run() -> None:
        await task.wait()
        await workers.run(None, clean_up)

    Task(run).start()


async def acquire(gate: Gate, get: Callable[[], Any], release: Callable[[Any], object]) -> Any:
    """Runs ``get`` on a worker. If the caller is cancelled, the result goes to ``release``."""
    got: list[Any] = []
    task = Task(workers.run, gate, lambda: got.append(get()))
    try:
        await tasks.from_asyncio(task)
    except asyncio.CancelledError:
        clean_up_after(task, lambda: got and release(got[0]))
        raise
    return got[0]


async def iterate(gate: Gate, start: Callable[[], Iterator[Any]], batch: int) -> AsyncGenerator[Any]:
    """Advances a blocking iterator on workers, ``batch`` items at a time."""
    items = await on_worker(gate, start)
    try:
        while found := await tasks.from_asyncio(
            step := Task(workers.run, gate, list, itertools.islice(items, batch))
        ):
            for item in found:
                yield item
    finally:
        if close := getattr(items, "close", None):
            clean_up_after(step, close)
