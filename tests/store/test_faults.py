"""Reads under faults, on gs, s3 and http."""

import dataclasses
import errno
import gzip
import threading

import pytest

import modfs
from modfs._runtime import link
from modfs._store import retry
from modfs_conformance._servers import faults
from support import KIB, MIB, eventually, free_port, is_download, is_listing, noise, settle, starts_at

DATA = noise(2 * MIB)


@pytest.fixture
def impatient(tune):
    tune(first_stall_seconds=0.5, least_stall_seconds=0.5)


def offsets(store):
    return [
        int(request.headers["range"][6:].partition("-")[0])
        for request in filter(is_download, store.server.log)
    ]


@pytest.mark.parametrize("is_pin_ignored", [False, True])
def test_an_overwrite_in_the_middle_of_a_read(remote, is_pin_ignored):
    def unpinned(request, handle):
        request.headers.pop("if-match", None)
        return handle(dataclasses.replace(request, target=request.target.partition("&ifGen")[0]))

    url, fs = remote.seeded("f", b"A" * MIB), remote.filesystem(metadata_ttl=600)
    remote.server.inject(unpinned, times=99 * is_pin_ignored)
    with fs.open(url, "rb") as file:
        assert file.read(1) == b"A"
        remote.put("f", b"B" * MIB)
        file.seek(5 * 64 * KIB)
        with pytest.raises(modfs.FileChangedError, match=url):
            file.read(1)
    assert fs.read_bytes(url) == b"B" * MIB


def test_a_delete_in_the_middle_of_a_read(cloud):
    with cloud.fs.open(url := cloud.seeded("f", DATA), "rb") as file:
        file.read(1)
        cloud.fs.remove(url)
        with pytest.raises(modfs.FileChangedError):
            file.read()


def test_an_object_that_grows_after_it_was_seen(remote):
    url = remote.seeded("d/a", b"abc")
    assert remote.fs.stat(url).size == 3
    if remote.scheme != "http":
        assert [info.size for info in remote.fs.scandir(remote.url("d"))] == [3]
    remote.put("d/a", b"x" * 30)
    with remote.fs.open(url, "rb") as file:
        assert file.read() == b"x" * 30


@pytest.mark.parametrize("is_first", [True, False])
def test_a_body_cut_three_times_resumes_at_its_offset(remote, pauses, is_first):
    url, fs = remote.seeded("f", DATA), remote.filesystem(metadata_ttl=600)
    if not is_first:
        fs.stat(url)
        remote.server.log.clear()
    remote.server.inject(faults.cut, times=3)
    assert fs.read_bytes(url, 0, MIB) == DATA[:MIB]
    assert offsets(remote) == [0, 512 * KIB, 768 * KIB, 896 * KIB]
    assert remote.fetched == MIB


def test_an_overwrite_before_the_resumption(remote, pauses):
    url = remote.seeded("f", b"A" * 1000)
    remote.server.inject(
        lambda request, handle: (faults.cut(request, handle), remote.put("f", b"B" * 1000))[0]
    )
    assert remote.fs.read_bytes(url) == b"B" * 1000


def test_busy_statuses_in_a_row(remote, pauses):
    url = remote.seeded("f", b"data")
    remote.server.inject(
        faults.status(503), faults.status(429, Retry_After="7"), faults.status(500), faults.reset
    )
    assert remote.fs.read_bytes(url) == b"data"
    assert (remote.requests, remote.fs.stats()["retries"], pauses[1]) == (5, 4, 7)
    assert 0.025 <= pauses[0] <= 0.05 < pauses[2] <= 0.2 <= pauses[3] <= 0.4


def test_a_stall_is_sent_again_on_a_new_connection(remote, impatient):
    url = remote.seeded("f", DATA)
    remote.server.inject(faults.stall(remote.server.stopping))
    assert remote.filesystem(timeout=600).read_bytes(url, 0, MIB) == DATA[:MIB]
    assert offsets(remote)[:2] == [0, 512 * KIB]
    assert remote.server.log[0].connection != remote.server.log[1].connection


def test_a_slow_steady_link_outlasts_the_timeout_with_no_duplicate(http):
    url = http.seeded("f", DATA[:3000])
    http.server.inject(faults.drip(100, 0.07, http.server.stopping))
    assert http.filesystem(timeout=1).read_bytes(url) == DATA[:3000]
    assert http.requests == 1


def test_no_progress_at_all_times_out(http):
    url = http.seeded("f", b"x")
    http.server.inject(faults.stall(http.server.stopping), times=99)
    with pytest.raises(TimeoutError, match="no progress"):
        http.filesystem(timeout=0.1).read_bytes(url)


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        (faults.status(401), PermissionError, "401"),
        (faults.status(403), PermissionError, "403"),
        (faults.status(429), OSError, "429"),
        (faults.status(500), OSError, "500"),
        (faults.reset, ConnectionResetError, "closed the connection"),
    ],
    ids=["401", "403", "429", "500", "reset"],
)
def test_a_failure_is_never_absence_and_is_not_cached(remote, pauses, fault, kind, text):
    url, fs = remote.seeded("f", b"data"), remote.fs
    remote.server.inject(fault, times=999)

    def read_many(url):
        return list(fs.read_many([url]))

    for call in (fs.read_bytes, fs.exists, fs.isfile, fs.isdir, read_many):
        remote.server.log.clear()
        with pytest.raises(OSError, match=text) as caught:
            call(url)
        assert (type(caught.value), caught.value.filename) == (kind, url)
        asks_again_without_checksums = (
            remote.scheme == "s3" and kind is PermissionError and "read" not in call.__name__
        )
        # Until the credentials have worked once, a GET finds out why a HEAD was refused.
        asks_why = asks_again_without_checksums
        lists_first = call == fs.isdir and kind is PermissionError and remote.scheme != "http"
        assert remote.requests == 1 + len(pauses) + asks_again_without_checksums + asks_why + lists_first
        assert sum(pauses) == pytest.approx(0 if kind is PermissionError else 30, abs=5)
        pauses.clear()
    remote.server.heal()
    assert fs.read_bytes(url) == b"data"


