"""Writes: a file is published whole or not at all, and only if the write's preconditions hold."""

from __future__ import annotations

import contextlib
import gc
import io
import warnings
from collections.abc import Callable

import modfs
from modfs.plugin import WriteRequest
from modfs_conformance._harness import MIB, SkipError, case, holds, noise, raises, same
from modfs_conformance._scene import Scene

LARGE = 9 * MIB + 11  # The built-in plugins upload a file of this size in more than one part.
_SIZES = {"empty": 0, "small": 1, "multi_part": LARGE}


class _StopError(Exception):
    pass


def _only(scene: Scene, *names: str) -> None:
    if scene.ops.list:
        same(scene.tree(), list(names), "what is in the folder")


@case(
    "create",
    each={"one_write": (LARGE,), "odd_writes": (1, 70_000, 3 * MIB, 5, 14 * MIB), "tiny_writes": (3,) * 500},
)
def pieces(scene: Scene, sizes: tuple[int, ...]) -> None:
    """A file is the sum of its writes, whatever their sizes."""
    data = [noise(size, index) for index, size in enumerate(sizes)]
    with scene.fs.open(scene.url("f"), "wb") as file:
        for piece in data:
            file.write(piece)
    same(scene.content("f"), b"".join(data), "the file")
    same(file.info and file.info.size, sum(sizes), "the writer's size")
    _only(scene, "f")


@case("create")
def buffer_is_not_kept(scene: Scene) -> None:
    """The core may reuse its buffer as soon as an Upload's write returns."""
    buffer = bytearray(b"a" * 200_000)
    upload = scene.start_upload("create", scene.path("f"), WriteRequest())
    upload.write(buffer)
    buffer[:] = b"b" * 200_000
    upload.write(buffer)
    upload.commit()
    same(scene.content("f"), b"a" * 200_000 + b"b" * 200_000, "the file")


@case("create", each={"new": None, "existing": b"old"})
def invisible_before_close(scene: Scene, old: bytes | None) -> None:
    """Nothing is published before close, not even by flush."""
    url = scene.url("f") if old is None else scene.put("f", old)
    with scene.fs.open(url, "wb") as file:
        file.write(noise(200_000))
        file.flush()
        scene.fs.invalidate(url)
        same(scene.fs.read_bytes(url) if scene.fs.exists(url) else None, old, "the file before close")
    same(scene.fs.read_bytes(url), noise(200_000), "the file after close")


@case("create", each=_SIZES)
def abort_keeps_the_old(scene: Scene, size: int) -> None:
    """abort() leaves the old content, and nothing else."""
    file = scene.fs.open(scene.put("f", b"old"), "wb")
    file.write(noise(size))
    file.flush()
    file.abort()
    file.close()
    same(scene.content("f"), b"old", "the file")
    _only(scene, "f")


@case(
    "create",
    each={"binary": ("wb", None), "text": ("w", None), "gzip": ("wb", "gzip"), "xz_text": ("w", "xz")},
)
def exception_publishes_nothing(scene: Scene, how: tuple[str, str | None]) -> None:
    """If a writer's ``with`` block raises, no file is created, even in text mode or with compression."""
    with raises(_StopError, "the block"), scene.fs.open(scene.url("f"), how[0], compression=how[1]) as file:
        file.write(noise(100_000) if "b" in how[0] else "text" * 50_000)
        raise _StopError
    same(scene.fs.exists(scene.url("f")), False, "exists")
    _only(scene)


