"""Reading a range through the block store: claim what is missing, start the requests, wait in order."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from modfs import _pool
from modfs._settings import MIB
from modfs.cache._arena import gather
from modfs.cache._store import MAX_REQUEST, Block, BlockStore, CachedFile, Fetch, Flight

_MIN_SPLIT = MIB  # below this, a second request costs more than it saves
_WINDOW = 64 * MIB


def read_blocks(
    store: BlockStore,
    file: CachedFile,
    start: int,
    stop: int,
    fetch: Fetch,
    *,
    through: int = 0,
    split: bool = False,
    after_claim: Callable[[], object] | None = None,
) -> Iterator[list[Block]]:
    """Yields, in batches, the blocks that hold a non-empty range inside the file.

    If the last block is missing, its request goes on up to the block before ``through``. With ``split``,
    a long run of misses is spread over more requests than its size demands.
    """
    step = store.block_size
    first, end = start // step, -(-stop // step)
    if stop - start <= MAX_REQUEST and (ready := _if_all_cached(store, file, range(first, end))):
        if after_claim:
            after_claim()
        yield ready
        return
    keep = stop - start <= store.budget
    request = min(MAX_REQUEST, max(_MIN_SPLIT, (stop - start) // 16)) if split else MAX_REQUEST
    run = max(1, request // step)
    window = max(2, _WINDOW // step // run) * run
    pending: collections.deque[Block] = collections.deque()
    index, claimed, unstarted, ready = first, first, list[Flight](), []
    try:
        while index < end:
            if claimed < end and claimed - index <= window - run:
                upto = min(end, index + window)
                extra = through if upto == end and end - 1 not in file.blocks else 0
                indexes = range(claimed, max(upto, extra))
                pending += store.claim(file, indexes, fetch, unstarted, needed=upto, run=run, keep=keep)
                claimed = upto
                _launch(store, unstarted, -1 if after_claim else end)
                if after_claim:  # only now, so that this read's own requests go first
                    after_claim()
                    after_claim = None
            block = pending.popleft()
            if block.data is None and store.wait(block) is None:
                claimed = index
                pending.clear()
                continue
            block.unread = False
            ready.append(block)
            index += 1
            if len(ready) >= run or index == end:
                yield ready
                ready = []
    finally:
        if unstarted:  # after Ctrl-C, nobody would run these
            store.abandon(unstarted)


def _if_all_cached(store: BlockStore, file: CachedFile, indexes: range) -> list[Block] | None:
    blocks = [
        block for block in map(file.blocks.get, indexes) if block is not None and block.data is not None
    ]
    if len(blocks) < len(indexes):
        return None
    with contextlib.suppress(KeyError):  # evicted this instant, but the bytes are still good
        for block in blocks:
            store.counters.hits += block.speculative or not block.unread
            block.unread = False
            store.lru.move_to_end(block)
    return blocks


def _launch(store: BlockStore, flights: list[Flight], end: int) -> None:
    # A lone request that brings little more than this read needs saves a hand-over by running here.
    if len(flights) == 1 and flights[0].blocks and flights[0].blocks[-1].index <= end:
        store.run(flights[0])
        flights.clear()
    while flights:
        _pool.start(functools.partial(store.run, flights[0]))
        del flights[0]


def copy_out(batches: Iterable[list[Block]], step: int, start: int, target: memoryview) -> None:
    """Fills the target with the blocks' bytes from ``start`` on."""
    at = 0
    for blocks in batches:
        pieces: list[memoryview] = []
        address = end = size = 0
        for block in blocks:
            assert block.data is not None
            skip = start + at + size - block.index * step
            piece = block.data[skip : skip + len(target) - at - size]
            if pieces and (not block.address or block.address != end):
                gather(target[at : (at := at + size)], pieces, address)
                pieces, size = [], 0
            if not pieces:
                address = block.address and block.address + skip
            pieces.append(piece)
            size, end = size + len(piece), block.address and block.address + step
        gather(target[at : (at := at + size)], pieces, address)


def slices(batches: Iterable[list[Block]], step: int, start: int, stop: int) -> list[memoryview]:
    return [
        block.data[max(0, start - block.index * step) : stop - block.index * step]
        for blocks in batches
        for block in blocks
        if block.data is not None
    ]
