"""A snapshot that reads through the block cache, the disk tier and the read-ahead policy."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from modfs._errors import PluginError
from modfs._info import Info
from modfs._layers.backend import Place
from modfs._layers.link import Link
from modfs._ops import Buffer
from modfs._reading.parquet import ParquetAdvisor, Prediction, Room
from modfs._reading.snapshot import Snapshot
from modfs._settings import KIB, MIB
from modfs.cache._prefetch import Guess
from modfs.cache._readahead import MAX_WINDOW, NO_ADVICE, Advice, ReadAhead
from modfs.cache._reads import copy_out, read_blocks, slices
from modfs.cache._sparse import SparseReader
from modfs.cache._store import Block, BlockStore, Fetch

if TYPE_CHECKING:
    from modfs.cache._disk import DiskEntry

BUFFER_SIZE = 16 * KIB  # of the BufferedReader in front: large for tiny reads, small for random ones
_PRIVATE_BYTES = MIB  # what a handle may hold for itself when caching is off
_CONNECTIONS = 12  # made ahead of need: about as many as fill a link
_DIRECT_FROM_DISK = 256 * KIB


def disk_identity(place: Place) -> tuple[str, ...]:
    connection = place.backend.connection
    return (connection.scheme, connection.ops.store_id or "", place.path)


def _room_for_guesses(store: BlockStore, link: Link) -> Room:
    sure = min(MAX_WINDOW, store.budget // 4, link.allowance())
    # A doubtful guess may take as long as the round trip that it would save.
    return Room(sure, min(sure, int(link.bandwidth * link.latency)))


class CachedSnapshot(Snapshot):
    def __init__(self, place: Place, info: Info) -> None:
        super().__init__(place, info)
        backend, path = place
        store, self._prefetch = backend.store, backend.settings.prefetch
        self._counters = backend.counters
        self._is_private = store.budget < store.block_size
        if self._is_private:
            budget = max(_PRIVATE_BYTES, store.block_size)
            store = BlockStore(store.block_size, budget, backend.counters, store.patience)
            self._prefetch = False
        self._store, self._step = store, store.block_size
        self._fetch: Fetch = functools.partial(backend.downloader.chunks, path, info)
        self.disk: DiskEntry | None = None
        if backend.disk and info.version is not None:
            self.disk = backend.disk.entry(disk_identity(place), info.version, self.size, self._fetch)
            self._fetch = self.disk.fetch
        self._parquet: ParquetAdvisor | None = None
        self._streamed_to, self._quiet, self._is_warm = 0, range(0), False
        # With no version, nothing shows that another handle sees the same bytes.
        key = (backend, path) if info.version is not None else object()
        version = None if info.version is None else (info.version, info.content_encoding)
        self._file = store.attach(key, version, self.size)
        self._blocks = self._file.blocks
        is_huge = self.size > max(MAX_WINDOW, store.budget // 2) and not self.disk and not self._is_private
        self._sparse = SparseReader(store, self._file, self._fetch) if is_huge else None

    def seed(self, start: int, data: bytes) -> None:
        self.head = (start, data)
        self._store.seed(self._file, start, data)

    def expect_no_more(self) -> None:
        self._prefetch, self._streamed_to = False, -1

    def close(self) -> None:
        if self._file.handles == 1 and self._file.advice:
            self._file.advice.close()
        self._store.release(self._file)
        if self._is_private:
            self._store.lru.clear()
            self._blocks.clear()

    def around(self, position: int, length: int) -> tuple[int, Buffer]:
        index = position // self._step
        block = self._blocks.get(index)
        if block is not None and (data := block.data) is not None:
            if block.unread:
                block.unread = False
                self._counters.hits += block.speculative
                if index not in self._quiet:
                    self._report_progress(index)
            else:
                self._counters.hits += 1
            try:  # noqa: SIM105  (a context manager would double the cost of a hit)
                self._store.lru.move_to_end(block)
            except KeyError:
                pass
            return index * self._step, data
        # Twice the length, as a BufferedReader asks for a longer read in two steps.
        if self._sparse and (piece := self._sparse.read(position, min(self.size, position + length), length)):
            return position, piece
        start = index * self._step
        stop = min(self.size, -(-(position + length) // self._step) * self._step)
        # Two blocks where the read crosses a boundary, and more where blocks are tiny.
        batches = self._batches(start, stop, asked=(position, position + length))
        pieces = slices(batches, self._step, start, stop)
        return start, pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _report_progress(self, index: int) -> None:
        """The policy need not hear of every block of a stream that is well under way."""
        first = self._quiet.start if index == self._quiet.stop and self._quiet else index
        advice = self._advise(first * self._step, index * self._step + 1)
        self._quiet = range(index + 1, index + 1 + advice.quiet)
        self._act_on(advice)

    def _pieces(self, start: int, stop: int) -> list[memoryview]:
        if self._sparse and (piece := self._sparse.read(start, stop)):
            return [piece[: stop - start]]
        return slices(self._batches(start, stop), self._step, start, stop)

    def _fill(self, start: int, target: memoryview, is_buffered: bool) -> None:
        if self.disk and len(target) >= _DIRECT_FROM_DISK and start // self._step not in self._blocks:
            done = self.disk.read_into(start, target)  # RAM would only add a copy
            start, target = start + done, target[done:]
        if target:
            batches = self._batches(start, start + len(target), slack=BUFFER_SIZE * is_buffered)
            copy_out(batches, self._step, start, target)

    def _batches(
        self, start: int, stop: int, asked: tuple[int, int] | None = None, slack: int = 0
    ) -> Iterator[list[Block]]:
        blocks, step = self._blocks, self._step
        first, last = blocks.get(start // step), blocks.get((stop - 1) // step)
        is_miss = first is None or last is None
        advice = NO_ADVICE
        if is_miss and self._prefetch:
            self._warm_up()
        if first is None or last is None or first.unread or last.unread:
            advice = self._advise(*(asked or (start, stop)), is_miss, has_cursor=bool(slack))
        through = max(advice.through, -(-min(self.size, stop + slack) // step))
        if not self._prefetch and start // step == self._streamed_to:
            through = max(through, self._unaided_window(start))
        if is_miss and self._prefetch is True and not advice.streaming and not self._parquet:
            advice = advice._replace(guesses=advice.guesses + self._note_miss())
        act = functools.partial(self._act_on, advice)
        try:
            yield from read_blocks(
                self._store, self._file, start, stop, self._fetch,
                through=through, split=True, after_claim=act if advice.guesses or advice.passed else None,
            )  # fmt: skip
        except PluginError:
            self._store.drop(self._file, list(blocks))
            raise
        if is_miss:
            self._streamed_to = max(through, -(-stop // step))

    def _warm_up(self) -> None:
        """Whatever the pattern, parallel requests are likely next, and connections take a while."""
        if not self._is_warm:
            self._is_warm = True
            self.place.backend.driver.warm_up(self.place.path, min(_CONNECTIONS, self.size // (2 * MIB)))

    def _unaided_window(self, start: int) -> int:
        """With the cache off, a sequential read still needs fewer requests than it has blocks."""
        if not self._is_private or not self.place.backend.settings.prefetch:
            return 0
        return math.ceil(min(self.size, start + _PRIVATE_BYTES) / self._step)

    def _read_ahead(self) -> ReadAhead:
        file = self._file
        if file.advice is None:
            backend = self.place.backend
            file.advice = ReadAhead(file, self._store, backend.shares, backend.downloader.link)
        policy: ReadAhead = file.advice
        return policy

    def _note_miss(self) -> list[Guess]:
        """A miss costs a round trip: what it spends on its own bytes would be spent on the whole file too."""
        link = self.place.backend.downloader.link
        return self._read_ahead().missed(link.typical_latency(), self._fetch, lambda: link.bandwidth)

    def _advise(self, start: int, stop: int, is_miss: bool = False, has_cursor: bool = False) -> Advice:
        if not self._prefetch or len(self._blocks) * self._step >= self.size <= MAX_WINDOW:
            return NO_ADVICE
        if is_miss and not self._parquet:
            room = functools.partial(_room_for_guesses, self._store, self.place.backend.downloader.link)
            self._parquet = ParquetAdvisor.from_cache(self.size, self._cached, room)
            self._sparse = None if self._parquet else self._sparse  # which would hide reads from the advisor
        if self._parquet and (predictions := self._parquet.advise(start, stop)) is not None:
            return Advice([self._as_guess(prediction) for prediction in predictions])
        return self._read_ahead().advise(start // self._step, -(-stop // self._step), self._fetch, has_cursor)

    def _as_guess(self, prediction: Prediction) -> Guess:
        start, stop, is_alive = prediction
        first, end = max(0, start) // self._step, -(-min(stop, self.size) // self._step)
        return Guess(
            self._file, self._fetch, first, end, 2 * MIB, lambda index: index if is_alive() else None
        )

    def _act_on(self, advice: Advice) -> None:
        if advice.passed:
            self._store.drop(self._file, advice.passed, speculative_only=True)
        if advice.guesses:
            self.place.backend.prefetcher.add(advice.guesses)
            self._warm_up()

    def _cached(self, start: int, stop: int) -> bytes | None:
        first, parts = start // self._step, []
        for index in range(first, -(-stop // self._step)):
            if (block := self._blocks.get(index)) is None or block.data is None:
                return None
            parts.append(block.data)
        return b"".join(parts)[start - first * self._step : stop - first * self._step]
