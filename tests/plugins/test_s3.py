"""Credentials, regions and S3's own errors. Every credential server here is a loopback mock."""

import json
import logging
import pickle
import threading
import time

import botocore.auth
import botocore.awsrequest
import botocore.credentials
import pytest

import modfs
from conftest import s3_store
from modfs_conformance._servers import faults
from modfs_conformance._servers.base import LoopbackServer, Reply
from modfs_plugins.s3.account import Account
from modfs_plugins.s3.credentials import plain_configuration
from modfs_plugins.s3.sdk import Sdk
from support import MIB, is_commit, is_part, noise, on_loop, plugin_context, race, run_python


def error(status, code, extra="", **headers):
    return faults.status(status, f"<Error><Code>{code}</Code>{extra}</Error>".encode(), **headers)


def key_ids(store):
    return [r.headers.get("authorization", "=").partition("=")[2].partition("/")[0] for r in store.server.log]


class CredentialServer(LoopbackServer):
    def handle(self, request):
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 7200))
        number = sum(each.status in (0, 200) for each in self.log)
        body = {
            "AccessKeyId": f"key-{number}",
            "SecretAccessKey": "s",
            "Token": "fetched-token",
            "Expiration": expiry,
        }
        return Reply(200, {}, json.dumps(body).encode())


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def container(s3, no_keys, monkeypatch):
    with CredentialServer() as server:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", server.url)
        yield server


def test_the_signature_is_botocores():
    url, headers = (
        "https://b.s3.example:8443/a%20b/~c%2B?partNumber=1&uploadId=x%2Fy",
        {"X-Amz-Meta-A": " b  c "},
    )
    account = Account(
        plugin_context(), "http://127.0.0.1:1", None, None, ("id", "secret", "token"), False, None
    )
    on_loop(account.sign, "PUT", url, headers, "r")
    ours = headers.pop("Authorization")
    request = botocore.awsrequest.AWSRequest("PUT", url, headers)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = botocore.auth.S3SigV4Auth(botocore.credentials.Credentials("id", "secret", "token"), "s3", "r")
    assert ours.endswith(
        signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    )


def test_minio_refuses_a_wrong_secret(minio):
    fs = minio.filesystem({"access_key_id": "modfs-test", "secret_access_key": "wrong"})
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch"):
        fs.read_bytes(minio.seeded("f", b"data"))


def test_addresses_come_from_botocore(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # and no request is made
    account = Account(plugin_context(), None, "eu-west-1", None, None, True, None)
    assert on_loop(account.address, "name").url.startswith("https://name.s3.")
    assert (
        on_loop(account.address, "with.dots", "ap-south-1").url
        == "https://s3.ap-south-1.amazonaws.com/with.dots/"
    )


def test_profiles_endpoints_and_anonymous_access(s3, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile work]\naws_access_key_id=work\naws_secret_access_key=s\nendpoint_url={s3.server.url}\n"
    )
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    s3.client.put_object(Bucket=s3.bucket, Key="f", Body=b"data", ACL="public-read")
    for fs in (
        modfs.FileSystem(options={"s3": {"profile": "work"}}),
        s3.filesystem({"anonymous": True}),
        s3.fs,
    ):
        assert fs.read_bytes(s3.url("f")) == b"data"
    assert key_ids(s3) == ["work", "", "modfs-test"]
    with pytest.raises(ValueError, match="absent"):
        s3.filesystem({"profile": "absent"}).stat(s3.url("f"))


def test_no_credentials_is_an_error_and_not_anonymous(s3, no_keys):
    with pytest.raises(PermissionError, match="anonymous=True"):
        s3.fs.read_bytes(s3.url("f"))
    assert s3.requests == 0


def test_explicit_keys_ask_no_credential_server(s3, container):
    s3.filesystem({"access_key_id": "a", "secret_access_key": "b"}).write_bytes(s3.url("f"), b"")
    assert (container.log, key_ids(s3)) == ([], ["a"])


