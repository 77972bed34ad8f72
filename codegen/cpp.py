"""Expressions and strings as C++ text."""

import math
import struct

import sympy

from .expr import Expr, Primitive, is_integer, simplest


def string(text: str) -> str:
    """Everything but plain printable ASCII is escaped, so that no text can end the literal."""
    plain = set(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode(errors="replace")) + '"'


def integer(value: int) -> str:
    value = (value + (1 << 63)) % (1 << 64) - (1 << 63)
    return "(-9223372036854775807 - 1)" if value == -(1 << 63) else str(value)


def variable(symbol: sympy.Symbol) -> str:
    return f"v_{symbol.name}"


def expression(value: Expr) -> str:
    """Of type Word or double."""
    value = simplest(value)
    if isinstance(value, int):
        return f"Word({integer(int(value))})"
    if isinstance(value, float):
        return value.hex() if math.isfinite(value) else f"from_bits({float_bits(value, 'fp64')})"
    if isinstance(value, sympy.Symbol):
        return variable(value)
    if isinstance(value, sympy.Pow) and value.exp.is_Integer and value.exp > 0:
        return "(" + " * ".join([expression(value.base)] * int(value.exp)) + ")"
    parts = [expression(arg) for arg in value.args]
    if isinstance(value, sympy.Add | sympy.Mul):
        return "(" + (" + " if value.is_Add else " * ").join(parts) + ")"
    if not isinstance(value, Primitive):
        raise ValueError(f"{value} is not made of sums, products and primitives")
    name = type(value).__name__
    if name == "select":  # only the chosen side may be evaluated
        return "({} ? {} : {})".format(*parts)
    if name in ("floordiv", "mod", "max", "min") and not is_integer(value):
        parts = [f"double({part})" for part in parts]
    return f"op::{name}({', '.join(parts)})"


def float_bits(value: Expr, width: str) -> str:
    """The bits of an "fp32" or "fp64" number, as a Word."""
    if width == "fp64" and isinstance(value, int | float):
        return integer(struct.unpack("<q", struct.pack("<d", value))[0])
    return f"{width}_bits({expression(value)})"


def word(value: Expr) -> str:
    return integer(int(value)) if isinstance(value, int) else expression(value)
