"""sync, against a model: afterwards both sides are equal."""

import base64
import dataclasses
import hashlib
import io
import os
import pathlib
import random
import time
import uuid

import pytest

import modfs
from conftest import one_of
from modfs._plan import sync_records
from modfs.plugin import Plugin
from modfs_conformance._servers import faults
from modfs_plugins import local
from support import MIB, Store, is_download, is_listing, noise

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


FILTERS = [
    ({}, lambda name: True),
    ({"exclude": ["b"]}, lambda name: "b" not in name.split("/")),
    ({"include": ["/a/", "/a"], "exclude": ["/a/b"]}, lambda name: name[:2] in ("a", "a/") and name != "a/b"),
]


@pytest.fixture
def plain():
    """It has no checksums and no versions. Among the others, gs has CRCs and az has MD5s."""
    return Store(f"memory:///{uuid.uuid4().hex}", None, {})


@pytest.mark.parametrize(
    "schemes",
    ["file-file", "file-gs", "gs-file", "gs-gs", "file-s3", "s3-mem", "mem-file", "gs-az", "file-plain"],
)
def test_random_edits_rollbacks_filters_links_and_faults(request, tmp_path, pauses, schemes):
    stores = [request.getfixturevalue(name) for name in schemes.split("-")]
    fs = modfs.FileSystem(options={store.scheme: store.options for store in stores})
    chance, target = random.Random(schemes), stores[1].url("target")
    (outside := tmp_path / "outside").mkdir()
    (outside / "precious").write_bytes(b"abc")
    # A change of source from one build to the other is a rollback: older files of the same size.
    builds = [stores[0].url(name) for name in ("one", "two")]
    for build in builds:
        fs.makedirs(build)
        fs.write_bytes(build + "/always", build[-3:].encode())
    for _ in range(6 if "s3" in schemes or "az" in schemes else 24):
        source = chance.choice(builds)
        for root in chance.choices([source, source, target], k=3):
            edit(fs, root, chance, outside)
        for server in filter(None, (store.server for store in stores)):
            server.inject(
                chance.choice([faults.lose_reply, faults.cut, faults.status(503)]),
                when=lambda _: chance.random() < 0.2,
            )
        before, offered = contents(fs, target), contents(fs, source)
        filters, is_chosen = chance.choice(FILTERS)
        spared = {name: data for name, data in before.items() if not is_chosen(name)}
        wanted = {name: data for name, data in offered.items() if is_chosen(name)}
        is_blocked = any(f"{a}/".startswith(f"{b}/") or b.startswith(f"{a}/") for a in spared for b in wanted)
        if filters and (is_blocked or has_links(target)):
            filters, spared, wanted = {}, {}, offered
        planned = fs.sync(source, target, delete=True, dry_run=True, **filters)
        assert contents(fs, target) == before
        assert fs.sync(source, target, delete=True, **filters) == planned
        assert (contents(fs, source), contents(fs, target)) == (offered, spared | wanted)
        assert fs.sync(source, target, delete=True, **filters) == ([], [], sorted(wanted))
        assert contents(fs, outside) == {"precious": b"abc"}


def has_links(root):
    """The model sees through a link in the target, whereas a filter goes by the link's own name."""
    return any(path.is_symlink() for path in pathlib.Path(root).rglob("*"))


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


@pytest.mark.parametrize("scheme", ["file", "gs", "az"])
def test_a_run_with_nothing_to_do_reads_no_file(request, tmp_path, monkeypatch, scheme):
    store = request.getfixturevalue(scheme)
    (source := tmp_path / "source").mkdir()
    (source / "f").write_bytes(b"first")
    monkeypatch.setattr(sync_records, "clock", lambda: time.time() + 61)
    pairs = [(source, store.url("d")), (store.url("d"), tmp_path / "back")]
    assert [store.fs.sync(*pair).copied for pair in pairs] == [["f"], ["f"]]
    with monkeypatch.context() as patch:
        patch.setattr(
            "modfs._plan.difference.have_same_bytes", lambda *_: pytest.fail("it compared the files")
        )
        assert [store.fs.sync(*pair).skipped for pair in pairs] == [["f"], ["f"]]
    old = (source / "f").stat()
    (source / "f").write_bytes(b"other")  # in place, and with the old time, as tar and cp -p do
    os.utime(source / "f", ns=(old.st_atime_ns, old.st_mtime_ns))
    assert [store.fs.sync(*pair).copied for pair in pairs] == [["f"], ["f"]]


