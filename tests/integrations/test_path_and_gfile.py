import os
import pathlib
import pickle

import pytest

import modfs
from modfs import Path, gfile
from modfs_conformance._servers import faults


@pytest.mark.parametrize("text", ["/a/b.tar.gz", "a/b", "a", ".hidden", "/", "/a/b/", "."])
def test_a_local_path_comes_apart_as_in_pathlib(text):
    ours, theirs = Path(text), pathlib.PurePosixPath(text)
    for name in ("name", "stem", "suffix", "suffixes", "parts", "anchor"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert [str(path) for path in (ours.parent, *ours.parents)] == [
        str(path) for path in (theirs.parent, *theirs.parents)
    ]


def test_a_url_comes_apart_at_the_bucket():
    path = Path("gs://bucket") / "d" / "a #1.csv"
    assert (str(path), path.parts) == ("gs://bucket/d/a #1.csv", ("gs://bucket/", "d", "a #1.csv"))
    assert [str(parent) for parent in path.parents] == ["gs://bucket/d", "gs://bucket"]
    assert (path.parents[-1].parent, path / "/x") == (Path("gs://bucket/"), Path("gs://bucket/x"))
    assert str(path.with_suffix(".gz").with_stem("b").relative_to("gs://bucket")) == "d/b.gz"
    assert (path.match("d/*.csv"), path.is_relative_to("gs://bucket/d2")) == (True, False)
    assert sorted({pickle.loads(pickle.dumps(path)), path, path.parent}) == [path.parent, path]


def test_the_builtin_open_refuses_a_remote_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match="not on the local disk"):
        open(Path("mem://f"), "w")
    assert (os.listdir(), os.fspath(Path("file:///a/b"))) == ([], "/a/b")


def test_a_paths_habits(writable):
    root = Path(writable.root, "[top]", filesystem=writable.fs)
    (root / "d/e").mkdir(parents=True)
    (root / "d/e").mkdir(exist_ok=True)
    assert (root / "d/a.txt").write_text("één") == 3
    (root / "d/a.txt").touch()
    moved = (root / "d/a.txt").copy(root / "b.txt").rename(root / "d/e/c.txt")
    assert (moved.read_text(), moved.stat().st_size, moved.stat()) == ("één", 5, writable.fs.stat(moved))
    assert [path.name for path in root.rglob("*.txt")] == ["a.txt", "c.txt"]
    assert sorted((path.name, path.is_dir()) for path in (root / "d").iterdir()) == [
        ("a.txt", False),
        ("e", True),
    ]
    moved.unlink()
    moved.unlink(missing_ok=True)
    moved.parent.rmdir()
    assert list(root.walk()) == [(root, ["d"], []), (root / "d", [], ["a.txt"])]


@pytest.fixture
def root(writable, monkeypatch):
    writable.use_by_default(monkeypatch)
    return writable.url("top")


