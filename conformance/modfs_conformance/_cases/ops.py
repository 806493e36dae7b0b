"""Calls the plugin's ops directly, so that the core cannot hide a fault.

It also compares each fast path with its derived form, which the core uses when a plugin lacks that op.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections.abc import Callable
from typing import Any

import modfs
from modfs.plugin import CopyRequest, DeleteRequest, Plugin, ReadRequest, WriteRequest
from modfs_conformance._harness import CASES, MIB, Case, SkipError, body_of, case, holds, noise, raises, same
from modfs_conformance._scene import Scene


@case(
    each={
        "start": (0, 3),
        "unaligned": (3, 5),
        "last": (99, 1),
        "over": (95, 50),
        "at_end": (100, 5),
        "past": (200, 5),
    }
)
def read(scene: Scene, wanted: tuple[int, int]) -> None:
    """The read op gives exactly the range and the whole file's size, or the whole file marked as whole."""
    data, (start, length) = noise(100), wanted
    scene.put("f", data)
    download = scene.call("read", scene.path("f"), ReadRequest(start=start, length=length))
    same(
        body_of(download), data if download.whole else data[start : start + length], f"the body for {wanted}"
    )
    holds(
        download.info.size == 100 or (download.whole and download.info.size is None),
        "the size 100",
        download.info,
    )


@case("versions")
def read_at_an_old_version(scene: Scene) -> None:
    """Asked for a version that is gone, the read op never passes new bytes off as that version."""
    old = scene.fs.stat(scene.put("f", b"old")).version
    scene.put("f", b"new")
    try:
        opened = scene.call("read", scene.path("f"), ReadRequest(start=0, length=3, version=old))
    except (modfs.FileChangedError, FileNotFoundError):
        return
    found = body_of(opened)
    same(
        found, b"old" if opened.info.version == old else b"new", f"the bytes of version {opened.info.version}"
    )


_LISTINGS = {"list": "list", "list_recursive": "list_recursive"}


def _listed(scene: Scene, op: str, **hints: Any) -> list[str]:
    scene.require(op)
    names = [name for name, _ in scene.entries(op, scene.path("d/"), **hints) if name]
    if op == "list":  # This op may return deeper keys too, so only the first segments are compared.
        return sorted({name.partition("/")[0] for name in names})
    return sorted(name for name in names if not name.endswith("/"))


@case("list", each=_LISTINGS)
def list_with_a_limit(scene: Scene, op: str) -> None:
    """A limit may shorten the pages of a listing, but drops and repeats nothing."""
    scene.build("d/a d/b d/s.x d/s/x d/s/y d/s0 d/t/x d/z")
    expected = "a b s s.x s0 t z" if op == "list" else "a b s.x s/x s/y s0 t/x z"
    for limit in (1, 2, 3):
        same(_listed(scene, op, limit=limit), expected.split(), f"the names with the limit {limit}")


@case("list", each=_LISTINGS)
def list_with_a_prefix(scene: Scene, op: str) -> None:
    """A listing with a prefix returns every entry whose name starts with it, and gives the full name."""
    scene.build("d/a d/ab d/abc/x d/ab~ d/ab\U0001f600 d/b d/[x]1 d/%41")
    expected = ["ab", "abc" if op == "list" else "abc/x", "ab~", "ab\U0001f600"]
    for hints in ({}, {"limit": 2}, {"names_only": True}):
        same(_listed(scene, op, prefix="ab", **hints), expected, f"the names with {hints}")
    same([_listed(scene, op, prefix=start) for start in ("[x]", "%41")], [["[x]1"], ["%41"]], "odd prefixes")
    same(_listed(scene, op, prefix="a", limit=2), ["a", *expected], "the names that start with a whole name")


@case("list", "delete", each=_LISTINGS)
def list_while_deleting(scene: Scene, op: str) -> None:
    """A listing goes on from where it was, even if the names that it has given are deleted."""
    scene.require(op)
    scene.build("d/a d/b d/c d/d d/e")
    for name, _ in scene.entries(op, scene.path("d/"), limit=2):
        if name:
            scene.fs.remove(scene.url(f"d/{name}"))
    same([name for name in scene.tree() if name != "d/"], [], "the names that were never listed")


@case("create")
def abort_after_a_write(scene: Scene) -> None:
    """An Upload that is aborted publishes nothing."""
    upload = scene.start_upload("create", scene.path("f"), WriteRequest())
    upload.write(memoryview(b"data"))
    upload.abort()
    same(scene.fs.exists(scene.url("f")), False, "exists")


