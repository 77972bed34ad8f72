"""Depthwise convolution. A window's row is an axis of the tile, so that each weight is loaded once for many pixels."""

import triton
import triton.language as tl
from triton.language import constexpr as Constant
from triton.language import tensor as Tensor
from triton.language import tuple as Tuple

from .common import wait


@triton.jit
def depthwise_tile(
    X: Tensor, W: Tensor, BIAS: Tensor, w_at: Tuple, BATCH: Tensor, C: Constant,
    SIZE: Tuple, OUT: Tuple, KERNEL: Constant, STRIDE: Constant, PADDING: Constant, DILATION: Constant,
    HAS_BIAS: Constant, BM: Constant, BN: Constant, TAPS: Constant, STILL: Constant, HOPPER: Constant, beside: Tensor,
) -> Tuple:  # fmt: skip
    """The grid is (tiles of pixels, tiles of channels). X is dense, with channels last. Pairs are (height, width)."""
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    pixel, tap, channel = m[:, None, None], tl.arange(0, TAPS)[None, :, None], n[None, None, :]
    top = pixel // OUT[1] % OUT[0] * STRIDE[0] - PADDING[0]
    column = pixel % OUT[1] * STRIDE[1] - PADDING[1] + tap * DILATION[1]
    x_at = X + ((pixel // (OUT[0] * OUT[1]) * SIZE[0] + top) * SIZE[1] + column) * C + channel
    is_weight = (tap < KERNEL[1]) & (channel < C)
    is_input = is_weight & (pixel < BATCH * OUT[0] * OUT[1]) & (column >= 0) & (column < SIZE[1])
    if not STILL:
        wait(HOPPER, beside)
    weights = ()  # type: tuple[Tensor, ...]
    for row in tl.static_range(KERNEL[0]):
        weights += (tl.load(W + channel * w_at[0] + row * w_at[2] + tap * w_at[3], is_weight, 0.0),)
    bias = tl.load(BIAS + n, n < C).to(tl.float32)[None, :] if HAS_BIAS else 0.0
    if STILL:
        wait(HOPPER, beside)
    total = tl.zeros((BM, TAPS, BN), tl.float32)
    for row in tl.static_range(KERNEL[0]):
        inside = is_input & (top + row * DILATION[0] >= 0) & (top + row * DILATION[0] < SIZE[0])
        x = tl.load(x_at + row * DILATION[0] * SIZE[1] * C, inside, 0.0)
        total += x.to(tl.float32) * weights[row].to(tl.float32)
    return tl.sum(total, 1) + bias, m[:, None], n[None, :], (m < BATCH * OUT[0] * OUT[1])[:, None] & (n < C)[None, :]
