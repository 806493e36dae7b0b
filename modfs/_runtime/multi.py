"""libcurl's multi interface, through which the loop's one thread drives many transfers and also sleeps."""

from __future__ import annotations

import asyncio
import math
import selectors
from collections.abc import Mapping
from ctypes import byref, c_int
from typing import Any

from modfs._runtime.collector import collector
from modfs._runtime.libcurl import WaitFd, blocking, quick

# These are libcurl's flags for a descriptor that is ready.
_FLAGS = {selectors.EVENT_READ: 1, selectors.EVENT_WRITE: 4}
_LONGEST_SLEEP_SECONDS = 3600


class Multi:
    def __init__(self) -> None:
        self._pointer, self._count = quick.curl_multi_init(), byref(c_int())
        self._ends: dict[int, asyncio.Future[int]] = {}
        self._connecting: set[int] = set()

    def wake(self) -> None:
        """Ends the current ``poll``, or the next. Any thread may call this."""
        quick.curl_multi_wakeup(self._pointer)

    def poll(
        self, keys: Mapping[Any, selectors.SelectorKey], timeout: float | None
    ) -> list[tuple[selectors.SelectorKey, int]]:
        """Sleeps until a transfer has work or a descriptor is ready, and returns the ready ones."""
        # A loop's first descriptor serves only to wake it, so it need not be looked at between two busy
        # turns.
        if timeout == 0 and len(keys) == 1:
            return []
        wanted = list(keys.values())
        descriptors = (WaitFd * len(wanted))()
        for key, descriptor in zip(wanted, descriptors, strict=True):
            descriptor.fd = key.fd
            descriptor.events = sum(flag for event, flag in _FLAGS.items() if key.events & event)
        milliseconds = math.ceil(1000 * (_LONGEST_SLEEP_SECONDS if timeout is None else timeout))
        blocking.curl_multi_poll(self._pointer, descriptors, len(wanted), milliseconds, None)
        collector.hold()  # The hold may have ended during the sleep, and the next line allocates.
        return [
            (key, sum(event for event, flag in _FLAGS.items() if descriptor.revents & flag))
            for key, descriptor in zip(wanted, descriptors, strict=True)
            if descriptor.revents
        ]

    def perform(self) -> None:
        """Moves what bytes it can, and ends the transfers that are complete."""
        if not self._ends:
            return
        # A new connection calls back into Python. Beside a busy thread, each such call would wait 5 ms for
        # the GIL, unless we keep it.
        (quick if self._connecting else blocking).curl_multi_perform(self._pointer, self._count)
        while message := quick.curl_multi_info_read(self._pointer, self._count):
            found = message.contents
            self.end(found.handle, found.code)

    def start(self, handle: int, *, is_connected: bool) -> asyncio.Future[int]:
        """Returns a future for libcurl's code. The caller must call ``end`` if it stops waiting."""
        if code := quick.curl_multi_add_handle(self._pointer, handle):
            raise MemoryError(f"libcurl cannot start a transfer, with error {code}")
        if not is_connected:
            self._connecting.add(handle)
        future = self._ends[handle] = asyncio.get_running_loop().create_future()
        return future

    def end(self, handle: int, code: int) -> None:
        if (future := self._ends.pop(handle, None)) is not None:
            self._connecting.discard(handle)
            quick.curl_multi_remove_handle(self._pointer, handle)
            if not future.done():
                future.set_result(code)
