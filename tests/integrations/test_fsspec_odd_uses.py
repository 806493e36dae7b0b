"""The adapter with odd names, shared handles, transactions and fsspec's own caches."""

import asyncio
import contextlib
import os
import threading
from pathlib import Path

import fsspec
import pytest
import s3fs

import modfs
from support import noise


def both(s3, stand_in):
    options = {"endpoint_url": s3.server.url}
    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, **options), stand_in(
        "s3", **options
    )


def contents(s3):
    keys = s3.keys()
    return {key: s3.client.get_object(Bucket=s3.bucket, Key=key)["Body"].read() for key in keys}


def keys_after(s3, fs, seeds, call):
    for key in contents(s3):
        s3.client.delete_object(Bucket=s3.bucket, Key=key)
    for key in seeds:
        s3.put(key, key.encode())
    call(fs, s3.bucket)
    return contents(s3)


@pytest.mark.parametrize(
    ("source", "target"),
    [("a/*/*.txt", "new/"), ("a/**/*.txt", "new/")],
)
def test_mv_puts_files_where_s3fs_does(s3, stand_in, source, target):
    seeds = ["a/f.txt", "a/p/x.txt", "a/q/y.txt", "old/keep"]
    theirs, ours = (
        keys_after(s3, fs, seeds, lambda fs, b: fs.mv(f"{b}/{source}", f"{b}/{target}", recursive=True))
        for fs in both(s3, stand_in)
    )
    assert sorted(ours) == sorted(theirs)


def test_copy_into_a_missing_bucket_fails(s3, stand_in):
    s3.put("a/x", b"x"), s3.put("a/y", b"y")
    with pytest.raises(FileNotFoundError, match="bucket"):
        both(s3, stand_in)[1].copy(f"{s3.bucket}/a", "no-such-bucket/a", recursive=True)


@pytest.mark.parametrize("name", ["run1", "run[1]"])
def test_copy_of_a_folder_with_brackets_into_a_folder(s3, stand_in, name):
    found = keys_after(
        s3,
        both(s3, stand_in)[1],
        [f"{name}/x", f"{name}/y", "out/x"],
        lambda fs, b: fs.copy(f"{b}/{name}", f"{b}/out", recursive=True),
    )
    assert found["out/x"] == b"out/x" and f"out/{name}/x" in found


def test_put_of_a_name_with_brackets(s3, stand_in, tmp_path):
    (tmp_path / "a[1].txt").write_bytes(b"wanted")
    (tmp_path / "a1.txt").write_bytes(b"other")
    both(s3, stand_in)[1].put(str(tmp_path / "a[1].txt"), s3.url("f"))
    assert contents(s3) == {"f": b"wanted"}


def test_get_of_a_file_with_brackets(s3, stand_in, tmp_path):
    both(s3, stand_in)[1].get(s3.seeded("a[1].txt", b"x"), str(tmp_path / "out.txt"))
    assert (tmp_path / "out.txt").is_file(), list(tmp_path.rglob("*"))


def test_copy_of_a_file_with_brackets(s3, stand_in):
    both(s3, stand_in)[1].copy(s3.seeded("a[1].txt", b"x"), s3.url("out.txt"))
    assert s3.keys() == ["a[1].txt", "out.txt"]


def test_get_of_a_web_address_with_a_query(http, stand_in, tmp_path):
    stand_in("http").get(http.seeded("f", b"x") + "?sig=abc", str(tmp_path / "out.bin"))
    assert (tmp_path / "out.bin").is_file(), list(tmp_path.rglob("*"))


