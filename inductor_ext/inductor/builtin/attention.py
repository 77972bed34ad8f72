"""Attention without gradients, where the queries are few."""

import functools
import math
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import empty_strided, lowerings, register_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...kernels import tiles
from ..values import library, typical
from . import templates

aten = torch.ops.aten

library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale) -> Tensor",
    tags=(torch.Tag.flexible_layout,),
)
OP = torch.ops.inductor_ext.attention.default

_SMALL_FLOPS = 2e9
_SMALL_FLOAT32_FLOPS = 2e8
_FEW_ROWS = 16
_FEW_KEYS = 1024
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
    """The batch and the lengths may be dynamic. Those that were traced then decide."""
    operands = [each for each in (q, k, v, mask) if each is not None]
    if (
        dropout_p
        or (torch.is_grad_enabled() and any(each.requires_grad for each in operands))
        or not templates.is_addressable(*operands)
    ):
        return False
    if (
        {q.dim(), k.dim(), v.dim()} != {4}
        or q.dtype not in templates.FLOATS
        or not isinstance(scale, float | int | None)
    ):
        return False
    fixed = (q.shape[1], q.shape[3], k.shape[1], v.shape[1], v.shape[3])
    if not all(isinstance(n, int) for n in fixed) or k.shape[1] != v.shape[1]:
        return False
    if not all(statically_known_true(each.shape[0] == q.shape[0]) for each in (k, v)):
        return False
    keys = k.shape[2]
    if (
        max(q.shape[3], v.shape[3]) > 256
        or q.shape[1] % k.shape[1]
        or not statically_known_true(keys > 0)
        or not templates.has_matrix_units(q)
    ):
        return False
    if _are_few(q.shape[1] // k.shape[1] * q.shape[2]) or "attention" in templates.lacking.get():
        return True
    if not all(isinstance(n, int) for n in (*q.shape, keys)):
        # Many keys would be split, or would take cuDNN half as long.
        if not statically_known_true(keys <= _FEW_KEYS) or q.dtype not in templates.HALF:
            return False
    flops = 4 * typical(q.numel()) * typical(keys)
    return flops <= (_SMALL_FLOPS if q.dtype in templates.HALF else _SMALL_FLOAT32_FLOPS)


def _are_few(rows: Any) -> bool:
    return isinstance(rows, int | sympy.Integer) and bool(rows <= _FEW_ROWS)


def compute(
    q: Any, k: Any, v: Any, mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, **more: Any
) -> Any:
    scale = more.get("scale")
    return OP(q, k, v, mask, is_causal, 1 / math.sqrt(q.shape[3]) if scale is None else scale)


@register_lowering(OP, type_promotion_kind=None)
def _lower(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float) -> Any:
    inputs = {"Q": templates.in_memory(q), "K": templates.in_memory(k), "V": templates.in_memory(v)}
    (batch, _, queries, _), keys = templates.sizes(q), templates.sizes(k)[2]
    heads, d, kv_heads, dv = (int(node.get_size()[axis]) for node, axis in ((q, 1), (q, 3), (k, 1), (v, 3)))
    if mask is not None:
        inputs["MASK"] = templates.in_memory(
            lowerings[aten.expand](ir.TensorBox(templates.in_memory(mask)), [batch, heads, queries, keys])
        )
    device, dtype, group = q.get_device(), q.get_dtype(), heads // kv_heads
    machine = templates.machine(device)
    block_d, block_dv = (max(16, tiles.power_of_two(each)) for each in (d, dv))
    typical_batch, typical_keys = map(V.graph.sizevars.optimization_hint, (batch, keys))
    width = max(block_d, block_dv), dtype.itemsize, machine
    if (batch * queries).is_number or _are_few(group * queries):
        planned = typical_keys if keys.is_number else max(typical_keys, 1024)  # a cache that is growing
        ladder: tiles.Ladder = (
            (tiles.attention_tile(typical_batch * kv_heads, int(group * queries), planned, *width), 0),
        )
    else:
        ladder = tiles.attention_ladder(typical_keys if keys.is_number else _FEW_KEYS, *width)
    tile = ladder[0][0]
    kind = 0 if mask is None else 1 if mask.get_dtype() == torch.bool else 2
    skip = bool(kind) and typical_batch * kv_heads * typical_keys * (d + dv) * dtype.itemsize > _SKIP_BYTES
    names = ["Q", "K", "V", "MASK" if kind else "Q"]
    layouts, length = ", ".join(f"({templates.strides(name)})" for name in names), templates.size("Q", 2)
    body = [
        f"result, top, weight, batch, query, head, column, real = attention_tile({', '.join(names)}, {layouts}, "
        f"{templates.size('K', 2)}, {kv_heads}, {group}, {length}, {d}, {dv}, {scale}, {causal}, {kind}, {skip}, "
        f"BM, BN, {block_d}, {block_dv}, {tile.splits}, {templates.precision(dtype)!r}, {machine.hopper}, beside)",
        f"inside = real & (column < {dv})",
        f"row = (batch * {length} + query) * {heads} + head",
    ]
    rows = batch * queries * heads
    layout = ir.FixedLayout(device, dtype, [rows, dv])
    attend = functools.partial(
        templates.launch,
        "attention.attention_tile",
        grid=(batch * kv_heads, templates.tiles_of(group * queries, tile.rows), tile.splits),
        tiles=[each for each, _ in ladder],
        rungs=[
            templates.Rung(most, ("_grid_0", templates.fewer(1, tile, each), 1), each.warps, each.stages)
            for each, most in ladder
        ],
        width=str(block_dv),
    )
    if tile.splits == 1:
        result = attend(inputs, body, layout, ("row", "column"))
    else:
        statistics = empty_strided([rows, tile.splits, 2], None, dtype=torch.float32, device=device)
        inputs["OUT_STATISTICS"] = statistics = templates.in_memory(statistics)
        body += [
            "split = tl.program_id(2) + 0 * row",
            f"tl.store(OUT_STATISTICS + (row * {tile.splits} + split) * 2, top, real)",
            f"tl.store(OUT_STATISTICS + (row * {tile.splits} + split) * 2 + 1, weight, real)",
        ]
        partial = ir.FixedLayout(device, torch.float32, [rows, tile.splits, dv])
        totals = attend(inputs, body, partial, ("row", "split", "column"))
        result = _joined(templates.in_memory(totals), statistics, layout, block_dv, machine.hopper)
    return lowerings[aten.permute](lowerings[aten.view](result, [batch, queries, heads, dv]), [0, 2, 1, 3])


def _joined(totals: Any, statistics: Any, layout: Any, width: int, hopper: bool) -> Any:
    rows, splits, dv = totals.get_size()
    body = [
        f"result, row, column, inside = join_splits(TOTALS, STATISTICS, {templates.size('TOTALS', 0)}, {dv}, {splits}, "
        f"BM, {tiles.power_of_two(int(splits))}, BN, {hopper}, beside)"
    ]
    inputs, tile = {"TOTALS": totals, "STATISTICS": statistics}, tiles.Tile(1, width, 1, warps=1)
    return templates.launch("attention.join_splits", inputs, body, layout, ("row", "column"), (rows, 1, 1), [tile])
