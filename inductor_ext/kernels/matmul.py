"""Matrix products of few rows. Each function returns its program's tile, for the caller to finish and store.

Up to three weights with the same strides stand side by side, as if concatenated. If GATED, there are two of one size
instead, and both products are returned.
"""

import triton
import triton.language as tl
from triton.language import constexpr as Constant
from triton.language import tensor as Tensor
from triton.language import tuple as Tuple

from .common import prefetch, product, wait


@triton.jit
def _columns(tile: Tensor, W: Tuple, BIAS: Tuple, N: Tuple, BN: Constant, GATED: Constant) -> Tuple:
    """The weight and bias that a tile belongs to, its columns in them and in the result, and which of those exist."""
    weight, bias, width, start = W[0], BIAS[0], N[0] + 0 * tile, 0 * tile
    if not GATED:
        beyond = tile >= 0
        for index in tl.static_range(1, len(W)):
            beyond &= tile >= tl.cdiv(N[index - 1], BN)
            tile = tl.where(beyond, tile - tl.cdiv(N[index - 1], BN), tile)
            weight = tl.where(beyond, W[index], weight)
            bias = tl.where(beyond, BIAS[index], bias)
            start = tl.where(beyond, start + N[index - 1], start)
            width = tl.where(beyond, N[index], width)
    columns = tile * BN + tl.arange(0, BN)
    return weight, bias, columns, start + columns, columns < width


@triton.jit
def _load(pointers: Tensor, inside: Tensor, MASKED: Constant, ONCE: Constant = False) -> Tensor:
    """What is read ONCE should not push anything else out of the cache."""
    POLICY: tl.constexpr = "evict_first" if ONCE else ""
    if MASKED:
        values = tl.load(pointers, inside, 0.0, eviction_policy=POLICY)
    else:
        values = tl.load(pointers, eviction_policy=POLICY)
    return values


@triton.jit
def vector_tile(
    X: Tensor, W: Tuple, BIAS: Tuple, GAIN: Tensor, SHIFT: Tensor, N: Tuple, K: Constant, x_k: Constant, w_n: Constant,
    HAS_BIAS: Constant, GATED: Constant, NORM: Constant, HAS_GAIN: Constant, HAS_SHIFT: Constant, EPSILON: Constant,
    BN: Constant, BK: Constant, RAGGED: Constant, STILL: Constant, HOPPER: Constant, beside: Tensor,
) -> Tuple:  # fmt: skip
    """One row times weights whose K axis is contiguous. NORM is 1 for RMS norm and 2 for layer norm.

    STILL says that no kernel of this graph has written the weights, which can then load while the row is computed.
    """
    weight, bias, columns, n, inside = _columns(tl.program_id(0), W, BIAS, N, BN, GATED)
    k = tl.arange(0, BK)[None, :]
    if not STILL:
        wait(HOPPER, beside)
    at = columns[:, None] * w_n + k
    w = _load(weight + at, inside[:, None] & (k < K), RAGGED, True)
    if GATED:
        w2 = _load(W[1] + at, inside[:, None] & (k < K), RAGGED, True)
    if HAS_GAIN:
        gain = _load(GAIN + k, k < K, BK != K)
    first = tl.zeros((BN,), tl.float32)
    second = first
    if HAS_BIAS:
        first = tl.load(bias + columns, inside).to(tl.float32)
        if GATED:
            second = tl.load(BIAS[1] + columns, inside).to(tl.float32)
    if STILL:
        wait(HOPPER, beside)
    x = _load(X + k * x_k, k < K, BK != K).to(tl.float32)
    scale = 1.0
    if NORM == 2:
        x = tl.where(k < K, x - tl.sum(x) / K, 0.0)
    if NORM:
        scale = tl.rsqrt(tl.sum(x * x) / K + EPSILON)
    if HAS_GAIN:
        x *= gain.to(tl.float32)
    if HAS_SHIFT:
        x = x * scale + _load(SHIFT + k, k < K, BK != K).to(tl.float32)
        scale = 1.0
    first += tl.sum(w.to(tl.float32) * x, 1) * scale
    if GATED:
        second += tl.sum(w2.to(tl.float32) * x, 1) * scale
    return first[None, :], second[None, :], n[None, :], inside[None, :]


