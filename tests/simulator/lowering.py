"""Makes Inductor lower a CPU graph as if its tensors were on an H100, or on the AMD GPU that SIMULATED_GPU names."""

import contextlib
import os
from unittest import mock

import torch
from torch._inductor import compile_fx

from inductor_ext.inductor import blocks, entry, targets, triton_kernels
from inductor_ext.inductor.builtin import masks, rotations, templates
from inductor_ext.overrides import selection

GPU = torch.device("cuda", 0)
ARCH = os.environ.get("SIMULATED_GPU", "sm_90")
IS_AMD = ARCH.startswith("gfx")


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
        with targets.pretending(ARCH):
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
        mock.patch.object(rotations, "device_of", lambda *_: GPU),
        mock.patch.object(templates, "has_matrix_units", lambda _: True),
        mock.patch.object(entry, "_devices", lambda graph: frozenset({"cuda"})),
        mock.patch.object(blocks.Piece, "to_lower", lower_piece),
        torch._inductor.config.patch(fx_graph_cache=False, shape_padding=False, joint_graph_constant_folding=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
