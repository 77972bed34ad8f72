"""Launches a function of `inductor_ext.kernels` from an Inductor template, which fuses what follows into its store."""

import contextvars
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate, TritonTemplateKernel
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._sympy.functions import FloorDiv

from ...kernels.tiles import Machine, Tile
from ...wrappers.cache import digest
from .. import shortcuts
from ..values import typical

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
INDEX_LIMIT = 2**31 - 2**24  # the kernels index in 32 bits, and a tile may reach past a tensor's end

# In a repeated block: the inputs that the graph round it may just have written.
computed_inputs: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("computed", default=frozenset())

# In a package: the libraries that it will not have. Our kernels then take any size, though they may be slower.
lacking: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("lacking", default=frozenset())

_COLUMN_LOADS = "<COLUMN_LOADS>"
_SOURCE = """
{{{{def_kernel({names})}}}}
{body}
    {{{{store_output({indices}, "result", "inside", val_shape={shape})}}}}


from inductor_ext.kernels.common import RUNG, beside, prefetch
from inductor_ext.kernels.{module} import {functions}
"""


class Rung(NamedTuple):
    """One of a kernel's tiles, among which the sizes choose on each call. The stock wrapper always takes the first."""

    most: int  # programs in the first rung's grid, beyond which a later one is better
    grid: tuple[Any, ...]  # numbers, or arithmetic on the first rung's `_grid_0` to `_grid_2`
    warps: int
    stages: int


def machine(device: torch.device) -> Machine:
    properties = torch.cuda.get_device_properties(device)
    shared = getattr(properties, "shared_memory_per_block_optin", 64 << 10)
    return Machine(properties.multi_processor_count, shared, not torch.version.hip and properties.major >= 9)


def has_matrix_units(tensor: torch.Tensor) -> bool:
    """The tiles assume what every GPU since Ampere has."""
    return (
        bool(torch.version.hip) or torch.cuda.get_device_properties(tensor.device if tensor.is_cuda else 0).major >= 8
    )


def is_static(*tensors: torch.Tensor | None) -> bool:
    present = (each for each in tensors if each is not None)
    return all(isinstance(n, int) for each in present for n in (*each.shape, *each.stride()))


def is_indexable(count: Any) -> bool:
    """Not if the user has declared a range that goes past the limit. Any other growth meets a guard."""
    is_declared = statically_known_true(count < 1 << 62)
    return statically_known_true(count < INDEX_LIMIT) if is_declared else typical(count) < INDEX_LIMIT


def is_addressable(*tensors: torch.Tensor | None) -> bool:
    present = [each for each in tensors if each is not None]
    return not free_unbacked_symbols(present) and all(
        typical(each.numel()) > 0 and is_indexable(reach(each.shape, each.stride())) for each in present
    )


