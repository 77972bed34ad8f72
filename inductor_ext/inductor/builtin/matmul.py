"""Matrix products small enough that the launch, or the weight's bandwidth, bounds them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings, register_lowering, to_dtype
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...kernels import tiles
from .. import interception
from ..values import library, typical
from . import MATMUL as OP
from . import epilogues, templates

aten = torch.ops.aten

LONGEST_ROW = 16384  # that the vector kernel holds in registers
_SMALL_FLOPS = 1.7e9  # beyond this cuBLAS wins, even with a kernel after it for the epilogue
HANDICAP = {"native": 1.0, "thirds": 1.3, "tf32": 3.0}  # how much sooner the libraries win, for each precision
_SHALLOW = 1024  # a product no deeper than this loses less to cuBLAS than a pass over its result takes
_UNCACHED = 1 << 24  # elements of a result, which that pass then reads from memory
_TINY_ON_CPU = 1 << 14  # multiplications, which take less time than a call of the BLAS
_REREAD_BYTES = 12 << 20
_FEW_ROWS = 64
_PREFETCH_BYTES = 16 << 20
_AHEAD_BYTES = 16 << 20
_LAUNCH = 1.3  # microseconds


@torch.library.register_fake(OP, lib=library)
def _fake(
    x: torch.Tensor, weights: list[torch.Tensor], biases: Any, tf32: bool, gate: str = "", *rest: Any, **more: Any
) -> torch.Tensor:
    return x.new_empty(x.shape[0], weights[0].shape[1] if gate else sum(each.shape[1] for each in weights))


def is_vector_product(m: Any, k: int, n: int, weight_strides: Sequence[int], precision: str = "native") -> bool:
    """In full float32 a few rows are quickest one by one, each reading the weights from the cache."""
    if not isinstance(m, int | sympy.Integer):
        return False
    few = m == 1 or (precision == "thirds" and m <= _FEW_ROWS and 4 * m * n * k <= _REREAD_BYTES)
    return bool(few and k <= LONGEST_ROW and weight_strides[0] == 1)


def applies(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> bool:
    """The number of rows may be dynamic. The one that was traced then decides."""
    x, weight = operands[-2:]
    if (alpha, beta) != (1, 1) or x.dtype not in templates.FLOATS or not templates.is_addressable(*operands):
        return False
    if x.dim() == 3:  # a batch that shares its weight
        is_shared = templates.is_one(x.shape[0]) or statically_known_true(weight.stride(0) == 0)
        return is_shared and statically_known_true(x.shape[2] > 1) and applies(x.flatten(0, 1), weight[0])
    if not templates.is_static(weight) or not templates.has_matrix_units(x):
        return False
    m, (k, n) = typical(x.shape[0]), weight.shape
    if m * n >= templates.INDEX_LIMIT // 8 or not templates.is_indexable(x.shape[0] * n) or n > 16 * 65535:
        return False
    precision = templates.precision(x.dtype, templates.allows_tf32(x.dtype, "matmul"))
    if is_vector_product(x.shape[0], k, n, weight.stride(), precision) or "matmul" in templates.lacking.get():
        return True
    if k > 64 * n + 4096:  # too few tiles to fill the GPU
        return False
    vectorised = all(map(_is_vectorised, (x, weight)))
    if not isinstance(x.shape[0], int) and not (vectorised and x.dtype in templates.HALF):
        return False  # with many rows these would lose by far
    flops = 2 * m * n * k * (1 if vectorised else 30) * HANDICAP[precision]
    if not vectorised or x.dtype == torch.float32:
        return flops <= _SMALL_FLOPS
    return flops <= _SMALL_FLOPS or m <= _FEW_ROWS or (k <= _SHALLOW and m * n >= _UNCACHED and _is_activated())


def _followers(node: Node) -> list[Node]:
    """What uses a product's result, directly or by way of pointwise ops and views."""
    found = list(node.users)
    for user in found:
        op = user.target
        is_light = isinstance(op, torch._ops.OpOverload) and (
            torch.Tag.pointwise in op.tags or op.is_view or op.namespace == "prims"
        )
        if is_light and len(found) < 32:
            found += user.users
    return found


def _is_activated() -> bool:
    """Whether a GELU follows, and nothing needs the product itself. That saves writing it, and reading it again."""
    node = interception.active.get().node
    if node is None or any(each.name.startswith("tangents") for each in node.graph.find_nodes(op="placeholder")):
        return False
    followers = _followers(node)
    return any(each.target in epilogues.FUNCTIONS for each in followers) and not any(map(_is_norm, followers))


def _is_norm(node: Node) -> bool:
    return node.target in (aten.var_mean.correction, aten.mean.dim)


def _is_vectorised(matrix: torch.Tensor) -> bool:
    pairs = matrix.stride(), matrix.stride()[::-1]
    return any(
        templates.is_one(inner) and statically_known_true(outer * matrix.itemsize % 16 == 0) for inner, outer in pairs
    )


