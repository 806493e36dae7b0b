"""What every command is given, and how it prints."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import select
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, Any

from modfs._api.filesystem import FileSystem
from modfs._model.errors import TreeError, describe
from modfs._model.info import Info
from modfs._model.progress import Progress
from modfs._model.urls import redact

# A name could garble a terminal with control characters, line separators or bidirectional marks. Surrogates,
# which stand for undecodable bytes, cannot be printed at all.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def human_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def timestamp(mtime: float | None) -> str:
    return "-" if mtime is None else datetime.fromtimestamp(mtime, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def as_record(info: Info) -> dict[str, Any]:
    shown = {name: value for name, value in vars(info).items() if name != "write_id"}
    return shown | {"url": redact(info.url)}


def complain(error: BaseException) -> None:
    if isinstance(error, TreeError):
        for url, failure in error.failures.items():
            # A copy's error may name the target instead of the source. Both URLs are then printed.
            places = dict.fromkeys((redact(url), getattr(failure, "filename", None) or redact(url)))
            print(printable(f"modfs: {' -> '.join(places)}: {describe(failure)}"), file=sys.stderr)
        return
    where = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
    print(printable(f"modfs: {where}{describe(error)}"), file=sys.stderr)


def write_all(file: IO[bytes], data: bytes) -> None:
    """Writes all of the data. With PYTHONUNBUFFERED, standard output is a raw file that may take a part."""
    rest = memoryview(data)
    while rest:
        if (count := file.write(rest)) is None:  # The file is non-blocking, and full.
            select.select([], [file], [])
        else:
            rest = rest[count:]


@dataclass
class Console:
    args: argparse.Namespace
    fs: FileSystem

    def say(self, text: str, record: dict[str, Any]) -> None:
        print(json.dumps(record) if self.args.json else printable(text))

    def report(self, action: str, source: str | None, target: str, *, always: bool = False) -> None:
        """Prints a change that was made, or that a dry run would make, if the flags ask for such output."""
        if self.args.json or self.args.dry_run or ((always or self.args.verbose) and not self.args.quiet):
            source, target = source and redact(source), redact(target)
            text = f"{action} {source} -> {target}" if source else f"{action} {target}"
            self.say(text, {"action": action, "source": source, "target": target})

    @contextlib.contextmanager
    def progress(self, total: int | None, *, is_wanted: bool = True) -> Iterator[Progress]:
        """Shows a bar with the bytes, the rate and the time left."""
        from tqdm import tqdm

        is_shown = self.args.progress or (is_wanted and sys.stderr.isatty() and not self.args.json)
        is_shown = is_shown and not (self.args.dry_run or self.args.quiet)
        # A log keeps every redraw of the bar, so redraws are rare when stderr is not a terminal.
        pause = 0.1 if sys.stderr.isatty() else 5
        with tqdm(
            total=total, unit="B", unit_scale=True, unit_divisor=1024, mininterval=pause, disable=not is_shown
        ) as bar:
            yield Progress(on_total=bar.reset, on_bytes=bar.update)
