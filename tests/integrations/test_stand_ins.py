"""A stand-in passes for the real class, and leaves to the real library what modfs lacks."""

import datetime
import gzip
import json
import os
import subprocess
import sys
import textwrap

import adlfs
import fsspec
import gcsfs
import pandas
import pytest
import s3fs
from fsspec.registry import _registry

import modfs
from modfs._integrations.fallback import Library
from modfs._integrations.real_options import real_options
from modfs_conformance._servers import faults
from support import MODFS

CLASSES = {"s3": s3fs.S3FileSystem, "gs": gcsfs.GCSFileSystem, "az": adlfs.AzureBlobFileSystem}


@pytest.fixture
def fs(s3, stand_in, monkeypatch):
    s3.use_by_default(monkeypatch)
    return stand_in("s3")


def under_run(store, code, *flags):
    command = [*MODFS, "run", *flags, sys.executable, "-c", textwrap.dedent(code), store.bucket]
    done = subprocess.run(command, env=os.environ | store.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


@pytest.mark.parametrize("scheme", CLASSES)
def test_it_passes_for_a_class_that_was_imported_first(stand_in, scheme):
    real, ours = CLASSES[scheme], stand_in(scheme)
    assert (isinstance(ours, real), issubclass(type(ours), real), real() is ours) == (True, True, True)
    real.clear_instance_cache()
    assert real() is not ours


def test_the_real_class_is_back_once_fsspecs_table_is(stand_in):
    del _registry["s3"]
    assert type(s3fs.S3FileSystem(skip_instance_cache=True)) is s3fs.S3FileSystem


def test_a_job_pays_for_s3fs_only_once_it_needs_it(s3):
    code = """
        import importlib, sys, fsspec
        from fsspec.registry import known_implementations
        module, _, name = known_implementations["s3"]["class"].rpartition(".")
        fs, path = getattr(importlib.import_module(module), name)(), sys.argv[1] + "/f"
        fs.pipe_file(path, b"1234")
        print(hasattr(fs, "open_many"), fs.anon, "s3fs" in sys.modules)
        fs.put_tags(path, {"team": "data"})
        import s3fs
        print(isinstance(fs, s3fs.S3FileSystem), s3fs.S3FileSystem().get_tags(path)["team"])
    """
    out, err = under_run(s3, code, "--stats")
    assert out == ["False", "False", "False", "True", "data"]
    assert "left to s3fs: modfs has no 'put_tags'" in err


def test_what_modfs_lacks_takes_effect_through_the_real_library(s3, fs, stand_in):
    tagging = stand_in("s3", s3_additional_kwargs={"Tagging": "by=option"}, skip_instance_cache=True)
    tagging.pipe_file(s3.url("a"), b"1")
    fs.pipe_file(s3.url("b"), b"1", Tagging="by=argument")
    with fs.open(s3.url("c"), "w", Tagging="by=writer") as file:
        file.write("1")
    tags = [s3.client.get_object_tagging(Bucket=s3.bucket, Key=key)["TagSet"][0]["Value"] for key in "abc"]
    assert tags == ["option", "argument", "writer"]


def test_without_the_real_library_the_error_names_the_thing(s3, fs, stand_in, monkeypatch):
    monkeypatch.setattr(Library, "is_installed", False)
    with pytest.raises(ValueError, match=r"SSECustomerKey.*install s3fs"):
        fs.pipe_file(s3.url("f"), b"secret", SSECustomerKey="key")
    with pytest.raises(ValueError, match=r"'session'.*install s3fs"):
        stand_in("s3", session="mine")
    with pytest.raises(AttributeError, match=r"'put_tags'.*install s3fs"):
        fs.put_tags(s3.url("f"), {})
    assert s3.keys() == []


@pytest.mark.parametrize("base", [lambda: s3fs.S3FileSystem, lambda: fsspec.get_filesystem_class("s3")])
def test_a_subclass_keeps_its_overrides(s3, fs, base):
    calls = []

    class Audited(base()):
        async def _call_s3(self, method, *args, **kwargs):
            calls.append(method)
            return await super()._call_s3(method, *args, **kwargs)

    Audited().pipe_file(s3.url("f"), b"1")
    assert calls == ["put_object"]


def test_a_new_instance_heeds_a_variable_that_has_changed(s3, fs, stand_in, monkeypatch):
    fs.pipe_file(s3.url("a"), b"")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "second")
    stand_in("s3", skip_instance_cache=True).pipe_file(s3.url("b"), b"")
    assert "Credential=second/" in s3.server.log[-1].headers["authorization"]


