"""Seeded graphs of library ops, built-in kernels, views and mutation, replayed and compared with eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from .helpers import assert_close, compiled, counting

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


def program(seed, kinds=STEPS):
    chance = random.Random(seed)
    steps = [(chance.choice(kinds), chance.randrange(n // 2, n), chance.randrange(n)) for n in range(3, 12)]
    kept = [*chance.sample(range(11), 2), 11]

    def function(*inputs):
        values = list(inputs)
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        return [values[index] for index in kept]

    return function


# Each keeps the number of columns, and takes any number of rows.
DYNAMIC_STEPS = [
    lambda a, b: a + b.mean(0),
    lambda a, b: a[1:] * b[-1],
    lambda a, b: a[::2],
    lambda a, b: torch.cat([a, b]),
    lambda a, b: a @ b.t() @ b / (8 * b.shape[0]),
    lambda a, b: a.flip(0).cumsum(0) / a.shape[0],
    lambda a, b: a.reshape(-1, 2, SIDE // 2).transpose(1, 2).flatten(1),
    lambda a, b: F.pad(a, (0, 0, b.shape[0] % 3, 1)),
    lambda a, b: a[: (a.shape[0] + 1) // 2],
    lambda a, b: a.view_as(a).mul_(0.5),
    lambda a, b: (a[0].copy_(b[-1].tanh()), a)[1],
    lambda a, b: a.index_select(0, torch.arange(b.shape[0], device=a.device) % a.shape[0]),
    lambda a, b: a.softmax(0),
]


@pytest.mark.parametrize("step", [1, 2])
def test_a_view_of_a_mutated_input_that_lies_inside_a_larger_tensor(device, step):
    def function(x):
        before = x + x.mean(0)
        x[0].copy_(x[-1].tanh())
        return x.view_as(x).mul_(2)[1 : (len(x) + 1) // 2], x + before

    for _ in range(2):  # the second comes from the cache
        torch.compiler.reset()
        memories = (memory := torch.randn(40, 12, device=device)), memory.clone()
        ours, theirs = (each[7:30, ::step] for each in memories)
        with counting() as counts:
            assert_close((compiled(function, dynamic=True)(ours), memories[0]), (function(theirs), memories[1]))
        assert counts["calls"] == 1


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 40))])
def test_program_with_dynamic_sizes_and_aliased_inputs(device, seed):
    function = program(seed, DYNAMIC_STEPS)
    fast = compiled(function, fullgraph=True, dynamic=True)
    for rows, is_aliased in ((37, False), (37, False), (50, False), (41, True), (37, False)):
        memories = (memory := torch.randn(3 * rows + 9, SIDE, device=device)), memory.clone()
        starts = (0, 5 if is_aliased else rows, 2 * rows + 3)
        ours, theirs = ([each[start : start + rows + 3 * n] for n, start in enumerate(starts)] for each in memories)
        assert_close((fast(*ours), memories[0]), (function(*theirs), memories[1]), rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 40))])
def test_program(accelerator, seed):
    function = program(seed)
    fast = compiled(function, fullgraph=True, options={"disabled_overrides": "builtin" if seed % 2 else ""})
    ours = [[torch.randn(SIDE, SIDE, device=accelerator) for _ in range(3)] for _ in range(4)]
    theirs = [[each.clone() for each in inputs] for inputs in ours]
    results = [fast(*inputs) for inputs in ours]
    assert_close((results, ours), ([function(*inputs) for inputs in theirs], theirs), rtol=5e-3, atol=5e-3)
