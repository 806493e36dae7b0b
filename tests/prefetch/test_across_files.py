"""Reading ahead from one listed file to the next."""

import asyncio
import random

import pytest

import modfs
from modfs._runtime import loop
from modfs._store.store import Store
from modfs_conformance._servers import faults
from support import KIB, MIB, eventually, is_download, noise, rest


def folder(gs, count, size, name="{:03}.bin"):
    return [gs.seeded("d/" + name.format(n), b"%03d" % n + noise(size - 3)) for n in range(count)]


def downloaded(gs):
    return {
        request.path.rpartition("d%2F")[2].rpartition("/")[2]
        for request in gs.server.log
        if is_download(request)
    }


def head(fs, url, size=100):
    with fs.open(url, "rb") as file:
        return file.read(size)


def one_by_one(fs, urls, read=lambda fs, url: fs.read_bytes(url)):
    return [(read(fs, url), rest())[0] for url in urls]


DOORS = {
    "read_bytes": lambda fs, url: fs.read_bytes(url),
    "open": lambda fs, url: head(fs, url, -1),
    "Path": lambda fs, url: modfs.Path(url, filesystem=fs).read_bytes(),
    "aio": lambda fs, url: asyncio.run(fs.aio.read_bytes(url)),
    "fsspec": lambda fs, url: fs.as_fsspec().cat_file(url),
}


@pytest.mark.parametrize("stride", [1, 3, -1])
@pytest.mark.parametrize("door", DOORS)
def test_the_next_files_are_there_before_they_are_read(gs, door, stride):
    folder(gs, 30, 10 * KIB)
    fs = gs.filesystem(metadata_ttl=600)
    urls = fs.glob(gs.url("d/*"))[::stride]
    one_by_one(fs, urls[:4], DOORS[door])
    assert urls[4][-7:] in downloaded(gs)
    assert [data[:3] for data in one_by_one(fs, urls, DOORS[door])] == [url[-7:-4].encode() for url in urls]
    assert sum(map(is_download, gs.server.log)) == len(urls)


@pytest.mark.parametrize("door", DOORS)
def test_a_prefetch_that_starts_just_after_the_reader_has_looked_costs_no_check(s3, monkeypatch, door):
    folder(s3, 3, KIB)  # A listing on S3 lacks the headers of the files, unlike one on GCS.
    fs, trusted = s3.filesystem(metadata_ttl=600), Store.trusted
    urls = fs.glob(s3.url("d/*"))

    def once_the_reader_waits(request, handle):
        eventually(lambda: fs.stats()["shared_fetches"])
        return handle(request)

    s3.server.inject(once_the_reader_waits, when=lambda request: request.path.endswith("002.bin"))
    for url in urls[:2]:
        DOORS[door](fs, url)
    eventually(lambda: "002.bin" in downloaded(s3))
    # The reader's own look comes too early, so only the loop finds the prefetch.
    monkeypatch.setattr(Store, "trusted", lambda *args: trusted(*args) if loop.is_here() else None)
    assert (DOORS[door](fs, urls[2])[:3], s3.requests) == (b"002", 1 + len(urls))


@pytest.mark.parametrize(
    "settings", [{"prefetch": "sequential"}, {"prefetch": False}, {"metadata_ttl": 0}, None]
)
def test_no_guesses_when_they_are_off_or_nothing_was_listed(gs, settings):
    urls, fs = folder(gs, 10, KIB), gs.filesystem(**{"metadata_ttl": 600, **(settings or {})})
    if settings:
        fs.listdir(gs.url("d"))
    one_by_one(fs, urls[:5])
    assert len(downloaded(gs)) == 5


def test_other_kinds_of_file_are_passed_over(gs):
    urls, _ = folder(gs, 10, KIB), folder(gs, 7, KIB, "{:03}.idx")
    fs = gs.filesystem(metadata_ttl=600)
    fs.listdir(gs.url("d"))
    one_by_one(fs, urls[:5])
    assert {"005.bin"} <= downloaded(gs) <= {url[-7:] for url in urls}


def test_only_the_parts_that_were_read_are_guessed(gs):
    def tail(fs, url):
        with fs.open(url, "rb") as file:
            return file.seek(-100, 2), file.read()

    urls, fs = folder(gs, 12, 2 * MIB), gs.filesystem(metadata_ttl=600)
    fs.listdir(gs.url("d"))
    one_by_one(fs, urls[:4], tail)
    before = fs.stats()["bytes_fetched"]
    assert one_by_one(fs, urls[4:], tail) == [(2 * MIB - 100, noise(2 * MIB - 3)[-100:])] * 8
    assert fs.stats()["bytes_fetched"] - before <= 6 * 64 * KIB