@case("create", "delete")
def delete_of_a_missing_file(scene: Scene) -> None:
    """The delete op raises FileNotFoundError for a missing file, also for one that has just been deleted."""
    scene.fs.remove(scene.put("f"))
    for name in "fg":
        with raises(FileNotFoundError, f"the delete of {name}"):
            scene.call("delete", scene.path(name), DeleteRequest())


@case("create", "delete", "list", "flat")
def delete_of_a_marker(scene: Scene) -> None:
    """A directory's marker is a key like any other, so deleting it takes nothing else."""
    scene.build("d/ d/x e/ e/x f")
    # A hierarchical store keeps a directory that is not empty.
    with contextlib.suppress(OSError):
        scene.call("delete", scene.path("d/"), DeleteRequest())
    scene.delete_many("e/", "f")
    same(scene.tree(), ["d/", "d/x", "e/", "e/x"], "what is left")


@case("create", "delete", "conditional_write")
def delete_at_an_old_version(scene: Scene) -> None:
    """The delete op heeds if_version, which a move relies on to delete only the version that it copied."""
    old = scene.fs.stat(scene.put("f", b"old")).version
    scene.put("f", b"new")
    with raises(modfs.FileChangedError, "delete"):
        scene.call("delete", scene.path("f"), DeleteRequest(if_version=old))
    same(scene.content("f"), b"new", "the file")


_MOVES = {
    op + label: (op, size) for op in ("copy", "rename") for label, size in (("", 3), ("_of_parts", 17 * MIB))
}


@case("create", "versions", each=_MOVES, once=True)
def copy_at_an_old_version(scene: Scene, how: tuple[str, int]) -> None:
    """The copy and rename ops fail and change nothing if the source is no longer at the given version."""
    op, size = how
    scene.require(op)
    if op == "rename" and scene.ops.open:
        raise SkipError("the system's rename takes whichever version is there")
    old = scene.fs.stat(scene.put("f", noise(size)))
    scene.put("f", noise(size, 1))
    with raises((modfs.FileChangedError, FileNotFoundError, io.UnsupportedOperation), op):
        scene.call(op, scene.path("f"), scene.path("g"), CopyRequest(source=old))
    same(scene.content("f"), noise(size, 1), "the source f")
    same(scene.fs.exists(scene.url("g")), False, "whether the target g exists")


@case("create", "exclusive_create", each=_MOVES, once=True)
def exclusive_copy(scene: Scene, how: tuple[str, int]) -> None:
    """With ``exclusive``, the copy and rename ops leave both files alone if the target exists."""
    op, size = how
    scene.require(op)
    request = CopyRequest(source=scene.fs.stat(scene.put("f", noise(size))), exclusive=True)
    scene.put("g", b"kept")
    with raises((FileExistsError, io.UnsupportedOperation), op):
        scene.call(op, scene.path("f"), scene.path("g"), request)
    same((scene.info("f").size, scene.content("g")), (size, b"kept"), "the size of f, and g")


@case("create", "versions", "atomic_commit", once=True)
def body_outlives_its_version(scene: Scene) -> None:
    """If a file is replaced while a long body is streamed, the body stays of one version, or it fails."""
    scene.put("f", old := noise(17 * MIB))
    download = scene.call("read", scene.path("f"), ReadRequest(start=0, length=len(old)))
    if isinstance(download.body, bytes | bytearray | memoryview):
        same(bytes(download.body), old, "the body of f")
        return
    pieces = iter(download.body)
    found = bytearray(next(pieces))
    scene.put("f", noise(len(old), 1))
    with contextlib.suppress(OSError):
        for piece in pieces:
            found += piece
    same(bytes(found), old[: len(found)], "the body of f")


@case("create", each={"low": 3, "high": 300_000})
def size_is_a_hint(scene: Scene, hint: int) -> None:
    """An Upload stores what is written, even if the size in its request was wrong."""
    upload = scene.start_upload("create", scene.path("f"), WriteRequest(size=hint))
    upload.write(noise(100_000))
    upload.commit()
    same(scene.content("f"), noise(100_000), "the file")


