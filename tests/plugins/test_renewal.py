"""Credentials that expire during a job."""

import asyncio
import datetime
import multiprocessing
import re
import types
from urllib.parse import parse_qsl

import google.oauth2.credentials
import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError, HttpResponseError

import modfs
from modfs_conformance._servers import faults
from modfs_conformance._servers.base import LoopbackServer, Reply
from modfs_plugins import _renewal
from support import on_loop, plugin_context


@pytest.fixture
def now(monkeypatch):
    time = types.SimpleNamespace(seconds=_renewal.clock())
    monkeypatch.setattr(_renewal, "clock", lambda: time.seconds)
    return time


class Source:
    """Issues key0, key1 and so on, each for an hour."""

    def __init__(self, now):
        self.now, self.calls, self.error = now, 0, None

    def __call__(self):
        self.calls += 1
        if self.error:
            raise self.error
        return f"key{self.calls - 1}", self.now.seconds + 3600


class Server(LoopbackServer):
    def __init__(self, answer, **settings):
        self.handle = answer
        super().__init__(**settings)


def a_file(request):
    headers = {"ETag": '"0x1"', "Content-Length": "0"}
    return Reply(200, headers) if request.method == "HEAD" else Reply(200, {}, b'{"generation": 1}')


def s3_options(source):
    def credentials():
        key, expiry = source()
        return {"access_key_id": key, "secret_access_key": "secret", "expires_at": expiry}

    return {"credentials": credentials}


def gs_options(source):
    def handler(request, scopes):
        key, expiry = source()
        return key, datetime.datetime.fromtimestamp(expiry, datetime.UTC).replace(tzinfo=None)

    return {"credentials": google.oauth2.credentials.Credentials(None, refresh_handler=handler)}


def az_options(source):
    credential = types.SimpleNamespace(get_token=lambda scope, **where: AccessToken(*source()))
    return {"credential": credential, "account_name": "acct"}


@pytest.fixture(params=["s3", "gs", "az"])
def job(request, now, tls):
    scheme, source = request.param, Source(now)
    with Server(a_file, tls=tls) as server:
        endpoint = f"{server.url}/acct" if scheme == "az" else server.url
        options = {"endpoint": endpoint, **globals()[f"{scheme}_options"](source)}
        with modfs.FileSystem(options={scheme: options}) as fs:

            def key_used():
                fs.stat(f"{scheme}://box/f")
                return re.search(r"key\d+", server.log[-1].headers["authorization"])[0]

            yield types.SimpleNamespace(scheme=scheme, source=source, server=server, key_used=key_used)


def test_they_are_renewed_before_they_expire(job, now):
    assert [job.key_used(), job.key_used()] == ["key0", "key0"]
    now.seconds += 3400
    assert [job.key_used(), job.key_used()] == ["key1", "key1"]


def test_a_failed_renewal_keeps_the_valid_ones(job, now):
    job.key_used()
    now.seconds, job.source.error = now.seconds + 3400, PermissionError("the broker is down")
    assert ([job.key_used(), job.key_used()], job.source.calls) == (["key0", "key0"], 2)
    now.seconds += 300
    with pytest.raises(PermissionError):
        job.key_used()
    job.source.error = None
    assert job.key_used() == f"key{job.source.calls - 1}"


def test_a_missing_token_file_is_never_a_missing_object(job):
    job.source.error = FileNotFoundError("token")
    with pytest.raises(PermissionError, match="the store was not asked"):
        job.key_used()


def test_a_throttled_source_is_asked_again(job, monkeypatch):
    busy = HttpResponseError("slow down")
    busy.status_code = 429
    job.source.error = busy if job.scheme == "az" else ConnectionResetError()

    async def recover(_):
        job.source.error = None

    monkeypatch.setattr("modfs._store.retry.sleep", recover)
    assert job.key_used() == "key1"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_them(job):
    job.key_used()
    job.source.error = PermissionError("the login has expired")
    child = multiprocessing.get_context("fork").Process(target=job.key_used)
    child.start()
    child.join()
    assert (child.exitcode, len(job.server.log)) == (0, 2)


def test_a_stray_401_does_not_end_the_login(job):
    job.key_used()
    job.source.error = ClientAuthenticationError("not for that tenant")
    challenge = "Bearer authorization_uri=https://127.0.0.1/other-tenant/oauth2"
    job.server.inject(faults.status(401, WWW_Authenticate=challenge))
    assert [job.key_used(), job.key_used()] == ["key0", "key0"]


@pytest.mark.parametrize("error", [None, PermissionError("no")])
def test_one_fetch_serves_all_who_wait(now, error):
    source = Source(now)
    source.error = error
    renewing = _renewal.Renewing(plugin_context(), source)

    async def all_at_once():
        return await asyncio.gather(*(renewing.get() for _ in range(8)), return_exceptions=True)

    assert (list(map(repr, on_loop(all_at_once))), source.calls) == ([repr(error or "key0")] * 8, 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"AccessKeyId": "id"}, "access_key_id and secret_access_key"),
        (("id", "secret"), "must return a dict"),
        (
            {"access_key_id": "i", "secret_access_key": "s", "expires_at": datetime.datetime(2099, 1, 1)},
            "zone",
        ),
    ],
)
def test_a_function_that_returns_something_else(s3, given, message):
    with pytest.raises(ValueError, match=message):
        s3.filesystem({"credentials": lambda: given}).stat(s3.url("f"))


def test_a_missing_token_file_is_not_a_missing_object(s3, tmp_path):
    with pytest.raises(PermissionError, match="the credentials function raised FileNotFoundError"):
        s3.filesystem({"credentials": (tmp_path / "token").read_text}).exists(s3.url("f"))


def test_an_expired_token_is_named(s3):
    body = b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"
    s3.server.inject(faults.status(400, body), times=99)
    with pytest.raises(PermissionError, match="token has expired"):
        s3.fs.stat(s3.url("f"))


@pytest.fixture
def aws_config(monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def test_sts_is_asked_in_the_given_region_and_again_after_a_429(s3, aws_config, monkeypatch, pauses):
    def grant(request):
        action = dict(parse_qsl(request.body.decode()))["Action"]
        keys = (
            "<AccessKeyId>id</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
        )
        result = f"<Credentials>{keys}<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials>"
        return Reply(200, {}, f"<R><{action}Result>{result}</{action}Result></R>".encode())

    aws_config.write_text(
        "[profile base]\naws_access_key_id=id\naws_secret_access_key=secret\n"
        "[default]\nrole_arn=arn:aws:iam::123456789012:role/job\nsource_profile=base\nmax_attempts=1\n"
    )
    with Server(grant) as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
        sts.inject(faults.status(429, b"<ErrorResponse><Error><Code>Busy</Code></Error></ErrorResponse>"))
        s3.filesystem({"region": "us-gov-west-1"}).read_bytes(s3.seeded("f", b"data"))
    assert ["/us-gov-west-1/sts/" in request.headers["authorization"] for request in sts.log] == [True, True]
