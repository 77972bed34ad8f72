"""Attention without gradients, where the queries are few."""

import functools
import math
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import empty_strided, lowerings, register_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ...kernels import tiles
from ..values import library
from . import templates

aten = torch.ops.aten

library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale) -> Tensor",
    tags=(torch.Tag.flexible_layout,),
)
OP = torch.ops.inductor_ext.attention.default

_SMALL_FLOPS = 2e9
_SMALL_FLOPS_WITHOUT_MATRIX_UNITS = 4e6
_FEW_ROWS = 16
_SKIP_BYTES = 4 << 20  # with less to read, waiting for the mask costs more than the blocks that it saves


@torch.library.register_fake("inductor_ext::attention", lib=library)
def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> torch.Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


def applies(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> bool:
    """The number of keys may be dynamic."""
    operands = [each for each in (q, k, v, mask) if each is not None]
    if (
        dropout_p
        or (torch.is_grad_enabled() and any(each.requires_grad for each in operands))
        or free_unbacked_symbols(operands)
    ):
        return False
    if (
        {q.dim(), k.dim(), v.dim()} != {4}
        or q.dtype not in templates.FLOATS
        or not isinstance(scale, float | int | None)
    ):
        return False
    fixed = (*q.shape, *k.shape[:2], *v.shape[:2], v.shape[3])
    if not all(isinstance(n, int) and n for n in fixed) or k.shape[:2] != v.shape[:2] or k.shape[0] != q.shape[0]:
        return False
    keys = k.shape[2]
    if (
        max(q.shape[3], v.shape[3]) > 256
        or q.shape[1] % k.shape[1]
        or not statically_known_true(keys > 0)
        or not templates.has_matrix_units(q)
    ):
        return False
    reaches = (templates.reach(each.shape, each.stride()) for each in operands)
    if any(isinstance(each, int) and each >= templates.INDEX_LIMIT for each in reaches):
        return False
    if q.shape[1] // k.shape[1] * q.shape[2] <= _FEW_ROWS or "attention" in templates.lacking.get():
        return True
    return isinstance(keys, int) and 4 * q.numel() * keys <= (
        _SMALL_FLOPS if q.dtype in templates.HALF else _SMALL_FLOPS_WITHOUT_MATRIX_UNITS
    )


def compute(
    q: Any, k: Any, v: Any, mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, **more: Any
) -> Any:
    scale = more.get("scale")
    return OP(q, k, v, mask, is_causal, 1 / math.sqrt(q.shape[3]) if scale is None else scale)


@register_lowering(OP, type_promotion_kind=None)
def _lower(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float) -> Any:
    inputs = {"Q": templates.in_memory(q), "K": templates.in_memory(k), "V": templates.in_memory(v)}
    batch, heads, queries, d = map(int, q.get_size())
    kv_heads, keys, dv = int(k.get_size()[1]), k.get_size()[2], int(v.get_size()[3])
    if mask is not None:
        inputs["MASK"] = templates.in_memory(
            lowerings[aten.expand](ir.TensorBox(templates.in_memory(mask)), [batch, heads, queries, keys])
        )
    device, dtype, group = q.get_device(), q.get_dtype(), heads // kv_heads
    machine = templates.machine(device)
    block_d, block_dv = (max(16, tiles.power_of_two(each)) for each in (d, dv))
    typical = V.graph.sizevars.optimization_hint(keys)
    planned = typical if keys.is_number else max(typical, 1024)  # a cache that is growing
    tile = tiles.attention_tile(
        batch * kv_heads, group * queries, planned, max(block_d, block_dv), dtype.itemsize, machine
    )
    kind = 0 if mask is None else 1 if mask.get_dtype() == torch.bool else 2
    skip = bool(kind) and batch * kv_heads * typical * (d + dv) * dtype.itemsize > _SKIP_BYTES
    names = ["Q", "K", "V", "MASK" if kind else "Q"]
    layouts = ", ".join(f"({{{{stride({name!r})}}}})" for name in names)
    body = [
        f"result, top, weight, batch, query, head, column, real = attention_tile({', '.join(names)}, {layouts}, "
        f"{{{{size('K', 2)}}}}, {kv_heads}, {group}, {queries}, {d}, {dv}, {scale}, {causal}, {kind}, {skip}, "
        f"{tile.rows}, {tile.columns}, {block_d}, {block_dv}, {tile.splits}, {machine.hopper})",
        f"inside = real & (column < {dv})",
        f"row = (batch * {queries} + query) * {heads} + head",
    ]
    rows, shape = batch * queries * heads, (tile.rows, block_dv)
    grid = (batch * kv_heads, tiles.ceil_div(group * queries, tile.rows), tile.splits)
    layout = ir.FixedLayout(device, dtype, [rows, dv])
    attend = functools.partial(templates.launch, "attention.attention_tile", shape=shape, grid=grid, tile=tile)
    if tile.splits == 1:
        result = attend(inputs, body, layout, ("row", "column"))
    else:
        statistics = empty_strided([rows, tile.splits, 2], None, dtype=torch.float32, device=device)
        inputs["STATISTICS"] = statistics = templates.in_memory(statistics)
        body += [
            "split = tl.program_id(2) + 0 * row",
            f"tl.store(STATISTICS + (row * {tile.splits} + split) * 2, top, real)",
            f"tl.store(STATISTICS + (row * {tile.splits} + split) * 2 + 1, weight, real)",
        ]
        partial = ir.FixedLayout(device, torch.float32, [rows, tile.splits, dv])
        totals = attend(inputs, body, partial, ("row", "split", "column"), written=[statistics])
        result = _joined(templates.in_memory(totals), statistics, layout, block_dv, machine.hopper)
    return lowerings[aten.permute](lowerings[aten.view](result, [batch, queries, heads, dv]), [0, 2, 1, 3])


def _joined(totals: Any, statistics: Any, layout: Any, width: int, hopper: bool) -> Any:
    rows, splits, dv = map(int, totals.get_size())
    body = [
        f"result, row, column, inside = join_splits(TOTALS, STATISTICS, {rows}, {dv}, {splits}, 1, "
        f"{tiles.power_of_two(splits)}, {width}, {hopper})"
    ]
    inputs, tile = {"TOTALS": totals, "STATISTICS": statistics}, tiles.Tile(1, width, 1, warps=1)
    return templates.launch(
        "attention.join_splits", inputs, body, layout, ("row", "column"), (1, width), (rows, 1, 1), tile
    )
