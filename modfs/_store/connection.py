"""Starts a plugin with one set of options, checks its ops table, and gives it its Context."""

from __future__ import annotations

import dataclasses
import inspect
import logging
from collections.abc import Awaitable, Callable, Hashable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from modfs._blocks.prefetch_queue import PrefetchQueue
from modfs._blocks.ram import RamTier
from modfs._imports import Importing
from modfs._model.errors import PluginError
from modfs._model.ops import PROPERTIES, Ops, Plugin, Traits
from modfs._model.tuning import TUNING
from modfs._model.urls import redact
from modfs._runtime import forks, gates, tasks, threads, workers
from modfs._runtime.counters import Counters
from modfs._runtime.link import Link
from modfs._runtime.logs import log
from modfs._runtime.sharing import Flights
from modfs._store import freshness
from modfs._store.derived_errors import with_derived_errors
from modfs._store.hedging import HedgeBudget
from modfs._store.retry import retry

_Result = TypeVar("_Result")

SLOTS = tuple(f.name for f in dataclasses.fields(Ops) if f.name not in ("traits", "store_id", "identity"))
# Each key is an op that needs another. A plugin that has the first op must also have the second.
_NEEDS = {"mkdir": "rmdir", "rmdir": "mkdir", "list_recursive": "list", "delete_many": "delete"}
_NEEDS |= {"append": "create", "is_link": "real_path"}
_NEEDS |= {"list_buckets": "list", "make_bucket": "list", "remove_bucket": "list"}
_NEEDS |= {"versions": "stat_version", "stat_version": "versions"}
_CORE_OPTIONS = ("properties", "metadata_ttl")
# A module that postpones its annotations gives them as strings.
_TEXT_ANNOTATIONS = (str, str | None, "str", "str | None")

# A forked child keeps its parent's ops alive, because their finalizers could close connections that the
# parent still uses.
_inherited: list[Ops] = []


def check_ops(scheme: str, ops: object) -> Ops:
    def fault(text: str) -> PluginError:
        return PluginError(f"the {scheme!r} plugin {text}")

    if not isinstance(ops, Ops):
        raise fault(f"gave a {type(ops).__name__} in place of an Ops table")
    for slot in SLOTS:
        op = getattr(ops, slot)
        if op is None and slot in ("stat", "read"):
            raise fault(f"lacks the required op {slot!r}")
        if op is not None and not callable(op):
            raise fault(f"has a {type(op).__name__} in place of the op {slot!r}")
        # The core calls these directly, for each local file or each key of the cache.
        is_direct = ops.open or slot in ("walk", "after_fork") or (slot == "real_path" and not ops.is_link)
        if is_direct and inspect.iscoroutinefunction(op):
            raise fault(f"has an async {slot!r}, and in this table that op has to be a plain function")
        if op is not None and slot in _NEEDS and getattr(ops, _NEEDS[slot]) is None:
            raise fault(f"has the op {slot!r} but lacks {_NEEDS[slot]!r}")
    if not isinstance(ops.traits, Traits):
        raise fault(f"has a {type(ops.traits).__name__} in place of its Traits")
    if ops.traits.conditional_write and not ops.traits.versions:
        raise fault("declares conditional_write without versions")
    if ops.traits.derive_errors and not (ops.mkdir and ops.list):
        raise fault("declares derive_errors without the ops 'mkdir' and 'list'")
    return with_derived_errors(ops) if ops.traits.derive_errors else ops


