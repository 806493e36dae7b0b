"""read_many and copytree: many requests at once."""

import dataclasses
import os
import threading

import pytest

import modfs
from conftest import one_of
from modfs_conformance._servers import faults
from support import KIB, MIB, eventually, is_commit, is_download, noise, race, run_python

store = one_of("store", "gs", "gs_tls", "minio")
FILES = 8


def connect(store, count=FILES, fs=None):
    """Leaves so many connections idle."""
    fs, barrier = fs or store.fs, threading.Barrier(count, timeout=30)
    urls = [store.seeded(f"idle{index}", b"x") for index in range(count)]
    store.server.inject(lambda request, handle: (barrier.wait(), handle(request))[1], times=count)
    assert race(count, lambda index: fs.read_bytes(urls[index])) == [b"x"] * count
    store.server.log.clear()


def seed(store, sizes=range(1000, 1000 + FILES)):
    contents = [noise(size) for size in sizes]
    return [store.seeded(f"f{index}", data) for index, data in enumerate(contents)], contents


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "src").mkdir()
    for index in range(FILES):
        (tmp_path / f"src/{index}").write_bytes(noise(index * 15_000))
    return tmp_path / "src"


def assert_copied(store, folder):
    other = store.filesystem()
    assert sorted(other.listdir(store.url("out"))) == sorted(os.listdir(folder))
    for path in folder.iterdir():
        assert other.read_bytes(store.url(f"out/{path.name}")) == path.read_bytes()


def all_at_once(store, when):
    barrier = threading.Barrier(FILES, timeout=30)
    store.server.inject(lambda request, handle: (barrier.wait(), handle(request))[1], times=FILES, when=when)


def test_reads_overlap_and_are_cached(store):
    (urls, contents), fs = seed(store, range(100, 120_000, 15_000)), store.filesystem(metadata_ttl=600)
    connect(store, fs=fs)
    before = fs.stats()
    all_at_once(store, is_download)
    assert list(fs.read_many(urls)) == contents
    gained = [fs.stats()[name] - before[name] for name in ("requests", "bytes_fetched", "bytes_read")]
    assert gained == [FILES, *[sum(map(len, contents))] * 2]
    assert list(fs.read_many(urls)) == contents
    assert store.requests == FILES


def test_writes_overlap_and_show_at_once(store, folder):
    fs, seen = store.filesystem(metadata_ttl=600), []
    assert fs.read_bytes(store.seeded("out/1", b"old")) == b"old"
    connect(store, fs=fs)
    all_at_once(store, is_commit)
    fs.copytree(folder, store.url("out"), progress=seen.append)
    assert sorted(info.url for info in seen) == sorted(map(str, folder.iterdir()))
    assert fs.read_bytes(store.url("out/1")) == noise(15_000)
    assert_copied(store, folder)


@pytest.mark.parametrize("cache_bytes", [None, 0])
def test_files_of_every_size_and_scheme_keep_their_order(store, mem, cache_bytes):
    urls, contents = seed(store, [5, 0, 128 * KIB, 128 * KIB + 1, MIB, 3 * MIB + 7, 9])
    modfs.write_bytes(mem.url("f"), b"in memory")
    connect(store, fs=(fs := store.filesystem(cache_bytes=cache_bytes)))
    assert list(fs.read_many([mem.url("f"), *urls, mem.url("f")])) == [b"in memory", *contents, b"in memory"]
    assert store.fetched - sum(map(len, contents)) < 4096  # the refusals of a range in the empty file