@triton.jit
def expert_of(
    ENDS: Tensor, step: Constant, EXPERTS: Constant, BLOCK: Constant, HOPPER: Constant, beside: Tensor
) -> Tensor:
    """For the row on the grid's second axis. ENDS has the row at which each expert stops; the last takes the rest."""
    experts = tl.arange(0, BLOCK)
    wait(HOPPER, beside)
    ends = tl.load(ENDS + experts * step, experts < EXPERTS - 1, 1 << 30)
    return tl.sum((ends <= tl.program_id(1)).to(tl.int64))


@triton.jit
def _start(W: Tuple, BYTES: Tuple, HOPPER: Constant, beside: Tensor) -> None:
    program = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    if HOPPER:
        for index in tl.static_range(len(W)):
            prefetch(W[index], BYTES[index], program, tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2))
    wait(HOPPER, beside)


@triton.jit
def place(BM: Constant) -> Tuple:
    """This program's tile of rows and of columns. Large tiles go in bands, whose rows stay in the cache."""
    row, column = tl.program_id(0), tl.program_id(1)
    if BM >= 128:
        at = row + column * tl.num_programs(0)
        row, column = tl.swizzle2d(
            at // tl.num_programs(1), at % tl.num_programs(1), tl.num_programs(0), tl.num_programs(1), 8
        )
    return row, column


@triton.jit
def _bias(bias: Tensor, columns: Tensor, inside: Tensor, HAS_BIAS: Constant) -> Tensor:
    """Only the first of several splits of K adds it."""
    if HAS_BIAS:
        values = tl.load(bias + columns, inside & (tl.program_id(2) == 0), 0.0).to(tl.float32)[None, :]
    else:
        values = 0.0
    return values


@triton.jit
def matrix_tile(
    X: Tensor, W: Tuple, BIAS: Tuple, BYTES: Tuple, M: Tensor, N: Tuple, K: Tensor,
    x_m: Tensor, x_k: Tensor, w_k: Tensor, w_n: Tensor, HAS_BIAS: Constant, GATED: Constant, PRECISION: Constant,
    BM: Constant, BN: Constant, BK: Constant, splits: Tensor, RAGGED_N: Constant, RAGGED_K: Constant, HOPPER: Constant,
    beside: Tensor,
) -> Tuple:  # fmt: skip
    """The grid is (tiles of M, tiles of N, splits of K). BYTES says how much of each weight to prefetch."""
    row_tile, column_tile = place(BM)
    weight, bias, columns, n, inside = _columns(column_tile, W, BIAS, N, BN, GATED)
    m = row_tile * BM + tl.arange(0, BM)
    steps = (K + BK * splits - 1) // (BK * splits)
    k = tl.program_id(2) * steps * BK + tl.arange(0, BK)
    x_at = X + m[:, None] * x_m + k[None, :] * x_k
    w_at = k[:, None] * w_k + columns[None, :] * w_n
    _start(W, BYTES, HOPPER, beside)
    if BN <= 64:  # a wider tile has no registers to keep them in
        first_bias = _bias(bias, columns, inside, HAS_BIAS)
        second_bias = _bias(BIAS[len(W) - 1], columns, inside, HAS_BIAS and GATED)
    first = tl.zeros((BM, BN), tl.float32)
    second = first
    for step in range(steps):
        x_inside, w_inside = m[:, None] < M, inside[None, :]
        if RAGGED_K:
            x_inside &= k[None, :] + step * BK < K
            w_inside &= k[:, None] + step * BK < K
        x = tl.load(x_at + step * BK * x_k, x_inside, 0.0)
        first = product(x, _load(weight + w_at + step * BK * w_k, w_inside, RAGGED_N or RAGGED_K), first, PRECISION)
        if GATED:
            second = product(x, _load(W[1] + w_at + step * BK * w_k, w_inside, RAGGED_N or RAGGED_K), second, PRECISION)
    if BN > 64:
        first_bias = _bias(bias, columns, inside, HAS_BIAS)
        second_bias = _bias(BIAS[len(W) - 1], columns, inside, HAS_BIAS and GATED)
    return first + first_bias, second + second_bias, m[:, None], n[None, :], (m[:, None] < M) & inside[None, :]


