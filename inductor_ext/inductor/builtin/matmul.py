"""Matrix products small enough that the launch, or the weight's bandwidth, bounds them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings, register_lowering, to_dtype
from torch._inductor.virtualized import V

from ...kernels import tiles
from ..values import library
from . import MATMUL as OP
from . import templates

aten = torch.ops.aten

LONGEST_ROW = 16384  # that the vector kernel holds in registers
_SMALL_FLOPS = 1.7e9  # beyond this cuBLAS wins, even with a kernel after it for the epilogue
_SHORT_SCALAR_DEPTH, _SMALL_SCALAR_RESULT = 64, 1e5
_TINY_ON_CPU = 1 << 14  # multiplications, which take less time than a call of the BLAS
_REREAD_BYTES = 24 << 20
_FEW_ROWS = 64
_PREFETCH_BYTES = 16 << 20
_AHEAD_BYTES = 16 << 20
_LAUNCH = 1.3  # microseconds


@torch.library.register_fake(OP, lib=library)
def _fake(
    x: torch.Tensor, weights: list[torch.Tensor], biases: Any, tf32: bool, gate: str = "", *rest: Any, **more: Any
) -> torch.Tensor:
    return x.new_empty(x.shape[0], weights[0].shape[1] if gate else sum(each.shape[1] for each in weights))


def is_vector_product(m: int, k: int, n: int, weight_strides: Sequence[int], scalar: bool = False) -> bool:
    """With `scalar` arithmetic a few rows are quickest one by one, each reading the weights from the cache."""
    few = m == 1 or (scalar and m <= _FEW_ROWS and 4 * m * n * k <= _REREAD_BYTES)
    return few and k <= LONGEST_ROW and weight_strides[0] == 1


def applies(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> bool:
    x, weight = operands[-2:]
    if (alpha, beta) != (1, 1) or x.dtype not in templates.FLOATS or not templates.is_static(*operands):
        return False
    if x.dim() == 3:  # a batch that shares its weight
        return (len(x) == 1 or weight.stride(0) == 0) and x.shape[2] > 1 and applies(x.flatten(0, 1), weight[0])
    (m, k), n = x.shape, weight.shape[1]
    if m * n >= templates.INDEX_LIMIT // 8 or n > 16 * 65535 or not templates.has_matrix_units(x):
        return False
    scalar = templates.is_scalar_arithmetic(x.dtype, templates.allows_tf32(x.dtype, "matmul"))
    if is_vector_product(m, k, n, weight.stride(), scalar) or "matmul" in templates.lacking.get():
        return True
    if k > 64 * n + 4096:  # too few tiles to fill the GPU
        return False
    if scalar:
        return k <= _SHORT_SCALAR_DEPTH and m * n <= _SMALL_SCALAR_RESULT
    vectorised = all(1 in each.stride() and max(each.stride()) % 16 == 0 for each in (x, weight))
    return 2 * m * n * k <= (_SMALL_FLOPS if vectorised else _SMALL_FLOPS / 30) or (
        vectorised and m <= _FEW_ROWS and x.dtype != torch.float32
    )


def compute(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    *bias, x, weight = operands
    if x.dim() == 3:
        return compute(x.flatten(0, 1), weight[0]).unflatten(0, x.shape[:2])
    inside = [each for each in bias if each.shape == weight.shape[1:] and each.stride() == (1,)]
    result = OP(x, [weight], inside, templates.allows_tf32(x.dtype, "matmul"))
    return result + bias[0] if bias and not inside else result


def is_tiny(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> bool:
    x, weight = operands[-2:]
    plain = (alpha, beta) == (1, 1) and x.dtype in (torch.float32, torch.float64) and templates.is_static(*operands)
    return plain and x.numel() * weight.shape[1] <= _TINY_ON_CPU


def compute_tiny(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    """As a reduction it joins its neighbours in one C++ kernel."""
    *bias, x, weight = operands
    result = (x[:, None, :] * weight.t()).sum(2)
    return result + bias[0] if bias else result


def is_outer_product(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Such as rotary angles. As a multiplication it fuses with its neighbours."""
    return isinstance(a.shape[2], int) and a.shape[2] == 1


def compute_outer_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a * b


def cost_of_joining() -> float:
    """A norm that follows adds up the splits of K as it reads them. Anything else takes a kernel more."""
    pending, norms = list(V.graph.current_node.users), 0
    for user in pending:
        if user.target in (aten.var_mean.correction, aten.mean.dim):
            norms += 1
        elif (
            isinstance(user.target, torch._ops.OpOverload)
            and (torch.Tag.pointwise in user.target.tags or user.target.is_view or user.target.namespace == "prims")
            and len(pending) < 32
        ):
            pending += user.users
    return 0.0 if norms else _LAUNCH


def joined(partials: Any, splits: int, dtype: torch.dtype) -> Any:
    parts = [lowerings[aten.select](partials, 0, index) for index in range(splits)]
    loaders = [part.make_loader() for part in parts]
    total = ir.Pointwise.create(
        device=partials.get_device(),
        dtype=torch.float32,
        inner_fn=lambda index: sum((load(index) for load in loaders[1:]), loaders[0](index)),
        ranges=parts[0].get_size(),
    )
    return to_dtype(total, dtype)


def dense_bytes(weight: Any) -> int:
    """Zero for a tensor with gaps or repeats."""
    span = int(templates.reach([n - 1 for n in weight.get_size()], weight.get_stride())) + 1
    return span * weight.get_dtype().itemsize if span == int(weight.get_numel()) else 0


def prefetched(weights: Sequence[Any]) -> tuple[int, ...]:
    """The bytes of each weight to fetch ahead, as far as the L2 cache would keep them."""
    sizes = [dense_bytes(each) for each in weights]
    return tuple(sizes if sum(sizes) <= _PREFETCH_BYTES else [0] * len(sizes))