def test_a_move_and_an_append_go_on_without_an_acl_that_may_not_be_read(s3, fs):
    s3.put("a", b"1")
    s3.server.inject(faults.status(403), when=lambda request: "acl" in request.query, times=99)
    with pytest.raises(PermissionError, match="ACL"):
        s3.fs.rename(s3.url("a"), s3.url("b"))
    fs.mv(s3.url("a"), s3.url("b"))
    with fs.open(s3.url("b"), "ab") as file:
        file.write(b"2")
    assert fs.cat(s3.url("b")) == b"12"


def test_a_wrong_secret_is_blamed_and_pandas_passes_that_on(minio, stand_in):
    options = {"key": "modfs-test", "secret": "wrong", "endpoint_url": minio.server.url}
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch") as caught:
        stand_in("s3", **options).info(minio.url("a.csv"))
    assert "forbidden_is_missing" not in str(caught.value)
    with pytest.raises(PermissionError):
        pandas.read_csv(minio.url("a.csv"), storage_options=options)


def test_the_habits_of_s3fs(s3, fs):
    s3.client.put_bucket_versioning(Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"})
    reply = fs.pipe_file(s3.url("d/f"), b"1")
    assert fs.cat_file(s3.url("d/f"), reply["VersionId"]) == b"1"
    with pytest.raises(IsADirectoryError):
        fs.modified(s3.url("d"))
    with pytest.warns(RuntimeWarning, match="recursive=True"):
        fs.rm(s3.url("d"))
    fs.mkdir(f"{s3.bucket}-paris/d", region_name="eu-west-3")
    assert s3.client.get_bucket_location(Bucket=f"{s3.bucket}-paris")["LocationConstraint"] == "eu-west-3"
    s3.put("e/kept", b"")
    fs.mv(s3.url("d/"), s3.url("e"), recursive=True)
    assert (s3.keys(), fs.isfile("")) == (["e/f", "e/kept"], False)


def test_the_habits_of_gcsfs(gs, stand_in, tmp_path):
    fs, url = (
        stand_in("gs", token="anon", endpoint_url=gs.server.url),
        gs.seeded("a", gzip.compress(b"text"), "gzip"),
    )
    fs.get(url, str(tmp_path / "a"))
    assert (fs.cat(url), fs.open(url).read(), (tmp_path / "a").read_bytes()) == (b"text",) * 3
    assert isinstance(fs.info(url)["ctime"], datetime.datetime)
    with pytest.raises(ValueError, match="read_only"):
        stand_in("gs", access="readonly")


def test_the_flags_of_run_reach_a_child_of_the_job(s3, tmp_path):
    s3.put("wanted", b"x")
    child = "import fsspec, sys; [fsspec.filesystem('s3').cat(sys.argv[1] + '/wanted') for _ in range(3)]"
    code = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}, sys.argv[1]], check=True)"
    )
    flags = ["-v", "-o", "s3.metadata_ttl=60", "--disk-cache", str(tmp_path), "--stats", "--json"]
    *log, stats = under_run(s3, code, *flags)[1].splitlines()
    assert ("/wanted" in log[0], json.loads(stats)["requests"]) == (True, 1)
    assert list(tmp_path.rglob("*.seg"))


def test_many_adapters_share_one_cache_of_listings(s3, fs, stand_in):
    s3.put("d/f", b"")
    for adapter in (adapters := [stand_in("s3", skip_instance_cache=True) for _ in range(5)]):
        adapter.ls(s3.url("d"))
    assert len(modfs._api.default.default()._engine.locate(s3.root).store.version_caches) < len(adapters)


