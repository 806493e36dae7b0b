"""az:// on Azurite, beside Microsoft's own client."""

import base64
import datetime
import hashlib
import io
import json
import time
import types
from urllib.parse import parse_qsl

import fsspec
import pytest
import trustme
from azure.core.credentials import AccessToken, AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import ClientAuthenticationError
from azure.storage.blob import ContainerClient, ContentSettings, generate_container_sas

import modfs
from conftest import AZURE_KEY, azurite, connection_string
from modfs_conformance._servers import faults
from modfs_conformance._servers.base import Reply
from modfs_conformance._servers.web import WebServer
from modfs_plugins import bridge, fallback, memory
from support import MIB, eventually, noise

SMALL_PARTS = {"part_size": MIB}
SIZES = pytest.mark.parametrize("size", [5, 2 * MIB + 5])


def is_commit(request):
    return request.method == "PUT" and request.query.get("comp") != "block"


def sas(az, permission="racwdlt"):
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    return generate_container_sas("acct", az.bucket, AZURE_KEY, permission=permission, expiry=expiry)


@SIZES
def test_their_client_reads_what_we_wrote(az, size):
    az.filesystem(SMALL_PARTS).write_bytes(
        az.url("é f"), noise(size), content_type="a/b", metadata={"a_b": "1", "a1": "2"},
        properties={"cache_control": "no-store", "storage_class": "Cool"},
    )  # fmt: skip
    assert az.client.download_blob("é f").readall() == noise(size)
    found = az.client.get_blob_client("é f").get_blob_properties()
    settings = found.content_settings
    assert (settings.content_type, settings.cache_control, found.blob_tier) == ("a/b", "no-store", "Cool")
    assert (settings.content_md5, found.metadata["a_b"]) == (hashlib.md5(noise(size)).digest(), "1")


def test_we_read_what_their_client_wrote(az):
    settings = ContentSettings("a/b", content_language="nl")
    az.client.upload_blob("d/é f", noise(3 * MIB), metadata={"k": "v"}, content_settings=settings)
    az.client.upload_blob("d/log", b"appended", "AppendBlob")
    assert list(az.fs.read_many([az.url("d/é f"), az.url("d/log")])) == [noise(3 * MIB), b"appended"]
    listed, found = list(az.fs.scandir(az.url("d")))[1], az.fs.stat(az.url("d/é f"))
    assert (listed, listed.checksums, listed.properties) == (found, found.checksums, found.properties)
    assert (found.content_type, found.metadata, found.properties) == (
        "a/b",
        {"k": "v"},
        {"content_language": "nl"},
    )
    assert found.checksums == {"md5": hashlib.md5(noise(3 * MIB)).hexdigest()}


def test_ranges_are_pinned_and_a_tail_wastes_no_request(az):
    assert az.fs.read_bytes(az.seeded("f", noise(MIB)), -5) == noise(MIB)[-5:]
    assert ["if-match" in request.headers for request in az.server.log] == [False, True]


def test_a_wrong_checksum_is_an_error(az):
    az.put("f", b"data")
    az.client.get_blob_client("f").set_http_headers(ContentSettings(content_md5=bytearray(16)))
    with pytest.raises(OSError, match=r"checksum.*ignore_md5"):
        az.fs.read_bytes(az.url("f"))
    assert az.filesystem({"ignore_md5": True}).read_bytes(az.url("f")) == b"data"


def test_two_writers_never_mix_their_blocks(az):
    fs = az.filesystem(SMALL_PARTS)
    first, second = (fs.open(az.url("f"), "wb") for _ in range(2))
    first.write(b"a" * 3 * MIB), second.write(b"b" * 3 * MIB)
    # Blocks go out in the background, and each writer holds back its last. A commit discards only those that
    # have arrived.
    eventually(lambda: sum(request.status == 201 for request in az.server.log) == 4)
    first.close()
    with pytest.raises(modfs.FileChangedError, match="another writer"):
        second.close()
    assert az.client.download_blob("f").readall() == b"a" * 3 * MIB


@SIZES
def test_a_commit_whose_reply_is_lost_is_no_conflict(az, pauses, size):
    az.server.inject(faults.lose_reply, when=is_commit)
    with az.filesystem(SMALL_PARTS).open(az.url("f"), "xb") as file:
        file.write(noise(size))
    assert (sum(map(is_commit, az.server.log)), file.info.version) == (1, az.fs.stat(az.url("f")).version)


