"""The suite catches each store of buggy_stores.py, and leaks, and passes the store that they derive from."""

import math
import os
import threading
import time
from dataclasses import replace

import pytest

import buggy_stores
from modfs.plugin import Page
from modfs_conformance import Target, _runner
from modfs_conformance._cases import objects, scale
from plain_store import PAGE, PART, Store, plugin

# Where to look first, which only saves time.
HINTS = {
    "Race": "races.", "Live": "races.", "Version": "objects.versions", "Generation": "objects.versions",
    "Leak": "scale.leaks", "Parts": "scale.", "Pag": "boundaries.paging", "Truncated": "boundaries.paging",
    "Bare": ("objects.properties", "trees.large"), "Encoding": "ops.content", "Attributes": "objects.prop",
    "Caseless": "names.directory.case", "Expands": "names.", "Decoded": "names.", "Range": "names.",
    "Rename": "trees.", "Markers": "trees.",
}  # fmt: skip


@pytest.fixture(autouse=True)
def no_time_limits(monkeypatch):
    """Two cases cut their work short on a slow store. On a busy machine, they would then miss a bug."""
    monkeypatch.setattr(scale, "_MORE_SECONDS", math.inf)
    monkeypatch.setattr(objects, "_HISTORY_SECONDS", math.inf)


def results(store, first=(), **settings):
    cases = sorted(_runner.all_cases(), key=lambda case: not case.name.startswith(first))
    return _runner.run_all(Target("blind://base", plugin=plugin(store), settings=settings), cases)


def caught(store, first):
    return next(result for result in results(store, first) if result.outcome == "failed")


@pytest.mark.parametrize(
    "store", [each for each in vars(buggy_stores).values() if Store in getattr(each, "__bases__", ())]
)
def test_the_suite_catches(store):
    first = next((start for word, start in HINTS.items() if word in store.__name__), "writing.")
    assert "expected" in caught(store, first).detail


def test_the_correct_store_passes():
    assert [(result.name, result.detail) for result in results(Store) if result.outcome == "failed"] == []


def test_a_leak_of_descriptors():
    kept = []

    class Leaky(Store):
        def stat(self, path):
            if path not in self.files and len(kept) < 200:
                kept.append(os.open(os.devnull, os.O_RDONLY))
            return super().stat(path)

    assert "descriptors" in caught(Leaky, "scale.leaks").detail
    list(map(os.close, kept))


def test_a_leak_of_memory():
    class Leaky(Store):
        def create(self, path, request):
            upload = super().create(path, request)
            upload.abort = lambda: vars(self).setdefault("kept", []).append(upload)
            return upload

    assert "to be freed" in caught(Leaky, "scale.aborts").detail


def test_a_limit_on_depth():
    class Shallow(Store):
        def names(self, directory, prefix):
            return {
                name: key for name, key in super().names(directory, prefix).items() if name.count("/") < 32
            }

    assert caught(Shallow, "scale.deep").name == "scale.deep_tree"


def test_a_hang_ends_the_run(monkeypatch):
    gate, left, rounds = threading.Event(), iter(range(30)), []

    class Stuck(Store):
        def stat(self, path):
            if path not in self.files and next(left, None) is None:
                gate.wait()
            return super().stat(path)

    def noted_round(scene, run=scale._mishaps):
        rounds.append(threading.current_thread())
        run(scene)

    monkeypatch.setattr(scale, "_mishaps", noted_round)
    (only,) = results(Stuck, "scale.leaks", timeout=0.5)
    begun = len(rounds)
    gate.set()
    rounds[-1].join()
    assert "got a hang" in only.detail and len(rounds) == begun


class Shared(Store):
    """All connections of a test see the same files, under one lock."""

    def __init__(self):
        super().__init__()
        self.files, self.lock = self.everyones


class ExactPartsLoseTheLast(Shared):
    def publish(self, path, request, parts):
        is_exact = len(parts) > 1 and len(parts[-1]) == PART
        return super().publish(path, request, parts[:-1] if is_exact else parts)


class OffsetsWrap(Shared):
    def read(self, path, request):
        return super().read(path, replace(request, start=request.start % 2**32))


class EmptyPageEnds(Shared):
    def list_recursive(self, directory, request):
        page = super().list_recursive(directory, replace(request, prefix=""))
        wanted = [info for info in page.entries if info.name.startswith(request.prefix)]
        return Page(entries=wanted, next_token=page.next_token if wanted else None)


