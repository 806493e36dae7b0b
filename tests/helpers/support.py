import contextlib
import functools
import os
import re
import socket
import socketserver
import subprocess
import sys
import textwrap
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import modfs
from modfs._runtime import loop, tasks
from modfs_conformance._harness import KIB, MIB, noise, race

__all__ = ["KIB", "MIB", "noise", "race"]

ROOT = Path(__file__).parents[2]
MODFS = [sys.executable, "-m", "modfs"]


class Store(contextlib.ExitStack):
    """A place to test in. The fixtures add ``put`` and ``keys``, which act as another client would."""

    def __init__(self, root, server, options):
        super().__init__()
        self.root, self.server, self.options = root, server, options
        self.scheme = root.partition("://")[0] if "://" in root else "file"

    def url(self, name):
        return f"{self.root}/{name}"

    def filesystem(self, options=(), **settings):
        options = {self.scheme: {**self.options, **dict(options)}}
        return self.enter_context(modfs.FileSystem(**settings, options=options))

    @functools.cached_property
    def fs(self):
        return self.filesystem()

    def seeded(self, name, data, encoding=None):
        self.put(name, data, encoding)
        return self.url(name)

    @property
    def environment(self):
        return (
            {"STORAGE_EMULATOR_HOST": self.server.url, "AWS_ENDPOINT_URL": self.server.url}
            if self.server
            else {}
        )

    def use_by_default(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)

    @property
    def requests(self):
        return len(self.server.log)

    @property
    def fetched(self):
        return sum(request.sent for request in self.server.log if is_download(request))


def is_download(request):
    return request.method == "GET" and "range" in request.headers


def is_listing(request):
    return request.method == "GET" and "prefix" in request.query


def is_part(request):
    return request.method == "PUT" and ("partNumber" in request.query or "upload_id" in request.query)


def is_commit(request):
    """The request that makes a write visible."""
    if ".modfs-" in request.target:
        return False
    if "content-range" in request.headers:
        return not request.headers["content-range"].endswith("*")
    if request.method == "PUT":
        return not is_part(request)
    is_small_upload = (
        request.query.get("uploadType") == "multipart" and b'"name": ".modfs-' not in request.body[:300]
    )
    return request.method == "POST" and (
        is_small_upload or "uploadId" in request.query or "/compose" in request.path
    )


def starts_at(offset):
    return lambda request: request.headers.get("range", "").startswith(f"bytes={offset}-")


def eventually(condition, seconds=30):
    """For what happens on other threads or in other processes, with nothing to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        threading.Event().wait(0.005)
    return result


def settle(fs):
    """Waits for read-ahead to come to rest."""
    engine = fs._engine
    queues = [each.prefetches for store in engine.stores() for each in store.connection.channels.values()]
    eventually(lambda: tasks.do(lambda: all(queue.is_idle for queue in queues) and not engine.ram.in_flight))


def rest():
    """Waits until the loop has nothing left to do."""
    eventually(lambda: tasks.do(lambda: len(loop.get().tasks)) == 1)


def on_loop(function, *args):
    return tasks.wait(tasks.call(function, *args))


def plugin_context():
    return modfs.FileSystem()._engine.locate("mem://any").store.connection


def free_port():
    """Returns a port that the system will give to no other worker while a server is starting on it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        # The side that closes first stays in TIME_WAIT for a minute. Only a bind by number can take it then.
        listener.accept()[0].close()
        return listener.getsockname()[1]


@contextlib.contextmanager
def run_server(command, ready="/", **environment):
    port = free_port()
    arguments = [str(argument) for argument in command(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, env={**os.environ, **environment}, **quiet) as process:

        def answers():
            assert process.poll() is None, f"{arguments} exited"
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}{ready}", timeout=5).close()
            except urllib.error.HTTPError as error:
                return error.code != 503
            except ConnectionResetError:  # it speaks TLS
                return True
            except OSError:
                return False
            return True

        try:
            eventually(answers, 90)
            yield port
        finally:
            process.kill()


@functools.cache
def boto_client(port):
    import boto3

    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")


def start_python(code, *args, env=(), **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env={**os.environ, **dict(env)}, text=True, **{**pipes, **options})


def finish(process, timeout=120):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out, err


def run_python(code, *args, **options):
    return finish(start_python(code, *args, **options))[0]


@contextlib.contextmanager
def raw_server(handle):
    handler = type("Handler", (socketserver.StreamRequestHandler,), {"handle": handle})
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def read_head(handler):
    return b"".join(iter(handler.rfile.readline, b"\r\n")).decode()


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def files(root):
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


def seed(store, *names):
    for name in names:
        store.put(name, name.encode())


def objects(store):
    keys = store.keys()
    return {key: store.fs.read_text(store.url(key)) for key in keys if not key.endswith("/")}


def real_s3fs(**options):
    """The class itself would give a stand-in, while one is registered."""
    import s3fs

    from modfs._integrations.real_classes import instantiate

    return instantiate(s3fs.S3FileSystem, **{**options, "skip_instance_cache": True})