def test_the_real_library_gets_the_endpoint_and_the_keys_of_the_run(s3, http):
    code = """
        import fsspec, sys
        fs = fsspec.filesystem("s3")
        fs.pipe_file(sys.argv[1] + "/a", b"1", Tagging="by=argument")
        fs.put_tags(sys.argv[1] + "/a", {"by": "method"})
        fsspec.filesystem("s3", client_kwargs={"verify": False}).pipe_file(sys.argv[1] + "/b", b"1")
    """
    flags = ["--endpoint-url", s3.server.url, "-o", "s3.access_key_id=of-run", "-o", "s3.secret_access_key=s"]
    http.bucket = s3.bucket  # The environment names this other server.
    under_run(http, code, *flags)
    assert (s3.keys(), http.requests) == (["a", "b"], 0)
    assert all("=of-run/" in request.headers["authorization"] for request in s3.server.log)


KEYS = {"endpoint": "http://127.0.0.1:1", "access_key_id": "k", "secret_access_key": "s", "region": "r"}
CONNECTION = "AccountName=a;AccountKey=a2V5;BlobEndpoint=http://127.0.0.1:1/a"


@pytest.mark.parametrize(
    ("configured", "given", "added"),
    [
        (
            {"s3": KEYS},
            {"profile": "own"},
            {"endpoint_url": KEYS["endpoint"], "client_kwargs": {"region_name": "r"}},
        ),
        ({"s3": KEYS}, {"client_kwargs": {"endpoint_url": "http://127.0.0.1:2", "region_name": "o"}}, {}),
        ({"s3://data": {"metadata_ttl": 5}}, {"session": "own"}, {}),
        ({"gs": {"anonymous": True, "part_size": 1 << 20}}, {}, {"token": "anon"}),
        ({"gs": {"key_file": "/key.json"}}, {"token": "browser"}, {}),
        (
            {"az": {"connection_string": CONNECTION}, "az://c/d": {"metadata_ttl": 5}},
            {},
            {"connection_string": CONNECTION, "account_name": "a"},
        ),
        (
            {"az": {"account_name": "a", "account_host": "h.example"}},
            {},
            {"account_name": "a", "account_host": "h.example"},
        ),
    ],
)
def test_what_the_real_library_is_told(configured, given, added):
    scheme = next(iter(configured))[:2]
    assert real_options(scheme, modfs.FileSystem(options=configured), given, "") == given | added


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"s3://lab": {"profile": "lab"}}, "s3://lab"),
        ({"s3": {"properties": {"kms_key": "k"}}}, "properties"),
    ],
)
def test_options_that_the_real_library_cannot_take_stop_the_call(s3, fs, options, named):
    modfs.configure(options=options)
    with pytest.raises(ValueError, match=f"Tagging.*{named}"):
        fs.pipe_file(s3.url("f"), b"1", Tagging="a=b")
    assert s3.keys() == []


def test_the_keys_of_a_run_do_not_follow_a_job_to_another_endpoint(s3):
    code = f"""
        import fsspec, sys
        fsspec.filesystem("s3", endpoint_url="{s3.server.url}").pipe_file(sys.argv[1] + "/a", b"1")
        fsspec.filesystem("s3", endpoint_url="{s3.server.url}", key="own", secret="s").ls(sys.argv[1])
    """
    keys = ["access_key_id=of-run", "secret_access_key=s", "session_token=of-run"]
    under_run(s3, code, "--endpoint-url", "http://127.0.0.1:9", *(f"--option=s3.{key}" for key in keys))
    assert s3.requests == 2 and not any("of-run" in str(request.headers) for request in s3.server.log)


@pytest.mark.parametrize("key", ["a//b", "/b"])
def test_rm_deletes_a_key_with_a_doubled_slash(s3, fs, key):
    fs.rm(s3.seeded(key, b"x"))
    assert s3.keys() == []


