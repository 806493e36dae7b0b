"""Translates the arguments of fsspec's ``get``, ``put``, ``copy``, ``mv`` and ``rm`` into plans.

A source or a target is one URL or a list of them. Nothing here changes a file.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK

from modfs._files.attributes import CopyOptions
from modfs._model.errors import TreeError
from modfs._model.progress import SILENT, Progress
from modfs._plan.check import check
from modfs._plan.execute import execute
from modfs._plan.names import Kind, Name, pattern_in
from modfs._plan.place import Rule, deletion, names_a_folder, place, place_pairs, shell_rule
from modfs._plan.select import Folders, Purpose, Wanted, select, select_each
from modfs._plan.values import Plan, Step
from modfs._runtime.tasks import wait
from modfs._store.store import Locate

Names = Name | list[Name]


def copying(
    locate: Locate, sources: Names, target: Names, options: CopyOptions, *, recursive: bool,
    maxdepth: int | None, follows_links: bool = True, missing_ok: bool = False,
) -> Plan:  # fmt: skip
    if isinstance(target, list):
        wanted = Wanted(purpose=Purpose.COPY, folders=Folders.ALONE, missing_ok=missing_ok)
        return _pairs(locate, sources, target, wanted, options)
    is_list = isinstance(sources, list)
    folders = Folders.ENTER if recursive else Folders.ALONE if is_list else Folders.SKIP
    wanted = Wanted(
        purpose=Purpose.COPY, folders=folders, matched_folders=folders, depth=maxdepth,
        follows_links=follows_links, missing_ok=missing_ok and not recursive,
    )  # fmt: skip
    selected = select(locate, sources if isinstance(sources, list) else [sources], wanted)
    if isinstance(sources, list):
        rule = Rule.FLATTENED
    elif not selected:
        if not wanted.missing_ok:  # By fsspec's convention this is not an error, so it only warns.
            message = f"nothing was copied from {sources.location.url!r}; a directory needs recursive=True"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return Plan(locate)
    elif selected[0].written is Kind.EITHER and names_a_folder(target):
        rule = Rule.WITH_COMMON_ROOT
    else:
        rule = Rule.BELOW_COMMON_ROOT
    is_no_folder = rule is Rule.BELOW_COMMON_ROOT and selected[0].written is Kind.EITHER
    return place(locate, selected, target, rule, options, makes_parents=True, is_no_folder=is_no_folder)


def moving(
    locate: Locate, sources: Names, target: Names, options: CopyOptions, *, recursive: bool, merges: bool
) -> Plan:
    """A folder that is named moves whole, whether or not the call is recursive.

    With ``merges`` it lands where a copy would put it, as with s3fs, and otherwise as with a shell's mv.
    """
    folders = Folders.ENTER if recursive else Folders.ENTER_UNLESS_FILE
    if isinstance(target, list):
        return _pairs(locate, sources, target, Wanted(purpose=Purpose.MOVE, folders=folders), options)
    matched = Folders.ENTER if recursive else Folders.SKIP
    wanted = Wanted(purpose=Purpose.MOVE, folders=folders, matched_folders=matched)
    selected = select(locate, sources if isinstance(sources, list) else [sources], wanted)
    if isinstance(sources, list):
        rule = Rule.INTO
    elif all(source.written is None for source in selected):
        rule = Rule.BELOW_COMMON_PARENT
    elif merges and sources.kind is Kind.FOLDER:
        rule = Rule.EXACT
    else:
        rule = shell_rule(selected, target, is_one_name=True)
    is_no_folder = rule is Rule.EXACT and not isinstance(sources, list) and sources.kind is Kind.EITHER
    return place(
        locate, selected, target, rule, options, makes_parents=True, merges=merges, is_no_folder=is_no_folder
    )


def deleting(
    locate: Locate, names: list[Name], *, recursive: bool, maxdepth: int | None, as_on_s3: bool,
    missing_ok: bool,
) -> Plan:  # fmt: skip
    folders = Folders.ENTER if recursive else Folders.ALONE
    matched = Folders.SKIP if as_on_s3 and not recursive else folders
    # A missing file may be pardoned, but fsspec never pardons a lone pattern that matches nothing.
    missing_ok = missing_ok and not (len(names) == 1 and pattern_in(names[0]))
    wanted = Wanted(
        purpose=Purpose.DELETE,
        folders=folders,
        matched_folders=matched,
        depth=maxdepth,
        missing_ok=missing_ok,
    )
    plan = deletion(locate, select(locate, names, wanted))
    plan.spares_full_folders = as_on_s3
    return plan


def _pairs(
    locate: Locate, sources: Names, targets: Sequence[Name], wanted: Wanted, options: CopyOptions
) -> Plan:
    names = sources if isinstance(sources, list) else [sources]
    if len(names) != len(targets):
        raise ValueError(f"there are {len(names)} sources for {len(targets)} targets")
    pairs = zip(select_each(locate, names, wanted), targets, strict=True)
    return place_pairs(
        locate, [(source, target) for source, target in pairs if source], options, makes_parents=True
    )


def carry_out(
    plan: Plan, callback: Any = None, *, missing_ok: bool = False, counts_bytes: bool = False
) -> None:
    """Checks and executes a plan, and raises the first failure, as fsspec does.

    The callback counts files and gets a branch for each, unless it ``counts_bytes``.
    """
    callback = callback or DEFAULT_CALLBACK

    def report(step: Step) -> None:
        if step.source and step.read and not counts_bytes:
            with callback.branched(step.source.location.url, step.target.url) as branch:
                branch.set_size(step.read.size)
                branch.relative_update(step.read.size or 0)
            callback.relative_update(1)

    try:
        checked = check(plan)
        if counts_bytes:
            execute(checked, progress=Progress(on_total=callback.set_size, on_bytes=callback.relative_update))
        elif len(plan.copies) == 1:  # A long copy of one file should show its bytes as they go.
            callback.set_size(1)
            with callback.branched(plan.copies[0].source.location.url, plan.copies[0].target.url) as branch:
                execute(checked, progress=Progress(on_total=branch.set_size, on_bytes=branch.relative_update))
            callback.relative_update(1)
        else:
            callback.set_size(len(plan.copies))
            execute(checked, progress=SILENT, report=report)
    except TreeError as error:
        if plan.options.is_move or not plan.copies:
            raise
        for url, failure in error.failures.items():
            # A missing target bucket gives the same error as a source that has gone since it was listed.
            source = plan.locate(url)
            if not (
                missing_ok
                and isinstance(failure, FileNotFoundError)
                and not wait(source.store.is_file(source.path))
            ):
                raise failure from None
