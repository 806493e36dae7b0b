"""Every character of a name is literal."""

from __future__ import annotations

from modfs._runtime.tasks import flatten
from modfs_conformance._harness import SkipError, case, same
from modfs_conformance._scene import Scene

# Each pair holds a name and another that a careless store would confuse it with.
_NAMES = {
    "space": ("a b", "a+b"),
    "edge_spaces": (" a ", "a"),
    "hash": ("a #1", "a "),
    "question": ("a?x=1", "a"),
    "semicolon": ("a;b", "a"),
    "percent": ("a%20b", "a b"),
    "encoded_slash": ("a%2Fb", "a%2fc"),
    "ampersand": ("a&b<c>", "a"),
    "quotes": ("a'b\"c", "abc"),
    "brackets": ("f[1]", "f1"),
    "star": ("f*", "f1"),
    "underscore": ("a_c", "abc"),
    "colon": ("a:b@c", "a"),
    "backslash": ("a\\b", "ab"),
    "dots": ("..a.", ".a"),
    "tilde": ("~a", "a"),
    "plus": ("a+b", "a b"),
    "comma": ("a,b", "a"),
    "temporary": ("a.tmp", "a"),
    "cjk": ("数据", "数"),
    "emoji": ("\U0001f600", "\U0001f601"),
    "long": ("n" * 200, "n" * 199),
}
_FLAT_NAMES = {"case": ("Name", "name"), "decomposed": ("e\u0301", "\u00e9")}
# Every store takes these, side by side.
ODD_NAMES = sorted(
    {name for kind, pair in _NAMES.items() if kind not in ("backslash", "dots") for name in pair}
)


# If a name starts with one of these, a plugin may raise ValueError for it, and the case is then skipped.
_MAY_BE_FORBIDDEN = ("a\\b", "..a.", "d//x")


def _put_odd(scene: Scene, name: str, data: bytes) -> str:
    try:
        return scene.put(name, data)
    except ValueError:
        if not name.startswith(_MAY_BE_FORBIDDEN):
            raise
        raise SkipError(f"the plugin refuses the name {name!r}") from None


def _stay_apart(scene: Scene, name: str, rival: str) -> None:
    fs, url = scene.fs, _put_odd(scene, name, b"one")
    scene.put(rival, b"two")

    def expect(after: str, **files: bytes) -> None:
        """Checks the whole folder. The keyword ``it`` stands for the name under test."""
        contents = {rival: b"two"} | {name if key == "it" else key: data for key, data in files.items()}
        same({each: scene.content(each) for each in scene.tree()}, contents, f"the files after {after}")

    expect("two writes", it=b"one")
    same(fs.glob(fs.glob_escape(url) + "*")[:1], [url], "a glob of the escaped name")
    same(scene.relative(fs.glob(fs.glob_escape(scene.root) + "/**/*")), sorted((name, rival)), "a deep glob")
    if not (scene.ops.create and scene.ops.delete):
        return
    fs.copy(url, scene.url("x"))
    fs.remove(url)
    fs.copy(scene.url("x"), url)
    fs.rename(url, scene.url("y"))
    expect("copies from it and to it, a delete and a move", x=b"one", y=b"one")
    fs.rename(scene.url("y"), url)
    if scene.ops.append and scene.traits.conditional_write:
        scene.append(name, b"+")
    else:
        scene.put(name, b"one+")
    expect("a move to it and an append", x=b"one", it=b"one+")
    scene.delete_many(name, "x")
    expect("a bulk delete")


@case("list", each=_NAMES, once=True)
def file(scene: Scene, names: tuple[str, str]) -> None:
    """Every op takes a name literally, and does not confuse it with a similar one."""
    _stay_apart(scene, *names)


@case("list", "flat", each=_FLAT_NAMES)
def key(scene: Scene, names: tuple[str, str]) -> None:
    """A flat store keeps names apart even if they differ only in case or in Unicode normalisation."""
    _stay_apart(scene, *names)


@case("list", each=_NAMES | _FLAT_NAMES, once=True)
def directory(scene: Scene, names: tuple[str, str]) -> None:
    """A directory's name is no pattern and needs no escaping."""
    if names in _FLAT_NAMES.values():
        scene.require("flat")
    for index, name in enumerate(names):
        _put_odd(scene, f"{name}/{index}", b"")
    same([scene.fs.listdir(scene.url(name)) for name in names], [["0"], ["1"]], "the two listings")
    same(scene.fs.listdir(scene.root), sorted(names), "their parent's listing")
    below = [name for name, _ in flatten(scene.store.descendants(scene.path(names[0])))]
    same(below, ["0"], "all that is under the first")


@case("list", "flat")
def doubled_slash(scene: Scene) -> None:
    """d//x and d/x are two keys, and each is found once."""
    _put_odd(scene, "d//x", b"one")
    scene.put("d/x", b"two")
    same((scene.content("d//x"), scene.content("d/x")), (b"one", b"two"), "the two files")
    same(scene.relative(scene.fs.glob(scene.fs.glob_escape(scene.root) + "/**/x")), ["d//x", "d/x"], "a glob")
    same(sum(len(files) for _, _, files in scene.fs.walk(scene.root)), 2, "the files of a walk")
