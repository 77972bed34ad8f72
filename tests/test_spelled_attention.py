"""Attention that a model writes out, against the same code in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import inductor_ext

from .helpers import assert_close, compiled
from .test_kernels import DTYPES, launches, make, verify  # noqa: F401

NAME = "builtin_spelled_attention"


def masked(q, k, v, bias, hidden):
    scores = (q @ k.transpose(-2, -1)) / math.sqrt(q.shape[-1]) + bias
    return F.dropout(scores.masked_fill(hidden, -math.inf).softmax(-1), 0.1, False) @ v


def in_place(q, k, v, bias, hidden):
    scores = torch.matmul(q, k.mT)
    scores *= 0.3
    scores.masked_fill_(hidden, -1e4)
    scores += bias[0]
    return F.softmax(scores.float(), dim=3).type_as(scores).matmul(v).view(2, -1)


def capped_and_grouped(q, k, v, bias, hidden):
    k, v = (each[:, :1, None].expand(-1, -1, 3, -1, -1).reshape(each.shape) for each in (k, v))
    scores = torch.where(~hidden, 5 * torch.tanh(q @ k.transpose(2, 3) / 20), torch.full([], -1e4, device=q.device))
    return (scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).reshape(2, q.shape[2], -1)


def three_axes(q, k, v, bias, hidden):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    scores = bias.flatten(0, 1)[:, :1].baddbmm(batch1=q, batch2=k.transpose(1, 2), beta=0.5, alpha=0.25)
    scores = (scores.view(bias.shape) + hidden * -30).view(scores.shape)
    return torch.bmm(torch.softmax(scores, 2), v)


def by_einsum(q, k, v, bias, hidden):
    scores = torch.einsum("b i d, b j d -> b i j", q[0], k[0]) * 0.2
    return torch.einsum("hqk,hkc->hqc", (bias[1] + scores).softmax(dim=-1), v[0])


def widened(q, k, v, bias, hidden):
    scores = q.float() @ k.float().transpose(-1, -2)
    return (scores / 4 + bias).softmax(-1).to(v.dtype) @ v


@pytest.fixture
def operands(make):  # noqa: F811
    def made(queries=9, keys=21, dtype=torch.float32):
        shapes = (queries, 24), (keys, 24), (keys, 20), (queries, keys)
        return [*(make(2, 3, *each, dtype=dtype) for each in shapes), make(2, 1, queries, keys) > 0.5]

    return made


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        *((masked, dtype) for dtype in DTYPES),
        *zip((in_place, capped_and_grouped, three_axes, by_einsum, widened), DTYPES * 2, strict=False),
    ],
)
def test_a_spelling(operands, function, dtype):
    report = verify(function, *operands(dtype=dtype), uses="spelled_attention")
    assert not {"aten.bmm.default", "aten.baddbmm.default"} & {each.op for each in report.decisions}
    assert launches(report) <= 3  # with those that compute a mask


def test_scaled_queries_leave_the_bias_unscaled(operands):
    def function(q, k, v, bias, hidden):
        return ((q * 0.3) @ k.mT + bias).softmax(-1) @ v

    verify(function, *operands(), uses="spelled_attention attention_operands")


@pytest.mark.parametrize(("queries", "keys"), [(5, 21), (1, 700)])
@pytest.mark.parametrize("function", [masked, in_place])
def test_masked_rows_and_non_finite_values_keep_their_meaning(operands, function, queries, keys):
    q, k, v, bias, hidden = operands(queries, keys)
    hidden[0, 0, 0], hidden[1, 0, :, 3], k[1, 0, 3], v[1, 1, 3, 0], bias[0, 2, -1, 7] = (
        1,
        1,
        math.nan,
        math.inf,
        math.inf,
    )
    verify(function, q, k, v, bias, hidden, uses="spelled_attention", tolerance=1e-3)


def test_under_autocast(operands):
    given, results = operands(), []
    with torch.autocast(given[0].device.type, torch.bfloat16):
        assert NAME in inductor_ext.explain(lambda: results.append(masked(*given)))().winners()
        assert_close(results[0], masked(*given), atol=0.05)


def test_dynamic_lengths(operands):
    fast = compiled(masked)
    for keys in (21, 30, 45):
        given = operands(1, keys)
        assert_close(fast(*given), masked(*given))


def written_meanwhile(q, k, v):
    scores = q @ k.mT
    k.add_(1)
    return scores.softmax(-1) @ v


def also_returned(q, k, v):
    shares = (q @ k.mT).softmax(-1)
    return shares @ v, shares


@pytest.mark.parametrize(
    "function",
    [
        written_meanwhile,
        also_returned,
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: ((q @ k.mT).softmax(-1) * 2) @ v,
        lambda q, k, v: v.mT @ (q @ k.mT).softmax(-1),
        lambda q, k, v: (1 / (q @ k.mT).add(v[0, 0, 0, 0] + 99)).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).view(3, 2, 9, 9).softmax(-1) @ v.view(3, 2, 9, 20),
        lambda q, k, v: torch.einsum("bhji,bhjd->bhid", (q @ k.mT).softmax(-1), v),
    ],
)
def test_something_else_is_left_alone(operands, function):
    given, results = operands(9, 9)[:3], []
    expected = function(*(each.clone() for each in given))
    assert NAME not in inductor_ext.explain(lambda *args: results.append(function(*args)))(*given).winners()
    assert_close(results[0], expected)


def test_gradients_and_a_users_override_come_first(operands):
    q, *rest = operands()
    assert NAME not in inductor_ext.explain(masked)(q.clone().requires_grad_(), *rest).winners()
    inductor_ext.override("bmm", name="mine")(lambda a, b: (a[..., None] * b[:, None]).sum(2))
    assert inductor_ext.explain(masked)(q, *rest).winners() == {"mine": 2}


@pytest.mark.gpu
def test_long_sequences(operands):
    given = operands(2500, 3000, torch.bfloat16)
    verify(masked, *(torch.cat([each] * 2) for each in given), uses="spelled_attention")
