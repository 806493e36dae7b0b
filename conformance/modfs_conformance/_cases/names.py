"""Every character of a name is literal."""

from __future__ import annotations

from modfs_conformance._harness import Scene, case, same

# Each name, beside the one that a careless store would take it for.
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
    "cjk": ("数据", "数"),
    "emoji": ("\U0001f600", "\U0001f601"),
    "long": ("n" * 200, "n" * 199),
}
_FLAT_NAMES = {"case": ("Name", "name"), "decomposed": ("e\u0301", "\u00e9")}


def _stay_apart(scene: Scene, name: str, rival: str) -> None:
    fs, url = scene.fs, scene.put(name, b"one")
    scene.put(rival, b"two")
    same((scene.content(name), scene.content(rival)), (b"one", b"two"), "the two files")
    same(fs.listdir(scene.root), sorted((name, rival)), "the listing")
    same(fs.glob(fs.glob_escape(url) + "*")[:1], [url], "a glob of the escaped name")
    if scene.ops.create and scene.ops.delete:
        fs.copy(url, url + "2")
        fs.remove(url)
        same(
            (scene.tree(), scene.content(name + "2")),
            (sorted((name + "2", rival)), b"one"),
            "a copy and a delete",
        )


@case("list", each=_NAMES)
def file(scene: Scene, names: tuple[str, str]) -> None:
    """A name is stored, listed, copied and deleted literally, apart from its look-alike."""
    _stay_apart(scene, *names)


@case("list", "flat", each=_FLAT_NAMES)
def key(scene: Scene, names: tuple[str, str]) -> None:
    """A flat store neither folds case nor normalises."""
    _stay_apart(scene, *names)


@case(
    "list",
    each={label: _NAMES[label] for label in ("space", "percent", "brackets", "star", "underscore", "cjk")},
)
def directory(scene: Scene, names: tuple[str, str]) -> None:
    """A directory's name is no pattern and needs no escaping."""
    for index, name in enumerate(names):
        scene.put(f"{name}/{index}")
    same([scene.fs.listdir(scene.url(name)) for name in names], [["0"], ["1"]], "the two listings")


@case("list", "flat")
def doubled_slash(scene: Scene) -> None:
    """d//x and d/x are two keys, and each is found once."""
    scene.put("d//x", b"one")
    scene.put("d/x", b"two")
    same((scene.content("d//x"), scene.content("d/x")), (b"one", b"two"), "the two files")
    same(scene.relative(scene.fs.glob(scene.fs.glob_escape(scene.root) + "/**/x")), ["d//x", "d/x"], "a glob")
    same(sum(len(files) for _, _, files in scene.fs.walk(scene.root)), 2, "the files of a walk")
