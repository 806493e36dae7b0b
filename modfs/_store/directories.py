"""Directories: the real ones of a file system, and the emulated ones of a flat store."""

from __future__ import annotations

import contextlib
import errno
import functools
from typing import Any

from modfs._model.errors import ABSENT, MissingBucketError
from modfs._model.info import DIRECTORY, MARKER_WITH_DATA, SOME_FILE, Info
from modfs._model.ops import ListRequest, Page
from modfs._model.urls import LOCAL_SCHEME, as_directory, bucket_of, parent_of, redact
from modfs._runtime.tasks import Coro
from modfs._store import deletes
from modfs._store.connection import Connection
from modfs._store.driver import Listing
from modfs._store.listing import collect, rolled_up
from modfs._store.store import Enters, Location, Store
from modfs._store.upload import put_marker


def kind_of_store(connection: Connection) -> type[Store]:
    ops = connection.connect()
    if connection.scheme == LOCAL_SCHEME and ops is connection.plugin.ops and ops.open and ops.mkdir:
        return LocalStore
    return TreeStore if ops.mkdir else FlatStore if ops.list else Store


class TreeStore(Store):
    async def stat(self, path: str) -> Info:
        info = await self.stat_file(bare(path))
        if path.endswith("/") and not info.is_dir:
            raise self.error(errno.ENOTDIR, path)
        return info

    def names_directory(self, path: str) -> bool:
        return path.endswith("/")

    async def is_protected(self, path: str) -> bool:
        real = (await self.real_path(path)).strip("/")
        return "/" not in real if self.traits.hosts else not real

    async def is_link(self, path: str) -> bool:
        return self.has("is_link") and bool(await self.call("is_link", bare(path)))

    async def real_path(self, path: str) -> str:
        return await super().real_path(path) if self.has("real_path") else bare(path)

    def descendants(self, path: str, *, follow_links: bool = True, names_only: bool = False) -> Listing:
        if self.has("list_recursive") and not self.has("is_link"):
            return self.pages("list_recursive", as_directory(path))
        return self._walk(as_directory(path), lambda *_: True, follow_links, names_only)

    def everything_in(self, directory: str, enters: Enters, *, is_deep: bool) -> Listing:
        if is_deep and self.has("list_recursive") and not self.has("is_link"):
            return self.pages("list_recursive", directory)
        return self._walk(directory, enters, follow_links=True, names_only=False)

    async def _walk(self, root: str, enters: Enters, follow_links: bool, names_only: bool) -> Listing:
        # Each pending folder comes with a tuple of real paths. The tuple has the directory of each link that
        # was followed on the way, and ends with the folder itself. These paths reveal a link that leads back
        # to an ancestor.
        pending: list[tuple[str, tuple[str, ...]]] = [
            ("", (as_directory(await self.real_path(root or ".")),))
        ]
        while pending:
            folder, ancestors = pending.pop()
            # The folder is listed completely first, so that the caller may delete what it is given.
            entries = await collect(self.children(root + folder, names_only=names_only))
            batch = [(folder + name, info) for name, info in entries if not info.is_dir]
            for name, info in [entry for entry in entries if entry[1].is_dir]:
                child = folder + name
                is_link = await self.is_link(root + child)
                if not enters(child, is_link):
                    pass
                elif not is_link:
                    pending.append((child, (*ancestors[:-1], ancestors[-1] + name)))
                elif not follow_links:
                    child, info = child.removesuffix("/"), Info()
                else:
                    real = as_directory(await self.real_path(root + child))
                    # A link to an ancestor is not followed, because the walk would never end.
                    if not any(each.startswith(real) for each in ancestors):
                        pending.append((child, (*ancestors, real)))
                batch.append((child, info))
            yield batch

    async def mkdir(self, path: str) -> None:
        await self.call("mkdir", bare(path))

    async def makedirs(self, path: str) -> None:
        try:
            await self._mkdir_unless_there(path)
        except FileNotFoundError:
            if not (parent := bare(path).rpartition("/")[0]):
                raise
            await self.makedirs(parent)
            await self._mkdir_unless_there(path)

    async def _mkdir_unless_there(self, path: str) -> None:
        try:
            await self.mkdir(path)
        except OSError as error:
            # A read-only or forbidden parent may be reported in place of "exists".
            if isinstance(error, ABSENT) or not await self.is_dir(path):
                raise

    async def rmdir(self, path: str) -> None:
        await self.call("rmdir", bare(path))


