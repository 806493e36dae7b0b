"""Patterns, filters, short flags, signals, resumed downloads and remotes."""

import os
import signal
import subprocess
import uuid

import pytest

import modfs
from modfs._cli import sources
from modfs_conformance._servers import faults
from support import MIB, MODFS, eventually, is_download, is_part, noise

NAMES = ["d/a.csv", "d/b.csv", "d/c.txt", "d/sub/e.csv", "d/sub/f.tmp"]


@pytest.fixture(params=["gs", "file"])
def tree(request, monkeypatch):
    store = request.getfixturevalue(request.param)
    store.use_by_default(monkeypatch)
    modfs.makedirs(store.url("d/sub")) if request.param == "file" else None
    for name in NAMES:
        modfs.write_text(store.url(name), name)
    store.files = lambda: [url.removeprefix(store.url("")) for url in modfs.glob(store.url("**/*.*"))]
    return store


def without(*gone):
    return [name for name in NAMES if name.rpartition("/")[2][0] not in gone]


CHANGES = {
    "cp d/*.csv o/": [*NAMES, "o/a.csv", "o/b.csv"],
    "cp d/**/*.csv o/": [*NAMES, "o/a.csv", "o/b.csv", "o/e.csv"],
    "cp -r d/s* o/": [*NAMES, "o/sub/e.csv", "o/sub/f.tmp"],
    "cp -r d/s* d/sub/e.csv o/": [*NAMES, "o/e.csv", "o/sub/e.csv", "o/sub/f.tmp"],
    "cp -r d/* o/ --exclude=sub --exclude=*.csv": [*NAMES, "o/c.txt"],
    "cp -r d o/ --include=*.csv": [*NAMES, "o/d/a.csv", "o/d/b.csv", "o/d/sub/e.csv"],
    "mv d/*.csv o/": [*without("a", "b"), "o/a.csv", "o/b.csv"],
    "mv d o/ --exclude=*.csv": [*without("c", "f"), "o/d/c.txt", "o/d/sub/f.tmp"],
    "rm d/*.csv": without("a", "b"),
    "rm -rf d/*": [],
    "rm -r d/**": [],
    "rm -r d --exclude=*.csv": without("c", "f"),
    "rm -r d --include=sub/": without("e", "f"),
    "rm -f d/*.none": NAMES,
    "rm d/**/*.csv --exclude=sub/": without("a", "b"),
    "rm -r d/* --exclude=sub/e.csv": without("a", "b", "c", "f"),
    "rm -r d/* --include=sub/": without("e", "f"),
    "rm d/a.csv d/b.csv --exclude=d/b.csv": without("a"),
    "rm -r d/a.csv d/sub --exclude=sub": without("a"),
    "cp d/**/*.csv new --exclude=sub": [*NAMES, "new/a.csv", "new/b.csv"],
    "sync d/**/*.csv o": [*NAMES, "o/a.csv", "o/b.csv", "o/sub/e.csv"],
}


def arguments(tree, line):
    command, *words = line.split()
    return [command, *(word if word[0] == "-" else tree.url(word) for word in words)]


@pytest.mark.parametrize("line", CHANGES)
def test_patterns_and_filters_and_their_dry_runs(tree, run, line):
    modfs.makedirs(tree.url("o"))
    said = run(*arguments(tree, line), "--dry-run")
    assert tree.files() == NAMES
    run(*arguments(tree, line))
    assert tree.files() == CHANGES[line]
    changed = set(CHANGES[line]) ^ set(NAMES)
    targets = {each.split()[-1].removeprefix(tree.url("")) for each in said}
    assert {name for name in targets if not name.endswith("/")} <= changed
    assert all(any(name in each for each in said) for name in changed)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cp d/*.none o/", "nothing matches"),
        ("rm d/*.none", "nothing matches"),
        ("rm d/*", "is a directory; use -r"),
        ("cp d/* o/", "is a directory; use -r"),
        ("rm -r d --include=*.none", "leave nothing"),
        ("rm -r d --exclude=*.{csv,txt}", "each alternative"),
        ("sync d/s* o --delete", "neither --delete"),
        ("mv d o/ --include=*.none", "leave nothing"),
        ("mv d/* d/sub", "into itself"),
        ("cp d/a.csv d/a.csv --dry-run", "same file"),
    ],
)
def test_a_mistake_changes_nothing(tree, run, line, message):
    assert message in run(*arguments(tree, line), code=1)[0]
    assert tree.files() == NAMES


def test_patterns_in_the_commands_that_look(tree, run):
    pattern = tree.url("d/*.csv")
    assert run("cat", pattern) == ["d/a.csvd/b.csv"]
    assert run("du", "-sh", pattern) == [f"7 B  {tree.url(name)}" for name in NAMES[:2]]
    assert [line.split()[:2] for line in run("ls", "-lah", pattern)] == [["7", "B"]] * 2
    assert run("ls", "-S", tree.url("d/**/*.csv"))[0] == tree.url("d/sub/e.csv")


