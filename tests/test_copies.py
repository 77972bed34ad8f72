"""A copy matters when its source, or the copy itself, is written to afterwards."""

import random

import pytest
import torch
import torch.nn.functional as F

from .helpers import check, check_gradients, check_memory, counting


@torch.library.custom_op("copies::reverse", mutates_args=("target",))
def reverse(source: torch.Tensor, target: torch.Tensor) -> None:
    for row in range(len(source)):
        target[-1 - row] = source[row]


def program(*lines):
    """A function of three matrices, an order for their rows, and an order for each column."""
    names = {"torch": torch, "F": F, "reverse": reverse}
    exec("\n    ".join(["def function(x, y, z, i, j):", *lines]), names)
    return names["function"]


def operands(device):
    matrices = [torch.randint(-5, 6, (8, 8)).float() for _ in range(3)]
    return [each.to(device) for each in (*matrices, torch.randperm(8), torch.rand(8, 8).argsort(0))]


PROGRAMS = {
    "shift": "x[1:] = x[:-1].clone(); y[i] = y.clone(); return x + y",
    "swap": "t = x.clone(); x.copy_(y); y.copy_(t); return x + 1",
    "copy, then change": "y.copy_(x); x.add_(1); z.copy_(z.t().clone()); return x",
    "scatter, then overwrite": "t = x.slice_scatter(y[:2], 0, 1, 3); x.zero_(); return t",
    "scatter, then keep": "t = x.slice_scatter(y[:2], 0, 1, 3); x.copy_(t); z[i[:2]] = 5.0; return t, z.clone()",
    "scatter into what is copied to itself": "t = x.diagonal_scatter(y[0]); x.copy_(x.clone()); return t + 1",
    "scatter into an expanded row": "t = (x[0] * 2).expand(8, 8); return t.slice_scatter(y[:2], 0, 0, 2)",
    "put into an expanded row": "return (x[0] * 2).expand(8, 8).index_put((i[:2],), y[:2], accumulate=True)",
    "put, then mirror": "x[i] = x * 2; x.add_(x.flip(0)); return x",
    "put, then roll": "x.index_add_(0, i, y); x[1:] = x.roll(1, 1)[:-1]; return x",
    "indices from the tensor": "i[i.flip(0) // 2] = 0; return i + 1",
    "mirrored foreach": "torch._foreach_add_([x], [x.flip(0)]); return x",
    "crossed foreach": "torch._foreach_add_([x, y], [y.clone(), x.clone()]); return x",
    "swapping foreach": "torch._foreach_copy_([x, y], [y.clone(), x.clone()]); return x",
    "an op on a copy": "reverse(x.clone(), x); t = y @ y; reverse(t.clone(), t); return t * 2",
    "neutral arithmetic": "t = x.sin(); return x / 1.0, (y + 0).view(-1), z * torch.ones_like(z), t, t * 1",
    "two copies": "t = x @ x; return t.clone()[0], t.clone()[1:]",
    "split and joined": "t = torch.cat(x.split([3, 5])); t[i[:1]] = 1.0; return t + 1, torch.cat([y, z]).split([8, 8])",
    "idle dropout": "t = F.dropout(x, 0.5, False); t += t; return t + x",
    "a reader that must stay first": (
        "z.index_fill_(1, i[:2], 4.0); y[:, 2] = z.t().contiguous()[3]; t = x.select_scatter(z[1], 1, 2); "
        "z[2:4] += y.t().clone()[:2]; t[:, 2] = z.slice_scatter(t[:2], 0, 1, 3)[3]; return t, z"
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(place, name):
    check_memory(program(PROGRAMS[name]), *operands(place))


def test_a_cache_is_updated_without_a_copy(accelerator):
    def function(cache, at, row):
        cache[:, at] = row * 2
        return cache[0]

    args = [each.to(accelerator) for each in (torch.zeros(4, 64, 8), torch.tensor([3]), torch.randn(8))]
    fast = check(function, *args, options={"cuda_graphs": False})
    with counting() as counts:
        fast(*args)
    assert counts["plain_launches"] == 1


@pytest.mark.parametrize("use", [torch.mul, torch.mm, lambda x, state: x[:4] * state[:, ::2].t()])
def test_the_gradient_gets_a_buffer_as_it_was(use):
    def function(x, state):
        result = use(x, state.clone())
        state.add_(x.detach())
        return result.sin()

    check_gradients(function, torch.randn(8, 8, requires_grad=True), torch.randn(8, 8))


def test_the_gradient_of_an_input_that_is_changed_in_place():
    def function(x):
        x = x * 2
        torch._dynamo.graph_break()
        return x.sin_() * 2

    check_gradients(function, torch.randn(8, requires_grad=True))


def test_the_gradient_of_a_sum_of_scatters():
    def function(x, y, z, row):
        return (
            x.slice_scatter(row[None], 0, 0, 1).sum()
            + y.diagonal_scatter(row).sum()
            + z.select_scatter(row, 0, 1).sum()
        )

    check_gradients(function, *(torch.randn(shape, requires_grad=True) for shape in [(8, 8)] * 3 + [(8,)]))


READS = [
    *("{a}.clone()", "{a} * 1", "{a} + {b}", "{a} * torch.ones_like({a})", "{a}.double().float()", "{a}.cumsum(0)"),
    *("{a}.flip(0)", "{a}.t().clone()", "{a}.t().contiguous()", "{a}.roll(1, 1)", "{a}[i]", "{a} + {b}.sum(0)"),
    *("torch.cat({a}.split([3, 5]))", "torch.cat([{a}[1:], {b}[:1]])", "F.pad({a}[1:], (0, 0, 0, 1))"),
    *("{a}.slice_scatter({b}[:2], 0, 1, 3)", "{a}.select_scatter({b}[1], 1, 2)", "{a}.diagonal_scatter({b}[0])"),
    *("{a}.index_put((i[:3],), {b}[:3])", "{a}.index_add(0, i, {b})", "{a}.scatter(0, j, {b})", "({a} @ {b}) % 7"),
    *("{a}[0].expand(8, 8).index_put((i[:2],), {b}[:2])", "{a}.view(torch.int32).clone().view(torch.float32)"),
]
WRITES = [
    *("{a}.copy_({v})", "{a}.add_({v})", "{a}.zero_()", "{a}.mul_(2)", "{a}.masked_fill_({v} > 0, 3.0)"),
    *("{a}[1:] = {v}[:-1]", "{a}[:, 2] = {v}[3]", "{a}[2:4] += {v}[:2]", "{a}.diagonal().copy_({v}[1])"),
    *("{a}[i] = {v}", "{a}[i[:3]] = {v}[2:5]", "{a}.index_add_(0, i, {v})", "{a}.scatter_(0, j, {v})"),
    *("{a}[{v}[0].long() % 8] = 1.0", "{a}.t()[1].copy_({v}[0])", "torch._foreach_add_([{a}], [{v}])"),
    *("reverse({v}, {a})", "reverse({v}[:4], {a}[2:6])"),
]
RESULTS = ["{}", "{}", "{}.clone()", "{} + 1", "{}[1]", "{} * 1"]


def random_lines(seed):
    chance, names, lines = random.Random(seed), ["x", "y", "z"], []
    for step in range(chance.randint(2, 7)):
        value = f"({chance.choice(READS).format(a=chance.choice(names), b=chance.choice(names))})"
        if chance.random() < 0.45:
            lines.append(f"t{step} = {value}")
            names += [f"t{step}"] * 2
        else:
            lines.append(chance.choice(WRITES).format(a=chance.choice(names), v=value))
    results = (chance.choice(RESULTS).format(name) for name in chance.sample(names, chance.randint(1, 3)))
    return [*lines, f"return x.sum(), {', '.join(results)}"]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 200))])
def test_a_random_program(place, seed):
    check_memory(program(*random_lines(seed)), *operands(place), dynamic=seed % 4 == 0)
