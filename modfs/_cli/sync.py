"""The command ``sync``."""

from __future__ import annotations

from modfs._bulk import sync as mirroring
from modfs._bulk.filters import Filter
from modfs._bulk.glob import split_at_wildcard
from modfs._cli.console import Console
from modfs._cli.cp import copy_options, executor_at
from modfs._cli.sources import expand, filter_of, pattern_in
from modfs._model.urls import as_directory


def sync(console: Console) -> None:
    args, locate = console.args, console.fs._engine.locate
    url, filter = args.source, filter_of(console)
    if (pattern := pattern_in(console, url)) is not None:
        # The directory before the first wildcard becomes the source, and the rest of the pattern becomes an
        # --include filter.
        if args.delete or args.include:
            raise ValueError("a pattern goes with neither --delete nor --include; name the directory instead")
        expand(console, url)  # This raises if nothing matches.
        url, rest = split_at_wildcard(pattern)
        filter = Filter(["/" + rest.replace("\\", "\\\\")], args.exclude)
    source, target = locate(url or "."), locate(args.target)
    with executor_at(args.dask) as executor, console.progress(None) as progress:
        options = mirroring.Options(
            delete=args.delete,
            checksum=args.checksum,
            filter=filter,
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
