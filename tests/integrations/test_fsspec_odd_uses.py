"""The adapter with odd names, shared handles, transactions and fsspec's own caches."""

import asyncio
import threading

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


@pytest.mark.parametrize("target", ["new/", "old", "old/"])
def test_mv_of_a_folders_contents_agrees_with_copy(s3, stand_in, target):
    fs, seeds = both(s3, stand_in)[1], ["a/f.txt", "a/p/x.txt", "old/keep"]
    copied = keys_after(s3, fs, seeds, lambda fs, b: fs.copy(f"{b}/a/", f"{b}/{target}", recursive=True))
    moved = keys_after(s3, fs, seeds, lambda fs, b: fs.mv(f"{b}/a/", f"{b}/{target}", recursive=True))
    assert sorted(moved) == sorted(key for key in copied if not key.startswith("a/"))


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


@pytest.mark.parametrize("source", ["a/", "a/*"])
def test_mv_merges_into_real_directories(tmp_path, source):
    for name in ("a/f", "a/both/x", "a/own/deep/y", "old/both/z"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    modfs.as_fsspec().mv(f"{tmp_path}/{source}", f"{tmp_path}/old", recursive=True)
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"old/f", "old/both/x", "old/own/deep/y", "old/both/z"}
    assert list(tmp_path.glob("a/*")) == []
