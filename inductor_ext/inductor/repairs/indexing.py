"""Inductor does integer arithmetic on positions with SymPy, whose numbers neither wrap round nor truncate as C's do."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import tiling_utils
from torch._inductor.index_propagation import IndexPropagation, IndexPropVar
from torch.utils._sympy.functions import ModularIndexing, Where
from torch.utils._sympy.value_ranges import bound_sympy

_PRODUCTS = ("mul", "square")


def _may_overflow(handler: Any, name: str, value: Any) -> bool:
    """A kernel's positions have 32 bits. A sum with a dynamic size is left to the guard on that size."""
    if name == "index_expr" or value.is_constant() or value.dtype.is_floating_point:
        return False
    if value.dtype is torch.bool:
        return True
    limits = torch.iinfo(value.dtype if value.dtype.itemsize < 4 else torch.int32)
    bounds = bound_sympy(value.expr, dict(handler.var_to_range))
    if limits.min <= bounds.lower and bounds.upper <= limits.max:
        return False
    return name in _PRODUCTS or limits.bits < 32 or any(abs(x) > 1 << 30 for x in value.expr.atoms(sympy.Integer))


def _is_odd_division(handler: Any, name: str, args: Any) -> bool:
    """The simplifier takes a divisor for a size, and a remainder's dividend for a position."""
    if name not in ("floordiv", "mod", "remainder"):
        return False
    a, b = (sympy.sympify(each.value.expr if isinstance(each, IndexPropVar) else each) for each in args)
    unsigned = (b,) if name == "floordiv" else (a, b)
    return any(each not in handler.shape_env.var_to_range for each in b.free_symbols) or not all(
        each.is_nonnegative or handler.statically_true(each >= 0) for each in unsigned
    )


def _wrapping(propagate: Callable[..., Any]) -> Callable[..., Any]:
    def widened(handler: Any, operand: Any) -> Any:
        is_long = isinstance(operand, IndexPropVar) and operand.value.dtype is torch.int64
        return handler.fallback("to_dtype", (operand, torch.int64), {}) if is_long else operand

    def repaired(handler: Any, name: str, args: Any, kwargs: Any) -> Any:
        if kwargs.get("use_compute_types") is False:  # a cast that is meant to round
            return handler.fallback(name, args, kwargs)
        if _is_odd_division(handler, name, args):
            return handler.fallback(name, args, kwargs)
        result = propagate(handler, name, args, kwargs)
        if isinstance(result, IndexPropVar) and result.is_symbolic and _may_overflow(handler, name, result.value):
            return handler.fallback(name, [widened(handler, each) for each in args], kwargs)
        return result

    return repaired


def _never_negative(simplified: Callable[..., Any]) -> Callable[..., Any]:
    """Older releases drop a multiple of the modulus from a sum, though what is left may be negative."""

    def repaired(cls: type, base: sympy.Expr, divisor: sympy.Expr, modulus: sympy.Expr) -> Any:
        result = simplified(base, divisor, modulus)
        if isinstance(base, sympy.Add) and isinstance(result, ModularIndexing):
            return result if all(each.is_nonnegative for each in sympy.Add.make_args(result.args[0])) else None
        return result

    return repaired


def _unless_it_branches(solve: Callable[..., Any]) -> Callable[..., Any]:
    """The search for a tiling fails on a position that is chosen by a condition."""
    return lambda position: None if position.has(Where) else solve(position)


@contextlib.contextmanager
def exact() -> Iterator[None]:
    with (
        mock.patch.object(tiling_utils, "solve_for_tiling", _unless_it_branches(tiling_utils.solve_for_tiling)),
        mock.patch.object(IndexPropagation, "propagate_sympy", _wrapping(IndexPropagation.propagate_sympy)),
        mock.patch.object(ModularIndexing, "eval", classmethod(_never_negative(ModularIndexing.eval))),
    ):
        yield
