"""Faults that need many parts, a large file, a deep tree or a long run to show."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import queue
import threading
import time
import tracemalloc
from collections.abc import Callable

from modfs.plugin import WriteRequest
from modfs_conformance._harness import KIB, MIB, HungError, SkipError, case, holds, noise, same
from modfs_conformance._scene import Scene

# The leak check always runs _ROUNDS rounds. On a quick store it goes on, up to _MOST_ROUNDS, until
# _MORE_SECONDS have passed since it began.
_ROUNDS, _MOST_ROUNDS, _MORE_SECONDS = 40, 300, 2.0
_EXPECTED = (FileNotFoundError, io.UnsupportedOperation)


@case("create", once=True)
def large_file(scene: Scene) -> None:
    """A file of over ten parts is stored, read and copied in order."""
    filler, count = noise(MIB - 4), 84
    with scene.fs.open(scene.url("f"), "wb") as file:
        for index in range(count):
            file.write(index.to_bytes(4) + filler)
    scene.fs.copy(scene.url("f"), scene.url("g"))
    with scene.fs.open(scene.url("g"), "rb") as file:
        for index in range(count):
            same(file.read(MIB), index.to_bytes(4) + filler, f"MiB {index} of its copy")
        same(file.read(), b"", "what follows")


@case("create", once=True)
def many_writes(scene: Scene) -> None:
    """An Upload keeps the order of over a thousand writes."""
    upload = scene.start_upload("create", scene.path("f"), WriteRequest())
    pieces = [b"%d," % index for index in range(1100)]
    for piece in pieces:
        upload.write(piece)
    upload.commit()
    same(scene.content("f"), b"".join(pieces), "the file")


@case("list", once=True)
def deep_tree(scene: Scene) -> None:
    """A file under forty directories, with a long path, is found, moved and deleted."""
    name = "/".join(f"level-{depth:02}" for depth in range(40)) + "/f"
    scene.put(f"s/{name}1", b"one")
    scene.put(f"s/{name}2", b"two")
    found = scene.fs.glob(scene.fs.glob_escape(scene.root) + "/**/f?")
    same(scene.relative(found), [f"s/{name}1", f"s/{name}2"], "a deep glob")
    if scene.ops.create and scene.ops.delete:
        scene.fs.rename(scene.url("s"), scene.url("t"))
        same((scene.content(f"t/{name}1"), scene.fs.listdir(scene.root)), (b"one", ["t"]), "the moved tree")


def _mishaps(scene: Scene) -> None:
    """Makes one round of calls. Most fail or are left unfinished, since those are the calls that leak."""
    fs, url = scene.fs, scene.url("f")
    fs.invalidate(url)
    actions: list[Callable[[], object]] = [
        lambda: fs.read_bytes(url, 0, 1),
        lambda: fs.read_bytes(url, 10**6, 1),
        lambda: fs.read_bytes(scene.url("no")),
        lambda: fs.stat(scene.url("no")),
        lambda: fs.remove(scene.url("no")),
        lambda: next(fs.scandir(scene.root)),
        lambda: fs.open(url, "wb").abort(),
        lambda: fs.write_bytes(scene.url("g"), b"data"),
    ]
    for action in actions:
        with contextlib.suppress(*_EXPECTED):
            action()
    # Any OSError is accepted here. A server may close the connection after it refuses a write, and then the
    # outcome of the next conditional write is unknown.
    with contextlib.suppress(OSError):
        fs.open(url, "xb").close()
    with contextlib.suppress(OSError):
        fs.write_bytes(url, b"", if_version="0")


def _held() -> dict[str, int]:
    gc.collect()
    return {"descriptors": len(os.listdir("/dev/fd")), "threads": threading.active_count()}


@case(once=True)
def leaks(scene: Scene) -> None:
    """Failed and abandoned calls leak no descriptors or threads, and do not block later calls."""
    scene.put("f", noise(100 * KIB))
    _mishaps(scene)
    before = _held()
    # The rounds run on another thread, so that this one can detect a hang. That thread reports False after
    # each round, and then True or its exception.
    ends, given_up = queue.SimpleQueue[Exception | bool](), threading.Event()

    def repeat() -> None:
        deadline = time.monotonic() + _MORE_SECONDS
        try:
            for count in range(_MOST_ROUNDS):
                if given_up.is_set() or (count >= _ROUNDS and time.monotonic() > deadline):
                    break
                _mishaps(scene)
                ends.put(False)
            ends.put(True)
        except Exception as error:
            ends.put(error)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        while (end := ends.get(timeout=3 * scene.store.connection.timeout)) is False:
            pass
    except queue.Empty:
        raise HungError("expected calls to go on after many errors, got a hang") from None
    finally:
        given_up.set()  # A plugin that comes back to life must get no further rounds.
    holds(end is True, "calls to go on after many errors", end)
    for kind, count in _held().items():
        # A leak in every round would add at least _ROUNDS. Less growth is allowed, as pools may fill up.
        holds(count - before[kind] < 0.9 * _ROUNDS, f"about {before[kind]} {kind}, as before", count)
    same(scene.content("f"), noise(100 * KIB), "the file")


@case("create", once=True)
def aborts_keep_no_memory(scene: Scene) -> None:
    """Aborting an upload frees the memory that holds the data written to it."""
    if tracemalloc.is_tracing():
        raise SkipError("tracemalloc is in use")
    tracemalloc.start(12)
    try:
        for _ in range(8):
            upload = scene.start_upload("create", scene.path("f"), WriteRequest())
            upload.write(bytearray(MIB))
            upload.abort()
        gc.collect()
        # A plugin's code is called from one of these files, depending on where it runs.
        callers = ("*/modfs/_store/driver.py", "*/modfs/_runtime/workers.py")
        written = [tracemalloc.Filter(True, caller, all_frames=True) for caller in callers]
        kept = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(written).traces)
    finally:
        tracemalloc.stop()
    holds(kept < 6 * MIB, "the 8 MiB of eight aborted uploads to be freed", f"{kept} bytes in use")
