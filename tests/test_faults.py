"""Under load, and after a fault."""

import concurrent.futures
import ctypes
import functools
import gc
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.codegen import common

import inductor_ext
from inductor_ext.inductor import graphs, lowering
from inductor_ext.wrappers import build

from .helpers import assert_close, compiled, counting, mlp, run_script

UNCACHED = {"fx_graph_cache": False}


def memory(device):
    """Bytes in use on the host's heap, libraries mapped, and bytes of the GPU's that torch has given out."""

    class Heap(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    gc.collect()
    heap = ctypes.CFUNCTYPE(Heap)(("mallinfo2", ctypes.CDLL(None)))().counts
    mapped = Path("/proc/self/maps").read_text().count("/wrapper-")
    return heap[4] + heap[7], mapped, torch.cuda.memory_allocated() if device == "cuda" else 0


@pytest.mark.parametrize("calls", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_calls_leave_memory_flat(device, calls):
    fast, inputs = compiled(mlp(device, 8)), list(torch.randn(16, 4, 8, device=device))
    readings = []
    for count in (1000, calls):
        for index in range(count):
            fast(inputs[index % 16])
        readings.append(memory(device))
    print(readings)
    assert readings[1][0] - readings[0][0] < 1 << 17 and readings[1][1:] == readings[0][1:]


@pytest.mark.parametrize("cycles", [8, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [{}, UNCACHED], ids=["cached", "uncached"])
def test_compiling_and_dropping_leaves_memory_flat(device, cycles, options):
    """Dynamo itself keeps some 75 KB of each compile, whatever the backend."""

    def growth(wrap):
        readings = []
        for count in (4, cycles):
            for _ in range(count):
                fast, x = wrap(mlp(device, 8, 2)), torch.randn(4, 8, device=device)
                for _ in range(3):
                    fast(x)
                del fast, x
                torch.compiler.reset()
            readings.append(memory(device))
        return [after - before for before, after in zip(*readings, strict=True)]

    ours, dynamos = (
        growth(functools.partial(compiled, options=options)),
        growth(functools.partial(torch.compile, backend="eager")),
    )
    print(ours, dynamos)
    assert ours[0] - dynamos[0] < (cycles << 13) + (1 << 18) and ours[1:] == [0, 0]


def test_eight_threads_share_a_model(device):
    model = mlp(device, 160)
    fast, inputs = compiled(model), torch.randn(400, 4, 160, device=device)
    with concurrent.futures.ThreadPoolExecutor(8) as threads, counting() as counts:
        results = list(threads.map(fast, inputs))
    assert counts["calls"] == 400
    assert_close(torch.stack(results), model(inputs))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="a kernel of an older release ends the process")
@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder])
def test_a_division_by_zero_is_raised_in_its_own_thread(divide):
    x, ones = torch.arange(1 << 18), torch.ones(1 << 18, dtype=torch.int64)
    fast = compiled(lambda x, y: divide(x, y))
    fast(x, ones)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(fast, x, y) for y in (ones, x.flip(0)) * 100]
    assert ["ZeroDivisionError" in str(each.exception()) for each in calls] == [False, True] * 100


def test_a_compiled_model_serves_while_another_thread_traces():
    model, x, served = mlp("cpu"), torch.randn(4, 32), []
    fast = compiled(model)
    expected = fast(x)

    @inductor_ext.override(torch.ops.aten.erfinv.default, name="serving")
    def serving(value):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            served.append(thread.submit(fast, x).result())
        return value

    fast(x)
    compiled(torch.erfinv)(x)
    assert served and all(torch.equal(each, expected) for each in served)


def test_out_of_host_memory_then_a_good_call():
    fast = compiled(lambda x, rows: (x.expand(rows, -1) + 1).sort(0).values[0], dynamic=True)
    x = torch.ones(1, 4)
    assert fast(x, 3).tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="allocate"):
        fast(x, 2**55)
    assert fast(x, 5).tolist() == [2] * 4


@pytest.mark.parametrize(
    ("owner", "name"), [(graphs.GraphCompiler, "printed"), (lowering, "lower"), (build, "build_wrapper")]
)
@pytest.mark.parametrize("in_backward", [False, True])
def test_ctrl_c_in_a_compile(request, owner, name, in_backward):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    common.init_backend_registration()
    before = dict(common.device_codegens), torch._inductor.config.get_config_copy(), gc.get_threshold()
    x = torch.randn(4, 4, requires_grad=True)
    fast = compiled(lambda x: (x @ x).sum(), options=UNCACHED)
    loss = fast(x) if in_backward else None
    with (
        mock.patch.object(owner, name, lambda *_: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        loss.backward() if in_backward else fast(x)
    assert (dict(common.device_codegens), torch._inductor.config.get_config_copy(), gc.get_threshold()) == before
    with counting() as counts:
        assert_close(*(torch.autograd.grad(each, x) for each in (fast(x), (x @ x).sum())))
    assert counts["calls"] == 2


def test_a_failing_compiler_then_a_good_call(tmp_path, monkeypatch):
    compiled(torch.cos)(torch.randn(5))  # so that the adapter is built
    script = tmp_path / "broken c++"
    script.write_text(
        '#!/bin/sh\ncase "$*" in *wrapper.cpp*) echo "no space for you" >&2; exit 1;; esac\nexec g++ "$@"\n'
    )
    script.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        patch.setattr(build, "compiler", lambda: [str(script)])
        patch.setattr("inductor_ext.inductor.cpu_kernels.Objects.header", lambda _: None)
        with pytest.raises(BackendCompilerFailed, match="no space for you"):
            compiled(torch.mm, options=UNCACHED)(torch.ones(200, 200), torch.ones(200, 200))
    assert compiled(torch.mm, options=UNCACHED)(torch.ones(200, 200), torch.ones(200, 200))[0, 0] == 200


def test_a_child_may_compile_after_a_fork(tmp_path):
    script = """
        import os, torch, inductor_ext

        def run(function):
            x = torch.ones(200, 200, device="cuda" if child == 0 and torch.cuda.device_count() else "cpu")
            return torch.compile(function, backend="inductor_ext", options={"fx_graph_cache": False})(x)[0, 0].item()

        child = None
        torch.set_num_threads(1)
        if not torch.cuda.device_count():  # Dynamo itself starts a GPU
            run(lambda x: x @ x)
        if (child := os.fork()) == 0:
            print(run(lambda x: x @ x @ x), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run_script(tmp_path, script).stdout == "40000.0\n"
