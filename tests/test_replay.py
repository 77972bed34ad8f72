"""Replay must be indistinguishable from plain launches. These run on a GPU, or else on the simulated one."""

import concurrent.futures
import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext.codegen import planner

from .helpers import assert_close, compiled, counting, mlp

MODES = [None, "reduce-overhead"]
WARM_UP = 4


def warm(fast, *args):
    for _ in range(WARM_UP):
        fast(*args)
    with counting() as counts:
        fast(*args)
    assert counts["replays"] >= 1
    return fast


def three_kernels(x, scale=1.0):
    """Reductions over alternating axes, which cannot be fused."""
    x = (x * scale).softmax(0) + x
    return x.softmax(1).log_softmax(0)


def in_mode(model, mode):
    return torch.compile(model, backend="inductor_ext", mode=mode)


@pytest.fixture(autouse=True)
def with_library_ops():
    """They are the hard part of replay, and built-in kernels would replace all that are this small."""
    with inductor_ext.config.patch(strict=True, disabled_overrides="builtin_matmul, builtin_convolution"):
        yield


@pytest.mark.parametrize("mode", [*MODES, pytest.param("max-autotune", marks=pytest.mark.gpu)])
def test_rotating_inputs_and_kept_outputs(accelerator, mode):
    model = mlp(accelerator)
    inputs = [torch.randn(4, 32, device=accelerator) for _ in range(16)]
    fast = warm(in_mode(model, mode), inputs[0])
    with counting() as counts:
        outputs = [fast(x) for x in inputs]
    assert_close(outputs, [model(x) for x in inputs])
    assert len({output.data_ptr() for output in outputs}) == 16
    assert counts["replays"] == 16
    assert counts["recordings"] == counts["ops"] == counts["plain_launches"] == counts["python_ops"] == 0


def test_only_nodes_whose_operands_moved_are_repointed(accelerator):
    model, x = mlp(accelerator), torch.randn(4, 32, device=accelerator)
    fast = warm(compiled(model), x)
    with counting() as counts:
        kept = fast(x.clone()), fast(x.clone())
    assert 0 < counts["repointed_nodes"] < counts["replayed_nodes"]
    assert_close(kept[0], kept[1])


@pytest.mark.parametrize("mode", MODES)
def test_gradients_kept_across_steps(accelerator, mode):
    model = mlp(accelerator).requires_grad_()
    fast = in_mode(model, mode)
    inputs = [torch.randn(4, 32, device=accelerator) for _ in range(7)]

    def gradients(function):
        losses = [function(x).square().sum() for x in inputs]
        return losses, [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]

    with counting() as counts:
        actual = gradients(fast)
    assert counts["replays"] >= 8
    assert_close(actual, gradients(model))


@pytest.mark.parametrize("own_streams", [True, False])
def test_four_threads(accelerator, new_stream, own_streams):
    model = mlp(accelerator)
    inputs = [torch.randn(4, 32, device=accelerator) for _ in range(4)]
    expected = [model(x) for x in inputs]
    fast = warm(compiled(model), inputs[0])
    rounds = 300 if accelerator == "cuda" else 6
    start = threading.Barrier(4)

    def work(x):
        start.wait()
        with new_stream() if own_streams else torch.no_grad(), torch.enable_grad():
            results = []
            for _ in range(rounds):
                results.append(fast(x))
                if accelerator == "cuda":
                    torch.cuda.synchronize()
            return results

    with counting() as counts, concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, inputs))
    assert counts["replays"] > 0
    assert_close(results, [[each] * rounds for each in expected])


def test_parameters_edited_replaced_and_reloaded(accelerator):
    model, x = mlp(accelerator), torch.randn(4, 32, device=accelerator)
    fast = warm(compiled(model), x)
    changes = [
        lambda: model[0].weight.mul_(2),
        lambda: setattr(model[2], "weight", torch.nn.Parameter(torch.randn(32, 32, device=accelerator), False)),
        lambda: setattr(model[4].bias, "data", torch.randn(32, device=accelerator)),
        lambda: setattr(model[4].weight, "data", torch.randn(32 * 32 + 1, device=accelerator)[1:].view(32, 32)),
        lambda: model.load_state_dict(mlp(accelerator).state_dict()),
        lambda: model.load_state_dict(mlp(accelerator).state_dict(), assign=True),
    ]
    for change in changes:
        change()
        for _ in range(3):
            assert_close(fast(x), model(x))


def test_layers_that_share_compiled_code_keep_their_own_weights(accelerator):
    layers = [mlp(accelerator) for _ in range(3)]
    fast, x = [compiled(layer) for layer in layers], torch.randn(4, 32, device=accelerator)
    for _ in range(WARM_UP):
        with counting() as counts:
            assert_close([each(x) for each in fast], [layer(x) for layer in layers])
    assert (counts["replays"], counts["recordings"]) == (3, 0)


