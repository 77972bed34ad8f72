"""Mutated inputs that share memory, in other ways than they did when the graph was compiled."""

import pytest
import torch

from .helpers import assert_close, compiled, counting


def update(a, b):
    a.mul_(2)
    b.add_(1)
    return a + b


def ran_compiled(fast, views, memory):
    ours, theirs = memory.clone(), memory.clone()
    with counting() as counts:
        result = fast(*views(ours))
    assert_close((result, ours), (update(*views(theirs)), theirs))
    return counts["calls"] > 0


def at(first, second, size=8):
    return lambda memory: (memory[first : first + size], memory[second : second + size])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", [at(0, 2), at(3, 5), at(2, 12)], ids=["overlapping", "inside", "apart"])
def test_the_views_move(device, first, dynamic):
    fast, memory = compiled(update, dynamic=dynamic), torch.randn(30, device=device)
    assert ran_compiled(fast, first, memory)
    for views in at(2, 4), at(3, 7), at(7, 3), at(3, 13), at(3, 5, 9), lambda x: (x[:8], x[2:10].clone()):
        ran_compiled(fast, views, memory)
    ran_compiled(fast, first, torch.randn(40, device=device))
    assert ran_compiled(fast, first, memory) or dynamic  # where a later graph may take the call


def test_views_that_never_meet_stay_compiled(device):
    fast, memory = compiled(update), torch.randn(3, 4, 2, 5, device=device)
    for layer in range(3):
        assert ran_compiled(fast, lambda x, layer=layer: x[layer].unbind(1), memory)


def test_the_cache_tells_bases_apart():
    for size in 20, 30:
        torch.compiler.reset()
        assert ran_compiled(compiled(update), at(0, 2), torch.randn(size))
