"""What else users compile, each on this backend's own wrapper."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint

from .helpers import assert_close, check, compiled, counting, mlp


def gradients(function, *inputs, **kwargs):
    with counting() as counts:
        result = function(*inputs, **kwargs)
        found = torch.autograd.grad(result.float().square().sum(), inputs)
    return (result, found), counts["calls"]


def check_gradients(function, *inputs, tolerance=2e-4, **kwargs):
    (actual, calls), (expected, _) = (
        gradients(compiled(function, fullgraph=True, **kwargs), *inputs),
        gradients(function, *inputs),
    )
    assert calls == 2
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("selective", [False, True])
def test_activation_checkpointing(device, selective):
    policy = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    more = {"context_fn": policy} if selective else {}

    def function(x, w):
        return checkpoint.checkpoint(lambda x: (x @ w).sigmoid() @ w, x, use_reentrant=False, **more).cos()

    check_gradients(function, *leaves(device, (6, 8), (8, 8)))


def test_eagers_random_numbers_are_drawn_in_its_order(device):
    def function(x):
        late, early = torch.rand_like(x), torch.rand_like(x)
        return (early @ x @ x).mean() * late

    x, results = torch.rand(16, 16, device=device), []
    for each in (compiled(function, options={"fallback_random": True}), function):
        torch.manual_seed(0)
        results.append(each(x))
    assert_close(*results)


@pytest.mark.parametrize("eagerly", [False, True])
def test_checkpointed_dropout_is_drawn_once(device, eagerly):
    def function(x):
        return checkpoint.checkpoint(F.dropout, x.exp(), 0.5, use_reentrant=False)

    (x,) = leaves(device, (64,))
    fast = compiled(function, fullgraph=True, options={"fallback_random": eagerly})
    result, later = fast(x), fast(x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], result)
    assert not fast(x).equal(later) and not later.equal(result)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.AdamW, lr=0.01),
        functools.partial(torch.optim.Adam, lr=0.01, foreach=True),
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    ],
)
def test_compiled_optimizer(device, make):
    models = (model := mlp(device, 8, 2).requires_grad_()), copy.deepcopy(model)
    optimizers = [make(each.parameters()) for each in models]
    steps = compiled(optimizers[0].step), optimizers[1].step
    with counting() as counts:
        for x in torch.randn(5, 4, 8, device=device):
            for each, step in zip(models, steps, strict=True):
                each.zero_grad()
                each(x).square().sum().backward()
                step()
    assert counts["calls"] >= 4
    assert_close(*(each.state_dict() for each in models))


def test_a_wrapper_subclass(device):
    x, w = leaves(device, (4, 8), (8, 8))
    for _ in range(2):  # the second comes from the cache
        torch.compiler.reset()
        check_gradients(
            lambda x, w: (x @ w).tanh(),
            TwoTensor(x.detach(), x.detach() * 2).requires_grad_(),
            TwoTensor(w.detach(), w.detach() + 1).requires_grad_(),
        )


def test_a_jagged_tensor(device):
    fast = compiled(lambda x, w: F.linear(x, w).relu(), fullgraph=True)
    w = torch.randn(8, 8, device=device)
    for lengths in ((2, 5, 3), (4, 1, 6, 2)):
        x = torch.nested.nested_tensor([torch.randn(n, 8) for n in lengths], layout=torch.jagged, device=device)
        assert_close(fast(x, w).values(), F.linear(x, w).relu().values())


def test_flex_attention(device):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 128, 128, device=device)
    slopes = torch.rand(2, device=device)

    def function(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, q, k: score + slopes[h] * (k - q), mask)

    inputs = leaves(device, *[(1, 2, 128, 32)] * 3)
    if device == "cuda":
        check_gradients(function, *inputs, tolerance=2e-2)
    with torch.no_grad():
        assert_close(
            compiled(function, fullgraph=True)(*(x.detach() for x in inputs)),
            function(*(x.detach() for x in inputs)),
            rtol=1e-2,
            atol=1e-2,
        )


@pytest.mark.gpu
def test_flex_decoding():
    q, k = torch.randn(1, 4, 1, 64, device="cuda"), torch.randn(1, 4, 512, 64, device="cuda")
    assert_close(compiled(flex_attention, fullgraph=True)(q, k, k), F.scaled_dot_product_attention(q, k, k), atol=1e-2)


def test_cond_is_differentiated(device):
    for sign in (1, -1):
        x, w = leaves(device, (4, 4), (4, 4))
        x = (x.detach().abs() * sign).requires_grad_()
        check_gradients(lambda x, w: torch.cond(x.sum() > 0, lambda: x @ w, lambda: x * w), x, w)


@pytest.mark.parametrize("rounds", [0, 1, 5])
def test_while_loop_is_differentiated(device, rounds):
    def function(x, w):
        count = torch.zeros((), dtype=torch.int64, device=x.device)
        return torch.while_loop(lambda n, y: n < rounds, lambda n, y: (n + 1, (y @ w).tanh()), (count, x))[1]

    check_gradients(function, *leaves(device, (4, 4), (4, 4)))


def test_scan_and_map(device):
    from torch._higher_order_ops import map as map_rows
    from torch._higher_order_ops import scan

    def function(x, w):
        total, steps = scan(lambda carry, row: ((carry @ w + row).tanh(), carry * row), x[0] * 0, x)
        return map_rows(lambda row: row @ w, steps) + total

    x, w = leaves(device, (5, 4), (4, 4))
    check(function, x.detach(), w.detach())


def test_function_transforms_and_a_custom_gradient(device):
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, gradient):
            return gradient.clamp(-1, 1)

    x, w = leaves(device, (4, 8), (8,))
    check_gradients(lambda x, w: Clipped.apply(x * w), x, w)
    check(torch.vmap(torch.func.grad(lambda x, w: (x * w).sin().sum()), (0, None)), x.detach(), w.detach())


def test_compiled_autograd(device):
    models = (model := mlp(device, 8, 2).requires_grad_()), copy.deepcopy(model)
    x = torch.randn(4, 8, device=device)

    def step(model):
        model(x).sum().backward()

    with torch._dynamo.config.patch(compiled_autograd=True), counting() as counts:
        compiled(step)(models[0])
    step(models[1])
    assert counts["calls"] == 2
    assert_close(*([p.grad for p in each.parameters()] for each in models))


@pytest.mark.parametrize("mode", ["reduce-overhead", pytest.param("max-autotune", marks=pytest.mark.gpu)])
def test_stocks_modes_bring_back_none_of_its_faults(accelerator, mode):
    model = mlp(accelerator, 16, 2)
    fast, inputs = torch.compile(model, backend="inductor_ext", mode=mode), torch.randn(5, 4, 16, device=accelerator)
    with counting() as counts:
        assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
    assert counts["calls"] == 5


def test_names_and_docstrings_stay_text(device):
    awkward = 'naïve "it\'s" \\ */ ??/ {0} %s\n#error'

    modules = nn.ModuleDict({awkward: nn.Linear(4, 4, device=device)})

    def function(x):
        return modules[awkward](x)

    function.__name__ = function.__qualname__ = function.__doc__ = awkward
    check(function, torch.randn(3, 4, device=device), dynamic=True)


def test_a_product_with_a_row_chosen_by_data(accelerator):
    def function(x, w, index):
        return x.select(0, index.item()) @ w

    x, w = torch.randn(3, 4, 8, device=accelerator), torch.randn(8, 8, device=accelerator)
    fast = compiled(function, fullgraph=True)
    for index in torch.arange(3, device=accelerator):
        assert_close(fast(x, w, index), function(x, w, index))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_negative_zero_in_a_gpu_kernel(accelerator, dtype):
    check(lambda x: (x * -0.0).signbit(), torch.randn(5, device=accelerator, dtype=dtype))


def test_scalars_at_the_edges(device):
    def function(x, big, flag, real):
        return (
            x * real,
            x.long() + big,
            torch.where(x > 0, x, float("-inf")) * flag,
            (x * -0.0).signbit(),
            x.double() * 1e-300,
        )

    fast, x = compiled(function, fullgraph=True, dynamic=True), torch.randn(5, device=device)
    for big, flag, real in (
        (2**40, True, 1.5),
        (-(2**35), False, float("nan")),
        (3, True, float("inf")),
        (7, True, -0.0),
    ):
        assert_close(fast(x, big, flag, real), function(x, big, flag, real), atol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_product_of_computed_operands(bits):
    aten = torch.ops.aten
    weight = torch.randint(16, (128, 16), dtype=torch.int8)
    packed = aten._convert_weight_to_int4pack_for_cpu(weight.t().contiguous().int(), 1)

    def function(x):
        rows = (x * 2).t().contiguous()
        if bits == 8:
            return aten._weight_int8pack_mm(rows, weight.t().contiguous(), x[:16, 0] * 2)
        return aten._weight_int4pack_mm_for_cpu(rows, packed, 32, x[:32].view(16, 2, 4).permute(2, 0, 1).contiguous())

    x = torch.randn(128, 4)
    assert_close(compiled(function)(x), function(x))
