"""Our GCS server against Google's client, and our plugins against servers that others wrote."""

import gzip
import os
import shutil
import sys

import pytest
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage import transfer_manager

import modfs
from modfs_conformance import Target, _runner
from support import KIB, MIB, Store, noise, run_server


@pytest.fixture
def bucket(gs, monkeypatch):
    monkeypatch.setenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    client = storage.Client("p", AnonymousCredentials(), client_options={"api_endpoint": gs.server.url})
    return client.bucket("bucket")


def test_googles_client_uploads_and_downloads(bucket, tmp_path):
    bucket.blob("a/b #?").upload_from_string(b"0123456789", "a/b", checksum="crc32c")
    assert bucket.blob("a/b #?").download_as_bytes(start=2, end=4) == b"234"
    assert (bucket.get_blob("a/b #?").content_type, bucket.get_blob("no")) == ("a/b", None)
    with bucket.blob("resumable").open("wb", chunk_size=256 * KIB) as file:
        file.write(noise(MIB + 1))
    assert bucket.blob("resumable").download_as_bytes(checksum="crc32c") == noise(MIB + 1)
    (tmp_path / "f").write_bytes(noise(11 * MIB))
    transfer_manager.upload_chunks_concurrently(
        str(tmp_path / "f"), bucket.blob("parts"), chunk_size=5 * MIB, worker_type="thread", checksum="md5"
    )
    assert bucket.blob("parts").download_as_bytes() == noise(11 * MIB)
    with pytest.raises(exceptions.RequestRangeNotSatisfiable):
        bucket.blob("a/b #?").download_as_bytes(start=10)


def test_googles_client_meets_every_precondition(bucket):
    (blob := bucket.blob("f")).upload_from_string(b"one", if_generation_match=0)
    stale = {"if_generation_match": blob.generation}
    bucket.blob("f").upload_from_string(b"two", **stale)
    for attempt in (
        lambda: bucket.blob("f").upload_from_string(b"x", if_generation_match=0),
        lambda: bucket.blob("f").upload_from_string(bytes(9 * MIB), **stale),
        lambda: bucket.blob("f").download_as_bytes(**stale),
        lambda: bucket.blob("f").delete(**stale),
        lambda: bucket.blob("f").compose([bucket.blob("f")], **stale),
        lambda: bucket.blob("g").rewrite(bucket.blob("f"), if_source_generation_match=blob.generation),
        lambda: bucket.move_blob(bucket.blob("f"), "g", if_source_generation_match=blob.generation),
    ):
        with pytest.raises(exceptions.PreconditionFailed):
            attempt()
    with pytest.raises(exceptions.NotFound):
        bucket.blob("f", generation=blob.generation).download_as_bytes()
    (wrong := bucket.blob("f")).crc32c = "AAAAAA=="
    with pytest.raises(exceptions.BadRequest):
        wrong.upload_from_string(b"x", checksum=None)
    assert bucket.blob("f").download_as_bytes() == b"two"


def test_googles_client_lists_joins_and_deletes(gs, bucket):
    gs.server.page_size = 2
    for name in ("d/a", "d/b", "d/s/x", "d/t/x", "d/z", "e"):
        gs.put(name, name.encode())
    listing = bucket.list_blobs(prefix="d/", delimiter="/")
    assert ([blob.name for blob in listing], listing.prefixes, listing.page_number) == (
        ["d/a", "d/b", "d/z"],
        {"d/s/", "d/t/"},
        3,
    )
    bucket.blob("joined").compose([bucket.blob("d/a"), bucket.blob("e")])
    assert bucket.move_blob(bucket.blob("joined"), "moved").download_as_bytes() == b"d/ae"
    with bucket.client.batch():
        bucket.delete_blobs(["d/a", "d/b", "d/s/x", "d/t/x"])
    assert gs.keys() == ["d/z", "e", "moved"]
    gs.put("packed", gzip.compress(b"text"), "gzip")
    assert bucket.blob("packed").download_as_bytes() == b"text"


def test_gcp_storage_emulator(tmp_path, monkeypatch):
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "-H",
        "127.0.0.1",
        "-M",
        "-q",
        "--default-bucket",
        "b",
    ]
    monkeypatch.chdir(tmp_path)
    with run_server(lambda port: [*command, "--port", port]) as port:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        modfs.write_bytes("gs://b/d/small #1", b"small", content_type="a/b", metadata={"k": "v"})
        modfs.write_bytes("gs://b/d/large", noise(9 * MIB))
        with modfs.open("gs://b/d/small #1", "ab") as file:
            file.write(b"er")
        modfs.copy("gs://b/d/small #1", "gs://b/d/s/copy")
        modfs.rename("gs://b/d/s/copy", "gs://b/d/s/moved")
        assert modfs.listdir("gs://b/d") == ["large", "s", "small #1"]
        assert modfs.read_bytes("gs://b/d/s/moved") == b"smaller"
        assert modfs.read_bytes("gs://b/d/large", 5 * MIB, 9) == noise(9 * MIB)[5 * MIB :][:9]
        assert modfs.read_bytes("gs://b/d/large") == noise(9 * MIB)
        assert modfs.stat("gs://b/d/small #1").content_type == "a/b"
        modfs.rmtree("gs://b/d")
        assert modfs.listdir("gs://b") == []


NGINX = """
daemon off; master_process off; pid {0}/pid; error_log {0}/errors; events {{}}
http {{
    access_log off; client_body_temp_path {0}/t; proxy_temp_path {0}/t; fastcgi_temp_path {0}/t;
    uwsgi_temp_path {0}/t; scgi_temp_path {0}/t;
    server {{
        listen 127.0.0.1:{1}; root {0}/www;
        location /whole/ {{ alias {0}/www/; max_ranges 0; }}
        location /packed/ {{ alias {0}/www/; gzip_static always; }}
        location = /moved {{ return 302 /f; }}
    }}
}}
"""


@pytest.fixture
def nginx(tmp_path):
    if not (program := shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")):
        pytest.skip("nginx is not installed")
    (tmp_path / "www").mkdir()

    def command(port):
        (tmp_path / "conf").write_text(NGINX.format(tmp_path, port))
        return [program, "-c", tmp_path / "conf", "-e", tmp_path / "errors"]

    with run_server(command) as port, Store(f"http://127.0.0.1:{port}", None, {}) as store:
        yield store


def test_nginx(nginx, tmp_path):
    (tmp_path / "www/f").write_bytes(data := noise(3 * MIB))
    (tmp_path / "www/text.gz").write_bytes(gzip.compress(b"text"))
    for name in ("f", "whole/f", "moved"):
        assert modfs.read_bytes(nginx.url(name), -2 * MIB) == data[MIB:]
    assert modfs.read_text(nginx.url("packed/text")) == "text"


def test_the_suite_on_nginx(nginx, tmp_path):
    results = _runner.run_all(Target(nginx.root, seed_url=str(tmp_path / "www")))
    assert [result for result in results if result.outcome == "failed"] == []
    assert os.listdir(tmp_path / "www") == []
