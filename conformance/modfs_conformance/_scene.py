"""The Scene that each case is given.

The same case must run on any scheme, even a read-only one. So it creates its files through the Scene, which
gives it a fresh folder and uses whatever means of writing the Target offers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import multiprocessing
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import modfs
from modfs._runtime.tasks import flatten, wait
from modfs._store import deletes
from modfs._store.store import Location
from modfs._store.upload import CheckedUpload, start_upload
from modfs.plugin import Ops, WriteRequest
from modfs_conformance._harness import SkipError, Target, holds, noise


def lacking(ops: Ops, needs: Sequence[str]) -> str | None:
    """Returns the reason to skip a case with these needs, or None if the plugin meets them all."""
    for need in needs:
        # A trait and an op are both called "versions". The need "versions" asks for the trait, so the need
        # "history" asks for the op.
        if need == "history":
            if ops.versions is None:
                return "the plugin has no op 'versions'"
        elif hasattr(ops.traits, need):
            if not getattr(ops.traits, need):
                return f"the plugin lacks the trait {need!r}, or declines it on this store"
        elif need == "flat":
            if ops.mkdir:
                return "the plugin declares real directories with the op 'mkdir'"
        elif getattr(ops, need) is None:
            return f"the plugin has no op {need!r}"
    return None


def filesystem_for(target: Target, caches: str) -> modfs.FileSystem:
    settings: dict[str, Any] = {"cache_bytes": "64MiB", "metadata_ttl": 60, **target.settings}
    if caches == "fresh":
        settings["metadata_ttl"] = 0
    if caches == "uncached":
        settings |= {"cache_bytes": 0, "metadata_ttl": 0, "disk_cache": ""}
    scheme = target.url.partition("://")[0] if "://" in target.url else "file"
    options = {**settings.pop("options", {}), **({scheme: target.options} if target.options else {})}
    filesystem = modfs.FileSystem(**settings, options=options)
    if target.plugin:
        filesystem.register(target.plugin, replace=True)
    return filesystem


_CONDITIONS = {
    "exclusive_create": WriteRequest(exclusive=True),
    "conditional_write": WriteRequest(if_version="1"),
}
_declined = weakref.WeakKeyDictionary[object, dict[str, Any]]()


class _Upload:
    """An upload whose steps block."""

    def __init__(self, upload: CheckedUpload) -> None:
        self._upload = upload

    def write(self, data: bytes | bytearray | memoryview) -> None:
        wait(self._upload.write(data))

    def commit(self) -> modfs.Info:
        return wait(self._upload.commit())

    def abort(self) -> None:
        wait(self._upload.abort())


class Scene:
    """One case's folder on the store, with helpers that take names relative to it."""

    def __init__(self, target: Target, filesystem: modfs.FileSystem, folder: str) -> None:
        self.fs, self._target, self._folder = filesystem, target, folder
        self.root = join(target.url, folder)
        self.store, self._path, _ = filesystem._engine.locate(self.root)
        self.ops = self.store.ops
        self.traits = self.ops.traits
        self.is_flat = self.ops.mkdir is None
        self._made: list[str] = []

    def another_filesystem(self) -> modfs.FileSystem:
        """Returns a FileSystem that has its own connection, and revalidates whatever it has cached."""
        return filesystem_for(self._target, "fresh")

    @contextlib.contextmanager
    def elsewhere(self) -> Iterator[Scene | None]:
        """Gives this folder on a new connection, or None if each connection has a store of its own."""
        with self.another_filesystem() as filesystem:
            other = Scene(self._target, filesystem, self._folder)
            yield other if filesystem.exists(self.root) else None

    @contextlib.contextmanager
    def forked(self, work: Callable[[], object]) -> Iterator[None]:
        """Runs ``work`` in a forked child beside the block, and then raises what went wrong there."""
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe(duplex=False)

        def report() -> None:
            try:
                work()
            except Exception as error:
                theirs.send(f"{type(error).__name__}: {error}"[:1000])

        child = context.Process(target=report)
        # Newer versions of Python warn when a process that has threads forks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()
        with ours, theirs:
            try:
                yield
                child.join(max(10, 3 * self.store.connection.timeout))
                code = child.exitcode
            finally:
                child.kill()
            failure = (
                ours.recv() if ours.poll() else "a hang" if code is None else code and f"exit code {code}"
            )
        holds(not failure, "the plugin to work in a forked child", failure)

    def delete_many(self, *names: str) -> dict[str, Exception]:
        return wait(deletes.delete_many(self.store, dict.fromkeys(map(self.path, names))))

    def call(self, op: str, path: str, *args: object) -> Any:
        """Calls an op with retries, and with none of the caches."""
        return wait(self.store.call(op, path, *args))

    def entries(self, op: str, directory: str, *args: Any, **hints: Any) -> Iterator[tuple[str, modfs.Info]]:
        return flatten(self.store.pages(op, directory, *args, **hints))

    def start_upload(self, op: str, path: str, request: WriteRequest) -> _Upload:
        return _Upload(wait(start_upload(Location(self.store, path), op, request)))

    def url(self, name: str) -> str:
        return f"{self.root}/{name}"

    def path(self, name: str) -> str:
        """Returns the path that the plugin's ops take for this name."""
        return f"{self._path}/{name}"

    def relative(self, urls: Sequence[str]) -> list[str]:
        return [url.removeprefix(self.root + "/") for url in urls]

    def require(self, *needs: str) -> None:
        if reason := lacking(self.ops, needs):
            raise SkipError(reason)

    def require_append(self) -> None:
        if not self.ops.open:
            self.require("conditional_write", "exclusive_create")

    def append(self, name: str, data: bytes = b"") -> None:
        self.require_append()
        with self.fs.open(self.url(name), "ab") as file:
            file.write(data)

    def info(self, name: str) -> modfs.Info:
        """Returns the file's Info from the store, bypassing the caches."""
        self.fs.invalidate(self.url(name))
        return self.fs.stat(self.url(name))

    def put(self, name: str, data: bytes = b"") -> str:
        """Makes a file exist, by whatever means the scheme has."""
        target, url = self._target, self.url(name)
        if target.seed:
            target.seed(f"{self._folder}/{name}", data)
        elif target.seed_url:
            copy = join(target.seed_url, f"{self._folder}/{name}")
            self.fs.makedirs(copy.rpartition("/")[0])
            self.fs.write_bytes(copy, data)
        else:
            if "/" in name and not self.is_flat:
                self.fs.makedirs(url.rpartition("/")[0])
            self.fs.write_bytes(url, data)
            return url
        self.fs.invalidate(url)
        return url

    def build(self, layout: str) -> None:
        """Creates each item of a layout: ``d/`` is a directory, ``f`` an empty file, ``f=4`` has 4 bytes."""
        for item in layout.split():
            name, _, size = item.partition("=")
            if name.endswith("/"):
                self.require("list", "create")
                self.fs.makedirs(self.url(name))
            else:
                self.put(name, noise(int(size or 0)))

    def tree(self, under: str = "") -> list[str]:
        """Returns the sorted names at every level of a folder, with a slash after each directory."""
        top = self.url(under).removesuffix("/")
        names = []
        for folder, folders, files in self.fs.walk(top):
            base = (folder.removesuffix("/") + "/").removeprefix(top + "/")
            names += [base + name for name in files] + [f"{base}{name}/" for name in folders]
        return sorted(names)

    def content(self, name: str) -> bytes:
        """Returns the file's bytes from the store, bypassing the caches."""
        self.fs.invalidate(self.url(name))
        return self.fs.read_bytes(self.url(name))

    def learn_what_is_declined(self) -> None:
        """Takes away the traits that the plugin declares, but refuses to honour on this store.

        One plugin may serve many stores, as s3 does, and learn only from the store that it has no conditions.
        """
        if self.store not in _declined:
            _declined[self.store] = {}
            for trait, request in _CONDITIONS.items():
                if getattr(self.traits, trait) and not self.store.is_native and self._refuses(request):
                    _declined[self.store][trait] = False
        if declined := _declined[self.store]:
            self.traits = dataclasses.replace(self.traits, **declined)
            self.ops = dataclasses.replace(self.ops, traits=self.traits)

    def _refuses(self, request: WriteRequest) -> bool:
        url = self.put("trial")
        try:
            upload = self.start_upload("create", self.path("trial"), request)
            try:
                upload.commit()
            except OSError:
                upload.abort()
                raise
        except (FileExistsError, modfs.FileChangedError):
            pass
        except io.UnsupportedOperation:
            return True
        finally:
            self.fs.remove(url)
        return False

    def prepare(self) -> None:
        if self._target.seed_url:
            self._make(join(self._target.seed_url, self._folder))
        elif self.ops.create and self.ops.list:
            self._make(self.root)

    def _make(self, url: str) -> None:
        """Makes a directory and its parents.

        Each one is recorded for ``clean_up`` before it is made, so an interrupt leaves none behind.
        """
        parent = url.rpartition("/")[0]
        if (
            not self.fs._engine.locate(url).store.is_flat
            and parent.strip(":/")
            and not self._is_there(parent)
        ):
            self._make(parent)
        self._made.append(url)
        self.fs.mkdir(url)

    def _is_there(self, url: str) -> bool:
        return url.endswith(":/") or self.fs.exists(url)

    def clean_up(self) -> None:
        if not self._made or not self.fs._engine.locate(self._made[-1]).store.has("delete"):
            return
        *parents, folder = self._made
        for _ in range(3):  # One pass may not be enough, as some stores list "a/x" only once "a" is gone.
            if not self.fs.exists(folder):
                break
            self.fs.rmtree(folder)
        else:
            holds(not self.fs.exists(folder), "rmtree to remove the case's folder", folder)
        for parent in reversed(parents):
            with contextlib.suppress(OSError):  # Another run may still be using the parent.
                self.fs.rmdir(parent)


def join(url: str, name: str) -> str:
    return url + name if url.endswith("/") else f"{url}/{name}"
