"""sync, against a model: afterwards both sides are equal."""

import os
import random

import pytest

import modfs
from conftest import one_of
from modfs_conformance._servers import faults
from support import MIB, is_download, is_listing, noise

checked = one_of("checked", "gs", "minio")
NAMES = ["a", "b", "a/a", "a/b", "b/a", "a/a/a", "c/c/c"]


def contents(fs, root):
    root = str(root)
    return {url[len(root) + 1 :]: fs.read_bytes(url) for url in fs.glob(root + "/**") if fs.isfile(url)}


def edit(fs, root, chance, outside):
    """Writes, deletes or links one name, over whatever is in its way."""
    name, is_local = chance.choice(NAMES), "://" not in root
    parts = name.split("/")
    for depth in range(1, len(parts) + 1):
        url = f"{root}/{'/'.join(parts[:depth])}"
        if (is_local and os.path.islink(url)) or fs.isfile(url):
            fs.remove(url)
    if fs.isdir(url):
        fs.rmtree(url)
    if (roll := chance.random()) < 0.2:
        return
    if is_local:
        fs.makedirs(url.rpartition("/")[0])
    if is_local and roll < 0.4:
        os.symlink(chance.choice([outside, outside / "precious"]), url)
    else:
        fs.write_bytes(url, chance.randbytes(chance.choice([0, 3, 3, 3])))
        if is_local:
            os.utime(url, (chance.choice([1, 4e9]),) * 2)


@pytest.mark.parametrize(
    "schemes", ["file-file", "file-gs", "gs-file", "gs-gs", "file-s3", "s3-mem", "mem-file"]
)
def test_random_edits_swaps_links_and_faults(request, tmp_path, pauses, schemes):
    stores = [request.getfixturevalue(name) for name in schemes.split("-")]
    fs, chance = (
        modfs.FileSystem(options={store.scheme: store.options for store in stores}),
        random.Random(schemes),
    )
    source, target = stores[0].url("source"), stores[1].url("target")
    (outside := tmp_path / "outside").mkdir()
    (outside / "precious").write_bytes(b"abc")
    fs.makedirs(source)
    fs.write_bytes(source + "/always", b"there")
    for _ in range(5 if "s3" in schemes else 20):
        for root in chance.choices([source, source, target], k=3):
            edit(fs, root, chance, outside)
        for server in filter(None, (store.server for store in stores)):
            server.inject(
                chance.choice([faults.lose_reply, faults.cut, faults.status(503)]),
                when=lambda _: chance.random() < 0.2,
            )
        before, expected = contents(fs, target), contents(fs, source)
        planned = fs.sync(source, target, delete=True, dry_run=True)
        assert contents(fs, target) == before
        assert fs.sync(source, target, delete=True) == planned
        assert (contents(fs, source), contents(fs, target)) == (expected, expected)
        assert fs.sync(source, target, delete=True) == ([], [], sorted(expected))
        assert contents(fs, outside) == {"precious": b"abc"}


@pytest.mark.parametrize("checksum", [False, True])
def test_stored_checksums_save_the_downloads(checked, tmp_path, checksum):
    for name, size in (("small", 10), ("large", 9 * MIB)):
        (tmp_path / name).write_bytes(noise(size))
    fs, up, across = checked.fs, checked.url("up"), checked.url("across")
    assert fs.sync(tmp_path, up).copied == fs.sync(up, across).copied == ["large", "small"]
    for ends in ((tmp_path, up), (up, tmp_path), (up, across)):
        assert fs.sync(*ends, checksum=checksum) == ([], [], ["large", "small"])
    (tmp_path / "large").write_bytes(noise(9 * MIB, seed=1))
    os.utime(tmp_path / "large", (1, 1))
    assert fs.sync(tmp_path, up, checksum=checksum).copied == ["large"]
    assert not any(map(is_download, checked.server.log))


def test_with_no_checksum_an_old_file_is_skipped_unless_told_otherwise(tmp_path, tune):
    (tmp_path / "f").write_text("source")
    modfs.write_text(target := f"memory://{tmp_path}/f", "edited")
    assert modfs.sync(tmp_path, target[:-2], dry_run=True).copied == ["f"]
    tune(clock_slack_seconds=-1)  # as if the target were long since written
    assert [modfs.sync(tmp_path, target[:-2], checksum=each).copied for each in (False, True)] == [[], ["f"]]


def test_a_failed_or_partial_listing_deletes_nothing(gs, tmp_path):
    gs.server.page_size = 1
    for name in "abc":
        gs.put(f"d/{name}", b"x")
    gs.fs.sync(gs.url("d"), tmp_path)
    gs.server.inject(
        faults.status(403), when=lambda request: is_listing(request) and "pageToken" in request.query
    )
    with pytest.raises(PermissionError):
        gs.fs.sync(gs.url("d"), tmp_path, delete=True)
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c"]


@pytest.mark.parametrize(("old", "new"), [("x", "x/inner"), ("x/inner", "x")])
def test_what_is_in_the_way_stays_until_its_successor_is_whole(gs, tmp_path, old, new):
    (tmp_path / old).parent.mkdir(exist_ok=True)
    (tmp_path / old).write_text("old")
    gs.put(f"d/{new}", b"new")
    gs.server.inject(faults.flip_bit, when=is_download, times=99)
    with pytest.raises(modfs.TreeError, match="checksum"):
        gs.fs.sync(gs.url("d"), tmp_path, delete=True)
    assert (contents(gs.fs, tmp_path), os.listdir(tmp_path)) == ({old: b"old"}, ["x"])


def test_filters_spare_names_from_both_copying_and_deleting(mem, tmp_path):
    for name in ("a.txt", "a.log", "d/b.txt", "cache/c.txt"):
        modfs.write_text(mem.url(name), "x")
    (tmp_path / "old").mkdir()
    for name in ("old/kept.log", "old/gone.txt"):
        (tmp_path / name).touch()
    seen = []
    done = modfs.sync(
        mem.root, tmp_path, delete=True, include=["*.txt"], exclude="cache/", progress=seen.append
    )
    assert (done.copied, done.deleted, len(seen)) == (["a.txt", "d/b.txt"], ["old/gone.txt"], 2)
    done = modfs.sync(mem.root, tmp_path, delete=True, exclude=["*.log", "cache/*"])
    assert (done, os.listdir(tmp_path / "old")) == (([], [], ["a.txt", "d/b.txt"]), ["kept.log"])


def test_sync_never_overwrites_what_a_source_link_leads_to(tmp_path):
    (source := tmp_path / "s").mkdir(), (target := tmp_path / "t").mkdir()
    (target / "b").write_text("only copy"), (source / "b").write_text("other")
    (source / "z").symlink_to(target / "b")
    with pytest.raises(OSError, match="would lose"):
        modfs.sync(source, target)
    assert (source / "z").read_text() == "only copy"


def test_delete_spares_a_chain_of_links_and_an_excluded_empty_folder(tmp_path):
    (source := tmp_path / "s").mkdir(), (target := tmp_path / "t").joinpath("old/.cache").mkdir(parents=True)
    (tmp_path / "f").write_text("data")
    (target / "l").symlink_to(tmp_path / "f"), (source / "a").symlink_to(target / "l")
    assert modfs.sync(source, target, delete=True, exclude=[".cache"]).deleted == []
    assert (source / "a").read_text() == (target / "a").read_text() == "data"