@register_lowering(OP, type_promotion_kind=None)
def _lower(
    x: Any,
    weights: list[Any],
    biases: list[Any],
    tf32: bool,
    gate: str = "",
    norm: int = 0,
    epsilon: float = 0.0,
    gain: Any = None,
    shift: Any = None,
    ahead: Any = None,
) -> Any:
    x, weights = templates.in_memory(x), [templates.in_memory(each) for each in weights]
    (m, k), widths = map(int, x.get_size()), tuple(int(each.get_size()[1]) for each in weights)
    layouts = {tuple(templates.strides(each)) for each in weights}
    if len(layouts) > 1 or (norm and next(iter(layouts))[0] != 1):
        # These were computed, and laid out otherwise than was traced.
        relaid = (ir.ExternKernel.require_exact_strides(ir.TensorBox(each), [1, k]) for each in weights)
        weights = [templates.in_memory(each) for each in relaid]
    vectors = {f"B{n}": each for n, each in enumerate(biases)} | {"GAIN": gain, "SHIFT": shift}
    inputs = {"X": x, **{f"W{n}": each for n, each in enumerate(weights)}}
    inputs |= {
        name: templates.in_memory(ir.ExternKernel.require_contiguous(each))
        for name, each in vectors.items()
        if each is not None
    }
    device, dtype = x.get_device(), x.get_dtype()
    machine, together = templates.machine(device), 2 if gate else 1
    (x_m, x_k), (w_k, w_n) = templates.strides(x), templates.strides(weights[0])
    pointers = ", ".join(
        "(" + "".join(f"{prefix}{n}, " for n in range(len(weights))) + ")" for prefix in ("W", "B" if biases else "W")
    )
    n = widths[0] if gate else sum(widths)
    scalar = templates.is_scalar_arithmetic(dtype, tf32)
    vector = norm or is_vector_product(m, k, max(widths), (w_k, w_n), scalar)
    if vector:
        tile = tiles.vector_tile(m * n, k, together, dtype.itemsize, machine)
    else:
        joining = None if gate else cost_of_joining()
        tile = tiles.matrix_tile(m, n, k, together, dtype.itemsize, machine, joining=joining)
    ragged = any(width % tile.columns for width in widths)
    column_tiles = sum(tiles.ceil_div(width, tile.columns) for width in widths[: 1 if gate else None])
    result = f"result = {gate or 'first'}"
    if not vector:
        product = (
            f"first, second, row, column, inside = matrix_tile(X, {pointers}, {prefetched(weights)}, {m}, {widths}, "
            f"{k}, {x_m}, {x_k}, {w_k}, {w_n}, {bool(biases)}, {bool(gate)}, {tf32}, {tile.rows}, {tile.columns}, "
            f"{tile.depth}, {tile.splits}, {ragged}, {k % (tile.depth * tile.splits) != 0}, {machine.hopper})"
        )
        grid, regular = (tiles.ceil_div(m, tile.rows), column_tiles, tile.splits), len(weights) == 1 or not ragged
        return finish("matmul.matrix_tile", inputs, [product, result], (m, n), grid, tile, regular)
    still = all(templates.is_still(each.get_name()) for name, each in inputs.items() if name not in ("X", "SHIFT"))
    scales = ", ".join(name if name in inputs else "X" for name in ("GAIN", "SHIFT"))
    row = "tl.program_id(1)" if m > 1 else "0"
    body = [
        f"first, second, column, inside = vector_tile(X + {row} * {x_m}, {pointers}, {scales}, {widths}, {k}, {x_k}, "
        f"{w_n}, {bool(biases)}, {bool(gate)}, {norm}, {gain is not None}, {shift is not None}, {epsilon}, "
        f"{tile.columns}, {tile.depth}, {ragged or tile.depth != k}, {still}, {machine.hopper})",
        f"row = {row} + 0 * column",
    ]
    budget = _AHEAD_BYTES if machine.hopper else 0
    for index, each in enumerate(map(templates.in_memory, ahead or ())):
        if count := min(budget, dense_bytes(each)):
            inputs[f"AHEAD{index}"], budget = each, budget - count
            body.append(f"prefetch(AHEAD{index}, {count}, tl.program_id(0), {column_tiles})")
    return finish("matmul.vector_tile", inputs, [*body, result], (m, n), (column_tiles, m, 1), tile, regular=False)


def finish(
    function: str,
    inputs: dict[str, Any],
    body: list[str],
    size: tuple[int, int],
    grid: Sequence[int],
    tile: tiles.Tile,
    regular: bool = True,
) -> Any:
    """Stores a tile at (`row`, `column`), by way of float32 partial sums if K is split.

    `regular` says that the grid's second axis steps evenly through the columns.
    """
    device, dtype, shape = inputs["X"].get_device(), inputs["X"].get_dtype(), (tile.rows, tile.columns)
    if tile.splits == 1:
        columns = (
            f"tl.program_id(1) * {tile.columns} + tl.arange(0, {tile.columns})[None, :]"
            if regular and tile.columns <= 64
            else ""
        )
        layout = ir.FixedLayout(device, dtype, list(size))
        return templates.launch(function, inputs, body, layout, ("row", "column"), shape, grid, tile, columns=columns)
    layout = ir.FixedLayout(device, torch.float32, [tile.splits, *size])
    partials = templates.launch(
        function,
        inputs,
        [*body, "split = tl.program_id(2) + 0 * row"],
        layout,
        ("split", "row", "column"),
        shape,
        grid,
        tile,
    )
    return joined(partials, tile.splits, dtype)
