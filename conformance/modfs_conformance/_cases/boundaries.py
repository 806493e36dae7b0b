"""Sizes, offsets and pages that fall exactly where a store's own units begin or end."""

from __future__ import annotations

import io
from concurrent.futures import ThreadPoolExecutor

from modfs.plugin import AppendRequest, ListRequest, Page, ReadRequest, WriteRequest
from modfs.plugin.http import RefusedError
from modfs_conformance._cases.names import ODD_NAMES
from modfs_conformance._harness import KIB, MIB, SkipError, body_of, case, noise, same
from modfs_conformance._scene import Scene

# The usual chunks and parts have these sizes, or sizes that divide them.
_SMALL_UNITS = (1000, 4 * KIB, 64 * KIB, 100_000, 256 * KIB, 10**6, MIB)
_LARGE_UNITS = (4 * MIB, 5 * MIB, 6 * MIB, 8 * MIB)


def _check_ranges(scene: Scene, name: str, data: bytes, edges: tuple[int, ...]) -> None:
    """Reads up to, across and from each edge, with the op itself, as the core would round to its blocks."""
    for edge in edges:
        for start, length in ((edge - 3, 3), (edge - 1, 2), (edge, 1), (edge + 1, 70_000)):
            download = scene.call("read", scene.path(name), ReadRequest(start=start, length=length))
            if download.whole:
                same(body_of(download), data, name)
                return
            same(body_of(download), data[start : start + length], f"{length} bytes of {name} at {start}")


@case(once=True)
def ranges(scene: Scene) -> None:
    """A range is exact even if it starts at, ends at or crosses the edge of a chunk or a part."""
    scene.put("f", data := noise(8 * MIB + 100))
    _check_ranges(scene, "f", data, (*_SMALL_UNITS, *_LARGE_UNITS, len(data)))
    download = scene.call("read", scene.path("f"), ReadRequest(start=1, length=8 * MIB + 7))
    if not (download.whole or download.span):
        same(body_of(download), data[1 : 8 * MIB + 8], "a range of f that spans many chunks")


@case(once=True)
def far_offsets(scene: Scene) -> None:
    """An offset may need over 32 bits. Past the end of the file it gives no bytes, and never wraps around."""
    scene.put("f", noise(100))
    for start in (2**31, 2**31 + 5, 2**32, 2**32 + 5, 2**40 + 5):
        download = scene.call("read", scene.path("f"), ReadRequest(start=start, length=10))
        same(body_of(download), noise(100) if download.whole else b"", f"the bytes of f at {start}")


@case("create", once=True)
def small_sizes(scene: Scene) -> None:
    """A file that ends at the edge of a chunk, or a byte to either side, is stored and copied whole."""
    for size in (unit + more for unit in _SMALL_UNITS for more in (-1, 0, 1)):
        scene.fs.copy(scene.put("f", noise(size)), scene.url("g"))
        for name in "fg":
            same(
                (scene.info(name).size, scene.content(name) == noise(size)),
                (size, True),
                f"the size of {name}, and whether its {size} bytes are right",
            )


