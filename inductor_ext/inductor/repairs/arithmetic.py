"""Lowerings for the places where Inductor's shortcuts with rounding change a result outright."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V, ops
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ..values import origin_of

aten, prims = torch.ops.aten, torch.ops.prims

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


def _as_element_of(scalar: Any, x: Any) -> Any:
    """None unless `x` is a half-precision tensor, and a cast to its type may change the scalar."""
    if not isinstance(x, ir.TensorBox) or (dtype := x.get_dtype()) not in _HALF:
        return None
    if isinstance(scalar, int | float):
        with unset_fake_temporarily():
            rounded = torch.tensor(float(scalar), dtype=dtype, device="cpu").item()
        return None if rounded == scalar else rounded
    if isinstance(scalar, ir.TensorBox) and x.get_size() and not scalar.get_size() and scalar.get_dtype() is not dtype:
        return lowering.to_dtype(lowering.maybe_copy_cpu_scalar(scalar, x.get_device()), dtype)
    return None


def with_a_rounded_scalar(usual: Callable[..., Any]) -> Callable[..., Any]:
    """In eager, a bfloat16 that was made from 0.1 equals 0.1."""

    def repaired(a: Any, b: Any) -> Any:
        if (scalar := _as_element_of(b, a)) is not None:
            return compared(usual)(a, scalar)
        return usual(a, b) if (scalar := _as_element_of(a, b)) is None else compared(usual)(scalar, b)

    return repaired


def _is_cast(node: Node) -> bool:
    return node.target is prims.convert_element_type.default and origin_of(node) == "aten._to_copy.default"


def is_meant_to_round(node: Node) -> bool:
    """A cast to half precision that the program itself widens again, as in `x - x.half()`."""
    if not _is_cast(node) or node.args[1] not in _HALF or node.args[0].meta["val"].dtype is node.args[1]:
        return False
    spelled = (each for each in node.users if _is_cast(each) or origin_of(each) == str(each.target))
    return any(getattr(each.meta.get("val"), "dtype", None) in (torch.float32, torch.float64) for each in spelled)


def rounding_if_meant(convert: Callable[..., Any]) -> Callable[..., Any]:
    def repaired(*args: Any, **kwargs: Any) -> Any:
        result = convert(*args, **kwargs)
        return _rounded_for_certain(result) if is_meant_to_round(V.graph.current_node) else result

    return repaired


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


def _crosses_zero(remainder: Any, b: Any, dtype: torch.dtype) -> Any:
    zero = ops.constant(0.0, dtype)
    return ops.logical_and(ops.ne(remainder, zero), ops.logical_xor(ops.lt(b, zero), ops.lt(remainder, zero)))


def _floor_quotient(a: Any, b: Any, dtype: torch.dtype) -> Any:
    """By way of the remainder, so that 1 // 0.1 is 9 and a multiple never falls one short."""
    zero, half, one = (ops.constant(each, dtype) for each in (0.0, 0.5, 1.0))
    remainder, plain = ops.fmod(a, b), a / b
    quotient = (a - remainder) / b - ops.where(_crosses_zero(remainder, b, dtype), one, zero)
    whole = ops.floor(quotient)
    whole = whole + ops.where(ops.gt(quotient - whole, half), one, zero)
    return ops.where(ops.eq(b, zero), plain, ops.where(ops.eq(quotient, zero), ops.copysign(zero, plain), whole))


def _widened(*operands: Any) -> tuple[Any, torch.dtype]:
    """As tensors of the result's shape, in float32 at least."""
    result = V.graph.current_node.meta["val"]
    wide = torch.promote_types(result.dtype, torch.float32)
    cast = [
        lowering.to_dtype(lowering.maybe_copy_cpu_scalar(each, result.device), wide)
        if isinstance(each, ir.TensorBox)
        else each
        for each in operands
    ]
    return lowering.broadcast_tensors(*lowering.promote_constants(cast)), wide


