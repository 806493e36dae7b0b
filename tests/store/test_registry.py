"""Loading plugins, and holding them to their contract."""

import dataclasses
import errno

import pytest

import modfs
from modfs.plugin import (
    API_VERSION,
    BufferedUpload,
    Download,
    Info,
    Ops,
    Page,
    Plugin,
    Traits,
    TransientError,
)
from support import MIB, noise, run_python

DATA = noise(MIB)
INFO = Info(size=len(DATA), version="1")


def read(path, request):
    return Download(info=INFO, body=DATA[request.start : request.start + request.length])


TWO_OPS = Ops(stat=lambda path: INFO, read=read)


def with_ops(**changes):
    fs = modfs.FileSystem()
    fs.register(Plugin(scheme="toy", ops=dataclasses.replace(TWO_OPS, **changes)))
    return fs


def test_two_ops_get_the_caches_and_registration_is_private():
    fs = with_ops()
    assert fs.read_bytes("toy://f") == fs.read_bytes("toy://f") == DATA
    assert fs.stats()["bytes_fetched"] == len(DATA)
    assert set(fs.schemes()) - set(modfs.schemes()) == {"toy"}


@pytest.mark.parametrize(
    ("plugin", "fault"),
    [
        (Plugin(scheme="toy", ops=TWO_OPS, api_version=API_VERSION + 1), "'toy'.*API version 2"),
        (Plugin(scheme="toy", ops=Ops(stat=print)), "'toy'.*required op 'read'"),
        (Plugin(scheme="toy", ops=dataclasses.replace(TWO_OPS, list=[])), "'toy'.*list in place of the op"),
        (Plugin(scheme="toy", ops=dataclasses.replace(TWO_OPS, mkdir=print)), "'toy'.*lacks 'rmdir'"),
        (Plugin(scheme="toy", ops=lambda context: None), "'toy'.*NoneType in place of an Ops"),
        (Plugin(scheme="toy", ops=lambda context: 1 / 0), "'toy'.*ZeroDivisionError"),
        (Plugin(scheme="mem", ops=TWO_OPS), "'mem'.*duplicate"),
        (Plugin(scheme="Bad Name", ops=TWO_OPS), "'Bad Name'.*lower-case"),
    ],
)
def test_a_bad_plugin_is_named_and_spares_the_others(mem, plugin, fault):
    with pytest.raises(modfs.PluginError, match=fault):
        modfs.register(plugin)
        modfs.stat("toy://f")
    assert modfs.write_text(mem.url("f"), "fine").size == 4


def test_bad_entry_points(tmp_path, monkeypatch, mem):
    for name, lines in {
        "one": "twice = a:p\nbroken = toy_broken:p",
        "two": "twice = b:p\nwrong = os:sep",
    }.items():
        (folder := tmp_path / f"{name}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[modfs.plugins]\n{lines}\n")
    (tmp_path / "toy_broken.py").write_text("import not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    faults = {
        "twice": "duplicate.*from one.*from two",
        "broken": "'broken'.*not_installed",
        "wrong": "os:sep.*not a",
    }
    for scheme, fault in faults.items():
        with pytest.raises(modfs.PluginError, match=fault):
            modfs.stat(f"{scheme}://f")
    assert modfs.write_text(mem.url("f"), "fine").size == 4


def test_replace_takes_over_a_scheme_in_use():
    assert not modfs.exists("mem://anything")
    modfs.register(Plugin(scheme="mem", ops=TWO_OPS), replace=True)
    assert modfs.read_bytes("mem://anything", 5, 5) == DATA[5:10]


