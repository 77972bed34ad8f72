"""What the kernels share: programmatic dependent launch, prefetch, softmax and the matrix product."""

import triton
import triton.language as tl
from triton.language.extra import cuda

# What a template sees where these are not among its parameters.
beside = tl.constexpr(0)
RUNG = tl.constexpr(0)


@triton.jit
def wait(HOPPER: tl.constexpr, beside: tl.tensor = 0) -> None:
    """Returns when every earlier kernel has finished. Only what none of them writes may be read before this.

    The next kernel may then start, and run as far as its own wait. Any sooner, it would crowd this one out.

    So whatever ran before the last kernel to wait is finished. A kernel that needs no more than that runs `beside`
    the others, and must end in `catch_up`.
    """
    if HOPPER:
        if beside != 0:
            tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
        else:
            cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def catch_up(beside: tl.tensor) -> None:
    """Keeps this kernel from ending before the last one, for the sake of the next."""
    if (beside != 0) & (tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0):
        cuda.gdc_wait()


@triton.jit
def prefetch(memory: tl.tensor, BYTES: tl.constexpr, part: tl.tensor, parts: tl.tensor) -> None:
    """Starts this program's share of a range on its way to the L2 cache. That is safe whoever writes it meanwhile."""
    if BYTES > 0:
        lane = tl.arange(0, 128)
        size = tl.cdiv(tl.cdiv(BYTES, parts * 4), 128) * 128
        start = (part * 4 + lane // 32) * size
        size = tl.where(lane % 32 == 0, tl.minimum(size, BYTES - start) & -16, 0)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [(memory.to(tl.int64) & -16) + start, size],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def running_softmax(top: tl.tensor, total: tl.tensor, x: tl.tensor) -> tl.tuple:
    """The greatest value so far, and the sum of exp(value - greatest), after one more value."""
    ratio = tl.where(x == top, 1.0, tl.exp(-tl.abs(x - top)))
    return tl.maximum(top, x, tl.PropagateNan.ALL), tl.where(x > top, total * ratio + 1.0, total + ratio)


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """The matrix unit would cut the bits off, which doubles the error and biases it."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)


@triton.jit
def _split(x: tl.tensor, ROUNDING: tl.constexpr) -> tl.tuple:
    """A bfloat16 near x, and exactly what is left. Integer instructions are quicker at this than a conversion."""
    bits = (x.to(tl.int32, bitcast=True) + ROUNDING) & -0x10000
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), x - bits.to(tl.float32, bitcast=True)


@triton.jit
def _thirds(x: tl.tensor) -> tl.tuple:
    """Three bfloat16 numbers whose sum is exactly x. The first is cut, not rounded, so that it cannot overflow."""
    high, rest = _split(x, 0)
    middle, rest = _split(rest, 0x8000)
    return high, middle, _split(rest, 0)[0]


@triton.jit
def _whole_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A float32 product on the matrix units, with all 24 bits of each operand."""
    a0, a1, a2 = _thirds(a)
    b0, b1, b2 = _thirds(b)
    small = tl.dot(a0, b1, tl.dot(a1, b0, tl.dot(a1, b1, tl.dot(a0, b2, tl.dot(a2, b0)))))
    return tl.dot(a0, b0, tl.where(small == small, small, 0.0))  # an infinity's lower thirds are NaN


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The matrix units cut bits off as they add, so a full float32 total is kept outside them."""
    if PRECISION == "thirds":
        total += _whole_product(a, b)
    elif PRECISION == "tf32":
        total = tl.dot(_nearest_tf32(a), _nearest_tf32(b), total, input_precision="tf32")
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total
