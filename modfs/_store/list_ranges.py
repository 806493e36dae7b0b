"""Lists one long folder as several ranges of names at once.

The pages of a listing come one after another, but a listing may start at any name. So a range that has many
pages to go is cut at guessed names, and each part is listed by itself.

No guess can make the result wrong. A range goes on until it has passed its end, so its last page overlaps the
following range. That range is used only if its first page repeats the end of that page, name for name, and
goes beyond it. The two then join with no gap, whatever the store's order really is. Otherwise, as when the
folder has changed or the store ignores the start, that range is dropped and the earlier one carries on.
"""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from modfs._model.info import Info
from modfs._model.tuning import TUNING
from modfs._runtime.gates import Priority
from modfs._runtime.tasks import Signal, Task

#: This is a page's entries in order, and the token of the next page.
_Page = tuple[Sequence[Info], str | None]
#: This is given the name after which a range starts, and a token.
Ask = Callable[[str, str | None], Awaitable[_Page]]


@dataclass
class _Range:
    """The names after ``start``, up to and including the next range's start."""

    start: str
    token: str | None = None
    pages: list[Sequence[Info]] = field(default_factory=list)
    first: str = ""
    last: str = ""
    count: int = 0
    request: Task[_Page] | None = None
    error: Exception | None = None
    is_at_end: bool = False


def guess_cuts(first: str, pages: int, sample: Sequence[str], end: str | None) -> list[str]:
    """Returns names that lie about 4, 8, 16 and more pages after the sample, and well before ``end``.

    It reads a name as a number, whose digits are the characters that vary in the sample. The range has come
    from ``first`` to the end of the sample in so many ``pages``, and is taken to keep that pace.
    """
    last, fixed = sample[-1], len(os.path.commonprefix([sample[0], sample[-1]]))  # noqa: RUF071
    varying = {character for name in sample for character in name[fixed : fixed + 3] if character.isalnum()}
    if varying & set("0123456789"):
        varying |= set("0123456789")
    digits = sorted(varying)
    places = [at for at, character in enumerate(last[: fixed + 3]) if character in varying]

    def number(name: str) -> int:
        value = 0
        for at in places:
            value = value * len(digits) + min(len(digits) - 1, bisect.bisect_left(digits, name[at : at + 1]))
        return value

    def name_at(distance: int) -> str | None:
        value, characters = number(last) + distance * pace // pages, list(last[: fixed + 3])
        for at in reversed(places):
            value, digit = divmod(value, len(digits))
            characters[at] = digits[digit]
        return None if value else "".join(characters)

    pace, cuts = max(pages, number(last) - number(first)), [last]
    for doubling in range(TUNING.cuts_at_once):
        distance = TUNING.range_pages << doubling
        cut, beyond = name_at(distance), name_at(distance + TUNING.range_pages // 2)
        if cut is None or beyond is None or (end is not None and beyond >= end):
            break
        if cut > cuts[-1]:
            cuts.append(cut)
    return cuts[1:]


async def in_ranges(
    ask: Ask, first: str, pages: int, last: Sequence[Info], token: str
) -> AsyncGenerator[Sequence[Info]]:
    """Yields the rest of a listing that began with ``first``. It has had ``pages``, ending with ``last``."""
    ranges, progress = _Ranges(ask, _Range("", token, first=first, count=pages)), Signal()
    ranges.cut(0, last)
    try:
        while ranges.pending:
            ranges.collect()
            ranges.request(progress)
            if (infos := ranges.take()) is None:
                await progress.wait()
            elif infos:
                yield infos
    finally:
        ranges.drop(0, len(ranges.pending))


class _Ranges:
    def __init__(self, ask: Ask, head: _Range) -> None:
        self._ask, self.pending = ask, [head]
        #: A cut wastes up to a page, and each page of use pays for one. That at most doubles the requests.
        self._credit: float = TUNING.cuts_at_once

    def _end_of(self, index: int) -> str | None:
        return self.pending[index + 1].start if index + 1 < len(self.pending) else None

    def _is_through(self, index: int) -> bool:
        part, end = self.pending[index], self._end_of(index)
        return part.is_at_end or part.error is not None or (end is not None and part.last > end)

    def cut(self, index: int, page: Sequence[Info]) -> None:
        part = self.pending[index]
        cuts = guess_cuts(part.first, part.count, [info.name for info in page], self._end_of(index))
        cuts = cuts[: int(max(0, self._credit))]
        self._credit -= len(cuts)
        self.pending[index + 1 : index + 1] = map(_Range, cuts)

    def drop(self, start: int, stop: int) -> None:
        for part in self.pending[start:stop]:
            if part.request:
                part.request.cancel()
        del self.pending[start:stop]

    def request(self, progress: Signal) -> None:
        """Asks for the next page of the first ranges, as far as the pages ahead of the consumer allow."""
        room = TUNING.pages_ahead
        for index, part in enumerate(self.pending):
            if (room := room - len(part.pages) - 1) < 0:
                return
            if (part.request is None or part.request.is_lost) and not self._is_through(index):
                part.request = Task(self._ask, part.start, part.token)
                part.request.when_done(progress.send)
                part.request.start(Priority.BULK if index else None)

    def collect(self) -> None:
        for index in itertools.count():  # The list changes as the loop goes.
            if index >= len(self.pending):
                return
            if (request := (part := self.pending[index]).request) and request.done:
                part.request = None
                try:
                    self._add(index, *request.result())
                except OSError as error:
                    part.error, self._credit = error, float("-inf")

    def _add(self, index: int, infos: Sequence[Info], token: str | None) -> None:
        part = self.pending[index]
        # A store may begin with the start itself, or with the folder that the start lies in.
        if part.start and not part.first and len(infos) > 1 and infos[1].name <= part.start:
            raise OSError("the store ignores the start of a listing")
        part.token, part.is_at_end, part.count = token, token is None, part.count + 1
        if infos:
            part.first, part.last = part.first or infos[0].name, infos[-1].name
            part.pages.append(infos)
        if part.is_at_end:
            self.drop(index + 1, len(self.pending))
        elif infos and not self._is_through(index):
            self._credit += 1
            self.cut(index, infos)

    def take(self) -> Sequence[Info] | None:
        """Makes a step towards the next entries, and returns any that it gives. None means to wait."""
        head, end = self.pending[0], self._end_of(0)
        if head.pages and (end is None or head.pages[0][-1].name <= end):
            return head.pages.pop(0)
        if not head.pages:
            if head.error:
                raise head.error
            if not head.is_at_end:
                return None
            self.drop(0, len(self.pending))
            return []
        following, page = self.pending[1], head.pages[0]
        if not (following.first or following.is_at_end or following.error):
            return None
        inside = bisect.bisect_left(page, following.first, key=lambda info: info.name)
        shared, theirs = page[inside:], following.pages[0] if following.pages else []
        # A page that ends where ours does must be the last, or the very same.
        covers = len(theirs) > len(shared) or (
            len(theirs) == len(shared) and (following.is_at_end or not inside)
        )
        if shared and covers and all(a.name == b.name for a, b in zip(shared, theirs, strict=False)):
            self.drop(0, 1)
            return page[:inside]
        self.drop(1, 2)
        return []
