"""Seeded graphs of library ops, built-in kernels, views and mutation, replayed and compared with eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from .helpers import assert_close, compiled

SIDE = 8
STEPS = [
    lambda a, b: a @ b / 3,
    lambda a, b: torch.addmm(a[0], a, b.t()) / 3,
    lambda a, b: torch.bmm(a.reshape(2, 4, SIDE), b.expand(2, -1, -1)).reshape(SIDE, SIDE) / 3,
    lambda a, b: F.conv2d(a[None, None], b[None, None, :3, :3] / 3, padding=1)[0, 0],
    lambda a, b: F.scaled_dot_product_attention(a[None, None], b[None, None], a[None, None])[0, 0],
    lambda a, b: (F.linear(a[:1], b) / 3).expand(SIDE, -1) + a,
    lambda a, b: F.layer_norm(a, (SIDE,), b[1]),
    lambda a, b: (a + b).tanh(),
    lambda a, b: a.softmax(0) * b,
    lambda a, b: a.t(),
    lambda a, b: torch.cat([a[:3], b[3:]]),
    lambda a, b: a.cummax(1).values,
    lambda a, b: a.add_(b.sin()),
    lambda a, b: (a[2:5].mul_(0.5), a)[1],
]


def program(seed):
    chance = random.Random(seed)
    steps = [(chance.choice(STEPS), chance.randrange(n // 2, n), chance.randrange(n)) for n in range(3, 12)]
    kept = [*chance.sample(range(11), 2), 11]

    def function(*inputs):
        values = list(inputs)
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        return [values[index] for index in kept]

    return function


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 40))])
def test_program(accelerator, seed):
    function = program(seed)
    fast = compiled(function, fullgraph=True, options={"disabled_overrides": "builtin" if seed % 2 else ""})
    ours = [[torch.randn(SIDE, SIDE, device=accelerator) for _ in range(3)] for _ in range(4)]
    theirs = [[each.clone() for each in inputs] for inputs in ours]
    results = [fast(*inputs) for inputs in ours]
    assert_close((results, ours), ([function(*inputs) for inputs in theirs], theirs), rtol=5e-3, atol=5e-3)
