"""cp, mv, rm, mkdir and sync."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import sys
from collections.abc import Iterator
from concurrent.futures import Executor

from modfs._bulk import sync as mirroring
from modfs._bulk import tree_copy, tree_move
from modfs._bulk.filters import Filter
from modfs._cli.console import Console
from modfs._files import copying
from modfs._files.attributes import CopyOptions, type_by_name
from modfs._files.writers import open_writer
from modfs._model.errors import os_error
from modfs._model.ops import WriteRequest
from modfs._model.tuning import MIB
from modfs._model.urls import as_directory, name_of, redact


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--dask needs Dask: install modfs with its 'dask' extra, modfs[dask]") from None
    with Client(address, set_as_default=False) as client:
        yield client.get_executor(pure=False)


def _report(console: Console, action: str, source: str | None, target: str, *, aloud: bool = False) -> None:
    if aloud or console.args.json:
        record = {"action": action, "source": source and redact(source), "target": redact(target)}
        console.say(
            f"{action} {record['source']} -> {record['target']}"
            if source
            else f"{action} {record['target']}",
            record,
        )


def _pairs(console: Console) -> list[tuple[str, str]]:
    """As with cp and mv, a target that is a directory receives each source under its own name."""
    sources, target = console.args.sources, console.args.target
    if target == "-":
        return [(source, target) for source in sources]
    is_folder = target.endswith("/") or len(sources) > 1
    with contextlib.suppress(PermissionError):
        is_folder = is_folder or console.fs.isdir(target)
    if not is_folder:
        return [(sources[0], target)]
    if "-" in sources:
        raise ValueError("standard input has no name, so the target must be a file")
    names = [name_of(source) for source in sources]
    if len(set(names)) < len(names):
        raise ValueError("two sources have the same name, so one would replace the other")
    targets = [as_directory(target) + ("" if name in (".", "..") else name) for name in names]
    return list(zip(sources, targets, strict=True))


def _request(console: Console, *, exclusive: bool = False) -> CopyOptions:
    args = console.args
    return CopyOptions(
        guesses_type=args.guess_type,
        exclusive=exclusive,
        content_type=args.content_type,
        metadata=dict(args.metadata) or None,
        properties=dict(args.property) or None,
    )


def _pipe(console: Console, source: str, target: str, request: WriteRequest) -> None:
    fs, version_id = console.fs, console.args.version_id
    if target == "-" and (request.content_type or request.metadata or request.properties):
        raise ValueError("standard output takes no content type, metadata or properties")
    if source == "-" and version_id:
        raise ValueError("standard input has no versions")
    with contextlib.ExitStack() as stack:
        reader = (
            sys.stdin.buffer
            if source == "-"
            else stack.enter_context(fs.open(source, "rb", version_id=version_id))
        )
        writer, kind = sys.stdout.buffer, "x" if request.exclusive else "w"
        if target != "-":
            location = fs._engine.locate(target)
            if console.args.guess_type and not request.content_type and location.store.traits.attributes:
                request = dataclasses.replace(request, content_type=type_by_name(target))
            writer = stack.enter_context(open_writer(location, kind, -1, None, None, request))
        progress = stack.enter_context(console.progress(None, is_wanted=not writer.isatty()))
        while piece := reader.read(MIB):
            progress.advance(writer.write(piece))


def cp(console: Console) -> None:
    args, locate = console.args, console.fs._engine.locate
    request = _request(console, exclusive=args.no_clobber)
    if args.version_id and args.recursive:
        raise ValueError("a version is one file's, so --version-id does not go with -r")
    for source, target in _pairs(console):
        if "-" in (source, target):
            _pipe(console, source, target, request)
            continue
        locations = locate(source).at_version(args.version_id), locate(target)
        info = console.fs.stat(source, version_id=args.version_id)
        if not info.is_dir:
            with console.progress(info.size) as progress:
                copying.copy(*locations, request, progress)
        elif args.recursive:
            with _executor(args.dask) as executor, console.progress(None) as progress:
                tree_copy.copy_tree(locate, *locations, request, progress, executor)
        else:
            raise os_error(errno.EISDIR, source, "is a directory; use -r")
        _report(console, "copy", source, target)


def mv(console: Console) -> None:
    if "-" in (*console.args.sources, console.args.target):
        raise ValueError("mv takes no pipe; use cp")
    locate, request = console.fs._engine.locate, CopyOptions(exclusive=console.args.no_clobber)
    for source, target in _pairs(console):
        with console.progress(None) as progress:
            tree_move.rename_recursively(locate, locate(source), locate(target), request, progress)
        _report(console, "move", source, target)


def rm(console: Console) -> None:
    for url in console.args.urls:
        try:
            try:
                console.fs.remove(url)
            except IsADirectoryError:
                if not console.args.recursive:
                    raise os_error(errno.EISDIR, url, "is a directory; use -r") from None
                console.fs.rmtree(url)
            _report(console, "delete", None, url)
        except FileNotFoundError:
            if not console.args.force:
                raise


def mkdir(console: Console) -> None:
    for url in console.args.urls:
        (console.fs.makedirs if console.args.parents else console.fs.mkdir)(url)
        _report(console, "mkdir", None, url)


def sync(console: Console) -> None:
    args, locate = console.args, console.fs._engine.locate
    with _executor(args.dask) as executor, console.progress(None) as progress:
        options = mirroring.Options(
            delete=args.delete, checksum=args.checksum, filter=Filter(args.include, args.exclude),
            dry_run=args.dry_run, copying=_request(console), executor=executor,
            progress=progress,
        )  # fmt: skip
        done = mirroring.sync(locate, source := locate(args.source), target := locate(args.target), options)
    sources, targets = as_directory(source.url), as_directory(target.url)
    for name in done.copied:
        _report(console, "copy", sources + name, targets + name, aloud=True)
    for name in done.deleted:
        _report(console, "delete", None, targets + name, aloud=True)
