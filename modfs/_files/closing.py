"""Decides whether a call of ``close()`` finishes a file or abandons it after an error.

A writer must publish nothing when its ``with`` block fails. If the writer is the context manager, its
``__exit__`` is told of the exception. But a wrapper such as TextIOWrapper, ZipFile or pandas's handle just
calls ``close()``, whatever has happened. That an exception is being handled proves nothing, because a program
may well finish a log and close it in an ``except`` or ``finally`` block.

So we look at the calling frames. CPython leaves a ``with`` block through one of two pieces of bytecode. After
success it calls ``__exit__`` with an ordinary call. After an exception it uses the instruction
WITH_EXCEPT_START, which exists for nothing else. A calling frame that stands at that instruction is therefore
a ``with`` statement that is failing right now, however many wrappers lie between it and us.

This assumes that every supported Python compiles ``with`` that way, which the tests check on each of them.
"""

from __future__ import annotations

import functools
import sys
from types import CodeType, FrameType


@functools.lru_cache(maxsize=256)
def _failing_offsets(code: CodeType) -> frozenset[int]:
    """Returns the bytecode offsets that call ``__exit__``, or await ``__aexit__``, after an exception."""
    import dis

    offsets, start = set[int](), None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "WITH_EXCEPT_START":
            start = instruction.offset
        # This jump tests what ``__exit__`` returned, so the call is over by then.
        elif start is not None and instruction.opname.startswith("POP_JUMP"):
            offsets.update(range(start, instruction.offset))
            start = None
    return frozenset(offsets)


def _failing_statements() -> set[tuple[int, int]]:
    """Names each failing ``with`` statement among our callers, by its frame and its place in the code."""
    found = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_lasti in _failing_offsets(frame.f_code):
            found.add((id(frame), frame.f_lineno))
        frame = frame.f_back
    return found


class FailureWatch:
    """Detects the ``with`` statements that fail after a file was opened.

    Those that were failing already are ignored, so that an ``__exit__`` method can itself open a file and
    publish it.
    """

    def __init__(self) -> None:
        # Usually no exception is being handled, and then there is no need to look at any frame.
        self._earlier = _failing_statements() if sys.exception() else set()
        self._earlier_error = sys.exception() if self._earlier else None

    def is_given_up(self) -> bool:
        """Says whether a ``with`` statement on the call stack has failed since the file was opened."""
        if (error := sys.exception()) is None:
            return False
        failing = _failing_statements()
        # A loop can fail at the same statement again, but then with another exception. So we ignore the
        # earlier statements only if their exception is still in the current exception's chain.
        while error is not None and error is not self._earlier_error:
            error = error.__context__
        return bool(failing if error is None else failing - self._earlier)
