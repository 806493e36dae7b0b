"""The adapter in the place of s3fs and gcsfs."""

import os
import random
import warnings

import duckdb
import fsspec
import pytest
import upath
import zarr
from zarr.core.buffer import cpu
from zarr.testing.store import StoreTests

import modfs
from support import MIB, files, is_download, make, noise, real_s3fs


@pytest.fixture
def mimic(s3):
    modfs.replace_in_fsspec("s3", mimic=True)
    options = {"key": "test", "secret": "test", "client_kwargs": {"endpoint_url": s3.server.url}}
    return lambda **more: fsspec.filesystem("s3", **options, **more)


NAMES = ["a", "b.txt", "d/a", "d/b.txt", "d/e/c", "f/g"]
FOLDERS = ["", "d", "d/e", "f", "none"]


def random_call(rng):
    name, other, folder = rng.choice(NAMES), rng.choice(NAMES), rng.choice(FOLDERS)
    data, either = rng.randbytes(rng.choice([0, 5, 50])), rng.choice([name, folder])
    start, depth, has_dirs = rng.choice([None, 0, 1]), rng.choice([None, 1, 2]), rng.random() < 0.5
    pattern = rng.choice(["*", "**", "*/*.txt", "d/**/c", "?"])

    def read(fs, at):
        with fs.open(at(name)) as file:
            return file.read(3), file.tell(), file.size, file.read()

    def append(fs, at):
        with fs.open(at(name), "ab") as file:
            file.write(data)

    def attributes(fs, at):
        with fs.open(at(name)) as file:
            file.read(2)
            return file.loc, file.full_name, file.details["size"], file.blocksize > 0, file.version_id

    def flush(fs, at):
        with fs.open(at(name), "wb") as file:
            file.write(data)
            file.flush(force=False)
            return file.loc

    calls = {
        "attributes": attributes,
        "flush": flush,
        "read_block": lambda fs, at: fs.read_block(at(name), 3, 4) if fs.size(at(name)) > 3 else None,
        "split_path": lambda fs, at: fs.split_path(at(name))[1].partition("/")[2],
        "pipe": lambda fs, at: fs.pipe_file(at(name), data) and None,
        "pipe many": lambda fs, at: fs.pipe({at(name): data, at(other): data}) and None,
        "read": read,
        "append": append,
        "cat_file": lambda fs, at: fs.cat_file(at(name), start=start if fs.size(at(name)) else None),
        "cat": lambda fs, at: sorted(fs.cat(at("*.txt")).values()),
        "is": lambda fs, at: (fs.exists(at(either)), fs.isdir(at(either)), fs.isfile(at(either))),
        "info": lambda fs, at: [fs.info(at(either))[key] for key in ("type", "size")],
        "ls": lambda fs, at: sorted(fs.ls(at(either))),
        "find": lambda fs, at: fs.find(at(folder), maxdepth=depth, withdirs=has_dirs),
        "glob": lambda fs, at: fs.glob(at(pattern)),
        "du": lambda fs, at: fs.du(at(folder)),
        "walk": lambda fs, at: sorted(
            (top, sorted(a), sorted(b)) for top, a, b in fs.walk(at(folder)) if a or b
        ),
        "copy": lambda fs, at: name != other and fs.copy(at(name), at(other)),
        "mv": lambda fs, at: name != other and fs.mv(at(name), at(other)),
        "copy tree": lambda fs, at: fs.copy(at("d"), at("copy"), recursive=True),
        "rm": lambda fs, at: fs.exists(at(name)) and fs.rm(at(name)) and None,
        "rm tree": lambda fs, at: fs.rm(at("d"), recursive=True) and None,
    }
    return rng.choice(list(calls.items()))


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_give_what_s3fs_gives(s3, mimic, seed):
    theirs = real_s3fs(key="test", secret="test", endpoint_url=s3.server.url, use_listings_cache=False)
    sides, rng = {"theirs": theirs, "ours": mimic()}, random.Random(seed)

    def outcome(call, side):
        root = f"{s3.bucket}/{side}"
        try:
            return repr(call(sides[side], lambda name: f"{root}/{name}".rstrip("/"))).replace(root, "")
        except FileNotFoundError:
            return "missing"

    for side, fs in sides.items():
        fs.pipe({f"{s3.bucket}/{side}/{name}": b"start" for name in ("keep", *NAMES[1::2])})
    for step in range(60):
        name, call = random_call(rng)
        assert outcome(call, "ours") == outcome(call, "theirs"), (step, name)
    stored = s3.keys()
    ours, theirs = ([k.partition("/")[2] for k in stored if k.startswith(side)] for side in sides)
    assert ours == theirs


