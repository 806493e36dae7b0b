import gzip
import os
import random
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import modfs
from conftest import gcs_store
from modfs._plan import copying
from modfs._runtime.tasks import flatten
from modfs_conformance._servers import faults
from modfs_plugins.s3 import changes
from support import MIB, is_download, is_listing, noise


def test_copies_and_moves_stay_on_the_server(cloud):
    cloud.put("s/f", noise(9 * MIB))
    cloud.fs.copy(cloud.url("s/f"), cloud.url("s/g"), overwrite=False)
    cloud.fs.rename(cloud.url("s/f"), cloud.url("s/h"))
    cloud.fs.rename(cloud.url("s"), cloud.url("t"))
    assert (
        sum(request.sent + int(request.headers.get("content-length", 0)) for request in cloud.server.log)
        < 50_000
    )
    assert cloud.keys() == ["t/g", "t/h"]
    assert cloud.fs.read_bytes(cloud.url("t/g")) == noise(9 * MIB)


def test_a_huge_s3_object_is_copied_in_parts(minio, monkeypatch):
    monkeypatch.setattr(changes, "COPY_PART_SIZE", 5 * MIB)
    minio.fs.copy(minio.seeded("f", noise(21 * MIB), "gzip"), minio.url("g"))
    assert sum("x-amz-copy-source-range" in request.headers for request in minio.server.log) == 5
    assert (minio.fs.read_bytes(minio.url("g")), minio.fs.stat(minio.url("g")).content_encoding) == (
        noise(21 * MIB),
        "gzip",
    )


def test_a_copy_between_credentials_is_streamed(gs):
    fs = modfs.FileSystem(options={"gs": gs.options, gs.url("other"): {**gs.options, "user_project": "p"}})
    fs.copy(gs.seeded("f", b"data"), gs.url("other/f"))
    assert [request.query.get("uploadType") for request in gs.server.log if request.method == "POST"] == [
        "multipart"
    ]