def test_a_name_that_exists_is_no_pattern(tree, run):
    modfs.write_text(tree.url("d/[ab].csv"), "")
    run("rm", tree.url("d/[ab].csv"))
    assert tree.files() == NAMES


def test_a_folder_that_exists_is_no_pattern_either(tree, run):
    for folder in ("r[1]", "r1"):
        modfs.makedirs(tree.url(folder))
        modfs.write_text(tree.url(f"{folder}/a.txt"), "")
    run("rm", tree.url("r[1]/*"))
    assert tree.files() == [*NAMES, "r1/a.txt"]


def test_a_pattern_takes_the_folder_that_an_empty_file_marks(gs, monkeypatch, run):
    gs.use_by_default(monkeypatch)
    for name, data in (("d/x", b""), ("d/x/y", b"1"), ("d/z", b"2")):
        gs.put(name, data)
    run("cp", "-r", gs.url("d/*"), gs.url("o/"))
    run("mv", gs.url("d/*"), gs.url("p/"))
    modfs.as_fsspec().copy(gs.url("o/*"), gs.url("q/"), recursive=True)
    assert gs.keys() == [f"{folder}/{name}" for folder in "opq" for name in ("x/y", "z")]
    for folder in "op":
        gs.put(f"{folder}/x", b"")
    run("rm", "-r", gs.url("o/*"))
    modfs.as_fsspec().rm(gs.url("p/*"), recursive=True)
    assert gs.keys() == ["q/x/y", "q/z"]


@pytest.mark.parametrize("name", [".", "..", "sub/../", "link/."])
def test_a_directory_is_not_emptied_by_the_name_of_a_dot(tmp_path, monkeypatch, run, name):
    (tmp_path / "d/sub").mkdir(parents=True)
    (tmp_path / "d/sub/f").touch()
    (tmp_path / "d/link").symlink_to("sub")
    monkeypatch.chdir(tmp_path / "d")
    assert "'.' or '..'" in run("rm", "-r", name, code=1)[0]
    assert (tmp_path / "d/sub/f").exists()