def test_get_of_a_version(s3, stand_in, tmp_path):
    s3.client.put_bucket_versioning(Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"})
    version = s3.put("f", b"old")["VersionId"]
    s3.put("f", b"new")
    fs = stand_in("s3", endpoint_url=s3.server.url, version_aware=True)
    fs.get(s3.url(f"f?versionId={version}"), str(tmp_path / "out.bin"))
    assert (tmp_path / "out.bin").is_file(), list(tmp_path.rglob("*"))


def test_the_stand_in_for_http_keeps_the_scheme_of_an_https_url(stand_in):
    assert stand_in("http")._resolve("https://127.0.0.1/f")[1] == "https://127.0.0.1/f"


def test_async_file_of_the_adapter_reads_where_it_was_told_to(gs, stand_in):
    data = noise(200_000)
    url = gs.seeded("f", data)
    fs = stand_in("gs", endpoint_url=gs.server.url, token="anon")

    async def job():
        wrong = 0
        async with await fs.open_async(url) as file:  # Each coroutine has a handle of its own.
            for at in range(0, 50_000, 1000):
                await file.seek(0, 2)
                await file.seek(at)
                wrong += await file.read(10) != data[at : at + 10]
        return wrong

    async def main():
        return sum(await asyncio.gather(*(job() for _ in range(8))))

    assert asyncio.run(main()) == 0


def test_adapter_reader_handed_between_threads(gs, stand_in):
    url = gs.seeded("f", b"0123456789")
    with stand_in("gs", endpoint_url=gs.server.url, token="anon").open(url) as file:
        file.seek(0, 2)
        thread = threading.Thread(target=lambda: (file.seek(0), file.read(2)))
        thread.start()
        thread.join()
        assert file.read() == b"23456789"


@pytest.mark.parametrize("library", ["s3fs", "modfs"])
def test_transaction_covers_fsspec_open(s3, library, request):
    if library == "modfs":
        request.getfixturevalue("stand_in")
    options = {"endpoint_url": s3.server.url}
    fs = fsspec.filesystem("s3", **options)
    assert type(fs).__module__.startswith("s3fs") == (library == "s3fs")
    with pytest.raises(RuntimeError), fs.transaction:
        with fsspec.open(s3.url("f"), "wb", **options) as file:
            file.write(b"half of a job")
        raise RuntimeError
    assert s3.keys() == []


def test_ukey_is_stable(s3, stand_in):
    fs, url = both(s3, stand_in)[1], s3.seeded("d/f", b"x")
    before = fs.ukey(url), fs.checksum(url)
    fs.ls(s3.url("d"))
    assert (fs.ukey(url), fs.checksum(url)) == before


def test_filecache_with_check_files_after_a_listing_on_gcs(gs, stand_in, tmp_path):
    url, inner = gs.seeded("d/f", b"old"), stand_in("gs", endpoint_url=gs.server.url, token="anon")
    fs = fsspec.filesystem("filecache", fs=inner, check_files=True, cache_storage=str(tmp_path))
    assert fs.cat(url) == b"old"
    fs.ls(gs.url("d"))
    gs.put("d/f", b"newer")
    assert fs.cat(url) == b"newer"


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def files(root):
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


def seed(store, *names):
    for name in names:
        store.put(name, name.encode())


def objects(store):
    keys = store.keys()
    return {key: store.fs.read_text(store.url(key)) for key in keys if not key.endswith("/")}


@pytest.mark.parametrize("where", ["file", "gs"])
@pytest.mark.parametrize(
    ("source", "target", "names"),
    [
        ("d/", "d/old", ["d/a", "d/old/a"]),
        ("d/pkg/", "d", ["d/pkg/x", "d/pkg/pkg/x"]),
        ("d/pkg/*", "d", ["d/pkg/x", "d/pkg/pkg/x"]),
        ("d/**/x", "d/old", ["d/x", "d/old/x"]),
    ],
    ids=["down", "up", "up_glob", "down_glob"],
)
def test_mv_between_nested_folders_loses_nothing(request, where, source, target, names):
    store = request.getfixturevalue(where)
    make(Path(store.root), *names) if where == "file" else seed(store, *names)
    with contextlib.suppress(OSError):
        store.fs.as_fsspec().mv(store.url(source), store.url(target), recursive=True)
    found = files(Path(store.root)) if where == "file" else objects(store)
    assert sorted(found.values()) == sorted(names), found


@pytest.mark.parametrize("source", ["src/", "src/*"])
@pytest.mark.parametrize("target_has_it", [False, True])
def test_mv_leaves_what_is_behind_a_link(tmp_path, source, target_has_it):
    make(tmp_path, "src/f", "shared/data", "dst/link/own" if target_has_it else "dst/own")
    (tmp_path / "src/link").symlink_to(tmp_path / "shared")
    error = None
    try:
        modfs.as_fsspec().mv(f"{tmp_path}/{source}", f"{tmp_path}/dst", recursive=True)
    except OSError as caught:
        error = caught
    assert (tmp_path / "shared/data").exists(), (error, files(tmp_path))
    assert target_has_it or error is None


def test_mv_of_a_pattern_to_a_path_object(tmp_path):
    make(tmp_path, "src/a", "src/b", "dst/own")
    modfs.as_fsspec().mv(f"{tmp_path}/src/*", tmp_path / "dst")
    assert set(files(tmp_path)) == {"dst/a", "dst/b", "dst/own"}


def test_mv_with_a_slash_does_not_move_a_file(gs):
    seed(gs, "a")
    with pytest.raises((FileNotFoundError, NotADirectoryError)):
        gs.fs.as_fsspec().mv(gs.url("a/"), gs.url("b"))


def test_mv_of_contents_with_a_file_and_folder_of_one_name(gs):
    seed(gs, "a/p", "a/p/x", "a/f")
    gs.fs.as_fsspec().mv(gs.url("a/"), gs.url("b"), recursive=True)
    assert not [key for key in objects(gs) if key.startswith("a/")], objects(gs)


def test_mv_of_a_pattern_that_matches_one_folder(gs):
    seed(gs, "a/run1/x", "out/x")
    gs.fs.as_fsspec().mv(gs.url("a/run*"), gs.url("out/"), recursive=True)
    assert objects(gs) == {"out/x": "out/x", "out/run1/x": "a/run1/x"}


def test_put_of_a_pattern_in_a_folder_with_brackets(gs, tmp_path):
    make(tmp_path, "run[1]/a.csv", "run1/a.csv")
    gs.fs.as_fsspec().put(f"{tmp_path}/run[1]/*.csv", gs.url("out/"))
    assert objects(gs) == {"out/a.csv": "run[1]/a.csv"}


@pytest.mark.parametrize("call", ["put", "get"])
def test_dotdot_after_a_link(gs, tmp_path, call):
    make(tmp_path, "real/data/f", "real/data/g", "real/run/x", "data/f", "data/g")
    (tmp_path / "link").symlink_to(tmp_path / "real/run")
    fs = gs.fs.as_fsspec()
    if call == "put":
        fs.put(f"{tmp_path}/link/../data", gs.url("out"), recursive=True)
        assert objects(gs) == {"out/f": "real/data/f", "out/g": "real/data/g"}
    else:
        seed(gs, "s/f", "s/g")
        fs.get(gs.url("s/"), f"{tmp_path}/link/../data", recursive=True)
        assert (tmp_path / "real/data/f").read_text() == "s/f"


@pytest.fixture
def adapters(gs, stand_in):
    options = {"endpoint_url": gs.server.url, "token": "anon"}
    return stand_in("gs", **options), stand_in("gs", **options), options


def test_transaction_covers_async_pipe_of_an_equal_adapter(gs, adapters):
    fs, other, _ = adapters
    with pytest.raises(RuntimeError), fs.transaction:
        asyncio.run(other._pipe_file(gs.url("f"), b"x"))
        raise RuntimeError
    assert gs.keys() == []


def test_inner_transaction_discards_fsspec_open(gs, adapters):
    outer, inner, options = adapters
    with outer.transaction, pytest.raises(RuntimeError), inner.transaction:
        with fsspec.open(gs.url("f"), "wb", **options) as file:
            file.write(b"half of a job")
        raise RuntimeError
    assert gs.keys() == []


def test_forked_child_does_not_join_a_transaction(tmp_path):
    fs = modfs.as_fsspec()
    with fs.transaction:
        if not (child := os.fork()):
            code = 1
            try:
                fs.pipe_file(f"{tmp_path}/f", b"x")
                code = 0
            finally:
                os._exit(code)
        status = os.waitpid(child, 0)[1]
    assert (status, (tmp_path / "f").exists()) == (0, True)


@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_transaction_commits_fsspec_open(gs, adapters, mode, compression):
    fs, _, options = adapters
    with fs.transaction, fsspec.open(gs.url("f"), mode, compression=compression, **options) as file:
        file.write("x" if mode == "w" else b"x")
    assert gs.fs.read_text(gs.url("f"), compression=compression) == "x"
