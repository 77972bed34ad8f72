"""Large products with an odd size, such as a vocabulary's. cuBLAS is several times faster once rows are aligned."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from ...kernels import tiles
from .. import interception
from . import templates

_LARGE_FLOPS = 2e10
_LEAST_REUSE = 128  # multiplications for each element that padding copies
_PIECE_BYTES = 512 << 20
_LINE = 64  # elements, so that each row starts a cache line


def _padding(x: torch.Tensor, weight: torch.Tensor) -> list[int]:
    """What to add to M, K and N. An axis needs it if some operand, or the result, is contiguous along it."""
    (m, k), n = x.shape, weight.shape[1]
    contiguous = (x.stride(0) == 1, x.stride(1) == 1 or weight.stride(0) == 1, True)
    return [-size % _LINE if needed and size % 8 else 0 for size, needed in zip((m, k, n), contiguous, strict=True)]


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


def _product(x: torch.Tensor, weight: torch.Tensor, m: int, k: int, n: int, *dtype: torch.dtype) -> torch.Tensor:
    return torch.mm(_padded(x, m, k), _padded(weight, k, n), *dtype)[: x.shape[0], : weight.shape[1]]


def _is_given_gradient() -> bool:
    """Whether the left operand comes from outside a backward pass. Any other is padded as it is computed."""
    product = interception.active.get().node
    node = product and product.args[-2]
    while node and getattr(node.target, "is_view", False):
        node = node.args[0]
    return bool(node and node.name.startswith("tangents"))


def _in_pieces(x: torch.Tensor, weight: torch.Tensor, m: int, k: int, n: int) -> torch.Tensor:
    """Only one piece's aligned copy is alive at a time. Each is padded, since its strides are odd whatever its size."""
    count = tiles.ceil_div(x.numel() * x.itemsize, _PIECE_BYTES)
    if m:  # cut as the other product cuts it, so that the two share each copy
        pieces = (each.t() for each in x.t().chunk(count, 1))
        return torch.cat([_product(each, weight, _LINE - len(each) % _LINE, k, n) for each in pieces])
    pairs = zip(x.chunk(count, 1), weight.chunk(count), strict=True)
    parts = (_product(left, right, m, _LINE - len(right) % _LINE, n, torch.float32) for left, right in pairs)
    return functools.reduce(torch.add, parts).to(x.dtype)


def compute(*operands: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    *bias, x, weight = operands
    padding = _padding(x, weight)
    is_huge = any(padding[:2]) and x.numel() * x.itemsize > _PIECE_BYTES and _is_given_gradient()
    result = (_in_pieces if is_huge else _product)(x, weight, *padding)
    return result + bias[0] if bias else result
