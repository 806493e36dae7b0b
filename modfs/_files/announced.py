"""A reader that is handed out before the store has answered.

pyarrow opens the files of a data set one at a time, asks each one's size, and only then reads them in
parallel. So its ``open`` must not wait. The size comes from pyarrow's own listing, and the usual check is
sent at once. The first read waits for that check, so no byte is stale. If the size turns out to be wrong, the
read fails, since pyarrow would otherwise look for the footer in the wrong place.
"""

from __future__ import annotations

from collections.abc import Callable

from modfs._files.listing_prefetcher import note_visit
from modfs._files.open_version import OpenVersion
from modfs._files.opening import ask_store, trusted
from modfs._files.remote import RemoteFile, first_range
from modfs._model.errors import changed
from modfs._model.info import Info
from modfs._runtime.tasks import Task
from modfs._store.fetch import Fetched
from modfs._store.store import Location


async def _check(location: Location, first: range) -> Fetched:
    return await trusted(location, first) or await ask_store(location, first, is_handle=True)


class AnnouncedFile(RemoteFile):
    def __init__(
        self, location: Location, listed: Info, check_size: Callable[[Location, int | None], None]
    ) -> None:
        """``check_size`` is shown the real size. It raises if that contradicts one that the job was given."""
        super().__init__(location, None, listed)
        self._check_size = check_size
        self._first = first_range(location)
        note_visit(location, self._first, is_handle=True)
        self._checking: Task[Fetched] | None = Task(_check, location, self._first).start()

    async def confirm(self) -> None:
        if self._checking:
            await self._reopen(None, self._first)

    async def describe(self) -> Info:
        await self.confirm()
        return await super().describe()

    async def _reopen(self, old: OpenVersion | None, first: range) -> None:
        if (checking := self._checking) is None:
            return await super()._reopen(old, first)
        if not checking.is_lost:
            await checking.wait()
        # A check that has failed is not kept as the answer, so that the caller can try again.
        is_answered = checking.done and checking.error is None
        found = checking.value if is_answered else await _check(self._location, self._first)
        self._check_size(self._location, found.info.size)
        is_recoded = self._keeps_encoding and found.info.content_encoding != self._info.content_encoding
        if found.info.size != self._info.size or is_recoded:
            raise changed(self._location.url, "the file has changed since it was listed; list it again")
        version = OpenVersion(self._location, found)
        version.release_head()
        version.may_promote = self._may_promote
        with self._lock:
            if self._checking and not self.closed:
                self._version, self._info, self._checking = version, found.info, None
        if self._version is not version:
            version.close()
        return None

    def close(self) -> None:
        if checking := self._checking:
            checking.cancel()
        self._checking = None
        super().close()