@case("create")
def dropped_writer(scene: Scene) -> None:
    """A writer that is dropped warns, and publishes nothing."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scene.fs.open(scene.put("f", b"old"), "wb").write(noise(100_000))
        gc.collect(0)
    holds(any("never closed" in str(warning.message) for warning in caught), "a warning", caught)
    same(scene.content("f"), b"old", "the file")


@case("create", each={"utf8": None, "utf16": "utf-16", "latin1": "latin-1"})
def text(scene: Scene, encoding: str | None) -> None:
    """Text is encoded as with the builtin open."""
    scene.fs.write_text(scene.url("f"), "één\n", encoding)
    same(scene.content("f"), "één\n".encode(encoding or "utf-8"), "the stored bytes")


@case("create", each={name: name for name in ("gz", "bz2", "xz")})
def compressed(scene: Scene, suffix: str) -> None:
    """What is written with compression is stored smaller, and reads back."""
    url = scene.url(f"f.{suffix}")
    holds(
        (scene.fs.write_text(url, "line\n" * 1000, compression="infer").size or 0) < 500, "a small file", url
    )
    same(scene.fs.read_text(url, compression="infer"), "line\n" * 1000, "the text")


@case("create")
def local_path_publishes(scene: Scene) -> None:
    """local_path in mode w publishes on a clean exit only."""
    for data in (b"kept", b"lost"):
        with contextlib.suppress(_StopError), scene.fs.local_path(scene.url("f"), "w") as path:
            with open(path, "wb") as file:
                file.write(data)
            if data == b"lost":
                raise _StopError
    same(scene.content("f"), b"kept", "the file")


@case("create", "versions")
def commit_reports_the_version(scene: Scene) -> None:
    """The Info of a write has the version that stat then gives."""
    info = scene.fs.write_bytes(scene.url("f"), b"data")
    same((info.size, info.version), (4, scene.fs.stat(scene.url("f")).version), "size and version")


@case("create", "exclusive_create", each=_SIZES)
def exclusive(scene: Scene, size: int) -> None:
    """Mode x creates a missing file, and refuses an existing one even if that is empty."""
    with raises(FileExistsError, "mode x on a file"), scene.fs.open(scene.put("f"), "xb") as file:
        file.write(noise(size))
    same(scene.content("f"), b"", "the file")
    with scene.fs.open(scene.url("g"), "xb") as file:
        file.write(noise(size))
    same(scene.content("g"), noise(size), "the new file")
    _only(scene, "f", "g")


@case("create", "exclusive_create", each=_SIZES)
def exclusive_holds_at_close(scene: Scene, size: int) -> None:
    """Mode x fails if the file appears between open and close."""
    with raises(FileExistsError, "close"), scene.fs.open(scene.url("f"), "xb") as file:
        file.write(noise(size))
        scene.put("f", b"first")
    same(scene.content("f"), b"first", "the file")


@case("create", "conditional_write", each=_SIZES)
def if_version(scene: Scene, size: int) -> None:
    """A conditional write succeeds at the current version, and fails if that changes before close."""
    url = scene.url("f")
    version = scene.fs.write_bytes(url, b"first").version or ""
    version = scene.fs.write_bytes(url, noise(size), if_version=version).version or ""
    with raises(modfs.FileChangedError, "close"), scene.fs.open(url, "wb", if_version=version) as file:
        file.write(noise(size, 1))
        scene.put("f", b"other")
    same(scene.content("f"), b"other", "the file")


@case("create", "delete", "conditional_write")
def if_version_of_deleted_file(scene: Scene) -> None:
    """A conditional write does not bring back a deleted file."""
    version = scene.fs.write_bytes(scene.url("f"), b"first").version or ""
    scene.fs.remove(scene.url("f"))
    with raises(modfs.FileChangedError, "the write"):
        scene.fs.write_bytes(scene.url("f"), b"second", if_version=version)
    same(scene.fs.exists(scene.url("f")), False, "exists")


@case("create", "delete", "exclusive_create")
def exclusive_after_a_delete(scene: Scene) -> None:
    """Mode x can create a name whose earlier file was deleted, moved away or never published."""
    scene.fs.remove(scene.put("a", b"old"))
    scene.fs.rename(scene.put("b", b"old"), scene.url("moved"))
    scene.fs.open(scene.url("c"), "xb").abort()
    for name in "abc":
        scene.fs.open(scene.url(name), "xb").close()
        same(scene.content(name), b"", f"the new {name}")


@case()
def undeclared_features_are_refused(scene: Scene) -> None:
    """What a plugin cannot do raises UnsupportedOperation, and is never quietly left out."""
    url, traits = scene.put("f", b"old"), scene.traits
    attempts: dict[str, tuple[object, Callable[[], object]]] = {
        "a write": (scene.ops.create, lambda: scene.fs.write_bytes(url, b"new")),
        "mode x": (traits.exclusive_create, lambda: scene.fs.open(url, "xb").close()),
        "if_version": (traits.conditional_write, lambda: scene.fs.write_bytes(url, b"new", if_version="1")),
        "metadata": (traits.attributes, lambda: scene.fs.write_bytes(url, b"new", metadata={"a": "b"})),
        "remove": (scene.ops.delete, lambda: scene.fs.remove(url)),
        "mode r+": (scene.ops.open, lambda: scene.fs.open(url, "r+b")),
    }
    for what, (is_declared, attempt) in attempts.items():
        if not is_declared:
            with raises(io.UnsupportedOperation, what):
                attempt()
    same(scene.content("f"), b"old", "the file")


@case(
    "create",
    each={
        "to_empty": (0, 3),
        "small": (3, 3),
        "nothing": (3, 0),
        "to_large": (6 * MIB, 3),
        "large": (3, LARGE),
    },
)
def append(scene: Scene, sizes: tuple[int, int]) -> None:
    """An append keeps the old bytes, adds the new ones and leaves nothing else."""
    scene.require_append()
    with scene.fs.open(scene.put("f", noise(sizes[0])), "ab") as file:
        same(file.tell(), sizes[0], "the position")
        file.write(noise(sizes[1], 1))
    same(scene.content("f"), noise(sizes[0]) + noise(sizes[1], 1), "the file")
    _only(scene, "f")


@case("create")
def appends_lose_nothing(scene: Scene) -> None:
    """If two appends are open at once, the later to close adds its bytes after the other's, or fails."""
    scene.require_append()
    url, expected = scene.put("f", b"0"), b"01"
    first, second = scene.fs.open(url, "ab"), scene.fs.open(url, "ab")
    with contextlib.suppress(modfs.FileChangedError):
        with second, first:
            first.write(b"1")
            second.write(b"2")
        expected = b"012"
    same(scene.content("f"), expected, "the file")


