"""Runs cases and reports on them."""

from __future__ import annotations

import collections
import dataclasses
import importlib
import os
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import modfs
from modfs_conformance._harness import CASES, Case, Scene, SkipError, Target, ViolationError, lacking

CACHE_MODES = ("cached", "uncached")
_MODULES = ("basics", "reading", "writing", "listing", "trees", "names", "concurrency", "ops", "model")


@dataclass(frozen=True)
class Result:
    name: str
    caches: str
    outcome: str
    rule: str
    detail: str
    seconds: float


def all_cases() -> list[Case]:
    for module in _MODULES:
        importlib.import_module(f"modfs_conformance._cases.{module}")
    return CASES


def filesystem_for(target: Target, caches: str) -> modfs.FileSystem:
    settings: dict[str, Any] = {"cache_bytes": "64MiB", "metadata_ttl": 60, **target.settings}
    if caches == "uncached":
        settings |= {"cache_bytes": 0, "metadata_ttl": 0, "disk_cache": ""}
    scheme = target.url.partition("://")[0] if "://" in target.url else "file"
    filesystem = modfs.FileSystem(**settings, options={scheme: target.options})
    if target.plugin:
        filesystem.register(target.plugin, replace=True)
    return filesystem


def _attempt(action: Callable[[], object]) -> tuple[str, str]:
    try:
        action()
    except SkipError as reason:
        return "skipped", str(reason)
    except ViolationError as violation:
        return "failed", "\n".join([str(violation), *getattr(violation, "__notes__", ())])
    except Exception as error:
        here = os.path.dirname(__file__)
        lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if here in frame.filename]
        return "failed", f"expected `{lines[-1]}` to succeed, got {type(error).__name__}: {error}"
    return "passed", ""


def _run_in(filesystem: modfs.FileSystem, target: Target, case: Case) -> None:
    scene = Scene(target, filesystem, f"modfs-conformance-{os.urandom(8).hex()}")
    if not (scene.ops.create or target.seed or target.seed_url):
        raise ViolationError(
            "expected a way to seed files, as the scheme is read-only: give seed or --seed-url"
        )
    if reason := lacking(scene.ops, case.needs):
        raise SkipError(reason)
    try:
        scene.prepare()
        case.run(scene)
    except BaseException:
        _attempt(scene.clean_up)  # its failure must not hide the case's
        raise
    try:
        scene.clean_up()
    except KeyboardInterrupt:
        _attempt(scene.clean_up)
        raise


def run_case(target: Target, case: Case, caches: str, filesystem: modfs.FileSystem | None = None) -> Result:
    began = time.monotonic()
    used = filesystem or filesystem_for(target, caches)
    try:
        outcome, detail = _attempt(lambda: _run_in(used, target, case))
    finally:
        if filesystem is None:
            used.close()
    return Result(case.name, caches, outcome, case.rule, detail, round(time.monotonic() - began, 3))


def run_all(target: Target, cases: Iterable[Case] | None = None) -> Iterable[Result]:
    cases = all_cases() if cases is None else list(cases)
    for caches in CACHE_MODES:
        with filesystem_for(target, caches) as filesystem:
            for case in cases:
                yield run_case(target, case, caches, filesystem)


def report(results: Iterable[Result]) -> dict[str, Any]:
    cases = [dataclasses.asdict(result) for result in results]
    counts = collections.Counter(case["outcome"] for case in cases)
    return {**{outcome: counts[outcome] for outcome in ("passed", "failed", "skipped")}, "cases": cases}
