"""What a Dynamo graph's tensor holds at a symbolic index, where that follows from sizes alone.

An element is a Python number, an integer expression, or None if it is not known.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .. import substitution
from ..patterns import call_of, value_of
from ..values import tensors_in
from .templates import is_one

_FILLS = {"ones": 1, "zeros": 0, "full": "fill_value", "scalar_tensor": "s"}
_RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "alias", "detach")
_POINTWISE = ("_to_copy", "clone", "masked_fill")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(("_to_copy", "clone"), operator.pos),
    "floor_divide": FloorDiv,
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _number(value: Any) -> Any:
    value = value.node.expr if isinstance(value, torch.SymInt) else value
    return int(value) if isinstance(value, sympy.Integer) else value


def broadcast(tensor: torch.Tensor, index: Sequence[Any]) -> list[Any]:
    return [0 if is_one(n) else at for n, at in zip(tensor.shape, index[len(index) - tensor.dim() :], strict=True)]


class Formula(TorchDispatchMode):
    """Runs a node's ancestors on fake tensors, to learn the ATen op that made each."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.makers: dict[int, tuple[Any, tuple[Any, ...], dict[str, Any], torch.Tensor]] = {}
        self.ranges: dict[sympy.Symbol, ValueRanges[Any]] = dict(value_of(node).fake_mode.shape_env.var_to_range)

        @functools.cache
        def run(node: Node) -> Any:
            example = value_of(node)
            if node.op not in ("call_function", "call_method") or not isinstance(example, torch.Tensor):
                return example
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), run)
            if example._version or any(id(each) not in self.makers for each in tensors_in((args, kwargs))):
                return example
            return call_of(node, args, kwargs)

        with substitution.untraced(value_of(node)), self:
            self.tensor = run(node)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and isinstance(result, torch.Tensor):
            self.makers[id(result)] = op, args, kwargs or {}, result
        return result

    def variable(self, size: Any) -> sympy.Symbol:
        """Any place along an axis."""
        symbol = sympy.Dummy(integer=True, nonnegative=True)
        self.ranges[symbol] = ValueRanges(0, self._bounds(_number(size) - 1).upper)
        return symbol

    def _bounds(self, value: Any) -> ValueRanges[Any]:
        return bound_sympy(sympy.sympify(value), self.ranges)

    def _compare(self, name: str, difference: Any) -> bool | None:
        bounds = self._bounds(difference)
        signs = [sign for sign in (-1, 0, 1) if sympy.sign(bounds.lower) <= sign <= sympy.sign(bounds.upper)]
        outcomes = {getattr(operator, name)(sign, 0) for sign in signs}
        return outcomes.pop() if len(outcomes) == 1 else None

    def at(self, tensor: torch.Tensor, index: Sequence[Any]) -> Any:
        if id(tensor) not in self.makers or tensor._version:
            return None
        op, args, kwargs, _ = self.makers[id(tensor)]
        name = op.overloadpacket.__name__
        formals = op._schema.arguments
        given = {
            each.name: args[n] if n < len(args) else kwargs.get(each.name, each.default_value)
            for n, each in enumerate(formals)
        }
        if (fill := _FILLS.get(name.removeprefix("new_").removesuffix("_like"))) is not None:
            value = _number(given.get(fill, fill))
            return computed(lambda: torch.full((), value, dtype=tensor.dtype)) if _is_constant(value) else None
        if name == "lift_fresh" and (constant := getattr(tensor, "constant", None)) is not None:
            return computed(lambda: constant) if constant.numel() == 1 else None
        if name == "arange" and tensor.dtype in (torch.int32, torch.int64):
            start, step = (_number(given.get(each, usual)) for each, usual in (("start", 0), ("step", 1)))
            return _number(start + step * index[0]) if sympy.sympify(start + step).is_integer else None
        if name in _POINTWISE or torch.Tag.pointwise in op.tags:
            return self._pointwise(name, tensor, index)
        if name in ("tril", "triu"):
            kept = self._compare("le" if name == "tril" else "ge", index[-1] - index[-2] - _number(given["diagonal"]))
            return self.at(args[0], index) if kept else None if kept is None else 0
        if name == "cumsum":  # of zeros, as where positions never start again
            axis = given["dim"] % len(index)
            anywhere = [self.variable(tensor.shape[axis]) if n == axis else at for n, at in enumerate(index)]
            return 0 if self.at(args[0], anywhere) == 0 else None
        if name == "cat":
            return self._joined(args[0], given["dim"], index)
        source = self._source(name, given, tensor, list(index))
        return None if source is None else self.at(args[0], source)

    def _source(self, name: str, given: Mapping[str, Any], tensor: torch.Tensor, index: list[Any]) -> list[Any] | None:
        """Where a view or a gather finds an element."""
        if name in _RESHAPES and given["self"].dtype == tensor.dtype:
            long = [(at, n) for at, n in zip(index, tensor.shape, strict=True) if not is_one(n)]
            sizes = [_number(n) for n in given["self"].shape if not is_one(n)]
            is_same = sizes == [_number(n) for _, n in long]
            return [0 if is_one(n) else long.pop(0)[0] for n in given["self"].shape] if is_same else None
        if name == "expand":
            return broadcast(given["self"], index)
        if name == "repeat":
            axes = zip(given["self"].shape[::-1], given["repeats"][::-1], strict=False)
            return broadcast(given["self"], index) if all(is_one(n) or is_one(times) for n, times in axes) else None
        if name == "slice" and self._compare("ge", start := _number(given["start"]) or 0):
            index[given["dim"]] = start + _number(given["step"]) * index[given["dim"]]
            return index
        if name in ("transpose", "t") and len(index) > 1:
            first, second = given.get("dim0", 0), given.get("dim1", 1)
            index[first], index[second] = index[second], index[first]
            return index
        if name == "index" and len(given["indices"]) == given["self"].dim():
            if all(each is not None and each.dtype == torch.int64 for each in given["indices"]):
                places = [self.at(each, broadcast(each, index)) for each in given["indices"]]
                return places if all(each is not None and self._compare("ge", each) for each in places) else None
        return None

    def _joined(self, parts: Sequence[torch.Tensor], axis: int, index: Sequence[Any]) -> Any:
        """Known if one element is put in front, and continues the rest backwards."""

        def element(part: torch.Tensor, place: Any) -> Any:
            return self.at(part, [place if n == axis % len(index) else at for n, at in enumerate(index)])

        if len(parts) != 2 or parts[0].dtype != parts[1].dtype or not is_one(parts[0].shape[axis]):
            return None
        first = element(parts[0], 0)
        return element(parts[1], index[axis] - 1) if first is not None and first == element(parts[1], -1) else None

    def _pointwise(self, name: str, tensor: torch.Tensor, index: Sequence[Any]) -> Any:
        op, args, kwargs, _ = self.makers[id(tensor)]
        values = [self.at(x, broadcast(x, index)) if isinstance(x, torch.Tensor) else _number(x) for x in args]
        if any(isinstance(each, sympy.Expr) for each in values):
            is_whole = all(type(each) is int or getattr(each, "is_integer", None) is True for each in values)
            if not is_whole or kwargs.get("alpha", 1) != 1 or any(x.is_floating_point() for x in tensors_in(args)):
                return None
            if name in _COMPARISONS:
                return self._compare(name, values[0] - values[1])
            if name not in _ARITHMETIC or len(values) > 2 or tensor.dtype not in (torch.int32, torch.int64):
                return None
            bounds = self._bounds(result := _ARITHMETIC[name](*values))
            return int(bounds.lower) if bounds.is_singleton() else result
        choices = []
        for arg, value in zip(args, values, strict=True):
            is_open = isinstance(arg, torch.Tensor) and value is None
            if is_open and arg.dtype != torch.bool:
                return None
            choices.append((False, True) if is_open else (value,))

        def outcome(chosen: Sequence[Any]) -> torch.Tensor:
            pairs = zip(args, chosen, strict=True)
            real = [
                torch.full([1] * x.dim(), value, dtype=x.dtype) if isinstance(x, torch.Tensor) else value
                for x, value in pairs
            ]
            return op(*real, **tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs))

        outcomes = {computed(functools.partial(outcome, each)) for each in itertools.product(*choices)}
        return outcomes.pop() if len(outcomes) == 1 and torch.Tag.nondeterministic_seeded not in op.tags else None


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float)


def computed(function: Callable[[], torch.Tensor]) -> Any:
    """By torch itself on the CPU, so with its rounding and its promotion of types."""
    with _disable_current_modes(), torch.device("cpu"):
        return function().item()