TREE = ["a", "b.txt", "d/a", "d/c.txt", "d/e/f", "g/h.txt"]
SOURCES = [
    "a",
    "d",
    "d/",
    "d/e",
    "d/*",
    "*.txt",
    "**/*.txt",
    "d/**",
    "[dg]*",
    "none",
    ["a", "d/c.txt"],
    ["a", "d/e"],
]
TARGETS = ["new", "new/", "g", "g/", "g/h.txt", ["x", "y/z"]]


@pytest.mark.parametrize("verb", ["copy", "get", "put", "mv", "rm"])
def test_calls_on_folders_and_lists_leave_what_s3fs_leaves(s3, mimic, tmp_path, verb):
    theirs = real_s3fs(key="test", secret="test", endpoint_url=s3.server.url, use_listings_cache=False)
    sides, rng = {"theirs": theirs, "ours": mimic()}, random.Random(verb)
    calls = [
        (a, b, deep)
        for a in SOURCES
        for b in TARGETS[: 1 if verb == "rm" else None]
        for deep in (False, True)
    ]
    calls = [(a, b, deep) for a, b, deep in calls if isinstance(a, list) or not isinstance(b, list)]

    def outcome(side, number, source, target, recursive):
        fs, remote, local = sides[side], f"{s3.bucket}/{side}{number}", tmp_path / f"{side}{number}"
        make(local / "from", *TREE), make(local / "to", "g/h.txt")
        sides["ours"].pipe(
            {f"{remote}/from/{name}": name.encode() for name in TREE} | {f"{remote}/to/g/h.txt": b"old"}
        )

        def at(root, names):
            return [f"{root}/{name}" for name in names] if isinstance(names, list) else f"{root}/{names}"

        arguments = [at(f"{local if verb == 'put' else remote}/from", source)]
        arguments += [at(f"{local if verb == 'get' else remote}/to", target)] * (verb != "rm")
        try:
            with warnings.catch_warnings(action="ignore"):
                getattr(fs, verb)(*arguments, recursive=recursive)
        except (OSError, ValueError):
            return None
        stored = sides["ours"].cat(remote, recursive=True)
        return files(local), {name.removeprefix(remote): data for name, data in stored.items()}

    for number, call in enumerate(
        rng.sample(calls, min(len(calls), int(os.environ.get("PARITY_CALLS", 16))))
    ):
        expected, found = (outcome(side, number, *call) for side in sides)
        # Where s3fs fails, modfs may do better.
        if expected is not None and not differs_on_purpose(verb, *call):
            assert found == expected, call


def differs_on_purpose(verb, source, target, recursive):
    """Each of these is in the table of docs/fsspec.md."""
    names_a_folder = any(
        name in ("d", "d/", "d/e") for name in (source if isinstance(source, list) else [source])
    )
    return verb == "mv" and names_a_folder and not recursive


@pytest.mark.parametrize("size", [5, 9 * MIB])
def test_arguments_reach_the_object(s3, mimic, size):
    fs, path = mimic(s3_additional_kwargs={"ServerSideEncryption": "aws:kms"}), f"{s3.bucket}/f"
    with fs.open(path, "wb", SSEKMSKeyId="k", ContentType="a/b", StorageClass="STANDARD_IA") as file:
        file.write(noise(size))
    fs.copy(path, path + "2")
    for key in ("f", "f2"):
        head = s3.client.head_object(Bucket=s3.bucket, Key=key)
        names = ("ServerSideEncryption", "SSEKMSKeyId", "ContentType", "StorageClass")
        assert [head[name] for name in names] == ["aws:kms", "k", "a/b", "STANDARD_IA"]