class LocalStore(TreeStore):
    """The local disk. Its ops take microseconds, so they are not retried, timed, counted or shared."""

    def once(self, op: str, path: str, /, *args: Any) -> Coro[Any]:
        if (action := getattr(self.ops, op)) is None:
            self.require(op, path)
        return self.guarded(op, path, action, *args)

    def call(self, op: str, path: str, /, *args: Any) -> Coro[Any]:
        return self.once(op, path, path, *args)

    async def stat(self, path: str) -> Info:
        """The system itself refuses a file's name with a last slash."""
        return await self.guarded("stat", path, self.ops.stat, path)  # type: ignore[no-any-return, arg-type]

    def children(self, path: str, prefix: str = "", *, names_only: bool = False) -> Listing:
        if names_only and not prefix and self.ops.walk:
            return self._names(path)
        return super().children(path, prefix, names_only=names_only)

    async def _names(self, path: str) -> Listing:
        """The first step of a walk lists a folder without making an Info for each name."""
        steps = self.ops.walk(path or ".")  # type: ignore[misc]
        _, folders, files = await self.guarded("walk", path, next, steps)
        yield [(name + "/", DIRECTORY) for name in folders] + [(name, SOME_FILE) for name in files]


class FlatStore(Store):
    """A directory exists while a key or its ``dir/`` marker lies under it."""

    is_flat = True

    @functools.cached_property
    def _root_depth(self) -> int:
        """A host and a bucket each take one leading segment of a path."""
        return self.traits.hosts + self.traits.buckets

    def _holds_buckets(self, path: str) -> bool:
        return not path and self.has("list_buckets")

    def _is_bucket(self, path: str) -> bool:
        return bool(path) and self.traits.buckets and self._is_root(path)

    def _is_root(self, path: str) -> bool:
        depth = self._root_depth
        if path.startswith("arn:"):  # The ARN of an S3 access point names a bucket, but has two segments.
            depth += bucket_of(path).count("/")
        return path.removesuffix("/").count("/") < depth or not path

    def names_directory(self, path: str) -> bool:
        return path.endswith("/") or self._is_root(path)

    async def _has_directory(self, path: str) -> bool:
        """Raises FileNotFoundError only for a missing bucket."""
        if self._holds_buckets(path):
            return True
        return bool(await collect(self.pages("list", as_directory(path), limit=1), 1)) or self._is_root(path)

    async def stat(self, path: str) -> Info:
        if self.names_directory(path):
            if not await self._has_directory(path):
                raise self.error(errno.ENOENT, path)
            return DIRECTORY
        try:
            return await self.stat_file(path)
        except FileNotFoundError:
            # The store has said that there is no such file. Many users may read but not list, so a refused
            # listing must not replace that error.
            with contextlib.suppress(PermissionError):
                if await self._has_directory(path):
                    return DIRECTORY
            raise

    async def is_file(self, path: str) -> bool:
        try:
            return not self.names_directory(path) and not (await self.stat_file(path)).is_dir
        except FileNotFoundError:
            return False

    async def is_dir(self, path: str) -> bool:
        """A file of the same name wins. The listing comes first, since it alone answers for most names."""
        if self.trusted(Location(self, path)):
            return False
        try:
            return await self._has_directory(path) and not await self.is_file(path)
        except FileNotFoundError:
            return False
        except OSError as error:
            # Many users may read but not list.
            if isinstance(error, PermissionError) and await self.is_file(path):
                return False
            error.filename = redact(self.prefix + path)
            raise

    async def explain_absence(self, path: str, error: FileNotFoundError) -> OSError:
        try:
            return self.error(errno.EISDIR, path) if await self._has_directory(path) else error
        except FileNotFoundError as no_bucket:
            return MissingBucketError(errno.ENOENT, no_bucket.strerror, redact(self.prefix + path))
        except PermissionError:
            return error

    async def is_surely_absent(self, path: str) -> bool:
        """Looks for a file and a directory of this name in one request, where ``stat`` takes two."""
        if self.names_directory(path):
            return False
        request = ListRequest(prefix=path.rpartition("/")[2], limit=1)
        with contextlib.suppress(PermissionError, FileNotFoundError):
            if isinstance(page := await self.call("list", parent_of(path), request), Page):
                return not (page.entries or page.next_token)
        return False

    async def is_protected(self, path: str) -> bool:
        return self._root_depth > 0 and self._is_root(await self.real_path(path))

    async def _not_a_directory(self, path: str) -> OSError:
        return self.error(errno.ENOTDIR if await self.is_file(path.removesuffix("/")) else errno.ENOENT, path)

    async def _or_missing(self, path: str, entries: Listing, *, with_data: bool = False) -> Listing:
        """Yields the entries, and raises if there is no directory.

        The directory's own marker is left out, unless it holds data and the caller asks for that.
        """
        found = self._is_root(path)
        async for batch in entries:
            found = found or bool(batch)
            yield [entry for entry in batch if entry[0] or (with_data and entry[1] is MARKER_WITH_DATA)]
        if not found:
            raise await self._not_a_directory(path)

    def children(self, path: str, prefix: str = "", *, names_only: bool = False) -> Listing:
        if self._holds_buckets(path):
            return self._buckets_from(prefix)
        entries = rolled_up(self.pages("list", as_directory(path), prefix, names_only=names_only))
        return entries if prefix else self._or_missing(path, entries)

    async def _buckets_from(self, prefix: str) -> Listing:
        yield [entry for entry in await self.buckets() if entry[0].startswith(prefix)]

    def descendants(self, path: str, *, follow_links: bool = True, names_only: bool = False) -> Listing:
        return self._or_missing(path, self._all_keys(as_directory(path), names_only))

    def everything_in(self, directory: str, enters: Enters, *, is_deep: bool) -> Listing:
        keys = self._all_keys(directory, names_only=False) if is_deep else self._by_level(directory, enters)
        return self._or_missing(directory, keys, with_data=True)

    def _all_keys(self, directory: str, names_only: bool) -> Listing:
        if self.has("list_recursive"):
            return self.pages("list_recursive", directory, names_only=names_only)
        return self._by_level(directory, lambda *_: True)

    async def _by_level(self, directory: str, enters: Enters) -> Listing:
        pending = [""]
        while pending:
            folder = pending.pop()
            async for level in rolled_up(self.pages("list", directory + folder)):
                batch = []
                for name, info in level:
                    if name and info.is_dir and enters(folder + name, False):
                        pending.append(folder + name)
                    else:
                        batch.append((folder + name, info))
                yield batch

    async def _find_existing(self, path: str) -> Info | None:
        """Returns the Info of the file or directory that has this name, or None.

        A PermissionError also gives None, so that a user who may write under a prefix but not read it can
        still make a directory there.
        """
        try:
            return await self.stat(path.removesuffix("/"))
        except PermissionError:
            return None
        except FileNotFoundError:
            if self._is_root(path):
                raise
            return None

    async def mkdir(self, path: str) -> None:
        self.require("create", path)
        if self._is_bucket(path) and self.has("make_bucket"):
            if await self.is_dir(path):  # S3 reports success for a bucket that the caller has already.
                raise self.error(errno.EEXIST, path)
            await self.call("make_bucket", path.removesuffix("/"))
            return
        if await self._find_existing(path) or (self._is_root(path) and (await self.stat(path)).is_dir):
            raise self.error(errno.EEXIST, path)
        await put_marker(self, as_directory(path))

    async def makedirs(self, path: str) -> None:
        self.require("create", path)
        if taken := await self._find_existing(path):
            if not taken.is_dir and not (path.endswith("/") and await self._has_directory(path)):
                raise self.error(errno.EEXIST, path)
            return
        if self._is_root(path):
            return
        # Missing parents get markers too, so that they outlive their child as real ones would.
        parents: list[str] = []
        parent = path.removesuffix("/").rpartition("/")[0]
        with contextlib.suppress(PermissionError):
            while parent and not self._is_root(parent) and not await self._has_directory(parent + "/"):
                parents.append(parent + "/")
                parent = parent.rpartition("/")[0]
        await put_marker(self, as_directory(path))
        with contextlib.suppress(PermissionError):
            for marker in parents:
                await put_marker(self, marker)

    async def rmdir(self, path: str) -> None:
        self.require("delete", path)
        directory = as_directory(path)
        if self._is_root(path) and not (self._is_bucket(path) and self.has("remove_bucket")):
            raise self.error(errno.EPERM, path, "the root of this store cannot be removed")
        # This check also protects a container on Azure, which would otherwise be deleted with all its blobs.
        if await collect(self._or_missing(path, self.pages("list", directory, limit=2), with_data=True), 1):
            raise self.error(errno.ENOTEMPTY, path)
        if self._is_root(path):
            await self.call("remove_bucket", path.removesuffix("/"))
        else:
            await deletes.delete(Location(self, directory))


def bare(path: str) -> str:
    """Drops the trailing slashes of a path on a store with real directories. The root keeps its slash."""
    return path.rstrip("/") or path[:1]
