"""Where a rounding decides the result."""

import itertools
import math
import random

import pytest
import torch

from .helpers import assert_close, check, compiled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_division_with_rounding(place, dtype):
    values = 0.0, -0.0, 0.1, 1.0, -1.0, 3.0, -7.5, 21.0, 7.0, 55.0, 11.0, math.inf, -math.inf, math.nan
    a, b = torch.tensor(list(itertools.product(values, repeat=2))).to(place, dtype).t().contiguous()

    def function(a, b):
        return a // b, torch.div(a, b, rounding_mode="trunc"), a // 2, 3 // b, a[:9].nan_to_num().int() // b[:, None]

    found = compiled(function)(a, b)
    assert {each.dtype for each in found} == {dtype}
    assert_close(found[0], (a.float() // b.float()).to(dtype), rtol=0, atol=0)
    if dtype == torch.float32:
        assert_close(found, function(a, b), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_remainder_of_floats(place, dtype):
    values = 0.0, 0.1, -1.0, 3.3, -7.5, 1e9, -12345678.0, math.inf, -math.inf, math.nan
    a, b = torch.tensor(list(itertools.product(values, repeat=2))).to(place, dtype).t().contiguous()
    check(lambda a, b: (a % b, a % 3.3, a % -math.inf, 1e9 % b, torch.arange(100, device=place) % b), a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scalar_takes_the_type_of_a_half_precision_tensor(place, dtype):
    def function(x, scalar):
        orders = [x == 0.1, x > 0.1, x >= 0.1, x <= 3.3, x < 257, x.clamp(min=0.1) != 0.1, x > scalar, scalar >= x]
        return torch.stack(orders), x.fmod(3.3)

    x = torch.tensor([0.1, 3.3, -0.1, 256, 258, 330, 1000, 6.6] * 5).to(place, dtype)
    check(function, x, torch.tensor(0.1))


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0].float()


@pytest.mark.parametrize("function", [lambda x: torch.linalg.matrix_norm(x, 1), lambda x: (x * 1.3).amax(-1)])
def test_the_gradient_of_a_half_precision_maximum(place, function):
    x = torch.randn(6, 2, 2).to(place, torch.bfloat16)
    assert_close(gradient(compiled(function), x), gradient(function, x), rtol=1e-2)


@pytest.mark.parametrize("depth", [1, 4])
def test_a_softmax_of_large_half_precision_scores(place, depth):
    def function(x):
        return ((x @ x.flip(1).transpose(1, 2)).softmax(-1) @ x).sin()

    x = (torch.randn(16, 4, depth) * 5 / depth**0.25).to(place, torch.bfloat16)
    exact = gradient(function, x.float())
    ours, eager = ((gradient(each, x) - exact).norm() for each in (compiled(function), function))
    assert ours <= 2 * eager


def test_division_with_rounding_by_a_size(place):
    def function(x):
        return x // len(x), torch.div(x, x.sum().abs() + 1, rounding_mode="trunc")

    fast = compiled(function, dynamic=True)
    for size in (5, 7):
        x = torch.arange(size, device=place) * 35.0
        assert_close(fast(x), function(x), rtol=0, atol=0)


def test_a_cast_that_is_widened_again_rounds(place):
    def function(x):
        counted = torch.arange(4090, 4098, device=x.device).half().float()
        return x - x.bfloat16(), x - x.half().float(), (x * 1e6).half().float(), counted + x.sign()

    x = torch.randn(8, 8, device=place)
    assert_close(compiled(function)(x), function(x), rtol=0, atol=0)


def test_bytes_wrap_round(place):
    def function(x):
        negated = -x.abs()
        return torch.cat([negated, negated]).sum(), x.any() * 200 + 100

    check(function, torch.randint(100, 250, (40,), dtype=torch.uint8, device=place))


def test_padding_divides_nothing_by_zero():
    def function(x, y):
        return torch.nn.functional.pad(x // y, (1, 1)), torch.cat([x % y, x], 1)

    check(function, *torch.randint(1, 9, (2, 8, 8)).unbind())


def test_a_product_of_bytes_is_bytes():
    check(lambda a: a[:, :1] @ a, torch.randint(-99, 99, (1, 2, 2), dtype=torch.int8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_arithmetic_on_positions(place, dynamic):
    def function(x):
        i = torch.arange(len(x), device=x.device)
        return i * i + x, i * 2654435761 % 1000003, i.byte() + x, i.bool() + x, (i.char() * 3).float()

    x = torch.zeros(50_000, dtype=torch.int64, device=place)
    assert_close(compiled(function, dynamic=dynamic)(x), function(x), rtol=0, atol=0)


def test_a_reversed_index_stays_in_its_tensor(place):
    check(lambda x: (x.t() + 1).flatten().repeat_interleave(2).flip(0), torch.randn(2, 2, device=place), dynamic=True)


def test_inverse_hyperbolic_functions_of_large_numbers():
    x = torch.tensor([1e30, -1e30, 3e38, 2.0, math.inf, -math.inf, math.nan, 0.0]).repeat(4)
    check(lambda x: (x.asinh(), x.acosh()), x)


FLOAT_USES = {
    "a parameter": lambda x, s: torch.nn.functional.rms_norm(x * s, (8,), eps=s + 1e-3),
    "a bound": lambda x, s: x.clamp(-s, s) * x,
    "scaled": lambda x, s: x.add(s, alpha=2).sub(s, alpha=5) * x,
}


@pytest.mark.parametrize("name", FLOAT_USES)
def test_a_float_that_changes(name):
    function, x = FLOAT_USES[name], torch.randn(8, 8)
    fast = compiled(function)
    for s in (0.1, 0.3, 0.7, 1.5):
        assert_close(*(gradient(lambda x, each=each, s=s: each(x, s), x) for each in (fast, function)))


INTEGER_STEPS = (
    "({a} + {n})", "({n} - {a})", "({a} * {n})", "({a} // {n})", "({a} % {n})", "{a}.fmod({n})", "(-{a})", "{a}.abs()",
    "{a}.div({n}, rounding_mode='trunc')", "{a}.clamp(min={n})", "{a}.clamp(max={n})", "({a} + {b})", "({a} - {b})",
    "torch.minimum({a}, {b})", "torch.where({a} > {n}, {b}, {n})", "({a} // ({b}.abs() + 1))", "({a} % ({b} * 2 + 1))",
    "{a}.int()", "{a}.char().long()", "({a}.byte() + 64).long()", "({a} < {b}).long()", "({a} / {n}).floor().long()",
    "({a} >> 2)", "({a} << 1)", "({a} & {n})", "({a} & {b})", "({a} | {b})", "({a} ^ {n})", "(~{a})", "({a} * {b})",
    "{a}.flip(0)", "{a}.roll({n}, 0)", "{a}.sign()",
)  # fmt: skip


def positions(draw, depth):
    if not depth:
        return draw.choice(["i", "j", "k", "(i - 20)", "(j - 64)", "(j - i)", "(j - len(table) // 2)"])
    a, b = positions(draw, depth - 1), positions(draw, draw.randrange(depth))
    return draw.choice(INTEGER_STEPS).format(a=a, b=b, n=draw.choice([2, 3, 4, 8, 32, -2, -3, -8, -64]))


def on_a_grid(texts):
    """`i` and `j` are each element's row and column."""
    grid = "torch.meshgrid(*(torch.arange(n, device=k.device) for n in k.shape), indexing='ij')"
    return eval(f"lambda table, k: (lambda i, j: [{', '.join(texts)}])(*{grid})")


def check_positions(texts, place, dynamic=False):
    arguments = torch.randn(256).to(place), torch.randint(-99, 99, (32, 128)).to(place)
    fits = [bool(each.abs().max() < 256) for each in on_a_grid(texts)(*arguments)]
    texts = [*texts, *(f"table[{text}]" for text in itertools.compress(texts, fits))]
    function = on_a_grid(texts)
    results = zip(texts, compiled(function, dynamic=dynamic)(*arguments), function(*arguments), strict=True)
    assert [text for text, found, expected in results if not torch.equal(found, expected)] == []


def test_signs_in_arithmetic_on_positions(place):
    runs = "(j - 20) // 8", "(j - 64) % 8", "(j - 64).fmod(8)", "(j - 64).div(-8, rounding_mode='trunc')"
    ranges = "(~i & (j - 64)) + 2", "(j * 3).char().long()", "(j.char() + 64).long()"
    check_positions([*runs, *ranges, "j // 3 // -2", "j % (i * 2 + 1)"], place)


@pytest.mark.gpu
def test_division_of_a_long_range_that_starts_below_zero():
    """It takes several elements to a thread."""

    def function(x):
        run = torch.arange(len(x), device=x.device) - len(x) // 2 - 4
        return run // 8 + x, run.div(8, rounding_mode="trunc") + x, run % 8 + x

    check(function, torch.zeros(1 << 20, dtype=torch.int64, device="cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_arithmetic_on_positions(place, seed):
    draw = random.Random(seed)
    check_positions([positions(draw, draw.randint(1, 4)) for _ in range(12)], place, dynamic=seed % 3 == 2)
