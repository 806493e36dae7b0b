import errno
import hashlib
import os
import pickle
import shutil
import signal
import stat
import struct
import threading
import warnings
import zlib

import pytest
import xxhash

from modfs._blocks import disk_folder
from modfs._blocks.disk import DiskTier
from modfs_conformance._servers import faults
from modfs_conformance._servers.gcs import GcsServer
from support import KIB, MIB, finish, noise, start_python

DATA = noise(9 * MIB + 5)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def fresh(gs, folder):
    """Each call stands for a new process: an empty RAM cache over the same folder."""
    return lambda **settings: gs.filesystem(disk_cache=folder, **settings)


def segments(folder):
    return sorted(folder.rglob("*.seg"))


@pytest.mark.parametrize("settings", [{}, {"block_size": 10_000}, {"block_size": MIB}, {"cache_bytes": 0}])
def test_a_new_process_checks_the_version_and_reads_from_disk(remote, folder, settings):
    url = remote.seeded("f", DATA)
    assert remote.filesystem(disk_cache=folder).read_bytes(url) == DATA
    remote.server.log.clear()
    with remote.filesystem(disk_cache=folder, **settings).open(url, "rb") as file:
        assert [file.read(7), file.read(5 * MIB), file.read()] == [
            DATA[:7],
            DATA[7 : 5 * MIB + 7],
            DATA[5 * MIB + 7 :],
        ]
    assert (remote.requests, remote.fetched) == (1, remote.scheme == "http")


def test_unrecorded_blocks_are_misses(gs, fresh):
    url = gs.seeded("f", DATA)
    fresh().read_bytes(url, MIB, 10)
    assert fresh().read_bytes(url, MIB - 10, 70_000) == DATA[MIB - 10 :][:70_000]
    assert gs.fetched == 4 * 64 * KIB  # the first request, which is also the check, takes the whole range


def test_a_listed_file_that_is_stored_at_the_last_moment_costs_no_check(s3, folder, monkeypatch):
    url, first_download = s3.seeded("d/f", b"data"), DiskTier.first_download
    s3.filesystem(disk_cache=folder).read_bytes(url)
    [segment] = segments(folder)
    hidden = segment.rename(folder / "hidden")
    monkeypatch.setattr(
        DiskTier, "first_download", lambda *args: hidden.rename(segment) and first_download(*args)
    )
    fs = s3.filesystem(disk_cache=folder, metadata_ttl=600)
    fs.listdir(s3.url("d"))
    s3.server.log.clear()
    assert (fs.read_bytes(url), s3.requests) == (b"data", 0)


def test_a_pickled_handle_is_not_called_changed_because_an_older_version_is_trusted(gs, folder, monkeypatch):
    code = """
        import modfs, pickle, sys
        fs = modfs.FileSystem(metadata_ttl=600, disk_cache=sys.argv[2])
        for _ in sys.stdin:
            fs.invalidate()
            print(pickle.dumps(fs.open(sys.argv[1], "rb")).hex(), flush=True)
    """
    gs.use_by_default(monkeypatch)
    with start_python(code, gs.url("f"), folder) as driver:
        for data in (b"old", b"new"):
            gs.put("f", data)
            print(file=driver.stdin, flush=True)
            with pickle.loads(bytes.fromhex(driver.stdout.readline())) as file:
                assert file.read() == data


def test_an_entry_serves_no_other_version_name_endpoint_or_caller(gs, fresh, folder):
    assert fresh().read_bytes(gs.seeded("a/f", b"one")) == b"one"
    assert fresh().read_bytes(gs.seeded("b/f", b"two")) == b"two"
    assert fresh().read_bytes(gs.seeded("a/f", b"new")) == b"new"
    with GcsServer("bucket") as other:
        other.put("bucket/a/f", b"far")
        generation = gs.server.buckets["bucket"].blobs["a/f"].resource["generation"]
        other.buckets["bucket"].blobs["a/f"].resource["generation"] = generation
        assert gs.filesystem({"endpoint": other.url}, disk_cache=folder).read_bytes(gs.url("a/f")) == b"far"
    gs.server.inject(faults.status(403), times=99)
    with pytest.raises(PermissionError):
        fresh().read_bytes(gs.url("a/f"))


def test_what_has_no_strong_version_is_not_kept(http, folder):
    http.server.inject(faults.with_headers(etag='W/"1"'))
    assert http.filesystem(disk_cache=folder).read_bytes(http.seeded("f", b"data")) == b"data"
    assert segments(folder) == []


