"""Credentials, requester pays and the ways to upload. Every token server here is a loopback mock."""

import datetime
import json
import logging
import pickle

import google.auth.credentials
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import modfs
from modfs_conformance._servers import faults
from modfs_conformance._servers.base import LoopbackServer, Reply
from support import MIB, is_part, noise, race

LARGE = noise(17 * MIB)


class TokenServer(LoopbackServer):
    """Plays both the OAuth endpoint and the metadata server."""

    def handle(self, request):
        body = {"access_token": "fetched-token", "expires_in": 3600, "email": "vm@example.test", "scopes": []}
        return Reply(
            200, {"Metadata-Flavor": "Google", "content-type": "application/json"}, json.dumps(body).encode()
        )


class Rotating(google.auth.credentials.Credentials):
    def refresh(self, request):
        self.token = f"token-{int((self.token or '-0').rpartition('-')[2]) + 1}"
        self.expiry = datetime.datetime(2100, 1, 1)


@pytest.fixture
def tokens(monkeypatch):
    with TokenServer() as server:
        host = server.url.removeprefix("http://")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, host)
        # google-auth reads the variable when it is imported.
        monkeypatch.setattr("google.auth.compute_engine._metadata._GCE_METADATA_HOST", host)
        monkeypatch.delenv("NO_GCE_CHECK")
        yield server


@pytest.fixture
def key_file(tokens, tmp_path):
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    key = {
        "type": "service_account",
        "client_email": "robot@example.test",
        "token_uri": tokens.url,
        "private_key": pem.decode(),
    }
    (tmp_path / "key.json").write_text(json.dumps(key))
    return tmp_path / "key.json"


def identified(gs, **options):
    return gs.filesystem({"anonymous": False, **options}, cache_bytes=0)


@pytest.mark.parametrize("source", ["option", "variable", "gcloud"])
def test_a_key_file(gs, tokens, key_file, monkeypatch, caplog, source):
    if source == "variable":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key_file))
    if source == "gcloud":
        monkeypatch.setenv("CLOUDSDK_CONFIG", str(key_file.parent))
        key_file.rename(key_file.with_name("application_default_credentials.json"))
    fs = identified(gs, **({"key_file": key_file} if source == "option" else {}))
    url, gs.server.tokens = gs.seeded("f", b"data"), {"fetched-token"}
    caplog.set_level(logging.DEBUG)
    assert race(8, lambda _: fs.read_bytes(url)) == [b"data"] * 8
    assert [request.method for request in tokens.log] == ["POST"]
    gs.server.inject(faults.status(403, b"fetched-token may not"))
    with pytest.raises(PermissionError, match=r"robot@example\.test") as caught:
        fs.read_bytes(url)
    assert "fetched-token" not in f"{caught.value} {caplog.text} {pickle.dumps(fs)}"


@pytest.mark.parametrize(
    "content", [None, "{not json", '{"type": "service_account", "private_key": "SECRET"}']
)
def test_a_broken_key_file_is_never_anonymous(gs, tokens, tmp_path, monkeypatch, content):
    if content:
        (tmp_path / "key.json").write_text(content)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    fs, url = identified(gs), gs.seeded("public", b"data")
    for _ in range(2):
        with pytest.raises(PermissionError, match=r"key\.json") as caught:
            fs.read_bytes(url)
    assert (gs.requests, tokens.log, "SECRET" in str(caught.value)) == (0, [], False)


def test_a_revoked_key_is_never_anonymous(gs, tokens, key_file):
    tokens.inject(faults.status(400, b'{"error": "invalid_grant"}'))
    with pytest.raises(PermissionError, match="invalid_grant"):
        identified(gs, key_file=key_file).read_bytes(gs.seeded("public", b"data"))
    assert gs.requests == 0


def test_no_credentials_cost_one_remembered_probe(gs, tokens, monkeypatch):
    monkeypatch.setattr("modfs_plugins.gcs.auth._is_google_hardware", lambda: False)
    tokens.inject(lambda request, handle: tokens.stopping.wait(60) and Reply(0), times=99)
    url, filesystems = gs.seeded("f", b"data"), [identified(gs), identified(gs)]
    assert tokens.log == []
    assert [fs.read_bytes(url) for fs in filesystems] == [b"data"] * 2
    assert len(tokens.log) == 1
    gs.server.tokens = set()
    with pytest.raises(PermissionError, match="anonymous caller, as no credentials"):
        filesystems[0].read_bytes(url)