def test_an_md5_that_the_store_never_checked_is_no_proof(lake, tmp_path):
    (tmp_path / "f").write_bytes(b"right")
    lake.server.put(
        "d/f", b"wrong", {"content-md5": base64.b64encode(hashlib.md5(b"right").digest()).decode()}
    )
    assert lake.fs.sync(tmp_path, lake.url("d")).copied == ["f"]


@pytest.mark.parametrize("pattern", ["uploads", "/uploads/", "./uploads/*", "**/uploads/**"])
def test_the_usual_spellings_of_a_folder_spare_it(mem, tmp_path, pattern):
    modfs.write_text(mem.url("uploads/photo"), "the only copy")
    (tmp_path / "index").touch()
    assert modfs.sync(tmp_path, mem.root, delete=True, exclude=[pattern]).deleted == []


@pytest.mark.parametrize(
    ("filters", "reason"),
    [
        ({"exclude": ["*"], "include": ["*.csv"]}, "excludes all"),
        ({"exclude": ["{up,down}loads"]}, "alternative"),
        ({"exclude": ["^uploads/.*$"]}, "regular expression"),
        ({"exclude": ["site/uploads"]}, "inside the folder"),
        ({"exclude": ["uploads/*.jpg"]}, "stops at a slash"),
        ({"exclude": ["!uploads"]}, "negation"),
        ({"exclude": ["../uploads"]}, "cannot match"),
    ],
)
def test_a_filter_from_another_dialect_is_refused_before_any_change(mem, tmp_path, filters, reason):
    modfs.write_text(mem.url("site/uploads/2020/a.jpg"), "the only copy")
    (tmp_path / "a.csv").touch()
    with pytest.raises(ValueError, match=reason):
        modfs.sync(tmp_path, mem.url("site"), delete=True, **filters)
    assert contents(modfs, mem.root) == {"site/uploads/2020/a.jpg": b"the only copy"}


def test_a_link_that_leads_nowhere_stops_the_deletes(mem, tmp_path):
    modfs.write_text(mem.url("photos/a.jpg"), "the backup")
    (tmp_path / "photos").symlink_to(tmp_path / "unplugged")
    with pytest.raises(modfs.TreeError, match="leads nowhere"):
        modfs.sync(tmp_path, mem.root, include=["*.jpg"], delete=True)
    assert modfs.exists(mem.url("photos/a.jpg"))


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


@pytest.mark.parametrize("error", [io.UnsupportedOperation, PermissionError])
def test_a_link_that_cannot_be_replaced_is_an_error_and_leaves_nothing_behind(tmp_path, error):
    def rename(source, target, request):
        raise error

    fs = modfs.FileSystem()
    fs.register(Plugin(scheme="linked", ops=dataclasses.replace(local.plugin.ops, rename=rename)))
    (source := tmp_path / "s").mkdir(), (target := tmp_path / "t").mkdir()
    (source / "f").write_text("new"), (tmp_path / "other").write_text("other")
    (target / "f").symlink_to(tmp_path / "other")
    with pytest.raises(OSError, match="could not copy"):
        fs.sync(source, f"linked://{target}")
    assert (os.listdir(target), (target / "f").read_text()) == (["f"], "other")


def test_delete_spares_a_chain_of_links_and_an_excluded_empty_folder(tmp_path):
    (source := tmp_path / "s").mkdir(), (target := tmp_path / "t").joinpath("old/.cache").mkdir(parents=True)
    (tmp_path / "f").write_text("data")
    (target / "l").symlink_to(tmp_path / "f"), (source / "a").symlink_to(target / "l")
    assert modfs.sync(source, target, delete=True, exclude=[".cache"]).deleted == []
    assert (source / "a").read_text() == (target / "a").read_text() == "data"


@pytest.mark.parametrize("store", ["file", "mem", "gs"])
def test_sync_keeps_a_folder_that_became_empty(request, tmp_path, store):
    store, source = request.getfixturevalue(store), tmp_path / "source"
    (source / "d").mkdir(parents=True)
    (source / "keep").write_bytes(b"keep")
    (source / "d/f").write_bytes(b"f")
    store.fs.sync(source, store.url("t"), delete=True)
    (source / "d/f").unlink()
    store.fs.sync(source, store.url("t"), delete=True)
    assert store.fs.isdir(store.url("t/d"))
