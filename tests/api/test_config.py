"""The config file, and the commands config and doctor."""

import json
import pickle

import pytest

import modfs
from modfs._cli.main import main
from modfs_conformance._servers import faults
from support import MIB, noise, run_python


@pytest.fixture
def config(tmp_path, monkeypatch):
    def write(text):
        (path := tmp_path / "modfs.toml").write_text(text)
        monkeypatch.setenv("MODFS_CONFIG", str(path))
        return str(path)

    return write


@pytest.fixture
def command(capsys):
    def run(*arguments):
        code = main([*arguments, "--json"])
        return code, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_arguments_beat_variables_which_beat_the_file(config, command, monkeypatch, tmp_path):
    path = config('timeout = 1\nmetadata_ttl = 1\ncache_bytes = "1MiB"\ndisk_cache = "near"')
    monkeypatch.setenv("MODFS_TIMEOUT", "2"), monkeypatch.setenv("MODFS_METADATA_TTL", "2")
    settings = modfs.FileSystem(timeout=3)._engine.settings
    assert (settings.timeout, settings.metadata_ttl, settings.cache_bytes) == (3, 2, MIB)
    assert settings.disk_cache == str(tmp_path / "near")
    found = {row["name"]: (row["value"], row["source"]) for row in command("config", "--disk-cache", "/c")[1]}
    assert [found[name] for name in ("disk_cache", "timeout", "cache_bytes", "prefetch")] == [
        ("/c", "the command line"), (2, "MODFS_TIMEOUT"), (MIB, path), (True, "the default"),
    ]  # fmt: skip


def test_the_default_place(tmp_path, monkeypatch):
    monkeypatch.delenv("MODFS_CONFIG"), monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert "timeout=30" in repr(modfs.FileSystem())
    modfs.makedirs(tmp_path / "modfs"), modfs.write_text(tmp_path / "modfs/config.toml", "timeout = 7")
    assert "timeout=7" in repr(modfs.FileSystem())


