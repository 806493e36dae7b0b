"""The commands that change nothing: ``ls``, ``cat``, ``stat``, ``du`` and ``sign``."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterable, Iterator

from modfs._cli.console import Console, as_record, human_size, printable, timestamp, write_all
from modfs._cli.sources import expand, expand_all
from modfs._model.info import DIRECTORY, Info, located
from modfs._model.tuning import MIB, TUNING
from modfs._model.urls import as_directory, redact
from modfs._runtime import mapping, workers
from modfs._runtime.tasks import flatten


def cat(console: Console) -> None:
    start, length, version_id = console.args.start, console.args.length, console.args.version_id
    if length is not None and length < 0:
        raise ValueError(f"--length must be 0 or more, not {length}")
    for url, _, _ in expand_all(console, console.args.urls):
        if length is not None and length <= 16 * MIB:
            write_all(sys.stdout.buffer, console.fs.read_bytes(url, start, length, version_id=version_id))
            continue
        with console.fs.open(url, "rb", version_id=version_id) as file:
            if start:
                file.seek(start if start > 0 else max(0, file.seek(0, io.SEEK_END) + start))
            left = sys.maxsize if length is None else length
            while piece := file.read1(min(MIB, left)):
                write_all(sys.stdout.buffer, piece)
                left -= len(piece)


def _below(console: Console, url: str) -> Iterator[Info]:
    location = console.fs._engine.locate(url)
    for name, info in flatten(location.store.descendants(location.path, follow_links=False)):
        yield located(info, as_directory(location.url) + name.removesuffix("/"))


def _listed(console: Console, url: str) -> Iterable[Info]:
    fs, args, found = console.fs, console.args, expand(console, url)
    if not found[0].is_literal:
        infos = []
        for match, listed, _ in found:
            if listed is None:  # A file and a directory share this name.
                infos.append(fs.stat(match))
                match, listed = match + "/", DIRECTORY
            infos.append(located(listed, match))
            if listed.is_dir and args.recursive:
                infos += _below(console, match)
        return {info.url: info for info in infos}.values()
    info = fs.stat(url)
    if not info.is_dir or args.directory:
        return [info]
    return _below(console, url) if args.recursive else fs.scandir(url)


def _versions(console: Console, url: str) -> Iterator[Info]:
    """Yields the versions of each file that a URL names.

    A deleted file is in no listing but may still have versions, so a URL that is not found is tried too.
    """
    location = console.fs._engine.locate(url)
    location.store.require("versions", location.path)
    try:
        listed = list(_listed(console, url))
    except FileNotFoundError:
        listed = [Info(url=url)]

    async def versions(info: Info) -> list[Info]:
        return [info] if info.is_dir else await workers.run(None, console.fs.versions, info.url)

    for _, task in flatten(mapping.batches(versions, listed, TUNING.files_at_once)):
        yield from task.result()


def _size(console: Console, size: int) -> str:
    return human_size(size) if console.args.human_readable else str(size)


def ls(console: Console) -> None:
    args = console.args

    def row(info: Info) -> tuple[float, float, str, str]:
        """Returns the keys for sorting, and the line. They take a quarter of the memory of an Info."""
        text = redact(as_directory(info.url) if info.is_dir else info.url)
        text = f"{info.version_id}  {text}" if args.versions and not info.is_dir else text
        if args.long or args.versions:
            size = "-" if info.is_dir or info.size is None else _size(console, info.size)
            text = f"{size:>13}  {timestamp(info.mtime):20}  {text}"
        line = json.dumps(as_record(info)) if args.json else printable(text)
        return -((args.by_size and info.size) or 0), -((args.by_time and info.mtime) or 0), info.url, line

    for url in args.urls or ["."]:
        infos = _versions(console, url) if args.versions else _listed(console, url)
        # The sort is stable, so the versions of one file stay in their order.
        rows = (
            sorted(map(row, infos), key=lambda each: each[:3]) if args.versions else sorted(map(row, infos))
        )
        for *_, line in rows:
            print(line)


def stat(console: Console) -> None:
    for url, _, _ in expand_all(console, console.args.urls):
        record = as_record(info := console.fs.stat(url, version_id=console.args.version_id))
        if console.args.json:
            console.say("", record)
            continue
        for name, value in {**record, "mtime": info.mtime and timestamp(info.mtime)}.items():
            if value not in (None, {}):
                console.say(f"{name + ':':18}{value}", {})


def du(console: Console) -> None:
    for url, listed, _ in expand_all(console, console.args.urls):
        top, size, files = listed or console.fs.stat(url), 0, 0
        for info in _below(console, url) if top.is_dir else [top]:
            size += info.size or 0
            if not info.is_dir:
                files += 1
        console.say(
            f"{_size(console, size)}  {redact(url)}", {"url": redact(url), "size": size, "files": files}
        )


def sign(console: Console) -> None:
    # An upload names a file that may not exist yet, so its URL is not expanded as a pattern.
    is_upload = console.args.method == "PUT"
    for url in (
        console.args.urls if is_upload else [each.url for each in expand_all(console, console.args.urls)]
    ):
        signed = console.fs.signed_url(url, console.args.method, console.args.expires)
        console.say(signed, {"url": redact(url), "signed_url": signed})