def test_an_append_that_may_have_created_the_blob_is_not_called_a_conflict(az, pauses):
    az.server.inject(lambda r, handle: (handle(r), az.put("f", b"12"), Reply(0))[2], when=is_commit)
    with pytest.raises(OSError, match="no reply") as caught, az.fs.open(az.url("f"), "ab") as file:
        file.write(b"1")
    assert type(caught.value) is OSError


@SIZES
def test_a_copy_and_an_append_keep_all_that_a_blob_has(az, size):
    fs = az.filesystem(SMALL_PARTS)
    properties = {"content_language": "nl", "storage_class": "Cool"}
    fs.write_bytes(az.url("f"), noise(size), content_type="a/b", metadata={"k": "v"}, properties=properties)
    az.client.get_blob_client("f").set_blob_tags({"team": "a b"})
    fs.copy(az.url("f"), az.url("g"))
    with fs.open(az.url("f"), "ab") as file:
        file.write(b"more")
    assert az.fetched == (size if size < MIB else 0)
    for name, data in (("f", noise(size) + b"more"), ("g", noise(size))):
        info = fs.stat(az.url(name))
        assert (info.content_type, info.metadata, info.properties) == ("a/b", {"k": "v"}, properties)
        assert az.client.get_blob_client(name).get_blob_tags() == {"team": "a b"}
        assert fs.read_bytes(az.url(name)) == data


@pytest.mark.parametrize("properties", [None, {"content_language": "nl"}], ids=["at once", "in blocks"])
def test_a_failed_copy_leaves_the_old_target(lake, pauses, properties):
    lake.put("f", b"new"), lake.put("g", b"old")
    lake.server.inject(faults.status(403), when=is_commit)
    with pytest.raises(PermissionError):
        lake.fs.copy(lake.url("f"), lake.url("g"), properties=properties)
    assert lake.fs.read_bytes(lake.url("g")) == b"old"
    lake.fs.copy(lake.url("f"), lake.url("g"), properties=properties)
    assert (lake.fs.read_bytes(lake.url("g")), lake.server.entries["g"].data) == (b"new", b"new")


def test_a_hierarchical_accounts_directories_are_renamed_at_once_and_deleted_deepest_first(lake):
    for name in ("staging/y=1/m=1/a", "staging/y=1/m=2/a", "kept"):
        lake.put(name, b"data")
    lake.fs.makedirs(lake.url("staging/empty"))
    lake.server.log.clear()
    lake.fs.rename(lake.url("staging"), lake.url("final"))
    assert [".dfs." in request.path for request in lake.server.log if request.method != "GET"].count(
        True
    ) == 1
    assert not any(request.method == "DELETE" for request in lake.server.log)
    assert lake.fs.listdir(lake.url("final")) == ["empty", "y=1"]
    assert lake.fs.isdir(lake.url("final/empty/"))
    lake.fs.rmtree(lake.url("final"))
    assert lake.keys() == ["kept"]


def test_an_upload_follows_the_blocks_that_another_client_left(lake):
    lake.put("f", b"old")
    lake.server.staged["f"] = {base64.b64encode(bytes(32)).decode(): b"adlfs's"}
    assert lake.filesystem(SMALL_PARTS).write_bytes(lake.url("f"), noise(2 * MIB)).size == 2 * MIB


def test_a_sovereign_cloud_and_fabric_are_reached_at_their_own_hosts():
    fs = modfs.FileSystem(options={"az": {"account_key": AZURE_KEY}})
    for url, start in {
        "box@acct.dfs.core.usgovcloudapi.net/f": "https://acct.blob.core.usgovcloudapi.net/box/f?",
        "Finance_Prod@onelake.dfs.fabric.microsoft.com/f": "https://onelake.blob.fabric.microsoft.com/Finance_",
    }.items():
        assert fs.signed_url(f"abfss://{url}").startswith(start)