def test_a_buckets_key_holds_by_every_door(s3, config, monkeypatch):
    config(f'[options."{s3.root}"]\nendpoint = "{s3.server.url}"\nproperties = {{ kms_key = "k" }}')
    fs = modfs.FileSystem(
        options={"s3": {"region": "us-east-1"}, s3.url("d"): {"properties": {"acl": "private"}}}
    )
    fs.write_bytes(s3.url("api"), b""), fs.write_bytes(s3.url("d/deeper"), b"")
    run_python("import modfs, sys; modfs.write_bytes(sys.argv[1], b'')", s3.url("worker"))
    assert main(["cp", __file__, s3.url("command")]) == 0
    adapter = type(fs.as_fsspec())(filesystem=fs, key="other", secret="secret")
    monkeypatch.delenv("MODFS_CONFIG")
    code = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).pipe_file(sys.argv[2], b'')"
    run_python(code, pickle.dumps(adapter).hex(), s3.url("fsspec"))
    assert "Credential=other/" in s3.server.log[-1].headers["authorization"]
    keys = s3.keys()
    assert [s3.client.head_object(Bucket=s3.bucket, Key=key)["SSEKMSKeyId"] for key in keys] == ["k"] * 5


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("timout = 1", "timout"),
        ('cache_bytes = "lots"', "cache_bytes"),
        ("timeout = ", "line 1|end of document"),
        ("options = 1", "options"),
        ('[options]\nendpoint = "e"', "endpoint"),
        ('[options."s3://b"]\nendpont = "e"', "endpont"),
        ('[options."s3://b"]\nanonymous = "false"', "anonymous"),
        ('[options."s3://b/*"]\nanonymous = true', "no pattern"),
        ('[options.az]\nconection_string = "s"', "conection_string"),
        ('[options."s3://b"]\npart_size = 1', "part_size"),
        ('[options."s3://b"]\nproperties = { kms = "k" }', "kms"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(config, text, key):
    path = config(text)
    with pytest.raises(ValueError, match=key) as mistake:
        modfs.FileSystem().stat("az://b/f" if "az" in text else "s3://b/f")
    assert (path in str(mistake.value), main(["config"])) == (True, 1)


def test_credentials_in_the_arguments_replace_the_files(s3, config):
    config(f'[options.s3]\nendpoint = "{s3.server.url}"\naccess_key_id = "a"\nsecret_access_key = "b"')
    assert modfs.FileSystem(options={"s3": {"anonymous": True}}).listdir(s3.root) == []
    assert "authorization" not in s3.server.log[-1].headers


def test_the_files_anonymous_gives_way_to_keys(s3, config):
    config("[options.s3]\nanonymous = true")
    assert s3.filesystem({"access_key_id": "a", "secret_access_key": "b"}).listdir(s3.root) == []
    assert "authorization" in s3.server.log[-1].headers


def test_a_schemes_other_names_share_its_options(gs, config):
    config('[options.gs]\nproperties = { cache_control = "no-store" }')
    fs = modfs.FileSystem(
        options={"gs://bucket": {"endpoint": "http://127.0.0.1:9"}, "gcs://bucket": gs.options}
    )
    fs.write_bytes("gcs://bucket/d/f", b"data")
    (found,) = fs.glob("gcs://bucket/d/*")
    assert fs.stat(found).properties["cache_control"] == "no-store"


def test_a_missing_file_and_a_misspelt_scheme(config, monkeypatch, capsys):
    path = config('[options."s4://b"]\nregion = "r"')
    assert main(["config"]) == 1
    assert f"for s4://b in {path}" in capsys.readouterr().err
    monkeypatch.setenv("MODFS_CONFIG", path + "x")
    with pytest.raises(ValueError, match="cannot read the config file"):
        modfs.FileSystem()


def test_secrets_are_hidden(config, command):
    config("""
        [options.s3]
        access_key_id = "hush"
        secret_access_key = "hush"
        endpoint = "http://me:hush@127.0.0.1:9"
        properties = { kms_key = "shown" }
        [options.az]
        connection_string = "AccountName=a;AccountKey=hush;BlobEndpoint=http://127.0.0.1:9/a"
        [options.https]
        headers = { X-Mine = "hush" }
    """)
    code, rows = command("config", "-o", "sftp.password=hush", "-o", "sftp.odd=a;AccountKey=hush")
    assert (code, "hush" in str(rows), "shown" in str(rows), len(rows)) == (0, False, True, 15)


def report(command, store, url):
    code, rows = command("doctor", url, *(f"-o{store.scheme}.{k}={v}" for k, v in store.options.items()))
    return code, {row["check"]: row["detail"] if row["outcome"] == "ok" else row["outcome"] for row in rows}


@pytest.mark.parametrize("name", ["d", "d/large"])
@pytest.mark.parametrize("scheme", ["gs", "s3", "az"])
def test_the_doctor_only_reads(request, command, tmp_path, monkeypatch, scheme, name):
    store = request.getfixturevalue(scheme)
    store.put("d/large", noise(2 * MIB)), store.put("d/small", b"data")
    monkeypatch.setenv("MODFS_DISK_CACHE", str(tmp_path / "cache"))
    code, found = report(command, store, store.url(name))
    assert (code, found["read"], found["proxy"]) == (0, f"allowed, on {store.url('d/large')}", "none")
    assert found["credentials"] == {"gs": "an anonymous caller", "s3": "the credentials from env"}.get(
        scheme, "the account key"
    )
    assert ("/s over 2.0 MiB" in found["throughput"], " ms " in found["latency"]) == (True, True)
    assert (found["endpoint"].startswith(store.server.url), "AccountKey" in str(found)) == (True, False)
    assert ({each.method for each in store.server.log} - {"HEAD"}, list(tmp_path.iterdir())) == ({"GET"}, [])


def test_the_doctor_tells_what_is_refused(gs, command):
    gs.server.inject(faults.status(403), times=99, when=lambda request: "prefix" in request.query)
    code, found = report(command, gs, gs.seeded("d/f", b"data"))
    assert (code, found["list"], found["stat"][:7], found["read"][:7]) == (1, "failed", "allowed", "allowed")
    assert report(command, gs, "nowhere://f") == (1, {"plugin": "failed"})


def test_the_doctor_on_other_schemes(http, command, tmp_path, monkeypatch):
    url = http.seeded("f", b"data").replace("//", "//me:hush@") + "?sig=hush"
    code, found = report(command, http, url)
    assert (code, found["list"], "hush" in str(found)) == (0, "not tried", False)
    monkeypatch.chdir(tmp_path)
    assert report(command, http, ".")[1]["read"] == "not tried"
    (tmp_path / "f").write_text("data")
    assert report(command, http, "f")[0] == 0


def test_the_doctor_on_a_directory_that_may_only_be_listed(gs, command):
    gs.put("d/f", b"data")
    gs.server.inject(faults.status(403), times=99, when=lambda request: "prefix" not in request.query)
    code, found = report(command, gs, gs.url("d"))
    assert (code, found["list"], found["read"]) == (1, "allowed; 1 entries", "failed")
