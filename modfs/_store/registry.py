"""Finds plugins: those registered by hand, then entry points, then the fallback."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from modfs._model.errors import PluginError, UnknownSchemeError
from modfs._model.ops import API_VERSION, Ops, Plugin
from modfs._model.urls import SCHEME
from modfs._store.connection import check_ops

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "modfs.plugins"
# This names the entry point of the module modfs_plugins.fallback. It is not a valid scheme, so it cannot
# clash with one.
_FALLBACK = "_fallback"

_scanned: tuple[list[str], dict[str, list[EntryPoint]]] | None = None


def _entry_points(*, rescan: bool = False) -> dict[str, list[EntryPoint]]:
    global _scanned
    if rescan or _scanned is None or _scanned[0] != sys.path:
        from importlib.metadata import entry_points

        found: dict[str, list[EntryPoint]] = {}
        for entry in entry_points(group=GROUP):
            found.setdefault(entry.name.lower(), []).append(entry)
        _scanned = (list(sys.path), found)
    return _scanned[1]


def _origin(entry: EntryPoint) -> str:
    return f"{entry.value} from {entry.dist.name}" if entry.dist else entry.value


def check_plugin(plugin: object, origin: str) -> Plugin:
    if not isinstance(plugin, Plugin):
        raise PluginError(f"{origin} is a {type(plugin).__name__}, not a modfs.plugin.Plugin")
    name = f"the {plugin.scheme!r} plugin ({origin})"
    if (
        not isinstance(plugin.scheme, str)
        or not SCHEME.fullmatch(plugin.scheme)
        or not plugin.scheme.islower()
    ):
        raise PluginError(f"{name} needs a scheme of lower-case letters, digits, '+', '-' and '.'")
    if not isinstance(plugin.api_version, int) or not 1 <= plugin.api_version <= API_VERSION:
        raise PluginError(
            f"{name} needs plugin API version {plugin.api_version!r}, and this modfs has version "
            f"{API_VERSION}; upgrade modfs"
        )
    if isinstance(plugin.ops, Ops) or not callable(plugin.ops):
        check_ops(plugin.scheme, plugin.ops)
    return plugin


def _load(scheme: str, entries: list[EntryPoint]) -> Any:
    if len(entries) > 1:
        rivals = " and ".join(sorted(map(_origin, entries)))
        raise PluginError(
            f"the scheme {scheme!r} is a duplicate, claimed by {rivals}; uninstall one, or choose with "
            "register(plugin, replace=True)"
        )
    try:
        return entries[0].load()
    except Exception as error:
        raise PluginError(
            f"the {scheme!r} plugin ({_origin(entries[0])}) failed to import: {error!r}"
        ) from error


def _fallback() -> Any:
    entries = _entry_points().get(_FALLBACK)
    return _load(_FALLBACK, entries) if entries else None


class Registry:
    def __init__(self, remotes: Mapping[str, str]) -> None:
        #: This maps each of the config file's remotes to a scheme. A remote uses that scheme's plugin, with
        #: options of its own.
        self.remotes = remotes
        self.registered: dict[str, Plugin] = {}
        #: These schemes came from an earlier default FileSystem. Each may be registered once more without
        #: ``replace``.
        self.inherited: set[str] = set()

    def register(self, plugin: Plugin, *, replace: bool) -> None:
        scheme = check_plugin(plugin, "passed to register").scheme
        if (
            not replace
            and scheme not in self.inherited
            and (scheme in self.registered or scheme in self.remotes or scheme in _entry_points())
        ):
            raise PluginError(
                f"the {scheme!r} plugin is a duplicate: {self.origin(scheme)} has that scheme; "
                "pass replace=True to take it over"
            )
        self.registered[scheme] = plugin
        self.inherited.discard(scheme)

    def schemes(self) -> list[str]:
        from_fallback = fallback.own_plugins() if (fallback := _fallback()) else ()
        return sorted({*self.registered, *self.remotes, *_entry_points(), *from_fallback} - {_FALLBACK})

    def origin(self, scheme: str) -> str:
        if scheme in self.remotes:
            return f"a remote for {self.remotes[scheme]}"
        if scheme in self.registered:
            return "a registered plugin"
        found = " and ".join(map(_origin, _entry_points().get(scheme, [])))
        return found or ("modfs" if scheme in self.schemes() else "fsspec")

    def canonical(self, scheme: str) -> str:
        """Returns the one name that stands for all the aliases of a scheme.

        Two names for one store must not look like two stores, or a move could delete its own copy.
        """
        if scheme in self.registered or scheme in _entry_points() or not (fallback := _fallback()):
            return scheme
        return str(fallback.canonical(scheme))

    def spelling(self, scheme: str) -> str:
        """Returns the name of the scheme that is used in the URLs which we give back."""
        canonical = self.canonical(scheme)
        return scheme if canonical != scheme and canonical in _fallback().own_plugins() else canonical

    def find(self, scheme: str) -> Plugin:
        if scheme in self.remotes:
            return self.find(self.canonical(self.remotes[scheme]))
        if scheme in self.registered:
            return self.registered[scheme]
        if entries := _entry_points().get(scheme) or _entry_points(rescan=True).get(scheme):
            plugin = check_plugin(_load(scheme, entries), _origin(entries[0]))
            if plugin.scheme != scheme:
                raise PluginError(f"the entry point {scheme!r} leads to the {plugin.scheme!r} plugin")
            return plugin
        fallback = _fallback()
        if fallback and (bridged := fallback.find(scheme)):
            return check_plugin(bridged, "fsspec")
        raise self._unknown(scheme)

    def require(self, scheme: str) -> None:
        """Raises if no plugin has the scheme. It loads none, and so is cheaper than ``find``."""
        scheme = self.remotes.get(scheme, scheme)
        if self.canonical(scheme) not in self.schemes():
            fallback = _fallback()
            if not fallback or scheme not in fallback.schemes():
                raise self._unknown(scheme)

    def check_remote_names(self) -> None:
        """A remote that took the name of a scheme would send that scheme's URLs to another store."""
        plain = Registry({})
        for name in self.remotes:
            if plain.canonical(name) in plain.schemes():
                raise ValueError(f"[remotes.{name}] has the name of a scheme; choose another")

    def _unknown(self, scheme: str) -> UnknownSchemeError:
        known, fallback = self.schemes(), _fallback()
        closest = difflib.get_close_matches(scheme, known, 1, 0.5)
        closest = closest or difflib.get_close_matches(scheme, fallback.schemes() if fallback else [], 1)
        hint = f" Did you mean {closest[0]!r}?" if closest else ""
        return UnknownSchemeError(
            f"unknown scheme {scheme!r}.{hint} The known ones are {', '.join(known)}, and fsspec's protocols"
        )