def test_rm_forgets_a_file_that_another_client_has_deleted(s3, fs):
    url = s3.seeded("d/f", b"x")
    fs.ls(s3.url("d"))
    s3.client.delete_object(Bucket=s3.bucket, Key="d/f")
    fs.rm(url)
    assert not fs.isfile(url)


def test_open_files_asks_nothing_about_each_match(s3, fs, tune):
    tune(fsspec_listing_seconds=600)
    for name in [*range(30), "folder/f"]:
        s3.seeded(f"d/{name}", b"x")
    assert len(fsspec.open_files(s3.url("d/*"), skip_instance_cache=True)) == 30
    assert s3.requests == 2  # One lists, and one confirms the folder.


def test_rm_does_not_walk_a_folder_on_a_store_that_refuses_a_prefix(s3, fs):
    urls = [s3.seeded(f"d/{number}", b"x") for number in range(8)]
    s3.server.inject(faults.status(501), when=lambda r: r.query.get("prefix", "/")[-1:] != "/", times=9)
    fs.rm(urls[-1])
    assert (len(s3.keys()), s3.requests) == (7, 4)


@pytest.mark.parametrize("between", ["ukey", "checksum", "exists"])
def test_a_check_of_a_file_does_not_excuse_a_size_that_was_given(s3, fs, tune, between):
    tune(fsspec_listing_seconds=600)
    fs, url = type(fs)(skip_instance_cache=True), s3.seeded("d/f", b"old")
    fs.ls(s3.url("d"))
    s3.put("d/f", b"new and longer")
    assert fs.size(url) == 3
    getattr(fs, between)(url)
    with pytest.raises(modfs.FileChangedError):
        fs.cat_file(url, 0, 3)


def test_absence_is_reported_as_by_s3fs(s3, fs):
    s3.put("d/f", b"x")
    for call in (fs.find, fs.du):
        assert not call(s3.url("nothing"))
        with pytest.raises(FileNotFoundError):
            call("no-such-bucket/d")
    assert [*map(type, fs.cat_ranges([s3.url("d")] * 2, [0, 1], [1, 2]))] == [FileNotFoundError] * 2


def test_the_real_library_gets_options_in_its_own_words(monkeypatch):
    plain = modfs.FileSystem()
    given = {"endpoint": "http://127.0.0.1:1/", "key_file": "~/key.json", "part_size": 1 << 20}
    expected = {"endpoint_url": "http://127.0.0.1:1", "token": os.path.expanduser("~/key.json")}
    assert real_options("gs", plain, given, "") == expected
    configured = modfs.FileSystem(options={"s3": {"endpoint": "http://127.0.0.1:1"}})
    given = {"client_kwargs": {"endpoint_url": None}, "filesystem": configured._engine.token}
    assert real_options("s3", None, given, "") == {"endpoint_url": "http://127.0.0.1:1", "client_kwargs": {}}
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", CONNECTION)
    with pytest.raises(ValueError, match="account_"):
        real_options("az", modfs.FileSystem(options={"az": {"account_name": "other"}}), {}, "")


def test_the_real_library_follows_a_change_of_options(s3, fs, http):
    fs.s3_additional_kwargs["Tagging"] = "by=attribute"
    modfs.configure(options={"s3": {"endpoint": http.root}})
    assert fs.s3.meta.endpoint_url == http.root
    modfs.configure()
    fs.pipe_file(s3.url("f"), b"1")
    assert s3.client.get_object_tagging(Bucket=s3.bucket, Key="f")["TagSet"][0]["Value"] == "attribute"
    modfs.configure(options={"s3://lab": {"anonymous": True}})
    assert not hasattr(fs, "retries")


def test_a_subclass_does_not_pass_by_the_configured_endpoint(s3, fs):
    class Mine(s3fs.S3FileSystem):
        pass

    modfs.configure(options={"s3": {"endpoint": "http://127.0.0.1:1"}})
    with pytest.raises(ValueError, match=r"Mine.*endpoint_url"):
        Mine()
    assert Mine(endpoint_url=s3.server.url).ls(s3.bucket) == []
