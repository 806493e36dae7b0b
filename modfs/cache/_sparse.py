"""Serves a reader that picks small, lone pieces out of a file too large to keep, without whole blocks.

A piece is cached as a block whose index is the complement of the index that it starts in.
"""

from __future__ import annotations

import contextlib

from modfs.cache._store import BlockStore, CachedFile, Fetch, Piece

_FIRST_PROOF = 4  # lone misses. It doubles whenever a whole block would have saved a request


class SparseReader:
    def __init__(self, store: BlockStore, file: CachedFile, fetch: Fetch) -> None:
        self._store, self._file, self._fetch = store, file, fetch
        self._lone_misses, self._proof = 0, _FIRST_PROOF

    def read(self, start: int, stop: int, slack: int = 0) -> memoryview | None:
        """Returns the range and perhaps more, or None where whole blocks are the better buy."""
        step, blocks = self._store.block_size, self._file.blocks
        index, end = start // step, min(stop + slack, self._file.size)
        if end - start > step // 2 or index in blocks:
            return None
        pieces = [p for p in map(blocks.get, (~index, ~max(0, index - 1))) if isinstance(p, Piece)]
        for piece in pieces:
            assert piece.data is not None
            if piece.start <= start and stop <= piece.start + len(piece.data):
                self._store.counters.hits += 1
                with contextlib.suppress(KeyError):  # evicted this instant, but the bytes are still good
                    self._store.lru.move_to_end(piece)
                return piece.data[start - piece.start :]
        if pieces and self._lone_misses:
            self._lone_misses, self._proof = 0, 2 * self._proof
        if pieces or index - 1 in blocks or index + 1 in blocks:
            return None
        self._lone_misses += 1
        if self._lone_misses <= self._proof or self._file.handles > 1:  # others could share a block's fetch
            return None
        data = memoryview(b"".join(map(bytes, self._fetch(start, end, None))))
        self._store.keep_piece(self._file, start, data)
        return data
