"""The command that runs the conformance suite."""

from __future__ import annotations

import collections
import fnmatch
import json
import sys
import traceback

from modfs._cli.console import Console, printable


def _known_failures(console: Console, names: list[str]) -> dict[str, str]:
    known, file = {}, console.args.accept
    for number, line in enumerate(console.fs.read_text(file).splitlines() if file else (), 1):
        name, _, reason = map(str.strip, line.partition(":"))
        if not name or name.startswith("#"):
            continue
        if not reason or not fnmatch.filter(names, name):
            fault = f"no case matches {name!r}" if reason else "write CASE: REASON"
            raise ValueError(f"{file}, line {number}: {fault}")
        known[name] = reason
    return known


def run(console: Console) -> int:
    try:
        import hypothesis  # noqa: F401

        from modfs_conformance import Target, _runner
    except ImportError as error:
        raise ImportError(
            f"the suite needs modfs's 'conformance' extra, modfs[conformance] ({error})"
        ) from None
    from tqdm import tqdm

    args, engine = console.args, console.fs._engine
    store = engine.locate(args.url).store
    if not (store.has("create") or args.seed_url):
        raise ValueError(f"{store.connection.scheme}:// is read-only, so the suite needs --seed-url")
    if not (cases := [case for case in _runner.all_cases() if args.only in case.name]):
        raise ValueError(f"no case has {args.only!r} in its name")
    target = Target(
        args.url,
        seed_url=args.seed_url,
        settings={"options": engine.settings.call_options or {}},
        known_failures=_known_failures(console, [case.name for case in _runner.all_cases()]),
    )
    if problem := _runner.setup_problem(target):
        if args.traceback:
            traceback.print_exception(problem.__cause__)
        raise problem
    results, total = [], len(_runner.runs(cases))
    with tqdm(total=total, unit="case", disable=not sys.stderr.isatty(), leave=False) as bar:
        for result in _runner.run_all(target, cases):
            results.append(result)
            bar.update()
            if bar.disable and len(results) % 100 == 0:
                print(f"{len(results)} of {total} done", flush=True)
            if result.outcome == "failed":
                trace = map(printable, result.traceback.splitlines() if args.traceback else ())
                lines = [
                    f"FAILED {result.name} [{result.caches}]",
                    f"rule: {result.rule}",
                    printable(result.detail),
                    *trace,
                ]
                bar.write("\n  ".join(lines))
                sys.stdout.flush()
                if args.exit_first:
                    break
    reasons = ((r.outcome, r.detail) for r in results if r.outcome in ("skipped", "accepted"))
    for (outcome, reason), count in collections.Counter(reasons).items():
        print(f"{outcome} {count}: {reason}")
    for name in target.known_failures:
        if {r.outcome for r in results if fnmatch.fnmatchcase(r.name, name)} == {"passed"}:
            print(f"passed, although listed as a failure: {name}")
    report = _runner.report(results)
    if args.report:
        console.fs.write_text(args.report, json.dumps(report, indent=1))
    accepted = f", {report['accepted']} accepted" if report["accepted"] else ""
    print(f"{report['passed']} passed, {report['failed']} failed, {report['skipped']} skipped{accepted}")
    return 1 if report["failed"] else 0