def test_a_challenge_names_the_tenant(tls):
    def get_token(scope, tenant_id="home"):
        return AccessToken(tenant_id, int(time.time()) + 3600)

    challenge = "Bearer authorization_uri=https://login.example/customer/oauth2/authorize resource_id=x"
    with WebServer(tls=tls) as server:
        server.put("acct/box/f", b"data")
        is_foreign = lambda request: request.headers["authorization"] != "Bearer customer"  # noqa: E731
        server.inject(faults.status(401, www_authenticate=challenge), when=is_foreign, times=9)
        options = {"endpoint": f"{server.url}/acct", "credential": types.SimpleNamespace(get_token=get_token)}
        assert modfs.FileSystem(options={"az": options}).read_bytes("az://box/f") == b"data"


def test_an_updated_sas_credential_is_used_from_then_on(az):
    credential = AzureSasCredential(sas(az, "w"))
    fs = modfs.FileSystem(options={"az": {"endpoint": f"{az.server.url}/acct", "credential": credential}})
    fs.write_bytes(az.url("f"), b"data")
    credential.update(sas(az, "r"))
    assert fs.read_bytes(az.url("f")) == b"data"


def test_a_copy_keeps_the_case_of_metadata_keys(az):
    az.client.upload_blob("f", b"data", metadata={"SourceSystem": "billing"})
    fs = modfs.FileSystem(options={"az": az.direct})  # the relay would change the case itself
    fs.copy(az.url("f"), az.url("g"))
    assert az.client.get_blob_client("g").get_blob_properties().metadata["SourceSystem"] == "billing"


def test_directories_that_other_tools_keep_as_blobs(az):
    for name in ("t/empty", "t/full"):
        az.client.upload_blob(name, b"", metadata={"hdi_isfolder": "true"})
    az.put("t/full/f", b"data")
    assert az.filesystem().listdir(az.url("t/empty")) == []
    assert [(info.name, info.is_dir) for info in az.fs.scandir(az.url("t"))] == [
        ("empty", True),
        ("full", True),
    ]
    assert az.filesystem().isdir(az.url("t/empty"))
    with pytest.raises(IsADirectoryError):
        az.fs.read_bytes(az.url("t/full"))
    with pytest.raises(IsADirectoryError):
        az.filesystem().remove(az.url("t/empty"))
    az.fs.rmtree(az.url("t"))
    assert az.keys() == []


@pytest.mark.parametrize("how", ["key", "named key", "sas", "sas object", "sas in a string", "variables"])
def test_credentials(az, monkeypatch, how):
    at = {"endpoint": f"{az.server.url}/acct", "account_name": "acct"}
    options = {
        "key": {**at, "account_key": AZURE_KEY, "blocksize": 1},
        "named key": {**at, "credential": AzureNamedKeyCredential("acct", AZURE_KEY)},
        "sas": {**at, "sas_token": "?" + sas(az)},
        "sas object": {**at, "credential": AzureSasCredential(sas(az))},
        "sas in a string": {
            "connection_string": f"BlobEndpoint={at['endpoint']};SharedAccessSignature={sas(az)}"
        },
        "variables": {},
    }[how]
    if not options:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", az.options["connection_string"])
    with modfs.FileSystem(options={"az": options}) as fs:
        fs.write_bytes(az.url("f"), b"data")
        fs.rename(az.url("f"), az.url("g"))
        assert (fs.listdir(az.root), fs.read_bytes(az.url("g"))) == (["g"], b"data")


def test_refusals_name_the_caller_and_no_secret(az, caplog):
    caplog.set_level("DEBUG", "modfs")
    url, at, token = az.seeded("f", b"data"), {"endpoint": f"{az.server.url}/acct"}, sas(az, "w")
    wrong = {
        "a SAS": {"sas_token": token},
        "an anonymous": {"anon": True},
        "the account key": {"account_key": "AAAA"},
    }
    for caller, options in wrong.items():
        with pytest.raises(PermissionError, match=f"as {caller}") as refusal:
            modfs.FileSystem(options={"az": at | options}).read_bytes(url)
        assert token.rpartition("sig=")[2] not in str(refusal.value) + caplog.text
    az.client.set_container_access_policy({}, "blob")
    assert modfs.FileSystem(options={"az": {**at, "anon": True}}).read_bytes(url) == b"data"