def exact_remainder(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor subtracts a rounded multiple of the divisor, which leaves nothing of a large float's remainder."""

    def floored(a: Any, b: Any, dtype: torch.dtype) -> Any:
        remainder = ops.fmod(a, b)
        return ops.where(_crosses_zero(remainder, b, dtype), remainder + b, remainder)

    def repaired(a: Any, b: Any) -> Any:
        if not (dtype := V.graph.current_node.meta["val"].dtype).is_floating_point:
            return usual(a, b)
        operands, wide = _widened(a, b)
        as_in_eager = (lowering.to_dtype(_rounded_for_certain(lowering.to_dtype(x, dtype)), wide) for x in operands)
        return lowering.to_dtype(lowering.make_pointwise(functools.partial(floored, dtype=wide))(*as_in_eager), dtype)

    return repaired


def divided(usual: Callable[..., Any]) -> Callable[..., Any]:
    """A GPU's float32 division is approximate, and may land just below a whole number."""

    def repaired(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
        dtype = V.graph.current_node.meta["val"].dtype
        if rounding_mode is None or not dtype.is_floating_point:
            return usual(a, b, rounding_mode=rounding_mode)
        operands, wide = _widened(a, b)
        if rounding_mode == "floor":
            return lowering.to_dtype(
                lowering.make_pointwise(functools.partial(_floor_quotient, dtype=wide))(*operands), dtype
            )
        exact = lowering.div(*(lowering.to_dtype(each, torch.float64) for each in operands))
        return lowering.trunc(_rounded(lowering.to_dtype(lowering.to_dtype(exact, wide), dtype)))

    return repaired


def stored_if_it_may_trap(divide: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a padding or a concatenation, the CPU's vector code would divide the masked lanes by zero."""

    def repaired(a: Any, b: Any, **kwargs: Any) -> Any:
        result = divide(a, b, **kwargs)
        if (
            isinstance(b, ir.TensorBox)
            and result.get_device().type == "cpu"
            and not result.get_dtype().is_floating_point
        ):
            result.realize()
        return result

    return repaired


def typed_as_in_eager(usual: Callable[..., Any]) -> Callable[..., Any]:
    """`any` of bytes gives bytes, and a product of small integers gives small integers."""

    def repaired(x: ir.TensorBox, *args: Any, **kwargs: Any) -> Any:
        result, dtype = usual(x, *args, **kwargs), x.get_dtype()
        is_widened = result.get_dtype() is torch.int64 or dtype is torch.uint8
        return lowering.to_dtype(result, dtype) if is_widened else result

    return repaired


def decompositions() -> dict[Any, Callable[..., Any]]:
    table = select_decomp_table()

    def summed(op: Any, x: Any, other: Any, **kwargs: Any) -> Any:
        """Older releases lose `alpha` when they turn a changing float into a tensor."""
        if isinstance(other, torch.SymFloat) and "alpha" in kwargs:
            return op(x, other * kwargs["alpha"])
        return table[op](x, other, **kwargs) if op in table else NotImplemented

    def addmm(*args: Any, **kwargs: Any) -> Any:
        """With a `beta` of zero, the bias is not read."""
        return NotImplemented if kwargs.get("beta") == 0 else table[aten.addmm.default](*args, **kwargs)

    sums = {op: functools.partial(summed, op) for op in (aten.add.Tensor, aten.sub.Tensor)}
    return {**table, **sums, aten.addmm.default: addmm}


def unless_unsigned(absolute: Callable[..., Any]) -> Callable[..., Any]:
    """C++ widens the absolute value of a byte, so that later arithmetic does not wrap round."""
    return lambda x: absolute(x) if x.get_dtype().is_signed else lowering.clone(x)


def by_logarithm_if_large(usual: Callable[..., Any]) -> Callable[..., Any]:
    """The CPU's vector code for `asinh` and `acosh` squares its operand, which overflows."""

    def mended(x: Any, result: Any, dtype: torch.dtype) -> Any:
        large = ops.log(ops.abs(x)) + ops.constant(math.log(2), dtype)
        return ops.where(ops.isinf(result), ops.copysign(large, x), result)

    def repaired(x: ir.TensorBox) -> Any:
        if x.get_device().type != "cpu" or not (dtype := x.get_dtype()).is_floating_point:
            return usual(x)
        return lowering.make_pointwise(functools.partial(mended, dtype=dtype))(x, usual(x))

    return repaired
