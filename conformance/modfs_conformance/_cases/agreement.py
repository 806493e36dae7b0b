"""After every kind of change, each op that describes a file must agree with the others and with the change.

A case makes one change to a small folder, and keeps a record of what each file should be. Every op is asked
about every name, before the change too, so that anything that a plugin remembers is there to go stale.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import modfs
from modfs.plugin import ReadRequest, WriteRequest
from modfs_conformance._cases.objects import check_sums
from modfs_conformance._cases.writing import LARGE
from modfs_conformance._harness import body_of, case, holds, noise, raises, same
from modfs_conformance._scene import Scene

_NAMES = ("a", "b", "new", "sub/c")
# A store that parses, splits, escapes or converts a value gets one of these wrong.
_METADATA = {
    "case": "MiXed",
    "marks": "a=b,c;d:e&f/g\\h",
    "escapes": "%41+%zz",
    "quotes": '"it\'s"',
    "number": "007",
    "word": "null",
    "empty": "",
    "long": "v" * 600,
}
_HEADERS = {
    "cache_control": "max-age=60, public",
    "content_disposition": 'attachment; filename="A b.csv"',
    "content_language": "en-GB",
}
# Stores round the time differently in a listing and in a header.
_MTIME_SLACK_SECONDS = 2


@dataclass(frozen=True)
class _File:
    data: bytes
    content_type: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)


class _Folder:
    def __init__(self, scene: Scene) -> None:
        self.scene, self.fs, self.url = scene, scene.fs, scene.url
        self.files: dict[str, _File] = {}
        #: These are the Infos that the latest change has returned, by name.
        self.reported: dict[str, modfs.Info] = {}
        #: The latest change has copied or renamed these files into place, which may keep an older mtime.
        self.arrived: set[str] = set()

    def described(self, data: bytes, content_type: str, metadata: Mapping[str, str], headers: bool) -> _File:
        """Returns a file with as many of the attributes as the store keeps."""
        traits = self.scene.traits
        properties = {
            name: value for name, value in _HEADERS.items() if headers and name in traits.properties
        }
        if not traits.attributes:
            return _File(data, properties=properties)
        return _File(data, content_type, metadata, properties)

    def write(self, name: str, file: _File, **condition: Any) -> None:
        self.reported[name] = self.fs.write_bytes(
            self.url(name),
            file.data,
            content_type=file.content_type,
            metadata=file.metadata or None,
            properties=file.properties or None,
            **condition,
        )
        self.files[name] = file

    def append(self, name: str, data: bytes) -> None:
        self.scene.append(name, data)
        old = self.files.get(name, _File(b""))
        self.files[name] = dataclasses.replace(old, data=old.data + data)

    def copy(self, source: str, target: str) -> None:
        self.fs.copy(self.url(source), self.url(target))
        self.files[target] = self.files[source]
        self.arrived.add(target)

    def rename(self, source: str, target: str) -> None:
        self.fs.rename(self.url(source), self.url(target))
        self.files[target] = self.files.pop(source)
        self.arrived.add(target)

    def remove(self, name: str) -> None:
        self.fs.remove(self.url(name))
        del self.files[name]


def _descriptions(scene: Scene, name: str, file: _File) -> Iterator[tuple[str, modfs.Info]]:
    """Yields what each op other than stat and the listings says about a file, and checks the bytes read."""
    path, size = scene.path(name), len(file.data)
    for start, length in ((0, size + 1), (size // 2, 1)):
        download = scene.call("read", path, ReadRequest(start=start, length=length))
        expected = file.data if download.whole else file.data[start : start + length]
        same(body_of(download), expected, f"the bytes of {name} from {start}")
        yield f"a read from {start}", download.info
    if scene.ops.versions:
        newest = next(iter(scene.call("versions", path)))
        yield "the first of its versions", newest
        if scene.ops.stat_version and (version_id := scene.call("stat", path).version_id):
            yield "stat_version", scene.call("stat_version", path, version_id)


def _listings(scene: Scene) -> dict[str, dict[str, modfs.Info]]:
    """Returns the files that each listing op finds, by name."""
    found: dict[str, dict[str, modfs.Info]] = {}
    for op, folders in (("list", ("", "sub/")), ("list_recursive", ("",))):
        if getattr(scene.ops, op):
            found[op] = {
                folder + name: info
                for folder in folders
                for name, info in scene.entries(op, scene.path(folder))
                if name and not info.is_dir
            }
    return found


def _check_file(name: str, file: _File, stat: modfs.Info, others: Mapping[str, modfs.Info]) -> None:
    same(stat.size, len(file.data), f"the size of {name} from stat")
    same(dict(stat.metadata or {}), file.metadata, f"the metadata of {name} from stat")
    headers = {key: value for key, value in stat.properties.items() if key in _HEADERS}
    same(headers, file.properties, f"the properties of {name} from stat")
    if file.content_type:
        same(stat.content_type, file.content_type, f"the content type of {name} from stat")
    else:
        holds("CSV" not in (stat.content_type or ""), f"{name} to have no content type", stat.content_type)
    check_sums(stat, file.data, f"stat of {name}")
    for source, info in others.items():
        check_sums(info, file.data, f"{source}, for {name}")
        # Only stat has to know all of these. A commit need not know the default content type either.
        for what in ("size", "version", "content_type", "content_encoding", "metadata"):
            if (value := getattr(info, what)) is not None and getattr(stat, what) is not None:
                same(value, getattr(stat, what), f"the {what} of {name} from {source}, against stat")
        for key in info.properties.keys() & _HEADERS:
            same(info.properties[key], file.properties.get(key), f"the {key} of {name} from {source}")
        if info.mtime and stat.mtime:
            is_near = abs(info.mtime - stat.mtime) <= _MTIME_SLACK_SECONDS
            holds(is_near, f"the mtime {stat.mtime} for {name} from {source}, as from stat", info.mtime)


def _check(folder: _Folder, scene: Scene) -> dict[str, modfs.Info]:
    """Asks every op about every name, through the scene's connection. Returns what stat has said."""
    listings, stats = _listings(scene), {}
    for op, listed in listings.items():
        same(sorted(listed), sorted(folder.files), f"the files from {op}")
    for name in _NAMES:
        if (file := folder.files.get(name)) is None:
            with raises(FileNotFoundError, f"stat of {name}"):
                scene.call("stat", scene.path(name))
            with raises(FileNotFoundError, f"a read of {name}"):
                body_of(scene.call("read", scene.path(name), ReadRequest(start=0, length=1)))
            continue
        others = dict(_descriptions(scene, name, file)) | {op: found[name] for op, found in listings.items()}
        if name in folder.reported:
            others["its commit"] = folder.reported[name]
        stats[name] = scene.call("stat", scene.path(name))
        _check_file(name, file, stats[name], others)
    return stats


