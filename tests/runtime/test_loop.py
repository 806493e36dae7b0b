"""The loop, its workers and its gates, and what must never run on them."""

import asyncio
import gc
import queue
import sys
import threading

import pytest

import modfs
import released_plugin
from modfs._runtime import gates, loop, mapping, tasks, workers
from modfs._runtime.sharing import Flights
from modfs.plugin import AsyncUpload, Download, Info, Ops, Plugin, Traits
from support import MIB, eventually, noise, on_loop, race, rest, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_requests_in_flight_take_no_thread_each(http):
    together = threading.Barrier(100, timeout=30)
    http.server.inject(lambda request, handle: (together.wait(), handle(request))[1], times=100)
    code = """
        import asyncio, os, sys, modfs
        async def main():
            await asyncio.gather(*(modfs.aio.read_bytes(f"{sys.argv[1]}?{n}") for n in range(100)))
            print(len(os.listdir("/proc/self/task")))
        asyncio.run(main())
    """
    assert int(run_python(code, http.seeded("f", b"x"))) <= 6


def test_each_stuck_gate_leaves_room_for_the_next():
    pool = gates.Pool(27)
    held = [sum(gate.try_to_enter() for _ in range(100)) for gate in [gates.Gate(pool) for _ in range(6)]]
    assert held == [18, 6, 2, 1, 1, 1]


def test_threads_stay_within_a_gates_limit_however_many_call():
    gate, most = gates.Gate(gates.threads, 4), []

    def work(_):
        return tasks.wait(
            mapping.gather(lambda _: workers.run(gate, lambda: most.append(gate.held)), range(50), 20)
        )

    race(16, work)
    assert (len(most), max(most) <= 4) == (800, True)


def test_idle_workers_end_and_come_back():
    code = """
        import threading
        from modfs._model.tuning import TUNING
        from modfs._runtime import mapping, tasks, workers
        from support import eventually
        vars(TUNING)["worker_idle_seconds"] = 0.01
        for _ in range(3):
            together = threading.Barrier(10, timeout=30)
            tasks.wait(mapping.gather(lambda _: workers.run(None, together.wait), range(10), 10))
            eventually(lambda: workers._pool._threads == 2)
        print("done")
    """
    assert run_python(code) == "done\n"


def test_nested_work_never_starves_a_small_pool(monkeypatch, gs, tmp_path):
    monkeypatch.setattr(gates.threads, "size", 1)
    monkeypatch.setattr(gates.connections, "size", 1)
    fs, data = gs.filesystem(cache_bytes=8 * MIB), noise(18 * MIB)
    fs.register(released_plugin.plugin)

    def job(index):
        fs.write_bytes(url := gs.url(f"{index}/d/f"), data)
        with fs.open(url, "rb") as file:
            assert b"".join(iter(lambda: file.read(MIB), b"")) == data
        assert fs.read_ranges(url, [(0, 5), (9 * MIB, 5)]) == [data[:5], data[9 * MIB :][:5]]
        fs.copytree(gs.url(str(index)), f"old://{index}")
        fs.rename(f"old://{index}", tmp_path / str(index))
        assert list(fs.read_many(fs.glob(gs.url(f"{index}/*/f")))) == [data]
        fs.rmtree(gs.url(str(index)))
        return (tmp_path / f"{index}/d/f").read_bytes() == data

    assert race(3, job) == [True] * 3


async def test_a_cancel_reaches_a_worker_and_the_clean_up_waits_for_it():
    began, events = threading.Event(), queue.SimpleQueue()

    def blocking():
        began.set()
        try:
            tasks.wait(tasks.sleep(600))
        finally:
            events.put("the worker has stopped")

    async def work():
        try:
            await workers.run(None, blocking)
        finally:
            events.put("the clean-up")

    waiter = asyncio.ensure_future(tasks.from_asyncio(tasks.Task(work)))
    await asyncio.to_thread(began.wait)
    waiter.cancel()
    await asyncio.wait([waiter])
    assert [events.get(timeout=60) for _ in range(2)] == ["the worker has stopped", "the clean-up"]


def test_a_waiter_takes_over_from_a_cancelled_leader():
    async def scene():
        flights, calls = Flights(), []

        async def ask():
            calls.append(None)
            await asyncio.sleep(600 if len(calls) == 1 else 0)
            return len(calls)

        leader, *others = [asyncio.create_task(flights.share("key", ask)) for _ in range(4)]
        await asyncio.sleep(0)  # This lets them all begin.
        leader.cancel()
        return await asyncio.gather(*others)

    assert on_loop(scene) == [2, 2, 2]