def test_what_cannot_be_done_is_refused(s3, mimic, file):
    with pytest.raises(ValueError, match="SSECustomerKey"):
        s3.fs.as_fsspec().pipe_file(s3.url("f"), b"secret", SSECustomerKey="key")
    with pytest.raises(OSError, match="kms_key"):
        file.fs.write_bytes(file.url("f"), b"secret", properties={"kms_key": "k"})
    assert (s3.keys(), file.fs.listdir(file.url(""))) == ([], [])


@pytest.mark.parametrize("scheme", ["gs", "s3", "mem"])
def test_old_versions(request, scheme):
    store = request.getfixturevalue(scheme)
    if scheme == "s3":
        store.client.put_bucket_versioning(Bucket=store.bucket, VersioningConfiguration={"Status": "Enabled"})
    elif scheme == "gs":
        store.server.buckets["bucket"].old = {}
    fs, url = store.fs, store.url("f")
    old, new = (fs.write_bytes(url, data).version_id for data in (b"old", b"newer"))
    assert [info.version_id for info in fs.versions(url)] == [new, old]
    assert (fs.read_bytes(url, version_id=old), fs.read_bytes(url)) == (b"old", b"newer")
    assert (fs.stat(url, version_id=old).size, fs.as_fsspec().cat_file(url, version_id=old)) == (3, b"old")
    fs.copy(url, url + "2", version_id=old)
    assert fs.read_bytes(url + "2") == b"old"


def test_a_transaction_publishes_all_or_nothing(gs):
    fs = gs.fs.as_fsspec()

    def save(*names):
        for name in names:
            with fs.open(gs.url(name), "wb") as file:
                file.write(b"data")
        assert not gs.filesystem().exists(gs.url(names[0]))

    with fs.transaction:
        save("a", "b")
    with pytest.raises(ZeroDivisionError), fs.transaction:
        save("c"), 1 / 0
    assert gs.keys() == ["a", "b"]


def test_an_error_inside_fsspec_open_publishes_nothing(s3, mimic):
    s3.put("f", b"old")
    with pytest.raises(ZeroDivisionError), fsspec.core.OpenFile(mimic(), f"{s3.bucket}/f", "w") as file:
        file.write("half"), 1 / 0
    assert s3.fs.read_bytes(s3.url("f")) == b"old"


def test_a_name_that_exists_is_no_pattern(gs):
    for name in ("a[1]", "a1"):
        gs.put(name, name.encode())
    fs = gs.fs.as_fsspec()
    assert fs.cat(gs.url("a[1]")) == b"a[1]"
    fs.rm(gs.url("a[1]"))
    assert gs.keys() == ["a1"]


def test_duckdb_writes_partitions_and_reads_them_on_many_threads(gs):
    with duckdb.connect(config={"threads": 8, "autoinstall_known_extensions": False}) as database:
        database.register_filesystem(gs.fs.as_fsspec())
        database.sql(
            "COPY (SELECT range AS n, range % 3 AS part FROM range(900000)) TO 'modfs://gs/bucket/t'"
            " (FORMAT parquet, PARTITION_BY (part), ROW_GROUP_SIZE 10000)"
        )
        total = database.sql("SELECT sum(n) FROM 'modfs://gs/bucket/t/*/*.parquet'").fetchall()
    assert (total, len(gs.keys())) == ([(sum(range(900_000)),)], 3)


def test_a_folder_comes_down_with_one_request_for_each_file(gs, tmp_path):
    for n in range(30):
        gs.put(f"d/{n % 3}/{n}", b"%d" % n)
    gs.fs.as_fsspec().get(gs.url("d"), f"{tmp_path}/d", recursive=True, callback=(seen := fsspec.Callback()))
    assert {path.name: path.read_text() for path in tmp_path.glob("d/*/*")} == {
        f"{n}": f"{n}" for n in range(30)
    }
    assert sum(map(is_download, gs.server.log)) == 30 > len(gs.server.log) - 8
    assert seen.value == seen.size >= 30