def test_unaligned_input(accelerator):
    memory = torch.randn(16 * 32 + 4, device=accelerator)
    fast = warm(compiled(three_kernels), memory[:512].view(16, 32))
    for offset in (1, 2, 4, 3):
        x = memory[offset : offset + 512].view(16, 32)
        assert_close(fast(x), three_kernels(x))


def mutating(x, y):
    x.add_(1)
    return three_kernels(x * y)


def test_mutated_input_aligned_or_not(accelerator):
    y = torch.randn(16, 32, device=accelerator)
    fast = warm(compiled(mutating), y.clone(), y)
    for offset in (0, 1, 4):
        ours = torch.randn(520, device=accelerator)
        theirs = ours.clone()
        view = ours[offset : offset + 512].view(16, 32)
        assert_close(fast(view, y), mutating(theirs[offset : offset + 512].view(16, 32), y))
        assert_close(ours, theirs)
        assert view._version == 1


@pytest.mark.parametrize("shift", [0, 32])
def test_later_inputs_alias(accelerator, shift):
    fast = warm(compiled(mutating), torch.randn(16, 32, device=accelerator), torch.randn(16, 32, device=accelerator))
    ours = torch.randn(600, device=accelerator)
    theirs = ours.clone()

    def overlapping(memory):
        return memory[:512].view(16, 32), memory[shift : shift + 512].view(16, 32)

    assert_close(fast(*overlapping(ours)), mutating(*overlapping(theirs)))
    assert_close(ours, theirs)


@pytest.mark.parametrize("kind", [int, float, lambda value: torch.tensor(value, dtype=torch.float64)])
def test_scalars_change_without_a_new_recording(accelerator, kind):
    x = torch.randn(16, 32, device=accelerator)
    fast = compiled(three_kernels)
    fast(x, kind(2))
    warm(fast, x, kind(3))
    with counting() as counts:
        for value in (4, 5, 7):
            assert_close(fast(x, kind(value)), three_kernels(x, kind(value)))
    assert (counts["replays"], counts["recordings"]) == (3, 0)


def test_sizes_change(accelerator):
    model = mlp(accelerator)
    fast = compiled(model, dynamic=True)
    with counting() as counts:
        for rows in (9, 3, 5, 9, 3, 9, 3, 9, 7, 3, 9):
            x = torch.randn(rows, 32, device=accelerator)
            assert_close(fast(x), model(x))
    assert counts["recordings"] == 2, "sizes that were seen once are launched plainly"


def test_dropout_draws_anew_and_follows_the_seed(accelerator):
    x = torch.ones(16, 32, device=accelerator)
    fast = compiled(lambda x: three_kernels(F.dropout(x, 0.5)))
    torch.manual_seed(7)
    plain_then_replayed = [fast(x) for _ in range(5)]
    torch.manual_seed(7)
    with counting() as counts:
        replayed = [fast(x) for _ in range(5)]
    assert counts["replays"] == 5
    assert_close(replayed, plain_then_replayed, rtol=0, atol=0)
    assert not torch.equal(replayed[3], replayed[4])


@pytest.mark.parametrize(
    "after", [lambda y: y, lambda y: y + 1, lambda y: (y, y[0].mT), torch.linalg.det, torch.nonzero]
)
def test_library_results_that_outlive_the_recording(accelerator, after):
    layers = torch.nn.Sequential(*(torch.nn.Conv2d(1, 1, 3, padding=1, bias=False) for _ in range(4)))
    layers.to(accelerator).double().requires_grad_(False)

    def model(x):
        return after(layers(x))

    inputs = [torch.randn(1, 1, 6, 6, device=accelerator, dtype=torch.double) for _ in range(3)]
    fast = warm(compiled(model), inputs[0])
    assert_close([fast(x) for x in inputs], [model(x) for x in inputs])


@pytest.mark.gpu
def test_training_replays_with_large_operands_wherever_they_lie():
    """No two steps whose gradients are alive together can share their addresses."""
    model = mlp("cuda", width=1024).requires_grad_()
    fast, x = compiled(model), torch.empty(512, 1024, device="cuda")

    def gradients(function):
        return torch.autograd.grad(function(x).square().mean(0).sum(), list(model.parameters()))

    kept = []
    for step in range(24):
        x.normal_()
        with counting() as counts:
            found = gradients(fast)
        expected = gradients(model)
        assert_close(found, expected)
        if step < 8:
            kept.append((found, expected))
        del found, expected
    assert_close(*zip(*kept, strict=True))
    assert (counts["replays"], counts["ops"], counts["failed_recordings"]) == (2, 0, 0)


