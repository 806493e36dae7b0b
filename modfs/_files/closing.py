"""Decides whether a call of ``close()`` finishes a file or abandons it after an error.

A writer must publish nothing when its ``with`` block fails. If the writer is the context manager, its
``__exit__`` is told of the exception. But a wrapper such as TextIOWrapper, ZipFile or pandas's handle just
calls ``close()``, whatever has happened. That an exception is being handled proves nothing, because a program
may well finish a log and close it in an ``except`` or ``finally`` block.

So we look at the calling frames. CPython leaves a ``with`` block through one of two pieces of bytecode. After
success it calls ``__exit__`` with an ordinary call. After an exception it uses the instruction
WITH_EXCEPT_START, which exists for nothing else. A file is given up only if a frame that stands at that
instruction has reached us through known wrappers alone. Any other frame in between is code that has chosen to
close the file, and so the file is published, as with other libraries.

This assumes that every supported Python compiles ``with`` that way, which the tests check on each of them.
"""

from __future__ import annotations

import dis
import functools
import gc
import sys
import warnings
from types import CodeType, FrameType
from typing import Any

# These packages pass a close on to the file that they wrap, with no choice of their own.
_WRAPPERS = frozenset((
    "modfs", "_pyio", "codecs", "contextlib", "gzip", "bz2", "lzma", "compression", "backports", "zipfile",
    "tarfile", "wave", "fsspec", "upath", "pandas", "pyarrow",
))  # fmt: skip
# These always close a file that they open, so one that they drop was abandoned after an error.
_CLOSERS = ("pandas.", "pyarrow.parquet.", "pyarrow.dataset.", "dask.", "xarray.", "torch.")
# A wrapper of the standard library keeps its file in one of these attributes.
_WRAPPED = ("buffer", "raw", "fileobj", "_fp", "fp", "stream")


@functools.lru_cache(maxsize=256)
def _failing_offsets(code: CodeType) -> frozenset[int]:
    """Returns the bytecode offsets that call ``__exit__``, or await ``__aexit__``, after an exception."""
    offsets, start = set[int](), None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "WITH_EXCEPT_START":
            start = instruction.offset
        # This jump tests what ``__exit__`` returned, so the call is over by then.
        elif start is not None and instruction.opname.startswith("POP_JUMP"):
            offsets.update(range(start, instruction.offset))
            start = None
    return frozenset(offsets)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class FailureWatch:
    """Detects a ``with`` statement that fails after a file was opened.

    An error that was being handled already is ignored, so that a clean-up can itself write a file.
    """

    def __init__(self) -> None:
        self._earlier = sys.exception()

    def failure(self) -> BaseException | None:
        """Returns the exception of a failing ``with`` statement that is closing the file, or None."""
        if (error := sys.exception()) is None or error is self._earlier:
            return None
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_lasti in _failing_offsets(frame.f_code):
                return error
            if _module_of(frame).partition(".")[0] not in _WRAPPERS:
                break
            frame = frame.f_back
        return None


def warn_if_unseen(error: BaseException | None, name: str) -> None:
    """Names a file that is given up after an exception that may end with no message, as sys.exit(0) does."""
    is_seen = isinstance(error, Exception | KeyboardInterrupt) or (
        isinstance(error, SystemExit) and error.code
    )
    if error is not None and not is_seen:
        message = f"{name} is not written, because {type(error).__name__} left its `with` block"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def calling_module() -> str:
    """Returns the name of the module that has called modfs, directly or through fsspec."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _module_of(frame).startswith(("modfs.", "fsspec.")):
        frame = frame.f_back
    return _module_of(frame) if frame else ""


def is_opened_by_a_closer() -> bool:
    return (calling_module() + ".").startswith(_CLOSERS)


def close_with_wrappers(file: Any) -> None:
    """Closes a file at exit. A wrapper that is still open may hold its last bytes, and is closed first."""
    referrers = gc.get_referrers(file)
    referrers += gc.get_referrers(*[each for each in referrers if type(each) is dict])
    for wrapper in referrers:
        is_known = type(wrapper).__module__.partition(".")[0] in (*_WRAPPERS, "_io") and hasattr(
            wrapper, "close"
        )
        if is_known and any(getattr(wrapper, name, None) is file for name in _WRAPPED):
            close_with_wrappers(wrapper)
    file.close()
