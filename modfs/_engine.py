"""The state behind a FileSystem: its settings, plugins, caches and open stores."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import weakref
from typing import Any

from modfs import _forks, _urls
from modfs._errors import PluginError
from modfs._layers.backend import Backend, Caches, Place
from modfs._layers.connection import Connection, check_options
from modfs._ops import Plugin
from modfs._registry import Registry
from modfs._settings import Settings
from modfs._stats import Counters
from modfs._urls import LOCAL_SCHEME, Url
from modfs.cache import _arena
from modfs.cache._readahead import Shares
from modfs.cache._store import BlockStore

_by_token: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
# A task queue unpickles a FileSystem for each task and drops it, and the cache should outlast that.
_recently_unpickled: collections.deque[Engine] = collections.deque(maxlen=8)


class Engine:
    def __init__(self, settings: Settings, token: str | None = None) -> None:
        self.settings, self.registry, self.counters = settings, Registry(), Counters()
        # A waiter outlasts the retries of the fetch that it waits for.
        self.store = BlockStore(
            settings.block_size, settings.cache_bytes, self.counters, 4 * settings.timeout + 1
        )
        self._caches: Caches | None = None
        self._connections: dict[str, Connection] = {}
        self._backends: dict[tuple[str, str], Backend] = {}
        self._routes: dict[str, tuple[str, list[str]]] = {}
        self.token = token or os.urandom(16).hex()
        self._after_fork()
        _forks.watch(self)
        _by_token[self.token] = self

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.token, self.settings, self.registry.registered)

    def check_options(self) -> None:
        """Other schemes may yet be registered, so their options are checked on first use."""
        for prefix, options in self.settings.options.items():
            scheme = self.registry.canonical(prefix.partition("://")[0])
            if scheme in self.registry.schemes():
                with contextlib.suppress(PluginError):  # reported when that scheme is used
                    check_options(self.registry.find(scheme), options)

    def register(self, plugin: Plugin, *, replace: bool) -> None:
        with self._lock:
            self.registry.register(plugin, replace=replace)
            scheme = plugin.scheme
            self._routes = {}
            self._connections = {key: c for key, c in self._connections.items() if c.scheme != scheme}
            self._backends = {key: b for key, b in self._backends.items() if b.connection.scheme != scheme}

    def locate(self, url: Url) -> Place:
        written, path = _urls.split(url)
        scheme, prefixes = self._routes.get(written) or self._route(written)
        chosen = ""
        for prefix in prefixes:
            if path.startswith(prefix) and (not prefix or path[len(prefix) : len(prefix) + 1] in ("", "/")):
                chosen = prefix
                break
        backend = self._backends.get((written and scheme, chosen)) or self._connect(written, scheme, chosen)
        if backend.traits.buckets and (not path or path[0] == "/"):
            raise ValueError(
                f"malformed URL {backend.prefix + path!r}: it needs a bucket, as in '{scheme}://bucket/key'"
            )
        return Place(backend, path)

    def _options_of(self, scheme: str) -> dict[str, Any]:
        keys = ((key.partition("://"), options) for key, options in self.settings.options.items())
        return {
            prefix: options for (name, _, prefix), options in keys if self.registry.canonical(name) == scheme
        }

    def _route(self, written: str) -> tuple[str, list[str]]:
        scheme = self.registry.canonical(written or LOCAL_SCHEME)
        route = self._routes[written] = (scheme, sorted(self._options_of(scheme), key=len, reverse=True))
        return route

    def _connect(self, written: str, scheme: str, chosen: str) -> Backend:
        with self._lock:
            if (backend := self._backends.get((written and scheme, chosen))) is None:
                if (connection := self._connections.get(f"{scheme}://{chosen}")) is None:
                    plugin, options = self.registry.find(scheme), self._options_of(scheme).get(chosen, {})
                    connection = Connection(plugin, options, self.settings.timeout, self.counters)
                    self._connections[f"{scheme}://{chosen}"] = connection
                backend = Backend(connection, written and f"{scheme}://", self.settings, self.caches())
                self._backends[written and scheme, chosen] = backend
            return backend

    def caches(self) -> Caches:
        if self._caches is None:
            settings, disk = self.settings, None
            if settings.disk_cache and settings.disk_cache_bytes:
                from modfs.cache._disk import DiskCache

                disk = DiskCache(settings.disk_cache, settings.disk_cache_bytes, self.counters)
            self._caches = Caches(self.store, Shares(self.store), disk)
        return self._caches

    def invalidate(self, url: Url | None) -> None:
        if url is None:
            for backend in list(self._backends.values()):
                backend.forget_tree("")
            return
        located, path = self.locate(url)
        for backend in list(self._backends.values()):
            if backend.connection.scheme == located.connection.scheme:
                backend.forget(path)
                backend.forget_tree(_urls.as_directory(path))

    def close(self) -> None:
        with self._lock:
            self.invalidate(None)
            _arena.trim(self.store.block_size)
            connections, self._connections, self._backends = self._connections, {}, {}
        with contextlib.ExitStack() as stack:
            for connection in connections.values():
                stack.callback(connection.close)


def _unpickle(token: str, settings: Settings, plugins: dict[str, Plugin]) -> Engine:
    engine = _by_token.get(token)
    if engine is None:
        engine = Engine(settings, token)
        _recently_unpickled.append(engine)
    for scheme, plugin in plugins.items():
        if scheme not in engine.registry.registered:
            engine.register(plugin, replace=True)
    return engine