def test_local_files_memory_and_cache_hits_stay_on_the_callers_thread(gs, mem, tmp_path, monkeypatch):
    url, fs = gs.seeded("f", noise(MIB)), gs.filesystem(metadata_ttl=600)
    fs.stat(url)
    fs.read_bytes(url)
    rest()
    started = []
    monkeypatch.setattr(loop, "post", lambda *args, post=loop.post: (started.append(args), post(*args)))
    with fs.open(url, "rb") as file:
        assert file.read(10) + file.read() == fs.read_bytes(url) == noise(MIB)
    for folder in (str(tmp_path), mem.root):
        fs.write_text(f"{folder}/f", "near")
        assert (fs.read_text(f"{folder}/f"), fs.listdir(folder)) == ("near", ["f"])
    assert (fs.stat(url).size, started) == (MIB, [])


def test_a_caller_collects_the_garbage_before_it_waits(http):
    code = """
        import gc, sys, threading, modfs
        from modfs._model.tuning import TUNING
        TUNING.collection_seconds, TUNING.collection_share, places = 600, 1, []

        class Cycle:
            def __del__(self):
                places.append(threading.get_ident())

        modfs.stat(sys.argv[1])
        gc.set_threshold(30)
        modfs.stat(sys.argv[1])
        cycle = Cycle()
        cycle.itself, cycle, filler = cycle, None, [[] for _ in range(5000)]
        print(places)
        # A caller whose reply is already there does not wait, so one call may not be enough.
        for _ in range(50):
            modfs.stat(sys.argv[1])
        print(places == [threading.get_ident()])
    """
    assert run_python(code, http.seeded("f", b"x")) == "[]\nTrue\n"


@pytest.mark.parametrize("scheme", ["http", "old"])
def test_no_finalizer_runs_on_a_thread_that_a_caller_waits_for(http, scheme):
    """This is what h5py does: it holds a lock while it reads, and its finalizers need that lock."""
    code = """
        import gc, sys, threading, modfs, released_plugin
        lock, ended = threading.RLock(), []

        class Cycle:
            def __init__(self):
                self.itself = self

            def __del__(self):
                with lock:
                    ended.append(modfs.exists(sys.argv[1]))

        modfs.register(released_plugin.plugin)
        modfs.stat(sys.argv[1])
        gc.set_threshold(30)
        for _ in range(100):
            with lock:
                Cycle()
                modfs.invalidate()
                modfs.read_bytes(sys.argv[1])
        while len(ended) < 100:
            gc.collect()
        print(set(ended))
    """
    assert run_python(code, http.seeded("f", b"x") if scheme == "http" else "old://kept") == "{True}\n"


def test_garbage_is_collected_while_the_loop_is_busy_and_the_thresholds_come_back():
    class Cycle:
        def __del__(self):
            collected.set()

    rest()
    usual = eventually(lambda: gc.get_threshold()[0] < 10**6 and gc.get_threshold())
    collected = threading.Event()
    busy = tasks.Task(workers.run, None, collected.wait, 60).start()
    eventually(lambda: gc.get_threshold() != usual)
    cycle = Cycle()
    cycle.others = [cycle, *([] for _ in range(10 * usual[0]))]
    del cycle
    assert (tasks.wait(busy.wait()), busy.result(), gc.isenabled()) == (True, True, True)
    eventually(lambda: gc.get_threshold() == usual)


def test_a_listing_outlives_the_event_loop_in_which_it_began(mem, tune):
    for number in range(1500):
        mem.fs.write_bytes(mem.url(str(number)), b"")

    async def begin():
        next(entries := mem.fs.scandir(mem.root))
        return entries

    assert len(list(asyncio.run(begin()))) == 1499


def test_callbacks_and_iterators_run_on_the_callers_thread(gs, tmp_path):
    seen = set()

    def urls():
        for number in range(50):
            seen.add(threading.get_ident())
            yield gs.seeded(f"d/{number}", b"x")

    assert len(list(gs.fs.read_many(urls()))) == 50
    gs.fs.copytree(gs.url("d"), tmp_path, progress=lambda info: seen.add(threading.get_ident()))
    assert seen == {threading.get_ident()}


