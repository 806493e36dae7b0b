"""What a store has said about its files, and whether that is recent enough to answer a call.

Everything here rests on one rule. An *observation* is a reply together with the time at which its request
was sent. It may answer a call only if that time is later than the start of the call, less the
``metadata_ttl`` that the user has allowed. Such a request reached the store after the call began, so its
reply shows every change that was complete by then.

With the default TTL of 0, only requests that are sent during a call qualify, and ``SharedChecks`` lets
concurrent callers share those. With a longer TTL, ``TrustedVersions`` keeps observations for later calls.
"""

from __future__ import annotations

import enum
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from modfs._model.errors import duplicate
from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._runtime import forks, threads
from modfs._store.expiring import ExpiringLRUCache

clock = time.monotonic  # on Linux and macOS it goes on counting in a forked child

#: A file's name within its store, and the id of an old version or None.
FileKey = tuple[str, str | None]


class Detail(enum.IntEnum):
    """How much of a file's Info a kind of reply is sure to have."""

    VERSION = 0  # a listing gives the version and the size
    HEADERS = 1  # a download adds the content type and the encoding
    FULL = 2  # a stat adds the user's metadata and every checksum


@dataclass(slots=True)
class Observation:
    """An ``info`` of None says that the file was missing, or that this process has changed it."""

    info: Info | None
    asked_at: float
    detail: Detail


def from_listing(info: Info, asked_at: float) -> Observation:
    """A listing that brings the user's metadata has all that a stat has. One with no version is no check."""
    is_usable = info.version is not None and info.size is not None
    detail = Detail.VERSION if info.metadata is None else Detail.FULL
    return Observation(info if is_usable else None, asked_at, detail)


class _Gate:
    """The checks of one file. The callers hold the only references, so it goes when the last one leaves."""

    def __init__(self) -> None:
        self.turn = threads.new_lock()
        self.asked_at = float("-inf")
        self.outcome: Info | Exception | None = None


class SharedChecks:
    """Sends one check of a file at a time. Those who arrive while it is in flight share the next one."""

    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._lock = threads.new_lock()
        self._gates: weakref.WeakValueDictionary[FileKey, _Gate] = weakref.WeakValueDictionary()

    def check(self, key: FileKey, began: float, ask: Callable[[], Info]) -> Info:
        """Runs on a worker. Returns the outcome of an ``ask`` that started after ``began``."""
        with self._lock:
            gate = self._gates.setdefault(key, _Gate())
        with gate.turn:
            if gate.outcome is None or gate.asked_at <= began:
                # If this caller is cancelled, the outcome stays None and the next in line asks again.
                gate.asked_at, gate.outcome = clock(), None
                try:
                    gate.outcome = ask()
                except Exception as error:
                    gate.outcome = duplicate(error)
                    raise
            if isinstance(gate.outcome, Exception):
                raise duplicate(gate.outcome)
            return gate.outcome


# All the TrustedVersions of this process, by the identity of their store.
_by_store: dict[Hashable, list[weakref.ref[TrustedVersions]]] = {}


def caches_of(identity: Hashable) -> list[weakref.ref[TrustedVersions]]:
    """Returns a live list, which is empty for as long as nobody trusts anything about that store."""
    return _by_store.setdefault(identity, [])


class TrustedVersions:
    """Keeps observations for ``ttl`` seconds. ``get`` takes no lock, and the rest must run on a worker."""

    def __init__(self, identity: Hashable, ttl: float) -> None:
        self._ttl = ttl
        # With each observation goes the time from which it is trusted. See ``update``.
        self._files: ExpiringLRUCache[FileKey, tuple[float, Observation]] = ExpiringLRUCache(
            ttl, TUNING.trusted_files
        )
        # By directory, and by whether it counts for all levels: older observations there are void.
        self._cutoffs: ExpiringLRUCache[tuple[str, bool], float] = ExpiringLRUCache(ttl, TUNING.trusted_files)
        self._has_cutoffs = False
        #: The connections whose listings count as this cache's own, for as long as they are in the list.
        self.listers: list[object] = []
        self._after_fork()
        forks.watch(self)
        peers = caches_of(identity)
        peers.append(weakref.ref(self, peers.remove))

    def _after_fork(self) -> None:
        self._lock = threads.new_lock()

    def get(self, key: FileKey) -> Observation | None:
        """Returns what may be believed of a file that exists."""
        entry = self._files._peek(key)
        if entry is None:
            return None
        trusted_from, observation = entry
        if observation.info is None or trusted_from <= clock() - self._ttl:
            return None
        if self._has_cutoffs and observation.asked_at < self._cutoff_for(key):
            return None
        return observation

    def _cutoff_for(self, key: FileKey) -> float:
        name, version_id = key
        end = name.rfind("/")
        cutoffs = [] if version_id else [self._cutoffs._peek((name[: end + 1], False))]
        while True:
            cutoffs.append(self._cutoffs._peek((name[: end + 1], True)))
            if end < 0:
                return max(filter(None, cutoffs), default=float("-inf"))
            end = name.rfind("/", 0, end)

    def update(self, observations: Iterable[tuple[FileKey, Observation]], *, is_own: bool) -> None:
        """Newer knowledge replaces older, whoever gained it.

        What others have observed only corrects an entry. It adds none, since they may have other
        credentials, and it does not extend the entry's life. A change is always recorded, so that the reply
        to an earlier request, which may still be on its way, is not believed when it arrives.
        """
        with self._lock:
            for key, new in observations:
                entry = self._files._peek(key)
                if entry is None:
                    if is_own or new.info is None:
                        self._files.put(key, (new.asked_at, new))
                    continue
                trusted_from, old = entry
                if old.asked_at <= new.asked_at and (is_own or old.info or not new.info):
                    self._files.put(key, (new.asked_at if is_own else trusted_from, _combined(old, new)))

    def void(self, directory: str, before: float, *, all_levels: bool) -> None:
        """Stops believing what was observed in a directory before that time."""
        with self._lock:
            if before > (self._cutoffs._peek((directory, all_levels)) or float("-inf")):
                self._cutoffs.put((directory, all_levels), before)
                self._has_cutoffs = True


def _combined(old: Observation, new: Observation) -> Observation:
    """A brief reply that shows an unchanged file confirms the details that are known already."""
    if old.info is None or new.info is None or new.detail >= old.detail or old.info.version is None:
        return new
    # On S3 new metadata leaves the version as it is, and moves only the time. A header has whole seconds.
    is_as_old = not (old.info.mtime and new.info.mtime) or abs(old.info.mtime - new.info.mtime) < 1
    if is_as_old and (old.info.version, old.info.size) == (new.info.version, new.info.size):
        return Observation(old.info, new.asked_at, old.detail)
    return new
