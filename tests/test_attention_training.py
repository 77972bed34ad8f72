"""The built-in attention's gradients and dropout, against PyTorch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import inductor_ext

from .helpers import assert_close, compiled
from .test_kernels import DTYPES, TOLERANCE

NAME = "builtin_attention_training"


@pytest.fixture
def make(accelerator):
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(accelerator, dtype).requires_grad_()


def with_gradients(function, args):
    result = function(*args)
    weights = torch.arange(result.numel()).cos().bfloat16().view(result.shape).to(result)
    return result, *torch.autograd.grad(result, [each for each in args if each.requires_grad], weights)


def compare(fast, reference, *args):
    wide = [each.detach().cpu().double() if each.is_floating_point() else each.cpu() for each in args]
    wide = [each.requires_grad_(given.requires_grad) for each, given in zip(wide, args, strict=True)]
    for actual, expected in zip(with_gradients(fast, args), with_gradients(reference, wide), strict=True):
        bound, scale = TOLERANCE[actual.dtype], expected.nan_to_num(0, 0, 0).abs().max().item()
        assert_close(actual.cpu().double(), expected, rtol=bound, atol=bound * scale)


def verify(function, *args):
    assert NAME in inductor_ext.explain(function)(*args).winners()
    compare(compiled(function), function, *args)


@pytest.mark.parametrize(
    ("dtype", "kind"), [*zip(DTYPES * 2, ["boolean", "added", "none", "added", "causal", "boolean"], strict=True)]
)
def test_gradients(make, dtype, kind):
    q, k, v = make(2, 19, 4, 24, dtype=dtype), make(2, 2, 70, 24, dtype=dtype), make(2, 2, 8, 70, dtype=dtype)
    masks = {"boolean": [make(2, 1, 19, 70) > 0], "added": [make(19, 70, dtype=dtype).detach()]}.get(kind, [])
    for mask in masks:
        mask[..., 3, :] = mask[..., 5, :66] = False if kind == "boolean" else -math.inf

    def function(q, k, v, *mask):
        return F.scaled_dot_product_attention(
            q.transpose(1, 2), k, v.mT, *mask, is_causal=kind == "causal", scale=0.3, enable_gqa=True
        )

    verify(function, q, k, v, *masks)


@pytest.mark.parametrize("trained", range(3))
def test_one_gradient(make, trained):
    operands = [make(1, 2, 5, 16).requires_grad_(index == trained) for index in range(3)]
    verify(lambda *operands: F.scaled_dot_product_attention(*operands), *operands)


def test_one_projection_and_a_head_that_is_not_finite(make):
    x = make(2, 33, 3, 2, 16)
    x.data[1, 4, 0, 1, 0] = math.nan
    verify(lambda x: F.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2) * 2, x)


def test_any_batch_and_length(make):
    def function(x):
        return F.scaled_dot_product_attention(x, x * 2, x, is_causal=True)

    fast = compiled(function)
    for index, (batch, length) in enumerate([(2, 9), (3, 70), (5, 3)]):
        x = make(batch, 2, length, 16, dtype=torch.float16)
        torch._dynamo.mark_dynamic(x, [0, 2], min=2, max=512)
        if not index:
            assert NAME in inductor_ext.explain(function)(x).winners()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            compare(fast, function, x)


@pytest.mark.parametrize("recomputed", [False, True])
def test_both_passes_drop_the_same_fair_share(make, recomputed):
    """With the identity for values, the result is the shares themselves."""
    q, k = make(2, 2, 40, 16), make(2, 1, 48, 16)
    v = torch.eye(48, device=q.device).repeat(2, 1, 1, 1).requires_grad_()

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, enable_gqa=True)

    function = (lambda *args: checkpoint(attend, *args, use_reentrant=False)) if recomputed else attend
    if recomputed and not q.is_cuda:
        pytest.skip("it restores the state of a real generator")
    assert NAME in inductor_ext.explain(function)(q, k, v).winners()
    fast = compiled(function)

    def seeded(*args):
        torch.manual_seed(3)
        return fast(*args)

    kept, again = (each.cpu() != 0 for each in (seeded(q, k, v), fast(q, k, v)))
    compare(seeded, lambda q, k, v: ((q @ k.mT / 4).softmax(3) * kept / 0.75) @ v, q, k, v)
    assert kept.double().mean() == pytest.approx(0.75, abs=0.02)
    for other in (again, *(kept.roll(1, axis) for axis in range(4)), kept.roll(4, 3), kept.roll(32, 3)):
        assert (kept == other).double().mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.03)


def test_what_is_left_to_the_libraries(make):
    x = make(1, 1, 4, 16)

    def winners(function):
        return inductor_ext.explain(function)(x).winners()

    assert NAME not in winners(lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :4]))
    with sdpa_kernel(SDPBackend.MATH):
        assert NAME not in winners(lambda x: F.scaled_dot_product_attention(x, x, x))
