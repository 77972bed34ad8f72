"""Attention's backward pass, for short sequences. Each gradient is summed in one program, so none needs atomics.

The two kernels start with the arguments of `attention_tile`. Then come its result and statistics, and the result's
gradient. The grid is (batch * key heads, tiles of the rows or of the keys).
"""

import triton
import triton.language as tl
from triton.language import constexpr as Constant
from triton.language import tensor as Tensor
from triton.language import tuple as Tuple

from .attention import LOG2_E, dropout_factors, finite, masking
from .common import product, wait


@triton.jit
def _tile(
    X: Tensor, at: Tuple, batch: Tensor, head: Tensor, place: Tensor, real: Tensor, WIDTH: Constant, BLOCK: Constant
) -> Tensor:
    across = tl.arange(0, BLOCK)[None, :]
    pointers = X + batch * at[0] + (head * at[1] + place * at[2])[:, None] + across * at[3]
    return tl.load(pointers, real[:, None] & (across < WIDTH), 0.0)


@triton.jit
def _rows(
    rows: Tensor, Q: Tensor, q_at: Tuple, RESULT: Tensor, result_at: Tuple, GRADIENT: Tensor, gradient_at: Tuple,
    STATISTICS: Tensor, queries: Tensor, KV_HEADS: Constant, GROUP: Constant, D: Constant, DV: Constant, BD: Constant,
    BDV: Constant,
) -> Tuple:  # fmt: skip
    """What is known of some rows, and where they lie."""
    batch, real = tl.program_id(0) // KV_HEADS, rows < GROUP * queries
    head, query = tl.program_id(0) % KV_HEADS * GROUP + rows // queries, rows % queries
    row = (batch * queries + query) * (KV_HEADS * GROUP) + head
    q = _tile(Q, q_at, batch, head, query, real, D, BD)
    gradient = _tile(GRADIENT, gradient_at, batch, head, query, real, DV, BDV)
    result = _tile(RESULT, result_at, batch, head, query, real, DV, BDV)
    top, weight = tl.load(STATISTICS + 2 * row, real, 0.0), tl.load(STATISTICS + 2 * row + 1, real, 0.0)
    mean = tl.sum(gradient.to(tl.float32) * result.to(tl.float32), 1)
    return (q, gradient, finite(top), tl.where(weight == 0, 0.0, 1 / weight), mean), row, head, query, real


@triton.jit
def _shares(
    known: Tuple, k: Tensor, v: Tensor, allowed: Tensor, added: Tensor, factors: Tensor, SCALE: Constant,
    PRECISION: Constant,
) -> Tuple:  # fmt: skip
    """The values' shares after dropout, and the gradient of the scores."""
    q, gradient, top, inverse, mean = known
    zeros = tl.zeros((q.shape[0], k.shape[0]), tl.float32)
    scores = product(q, tl.trans(k), zeros, PRECISION) * SCALE + added
    shares = tl.where(allowed, tl.exp2((scores - top[:, None]) * LOG2_E) * inverse[:, None], 0.0)
    slopes = shares * (product(gradient, tl.trans(v), zeros, PRECISION) * factors - mean[:, None])
    return (shares * factors).to(v.dtype), slopes.to(k.dtype)