@case()
def bodies_stay_as_they_are(scene: Scene) -> None:
    """What one read has returned is not changed by the next."""
    for index in range(2):
        scene.put(str(index), noise(1000, index))
    request = ReadRequest(start=0, length=1000)
    downloads = [scene.call("read", scene.path(name), request) for name in "01"]
    same(list(map(body_of, downloads)), [noise(1000, 0), noise(1000, 1)], "the two bodies")


@case("delete_many")
def delete_many(scene: Scene) -> None:
    """The op deletes the paths that it is given and no others, even if some are missing."""
    scene.build("a b bb c d/x e")
    same(scene.delete_many("a", "no", "b", "e"), {}, "the failures")
    same(scene.tree(), ["bb", "c", "d/", "d/x"], "what is left")


@case("create", "attributes")
def content_encoding(scene: Scene) -> None:
    """An encoded object is read as stored in binary, decoded once as text, and copied with its encoding."""
    import gzip

    packed = gzip.compress(noise(200_000).hex().encode())
    upload = scene.start_upload("create", scene.path("f.gz"), WriteRequest(content_encoding="gzip"))
    upload.write(memoryview(packed))
    upload.commit()
    url = scene.url("f.gz")
    same(scene.fs.read_bytes(url, 100_000, 50), packed[100_000:100_050], "a stored range")
    same(scene.fs.read_text(url, compression="infer"), noise(200_000).hex(), "the text")
    scene.fs.copy(url, scene.url("g"))
    same((scene.info("g").content_encoding, scene.content("g")), ("gzip", packed), "the copy")
    same(scene.fs.stat(scene.put("g", b"plain")).content_encoding, None, "the encoding after an overwrite")
    scene.require("delete")
    scene.fs.rename(url, scene.url("h"))
    same(scene.info("h").content_encoding, "gzip", "the encoding after a move")
    scene.append("h", packed)
    same(scene.info("h").content_encoding, "gzip", "the encoding after an append")


def _append(fs: modfs.FileSystem, root: str) -> None:
    with fs.open(f"{root}/big", "ab") as file:
        file.write(b"tail")


_FAST_PATHS: dict[str, Callable[[modfs.FileSystem, str], Any]] = {
    "open": lambda fs, root: (fs.read_bytes(f"{root}/d/a", 1, 2), fs.read_text(f"{root}/d/s/empty")),
    "walk": lambda fs, root: [(at.removeprefix(root), *rest) for at, *rest in fs.walk(root)],
    "list_recursive": lambda fs, root: [
        url.removeprefix(root) for url in fs.glob(fs.glob_escape(root) + "/**")
    ],
    "copy": lambda fs, root: fs.copy(f"{root}/d/a", f"{root}/d/b"),
    "rename": lambda fs, root: (fs.rename(f"{root}/d/a", f"{root}/d/b"), fs.rename(f"{root}/d", f"{root}/e")),  # type: ignore[func-returns-value]
    "append": _append,
    "delete_many": lambda fs, root: fs.rmtree(f"{root}/d"),
}


def _compare(slot: str, scene: Scene) -> None:
    """Runs one job with the plugin's op and again without it, and compares the outcomes."""
    if slot == "append":
        scene.require("conditional_write")
    ops = dataclasses.replace(scene.ops, **{slot: None, "close": None})  # type: ignore[arg-type]
    derived = modfs.FileSystem(cache_bytes=0, metadata_ttl=0)
    derived.register(Plugin(scheme=scene.store.connection.scheme, ops=ops), replace=True)
    outcomes = []
    for side, fs in (("native", scene.fs), ("derived", derived)):
        layout = f"d/a=5 d/b=2 d/.h d/s/empty d/hollow/ d2/c=1 big={9 * MIB if slot == 'append' else 1}"
        scene.build(" ".join(f"{side}/{item}" for item in layout.split()))
        result, tree = _FAST_PATHS[slot](fs, scene.url(side)), scene.tree(side)
        outcomes.append((result, tree, [scene.content(f"{side}/{name}") for name in tree if name[-1] != "/"]))
    for what, native, expected in zip(("the result", "the tree", "the contents"), *outcomes, strict=True):
        same(native, expected, f"{what} with {slot!r}, against the derived form")


for _slot in _FAST_PATHS:
    _rule = f"The fast path {_slot!r} does what its derived form does."
    _needs = (_slot, "list", "create", "delete")
    CASES.append(Case(f"ops.fast_path.{_slot}", _rule, _needs, lambda scene, s=_slot: _compare(s, scene)))  # type: ignore[misc]
