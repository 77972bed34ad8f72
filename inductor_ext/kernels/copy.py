"""The byte copy that stages a moving tensor for a recorded library op."""

import triton
import triton.language as tl

from .common import wait


@triton.jit
def copy_bytes(
    target: tl.tensor, source: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, HOPPER: tl.constexpr
) -> None:
    """Compiled once for all operands, so it looks at their alignment as it runs."""
    wait(HOPPER)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    if (target.to(tl.int64) | source.to(tl.int64) | count) % 16 == 0:
        words = start // 4 + tl.arange(0, BLOCK // 4)
        inside = tl.max_constancy(words < count // 4, 4)
        wide_source = tl.multiple_of(source.to(tl.pointer_type(tl.int32)) + words, 16)
        wide_target = tl.multiple_of(target.to(tl.pointer_type(tl.int32)) + words, 16)
        tl.store(wide_target, tl.load(wide_source, inside), inside)
    else:
        at = start + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < count), at < count)
