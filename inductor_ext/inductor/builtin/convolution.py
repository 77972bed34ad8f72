"""One- and two-dimensional convolutions of small batches."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings, register_lowering
from torch.utils._sympy.functions import FloorDiv

from ...kernels import tiles
from ..values import library, typical
from . import matmul, templates

aten = torch.ops.aten
Pair = Sequence[int]

_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation"
library.define(f"convolution({_ARGUMENTS}, bool tf32) -> Tensor", tags=(torch.Tag.flexible_layout,))
library.define(f"depthwise({_ARGUMENTS}) -> Tensor", tags=(torch.Tag.flexible_layout,))
OP = torch.ops.inductor_ext.convolution.default
DEPTHWISE = torch.ops.inductor_ext.depthwise.default

_SMALL_FLOPS = 2e9
_MOST_GROUPS = 256
_SMALL_DEPTHWISE = 3e7  # multiplications
_MOST_TAPS = 64  # of a depthwise window, whose weights a program keeps in registers


def _pairs(*values: Pair) -> list[tuple[int, int]]:
    return [(each[0], each[-1]) for each in values]


def _output_size(size: Sequence[Any], kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> tuple[Any, ...]:
    divide = FloorDiv if isinstance(size[0], sympy.Expr) else operator.floordiv
    return tuple(divide(size[n] + 2 * padding[n] - dilation[n] * (kernel[n] - 1) - 1, stride[n]) + 1 for n in (0, 1))


def _fake(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Pair, padding: Pair, dilation: Pair, *rest: Any
) -> torch.Tensor:
    size = _output_size(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    return x.new_empty(x.shape[0], *size, weight.shape[0]).permute(0, 3, 1, 2)


for _name in ("convolution", "depthwise"):
    torch.library.register_fake(f"inductor_ext::{_name}", _fake, lib=library)


class _Call(NamedTuple):
    """The arguments of aten.convolution."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: Pair
    padding: Pair
    dilation: Pair
    transposed: bool
    output_padding: Pair
    groups: int

    def planar(self) -> tuple[Any, ...]:
        """The arguments of our ops. A line is an image of one row."""
        if self.x.dim() == 4:
            return (*self[:3], *_pairs(self.stride, self.padding, self.dilation))
        x, weight = self.x.unsqueeze(2), self.weight.unsqueeze(2)
        return x, weight, self.bias, (1, self.stride[0]), (0, self.padding[0]), (1, self.dilation[0])

    def multiplications(self) -> float:
        """At the sizes that were traced. Infinite for a convolution that these kernels do not take."""
        known = all(isinstance(n, int) for n in (*self.stride, *self.padding, *self.dilation, self.groups))
        taken = not self.transposed and self.x.dim() in (3, 4) and self.x.dtype in templates.FLOATS
        if not (known and taken and templates.is_static(self.weight) and templates.is_addressable(*self[:3])):
            return float("inf")
        x, weight, _, *steps = self.planar()
        pixels = x.shape[0] * math.prod(_output_size(x.shape[2:], weight.shape[2:], *steps))
        return typical(pixels) * weight.numel() if templates.is_indexable(pixels * len(weight)) else float("inf")

    def run(self, op: Any, *more: Any) -> torch.Tensor:
        result = op(*self.planar(), *more)
        return result if self.x.dim() == 4 else result.squeeze(2)


def applies(*args: Any) -> bool:
    call = _Call(*args)
    if "convolution" in templates.lacking.get():
        return math.isfinite(call.multiplications()) and not is_small_depthwise(*args)
    precision = templates.precision(call.x.dtype, templates.allows_tf32(call.x.dtype, "conv"))
    flops = 2 * call.multiplications() * matmul.HANDICAP[precision]
    if flops > _SMALL_FLOPS or not templates.has_matrix_units(call.x):
        return False
    channels = call.weight.shape[1]
    is_stem = call.groups == 1 and channels <= 4 and call.x.dtype in templates.HALF  # which cuDNN pads first
    if not templates.is_static(call.x):  # the others would lose by far if it grew
        return (is_stem or (channels % 8 == 0 and call.groups == 1)) and call.x.dtype in templates.HALF
    vectorised = channels % 8 == 0 and call.groups <= _MOST_GROUPS
    return vectorised or is_stem or (call.groups == 1 and flops <= _SMALL_FLOPS / 2.5)


def compute(*args: Any) -> torch.Tensor:
    call = _Call(*args)
    return call.run(OP, templates.allows_tf32(call.x.dtype, "conv"))


def is_small_depthwise(*args: Any) -> bool:
    call = _Call(*args)
    small = call.multiplications() <= (1e18 if "convolution" in templates.lacking.get() else _SMALL_DEPTHWISE)
    fits = math.prod(call.weight.shape[2:]) <= _MOST_TAPS
    return small and 1 < call.groups == call.x.shape[1] == len(call.weight) and fits


