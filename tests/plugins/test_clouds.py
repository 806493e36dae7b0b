"""What the real services and their relatives ask for, by their documentation."""

import dataclasses
import io
import json
import ssl
import time
from email.utils import formatdate
from urllib.parse import parse_qs

import pytest
import trustme

import modfs
from conftest import gcs_store
from modfs_conformance._servers import faults
from modfs_conformance._servers.web import Relay, WebServer
from support import MIB, noise

ALWAYS = float("inf")


def s3_error(status, code, **headers):
    return faults.status(status, f"<Error><Code>{code}</Code></Error>".encode(), **headers)


@pytest.fixture
def tunnels(monkeypatch):
    """The hosts that are asked of a loopback proxy, which refuses them all."""
    with WebServer() as proxy:
        proxy.inject(faults.status(403), times=ALWAYS)
        monkeypatch.setenv("https_proxy", proxy.url)
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        yield lambda: {request.target for request in proxy.log}


@pytest.mark.parametrize(
    ("url", "variables", "host"),
    [
        ("s3://name/f", {"AWS_DEFAULT_REGION": "af-south-1"}, "name.s3.af-south-1.amazonaws.com"),
        ("s3://name/f", {"AWS_DEFAULT_REGION": "cn-north-1"}, "name.s3.cn-north-1.amazonaws.com.cn"),
        (
            "s3://name/f",
            {"AWS_DEFAULT_REGION": "us-west-2", "AWS_USE_FIPS_ENDPOINT": "true"},
            "name.s3-fips.us-west-2.amazonaws.com",
        ),
        ("gs://name/f", {}, "storage.googleapis.com"),
        ("gs://name/f", {"GOOGLE_CLOUD_UNIVERSE_DOMAIN": "other.invalid"}, "storage.other.invalid"),
        ("gs://name/f", {"GOOGLE_API_USE_MTLS_ENDPOINT": "always"}, "storage.mtls.googleapis.com"),
    ],
)
def test_the_sdks_choose_the_host(tunnels, monkeypatch, url, variables, host):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PermissionError, match="the proxy answered"):
        modfs.read_bytes(url)
    assert tunnels() == {f"{host}:443"}


@pytest.fixture
def login(tmp_path, monkeypatch):
    """What `gcloud auth application-default login` leaves, with its token endpoint on loopback."""
    with WebServer() as server:
        server.inject(faults.status(200, b'{"access_token": "fresh", "expires_in": 3600}'), times=ALWAYS)
        user = {"type": "authorized_user", "client_id": "id", "client_secret": "s", "refresh_token": "t"}
        (tmp_path / "user.json").write_text(json.dumps({**user, "token_uri": server.url}))
        monkeypatch.setattr("google.oauth2.credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT", server.url)
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "user.json"))
        yield server


def test_a_gcloud_login_is_refreshed_with_no_scope(gs, login):
    gs.server.tokens = {"fresh"}
    assert gs.filesystem({"anonymous": False}).read_bytes(gs.seeded("f", b"data")) == b"data"
    assert [parse_qs(request.body.decode()).get("scope") for request in login.log] == [None]


