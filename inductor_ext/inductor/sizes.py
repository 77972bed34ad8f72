"""torch's sympy expressions as the Program's."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ..codegen.expr import Expr, apply, is_integer, simplest
from ..errors import FallbackError, FallbackReason


def _fold(name: str) -> Callable[..., Expr]:
    return lambda *args: functools.reduce(functools.partial(apply, name), args)


def _primitive(name: str) -> Callable[..., Expr]:
    return functools.partial(apply, name)


_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *args: functools.reduce(operator.add, args),
    "Mul": lambda *args: functools.reduce(operator.mul, args),
    "Max": _fold("max"),
    "Min": _fold("min"),
    "And": _fold("bit_and"),
    "Or": _fold("bit_or"),
    "Not": lambda value: apply("eq", value, 0),
    "Identity": lambda value: value,
    "CeilDiv": lambda a, b: -apply("floordiv", -a, b),
    "ModularIndexing": lambda value, divisor, modulus: apply("mod", apply("floordiv", value, divisor), modulus),
    "TruncToFloat": lambda value: apply("to_float", apply("to_int", value)),
    **{
        theirs: _primitive(ours)
        for ours, names in {
            "floordiv": "FloorDiv CleanDiv",
            "mod": "Mod PythonMod",
            "truediv": "IntTrueDiv FloatTrueDiv",
            "ipow": "PowByNatural",
            "pow": "FloatPow",
            "abs": "Abs",
            "select": "Where ITE",
            "to_float": "ToFloat",
            "to_int": "TruncToInt",
            "floor": "FloorToInt",
            "ceil": "CeilToInt",
            "round_even": "RoundToInt",
            "round_decimal": "RoundDecimal",
            "lshift": "LShift",
            "rshift": "RShift",
            "bit_and": "BitwiseFn_bitwise_and",
            "bit_or": "BitwiseFn_bitwise_or",
            "bit_xor": "BitwiseFn_bitwise_xor",
            "eq": "Equality",
            "ne": "Unequality",
            "lt": "StrictLessThan",
            "le": "LessThan",
            "gt": "StrictGreaterThan",
            "ge": "GreaterThan",
        }.items()
        for theirs in names.split()
    },
    **{
        f"OpaqueUnaryFn_{name}": _primitive(name)
        for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
    },
}
_LIMITS = {
    "IntInfinity": 2**63 - 1,
    "NegativeIntInfinity": -(2**63),
    "Infinity": math.inf,
    "NegativeInfinity": -math.inf,
}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | sympy.Basic | torch.SymInt | torch.SymFloat | torch.SymBool)


def is_truth(value: Any) -> bool:
    return isinstance(value, bool | torch.SymBool) or (
        isinstance(value, sympy.Basic) and not isinstance(value, sympy.Expr)
    )


def convert(value: Any, look_up: Callable[[sympy.Symbol], Expr]) -> Expr:
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        value = value.node.expr
    if isinstance(value, int | float):
        return int(value) if isinstance(value, bool) else value
    name = type(value).__name__
    if name in _LIMITS:
        return _LIMITS[name]
    if value.is_Number:
        return simplest(value)
    if value.is_Symbol:
        return look_up(value)
    if value is sympy.true or value is sympy.false:
        return int(bool(value))

    def part(each: Any) -> Expr:
        return convert(each, look_up)

    if name in ("floor", "ceiling"):
        sign = 1 if name == "floor" else -1
        numerator, denominator = map(part, value.args[0].as_numer_denom())
        if is_integer(numerator) and is_integer(denominator):
            return simplest(sign * apply("floordiv", sign * numerator, denominator))
        return apply("floor" if sign == 1 else "ceil", part(value.args[0]))
    if name == "Pow":
        natural = value.exp.is_integer and value.exp.is_nonnegative and value.base.is_integer
        return apply("ipow" if natural else "pow", part(value.base), part(value.exp))
    if name == "Piecewise":
        *cases, (otherwise, _) = value.args
        result = part(otherwise)
        for case, condition in reversed(cases):
            result = apply("select", part(condition), part(case), result)
        return result
    if name in ("Add", "Mul") and any(not each.is_Integer for each in value.atoms(sympy.Rational)):
        numerator, denominator = value.as_numer_denom()
        if denominator != 1:  # a size such as s0/2, which its guards make whole
            return apply("floordiv" if numerator.is_integer else "truediv", part(numerator), part(denominator))
    if name not in _FUNCTIONS:
        raise FallbackError(FallbackReason.EXPRESSION, f"the size expression {value} uses {name}")
    return simplest(_FUNCTIONS[name](*map(part, value.args)))
