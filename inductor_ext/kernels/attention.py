"""Attention's forward pass, for short queries. The heads that share a key are rows of one tile."""

import triton
import triton.language as tl
from triton.language import constexpr as Constant
from triton.language import tensor as Tensor
from triton.language import tuple as Tuple
from triton.language.extra import libdevice

from .common import product, wait

LOG2_E = tl.constexpr(1.4426950408889634)
TIMES, TANH, PLUS, FILL, KEEP = map(tl.constexpr, range(5))  # the kinds of step in `changed`


@triton.jit
def finite(top: Tensor) -> Tensor:
    """Keeps a row that has seen only masked keys from subtracting infinities."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _normalised(total: Tensor, weight: Tensor, ZEROS: Constant) -> Tensor:
    """A fully masked row gives ZEROS in torch's attention, and NaN in a plain softmax."""
    if ZEROS:
        weight = tl.where(weight == 0, 1.0, weight)
    return total / weight[:, None]


@triton.jit
def masking(
    MASK: Tensor, step: Tensor, key: Tensor, keys: Tensor, query: Tensor, real: Tensor, CAUSAL: Constant, KIND: Constant
) -> Tuple:
    """Which keys each row may see, and what is added to their scores. MASK points to each row's first element."""
    allowed, added = key[None, :] < keys, 0.0
    if KIND:
        allowed &= real[:, None]
    if KIND == 1:
        allowed &= tl.load(MASK + key[None, :] * step, allowed, 0) != 0
    if KIND == 2:
        added = tl.load(MASK + key[None, :] * step, allowed, 0.0).to(tl.float32)
        allowed &= added != float("-inf")
    if CAUSAL:
        allowed &= key[None, :] <= query[:, None]
    return allowed, added


@triton.jit
def changed(scores: Tensor, STEPS: Tuple, operands: Tuple) -> Tensor:
    """What a model's own code does to the scores. A step has a kind, a number, and its operand's place."""
    for index in tl.static_range(len(STEPS)):
        if STEPS[index][0] == TIMES:
            scores *= STEPS[index][1]
        elif STEPS[index][0] == TANH:
            scores = libdevice.tanh(scores)
        elif STEPS[index][0] == PLUS:
            scores += operands[STEPS[index][2]].to(tl.float32) * STEPS[index][1]
        elif STEPS[index][0] == FILL:
            scores = tl.where(operands[STEPS[index][2]] != 0, STEPS[index][1], scores)
        else:
            scores = tl.where(operands[STEPS[index][2]] != 0, scores, STEPS[index][1])
    return scores


@triton.jit
def dropout_factors(SEED: Tensor, rows: Tensor, first: Tensor, BN: Constant, DROPOUT: Constant) -> Tensor:
    """For BN keys from the `first`. They depend on the seed, the row and the key alone, so any tile draws the same."""
    if DROPOUT > 0:
        zero = tl.zeros((rows.shape[0], BN // 4), tl.int32)
        fours = zero + first // 4 + tl.arange(0, BN // 4)[None, :]
        a, b, c, d = tl.philox(tl.load(SEED), fours, zero + rows[:, None], zero + tl.program_id(0), zero)
        bits = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), (rows.shape[0], BN))
        factors = tl.where((bits >> 8).to(tl.float32) < DROPOUT * 2**24, 0.0, 1 / (1 - DROPOUT))
    else:
        factors = 1.0
    return factors


