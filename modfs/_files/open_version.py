"""One version of one file, open for reading.

An ``OpenVersion`` never changes its version: every request names it, and the caches keep bytes under it.
So it needs no further check, and any two reads of it belong together.

A read looks in the RAM tier first. A hit is served on the caller's thread, with no lock. For a miss, the
prefetch policy says how much to fetch, and the loop claims that in the RAM tier and waits for it. The
claimed memory is filled from the disk tier if there is one, and otherwise by ``fetch``.
"""

from __future__ import annotations

import asyncio
import errno
import functools
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import TYPE_CHECKING

from modfs._blocks.prefetch_queue import Prediction
from modfs._blocks.ram import CachedFile, Extent, Fill, RamTier, slices
from modfs._model.errors import PluginError
from modfs._model.info import Info
from modfs._model.ops import Buffer
from modfs._model.spans import aligned
from modfs._model.tuning import TUNING
from modfs._prefetch.policy import Policy
from modfs._prefetch.streams import NO_ADVICE, Advice, Shares
from modfs._runtime import loop, mapping, memory, tasks, workers
from modfs._runtime.gates import Priority
from modfs._store.fetch import Fetched, fetch
from modfs._store.store import Location

if TYPE_CHECKING:
    from modfs._blocks.disk import DiskEntry

_shares: weakref.WeakKeyDictionary[RamTier, Shares] = weakref.WeakKeyDictionary()


def disk_key(location: Location) -> tuple[str, ...]:
    """Returns a file's key in the disk cache. The cache's format requires exactly these three parts."""
    return location.store.connection.scheme, location.store.ops.store_id or "", location.path


def lower_tiers(location: Location, info: Info) -> tuple[Fill, DiskEntry | None]:
    """Returns the function that gets a version's bytes when RAM lacks them, and its entry on disk if any."""

    async def download(start: int, target: memoryview) -> None:
        await fetch(location, start, len(target), target, info)

    if location.store.disk is None or info.version is None:
        return download, None
    entry = location.store.disk.entry(disk_key(location), info.version, info.size or 0, download)
    return entry.fill, entry


