"""Attention's forward pass, where the queries are few."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import empty_strided, lowerings, register_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...kernels import tiles
from ..values import is_trained, library, typical
from . import ATTEND as OP
from . import templates

aten = torch.ops.aten

_SMALL_FLOPS = 2e9
_SMALL_FLOAT32_FLOPS = 2e8
_FEW_ROWS = 16
FEW_KEYS = 1024
_SKIP_BYTES = 4 << 20  # with less to read, waiting for the mask costs more than the blocks that it saves


def heads_last(like: torch.Tensor, width: int) -> torch.Tensor:
    """An empty tensor, laid out as the kernels' results are."""
    return like.new_empty(like.shape[0], like.shape[2], like.shape[1], width).transpose(1, 2)


torch.library.register_fake(OP, lambda q, k, v, *rest: heads_last(q, v.shape[3]), lib=library)


def is_supported(q: Any, k: Any, v: Any, mask: Any, scale: Any) -> bool:
    """The batch and the lengths may be dynamic."""
    if {q.dim(), k.dim(), v.dim()} != {4} or q.dtype not in templates.FLOATS:
        return False
    if not isinstance(scale, float | int | None) or not templates.is_addressable(q, k, v, mask):
        return False
    fixed = (q.shape[1], q.shape[3], k.shape[1], v.shape[1], v.shape[3])
    return (
        all(isinstance(n, int) for n in fixed)
        and k.shape[1] == v.shape[1]
        and q.shape[1] % k.shape[1] == 0
        and all(statically_known_true(each.shape[0] == q.shape[0]) for each in (k, v))
        and max(q.shape[3], v.shape[3]) <= 256
        and statically_known_true(k.shape[2] > 0)
        and templates.has_matrix_units(q)
    )


def flops(q: torch.Tensor, k: torch.Tensor) -> int:
    """At the sizes that were traced."""
    return 4 * typical(q.numel()) * typical(k.shape[2])


