"""Command lines and streams that could make a command lose data and still exit with 0."""

import os
import select
import subprocess

import pytest

from conftest import gcs_store
from modfs._cli.main import main
from support import MODFS


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def test_options_before_and_after_the_command(gs, monkeypatch):
    gs.use_by_default(monkeypatch)
    with gcs_store() as other:
        gs.put("x", b"default store")
        other.put("x", b"named store")
        code = main(["-o", f"gs.endpoint={other.server.url}", "rm", "-o", "gs.anonymous=true", gs.url("x")])
        assert (code, gs.keys(), other.keys()) == (0, ["x"], [])


@pytest.mark.parametrize("source", [["-r", "d"], ["-r", "d/*"], ["d/**/*.tmp"]], ids=" ".join)
@pytest.mark.parametrize("exclude", ["d/keep/", "{}/d/keep"])
def test_exclude_that_starts_with_the_folder(here, source, exclude):
    make(here, "d/keep/a.tmp", "d/junk/b.tmp")
    code = main(["rm", *source, "--exclude", exclude.format(here)])
    assert (here / "d/keep/a.tmp").exists(), code


@pytest.mark.parametrize("source", ["d", "d/*"])
def test_cp_with_an_exclude_that_starts_with_the_folder(here, source):
    make(here, "d/secrets/key", "d/a")
    code = main(["cp", "-r", source, "o/", "--exclude", "d/secrets"])
    assert not list(here.glob("o/**/key")), code


@pytest.mark.parametrize("exclude", ["/keep/*", "./keep/*", "keep/*", "/keep/**", "/*/sub"])
@pytest.mark.parametrize("command", [["rm", "-r", "d"], ["sync", "--delete", "s", "d"]], ids=["rm", "sync"])
def test_exclude_of_a_folders_children(here, exclude, command):
    make(here, "d/keep/a", "d/keep/sub/b", "d/junk", "s/new")
    code = main([*command, "--exclude", exclude])
    assert (here / "d/keep/sub/b").exists(), code


@pytest.mark.parametrize("pattern", ["d/*", "d/s*/*", "d/*/", "d/[!a]*", "d/**"])
def test_sync_of_a_pattern_takes_what_cp_takes(here, pattern):
    make(here, "d/a", "d/b", "d/s/c", "d/s/t/e")
    assert main(["cp", "-r", pattern, "copied/"]) == 0
    assert main(["sync", pattern, "synced"]) == 0
    contents = [
        sorted((here / top / n).read_text() for n in files(here / top)) for top in ("synced", "copied")
    ]
    assert contents[0] == contents[1]


@pytest.mark.parametrize("pattern", ["d/*/ou[t]", "d/*/out"])
@pytest.mark.parametrize("command", ["rm", "cp"])
def test_pattern_with_a_literal_end_and_a_marker(gs, monkeypatch, here, pattern, command):
    gs.use_by_default(monkeypatch)
    gs.put("d/1/out", b"")
    gs.put("d/1/out/part", b"data")
    assert main([command, "-r", gs.url(pattern), *(["o/"] if command == "cp" else [])]) == 0
    found, wanted = (gs.keys(), []) if command == "rm" else (files(here / "o"), ["out/part"])
    assert found == wanted


def test_mv_onto_another_source(here):
    make(here, "d/a/b/c.txt", "d/b/c.txt")
    code = main(["mv", "d/*/*", "d", "--include", "*.txt"])
    assert sorted((here / n).read_text() for n in files(here)) == ["d/a/b/c.txt", "d/b/c.txt"], code


def test_a_nonblocking_stdin_is_read_to_its_end(here, monkeypatch):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    os.write(writing, b"first ")
    wait = select.select

    def send_the_rest(*lists):
        os.write(writing, b"second")
        os.close(writing)
        return wait(*lists)

    monkeypatch.setattr(select, "select", send_the_rest)
    with open(reading) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert main(["cp", "-", "out"]) == 0
    assert (here / "out").read_text() == "first second"


@pytest.mark.parametrize("args", [["cat", "in"], ["cp", "in", "-"]], ids=["cat", "cp"])
def test_a_short_write_to_an_unbuffered_stdout_is_an_error(here, args):
    (here / "in").write_bytes(b"x" * 10_000)
    limited = ["sh", "-c", 'ulimit -f 8 && exec "$@" >out', "sh", *MODFS, *args]
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(limited, env=environment, stderr=subprocess.PIPE)
    assert (done.returncode, b"too large" in done.stderr) == (1, True)


def test_a_caret_in_brackets_is_refused(run, here):
    make(here, "d/a", "d/b")
    assert "'[!'" in run("rm", "d/[^a]*", code=1)[0]
    assert files(here) == ["d/a", "d/b"]


def test_mv_with_a_filter_keeps_the_modes_of_the_folders_that_it_makes(run, here):
    make(here, "x/private/key", "x/a.tmp")
    (here / "x/private").chmod(0o700)
    run("mv", "--exclude", "*.tmp", "x", "y")
    assert (here / "y/private").stat().st_mode & 0o777 == 0o700
