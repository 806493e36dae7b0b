"""The one memory budget that all the uploads of a process share.

An upload holds memory in two ways, and each has half of the budget.

- Parts that are *in flight* will free their memory by themselves, so a writer waits at its server's gate.
- A part that is still being *filled* frees nothing until its program writes more. To wait for that could
  take for ever, as when one thread has 500 files open. So if there is no room, it goes to a temporary file.
"""

from __future__ import annotations

import collections
import os
import tempfile
from typing import IO

from modfs._model.tuning import TUNING
from modfs._runtime import forks, memory, threads


class _Budget:
    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        """A child cannot go on with its parent's uploads, so it starts with nothing."""
        self.lock = threads.new_lock()
        self.filling_bytes = 0
        # All the parts that are on disk share one file, so that they need only one descriptor.
        self.file: IO[bytes] | None = None
        self._end = self._slots_in_use = 0
        self._free_slots: dict[int, list[int]] = collections.defaultdict(list)  # These are offsets, by size.

    def take_memory(self, size: int) -> bool:
        with self.lock:
            fits = self.filling_bytes + size <= TUNING.all_uploads_bytes // 2
            if fits:
                self.filling_bytes += size
            return fits

    def free_memory(self, size: int) -> None:
        with self.lock:
            self.filling_bytes -= size

    def take_slot(self, size: int) -> int:
        with self.lock:
            self.file = self.file or tempfile.TemporaryFile(buffering=0)
            self._slots_in_use += 1
            if self._free_slots[size]:
                return self._free_slots[size].pop()
            self._end += size
            return self._end - size

    def free_slot(self, offset: int, size: int) -> None:
        with self.lock:
            self._free_slots[size].append(offset)
            self._slots_in_use -= 1
            if self.file and not self._slots_in_use:
                self.file.close()
                self.file, self._end = None, 0
                self._free_slots.clear()


_budget = _Budget()


class PartBuffer:
    """Gathers the bytes of one part. Call ``free`` when they have been sent or given up."""

    def __init__(self, capacity: int, *, is_likely_full: bool) -> None:
        """Most files are far smaller than a part, so the buffer grows unless it ``is_likely_full``."""
        self.capacity, self.filled = capacity, 0
        self._is_likely_full = is_likely_full
        self._memory: bytearray | memoryview = bytearray()
        self._slot: int | None = None  # This is the part's offset in the temporary file, if it is there.

    def add(self, piece: memoryview) -> None:
        if self._slot is None and not _budget.take_memory(len(piece)):
            self._slot = _budget.take_slot(self.capacity)
            earlier, self._memory = memoryview(self._memory)[: self.filled], bytearray()
            _budget.free_memory(self.filled)
            self._write_to_disk(0, earlier)
        start, self.filled = self.filled, self.filled + len(piece)
        if self._slot is not None:
            self._write_to_disk(start, piece)
        elif not start and type(piece.obj) is bytes and len(piece) in (self.capacity, len(piece.obj)):
            self._memory = piece  # A bytes object cannot change, so it needs no copy unless more follows.
        else:
            if not start or (isinstance(self._memory, memoryview) and self._memory.readonly):
                earlier = memoryview(self._memory)
                self._memory = memory.allocate(self.capacity) if self._is_likely_full else bytearray()
                self._memory[:start] = earlier
            self._memory[start : self.filled] = piece

    def _write_to_disk(self, start: int, data: memoryview) -> None:
        assert _budget.file is not None and self._slot is not None
        while data:
            written = os.pwrite(_budget.file.fileno(), data, self._slot + start)
            start, data = start + written, data[written:]

    @property
    def is_on_disk(self) -> bool:
        return self._slot is not None

    def contents(self) -> memoryview:
        if self._slot is None:
            return memoryview(self._memory)[: self.filled]
        assert _budget.file is not None
        data, done = memory.allocate(self.filled), 0
        while done < self.filled:
            if not (count := os.preadv(_budget.file.fileno(), [data[done:]], self._slot + done)):
                raise OSError("the temporary file has lost a part of an upload")
            done += count
        return data

    def free(self) -> None:
        if self._slot is None:
            _budget.free_memory(self.filled)
        else:
            _budget.free_slot(self._slot, self.capacity)
        self._memory, self._slot, self.filled = bytearray(), None, 0