def own_options(plugin: Plugin, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that belong to the plugin.

    It leaves out those that the core looks after, unless the plugin's ``connect`` function (``plugin.ops``)
    has parameters of those names.
    """
    taken = {} if isinstance(plugin.ops, Ops) else inspect.signature(plugin.ops).parameters
    own = {name: value for name, value in options.items() if name not in _CORE_OPTIONS or name in taken}
    # A profile or a key may be all digits, and ``-o`` or the config file then gives it as a number.
    for name, value in own.items():
        if type(value) is int and name in taken and taken[name].annotation in _TEXT_ANNOTATIONS:
            own[name] = str(value)
    return own


def default_properties(plugin: Plugin, options: Mapping[str, Any]) -> Mapping[str, str]:
    if "properties" not in options or "properties" in own_options(plugin, options):
        return {}
    if not isinstance(options["properties"], Mapping):
        raise ValueError("the option properties must map a property's name to its value")
    return options["properties"]


def check_options(plugin: Plugin, options: Mapping[str, Any], *, is_from_file: bool = False) -> None:
    """Raises ValueError for options that the plugin does not take.

    ``is_from_file`` says that they come from the config file. It is easy to write a value of the wrong type
    there, so such options get more checks.
    """
    properties = default_properties(plugin, options)
    options = own_options(plugin, options)
    if is_from_file and (unknown := sorted(properties.keys() - PROPERTIES)):
        raise ValueError(f"unknown property {unknown[0]!r}; there are {', '.join(PROPERTIES)}")
    parameters = [] if isinstance(plugin.ops, Ops) else [*inspect.signature(plugin.ops).parameters.values()]
    for parameter in (each for each in parameters if each.name in options):
        name, value = parameter.name, options[parameter.name]
        if is_from_file and isinstance(parameter.default, bool) and not isinstance(value, bool):
            raise ValueError(f"the option {name!r} must be true or false, without quotes")
        if parameter.annotation in _TEXT_ANNOTATIONS and isinstance(value, float):
            raise ValueError(f"the option {name!r} takes text, so put its value in double quotes")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    # The first parameter of ``connect`` is the context, which is not an option.
    known = sorted(parameter.name for parameter in parameters[1:])
    if unknown := sorted(set(options) - set(known)):
        takes = ", ".join(known) or "no options"
        raise ValueError(f"unknown option {unknown[0]!r} for {plugin.scheme}://, which takes {takes}")


class Channel(gates.Server):
    """The gates, measurements and queues of one bucket or host, so that a slow one delays no other."""

    def __init__(self, ram: RamTier) -> None:
        super().__init__()
        self.link, self.hedge_budget = Link(), HedgeBudget()
        self.prefetches = PrefetchQueue(ram, self.link)
        self._counters = ram.counters

    def note_abandoned(self, size: int) -> None:
        self._counters.bytes_fetched += size


class Connection:
    """It is also the Context that the plugin is given."""

    def __init__(
        self, plugin: Plugin, options: Mapping[str, Any], timeout: float, counters: Counters, ram: RamTier
    ) -> None:
        self.scheme, self.timeout, self.counters = plugin.scheme, timeout, counters
        self.records_requests = self.has_answered = False
        #: This is cleared once the store has failed a suffix request, which asks for the end of a file whose
        #: size we do not know.
        self.serves_suffixes = True
        #: Concurrent callers share these: the checks of a file's version, and the downloads of its start.
        self.flights = Flights(lambda: freshness.clock())
        self.channels: dict[str, Channel] = {}
        self._ram, self.plugin, self.options = ram, plugin, options
        #: This is None before the first use, after ``close``, and in a child that has to connect again.
        self.ops: Ops | None = None
        self._lock, self._helpers = threads.ReentrantLock(), gates.Gate(gates.threads, TUNING.upload_parts)
        forks.watch(self)

    def channel(self, root: str) -> Channel:
        if (channel := self.channels.get(root)) is None:
            if len(self.channels) >= TUNING.channels:  # A crawler may visit any number of hosts.
                self.channels = {}
            channel = self.channels.setdefault(root, Channel(self._ram))
        return channel

    def connect(self) -> Ops:
        """Returns the ops. It may import an SDK, so it must not run on the loop."""
        with self._lock, Importing():
            if self.ops is None:
                source = self.plugin.ops
                try:
                    ops = source if isinstance(source, Ops) else source(self, **self.options)
                except (OSError, ValueError, PluginError):
                    raise
                except Exception as error:
                    raise PluginError(f"the {self.scheme!r} plugin failed to start: {error!r}") from error
                self.ops = check_ops(self.scheme, ops)
            return self.ops

    def _after_fork(self) -> None:
        self._lock = threads.ReentrantLock()
        if self.ops and self.ops.after_fork:
            self.ops.after_fork()
        elif self.ops and not isinstance(self.plugin.ops, Ops):
            _inherited.append(self.ops)
            self.ops = None

    def close(self) -> None:
        ops, self.ops = self.ops, None
        if ops and ops.close:
            tasks.wait(workers.invoke(None, ops.close))

    def retry(self, attempt: Callable[[], _Result], /) -> _Result:
        return tasks.wait(self.retry_async(lambda: tasks.as_coroutine(attempt)))

    async def retry_async(self, attempt: Callable[[], Awaitable[_Result]], /) -> _Result:
        return await retry(self, attempt)

    def submit(self, task: Callable[[], _Result], /) -> Future[_Result]:
        return workers.submit(task)

    async def submit_async(self, task: Callable[[], _Result], /, *, imports: bool = False) -> _Result:
        def run() -> _Result:
            with Importing():
                return task()

        return await workers.run(self._helpers, run if imports else task)

    async def share_async(self, key: Hashable, compute: Callable[[], Awaitable[_Result]], /) -> _Result:
        return await self.flights.share(("plugin", key), compute)

    def record_request(self, description: str, /, *, is_estimate: bool = False) -> None:
        """Counts one request, and logs it at the DEBUG level.

        Until the plugin records a request of its own, the core calls this for each op, with ``is_estimate``.
        """
        if not is_estimate:
            self.records_requests = True
        self.counters.requests += 1
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s", " ".join(map(redact, description.split(" "))))