@case("create")
def sync(scene: Scene) -> None:
    """sync() publishes what is written, and the writer carries on."""
    scene.require_append()
    with scene.fs.open(scene.url("f"), "w") as file:
        for line, expected in (("one\n", b"one\n"), ("two\n", b"one\ntwo\n")):
            file.write(line)
            file.sync()
            same(scene.content("f"), expected, "the file after sync")
        file.write("end")
    same(scene.content("f"), b"one\ntwo\nend", "the file after close")


@case("create", "attributes", each=_SIZES)
def attributes(scene: Scene, size: int) -> None:
    """Content type and metadata read back, and an overwrite replaces them."""
    url, metadata = scene.url("f"), {"owner": "a b", "run_id": "7", "empty": ""}
    scene.fs.write_bytes(url, noise(size), content_type="text/csv", metadata=(given := dict(metadata)))
    given.clear()
    scene.fs.read_bytes(url, 0, 1)
    info = scene.fs.stat(url)
    same((info.content_type, info.metadata), ("text/csv", metadata), "the attributes")
    scene.fs.write_bytes(url, b"new")
    same(scene.fs.stat(url).metadata or {}, {}, "the metadata after an overwrite")
    holds(scene.fs.stat(url).content_type != "text/csv", "another content type", "the old one")


@case("create", "attributes", "conditional_write")
def append_keeps_attributes(scene: Scene) -> None:
    """An append keeps content type and metadata."""
    scene.fs.write_bytes(scene.url("f"), b"a", content_type="text/csv", metadata={"k": "v"})
    with scene.fs.open(scene.url("f"), "ab") as file:
        file.write(b"b")
    info = scene.fs.stat(scene.url("f"))
    same((info.content_type, info.metadata), ("text/csv", {"k": "v"}), "the attributes")


@case("create", each={"small": 1, "multi_part": LARGE})
def abort_spares_another_writer(scene: Scene, size: int) -> None:
    """Two uploads to one name do not affect each other until one is published."""
    with scene.fs.open(scene.url("f"), "wb") as kept:
        kept.write(noise(size + MIB))
        lost = scene.fs.open(scene.url("f"), "wb")
        lost.write(noise(size + MIB, 1))
        lost.abort()
    same(scene.content("f"), noise(size + MIB), "the file")


@case(
    "create", "conditional_write", each={"small": (3, 3), "large": (LARGE, 2 * MIB), "of_parts": (3, LARGE)}
)
def failed_append(scene: Scene, sizes: tuple[int, int]) -> None:
    """An append to a store adds nothing if it is aborted, or if the file changes before it closes."""
    scene.require_append()
    if scene.ops.open:
        raise SkipError("the plugin appends in place")
    size, more = sizes[0], noise(sizes[1], 2)
    file = scene.fs.open(scene.put("f", noise(size)), "ab")
    file.write(more)
    file.abort()
    same(scene.content("f"), noise(size), "the file after an abort")
    with raises(modfs.FileChangedError, "close"), scene.fs.open(scene.url("f"), "ab") as file:
        file.write(more)
        scene.put("f", noise(size, 1))
    same(scene.content("f"), noise(size, 1), "the file after a conflict")


@case("create", "delete")
def remove_takes_one_file(scene: Scene) -> None:
    """remove deletes that name alone, and the caches notice."""
    scene.build("a=1 ab=2 a.b=3")
    scene.fs.read_bytes(scene.url("a"))
    scene.fs.remove(scene.url("a"))
    same(
        [scene.fs.exists(scene.url(name)) for name in ("a", "ab", "a.b")], [False, True, True], "what exists"
    )
    with raises(FileNotFoundError, "a read"):
        scene.fs.read_bytes(scene.url("a"))
