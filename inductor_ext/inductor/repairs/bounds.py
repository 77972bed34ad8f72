"""The range that Inductor infers for an index decides whether it is wrapped round and checked."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._inductor.bounds import ValueRangeAnalysis
from torch.utils._sympy.value_ranges import ValueRanges


def _quotient(a: Any, b: Any) -> Any:
    """Inductor's own bounds are floats, which fail on an index."""
    floor = ValueRangeAnalysis.floordiv(a, b)
    return ValueRanges(floor.lower, floor.upper + int(bool(floor.upper < 0)))


def _signed(bitwise_and: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor takes the result for positive if an operand has no lower bound."""

    def repaired(a: Any, b: Any) -> Any:
        may_be_negative = all(not each.is_bool and each.lower < 0 for each in map(ValueRanges.wrap, (a, b)))
        return ValueRanges.unknown() if may_be_negative else bitwise_and(a, b)

    return repaired


def _has_wrapped(bounds: Any, dtype: torch.dtype | None) -> bool:
    if bounds.is_bool or dtype not in (torch.uint8, torch.int8, torch.int16, torch.int32):
        return False
    ends = (each for each in (bounds.lower, bounds.upper) if each.is_Integer or dtype is not torch.int32)
    return not all(torch.iinfo(dtype).min <= each <= torch.iinfo(dtype).max for each in ends)


def _wrapping(cast: Callable[..., Any]) -> Callable[..., Any]:
    def repaired(x: Any, dtype: torch.dtype, src_dtype: torch.dtype | None = None, *rest: Any, **more: Any) -> Any:
        is_lost = any(_has_wrapped(ValueRanges.wrap(x), each) for each in (dtype, src_dtype))
        return cast(ValueRanges.unknown() if is_lost else x, dtype, src_dtype, *rest, **more)

    return repaired


def sound() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.multiple(
        ValueRangeAnalysis,
        truncdiv=staticmethod(_quotient),
        bitwise_and=staticmethod(_signed(ValueRangeAnalysis.bitwise_and)),
        to_dtype=staticmethod(_wrapping(ValueRangeAnalysis.to_dtype)),
    )