@pytest.mark.parametrize("size", [20 * KIB, 700 * KIB, 3 * MIB])
@pytest.mark.parametrize("job", ["shuffled", "first few", "heads", "in bursts"])
def test_wrong_guesses_cost_little(gs, job, size):
    urls = folder(gs, 24, size)
    order = {
        "shuffled": random.Random(1).sample(urls, 16),
        "first few": urls[:3],
        "heads": urls,
        "in bursts": urls[:3] + urls[9:12] + urls[18:21],
    }[job]

    def fetched(is_listed):
        fs = gs.filesystem(metadata_ttl=600)
        if is_listed:
            fs.listdir(gs.url("d"))
        one_by_one(fs, order, head if job == "heads" else DOORS["read_bytes"])
        return fs.stats()["bytes_fetched"]

    assert fetched(True) <= 1.5 * fetched(False) + MIB


def test_unread_guesses_are_counted(gs):
    urls, fs = folder(gs, 10, 40 * KIB), gs.filesystem(metadata_ttl=600)
    fs.listdir(gs.url("d"))
    one_by_one(fs, urls[:3])
    stats = fs.stats()
    assert stats["wasted_prefetch_bytes"] == stats["bytes_fetched"] - 120 * KIB > 0


def test_a_guess_changes_no_result(gs):
    urls, fs, other = folder(gs, 12, KIB), gs.filesystem(metadata_ttl=600), gs.filesystem()
    fs.listdir(gs.url("d"))
    gs.put("d/003.bin", b"longer" * KIB)
    other.remove(urls[4])
    gs.server.inject(faults.status(403), when=lambda request: "005.bin" in request.path)
    assert one_by_one(fs, urls[:4])[3] == b"longer" * KIB
    with pytest.raises(FileNotFoundError):
        fs.read_bytes(urls[4])
    assert [data[:3] for data in one_by_one(fs, urls[5:7])] == [b"005", b"006"]  # only the guess was refused
    assert "007.bin" in downloaded(gs)
    other.write_bytes(urls[7], b"new")
    assert fs.read_bytes(urls[7]) == b"new"


def test_stats_say_where_the_time_goes(gs, monkeypatch):
    url, ticks = gs.seeded("d/f", b"data"), iter(range(10**6))
    for module in ("_store.driver", "_files.opening", "_runtime.counters"):
        clock = type("Clock", (), {"monotonic": ticks.__next__})
        monkeypatch.setattr(f"modfs.{module}.time", clock)
    gs.fs.listdir(gs.url("d")), gs.fs.read_bytes(url), gs.fs.stat(url)
    spent = {name: value for name, value in gs.fs.stats().items() if name.endswith("_ms")}
    assert spent == {"listing_ms": 1000, "download_ms": 1000, "stat_ms": 1000, "read_wait_ms": 3000}


def test_a_walk_goes_on_from_folder_to_folder(gs):
    for name in (f"d/{folder}/{folder}{n}.bin" for folder in "ba" for n in range(6)):
        gs.put(name, name.encode())
    fs = gs.filesystem(metadata_ttl=600)
    for name in "ba":
        urls = fs.glob(gs.url(f"d/{name}/*"))
        assert one_by_one(fs, urls[:4]) == [url.partition("bucket/")[2].encode() for url in urls[:4]]
        assert any(f"{name}4.bin" in each for each in downloaded(gs))


def test_a_tree_copy_fetches_each_byte_once(gs, tmp_path):
    folder(gs, 8, 2 * MIB)
    gs.fs.copytree(gs.url("d"), tmp_path / "t")
    rest()
    assert gs.fs.stats()["bytes_fetched"] == 16 * MIB


def test_files_that_the_credit_cannot_cover_are_at_least_opened(gs, steady_link):
    urls, fs = folder(gs, 8, 4 * MIB), gs.filesystem(metadata_ttl=600)
    fs.listdir(gs.url("d"))
    one_by_one(fs, urls[:2])
    assert downloaded(gs) == {url[-7:] for url in urls[:4]}
    assert gs.fetched == 8 * MIB + 2 * 256 * KIB
    assert [data[:3] for data in one_by_one(fs, urls)] == [b"%03d" % n for n in range(8)]
    assert gs.fetched == 32 * MIB
