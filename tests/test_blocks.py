"""A block that the model repeats is compiled once."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_ext
from inductor_ext.inductor import graphs, repeats

from .helpers import assert_close, compiled

WIDTH = 16


class Layer(nn.Module):
    def __init__(self, activation=F.relu):
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(WIDTH), activation
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def forward(self, x, scale):
        q, k, v = (each.unsqueeze(1) for each in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.out(self.attend(q * scale, k, v).squeeze(1))
        return x + self.down(self.activation(self.up(x)))


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        scale = self.scale.exp()
        for layer in self.layers:
            x = layer(x, scale)
        return x


@pytest.fixture(autouse=True)
def repeats_lowered():
    """The number of calls of each block that is lowered."""
    counts, lower = [], graphs.GraphCompiler._block

    def counted(self, piece, calls, *rest):
        counts.append(calls)
        return lower(self, piece, calls, *rest)

    with (
        mock.patch.object(graphs.GraphCompiler, "_block", counted),
        mock.patch.multiple(repeats, BLOCK_COST=0, CALL_COST=0),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield counts


def gradients(model, function, x):
    return torch.autograd.grad(function(x).square().mean(), [x, *model.parameters()])


def test_inference_has_the_same_launches(accelerator, repeats_lowered):
    model, x = (
        Stack(Layer() for _ in range(5)).to(accelerator).half(),
        torch.randn(1, 3, WIDTH, device=accelerator).half(),
    )
    with torch.no_grad():
        shared = inductor_ext.explain(model, options={"strict": True})(x)
        whole = inductor_ext.explain(model, options={"disabled_overrides": "builtin_repeated_blocks"})(x)
        fast = compiled(model)
        assert_close([fast(x) for _ in range(3)], [model(x)] * 3, rtol=2e-2, atol=2e-2)
        model.layers[2].up.weight = nn.Parameter(model.layers[2].up.weight.flip(0))
        assert_close(fast(x), model(x), rtol=2e-2, atol=2e-2)
    assert repeats_lowered[0] >= 4
    assert shared.graphs[0].launches <= whole.graphs[0].launches + 1
    assert shared.winners() == whole.winners()


@pytest.mark.parametrize(
    "shared",
    [
        lambda table: table[:1].expand_as(table).contiguous(),
        lambda table: (table.mT * 2)[None, :, :],
        lambda table: table.sum(0).cos().expand_as(table),
    ],
)
@torch.no_grad()
def test_what_every_repeat_reads_is_stored_once(shared, repeats_lowered):
    def model(layers, x, table):
        scale = shared(table)
        for layer in layers:
            x = layer(x, scale)
        return x

    given, graphs = [torch.randn(shape) for shape in ((1, WIDTH, WIDTH), (WIDTH, WIDTH))], []
    for depth in (4, 8):
        torch.compiler.reset()
        layers = nn.ModuleList(Layer() for _ in range(depth))
        graphs += inductor_ext.explain(model, options={"strict": True})(layers, *given).graphs
    assert_close(compiled(model)(layers, *given), model(layers, *given))
    assert repeats_lowered[1] >= 7
    assert graphs[0].arena_bytes == graphs[1].arena_bytes > 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_training(device, dynamic, repeats_lowered):
    model = Stack(Layer() for _ in range(4)).to(device)
    model.layers[2].up.weight = model.layers[1].up.weight
    fast = compiled(model, dynamic=dynamic)
    for shape in [(2, 5), (3, 7)][: 1 + dynamic]:
        x = torch.randn(*shape, WIDTH, device=device, requires_grad=True)
        assert_close(gradients(model, fast, x), gradients(model, model, x))
    assert len(repeats_lowered) == 2 and min(repeats_lowered) >= 2


@pytest.mark.slow
def test_layers_of_two_kinds_and_a_frozen_one(repeats_lowered):
    model = Stack(Layer(F.relu if index % 2 else torch.tanh) for index in range(7))
    model.layers[3].up.weight.requires_grad_(False)
    x, weights = torch.randn(2, 5, WIDTH), [each for each in model.parameters() if each.requires_grad]
    assert_close(*(torch.autograd.grad(each(x).sum(), weights) for each in (compiled(model), model)))
    assert len(repeats_lowered) >= 4


class Cached(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 1, 8, WIDTH))
        self.register_buffer("length", torch.tensor(0))

    def attend(self, q, k, v):
        self.keys.index_copy_(2, torch.arange(1, device=k.device) + self.length, k)
        self.length.add_(1)
        return F.scaled_dot_product_attention(q, self.keys, self.keys) + v


@torch.no_grad()
def test_a_block_that_writes_its_cache(accelerator, repeats_lowered):
    model = Stack(Cached() for _ in range(4)).to(accelerator)
    reference, fast = copy.deepcopy(model), compiled(model)
    for x in torch.randn(4, 1, 1, WIDTH, device=accelerator):
        assert_close(fast(x), reference(x))
    assert_close(model.state_dict(), reference.state_dict())
    assert repeats_lowered == [3] and model.layers[2].keys._version > 0


def test_each_repeat_draws_its_own_numbers(device, repeats_lowered):
    def function(x, weight):
        noises = []
        for _ in range(4):
            x = x @ weight
            noises.append(torch.rand_like(x))
            for _ in range(6):
                x = x * 0.5 + noises[-1]
        return x, noises

    _, noises = compiled(function)(torch.ones(4, 4, device=device), torch.eye(4, device=device))
    assert len({each.sum().item() for each in noises}) == 4 and repeats_lowered


def test_modes_that_change_inside_the_graph(repeats_lowered):
    layers, x = [Layer() for _ in range(6)], torch.randn(2, 5, WIDTH)

    def function(x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            for layer in layers[:3]:
                x = layer(x, 1.0)
        for layer in layers[3:]:
            x = layer(x, 1.0)
        return x

    actual, expected = compiled(function)(x), function(x)
    assert_close(actual, expected, rtol=3e-2, atol=3e-2)
    assert torch.autograd.grad(actual.sum(), layers[0].up.weight, allow_unused=True) == (None,)
    assert repeats_lowered


@torch.no_grad()
def test_an_output_that_is_a_view_of_an_input(repeats_lowered):
    model, x = Stack(Layer() for _ in range(4)), torch.randn(2, 5, WIDTH)
    result, view = compiled(lambda x: (model(x), x[0]))(x)
    assert_close(result, model(x))
    assert view._base is x and repeats_lowered


@torch.no_grad()
def test_blocks_in_a_graph_that_falls_back(capfd):
    model, x = Stack(Layer() for _ in range(4)), torch.randn(2, 5, WIDTH)

    def function(x):
        torch.ops.higher_order.print("here")
        return model(x)

    assert_close(torch.compile(function, backend="inductor_ext")(x), model(x))
    assert "here" in capfd.readouterr().out


@torch.no_grad()
def test_an_override_applies_in_every_repeat(repeats_lowered):
    inductor_ext.override("relu", name="leaky", unconditional=True)(lambda x: F.leaky_relu(x, 0.5))
    model, x = Stack(Layer() for _ in range(4)), torch.randn(2, 5, WIDTH)
    actual = compiled(model)(x)
    for layer in model.layers:
        layer.activation = nn.LeakyReLU(0.5)
    assert_close(actual, model(x))
    assert repeats_lowered
