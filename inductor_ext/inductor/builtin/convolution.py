"""Two-dimensional convolutions of small batches."""

import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings, register_lowering
from torch._inductor.virtualized import ops

from ...kernels import tiles
from .. import foreign
from . import matmul, templates

aten = torch.ops.aten
Pair = Sequence[int]

_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation"
foreign.library.define(f"convolution({_ARGUMENTS}, bool tf32) -> Tensor", tags=(torch.Tag.flexible_layout,))
foreign.library.define(f"depthwise({_ARGUMENTS}) -> Tensor", tags=(torch.Tag.flexible_layout,))

_SMALL_FLOPS = 2e9
_SMALL_DEPTHWISE = 3e7  # multiplications


def _pairs(*values: Pair) -> list[tuple[int, int]]:
    return [(each[0], each[-1]) for each in values]


def _output_size(size: Pair, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> tuple[int, ...]:
    return tuple((size[n] + 2 * padding[n] - dilation[n] * (kernel[n] - 1) - 1) // stride[n] + 1 for n in (0, 1))


def _fake(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Pair, padding: Pair, dilation: Pair, *rest: Any
) -> torch.Tensor:
    size = _output_size(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    return x.new_empty(x.shape[0], *size, weight.shape[0]).permute(0, 3, 1, 2)


for _name in ("convolution", "depthwise"):
    torch.library.register_fake(f"inductor_ext::{_name}", _fake, lib=foreign.library)


def _multiplications(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Pair, padding: Pair, dilation: Pair, transposed: bool
) -> float:
    """Infinite for a convolution that these kernels do not take."""
    known = all(isinstance(n, int) for n in (*stride, *padding, *dilation)) and templates.is_static(x, weight, bias)
    if transposed or x.dim() != 4 or x.dtype not in templates.FLOATS or not known:
        return float("inf")
    height, width = _output_size(x.shape[2:], weight.shape[2:], *_pairs(stride, padding, dilation))
    return x.shape[0] * height * width * weight.numel()


def applies(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: Any,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    transposed: bool,
    _: Pair,
    groups: int,
) -> bool:
    if templates.is_scalar_arithmetic(x.dtype, templates.allows_tf32(x.dtype, "conv")):
        return False
    limit = _SMALL_FLOPS / (1 if x.shape[1] % 8 == 0 else 4)
    return (
        groups == 1
        and 2 * _multiplications(x, weight, bias, stride, padding, dilation, transposed) <= limit
        and templates.has_matrix_units(x)
    )


def compute(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Pair, padding: Pair, dilation: Pair, *rest: Any
) -> torch.Tensor:
    return torch.ops.inductor_ext.convolution(
        x, weight, bias, *_pairs(stride, padding, dilation), templates.allows_tf32(x.dtype, "conv")
    )


def is_small_depthwise(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: Any,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    transposed: bool,
    _: Pair,
    groups: int,
) -> bool:
    small = _multiplications(x, weight, bias, stride, padding, dilation, transposed) <= _SMALL_DEPTHWISE
    return small and 1 < groups == x.shape[1] == weight.shape[0] and weight[0].numel() <= 49


def compute_depthwise(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Pair, padding: Pair, dilation: Pair, *rest: Any
) -> torch.Tensor:
    return torch.ops.inductor_ext.depthwise(x, weight, bias, *_pairs(stride, padding, dilation))


def _channels_last(node: Any) -> Any:
    _, channels, height, width = node.get_size()
    return templates.in_memory(
        ir.ExternKernel.require_exact_strides(node, [height * width * channels, 1, width * channels, channels])
    )


@register_lowering(torch.ops.inductor_ext.convolution.default, type_promotion_kind=None)
def _lower(x: Any, weight: Any, bias: Any, stride: Pair, padding: Pair, dilation: Pair, tf32: bool) -> Any:
    inputs = {"X": _channels_last(x), "W": _channels_last(weight)}
    if bias is not None:
        inputs["BIAS"] = templates.in_memory(ir.ExternKernel.require_contiguous(bias))
    (batch, channels, *size), (n, _, *kernel) = (map(int, each.get_size()) for each in (x, weight))
    out = _output_size(size, kernel, stride, padding, dilation)
    m, k, machine = batch * out[0] * out[1], channels * kernel[0] * kernel[1], templates.machine(x.get_device())
    tile = tiles.matrix_tile(
        m, n, k, 1, x.get_dtype().itemsize, machine, joining=matmul.cost_of_joining(), run=channels
    )
    shapes = map(tuple, (size, out, kernel, stride, padding, dilation))
    constants = (
        *matmul.prefetched([inputs["W"]]),
        m,
        n,
        channels,
        *shapes,
        bias is not None,
        tf32,
        *tile[:4],
        machine.hopper,
    )
    body = [
        f"result, row, column, inside = convolution_tile(X, W, {'W' if bias is None else 'BIAS'}, {str(constants)[1:]}"
    ]
    grid = (tiles.ceil_div(m, tile.rows), tiles.ceil_div(n, tile.columns), tile.splits)
    pixels = matmul.finish("matmul.convolution_tile", inputs, body, (m, n), grid, tile)
    return lowerings[aten.permute](lowerings[aten.view](pixels, [batch, *out, n]), [0, 3, 1, 2])


@register_lowering(torch.ops.inductor_ext.depthwise.default, type_promotion_kind=None)
def _lower_depthwise(x: Any, weight: Any, bias: Any, stride: Pair, padding: Pair, dilation: Pair) -> Any:
    """A pointwise kernel with a load for each tap, which Inductor fuses with what follows."""
    load, load_weight = _channels_last(x).make_loader(), weight.make_loader()
    load_bias = None if bias is None else bias.make_loader()
    (batch, channels, *size), kernel = map(int, x.get_size()), [int(n) for n in weight.get_size()[2:]]

    def wide(value: Any) -> Any:
        return ops.to_dtype(value, torch.float32)

    def pixel(index: Sequence[Any]) -> Any:
        image, *place, channel = index
        total = wide(load_bias([channel])) if load_bias else ops.constant(0.0, torch.float32)
        for tap in itertools.product(*map(range, kernel)):
            at = [place[n] * stride[n] + tap[n] * dilation[n] - padding[n] for n in (0, 1)]
            inside = ops.constant(True, torch.bool)
            for n in (n for n in (0, 1) if padding[n]):
                position = ops.index_expr(at[n], torch.int32)
                inside &= ops.ge(position, ops.constant(0, torch.int32)) & ops.lt(
                    position, ops.constant(size[n], torch.int32)
                )
            value = ops.masked(inside, lambda at=at: load([image, channel, *at]), 0.0)
            total += wide(value) * wide(load_weight([channel, sympy.S.Zero, *map(sympy.Integer, tap)]))
        return ops.to_dtype(total, x.get_dtype())

    ranges = [sympy.Integer(n) for n in (batch, *_output_size(size, kernel, stride, padding, dilation), channels)]
    result = ir.Pointwise.create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=pixel, ranges=ranges)
    result.realize()
    return lowerings[aten.permute](result, [0, 3, 1, 2])