@case("create", each={f"{size}MiB": size * MIB for size in (4, 5, 6, 8, 10, 16, 32)}, once=True)
def whole_parts(scene: Scene, size: int) -> None:
    """A file is stored and copied whole even if it ends exactly where a part does and its parts are alike."""
    data = noise(64 * KIB) * (size // (64 * KIB))
    scene.fs.copy(scene.put("f", data), scene.url("g"))
    same(scene.info("f").size, size, "the size of f")
    same(scene.content("g"), data, "its copy g")


@case("create", once=True)
def runs_of_zeros(scene: Scene) -> None:
    """Zeros are data, also where they fill a chunk or end the file."""
    for data in (bytes(2 * MIB), b"a" + bytes(2 * MIB) + b"b" + bytes(MIB)):
        scene.put("f", data)
        same(scene.content("f"), data, "f")


@case("create", once=True)
def uneven_writes(scene: Scene) -> None:
    """An Upload takes writes of any size, empty ones too, whether or not they add up to a chunk or a part."""
    sizes = (0, 1, 64 * KIB - 1, 0, 64 * KIB, MIB - 128 * KIB, 3, 11 * MIB, 0, 5)
    upload = scene.start_upload("create", scene.path("f"), WriteRequest())
    for index, size in enumerate(sizes):
        upload.write(noise(size, index))
    upload.commit()
    data = b"".join(noise(size, index) for index, size in enumerate(sizes))
    same(scene.content("f"), data, "f")
    _check_ranges(scene, "f", data, (64 * KIB, MIB, 12 * MIB))


_APPENDS = {
    "to_empty": (0, 5),
    "nothing": (100, 0),
    "to_a_whole_chunk": (MIB, 5),
    "filling_a_chunk": (MIB - 5, 5),
    "across_chunks": (70_001, MIB),
    "to_a_whole_part": (8 * MIB, 5),
    "several_parts": (5, 10 * MIB),
}


@case("append", "conditional_write", each=_APPENDS, once=True)
def append(scene: Scene, sizes: tuple[int, int]) -> None:
    """After the op ``append``, ranges are exact on both sides of the seam, wherever it lies."""
    scene.put("f", data := noise(sizes[0]))
    for more in (noise(sizes[1], 1), b"last"):
        base = scene.info("f")
        try:
            request = AppendRequest(base=base, if_version=base.version)
            upload = scene.start_upload("append", scene.path("f"), request)
        except io.UnsupportedOperation:
            raise SkipError("the plugin declines the op") from None
        upload.write(more)
        upload.commit()
        data += more
        same(scene.content("f"), data, f"f after an append of {len(more)} bytes")
    _check_ranges(scene, "f", data, tuple(edge for edge in (sizes[0], 256 * KIB, len(data) - 4) if edge > 3))


def _names(scene: Scene, op: str, folder: str, prefix: str = "", limit: int | None = None) -> list[str]:
    entries = scene.entries(op, scene.path(folder), prefix, limit)
    return sorted(name for name, info in entries if name and not info.is_dir)


@case("list", each={"list": "list", "list_recursive": "list_recursive"}, once=True)
def pages_end_at_odd_names(scene: Scene, op: str) -> None:
    """Whatever name a page ends at, the next page goes on right after it."""
    scene.require(op)
    names = sorted({*ODD_NAMES, "0", "B", "a!", "a-", "a.b", "a0", "\uff5e", "\u00e9"})
    for name in names:
        scene.put(f"d/{name}")
    for limit in (1, 2):
        same(_names(scene, op, "d/", limit=limit), names, f"the names from {op} with the limit {limit}")


def _change_while_listing(scene: Scene, op: str, early: list[str], kept: list[str]) -> None:
    """Deletes the first names once a listing has begun, which shifts every entry that is counted by place."""
    entries = scene.entries(op, scene.path("d/"))
    first = next(entries)
    scene.delete_many(*(f"d/{name}" for name in early))
    wanted = set(kept)
    found = sorted(name for name, _ in (first, *entries) if name in wanted)
    same(found, kept, f"the untouched names from {op}, when others are deleted during it")


def _files_from(scene: Scene, op: str, start: str) -> list[str]:
    names: list[str] = []
    token = None
    while True:
        try:
            page = scene.call(op, scene.path("d/"), ListRequest(start=start, token=token))
        except RefusedError as refusal:
            raise SkipError(f"the server refuses a start: {refusal}") from None
        same(type(page), Page, f"the type of the result of {op}")
        # A server that ignores the start is slower, but the core still gets every name.
        names += [info.name for info in page.entries if info.name > start and not info.is_dir]
        if not (token := page.next_token):
            return names


@case("list", once=True)
def ordered_listing(scene: Scene) -> None:
    """A listing that starts at a name leaves out nothing after it, and keeps its order."""
    if not scene.ops.traits.ordered_listing:
        raise SkipError("it does not declare ordered_listing")
    files = ["A", "a +%41&é", "a-b", "a.b", "a0", "b", "é"]
    for name in (*files, "c/x"):
        scene.put(f"d/{name}")
    if _files_from(scene, "list", "") != files:
        raise SkipError("this server keeps no byte order, which the core notices")
    for op, names in (("list", files), ("list_recursive", sorted([*files, "c/x"]))):
        for start in ("a +%41", "a-c", "a1", "z") if getattr(scene.ops, op) else ():
            expected = [name for name in names if name > start]
            same(_files_from(scene, op, start), expected, f"the names from {op}, in order, from {start!r} on")


@case("list", once=True)
def paging(scene: Scene) -> None:
    """A long listing has each file once, even if pages are empty or other files are deleted meanwhile."""
    # This many entries exceed one page even on Azure. Every page ends at a name that needs escaping, and
    # every other one at a name that the next one starts with.
    names = [f"{index // 2:04} +%41&é" + "!" * (index % 2) for index in range(5005)]
    scene.build("d/sub/x d/0998d/x d/~ e")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: scene.put(f"d/{name}"), names))
    found = sorted(info.name for info in scene.fs.scandir(scene.url("d")))
    same(found, sorted([*names, "0998d", "sub", "~"]), "scandir of d")
    same(sorted(info.name for info in scene.fs.scandir(scene.root)), ["d", "e"], "scandir of its parent")
    expected = sorted(f"d/{name}" for name in (*names, "0998d", "0998d/x", "sub", "sub/x", "~"))
    same(scene.relative(scene.fs.glob(scene.fs.glob_escape(scene.root) + "/d/**/*")), expected, "a deep glob")
    ops = [op for op in ("list", "list_recursive") if getattr(scene.ops, op)]
    for op in ops:  # A store that filters each page has only empty ones before this name.
        same(_names(scene, op, "d/", "~"), ["~"], f"the names from {op} with a prefix that comes last")
    if not scene.ops.delete:
        return
    for op, early in zip(ops, (names[:3], names[3:6]), strict=False):
        _change_while_listing(scene, op, early, names[6:])
    # A store that pages through deleted entries now has a run of empty pages.
    same(scene.delete_many(*(f"d/{name}" for name in names[:-5])), {}, "the failures of a bulk delete")
    for op in ops:
        left = [name for name in _names(scene, op, "d/") if "/" not in name]
        same(left, [*names[-5:], "~"], f"the names from {op}, after all before them were deleted")
    scene.fs.rmtree(scene.url("d"))
    same(scene.tree(), ["e"], "what rmtree leaves")
