"""A Program as plain data, fit for JSON, and back."""

import base64
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import sympy

from . import expr, program

_RECORDS = {name: cls for name, cls in vars(program).items() if isinstance(cls, type) and dataclasses.is_dataclass(cls)}
_ENUMS = {cls.__name__: cls for cls in (program.Origin, program.OpKind)}
_FUNCTIONS = {"Add": sympy.Add, "Mul": sympy.Mul, "Pow": sympy.Pow, **expr.PRIMITIVES}


def to_data(value: Any) -> Any:
    """Anything that JSON lacks becomes a list that starts with a tag."""
    value = expr.simplest(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return ["float", value.hex()]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, enum.Enum):
        return [type(value).__name__, value.value]
    if isinstance(value, sympy.Symbol):
        return ["symbol", value.name, bool(value.is_integer), bool(value.is_positive)]
    if isinstance(value, sympy.Basic):
        return [type(value).__name__, *map(to_data, value.args)]
    if isinstance(value, tuple):
        return ["tuple", *map(to_data, value)]
    if isinstance(value, Mapping):
        return ["dict", *map(to_data, value.items())]
    return [type(value).__name__, *map(to_data, vars(value).values())]


def from_data(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    tag, parts = data[0], [from_data(part) for part in data[1:]]
    match tag:
        case "float":
            return float.fromhex(parts[0])
        case "bytes":
            return base64.b64decode(parts[0])
        case "symbol":
            return expr.symbol(parts[0], integer=parts[1], positive=parts[2])
        case "tuple":
            return tuple(parts)
        case "dict":
            return dict(parts)
    return (_RECORDS.get(tag) or _ENUMS.get(tag) or _FUNCTIONS[tag])(*parts)
