"""Lowerings for the places where Inductor's shortcuts with rounding change a result outright."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.fx import Node

aten = torch.ops.aten

_HALF = (torch.float16, torch.bfloat16)


def _rounded(x: Any) -> Any:
    """Inside a kernel, a half-precision value is otherwise kept in float32."""
    if not isinstance(x, ir.TensorBox) or (dtype := x.get_dtype()) not in _HALF:
        return x
    return lowering.make_pointwise(
        lambda value: ops.to_dtype(ops.to_dtype(value, dtype, use_compute_types=False), dtype)
    )(x)


def _rounded_for_certain(x: Any) -> Any:
    """Older releases drop a pair of casts from a C++ kernel, but not a trip through the value's bits."""
    if not isinstance(x, ir.TensorBox) or (dtype := x.get_dtype()) not in _HALF or x.get_device().type != "cpu":
        return _rounded(x)
    return lowering.make_pointwise(
        lambda value: ops.to_dtype_bitcast(ops.to_dtype_bitcast(value, torch.int16, dtype), dtype, torch.int16)
    )(x)


def compared(usual: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of a maximum looks for its rounded value among elements that may have been computed anew."""
    return lambda a, b: usual(_rounded_for_certain(a), _rounded_for_certain(b))


def _leaves_the_graph(node: Node) -> bool:
    return any(
        user.op == "output"
        or ((getattr(user.target, "is_view", False) or user.target is aten.reshape.default) and _leaves_the_graph(user))
        for user in node.users
    )


def saved_as_used(call_function: Callable[..., Any]) -> Callable[..., Any]:
    """A softmax's gradient is far off if its statistics come from other scores than the ones that were saved."""

    def repaired(graph: Any, target: Any, *rest: Any) -> Any:
        result = call_function(graph, target, *rest)
        if graph.is_inference or graph.is_backward or not isinstance(target, torch._ops.OpOverload):
            return result
        data = getattr(getattr(result, "data", None), "data", None)
        is_new = not (target.is_view or target._schema.is_mutable or target is aten.reshape.default)
        is_fused = isinstance(data, ir.Loops | ir.ComputedBuffer | ir.TemplateBuffer)
        return _rounded(result) if is_new and is_fused and _leaves_the_graph(graph.current_node) else result

    return repaired


def _floor_quotient(a: Any, b: Any, dtype: torch.dtype) -> Any:
    """By way of the remainder, so that 1 // 0.1 is 9 and a multiple never falls one short."""
    zero, half, one = (ops.constant(each, dtype) for each in (0.0, 0.5, 1.0))
    remainder, plain = ops.fmod(a, b), a / b
    crosses = ops.logical_and(ops.ne(remainder, zero), ops.ne(ops.lt(b, zero), ops.lt(remainder, zero)))
    quotient = (a - remainder) / b - ops.where(crosses, one, zero)
    whole = ops.floor(quotient)
    whole = whole + ops.where(ops.gt(quotient - whole, half), one, zero)
    return ops.where(ops.eq(b, zero), plain, ops.where(ops.eq(quotient, zero), ops.copysign(zero, plain), whole))


def divided(usual: Callable[..., Any]) -> Callable[..., Any]:
    """A GPU's float32 division is approximate, and may land just below a whole number."""

    def repaired(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
        result = V.graph.current_node.meta["val"]
        dtype = result.dtype
        if rounding_mode is None or not dtype.is_floating_point:
            return usual(a, b, rounding_mode=rounding_mode)
        wide = torch.promote_types(dtype, torch.float32)
        operands = [
            lowering.to_dtype(lowering.maybe_copy_cpu_scalar(each, result.device), wide)
            if isinstance(each, ir.TensorBox)
            else each
            for each in (a, b)
        ]
        operands = lowering.broadcast_tensors(*lowering.promote_constants(operands))
        if rounding_mode == "floor":
            return lowering.to_dtype(
                lowering.make_pointwise(functools.partial(_floor_quotient, dtype=wide))(*operands), dtype
            )
        exact = lowering.div(*(lowering.to_dtype(each, torch.float64) for each in operands))
        return lowering.trunc(_rounded(lowering.to_dtype(lowering.to_dtype(exact, wide), dtype)))

    return repaired