FAULTS = {
    "reset": faults.reset,
    "lost reply": faults.lose_reply,
    "cut": faults.cut,
    "busy": faults.status(503),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_request_is_repeated(store, folder, pauses, fault):
    urls, contents = seed(store)
    connect(store)
    store.server.inject(FAULTS[fault], times=3)
    assert list(store.fs.read_many(urls)) == contents
    assert (store.requests, store.fs.stats()["retries"]) == (FILES + 3, 3)
    store.server.inject(FAULTS[fault], times=3, when=is_commit)
    store.fs.copytree(folder, store.url("out"))
    assert store.server.heal() == 0
    assert_copied(store, folder)


@pytest.mark.parametrize("overwrite", [True, False])
def test_only_a_plain_commit_is_repeated_when_its_reply_is_lost(store, folder, pauses, overwrite):
    connect(store)
    store.server.inject(faults.lose_reply, times=3, when=is_commit)
    store.fs.copytree(folder, store.url("out"), overwrite=overwrite)
    assert sum(map(is_commit, store.server.log)) == FILES + (3 if overwrite else 0)
    assert_copied(store, folder)


def test_no_overwrite_spares_what_is_there(store, folder):
    url = store.seeded("out/2", b"kept")
    connect(store)
    with pytest.raises(modfs.TreeError) as caught:
        store.fs.copytree(folder, store.url("out"), overwrite=False)
    assert [type(error) for error in caught.value.failures.values()] == [FileExistsError]
    assert store.fs.read_bytes(url) == b"kept"


def test_a_write_that_lands_after_an_interruption_still_shows(gs, folder):
    url, fs, go_on = gs.seeded("out/1", b"old"), gs.filesystem(metadata_ttl=600), threading.Event()
    connect(gs, fs=fs)
    arrived = threading.Event()
    late = lambda request, handle: (arrived.set(), go_on.wait(30), handle(request))[2]  # noqa: E731
    gs.server.inject(late, when=lambda request: b'out/1"' in request.body[:300])
    with pytest.raises(ZeroDivisionError):
        fs.copytree(folder, gs.url("out"), progress=lambda info: arrived.wait(30) / 0)
    assert fs.read_bytes(url) == b"old"
    go_on.set()
    eventually(lambda: fs.read_bytes(url) == noise(15_000))


def test_errors_that_are_kept_hold_no_descriptors(gs):
    code = """
        import modfs, os, sys
        errors, counts = [], []
        for _ in range(50):
            try:
                list(modfs.read_many([sys.argv[1] + "/no"]))
            except FileNotFoundError as error:
                errors.append(error)
            counts.append(len(os.listdir("/dev/fd")))
        print(len(errors), counts[-1] - counts[0])
    """
    assert run_python(code, gs.root, env=gs.environment).split() == ["50", "0"]


def test_no_more_tls_connections_are_made_than_there_are_files(gs_tls):
    urls, contents = seed(gs_tls, range(1000, 1012))
    barrier = threading.Barrier(12, timeout=30)
    gs_tls.server.inject(lambda request, handle: (barrier.wait(), handle(request))[1], times=12)
    assert list(gs_tls.fs.read_many(urls)) == contents
    assert len(gs_tls.server._server.connections) <= 14


def test_retry_after_is_heeded(gs, pauses):
    urls, contents = seed(gs)
    connect(gs)
    gs.server.inject(faults.status(429, Retry_After="7"))
    assert (list(gs.fs.read_many(urls)), pauses) == (contents, [7])


def test_a_stalled_reply_holds_up_no_others(gs, pauses):
    (urls, contents), others_are_done = seed(gs, range(1000, 1050)), threading.Event()
    gs.server.inject(faults.stall(others_are_done), when=lambda request: request.path.endswith("/f0"))
    threading.Thread(target=lambda: eventually(lambda: gs.requests == 50) and others_are_done.set()).start()
    assert list(gs.fs.read_many(urls)) == contents
    assert [request.path.rpartition("/")[2] for request in gs.server.log[50:]] == ["f0"]


def test_errors_come_in_their_turn_and_are_exact(store):
    urls, contents = seed(store)
    store.put("d/inside", b"")
    for bad, error in [
        (store.url("no"), FileNotFoundError),
        (store.url("d"), IsADirectoryError),
        (store.url("d/"), IsADirectoryError),
        ("gs:/collapsed", ValueError),
    ]:
        store.fs.invalidate()
        results = store.fs.read_many([*urls[:3], bad, *urls[3:]])
        assert [next(results) for _ in range(3)] == contents[:3]
        with pytest.raises(error):
            next(results)


def test_a_refused_write_is_one_failure_of_the_tree(store, folder):
    connect(store)
    is_third = lambda r: is_commit(r) and (r.path.endswith("/3") or b'out/3"' in r.body[:300])  # noqa: E731
    store.server.inject(faults.status(403), when=is_third, times=99)
    with pytest.raises(modfs.TreeError) as caught:
        store.fs.copytree(folder, store.url("out"))
    assert {url: type(error) for url, error in caught.value.failures.items()} == {
        f"{folder}/3": PermissionError
    }
    assert len(store.fs.listdir(store.url("out"))) == FILES - 1


def test_an_own_write_is_not_hidden_by_a_reply_that_was_on_its_way(gs):
    (urls, contents), fs = seed(gs), gs.filesystem(metadata_ttl=600)
    connect(gs, fs=fs)
    answered, written = threading.Event(), threading.Event()

    def late(request, handle):
        reply = handle(request)
        answered.set()
        written.wait(30)
        return reply

    gs.server.inject(late, when=lambda request: request.path.endswith("/f1"))
    results = fs.read_many(urls)
    assert next(results) == contents[0]
    assert answered.wait(30)
    fs.write_bytes(urls[1], b"new")
    written.set()
    assert list(results) == contents[1:]
    assert fs.read_bytes(urls[1]) == b"new"


def test_an_endless_iterator_is_read_only_so_far_and_can_be_dropped(gs):
    urls, taken = seed(gs)[0], []
    endless = (taken.append(index) or urls[index % FILES] for index in range(10**9))
    results = gs.filesystem(metadata_ttl=0).read_many(endless)
    assert [len(next(results)) for _ in range(20)] == [1000 + index % FILES for index in range(20)]
    results.close()
    assert len(taken) <= 20 + 256


def test_a_forked_child_and_its_parent_both_go_on(gs):
    seed(gs, range(1000, 1300))
    code = """
        import modfs, os, sys
        results = modfs.read_many(f"{sys.argv[1]}/f{index}" for index in range(300))
        first = [len(next(results)) for _ in range(100)]
        child = os.fork()
        is_whole = first + [len(data) for data in results] == list(range(1000, 1300))
        if not child:
            os._exit(not is_whole)
        print(is_whole, os.waitpid(child, 0)[1])
    """
    assert run_python(code, gs.root, env=gs.environment).split() == ["True", "0"]


def test_a_server_that_keeps_no_connection(gs_tls):
    urls, contents = seed(gs_tls, range(1000, 1030))

    def hang_up(request, handle):
        reply = handle(request)
        return dataclasses.replace(
            reply, headers={**reply.headers, "Connection": "close"}, pieces=[reply.body]
        )

    gs_tls.server.inject(hang_up, times=999)
    assert list(gs_tls.fs.read_many(urls)) == contents


def test_a_server_that_cannot_be_trusted_is_the_error(gs_tls, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(OSError, match="cannot trust"):
        list(gs_tls.fs.read_many(seed(gs_tls)[0]))
