"""Ops whose result depends on where their operand lies in memory, on operands that Inductor would lay out otherwise."""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .helpers import assert_close, compiled

MAKERS = [
    lambda x: x,
    lambda x: x * 2,
    lambda x: x.contiguous(),
    lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    lambda x: torch.cat([x, x * 2]).contiguous()[2:].clone(),
    lambda x: F.pad(x[..., :7].contiguous(), (0, 1)),
    lambda x: F.conv2d(x.contiguous(), x[:, :, :2, 0].reshape(4, 4, 1, 1).contiguous()).relu(),
]
VIEWS = [lambda x: x, lambda x: x[1:, 1:], lambda x: x.transpose(2, 3), lambda x: x.flatten(1, 2)[:, None]]


def written_at(x, index):
    x.select(2, index.item()).add_(100)
    return x


@torch.library.custom_op("strides::count_up", mutates_args=("x",))
def count_up(x: torch.Tensor) -> None:
    x.add_(torch.arange(x.numel(), device=x.device).view(x.shape))


def counted_up(x, _):
    count_up(x[:, :, 1:])
    return x


READERS = {
    "as_strided": lambda x, _: x.as_strided((2, 3), (5, 2)),
    "at_an_offset": lambda x, _: x.as_strided((2, 3), (5, 2), 7),
    "copy": lambda x, _: torch.as_strided_copy(x, (2, 3), (5, 2)),
    "scatter": lambda x, _: torch.as_strided_scatter(x, x[0, 0, :2, :3] * 3, (2, 3), (5, 1)),
    "scatter_at_an_offset": lambda x, _: torch.as_strided_scatter(x, x[0, 0, :2, :3] * 3, (2, 3), (5, 1), 7),
    "narrow": lambda x, index: x.narrow(2, index, 2),
    "select": lambda x, index: x.select(2, index.item()),
    "slice": lambda x, index: x[:, :, 1 : index.item() + 2],
    "write": written_at,
    "custom_op": counted_up,
}


def backwards(device="cpu"):
    return (
        torch.randint(-9, 9, (8, 6, 4, 2), generator=torch.Generator().manual_seed(0))
        .float()
        .to(device)
        .permute(3, 2, 1, 0)
    )


@pytest.mark.parametrize("name", READERS)
def test_a_reader_of_a_computed_operand(device, name):
    views = random.Random(name).choices(VIEWS, k=len(MAKERS))
    cases = [*zip(MAKERS, views, strict=True), *itertools.product(MAKERS[4:5], VIEWS[:2])]

    def function(inputs, index):
        return [READERS[name](view(make(x)), index) + 1 for x, (make, view) in zip(inputs, cases, strict=True)]

    def run(function):
        return function([backwards(device) for _ in cases], torch.tensor(1))

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_close(run(compiled(function, fullgraph=True)), run(function))


PARTS = {"a_later_row": lambda x: x[..., :8].contiguous()[1], "gaps": lambda x: x[1, ..., 1:]}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("part", PARTS)
def test_an_op_writes_to_a_view_of_part_of_a_tensor(device, part, dynamic):
    def function(a, b, c):
        c[0].fill_(3)
        return [counted_up(each, None) + 1 for each in (a, b[1:, 1:], (a * 2)[1:, 1:], c[1:, 1:], a[1:].clone())]

    def run(function):
        torch.manual_seed(0)
        inputs = [PARTS[part](torch.randn(3, 3, 4, 6, 9, device=device)) for _ in range(3)]
        return function(*inputs), [each._base for each in inputs]

    assert_close(run(compiled(function, dynamic=dynamic, fullgraph=True)), run(function))


@pytest.mark.parametrize(
    ("part", "offset"), [(slice(4, 12), 7), (slice(0, 16, 2), None), (slice(0, 3), None)], ids=["offset", "gaps", "end"]
)
def test_a_window_on_an_input_that_was_changed(part, offset):
    def function(x):
        return x.mul_(2).as_strided((4,), (1,), offset) + 1

    assert_close(compiled(function)(torch.arange(20.0)[part]), function(torch.arange(20.0)[part]))


