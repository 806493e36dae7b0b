"""Ranges that are read without a handle."""

import random

import pytest

from modfs_conformance._servers.base import Reply
from support import KIB, MIB, is_download, noise, rest


@pytest.mark.parametrize("size", [5, 1000, 300 * KIB])
def test_the_end_of_a_file_takes_one_request(remote, size):
    url = remote.seeded("f", noise(size))
    assert remote.fs.read_bytes(url, -1000) == noise(size)[-1000:]
    assert [request.headers["range"] for request in remote.server.log] == ["bytes=-1000"]
    assert remote.fs.read_bytes(url, -4, 2) == noise(size)[-4:-2]
    assert (remote.requests, remote.fs.stats()["bytes_fetched"]) == (2, min(size, 1000))


@pytest.mark.parametrize(
    "reply",
    [
        Reply(400, {}, b""),
        Reply(416, {}, b""),
        Reply(206, {"Content-Range": "bytes 0-9/300000"}, b"0123456789"),
        Reply(206, {"Content-Range": "bytes 299990-299999/300000"}, b"short"),
    ],
)
def test_a_server_with_no_ranges_from_the_end(http, monkeypatch, reply):
    url, handle = http.seeded("f", noise(300_000)), http.server.handle
    monkeypatch.setattr(
        http.server,
        "handle",
        lambda request: reply if "=-" in request.headers.get("range", "") else handle(request),
    )
    assert http.fs.read_bytes(url, -10) == noise(300_000)[-10:]


def test_one_off_reads_of_scattered_ranges_fetch_nothing_more(gs):
    url, fs = gs.seeded("f", noise(16 * MIB)), gs.filesystem(metadata_ttl=600)
    for block in random.Random(1).sample(range(0, 256, 4), 40):
        fs.read_bytes(url, block * 64 * KIB, 64 * KIB)
        rest()
    assert (sum(map(is_download, gs.server.log)), gs.fetched) == (40, 40 * 64 * KIB)


def test_a_member_of_an_archive_is_on_its_way_once_its_header_is_read(gs):
    url, fs = gs.seeded("f", data := noise(24 * MIB)), gs.filesystem(cache_bytes=8 * MIB)
    with fs.open(url, "rb") as file:
        for number, start in enumerate(range(22 * MIB + 7, MIB, -3 * MIB)):
            file.seek(start), file.read(30), rest()
            before = fs.stats()["misses"]
            assert file.read(100_000) == data[start + 30 :][:100_000]
            assert (fs.stats()["misses"] == before) == (number >= 3)
