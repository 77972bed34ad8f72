"""Large products with an odd size, such as a vocabulary's. cuBLAS is several times faster once rows are aligned."""

from typing import Any

import torch
import torch.nn.functional as F

from . import templates

_LARGE_FLOPS = 2e10
_LEAST_REUSE = 128  # multiplications for each element that padding copies


def _padding(x: torch.Tensor, weight: torch.Tensor) -> list[int]:
    """What to add to M, K and N. An axis needs it if some operand, or the result, is contiguous along it."""
    (m, k), n = x.shape, weight.shape[1]
    contiguous = (x.stride(0) == 1, x.stride(1) == 1 or weight.stride(0) == 1, True)
    return [-size % 8 * needed for size, needed in zip((m, k, n), contiguous, strict=True)]


def applies(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> bool:
    x, weight = operands[-2:]
    if (
        (alpha, beta) != (1, 1)
        or x.dtype not in templates.HALF
        or not all(isinstance(n, int) for n in (*x.shape, *weight.shape))
    ):
        return False
    sizes = (*x.shape, weight.shape[1])
    return 2 * x.numel() * sizes[2] >= _LARGE_FLOPS and min(sizes) >= _LEAST_REUSE and any(_padding(x, weight))


def _padded(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Keeps the contiguous axis, so that the two products of a backward pass pad their gradient alike, and once."""
    if matrix.stride(0) == 1 != matrix.stride(1):
        return _padded(matrix.t(), columns, rows).t()
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def compute(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    *bias, x, weight = operands
    m, k, n = _padding(x, weight)
    result = (_padded(x, m, k) @ _padded(weight, k, n))[: x.shape[0], : weight.shape[1]]
    return result + bias[0] if bias else result