def test_a_token_never_goes_to_another_universe(tunnels, login, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_UNIVERSE_DOMAIN", "other.invalid")
    with pytest.raises(PermissionError, match=r"are for googleapis\.com"):
        modfs.read_bytes("gs://name/f")
    assert (tunnels(), login.log) == (set(), [])


def test_googles_client_certificate_is_presented(tls, monkeypatch):
    ours = (authority := trustme.CA()).issue_cert("client.invalid")
    authority.configure_trust(tls)
    tls.verify_mode, pems = ssl.CERT_REQUIRED, (ours.cert_chain_pems[0].bytes(), ours.private_key_pem.bytes())
    monkeypatch.setattr("google.auth.transport.mtls.has_default_client_cert_source", lambda: True)
    monkeypatch.setattr("google.auth.transport.mtls.default_client_cert_source", lambda: lambda: pems)
    with gcs_store(tls) as store:
        with pytest.raises(OSError):
            store.filesystem(timeout=0.2).read_bytes(store.seeded("f", b"data"))
        monkeypatch.setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", "true")
        assert store.filesystem().read_bytes(store.url("f")) == b"data"


def test_an_object_with_no_size_is_empty(gs):
    gs.put("d/f", b"")
    del gs.server.buckets["bucket"].blobs["d/f"].resource["size"]
    assert [info.size for info in (gs.fs.stat(gs.url("d/f")), *gs.fs.scandir(gs.url("d")))] == [0, 0]


def test_rmtree_removes_the_folders_of_a_hierarchical_bucket(gs):
    folders = gs.server.buckets["bucket"].folders = {"d/empty/"}
    for name in ("d/a/b/f", "d/a/g", "d2/f"):
        gs.put(name, b"")
    gs.fs.rmtree(gs.url("d"))
    assert (folders, gs.keys()) == ({"d2/"}, ["d2/f"])


def test_a_temporary_redirect_is_followed_and_takes_no_credentials_abroad(s3, moto_port):
    s3.client.put_object(Bucket=s3.bucket, Key="f", Body=b"data", ACL="public-read")
    with Relay(moto_port) as elsewhere:
        s3.server.inject(s3_error(307, "TemporaryRedirect", Location=f"{elsewhere.url}/anything"))
        assert s3.fs.read_bytes(s3.url("f")) == b"data"
        assert ["authorization" in request.headers for request in s3.server.log + elsewhere.log] == [
            True,
            False,
        ]


@pytest.mark.parametrize("call", ["read_bytes", "stat"])
def test_a_skewed_clock_is_corrected(s3, call):
    url, then = s3.seeded("f", b"data"), time.time() - 400 * 86_400
    s3.server.inject(s3_error(403, "RequestTimeTooSkewed", Date=formatdate(then, usegmt=True)))
    assert getattr(s3.fs, call)(url)
    assert s3.server.log[1].headers["x-amz-date"][:6] == time.strftime("%Y%m", time.gmtime(then))


def test_a_failed_sts_call_is_not_blamed_on_the_object(s3, tmp_path, monkeypatch, pauses):
    (tmp_path / "token").write_text("token")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/reader")
    with WebServer() as sts:
        sts.inject(faults.status(403, b"<ErrorResponse><Error><Code>Denied</Code></Error></ErrorResponse>"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", sts.url)
        with pytest.raises(PermissionError, match=r"store was not asked.*AssumeRoleWithWebIdentity"):
            s3.fs.read_bytes(s3.url("f"))
    assert s3.requests == 0


def test_a_control_character_stays_out_of_a_bulk_delete(s3):
    for name in ("d/a", "d/b", "d/bell\a", "d/cr\r"):
        s3.put(name, b"")
    s3.fs.rmtree(s3.url("d"))
    assert (
        [b"bell" in r.body or b"cr" in r.body for r in s3.server.log if "delete" in r.query],
        s3.keys(),
    ) == ([False], [])


def test_a_store_that_wants_if_match_without_quotes(s3):
    def like_ceph(request, handle):
        if '"' in (etag := request.headers["if-match"]):
            return s3_error(412, "PreconditionFailed")(request, handle)
        return handle(dataclasses.replace(request, headers={**request.headers, "if-match": f'"{etag}"'}))

    s3.server.inject(like_ceph, when=lambda r: r.method == "PUT" and "if-match" in r.headers, times=ALWAYS)
    first = info = s3.fs.write_bytes(url := s3.url("f"), b"0")
    for data in (b"1", b"2"):
        info = s3.fs.write_bytes(url, data, if_version=info.version)
    with pytest.raises(modfs.FileChangedError):
        s3.fs.write_bytes(url, b"3", if_version=first.version)
    assert s3.fs.read_bytes(url) == b"2"


def test_what_modfs_does_by_itself_needs_no_conditional_write(s3, tmp_path):
    is_conditional = lambda r: r.method != "GET" and {"if-match", "if-none-match"} & r.headers.keys()  # noqa: E731
    s3.server.inject(s3_error(501, "NotImplemented"), when=is_conditional, times=ALWAYS)
    (tmp_path / "f").write_bytes(noise(9 * MIB))
    s3.fs.sync(tmp_path, s3.url("a"), delete=True)
    s3.fs.rename(s3.url("a"), s3.url("b"))
    assert s3.keys() == ["b/f"]
    with pytest.raises(io.UnsupportedOperation, match="no conditional writes"):
        s3.fs.open(s3.url("x"), "x").close()
