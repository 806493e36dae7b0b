"""A call sees every change that was complete when it began, unless the user has set metadata_ttl."""

import asyncio
import json
import threading

import pytest

import modfs
from modfs._store.store import Store
from modfs.plugin import Download, Info, Ops, Plugin, Traits
from modfs_conformance._servers import faults
from modfs_conformance._servers.base import Reply
from support import (
    KIB,
    MIB,
    eventually,
    finish,
    is_download,
    is_listing,
    noise,
    race,
    rest,
    run_python,
    start_python,
)


def through_a_handle(fs, url):
    with fs.open(url, "rb") as file:
        return file.read()


def through_fsspec(fs, url):
    with fs.as_fsspec().open(url) as file:
        return file.read()


DOORS = {
    "read_bytes": lambda fs, url: fs.read_bytes(url),
    "open": through_a_handle,
    "read_text": lambda fs, url: fs.read_text(url, "latin-1", newline="").encode("latin-1"),
    "read_ranges": lambda fs, url: fs.read_ranges(url, [(0, None)])[0],
    "read_many": lambda fs, url: next(fs.read_many([url])),
    "from the end": lambda fs, url: fs.read_bytes(url, -MIB),
    "Path": lambda fs, url: modfs.Path(url, filesystem=fs).read_bytes(),
    "aio": lambda fs, url: asyncio.run(fs.aio.read_bytes(url)),
    "cat_file": lambda fs, url: fs.as_fsspec().cat_file(url),
    "fsspec's open": through_fsspec,
}


@pytest.mark.parametrize("tier", ["RAM", "disk"])
@pytest.mark.parametrize("door", DOORS)
def test_each_read_asks_once_and_sees_a_change(remote, tmp_path, door, tier):
    url, read = remote.seeded("f", noise(100 * KIB)), DOORS[door]
    fs = remote.fs if tier == "RAM" else remote.filesystem(cache_bytes=0, disk_cache=tmp_path)
    assert (read(fs, url), remote.requests) == (noise(100 * KIB), 1)
    remote.server.log.clear()
    assert (read(fs, url), remote.requests) == (noise(100 * KIB), 1)
    assert remote.fetched == (remote.scheme == "http")  # many web servers refuse HEAD, so it asks for a byte
    remote.put("f", noise(100 * KIB, seed=1))
    assert read(fs, url) == noise(100 * KIB, seed=1)


def test_a_large_cached_file_costs_one_request_and_no_body(cloud):
    url = cloud.seeded("f", noise(3 * MIB))
    cloud.fs.read_bytes(url)
    cloud.server.log.clear()
    assert (cloud.fs.read_bytes(url), cloud.requests, cloud.fetched) == (noise(3 * MIB), 1, 0)


def test_stat_and_exists_see_a_change_and_a_delete(gs):
    url, fs = gs.seeded("f", b"old"), gs.fs
    assert (fs.stat(url).size, fs.isfile(url), fs.read_bytes(url)) == (3, True, b"old")
    gs.put("f", b"longer")
    assert fs.stat(url).size == 6
    del gs.server.buckets["bucket"].blobs["f"]
    gs.server.buckets["bucket"].names.remove("f")
    assert (fs.exists(url), fs.isfile(url)) == (False, False)
    with pytest.raises(FileNotFoundError):
        fs.open(url)


@pytest.mark.parametrize("call", ["stat", "read_bytes"])
def test_those_who_arrive_during_a_check_share_the_next_one(gs, monkeypatch, call):
    url, fs, answered, go_on = gs.seeded("f", b"old"), gs.fs, threading.Event(), threading.Event()
    fs.read_bytes(url)
    arrived, check = [], Store.check
    monkeypatch.setattr(Store, "check", lambda *args: (arrived.append(1), check(*args))[1])
    gs.server.inject(lambda request, handle: (handle(request), answered.set(), go_on.wait(30))[0])
    gs.server.log.clear()

    def work(index):
        if index == 9:
            eventually(lambda: len(arrived) == 9)
            return go_on.set()
        if index:
            answered.wait(30)
            written.wait()
        found = getattr(fs, call)(url)
        return found.size if call == "stat" else len(found)

    written = threading.Barrier(8, lambda: gs.put("f", b"longer"), timeout=30)
    assert race(10, work)[1:9] == [6] * 8
    assert sum(not is_download(request) for request in gs.server.log) == 2


