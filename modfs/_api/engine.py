"""The state behind a FileSystem: its settings, plugins, caches and open stores."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from modfs._api.options import SchemeOptions, Source, Table, tables_of
from modfs._blocks.ram import RamTier
from modfs._imports import Importing
from modfs._model import urls
from modfs._model.errors import PluginError
from modfs._model.ops import Plugin
from modfs._model.settings import Settings, for_prefix
from modfs._model.urls import LOCAL_SCHEME, Url
from modfs._runtime import memory
from modfs._runtime.counters import Counters, new_counters
from modfs._store.connection import Connection, check_options, default_properties, own_options
from modfs._store.directories import kind_of_store
from modfs._store.registry import Registry
from modfs._store.store import Location, Store

if TYPE_CHECKING:
    from modfs._blocks.disk import DiskTier


class NotConnectedError(Exception):
    pass


class _Route(NamedTuple):
    """The plugin, the options and the stores for one spelling of a scheme."""

    plugin: Plugin
    #: URLs that are returned to the user start with this, as in "s3://". It is empty for plain local paths.
    start: str
    options: SchemeOptions
    #: There is one store for each combination of option tables that applies to some path.
    stores: dict[tuple[Table, ...], Store]


_by_token: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
# A task queue unpickles a FileSystem for each task and then drops it. These references keep the engine, and
# so its cache, alive between tasks.
_recently_unpickled: collections.deque[Engine] = collections.deque(maxlen=8)


def cloud_variables() -> list[tuple[str, str]]:
    prefixes = ("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR_")
    return sorted((name, os.environ[name]) for name in list(os.environ) if name.startswith(prefixes))


class Engine:
    def __init__(self, settings: Settings, token: str | None = None, base: Engine | None = None) -> None:
        """Makes an engine. If ``base`` is given, the new engine is derived from it to add a call's options.

        A derived engine shares the counters of its base, and each cache whose settings are the same.
        ``token`` identifies the engine in pickles, so that all its pickles load as one engine in a process.
        """
        self.settings, self.registry = settings, Registry(settings.remotes or {})
        self.tables = tables_of(settings)
        #: A plugin reads these variables when it connects, so another value calls for another engine.
        self.environment = cloud_variables()
        self.counters: Counters = base.counters if base else new_counters()
        self.ram = RamTier(settings.block_size, settings.cache_bytes, self.counters)
        # The disk tier is made on first use. A dict holds it, so that engines can share the slot and
        # setdefault can fill it with no lock.
        self._disk: dict[None, DiskTier] = {}
        self._derived: list[weakref.ref[Engine]] = []
        if base is not None:
            base._derived.append(weakref.ref(self, base._derived.remove))
            old = base.settings
            if (old.block_size, old.cache_bytes) == (settings.block_size, settings.cache_bytes):
                self.ram = base.ram
            if (old.disk_cache, old.disk_cache_bytes) == (settings.disk_cache, settings.disk_cache_bytes):
                self._disk = base._disk
        self._connections: list[Connection] = []
        self._routes: dict[str, _Route] = {}
        self._replaced: list[Connection] = []
        self.token = token or os.urandom(16).hex()
        _by_token[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.token, self.settings, self.registry.registered)

    def check_options(self) -> None:
        """Checks the options of the schemes that are known now.

        Other schemes may be registered later, so their options are checked on first use.
        """
        with Importing():
            with self.naming_the_file([each for each in self.tables if each.scheme in self.registry.remotes]):
                self.registry.check_remote_names()
            for table in self.tables:
                scheme = self.registry.canonical(table.scheme)
                if scheme in self.registry.schemes():
                    # A plugin that fails to load is reported when its scheme is used.
                    with contextlib.suppress(PluginError), self.naming_the_file([table]):
                        check_options(
                            self.registry.find(scheme), table.values, is_from_file=table.source == Source.FILE
                        )
                        for_prefix(self.settings, table.values)

    def check_schemes_in_file(self) -> None:
        """Raises if the config file has options for an unknown scheme.

        The check is put off until a URL is first used, so that a program has time to register its own
        schemes.
        """
        for table in self.tables:
            if table.source == Source.FILE:
                with self.naming_the_file([table]):
                    self.registry.require(table.scheme)

    @contextlib.contextmanager
    def naming_the_file(self, tables: Sequence[Table]) -> Iterator[None]:
        """Adds the config file's path to an error that the options in that file may have caused."""
        try:
            yield
        except (ValueError, PluginError) as error:
            if from_file := [urls.redact(table.key) for table in tables if table.source == Source.FILE]:
                also = "the arguments and in " if len(from_file) < len(tables) else ""
                where = f"{also}{self.settings.file}"
                error.args = (f"{error} (see the options for {' and '.join(from_file)} in {where})",)
            raise

    def register(self, plugin: Plugin, *, replace: bool) -> None:
        with Importing():
            self.registry.register(plugin, replace=replace)
        self._routes = {
            name: route
            for name, route in self._routes.copy().items()
            if name != plugin.scheme and route.plugin.scheme != plugin.scheme
        }
        # Open files may still use the old plugin's connections, so those are closed only with the rest.
        connections = self._connections.copy()
        self._replaced += [each for each in connections if each.scheme == plugin.scheme]
        self._connections = [each for each in connections if each.scheme != plugin.scheme]

    def locate(self, url: Url, *, may_be_root: bool = False, connects: bool = True) -> Location:
        """Returns the store and the path that a URL names.

        With ``may_be_root``, a URL such as ``s3://`` names the directory that holds the buckets. Without
        ``connects``, it raises NotConnectedError if it would have to start a plugin, which takes a while.
        """
        written, path = urls.split(url)
        if not written and path[0] == "~":
            path = urls.expand_home(path)
        route = self._routes.get(written) or self._route(written, connects)
        tables = route.options.covering(path) if route.options.has_prefixes else ()
        store = route.stores.get(tables) or route.stores.setdefault(
            tables, self._store(route, path, connects)
        )
        if (not path or path[0] == "/") and (store.traits.buckets or store.traits.hosts):
            if may_be_root and not path and store.has("list_buckets"):
                return Location(store, path)
            part, start = "host" if store.traits.hosts else "bucket", route.start
            raise ValueError(f"malformed URL {start + path!r}: it needs a {part}, as in '{start}{part}/key'")
        return Location(store, path)

    def options_for(self, url: Url) -> tuple[tuple[Table, ...], dict[str, Any]]:
        """Returns the tables that apply to a URL, and the options that result from merging them."""
        written, _, path = urls.as_text(url).partition("://") if "://" in urls.as_text(url) else ("", "", url)
        options = self._route(written.lower()).options
        tables = options.covering(urls.as_text(path))
        return tables, options.added_up(tables)

    # _route and _store take no lock. If two threads race, setdefault keeps one result.

    def _route(self, written: str, connects: bool = True) -> _Route:
        if route := self._routes.get(written):
            return route
        if not connects:
            raise NotConnectedError
        with Importing():
            if not self._routes:
                self.check_schemes_in_file()
            registry = self.registry
            scheme = registry.canonical(written or LOCAL_SCHEME)
            tables = [table for table in self.tables if registry.canonical(table.scheme) == scheme]
            # If two tables differ only in the scheme's alias, the one that uses the URL's alias sorts last
            # and wins.
            spelling = registry.spelling(written or LOCAL_SCHEME)
            tables.sort(key=lambda table: registry.spelling(table.scheme) == spelling)
            with self.naming_the_file(tables):
                plugin = registry.find(scheme)
                route = _Route(plugin, written and f"{spelling}://", SchemeOptions(plugin, tables), {})
        return self._routes.setdefault(written, route)

    def _store(self, route: _Route, path: str, connects: bool) -> Store:
        if not connects:
            raise NotConnectedError
        with Importing(), self.naming_the_file(tables := route.options.covering(path)):
            check_options(route.plugin, options := route.options.added_up(tables))
            connection = self._connection(route.plugin, own_options(route.plugin, options))
            return kind_of_store(connection)(
                connection,
                route.start,
                for_prefix(self.settings, options),
                default_properties(route.plugin, options),
                self.ram,
                self.disk(),
            )

    def _connection(self, plugin: Plugin, options: dict[str, Any]) -> Connection:
        """Prefixes with equal options share a connection, and so can copy to each other on the server."""
        # Appending before searching needs no lock, since threads that race all find the same first match.
        self._connections.append(
            new := Connection(plugin, options, self.settings.timeout, self.counters, self.ram)
        )
        first = next(c for c in self._connections.copy() if (c.scheme, c.options) == (plugin.scheme, options))
        if first is not new:
            self._connections.remove(new)
        return first

    def stores(self) -> list[Store]:
        found = [store for route in self._routes.copy().values() for store in route.stores.copy().values()]
        for reference in self._derived.copy():
            if derived := reference():
                found += derived.stores()
        return found

    def disk(self) -> DiskTier | None:
        settings = self.settings
        if settings.disk_cache and settings.disk_cache_bytes and not self._disk:
            with Importing():
                from modfs._blocks.disk import DiskTier

            new = DiskTier(settings.disk_cache, settings.disk_cache_bytes, self.counters)
            self._disk.setdefault(None, new)
        return self._disk.get(None)

    def stats(self) -> dict[str, int]:
        counts = {name: round(value) for name, value in dataclasses.asdict(self.counters).items()}
        counts["wasted_prefetch_bytes"] += self.ram.unread_prefetch_bytes()
        return {**counts, "cached_bytes": self.ram.cached_bytes()}

    def invalidate(self, url: Url | None) -> None:
        if url is None:
            for store in self.stores():
                store.forget_tree("")
            return
        location = self.locate(url)
        for store in self.stores():
            if store.identity == location.store.identity:
                store.forget(location.path)
                store.forget_tree(location.path)

    def close(self) -> None:
        self.invalidate(None)
        memory.trim()
        connections = [*self._replaced, *self._connections]
        self._connections, self._replaced, self._routes = [], [], {}
        with contextlib.ExitStack() as stack:
            for connection in connections:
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