def test_tokens(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "key.pem"
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(ca))
    now, asked = int(time.time()), []
    claims = {
        "aud": "https://storage.azure.com",
        "iss": "https://sts.windows.net/x/",
        "iat": now - 9,
        "nbf": now - 9,
    }
    parts = ({"alg": "none"}, {**claims, "exp": now + 999, "oid": "o", "tid": "t"})
    jwt = "".join(
        base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts
    )

    def get_token(scope):
        asked.append(scope)
        return AccessToken(jwt, now + (0 if len(asked) == 1 else 999))

    async def get_token_later(scope):
        return get_token(scope)

    def refuse(scope):
        raise ClientAuthenticationError("no login")

    with azurite("--oauth", "basic", "--cert", pem, "--key", pem) as port:
        direct = connection_string(f"https://127.0.0.1:{port}")
        ContainerClient.from_connection_string(direct, "box", connection_verify=str(ca)).create_container()

        def using(source):
            credential = types.SimpleNamespace(get_token=source)
            return modfs.FileSystem(
                options={"az": {"endpoint": f"https://127.0.0.1:{port}/acct", "credential": credential}}
            )

        fs = using(get_token)
        for name in "abc":
            fs.write_bytes(f"az://box/{name}", b"data")
        assert asked == ["https://storage.azure.com/.default"] * 2
        # Azurite issues such a key, but checks signatures only for the one version of the API that it has.
        signed = dict(parse_qsl(fs.signed_url("az://box/a").partition("?")[2]))
        assert (signed["skoid"], signed["sktid"], signed["sp"], signed["ske"]) == (
            "o",
            "t",
            "r",
            signed["se"],
        )
        assert using(get_token_later).listdir("az://box") == ["a", "b", "c"]
        with pytest.raises(PermissionError, match="no login"):
            using(refuse).stat("az://box/a")


@pytest.mark.parametrize(
    ("options", "caller"),
    [
        ({"client_id": "c", "client_secret": "s", "tenant_id": "t"}, "a ClientSecretCredential"),
        ({"exclude_cli_credential": True}, "a DefaultAzureCredential"),
    ],
)
def test_which_identity_is_chosen(options, caller):
    from modfs_plugins.azure.account import Accounts

    account = Accounts(None, options, {}).find("box@other.dfs.core.windows.net/f").account
    assert (account.url, account.caller) == ("https://other.blob.core.windows.net", caller)


@pytest.mark.parametrize(
    "form", ["abfs://{}", "abfss://{}@acct.dfs.core.windows.net", "az://acct.dfs.core.windows.net/{}"]
)
def test_other_forms_of_url_keep_their_spelling(az, form):
    root = form.format(az.bucket)
    az.fs.write_bytes(root + "/d/f", b"data")
    assert (az.keys(), az.fs.glob(root + "/d/*")) == (["d/f"], [root + "/d/f"])
    with pytest.raises(PermissionError):
        az.fs.rmtree(root)
    with pytest.raises(OSError, match="same file"):
        az.fs.rename(root + "/d/f", az.url("d/f"))
    with pytest.raises((OSError, ValueError), match="source"):
        az.fs.sync(az.url("d"), root, delete=True)
    assert az.keys() == ["d/f"]


def test_each_name_of_the_scheme_may_have_options_of_its_own(az):
    url, other = az.seeded("f", b"data"), f"abfs://{az.bucket}/f"
    with pytest.raises(OSError, match="same file"):
        az.fs.rename(url, other)
    fs, before = modfs.FileSystem(options={"abfs": az.direct, "az": az.options}), az.requests
    assert (fs.read_bytes(other), az.requests) == (b"data", before)
    assert (fs.read_bytes(url), az.requests) == (b"data", before + 1)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("box@other.dfs.core.windows.net/f", {}, "for the account 'acct'"),
        ("b x/f", {}, "container"),
        ("box/a\\b", {}, "alter"),
        ("box/a./b", {}, "alter"),
        ("box/report.", {}, "alter"),
        ("box/f", {"endpoint": "http://127.0.0.1:9/acct"}, "cannot go with endpoint"),
        ("box/f", {"acount_key": "k"}, "unknown option 'acount_key'"),
        ("box/f", {"connection_string": None}, "needs an account"),
        ("box/f", {"connection_string": None, "account_name": "a", "account_key": "!"}, "base64"),
    ],
)
def test_bad_input(az, name, options, reason):
    with pytest.raises(ValueError, match=reason):
        az.filesystem(options).write_bytes(f"az://{name}", b"data")
    assert az.requests == 0


