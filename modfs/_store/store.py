"""A store as the rest of the core sees it, and the value that names one of its files."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from modfs._blocks.ram import RamTier
from modfs._model.errors import ABSENT, FileChangedError, MissingBucketError, os_error
from modfs._model.info import Info, located
from modfs._model.ops import with_properties
from modfs._model.settings import Settings
from modfs._model.tuning import TUNING
from modfs._model.urls import as_directory, bucket_of
from modfs._runtime import tasks
from modfs._store import freshness
from modfs._store.connection import Channel, Connection
from modfs._store.driver import Driver, ListedPage, Listing
from modfs._store.freshness import Detail, FileKey, Observation, TrustedVersions
from modfs._store.hedging import Race
from modfs._store.listed import ListedFiles
from modfs._store.retry import retry

if TYPE_CHECKING:
    from modfs._blocks.disk import DiskTier


class Location(NamedTuple):
    """Names a file or a directory. ``version_id`` is set only if the user asked for an old version."""

    store: Store
    path: str
    version_id: str | None = None

    @property
    def url(self) -> str:
        return self.store.prefix + self.path

    @property
    def server(self) -> tuple[Connection, str]:
        """Identifies the server. An op such as ``copy`` is given only paths that are on the same one."""
        return self.store.connection, self.path.partition("/")[0] if self.store.traits.hosts else ""

    @property
    def channel(self) -> Channel:
        return self.store.channel(self.path)

    def shares_store_with(self, other: Location) -> bool:
        """Says whether both locations seem to be in one store, so that equal real paths name one file."""
        return self.store.identity == other.store.identity or self.surely_shares_store_with(other)

    def surely_shares_store_with(self, other: Location) -> bool:
        """Leaves out two remotes with different options, since they may be two tenants of one server."""
        if self.server[1] != other.server[1]:
            return False
        if self.store.connection is other.store.connection:
            return True
        # Options may give a folder a different endpoint for the same bucket, and so a different identity. Its
        # URL still shows whether one location lies inside the other.
        ours, theirs = as_directory(self.url), as_directory(other.url)
        is_one_remote = (self.store.identity, self.store.prefix) == (other.store.identity, other.store.prefix)
        return is_one_remote or ours.startswith(theirs) or theirs.startswith(ours)

    async def looks_like(self, other: Location) -> bool | None:
        """Says whether the other location shows this same file. It returns None if this one is no file."""
        try:
            ours = await self.stat(fresh=True)
        except ABSENT:
            return None
        if ours.is_dir:
            return None
        try:
            theirs = await other.stat(fresh=True)
        except ABSENT:
            return False
        except PermissionError:
            return self.shares_store_with(other)
        return (ours.size, int(ours.mtime or 0), ours.version) == (
            theirs.size,
            int(theirs.mtime or 0),
            theirs.version,
        )

    async def shares_bucket_with(self, other: Location) -> bool:
        if not self.shares_store_with(other):
            return False
        if not (self.store.traits.buckets or self.store.traits.hosts):
            return True
        ours, theirs = await self.store.real_path(self.path), await other.store.real_path(other.path)
        return bucket_of(ours) == bucket_of(theirs)

    def as_directory(self) -> Location:
        """On a flat store, ``a/`` is the directory even if there is also a file ``a``."""
        return self._replace(path=as_directory(self.path))

    def at_version(self, version_id: str | None) -> Location:
        if version_id is None:
            return self
        if not isinstance(version_id, str) or not version_id:
            raise ValueError(f"version_id takes the str in Info.version_id, not {version_id!r}")
        self.store.require("versions", self.path)
        return Location(self.store, self.path, version_id)

    def describe(self, info: Info) -> Info:
        """Returns a copy of the Info for the user, with this URL and name in it."""
        return located(info, self.store.prefix + self.path)

    async def stat(self, *, fresh: bool = False) -> Info:
        """Returns the Info. ``fresh`` ignores the TTL, which is needed if a change depends on the answer."""
        if fresh:
            self.store.distrust(self)
        if self.version_id is None:
            return await self.store.stat(self.path)
        self.store.refuse_directory_name(self.path)
        return await self.store.stat_file(self.path, self.version_id)


Locate = Callable[[str], Location]
#: This is given the name of a subdirectory and whether that is a link, and says whether to list it.
Enters = Callable[[str, bool], bool]


def with_own_options(locate: Locate, location: Location) -> Location:
    """Returns a location that was found below another, with the options of its own folder.

    If those name another endpoint, its file of that name is not the one that was listed, so they are not
    used.
    """
    if not location.store.prefix:
        return location
    found = locate(location.url)
    return (
        location._replace(store=found.store) if found.store.identity == location.store.identity else location
    )


class Store(Driver):
    """The files under one URL prefix, with the caches and the settings that hold there.

    This class serves a store that has no listing, and so no directories. ``directories`` has the other two.
    """

    is_flat = False

    def __init__(
        self,
        connection: Connection,
        prefix: str,
        settings: Settings,
        properties: Mapping[str, str],
        ram: RamTier,
        disk: DiskTier | None,
    ) -> None:
        super().__init__(connection, prefix)
        ops, self.settings = self.ops, settings
        #: Every write here gets these properties, unless the call says otherwise.
        self.properties = properties
        #: Two stores with one identity hold the same files, whatever their options and URLs.
        self.identity = (connection.scheme, ops.store_id if ops.identity is None else ops.identity)
        self.is_cached = ops.traits.cacheable and not self.is_native
        self.concurrency = TUNING.files_at_once if self.is_cached else 1
        # This is true for a cached store that has no links, but in which several paths can name one file. Its
        # cache keys need the real path, which such a store works out from the name alone.
        self._respell = ops.real_path if ops.is_link is None and self.is_cached else None

        self.ram, self.uses_ram = ram, self.is_cached and ram.budget >= ram.block_size
        self.disk = disk if ops.store_id is not None and self.traits.cacheable else None
        self._wants_details = is_trusting = self.is_cached and settings.metadata_ttl > 0
        self.trusted_versions = TrustedVersions(self.identity, settings.metadata_ttl) if is_trusting else None
        #: Other Stores in this process may hold the same files under a metadata_ttl. These are weak
        #: references to the TrustedVersions of them all, since each has to be told of every change.
        self.version_caches = freshness.caches_of(self.identity)
        self.listed = ListedFiles() if self.uses_ram and settings.prefetch is True else None
        # This is created when a listed file is first read.
        self.listing_prefetcher: Any = None

    def error(self, code: int, path: str, reason: str | None = None) -> OSError:
        return os_error(code, self.prefix + path, reason)

    # Names and directories

    async def stat(self, path: str) -> Info:
        return await self.stat_file(path)

    async def is_file(self, path: str) -> bool:
        try:
            return not (await self.stat(path)).is_dir
        except ABSENT:
            return False

    async def is_dir(self, path: str) -> bool:
        try:
            return (await self.stat(path)).is_dir
        except ABSENT:
            return False

    async def is_surely_absent(self, path: str) -> bool:
        return False

    async def is_link(self, path: str) -> bool:
        return False

    async def real_path(self, path: str) -> str:
        if self._respell:
            return self._canonical(path)
        return str(await self.call("real_path", path)) if self.has("real_path") else path

    async def is_protected(self, path: str) -> bool:
        """Says whether the path is a root that must never be removed or moved."""
        return False

    def names_directory(self, path: str) -> bool:
        """Says, without asking the store, whether the path can only name a directory."""
        return False

    def refuse_directory_name(self, path: str) -> None:
        if self.names_directory(path):
            raise self.error(errno.EISDIR, path)

    async def check_file_name(self, path: str) -> None:
        """Refuses a path that names a directory, as missing if that is what the directory is."""
        if self.names_directory(path):
            await self.stat(path)
            raise self.error(errno.EISDIR, path)

    async def explain_absence(self, path: str, error: FileNotFoundError) -> OSError:
        """Returns what to raise when an op found no file at the path."""
        return error

    async def check_bucket(self, path: str) -> None:
        """Raises MissingBucketError if the bucket that holds this missing path is missing too."""
        if isinstance(error := await self.explain_absence(path, FileNotFoundError()), MissingBucketError):
            raise error

    def children(self, path: str, prefix: str = "", *, names_only: bool = False) -> Listing:
        """Yields one level. With a prefix, a missing directory may just come out empty."""
        return self.pages("list", as_directory(path), prefix, names_only=names_only)

    def descendants(self, path: str, *, follow_links: bool = True, names_only: bool = False) -> Listing:
        """Yields all levels. A flat store's directories appear only where they have a marker."""
        return self.children(path)

    def everything_in(self, directory: str, enters: Enters, *, is_deep: bool) -> Listing:
        """Yields all that a copy or a delete of a directory has to know of, links followed.

        ``enters`` is asked about a subdirectory before it is yielded. If ``is_deep`` says that most will be
        entered, a store that can list all levels at once does so without asking.
        """
        return self.children(directory)

    async def down_to(
        self, path: str, depth: int | None, prefix: str = "", *, names_only: bool = False
    ) -> Listing:
        """Yields the names that start with the prefix, down to ``depth`` levels, or all if that is None."""
        if depth is None and not prefix:
            async for batch in self.descendants(path, names_only=names_only):
                yield batch
            return
        first, slash, rest = prefix.partition("/")
        async for batch in self.children(path, first + slash, names_only=names_only):
            yield [] if rest else batch
            for name in [name for name, info in batch if info.is_dir and depth != 1]:
                below = self.down_to(
                    as_directory(path) + name, depth and depth - 1, rest, names_only=names_only
                )
                # The directory may have been deleted since its parent was listed.
                with contextlib.suppress(FileNotFoundError):
                    async for found in below:
                        yield [(name + inner, info) for inner, info in found]

    async def mkdir(self, path: str) -> None:
        self.require("mkdir", path)

    async def makedirs(self, path: str) -> None:
        await self.mkdir(path)

    async def rmdir(self, path: str) -> None:
        self.require("rmdir", path)

    # Freshness

    def _canonical(self, path: str) -> str:
        if not (self._respell and path):
            return path
        try:
            return self.expect("real_path", path, self._respell(path), str)
        except Exception as error:
            self.blame("real_path", path, error)

    def key(self, location: Location) -> FileKey:
        """Names a file in the caches. All the spellings of a path have one key."""
        return self._canonical(location.path) if self._respell else location.path, location.version_id

    def ram_key(self, location: Location) -> tuple[Connection, FileKey]:
        """Names a file in the RAM tier.

        The key includes the connection, because one with other credentials may not be allowed to read the
        file.
        """
        return self.connection, self.key(location)

    def directory_key(self, directory: str) -> str:
        """Returns what the keys of a directory's files start with."""
        return as_directory(self._canonical(directory))

    def trusted(self, location: Location) -> Observation | None:
        """Returns a file's observation if ``metadata_ttl`` still allows its use. It sends no request."""
        return self.trusted_versions.get(self.key(location)) if self.trusted_versions else None

    async def stat_file(self, path: str, version_id: str | None = None) -> Info:
        """Calls the ``stat`` op, unless a trusted or a concurrent call has the answer."""
        if not self.is_cached:
            return await self.stat_op(path, version_id)
        location = Location(self, path, version_id)
        if (known := self.trusted(location)) and known.info and known.detail == Detail.FULL:
            return known.info
        return await tasks.call(self.check, location, freshness.clock())

    async def check(self, location: Location, began: float) -> Info:
        """Runs on the loop. Returns the file's Info from a request that is sent after ``began``."""
        return await self.connection.flights.share(self.key(location), self._check, location, after=began)

    async def _check(self, location: Location) -> Info:
        channel, asked_at = location.channel, freshness.clock()

        # A Race passes ``skip`` to its hedge. A stat has no body, so it ignores the value.
        async def ask(skip: int = 0) -> Info:
            began = time.monotonic()
            info = await self.stat_op(location.path, location.version_id, retries=False)
            channel.link.replied(time.monotonic() - began)
            return info

        async def attempt() -> Info:
            return await Race(channel.link, channel.hedge_budget, self.counters, 0, ask).run(
                ask(), lambda i: i
            )

        try:
            info = await retry(self.connection, attempt)
        except (FileNotFoundError, FileChangedError):
            self.observe(location, None, asked_at)
            raise
        self.observe(location, None if info.is_dir else info, asked_at)
        return info

    def observe(
        self, location: Location, info: Info | None, asked_at: float, detail: Detail = Detail.FULL
    ) -> None:
        """Runs on the loop. Tells every cache that trusts this store what a request has shown."""
        if self.version_caches and self.is_cached:
            self._tell_version_caches([(self.key(location), Observation(info, asked_at, detail))])

    def _tell_version_caches(
        self, observations: Sequence[tuple[FileKey, Observation]], *, is_listing: bool = False
    ) -> None:
        for cache in self._live_version_caches():
            is_own = cache is self.trusted_versions or (is_listing and self.connection in cache.listers)
            cache.update(observations, is_own=is_own)

    def _live_version_caches(self) -> list[TrustedVersions]:
        return [cache for reference in self.version_caches.copy() if (cache := reference())]

    def _void(self, directory: str, before: float, all_levels: bool) -> None:
        for cache in self._live_version_caches():
            cache.void(self.directory_key(directory), before, all_levels=all_levels)

    def _note_listing(self, page: ListedPage) -> None:
        """A listing revalidates each file in it, and a complete one shows that the others are gone."""
        if self.listed:
            self.listed.add(page.directory, page.infos)
        if not self.version_caches or not self.is_cached:
            return
        start = self.directory_key(page.directory)
        files = [info for info in page.infos if info.name and not info.is_dir and not info.name.endswith("/")]
        observations = [
            ((start + info.name, None), freshness.from_listing(info, page.asked_at)) for info in files
        ]
        self._tell_version_caches(observations, is_listing=True)
        if page.complete_since is not None:
            self._void(page.directory, page.complete_since, page.is_recursive)

    def distrust(self, location: Location) -> None:
        """Makes the next use of a file revalidate it. Its cached bytes stay, in case it is unchanged."""
        if self.version_caches and self.is_cached:
            tasks.do(self.observe, location, None, freshness.clock())

    def forget(self, *paths: str) -> None:
        """Drops the trusted versions of files, and their bytes in the RAM tier.

        This has to follow every change, even one that has failed, since that may have taken effect.
        """
        for path in paths if self.is_cached else ():
            tasks.do(self._forget, Location(self, path))

    def _forget(self, location: Location) -> None:
        self.distrust(location)
        for cache in self._live_version_caches():
            cache.note_own_change(self.key(location))
        self.ram.invalidate(self.ram_key(location))

    def forget_tree(self, directory: str) -> None:
        if self.is_cached:
            tasks.do(self._forget_tree, as_directory(directory))

    def _forget_tree(self, directory: str) -> None:
        self._void(directory, freshness.clock(), all_levels=True)
        start = self.directory_key(directory)
        for key in list(self.ram.files):
            if isinstance(key, tuple) and key[0] is self.connection and key[1][0].startswith(start):
                self.ram.invalidate(key)

    # Changes

    def properties_for(
        self, kept: Mapping[str, str] | None, given: Mapping[str, str] | None
    ) -> Mapping[str, str] | None:
        """Merges three sets of properties.

        Those of the call (``given``) override the configured ones (``self.properties``), which override the
        object's own (``kept``).
        """
        merged = {name: value for name, value in (kept or {}).items() if name in self.traits.properties}
        for layer in (self.properties, given or {}):
            merged = with_properties(merged, layer)
        return merged or None