# Each of these generators makes changes, and yields after each what it was and which names it may affect.
_Steps = Iterator[tuple[str, str]]


def _writes(folder: _Folder) -> _Steps:
    folder.write("new", folder.files["a"])
    yield "a write of the same bytes as in a", "new"
    folder.write("a", folder.described(noise(7), "image/png", {"other": "1"}, headers=False))
    yield "a shorter overwrite with other attributes", "a"
    folder.write("b", dataclasses.replace(folder.files["new"], data=folder.files["b"].data))
    yield "an overwrite that changes only the attributes", "b"
    folder.write("new", _File(b""))
    yield "an empty overwrite with no attributes", "new"


def _large_writes(folder: _Folder) -> _Steps:
    folder.write("new", dataclasses.replace(folder.files["a"], data=noise(LARGE)))
    yield "a write of several parts", "new"
    folder.copy("new", "b")
    yield "a copy of several parts", "b"
    folder.write("new", _File(b"short"))
    yield "a short overwrite of the copy's source", "new"


def _conditional_writes(folder: _Folder) -> _Steps:
    folder.scene.require("conditional_write", "exclusive_create")
    version = folder.scene.info("b").version
    folder.write("b", dataclasses.replace(folder.files["a"], data=b"next"), if_version=version)
    yield "a write with if_version", "b"
    with raises(modfs.FileChangedError, "a write at an old version"):
        folder.write(
            "b", folder.described(b"late", "image/png", {"late": "1"}, headers=False), if_version=version
        )
    for name in ("a", "new"):
        with contextlib.suppress(FileExistsError), folder.fs.open(folder.url(name), "xb") as file:
            file.write(b"first")
    folder.files["new"] = _File(b"first")
    yield "a refused write to a and to b, and an exclusive one to new", "new"
    for verb in (folder.fs.copy, folder.fs.rename):
        with raises(FileExistsError, f"{verb.__name__} with overwrite=False"):
            verb(folder.url("a"), folder.url("b"), overwrite=False)
    yield "a refused copy and a refused rename", ""


def _appends(folder: _Folder) -> _Steps:
    for data in (b"x", noise(70_000)):
        folder.append("a", data)
        yield f"an append of {len(data)} bytes", "a"
    folder.append("new", b"first")
    yield "an append that makes the file", "new"
    folder.copy("a", "b")
    folder.append("b", b"only here")
    yield "an append to a copy of a", "b"
    folder.append("a", b"and this only there")
    yield "an append to the source of that copy", "a"
    folder.remove("a")
    folder.rename("b", "a")
    folder.append("a", b"moved")
    yield "a delete of that source, a rename of the copy and an append to it", "a b"


