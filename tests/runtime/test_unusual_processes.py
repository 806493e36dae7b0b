"""modfs in processes that are not like the usual one, and beside servers that have gone silent."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import modfs
from modfs._runtime import gates
from modfs._store import part_memory
from modfs_conformance._servers import faults
from modfs_conformance._servers.web import WebServer
from support import MIB, eventually, finish, is_part, make, noise, run_python, start_python

pytestmark = pytest.mark.usefixtures("children_hedge")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and its loader")


@pytest.fixture
def silent():
    with WebServer() as server:
        server.release = threading.Event()
        server.inject(lambda request, handle: (server.release.wait(120), handle(request))[1], times=10**6)
        yield server
        server.release.set()


@pytest.mark.parametrize("door", ["aio", "fsspec", "threads"])
async def test_a_silent_server_delays_only_its_own_calls(silent, http, tmp_path, door):
    fs, threads = modfs.FileSystem(timeout=120), ThreadPoolExecutor(300)
    read = {
        "aio": fs.aio.read_bytes,
        "fsspec": fs.as_fsspec()._cat_file,
        "threads": lambda url: asyncio.wrap_future(threads.submit(fs.read_bytes, url)),
    }[door]
    stuck = [asyncio.ensure_future(read(f"{silent.url}/{number}")) for number in range(300)]
    await asyncio.to_thread(eventually, lambda: len(silent.log) >= 256)
    for url in (http.seeded("f", b"fine"), "mem://fine", str(tmp_path / "f")):
        if not url.startswith("http"):
            await fs.aio.write_bytes(url, b"fine")
        assert await fs.aio.read_bytes(url) == b"fine"
    assert not any(task.done() for task in stuck)
    silent.release.set()
    assert {type(result) for result in await asyncio.gather(*stuck, return_exceptions=True)} == {
        FileNotFoundError
    }
    threads.shutdown()


async def test_many_awaited_tree_copies_with_an_executor(tmp_path):
    executor, ready = ThreadPoolExecutor(2), threading.Event()
    for _ in range(2):
        executor.submit(ready.wait)
    for number in range(300):
        (tmp_path / f"in{number}").mkdir()
        (tmp_path / f"in{number}/file").write_bytes(b"x")
    copies = asyncio.gather(
        *(
            modfs.aio.copytree(tmp_path / f"in{n}", tmp_path / f"out{n}", executor=executor)
            for n in range(300)
        )
    )
    await asyncio.to_thread(eventually, lambda: executor._work_queue.qsize() >= 50)
    ready.set()
    await copies
    assert len(list(tmp_path.glob("out*/file"))) == 300


def test_writers_share_one_budget_and_one_thread_can_fill_them_all(gs, tune, monkeypatch):
    tune(all_uploads_bytes=24 * MIB)
    monkeypatch.setattr(gates.upload_memory, "size", 12 * MIB)
    fs, budget, peaks = gs.filesystem({"part_size": 5 * MIB}), part_memory._budget, []
    before = budget.filling_bytes

    def note(request, handle):
        peaks.append(budget.filling_bytes - before + gates.upload_memory.used)
        return handle(request)

    gs.server.inject(note, when=is_part, times=10**6)
    files = [fs.open(gs.url(str(number)), "wb") for number in range(12)]
    for start in range(0, 7 * MIB, MIB):
        for number, file in enumerate(files):
            file.write(noise(8 * MIB)[start + number :][:MIB])
    assert budget.file is not None
    files.pop().abort()
    for number, file in enumerate(files):
        file.close()
        assert fs.read_bytes(gs.url(str(number))) == noise(8 * MIB)[number:][: 7 * MIB]
    eventually(lambda: (budget.file, budget.filling_bytes) == (None, before))
    assert max(peaks) <= 24 * MIB


def test_uploads_to_a_silent_bucket_do_not_use_up_the_budget_of_others(gs, s3, monkeypatch):
    monkeypatch.setattr(gates.upload_memory, "size", 16 * MIB)
    gs.server.inject(lambda r, handle: (gs.server.stopping.wait(120), handle(r))[1], when=is_part, times=9)
    stuck = gs.filesystem(timeout=120).open(gs.url("f"), "wb")
    stuck.write(noise(9 * MIB))
    assert s3.fs.write_bytes(s3.url("f"), noise(17 * MIB)).size == 17 * MIB
    stuck.abort()


@pytest.mark.parametrize("item", [b"<a/>", b"[],"])
def test_a_listing_of_millions_of_tiny_items_is_refused_unparsed(gs, s3, item):
    store = s3 if item[:1] == b"<" else gs
    store.server.inject(faults.status(200, item * 2_100_000))
    with pytest.raises(OSError, match="more than 2000000 tags or values"):
        store.fs.listdir(store.root)


@linux_only
def test_a_limit_on_address_space_leaves_room_for_the_program():
    code = """
        import asyncio, resource, sys, modfs
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        async def main():
            return await asyncio.gather(*(modfs.aio.read_bytes(f"{sys.argv[1]}/f?{n}") for n in range(200)))
        print(set(asyncio.run(main())), len(bytearray(600 << 20)) >> 20)
    """
    with WebServer(latency=0.1) as server:
        server.put("f", b"data")
        assert run_python(code, server.url) == "{b'data'} 600\n"


@linux_only
def test_https_beside_an_openssl_that_is_loaded_globally(gs_tls):
    code = """
        import os, sys
        sys.setdlopenflags((usual := sys.getdlopenflags()) | os.RTLD_GLOBAL)
        import ssl
        sys.setdlopenflags(usual)
        import modfs
        print(modfs.read_text(sys.argv[1]))
    """
    assert run_python(code, gs_tls.seeded("f", b"data"), env=gs_tls.environment) == "data\n"


def test_a_pycurl_that_cannot_be_used_is_named_with_its_version(tmp_path):
    (tmp_path / "pycurl.py").touch()  # Old releases are a single module.
    code = """
        import sys, modfs
        sys.path.insert(0, sys.argv[1])
        try:
            modfs.read_bytes("http://127.0.0.1:9/f")
        except modfs.PluginError as error:
            print(error)
    """
    assert "pycurl 7.49 or later from PyPI, and found pycurl 7." in run_python(code, tmp_path)


@pytest.mark.parametrize(
    "order", ["patch_all(); import modfs", "import modfs; modfs.exists('mem://x'); patch_all()"]
)
def test_under_gevent_other_greenlets_run_and_timeouts_fire(silent, gs, order):
    code = f"""
        from gevent.monkey import patch_all
        {order}
        import gevent, random, sys
        silent, root = sys.argv[1:]

        def job(number):
            data = random.Random(number).randbytes(9 << 20 if number < 2 else 300_000)
            modfs.write_bytes(url := f"{{root}}/{{number}}", data)
            with modfs.open(url, "rb") as file:
                return [file.read(), *modfs.read_many([url] * 3)] == [data] * 4

        stuck = gevent.spawn(modfs.read_bytes, silent + "/a")
        print(all(each.get() for each in [gevent.spawn(job, number) for number in range(20)]), stuck.ready())
        print(gevent.with_timeout(0.1, modfs.read_bytes, silent + "/b", timeout_value="gevent's"))
        try:
            modfs.FileSystem(timeout=0.2).read_bytes(silent + "/c")
        except TimeoutError:
            print("ours")
    """
    assert run_python(code, silent.url, gs.root, env=gs.environment) == "True False\ngevent's\nours\n"


def test_under_gevent_no_two_real_threads_meet_at_a_module_lock(tmp_path):
    # The first import lasts until the second thread has come as far as it can, to one lock or the other.
    (tmp_path / "slow.py").write_text("import __main__; __main__.inside.release(); __main__.met.acquire()")
    code = """
        from gevent.monkey import patch_all
        patch_all()
        import sys
        from modfs import _imports
        from modfs._runtime import threads
        sys.path.insert(0, sys.argv[1])
        inside, met, done = locks = [threads.new_lock() for _ in range(3)]
        for lock in locks:
            lock.acquire()

        def note(frame, event, function):
            is_ours = event == "c_call" and getattr(function, "__self__", None) is _imports._one_at_a_time
            if is_ours or frame.f_code.co_qualname == "_ModuleLock.acquire":
                sys.setprofile(None)
                print("ours" if is_ours else "gevent's")
                met.release()

        def second():
            inside.acquire()
            sys.setprofile(note)
            _imports.import_module("slow")
            done.release()

        threads.try_to_start(second)
        _imports.import_module("slow")
        done.acquire()
    """
    assert run_python(code, tmp_path) == "ours\n"


def test_under_gevent_many_greenlets_can_use_the_bridge():
    code = """
        from gevent.monkey import patch_all
        patch_all()
        import gevent, modfs
        def write(number):
            for n in range(30):
                modfs.write_bytes(f"memory:///d/{number}-{n}", b"x")
        gevent.joinall([gevent.spawn(write, number) for number in range(40)], raise_error=True)
        print(len(modfs.listdir("memory:///d")))
    """
    assert run_python(code) == "1200\n"


def test_a_finalizer_writes_a_file_as_python_shuts_down(gs):
    code = """
        import sys, modfs

        class Late:
            def __del__(self, write=modfs.FileSystem().write_bytes, url=sys.argv[1]):
                write(url, b"late")

        Late.__del__.__defaults__[0](sys.argv[1], b"early")
        late = Late()
    """
    run_python(code, gs.url("f"), env=gs.environment)
    assert gs.fs.read_bytes(gs.url("f")) == b"late"


WAITS = {
    "a call": "fs.read_bytes(url)",
    "gevent": "import gevent; gevent.get_hub(); fs.read_bytes(url)",
    "an executor": "fs.copytree(folder, folder + '2', executor=Stuck())",
    "a shared computation": "start(cache.get_or_compute, 1, compute); began.wait(); "
    "start(fs.stat, url); cache.get_or_compute(1, compute)",
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_signal_that_another_thread_receives_ends_a_call(silent, tmp_path, wait):
    """The system may choose any thread, as it does for a process that is stopped when the signal comes."""
    code = f"""
        import concurrent.futures, modfs, modfs.cache, signal, sys, threading
        def start(function, *args):
            threading.Thread(target=function, args=args, daemon=True).start()
        def receive():
            sys.stdin.readline()
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        def compute(*key):
            began.set()
            threading.Event().wait()
        class Stuck(concurrent.futures.Executor):
            def submit(self, *job):
                start(fs.stat, url)
                return concurrent.futures.Future()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        start(receive)
        fs, (url, folder) = modfs.FileSystem(timeout=600), sys.argv[1:]
        cache, began = modfs.cache.ExpiringLRUCache(60), threading.Event()
        try:
            {WAITS[wait]}
        except KeyboardInterrupt:
            print("interrupted")
    """
    make(tmp_path, "source/f")
    job = start_python(code, f"{silent.url}/f", tmp_path / "source")
    eventually(lambda: silent.log)
    print(file=job.stdin, flush=True)
    assert finish(job, timeout=30) == ("interrupted\n", "")
