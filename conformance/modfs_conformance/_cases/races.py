"""Forces races, by pausing an op at one line after another while a rival acts.

An op that checks a condition and then acts on it is wrong only if a rival gets in between, which seldom
happens by chance. So the op runs under ``sys.settrace``, which counts the lines that it runs outside modfs
and the standard library. At a chosen line, the trace function starts the rival on another thread and waits
for it. ``_explore`` repeats this on fresh files, at lines that are spread evenly over the op.

An async op cannot be paused at a line, since the rival needs the same loop. It is paused at each of its
waits.

The wait has a timeout, because a correct op may hold a lock that the rival needs.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import io
import sys
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from types import FrameType
from typing import Any, NamedTuple

import modfs
from modfs._runtime import tasks, workers
from modfs.plugin import AppendRequest, CopyRequest, DeleteRequest, ReadRequest, WriteRequest
from modfs_conformance._harness import MIB, SkipError, body_of, case, holds, same
from modfs_conformance._scene import Scene

# An op is paused at up to _PAUSES_IF_QUICK different lines if it is short, or if its rival takes under
# _QUICK_SECONDS. Any other op is assumed to wait on a store, and is paused at only _PAUSES lines. That is
# enough, because a rival can only get in between the op's requests, and each of those gaps spans many lines.
_QUICK_SECONDS = 0.002
_PAUSES_IF_QUICK = 80
_PAUSES = 8
_NOT_THE_PLUGIN = {*sys.stdlib_module_names, "modfs", "modfs_conformance"}
_CONFLICTS = (modfs.FileChangedError, FileExistsError, FileNotFoundError)


class _Race(NamedTuple):
    """An op and its rival. ``judge`` checks their outcomes, each a return value or a conflict error."""

    op: Callable[[], object]
    rival: Callable[[], object]
    judge: Callable[[Any, Any], None]


def _outcome(action: Callable[[], object]) -> object:
    try:
        return action()
    except Exception as error:
        return error


_step = contextvars.ContextVar[Callable[[], object]]("step", default=int)


@types.coroutine
def _stepwise(coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
    while True:
        try:
            future = coroutine.send(None)
        except StopIteration as end:
            return end.value
        with contextlib.suppress(Exception):  # The coroutine finds the error in the future by itself.
            yield future
        yield from workers.run(None, _step.get()).__await__()


def _finished(result: Any) -> Any:
    """Returns the result of a plugin's call, which may be async."""
    return tasks.wait(tasks.call(_stepwise, result)) if inspect.iscoroutine(result) else result


def _run(scene: Scene, race: _Race, pause_at: int, patience: float) -> tuple[int, float]:
    """Runs one race. Returns how many plugin lines the op ran, and how long the rival ran after the op.

    The rival starts when the count of lines reaches ``pause_at``. If the count never does, or ``pause_at``
    is 0, the rival starts when the op has finished.
    """
    lines = 0
    theirs: list[object] = []
    rival = threading.Thread(target=lambda: theirs.append(_outcome(race.rival)), daemon=True)

    def step() -> None:
        nonlocal lines
        if (lines := lines + 1) == pause_at:
            rival.start()
            rival.join(patience)  # This times out if the rival waits for a lock that the op holds.

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_PLUGIN:
            return None
        if event == "line":
            step()
        return trace

    def traced() -> object:
        before = sys.gettrace()
        _step.set(step)
        sys.settrace(trace)
        try:
            return scene.store.connection.retry(lambda: _finished(race.op()))
        finally:
            sys.settrace(before)

    ours = _outcome(lambda: tasks.wait(tasks.call(workers.run, None, traced)))
    began = time.monotonic()
    if rival.ident is None:
        rival.start()
    rival.join()
    seconds = time.monotonic() - began
    for outcome in (ours, *theirs):
        if isinstance(outcome, io.UnsupportedOperation):
            raise SkipError("the plugin declines the op")
        if isinstance(outcome, Exception) and not isinstance(outcome, _CONFLICTS):
            raise outcome
    race.judge(ours, theirs[0])
    return lines, seconds


def _explore(scene: Scene, set_up: Callable[[str, Scene], _Race]) -> None:
    """``set_up`` takes a new name, and the rival's scene.

    The rival has a connection of its own if it can, since a lock within one connection would hold it back.
    """
    with scene.elsewhere() as other:
        _pause_at_each_line(scene, lambda name: set_up(name, other or scene))


