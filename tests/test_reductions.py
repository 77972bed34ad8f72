"""Reductions whose loops run in another order than their dimensions."""

import torch
import torch.nn.functional as F

from .helpers import assert_close, check, compiled


def test_the_position_of_a_whole_tensors_maximum(place):
    def function(x, y):
        turned = x.permute(1, 0, 2)
        return (
            (turned + 0.5).argmin(),
            turned.sum(-1).argmax(),
            turned.mean(-1).argmax(keepdim=True),
            y.abs_().t().argmin(),
        )

    check(function, torch.randn(5, 7, 30, device=place), torch.randn(5, 7, device=place))


def test_positions_in_a_sum_with_a_transpose(place):
    check(lambda a, b: (a.t() + b).max(1), *torch.randn(2, 24, 24, device=place).unbind())


def test_the_first_truth_of_each_row(place):
    check(lambda x: ((x > 0).max(1), (x > 0).min(0)), torch.randn(40, 40, device=place))


def test_the_last_results_of_a_tile_stay_in_their_buffer():
    def function(x):
        y = x * (x.erf() + 1)
        return F.pad(y, (0, 0, 0, 0, 0, 58), value=0.5) @ F.pad(y.permute(3, 2, 1, 0), (0, 0, 0, 58), value=0.5)

    x = torch.randn(1, 8, 66, 66).contiguous(memory_format=torch.channels_last)
    assert_close(compiled(function)(x), function(x), atol=1e-3)