def test_a_caller_who_may_download_but_not_stat_can_read_twice(cloud):
    url = cloud.seeded("f", b"data")
    cloud.server.inject(faults.status(403), when=lambda request: not is_download(request), times=99)
    assert [cloud.fs.read_bytes(url), cloud.fs.read_bytes(url)] == [b"data"] * 2


RACER = """
    import fcntl, json, os, random, sys
    import modfs

    options, folder, seed, disk_cache = sys.argv[1:]
    fs, chance = modfs.FileSystem(options=json.loads(options), disk_cache=disk_cache), random.Random(seed)
    adapter, reads = fs.as_fsspec(), 0

    def ledger(name):
        # A file's changes are numbered. The ledger has a D for each delete and a W for each write, in lower
        # case until the change is complete.
        with open(f"{folder}/{name}") as file:
            return file.read()

    def change(name, url, kind):
        with open(f"{folder}/{name}", "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            history = file.read()
            if kind == "D" and history[-1] == "D":
                return
            os.pwrite(file.fileno(), kind.lower().encode(), number := len(history))
            size = chance.choice([1, 2000, 40_000])
            if kind == "D":
                fs.remove(url)
            else:
                fs.write_bytes(url, b"%08d" % number * size, content_type=f"n/{number}")
            os.pwrite(file.fileno(), kind.encode(), number)

    def by_handle(opener):
        with opener as file:
            return file.read()

    READS = [
        fs.read_bytes,
        adapter.cat_file,
        lambda url: fs.read_bytes(url, -8),
        lambda url: by_handle(fs.open(url, "rb")),
        lambda url: by_handle(adapter.open(url)),
        lambda url: b"%08d" % int(fs.stat(url).content_type[2:]),
    ]
    for _ in range(300):
        url, roll = "gs://bucket/" + (name := chance.choice("abc")), chance.random()
        if roll < 0.25:
            change(name, url, "W" if roll < 0.2 else "D")
        elif roll < 0.3:
            adapter.ls("gs://bucket")
        else:
            least = len(ledger(name).rstrip("wd")) - 1
            try:
                data = chance.choice(READS)(url)
            except modfs.FileChangedError:
                assert len(ledger(name)) - 1 > least, "a change was reported, and there was none"
            except FileNotFoundError:
                assert "D" in ledger(name)[least:].upper(), "a file that was there all along is missing"
            else:
                assert data == data[:8] * (len(data) // 8), "two versions are mixed"
                assert int(data[:8]) >= least, f"read write {int(data[:8])} after write {least} was complete"
                reads += 1
    print(reads)
"""


def start_racers(gs, folder, **environment):
    for name in "abc":
        (folder / name).write_text("D")
    caches = ["", "", folder / "cache", folder / "cache"]
    options = json.dumps({"gs": gs.options})
    return [
        start_python(RACER, options, folder, seed, cache, env=environment)
        for seed, cache in enumerate(caches)
    ]


def test_processes_that_write_delete_and_read_never_see_the_past(gs, tmp_path):
    assert min(int(finish(racer)[0]) for racer in start_racers(gs, tmp_path)) > 50


def test_that_race_catches_a_cache_that_trusts(gs, tmp_path):
    errors = [racer.communicate()[1] for racer in start_racers(gs, tmp_path, MODFS_METADATA_TTL="5")]
    assert any("was complete" in text for text in errors)


# With metadata_ttl