def test_one_look_up_for_all_threads_even_when_throttled(s3, container, pauses, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    container.inject(faults.status(429), times=4)
    url, fs = s3.seeded("f", b"data"), s3.filesystem(metadata_ttl=0)
    assert race(16, lambda _: fs.read_bytes(url)) == [b"data"] * 16
    assert (len(container.log), set(key_ids(s3))) == (5, {"key-1"})


def test_a_token_that_expires_between_parts(s3, container, caplog):
    caplog.set_level(logging.DEBUG, "modfs")
    caplog.set_level(logging.DEBUG, "botocore.auth")
    s3.server.inject(error(400, "ExpiredToken", "<Token-0>fetched-token</Token-0>"), when=is_part)
    s3.fs.write_bytes(s3.url("f"), noise(9 * MIB))
    assert (key_ids(s3)[0], key_ids(s3)[-1]) == ("key-1", "key-2")
    assert s3.fs.read_bytes(s3.url("f")) == noise(9 * MIB)
    assert "fetched-token" not in f"{caplog.text} {pickle.dumps(s3.fs)}"


@pytest.mark.parametrize(
    "redirect",
    [
        error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-2"),
        error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-2</Region>"),
    ],
    ids=["301", "400"],
)
def test_a_buckets_region_is_followed_and_remembered(s3, redirect):
    s3.server.inject(
        redirect, when=lambda request: "/eu-west-2/" not in request.headers["authorization"], times=9
    )
    assert [s3.fs.read_bytes(s3.seeded(name, b"data")) for name in "ab"] == [b"data"] * 2
    assert s3.requests == 3


def test_requester_pays_on_every_call(s3):
    fs = s3.filesystem({"requester_pays": True})
    fs.write_bytes(s3.url("d/a"), noise(9 * MIB))
    fs.copy(s3.url("d/a"), s3.url("d/b"))
    fs.read_bytes(s3.url("d/b"))
    fs.rmtree(s3.url("d"))
    assert {request.headers.get("x-amz-request-payer") for request in s3.server.log} == {"requester"}


def test_forbidden_is_missing_only_on_request(s3):
    s3.server.inject(error(403, "AccessDenied"), when=lambda request: "present" not in request.path, times=99)
    assert s3.fs.read_bytes(s3.seeded("present", b"data")) == b"data"
    with pytest.raises(PermissionError, match="s3:ListBucket"):
        s3.fs.read_bytes(s3.url("absent"))
    assert not s3.filesystem({"forbidden_is_missing": True}).exists(s3.url("absent"))


def test_errors_inside_a_200_and_races_are_retried(s3, pauses):
    s3.server.inject(error(409, "ConditionalRequestConflict"), when=is_commit)
    s3.fs.open(s3.url("a"), "x").close()
    s3.server.inject(error(200, "InternalError"), when=is_commit)
    s3.fs.copy(s3.url("a"), s3.url("b"))
    s3.server.inject(error(200, "InternalError"), when=is_commit)
    s3.fs.write_bytes(s3.url("c"), noise(9 * MIB))
    assert (s3.keys(), len(pauses)) == (["a", "b", "c"], 3)


def test_metadata_must_fit_in_headers(s3):
    for metadata in ({"a b": "c"}, {"a": "é"}, {"a:": "b"}):
        with pytest.raises(ValueError, match="plain ASCII"):
            s3.fs.write_bytes(s3.url("f"), b"", metadata=metadata)


def test_a_content_header_that_is_not_ascii_outlasts_an_append(minio_port):
    with s3_store(minio_port) as store:
        fs, url = store.filesystem({"endpoint": f"http://127.0.0.1:{minio_port}"}), store.url("f")
        fs.write_bytes(url, b"a", properties=(given := {"content_disposition": 'inline; filename="é€"'}))
        with fs.open(url, "ab") as file:
            file.write(b"b")
        assert fs.stat(url).properties == given


def test_keys_and_an_endpoint_need_no_sdk(s3):
    code = "import sys, modfs; print(modfs.read_bytes(sys.argv[1]), 'botocore' in sys.modules)"
    assert run_python(code, s3.seeded("f", b"data"), env=s3.environment) == "b'data' False\n"


@pytest.mark.parametrize("endpoint", ["http://127.0.0.1:9000", "https://s3.example.test/", "http://minio"])
@pytest.mark.parametrize("variables", [{}, {"AWS_DEFAULT_REGION": "auto", "AWS_CA_BUNDLE": "/ca.pem"}])
def test_the_plain_configuration_is_what_botocore_finds(monkeypatch, endpoint, variables):
    for name, value in {**variables, "AWS_ENDPOINT_URL_S3": endpoint}.items():
        monkeypatch.setenv(name, value)
    sdk = Sdk(None, None, None)
    assert (plain := plain_configuration(None, None)) == sdk.configuration(None)
    for bucket in ("bucket", "a.b.c"):
        assert sdk.bucket_url(bucket, plain.region) == f"{endpoint.rstrip('/')}/{bucket}/"


@pytest.mark.parametrize("name", ["AWS_PROFILE", "AWS_USE_FIPS_ENDPOINT", "AWS_CONFIG_FILE"])
def test_any_other_setting_is_left_to_botocore(monkeypatch, name):
    monkeypatch.setenv(name, __file__)
    assert plain_configuration("http://minio", None) is None


@pytest.mark.parametrize(
    "variable", ["AWS_DEFAULT_REGION", "AWS_REGION"], ids=["without botocore", "with it"]
)
def test_a_child_keeps_the_endpoint_that_its_keys_are_for(s3, http, variable):
    code = """
        import os, sys, modfs
        modfs.exists(sys.argv[1])
        os.environ["AWS_ENDPOINT_URL"] = sys.argv[2]
        if not (child := os.fork()):
            os._exit(modfs.exists("s3://another--bucket/f"))
        print(os.waitpid(child, 0)[1])
    """
    environment = s3.environment | {variable: "us-east-1"}
    assert (run_python(code, s3.url("f"), http.root, env=environment), http.requests) == ("0\n", 0)


def test_the_failure_of_one_trial_of_conditions_stays_with_its_write(minio):
    both = threading.Barrier(2, timeout=20)
    minio.server.inject(
        lambda request, handle: (both.wait(), handle(request))[1], when=lambda r: r.method == "PUT", times=2
    )
    urls = ["s3://no-such-bucket/f", minio.url("f")]
    failed, made = race(2, lambda number: minio.fs.open(urls[number], "xb").close())
    assert (type(failed), made, minio.keys()) == (FileNotFoundError, None, ["f"])
