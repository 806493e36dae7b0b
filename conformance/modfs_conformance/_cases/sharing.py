"""Two writers, two connections or a parent and its forked child, all at work on one name."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import threading
from collections.abc import Callable, Iterator

import modfs
from modfs.plugin import ReadRequest, WriteRequest
from modfs_conformance._cases.writing import LARGE
from modfs_conformance._harness import MIB, SkipError, body_of, case, holds, noise, raises, same
from modfs_conformance._scene import Scene

_PIECE = 3 * MIB


@contextlib.contextmanager
def _rival(scene: Scene, is_elsewhere: bool) -> Iterator[Scene]:
    if not is_elsewhere:
        yield scene
        return
    with scene.elsewhere() as other:
        if other is None:
            raise SkipError("each connection has a store of its own")
        yield other


def _commit_unless_displaced(commit: Callable[[], object]) -> bool:
    """A store may fail the later of two overlapping uploads with FileChangedError, as Azure does."""
    with contextlib.suppress(modfs.FileChangedError):
        commit()
        return True
    return False


@case("create", each={"one_connection": False, "two_connections": True}, once=True)
def overlapping_uploads(scene: Scene, is_elsewhere: bool) -> None:
    """Uploads that overlap never share parts, whether they go to one name or to two."""
    contents = [noise(LARGE + MIB), noise(LARGE, 1)]
    with _rival(scene, is_elsewhere) as first, _rival(scene, is_elsewhere) as second:
        for names in ("ff", "gh"):
            uploads = [
                side.start_upload("create", scene.path(name), WriteRequest())
                for side, name in zip((first, second), names, strict=True)
            ]
            for at in range(0, len(contents[0]), _PIECE):
                for upload, data in zip(uploads, contents, strict=True):
                    upload.write(data[at : at + _PIECE])
            uploads[0].commit()
            same(scene.content(names[0]), contents[0], f"{names[0]} after the first commit")
            if names == "gh":
                uploads[1].commit()
            winner = 1 if names == "gh" or _commit_unless_displaced(uploads[1].commit) else 0
            same(scene.content(names[1]), contents[winner], f"{names[1]} after the second commit")


@case("create", "delete", once=True)
def upload_outlives_other_changes(scene: Scene) -> None:
    """An open upload is not harmed by a delete of its name, or by a connection that opens and closes."""
    scene.put("f", b"old")
    upload = scene.start_upload("create", scene.path("f"), WriteRequest())
    upload.write(noise(LARGE))
    scene.fs.remove(scene.url("f"))
    with scene.elsewhere():
        pass
    if _commit_unless_displaced(upload.commit):
        same(scene.content("f"), noise(LARGE), "f")


@case("create", "versions", once=True)
def versions_across_connections(scene: Scene) -> None:
    """Two connections never give one version to different bytes."""
    seen: dict[str | None, bytes] = {}
    for index in range(3):
        with _rival(scene, is_elsewhere=True) as other:
            version = other.fs.write_bytes(scene.url("f"), data := b"%d" % index).version
        same(data, seen.setdefault(version, data), f"the bytes of the version {version!r} of f")


@case("create", "delete", "exclusive_create", "conditional_write", once=True)
def conditions_across_connections(scene: Scene) -> None:
    """A condition is checked against the store, and not against what a connection has seen."""
    url = scene.url("f")
    with _rival(scene, is_elsewhere=True) as other:
        same(scene.fs.exists(url), False, "whether f exists at first")
        first = other.fs.write_bytes(url, b"theirs")
        with raises(FileExistsError, "mode x, after another connection has made f"):
            scene.start_upload("create", scene.path("f"), WriteRequest(exclusive=True)).commit()
        ours = scene.fs.write_bytes(url, b"ours", if_version=first.version or "")
        other.fs.write_bytes(url, b"theirs again")
        with raises(modfs.FileChangedError, "if_version, after another connection has replaced f"):
            scene.fs.write_bytes(url, b"stale", if_version=ours.version or "")
        other.fs.remove(url)
        scene.start_upload("create", scene.path("f"), WriteRequest(exclusive=True)).commit()


def _work_alone(scene: Scene, who: str) -> None:
    """Reads and writes files of its own, through the connection that the scene had before any fork."""
    for index in range(25):
        data = noise(ord(who) * 100 + index, ord(who))
        scene.fs.write_bytes(scene.url(who), data)
        same(scene.call("stat", scene.path(who)).size, len(data), f"the size of {who}")
        download = scene.call("read", scene.path(who), ReadRequest(start=0, length=len(data)))
        same(body_of(download), data, f"the bytes of {who}")


@case("create", once=True)
def fork_shares_no_session(scene: Scene) -> None:
    """A forked child and its parent can use one FileSystem at once, and neither gets the other's replies."""
    same(scene.fs.read_bytes(scene.put("f", b"data")), b"data", "f, before the fork")
    together = multiprocessing.get_context("fork").Barrier(2, timeout=max(10, scene.store.connection.timeout))

    def work(name: str) -> None:
        together.wait()
        _work_alone(scene, name)

    with scene.forked(functools.partial(work, "c")):
        work("p")
    same(scene.content("p"), noise(ord("p") * 100 + 24, ord("p")), "p, after the child has ended")


@case("create", each={"one_name": "ff", "two_names": "fg"}, once=True)
def fork_shares_no_ids(scene: Scene, names: str) -> None:
    """A forked child and its parent give their uploads different ids, and their files different versions."""
    contents = [noise(LARGE + MIB, 1), noise(LARGE + MIB, 2)]
    turns = multiprocessing.get_context("fork").Barrier(2, timeout=max(10, scene.store.connection.timeout))

    def upload(side: int) -> None:
        """Both sides write all their parts. The child then commits, and the parent after it."""
        theirs: modfs.Info | None = None
        try:
            started = scene.start_upload("create", scene.path(names[side]), WriteRequest())
            for turn in range(4):
                if turn == side:
                    started.write(contents[side])
                elif turn == side + 2 and _commit_unless_displaced(started.commit):
                    same(
                        scene.content(names[side]),
                        contents[side],
                        f"{names[side]} after the commit of {('the child', 'the parent')[side]}",
                    )
                    if theirs and theirs.size == len(contents[0]) and scene.traits.versions:
                        version = scene.info("f").version
                        holds(version != theirs.version, "another version for f than the child's", version)
                turns.wait()
                if (side, turn, names) == (1, 2, "ff"):
                    theirs = scene.info("f")
        except threading.BrokenBarrierError:
            pass  # The other side has failed, and says why.
        except Exception:
            turns.abort()
            raise

    scene.put("f", b"first")
    with scene.forked(functools.partial(upload, 0)):
        upload(1)
