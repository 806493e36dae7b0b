"""Random reads, writes, invalidations and faults under a tiny cache, with every byte checked.

    python tests/stress.py OPERATIONS [SEED]

A file's bytes follow from the number of its write, which is also its content type. So a reader can
tell from a handle's Info what each byte has to be.
"""

import collections
import dataclasses
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import modfs
from modfs._model.tuning import TUNING
from modfs_conformance._servers import faults
from modfs_conformance._servers.gcs import GcsServer

FILES, THREADS, FAULT_RATE = 6, 12, 0.03
POOL = random.Random(0).randbytes(2 << 20)
SETTINGS = {"cache_bytes": 1 << 20, "block_size": 16_384}


def content(number):
    size = random.Random(number).choice([8, 5000, 70_000, 300_000, 700_001])
    return number.to_bytes(8) + POOL[number % 1_000_003 :][: size - 8]


def write(fs, url, number, **condition):
    fs.write_bytes(url, content(number), content_type=f"write/{number}", **condition)


def read_through_a_handle(fs, url, chance):
    """Each read is one operation, checked against the version that the handle reports."""
    is_scan, length, expected = chance.random() < 0.3, chance.choice([1, 700, 9000, 50_000]), None
    start = chance.randrange(700_000) >> chance.randrange(8)
    with fs.open(url, "rb") as file:
        file.seek(start)
        for _ in range(chance.randrange(1, 24)):
            data = file.read(length) if is_scan else file.read_at(start, length)
            expected = expected or content(int(file.info.content_type[6:]))
            assert data == expected[start : start + length], "wrong bytes"
            assert file.info.size == len(expected), "wrong size"
            yield "sequential read" if is_scan else "range read"
            start = start + length if is_scan else abs(start + chance.randrange(-9000, 9000))


def steps(fs, chance):
    while True:
        url, roll = f"gs://b/{chance.randrange(FILES)}", chance.random()
        if roll < 0.04:
            write(fs, url, chance.getrandbits(48))
            yield "write"
        elif roll < 0.05:
            with fs.open(url, "wb") as file:
                file.write(b"never seen")
                file.abort()
            yield "abort"
        elif roll < 0.1:
            fs.invalidate(url if roll < 0.095 else None)
            yield "invalidate"
        elif roll < 0.17:
            data = fs.read_bytes(url if roll < 0.15 else f"gs://b/{FILES}")
            assert data == content(int.from_bytes(data[:8])), "a whole read mixed versions"
            yield "whole read"
        else:
            try:
                yield from read_through_a_handle(fs, url, chance)
            except modfs.FileChangedError:
                yield "changed"


def work(fs, operations, seed):
    def thread(index):
        chance, counts = random.Random(f"{seed}-{index}"), collections.Counter()
        for _, kind in zip(range(index, operations, THREADS), steps(fs, chance), strict=False):
            counts[kind] += 1
            assert fs._engine.ram.used <= SETTINGS["cache_bytes"], "over the budget"
        return counts

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(thread, range(THREADS)), collections.Counter())


def damage(request, handle):
    """Only a whole read can notice a flipped bit, so only the file that is always read whole gets one."""
    if request.method == "POST" and len(request.body) > 4000:
        return faults.flip_sent_bit(request, handle)
    is_whole_read = request.path.endswith(f"/{FILES}") and "range" in request.headers
    return faults.flip_bit(request, handle) if is_whole_read else handle(request)


def delay(request, handle):
    """Holds back the second half of a download, so that a hedge overtakes it.

    A loser that was left running would then write into a buffer that has since been reused for other bytes.
    """
    reply = handle(request)
    if request.method != "GET" or reply.status != 206:
        return reply

    def pieces():
        yield reply.body[: len(reply.body) // 2]
        time.sleep(0.25)
        yield reply.body[len(reply.body) // 2 :]

    return dataclasses.replace(reply, pieces=pieces())


def prepare(server, seed):
    """Seeds the files and turns the faults on. Returns the plugin's options."""
    options = {"gs": {"endpoint": server.url, "anonymous": True}}
    options |= {f"gs://b/{index}": {"metadata_ttl": 0.2} for index in range(0, FILES, 2)}  # half are trusted
    for index in range(FILES + 1):
        write(modfs.FileSystem(options=options), f"gs://b/{index}", index)
    chance = random.Random(seed)
    kinds = [
        faults.cut,
        faults.reset,
        faults.lose_reply,
        faults.range_as_200,
        damage,
        *map(faults.status, (429, 500, 503)),
    ]
    server.log = collections.deque(maxlen=1000)
    server.inject(
        lambda request, handle: chance.choice(kinds)(request, handle),
        when=lambda request: chance.random() < FAULT_RATE,
        times=float("inf"),
    )
    # Few downloads are both delayed and worth a hedge, so delays are as common as all other faults together.
    server.inject(delay, when=lambda request: chance.random() < FAULT_RATE, times=float("inf"))
    return options


def run(operations, seed):
    """Whether a hedge wins depends on timing, so the run is repeated, up to ten times, until three have."""
    counts = collections.Counter()
    with GcsServer("b") as server:
        fs = modfs.FileSystem(**SETTINGS, options=prepare(server, seed))
        for turn in range(10):
            counts += work(fs, operations, f"{seed}-{turn}")
            if fs.stats()["hedges_won"] >= 3:
                break
    return counts, fs


if __name__ == "__main__":
    vars(TUNING)["calm_seconds"] = 0.001  # A store that has just been busy gets no hedges.
    counts, fs = run(int(sys.argv[1]), sys.argv[2] if sys.argv[2:] else 1)
    print(f"{counts.total()} operations, no wrong byte: {dict(counts)}\n{fs.stats()}")