def applies(
    q: Any, k: Any, v: Any, mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, **more: Any
) -> bool:
    if dropout_p or is_trained(q, k, v, mask) or not is_supported(q, k, v, mask, more.get("scale")):
        return False
    if _are_few(q.shape[1] // k.shape[1] * q.shape[2]) or "attention" in templates.lacking.get():
        return True
    if not all(isinstance(n, int) for n in (*q.shape, k.shape[2])):
        # Many keys would be split, or would take cuDNN half as long.
        if not statically_known_true(k.shape[2] <= FEW_KEYS) or q.dtype not in templates.HALF:
            return False
    return flops(q, k) <= (_SMALL_FLOPS if q.dtype in templates.HALF else _SMALL_FLOAT32_FLOPS)


def _are_few(rows: Any) -> bool:
    return isinstance(rows, int | sympy.Integer) and bool(rows <= _FEW_ROWS)


def scale_of(q: torch.Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[3]) if scale is None else scale


def compute(
    q: Any, k: Any, v: Any, mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, **more: Any
) -> Any:
    return OP(q, k, v, mask, is_causal, scale_of(q, more.get("scale")))


class Operands(NamedTuple):
    inputs: dict[str, Any]
    arguments: str  # that the forward and the backward kernels all start with
    widths: tuple[int, int]  # of a key and of a value, in a tile


def _like_scores(operand: Any, q: Any, k: Any) -> Any:
    shape = [*templates.sizes(q)[:3], templates.sizes(k)[2]]
    return templates.in_memory(lowerings[aten.expand](ir.TensorBox(templates.in_memory(operand)), shape))


def _changes(steps: str, numbers: Sequence[float], names: Sequence[str]) -> str:
    """The kernel's last arguments."""
    places = itertools.count()
    listed = (
        f"({kind}, float('{number}'), {0 if kind in ('TIMES', 'TANH') else next(places)}), "
        for kind, number in zip(steps.split(), numbers, strict=True)
    )
    pointers, layouts = "".join(f"{x}, " for x in names), "".join(f"({templates.strides(x)}), " for x in names)
    return f"({''.join(listed)}), ({pointers}), ({layouts})"


def operands(
    q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float, dropout: float = 0.0, seed: Any = None
) -> Operands:
    given = {"Q": q, "K": k, "V": v, "SEED": seed}
    inputs = {name: templates.in_memory(each) for name, each in given.items() if each is not None}
    if mask is not None:
        inputs["MASK"] = _like_scores(mask, q, k)
    heads, d, kv_heads, dv = (int(node.get_size()[axis]) for node, axis in ((q, 1), (q, 3), (k, 1), (v, 3)))
    block_d, block_dv = (max(16, tiles.power_of_two(each)) for each in (d, dv))
    kind = 0 if mask is None else 1 if mask.get_dtype() == torch.bool else 2
    names = [name if name in inputs else "Q" for name in ("Q", "K", "V", "MASK", "SEED")]
    layouts = ", ".join(f"({templates.strides(name)})" for name in names[:4])
    arguments = (
        f"{', '.join(names)}, {layouts}, {templates.size('K', 2)}, {templates.size('Q', 2)}, {kv_heads}, "
        f"{heads // kv_heads}, {d}, {dv}, {block_d}, {block_dv}, {scale}, {causal}, {kind}, {dropout}, "
        f"{templates.precision(q.get_dtype())!r}, {templates.machine(q.get_device()).hopper}, beside, BM, BN"
    )
    return Operands(inputs, arguments, (block_d, block_dv))


def by_head(rows: Any, like: Any) -> Any:
    """A kernel's result, as [batch, heads, places, width]."""
    batch, heads, places, _ = templates.sizes(like)
    return lowerings[aten.permute](lowerings[aten.view](rows, [batch, places, heads, rows.get_size()[1]]), [0, 2, 1, 3])


def attend(
    q: Any, k: Any, v: Any, *settings: Any, saves: bool = False, steps: str = "", numbers: Any = (), extra: Any = ()
) -> tuple[Any, Any]:
    """The result. If it `saves` them, also each row's top score and weight, for which the keys stay whole."""
    inputs, arguments, widths = operands(q, k, v, *settings)
    extra = {f"EXTRA{index}": _like_scores(each, q, k) for index, each in enumerate(extra)}
    inputs |= extra
    (batch, _, queries, _), keys = templates.sizes(q), templates.sizes(k)[2]
    heads, d, kv_heads, dv = (int(node.get_size()[axis]) for node, axis in ((q, 1), (q, 3), (k, 1), (v, 3)))
    device, dtype, group = q.get_device(), q.get_dtype(), heads // kv_heads
    machine = templates.machine(device)
    typical_batch, typical_keys = map(V.graph.sizevars.optimization_hint, (batch, keys))
    width = max(widths), dtype.itemsize, machine
    if (batch * queries).is_number or _are_few(group * queries):
        planned = typical_keys if keys.is_number else max(typical_keys, 1024)  # a cache that is growing
        tile = tiles.attention_tile(typical_batch * kv_heads, int(group * queries), planned, *width)
        ladder: tiles.Ladder = ((tile._replace(splits=1) if saves else tile, 0),)
    else:
        ladder = tiles.attention_ladder(typical_keys if keys.is_number else FEW_KEYS, *width)
    tile = ladder[0][0]
    skip = "MASK" in inputs and typical_batch * kv_heads * typical_keys * (d + dv) * dtype.itemsize > _SKIP_BYTES
    body = [
        "result, top, weight, batch, query, head, column, real = "
        f"attention_tile({arguments}, {skip and not saves}, {tile.splits}, {_changes(steps, numbers, extra)})",
        f"inside = real & (column < {dv})",
        f"row = (batch * {templates.size('Q', 2)} + query) * {heads} + head",
    ]
    rows, statistics = batch * queries * heads, None
    if saves or tile.splits > 1:
        statistics = empty_strided([rows, tile.splits, 2], None, dtype=torch.float32, device=device)
        inputs["OUT_STATISTICS"] = templates.in_memory(statistics)
        body += [
            "split = tl.program_id(2) + 0 * row",
            f"tl.store(OUT_STATISTICS + (row * {tile.splits} + split) * 2, top, real)",
            f"tl.store(OUT_STATISTICS + (row * {tile.splits} + split) * 2 + 1, weight, real)",
        ]
    layout = ir.FixedLayout(device, dtype, [rows, dv])
    launch = functools.partial(
        templates.launch,
        "attention.attention_tile, TIMES, TANH, PLUS, FILL, KEEP",
        inputs,
        body,
        grid=(batch * kv_heads, templates.tiles_of(group * queries, tile.rows), tile.splits),
        tiles=[each for each, _ in ladder],
        rungs=[(most, ("_grid_0", templates.fewer(1, tile, each), 1)) for each, most in ladder],
        width=str(widths[1]),
    )
    if tile.splits == 1:
        return by_head(launch(layout, ("row", "column")), q), statistics
    totals = launch(ir.FixedLayout(device, torch.float32, [rows, tile.splits, dv]), ("row", "split", "column"))
    joined = _joined(
        templates.in_memory(totals), inputs["OUT_STATISTICS"], layout, widths[1], machine.hopper, not steps
    )
    return by_head(joined, q), None


@register_lowering(OP, type_promotion_kind=None)
def _lower(
    q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float, steps: str = "", numbers: Any = (), extra: Any = ()
) -> Any:
    return attend(q, k, v, mask, causal, scale, steps=steps, numbers=numbers, extra=extra)[0]


def _joined(totals: Any, statistics: Any, layout: Any, width: int, hopper: bool, zeros: bool) -> Any:
    rows, splits, dv = totals.get_size()
    body = [
        f"result, row, column, inside = join_splits(TOTALS, STATISTICS, {templates.size('TOTALS', 0)}, {dv}, {splits}, "
        f"BM, {tiles.power_of_two(int(splits))}, BN, {zeros}, {hopper}, beside)"
    ]
    inputs, tile = {"TOTALS": totals, "STATISTICS": statistics}, tiles.Tile(1, width, 1, warps=1)
    return templates.launch("attention.join_splits", inputs, body, layout, ("row", "column"), (rows, 1, 1), [tile])