def test_a_move_spares_what_is_behind_a_link_and_takes_a_link_before_its_file(tmp_path, mem, run):
    for folder in ("d", "real"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.csv").write_text(folder)
    (tmp_path / "d/link").symlink_to("../real")
    (tmp_path / "d/latest.csv").symlink_to("a.csv")
    run("mv", tmp_path / "d/*", mem.url(""), "--include=*.csv")
    assert (os.listdir(tmp_path / "real"), os.listdir(tmp_path / "d")) == (["a.csv"], ["link"])
    assert [modfs.read_text(mem.url(name)) for name in ("a.csv", "latest.csv")] == ["d", "d"]


@pytest.mark.parametrize("line", ["cp -rn d o/", "cp -n d/*.csv o/d/", "mv -n d o/"])
def test_no_clobber_skips_what_is_there(tree, run, line):
    modfs.makedirs(tree.url("o/d"))
    modfs.write_text(tree.url("o/d/a.csv"), "mine")
    run(*arguments(tree, line))
    assert [modfs.read_text(tree.url(f"o/d/{name}.csv")) for name in "ab"] == ["mine", "d/b.csv"]


@pytest.mark.parametrize("source", ["pipe", "tree"])
def test_sigterm_leaves_no_unfinished_upload(s3, tmp_path, source):
    (tmp_path / "f").write_bytes(noise(20 * MIB))
    held = lambda request, handle: (s3.server.stopping.wait(60), handle(request))[1]  # noqa: E731
    s3.server.inject(held, when=lambda request: is_part(request) and request.query["partNumber"] == "2")
    command = [*MODFS, "cp", *(["-"] if source == "pipe" else ["-r", tmp_path]), s3.url("out")]
    with subprocess.Popen(command, stdin=open(tmp_path / "f"), env={**os.environ, **s3.environment}) as job:
        eventually(lambda: any(request.query.get("partNumber") == "2" for request in s3.server.log))
        job.terminate()
    assert (job.returncode, s3.unfinished(), s3.keys()) == (143, 0, [])


DATA = noise(24 * MIB)


@pytest.fixture
def killed(gs, tmp_path, monkeypatch):
    """Returns the file that a download has left, which was killed two thirds of the way through."""
    gs.use_by_default(monkeypatch)

    def is_late(request):
        return is_download(request) and int(request.headers["range"][6:].split("-")[0]) >= 16 * MIB

    gs.server.inject(faults.stall(gs.server.stopping), when=is_late, times=999)
    with subprocess.Popen([*MODFS, "cp", gs.seeded("f", DATA), tmp_path / "f"]) as job:
        (partial,) = eventually(lambda: list(tmp_path.iterdir()))
        eventually(lambda: partial.read_bytes()[: 16 * MIB] == DATA[: 16 * MIB])
        job.send_signal(signal.SIGKILL)
    gs.server.heal()
    gs.server.log.clear()
    return partial


@pytest.mark.parametrize("meanwhile", ["nothing", "new version", "damage"])
def test_a_killed_download_resumes_if_it_can(gs, killed, run, tmp_path, meanwhile):
    expected = DATA[::-1] if meanwhile == "new version" else DATA
    if meanwhile == "new version":
        gs.put("f", expected)
    if meanwhile == "damage":
        with open(killed, "r+b") as file:
            file.write(b"damage")
    run("cp", gs.url("f"), tmp_path / "f")
    assert (os.listdir(tmp_path), (tmp_path / "f").read_bytes() == expected) == (["f"], True)
    assert gs.fetched <= 13 * MIB if meanwhile == "nothing" else gs.fetched == len(DATA)
    assert (tmp_path / "f").stat().st_mtime == pytest.approx(modfs.stat(gs.url("f")).mtime, abs=1)


def test_a_resumed_download_is_verified_whole(gs, killed, run, tmp_path):
    gs.server.inject(
        faults.flip_bit, when=lambda request: request.headers.get("range", "").endswith(str(len(DATA) - 1))
    )
    run("cp", gs.url("f"), tmp_path / "f")
    assert ((tmp_path / "f").read_bytes() == DATA, gs.fetched > len(DATA)) == (True, True)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("MODFS_CONFIG", str(tmp_path / "config.toml"))
    return (tmp_path / "config.toml").write_text


def test_two_remotes_with_a_bucket_of_one_name(s3, minio, config, run):
    config(
        f'[options.s3]\nanonymous = true\n[remotes.old]\nscheme = "s3"\nendpoint = "{s3.server.url}"\n'
        f'[remotes.new]\nscheme = "s3"\nendpoint = "{minio.server.url}"\n'
    )
    s3.put("a/f", b"data")
    run("mkdir", f"new://{s3.bucket}")
    assert run("sync", f"old://{s3.bucket}", f"new://{s3.bucket}") == [
        f"copy old://{s3.bucket}/a/f -> new://{s3.bucket}/a/f"
    ]
    assert minio.client.get_object(Bucket=s3.bucket, Key="a/f")["Body"].read() == b"data"
    assert modfs.glob(f"new://{s3.bucket}/*/*") == [f"new://{s3.bucket}/a/f"]
    assert modfs.Path(f"new://{s3.bucket}/a/f").parent.parent.parts == (f"new://{s3.bucket}/",)
    assert modfs.as_fsspec().cat_file(f"new/{s3.bucket}/a/f") == b"data"


def test_two_remotes_for_one_store_cannot_move_a_file_onto_itself(s3, config, run):
    config(
        "".join(f'[remotes.{name}]\nscheme = "s3"\nendpoint = "{s3.server.url}"\n' for name in ("one", "two"))
    )
    s3.put("f", b"data")
    assert "same file" in run("mv", f"one://{s3.bucket}/f", f"two://{s3.bucket}/f", code=1)[0]
    assert s3.keys() == ["f"]


def test_sync_does_not_delete_its_source_under_another_host_name(s3, config, run):
    endpoints = {"one": s3.server.url, "two": s3.server.url.replace("127.0.0.1", "localhost")}
    config(
        "".join(f'[remotes.{name}]\nscheme = "s3"\nendpoint = "{url}"\n' for name, url in endpoints.items())
    )
    s3.put("d/s/f", b"data")
    assert "same file" in run("sync", f"one://{s3.bucket}/d/s", f"two://{s3.bucket}/d", "--delete", code=1)[0]
    assert s3.keys() == ["d/s/f"]


def test_a_job_under_run_can_open_a_remote(s3, config):
    config(f'[remotes.old-lab]\nscheme = "s3"\nendpoint = "{s3.server.url}"\n')
    s3.put("f", b"data")
    code = f"import fsspec; print(fsspec.open('old-lab://{s3.bucket}/f').open().read())"
    assert subprocess.check_output([*MODFS, "run", MODFS[0], "-c", code]) == b"b'data'\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[remotes.lab]\nendpoint = "x"', "needs a scheme"),
        ('[remotes.s3]\nscheme = "gs"', "has the name of a scheme"),
        ('[remotes.gcs]\nscheme = "s3"', "has the name of a scheme"),
        ('[remotes.Lab]\nscheme = "s3"', "lower-case"),
        ('[remotes.lab]\nscheme = "lab"', "cannot be a remote"),
        ('[remotes.lab]\nscheme = "s4"', "unknown scheme 's4'"),
        ('[remotes.lab]\nscheme = "s3"\nendpont = "x"', "unknown option 'endpont'"),
    ],
)
def test_a_wrong_remote_is_named(config, run, text, message):
    config(text)
    (line,) = run("config", code=1)
    assert (message in line, "config.toml" in line) == (True, True)


