"""What only a real GPU can show."""

import gc

import pytest
import torch
import torch.nn.functional as F

import inductor_ext

from .helpers import assert_close, check, compiled, counting, mlp

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def with_library_ops():
    with inductor_ext.config.patch(disabled_overrides="builtin_matmul, builtin_attention"):
        yield


def test_inside_the_users_own_graph():
    model, x = mlp("cuda"), torch.randn(4, 32, device="cuda")
    fast = compiled(model)
    for _ in range(4):
        fast(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fast(x)
    del fast
    torch.compiler.reset()
    gc.collect()
    x.normal_()
    graph.replay()
    assert_close(y, model(x))


@pytest.mark.parametrize("convolution", [False, True])
def test_memory_levels_off_over_a_thousand_batch_sizes(convolution):
    model = torch.nn.Sequential(*(torch.nn.Conv1d(32, 32, 1) for _ in range(3))) if convolution else mlp("cuda", 256)
    fast, used = compiled(model.cuda().requires_grad_(False), dynamic=True), []
    for rows in range(2, 302 if convolution else 1002):
        x = torch.randn((rows, 32, 8) if convolution else (rows, 256), device="cuda")
        for _ in range(3):
            y = fast(x)
        used.append(torch.cuda.memory_reserved())
    assert_close(y, model(x), atol=1e-2)
    assert used[-1] - used[len(used) // 2] <= 24 << 20


def test_library_workspaces_may_be_cleared():
    model, x = mlp("cuda", 1024).half(), torch.randn(4, 1024, device="cuda").half()
    fast, expected = compiled(model), model(x)
    for _ in range(3):
        with counting() as counts:
            assert_close([fast(x) for _ in range(5)], [expected] * 5, atol=1e-2)
        assert counts["replays"] and not counts["failed_recordings"]
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def test_dropped_models_leave_no_memory():
    def cycle():
        fast = compiled(mlp("cuda", 512))
        for _ in range(4):
            fast(torch.randn(512, 512, device="cuda"))
        del fast
        torch.compiler.reset()
        gc.collect()
        return torch.cuda.memory_allocated()

    assert cycle() == cycle() == cycle()


def test_copies_between_host_and_device():
    check(
        lambda x, y: ((x + 1).cpu() * y, (y.cuda() + x).to("cpu", non_blocking=False)),
        torch.randn(8, device="cuda"),
        torch.randn(8),
        calls=4,
    )


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention(backend):
    def function(q, w):
        q = (q @ w).tanh()
        return F.scaled_dot_product_attention(q, q + 1, q * 2, is_causal=True).tanh() @ w

    fast = compiled(function)
    w = torch.randn(64, 64, device="cuda", dtype=torch.half) / 8
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)), counting() as counts:
        for trains in [False] * 4 + [True] * 4:
            q = torch.randn(2, 4, 64, 64, device="cuda", dtype=torch.half, requires_grad=trains)
            results = [each(q, w) for each in (fast, function)]
            assert_close(*results, atol=2e-2, rtol=2e-2)
            if trains:
                assert_close(*(torch.autograd.grad(each.sum(), q) for each in results), atol=1e-1, rtol=5e-2)
    assert counts["replays"] and not counts["failed_recordings"]


@pytest.mark.parametrize("on_host", [True, False])
def test_tma_descriptors_follow_their_tensors(on_host):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs TMA")
    from triton.tools.tensor_descriptor import TensorDescriptor

    from . import triton_kernels as kernels

    def function(x):
        for _ in range(3):
            y = torch.empty_like(x)
            if on_host:
                kernels.double_tiles[(2,)](
                    TensorDescriptor.from_tensor(x, [32, 64]), TensorDescriptor.from_tensor(y, [32, 64])
                )
            else:
                kernels.double_tiles_on_device[(2,)](x, y)
            x = y
        return x

    fast = compiled(function, fullgraph=True)
    inputs = [torch.randn(64, 64, device="cuda") for _ in range(6)]
    with counting() as counts:
        assert_close([fast(x) for x in inputs], [x * 8 for x in inputs])
    assert counts["replays"] >= 4


def test_autotuned_user_kernel_with_dynamic_sizes():
    import triton

    from . import triton_kernels as kernels

    def function(x):
        y = torch.empty_like(x)
        kernels.scale[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, None, y, x.numel(), 0.5)
        return y + 1

    fast = compiled(function, dynamic=True, fullgraph=True)
    for size in (1000, 77):
        x = torch.randn(size, device="cuda")
        assert_close(fast(x), x * 0.5 + 1)


def test_more_than_two_billion_elements():
    fast = compiled(lambda x: x + 1, dynamic=True)
    fast(torch.zeros(8, device="cuda", dtype=torch.int8))
    assert fast(torch.zeros(2**31 + 8, device="cuda", dtype=torch.int8)).min() == 1


def test_out_of_memory_then_a_good_call():
    fast = compiled(lambda x: (x[:, None] * x).cumsum(0), dynamic=True)
    x = torch.rand(8, device="cuda")
    fast(x)
    with pytest.raises(torch.OutOfMemoryError):
        fast(torch.zeros(1 << 19, device="cuda"))
    assert_close(fast(x), (x[:, None] * x).cumsum(0))


def test_launches_side_by_side_give_the_same_bits_every_time():
    weights = [torch.randn(shape, device="cuda").half() / 40 for shape in ((4096, 256), (256, 4096), (256, 256)) * 4]

    def function(x):
        for up, down, short in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            slow, quick = F.linear(F.linear(x, up).relu(), down), F.linear(x.softmax(0), short).cumsum(1)
            x = F.layer_norm(slow + quick + x.amax(0), (256,))
        return x

    together = compiled(function, options={"disabled_overrides": []})
    apart = compiled(lambda x: function(x), options={"disabled_overrides": "builtin_dependent_launch"})
    inputs = torch.randn(16, 100, 256, device="cuda").half()
    expected = [apart(x) for x in inputs]
    assert_close(expected[0], function(inputs[0]), atol=2e-2)
    for _ in range(100):
        assert all(map(torch.equal, [together(x) for x in inputs], expected))