def test_a_closed_port(pauses):
    with pytest.raises(ConnectionRefusedError, match="cannot connect"):
        modfs.read_bytes(f"http://127.0.0.1:{free_port()}/f")


def test_retries_end_at_the_deadline(http, pauses, monkeypatch):
    monkeypatch.setattr(retry, "clock", lambda: sum(pauses))
    http.server.inject(faults.status(503, Retry_After="4"), times=99)
    with pytest.raises(OSError, match="503"):
        http.filesystem(timeout=10).read_bytes(http.url("f"))
    assert pauses == [4, 4]


def test_a_failed_prefetch_troubles_nobody_who_did_not_need_it(remote):
    url, fs = remote.seeded("f", DATA), remote.fs
    remote.server.inject(faults.status(403), when=lambda request: not starts_at(0)(request), times=99)
    with fs.open(url, "rb") as file:
        assert b"".join(file.read(4 * KIB) for _ in range(64)) == DATA[: 256 * KIB]
        settle(fs)
        assert remote.requests > 1
        remote.server.heal()
        assert file.read() == DATA[256 * KIB :]


def test_a_readers_own_miss_does_not_queue_behind_prefetch(http, monkeypatch):
    monkeypatch.setattr(link.Link, "in_flight_bytes", lambda self: MIB)
    url, other, gate = http.seeded("f", noise(16 * MIB)), http.seeded("other", DATA), threading.Event()
    http.fs.stat(other)
    with http.fs.open(url, "rb") as file:
        http.server.inject(faults.stall(gate), when=lambda request: request.path == "/f", times=99)
        assert sum(len(file.read(4 * KIB)) for _ in range(64)) == 256 * KIB
        eventually(lambda: http.requests >= 4)
        assert http.fs.read_bytes(other, MIB, 10) == DATA[MIB : MIB + 10]
        assert http.requests <= 6  # a MiB of guesses, while the rest wait their turn
        gate.set()


@pytest.mark.parametrize("header", ["bytes 1-4/4", "bytes 0-9/4", "bytes 0-1/4", "nonsense", None])
def test_a_wrong_content_range(remote, header):
    url = remote.seeded("f", b"data")
    remote.server.inject(faults.with_headers(content_range=header))
    with pytest.raises(OSError, match="Content-Range") as caught:
        remote.fs.read_bytes(url)
    assert (caught.value.errno, remote.requests) == (errno.EPROTO, 1)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"items": [{"na',
        b"[]",
        b'{"items": [{}]}',
        b"<html/>",
        b"<ListBucketResult><Contents/></ListBucketResult>",
    ],
)
@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_broken_listing_is_never_a_short_one(request, scheme, body):
    store = request.getfixturevalue(scheme)
    store.server.inject(faults.status(200, body))
    with pytest.raises(OSError, match="the server sent"):
        store.fs.listdir(store.root)


def test_a_page_token_that_repeats(gs, s3):
    more = b"<IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"
    xml = b"<ListBucketResult>%b</ListBucketResult>" % more
    for store, body in ((gs, b'{"nextPageToken": "t"}'), (s3, xml)):
        store.server.inject(faults.status(200, body), times=99)
        with pytest.raises(OSError, match="repeated a page token"):
            store.fs.listdir(store.root)
        assert store.requests == 2


def test_pages_may_be_empty_and_may_fail(gs, pauses):
    gs.server.page_size = 2
    names = [gs.seeded(f"d/{index}", b"") and str(index) for index in range(5)]
    gs.server.inject(faults.status(200, b'{"nextPageToken": "YQ=="}'), when=is_listing)
    assert gs.fs.isdir(gs.url("d"))
    gs.server.inject(faults.cut, faults.status(503), when=lambda request: "pageToken" in request.query)
    assert gs.fs.listdir(gs.url("d")) == names
    for call in (gs.fs.listdir, lambda url: gs.fs.glob(url + "/**"), lambda url: list(gs.fs.walk(url))):
        gs.server.inject(faults.status(403), when=lambda request: "pageToken" in request.query)
        with pytest.raises(PermissionError):
            call(gs.url("d"))
    assert not any(map(is_download, gs.server.log))


def test_a_compressed_reader_recovers_from_a_failed_seek(gs):
    url, fs = gs.seeded("f.gz", gzip.compress(DATA)), gs.filesystem(prefetch=False)
    with fs.open(url, "rb", compression="infer") as file:
        gs.server.inject(faults.status(403))
        with pytest.raises(PermissionError):
            file.seek(0, 2)
        assert file.read_at(0, 16) + file.read_at(MIB, 16) == DATA[:16] + DATA[MIB : MIB + 16]
