"""What each process of a job tells ``modfs run --stats``, through a file of its own in a shared folder.

The file is a table of named sums. It is mapped into memory, so it is current however the process ends.
Workers are often killed.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import mmap
import os
import struct
import tempfile
import time
from collections.abc import Iterator

from modfs._model.urls import redact
from modfs._runtime import forks

#: This variable names the folder.
FOLDER = "MODFS_RUN_STATS"
#: This file in that folder has a line for each thing that was left to s3fs, gcsfs or adlfs.
LEFT_OUT = "left-out"
#: This kind of time is spent on round trips that a ``metadata_ttl`` would save.
AVOIDABLE = "avoidable"
_ROW, _SUM, _ROWS = struct.Struct("d1016s"), struct.Struct("d"), 4096
clock = time.monotonic
_DEEPEST = 8  # A folder's name is cut off at this many segments.


class _Report:
    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    # A child needs a file of its own, or its updates would race with its parent's in the shared mapping.
    def _after_fork(self) -> None:
        self._rows: dict[str, tuple[mmap.mmap, int]] = {}
        self._table: mmap.mmap | None = None
        self._numbers = itertools.count()
        self._active, self._counted_until = collections.Counter[str](), dict[str, float]()

    def add(self, name: str, amount: float) -> None:
        if (row := self._rows.get(name)) is None:
            if (number := next(self._numbers)) >= _ROWS:
                return
            # Two threads may both get here. The rows or files that they then make add up just the same.
            table = self._table = self._table or _new_table()
            _ROW.pack_into(table, number * _ROW.size, 0, os.fsencode(name))
            row = self._rows[name] = table, number * _ROW.size
        _SUM.pack_into(*row, _SUM.unpack_from(*row)[0] + amount)

    @contextlib.contextmanager
    def timing(self, kind: str, url: str) -> Iterator[None]:
        """Counts the time in which anything of this kind is under way, so that overlaps count once."""
        if not self._active[kind]:
            self._counted_until[kind] = clock()
        self._active[kind] += 1
        try:
            yield
        finally:
            self._active[kind] -= 1
            now = clock()
            since, self._counted_until[kind] = self._counted_until.get(kind, now), now
            # Once the table is half full, time goes to the bucket, which is the third segment of a URL.
            segments = redact(url).split("/")[:-1][: _DEEPEST if len(self._rows) < _ROWS // 2 else 3]
            self.add(f"{kind} {'/'.join(segments)}", now - since)


def _new_table() -> mmap.mmap:
    # The folder is gone if this process has outlived the command. The sums then stay in private memory.
    with (
        contextlib.suppress(OSError, KeyError),
        open(tempfile.mkstemp(dir=os.environ[FOLDER])[0], "r+b") as file,
    ):
        file.truncate(_ROWS * _ROW.size)
        return mmap.mmap(file.fileno(), 0)
    return mmap.mmap(-1, _ROWS * _ROW.size)


report = _Report()


def add_up(folder: str) -> dict[str, float]:
    sums = collections.defaultdict[str, float](float)
    for name in set(os.listdir(folder)) - {LEFT_OUT}:
        with open(os.path.join(folder, name), "rb") as file:
            for amount, row_name in _ROW.iter_unpack(file.read()):
                if amount:
                    sums[os.fsdecode(row_name.rstrip(b"\0"))] += amount
    return sums


@functools.cache
def note_left_out(what: str) -> None:
    """Records something that a stand-in has left to the real library."""
    with (
        contextlib.suppress(OSError, KeyError),
        open(os.path.join(os.environ[FOLDER], LEFT_OUT), "a") as file,
    ):
        file.write(what + "\n")