@pytest.mark.parametrize(
    "breach",
    [
        lambda request: Download(info=INFO, body=bytes(request.length - 1)),
        lambda request: Download(info=INFO, body=bytes(request.length + 1)),
        lambda request: Download(info=INFO, body=(bytes(65_536) for _ in range(16))),
        lambda request: Download(info=INFO, body=bytes(request.length), span=(1, 2)),
        lambda request: Download(info=INFO, body="text"),
        lambda request: Download(info=INFO, body=None),
        lambda request: Download(info={"size": 1}, body=b""),
        lambda request: bytes(request.length),
        lambda request: {}["key"],
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_broken_read_names_the_op_and_is_not_cached(breach, is_first):
    breaches = []

    def read_badly(path, request):
        is_asked_for = request.start <= 300_000 < request.start + request.length  # and not a guess beside it
        return breaches.pop()(request) if breaches and is_asked_for else read(path, request)

    fs = with_ops(read=read_badly)
    if not is_first:
        fs.stat("toy://f")
    breaches.append(breach)
    with pytest.raises(modfs.PluginError, match="'read' op of the 'toy' plugin"):
        fs.read_bytes("toy://f", 300_000, 100_000)
    assert fs.read_bytes("toy://f") == DATA


@pytest.mark.parametrize(
    ("op", "wrong", "call"),
    [
        ("stat", lambda path: None, lambda fs: fs.stat("toy://f")),
        ("stat", lambda path: Info(size=-1), lambda fs: fs.stat("toy://f")),
        ("stat", lambda path: Info(version=3), lambda fs: fs.stat("toy://f")),
        ("list", lambda *_: ["name"], lambda fs: fs.listdir("toy://d")),
        ("list", lambda *_: None, lambda fs: fs.listdir("toy://d")),
        ("create", lambda *_: b"", lambda fs: fs.write_bytes("toy://f", b"")),
        ("create", lambda *_: BufferedUpload(len), lambda fs: fs.write_bytes("toy://f", b"")),
    ],
)
def test_a_wrong_type_names_the_op(op, wrong, call):
    with pytest.raises(modfs.PluginError, match=f"'{op}' op"):
        call(with_ops(**{op: wrong}))


def failing_once(action):
    tries = []

    def attempt(*args):
        tries.append(args)
        if len(tries) % 2:
            raise TransientError(errno.EIO, "busy")
        return action(*args)

    return attempt


def test_retries_come_for_free(pauses):
    def page(directory, request):
        return Page(entries=[Info(name=request.token or "a")], next_token=None if request.token else "b")

    fs = with_ops(
        read=failing_once(read),
        list=failing_once(page),
        create=lambda *_: BufferedUpload(failing_once(lambda data: Info(size=len(data)))),
    )
    assert (fs.read_bytes("toy://f"), fs.listdir("toy://d")) == (DATA, ["a", "b"])
    assert fs.write_bytes("toy://f", b"abc").size == 3
    assert fs.stats()["retries"] == len(pauses) == 4


def test_a_commit_in_doubt_is_not_called_a_conflict(pauses):
    def conflict(data):
        raise FileExistsError

    fs = with_ops(
        create=lambda *_: BufferedUpload(failing_once(conflict)), traits=Traits(exclusive_create=True)
    )
    with pytest.raises(OSError, match="may have succeeded"), fs.open("toy://f", "xb") as file:
        file.write(DATA)  # which is what the store holds


def test_import_is_light_and_plugins_are_lazy():
    code = """
        import sys
        before = set(sys.modules)
        import modfs
        print(sorted(name for name in set(sys.modules) - before if hasattr(sys.modules[name], "__file__")))
        modfs.read_bytes(sys.executable, 0, 1)
        heavy = ("google.auth", "google.cloud.s", "boto", "fsspec", "modfs_plugins.g", "modfs_plugins.s")
        print([name for name in sys.modules if name.startswith(heavy)])
    """
    assert run_python(code).splitlines() == ["['modfs', 'modfs._imports', 'modfs._pickles']", "[]"]


def test_public_names_resolve_and_functions_are_methods():
    functions = {name for name in modfs.__all__ if type(getattr(modfs, name)).__name__ == "function"}
    assert {name for name in dir(modfs.FileSystem) if name[0] != "_"} ^ functions == {
        "aio",
        "close",
        "configure",
    }