def test_a_prefix_is_trusted_for_its_ttl_and_the_rest_stays_fresh(gs, now):
    fs = modfs.FileSystem(options={"gs": gs.options, gs.url("set"): {"metadata_ttl": 60}})
    urls = [gs.url("set/a"), gs.url("settings")]
    for body in (b"first", b"second"):
        gs.put("set/a", body), gs.put("settings", body)
        seen = list(map(fs.read_bytes, urls))
    assert seen == [b"first", b"second"]
    now[0] += 60
    assert fs.read_bytes(urls[0]) == b"second"
    gs.put("set/a", b"third")
    fs.invalidate(urls[0])
    assert fs.read_bytes(urls[0]) == b"third"


def test_a_copy_out_of_a_trusted_prefix_stays_on_the_server(gs):
    fs = modfs.FileSystem(options={"gs": gs.options, gs.url("set"): {"metadata_ttl": 60}})
    fs.copy(gs.seeded("set/a", b"data"), gs.url("b"))
    assert (gs.fetched, fs.read_bytes(gs.url("b"))) == (0, b"data")


@pytest.mark.parametrize("value", [-1, "soon"])
def test_a_wrong_ttl_for_a_prefix(value):
    with pytest.raises(ValueError, match="metadata_ttl must be a number of seconds"):
        modfs.FileSystem(options={"s3://bucket": {"metadata_ttl": value}})


def test_a_listing_is_a_check_and_its_news_replace_what_was_trusted(cloud, now):
    fs, urls = cloud.filesystem(metadata_ttl=60), [cloud.seeded(f"d/{name}", b"old") for name in "abc"]
    list(fs.read_many(urls))
    now[0] += 50
    cloud.put("d/b", b"longer")
    run_python("import modfs, sys; modfs.remove(sys.argv[1])", urls[2], env=cloud.environment)
    assert fs.listdir(cloud.url("d")) == ["a", "b"]
    assert not fs.exists(urls[2])
    now[0] += 50
    cloud.server.log.clear()
    assert (fs.read_bytes(urls[0]), cloud.requests) == (b"old", 0)
    assert (fs.read_bytes(urls[1]), cloud.requests) == (b"longer", 1)


def test_a_slow_listing_does_not_undo_a_write_that_overtook_it(gs):
    url, fs = gs.seeded("d/f", b"old"), gs.filesystem(metadata_ttl=60)
    gs.server.inject(
        lambda request, handle: (handle(request), fs.write_bytes(url, b"longer"))[0], when=is_listing
    )
    assert [info.size for info in fs.scandir(gs.url("d"))] == [3]
    assert fs.stat(url).size == 6


def test_a_handle_opened_on_a_listings_word_still_has_its_headers(s3, tmp_path):
    s3.client.put_object(Bucket=s3.bucket, Key="d/f", Body=b"data", ContentType="text/csv")
    s3.filesystem(disk_cache=tmp_path).read_bytes(s3.url("d/f"))
    fs = s3.filesystem(disk_cache=tmp_path, metadata_ttl=60)
    fs.listdir(s3.url("d"))
    with fs.open(s3.url("d/f"), "rb") as file:
        assert (file.read(), file.info.content_type) == (b"data", "text/csv")


@pytest.mark.parametrize("tier", ["RAM", "disk"])
def test_a_warm_epoch_in_forked_workers_makes_no_request(cloud, tmp_path, tier):
    for number in range(12):
        cloud.put(f"d/{number}.bin", noise(20 * KIB, number))
    code = """
        import multiprocessing, sys, time
        import modfs

        def read(url):
            before = modfs.stats()["requests"]
            with modfs.open(url, "rb") as file:
                assert len(file.read()) == len(modfs.read_bytes(url)) == 20 << 10
            return modfs.stats()["requests"] - before

        def epoch():
            with multiprocessing.get_context("fork").Pool(2) as workers:
                return sum(workers.map(read, urls))

        modfs.configure(metadata_ttl=600, disk_cache=sys.argv[2])
        urls = modfs.glob(sys.argv[1])
        epoch() if sys.argv[2] else list(modfs.read_many(urls))
        print(epoch())
    """
    assert (
        run_python(code, cloud.url("d/*"), tmp_path if tier == "disk" else "", env=cloud.environment) == "0\n"
    )