@triton.jit
def query_gradient_tile(
    Q: Tensor, K: Tensor, V: Tensor, MASK: Tensor, SEED: Tensor, q_at: Tuple, k_at: Tuple, v_at: Tuple, mask_at: Tuple,
    keys: Tensor, queries: Tensor, KV_HEADS: Constant, GROUP: Constant, D: Constant, DV: Constant, BD: Constant,
    BDV: Constant, SCALE: Constant, CAUSAL: Constant, MASK_KIND: Constant, DROPOUT: Constant, PRECISION: Constant,
    HOPPER: Constant, beside: Tensor, BM: Constant, BN: Constant, RESULT: Tensor, result_at: Tuple, GRADIENT: Tensor,
    gradient_at: Tuple, STATISTICS: Tensor,
) -> Tuple:  # fmt: skip
    batch, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    rows = tl.program_id(1) * BM + tl.arange(0, BM)
    wait(HOPPER, beside)
    known, row, head, query, real = _rows(
        rows, Q, q_at, RESULT, result_at, GRADIENT, gradient_at, STATISTICS, queries, KV_HEADS, GROUP, D, DV, BD, BDV
    )
    MASK += batch * mask_at[0] + (head * mask_at[1] + query * mask_at[2])[:, None]
    total, stop = tl.zeros((BM, BD), tl.float32), keys
    if CAUSAL:
        stop = tl.minimum(keys, tl.max(query) + 1)
    for first in range(0, stop, BN):
        key = tl.multiple_of(first, BN) + tl.arange(0, BN)
        k = _tile(K, k_at, batch, kv_head, key, key < keys, D, BD)
        v = _tile(V, v_at, batch, kv_head, key, key < keys, DV, BDV)
        allowed, added = masking(MASK, mask_at[3], key, keys, query, real, CAUSAL, MASK_KIND)
        factors = dropout_factors(SEED, rows, first, BN, DROPOUT)
        total = product(_shares(known, k, v, allowed, added, factors, SCALE, PRECISION)[1], k, total, PRECISION)
    return total * SCALE, row[:, None], real[:, None]


@triton.jit
def key_gradient_tile(
    Q: Tensor, K: Tensor, V: Tensor, MASK: Tensor, SEED: Tensor, q_at: Tuple, k_at: Tuple, v_at: Tuple, mask_at: Tuple,
    keys: Tensor, queries: Tensor, KV_HEADS: Constant, GROUP: Constant, D: Constant, DV: Constant, BD: Constant,
    BDV: Constant, SCALE: Constant, CAUSAL: Constant, MASK_KIND: Constant, DROPOUT: Constant, PRECISION: Constant,
    HOPPER: Constant, beside: Tensor, BM: Constant, BN: Constant, RESULT: Tensor, result_at: Tuple, GRADIENT: Tensor,
    gradient_at: Tuple, STATISTICS: Tensor, OF_VALUES: Tensor,
) -> Tuple:  # fmt: skip
    """Also stores the values' gradient, densely."""
    batch, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    key = tl.program_id(1) * BM + tl.arange(0, BM)
    wait(HOPPER, beside)
    k = _tile(K, k_at, batch, kv_head, key, key < keys, D, BD)
    v = _tile(V, v_at, batch, kv_head, key, key < keys, DV, BDV)
    of_keys, of_values = tl.zeros((BM, BD), tl.float32), tl.zeros((BM, BDV), tl.float32)
    for first in range(0, GROUP * queries, BN):
        rows = tl.multiple_of(first, BN) + tl.arange(0, BN)
        known, _, head, query, real = _rows(
            rows, Q, q_at, RESULT, result_at, GRADIENT, gradient_at, STATISTICS, queries, KV_HEADS, GROUP,
            D, DV, BD, BDV,
        )  # fmt: skip
        mask = MASK + batch * mask_at[0] + (head * mask_at[1] + query * mask_at[2])[:, None]
        allowed, added = masking(mask, mask_at[3], key, keys, query, real, CAUSAL, MASK_KIND)
        factors = dropout_factors(SEED, rows, tl.program_id(1) * BM, BM, DROPOUT)
        shares, slopes = _shares(known, k, v, allowed & real[:, None], added, factors, SCALE, PRECISION)
        of_values = product(tl.trans(shares), known[1], of_values, PRECISION)
        of_keys = product(tl.trans(slopes), known[0], of_keys, PRECISION)
    row, real = ((batch * keys + key) * KV_HEADS + kv_head)[:, None], key[:, None] < keys
    across = tl.arange(0, BDV)[None, :]
    tl.store(OF_VALUES + row * DV + across, of_values, real & (across < DV))
    return of_keys * SCALE, row, real