def compute_depthwise(*args: Any) -> torch.Tensor:
    return _Call(*args).run(DEPTHWISE)


def _channels_last(node: Any) -> Any:
    _, channels, height, width = node.get_size()
    return templates.in_memory(
        ir.ExternKernel.require_exact_strides(node, [height * width * channels, 1, width * channels, channels])
    )


def _shapes(kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> str:
    """The pairs that both kernels take, from SIZE to DILATION."""
    given = [templates.size("X", axis) for axis in (2, 3)]
    made = (f"({given[n]} + {2 * padding[n] - dilation[n] * (kernel[n] - 1) - 1}) // {stride[n]} + 1" for n in (0, 1))
    return ", ".join("({}, {})".format(*each) for each in (given, made, kernel, stride, padding, dilation))


@register_lowering(OP, type_promotion_kind=None)
def _lower(x: Any, weight: Any, bias: Any, stride: Pair, padding: Pair, dilation: Pair, tf32: bool) -> Any:
    inputs = {"X": _channels_last(x), "W": _channels_last(weight)}
    if bias is not None:
        inputs["BIAS"] = templates.in_memory(ir.ExternKernel.require_contiguous(bias))
    (batch, all_channels, *size), (n, channels, *kernel) = templates.sizes(x), map(int, weight.get_size())
    out, groups = _output_size(size, kernel, stride, padding, dilation), int(all_channels) // channels
    m, k, machine = batch * out[0] * out[1], channels * kernel[0] * kernel[1], templates.machine(x.get_device())
    share = machine._replace(processors=max(1, machine.processors // groups))
    itemsize, precision = x.get_dtype().itemsize, templates.precision(x.get_dtype(), tf32)
    ladder = matmul.ladder_for(m, tiles.Product(n // groups, k, 1, itemsize, share, precision, channels))
    chosen, shapes = [tile for tile, _ in ladder], _shapes(kernel, stride, padding, dilation)
    product = (
        f"result, row, column, inside = convolution_tile(X, W, {'W' if bias is None else 'BIAS'}, "
        f"{matmul.prefetched([inputs['W']])[0]}, {templates.size('X', 0)}, {n // groups}, {channels}, {groups}, "
        f"{shapes}, {bias is not None}, {precision!r}, BM, BN, {templates.by_rung(each.depth for each in chosen)}, "
        f"{chosen[0].splits}, {machine.hopper}, beside)"
    )

    def column_tiles(tile: tiles.Tile) -> int:
        return groups * tiles.ceil_div(n // groups, tile.columns)

    regular = groups == 1 or all(n // groups % each.columns == 0 for each in chosen)
    pixels = matmul.finish("convolution_tile", inputs, [product], (m, n), ladder, column_tiles, regular)
    return lowerings[aten.permute](lowerings[aten.view](pixels, [batch, *out, n]), [0, 3, 1, 2])


@register_lowering(DEPTHWISE, type_promotion_kind=None)
def _lower_depthwise(x: Any, weight: Any, bias: Any, stride: Pair, padding: Pair, dilation: Pair) -> Any:
    (batch, channels, *size), kernel = templates.sizes(x), [int(n) for n in weight.get_size()[2:]]
    inputs = {"X": _channels_last(x), "W": templates.in_memory(weight)}
    if bias is not None:
        inputs["BIAS"] = templates.in_memory(ir.ExternKernel.require_contiguous(bias))
    out, machine = _output_size(size, kernel, stride, padding, dilation), templates.machine(x.get_device())
    m, tile = batch * out[0] * out[1], tiles.depthwise_tile(kernel[1], x.get_dtype().itemsize)
    still = all(templates.is_still(each.get_name()) for name, each in inputs.items() if name != "X")
    body = (
        f"result, row, column, inside = depthwise_tile(X, W, {'W' if bias is None else 'BIAS'}, "
        f"({templates.strides('W')}), {templates.size('X', 0)}, {channels}, "
        f"{_shapes(kernel, stride, padding, dilation)}, {bias is not None}, BM, BN, {tile.depth}, {still}, "
        f"{machine.hopper}, beside)"
    )
    pixels = templates.launch(
        "depthwise.depthwise_tile",
        inputs,
        [body],
        ir.FixedLayout(x.get_device(), x.get_dtype(), [m, channels]),
        ("row", "column"),
        (templates.tiles_of(m, tile.rows), templates.tiles_of(channels, tile.columns), 1),
        [tile],
        columns="tl.program_id(1) * BN + tl.arange(0, BN)[None, :]",
    )
    return lowerings[aten.permute](lowerings[aten.view](pixels, [batch, *out, channels]), [0, 3, 1, 2])