def test_a_window_on_a_tensor_with_gaps():
    def function(x):
        return torch.empty_strided((3, 4), (1, 6)).copy_(x)[1:].as_strided((2, 2), (1, 12)) + 1

    x = torch.randn(3, 4)
    assert_close(compiled(function)(x), function(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_window_on_a_view(device, dynamic):
    def function(x):
        y = (x * 2).contiguous()[1:, 1:]
        return y.as_strided((2, 3), (5, 2)).sin() * y.as_strided((2, 3), (1, 1), 7).square()

    def run(function):
        x = backwards(device).requires_grad_()
        return (y := function(x)), torch.autograd.grad(y.sum(), x)

    assert_close(run(compiled(function, dynamic=dynamic)), run(function))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_input_moves_in_its_memory(dynamic):
    def function(x):
        return x.as_strided((3,), (2,), 9) + x[1:].as_strided((3,), (2,))

    fast, memory = compiled(function, dynamic=dynamic), torch.arange(40.0)
    for start in (0, 0, 4, 4, 12, 0):
        assert_close(fast(memory[start : start + 8]), function(memory[start : start + 8]))


def test_a_window_that_is_returned_is_still_a_view():
    def function(x):
        y = x.contiguous() * 2
        return y, y[1].as_strided((2, 3), (5, 2))

    y, window = compiled(function)(backwards())
    window.fill_(0.5)
    assert y.flatten()[[192, 194, 196, 197, 199, 201]].eq(0.5).all()


def test_a_repeated_block_reads_past_its_input():
    layers = [nn.Linear(8, 8) for _ in range(8)]

    def function(x, table):
        row = (table.t() * 2).contiguous()[1]
        for layer in layers:
            x = layer(x) + row.as_strided((4, 8), (8, 1))
            for _ in range(8):
                x = x.sin() * 1.1
        return x

    x, table = torch.randn(4, 8), torch.randn(8, 6)
    with torch.no_grad():
        assert_close(compiled(function)(x, table), function(x, table))


def test_the_gradient_of_a_determinant(device):
    def function(x):
        return torch.linalg.det(x.t().contiguous())

    x = torch.randn(4, 4, device=device, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x), x) for each in (compiled(function), function)))


def test_the_bits_of_a_copy():
    def function(x):
        return x.contiguous().view(torch.int16) + 1

    assert_close(compiled(function)(backwards()), function(backwards()))


def test_eagers_random_numbers_fill_a_copy_in_its_order():
    def run(function):
        torch.manual_seed(0)
        return function(backwards())

    def function(x):
        return x.contiguous().exponential_() + 1

    assert_close(run(compiled(function, options={"fallback_random": True})), run(function))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_triton_kernel_writes_to_a_view(accelerator, monkeypatch, dynamic):
    from .triton_kernels import triple

    found = mock.Mock(return_value=True, cache_clear=torch.utils._triton.has_triton.cache_clear)
    for module in torch.utils._triton, torch._dynamo.variables.builder:  # false beside the simulated GPU
        monkeypatch.setattr(module, "has_triton", found, raising=False)

    def function(a, b, update):
        b[0] = 5
        bases = a, b, a * 2, a[1:].clone(), a.t().contiguous()
        for each in bases:
            update(each[1:3])
        return [each + 1 for each in bases]

    def run(function, update):
        memory = torch.arange(128.0, device=accelerator).view(4, 4, 8)
        return function(memory[1].detach(), memory.clone()[2], update), memory

    fast = compiled(function, dynamic=dynamic, fullgraph=True)
    assert_close(run(fast, lambda x: triple[(1,)](x, x.numel())), run(function, lambda x: x.mul_(3)))