def test_gfile_functions(root):
    gfile.makedirs(gfile.join(root, "d", b"e"))
    gfile.mkdir(f"{root}/d")
    gfile.GFile(f"{root}/d/empty".encode(), "w").close()
    with gfile.GFile(f"{root}/a", "wb") as file:
        file.write("text")
    for call in (gfile.copy, gfile.rename):
        with pytest.raises(FileExistsError):
            call(f"{root}/a", f"{root}/d/empty")
    gfile.Copy(oldpath=f"{root}/a", newpath=f"{root}/b")
    gfile.rename(f"{root}/b", f"{root}/d/empty", overwrite=True)
    assert (gfile.stat(f"{root}/d/empty").length, gfile.Stat(root).is_directory) == (4, True)
    assert gfile.glob([f"{root}/**", f"{root}/a"]) == [f"{root}/a", f"{root}/d", f"{root}/a"]
    steps = [(root, ["d"], ["a"]), (f"{root}/d", ["e"], ["empty"]), (f"{root}/d/e", [], [])]
    assert (list(gfile.walk(root)), list(gfile.Walk(root, in_order=False))) == (steps, steps[::-1])
    errors = []
    assert (list(gfile.walk(f"{root}/no", onerror=errors.append)), type(errors[0])) == ([], FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        gfile.listdir(f"{root}/a")
    gfile.rmtree(f"{root}/a")
    gfile.rmtree(f"{root}/d")
    assert (gfile.listdir(root), gfile.exists(f"{root}/a"), "" in gfile.get_registered_schemes()) == (
        [],
        False,
        True,
    )


def test_gfile_flush_publishes_and_an_exception_discards_the_rest(root):
    gfile.makedirs(root)
    with gfile.GFile(url := f"{root}/f", "w+") as file:
        file.write("één\r\n")
        file.flush()
        assert (file.size(), file.read(1), file.tell()) == (7, "é", 2)
        file.write(b"two")
        file.flush()
        assert file.readlines() == ["én\n", "two"]
    with pytest.raises(KeyError), gfile.GFile(url, "w") as file:
        file.write("lost")
        raise KeyError
    with pytest.raises(ValueError, match="closed"):
        file.write("after close")
    file = gfile.GFile(url, "rb")
    assert (file.seek(-3, 2), file.read(99), file.seek(position=0), next(file)) == (
        None,
        b"two",
        None,
        "één\r\n".encode(),
    )


def test_gfile_misuse_and_failures(gs, monkeypatch):
    gs.use_by_default(monkeypatch)
    with pytest.raises(ValueError, match="mode"):
        gfile.GFile(gs.url("f"), "x")
    for wrong in (gfile.GFile(gs.url("f"), "w").read, lambda: gfile.GFile(gs.url("f")).write("")):
        with pytest.raises(PermissionError, match="isn't open"):
            wrong()
    assert gs.requests == 0
    gs.server.inject(faults.status(403), times=9)
    for call in (gfile.isdir, lambda url: list(gfile.GFile(url))):
        with pytest.raises(PermissionError):
            call(gs.url("f"))
    assert modfs.stats()["requests"] == 3  # After a refused listing, isdir looks for a file.


def test_more_of_pathlib(writable):
    root = Path(writable.root, "top", filesystem=writable.fs)
    (root / "d").mkdir(parents=True)
    (file := root / "a.txt").write_text("text")
    assert file.copy_into(root / "d").read_text() == "text"
    assert [(str(top.relative_to(root)), names) for top, _, names in root.walk(top_down=False)] == [
        ("d", ["a.txt"]),
        (".", ["a.txt"]),
    ]
    assert str(file.relative_to(root / "d", walk_up=True)) == "../a.txt"
    assert (file.samefile(root / "a.txt"), file.samefile(root / "d/a.txt")) == (True, False)
    assert (file.is_symlink(), file.is_block_device(), file.lstat().st_size) == (False, False, 4)
    assert Path.from_uri(file.as_uri()) == Path(str(file))


def test_gfile_reads_first_in_w_plus_and_again_after_with(mem):
    with gfile.GFile(mem.url("f"), "w+") as file:
        assert file.read() == ""
        file.write("text")
    assert file.read() == "text"


def test_local_path_relative_to_with_a_doubled_slash():
    assert str(modfs.Path("/data//x").relative_to("/data")) == "x"


def test_a_relative_path_adds_no_dot_to_a_key():
    out = modfs.Path("mem://out")
    assert str(out / modfs.Path("src").relative_to("src") / "a") == "mem://out/a"
    assert (str(out / modfs.Path("./a")), str(out / "./a")) == ("mem://out/a", "mem://out/./a")


def test_a_key_with_an_empty_name_has_no_relative_form():
    with pytest.raises(ValueError, match="empty name"):
        modfs.Path("mem://src//config").relative_to("mem://src")


@pytest.mark.parametrize("how", ["resolve", "absolute"])
def test_a_path_with_a_tilde_is_in_the_home_folder(tmp_path, monkeypatch, how):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert str(getattr(modfs.Path("~/x"), how)()) == str(tmp_path / "x")