@triton.jit
def convolution_tile(
    X: Tensor, W: Tensor, BIAS: Tensor, BYTES: Constant, BATCH: Tensor, N: Constant, C: Constant, GROUPS: Constant,
    SIZE: Tuple, OUT: Tuple, KERNEL: Constant, STRIDE: Constant, PADDING: Constant, DILATION: Constant,
    HAS_BIAS: Constant, PRECISION: Constant, BM: Constant, BN: Constant, BK: Constant, SPLITS: Constant,
    HOPPER: Constant, beside: Tensor,
) -> Tuple:  # fmt: skip
    """A product whose rows are output pixels. X and W are dense, with channels last. Pairs are (height, width).

    N and C count the channels of one group.
    """
    RUN: tl.constexpr = KERNEL[1] * C  # one row of the window, which is contiguous unless it is dilated or grouped
    K: tl.constexpr = KERNEL[0] * RUN
    WHOLE: tl.constexpr = C if PADDING[1] + DILATION[1] * GROUPS > 1 else RUN  # neighbours that exist together
    SPAN: tl.constexpr = min(8, WHOLE & -WHOLE)  # those that one load can take
    STEPS: tl.constexpr = (K + BK * SPLITS - 1) // (BK * SPLITS)
    RAGGED_K: tl.constexpr = STEPS * BK * SPLITS != K
    row_tile, column_tile = place(BM)
    m = row_tile * BM + tl.arange(0, BM)[:, None]
    is_pixel = m < BATCH * OUT[0] * OUT[1]
    TILES: tl.constexpr = (N + BN - 1) // BN
    PIXEL: tl.constexpr = C * GROUPS
    group = column_tile // TILES if GROUPS > 1 else 0  # a constant leaves the pixels' alignment in sight
    n = column_tile % TILES * BN + tl.arange(0, BN)
    n, real = n + group * N, n < N
    top = m // OUT[1] % OUT[0] * STRIDE[0] - PADDING[0]
    left = m % OUT[1] * STRIDE[1] - PADDING[1]
    corner = X + ((m // (OUT[0] * OUT[1]) * SIZE[0] + top) * SIZE[1] + left) * PIXEL + group * C
    _start((W,), (BYTES,), HOPPER, beside)
    bias = _bias(BIAS, n, real, HAS_BIAS)
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(2) * STEPS + step) * BK
        k = first + tl.arange(0, BK)
        if C % BK == 0:  # the whole block is in one pixel
            row, column = first // RUN, first % RUN // C
            along = first % RUN // BK * BK + tl.arange(0, BK)[None, :]  # spelled so that its alignment shows
        else:
            row = tl.max_constancy(k // RUN, SPAN)[None, :]
            column = tl.max_constancy(k % RUN // C, SPAN)[None, :]
            along = tl.max_contiguous(tl.multiple_of(k % RUN, SPAN), SPAN)[None, :]
        x_inside, w_inside = is_pixel, real[None, :]
        if PADDING[0] > 0:
            x_inside &= (top + row * DILATION[0] >= 0) & (top + row * DILATION[0] < SIZE[0])
        if PADDING[1] > 0:
            x_inside &= (left + column * DILATION[1] >= 0) & (left + column * DILATION[1] < SIZE[1])
        if RAGGED_K:
            x_inside &= k[None, :] < K
            w_inside &= k[:, None] < K
        if DILATION[1] * GROUPS > 1:
            along += column * (DILATION[1] * PIXEL - C)
        x = tl.load(corner + row * (DILATION[0] * SIZE[1] * PIXEL) + along, x_inside, 0.0)
        total = product(x, _load(W + n[None, :] * K + k[:, None], w_inside, RAGGED_K or N % BN != 0), total, PRECISION)
    return total + bias, m, n[None, :], is_pixel & real[None, :]