DAMAGE = {
    "flipped": lambda data, other: data[:99_999] + bytes([data[99_999] ^ 1]) + data[100_000:],
    "truncated": lambda data, other: data[: len(data) // 2],
    "empty": lambda data, other: b"",
    "wild table": lambda data, other: data[:40] + b"\xff" * 1024 + data[1064:],
    "garbage": lambda data, other: noise(len(data)),
    "another segment": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_is_a_miss_and_is_mended(gs, fresh, folder, damage):
    url = gs.seeded("f", DATA)
    fresh().read_bytes(url)
    first, second, _ = segments(folder)
    first.write_bytes(DAMAGE[damage](first.read_bytes(), second.read_bytes()))
    assert fresh().read_bytes(url) == DATA
    gs.server.log.clear()
    assert (fresh().read_bytes(url), gs.fetched) == (DATA, 0)


@pytest.mark.parametrize("trouble", ["full", "timed out", "read-only", "deleted", "a file", "a link"])
def test_trouble_with_the_folder_warns_once(gs, fresh, folder, monkeypatch, trouble):
    def fail(*args):
        raise OSError({"full": errno.ENOSPC, "timed out": errno.ETIMEDOUT}.get(trouble, errno.EROFS), trouble)

    if trouble == "a file":
        folder.touch()
    if trouble == "a link":
        folder.mkdir()
        (folder / "modfs-v1").symlink_to(".")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fs = fresh()
        fs.read_bytes(gs.seeded("first", b"data"))
        if trouble == "deleted":
            shutil.rmtree(folder)
        if trouble in ("full", "timed out", "read-only"):
            monkeypatch.setattr(os, "ftruncate" if trouble == "read-only" else "pwrite", fail)
        assert [fs.read_bytes(gs.seeded(name, DATA)) == DATA for name in "ab"] == [True, True]
    assert [
        ("without its disk cache" in str(each.message)) for each in caught if each.category is RuntimeWarning
    ] == [True]


def test_the_limit_evicts_the_least_recently_used_and_only_our_files(gs, fresh, folder, monkeypatch):
    def read(name):
        gs.server.log.clear()
        assert fresh(disk_cache_bytes=3_700_000).read_bytes(gs.url(name)) == DATA[:MIB]
        return "hit" if gs.fetched == 0 else "miss"

    for name in "abcd":
        gs.put(name, DATA[:MIB])
    assert [read(name) for name in "abc"] == ["miss"] * 3
    strangers = [folder / "mine", folder / "modfs-v1/mine", segments(folder)[0].with_name("mine.seg.txt")]
    for path in strangers:
        path.write_text("not ours")
    for path in segments(folder):  # the system's clock is too coarse to order them
        os.utime(path, (1, path.stat().st_mtime - 100))
    assert [read(name) for name in "abdabc"] == ["hit", "hit", "miss", "hit", "hit", "miss"]
    assert sum(path.stat().st_size for path in segments(folder)) <= 3_700_000
    assert all(path.exists() for path in strangers)


def test_writes_do_not_rescan_and_the_folder_is_private(gs, fresh, folder, monkeypatch):
    scans, real = [], disk_folder.Folder.segments
    monkeypatch.setattr(disk_folder.Folder, "segments", lambda self: (scans.append(1), real(self))[1])
    fs = fresh(disk_cache_bytes=MIB)
    for index in range(300):
        fs.read_bytes(gs.seeded(str(index), b"data"))
    assert len(scans) <= 10  # Each frees a fortieth of the cache.
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.rglob("*"))} == {0}


def test_format_1_as_documented(gs, fresh, folder):
    """Builds an entry from the description in the docs alone."""

    def digest(*parts):
        return hashlib.sha256(
            b"".join(b"%d:%b" % (len(part.encode()), part.encode()) for part in parts)
        ).digest()

    url = gs.seeded("f", b"data")
    identity = ("gs", gs.server.url, "bucket/f")
    name, key = digest(*identity).hex()[:32], digest(*identity, gs.fs.stat(url).version, "4")
    slot = struct.pack("<QQ", 1064, xxhash.xxh3_64_intdigest(b"disk", int.from_bytes(key[:8], "little")))
    (folder / "modfs-v1" / name[:2]).mkdir(parents=True)
    (folder / "modfs-v1" / name[:2] / f"{name}-0.seg").write_bytes(
        b"modfs\0v1" + key + slot.ljust(1024, b"\0") + b"disk"
    )
    assert fresh().read_bytes(url, 0, 3) == b"dis"  # all of it would fail the checksum


READER = """
    import modfs, sys, zlib
    print("ready", flush=True); input()
    with modfs.open(sys.argv[1], "rb") as file:
        print(zlib.crc32(b"".join(iter(lambda: file.read(1 << 20), b""))))
"""


def start_readers(gs, folder, count):
    environment = {**gs.environment, "MODFS_DISK_CACHE": str(folder)}
    readers = [start_python(READER, gs.url("f"), env=environment) for _ in range(count)]
    assert [reader.stdout.readline() for reader in readers] == ["ready\n"] * count
    for reader in readers:
        print(file=reader.stdin, flush=True)
    return readers


def test_8_processes_share_the_fetches(gs, folder):
    gs.put("f", data := noise(32 * MIB))
    gs.server.latency = 0.03
    assert [finish(reader) for reader in start_readers(gs, folder, 8)] == [(f"{zlib.crc32(data)}\n", "")] * 8
    assert gs.fetched <= 1.2 * len(data)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("request_number", [1, 2])
def test_a_process_that_dies_or_stops_holds_nobody_up(gs, fresh, folder, number, request_number):
    gs.put("f", DATA)
    entered = threading.Event()
    gs.server.inject(faults.stall(gs.server.stopping, entered), when=lambda _: gs.requests >= request_number)
    (victim,) = start_readers(gs, folder, 1)
    try:
        assert entered.wait(60)
        victim.send_signal(number)
        assert fresh().read_bytes(gs.url("f")) == DATA
    finally:
        victim.kill()


def test_a_stopped_holder_of_the_ledger_only_costs_the_write(gs, fresh, folder, tune):
    tune(ledger_seconds=0.01)
    other = disk_folder.Folder(str(folder), MIB)
    other.prepare()
    with other.ledger():
        assert fresh().read_bytes(gs.seeded("f", DATA)) == DATA
    assert segments(folder) == []
