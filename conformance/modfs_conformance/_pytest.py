"""The suite as a pytest base class."""

from __future__ import annotations

import pytest

from modfs_conformance._harness import Case, Target
from modfs_conformance._runner import all_cases, run_case, runs, setup_problem

_RUNS = runs(all_cases())
# Once a target has hung or its set-up has failed, its other cases are skipped, as all would fail alike.
_broken: set[tuple[type, str]] = set()


class Suite:
    """Subclass it as ``Test...`` and supply a fixture named ``target`` that returns a Target."""

    @pytest.mark.parametrize(
        ("case", "caches"), _RUNS, ids=[f"{case.name}-{caches}" for case, caches in _RUNS]
    )
    def test_conformance(self, target: Target, case: Case, caches: str) -> None:
        if (type(self), target.url) in _broken:
            pytest.skip("the set-up is broken: see the failure")
        result = run_case(target, case, caches)
        if result.outcome == "skipped":
            pytest.skip(result.detail)
        if result.outcome == "accepted":
            pytest.xfail(result.detail)
        if result.outcome == "failed":
            problem = result.detail if result.has_hung else setup_problem(target)
            if problem:
                _broken.add((type(self), target.url))
            summary = problem or f"{result.rule}\n{result.detail}"
            pytest.fail(f"{summary}\n\n{result.traceback}", pytrace=False)