@triton.jit
def _absorb(
    state: Tuple, q: Tensor, keys_at: Tensor, values_at: Tensor, key_inside: Tensor, value_inside: Tensor,
    allowed: Tensor, added: Tensor, factors: Tensor, SCALE: Constant, UNIT: Constant, ADDS: Constant,
    PRECISION: Constant, STEPS: Tuple, operands: Tuple,
) -> Tuple:  # fmt: skip
    """Scores are counted in a UNIT. Where that is the scale, they need no scaling of their own."""
    total, top, weight = state
    keys, values = tl.load(keys_at, key_inside, 0.0), tl.load(values_at, value_inside, 0.0)
    scores = product(q, keys, tl.zeros((q.shape[0], keys.shape[1]), tl.float32), PRECISION)
    if SCALE != UNIT:
        scores *= SCALE
    if ADDS:
        scores += added
    scores = tl.where(allowed, changed(scores, STEPS, operands), float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    shares = tl.exp2((scores - finite(new_top)[:, None]) * (UNIT * LOG2_E))
    kept = tl.exp2((top - finite(new_top)) * (UNIT * LOG2_E))
    total = product((shares * factors).to(values.dtype), values, total * kept[:, None], PRECISION)
    return total, new_top, weight * kept + tl.sum(shares, 1)


@triton.jit
def attention_tile(
    Q: Tensor, K: Tensor, V: Tensor, MASK: Tensor, SEED: Tensor, q_at: Tuple, k_at: Tuple, v_at: Tuple, mask_at: Tuple,
    keys: Tensor, queries: Tensor, KV_HEADS: Constant, GROUP: Constant, D: Constant, DV: Constant, BD: Constant,
    BDV: Constant, SCALE: Constant, CAUSAL: Constant, MASK_KIND: Constant, DROPOUT: Constant, PRECISION: Constant,
    HOPPER: Constant, beside: Tensor, BM: Constant, BN: Constant, SKIP: Constant, SPLITS: Constant,
    STEPS: Tuple, EXTRA: Tuple, extra_at: Tuple,
) -> Tuple:  # fmt: skip
    """The grid is (batch * key heads, tiles of rows, splits of the keys). The tuples are strides.

    MASK_KIND is 1 for a boolean mask and 2 for one that is added. With SKIP, a masked block of keys is never loaded.
    With several splits the tile is not yet divided by its weight. EXTRA has the operands of the STEPS.
    """
    UNIT: tl.constexpr = SCALE if MASK_KIND != 2 and SCALE > 0 and len(STEPS) == 0 else 1.0
    batch, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    rows = tl.program_id(1) * BM + tl.arange(0, BM)
    real = rows < GROUP * queries
    head, query = kv_head * GROUP + rows // queries, rows % queries
    d, dv = tl.arange(0, BD), tl.arange(0, BDV)
    share = tl.cdiv(keys, BN * SPLITS) * BN
    start = tl.program_id(2) * share
    stop = tl.minimum(start + share, keys)
    if CAUSAL:
        stop = tl.minimum(stop, tl.max(query) + 1)
    K += batch * k_at[0] + kv_head.to(tl.int64) * k_at[1] + d[:, None] * k_at[3]
    V += batch * v_at[0] + kv_head.to(tl.int64) * v_at[1] + dv[None, :] * v_at[3]
    MASK += batch * mask_at[0] + (head * mask_at[1] + query * mask_at[2])[:, None]
    wait(HOPPER, beside)
    Q += batch * q_at[0] + (head * q_at[1] + query * q_at[2])[:, None] + d[None, :] * q_at[3]
    q = tl.load(Q, real[:, None] & (d[None, :] < D), 0.0)
    state = tl.zeros((BM, BDV), tl.float32), tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for first in range(start, stop, BN):
        key = tl.multiple_of(first, BN) + tl.arange(0, BN)
        allowed, added = masking(MASK, mask_at[3], key, keys, query, real, CAUSAL, MASK_KIND)
        operands = ()
        for index in tl.static_range(len(EXTRA)):
            place = batch * extra_at[index][0] + head * extra_at[index][1] + query * extra_at[index][2]
            operand_at = EXTRA[index] + place[:, None] + key[None, :] * extra_at[index][3]
            operands += (tl.load(operand_at, allowed & real[:, None], 0),)  # type: ignore[assignment]
        keys_at, key_inside = K + key[None, :] * k_at[2], (key[None, :] < keys) & (d[:, None] < D)
        values_at, value_inside = V + key[:, None] * v_at[2], (key[:, None] < keys) & (dv[None, :] < DV)
        if not SKIP or tl.max(allowed.to(tl.int32)) > 0:
            factors = dropout_factors(SEED, rows, first, BN, DROPOUT)
            state = _absorb(
                state, q, keys_at, values_at, key_inside, value_inside, allowed, added, factors, SCALE, UNIT,
                MASK_KIND == 2, PRECISION, STEPS, operands,
            )  # fmt: skip
    total, top, weight = state
    if SPLITS == 1:
        total = _normalised(total, weight, len(STEPS) == 0)
    return (
        total,
        top[:, None] * UNIT,
        weight[:, None],
        batch.to(tl.int32),
        query[:, None],
        head[:, None],
        dv[None, :],
        real[:, None],
    )


@triton.jit
def join_splits(
    TOTALS: Tensor, STATISTICS: Tensor, ROWS: Tensor, DV: Constant, SPLITS: Constant,
    BM: Constant, BS: Constant, BDV: Constant, ZEROS: Constant, HOPPER: Constant, beside: Tensor,
) -> Tuple:  # fmt: skip
    """TOTALS is [rows, splits, DV]. STATISTICS is [rows, splits, 2]: each split's top score and its weight."""
    rows, dv = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BDV)
    at = rows * SPLITS + tl.arange(0, BS)[None, :]
    inside = (rows < ROWS) & (tl.arange(0, BS)[None, :] < SPLITS)
    wait(HOPPER, beside)
    tops, weights = tl.load(STATISTICS + 2 * at, inside, float("-inf")), tl.load(STATISTICS + 2 * at + 1, inside, 0.0)
    totals = tl.load(
        TOTALS + at[:, :, None] * DV + dv[None, None, :], inside[:, :, None] & (dv < DV)[None, None, :], 0.0
    )
    shares = tl.exp(tops - finite(tl.max(tops, 1))[:, None])
    total = _normalised(tl.sum(totals * shares[:, :, None], 1), tl.sum(weights * shares, 1), ZEROS)
    return total, rows, dv[None, :], (rows < ROWS) & (dv[None, :] < DV)
