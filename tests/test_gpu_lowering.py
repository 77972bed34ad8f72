"""Schedules that only a GPU graph has. These run on a GPU, or else on the simulated one."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import metrics

from inductor_ext.inductor import tuning

from .helpers import assert_close, check, compiled


@pytest.mark.parametrize(("dtype", "width", "tolerance"), [(torch.float32, 48, 2e-4), (torch.float16, 51, 2e-2)])
def test_mix_order_reduction(accelerator, dtype, width, tolerance):
    shapes = (96, width), (width,), (width,)
    x, weight, bias = (torch.randn(shape, device=accelerator, dtype=dtype, requires_grad=True) for shape in shapes)
    gradient = torch.randn_like(x)
    options = {"triton.mix_order_reduction_non_strict_mode": True, "force_disable_caches": True}
    metrics.reset()
    results = [each(x, (width,), weight, bias) for each in (compiled(F.layer_norm, options=options), F.layer_norm)]
    gradients = (torch.autograd.grad(each, (x, weight, bias), gradient) for each in results)
    assert_close(*gradients, rtol=tolerance, atol=tolerance)
    assert metrics.codegen_mix_order_reduction == 1


def test_tiled_kernel_with_dynamic_sizes(accelerator):
    fast = compiled(lambda x, y: x + y.t(), dynamic=True)
    for rows, columns in ((40, 70), (33, 5)):
        x, y = torch.randn(rows, columns, device=accelerator), torch.randn(columns, rows, device=accelerator)
        assert_close(fast(x, y), x + y.t())


def test_foreach_kernel(accelerator):
    check(lambda xs: torch._foreach_mul_(xs, 2.0), [torch.randn(size, device=accelerator) for size in (5, 1100, 64)])


@pytest.mark.slow
def test_split_scan_zeroes_its_workspace(accelerator):
    check(lambda x: (x + 1).cumsum(0), torch.randint(9, (40000,), device=accelerator), calls=4)


@pytest.mark.slow
@torch.no_grad()
def test_whichever_configuration_wins_the_timing_is_right(accelerator):
    """A norm that has taken in a depthwise convolution is given more contenders than Inductor offers."""
    weight = torch.randn(24, 1, 7, 7, device=accelerator)
    x = torch.randn(1, 5, 5, 24, device=accelerator).permute(0, 3, 1, 2)

    def function(x):
        return F.layer_norm(F.conv2d(x, weight, padding=3, groups=24).permute(0, 2, 3, 1), (24,))

    def settle(builder):
        ((kernel, trials),) = builder.trials.items()
        kernel.chosen = sorted(trials)[len(winners)]
        winners.append(kernel.configs[kernel.chosen].num_warps)

    winners = []
    options = {"triton.persistent_reductions": False, "force_disable_caches": True}
    with mock.patch.multiple(tuning, can_time=lambda _: True, settle=settle):
        for _ in range(4):
            torch.compiler.reset()
            assert_close(compiled(function, options=options)(x), function(x), atol=1e-2)
    assert winners[1:] == [4, 8, 16]


def test_atomics_under_a_mask_of_two_axes(accelerator):
    def function(table, places):
        return torch.nn.functional.layer_norm(table[places], (24,))

    table, places = torch.randn(9, 24, device=accelerator, requires_grad=True), torch.arange(13, device=accelerator) % 9
    gradient = torch.randn(13, 24, device=accelerator)
    assert_close(
        *(torch.autograd.grad(each(table, places), table, gradient) for each in (compiled(function), function))
    )
