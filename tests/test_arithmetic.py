"""Where a rounding decides the result."""

import itertools
import math

import pytest
import torch

from .helpers import assert_close, compiled


@pytest.fixture(params=["host", "accelerator"])
def place(request):
    return "cpu" if request.param == "host" else request.getfixturevalue("accelerator")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_division_with_rounding(place, dtype):
    values = 0.0, -0.0, 0.1, 1.0, -1.0, 3.0, -7.5, 21.0, 7.0, 55.0, 11.0, math.inf, -math.inf, math.nan
    a, b = torch.tensor(list(itertools.product(values, repeat=2))).to(place, dtype).t().contiguous()

    def function(a, b):
        return a // b, torch.div(a, b, rounding_mode="trunc"), a // 2, 3 // b, a[:9].nan_to_num().int() // b[:, None]

    found = compiled(function)(a, b)
    assert {each.dtype for each in found} == {dtype}
    assert_close(found[0], (a.float() // b.float()).to(dtype), rtol=0, atol=0)
    if dtype == torch.float32:
        assert_close(found, function(a, b), rtol=0, atol=0)


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0].float()


@pytest.mark.parametrize("function", [lambda x: torch.linalg.matrix_norm(x, 1), lambda x: (x * 1.3).amax(-1)])
def test_the_gradient_of_a_half_precision_maximum(place, function):
    x = torch.randn(6, 2, 2).to(place, torch.bfloat16)
    assert_close(gradient(compiled(function), x), gradient(function, x), rtol=1e-2)


@pytest.mark.parametrize("depth", [1, 4])
def test_a_softmax_of_large_half_precision_scores(place, depth):
    def function(x):
        return ((x @ x.flip(1).transpose(1, 2)).softmax(-1) @ x).sin()

    x = (torch.randn(16, 4, depth) * 5 / depth**0.25).to(place, torch.bfloat16)
    exact = gradient(function, x.float())
    ours, eager = ((gradient(each, x) - exact).norm() for each in (compiled(function), function))
    assert ours <= 2 * eager


def test_division_with_rounding_by_a_size(place):
    def function(x):
        return x // len(x), torch.div(x, x.sum().abs() + 1, rounding_mode="trunc")

    fast = compiled(function, dynamic=True)
    for size in (5, 7):
        x = torch.arange(size, device=place) * 35.0
        assert_close(fast(x), function(x), rtol=0, atol=0)