def test_a_change_through_another_spelling_of_an_azure_url_shows_at_once(az):
    fs, long = az.filesystem(metadata_ttl=600), f"abfss://{az.bucket}@acct.dfs.core.windows.net/f"
    assert fs.read_bytes(az.seeded("f", b"old")) == fs.read_bytes(long) == b"old"
    assert az.fetched == 3
    fs.write_bytes(long, b"new")
    assert fs.read_bytes(az.url("f")) == b"new"


# Reading ahead across files, with no trust


def test_small_listed_files_cost_one_request_each(gs):
    for number in range(12):
        gs.put(f"d/{number:02}", b"todo")
    for number, url in enumerate(gs.fs.glob(gs.url("d/*"))):
        rest()
        gs.put(f"d/{number:02}", b"done")
        assert gs.fs.read_bytes(url) == b"done"
    assert gs.requests == 13


def test_a_prefetched_file_is_confirmed_when_it_is_opened(gs):
    for number in range(8):
        gs.put(f"d/{number}.tar", noise(400 * KIB))
    urls = gs.fs.glob(gs.url("d/*"))
    for url in urls[:4]:
        through_a_handle(gs.fs, url), rest()
    gs.put("d/5.tar", b"changed")
    gs.server.log.clear()
    assert [through_a_handle(gs.fs, url) for url in urls[4:6]] == [noise(400 * KIB), b"changed"]
    assert [is_download(request) for request in gs.server.log if "4.tar" in request.path] == [False]


# Versions, Infos and empty files


def test_an_old_version_on_a_store_with_real_directories(tmp_path):
    history = {"1": b"old", "2": b"the newest"}

    def stat(path, version_id="2"):
        is_file = path == "dir/file"
        return Info(size=len(history[version_id]), version=version_id) if is_file else Info(is_dir=True)

    def read(path, request):
        body = history[request.version_id or "2"][request.start : request.start + request.length]
        return Download(info=stat(path, request.version_id or "2"), body=body)

    ops = Ops(
        stat=stat, read=read, list=lambda *_: [], mkdir=print, rmdir=print, versions=print, stat_version=stat,
        traits=Traits(versions=True),
    )  # fmt: skip
    modfs.register(Plugin(scheme="drive", ops=ops))
    url = "drive://dir/file"
    modfs.copy(url, tmp_path / "copy", version_id="1")
    assert (modfs.stat(url, version_id="1").size, (tmp_path / "copy").read_bytes()) == (3, b"old")
    assert modfs.read_text(url, version_id="1") == "old"
    assert (modfs.read_ranges(url, [(1, 2)], version_id="1"), modfs.read_text(url)) == ([b"ld"], "the newest")


def test_the_default_of_an_info_cannot_be_changed_for_all():
    for change in (
        lambda it: it.__setitem__("md5", "0"),
        lambda it: it.update(md5="0"),
        lambda it: it.setdefault("a"),
    ):
        with pytest.raises(TypeError, match="cannot be changed"):
            change(Info().checksums)
    assert Info().properties == {}


def test_an_empty_object_whose_200_has_a_content_range(gs):
    url = gs.seeded("f", b"")
    reply = Reply(200, {"Content-Range": "bytes 0--1/0", "x-goog-generation": "1"}, b"")
    gs.server.inject(lambda request, handle: reply, when=lambda request: "range" not in request.headers)
    assert gs.fs.read_bytes(url) == b""


def test_files_read_in_turn_through_a_small_cache_are_fetched_about_once(http):
    fs = http.filesystem(cache_bytes=8 * MIB)
    files = [fs.open(http.seeded(str(number), bytes(4 * MIB)), "rb") for number in range(20)]
    while sum(len(file.read(256 * KIB)) for file in files):
        rest()
    assert http.fetched <= 1.15 * 80 * MIB
