"""The built-in kernels with dynamic sizes, and launches that run side by side."""

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext.inductor import graphs
from inductor_ext.inductor.builtin import templates

from .helpers import assert_close, compiled, counting


@pytest.fixture
def make(accelerator, monkeypatch):
    """On a GPU of two processors, sizes that the interpreter can manage reach every tile."""
    machine = templates.machine
    monkeypatch.setattr(templates, "machine", lambda device: machine(device)._replace(processors=2))
    return lambda *shape: (torch.randn(shape) / 2).to(accelerator, torch.float16)


def sweep(function, make_args, sizes, uses, axes):
    """One compile must serve all the sizes. `axes` are the dynamic ones of each argument."""

    def marked(size):
        args = make_args(*size)
        for arg, dynamic in zip(args, axes, strict=False):
            torch._dynamo.mark_dynamic(arg, dynamic)
        return args

    report = inductor_ext.explain(function, options={"strict": True})(*marked(sizes[0]))
    assert {f"builtin_{name}" for name in uses.split()} <= report.winners().keys(), report
    fast = compiled(function, fullgraph=True)
    fast(*marked(sizes[0]))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in sizes:
            args = make_args(*size)
            expected = function(*(each.double() if each.is_floating_point() else each for each in args))
            assert_close(fast(*args).double(), expected, rtol=4e-3, atol=4e-3 * expected.abs().max().item())
    return report


def test_any_rows_through_siblings_a_gate_and_an_epilogue(make):
    weights = [make(n, 48) / 3 for n in (160, 160, 48, 24)] + [make(72, 160) / 6, make(72)]

    def function(x, gate, up, first, second, down, bias):
        beside = torch.cat([F.linear(x, first), F.linear(x, second)], -1)
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down, bias).tanh() * bias + beside

    sizes = [(2, 3), (3, 11), (2, 70), (5, 261)]
    report = sweep(function, lambda *rows: (make(*rows, 48), *weights), sizes, "gated_matmul sibling_matmuls", [(0, 1)])
    assert report.graphs[0].launches <= 5


def test_any_rows_through_a_deep_product(make):
    weights = make(300, 2048) / 20, make(300, 2048) / 20
    sweep(
        lambda x, a, b: F.linear(x, a) * F.linear(x, b),
        lambda n: (make(n, 2048), *weights),
        [(5,), (131,)],
        "gated_matmul",
        [(0,)],
    )


def test_rows_with_a_dynamic_stride(make):
    weight = make(32, 32)
    sweep(
        lambda x, w: F.linear(x[:, 0], w).relu(),
        lambda *n: (make(*n, 32), weight),
        [(2, 5), (37, 3)],
        "matmul",
        [(0, 1)],
    )


@pytest.mark.parametrize("masking", ["none", "causal", "padding"])
def test_any_batch_and_length_through_attention(make, masking):
    def function(q, kv, mask):
        mask = mask[:, None, None] if masking == "padding" else None
        return F.scaled_dot_product_attention(q, kv, kv * 2, mask, is_causal=masking == "causal", enable_gqa=True)

    def make_args(batch, length):
        return make(batch, 2, length, 24), make(batch, 1, length, 24), make(batch, length) > -0.5

    def checked(q, kv, mask):
        for each in (kv[:, 0], mask):
            torch._check(each.shape[0] == q.shape[0])
            torch._check(each.shape[1] == q.shape[2])
        torch._check(q.shape[2] <= 512)
        return function(q, kv, mask)

    sweep(checked, make_args, [(2, 7), (3, 5), (2, 150)], "attention", [(0, 2), (0, 2), (0, 1)])


def test_any_batch_through_attention_with_split_keys(make):
    def function(x):
        return F.scaled_dot_product_attention(x[:, :, :1], x, x)

    with pytest.MonkeyPatch.context() as patch:
        machine = templates.machine
        patch.setattr(templates, "machine", lambda device: machine(device)._replace(processors=16))
        report = sweep(function, lambda n: (make(n, 1, 600, 16),), [(2,), (5,)], "attention", [(0,)])
    assert report.graphs[0].launches == 2


@pytest.mark.parametrize("axes", [(0,), (0, 2, 3)])
def test_any_images_through_convolutions(make, axes):
    weights = make(40, 16, 3, 3) / 4, make(40), make(40, 1, 3, 3)

    def function(x, weight, bias, depthwise):
        x = F.conv2d(x, weight, bias, stride=(2, 1), padding=1).relu() * bias[:, None, None]
        return F.conv2d(x, depthwise, padding=1, groups=40)

    sizes = [(2, 7, 5), (3, 7, 5), (29, 7, 5)] if len(axes) == 1 else [(2, 17, 9), (3, 18, 11), (4, 21, 20)]
    sweep(function, lambda n, *side: (make(n, 16, *side), *weights), sizes, "convolution depthwise", [axes])


def test_rows_that_are_derived_from_a_length(make):
    weights = make(16, 1, 10), make(24, 16)

    def function(x, filters, weight):
        return F.linear(F.conv1d(x, filters, stride=5).mT.contiguous(), weight)

    sweep(
        function, lambda n, length: (make(n, 1, length), *weights), [(2, 90), (3, 333)], "matmul convolution", [(0, 2)]
    )


@pytest.mark.parametrize(("most", "is_taken"), [(1 << 20, True), (1 << 26, False)])
def test_a_declared_range_past_32_bits_is_left_to_the_library(make, most, is_taken):
    x = make(5, 16)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=most)
    assert ("builtin_matmul" in inductor_ext.explain(F.linear)(x, make(64, 16)).winners()) == is_taken


def test_a_dynamic_output_is_dynamic_in_the_next_graph():
    first, second = compiled(lambda x: x + 1, dynamic=True), compiled(lambda x: x * 2)
    second(first(torch.ones(3)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert second(first(torch.ones(5))).tolist() == [4] * 5


@pytest.mark.parametrize("switched_on", [True, False])
def test_independent_branches_run_side_by_side(make, monkeypatch, switched_on):
    def function(x, y, total, a, b):
        left, right = F.linear(F.linear(x, a).relu(), b), F.linear(F.linear(y, b).tanh(), a).softmax(0)
        total.add_(left.sum(0))
        return F.linear(left * right + total, a)

    fast = compiled(function, options={} if switched_on else {"disabled_overrides": "builtin_side_by_side"})
    weights = make(32, 32) / 3, make(32, 32) / 3
    texts = {}
    monkeypatch.setattr(graphs, "publish", lambda name, text, *_: texts.update({name: text()}))
    with counting() as counts:
        for _ in range(4):
            x, y, total = make(20, 32), make(20, 32), make(32)
            wide = [each.double() for each in (x, y, total, *weights)]
            assert_close([fast(x, y, total, *weights).double(), total.double()], [function(*wide), wide[2]], atol=0.02)
    assert counts["replays"] >= 2
    is_hopper = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] >= 9
    assert ("side by side" in texts["program"]) == (switched_on and is_hopper)