def compute(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    *bias, x, weight = operands
    if x.dim() == 3:
        return compute(x.flatten(0, 1), weight[0]).unflatten(0, x.shape[:2])
    inside = [each for each in bias if each.dim() == 1 and each.shape == weight.shape[1:] and each.stride() == (1,)]
    result = OP(x, [weight], inside, templates.allows_tf32(x.dtype, "matmul"))
    return result + bias[0] if bias and not inside else result


def is_tiny(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> bool:
    x, weight = operands[-2:]
    plain = (alpha, beta) == (1, 1) and x.dtype in (torch.float32, torch.float64) and templates.is_static(*operands)
    return plain and 0 < x.numel() * weight.shape[1] <= _TINY_ON_CPU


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
    return 0.0 if any(map(_is_norm, _followers(V.graph.current_node))) else _LAUNCH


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
    m, k, widths = templates.sizes(x)[0], int(x.get_size()[1]), tuple(int(each.get_size()[1]) for each in weights)
    layouts = {tuple(each.get_stride()) for each in weights}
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
    w_k, w_n = map(int, weights[0].get_stride())
    pointers = ", ".join(
        "(" + "".join(f"{prefix}{n}, " for n in range(len(weights))) + ")" for prefix in ("W", "B" if biases else "W")
    )
    n = widths[0] if gate else sum(widths)
    precision = templates.precision(dtype, tf32)
    result = f"result = {gate or 'first'}"

    def column_tiles(tile: tiles.Tile) -> int:
        return sum(tiles.ceil_div(width, tile.columns) for width in widths[: 1 if gate else None])

    def is_ragged(tile: tiles.Tile) -> bool:
        return any(width % tile.columns for width in widths)

    if not (norm or is_vector_product(m, k, max(widths), (w_k, w_n), precision)):
        ladder = ladder_for(m, tiles.Product(n, k, together, dtype.itemsize, machine, precision), splits=not gate)
        chosen = [tile for tile, _ in ladder]
        product = (
            f"first, second, row, column, inside = matrix_tile(X, {pointers}, {prefetched(weights)}, "
            f"{templates.size('X', 0)}, {widths}, {k}, {templates.strides('X')}, {w_k}, {w_n}, {bool(biases)}, "
            f"{bool(gate)}, {precision!r}, BM, BN, {templates.by_rung(each.depth for each in chosen)}, "
            f"{chosen[0].splits}, {templates.by_rung(map(is_ragged, chosen))}, "
            f"{templates.by_rung(k % (each.depth * each.splits) != 0 for each in chosen)}, {machine.hopper}, beside)"
        )
        regular = len(weights) == 1 or not any(map(is_ragged, chosen))
        return finish("matrix_tile", inputs, [product, result], (m, n), ladder, column_tiles, regular)
    m, (x_m, x_k) = int(m), (f"({{{{stride('X', {axis})}}}})" for axis in (0, 1))
    tile = tiles.vector_tile(m * n, k, together, dtype.itemsize, machine)
    still = all(templates.is_still(each.get_name()) for name, each in inputs.items() if name not in ("X", "SHIFT"))
    scales = ", ".join(name if name in inputs else "X" for name in ("GAIN", "SHIFT"))
    row = "tl.program_id(1)" if m > 1 else "0"
    body = [
        f"first, second, column, inside = vector_tile(X + {row} * {x_m}, {pointers}, {scales}, {widths}, {k}, {x_k}, "
        f"{w_n}, {bool(biases)}, {bool(gate)}, {norm}, {gain is not None}, {shift is not None}, {epsilon}, "
        f"{tile.columns}, {tile.depth}, {is_ragged(tile) or tile.depth != k}, {still}, {machine.hopper}, beside)",
        f"row = {row} + 0 * column",
    ]
    budget = _AHEAD_BYTES if machine.hopper else 0
    for index, each in enumerate(map(templates.in_memory, ahead or ())):
        if count := min(budget, dense_bytes(each)):
            inputs[f"AHEAD{index}"], budget = each, budget - count
            body.append(f"prefetch(AHEAD{index}, {count}, tl.program_id(0), {column_tiles(tile)})")
    layout, grid = ir.FixedLayout(device, dtype, [m, n]), (column_tiles(tile), m, 1)
    return templates.launch("matmul.vector_tile", inputs, [*body, result], layout, ("row", "column"), grid, [tile])


def ladder_for(m: Any, product: tiles.Product, *, splits: bool = True) -> tiles.Ladder:
    """With a dynamic number of rows K stays whole: partial sums of many rows would take much memory."""
    if m.is_number:
        return ((tiles.matrix_tile(int(m), product, cost_of_joining() if splits else None), 0),)
    ranges = {each: V.graph.sizevars.shape_env.var_to_range[each] for each in m.free_symbols}
    ends = (
        m.xreplace({x: sympy.Integer(min(max(getattr(bounds, end), 1), 1 << 20)) for x, bounds in ranges.items()})
        for end in ("lower", "upper")
    )
    fewest, most = sorted(max(1, int(each)) for each in ends)  # the last tile takes any number, should these be wrong
    return tiles.matrix_ladder(fewest, most, product)


def finish(
    function: str,
    inputs: dict[str, Any],
    body: list[str],
    size: tuple[Any, int],
    ladder: tiles.Ladder,
    column_tiles: Callable[[tiles.Tile], int],
    regular: bool,
) -> Any:
    """Stores a tile at (`row`, `column`), by way of float32 partial sums if K is split.

    `regular` says that the grid's second axis steps evenly through the columns.
    """
    device, dtype, (first, _) = inputs["X"].get_device(), inputs["X"].get_dtype(), ladder[0]
    rungs = [
        (most // first.rows * column_tiles(first), (templates.fewer(0, first, tile), column_tiles(tile), 1))
        for tile, most in ladder
    ]
    grid = templates.tiles_of(size[0], first.rows), column_tiles(first), first.splits
    launch = functools.partial(
        templates.launch, f"matmul.place, {function}", inputs, grid=grid, tiles=[x for x, _ in ladder], rungs=rungs
    )
    if first.splits == 1:
        columns = "place(BM)[1] * BN + tl.arange(0, BN)[None, :]" if regular else ""
        return launch(body, ir.FixedLayout(device, dtype, list(size)), ("row", "column"), columns=columns)
    layout = ir.FixedLayout(device, torch.float32, [first.splits, *size])
    partials = launch([*body, "split = tl.program_id(2) + 0 * row"], layout, ("split", "row", "column"))
    return joined(partials, first.splits, dtype)
