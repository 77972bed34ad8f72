"""Launches a function of `inductor_ext.kernels` from an Inductor template, which fuses what follows into its store."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate
from torch._inductor.virtualized import V

from ...kernels.tiles import Machine, Tile
from ...wrappers.cache import digest

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
INDEX_LIMIT = 2**31 - 2**24  # the kernels index in 32 bits, and a tile may reach past a tensor's end

_SOURCE = """
{{{{def_kernel({names})}}}}
{body}
    {{{{store_output({indices}, "result", "inside", val_shape={shape})}}}}


from inductor_ext.kernels.{module} import {function}
"""


def machine(device: torch.device) -> Machine:
    properties = torch.cuda.get_device_properties(device)
    shared = getattr(properties, "shared_memory_per_block_optin", 64 << 10)
    return Machine(properties.multi_processor_count, shared, not torch.version.hip and properties.major >= 9)


def has_matrix_units(tensor: torch.Tensor) -> bool:
    """The tiles assume what every GPU since Ampere has."""
    return bool(torch.version.hip) or torch.cuda.get_device_properties(tensor.device if tensor.is_cuda else 0).major >= 8


def is_static(*tensors: torch.Tensor | None) -> bool:
    """With a size unknown, no tile is known to be good, and a guard would cost a recompile."""
    present = [each for each in tensors if each is not None]
    known = all(isinstance(n, int) for each in present for n in (*each.shape, *each.stride()))
    return known and all(0 < each.numel() and reach(each.shape, each.stride()) < INDEX_LIMIT for each in present)


def reach(sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    return sum(size * stride for size, stride in zip(sizes, strides, strict=True) if size != 1)


def allows_tf32(dtype: torch.dtype, operation: str) -> bool:
    return dtype == torch.float32 and not torch.version.hip and torch._C._get_fp32_precision_getter("cuda", operation) == "tf32"


def in_memory(node: Any) -> Any:
    node = ir.ExternKernel.realize_input(node)
    ir.as_storage_and_layout(node, freeze=True)
    return node


def strides(node: Any) -> list[int]:
    return [int(each) for each in node.get_stride()]


@SymbolicGridFn
def _grid(x: Any, y: Any, z: Any, meta: Any) -> tuple[Any, Any, Any]:
    return x, y, z


@functools.cache
def _template(source: str) -> Any:
    return TritonTemplate(f"inductor_ext_{digest(source)}", _grid, source, cache_codegen_enabled_for_template=True)


def launch(
    function: str,
    inputs: Mapping[str, Any],
    body: Sequence[str],
    layout: Any,
    indices: Sequence[str],
    shape: tuple[int, int],
    grid: Sequence[int],
    tile: Tile,
    written: Sequence[Any] = (),
) -> Any:
    """`body` must define the tile `result` of this `shape`, its mask `inside`, and its `indices` in `layout`."""
    module, _, name = function.partition(".")
    source = _SOURCE.format(
        names=", ".join(map(repr, inputs)),
        # Inductor reads a meaning into the first letter of an index's name.
        body="\n".join(f"    {line}" for line in (*body, *(f"idx_{each} = {each}" for each in indices))),
        indices=tuple(f"idx_{each}" for each in indices),
        shape=tuple(map(str, shape)),
        module=module,
        function=name,
    )
    choice = _template(source).generate(
        tuple(inputs.values()),
        layout,
        num_stages=tile.stages,
        num_warps=tile.warps,
        call_sizes=list(grid),
        mutated_inputs=list(written) or None,
        generate_with_caching=True,
    )
    return choice.output_node()


def is_still(node: Any) -> bool:
    """Whether a tensor comes from outside the graph, and no step so far has written it."""
    name = node.get_name()
    return V.graph.name is None and name in V.graph.graph_inputs and name not in V.graph.mutated_buffers