def _copies(folder: _Folder) -> _Steps:
    folder.copy("a", "new")
    yield "a copy of a to a new name", "new"
    folder.copy("sub/c", "a")
    yield "a copy of a bare, empty file onto a", "a"
    folder.copy("new", "b")
    folder.remove("new")
    yield "a copy onto b, and a delete of its source", "b new"


def _renames(folder: _Folder) -> _Steps:
    folder.rename("a", "new")
    yield "a rename of a to a new name", "a new"
    folder.rename("b", "new")
    yield "a rename of a shorter file onto that", "b new"
    folder.write("b", _File(b"again"))
    folder.rename("new", "a")
    yield "a write to one old name, and a rename back to the other", "a b new"


def _deletes(folder: _Folder) -> _Steps:
    folder.copy("a", "new")
    folder.remove("new")
    yield "a delete of a copy of a", "new"
    folder.remove("a")
    yield "a delete", "a"
    folder.write("a", _File(b"again"))
    yield "a write to the deleted name", "a"
    folder.copy("b", "new")
    same(folder.scene.delete_many("a", "b"), {}, "the failures of a bulk delete")
    del folder.files["a"], folder.files["b"]
    yield "a copy of b, and a bulk delete of a and b", "a b new"
    folder.write("b", _File(b"b"))
    yield "a write to a name that the bulk delete took", "b"


def _aborts(folder: _Folder) -> _Steps:
    for name in ("a", "new"):
        upload = folder.scene.start_upload("create", folder.scene.path(name), WriteRequest())
        upload.write(noise(300_000, 9))
        if folder.scene.ops.open is None:  # A local upload is staged in a file beside its target.
            yield f"a write to {name} that is not committed", ""
        upload.abort()
    yield "two aborted writes", ""
    folder.write("new", _File(b"kept"))
    yield "a write after an aborted one", "new"


_CHANGES = {
    change.__name__[1:]: change
    for change in (
        _writes,
        _large_writes,
        _conditional_writes,
        _appends,
        _copies,
        _renames,
        _deletes,
        _aborts,
    )
}


def _check_the_effect(
    name: str, was: _File, now: _File, old: modfs.Info, new: modfs.Info, was_written: bool
) -> None:
    if old.version and was.data != now.data:
        holds(new.version != old.version, f"a new version for the new bytes of {name}", new.version)
    # Whole seconds are too coarse to tell.
    if was_written and was.data != now.data and old.mtime and new.mtime and old.mtime % 1:
        holds(new.mtime > old.mtime, f"an mtime after {old.mtime} for the new bytes of {name}", new.mtime)


@case("create", "delete", "list", each=_CHANGES, once=True)
def after(scene: Scene, change: Callable[[_Folder], _Steps]) -> None:
    """After a change, stat, read and the listings agree, on every connection. They give back each attribute
    as it was written, and show no other file as changed."""
    folder = _Folder(scene)
    if not scene.is_flat:
        scene.fs.makedirs(scene.url("sub"))
    folder.write("a", folder.described(noise(150_000), "text/CSV; charset=UTF-8", _METADATA, headers=True))
    folder.write("b", folder.described(noise(100, 1), "text/plain", {"only_b": "1"}, headers=False))
    folder.write("sub/c", _File(b""))
    with scene.elsewhere() as other:
        step, steps = "the first writes", change(folder)
        stats: dict[str, modfs.Info] = {}
        files, touched = dict(folder.files), ""
        while True:
            try:
                old_stats, stats = stats, _check(folder, scene)
                if other:
                    _check(folder, other)
                for name in old_stats.keys() & stats.keys():
                    old, new = old_stats[name], stats[name]
                    if name not in touched.split():
                        same(
                            (new.version, new.mtime),
                            (old.version, old.mtime),
                            f"the version and the mtime of {name}, which was not changed",
                        )
                    _check_the_effect(
                        name,
                        files[name],
                        folder.files[name],
                        old,
                        new,
                        name not in folder.arrived,
                    )
            except Exception as error:
                error.add_note(f"This was after {step}.")
                raise
            files, folder.reported, folder.arrived = dict(folder.files), {}, set()
            time.sleep(0.02)  # The clock of a file system may tick only every few milliseconds.
            if (found := next(steps, None)) is None:
                return
            step, touched = found


@case("create", "attributes", once=True)
def awkward_attributes(scene: Scene) -> None:
    """A store refuses metadata with ValueError, or gives it back as written. It may lower a key's case."""
    for metadata in (
        {"k": "é日本"},
        {"k": " padded "},
        {"k": "two\nlines"},
        {"Upper": "v"},
        {"a-b.c": "v"},
        {"a_b": "1", "a-b": "2"},
    ):
        with contextlib.suppress(ValueError):
            scene.fs.write_bytes(scene.url("f"), b"data", metadata=metadata)
            found = {key.lower(): value for key, value in (scene.info("f").metadata or {}).items()}
            same(found, {key.lower(): value for key, value in metadata.items()}, "the metadata of f")
