"""Keeps the program's log handlers off modfs's threads.

A caller may hold a handler's lock while it waits for us, as when a signal handler saves a file, or when the
log is itself written through modfs. So our threads hand their records to a thread that nobody waits for.
"""

from __future__ import annotations

import _queue
import atexit
import logging

from modfs._model.tuning import TUNING
from modfs._runtime import forks, tasks, threads

log = logging.getLogger("modfs")


class _Relay:
    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._queues: dict[None, _queue.SimpleQueue[logging.LogRecord | tasks.Signal]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if tasks.is_callers_thread():
            return True
        new: _queue.SimpleQueue[logging.LogRecord | tasks.Signal] = _queue.SimpleQueue()
        if (queue := self._queues.setdefault(None, new)) is new and not threads.try_to_start(self._run):
            self._queues.clear()
            return True
        queue.put(record)
        return False

    def _run(self) -> None:
        queue = self._queues[None]
        while True:
            if isinstance(item := queue.get(), tasks.Signal):
                item.send()
            else:
                log.handle(item)

    def flush(self) -> None:
        """Waits for the records so far to be handled."""
        if queue := self._queues.get(None):
            queue.put(handled := tasks.Signal())
            tasks.wait(handled.wait(TUNING.exit_seconds))


relay = _Relay()
log.addFilter(relay)
atexit.register(relay.flush)
