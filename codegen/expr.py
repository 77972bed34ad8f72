"""Size and scalar expressions.

An expression is a Python number or a sympy tree of sums, products and the primitives below. Each primitive has
Python's meaning, here and in its C++ twin in `wrappers/include/ix/scalars.h`. Truth values are the integers 0 and 1.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import sympy

Expr = Any  # int | float | sympy.Expr
Values = Mapping[sympy.Symbol, int | float]


class Primitive(sympy.Function):
    """A function that folds when its arguments are numbers, and is otherwise opaque to sympy."""

    compute: ClassVar[Callable[..., Any]]

    @classmethod
    def eval(cls, *args: Any) -> Any:
        if not all(arg.is_Number for arg in args):
            return None
        try:
            value = cls.compute(*map(simplest, args))
        except (ArithmeticError, ValueError):
            return None  # raises when, and if, the generated code reaches it
        return sympy.Float(value) if isinstance(value, float) else sympy.Integer(int(value))


PRIMITIVES: dict[str, Any] = {}


def _define(name: str, compute: Callable[..., Any], gives: type | None) -> None:
    """`gives` is None for a primitive whose result is an integer if its operands are."""

    def is_integer(self: Any) -> bool:
        operands = self.args[1:] if name == "select" else self.args
        return gives is int if gives else all(operand.is_integer for operand in operands)

    PRIMITIVES[name] = type(name, (Primitive,), {"compute": staticmethod(compute), "_eval_is_integer": is_integer})


_define("floordiv", operator.floordiv, None)
_define("mod", operator.mod, None)
_define("max", max, None)
_define("min", min, None)
_define("abs", abs, None)
_define("select", lambda condition, yes, no: yes if condition else no, None)
_define("ipow", operator.pow, int)
_define("round_even", round, int)
_define("to_int", math.trunc, int)
_define("to_float", float, float)
_define("truediv", operator.truediv, float)
_define("pow", math.pow, float)
_define("round_decimal", lambda value, digits: round(float(value), digits), float)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "lshift", "rshift"):
    _define(_name, getattr(operator, _name), int)
for _name in ("and", "or", "xor"):
    _define(f"bit_{_name}", getattr(operator, f"__{_name}__"), int)
for _name in ("floor", "ceil"):
    _define(_name, getattr(math, _name), int)
for _name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"):
    _define(_name, getattr(math, _name), float)


def apply(name: str, *args: Expr) -> Expr:
    return simplest(PRIMITIVES[name](*args))


def symbol(name: str, *, integer: bool = True, positive: bool = False) -> sympy.Symbol:
    return sympy.Symbol(name, integer=integer, positive=positive or None)


def simplest(value: Expr) -> Expr:
    """A Python number if the expression is constant. Static graphs never pay for sympy this way."""
    if isinstance(value, sympy.Number):
        return int(value) if value.is_Integer else float(value)
    return value


def is_integer(value: Expr) -> bool:
    return isinstance(value, int) or (not isinstance(value, float) and bool(value.is_integer))


def symbols_of(values: Iterable[Expr]) -> set[sympy.Symbol]:
    return {each for value in values if isinstance(value, sympy.Basic) for each in value.free_symbols}


def evaluate(value: Expr, values: Values) -> Expr:
    if not isinstance(value, sympy.Basic):
        return value
    return simplest(value.xreplace({each: sympy.sympify(values[each]) for each in value.free_symbols}))


def maximum(values: Iterable[Expr]) -> Expr:
    distinct = list(dict.fromkeys(values))
    numbers = [value for value in distinct if not isinstance(value, sympy.Basic)]
    terms = [value for value in distinct if isinstance(value, sympy.Basic)] + ([max(numbers)] if numbers else [])
    while len(terms) > 1:  # pairwise, so that the tree stays shallow
        terms = [*terms[2:], apply("max", terms[0], terms[1])]
    return terms[0]


def round_up(value: Expr, multiple: int) -> Expr:
    if isinstance(value, int):
        return -(-value // multiple) * multiple
    if value.as_coeff_Mul()[0] % multiple == 0:
        return value
    return apply("floordiv", value + multiple - 1, multiple) * multiple


def span(sizes: Iterable[Expr], strides: Iterable[Expr]) -> Expr:
    """The number of elements from a strided tensor's first to its last."""
    total: Expr = 1
    nonempty: Expr = 1
    for size, stride in zip(sizes, strides, strict=True):
        total += (size - 1) * stride
        nonempty *= int(size > 0) if isinstance(size, int) else 1 if size.is_positive else apply("gt", size, 0)
    return simplest(sympy.expand(total) * nonempty if isinstance(total, sympy.Basic) else total * nonempty)
