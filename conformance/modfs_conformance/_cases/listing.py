"""Listings, directories and patterns."""

from __future__ import annotations

from modfs._runtime.tasks import flatten
from modfs_conformance._harness import case, holds, raises, same
from modfs_conformance._scene import Scene

_LAYOUT = "a.txt ab.txt .h b.csv d/x.txt d/e/y.txt d/e/z.csv d2/x.txt"
_PATTERNS = {
    "star": ("*", ".h a.txt ab.txt b.csv d d2"),
    "suffix": ("*.txt", "a.txt ab.txt"),
    "question": ("?.*", "a.txt b.csv"),
    "class": ("[ab].*", "a.txt b.csv"),
    "negated_class": ("[!a].???", "b.csv"),
    "directories": ("*/", "d/ d2/"),
    "two_levels": ("d*/*.txt", "d/x.txt d2/x.txt"),
    "literal_after_star": ("*/e/y.txt", "d/e/y.txt"),
    "deep": ("**/*.txt", "a.txt ab.txt d/e/y.txt d/x.txt d2/x.txt"),
    "deep_all": ("d/**", "d/ d/e d/e/y.txt d/e/z.csv d/x.txt"),
    "deep_directories": ("d/**/", "d/ d/e/"),
    "deep_middle": ("**/e/*", "d/e/y.txt d/e/z.csv"),
    "missing_directory": ("no/*", ""),
    "through_a_file": ("a.txt/*", ""),
}


@case("list", each=_PATTERNS)
def glob(scene: Scene, example: tuple[str, str]) -> None:
    """A pattern matches what the standard glob would with recursive=True and include_hidden=True."""
    scene.build(_LAYOUT)
    found = scene.fs.glob(f"{scene.fs.glob_escape(scene.root)}/{example[0]}")
    same(scene.relative(found), example[1].split(), example[0])


@case("list")
def one_level(scene: Scene) -> None:
    """A listing has each child once, and nothing deeper or beside it."""
    scene.build("d/a d/s/x d/s/y d/s/t/z d2/b d.x")
    same(sorted(info.name for info in scene.fs.scandir(scene.url("d"))), ["a", "s"], "scandir")
    same(scene.fs.listdir(scene.url("d/")), ["a", "s"], "listdir with a trailing slash")


@case("list")
def entries_agree_with_stat(scene: Scene) -> None:
    """An entry's URL can be opened, and its kind, size, time and version are those from stat."""
    scene.build("a=3 empty s/x=5")
    entries = sorted(scene.fs.scandir(scene.root), key=lambda info: info.name)
    same(
        [(info.name, info.is_dir) for info in entries],
        [("a", False), ("empty", False), ("s", True)],
        "the entries",
    )
    deep = [(scene.url(name), info) for name, info in flatten(scene.store.descendants(scene.path("")))]
    for url, info in [*((info.url, info) for info in entries), *deep]:
        found = scene.fs.stat(url)
        if not info.is_dir:
            same(info.size if info.size is not None else found.size, found.size, f"the size of {url}")
            same(info.version or found.version, found.version, f"the version of {url}")
            is_near = not (info.mtime and found.mtime) or abs(info.mtime - found.mtime) <= 60
            holds(is_near, f"the mtime {found.mtime} for {url}", info.mtime)


@case("list")
def walk(scene: Scene) -> None:
    """walk goes top down in sorted order, and skips what the caller prunes."""
    scene.build("f a/x a/s/y b/z")
    seen = []
    for folder, folders, files in scene.fs.walk(scene.root):
        seen.append((folder.removeprefix(scene.root), list(folders), files))
        folders[:] = [name for name in folders if name != "s"]
    same(seen, [("", ["a", "b"], ["f"]), ("/a", ["s"], ["x"]), ("/b", [], ["z"])], "the walk")


@case("list")
def walk_of_missing_directory(scene: Scene) -> None:
    """Walking a directory that does not exist raises FileNotFoundError."""
    with raises(FileNotFoundError, "walk"):
        list(scene.fs.walk(scene.url("no")))


@case("list", "create", "delete")
def follows_changes(scene: Scene) -> None:
    """A listing shows this process's writes and deletes at once."""
    scene.build("a")
    same(scene.fs.listdir(scene.root), ["a"], "at first")
    scene.put("b")
    scene.fs.remove(scene.url("a"))
    same(scene.fs.listdir(scene.root), ["b"], "after a write and a delete")


@case("list")
def parents_are_directories(scene: Scene) -> None:
    """Each ancestor of a file counts as a directory, whether or not its URL ends in a slash."""
    scene.put("a/b/f")
    for url in map(scene.url, ("a", "a/", "a/b")):
        same((scene.fs.exists(url), scene.fs.isdir(url), scene.fs.isfile(url)), (True, True, False), url)


@case("list")
def file_with_a_slash_is_absent(scene: Scene) -> None:
    """A trailing slash names a directory, never a file."""
    scene.put("f")
    same(scene.fs.exists(scene.url("f/")), False, "exists(f/)")


@case("list", "create")
def write_to_directory_name(scene: Scene) -> None:
    """A file's name cannot end in a slash."""
    with raises(IsADirectoryError, "a write to f/"):
        scene.fs.write_bytes(scene.url("f/"), b"data")


@case("list", "create", "delete", "flat")
def implied_directory_goes_with_its_file(scene: Scene) -> None:
    """A directory that only a write created stops existing when its last file is deleted."""
    scene.fs.remove(scene.put("d/f"))
    same(scene.fs.exists(scene.url("d")), False, "exists(d)")


@case("list", "create", "flat")
def file_and_directory_of_one_name(scene: Scene) -> None:
    """If a and a/b both exist, a is the file and a/ the directory, and a listing gives them in that order."""
    scene.build("a/b=2 a=1")
    same((scene.fs.isfile(scene.url("a")), scene.fs.isdir(scene.url("a/"))), (True, True), "a and a/")
    listed = [name for name, _ in flatten(scene.store.children(scene.path("")))]
    same(listed, ["a", "a/"], "the order of the listing, which must be sorted by name")
    entries = list(scene.fs.scandir(scene.root))
    same(sorted(scene.relative([info.url for info in entries])), ["a", "a/"], "the URLs that scandir gives")
    for info in entries:
        same(scene.fs.stat(info.url).is_dir, info.is_dir, f"is_dir from stat of {info.url}")
