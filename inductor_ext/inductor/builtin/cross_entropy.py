"""Cross-entropy over many classes. Its gradient is pointwise, where torch's sums a one-hot row first."""

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..values import is_trained
from . import templates

aten = torch.ops.aten

_MANY_CLASSES = 1024
_MEAN = 1


def applies(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: Any = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> bool:
    plain = weight is None and label_smoothing == 0 and (x.dim(), target.dim(), target.dtype) == (2, 1, torch.int64)
    trains = is_trained(x) and x.dtype in templates.FLOATS
    return plain and trains and not torch.is_autocast_enabled() and statically_known_true(x.shape[1] >= _MANY_CLASSES)


def _terms(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The backward pass spells these alike, and so gets the forward pass's row statistics."""
    wide = x.float()
    shifted = wide - wide.amax(1, keepdim=True)
    return shifted, shifted.exp().sum(1, keepdim=True).log()


def compute(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    shifted, log_total = _terms(x)
    return aten.nll_loss(shifted - log_total, target, None, reduction, ignore_index).to(x.dtype)


def backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    (shifted, log_total), counted = _terms(x), target != ignore_index
    share = torch.where(counted, gradient.float() / (counted.sum() if reduction == _MEAN else 1), 0)
    chosen = torch.arange(x.shape[1], device=x.device, dtype=torch.int32) == target.int()[:, None]
    return ((((shifted - log_total) * math.log2(math.e)).exp2() - chosen.float()) * share[:, None]).to(x.dtype)
