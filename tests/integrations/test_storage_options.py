"""The options and arguments of s3fs and gcsfs, as modfs translates them."""

import io

import botocore
import pytest

from modfs._integrations import storage_options
from modfs.plugin import WriteRequest

KEYS = {"access_key_id": "a", "secret_access_key": "b"}


@pytest.mark.parametrize(
    ("scheme", "given", "expected"),
    [
        ("s3", {"key": "a", "secret": "b", "token": "c"}, {**KEYS, "session_token": "c"}),
        ("s3", {"username": "a", "password": "b", "token": None}, KEYS),
        ("s3", {"client_kwargs": {"aws_access_key_id": "a", "aws_secret_access_key": "b"}}, KEYS),
        ("s3", {"client_kwargs": {"region_name": "r", "verify": "/ca"}}, {"region": "r", "ca_bundle": "/ca"}),
        (
            "s3",
            {"config_kwargs": {"s3": {"addressing_style": "path"}, "retries": {}}},
            {"addressing_style": "path"},
        ),
        ("s3", {"config_kwargs": {"signature_version": botocore.UNSIGNED}}, {"anonymous": True}),
        (
            "s3",
            {"anon": True, "endpoint_url": "e", "default_block_size": 1},
            {"anonymous": True, "endpoint": "e"},
        ),
        ("gs", {"token": "anon", "project": "p"}, {"anonymous": True, "project": "p"}),
        ("gs", {"token": "google_default"}, {}),
        ("gs", {"token": "/key.json"}, {"key_file": "/key.json"}),
        ("gs", {"project": "p", "requester_pays": True}, {"project": "p", "user_project": "p"}),
        ("gs", {"project": "p", "requester_pays": "q"}, {"project": "p", "user_project": "q"}),
    ],
)
def test_options(scheme, given, expected):
    assert storage_options._plugin_options(scheme, given) == expected


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"client_kwargs": {"verify": False}}, "verif"),
        ({"config_kwargs": {"signature_version": "s3"}}, "signature_version"),
        ({"config_kwargs": {"proxies": {"https": "p"}}}, "proxies"),
    ],
)
def test_options_that_are_refused(s3, given, named):
    with pytest.raises(ValueError, match=named):
        type(s3.fs.as_fsspec())(filesystem=s3.fs, **given).cat_file(s3.url("f"))
    assert s3.requests == 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"IfMatch": '"v"'}, WriteRequest(if_version="v")),
        ({"if_generation_match": 0}, WriteRequest(exclusive=True)),
        (
            {"ACL": "private", "ContentType": "a/b"},
            WriteRequest(content_type="a/b", properties={"acl": "private"}),
        ),
        ({"fixed_key_metadata": {"cache_control": "c"}}, WriteRequest(properties={"cache_control": "c"})),
        ({"kms_key_name": "k", "block_size": 5}, WriteRequest(properties={"kms_key": "k"})),
    ],
)
def test_arguments(given, expected):
    assert storage_options.write_request({}, given, exclusive=False) == expected


def test_read_only_access():
    with pytest.raises(io.UnsupportedOperation, match="read_only"):
        storage_options.write_request({"access": "read_only"}, {}, exclusive=False)
