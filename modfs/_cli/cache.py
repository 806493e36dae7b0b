"""The commands ``cache info``, ``cache warm`` and ``cache clear``."""

from __future__ import annotations

import functools
import os

from modfs._blocks.disk_folder import Folder
from modfs._blocks.disk_format import FORMAT
from modfs._cli.console import Console, human_size
from modfs._cli.sources import expand_all
from modfs._model.errors import unsupported
from modfs._model.tuning import MIB, TUNING
from modfs._model.urls import as_directory, redact
from modfs._runtime import mapping, workers
from modfs._runtime.tasks import flatten, wait


def _folder(console: Console) -> Folder:
    settings = console.fs._engine.settings
    if settings.disk_cache is None:
        raise ValueError("no disk cache is set: give --disk-cache FOLDER, or set MODFS_DISK_CACHE")
    return Folder(settings.disk_cache, settings.disk_cache_bytes)


def info(console: Console) -> None:
    folder = _folder(console)
    segments = folder.segments() if os.path.isdir(folder.root) else []
    used = sum(size for _, size, _ in segments)
    objects = len({os.path.basename(path).partition("-")[0] for _, _, path in segments})
    record = {
        "folder": folder.root,
        "format": FORMAT,
        "bytes": used,
        "limit": folder.limit,
        "objects": objects,
    }
    console.say(f"{folder.root}: {objects} objects, {human_size(used)} of {human_size(folder.limit)}", record)


def clear(console: Console) -> None:
    folder = _folder(console)
    if os.path.isdir(folder.root):
        folder.prepare()
        with folder.ledger() as ledger:
            ledger.shrink_to(0)
    info(console)


def warm(console: Console) -> None:
    fs, folder = console.fs, _folder(console)
    # If the cache folder is unusable, a read carries on without it. This command must report the error.
    folder.prepare()
    files = {}
    for url, _, _ in expand_all(console, console.args.urls):
        location = fs._engine.locate(url)
        if location.store.disk is None:
            raise unsupported(url, "the disk cache does not keep this scheme's files")
        if not (top := fs.stat(url)).is_dir:
            files[url] = top.size or 0
            continue
        entries = flatten(location.store.descendants(location.path))
        files.update(
            (as_directory(location.url) + name, entry.size or 0)
            for name, entry in entries
            if not entry.is_dir
        )
    if (total := sum(files.values())) > folder.limit:
        raise ValueError(f"{human_size(total)} do not fit in a disk cache of {human_size(folder.limit)}")
    if disk := fs._engine.disk():
        # The user asked for these files, so they must stay even if that evicts files that were read more
        # often.
        disk.folder.is_lru = True
    with console.progress(total) as progress:

        def read(url: str) -> None:
            with fs.open(url, "rb") as file:
                if file.info.version is None:
                    raise unsupported(
                        redact(url), "it has no strong version, so the disk cache cannot keep it"
                    )
                while piece := file.read(MIB):
                    progress.advance(len(piece))

        wait(mapping.gather(functools.partial(workers.run, None, read), files, TUNING.requests_per_read))
    if (disk := fs._engine.disk()) and not disk.is_working:
        raise OSError(f"could not write to {folder.root}")
    info(console)