def test_a_copy_between_schemes_keeps_attributes_or_warns(gs, s3, tmp_path):
    fs, packed = modfs.FileSystem(options={"gs": gs.options, "s3": s3.options}), gzip.compress(b"text")
    s3.client.put_object(
        Bucket=s3.bucket,
        Key="d/f",
        Body=packed,
        ContentEncoding="gzip",
        ContentType="a/b",
        Metadata={"k": "v"},
    )
    fs.copytree(s3.url("d"), gs.url("d"))
    info = fs.stat(gs.url("d/f"))
    assert (info.content_encoding, info.content_type, info.metadata) == ("gzip", "a/b", {"k": "v"})
    with pytest.warns(RuntimeWarning, match="gzip-encoded"):
        fs.copy(gs.url("d/f"), tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == packed


def test_a_failed_move_deletes_nothing(writable, tmp_path, monkeypatch):
    def fail_b(source, target, *args, real=copying.copy_file, **options):
        if source.path.endswith("/b"):
            raise PermissionError(13, "no", source.url)
        return real(source, target, *args, **options)

    fs = writable.fs
    fs.makedirs(writable.url("s"))
    for name in "abc":
        fs.write_text(writable.url(f"s/{name}"), name)
    monkeypatch.setattr(copying, "copy_file", fail_b)
    with pytest.raises(modfs.TreeError, match="s/b") as caught:
        fs.rename(
            writable.url("s"), f"mem://{tmp_path.name}" if writable.scheme == "file" else writable.url("t")
        )
    assert (list(caught.value.failures), fs.listdir(writable.url("s"))) == (
        [writable.url("s/b")],
        ["a", "b", "c"],
    )


def test_a_move_spares_what_changed_or_appeared_after_the_copy(cloud, tmp_path, monkeypatch):
    async def then_change(*args, real=copying.copy_file, **options):
        copied = await real(*args, **options)
        cloud.put("s/a", b"newer")
        cloud.put("s/late", b"late")
        return copied

    cloud.put("s/a", b"old")
    monkeypatch.setattr(copying, "copy_file", then_change)
    with pytest.raises(modfs.TreeError) as caught:
        cloud.fs.rename(cloud.url("s"), tmp_path / "t")
    assert isinstance(caught.value.failures[cloud.url("s/a")], modfs.FileChangedError)
    assert cloud.keys() == ["s/a", "s/late"]


def test_a_tree_never_lands_outside_its_target(gs, tmp_path):
    for name in ("s/fine", "s/../up", "s/a/../../up", "s//etc/x", "s/link/x", "s/marker/", "s/empty"):
        gs.put(name, b"")
    (tmp_path / "t").mkdir()
    (tmp_path / "t/link").symlink_to("..")
    with pytest.raises(modfs.TreeError) as caught:
        gs.fs.copytree(gs.url("s"), tmp_path / "t")
    assert (len(caught.value.failures), os.listdir(tmp_path)) == (4, ["t"])
    assert os.listdir(tmp_path / "t") == ["link"]


def test_a_tree_goes_concurrently_and_writes_no_needless_markers(gs, tmp_path):
    (tmp_path / "d").mkdir()
    for index in range(8):
        (tmp_path / f"d/{index}").write_text("x")
    barrier = threading.Barrier(8, timeout=30)
    gs.server.inject(
        lambda r, handle: (barrier.wait(), handle(r))[1], when=lambda r: r.method == "POST", times=8
    )
    gs.fs.copytree(tmp_path, gs.url("t"))
    assert gs.keys() == [f"t/d/{index}" for index in range(8)]


def test_a_pipe_in_a_tree_is_reported_and_not_waited_for(tmp_path, mem):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(modfs.TreeError, match="pipe"):
        modfs.copytree(tmp_path, mem.root)


def test_any_executor_will_do(gs, tmp_path, monkeypatch):
    (tmp_path / "f").write_text("new")
    assert gs.fs.read_text(gs.seeded("t/f", b"old")) == "old"
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(int).result()
        monkeypatch.chdir(tmp_path)
        gs.fs.copytree(".", gs.url("t"), executor=pool)
    assert gs.fs.read_text(gs.url("t/f")) == "new"


def test_rmtree_deletes_in_bulk(cloud):
    for index in range(120):
        cloud.put(f"d/{index}&<", b"")
    cloud.fs.rmtree(cloud.url("d"))
    assert cloud.keys() == []
    assert cloud.requests < 10


def test_rmtree_says_which_part_failed(gs):
    for name in ("d/a", "d/b"):
        gs.put(name, b"")
    gs.server.inject(faults.status(501), when=lambda request: "batch" in request.path)
    gs.server.inject(faults.status(403), when=lambda request: request.path.endswith("%2Fb"))
    with pytest.raises(modfs.TreeError, match="d/b") as caught:
        gs.fs.rmtree(gs.url("d"))
    assert (list(caught.value.failures), gs.keys()) == ([gs.url("d/b")], ["d/b"])


def test_only_mkdir_and_rmdir_make_or_remove_a_bucket(cloud):
    cloud.put("f", b"")
    for call in (cloud.fs.rmtree, lambda url: cloud.fs.rename(url, "mem://elsewhere")):
        for url in (cloud.root, cloud.root + "/"):
            with pytest.raises(PermissionError, match="bucket"):
                call(url)
    with pytest.raises(FileNotFoundError, match="bucket"):
        cloud.fs.makedirs(f"{cloud.scheme}://absent-bucket/d")
    cloud.fs.makedirs(cloud.root)
    assert cloud.keys() == ["f"]


@pytest.mark.parametrize("settings", [{}, {"cache_bytes": 0, "metadata_ttl": 0}])
def test_another_clients_marker_is_an_empty_directory(cloud, settings):
    cloud.put("e/", b"")
    fs, url = cloud.filesystem(**settings), cloud.url("e")
    for _ in range(2):
        assert (fs.stat(url).is_dir, fs.listdir(url), list(fs.walk(url))) == (True, [], [(url, [], [])])
    fs.copytree(url, cloud.url("f"))
    fs.rmtree(url)
    assert cloud.keys() == ["f/"]


def test_glob_sends_its_stem_and_prunes_in_parallel(gs):
    for day in range(1200):
        gs.put(f"d/{day:04}/x/f.csv", b"")
    barrier = threading.Barrier(10, timeout=30)
    gs.server.inject(
        lambda r, handle: (barrier.wait(), handle(r))[1], when=lambda r: "/x/" in r.query["prefix"], times=10
    )
    assert gs.fs.glob(gs.url("d/001*/x/f*.csv")) == [gs.url(f"d/001{day}/x/f.csv") for day in range(10)]
    assert sorted(r.query["prefix"] for r in gs.server.log) == [
        "d/001",
        *(f"d/001{day}/x/f" for day in range(10)),
    ]


def test_a_deep_glob_is_one_flat_listing(gs):
    for index in range(3000):
        gs.put(f"d/{index}/f", b"")
    assert len(gs.fs.glob(gs.url("d/**/f"))) == 3000
    assert [is_listing(r) and "delimiter" not in r.query for r in gs.server.log] == [True] * 3


def test_scandir_is_lazy(gs):
    gs.server.page_size = 10
    for index in range(100):
        gs.put(f"d/{index:02}", b"")
    assert next(gs.fs.scandir(gs.url("d"))).name == "00"
    assert gs.requests == 1
    assert not any(map(is_download, gs.server.log))


def test_a_copy_into_an_ancestor_spares_its_source(mem):
    for name in ("a/b/x", "a/b/b/x"):
        modfs.write_text(mem.url(name), name)
    with pytest.raises(OSError, match="its own source"):
        modfs.copytree(mem.url("a/b"), mem.url("a"))
    modfs.copytree(mem.url("a/b/b"), mem.url("a"))
    assert [modfs.read_text(mem.url(name)) for name in ("a/b/x", "a/x")] == ["a/b/x", "a/b/b/x"]


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_that_is_listed_in_ranges_has_each_key_once(gs, tune, seed):
    tune(pages_before_ranges=1, range_pages=1)
    chance = random.Random(seed)
    parts = ["a", "a.b", "a0", "b c", "é"]
    keys = {"/".join(chance.choices(parts, k=chance.randint(1, 3))) + f"/{n}" for n in range(5000)} | {
        "a",
        "b c",
        "z",
    }
    for key in (*keys, "a/", "hollow/"):
        gs.put(f"t/{key}", b"")
    found = [name for name, _ in flatten(gs.fs._engine.locate(gs.url("t")).store.descendants("bucket/t"))]
    assert sorted(found) == sorted([*keys, "a/", "hollow/"])
    assert any("startOffset" in request.query for request in gs.server.log)


def test_rmtree_above_a_prefix_with_another_endpoint(gs):
    with gcs_store() as other:
        gs.put("d/sub/x", b"one")
        other.put("d/sub/x", b"two")
        with modfs.FileSystem(options={"gs": gs.options, gs.url("d/sub"): other.options}) as fs:
            fs.rmtree(gs.url("d"))
            assert not fs.exists(gs.url("d")), (gs.keys(), other.keys())


def test_a_local_glob_takes_dots_and_doubled_slashes_after_a_double_star(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "x").touch(), (tmp_path / "s/x").touch()
    for rest in ("./x", "/x"):
        assert modfs.glob(f"{tmp_path}/**/{rest}") == [f"{tmp_path}/s/x", f"{tmp_path}/x"]
    for rest in ("s/../x", "."):
        with pytest.raises(ValueError, match="after"):
            modfs.glob(f"{tmp_path}/**/{rest}")
