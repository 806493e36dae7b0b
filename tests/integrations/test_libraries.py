"""The table in docs/integrations.md of what goes through modfs, and the recipe for one tensor."""

import re

import pytest

from library_calls import LIGHT, check_row
from support import MIB, ROOT, examples, run_python


@pytest.mark.parametrize("row", LIGHT)
def test_a_row_of_the_table(s3, stand_in, monkeypatch, row):
    check_row(row, LIGHT[row], s3, monkeypatch)


def test_one_tensor_costs_little_more_than_its_own_bytes(gs):
    import numpy
    import safetensors.numpy

    tensors = {f"layer{number}": numpy.full(MIB, number, "float32") for number in range(16)}
    url = gs.seeded("model.safetensors", safetensors.numpy.save(tensors))
    code = re.search(r"(?s)def read_tensor.*?\n\n\n", examples(ROOT / "docs/integrations.md"))[0]
    code = f"import json, modfs, numpy\n{code}print(set(read_tensor({url!r}, 'layer7').tolist()))"
    assert (run_python(code, env=gs.environment), gs.fetched < 4.5 * MIB) == ("{7.0}\n", True)