def test_what_azure_cannot_store_is_refused(az):
    with pytest.raises(ValueError, match="run-id"):
        az.fs.write_bytes(az.url("f"), b"", metadata={"run-id": "7"})
    with pytest.raises(io.UnsupportedOperation, match="acl"):
        az.fs.write_bytes(az.url("f"), b"", properties={"acl": "private"})
    with pytest.raises(FileNotFoundError, match="No such container"):
        az.fs.write_bytes("az://none/f", b"")


def test_in_the_place_of_adlfs(az):
    modfs.replace_in_fsspec("az", "abfs", mimic=True)
    with fsspec.open(f"abfs://{az.bucket}/d/f", "wb", **az.options, max_concurrency=2) as file:
        file.write(b"data")
    fs, path = fsspec.filesystem("az", **az.options), f"{az.bucket}/d/g"
    fs.pipe_file(path, b"new", content_settings=ContentSettings("a/b"), overwrite=False)
    with pytest.raises(FileExistsError):
        fs.pipe_file(path, b"other", overwrite=False)
    theirs = az.client.get_blob_client("d/g").get_blob_properties()
    assert fs.ls(f"/{az.bucket}/d") == [f"{az.bucket}/d/f", path]
    assert (fs.info(path)["etag"], theirs.content_settings.content_type) == (theirs.etag, "a/b")


def test_it_gives_way_to_another_plugin_and_needs_its_extra(monkeypatch):
    modfs.register(modfs.plugin.Plugin(scheme="az", ops=memory.connect))
    assert modfs.write_bytes("az://box/mine", b"data").size == 4
    monkeypatch.setattr(fallback, "own_plugins", dict)
    fs = modfs.FileSystem()
    assert "az" not in fs.schemes()
    with pytest.raises(ValueError, match="unable to connect to account"):  # These are adlfs's words.
        fs.stat("abfs://box/f")


def test_every_block_goes_under_the_encryption_scope(az):
    az.filesystem(SMALL_PARTS).write_bytes(az.url("f"), noise(2 * MIB), properties={"encryption": "scope"})
    assert [request.headers.get("x-ms-encryption-scope") for request in az.server.log] == ["scope"] * 3


def test_options_beat_variables(az, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string("http://127.0.0.1:9"))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "AAAA")
    fs = modfs.FileSystem(options={"az": {"endpoint": f"{az.server.url}/acct", "sas_token": sas(az)}})
    fs.write_bytes(az.url("f"), b"data")
    assert az.keys() == ["f"]


def test_a_sas_token_goes_to_no_other_account(monkeypatch):
    from modfs_plugins.azure.account import Accounts

    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "mine")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sig=secret")
    with pytest.raises(ValueError, match="for the account 'mine'"):
        Accounts(None, {}, {}).find("box@other.dfs.core.windows.net/f")


def test_what_a_copy_cannot_carry_is_warned_of(az):
    az.fs.write_bytes("mem://hyphen/f", b"data", metadata={"run-id": "7"}, content_type="a/b")
    with pytest.warns(RuntimeWarning, match="run-id"):
        az.fs.copy("mem://hyphen/f", az.url("f"), properties=(dutch := {"content_language": "nl"}))
    assert (az.fs.read_bytes(az.url("f")), az.fs.stat(az.url("f")).content_type) == (b"data", "a/b")
    az.client.get_blob_client("f").set_blob_tags({"team": "a"})
    az.fs.copy(az.url("f"), az.url("same"), properties=dutch)
    assert az.client.get_blob_client("same").get_blob_tags() == {"team": "a"}
    az.fs.copy(az.url("f"), az.url("other"), properties={"content_language": "fr"})
    assert az.client.get_blob_client("other").get_blob_tags() == {"team": "a"}


@SIZES
def test_an_append_blob_keeps_its_type(az, size):
    az.client.upload_blob("log", noise(size), "AppendBlob")
    with (
        pytest.raises(io.UnsupportedOperation, match="AppendBlob"),
        az.filesystem(SMALL_PARTS).open(az.url("log"), "ab") as file,
    ):
        file.write(b"more")
    assert az.client.download_blob("log").readall() == noise(size)


def test_the_way_back_to_adlfs():
    modfs.register(bridge.find("az"))
    with pytest.raises(ValueError, match="unable to connect to account"):  # These are adlfs's words.
        modfs.stat("abfs://box/f")
