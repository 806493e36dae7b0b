"""Memory, threads and descriptors. Each is measured in a child, away from the servers."""

import json
import sys

import pytest

from support import KIB, MIB, noise, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PROBES = """
    import json, modfs, os, re, sys, threading
    url = sys.argv[1]
    def mib(field): return int(re.findall(field + r":\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1024
    def census(): return [len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))]
"""


def measure(store, code):
    return json.loads(run_python(PROBES + code, store.root, env=store.environment))


def test_500_readers_stay_within_the_budget(gs):
    for index in range(500):
        gs.put(str(index), noise(2 * MIB) if index == 0 else gs.server.buckets["bucket"].blobs["0"].data)
    growth, cached, read = measure(gs, """
    fs = modfs.FileSystem(cache_bytes="64MiB", metadata_ttl=0)
    fs.stat(url + "/0")
    before, cached = mib("VmRSS"), 0
    files = [fs.open(f"{url}/{index}", "rb") for index in range(500)]
    for _ in range(10):
        for file in files:
            assert len(file.read(100_000)) == 100_000
            cached = max(cached, fs.stats()["cached_bytes"])
    print(json.dumps([mib("VmHWM") - before, cached, fs.stats()["bytes_read"]]))
    """)  # fmt: skip
    assert cached <= 64 * MIB
    assert growth * MIB < 64 * MIB + 500 * 150 * KIB
    assert gs.fetched < 1.2 * read


def test_threads_and_descriptors_stay_flat_over_10_000_opens(gs):
    gs.put("f", noise(1000))
    early, late = measure(gs, """
    fs, counts = modfs.FileSystem(), []
    for index in range(10_000):
        if index % 10 == 0: fs.invalidate()
        file = fs.open(url + "/f", "rb")
        file.read(1)
        if index % 2: file.close()
        if index in (999, 9999): counts.append(census())
    print(json.dumps(counts))
    """)  # fmt: skip
    # A few workers may start whenever a clean-up happens to overlap a read.
    assert (late[0] <= early[0] + 4, late[1] <= early[1] + 4) == (True, True)


def test_1000_dropped_filesystems_leave_nothing(gs):
    gs.put("f", noise(1000))
    early, late = measure(gs, """
    import gc
    counts = []
    for index in range(1000):
        fs = modfs.FileSystem()
        fs.read_bytes(url + "/f")
        if index % 2: fs.close()
        if index in (99, 999): gc.collect(); counts.append([*census(), len(gc.get_objects())])
    print(json.dumps(counts))
    """)  # fmt: skip
    assert late[0] <= early[0] + 4  # a call may find the last one's worker not yet idle, and start another
    assert late[1] == early[1]
    assert late[2] < early[2] + 500


def test_a_1_gib_upload_takes_under_128_mib(gs):
    def discard(request, handle):
        from modfs_conformance._servers.base import Reply

        return Reply(200, {"ETag": "1", "x-goog-generation": "1"}, b"<Done/>")

    gs.server.inject(discard, when=lambda request: "uploadId" in request.query, times=999)
    growth, size = measure(gs, """
    modfs.write_bytes(url + "/warm", b"")
    piece = b"x" * (256 << 20)
    before = mib("VmRSS")
    with modfs.open(url + "/f", "wb") as file:
        for _ in range(4): file.write(piece)
    print(json.dumps([mib("VmHWM") - before, file.info.size]))
    """)  # fmt: skip
    assert growth < 128
    assert (
        size == sum(int(r.headers["content-length"]) for r in gs.server.log if r.method == "PUT") == 1 << 30
    )


def test_read_many_is_bounded_whatever_the_sizes(gs):
    for index in range(70):
        gs.put(str(index), noise(8 * MIB) if index == 0 else gs.server.buckets["bucket"].blobs["0"].data)
    growth, total = measure(gs, """
    fs = modfs.FileSystem(cache_bytes="16MiB")
    fs.stat(url + "/0")
    before = mib("VmRSS")
    total = sum(map(len, fs.read_many(f"{url}/{index}" for index in range(70))))
    print(json.dumps([mib("VmHWM") - before, total]))
    """)  # fmt: skip
    assert total == 70 * 8 * MIB
    assert growth < 350
