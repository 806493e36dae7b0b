"""Finds out why a URL fails or is slow. It only reads."""

from __future__ import annotations

import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from modfs._api.engine import Engine
from modfs._api.filesystem import FileSystem
from modfs._api.options import Source
from modfs._cli.config import shown
from modfs._cli.console import Console, human_size
from modfs._model.errors import PluginError, describe
from modfs._model.info import DIRECTORY, Info
from modfs._model.tuning import MIB
from modfs._model.urls import as_directory, redact
from modfs._runtime.tasks import flatten, wait

_TIMEOUT_SECONDS = 10.0
_SAMPLE_SECONDS = 3.0
_SAMPLE_BYTES = 256 * MIB
_ROUND_TRIPS = 5
_ENTRIES = 1000


class _NotTriedError(Exception):
    pass


class _Doctor:
    def __init__(self, console: Console) -> None:
        settings = console.fs._engine.settings
        # The disk cache is off, since it would write files and hide the network's speed. The timeout is
        # short, so that the user does not wait through all the retries.
        settings = replace(settings, disk_cache=None, timeout=min(settings.timeout, _TIMEOUT_SECONDS))
        self._console, self._url, self._fs = console, console.args.url, FileSystem._over(Engine(settings))
        self._found: Info | None = None
        # This is the size and URL of the largest file seen so far, which the read checks use.
        self._sample: tuple[int, str] | None = None
        self.has_failed = False

    def check(self, name: str, probe: Callable[[], Any]) -> bool:
        try:
            outcome, text = "ok", probe()
        except _NotTriedError as reason:
            outcome, text = "not tried", str(reason)
        except (OSError, ValueError, PluginError) as error:
            outcome, text, self.has_failed = "failed", describe(error), True
        start = "" if outcome == "ok" else f"{outcome.upper()}: "
        self._console.say(
            f"{name + ':':13}{start}{text}", {"check": name, "outcome": outcome, "detail": text}
        )
        return outcome == "ok"

    def run(self) -> None:
        if self.check("plugin", self._plugin):
            self.check("options", self._options)
            self.check("endpoint", self._endpoint)
            self.check("proxy", self._proxy)
            self.check("stat", self._stat)
            # This comes after the stat, because plugins find their credentials on first use.
            self.check("credentials", self._caller)
            self.check("list", self._list)
            if self.check("read", self._read):
                self.check("latency", self._latency)
                self.check("throughput", self._throughput)

    def _plugin(self) -> str:
        self._location = self._fs._engine.locate(self._url)
        scheme = self._location.store.connection.scheme
        return f"{scheme} ({self._fs._engine.registry.origin(scheme)})"

    def _options(self) -> str:
        engine = self._fs._engine
        tables, options = engine.options_for(self._url)
        if not options:
            return "none"
        keys = " and ".join(dict.fromkeys(redact(table.key) for table in tables))
        source = f", with {engine.settings.file}" if tables[0].source == Source.FILE else ""
        return f"for {keys}{source}: {json.dumps(shown('', options), default=str)}"

    def _address(self) -> str:
        return self._location.store.ops.store_id or self._location.url

    def _endpoint(self) -> str:
        return redact(self._address())

    def _proxy(self) -> str:
        if not self._address().startswith(("http://", "https://")):
            raise _NotTriedError("the endpoint is no web address")
        from modfs._runtime.routes import find_route, split_url

        proxy = find_route(split_url(self._address())[0], None, use_proxy=True).proxy
        return proxy.rpartition("@")[2] or "none"

    def _caller(self) -> str:
        if not self._location.store.has("caller"):
            raise _NotTriedError("the plugin does not say")
        return str(wait(self._location.store.call("caller", self._location.path)))

    def _stat(self) -> str:
        self._found = self._fs.stat(self._url)
        if self._found.is_dir:
            return "allowed; it is a directory"
        self._sample = (self._found.size or 0, self._url)
        return f"allowed; it is a file of {human_size(self._found.size or 0)}"

    def _list(self) -> str:
        store, path = self._location.store, self._location.path
        if not store.has("list"):
            raise _NotTriedError("the scheme has no listings")
        # A user who has permission to list but not to read cannot stat a directory. So if the stat failed, a
        # listing has to show whether this is a directory.
        if self._found is None:
            with contextlib.suppress(OSError):
                if next(flatten(store.children(path)), None):
                    self._found = DIRECTORY
        if self._sample or (self._found is None and not store.names_directory(path)):
            parent, slash, _ = path.rpartition("/")
            next(flatten(store.children((parent + slash) or ".")), None)
            return "allowed, on its directory"
        entries = list(itertools.islice(flatten(store.descendants(path, follow_links=False)), _ENTRIES))
        base = as_directory(self._location.url)
        files = [(info.size, base + name) for name, info in entries if info.size and not info.is_dir]
        self._sample = max(files, default=None)
        or_more = " or more" if len(entries) == _ENTRIES else ""
        return f"allowed; {len(entries)}{or_more} entries"

    def _read(self) -> str:
        if not self._sample and (self._found or self._location.store.names_directory(self._location.path)):
            raise _NotTriedError("there is no file to read here; name one")
        self._sample = self._sample or (0, self._url)
        self._fs.read_bytes(self._sample[1], 0, 1)
        return f"allowed, on {redact(self._sample[1])}"

    def _latency(self) -> str:
        assert self._sample
        seconds = []
        for _ in range(_ROUND_TRIPS):
            self._fs.invalidate()
            began = time.perf_counter()
            self._fs.read_bytes(self._sample[1], 0, 1)
            seconds.append(time.perf_counter() - began)
        return f"{statistics.median(seconds) * 1000:.1f} ms for a small read, the median of {_ROUND_TRIPS}"

    def _throughput(self) -> str:
        assert self._sample
        self._fs.invalidate()
        size, began = 0, time.perf_counter()
        with self._fs.open(self._sample[1], "rb") as file:
            while (
                size < _SAMPLE_BYTES
                and time.perf_counter() - began < _SAMPLE_SECONDS
                and (piece := file.read(MIB))
            ):
                size += len(piece)
            rate = size / (time.perf_counter() - began)
        is_small_file = size == self._sample[0] and size < _SAMPLE_BYTES // 8
        caveat = "; a larger file would tell more" if is_small_file else ""
        retries = self._fs.stats()["retries"]
        return f"{human_size(rate)}/s over {human_size(size)}, with {retries} retries in all{caveat}"


def run(console: Console) -> int:
    (doctor := _Doctor(console)).run()
    return int(doctor.has_failed)
