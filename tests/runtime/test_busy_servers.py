"""One busy, slow or silent server harms neither its own callers nor anyone else's."""

import asyncio
import socket
import sys
import threading

import pytest

import modfs
from modfs._runtime import gates, watching
from modfs._store import retry
from modfs.plugin import Info, Ops, Plugin, TransientError
from modfs_conformance._servers import faults
from modfs_conformance._servers.base import Reply
from support import MIB, eventually


async def test_a_silent_server_with_many_buckets_delays_no_other_call(http):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        fs = modfs.FileSystem(timeout=600, options={"s3": {"endpoint": endpoint}})
        urls = [f"s3://silent-{bucket}/{number}" for bucket in range(12) for number in range(130)]
        stuck = [
            asyncio.ensure_future(read(url)) for url in urls for read in (fs.aio.read_bytes, fs.aio.read_text)
        ]
        await asyncio.to_thread(eventually, lambda: gates.connections.used > 900 and gates.threads.used > 200)
        for read in (http.fs.aio.read_bytes, http.fs.aio.read_text):
            assert len(await asyncio.wait_for(read(http.seeded("f", b"fine")), 30)) == 4
        for task in stuck:
            task.cancel()
        await asyncio.wait(stuck)
        await asyncio.to_thread(eventually, lambda: (gates.connections.used, gates.threads.used) == (0, 0))


def test_a_refusal_throttles_only_its_own_bucket(gs, pauses):
    gs.server.inject(faults.status(429), faults.status(404), when=lambda request: "/b/hot/" in request.path)
    with pytest.raises(FileNotFoundError):
        gs.fs.write_bytes("gs://hot/status", b"ok")
    throttles = [gs.fs._engine.locate(url).channel.requests for url in ("gs://hot/status", gs.url("f"))]
    assert [each.is_narrowed for each in throttles] == [True, False]


@pytest.mark.parametrize("is_queued", [True, False])
def test_time_in_our_own_queue_does_not_count_against_the_timeout(pauses, monkeypatch, is_queued):
    now, failures = [0.0], iter(range(3))
    monkeypatch.setattr(retry, "clock", lambda: now[0])

    def stat(path):
        now[0] += 100
        watching.note_queued(100 * is_queued)
        if next(failures, None) is not None:
            raise TransientError("busy")
        return Info(size=1)

    fs = modfs.FileSystem(timeout=30)
    fs.register(Plugin(scheme="busy", ops=Ops(stat=stat, read=stat)))
    if is_queued:
        assert fs.stat("busy://f").size == 1
    else:
        with pytest.raises(OSError, match="gave up after try 2"):
            fs.stat("busy://f")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of unsent bytes")
def test_an_upload_that_a_slow_link_takes_steadily_does_not_time_out():
    """libcurl hands the whole body to the kernel at once, so its own progress says nothing."""

    def receive(listener):
        with listener.accept()[0] as link:
            received = b""
            while len(received.partition(b"\r\n\r\n")[2]) < 200_000 and (piece := link.recv(4000)):
                received += piece
                threading.Event().wait(0.05)
            link.sendall(b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 0\r\n\r\n')

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        threading.Thread(target=receive, args=(listener,), daemon=True).start()
        fs = modfs.FileSystem(
            timeout=1, options={"s3": {"endpoint": f"http://127.0.0.1:{listener.getsockname()[1]}"}}
        )
        assert (fs.write_bytes("s3://box/a", bytes(200_000)).size, fs.stats()["retries"]) == (200_000, 0)


def test_an_upload_that_fails_while_it_begins_is_not_left_open(s3):
    s3.server.inject(lambda *_: Reply(403), when=lambda request: "partNumber" in request.query)
    with pytest.raises(PermissionError):
        s3.fs.write_bytes(s3.url("f"), bytes(9 * MIB))
    eventually(lambda: s3.unfinished() == 0)


def test_a_replaced_plugin_is_closed_with_its_filesystem():
    closed = []
    with modfs.FileSystem() as fs:
        for name in ("old", "new"):
            ops = Ops(stat=lambda path: Info(size=0), read=print, close=lambda name=name: closed.append(name))
            fs.register(Plugin(scheme="toy", ops=ops), replace=True)
            fs.stat("toy://f")
    assert sorted(closed) == ["new", "old"]