def reach(sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    return sum(size * stride for size, stride in zip(sizes, strides, strict=True) if not is_one(size))


def is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def allows_tf32(dtype: torch.dtype, operation: str) -> bool:
    return (
        dtype == torch.float32
        and not torch.version.hip
        and torch._C._get_fp32_precision_getter("cuda", operation) == "tf32"
    )


def precision(dtype: torch.dtype, tf32: bool = False) -> str:
    """How `kernels.common.product` multiplies. NVIDIA's matrix units have no full float32 of their own."""
    return "native" if dtype != torch.float32 or torch.version.hip else "tf32" if tf32 else "thirds"


def in_memory(node: Any) -> Any:
    node = ir.ExternKernel.realize_input(node)
    ir.as_storage_and_layout(node, freeze=True)
    return node


def sizes(node: Any) -> list[Any]:
    """Inductor leaves some as Python's integers."""
    return [sympy.sympify(each) for each in node.get_size()]


def size(name: str, axis: int) -> str:
    """Stands for an input's size in a kernel's body."""
    return f"({{{{size({name!r}, {axis})}}}})"


def strides(name: str) -> str:
    return f"{{{{stride({name!r})}}}}"


def by_rung(values: Iterable[Any]) -> str:
    """An expression for the value that goes with the kernel's tile."""
    listed = tuple(values)
    return f"{listed}[RUNG]" if len(set(listed)) > 1 else str(listed[0])


@SymbolicGridFn
def _grid(x: Any, y: Any, z: Any, meta: Any) -> tuple[Any, Any, Any]:
    return x, y, z


class _Kernel(TritonTemplateKernel):
    """Inductor would load a column's operand, and compute on it, once for each row and after the product."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.early: dict[str, str] = {}

    def render(self, template: Any, kwargs: dict[str, Any], *rest: Any, **more: Any) -> Any:
        return super().render(template, {**kwargs, "column_loads": self._column_loads}, *rest, **more)

    def _column_loads(self) -> str:
        self.render_hooks[_COLUMN_LOADS] = lambda: "\n    ".join(
            f"{name} = {load}" for load, name in self.early.items()
        )
        return _COLUMN_LOADS

    def load(self, name: str, index: Any) -> Any:
        dtype = V.graph.get_dtype(name)
        if {each.name for each in index.free_symbols} != {"idx_column"} or self._load_mask or dtype not in FLOATS:
            return super().load(name, index)
        load = (
            f"tl.load({self.args.input(name)} + ({self.kexpr(index)}), idx_column < {self.output_node.get_size()[-1]})"
        )
        if _COLUMN_LOADS in self.render_hooks and is_still(name):
            # A wider tile has no registers to keep them in, and its unused loads are dropped.
            load = f"({self.early.setdefault(load, f'early{len(self.early)}')} if BN <= 64 else {load})"
        if config.triton.codegen_upcast_to_fp32:
            load, dtype = f"{load}.to(tl.float32)", torch.float32
        return self.cse.generate(self.loads, load, dtype=dtype, shape=("1", self.template_out_shape[-1]))


class _Template(TritonTemplate):
    kernel_type = _Kernel


@functools.cache
def _template(source: str) -> Any:
    return _Template(f"inductor_ext_{digest(source)}", _grid, source, cache_codegen_enabled_for_template=True)


def launch(
    functions: str,
    inputs: Mapping[str, Any],
    body: Sequence[str],
    layout: Any,
    indices: Sequence[str],
    grid: Sequence[Any],
    tiles: Sequence[Tile],
    rungs: Sequence[tuple[int, tuple[Any, ...]]] = (),
    columns: str = "",
    width: str = "BN",
) -> Any:
    """`body` has its tile's sizes as BM and BN. It must define `result`, the mask `inside`, and `indices` in `layout`.

    It may write the inputs whose names start with OUT. If an expression for the tile's `columns` is given, their
    operands load before the body. With several `tiles`, `rungs` has each one's `most` and `grid`.
    """
    for each in (layout, *(node.get_layout() for node in inputs.values())):
        if not sympy.sympify(extent := each.storage_size()).is_number:
            V.graph.sizevars.check_leq(extent, 2**31 - 1)
    module, _, imported = functions.partition(".")
    lines = (
        f"BM: tl.constexpr = {by_rung(each.rows for each in tiles)}",
        f"BN: tl.constexpr = {by_rung(each.columns for each in tiles)}",
        *((f"idx_column = {columns}", "{{column_loads()}}") if columns else ()),
        *body,
        *(f"idx_{each} = {each}" for each in indices),  # Inductor reads a meaning into an index's first letter
    )
    source = _SOURCE.format(
        names=", ".join(map(repr, inputs)),
        body="\n".join(f"    {line}" for line in lines),
        indices=tuple(f"idx_{each}" for each in indices),
        shape=("BM", width),
        module=module,
        functions=imported,
    )
    if len(tiles) > 1:
        source += f"LADDER = {[(*rung, tile.warps, tile.stages) for rung, tile in zip(rungs, tiles, strict=True)]}\n"
    with shortcuts.untimed_templates():
        choice = _template(source).generate(
            tuple(inputs.values()),
            layout,
            num_stages=tiles[0].stages,
            num_warps=tiles[0].warps,
            call_sizes=list(grid),
            mutated_inputs=[each for name, each in inputs.items() if name.startswith("OUT")] or None,
            generate_with_caching=True,
        )
    return choice.output_node()


def tiles_of(count: Any, rows: int) -> Any:
    return FloorDiv(count + rows - 1, rows)


def fewer(axis: int, first: Tile, tile: Tile) -> str:
    """An axis of the grid for a taller tile than the first."""
    ratio = tile.rows // first.rows
    return f"(_grid_{axis} + {ratio - 1}) // {ratio}"


def is_still(name: str) -> bool:
    """Whether a tensor comes from outside the graph, and no step so far has written it."""
    is_given = V.graph.name is None and name in V.graph.graph_inputs and name not in computed_inputs.get()
    return is_given and name not in V.graph.mutated_buffers
