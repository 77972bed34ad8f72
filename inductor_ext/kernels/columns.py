"""Adds up the partial sums that a norm's backward pass leaves for its gain and shift."""

import triton
import triton.language as tl

from .common import wait


@triton.jit
def sum_columns(
    target: tl.tensor, source: tl.tensor, rows: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr, HOPPER: tl.constexpr
) -> None:
    """The source is dense float32."""
    ROWS: tl.constexpr = 512
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    wait(HOPPER)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(source + row * columns + column, (row < rows) & (column < columns), 0.0)
    tl.store(target + column, tl.sum(total, 0), column < columns)