def test_an_arena_too_large_to_keep_replays_wherever_it_lies(accelerator, monkeypatch):
    monkeypatch.setattr(planner, "REPLAY_ARENA_LIMIT", 4096)
    model = mlp(accelerator)
    fast, held = compiled(model, options={"force_disable_caches": True}), []
    with counting() as counts:
        for step in range(24):
            x = torch.randn(32, 32, device=accelerator)
            assert_close(fast(x), model(x))
            if step % 8 == 7:  # these take the arena's place
                held += [torch.zeros(size, device=accelerator) for size in (1024, 2048, 3072) * 4]
    assert not any(each.any() for each in held)
    assert counts["failed_recordings"] == 0
    assert counts["replays"] > (0 if accelerator == "cpu" else 8)  # malloc seldom gives an address twice


def test_python_op_runs_between_recordings(accelerator):
    seen = []

    @torch.library.custom_op("replay_test::observe", mutates_args=())
    def observe(x: torch.Tensor) -> torch.Tensor:
        seen.append(x)
        return x + len(seen)

    observe.register_fake(torch.empty_like)
    x = torch.randn(16, 32, device=accelerator)
    fast = warm(compiled(lambda x: three_kernels(observe(three_kernels(x)))), x)
    with counting() as counts:
        result = fast(x * 2)
    assert (counts["replays"], counts["python_ops"]) == (2, 1)
    assert_close(result, three_kernels(three_kernels(x * 2) + len(seen)))
    assert_close(seen[-2], three_kernels(x))  # an operand that the op kept is still its own


def test_compiled_call_inside_a_python_op(accelerator):
    inner = compiled(three_kernels)

    @torch.library.custom_op("replay_test::nested", mutates_args=())
    def nested(x: torch.Tensor) -> torch.Tensor:
        return inner(x)

    nested.register_fake(torch.empty_like)

    def outer(x):
        before = three_kernels(x)
        return three_kernels(nested(x + 1) + before)

    x = torch.randn(16, 32, device=accelerator)
    warm(inner, x)
    assert_close(warm(compiled(outer), x)(x), three_kernels(three_kernels(x + 1) + three_kernels(x)))


def test_replay_can_be_switched_off(accelerator):
    model, x = mlp(accelerator), torch.randn(4, 32, device=accelerator)
    fast = compiled(model, options={"cuda_graphs": False})
    with counting() as counts:
        assert_close([fast(x) for _ in range(WARM_UP)], [model(x)] * WARM_UP)
    assert counts["recordings"] == 0 < counts["plain_launches"]


def test_a_larger_model_on_the_same_stream(accelerator):
    small, large = mlp(accelerator), mlp(accelerator, width=64)
    x, y = torch.randn(4, 32, device=accelerator), torch.randn(64, 64, device=accelerator)
    fast_small = warm(compiled(small), x)
    fast_large = warm(compiled(copy.deepcopy(large), dynamic=False), y)
    for _ in range(3):
        assert_close((fast_small(x), fast_large(y)), (small(x), large(y)))


def test_launches_go_to_the_callers_stream(driver):
    model, x = mlp("cpu"), torch.randn(4, 32)
    fast = compiled(model)
    driver.launched_on.clear()
    with driver.on_stream(0x77):
        warm(fast, x)
    assert set(driver.launched_on) == {0x77}


@pytest.mark.parametrize("entry", ["cuStreamBeginCapture", "cuStreamGetCaptureInfo", "cuGraphInstantiateWithFlags"])
def test_failed_recording_leaves_plain_launches(driver, monkeypatch, entry):
    model, x = mlp("cpu"), torch.randn(4, 32)
    fast = compiled(model)
    monkeypatch.setattr(driver, "failing", {entry})
    with counting() as counts:
        assert_close([fast(x) for _ in range(5)], [model(x)] * 5)
    assert (counts["failed_recordings"], counts["replays"]) == (1, 0)
    assert not driver.captures


def test_failed_repointing_raises_and_the_next_call_works(driver, monkeypatch):
    x = torch.randn(16, 32)
    fast, y = warm(compiled(three_kernels), x), x + 1
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="simulated failure, while re-pointing"):
        patch.setattr(driver, "failing", {"cuGraphExecKernelNodeSetParams"})
        fast(y)
    assert_close(fast(y), three_kernels(y))


def test_recordings_are_bounded_and_go_with_the_graph(driver, monkeypatch):
    monkeypatch.setattr("tests.simulator.interpreter.run", lambda *args: None)
    fast = compiled(three_kernels, dynamic=True)
    for rows in range(400, 2, -1):
        for _ in range(2):
            fast(torch.empty(rows, 1000))
    assert 200 < len(driver.executables) <= 256
    del fast
    torch.compiler.reset()
    gc.collect()
    assert not driver.executables


def test_launches_are_plain_inside_the_callers_capture(driver):
    x = torch.randn(16, 32)
    fast = compiled(three_kernels)
    with driver.on_stream(0x55):
        warm(fast, x)
        driver.captures[0x55] = []
        with counting() as counts:
            fast(x)
    assert len(driver.captures.pop(0x55)) == counts["plain_launches"] >= 3
    assert counts["replays"] == 0
