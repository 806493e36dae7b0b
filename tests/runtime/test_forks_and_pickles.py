"""Forks, pickles, signals and exits."""

import multiprocessing
import os
import pickle
import signal
import threading

import pytest

import modfs
from modfs_conformance._servers import faults
from modfs_conformance._servers.gcs import GcsServer
from support import MIB, eventually, finish, is_commit, is_part, noise, run_python, start_python

DATA = noise(3 * MIB)


def read_on(job):
    fs, url, file = job
    return (
        file.read(10),
        fs.read_bytes(url, -10),
        modfs.FileSystem(options=fs._engine.settings.options).stat(url).size,
    )


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_pool_of_any_kind(remote, method):
    url = remote.seeded("f", DATA)
    with remote.fs.open(url, "rb") as file, multiprocessing.get_context(method).Pool(1) as pool:
        file.read(MIB)
        assert pool.apply_async(read_on, [(remote.fs, url, file)]).get(60) == (
            DATA[MIB:][:10],
            DATA[-10:],
            len(DATA),
        )


FORKS = """
    import faulthandler, os, random, sys, threading, warnings, zlib
    import modfs
    warnings.simplefilter("ignore", DeprecationWarning)
    url, count = sys.argv[1], int(sys.argv[2])
    fs = modfs.FileSystem(cache_bytes="2MiB", metadata_ttl=0.01)
    data = fs.read_bytes(url)
    stop, errors = threading.Event(), []
    threading.excepthook = errors.append

    def scan():
        while not stop.is_set():
            with fs.open(url, "rb") as file:
                assert b"".join(iter(lambda: file.read(30_000), b"")) == data

    def upload():
        while not stop.is_set() and not url.startswith("http"):
            assert fs.write_bytes(url + "-out", data * 3).size == 3 * len(data)

    threads = [threading.Thread(target=work) for work in (scan, scan, upload)]
    for thread in threads: thread.start()
    inherited = fs.open(url, "rb")
    for index in range(count):
        start = inherited.seek(random.Random(index).randrange(len(data) - 9))
        if not (child := os.fork()):
            import signal; signal.alarm(60)
            fine = inherited.read(9) == data[start:start + 9]
            fine &= fs.read_bytes(url, start // 2, 9) == data[start // 2:][:9]
            os._exit(0 if fine else 1)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    for thread in threads: thread.join()
    print(errors, fs.stats()["retries"])
"""


@pytest.mark.usefixtures("children_hedge")
def test_200_forks_under_load_over_tls(tls):
    with GcsServer("b", tls=tls) as server:
        server.put("b/f", DATA)
        assert run_python(FORKS, "gs://b/f", 200, env={"STORAGE_EMULATOR_HOST": server.url}) == "[] 0\n"


@pytest.mark.parametrize("store", ["s3", "http"])
@pytest.mark.usefixtures("children_hedge")
def test_forks_under_load(request, store):
    store = request.getfixturevalue(store)
    assert run_python(FORKS, store.seeded("f", DATA), 20, env=store.environment) == "[] 0\n"


def test_a_child_never_touches_its_parents_upload(writable):
    code = """
        import gc, modfs, os, sys
        with modfs.open(sys.argv[1], "wb") as file:
            file.write(b"a" * 9_000_000 + b"b")
            file.write(b"c")
            for leave in (file.close, file.abort, lambda: 1 / 0, lambda: None):
                if not (child := os.fork()):
                    try: file.write(b"child")
                    except OSError as error: print("parent process" in str(error), flush=True)
                    leave()
                    sys.exit()
                os.waitpid(child, 0)
        print(modfs.read_bytes(sys.argv[1]) == b"a" * 9_000_000 + b"bc")
    """
    out, err = finish(start_python(code, writable.url("f"), env=writable.environment))
    assert (out.split(), "never closed" in err) == (["True"] * 5, False)


def test_a_plugin_is_connected_again_in_a_child(tmp_path):
    code = """
        import modfs, os, sys
        from modfs.plugin import *
        def connect(context):
            owner = os.getpid()
            return Ops(stat=lambda path: Info(size=int(owner == os.getpid())), read=print)
        modfs.register(Plugin(scheme="toy", ops=connect))
        modfs.write_text("mem://f", "kept")
        modfs.stat("toy://a")
        if os.fork(): os.wait()
        else: print(modfs.stat("toy://b").size, modfs.read_text("mem://f"))
    """
    assert run_python(code) == "1 kept\n"


def test_a_readers_pickle_is_small_and_keeps_its_version(remote):
    with remote.fs.open(remote.seeded("f", DATA), "rb") as file:
        file.read(2 * MIB)
        frozen = pickle.dumps(file)
    assert len(frozen) < 2000
    assert pickle.loads(pickle.dumps(pickle.loads(frozen))).read() == DATA[2 * MIB :]
    remote.put("f", DATA[::-1])
    remote.fs.invalidate()
    clone = pickle.loads(frozen)
    with pytest.raises(modfs.FileChangedError):
        clone.read()


