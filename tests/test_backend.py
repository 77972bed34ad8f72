"""Graphs of every shape, through the public entry point, against eager."""

import copy
import math
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F

import inductor_ext

from .helpers import assert_close, check, compiled, counting, mlp


def test_inference_and_training(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16), torch.nn.Linear(16, 4))
    fast = compiled(model.to(device))
    for rows in (3, 5, 7):
        x = torch.randn(rows, 8, device=device, requires_grad=True)
        with torch.no_grad():
            assert_close(fast(x), model(x))
        leaves = [x, *model.parameters()]
        assert_close(*(torch.autograd.grad(each(x).square().sum(), leaves) for each in (fast, model)))


def test_graph_break(device):
    def function(x):
        y = x.sin() @ x
        torch._dynamo.graph_break()
        return y.cos() + x

    with counting() as counts:
        check(function, torch.randn(4, 4, device=device), fullgraph=False)
    assert counts["calls"] == 2


def test_batch_norm_updates_its_buffers(device):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()).to(device).double()
    twin, x = copy.deepcopy(model), torch.randn(2, 3, 8, 8, device=device).double()
    assert_close(compiled(model)(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())


def test_outputs_of_every_kind(device):
    def function(x, n):
        y = x + 1
        return x, y, y, y[1:], y.t(), None, n * 2, n / 4, n > 3, x.shape[0] - 9, torch.empty(0, device=x.device)

    x = torch.randn(4, 6, device=device)
    fast = check(function, x, 5, dynamic=True)
    same, y, again, tail, turned, *_ = fast(x, 5)
    assert same is x and again is y
    assert (tail.data_ptr(), turned.data_ptr(), turned.stride()) == (y[1:].data_ptr(), y.data_ptr(), (1, 6))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[:0],
        lambda x: x[0, 0, 0, 0],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, 1::2, :, 1:],
    ],
    ids=["empty", "0-dim", "expanded", "channels_last", "strided"],
)
def test_layouts(device, make):
    def function(x):
        return x * 2 + 1, x.sum()

    x = make(torch.randn(2, 4, 3, 5, device=device))
    actual, expected = compiled(function)(x), function(x)
    assert_close(actual, expected)
    assert actual[0].stride() == expected[0].stride() or not x.numel()


def test_concatenation_and_dtype_views(device):
    def function(x, w):
        joined = torch.cat([x @ w, x.cos(), (x @ w.t()).relu()], 1)
        return (
            joined,
            x.view(torch.int32)[1:] + 1,
            (x + 0).view(torch.int16),
            torch.view_as_complex(x.view(4, 2, 2)) * 2j,
        )

    check(function, torch.randn(4, 4, device=device), torch.randn(4, 4, device=device), calls=4)


def test_indexing_and_scatter(device):
    def function(x, index):
        y = x.clone()
        y[index] += 1
        y[x > 0] = 3.0
        columns = index[None].expand(5, 3)
        products = x.scatter_reduce(1, columns, x, "prod"), x.scatter(1, columns, 2.0, reduce="multiply")
        return y, x.index_add(0, index, x[:3]), *products, x.sort(1), x.topk(2), x.cumsum(0)

    check(function, torch.randn(5, 5, device=device), torch.tensor([4, 0, 2], device=device), calls=3)


def test_constants(device):
    check(lambda x: x @ torch.tensor([[1.0, 2.0, 5.0]] * 3, device=x.device), torch.randn(3, 3, device=device))


def test_size_arithmetic_is_pythons(device):
    def function(x):
        n = x.shape[0]
        return x + (3 - n) // 4, x * ((2 - n) % 3), x.new_ones(math.ceil(n / 3), max(n - 6, 2)), x * math.sqrt(n) + n**2

    fast = compiled(function, dynamic=True)
    for n in (9, 10, 12):
        x = torch.randn(n, device=device)
        assert_close(fast(x), function(x))


def test_random_numbers_follow_the_seed(device):
    fast = compiled(
        lambda x: (F.dropout(x), torch.randint(100, (8,), device=x.device), torch.empty_like(x).bernoulli_(0.5))
    )
    x = torch.ones(64, device=device)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(fast(x))
    assert all(map(torch.equal, draws[0], draws[1])) and not any(map(torch.equal, draws[0], draws[2]))


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_data_dependent_sizes(device):
    def function(x, n):
        count = (n + 0).item()
        torch._check(count >= 0)
        torch._check(count < 6)
        return (
            x[x > 0] * 2,
            x.nonzero().sum(0),
            x.new_ones(count) + x.sum().item(),
            x[:count] + 1,
            x[count] * 2,
            x.unique(),
        )

    fast = compiled(function, fullgraph=True)
    for count in (3, 0, 5):
        args = torch.randn(8, device=device), torch.tensor(count, device=device)
        assert_close(fast(*args), function(*args))
    with pytest.raises(RuntimeError, match=r"u\d+ <"):
        fast(args[0], torch.tensor(7, device=device))
    assert_close(fast(*args), function(*args))


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(device, dynamic):
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda x: ((x @ w).sin(), x + 1), lambda x: (x.cos(), x @ w), (x * 2,))[0] + 1

    fast, w = compiled(function, fullgraph=True, dynamic=dynamic), torch.randn(4, 4, device=device)
    for sign in (1, -1, 1):
        x = sign * torch.rand(3, 4, device=device)
        assert_close(fast(x, w), function(x, w))


