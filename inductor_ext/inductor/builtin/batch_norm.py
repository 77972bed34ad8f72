"""Batch norm from running statistics, as one node. Spelled out, it is most of a convolutional graph's compile time."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import ops

from ..values import is_trained, library
from . import templates

library.define(
    "batch_norm(Tensor x, Tensor? gain, Tensor? shift, Tensor mean, Tensor variance, float epsilon) -> Tensor",
    tags=(torch.Tag.flexible_layout,),
)
torch.library.register_fake("inductor_ext::batch_norm", lambda x, *rest: torch.empty_like(x), lib=library)
OP = torch.ops.inductor_ext.batch_norm.default


def applies(x: Any, gain: Any, shift: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> bool:
    vectors = [each for each in (gain, shift, mean, variance) if each is not None]
    operands, epsilon = (x, *vectors), rest[1]
    if training or mean is None or variance is None or not isinstance(epsilon, float) or x.dim() < 2:
        return False
    if is_trained(operands):
        return False
    fits = templates.is_static(*vectors) and all(each.shape == x.shape[1:2] for each in vectors)
    return fits and all(each.dtype in templates.FLOATS and each.device == x.device for each in operands)


def compute(x: Any, gain: Any, shift: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> torch.Tensor:
    return OP(x, gain, shift, mean, variance, rest[1])


@register_lowering(OP, type_promotion_kind=None)
def _lower(x: Any, gain: Any, shift: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    load, load_gain, load_shift, load_mean, load_variance = (
        None if each is None else each.make_loader() for each in (x, gain, shift, mean, variance)
    )

    def element(index: Any) -> Any:
        def wide(loader: Any, at: Any = index[1:2]) -> Any:
            return ops.to_dtype(loader(at), torch.float32)

        centred = wide(load, index) - wide(load_mean)
        value = centred * ops.rsqrt(wide(load_variance) + ops.constant(epsilon, torch.float32))
        value = value * wide(load_gain) if load_gain else value
        return ops.to_dtype(value + wide(load_shift) if load_shift else value, x.get_dtype())

    return ir.Pointwise.create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=element, ranges=x.get_size())