def test_a_text_reader_keeps_its_options(mem):
    modfs.write_text(url := mem.url("f.gz"), "één\r\ntwee\r\n", "utf-16", newline="", compression="gzip")
    with modfs.open(url, encoding="utf-16", errors="replace", newline="", compression="infer") as file:
        file.readline()
        clone = pickle.loads(pickle.dumps(file))
    assert (clone.read(), clone.encoding, clone.errors) == ("twee\r\n", "utf-16", "replace")


def test_unpickled_copies_share_one_cache(gs):
    frozen = pickle.dumps(gs.filesystem(metadata_ttl=600, cache_bytes=12_345_678))
    code = """
        import gc, pickle, sys
        for _ in range(3):
            fs = pickle.loads(pickle.dumps(pickle.loads(bytes.fromhex(sys.argv[1]))))
            print(fs.read_text(sys.argv[2]), "12345678" in repr(fs))
            del fs; gc.collect()
    """
    assert run_python(code, frozen.hex(), gs.seeded("f", b"data")) == "data True\n" * 3
    assert (gs.requests, len(frozen) < 1000) == (1, True)


WRITE = "import modfs, sys; modfs.write_bytes(sys.argv[1], b'n' * 17_000_000)"


@pytest.mark.parametrize(
    ("moment", "is_handled"), [(bool, True), (is_part, True), (is_commit, False), (is_commit, True)]
)
@pytest.mark.parametrize("store", ["gs", "minio"])
def test_kill_9_during_an_upload(request, store, moment, is_handled):
    cloud = request.getfixturevalue(store)

    def kill(request, handle):
        reply = handle(request) if is_handled else faults.reset(request, handle)
        writer.kill()
        writer.wait()
        return reply

    url = cloud.seeded("f", b"old")
    cloud.server.inject(kill, when=moment)
    writer = start_python(WRITE, url, env=cloud.environment)
    assert writer.wait(60) == -signal.SIGKILL
    assert cloud.fs.read_bytes(url) == (b"n" * 17_000_000 if moment is is_commit and is_handled else b"old")


@pytest.mark.parametrize("call", ["write", "utime", "fsync", "link", "replace", "close"])
def test_kill_9_at_each_step_of_a_local_write(tmp_path, call):
    (tmp_path / "f").write_bytes(b"old")
    code = f"import modfs, os; modfs.stat('.'); os.{call} = lambda *a, **k: os.kill(os.getpid(), 9); {WRITE}"
    assert start_python(code, tmp_path / "f").wait(60) == -signal.SIGKILL
    assert (tmp_path / "f").read_bytes() == (b"n" * 17_000_000 if call == "close" else b"old")


@pytest.mark.parametrize("length", [100, 2 * MIB])
def test_ctrl_c_returns_and_leaves_the_cache_usable(http, length):
    code = """
        import modfs, signal, sys, zlib
        signal.signal(signal.SIGINT, signal.default_int_handler)
        file = modfs.FileSystem(timeout=600).open(sys.argv[1], "rb")
        try: file.read_at(1 << 20, int(sys.argv[2]))
        except KeyboardInterrupt: print("interrupted", flush=True)
        input()
        print(zlib.crc32(file.read()))
    """
    entered, gate = threading.Event(), threading.Event()
    http.server.inject(faults.stall(gate, entered), when=lambda request: len(http.server.log) > 1)
    child = start_python(code, http.seeded("f", DATA), length)
    assert entered.wait(60)
    child.send_signal(signal.SIGINT)
    assert child.stdout.readline() == "interrupted\n"
    gate.set()
    import zlib

    assert child.communicate("\n", 60)[0] == f"{zlib.crc32(DATA)}\n"


def test_exit_does_not_wait_for_stalled_requests(gs):
    code = """
        import modfs, sys
        modfs.configure(timeout=600)
        reader = modfs.open(sys.argv[1], "rb")
        for _ in range(60): reader.read(4096)
        writer = modfs.open(sys.argv[1], "wb")
        writer.write(bytes(10_000_000))
        input()
    """
    silence = lambda request, handle: gs.server.stopping.wait(600) and faults.reset(request, handle)  # noqa: E731
    gs.server.inject(silence, when=lambda r: len(gs.server.log) > 1 and r.method != "POST", times=999)
    child = start_python(code, gs.seeded("f", DATA), env=gs.environment)
    eventually(lambda: any(map(is_part, gs.server.log)))
    assert "never closed" in child.communicate("\n", 30)[1]
    assert child.returncode == os.EX_OK