class TokensCount(Shared):
    def page(self, found, request):
        start = int(request.token or 0)
        return sorted(found)[start : start + PAGE], str(start + PAGE) if len(found) > start + PAGE else None


class UploadsShareParts(Shared):
    def create(self, path, request):
        upload = super().create(path, request)
        upload.parts = vars(self).setdefault("staged", {}).setdefault(path, upload.parts)
        return upload

    def publish(self, path, request, parts):
        self.staged.pop(path, None)
        return super().publish(path, request, parts)


class RemembersAbsence(Shared):
    def stat(self, path):
        missing = vars(self).setdefault("missing", set())
        if path in missing or path not in self.files:
            missing.add(path)
            raise FileNotFoundError
        return super().stat(path)

    def put(self, path, data, attributes):
        vars(self).setdefault("missing", set()).discard(path)
        return super().put(path, data, attributes)


class LocksOneConnection(Shared):
    def __init__(self):
        super().__init__()
        self.lock = threading.RLock()


class NumbersInMetadata(Shared):
    def attributes(self, source, base=None):
        kept = super().attributes(source, base)
        return kept | {
            "metadata": {k: str(int(v)) if v.isdigit() else v for k, v in kept["metadata"].items()}
        }


class LongCopyIsUnpinned(Shared):
    def copy(self, source, target, request):
        now = self.stat(source)
        return super().copy(source, target, replace(request, source=now) if now.size > PART else request)


class LocalTime(Shared):
    def stat(self, path):
        info = super().stat(path)
        return replace(info, mtime=info.mtime + time.timezone)


class Unsorted(Shared):
    def listing(self, found, request):
        page = super().listing(found, request)
        return replace(page, entries=page.entries[::-1])


def outcomes(kind, start):
    store = type(kind.__name__, (kind,), {"everyones": ({}, threading.RLock())})
    cases = [case for case in _runner.all_cases() if case.name.startswith(start)]
    target = Target("blind://base", plugin=plugin(store))
    results = list(_runner.run_all(target, cases))
    print(*(f"{result.name}: {result.detail}" for result in results if result.outcome == "failed"), sep="\n")
    return {result.outcome for result in results} - {"skipped"}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (ExactPartsLoseTheLast, "boundaries.whole_parts.10MiB"),
        (OffsetsWrap, "boundaries.far_offsets"),
        (EmptyPageEnds, "boundaries.paging"),
        (TokensCount, "boundaries.paging"),
        (UploadsShareParts, "sharing.overlapping_uploads.one_connection"),
        (RemembersAbsence, "agreement.after.renames"),
        (LocksOneConnection, "races.exclusive.create"),
        (NumbersInMetadata, "agreement.after.writes"),
        (LongCopyIsUnpinned, "ops.copy_at_an_old_version.copy_of_parts"),
        (LocalTime, "objects.time_zones"),
    ],
)
def test_the_suite_catches_a_store_that_its_connections_share(kind, name):
    assert (outcomes(Shared, name), outcomes(kind, name)) == ({"passed"}, {"failed"})


def test_an_unsorted_listing_is_told_so(capsys):
    assert outcomes(Unsorted, "listing.file_and_directory") == {"failed"}
    assert "must be sorted by name: expected ['a', 'a/'], got ['a/', 'a']" in capsys.readouterr().out


def test_a_forked_child_that_keeps_its_parents_session(capsys):
    """The session here is a pair of pipes to an echo server, which matches no reply to its request."""
    (requests, to_server), (replies, to_client) = os.pipe(), os.pipe()

    def echo():
        # The first request waits for one from the other process, and both get the reply to the first.
        first, _ = os.read(requests, 8), os.read(requests, 8)
        os.write(to_client, first * 2)
        while data := os.read(requests, 8):
            os.write(to_client, data)

    class KeepsItsSession(Shared):
        def stat(self, path):
            info = super().stat(path)
            if not path.endswith(("/p", "/c")):  # These are the files of the parent and of the child.
                return info
            os.write(to_server, info.size.to_bytes(8))
            return replace(info, size=int.from_bytes(os.read(replies, 8)))

    threading.Thread(target=echo, daemon=True).start()
    assert outcomes(KeepsItsSession, "sharing.fork_shares_no_session") == {"failed"}
    assert "the size of" in capsys.readouterr().out
    os.close(to_server)


def test_a_listing_that_starts_too_late():
    class StartsLate(Store):
        is_ordered = True

        def page(self, found, request):
            return super().page([name for name in found if name[:1] > request.start[:1]], request)

    assert "from 'a +%41' on" in caught(StartsLate, "boundaries.ordered").detail