def test_no_probe_when_anonymous_or_on_an_emulator(gs, tokens, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gs.server.url.removeprefix("http://"))
    assert gs.fs.read_bytes(url := gs.seeded("f", b"data")) == modfs.read_bytes(url) == b"data"
    assert tokens.log == []


def test_a_metadata_server_that_throttles(gs, tokens, pauses):
    tokens.inject(faults.status(429), times=4)
    fs, url, gs.server.tokens = identified(gs), gs.seeded("f", b"data"), {"fetched-token"}
    assert race(16, lambda _: fs.read_bytes(url)) == [b"data"] * 16
    assert {request.status for request in gs.server.log} == {206}
    assert sum(request.path.endswith("/token") for request in tokens.log) == 1


@pytest.mark.parametrize("mode", ["wb", "xb"])
def test_a_token_that_expires_in_mid_transfer(gs, mode):
    def expire(token):
        return lambda request, handle: (setattr(gs.server, "tokens", {token}), handle(request))[1]

    fs, gs.server.tokens = identified(gs, credentials=Rotating()), {"token-1"}
    gs.server.inject(expire("token-2"), when=is_part)
    with fs.open(gs.url("f"), mode) as file:
        file.write(LARGE)
    with fs.open(gs.url("f"), "rb") as file:
        gs.server.inject(expire("token-3"))
        assert file.read() == LARGE
    assert b"token-" not in pickle.dumps(fs)


def test_requester_pays_on_every_call(gs):
    gs.server.buckets["bucket"].requester_pays = True
    with pytest.raises(PermissionError, match="user_project"):
        gs.fs.read_bytes(gs.url("f"))
    gs.server.log.clear()
    fs = gs.filesystem({"user_project": "payer"})
    for name, mode in (("a", "wb"), ("b", "xb"), ("a", "ab")):
        with fs.open(gs.url(f"d/{name}"), mode) as file:
            file.write(LARGE)
    fs.copy(gs.url("d/a"), gs.url("d/c"))
    fs.rename(gs.url("d/c"), gs.url("d/e"))
    assert (fs.read_bytes(gs.url("d/e"), -5), fs.listdir(gs.url("d"))) == (LARGE[-5:], ["a", "b", "e"])
    fs.rmtree(gs.url("d"))
    assert gs.keys() == []
    assert {request.query.get("userProject") for request in gs.server.log} == {"payer"}
    assert (
        sum(request.method == "DELETE" for request in gs.server.log) == 2
    )  # the append's tail and the marker


def kinds_of_upload(gs):
    return {
        "session" if "upload_id" in request.query else "parts"
        for request in gs.server.log
        if is_part(request)
    }


@pytest.mark.parametrize("reason", ["condition", "no XML API", "metadata"])
def test_when_one_resumable_session_is_used(gs, reason):
    gs.server.inject(
        faults.status(501), when=lambda request: "uploads" in request.query, times=reason == "no XML API"
    )
    metadata = {"Clé": "é"} if reason == "metadata" else {}
    with gs.fs.open(gs.url("f"), "xb" if reason == "condition" else "wb", metadata=metadata) as file:
        file.write(LARGE[: 16 * MIB])
    assert kinds_of_upload(gs) == {"session"}
    assert (gs.fs.read_bytes(gs.url("f")), gs.fs.stat(gs.url("f")).metadata) == (LARGE[: 16 * MIB], metadata)


def test_a_session_goes_on_from_what_the_server_kept(gs, pauses):
    def keep_half(request, handle):
        start = int(request.headers["content-range"][6:].partition("-")[0])
        request.body = request.body[: 4 * MIB]
        request.headers["content-range"] = f"bytes {start}-{start + 4 * MIB - 1}/*"
        handle(request)
        return Reply(503)

    gs.server.inject(keep_half, when=is_part)
    with gs.fs.open(gs.url("f"), "xb") as file:
        file.write(LARGE)
    ranges = [request.headers["content-range"] for request in gs.server.log if is_part(request)]
    assert ranges[1:3] == ["bytes */*", f"bytes {4 * MIB}-{8 * MIB - 1}/*"]
    assert gs.fs.read_bytes(gs.url("f")) == LARGE


def test_a_rename_falls_back_where_there_is_no_move(gs):
    gs.server.inject(faults.status(400), when=lambda request: "moveTo" in request.path)
    gs.fs.rename(gs.seeded("a", b"data"), gs.url("b"))
    assert (gs.keys(), gs.server.heal()) == (["b"], 0)
    assert all(
        "/o" in request.path for request in gs.server.log
    )  # Google's client asked nothing about the bucket
