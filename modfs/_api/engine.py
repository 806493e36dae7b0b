"""The state behind a FileSystem: its settings, plugins, caches and open stores."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from modfs._api.options import OptionTables, longest_match
from modfs._blocks.backend import Backend, Place
from modfs._blocks.ram import RamTier
from modfs._model import urls
from modfs._model.errors import PluginError
from modfs._model.ops import Plugin
from modfs._model.settings import Settings
from modfs._model.urls import LOCAL_SCHEME, Url
from modfs._runtime import memory, pool
from modfs._runtime.counters import Counters
from modfs._store.connection import Connection, check_options
from modfs._store.registry import Registry

if TYPE_CHECKING:
    from modfs._blocks.disk import DiskTier

# The scheme, how its URLs start, and each path prefix with its key in the options, the longest first.
_Route = tuple[str, str, list[tuple[str, str]]]
_by_token: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
# A task queue unpickles a FileSystem for each task and drops it, and the cache should outlast that.
_recently_unpickled: collections.deque[Engine] = collections.deque(maxlen=8)


class Engine:
    def __init__(self, settings: Settings, token: str | None = None) -> None:
        self.settings, self.registry, self.counters = settings, Registry(), Counters()
        self.options = OptionTables(settings, self.registry)
        self.ram = RamTier(settings.block_size, settings.cache_bytes, self.counters)
        self._disk: dict[None, DiskTier] = {}
        self._connections: dict[tuple[str, str], Connection] = {}
        self._backends: dict[tuple[str, str], Backend] = {}
        self._routes: dict[str, _Route] = {}
        self.token = token or os.urandom(16).hex()
        _by_token[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.token, self.settings, self.registry.registered)

    def check_options(self) -> None:
        """Other schemes may yet be registered, so their options are checked on first use."""
        for key in self.options.keys:
            scheme = self.registry.canonical(key.partition("://")[0])
            if scheme in self.registry.schemes():
                # A plugin that fails to load is reported when its scheme is used.
                with contextlib.suppress(PluginError), self.naming_the_file(key):
                    filed, given = self.options.layers(key)
                    check_options(self.registry.find(scheme), self.options.merged(key), filed.keys() - given)

    @contextlib.contextmanager
    def naming_the_file(self, key: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, PluginError) as error:
            filed, given = self.options.layers(key)
            if filed:
                where = f"{'the arguments and in ' * bool(given)}{self.settings.file}"
                error.args = (f"{error} (see the options for {urls.redact(key)} in {where})",)
            raise

    def register(self, plugin: Plugin, *, replace: bool) -> None:
        self.registry.register(plugin, replace=replace)
        scheme, self._routes = plugin.scheme, {}
        self._connections = {key: c for key, c in self._connections.copy().items() if c.scheme != scheme}
        self._backends = {key: b for key, b in self._backends.copy().items() if b.connection.scheme != scheme}

    def locate(self, url: Url) -> Place:
        written, path = urls.split(url)
        scheme, start, keys = self._routes.get(written) or self._route(written)
        chosen = longest_match(keys, path) if keys else ""
        backend = self._backends.get((start, chosen)) or self._connect(scheme, start, chosen)
        if (not path or path[0] == "/") and (backend.traits.buckets or backend.traits.hosts):
            part = "host" if backend.traits.hosts else "bucket"
            raise ValueError(f"malformed URL {start + path!r}: it needs a {part}, as in '{start}{part}/key'")
        return Place(backend, path)

    def options_key(self, place: Place) -> str:
        return next(key for (_, key), backend in self._backends.copy().items() if backend is place.backend)

    def _route(self, written: str) -> _Route:
        keys = self.options.prefixes(name := written or LOCAL_SCHEME, self.options.keys)
        start = written and f"{self.registry.spelling(written)}://"
        route = self._routes[written] = (self.registry.canonical(name), start, keys)
        return route

    def _connect(self, scheme: str, start: str, chosen: str) -> Backend:
        """Takes no lock: setdefault settles a race, and a Connection connects only when it is used."""

        def backend() -> Backend:
            plugin, options = self.registry.find(scheme), self.options.merged(chosen)
            with self.naming_the_file(chosen):
                new = Connection(plugin, options, self.settings.timeout, self.counters)
                connection = self._connections.setdefault((scheme, chosen), new)
                return Backend(connection, start, self.settings, self.ram, self.disk())

        # On a worker, a signal cannot land among a plugin's imports. Local files need no thread.
        made = backend() if scheme == LOCAL_SCHEME else pool.call(backend)
        return self._backends.setdefault((start, chosen), made)

    def disk(self) -> DiskTier | None:
        settings = self.settings
        if settings.disk_cache and settings.disk_cache_bytes and not self._disk:
            from modfs._blocks.disk import DiskTier

            new = DiskTier(settings.disk_cache, settings.disk_cache_bytes, self.counters)
            self._disk.setdefault(None, new)
        return self._disk.get(None)

    def stats(self) -> dict[str, int]:
        counts = {name: round(value) for name, value in dataclasses.asdict(self.counters).items()}
        counts["wasted_prefetch_bytes"] += self.ram.idle_guesses()
        return {**counts, "cached_bytes": self.ram.cached_bytes()}

    def invalidate(self, url: Url | None) -> None:
        if url is None:
            for backend in list(self._backends.values()):
                backend.forget_tree("")
            return
        located, path = self.locate(url)
        for backend in list(self._backends.values()):
            if backend.connection.scheme == located.connection.scheme:
                backend.forget(path)
                backend.forget_tree(urls.as_directory(path))

    def close(self) -> None:
        self.invalidate(None)
        memory.trim()
        connections, self._connections, self._backends = self._connections, {}, {}
        with contextlib.ExitStack() as stack:
            for connection in connections.values():
                stack.callback(connection.close)


def find_engine(token: str) -> Engine:
    if (engine := _by_token.get(token)) is None:
        raise ValueError("that FileSystem is not in this process; pickle it, in place of JSON")
    return engine


def _unpickle(token: str, settings: Settings, plugins: dict[str, Plugin]) -> Engine:
    engine = _by_token.get(token)
    if engine is None:
        engine = Engine(settings, token)
        _recently_unpickled.append(engine)
    for scheme, plugin in plugins.items():
        if scheme not in engine.registry.registered:
            engine.register(plugin, replace=True)
    return engine


_unpickle.__module__ = "modfs._pickles"
