"""The command ``sync``."""

from __future__ import annotations

from modfs._bulk import sync as mirroring
from modfs._cli.console import Console
from modfs._cli.cp import copy_options, executor_at
from modfs._cli.sources import expand, filter_of
from modfs._model.urls import as_directory


def sync(console: Console) -> None:
    args, locate = console.args, console.fs._engine.locate
    found = expand(console, args.source)
    if len(found) > 1 or (found[0].listed and not found[0].listed.is_dir):
        raise ValueError("sync takes one directory as its source; choose files in it with --include")
    source, target = locate(found[0].url), locate(args.target)
    with executor_at(args.dask) as executor, console.progress(None) as progress:
        options = mirroring.Options(
            delete=args.delete,
            checksum=args.checksum,
            filter=filter_of(console),
            dry_run=args.dry_run,
            copying=copy_options(console),
            executor=executor,
            progress=progress,
        )
        done = mirroring.sync(locate, source, target, options)
    sources, targets = as_directory(source.url), as_directory(target.url)
    for name in done.copied:
        console.report("copy", sources + name, targets + name, always=True)
    for name in done.deleted:
        console.report("delete", None, targets + name, always=True)
