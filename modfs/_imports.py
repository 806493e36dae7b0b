"""Delays a fork while another thread is importing a part of modfs, a plugin or a plugin's SDK.

The child would inherit that import's lock without the thread that holds it, and would wait for it for ever.
So a hook before each fork polls the stacks of the other threads, until none has both an import and modfs code
on it. This module is loaded by ``import modfs``, so it has to stay tiny.
"""

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# The wait is limited because the import may itself be waiting for the thread that forks.
_PATIENCE_SECONDS = 10.0


def _is_importing_for_modfs(frame: "FrameType | None") -> bool:
    modules = set()
    while frame is not None:
        modules.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        if frame.f_code.co_name == "_find_and_load":
            modules.add("an import")
        frame = frame.f_back
    return {"an import", "modfs"} <= modules


def wait_for_imports() -> None:
    deadline, me = time.monotonic() + _PATIENCE_SECONDS, _thread.get_ident()
    while time.monotonic() < deadline:
        if not any(
            _is_importing_for_modfs(top) for thread, top in sys._current_frames().items() if thread != me
        ):
            return
        time.sleep(0.001)


os.register_at_fork(before=wait_for_imports)
