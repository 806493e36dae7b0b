"""cp, mv, rm, mkdir and sync."""

from __future__ import annotations

import contextlib
import errno
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import Executor

from modfs._blocks.backend import Place
from modfs._bulk import tree, tree_copy
from modfs._cli.console import Console
from modfs._files import copying
from modfs._model.errors import os_error
from modfs._model.info import Info
from modfs._model.tuning import MIB
from modfs._model.urls import as_directory, base_name, redact
from modfs._runtime import mapping

# Stores keep whole seconds and clocks differ, so times this close decide nothing.
_CLOCK_SLACK = 2.0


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
    names = [base_name(redact(source).removesuffix("?***")) for source in sources]
    if len(set(names)) < len(names):
        raise ValueError("two sources have the same name, so one would replace the other")
    targets = [as_directory(target) + ("" if name in (".", "..") else name) for name in names]
    return list(zip(sources, targets, strict=True))


def _copy_tree(
    console: Console, source: Place, target: Place, plan: tree_copy.Plan, *, overwrite: bool
) -> None:
    with (
        _executor(console.args.dask) as executor,
        console.progress(sum(info.size or 0 for _, info in plan.files)) as bar,
    ):
        tree_copy.copy_plan(
            console.fs._engine.locate, source, target, plan,
            overwrite=overwrite, progress=lambda info: bar.update(info.size or 0), executor=executor,
        )  # fmt: skip


def cp(console: Console) -> None:
    fs, overwrite = console.fs, not console.args.no_clobber
    for source, target in _pairs(console):
        if "-" in (source, target):
            with contextlib.ExitStack() as stack:
                reader = sys.stdin.buffer if source == "-" else stack.enter_context(fs.open(source, "rb"))
                mode = "wb" if overwrite else "xb"
                writer = sys.stdout.buffer if target == "-" else stack.enter_context(fs.open(target, mode))
                shutil.copyfileobj(reader, writer, MIB)
            continue
        places, info = (fs._engine.locate(source), fs._engine.locate(target)), fs.stat(source)
        if not info.is_dir:
            with console.progress(info.size) as bar:
                copying.copy(*places, overwrite=overwrite, on_bytes=bar.update)
        elif console.args.recursive:
            tree_copy.check_copy(*places)
            _copy_tree(console, *places, tree_copy.plan(places[0]), overwrite=overwrite)
        else:
            raise os_error(errno.EISDIR, source, "is a directory; use -r")
        _report(console, "copy", source, target)


def mv(console: Console) -> None:
    if "-" in (*console.args.sources, console.args.target):
        raise ValueError("mv takes no pipe; use cp")
    for source, target in _pairs(console):
        console.fs.rename(source, target, overwrite=not console.args.no_clobber)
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


def _has_changed(console: Console, source: str, target: str, new: Info, old: Info | None) -> bool:
    if old is None or new.size != old.size:
        return True
    if new.mtime and old.mtime and abs(new.mtime - old.mtime) > _CLOCK_SLACK and not console.args.checksum:
        return new.mtime > old.mtime
    with console.fs.open(source, "rb") as first, console.fs.open(target, "rb") as second:
        while (piece := first.read(MIB)) == second.read(MIB):
            if not piece:
                return False
    return True


def _behind_links(wanted: tree_copy.Plan, source: Place, target: Place) -> set[str]:
    """The names in the target where links, on either side, really keep the source's files."""
    root, names = as_directory(target.backend.real_path(target.path)), []
    for place in (target, source) if copying.is_same_store(source, target) else (target,):
        for name in (*(name for name, _ in wanted.files), *wanted.folders):
            real = place.backend.real_path(as_directory(place.path) + name) + "/" * name.endswith("/")
            if real.startswith(root):
                names.append(real[len(root) :])
    return tree_copy.Plan([], names).directories()


def sync(console: Console) -> None:
    args, fs = console.args, console.fs
    source, target = fs._engine.locate(args.source), fs._engine.locate(args.target)
    tree_copy.check_copy(source, target)
    if args.delete and tree_copy.is_inside(source, target):
        raise os_error(errno.EINVAL, target.url, "--delete would delete the source, which lies inside it")
    wanted = tree_copy.plan(source)
    is_there = fs.isdir(as_directory(args.target))
    present = tree_copy.plan(target, follow_links=False) if is_there else tree_copy.Plan([], [])
    sources, targets, known = as_directory(source.url), as_directory(target.url), dict(present.files)

    def is_due(entry: tuple[str, Info]) -> bool:
        name, info = entry
        return _has_changed(console, sources + name, targets + name, info, known.get(name))

    due = [
        entry
        for entry, changed in zip(wanted.files, mapping.in_order(is_due, wanted.files, 16), strict=True)
        if changed
    ]
    folders = sorted(set(wanted.folders) - present.directories())
    if not args.dry_run and (due or folders or not is_there):
        _copy_tree(console, source, target, tree_copy.Plan(due, folders), overwrite=True)
    for name, _ in sorted(due, key=lambda entry: entry[0]):
        _report(console, "copy", sources + name, targets + name, aloud=True)
    if args.delete:  # only now, when every copy has succeeded
        kept = {name for name, _ in wanted.files} | wanted.directories()
        if target.backend.driver.has("is_link"):
            kept |= _behind_links(wanted, source, target)
        # A link to a directory is listed as a file, and the source's files may have gone through it.
        files = sorted(name for name in known if name not in kept and name + "/" not in kept)
        folders = sorted(set(present.folders) - kept)
        if not args.dry_run:
            tree.delete_names(fs._engine.locate, target, files, folders)
        for name in files + folders:
            _report(console, "delete", None, targets + name, aloud=True)
