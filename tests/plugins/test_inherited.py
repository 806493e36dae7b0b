"""An append or a rename keeps an object's ACL, tags and encryption, or fails before it changes anything."""

import pytest

from modfs_conformance._servers import faults
from support import MIB, noise


def append(fs, url):
    with fs.open(url, "ab") as file:
        file.write(b"more")
    return url


def rename(fs, url):
    fs.rename(url, url + "2")
    return url + "2"


CHANGES = pytest.mark.parametrize("change", [append, rename])


@CHANGES
@pytest.mark.parametrize("size", [5, 9 * MIB])
def test_s3(s3, change, size):
    given = {"ACL": "public-read", "Tagging": "team=a", "ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "k"}
    s3.client.put_object(Bucket=s3.bucket, Key="f", Body=noise(size), **given)
    grants = s3.client.get_object_acl(Bucket=s3.bucket, Key="f")["Grants"]
    new = {"Bucket": s3.bucket, "Key": change(s3.fs, s3.url("f")).rpartition("/")[2]}
    found = s3.client.get_object_acl(**new)["Grants"]
    assert sorted(each["Permission"] for each in found) == sorted(each["Permission"] for each in grants)
    assert s3.client.get_object_tagging(**new)["TagSet"] == [{"Key": "team", "Value": "a"}]
    assert s3.client.head_object(**new)["SSEKMSKeyId"] == "k"


@pytest.mark.parametrize(("change", "what"), [(append, "acl"), (append, "tagging"), (rename, "acl")])
def test_what_may_not_be_read_stops_the_change(s3, change, what):
    url = s3.seeded("f", b"data")
    s3.server.inject(faults.status(403), when=lambda request: what in request.query, times=99)
    with pytest.raises(PermissionError, match="drop_unreadable"):
        change(s3.fs, url)
    assert (s3.keys(), s3.fs.read_bytes(url)) == (["f"], b"data")
    assert s3.fs.exists(change(s3.filesystem({"drop_unreadable": True}), url))


@CHANGES
def test_gcs(gs, change):
    acl = [{"entity": "allUsers", "role": "READER"}]
    gs.server.buckets["bucket"].put("f", b"data", {"acl": acl, "kmsKeyName": "k"})
    resource = gs.server.buckets["bucket"].get(change(gs.fs, gs.url("f")).rpartition("/")[2]).resource
    assert (resource["acl"], resource["kmsKeyName"]) == (acl, "k/cryptoKeyVersions/1")


def test_a_tree_copy_never_stores_an_object_without_its_key(s3):
    s3.fs.write_bytes(s3.url("in/f"), b"secret", properties={"kms_key": "k"})
    s3.fs.copytree(s3.url("in"), s3.url("out"))
    puts = [request for request in s3.server.log if request.method == "PUT"]
    assert [request.headers["x-amz-server-side-encryption-aws-kms-key-id"] for request in puts] == ["k", "k"]


def test_stat_needs_no_right_to_decrypt(s3):
    s3.server.inject(
        faults.status(403), when=lambda request: "x-amz-checksum-mode" in request.headers, times=9
    )
    assert s3.fs.stat(s3.seeded("f", b"data")).size == 4


def test_a_small_upload_has_a_checksum_even_when_aws_requires_none(s3, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    s3.fs.write_bytes(s3.url("f"), b"data")
    assert "content-md5" in s3.server.log[0].headers


def test_an_append_keeps_a_content_type_that_is_not_ascii(minio):
    minio.fs.write_bytes(url := minio.url("f"), b"data", content_type='text/plain; name="é"')
    assert minio.fs.stat(append(minio.fs, url)).content_type == 'text/plain; name="é"'


def test_an_access_point_is_addressed_by_its_arn(s3):
    url = s3.fs.signed_url("s3://arn:aws:s3:eu-west-1:123456789012:accesspoint/point/d/f")
    assert "//point-123456789012." in url and "/d/f?" in url and "eu-west-1" in url


def test_a_large_gcs_upload_sends_its_custom_time_as_such(gs):
    gs.fs.write_bytes(gs.url("f"), bytes(9 * MIB), properties={"custom_time": "2026-09-01T10:00:00Z"})
    headers = gs.server.log[0].headers
    assert (headers["x-goog-custom-time"], headers.get("x-goog-acl")) == ("2026-09-01T10:00:00Z", None)
