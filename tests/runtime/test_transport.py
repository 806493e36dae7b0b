"""Signals, forks, outages, limits and odd servers."""

import contextlib
import datetime
import json
import os
import socket
import struct
import subprocess
import sys
import threading

import loopback_only
import pytest
import trustme

import modfs
from modfs._runtime import gates
from modfs_conformance._servers import faults
from modfs_conformance._servers.web import WebServer
from support import MIB, ROOT, eventually, noise, race, raw_server, read_head, run_python, starts_at

DATA = noise(3 * MIB)


@pytest.mark.parametrize(
    ("store", "moments", "least"), [("gs", "every", 500), ("gs_tls", "random", 50), ("file", "random", 10)]
)
@pytest.mark.usefixtures("children_hedge")
def test_signals_and_forks_at_any_moment(request, store, moments, least):
    store = request.getfixturevalue(store)
    command = [sys.executable, ROOT / "tests/interruptions.py", store.root, moments, "150"]
    done = subprocess.run(command, env={**os.environ, **store.environment}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > least


@pytest.mark.parametrize("nth_import", [1, 8, 60])
def test_a_child_forked_during_the_first_use_of_a_scheme_can_use_it(s3, nth_import):
    code = """
        import itertools, os, signal, sys, threading
        import modfs

        imports, is_loading, is_forking = itertools.count(1), threading.Event(), threading.Event()

        def linger(event, args):
            if event == "exec" and args[0].co_name == "<module>" and next(imports) == int(sys.argv[2]):
                is_loading.set()
                is_forking.wait()
            elif event == "os.fork":
                is_forking.set()

        sys.addaudithook(linger)
        threading.Thread(target=lambda: modfs.read_bytes(sys.argv[1])).start()
        is_loading.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(modfs.read_bytes(sys.argv[1]) != b"data")
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, s3.seeded("f", b"data"), nth_import, env=s3.environment) == "0\n"


@pytest.mark.parametrize("store", ["gs_tls", "s3", "az", "http", "file", "mem"])
def test_a_fork_would_wait_for_each_import_that_a_call_makes(request, store, tmp_path):
    code = """
        import json, sys
        import modfs
        from modfs._imports import _blocks, turn

        def note(event, args):
            is_module = event == "exec" and args[0].co_name == "<module>" and args[0].co_filename[0] != "<"
            if is_module and not any(lock._is_owned() for lock in (turn, *_blocks.copy())):
                print(args[0].co_filename)

        sys.addaudithook(note)
        url, folder, options = sys.argv[1:]
        modfs.configure(options=json.loads(options), disk_cache=folder + "/cache")
        if not url.startswith("http"):
            for name in ("a.txt", "a.gz", "a.bz2", "a.xz", "a.zst"):
                modfs.write_text(f"{url}/{name}", "text", compression="infer")
                modfs.read_text(f"{url}/{name}", compression="infer")
            modfs.write_bytes(f"{url}/f", bytes(20 << 20))
            modfs.sync(url, folder + "/tree")
            modfs.copytree(folder + "/tree", url + "/tree")
            modfs.rename(url + "/tree", url + "/moved")
            modfs.glob(url + "/**/*.txt")
            modfs.rmtree(url + "/moved")
        if url.startswith(("s3", "az")):
            modfs.signed_url(f"{url}/f")
        with modfs.open(f"{url}/f", "rb") as file:
            file.read()
        modfs.copy(f"{url}/f", folder + "/copy")
        modfs.Path(url, "f").stat(), modfs.gfile.exists(f"{url}/f"), modfs.as_fsspec().cat(f"{url}/f")
        modfs.schemes()
    """
    store = request.getfixturevalue(store)
    if store.scheme == "http":
        store.put("f", b"data")
    options = json.dumps({store.scheme: store.options})
    assert run_python(code, store.root, tmp_path, options) == ""


def test_an_address_that_has_answered_gets_the_whole_timeout_and_another_does_not(pauses):
    fs = modfs.FileSystem(timeout=300)
    with WebServer() as server:
        server.put("f", b"data")
        fs.read_bytes(f"{server.url}/f")
    for filesystem, seconds in (
        (fs, pytest.approx(300, abs=10)),
        (modfs.FileSystem(), pytest.approx(1.2, abs=0.5)),
    ):
        pauses.clear()
        with pytest.raises(ConnectionRefusedError):
            filesystem.read_bytes(f"{server.url}/g")
        assert sum(pauses) == seconds


def test_a_large_read_fetches_its_ranges_at_once(gs):
    url, barrier = gs.seeded("f", noise(20 * MIB)), threading.Barrier(8, timeout=30)
    for cache_bytes in (None, 0, MIB):
        together = lambda request, handle: (barrier.wait(), handle(request))[1]  # noqa: E731
        gs.server.inject(together, times=8, when=lambda request: not starts_at(0)(request))
        assert gs.filesystem(cache_bytes=cache_bytes).read_bytes(url) == noise(20 * MIB)
    assert gs.fetched == 60 * MIB


def test_no_python_runs_during_a_large_transfer(gs_tls):
    code = """
        import modfs, sys
        from modfs._runtime import curl

        def perform(handle, real=curl.Handle.perform):
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
            try:
                return real(handle)
            finally:
                sys.setprofile(None)

        calls, curl.Handle.perform = [], perform
        with modfs.configure(prefetch=False).open(sys.argv[1], "rb") as file:
            file.read_at(1 << 20, 1 << 20)
        print(calls == ["perform"])
    """
    assert run_python(code, gs_tls.seeded("f", DATA), env=gs_tls.environment) == "True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_low_limit_on_descriptors_leaves_some_for_the_program():
    code = """
        import os, resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        import modfs
        for url in sys.argv[1:]:
            assert modfs.as_fsspec().cat_ranges([f"{url}/f?{n}" for n in range(200)], 0, 2) == [b"da"] * 200
        print(len(os.listdir("/proc/self/fd")) < 140, len(os.listdir("/proc/self/task")) < 50)
    """
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(WebServer(latency=0.05)) for _ in range(4)]
        for server in servers:
            server.put("f", b"data")
        assert run_python(code, *(server.url for server in servers)) == "True True\n"


def test_idle_connections_are_closed(http, tune):
    assert race(4, lambda index: http.fs.read_bytes(http.seeded(str(index), b"x"))) == [b"x"] * 4
    assert http.server._server.connections
    tune(connection_idle_seconds=0)
    eventually(lambda: not http.server._server.connections)


def test_a_request_that_nobody_wants_any_more_is_ended(gs):
    urls, entered = [gs.seeded(name, DATA) for name in "ab"], threading.Event()
    gs.server.inject(
        faults.stall(gs.server.stopping, entered), when=lambda request: request.path.endswith("/b")
    )
    results = gs.fs.read_many(urls)
    assert (next(results), entered.wait(30)) == (DATA, True)
    del results
    eventually(lambda: not gates.connections.used)
    assert gs.fs.stats()["retries"] == 0


@pytest.mark.parametrize(
    ("start", "again"),
    [
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n", b"More: yes\r\n"),
    ],
    ids=["interim replies", "trailers"],
)
def test_a_reply_that_never_ends(start, again):
    def answer(handler):
        read_head(handler)
        with contextlib.suppress(OSError):
            handler.request.sendall(start)
            while not threading.Event().wait(0.02):
                handler.request.sendall(again)

    with raw_server(answer) as url, pytest.raises(TimeoutError):
        modfs.FileSystem(timeout=0.2).read_bytes(url)


@pytest.mark.parametrize(
    "fault",
    [
        faults.status(200, b"data", Content_Length="9" * 5000, Connection="close"),
        faults.status(503, Retry_After="9" * 5000),
        faults.status(206, bytes(MIB), Content_Range=f"bytes 0-{MIB - 1}/{10**17}"),
        faults.status(206, bytes(MIB), Content_Range=f"bytes 0-{MIB - 1}/{10**20}"),
    ],
    ids=["length", "retry-after", "size", "larger size"],
)
def test_an_absurd_number_is_an_oserror(http, fault, pauses):
    http.server.inject(fault, times=99)
    with pytest.raises(OSError):
        http.filesystem(timeout=0.2).read_bytes(http.url("f"))


@pytest.mark.parametrize("date", ["99999999 Jan 2020 00:00:00 GMT", "01 Jan 2020 00:00:00 +" + "9" * 30])
def test_an_absurd_date_is_unknown(http, date):
    url = http.seeded("f", b"data")
    http.server.inject(
        *(faults.with_headers(last_modified=f"Wed, {text}") for text in (date, "01 Jan 2020 00:00 GMT"))
    )
    assert http.filesystem().stat(url).mtime is None
    assert http.fs.stat(url).mtime == datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC).timestamp()


def test_a_surplus_reply_does_not_become_the_next_file(pauses):
    connections = []

    def answer(handler):
        while line := handler.rfile.readline():
            read_head(handler)
            connections.append(handler.request)
            handler.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handler.request.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n" + line.split()[1])

    with raw_server(answer) as url:
        for number in range(10):
            assert modfs.read_text(f"{url}/{number}") == f"/{number}"
            connections[-1].sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nsurplus")


def test_a_redirect_is_asked_once_and_again_when_its_target_expires(http):
    with WebServer() as elsewhere:
        elsewhere.put("f", DATA)
        http.server.inject(faults.status(302, Location=f"{elsewhere.url}/f"), times=99)
        with http.filesystem({"headers": {"X-Key": "secret"}}, prefetch=False).open(
            http.url("f"), "rb"
        ) as file:
            assert [file.read_at(at, 9) for at in (MIB, 2 * MIB)] == [DATA[MIB:][:9], DATA[2 * MIB :][:9]]
            assert http.requests == 1
            elsewhere.inject(faults.status(403))
            assert (file.read_at(-9, 9), http.requests) == (DATA[-9:], 2)
        assert not any("x-key" in request.headers for request in elsewhere.log)


def test_a_large_file_on_a_server_with_no_ranges(http, tune):
    tune(unranged_bytes=MIB)
    http.server.inject(faults.ignore_range, times=99)
    assert (http.fs.read_bytes(http.seeded("f", DATA)), http.requests) == (DATA, 2)


@pytest.mark.usefixtures("no_proxies")
def test_no_proxy_takes_a_cidr_range(http, monkeypatch):
    with WebServer() as proxy:
        proxy.inject(faults.status(200, b"by proxy"))
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        for ranges, expected in (("127.9.0.0/16", b"by proxy"), ("127.0.0.0/8", b"data")):
            monkeypatch.setenv("NO_PROXY", ranges)
            assert modfs.FileSystem().read_bytes(http.seeded("f", b"data")) == expected


@pytest.mark.usefixtures("no_proxies")
def test_a_socks_proxy(monkeypatch):
    asked = []

    def socks(handler):
        handler.rfile.read(handler.rfile.read(2)[1])
        handler.request.sendall(b"\5\0")
        asked.append(struct.unpack("!4x4sH", handler.rfile.read(10)))
        handler.request.sendall(b"\5\0\0\1" + bytes(6))
        read_head(handler)
        handler.request.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndata")

    with raw_server(socks) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.replace("http", "socks5"))
        assert modfs.read_bytes("http://127.0.0.1:1/f") == b"data"
    assert asked == [(socket.inet_aton("127.0.0.1"), 1)]


def test_aws_bundles_add_to_the_default_trust(tls, tmp_path, monkeypatch):
    bundle = os.environ["SSL_CERT_FILE"]
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    trustme.CA().cert_pem.write_to_path(tmp_path / "unrelated.pem")
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {bundle}\n")
    with WebServer(tls=tls) as server:
        server.put("b/f", b"data")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(OSError, match="cannot trust"):
            modfs.FileSystem().read_bytes("s3://b/f")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        assert modfs.FileSystem().read_bytes("s3://b/f") == b"data"
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "unrelated.pem"))
        monkeypatch.setattr("certifi.where", lambda: bundle)  # the server's CA plays a public one
        assert modfs.FileSystem().read_bytes(f"{server.url}/b/f") == b"data"


@pytest.mark.usefixtures("no_proxies")
def test_the_guard_stops_libcurl_before_it_connects(http, monkeypatch):
    monkeypatch.setattr(loopback_only, "is_local", lambda host: False)  # so that loopback plays the outside
    with pytest.raises(modfs.PluginError, match="may not reach"):
        http.fs.read_bytes(http.seeded("f", b"data"))
    assert (loopback_only.refused.pop(), http.requests) == ("127.0.0.1", 0)
