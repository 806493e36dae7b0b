"""Late replies, slow bodies and busy servers. A fault here holds a reply back until the test is over."""

import asyncio
import dataclasses
import math
import threading

import pytest

from modfs._runtime import gates
from modfs._runtime.gates import Priority
from modfs._runtime.link import Link
from modfs._store.hedging import HedgeBudget
from modfs.plugin import Info, Ops, Plugin
from modfs.plugin.http import Client
from modfs_conformance._servers import faults
from support import KIB, MIB, eventually, is_download, is_part, noise, run_python, starts_at

DATA = noise(3 * MIB)


@pytest.fixture(autouse=True)
def hedges(no_hedges, tune):
    """Only a hedge can save a request here. No reply takes half a second unless it is held back."""
    tune(hedge_samples=4, least_lateness_seconds=0.5)


def warmed(store, **settings):
    fs = store.filesystem(timeout=60, **settings)
    for index in range(5):
        fs.read_bytes(store.seeded(f"warm-{index}", DATA[: 512 * KIB]))
    store.server.log.clear()
    return fs


def held(store):
    return lambda request, handle: (store.server.stopping.wait(60), handle(request))[1]


def counts(fs):
    return [fs.stats()[name] for name in ("hedges", "hedges_won", "retries")]


CALLS = {
    "read": (lambda fs, url: fs.read_bytes(url), b"data"),
    "end": (lambda fs, url: fs.read_bytes(url, -2), b"ta"),
    "stat": (lambda fs, url: fs.stat(url).size, 4),
    "fsspec": (lambda fs, url: fs.as_fsspec().cat_file(url), b"data"),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_late_reply_is_overtaken(remote, call):
    fs, url, (action, expected) = warmed(remote), remote.seeded("f", b"data"), CALLS[call]
    remote.server.inject(held(remote))
    assert (action(fs, url), counts(fs)) == (expected, [1, 1, 0])


def test_a_late_hedge_is_hedged_once_more(http):
    fs = warmed(http)
    http.server.inject(held(http), times=2)
    assert (fs.read_bytes(http.seeded("f", b"data")), counts(fs)) == (b"data", [2, 1, 0])


def test_of_a_slow_body_only_the_rest_is_asked_for(remote):
    fs, url = warmed(remote, prefetch=False), remote.seeded("f", DATA)
    remote.server.inject(faults.stall(remote.server.stopping), when=starts_at(MIB))
    with fs.open(url, "rb") as file:
        assert file.read_at(MIB, MIB) == DATA[MIB : 2 * MIB]
    ranges = [request.headers["range"] for request in remote.server.log if is_download(request)]
    assert (ranges[-1], counts(fs)) == (f"bytes={MIB + MIB // 2}-{2 * MIB - 1}", [1, 1, 0])


@pytest.mark.parametrize("loser", ["first", "hedge"])
def test_a_loser_never_writes_where_a_reader_can_see(http, loser):
    """The loser's second half is wrong, and is let through only after the read has returned."""
    fs, url = warmed(http, prefetch=False), http.seeded("f", DATA)
    hedge_began, read_returned = threading.Event(), threading.Event()

    def in_halves(gate, is_wrong):
        def pieces(body):
            yield body[: len(body) // 2]
            gate.wait(60)
            yield bytes(len(body) - len(body) // 2) if is_wrong else body[len(body) // 2 :]

        return lambda request, handle: dataclasses.replace(
            reply := handle(request), pieces=pieces(reply.body)
        )

    def hedge(request, handle):
        hedge_began.set()
        return in_halves(read_returned, True)(request, handle) if loser == "hedge" else handle(request)

    first = in_halves(read_returned, True) if loser == "first" else in_halves(hedge_began, False)
    with fs.open(url, "rb") as file:
        http.server.inject(first, hedge)
        assert file.read_at(MIB, MIB) == DATA[MIB : 2 * MIB]
        read_returned.set()
        eventually(lambda: not gates.connections.used)
        assert file.read_at(MIB, MIB) == DATA[MIB : 2 * MIB]
    assert counts(fs) == [1, loser == "first", 0]


def test_a_hedge_that_finds_another_version_is_not_mixed_in(gs):
    fs, url, changed = warmed(gs, prefetch=False), gs.seeded("f", DATA), threading.Event()

    def overwrite(request, handle):
        gs.put("f", bytes(len(DATA)))
        changed.set()
        return handle(request)

    def until_changed(request, handle):
        reply = handle(request)
        changed.wait(60)
        return reply

    with fs.open(url, "rb") as file:
        gs.server.inject(until_changed, overwrite)
        assert file.read_at(MIB, MIB) == DATA[MIB : 2 * MIB]
    assert counts(fs) == [1, 0, 0]


def test_a_busy_store_gets_no_hedges(http, pauses, tune):
    tune(calm_seconds=600)
    fs, url = warmed(http), http.seeded("f", b"data")
    http.server.inject(
        faults.status(503), lambda request, handle: (threading.Event().wait(2.5), handle(request))[1]
    )
    assert (fs.read_bytes(url), counts(fs)) == (b"data", [0, 0, 1])


@pytest.mark.parametrize(("has_won", "least", "most"), [(True, 900, 1020), (False, 50, 200)])
def test_the_budget_is_a_tenth_and_far_less_while_hedges_lose(has_won, least, most):
    budget, sent = HedgeBudget(), 0
    for _ in range(10_000):
        budget.earn()
        if budget.spend(is_very_late=True):
            budget.record(has_won=has_won)
            sent += 1
    assert least <= sent <= most


def test_one_outlier_does_not_move_what_counts_as_late(tune):
    tune(least_lateness_seconds=0.025)
    link = Link()
    for waited in [0.03] * 60 + [9.0] + [0.03] * 60:
        link.replied(waited)
    assert link.late_after == 0.06


def test_a_limit_falls_to_what_was_accepted_and_then_recovers(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(gates, "clock", lambda: now[0])
    monkeypatch.setattr(gates, "connections", gates.Pool(1000))
    gate = gates.Throttle()

    def answer(count, status):
        for _ in range(count):
            gate.note(status)
            gate.leave()

    assert all(gate.try_to_enter() for _ in range(75))
    answer(65, 503)
    assert gate.limit == 10
    answer(10, 200)
    assert 10 < gate.limit < 11
    now[0] = 2.0
    for _ in range(500):
        assert gate.try_to_enter()
        answer(1, 200)
    assert not gate.is_narrowed


async def test_callers_go_before_bulk_jobs_and_prefetch_leaves_them_room():
    gate, admitted = gates.Gate(gates.Pool(100), 2), []

    async def enter(priority):
        gates.priority.set(priority)
        await gate.enter()
        admitted.append(priority)

    assert gate.try_to_enter(2)
    waiters = [asyncio.create_task(enter(priority)) for priority in reversed(Priority)]
    for count in (0, 1, 2, 2, 3):
        await asyncio.sleep(0)  # This lets the waiters run.
        assert admitted == list(Priority)[:count]
        gate.leave()
    await asyncio.gather(*waiters)


def test_a_batch_slows_down_for_a_store_that_takes_only_a_few_requests_at_once(http, pauses):
    urls, room = [http.seeded(str(number), b"x") for number in range(400)], threading.Semaphore(6)

    def crowded(request, handle):
        if not room.acquire(blocking=False):
            return faults.status(503)(request, handle)
        threading.Event().wait(0.02)
        room.release()
        return handle(request)

    http.server.inject(crowded, times=math.inf)
    assert list(http.fs.read_many(urls)) == [b"x"] * 400
    assert http.fs.stats()["retries"] < 200


def test_a_late_part_is_stopped_and_sent_again(cloud):
    fs, data = cloud.filesystem({"part_size": 5 * MIB}, timeout=150), noise(31 * MIB)
    cloud.server.inject(
        held(cloud), when=lambda request: is_part(request) and request.query["partNumber"] == "6"
    )
    fs.write_bytes(cloud.url("f"), data)
    assert (fs.read_bytes(cloud.url("f")) == data, fs.stats()["retries"] >= 1) == (True, True)


def test_a_part_whose_receipt_has_gone_out_of_date_is_looked_up(minio):
    """Under a KMS key, a first try that arrives after its repeat gives the part another ETag."""
    second = lambda request: is_part(request) and request.query["partNumber"] == "2"  # noqa: E731
    minio.server.inject(faults.with_headers(etag=f'"{"0" * 32}"'), when=second)
    minio.fs.write_bytes(minio.url("f"), noise(9 * MIB))
    assert minio.fs.read_bytes(minio.url("f")) == noise(9 * MIB)


def on_the_blocking_kit(store):
    def connect(context):
        client = Client(context)

        def read(path, request):
            return client.read(store.url(path), request, lambda reply, size: Info(size=size))

        return Ops(stat=lambda path: Info(size=4), read=read, close=client.close)

    fs = store.filesystem(timeout=60)
    fs.register(Plugin(scheme="kit", ops=connect))
    store.seeded("f", b"data")
    assert [fs.read_bytes("kit://f") for _ in range(5)] == [b"data"] * 5
    return fs


def test_a_blocking_plugin_is_hedged(http):
    fs = on_the_blocking_kit(http)
    http.server.inject(held(http))
    assert (fs.read_bytes("kit://f"), counts(fs)) == (b"data", [1, 1, 0])


def test_a_blocking_plugin_is_throttled(http, pauses):
    fs = on_the_blocking_kit(http)
    gate = fs._engine.locate("kit://f").channel.requests
    assert not gate.is_narrowed
    http.server.inject(faults.status(503))
    assert (fs.read_bytes("kit://f"), gate.is_narrowed) == (b"data", True)


def test_the_tests_child_processes_hedge_only_on_request(request):
    code = "from modfs._model.tuning import TUNING; print(TUNING.hedge_samples < 100)"
    assert run_python(code) == "False\n"
    request.getfixturevalue("children_hedge")
    assert run_python(code) == "True\n"
