"""The commands that change files. Each turns its flags into a plan, and prints the steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor

from modfs._bulk.glob import split_at_wildcard
from modfs._cli import pipes
from modfs._cli.console import Console
from modfs._files.attributes import CopyOptions, type_by_name
from modfs._plan import difference
from modfs._plan.check import check
from modfs._plan.execute import execute, steps
from modfs._plan.filters import Filter
from modfs._plan.names import Name, parse, pattern_in
from modfs._plan.place import Rule, deletion, place, shell_rule
from modfs._plan.select import Folders, Purpose, Wanted, select
from modfs._plan.values import Plan, Source, Step
from modfs._runtime.tasks import wait


@contextlib.contextmanager
def _executor_at(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--dask needs Dask: install modfs with its 'dask' extra, modfs[dask]") from None
    with Client(address, set_as_default=False) as client:
        yield client.get_executor(pure=False)


def _copy_options(console: Console) -> CopyOptions:
    args = console.args
    return CopyOptions(
        guess_type=type_by_name if args.guess_type else None,
        content_type=args.content_type,
        metadata=dict(args.metadata) or None,
        properties=dict(args.property) or None,
        is_resumable=True,
    )


def _select(console: Console, texts: list[str], purpose: Purpose) -> list[Source]:
    args, locate = console.args, console.fs._engine.locate
    folders = Folders.ENTER if purpose is Purpose.MOVE or args.recursive else Folders.REFUSE
    wanted = Wanted(
        purpose=purpose, folders=folders, matched_folders=folders, filter=Filter(args.include, args.exclude),
        missing_ok=purpose is Purpose.DELETE and args.force, advice="use -r",
    )  # fmt: skip
    sources = select(locate, [parse(locate, text, version_id=args.version_id) for text in texts], wanted)
    if not sources and not wanted.missing_ok:
        raise ValueError(f"the filters leave nothing to {purpose.name.lower()}")
    return sources


def _report(console: Console, step: Step, *, always: bool = False) -> None:
    console.report(step.action, step.source and step.source.location.url, step.target.url, always=always)


def _carry_out(console: Console, plan: Plan) -> None:
    checked = check(plan)
    if console.args.dry_run:
        for step in steps(checked):
            _report(console, step)
        return
    with (
        _executor_at(console.args.dask) as executor,
        console.progress(None, is_wanted=bool(plan.copies)) as progress,
    ):
        execute(checked, progress=progress, executor=executor, report=lambda step: _report(console, step))


def _transfer(console: Console, purpose: Purpose, options: CopyOptions) -> None:
    args, locate = console.args, console.fs._engine.locate
    target = parse(locate, args.target, is_target=True)
    sources = _select(console, args.sources, purpose)
    rule = shell_rule(sources, target, is_one_name=len(args.sources) == 1)
    plan = place(
        locate,
        sources,
        target,
        rule,
        options,
        skips_existing=args.no_clobber,
        is_no_folder=rule is Rule.EXACT,
    )
    _carry_out(console, plan)


def cp(console: Console) -> None:
    args = console.args
    if args.version_id and args.recursive:
        raise ValueError("a version is one file's, so --version-id does not go with -r")
    if "-" in (*args.sources, args.target):
        pipes.copy(console, _copy_options(console))
    else:
        _transfer(console, Purpose.COPY, _copy_options(console))


def mv(console: Console) -> None:
    if "-" in (*console.args.sources, console.args.target):
        raise ValueError("mv takes no pipe; use cp")
    _transfer(console, Purpose.MOVE, CopyOptions(is_move=True, is_resumable=True))


def rm(console: Console) -> None:
    _carry_out(
        console, deletion(console.fs._engine.locate, _select(console, console.args.urls, Purpose.DELETE))
    )


def sync(console: Console) -> None:
    args, locate = console.args, console.fs._engine.locate
    source, target = parse(locate, args.source), parse(locate, args.target, is_target=True)
    filter = Filter(args.include, args.exclude)
    if (pattern := pattern_in(source)) is not None:
        # The directory before the first wildcard becomes the source, and the rest becomes an include.
        if args.delete or args.include:
            raise ValueError("a pattern goes with neither --delete nor --include; name the directory instead")
        select(
            locate, [source], Wanted(purpose=Purpose.COPY, folders=Folders.SKIP, matched_folders=Folders.SKIP)
        )
        folder, rest = split_at_wildcard(pattern.path)
        source = Name(pattern._replace(path=folder or "."), source.kind)
        filter = Filter(["/" + rest.replace("\\", "\\\\")], args.exclude)
    with _executor_at(args.dask) as executor, console.progress(None) as progress:
        difference.sync(
            locate, source, target, _copy_options(console), filter, delete=args.delete,
            checksum=args.checksum, dry_run=args.dry_run, progress=progress, executor=executor,
            report=lambda step: _report(console, step, always=True),
        )  # fmt: skip


def mkdir(console: Console) -> None:
    locate = console.fs._engine.locate
    for store, path, _ in [parse(locate, url, is_target=True).location for url in console.args.urls]:
        if console.args.parents:
            wait(store.makedirs(path))
        else:
            wait(store.mkdir(path))
        console.report("mkdir", None, store.prefix + path)


def rmdir(console: Console) -> None:
    locate = console.fs._engine.locate
    wanted = Wanted(purpose=Purpose.DELETE, folders=Folders.ALONE, matched_folders=Folders.ALONE)
    names = [parse(locate, url).as_folder() for url in console.args.urls]
    _carry_out(console, deletion(locate, select(locate, names, wanted)))
