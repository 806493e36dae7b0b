"""One store as the rest of the core sees it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from modfs._model.errors import ABSENT, label
from modfs._model.info import Info
from modfs._model.ops import DeleteRequest, WriteRequest
from modfs._model.settings import Settings
from modfs._model.tuning import TUNING
from modfs._runtime import pool
from modfs._store.connection import Connection
from modfs._store.download import Downloader
from modfs._store.driver import Driver
from modfs._store.metadata import MetadataCache
from modfs._store.namespace import FlatDirectories, Namespace, RealDirectories
from modfs._store.upload import CheckedUpload


class Store:
    """``prefix`` turns a path back into a URL. It is empty for plain local paths."""

    def __init__(self, connection: Connection, prefix: str, settings: Settings) -> None:
        ops = connection.ops
        self.connection, self.prefix, self.settings = connection, prefix, settings
        self.traits, self.counters = ops.traits, connection.counters
        self.driver = Driver(connection, prefix)
        self.downloader = Downloader(self.driver)
        self.link, self.run, self.is_native = self.downloader.link, self.driver.run, self.driver.is_local
        self.is_cached = ops.traits.cacheable and not self.is_native
        self.metadata = MetadataCache(connection.scheme, settings.metadata_ttl if self.is_cached else 0)
        self.concurrency = TUNING.files_at_once if self.is_cached else 1
        self.stats_asked = 0
        self.names: Namespace
        if ops.mkdir:
            self.names = RealDirectories(self.driver, self._stat)
        elif ops.list:
            self.names = FlatDirectories(self.driver, self._stat, self.put_marker, self.delete)
        else:
            self.names = Namespace(self.driver, self._stat)
        self.is_flat = isinstance(self.names, FlatDirectories)

    def _stat(self, path: str) -> Info:
        self.stats_asked += 1
        if (known := self.metadata.peek(path)) and known.from_stat and not known.info.is_dir:
            return known.info
        if not self.is_cached:
            return self.driver.stat(path)
        return pool.call(self.metadata.stat, path, lambda: self.driver.stat(path))

    def fresh_stat(self, path: str) -> Info:
        self.expire(path)
        return self.names.stat(path)

    def is_link(self, path: str) -> bool:
        return isinstance(self.names, RealDirectories) and self.names.is_link(path)

    def real_path(self, path: str) -> str:
        return self.names.real_path(path)

    def expire(self, path: str) -> None:
        """Makes the next use of a file ask the store."""
        if self.is_cached:
            pool.call(self.metadata.entries.delete, path)

    def forget(self, path: str) -> None:
        if self.is_cached:  # and a finalizer that closes a local file must take no lock
            pool.call(self._forget, path)

    def _forget(self, path: str) -> None:
        for entries in self.metadata.everywhere():
            entries.delete(path)
        self._drop(path)

    def forget_tree(self, path: str, *, everywhere: bool = False) -> None:
        if self.is_cached:
            for entries in self.metadata.everywhere() if everywhere else [self.metadata.entries]:
                pool.call(entries.clear)
            pool.call(self._drop_tree, path)

    def _drop(self, path: str) -> None:
        """Lets a subclass that keeps a file's bytes free them."""

    def _drop_tree(self, path: str) -> None:
        """The same, for all the files whose paths start so."""

    @contextlib.contextmanager
    def changing(self, *paths: str) -> Iterator[None]:
        """Forgets the paths afterwards, even after a failure, which may have taken effect."""
        try:
            yield
        finally:
            for path in paths:
                self.forget(path)

    def start_upload(self, op: str, path: str, request: WriteRequest) -> CheckedUpload:
        if self.connection.properties:
            request = dataclasses.replace(request, properties=self.properties_for(None, request.properties))
        return CheckedUpload(self.downloader, op, path, request, self.forget)

    def properties_for(
        self, kept: Mapping[str, str] | None, given: Mapping[str, str] | None
    ) -> Mapping[str, str] | None:
        """A call's own beat the scheme's, which beat those that the object had."""
        merged = {name: value for name, value in (kept or {}).items() if name in self.traits.properties}
        for layer in (self.connection.properties, given or {}):
            if "kms_key" in layer or layer.get("encryption", merged.get("encryption")) != merged.get(
                "encryption"
            ):
                merged = {
                    name: value for name, value in merged.items() if name not in ("kms_key", "encryption")
                }
            merged |= layer
        return merged or None

    def put_marker(self, directory: str) -> None:
        self.start_upload("create", directory, WriteRequest()).commit()

    def delete(self, path: str, version: str | None = None) -> None:
        self.run(self._delete, path, version)

    def _delete(self, path: str, version: str | None) -> None:
        attempts, request = self.connection.attempts(), DeleteRequest(if_version=version)
        with self.changing(path):
            try:
                attempts.run(lambda: self.driver.once("delete", path, path, request))
            except FileNotFoundError:
                if not attempts.failures:  # otherwise the try whose reply was lost did it
                    raise

    def delete_many(self, paths: Sequence[str]) -> dict[str, Exception]:
        """Returns the failures by path. A file that is already gone is none."""
        driver, failures = self.driver, dict[str, Exception]()
        if len(paths) > 1 and driver.has("delete_many"):
            with self.changing(*paths):
                refused = self.connection.retry(lambda: driver.once("delete_many", paths[0], paths))
            # One by one, these get retries and errors of their own.
            errors = driver.expect("delete_many", paths[0], refused, Mapping)  # type: ignore[type-abstract]
            paths = [path for path, error in errors.items() if not isinstance(error, ABSENT)]
        for path in paths:
            try:
                self.delete(path)
            except FileNotFoundError:
                pass
            except OSError as error:
                failures[path] = label(error, self.prefix + path)
        return failures
