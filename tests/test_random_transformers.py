"""Seeded transformer layers, spelled in many ways, so that the built-in rewrites meet each other."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from .helpers import assert_close, compiled

HEADS, HEAD, PAST = 4, 16, 5
WIDTH = HEADS * HEAD

NORMS = [
    lambda x, b: x,
    lambda x, b: F.layer_norm(x, (WIDTH,), b[0] + 1, b[1]),
    lambda x, b: F.rms_norm(x, (WIDTH,), b[0], 1e-5),
    lambda x, b: b[0] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
]
PROJECTIONS = [
    lambda x, w, b: [F.linear(x, w[index], b[index]) for index in range(3)],
    lambda x, w, b: [x @ w[index] for index in range(3)],
    lambda x, w, b: F.linear(x, w[:3].flatten(0, 1), b[:3].flatten()).chunk(3, -1),
]
OPERANDS = [
    lambda x: x,
    lambda x: x.contiguous(),
    lambda x: x * 0.6,
    lambda x: (x * 1.5).contiguous(),
    lambda x: x * -0.7,
    lambda x: x / 2,
    lambda x: x * 0.8 + torch.cat([-x[..., 8:], x[..., :8]], -1) * 0.6,
]
REPEATS = [
    lambda x: x,
    lambda x: x[:, :2].repeat_interleave(2, 1),
    lambda x: x[:, :2, None].expand(-1, -1, 2, -1, -1).reshape(x.shape),
    lambda x: x[:, :1].expand(x.shape),
]
CHANGES = [
    lambda scores, bias, seen: scores / 4,
    lambda scores, bias, seen: -0.3 * scores,
    lambda scores, bias, seen: scores + bias,
    lambda scores, bias, seen: bias[:1, :1] + scores,
    lambda scores, bias, seen: scores.add_(bias[0, :, :1]),
    lambda scores, bias, seen: scores - bias,
    lambda scores, bias, seen: scores.tanh() * 3,
    lambda scores, bias, seen: scores.masked_fill(~seen, -2.5),
    lambda scores, bias, seen: torch.where(seen, scores, -1e4),
    lambda scores, bias, seen: torch.where(seen[0], 0.5, scores),
]
MASKS = [
    lambda bias, seen: {},
    lambda bias, seen: {"is_causal": True},
    lambda bias, seen: {"attn_mask": bias, "scale": 0.4},
    lambda bias, seen: {"attn_mask": seen, "scale": 0.1},
    lambda bias, seen: {"attn_mask": torch.ones(seen.shape[2:], dtype=torch.bool, device=seen.device).tril()},
]
HIDDEN = [
    lambda x, w, b: [F.linear(x, w[4], b[4]), F.linear(x, w[5], b[5])],
    lambda x, w, b: F.linear(x, w[4:6].flatten(0, 1)).chunk(2, -1),
    lambda x, w, b: F.linear(x, w[4:6].flatten(0, 1), b[4:6].flatten()).split(WIDTH, -1)[::-1],
    lambda x, w, b: torch.addmm(b[4, :1], x.flatten(0, 1), w[4:6].flatten(0, 1).t()).chunk(2, 1),
    lambda x, w, b: (x @ w[4:6].view(WIDTH, -1)).split([WIDTH, WIDTH], 2),
]
GATES = [
    lambda gate, up: F.silu(gate) * up,
    lambda gate, up: up * F.gelu(gate, approximate="tanh"),
    lambda gate, up: gate.relu().square() - up,
    lambda gate, up: gate.sigmoid() * up + gate,
    lambda gate, up: F.gelu(gate),
]


def transformer(chance):
    norm, project, repeat, mask, hidden, gate = map(chance.choice, (NORMS, PROJECTIONS, REPEATS, MASKS, HIDDEN, GATES))
    treatments, changes = chance.choices(OPERANDS, k=3), chance.choices(CHANGES, k=chance.randrange(4))
    is_spelled, layers = chance.random() < 0.6, chance.choice([1, 1, 3])

    def attend(q, k, v, bias, seen):
        if not is_spelled:
            return F.scaled_dot_product_attention(q, k, v, **mask(bias, seen))
        scores = q @ k.transpose(2, 3)
        for change in changes:
            scores = change(scores, bias, seen)
        return scores.softmax(-1) @ v

    def function(x, weights, biases, past, bias, seen):
        for w, b in zip(weights[:layers], biases[:layers], strict=True):
            q, k, v = (each.unflatten(2, (HEADS, HEAD)).transpose(1, 2) for each in project(norm(x, b), w, b))
            if past is not None:
                k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
            q, k, v = (treat(each) for treat, each in zip(treatments, (q, k, v), strict=True))
            x = x + F.linear(attend(q, repeat(k), repeat(v), bias, seen).transpose(1, 2).flatten(2), w[3], b[3])
            x = (x + F.linear(gate(*hidden(norm(x, b), w, b)), w[6]).view(x.shape)) / 2
        return x

    return function


def inputs(batch, queries, has_past):
    keys = queries + PAST * has_past
    return (
        torch.randn(batch, queries, WIDTH),
        [torch.randn(7, WIDTH, WIDTH) / math.sqrt(2 * WIDTH) for _ in range(3)],
        [torch.randn(7, WIDTH) / 2 for _ in range(3)],
        torch.randn(2, batch, HEADS, PAST, HEAD) if has_past else None,
        torch.randn(batch, HEADS, queries, keys),
        (torch.rand(batch, 1, queries, keys) > 0.3) | (torch.arange(keys) == 0),
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 60))])
def test_transformer(accelerator, seed):
    chance = random.Random(seed)
    function, given = transformer(chance), inputs(*chance.choice([(1, 1, 1), (3, 1, 1), (2, 7, 0), (1, 19, 1)]))
    expected = function(*tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, given))
    fast, given = compiled(function, fullgraph=True), tree_map_only(torch.Tensor, lambda x: x.to(accelerator), given)
    for _ in range(2):
        assert_close(fast(*given).cpu().double(), expected)
