"""A seeded slice of torch's operator database, and the cases that once failed. `python -m tests.operators` has all."""

import random

import pytest
import torch

from . import operators

REPAIRED = ["nn.functional.avg_pool1d", "nn.functional.max_pool1d", "nn.FractionalMaxPool3d", "unique"]
SLICE = 10


def misses(name, trains, count):
    rows = operators.run_case(name, "cpu", torch.float32, count, trains)
    return [row for row in rows if row["ours"] == "wrong" or row.get("stock") == "pass"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", range(SLICE))
def test_a_slice(index):
    name = random.Random(0).sample(sorted(operators.database()), SLICE)[index]
    assert misses(name, trains=index % 2, count=2) == [], name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", REPAIRED)
def test_a_repaired_case(name):
    assert misses(name, trains=True, count=4) == []
