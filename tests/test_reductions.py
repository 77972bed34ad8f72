"""Reductions whose loops run in another order than their dimensions."""

import pytest
import torch
import torch.nn.functional as F

from .helpers import assert_close, check, check_gradients, compiled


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


def test_a_view_of_sums_whose_layout_is_still_open(place):
    def function(x):
        sums = x.permute(0, 3, 1, 2, 4).sum(-1)
        return sums.view(2, 3, 5, 35, 31).transpose(1, 2) * 2, sums.view(2, -1)[:, :50] + 1

    check(function, torch.randn(2, 35, 31, 15, 20, device=place))


def test_a_padded_sum(place):
    def function(x):
        total = x.sum(1)
        return total, F.pad(total, (1, 0), value=7.0)

    check(function, torch.randn(1, 300, device=place))


def test_everything_is_added_to_one_place(place):
    at = torch.zeros(21, dtype=torch.int64, device=place)
    check(lambda x, at: x.new_zeros(1).index_add(0, at, x.exp()), torch.randn(21, device=place), at)


def test_a_scatter_that_adds_from_another_layout():
    def function(x, at):
        windows = x.unfold(1, 2, 1).log_softmax(2)
        centred = windows - windows.mean((0, 3), keepdim=True)
        return centred.index_add(4, at, centred).roll(2, 0).diagonal(0, 3, 2).sin()

    check_gradients(function, torch.randn(2, 4, 17, 20).permute(3, 0, 2, 1).requires_grad_(), torch.tensor([1, 1]))


@pytest.mark.parametrize(("dtype", "low"), [(torch.uint8, 1), (torch.int8, -99)])
def test_reductions_of_bytes(dtype, low):
    def function(x):
        others = F.max_pool2d(x[None], (5, 33), return_indices=True)
        others += x.sum(1, dtype=dtype), x.sign().prod(1, dtype=dtype), x.prod(1, dtype=torch.bool)
        return x.min(), x.max(), x.argmin(), x.argmax(), x.amin(1), x.amax(1), x.min(1), x.max(1), x.aminmax(), others

    check(function, torch.randint(low, low + 90, (5, 45), dtype=dtype))
