"""Makes Inductor lower a CPU graph as if its tensors were on an H100, or on the AMD GPU that SIMULATED_GPU names."""

import contextlib
import copy
import os
import types
from unittest import mock

import torch
import triton
from torch._dynamo import device_interface
from torch._inductor import compile_fx
from torch._inductor.runtime import triton_helpers
from triton.backends.compiler import GPUTarget

from inductor_ext.inductor import blocks, entry, triton_kernels
from inductor_ext.inductor.builtin import masks, templates
from inductor_ext.overrides import selection

GPU = torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="Simulated H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    gcnArchName="Simulated H100",
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
    L2_cache_size=50 << 20,
)


# One process simulates one GPU, since Inductor remembers what it has learnt about it.
ARCH = os.environ.get("SIMULATED_GPU", "sm_90")
IS_AMD = ARCH.startswith("gfx")
TARGET = GPUTarget("hip", ARCH, 64) if IS_AMD else GPUTarget("cuda", 90, 32)
PROPERTIES = copy.copy(H100)
if IS_AMD:
    vars(PROPERTIES).update(name=ARCH, gcnArchName=ARCH, minor=int(ARCH[4]), multi_processor_count=304, warp_size=64)
    PROPERTIES.shared_memory_per_block = PROPERTIES.shared_memory_per_multiprocessor = 64 << 10
    del PROPERTIES.shared_memory_per_block_optin


def _answer(value):
    return staticmethod(lambda *args, **kwargs: value)


class _Interface(device_interface.CudaInterface):
    get_device_properties = _answer(PROPERTIES)
    get_compute_capability = _answer(TARGET.arch)
    is_available = is_bf16_supported = is_triton_capable = _answer(True)
    current_device = _answer(0)
    device_count = _answer(1)
    raise_if_triton_unavailable = _answer(None)

    class Worker:
        get_device_properties = _answer(PROPERTIES)
        current_device = _answer(0)
        set_device = _answer(None)


def _moved(value):
    if isinstance(value, torch.device):
        return GPU
    if not isinstance(value, torch.Tensor) or (value.dim() == 0 and value.dtype == torch.float64):
        return value
    with value.fake_mode, torch.no_grad():
        memory = torch.empty(value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device=GPU)
        return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def _retarget(graph):
    for module in graph.modules():
        for node in module.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _moved)
            if "val" in node.meta:
                node.meta["val"] = torch.utils._pytree.tree_map(_moved, node.meta["val"])
        module.recompile()


@contextlib.contextmanager
def for_fake_gpu(kernels):
    """Files each kernel that is compiled in `kernels`, under its binary."""
    to_lower = blocks.Piece.to_lower
    compile_inner, record = compile_fx.compile_fx_inner, triton_kernels._record

    def compile_for_gpu(graph, inputs, **kwargs):
        _retarget(graph)
        with _fake_device():
            return compile_inner(graph, [_moved(each) for each in inputs], **kwargs)

    def lower_piece(piece):
        _retarget(piece.graph)  # so that the op's results are on the GPU too
        return to_lower(piece)

    def note(name, device, compiled, params, *more):
        kernels[compiled.image] = compiled, params
        return record(name, device, compiled, params, *more)

    with (
        mock.patch.object(compile_fx, "compile_fx_inner", compile_for_gpu),
        mock.patch.object(triton_kernels, "_record", note),
        mock.patch.object(torch.version, "hip", "7.1.0" if IS_AMD else None),
        mock.patch.object(selection, "device_of", lambda *_: GPU),
        mock.patch.object(masks, "device_of", lambda *_: GPU),
        mock.patch.object(templates, "has_matrix_units", lambda _: True),
        mock.patch.object(entry, "_devices", lambda graph: frozenset({"cuda"})),
        mock.patch.object(blocks.Piece, "to_lower", lower_piece),
        torch._inductor.config.patch(fx_graph_cache=False, shape_padding=False, joint_graph_constant_folding=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@contextlib.contextmanager
def _fake_device():
    device_interface.init_device_reg()
    active = types.SimpleNamespace(get_current_target=lambda: TARGET)
    with (
        mock.patch.dict(device_interface.device_interfaces, {"cuda": _Interface, "cuda:0": _Interface}),
        mock.patch.object(torch.cuda, "get_device_properties", lambda *_: PROPERTIES),
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
        mock.patch.object(torch.cuda, "device", lambda _: contextlib.nullcontext()),
        mock.patch.object(triton.runtime.driver, "_active", active),
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
    ):
        torch.utils._triton.has_triton.cache_clear()
        try:
            yield
        finally:
            torch.utils._triton.has_triton.cache_clear()
