"""What a caller's thread sees of a cached file while the loop changes it."""

import pytest

from modfs._blocks import ram
from modfs._blocks.ram import CachedFile, Extent


@pytest.mark.parametrize("looks_before", range(7))
def test_a_survey_is_whole_if_extents_are_evicted_during_its_search(monkeypatch, looks_before):
    file, looks = CachedFile("f", "1", 160), []
    file.extents += [Extent(file, start, start + 10, False) for start in range(0, 160, 10)]

    def start_of(extent):
        if len(looks) == looks_before:
            del file.extents[:12]
        looks.append(extent)
        return extent.start

    monkeypatch.setattr(ram, "_START", start_of)
    parts = list(file.survey(130, 150))
    assert len(file.extents) == 4
    assert [at for part in parts for at in range(part.start, part.stop)] == list(range(130, 150))
