"""Signed URLs, on the servers that check them."""

import datetime
import hashlib
import io
import json
import urllib.error
import urllib.request
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from google.oauth2.credentials import Credentials

import modfs
from conftest import one_of
from modfs._cli.main import main
from support import eventually

checking = one_of("checking", "minio", "az")
NAME = "d/a b+é?#%41"


def fetch(url, data=None):
    headers = {"x-ms-blob-type": "BlockBlob", "Content-Type": "a/b"} if data else {}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, data, headers, method="PUT" if data else "GET")
        ) as reply:
            return reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def test_put_and_get(checking):
    fs, url = checking.fs, checking.url(NAME)
    put, get = fs.signed_url(url, "PUT"), fs.signed_url(url, expires=datetime.timedelta(days=7))
    assert (fetch(put, b"data"), fetch(get), fs.read_bytes(url)) == (b"", b"data", b"data")
    assert (fetch(get, b"other"), fetch(put), fetch(get.replace("/d/", "/e/"))) == (403, 403, 403)


def test_expiry(checking):
    url = checking.fs.signed_url(checking.seeded("f", b"data"), expires=2)
    assert fetch(url) == b"data"
    assert eventually(lambda: fetch(url) == 403)


async def test_every_door(checking, capsys):
    url, flags = (
        checking.seeded("f", b"data"),
        [f"-o{checking.scheme}.{k}={v}" for k, v in checking.options.items()],
    )
    assert main(["sign", url, "--expires", "60", *flags]) == 0
    adapter = checking.fs.as_fsspec()
    signed = [
        capsys.readouterr().out.strip(),
        adapter.sign(url),
        adapter.url(url),
        await checking.fs.aio.signed_url(url),
    ]
    assert list(map(fetch, signed)) == [b"data"] * 4
    assert fetch(adapter.url(url, client_method="put_object"), b"new") == b""
    with pytest.raises(ValueError, match="ResponseContentType"):
        adapter.sign(url, ResponseContentType="a/b")


def test_gcs_signs_with_a_key_file(gs, tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "me@example.invalid", "private_key": pem.decode()}
    (tmp_path / "key.json").write_text(json.dumps({**account, "token_uri": gs.server.url, "project_id": "p"}))
    fs = gs.filesystem({"anonymous": False, "key_file": tmp_path / "key.json", "user_project": "payer"})
    parts = urlsplit(fs.signed_url(gs.url(NAME), "put", 60))
    query = dict(parse_qsl(parts.query))
    signature, scope = query.pop("X-Goog-Signature"), query["X-Goog-Credential"].partition("/")[2]
    assert (f"http://{parts.netloc}", parts.path) == (gs.server.url, quote(f"/bucket/{NAME}"))
    assert (query["X-Goog-Expires"], query["userProject"], gs.requests) == ("60", "payer", 0)
    ordered = urlencode(sorted(query.items()))
    request = f"PUT\n{parts.path}\n{ordered}\nhost:{parts.netloc}\n\nhost\nUNSIGNED-PAYLOAD"
    signed = (
        f"GOOG4-RSA-SHA256\n{query['X-Goog-Date']}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    )
    key.public_key().verify(bytes.fromhex(signature), signed.encode(), padding.PKCS1v15(), hashes.SHA256())


@pytest.mark.parametrize(
    ("scheme", "options", "remedy"),
    [
        ("gs", {"anonymous": True}, "key file"),
        ("gs", {"credentials": Credentials("token")}, "impersonate"),
        ("s3", {"anonymous": True}, "keys or a profile"),
        ("az", {"account_name": "acct", "sas_token": "sv=1&sig=x"}, "account key"),
    ],
)
def test_credentials_that_cannot_sign(scheme, options, remedy):
    with pytest.raises(PermissionError, match=remedy):
        modfs.FileSystem(options={scheme: options}).signed_url(f"{scheme}://bucket/f")


def test_bad_input(s3):
    for arguments in (("DELETE",), ("GET", 0), ("GET", 8 * 86_400), ("GET", "60")):
        with pytest.raises(ValueError, match=r"GET or PUT|a week"):
            s3.fs.signed_url(s3.url("f"), *arguments)
    with pytest.raises(IsADirectoryError):
        s3.fs.signed_url(s3.root)
    with pytest.raises(io.UnsupportedOperation, match="no signed URLs"):
        modfs.signed_url("mem://f")
    with pytest.raises(io.UnsupportedOperation, match="kms_key"):
        s3.filesystem({"properties": {"kms_key": "k"}}).signed_url(s3.url("f"), "PUT")