def test_universal_pathlib(s3, mimic):
    root = upath.UPath(f"s3://{s3.bucket}/d", **mimic().storage_options)
    (root / "a.txt").write_text("text")
    assert type(root.fs).__module__.startswith("modfs")
    assert [(path.name, path.read_text(), path.stat().st_size) for path in root.glob("*.txt")] == [
        ("a.txt", "text", 4)
    ]
    (root / "a.txt").unlink()
    assert not root.exists()


class TestZarrStore(StoreTests):
    store_cls, buffer_cls = zarr.storage.FsspecStore, cpu.Buffer

    @pytest.fixture
    def store_kwargs(self, gs):
        fs = type(plain := gs.fs.as_fsspec())(**plain.storage_options, asynchronous=True)
        return {"fs": fs, "path": "gs/bucket/z"}

    async def get(self, store, key):
        return cpu.Buffer.from_bytes(store.fs.cat_file(f"{store.path}/{key}"))

    async def set(self, store, key, value):
        store.fs.pipe_file(f"{store.path}/{key}", value.to_bytes())

    def test_store_repr(self, store):
        assert "gs/bucket/z" in repr(store)

    def test_store_supports_writes(self, store):
        assert store.supports_writes

    def test_store_supports_listing(self, store):
        assert store.supports_listing


def test_a_missing_chunk_costs_one_request(s3, mimic):
    with pytest.raises(FileNotFoundError):
        mimic().cat_file(f"{s3.bucket}/array/0.0")
    assert s3.requests == 1


def test_buckets_as_in_s3fs(s3, mimic):
    def outcomes(fs, name):
        steps = [(fs.mkdir, name), (fs.mkdir, name), (fs.touch, f"{name}/f"), (fs.rmdir, name)]
        steps += [(fs.rm, f"{name}/f"), (fs.rmdir, name), (fs.rmdir, name)]
        for step, path in steps:
            try:
                step(path)
            except OSError as error:
                yield type(error)
            yield name in fs.ls(""), name in fs.ls("/"), fs.exists(name), fs.isdir("")

    theirs = real_s3fs(key="test", secret="test", endpoint_url=s3.server.url, use_listings_cache=False)
    assert list(outcomes(mimic(), s3.bucket + "a")) == list(outcomes(theirs, s3.bucket + "b"))


def test_versions_as_in_s3fs(s3, mimic):
    s3.client.put_bucket_versioning(Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"})
    theirs = real_s3fs(key="test", secret="test", endpoint_url=s3.server.url, version_aware=True)
    ours, path = mimic(version_aware=True), f"{s3.bucket}/f"
    with ours.open(path, "wb") as file:
        file.write(b"abc")
    for fs in (ours, theirs):
        assert fs.ls(s3.bucket, detail=True)[0]["VersionId"] == fs.open(path).version_id == file.version_id
        assert fs.split_path(f"s3://{path}?versionId=1") == (s3.bucket, "f", "1")
    assert (ours.created(path), ours.read_block(path, 10, 5)) == (theirs.modified(path), b"")


def test_the_habits_of_gcsfs_and_adlfs(stand_in, gs, az):
    fs = stand_in("gs", token="anon", endpoint_url=gs.server.url)
    fs.open("bucket/index.html", "wb").close()
    fs.mv_file("bucket/index.html", "bucket/moved")
    assert fs.info("bucket/moved")["contentType"] == "text/html"
    for missing in ("bucket/a", ["bucket/a", "bucket/b"]):
        with pytest.raises(FileNotFoundError):
            fs.rm(missing)
    fs = stand_in("abfss", **az.options)
    fs.pipe_file(f"{az.bucket}/f", b"x", content_settings={"content_type": "a/b"})
    assert fs.info(f"{az.bucket}/f")["content_settings"].content_type == "a/b"


def test_stand_ins_with_options_share_the_budget_and_the_counts(s3, mimic):
    for name in ("a", "b"):
        mimic(region_name=f"us-{name}").cat_file(s3.seeded(name, noise(MIB)))
    assert (modfs.stats()["requests"], modfs.stats()["cached_bytes"]) == (s3.requests, 2 * MIB)
    modfs.invalidate()
    assert modfs.stats()["cached_bytes"] == 0
