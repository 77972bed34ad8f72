"""A mixture of experts' grouped product, when it decodes: each of a few rows is multiplied by its own expert."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering

from ...kernels import tiles
from ..values import library
from . import matmul, templates

library.define("expert_matvec(Tensor x, Tensor weights, Tensor ends) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
OP = torch.ops.inductor_ext.expert_matvec.default
torch.library.register_fake(OP, lambda x, weights, ends: x.new_empty(x.shape[0], weights.shape[2]), lib=library)

_FEW_ROWS = 32


def applies(x: Any, weights: Any, ends: Any = None, bias: Any = None, out_dtype: Any = None) -> bool:
    """With more rows than experts, a matrix product would read each expert fewer times."""
    if ends is None or bias is not None or (x.dim(), weights.dim()) != (2, 3) or out_dtype not in (None, x.dtype):
        return False
    return (
        templates.is_static(x, weights, ends)
        and x.dtype in templates.FLOATS
        and 0 < x.shape[0] <= min(_FEW_ROWS, weights.shape[0])
        and templates.is_addressable(x, weights[0])
        and matmul.is_vector_product(1, *weights.shape[1:], weights.stride()[1:])  # type: ignore[call-arg]
    )


def compute(x: Any, weights: Any, ends: Any, bias: None = None, out_dtype: Any = None) -> torch.Tensor:
    return OP(x, weights, ends)


@register_lowering(OP, type_promotion_kind=None)
def _lower(x: Any, weights: Any, ends: Any) -> Any:
    x, weights, ends = map(templates.in_memory, (x, weights, ends))
    m, (experts, k, n) = int(x.get_size()[0]), map(int, weights.get_size())
    (x_m, x_k), (w_expert, _, w_n) = x.get_stride(), weights.get_stride()
    device, dtype = x.get_device(), x.get_dtype()
    machine = templates.machine(device)
    tile = tiles.vector_tile(m * n, k, 1, dtype.itemsize, machine)
    body = [
        f"expert = expert_of(ENDS, {ends.get_stride()[0]}, {experts}, {tiles.power_of_two(experts)}, "
        f"{machine.hopper}, beside)",
        f"result, _, column, inside = vector_tile(X + tl.program_id(1) * {x_m}, (W + expert * {w_expert},), (W,), "
        f"X, X, ({n},), {k}, {x_k}, {w_n}, False, False, 0, False, False, 0.0, BN, {tile.depth}, "
        f"{bool(n % tile.columns) or tile.depth != k}, False, False, 0)",
        "row = tl.program_id(1) + 0 * column",
    ]
    inputs, layout = {"X": x, "W": weights, "ENDS": ends}, ir.FixedLayout(device, dtype, [m, n])
    grid = tiles.ceil_div(n, tile.columns), m, 1
    return templates.launch("matmul.expert_of, vector_tile", inputs, body, layout, ("row", "column"), grid, [tile])
