"""Seeded chains of views, paddings, reductions and products, at odd sizes and from odd layouts."""

import random

import pytest
import torch
import torch.nn.functional as F

from .helpers import assert_close, compiled


def steps(chance, names, shape):
    """What can be done with the last value. Some do not fit its shape."""
    a, rank = names[-1], len(shape)
    d, e, order = chance.randrange(rank), chance.randrange(rank), chance.sample(range(rank), rank)
    size, both = shape[d], sorted({d, e})
    edges = [chance.randint(-1, 3) for _ in range(2 * chance.randint(1, min(rank, 3)))]
    return [
        *(f"{a}.permute({order})", f"{a}.permute({order}).contiguous()", f"{a}.flatten({both[0]}, {both[-1]})"),
        *(f"{a}.unflatten({d}, ({chance.choice([2, 3, 5, 7])}, -1))", f"{a}.flip({d})", f"{a}.roll(2, {d})"),
        *(f"{a}.narrow({d}, 1, {size - 2})", f"{a}.transpose({d}, -1)[..., ::2]", f"{a}.select({d}, -1)"),
        *(f"{a}.unsqueeze({d}).expand({[*shape[:d], 3, *shape[d:]]})", f"{a}.repeat_interleave(2, {d})"),
        *(f"{a}.unfold({d}, 2, 1)", f"{a}.diagonal(0, {d}, {e})", f"{a}.tril()", f"F.pixel_shuffle({a}, 2)"),
        *(f"F.pad({a}, {edges}, value=1.5)", f"F.pad({a}, (2, 1), mode='{chance.choice(['reflect', 'circular'])}')"),
        *(f"torch.cat([{a}, {a}.sin()], {d})", f"torch.cat([{a}.mean({d}, keepdim=True), {a}], {d})"),
        *(f"torch.stack([{a}, {a} * 2], {d})", f"torch.cat({a}.chunk(2, {d})[::-1], {d})"),
        *(f"{a}.mean({d})", f"{a}.mean({both})", f"{a} - {a}.mean({both}, keepdim=True)", f"{a}.logsumexp({d})"),
        *(f"{a}.var({d}, correction=0)", f"{a}.softmax({d})", f"{a}.log_softmax({d})", f"{a}.cumsum({d}) / {size}"),
        *(f"F.layer_norm({a}, ({shape[-1]},), eps=0.1)", f"F.group_norm({a}, 1, eps=0.1)", f"{a}.tanh()"),
        *(f"{a} * {chance.choice(names)}.cos()", f"{a} + {a}.transpose({d}, {e})", f"{a} @ {a}.mT / {shape[-1]}"),
        f"{a} @ w[:{shape[-1]}, :{chance.choice([5, 16, 33])}] / 8",
        f"F.conv2d({a}, w.flatten()[:{54 * shape[min(1, rank - 1)]}].view(6, -1, 3, 3) / 8, padding=1)",
        *(f"F.avg_pool2d({a}, 2, ceil_mode=True)", f"F.adaptive_avg_pool2d({a}, 3)", f"F.interpolate({a}, None, 2.0)"),
        *(f"{a}.index_select({d}, i % {size})", f"{a}.index_add({d}, i[:{size}] % {size}, {a})"),
        f"{a}.slice_scatter({a}.narrow({d}, 0, 1) * 2, {d}, 1, 2)",
    ]


def program(seed, device):
    chance = random.Random(seed)
    shape = [chance.choice([2, 3, 6, 8, 17, 20, 35, 66]) for _ in range(chance.randint(2, 4))]
    while torch.Size(shape).numel() > 30_000:
        shape[chance.randrange(len(shape))] = chance.choice([1, 4])
    x = torch.randn(shape, device=device).permute(chance.sample(range(len(shape)), len(shape)))
    args = x.requires_grad_(seed % 3 == 0), torch.randn(200, 200, device=device), torch.randint(99, (19,)).to(device)
    known, names, lines = {"torch": torch, "F": F, **dict(zip("xwi", args, strict=True))}, ["x"], []
    while len(lines) < 7:
        text = chance.choice(steps(chance, names, list(known[names[-1]].shape)))
        try:
            value = eval(text, known)
        except (RuntimeError, IndexError, ValueError):
            continue
        if 1 < value.numel() < 60_000 and 0 < value.dim() < 6:
            names.append(f"t{len(lines)}")
            known[names[-1]] = value
            lines.append(f"{names[-1]} = {text}")
    source = "\n    ".join(["def function(x, w, i):", *lines, f"return t6.sin(), {chance.choice(names)} * 2"])
    print(x.shape, x.stride(), source)
    exec(source, known)
    return known["function"], args


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 100))])
def test_a_random_program(place, seed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    function, args = program(seed, place)
    results = [list(each(*args)) for each in (compiled(function, dynamic=seed % 7 == 0), function)]
    for each in results if args[0].requires_grad else ():
        each += torch.autograd.grad(sum(x.sum() for x in each), args[0])
    assert_close(*results, rtol=5e-3, atol=5e-3)
