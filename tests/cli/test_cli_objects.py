"""Properties, content types, versions and progress on the command line."""

import io
import re

import pytest

from modfs._cli.main import main
from support import MIB, noise


@pytest.fixture
def modfs(gs, monkeypatch, capsys):
    gs.use_by_default(monkeypatch)

    def run(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        return capsys.readouterr()

    return run


@pytest.fixture
def site(tmp_path):
    for name in ("a.html", "b.csv.gz", "c"):
        (tmp_path / name).write_bytes(noise(MIB))
    return tmp_path


@pytest.mark.parametrize("verb", [["cp", "-r"], ["sync"]])
def test_properties_and_guessed_types(gs, modfs, site, verb):
    modfs(
        *verb, site, gs.url("t"), "--guess-type", "--property", "cache_control=max-age=5", "--metadata", "k=v"
    )
    modfs(*verb, site, gs.url("plain"))
    found = [gs.fs.stat(gs.url(name)) for name in ("t/a.html", "t/b.csv.gz", "t/c", "plain/a.html")]
    assert [info.content_type for info in found] == [
        "text/html",
        "application/gzip",
        *["application/octet-stream"] * 2,
    ]
    assert [(info.properties.get("cache_control"), info.metadata) for info in found] == [
        ("max-age=5", {"k": "v"})
    ] * 3 + [(None, {})]


def test_one_file_a_pipe_and_what_cannot_be_stored(gs, modfs, site, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"data")))
    modfs("cp", "-", gs.url("f"), "--content-type", "a/b", "--property", "storage_class=NEARLINE")
    modfs("cp", gs.url("f"), gs.url("g"), "--property", "storage_class=COLDLINE")
    found = [gs.fs.stat(gs.url(name)) for name in "fg"]
    assert [(info.content_type, info.properties["storage_class"]) for info in found] == [
        ("a/b", "NEARLINE"),
        ("a/b", "COLDLINE"),
    ]
    assert (
        "unknown property 'class'"
        in modfs("cp", site / "c", gs.url("h"), "--property", "class=x", code=1).err
    )
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"data")))
    modfs("cp", "-", gs.url("piped.html"), "--guess-type")
    assert gs.fs.stat(gs.url("piped.html")).content_type == "text/html"
    assert "cannot store" in modfs("sync", gs.root, site / "d", "--property", "acl=x", code=1).err
    assert "standard output" in modfs("cp", gs.url("f"), "-", "--property", "acl=x", code=1).err


def test_old_versions(gs, modfs):
    gs.server.buckets["bucket"].old = {}
    old, new = (gs.fs.write_bytes(url := gs.url("d/f"), data).version_id for data in (b"old", b"newer"))
    for listed in (url, gs.url("d")):
        rows = [line.split() for line in modfs("ls", "--versions", listed).out.splitlines()]
        assert [(row[0], *row[2:]) for row in rows] == [("5", new, url), ("3", old, url)]
    assert (
        modfs("cat", url, "--version-id", old).out == modfs("cp", url, "-", "--version-id", old).out == "old"
    )
    assert re.search(r"size: +3", modfs("stat", url, "--version-id", old).out)
    gs.fs.remove(url)
    assert old in modfs("ls", "--versions", url).out
    assert "-r" in modfs("cp", "-r", gs.url("d"), gs.url("e"), "--version-id", old, code=1).err
    modfs("cp", url, url, "--version-id", old)
    assert gs.fs.read_bytes(url) == b"old"
    assert "offers no old versions" in modfs("ls", "--versions", ".", code=1).err


@pytest.mark.parametrize("verb", [["cp", "-r"], ["sync"], ["mv"]])
def test_progress_has_bytes_rate_and_time_left(gs, modfs, site, verb):
    assert re.search(
        r"3\.00M/3\.00M \[\d\d:\d\d<00:00, .*B/s\]", modfs(*verb, site, gs.url("t"), "--progress").err
    )
    assert modfs("cp", gs.url("t/c"), gs.url("c")).err == ""
