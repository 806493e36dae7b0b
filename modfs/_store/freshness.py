"""What a store has said about its files, and whether that is recent enough to answer a call.

Everything here rests on one rule. An *observation* is a reply together with the time at which its request was
sent. It may answer a call only if that request was sent after the call began. Such a reply shows every change
that was complete when the call began. If the user has allowed a ``metadata_ttl``, the request may have been
sent up to that many seconds earlier.

With the default TTL of 0, only requests that are sent during a call qualify, and concurrent callers
share those. With a longer TTL, ``TrustedVersions`` keeps observations for later calls.
"""

from __future__ import annotations

import enum
import time
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._store.expiring import ExpiringLRUCache

# On Linux and macOS this clock goes on counting in a forked child, so inherited times stay valid.
clock = time.monotonic

#: A key holds a file's name within its store, and the id of an old version or None.
FileKey = tuple[str, str | None]


class Detail(enum.IntEnum):
    """How much of a file's Info a kind of reply is sure to have."""

    VERSION = 0  # A listing gives the version and the size.
    HEADERS = 1  # A download adds the content type and the encoding.
    FULL = 2  # A stat adds the user's metadata and every checksum.


@dataclass(slots=True)
class Observation:
    """A reply about one file, with the time at which its request was sent.

    An ``info`` of None says that nothing is to be trusted about the file. For example, it was missing, it has
    changed, or a listing did not give its version.
    """

    info: Info | None
    asked_at: float
    detail: Detail


def from_listing(info: Info, asked_at: float) -> Observation:
    """Turns an entry of a listing into an observation.

    An entry with the user's metadata has all that a stat has. An entry that lacks the version or the size
    cannot revalidate a file.
    """
    is_usable = info.version is not None and info.size is not None
    detail = Detail.VERSION if info.metadata is None else Detail.FULL
    return Observation(info if is_usable else None, asked_at, detail)


# This holds all the TrustedVersions of this process, by the identity of their store.
_by_store: dict[Hashable, list[weakref.ref[TrustedVersions]]] = {}


def caches_of(identity: Hashable) -> list[weakref.ref[TrustedVersions]]:
    """Returns the list of a store's TrustedVersions, which changes as they are created and freed."""
    return _by_store.setdefault(identity, [])


class TrustedVersions:
    """Keeps observations for ``ttl`` seconds. ``get`` takes no lock, and the rest must run on the loop."""

    def __init__(self, identity: Hashable, ttl: float) -> None:
        self._ttl = ttl
        # Each observation is stored with the time from which its TTL counts. See ``update``.
        self._files: ExpiringLRUCache[FileKey, tuple[float, Observation]] = ExpiringLRUCache(
            ttl, TUNING.trusted_files
        )
        # Observations in a directory are void if they are older than its cutoff time. The key is the
        # directory, and whether the cutoff also applies to all the levels below it.
        self._cutoffs: ExpiringLRUCache[tuple[str, bool], float] = ExpiringLRUCache(ttl, TUNING.trusted_files)
        self._has_cutoffs = False
        #: While a connection is in this list, its listings count as this cache's own observations.
        self.listers: list[object] = []
        peers = caches_of(identity)
        peers.append(weakref.ref(self, peers.remove))

    def get(self, key: FileKey) -> Observation | None:
        """Returns the observation of an existing file, or None if there is none that is still valid."""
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

    def update(self, observations: Sequence[tuple[FileKey, Observation]], *, is_own: bool) -> None:
        """Replaces older observations with newer ones, whichever connection made them.

        If ``is_own`` is false, an observation only corrects an existing entry, and does not extend that
        entry's life. It adds no new entry, since it may have been made with other credentials.

        A change (an ``info`` of None) is always recorded, so that the reply to an earlier request, which may
        still be in flight, is not trusted when it arrives.
        """
        for key, new in observations:
            entry = self._files._peek(key)
            if entry is None:
                if is_own or new.info is None:
                    self._files.put(key, (new.asked_at, new))
                continue
            trusted_from, old = entry
            # An observation that is not our own must not bring back a file that is marked as missing or
            # changed.
            if old.asked_at <= new.asked_at and (is_own or old.info or not new.info):
                self._files.put(key, (new.asked_at if is_own else trusted_from, _combined(old, new)))

    def note_own_change(self, key: FileKey) -> None:
        """Is told, after ``update``, that it was this process that changed the file."""

    def void(self, directory: str, before: float, *, all_levels: bool) -> None:
        """Invalidates the observations in a directory that were requested before the time ``before``."""
        if before > (self._cutoffs._peek((directory, all_levels)) or float("-inf")):
            self._cutoffs.put((directory, all_levels), before)
            self._has_cutoffs = True


def _combined(old: Observation, new: Observation) -> Observation:
    """Returns the newer observation, but keeps the details of the older if the file is unchanged."""
    if old.info is None or new.info is None or new.detail >= old.detail or old.info.version is None:
        return new
    # On S3, new metadata changes the modification time but not the version, so the times must match too. An
    # HTTP header gives only whole seconds, so they may differ by less than one.
    is_same_time = not (old.info.mtime and new.info.mtime) or abs(old.info.mtime - new.info.mtime) < 1
    if is_same_time and (old.info.version, old.info.size) == (new.info.version, new.info.size):
        return Observation(old.info, new.asked_at, old.detail)
    return new