@pytest.mark.parametrize("rounds", [0, 3])
def test_while_loop(device, rounds):
    def function(x, y, limit):
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        return torch.while_loop(
            lambda i, a, b: i < limit, lambda i, a, b: (i + 1, (b @ x).tanh(), a + 1), (start, x + 1, y)
        )

    check(
        function,
        torch.randn(4, 4, device=device),
        torch.randn(4, 4, device=device),
        torch.tensor(rounds, device=device),
    )


def test_nested_compile_region(device):
    @torch.compiler.nested_compile_region
    def block(x, w):
        return (x @ w).tanh() + x

    check(
        lambda x, w: block(block(x, w), w.cos()),
        torch.randn(4, 4, device=device),
        torch.randn(4, 4, device=device),
        calls=4,
    )


def test_autocast(device):
    model, x = mlp(device), torch.randn(4, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_close(compiled(model)(x), model(x), atol=2e-2, rtol=2e-2)


def test_inference_mode(device):
    with torch.inference_mode():
        check(lambda x: x.mul_(2) @ x, torch.randn(4, 4, device=device))


def test_mutation_is_seen_by_autograd(device):
    x, w = torch.randn(4, device=device), torch.randn(4, device=device, requires_grad=True)
    y = (x * w).sum()
    compiled(lambda x: x.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_index_out_of_range_raises_and_the_next_call_works():
    fast, table = compiled(F.embedding), torch.randn(4, 3)
    with pytest.raises(RuntimeError, match="out of bounds"):
        fast(torch.tensor([1, 9]), table)
    assert_close(fast(torch.tensor([1, 3]), table), table[[1, 3]])


def test_a_failing_op_keeps_its_exception_type():
    fast = compiled(lambda x: torch.cholesky_inverse(x + 1) * 2)
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.eye(3))
    assert_close(fast(torch.eye(3)), torch.cholesky_inverse(torch.eye(3) + 1) * 2)


def test_the_gil_is_released():
    x = torch.randn(1500, 1500)
    fast = compiled(lambda x: x @ x @ x)
    fast(x)
    worker = threading.Thread(target=fast, args=(x,))
    before, overlapped = inductor_ext.counters(), False
    worker.start()
    while worker.is_alive():
        overlapped |= (inductor_ext.counters() - before)["ops"] == 1
    assert overlapped, "this thread never ran between the two matmuls"


def test_saved_activations_are_freed_during_backward():
    saved, alive_at_the_end = [], []

    @torch.library.custom_op("backend_test::probe", mutates_args=())
    def probe(x: torch.Tensor, backward: bool) -> torch.Tensor:
        if backward:
            alive_at_the_end.append(sum(ref() is not None for ref in saved))
        return x.clone()

    probe.register_fake(lambda x, backward: torch.empty_like(x))
    probe.register_autograd(lambda context, gradient: (probe(gradient, True), None))
    model = mlp("cpu", layers=4).requires_grad_()
    fast = compiled(lambda x: model(probe(x, False)).sum(), options={"disabled_overrides": "builtin"})  # kept unfused
    loss = fast(torch.randn(7, 32, requires_grad=True))
    saved += [weakref.ref(each.untyped_storage()) for each in loss.grad_fn.saved_tensors if each.shape == (7, 32)]
    loss.backward()
    assert len(saved) >= 4 and alive_at_the_end[0] <= 2


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("function", [torch.linalg.inv, torch.linalg.cholesky])
def test_a_singular_matrix_raises(function, trains):
    good = (2 * torch.eye(3)).requires_grad_(trains)
    for _ in range(2):  # the second comes from the cache
        torch.compiler.reset()
        fast = compiled(lambda x: function(x), fullgraph=True)
        with pytest.raises(torch.linalg.LinAlgError):
            fast(torch.zeros(3, 3, requires_grad=trains))
        results = fast(good), function(good)
        assert_close(*results)
        if trains:
            assert_close(*(torch.autograd.grad(each.sum(), good) for each in results))
