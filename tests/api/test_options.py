"""Options add up name by name. Credentials go as a group, and stay with their endpoint."""

import pytest

import modfs
from modfs.plugin import Plugin
from modfs_plugins import memory

KEYS = {"access_key_id": "a", "secret_access_key": "b"}


def options_for(url, options):
    return modfs.FileSystem(options=options)._engine.options_for(url)[1]


@pytest.fixture
def config(tmp_path, monkeypatch):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.toml").write_text(text, encoding, newline="\r\n")
        monkeypatch.setenv("MODFS_CONFIG", str(tmp_path / "c.toml"))

    return write


def test_a_folders_option_keeps_the_endpoint_and_the_key_of_its_bucket(s3):
    options = {
        s3.root: {**s3.options, "properties": {"kms_key": "alias/payroll"}},
        s3.url("big"): {"part_size": 16 << 20},
    }
    modfs.FileSystem(options=options).write_bytes(s3.url("big/a"), b"secret")
    assert s3.client.head_object(Bucket=s3.bucket, Key="big/a")["SSEKMSKeyId"] == "alias/payroll"


def test_the_file_configure_and_storage_options_all_count(s3, config, stand_in):
    config(f'[options."{s3.root}"]\nproperties = {{ cache_control = "no-store" }}\n', "utf-8-sig")
    modfs.configure(options={s3.root: {"region": "eu-west-1"}})
    stand_in("s3", endpoint_url=s3.server.url, key="own", secret="own").pipe_file(f"{s3.bucket}/a", b"1")
    headers = s3.server.log[0].headers
    assert headers["cache-control"] == "no-store"
    assert "Credential=own/" in headers["authorization"] and "/eu-west-1/" in headers["authorization"]


def test_credentials_are_replaced_as_a_group():
    options = {"s3": {**KEYS, "session_token": "t", "region": "r"}, "s3://b": {"profile": "p"}}
    assert options_for("s3://b/f", options) == {"region": "r", "profile": "p"}
    assert options_for("s3://bb/f", options) == options["s3"]


def test_credentials_do_not_follow_a_url_to_another_endpoint():
    elsewhere = {"endpoint": "http://127.0.0.1:1"}
    assert options_for("s3://b/f", {"s3": KEYS, "s3://b": elsewhere}) == elsewhere
    assert options_for("s3://b/f", {"s3": elsewhere, "s3://b": KEYS}) == elsewhere | KEYS


@pytest.mark.parametrize(
    "url", ["az://box/d/f", "abfs://box/d/f", "abfss://box@acct.dfs.core.windows.net/d/f"]
)
def test_every_spelling_of_an_azure_url_gets_its_prefixs_options(url):
    options = {"az": {"account_name": "acct"}, "az://box/d": {"part_size": 5}}
    assert options_for(url, options)["part_size"] == 5


@pytest.mark.parametrize(
    ("key", "reason"),
    [("s4", "s4"), ("s3://b/*", "no pattern"), ("s3:///b", "slash too many"), ("file://data", "absolute")],
)
def test_a_table_that_can_never_apply_is_an_error_that_names_it(config, key, reason):
    config(f'[options."{key}"]\nregion = "r"\n')
    with pytest.raises(ValueError, match=reason) as raised:
        modfs.FileSystem().exists("mem://f")
    assert "c.toml" in str(raised.value)


def test_configure_keeps_registered_plugins():
    modfs.register(Plugin(scheme="mine", ops=memory.connect))
    modfs.configure(timeout=5)
    assert modfs.write_bytes("mine://f", b"1").size == 1


def test_a_tilde_means_the_home_folder(mem, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home")), monkeypatch.chdir(tmp_path)
    modfs.write_text(mem.url("d/f"), "rows")
    modfs.copytree(mem.url("d"), "~/data")
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("f")] == ["home/data/f"]
    (tmp_path / "~").mkdir()
    with pytest.raises(ValueError, match="ambiguous"):
        modfs.listdir("~/data")