def _pause_at_each_line(scene: Scene, set_up: Callable[[str], _Race]) -> None:
    # Two runs without a pause measure how many lines the op has, and how long the rival takes.
    trials = [_run(scene, set_up(name), 0, 0) for name in "ab"]
    lines, seconds = trials[-1][0], min(seconds for _, seconds in trials)
    count = min(lines, _PAUSES_IF_QUICK if seconds < _QUICK_SECONDS or lines < 5 * _PAUSES else _PAUSES)
    for index in range(count):
        _run(scene, set_up(str(index)), 1 + index * lines // count, 0.005 + 3 * seconds)


def _commit(scene: Scene, name: str, request: WriteRequest, op: str = "create") -> Callable[[], object]:
    upload = scene.call(op, scene.path(name), request)
    _finished(upload.write(memoryview(b"ours")))

    def commit() -> object:
        try:
            return _finished(upload.commit())
        except _CONFLICTS:
            _finished(upload.abort())
            raise

    return commit


def _write(scene: Scene, name: str, mode: str = "wb", **conditions: Any) -> Callable[[], object]:
    def write() -> object:
        with scene.fs.open(scene.url(name), mode, **conditions) as file:
            return file.write(b"theirs")

    return write


def _found(scene: Scene, name: str) -> bytes | None:
    try:
        return scene.content(name)
    except FileNotFoundError:
        return None


def _one_wins(scene: Scene, name: str, data: bytes = b"ours") -> Callable[[Any, Any], None]:
    def judge(ours: object, theirs: object) -> None:
        holds(isinstance(ours, OSError) != isinstance(theirs, OSError), "one winner", [ours, theirs])
        same(_found(scene, name), b"theirs" if isinstance(ours, OSError) else data, "the winner's file")

    return judge


def _moving(scene: Scene, op: str, name: str, *, exclusive: bool = False) -> Callable[[], object]:
    """Returns an action that copies or renames a new file ``name.src`` to ``name``."""
    scene.require(op)
    request = CopyRequest(source=scene.fs.stat(scene.put(f"{name}.src", b"ours")), exclusive=exclusive)
    return lambda: getattr(scene.ops, op)(scene.path(f"{name}.src"), scene.path(name), request)


def _publishing(scene: Scene, op: str, name: str, *, exclusive: bool = False) -> Callable[[], object]:
    if op == "create":
        return _commit(scene, name, WriteRequest(exclusive=exclusive))
    return _moving(scene, op, name, exclusive=exclusive)


def _version(scene: Scene, name: str) -> str | None:
    return scene.fs.stat(scene.put(name, b"old")).version


_PUBLISHERS = {op: op for op in ("create", "copy", "rename")}


@case("create", "exclusive_create", each=_PUBLISHERS, once=True)
def exclusive(scene: Scene, op: str) -> None:
    """When two callers race to create one file exclusively, exactly one of them succeeds."""
    _explore(
        scene,
        lambda name, rival: _Race(
            _publishing(scene, op, name, exclusive=True), _write(rival, name, "xb"), _one_wins(scene, name)
        ),
    )


@case("create", "conditional_write", each={"create": "create", "append": "append"}, once=True)
def if_version(scene: Scene, op: str) -> None:
    """A conditional write never overwrites a change that another writer makes while it is committing."""
    scene.require(op)
    if op == "append" and scene.ops.open:
        raise SkipError("the plugin appends in place")

    def set_up(name: str, rival: Scene) -> _Race:
        version = _version(scene, name)
        is_append = op == "append"
        request = AppendRequest(if_version=version, base=scene.info(name)) if is_append else None
        try:
            commit = _commit(scene, name, request or WriteRequest(if_version=version), op)
        except io.UnsupportedOperation:
            raise SkipError("the plugin declines the op") from None
        judge = _one_wins(scene, name, b"oldours" if is_append else b"ours")
        return _Race(commit, _write(rival, name, if_version=version), judge)

    _explore(scene, set_up)


@case("create", "delete", "conditional_write", once=True)
def conditional_delete(scene: Scene) -> None:
    """A delete with if_version never deletes a newer version."""

    def set_up(name: str, rival: Scene) -> _Race:
        request, delete = DeleteRequest(if_version=_version(scene, name)), scene.ops.delete
        assert delete
        return _Race(
            lambda: delete(scene.path(name), request),
            _write(rival, name),
            lambda *_: same(_found(scene, name), b"theirs", "the file that was written meanwhile"),
        )

    _explore(scene, set_up)


@case("create", "versions", each={"copy": "copy", "rename": "rename"}, once=True)
def changing_source(scene: Scene, op: str) -> None:
    """If the source is overwritten midway, a copy gets the old bytes or fails. No move loses the new ones."""

    def set_up(name: str, rival: Scene) -> _Race:
        def judge(ours: object, theirs: object) -> None:
            source, target = _found(scene, f"{name}.src"), _found(scene, name)
            holds(b"theirs" in (source, target), "the newer file to survive", [source, target])
            holds(op == "rename" or target in (None, b"ours"), "a copy of the older file, or none", target)

        return _Race(_moving(scene, op, name), _write(rival, f"{name}.src"), judge)

    _explore(scene, set_up)


@case("create", "atomic_commit", each=_PUBLISHERS, once=True)
def replacing(scene: Scene, op: str) -> None:
    """While a file is replaced, a reader finds the old one or the new one."""

    def set_up(name: str, rival: Scene) -> _Race:
        scene.put(name, b"old")
        return _Race(
            _publishing(scene, op, name),
            lambda: rival.content(name),
            lambda _, seen: holds(seen in (b"old", b"ours"), "the old file or the new", seen),
        )

    _explore(scene, set_up)


@case("create", "versions", "atomic_commit", each={"small": 3, "long": 5 * MIB}, once=True)
def reading(scene: Scene, size: int) -> None:
    """The Info and the bytes of one read are of one version."""
    contents = (b"o" * size, b"t" * (size + 3))

    def set_up(name: str, rival: Scene) -> _Race:
        old, op = scene.fs.stat(scene.put(name, contents[0])).version, scene.ops.read
        assert op

        def read() -> tuple[modfs.Info, bytes]:
            download = _finished(op(scene.path(name), ReadRequest(start=0, length=size + 100)))
            return download.info, body_of(download)

        def judge(ours: Any, theirs: object) -> None:
            if not isinstance(ours, OSError):
                expected = contents[ours[0].version != old]
                same(ours[0].size, len(expected), f"the size of {name} at the version that the read gave")
                same(ours[1], expected, f"the bytes of {name} at the version that the read gave")
            holds(not isinstance(ours, FileNotFoundError), f"a read to find {name}", ours)

        return _Race(read, lambda: rival.fs.write_bytes(scene.url(name), contents[1]), judge)

    _explore(scene, set_up)