@pytest.mark.parametrize("name", ["gs", "s3", "minio", "az"])
def test_buckets_are_listed_made_and_removed(request, name):
    store = request.getfixturevalue(name)
    fs, root, bucket = store.fs, f"{store.scheme}://", f"b{uuid.uuid4().hex}"
    store.server.page_size = 1
    with pytest.raises(FileNotFoundError):
        fs.makedirs(f"{root}{bucket}/a")
    fs.mkdir(root + bucket)
    assert {bucket, store.root.removeprefix(root)} <= set(fs.listdir(root))
    assert root + bucket in [info.url for info in fs.scandir(root) if info.is_dir]
    fs.write_bytes(f"{root}{bucket}/f", b"")
    for refused, text in ((fs.mkdir, "exists"), (fs.rmdir, "not empty"), (fs.rmtree, "never empties")):
        with pytest.raises(OSError, match=text):
            refused(root + bucket)
    with pytest.raises(ValueError, match="needs a bucket"):
        fs.rmtree(root)
    fs.remove(f"{root}{bucket}/f")
    fs.rmdir(root + bucket)
    assert (bucket in fs.listdir(root), fs.exists(root + bucket), fs.isdir(root)) == (False, False, True)


def test_a_forced_rm_goes_on_after_a_match_has_vanished(tmp_path, run, monkeypatch):
    for name in ("d/a/x", "d/b/x"):
        modfs.makedirs((tmp_path / name).parent)
        modfs.write_text(tmp_path / name, name)
    real_expand = sources.expand

    def expand_then_delete(console, text):
        found = real_expand(console, text)
        modfs.rmtree(tmp_path / "d/a")
        return found

    monkeypatch.setattr(sources, "expand", expand_then_delete)
    run("rm", "-rf", f"{tmp_path}/d/*", "--include=x")
    assert list(tmp_path.rglob("x")) == []