def test_a_plugin_may_be_async_and_use_asyncios_own_streams(http):
    files = {}

    async def stat(path):
        reader, writer = await asyncio.open_connection(*http.server.url.removeprefix("http://").split(":"))
        writer.write(b"GET /nothing HTTP/1.1\r\nHost: h\r\n\r\n")
        assert b"404" in await reader.readline()
        writer.close()
        return Info(size=len(files[path]), version="1")

    async def read(path, request):
        async def pieces():
            for byte in files[path][request.start :][: request.length]:
                yield bytes([byte])

        return Download(info=await stat(path), body=pieces())

    class Upload(AsyncUpload):
        def __init__(self, path, request):
            self.path, self.data = path, b""

        async def write(self, data):
            self.data += data

        async def commit(self):
            files[self.path] = self.data
            return await stat(self.path)

        async def abort(self):
            self.data = b""

    fs = modfs.FileSystem()
    ops = Ops(stat=lambda path: stat(path), read=read, create=Upload, traits=Traits(versions=True))
    fs.register(Plugin(scheme="toy", ops=ops))
    fs.write_text("toy://f", "text")
    assert (fs.read_text("toy://f"), fs.stat("toy://f").size) == ("text", 4)


def test_an_async_op_that_makes_a_blocking_call_gets_an_error_and_no_deadlock():
    async def stat(path):
        return modfs.stat("mem://f")

    fs = modfs.FileSystem()
    fs.register(Plugin(scheme="toy", ops=Ops(stat=stat, read=stat)))
    with pytest.raises(modfs.PluginError, match="blocking call cannot be made on modfs's own loop"):
        fs.stat("toy://f")


def test_a_caller_may_hold_a_log_handlers_lock(http):
    code = """
        import logging, sys, modfs
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        logging.getLogger("modfs").setLevel(logging.DEBUG)
        with logging.root.handlers[0].lock:
            print(modfs.read_bytes(sys.argv[1]))
    """
    first, logged = run_python(code, http.seeded("f", b"data")).splitlines()[:2]
    assert (first, logged[:4]) == ("b'data'", "GET ")


def test_no_finalizer_runs_on_the_loop_as_it_wakes(http):
    url, places = http.seeded("f", b"data"), []

    class Cycle:
        def __del__(self):
            places.append(loop.is_here())

    for margin in range(0, 12, 2):
        eventually(lambda: gc.get_threshold()[0] < 1_000_000)
        gc.collect()
        cycle = Cycle()
        cycle.itself, cycle, filler = cycle, None, []
        while gc.get_count()[0] < gc.get_threshold()[0] - 4 * margin and len(filler) < 5000:
            filler.append([])
        http.fs.stat(url)
    gc.collect()
    assert places == [False] * 6


async def test_a_cancelled_read_gives_back_its_connections(http):
    url = http.seeded("f", noise(6 * MIB))
    http.server.inject(
        lambda request, handle: (http.server.stopping.wait(60), handle(request))[1],
        when=lambda request: not request.headers["range"].startswith("bytes=0-"),
        times=100,
    )
    reading = asyncio.ensure_future(http.fs.aio.read_bytes(url))
    await asyncio.to_thread(eventually, lambda: gates.connections.used > 1)
    reading.cancel()
    await asyncio.to_thread(eventually, lambda: not gates.connections.used, 3)
    assert http.fs.stats()["retries"] == 0


async def test_s3_credentials_are_kept_although_their_first_caller_was_cancelled(s3):
    calls, may_end = [], threading.Event()

    def fetch():
        calls.append(None)
        may_end.wait(30)
        return {"access_key_id": "a", "secret_access_key": "b"}

    fs, url = s3.filesystem({"credentials": fetch}), s3.seeded("f", b"data")
    reading = asyncio.ensure_future(fs.aio.read_bytes(url))
    await asyncio.to_thread(eventually, lambda: calls)
    reading.cancel()
    await asyncio.wait([reading])
    may_end.set()
    await asyncio.to_thread(rest)
    assert (await fs.aio.read_bytes(url), len(calls)) == (b"data", 1)


def test_local_work_stays_on_one_thread_while_the_process_is_busy(monkeypatch):
    looks, started = [], []

    def racing_clock():
        looks.append(None)
        return 1000 * len(looks)

    async def work(number):
        started.append(number)
        if number == 0:
            enough = len(looks) + 10  # Each look at the clock is a chance to start another item.
            eventually(lambda: len(looks) > enough)
        return len(started)

    monkeypatch.setattr(mapping, "cpu_clock", racing_clock)
    assert list(mapping.as_completed(work, range(50), 1, is_inline=True)) == [(n, n + 1) for n in range(50)]


def test_local_work_gets_more_threads_while_the_process_waits(monkeypatch):
    monkeypatch.setattr(mapping, "cpu_clock", lambda: 0)
    together = threading.Barrier(3, timeout=30)

    async def work(number):
        if number in (0, 40, 41):
            together.wait()
        return 1 / (number - 7)

    outcomes = dict(mapping.as_completed(work, range(50), 1, is_inline=True))
    assert list(outcomes) == list(range(50)) and not together.broken
    assert [number for number, each in outcomes.items() if isinstance(each, Exception)] == [7]
