"""One store as the rest of the core sees it: the layers, put together."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from modfs._errors import ABSENT, FileChangedError, label, os_error
from modfs._info import Info, located
from modfs._layers.connection import Connection
from modfs._layers.download import Downloader
from modfs._layers.driver import Driver
from modfs._layers.metadata import MetadataCache
from modfs._layers.namespace import FlatDirectories, Namespace, RealDirectories
from modfs._ops import DeleteRequest, Upload, WriteRequest
from modfs._settings import Settings
from modfs.cache._prefetch import Prefetcher
from modfs.cache._readahead import Shares
from modfs.cache._store import BlockStore

if TYPE_CHECKING:
    from modfs.cache._disk import DiskCache


class Caches(NamedTuple):
    """What all the stores of one FileSystem share."""

    store: BlockStore
    shares: Shares
    disk: DiskCache | None


class Backend:
    """``prefix`` turns a path back into a URL. It is empty for plain local paths."""

    def __init__(self, connection: Connection, prefix: str, settings: Settings, caches: Caches) -> None:
        ops = connection.ops
        store, self.shares, disk = caches
        self.connection, self.prefix, self.settings, self.store = connection, prefix, settings, store
        self.traits, self.counters = ops.traits, connection.counters
        self.disk = disk if ops.store_id is not None and ops.traits.cacheable else None
        self.driver = Driver(connection, prefix)
        self.downloader = Downloader(self.driver)
        self.prefetcher = Prefetcher(store, self.downloader.link)
        self.is_native = ops.open is not None
        self.is_cached = ops.traits.cacheable and not self.is_native
        self.metadata = MetadataCache(connection.scheme, settings.metadata_ttl if self.is_cached else 0)
        self.concurrency = 64 if self.is_cached else 1
        self.names: Namespace
        if ops.mkdir:
            self.names = RealDirectories(self.driver, self._stat)
        elif ops.list:
            self.names = FlatDirectories(self.driver, self._stat, self.put_marker, self.delete)
        else:
            self.names = Namespace(self.driver, self._stat)
        self.is_flat = isinstance(self.names, FlatDirectories)

    def _stat(self, path: str) -> Info:
        return self.metadata.stat(path, lambda: self.driver.stat(path))

    def fresh_stat(self, path: str) -> Info:
        self.metadata.entries.delete(path)
        return self.names.stat(path)

    def is_link(self, path: str) -> bool:
        return isinstance(self.names, RealDirectories) and self.names.is_link(path)

    def real_path(self, path: str) -> str:
        return self.names.real_path(path) if isinstance(self.names, RealDirectories) else path

    def forget(self, path: str) -> None:
        if not self.is_cached:  # and a finalizer that closes a local file must take no lock
            return
        for entries in self.metadata.everywhere():
            entries.delete(path)
        self.store.invalidate((self, path))

    def forget_tree(self, path: str, *, everywhere: bool = False) -> None:
        for entries in self.metadata.everywhere() if everywhere else [self.metadata.entries]:
            entries.clear()
        for key in self.store.keys():  # noqa: SIM118
            if isinstance(key, tuple) and key[0] is self and key[1].startswith(path):
                self.store.invalidate(key)

    @contextlib.contextmanager
    def changing(self, *paths: str) -> Iterator[None]:
        """Forgets the paths afterwards, even after a failure, which may have taken effect."""
        try:
            yield
        finally:
            for path in paths:
                self.forget(path)

    def start_upload(self, op: str, path: str, request: WriteRequest) -> Upload:
        return self.driver.expect(op, path, self.driver.call(op, path, request), Upload)  # type: ignore[type-abstract]

    def commit(self, path: str, upload: Upload) -> Info:
        attempts = self.connection.attempts()
        with self.changing(path):
            try:
                info = attempts.run(lambda: self.driver.guarded("create", path, upload.commit))
            except (FileExistsError, FileChangedError) as conflict:
                if not attempts.failures:
                    raise
                reason = "a commit got no reply and its repeat met a conflict, so it may have succeeded"
                raise os_error(errno.EIO, self.prefix + path, reason) from conflict
        self.driver.count("commit", path)
        return self.driver.checked_info("create", path, info)

    def put_marker(self, directory: str) -> None:
        self.commit(directory, self.start_upload("create", directory, WriteRequest()))

    def delete(self, path: str, version: str | None = None) -> None:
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


class Place(NamedTuple):
    """A URL, resolved."""

    backend: Backend
    path: str

    @property
    def url(self) -> str:
        return self.backend.prefix + self.path

    def describe(self, info: Info) -> Info:
        return located(info, self.backend.prefix + self.path)