class OpenVersion:
    """All the ranges that its methods are given lie inside the file, and are not empty."""

    def __init__(self, location: Location, first: Fetched) -> None:
        """``first`` is the reply that showed this version."""
        store, info = location.store, first.info
        self.location, self.info, self.size, self.detail = location, info, info.size or 0, first.detail
        #: This is set for a read with no handle, such as ``read_bytes``.
        self.is_one_off = False
        #: This allows the prediction that a handle will read the whole file.
        self.may_promote = True
        #: This is cleared when the caller has listed every range that it wants, leaving nothing to predict.
        self.may_prefetch = True
        self._ram, self._counters, self._spool = store.ram, store.counters, first.spool
        self._channel = location.channel
        # We keep the bytes of the first reply, since the cache may be too small or too crowded to keep them.
        self._head_start, self._head = first.start, first.data
        # Small reads count one hit for each block. The bytes of the first reply were counted as misses.
        self._last_block, self._missed = -1, range(first.start, first.start + len(first.data))
        # Without the RAM tier, a read that starts at this offset continues the previous one.
        self._reached = 0
        self._file: CachedFile | None = None
        # A server that ignores Range has sent the whole file, and the spool is the temporary file that holds
        # it.
        if first.spool is not None:
            self._fill: Fill = functools.partial(_read_spool, first.spool.fileno)
            self._on_disk = None
            # A spool this small is still in memory, and has no descriptor yet.
            if self.size <= TUNING.piece_bytes:
                first.spool.seek(0)
                self._head = first.spool.read()
            return
        self._fill, self._on_disk = lower_tiers(location, info)
        if store.uses_ram:
            # With no version, nothing shows that another handle sees the same bytes, so this handle gets a
            # cache entry of its own.
            key = object() if info.version is None else store.ram_key(location)
            self._file = self._ram.attach(key, info.version, self.size, self)
            if info.version is None and first.data:
                tasks.do(self._ram.seed, self._file, first.start, first.data)

    def release_head(self) -> None:
        """Drops our copy of the first reply, so that a handle holds no memory outside the cache's budget."""
        if self._file:
            self._head = b""

    async def discard(self) -> None:
        """Drops this version's bytes from every cache tier, because some of them are wrong."""
        if self._spool is None:
            self._head = b""
        if self._on_disk:
            await workers.run(workers.chores, self._on_disk.purge)
        if self._file:
            tasks.do(self._ram.drop, self._file, 0, self.size)

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()
        if file := self._file:
            self._ram.release(file, self)
            if not file.handles and file.policy:
                file.policy.close()
            # A one-off read prefetches for the next call, so its requests must go on after it closes.
            if not file.handles and not self.is_one_off:
                self._channel.prefetches.cancel(file)

    # Reading

    async def read(self, start: int, stop: int) -> bytes:
        """Reads a range for a caller who has no cursor."""
        if self._head_start <= start and stop <= self._head_start + len(self._head):
            return self._head[start - self._head_start : stop - self._head_start]
        file = self._file
        is_too_long = stop - start > self._ram.budget * TUNING.cached_read_share
        if file is None or (is_too_long and not file.ready(start, stop)):
            return await self._read_bypassing_ram(start, stop)
        return b"".join(await self._read_through_ram(file, start, stop, has_cursor=False))

    async def read_pieces(self, start: int, stop: int) -> list[Buffer]:
        """Reads a long range at a handle's cursor. The pieces are views of the cache, to save a copy."""
        if self._file is None:
            return [await self.read(start, stop)]
        return await self._read_through_ram(self._file, start, stop, has_cursor=True)

    async def read_some(self, position: int, length: int) -> Buffer:
        """Refills a handle's small buffer. It may return fewer bytes, or more for the handle to keep."""
        file = self._file
        if file is None:
            return await self._read_some_uncached(position, length)
        extent = file.find(position)
        if extent is None or extent.data is None:
            stop = min(self.size, position + length)
            extents = await self._miss(file, position, stop, length, False)
            # The handle gets the whole block, as a crowded cache may not keep the rest until it is read.
            return b"".join(slices(extents, position, position + self._ram.block_size)[0])
        if (block := position // self._ram.block_size) != self._last_block:
            self._counters.hits += position not in self._missed
            self._last_block = block
        offset = position - extent.start
        # The handle gets no more than it asked for, since a view that it kept would keep the whole extent in
        # memory.
        piece = extent.view(offset, offset + length)
        if extent.unread and extent.mark_read(offset, offset + len(piece)):
            self._note_first_read(file, position, position + len(piece), has_cursor=False)
        self._ram.touch(extent)
        return piece

    def stream(self, start: int) -> AsyncGenerator[Buffer]:
        """Yields the rest of the file, for a caller who is sure to want it all."""
        return self._stream_through_ram(self._file, start) if self._file else self._stream_uncached(start)

    # Without the RAM tier

    async def _read_some_uncached(self, position: int, length: int) -> Buffer:
        if self._head_start <= position < self._head_start + len(self._head):
            self._reached = self._head_start + len(self._head)
            return memoryview(self._head)[position - self._head_start :]
        is_sequential = position == self._reached and self.location.store.settings.prefetch
        # After a seek we fetch a few buffers' worth, since a reader seldom stops at the first.
        self._reached = min(self.size, position + (TUNING.piece_bytes if is_sequential else 4 * length))
        return await self.read(position, self._reached)

    async def _stream_uncached(self, start: int) -> AsyncGenerator[Buffer]:
        step = TUNING.request_bytes * (TUNING.large_files_at_once if self.location.store.is_cached else 1)
        for at in range(start, self.size, step):
            yield await self.read(at, min(self.size, at + step))

    def _cached_pieces(self, start: int, stop: int) -> Iterable[tuple[int, Buffer]]:
        """Returns the pieces of a range that need no request, in order, each with its offset."""
        if self._file is not None:
            extents = [
                part for part in self._file.survey(start, stop) if isinstance(part, Extent) and part.data
            ]
            offsets = [max(start, extent.start) for extent in extents]
            return zip(offsets, slices(extents, start, stop)[0], strict=True)
        first, end = max(start, self._head_start), min(stop, self._head_start + len(self._head))
        if first >= end:
            return []
        return [(first, memoryview(self._head)[first - self._head_start : end - self._head_start])]

    async def _read_bypassing_ram(self, start: int, stop: int) -> bytes:
        """Fetches ranges in parallel, each straight into its place in the result."""
        store = self.location.store
        result, target = memory.blank_bytes(stop - start)
        gaps, reached = [], start
        for at, piece in self._cached_pieces(start, stop):
            target[at - start : at - start + len(piece)] = piece
            gaps.append(range(reached, at))
            reached = at + len(piece)
        gaps.append(range(reached, stop))
        step = min(TUNING.request_bytes, 2 * self._channel.link.request_bytes())
        step = min(step, max(TUNING.first_read_bytes, (stop - start) // TUNING.requests_per_read))
        spans = [range(at, min(at + step, gap.stop)) for gap in gaps for at in gap[::step]]

        async def fill(span: range) -> None:
            await self._fill(span.start, target[span.start - start : span.stop - start])

        at_once = TUNING.requests_per_call if store.is_cached else 1
        await mapping.gather(fill, spans, at_once, Priority.URGENT)
        return result[: stop - start]

    # Through the RAM tier

    async def _read_through_ram(
        self, file: CachedFile, start: int, stop: int, *, has_cursor: bool
    ) -> list[Buffer]:
        if (extents := file.ready(start, stop)) is None:
            # A BufferedReader asks for the last bytes of a long read in a second step, so bring those too.
            slack = TUNING.reader_buffer_bytes if has_cursor else 0
            extents = await self._miss(file, start, stop, slack, has_cursor)
            pieces = slices(extents, start, stop)[0]
        else:
            self._counters.hits += 0 if stop - 1 in self._missed else self._ram.blocks(start, stop)
            pieces, is_first_read = slices(extents, start, stop)
            if is_first_read:
                self._note_first_read(file, start, stop, has_cursor)
        for extent in extents:
            self._ram.touch(extent)
        return pieces

    def _policy(self, file: CachedFile) -> Policy:
        if file.policy is None:
            ram, store = self._ram, self.location.store
            shares = _shares.get(ram) or _shares.setdefault(ram, Shares(ram.budget))
            file.policy = Policy(file, ram.block_size, store.settings.prefetch, shares, self._channel.link)
        policy: Policy = file.policy
        return policy

    def _note_first_read(self, file: CachedFile, start: int, stop: int, has_cursor: bool) -> None:
        # A fully cached file has nothing left to prefetch. The policy is still told of a large one, so that
        # its stream keeps its share of the budget.
        if self.may_prefetch and (file.cached < file.size or file.size > TUNING.window_bytes):
            self._act_on(file, self._policy(file).on_first_read(start, stop, has_cursor))

    async def _miss(
        self, file: CachedFile, start: int, stop: int, slack: int, has_cursor: bool
    ) -> list[Extent]:
        """``slack`` is how much more the handle's buffer is about to ask for."""
        ram = self._ram
        if not self.may_prefetch:
            wanted, advice = aligned(start, stop, ram.block_size, self.size), NO_ADVICE
        elif file.first_gap(start, stop):
            # Without a ``metadata_ttl`` the next one-off read makes a request anyway, so a prefetch would not
            # save it a round trip.
            is_prefetch_useful = not self.is_one_off or self.location.store.trusted_versions is not None
            policy = self._policy(file)
            wanted, advice = policy.on_miss(
                start, stop, slack, has_cursor, self.may_promote and not self.is_one_off
            )
            advice = advice if is_prefetch_useful or advice.is_stream else NO_ADVICE
        else:  # Every byte of the range has been requested already.
            wanted, advice = range(start, stop), self._policy(file).on_first_read(start, stop, has_cursor)
        # A handle that was opened under a ``metadata_ttl`` made no request, so it fetches the usual head now.
        if start == 0 and not file.extents and not self.is_one_off:
            wanted = range(max(wanted.stop, min(self.size, TUNING.head_bytes)))
        # If the cache cannot hold a few blocks for each handle, the rest of a block would be evicted before
        # it was read. So we then fetch only what was asked for.
        is_crowded = len(ram.handles) * 4 * ram.block_size > max(ram.budget, TUNING.request_bytes)
        if is_crowded:
            wanted = range(start, min(self.size, stop + slack))
        self._last_block = (stop - 1) // ram.block_size
        return await tasks.call(self._claim_and_wait, file, wanted, start, stop, advice)

    async def _claim_and_wait(
        self, file: CachedFile, wanted: range, start: int, stop: int, advice: Advice
    ) -> list[Extent]:
        """Starts requests for all that is ``wanted``, and waits for the part from ``start`` to ``stop``."""
        ram, step, found = self._ram, self._ram.block_size, list[Extent]()
        longest = max(TUNING.first_read_bytes + step, len(wanted) // TUNING.requests_per_read)
        longest = max(step, min(longest, TUNING.request_bytes, ram.budget // 2) // step * step)
        # The loop repeats if another reader's request for a part of the range has failed.
        while start < stop:
            keep = len(wanted) <= ram.budget * TUNING.cached_read_share or len(wanted) <= step
            extents = ram.claim(file, wanted, longest, ram.fetch_with(self._fill), keep=keep)
            # The prefetches are queued only now, so that this read's own requests go first.
            self._act_on(file, advice)
            try:
                for extent in extents:
                    if extent.stop <= start or extent.start >= stop:
                        continue
                    if not await ram.wait(extent):
                        break
                    found.append(extent)
                    start = extent.stop
            except asyncio.CancelledError:
                # A reader who has yet to reach one of these will claim it again.
                for extent in extents:
                    if extent.task and not (extent.waiters or extent.is_prefetch):
                        extent.task.cancel()
                raise
            except PluginError:
                # A plugin that breaks its contract may also have returned wrong bytes earlier, unnoticed.
                ram.drop(file, 0, self.size)
                raise
            wanted, advice = wanted[max(0, start - wanted.start) :], NO_ADVICE
        return found

    async def _stream_through_ram(self, file: CachedFile, start: int) -> AsyncGenerator[Buffer]:
        """Yields the file from ``start`` on, with a full window of prefetches in flight from the first read.

        It needs no policy, since every byte is wanted.
        """
        ram, link = self._ram, self._channel.link
        requested = kept_from = start
        while start < self.size:
            window = min(int(ram.budget * TUNING.window_share), link.window())
            upto = min(self.size, start + window - (start + window) % min(link.request_bytes(), window or 1))
            # ``handles.__len__`` serves as ``is_alive``, so the prediction lasts while a handle is open.
            advice = Advice([Prediction(requested, upto, file.handles.__len__)] if upto > requested else [])
            requested = max(requested, upto)
            if self.size > ram.budget:
                advice, kept_from = advice._replace(passed=range(kept_from, start)), start
            if extent := file.find(start):
                stop = extent.stop
            else:
                stop = aligned(start, start + TUNING.first_read_bytes, ram.block_size, self.size).stop
            if extent and extent.data is not None:
                self._act_on(file, advice)
                extents = [extent]
            else:
                extents = await tasks.call(
                    self._claim_and_wait, file, range(start, stop), start, stop, advice
                )
            for piece in slices(extents, start, stop)[0]:
                yield piece
            start = stop

    def _act_on(self, file: CachedFile, advice: Advice) -> None:
        if advice.passed or advice.predictions:
            loop.soon(self._follow, file, advice)

    def _follow(self, file: CachedFile, advice: Advice) -> None:
        if advice.passed:  # We drop first, to make room for what is predicted.
            self._ram.drop(file, advice.passed.start, advice.passed.stop, prefetched_only=True)
        self._channel.prefetches.add(lambda: file, self._fill, advice.predictions)


async def _read_spool(descriptor: Callable[[], int], start: int, target: memoryview) -> None:
    """Reads by position, since threads and forked children share the descriptor's offset."""
    if await workers.run(workers.chores, os.preadv, descriptor(), [target], start) != len(target):
        raise OSError(errno.EIO, "the temporary copy of the file is shorter than it should be")
