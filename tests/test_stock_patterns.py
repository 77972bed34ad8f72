"""Graphs that only look like what Inductor's own patterns rewrite."""

import pytest
import torch

from .helpers import assert_close, check, check_gradients, compiled

ATTENTIONS = {
    "over the queries": lambda q, k, v, mask: (q @ k.mT * 0.5).softmax(-2) @ v,
    "another scale": lambda q, k, v, mask: (q @ k.mT / 7.0 + mask).softmax(-1) @ v,
    "other axes": lambda q, k, v, mask: (q @ k.permute(0, 2, 3, 1) * 0.5).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_not_quite_attention(name):
    check(ATTENTIONS[name], *torch.randn(4, 2, 4, 4, 4).unbind())


def test_the_gradient_of_not_quite_attention():
    q, k, v = (torch.randn(2, 4, 4, 4, requires_grad=True) for _ in range(3))
    check_gradients(lambda q, k, v: (q @ k.mT / 3.0).softmax(1) @ v, q, k, v)


@pytest.mark.parametrize("trains", [False, True])
def test_attention_is_still_found(trains):
    q, k, v = (torch.randn(2, 4, 8, 16, requires_grad=trains) for _ in range(3))
    found = torch._dynamo.utils.counters["inductor"]
    before = found["fuse_attention"]
    check(lambda q, k, v: (q @ k.mT / 4.0).softmax(-1) @ v, q, k, v, options={"fx_graph_cache": False})
    assert found["fuse_attention"] > before


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_softmax_of_scaled_integers(dtype):
    check(lambda x: ((x * 0.05).softmax(-1), (x / 30).softmax(-1)), torch.randint(256, (8, 8)).to(dtype))


def test_running_sums_of_constants():
    def function(x):
        ones, halves = torch.ones(2, 4, dtype=torch.bool), torch.full((2, 4), 2.5, dtype=torch.int64)
        return ones.cumsum(1, dtype=torch.bfloat16) * x.bfloat16(), halves.cumsum(1) + x

    check(function, torch.ones(4))


def test_the_halves_of_a_constant():
    check(lambda x: x + torch.ones(8, 4, dtype=torch.int64).view(torch.int32), torch.randn(8, 8))


def test_a_scatter_into_a_constant_keeps_its_type():
    def function(at):
        return [torch.full((8, 8), 1, dtype=x).scatter(1, at, 0.1) for x in (torch.float64, torch.half, torch.int8)]

    at = torch.randint(8, (8, 1))
    assert_close(compiled(function)(at), function(at), rtol=0, atol=0)


def test_a_bias_with_no_weight_is_not_read(place):
    def function(x, bias):
        return torch.addmm(bias, x, x, beta=0).relu(), torch.addmm(bias, x[:1], x, beta=0)

    check(function, torch.randn(8, 8, device=place), torch.full((8,), torch.nan, device=place))
