"""The built-in kernels against PyTorch in float64: on a GPU, or else in Triton's interpreter."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import inductor_ext
from inductor_ext.inductor.builtin import alignment, matmul

from .helpers import assert_close, check, compiled

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture
def make(accelerator):
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(accelerator, dtype)


def verify(function, *args, uses, tolerance=None, options=None):
    """Compares with eager in float64, and returns the report. `uses` are the built-ins that must have won."""
    results = []
    options = {"strict": True, **(options or {})}
    report = inductor_ext.explain(lambda *args: results.append(function(*args)), options=options)(*args)
    assert {f"builtin_{name}" for name in uses.split()} <= report.winners().keys(), report
    wide = tree_map_only(
        torch.Tensor, lambda each: each.cpu().double() if each.is_floating_point() else each.cpu(), args
    )
    for actual, expected in zip(tree_leaves(results[0]), tree_leaves(function(*wide)), strict=True):
        bound = tolerance or TOLERANCE[actual.dtype]
        scale = expected.nan_to_num(0, 0, 0).square().mean().sqrt().item()
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=bound, atol=2 * bound * scale, equal_nan=True)
    return report


def launches(report):
    return sum(graph.launches for graph in report.graphs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 70, 33), (5, 33, 17), (67, 56, 48)])
def test_matmul_with_an_epilogue(make, dtype, m, k, n):
    args = [make(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,), (m, n))]
    report = verify(lambda x, w, b, r: F.gelu(F.linear(x, w, b) / 8) + r, *args, uses="matmul")
    assert launches(report) == 1


@pytest.mark.parametrize("m", [1, 9])
def test_matmul_strides(make, m):
    def function(x, w, b):
        wide = (
            torch.addmm(b, x[:, 3:83:2], w[:40]),
            torch.addmm(b[0, :1], x.t().contiguous().t()[:, :20], w[:, :20].t()[:, :20]),
        )
        return *wide, x[:1].expand(m, -1)[:, :50] @ w[1:51], x[:, :24] @ w[5:].t(), x[:, :1] @ w[:1]

    verify(function, make(m, 90), make(60, 24), make(m, 24), uses="matmul")


@pytest.mark.parametrize("m", [1, 4])
def test_matmul_passes_on_non_finite_values(make, m):
    x, w = make(m, 40), make(24, 40)
    w[3, 5], w[7, 0], w[9, 39] = math.inf, math.nan, -math.inf
    verify(F.linear, x, w, uses="matmul")


@pytest.mark.parametrize("sign", ["mixed", "positive"])
def test_a_float32_product_is_as_exact_as_the_librarys(make, sign):
    x, w = (each.abs() if sign == "positive" else each for each in (make(70, 1536), make(48, 1536)))
    x *= 2.0 ** torch.linspace(-60, 60, 70, device=x.device)[:, None]
    assert "builtin_matmul" in inductor_ext.explain(F.linear)(x, w).winners()
    exact = F.linear(x.double(), w.double())
    ours, theirs = (((y - exact).norm(dim=1) / exact.norm(dim=1)).mean() for y in (compiled(F.linear)(x, w), x @ w.t()))
    assert ours <= max(1.5 * theirs, 2**-23)


def test_a_float32_product_keeps_every_bit_and_the_greatest_numbers(make):
    x, identity = make(80, 96), torch.eye(96).to(make(1).device)
    x[3, 4], x[5, 6] = torch.finfo().max, torch.finfo().min
    assert torch.equal(compiled(F.linear)(x, identity), x)
    x[7, 1], x[8, 2], x[9, 3] = math.inf, -math.inf, math.nan
    verify(F.linear, x[6:], make(24, 96), uses="matmul")


def test_products_of_a_backward_pass(make):
    def function(x, w):
        return (x @ w).sigmoid() @ w

    ours = [make(6, 8).requires_grad_(), make(8, 8).requires_grad_()]
    theirs = [each.detach().double().requires_grad_() for each in ours]
    compiled(function)(*ours).cos().sum().backward()
    function(*theirs).cos().sum().backward()
    assert_close([each.grad.double() for each in ours], [each.grad for each in theirs], atol=1e-5)


def test_tiny_products_on_the_cpu_are_one_kernel():
    x, w, b = torch.randn(7, 9), torch.randn(9, 9), torch.randn(9)
    w[2, 3] = math.nan
    assert (
        launches(verify(lambda x, w, b: F.linear((x @ w[:, :2]).tanh(), w[:, 2:4], b), x, w, b, uses="tiny_matmul"))
        == 1
    )


@pytest.mark.parametrize(
    ("shape", "weight", "settings"),
    [
        ((2, 48, 7, 5), (60, 16, 3, 3), {"groups": 3, "padding": 1, "dilation": (1, 2)}),
        ((1, 64, 6, 6), (64, 32, 2, 2), {"groups": 2, "stride": 2}),
        ((1, 48, 19), (16, 24, 8), {"groups": 2, "padding": 4}),
        ((2, 3, 33), (20, 3, 5), {"stride": 2, "dilation": 2, "padding": 1}),
    ],
)
def test_grouped_and_one_dimensional_convolution(make, shape, weight, settings):
    convolve = F.conv2d if len(shape) == 4 else F.conv1d
    args = [
        make(*each, dtype=torch.float16) for each in (shape, weight, weight[:1], (weight[0], *[1] * len(shape[2:])))
    ]
    verify(lambda x, w, b, scale: convolve(x, w, b, **settings).relu() * scale, *args, uses="convolution")


@pytest.mark.parametrize("function", [torch.erf, torch.tanh])
def test_one_plus_erf_or_tanh_is_as_exact_as_float32_allows(accelerator, function):
    x = torch.cat([torch.linspace(-9, 9, 20001), torch.tensor([math.inf, -math.inf, math.nan, 3e38, -3e38, 40, -40])])
    verify(lambda x: function(x) + 1, x.to(accelerator), uses="gelu", tolerance=1.2e-7)


@pytest.mark.parametrize(("dtype", "affine"), [(torch.float32, True), (torch.float16, False), (torch.bfloat16, True)])
def test_batch_norm(make, dtype, affine):
    def function(x, line, mean, spread, *more):
        return [F.batch_norm(each, mean, spread.abs(), *more) for each in (x.permute(0, 3, 1, 2), line)]

    shapes = (2, 3, 4, 5), (7, 5), *[(5,)] * (4 if affine else 2)
    verify(function, *(make(*each, dtype=dtype) for each in shapes), uses="batch_norm")


@pytest.mark.parametrize("transform", ["vmap", "grad", "jvp"])
def test_batch_norm_under_a_transform(make, transform):
    x, mean, spread = make(2, 3, 5), make(5), make(5).abs()

    def norm(x):
        return F.batch_norm(x, mean, spread).sin().sum()

    function = {
        "vmap": torch.vmap(norm),
        "grad": lambda x: torch.func.grad(norm)(x[0]),
        "jvp": lambda x: torch.func.jvp(norm, (x[0],), (x[1],)),
    }[transform]
    assert_close(compiled(function, fullgraph=True)(x), function(x))


def test_an_override_inside_batch_norm_still_applies(make):
    inner = torch.ops.aten._native_batch_norm_legit_no_training
    inductor_ext.override(inner, name="inner")(lambda *args: inner(*args))
    x = make(3, 5)
    assert "builtin_batch_norm" not in inductor_ext.explain(F.batch_norm)(x, x[0].abs(), x[1].abs()).winners()


def test_an_inverse_root_needs_an_epsilon(make):
    x = torch.cat([make(9).abs(), make(1) * 0 + 1e-40])
    verify(lambda x: (x + 1e-5).sqrt().reciprocal(), x, uses="inverse_root", tolerance=3e-7)
    assert not verify(lambda x: (x + 0.0).sqrt().reciprocal(), x[:9], uses="").winners()


def test_a_large_product_takes_its_activation_only_for_inference(make, monkeypatch):
    monkeypatch.setattr(matmul, "_SMALL_FLOPS", 0)
    monkeypatch.setattr(matmul, "_UNCACHED", 0)
    x, w = make(130, 32, dtype=torch.float16), make(80, 32, dtype=torch.float16) / 4
    assert launches(verify(lambda x, w: F.gelu(F.linear(x, w)), x, w, uses="matmul")) == 1
    assert "builtin_matmul" not in verify(lambda x, w: F.linear(x, w) + 1, x, w, uses="").winners()
    training = inductor_ext.explain(lambda x, w: F.gelu(F.linear(x, w)))(x, w.requires_grad_())
    assert "builtin_matmul" not in training.winners()


@pytest.mark.parametrize(("taps", "dtype"), [(4, torch.float32), (31, torch.bfloat16)])
def test_one_dimensional_depthwise(make, taps, dtype):
    x, w = make(2, 36, 41, dtype=dtype), make(36, 1, taps, dtype=dtype)
    x[1, 5, 20] = math.nan
    verify(lambda x, w: F.conv1d(x, w, padding=3, groups=36), x, w, uses="depthwise")


@pytest.mark.parametrize("m", [1, 5])
def test_float32_gate_of_few_rows(make, m):
    args = make(m, 40), make(9, 40), make(9, 40)
    report = verify(lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b), *args, uses="gated_matmul")
    assert launches(report) == 1


def test_weights_after_attention_are_prefetched(make):
    def function(x, query, keys, out):
        attended = F.scaled_dot_product_attention(F.linear(x, query).view(1, 2, 1, 16), keys, keys)
        return F.linear(attended.reshape(1, 32), out)

    verify(function, make(1, 32) / 6, make(32, 32), make(1, 2, 7, 16), make(8, 32), uses="weight_prefetch")


def test_split_k_is_added_up_by_the_norm_that_follows(make):
    args = make(64, 2048, dtype=torch.bfloat16), make(64, 2048, dtype=torch.bfloat16), make(64, dtype=torch.bfloat16)
    report = verify(lambda x, w, b: F.layer_norm(F.linear(x, w, b), (64,)), *args, uses="matmul")
    assert launches(report) == 2


@pytest.mark.parametrize("m", [1, 6])
@pytest.mark.parametrize("widths", [(32, 16, 16), (21, 7), (8, 8, 8, 8, 8)])
def test_siblings_are_one_launch(make, m, widths):
    def function(x, weights, biases):
        return sum(F.linear(x, w, b).sin().sum(-1) for w, b in zip(weights, biases, strict=True))

    report = verify(
        function, make(1, m, 48) / 7, [make(n, 48) for n in widths], [make(n) for n in widths], uses="sibling_matmuls"
    )
    assert report.winners()["builtin_sibling_matmuls"] == math.ceil(len(widths) / 3)


def test_siblings_that_are_returned_stay_apart(make):
    x, a, b = make(3, 16), make(16, 16), make(16, 16)
    first, second = compiled(lambda x: (x @ a, x @ b))(x)
    assert first.is_contiguous() and first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()


@pytest.mark.parametrize("m", [1, 19])
@pytest.mark.parametrize("activation", [F.silu, F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.relu])
def test_gate(make, m, activation):
    args = [make(*shape, dtype=torch.bfloat16) / 2 for shape in ((1, m, 48), (40, 48), (40, 48), (40,))]
    report = verify(lambda x, a, b, c: F.linear(x, b, c) * activation(F.linear(x, a, c)), *args, uses="gated_matmul")
    assert launches(report) == 1


NORMS = {
    "by_hand": lambda x, g, b: (
        g
        * (x.to(torch.promote_types(x.dtype, torch.float)) * torch.rsqrt(x.float().pow(2).mean(-1, True) + 1e-5)).to(
            x.dtype
        )
    ),
    "rms": lambda x, g, b: F.rms_norm(x, g.shape, None, 1e-5),
    "layer": lambda x, g, b: F.layer_norm(x, g.shape, g, b),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", NORMS)
def test_norm_before_a_vector_product(make, dtype, norm):
    args = [make(*shape, dtype=dtype) + 0.5 for shape in ((1, 1, 72), (72,), (72,), (72, 72))]
    report = verify(lambda x, g, b, w: F.linear(NORMS[norm](x, g, b), w) + x, *args, uses="norm_matvec")
    assert launches(report) == 1


@pytest.mark.parametrize("rows", [1, 3])
def test_operands_that_follow_a_vector_product(make, rows):
    def function(x, w, residual, scale, state):
        y = F.linear(x, w) * scale + residual.exp() + residual[:, :1] + residual.flip(1)
        state.add_(y)
        return F.linear(state, w.t()) + x

    args = make(rows, 40), make(37, 40) / 6, make(rows, 37), make(37), make(rows, 37)
    verify(lambda *args: function(*args[:-1], args[-1].clone()), *args, uses="matmul")
    check(function, *args)


def test_what_only_resembles_a_norm_is_left(make):
    def function(x, y, w):
        of_another = x * torch.rsqrt(y.pow(2).mean(-1, True) + 1e-5)
        unbiased = (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5)
        by_halves = F.rms_norm(x.view(2, 16), (16,), eps=1e-5).view(1, 32)
        return F.linear(of_another, w), F.linear(unbiased, w), F.linear(by_halves, w)

    assert "builtin_norm_matvec" not in verify(function, make(1, 32), make(1, 32), make(8, 32), uses="matmul").winners()


def test_a_weight_that_the_graph_computes_or_writes(make):
    def function(x, w):
        return F.linear(F.linear(x, w * 2), w.clone().add_(1))

    verify(function, make(1, 32), make(32, 32), uses="matmul")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("channels", "kernel", "settings"),
    [
        (3, (7, 7), {"stride": 2, "padding": 3}),
        (32, (3, 3), {"padding": 1}),
        (24, (1, 1), {"stride": 2}),
        (16, (2, 3), {"stride": (1, 2), "padding": (2, 0), "dilation": 2}),
        (3, (4, 4), {"stride": 4}),
        (3, (2, 8), {"stride": (2, 3), "padding": (1, 0)}),
    ],
)
def test_convolution(make, dtype, channels, kernel, settings):
    def function(x, w, b, mean, variance):
        return F.batch_norm(F.conv2d(x, w, b, **settings), mean, variance, b, mean).relu()

    x, w = (
        make(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((2, channels, 9, 11), (20, channels, *kernel))
    )
    vectors = make(20, dtype=dtype), make(20, dtype=dtype), make(20, dtype=dtype).abs() + 1
    tolerance = max(TOLERANCE[dtype], TOLERANCE[torch.float16])  # torch allows TF32 in convolutions by default
    assert launches(verify(function, x, w, *vectors, uses="convolution", tolerance=tolerance)) <= 2


def test_convolution_follows_the_tf32_switch(make):
    x, w = make(1, 8, 6, 6), make(8, 8, 3, 3)
    fast, expected = compiled(lambda x: F.conv2d(x, w)), F.conv2d(x.double(), w.double())
    for allowed in (True, False, True):
        with torch.backends.cudnn.flags(allow_tf32=allowed):
            error = (fast(x) - expected).norm() / expected.norm()
        assert 1e-5 < error < 4e-4 if allowed else error < 1e-6


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [(3, {"padding": 1}), (7, {"padding": (3, 2)}), (5, {"padding": 3, "stride": 2, "dilation": 2}), (2, {})],
)
def test_depthwise(make, kernel, settings):
    verify(
        lambda x, w, b: F.silu(F.conv2d(x, w, b, groups=6, **settings)),
        make(2, 6, 9, 8),
        make(6, 1, kernel, kernel),
        make(6),
        uses="depthwise",
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["none", "causal", "boolean", "added"])
def test_attention(make, dtype, kind):
    q, k, v = (
        make(2, 19, 4, 24, dtype=dtype).transpose(1, 2),
        make(2, 2, 150, 24, dtype=dtype),
        make(2, 2, 150, 8, dtype=dtype),
    )
    mask = {"boolean": make(2, 1, 19, 150) > 0, "added": make(19, 150, dtype=dtype)}.get(kind)
    if mask is not None:
        mask[..., 3, :] = False if kind == "boolean" else -math.inf
        mask[..., 5, :130] = False if kind == "boolean" else -math.inf
    verify(
        lambda *args: F.scaled_dot_product_attention(*args, is_causal=kind == "causal", enable_gqa=True),
        q,
        k,
        v,
        mask,
        uses="attention",
    )


@pytest.mark.parametrize("skip_bytes", [0, 1 << 30])
def test_decode_splits_its_keys(make, monkeypatch, skip_bytes):
    monkeypatch.setattr("inductor_ext.inductor.builtin.attention._SKIP_BYTES", skip_bytes)

    def function(q, k, v, mask):
        k, v = k[:, :, None].expand(3, 1, 3, 600, 16).reshape(3, 3, 600, 16), v.repeat_interleave(3, dim=1)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3).transpose(1, 2).reshape(3, 1, 48)

    q, k, v = make(3, 3, 1, 16), make(3, 1, 600, 16), make(3, 1, 600, 16)
    q[0, 1, 0, 2] = math.nan
    mask = torch.arange(600, device=q.device) < torch.tensor([300, 0, 600], device=q.device).view(3, 1, 1, 1)
    assert launches(verify(function, q, k, v, mask, uses="attention attention_mask")) == 2


@pytest.mark.parametrize(("queries", "added"), [(1, False), (1, True), (20, False)])
def test_masked_keys_at_either_end_are_skipped(make, monkeypatch, queries, added):
    monkeypatch.setattr("inductor_ext.inductor.builtin.attention._SKIP_BYTES", 0)
    q, k, v = (make(4, 1, length, 16, dtype=torch.float16) for length in (queries, 1300, 1300))
    mask = torch.zeros(4, 1, queries, 1300, dtype=torch.bool, device=q.device)
    mask[0, ..., 1299] = mask[1, ..., 500:700] = mask[2, :, 0, 0] = mask[2, :, -1, 900] = True
    mask = torch.where(mask, 0.5, -math.inf).half() if added else mask
    verify(F.scaled_dot_product_attention, q, k, v, mask, uses="attention")


@pytest.mark.parametrize("chosen", [False, True])
def test_heads_stay_repeated_for_a_kernel_that_the_user_has_chosen(make, chosen):
    def function(q, k):
        k = k.repeat_interleave(2, 1)
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if chosen else contextlib.nullcontext():
            return F.scaled_dot_product_attention(q, k, k)

    report = verify(function, make(1, 4, 3, 16), make(1, 2, 3, 16), uses="attention")
    assert ("builtin_attention_mask" in report.winners()) != chosen


def test_a_row_masked_by_the_least_number_is_uniform(make):
    q, k = make(1, 1, 1, 16), make(1, 1, 520, 16)
    mask = torch.full((1, 520), torch.finfo(torch.float32).min, device=q.device)
    verify(lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask), q, k, mask, uses="attention")


def test_attention_over_a_growing_cache(make):
    fast, q = compiled(F.scaled_dot_product_attention), make(1, 2, 1, 16)
    for keys in (5, 6, 200, 1500):
        k = make(1, 2, keys, 16)
        torch.testing.assert_close(fast(q, k, k), F.scaled_dot_product_attention(q, k, k), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("shift", "recognised"), [(0, True), (1, False), (8, True)])
def test_attention_with_a_spelled_out_mask(make, shift, recognised):
    def function(q):
        positions = torch.arange(8, device=q.device)
        return F.scaled_dot_product_attention(q, q, q, positions <= positions[:, None] + shift)

    assert ("builtin_attention_mask" in verify(function, make(1, 2, 8, 16), uses="attention").winners()) == recognised


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[:5].view(1, 5, 1, 4).to(x.device)).flatten(3).type_as(x)


@pytest.mark.parametrize("source", ["table", "conjugate", "polar"])
def test_a_complex_rotation_is_one_kernel_each_way(accelerator, source):
    x, angles = torch.randn(2, 3, 5, 8, device=accelerator), torch.randn(9, 4, device=accelerator)
    table = torch.polar(angles.abs(), angles)
    x[0, 0, 0, 0] = math.inf

    def function(x):
        turns = torch.polar(angles.abs(), angles) if source == "polar" else table
        return rotated(x.transpose(1, 2), turns.conj() if source == "conjugate" else turns)

    report = inductor_ext.explain(function)(x)
    assert ("builtin_complex_product" in report.winners()) == (source != "conjugate")
    assert source == "conjugate" or launches(report) == 1 + (source == "table")
    if source != "conjugate" or x.is_cuda:
        results = [each(x.requires_grad_()) for each in (compiled(function), function)]
        assert results[0].stride() == results[1].stride()
        assert_close(*((each, *torch.autograd.grad(each, x, torch.ones_like(each).cumsum(3))) for each in results))


@pytest.mark.parametrize("ends", [(0, 2, 2, 3, 5), (5, 5, 5, 5, 5), (0, 0, 0, 0, 5)])
def test_each_row_meets_its_expert(make, accelerator, ends):
    x, weights = make(5, 56, dtype=torch.bfloat16)[:, 8:], make(5, 40, 48, dtype=torch.bfloat16)
    weights[2, 3, 4] = x[1, 0] = math.nan

    def function(x, weights, ends):
        if x.dtype == torch.float64:
            return torch.cat(
                [rows @ each.t() for rows, each in zip(x.tensor_split(ends[:-1].long()), weights, strict=True)]
            ).sin()
        return torch._grouped_mm(x, weights.mT, ends).sin()

    report = verify(function, x / 8, weights, torch.tensor(ends, device=accelerator).int(), uses="expert_matvec")
    assert launches(report) == 1


def test_odd_vocabulary_is_padded_forward_and_backward(make, monkeypatch):
    monkeypatch.setattr(alignment, "_LARGE_FLOPS", 0)
    x, w = (make(*shape, dtype=torch.bfloat16).requires_grad_() for shape in ((128, 128), (133, 128)))
    options = {"disabled_overrides": "builtin_matmul", "force_disable_caches": True}
    assert inductor_ext.explain(lambda: F.linear(x, w), options=options)().winners()["builtin_aligned_matmul"] == 3
    results = compiled(F.linear, options=options)(x, w), F.linear(x, w)
    gradient = torch.randn_like(results[0])
    torch.testing.assert_close(
        *((each, *torch.autograd.grad(each, (x, w), gradient)) for each in results), atol=0.25, rtol=2e-2
    )


@pytest.mark.gpu
def test_a_huge_gradient_is_aligned_in_pieces(make, monkeypatch):
    monkeypatch.setattr(alignment, "_PIECE_BYTES", 48 << 20)
    x, w = (make(*shape, dtype=torch.bfloat16).requires_grad_() for shape in ((4096, 256), (16385, 256)))
    fast, gradient = compiled(F.linear, options={"force_disable_caches": True}), make(4096, 16385, dtype=x.dtype)
    for _ in range(2):
        result = fast(x, w)
        torch.cuda.reset_peak_memory_stats()
        found = torch.autograd.grad(result, (x, w), gradient)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < gradient.nbytes * 0.7
    for actual, exact in zip(found, (gradient.float() @ w.float(), gradient.float().t() @ x.float()), strict=True):
        assert (actual - exact).norm() < 1.2 * (exact.bfloat16() - exact).norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_softmax(make, dtype):
    x = make(7, 5003, dtype=dtype) * 9
    x[1], x[2, :4100], x[3, 77], x[4, 4000], x[5] = -math.inf, -math.inf, math.inf, math.nan, 3.0
    options = {"split_reductions": False, "triton.persistent_reductions": False}
    tolerance = 1e-6 if dtype == torch.float32 else None
    verify(lambda x: (x.log_softmax(1), x.logsumexp(1)), x, uses="", tolerance=tolerance, options=options)


def test_attention_reads_past_copies_and_scaling(make):
    def function(q, k, v):
        q, k, v = (each.view(2, 9, 4, 16).transpose(1, 2).contiguous() for each in (q * 0.3, k, v))
        return F.scaled_dot_product_attention(q, k * 0.5, v, scale=1.0).transpose(1, 2).reshape(2, 9, 64)

    assert launches(verify(function, *(make(2, 9, 64) for _ in range(3)), uses="attention attention_operands")) == 1


def test_attention_reads_a_copy_before_its_source_is_written(make):
    def function(q, cache):
        old = cache.clone()
        cache.index_copy_(2, torch.arange(9, device=q.device).flip(0), q)
        return F.scaled_dot_product_attention(q, cache, old)

    q, cache = make(1, 2, 9, 16), make(1, 2, 9, 16)
    assert_close(compiled(function)(q, cache.clone()), function(q, cache))


def test_a_scaling_that_is_shared_stays(make):
    def function(x, y):
        x, y = x * 0.3, y * 0.5
        return F.scaled_dot_product_attention(x, x, x), F.scaled_dot_product_attention(y.mT.mT, x, y)

    verify(function, make(1, 2, 9, 16), make(1, 2, 9, 16), uses="attention")


@pytest.mark.parametrize(
    ("rows", "half", "dtype"), [(1, 35, torch.bfloat16), (5, 24, torch.float32), (67, 41, torch.float16)]
)
def test_a_gate_between_the_halves_of_one_product(make, rows, half, dtype):
    def function(x, w, b):
        first, second = F.linear(x, w, b).chunk(2, -1)
        return first * F.silu(second / 4)

    args = [make(*shape, dtype=dtype) for shape in ((1, rows, 40), (2 * half, 40), (2 * half,))]
    assert launches(verify(function, *args, uses="gated_matmul")) == 1


def test_other_cuts_of_a_product_are_no_gate(make):
    def function(x, w):
        cuts = F.linear(x, w).chunk(2, 0), F.linear(x + 1, w).view(4, 2, 12).chunk(2, -1)
        first, second = F.linear(x + 2, w).chunk(2, -1)
        return *(a * b for a, b in cuts), first * second, second + 1

    assert "builtin_gated_matmul" not in verify(function, make(4, 16), make(24, 16), uses="matmul").winners()


def test_built_ins_are_ordered_and_switched_like_any_override(make):
    x = make(4, 16)

    def winners(**options):
        return set(inductor_ext.explain(lambda: x @ x.t(), options=options)().winners())

    assert winners() == {"builtin_matmul"}
    assert (
        winners(override_order="inductor")
        == winners(disabled_overrides="builtin")
        == winners(disabled_overrides="triton")
        == {"inductor"}
    )
    inductor_ext.override("mm", name="mine")(lambda a, b: a @ b)
    assert (winners(), winners(override_order="builtin")) == ({"mine"}, {"builtin_matmul"})
    inductor_ext.set_aot_enabled(False)
    try:
        assert winners(override_order="builtin") == {"mine"}
    finally:
        inductor_ext.set_aot_enabled(True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(make, accelerator, dtype, reduction):
    x, target = make(5, 1031, dtype=dtype) * 3, torch.tensor([0, 7, 1030, 7, 500], device=accelerator)
    x[0, 9] = -math.inf
    x[2] += 1000

    def step(loss, x, target):
        x = x.clone().requires_grad_()
        result = loss(x, target, reduction=reduction, ignore_index=7)
        return result, *torch.autograd.grad(result.square().sum(), x)

    fast = compiled(lambda *args, **kwargs: F.cross_entropy(*args, **kwargs))
    found = step(fast, x, target)
    for actual, expected in zip(found, step(F.cross_entropy, x.cpu().double(), target.cpu()), strict=True):
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=2 * TOLERANCE[dtype], atol=1e-5)
    report = inductor_ext.explain(lambda x: F.cross_entropy(x, target))(x.requires_grad_())
    assert "builtin_cross_entropy" in report.winners()
