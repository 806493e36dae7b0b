"""The suite as a pytest base class."""

from __future__ import annotations

import pytest

from modfs_conformance._harness import Case, Target
from modfs_conformance._runner import CACHE_MODES, all_cases, run_case


class Suite:
    """Subclass it as ``Test...`` and supply a fixture named ``target`` that returns a Target."""

    @pytest.mark.parametrize("caches", CACHE_MODES)
    @pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
    def test_conformance(self, target: Target, case: Case, caches: str) -> None:
        result = run_case(target, case, caches)
        if result.outcome == "skipped":
            pytest.skip(result.detail)
        if result.outcome == "failed":
            pytest.fail(f"{result.rule}\n{result.detail}", pytrace=False)
