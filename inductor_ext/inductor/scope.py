"""What the names of one Inductor graph stand for in the Program."""

import dataclasses
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import SymbolicCallArg
from torch.utils._sympy.singleton_int import SingletonInt

from ..codegen import expr
from ..codegen import program as p
from ..codegen.dtypes import DTYPES
from ..errors import FallbackError, FallbackReason
from . import sizes
from .values import device_code, dtype_name


def unbox(node: Any) -> Any:
    while isinstance(node, ir.MutableBox):
        node = node.data
    return node


class Builder:
    """The Program under construction. Subgraphs are inlined, so all scopes share one."""

    def __init__(self) -> None:
        self.storages: dict[str, p.Storage] = {}
        self.kernels: dict[str, p.Kernel] = {}
        self.steps: list[p.Step] = []
        self.hints: dict[sympy.Symbol, int | float] = {}
        self.constants: dict[torch.Tensor, p.View] = {}
        self.unaligned: set[str] = set()  # inputs and results that no step aligns
        self.reused: set[str] = set()  # storages whose memory a later buffer takes over
        self.trials: dict[Any, Any] = {}  # the kernels that await timing, each with a launch for each configuration

    def storage(self, name: str, origin: p.Origin, device: int = p.CPU, nbytes: Any = 0, stable: bool = False) -> str:
        """Returns the name given, made unique."""
        name = f"{name}_{len(self.storages)}" if name in self.storages else name
        self.storages[name] = p.Storage(name, origin, device, nbytes, stable)
        return name

    def symbol(self, name: str, hint: int | float, positive: bool = False) -> sympy.Symbol:
        taken = any(each.name == name for each in self.hints)
        made = expr.symbol(
            f"{name}_{len(self.hints)}" if taken else name, integer=isinstance(hint, int), positive=positive
        )
        self.hints[made] = hint
        return made


class Scope:
    _UNKNOWN_SIZE = 1024  # the hint for a size that depends on data

    def __init__(self, builder: Builder, graph: Any, outer: "Scope | None" = None) -> None:
        self.builder = builder
        self.graph = graph
        self.views: dict[str, p.View] = {}
        self.symbols: dict[str, expr.Expr] = dict(outer.symbols) if outer else {}
        self._converted: dict[Any, expr.Expr] = {}

    def emit(self, *steps: p.Step) -> None:
        self.builder.steps += steps

    def is_ragged(self, symbol: sympy.Symbol) -> bool:
        """A nested tensor's size, which has no number."""
        return isinstance(self.graph.sizevars.shape_env.backed_var_to_val.get(symbol), SingletonInt)

    def define(self, symbol: sympy.Symbol) -> sympy.Symbol:
        """A new Program symbol for one of torch's."""
        known = self.graph.sizevars.shape_env.backed_var_to_val.get(symbol)
        hint = float(known or 1) if not symbol.is_integer else int(self._UNKNOWN_SIZE if known is None else known)
        self.assign(symbol, self.builder.symbol(symbol.name, hint, known is not None and bool(symbol.is_positive)))
        return self.symbols[symbol.name]

    def assign(self, symbol: sympy.Symbol, value: expr.Expr) -> None:
        self.symbols[symbol.name] = value
        self._converted.clear()

    def _look_up(self, symbol: sympy.Symbol) -> expr.Expr:
        if symbol.name in self.symbols:
            return self.symbols[symbol.name]
        sizevars = self.graph.sizevars
        replacements = sizevars.shape_env.replacements
        meaning = sizevars.inv_precomputed_replacements.get(symbol, replacements.get(symbol))
        if meaning is not None:
            return self.number(meaning)
        for alias, target in replacements.items():
            if target == symbol and alias.name in self.symbols:
                return self.symbols[alias.name]
        raise FallbackError(FallbackReason.EXPRESSION, f"nothing in the graph defines the size {symbol}")

    def number(self, value: Any) -> expr.Expr:
        if isinstance(value, SymbolicCallArg):
            value = value.inner_expr
        elif isinstance(value, ir.ShapeAsConstantBuffer):
            value = value.expr
        if not isinstance(value, sympy.Basic) or value.is_Number:
            return sizes.convert(value, self._look_up)
        if value not in self._converted:
            self._converted[value] = sizes.convert(value, self._look_up)
        return self._converted[value]

    def number_named(self, name: str) -> expr.Expr:
        """C++ kernels are given their sizes by name."""
        sizevars = self.graph.sizevars
        for symbol in (
            () if name in self.symbols else (*sizevars.inv_precomputed_replacements, *sizevars.shape_env.var_to_range)
        ):
            if symbol.name == name:
                return self._look_up(symbol)
        return self._look_up(sympy.Symbol(name))

    def laid_out(self, storage: str, layout: Any, offset: expr.Expr = 0, whole: bool = False) -> p.View:
        shape, strides = (tuple(map(self.number, part)) for part in (layout.size, layout.stride))
        return p.View(storage, dtype_name(layout.dtype), shape, strides, offset, whole)

    def named(self, name: str) -> p.View:
        if name in self.views:
            return self.views[name]
        if name not in self.graph.constants:
            raise FallbackError(FallbackReason.VALUE, f"{name} is not a tensor that the graph takes or makes")
        constants, tensor = self.builder.constants, self.graph.constants[name]
        if tensor not in constants:
            storage = self.builder.storage(name, p.Origin.INPUT, device_code(tensor.device), stable=True)
            strides = (0,) * tensor.dim() if tensor.is_mkldnn else tensor.stride()
            constants[tensor] = p.View(storage, dtype_name(tensor.dtype), tuple(tensor.shape), strides, whole=True)
        return constants[tensor]

    def view(self, node: Any) -> p.View:
        node = unbox(node)
        base = self.named(node.get_name())
        if not isinstance(node, ir.ReinterpretView):
            return base
        offset = self.number(node.layout.offset) * DTYPES[base.dtype].itemsize
        view = self.laid_out(base.storage, node.layout, expr.simplest(base.offset + offset))
        return base if dataclasses.replace(view, whole=base.whole) == base else view

    def value(self, node: Any) -> Any:
        """An output of the graph, or an operand of a subgraph."""
        node = unbox(node)
        if node is None or isinstance(node, ir.NoneAsConstantBuffer):
            return None
        if isinstance(node, ir.Buffer | ir.ReinterpretView):
            return opaque(self.view(node))
        if isinstance(node, ir.TorchBindObject) and node.get_name() in self.graph.graph_input_names:
            return p.View(node.get_name(), whole=True)
        number = node.expr if isinstance(node, ir.ShapeAsConstantBuffer) else node
        if not sizes.is_number(number):
            raise FallbackError(FallbackReason.VALUE, f"the graph passes on a {type(node).__name__}")
        return p.Literal("bool", self.number(number)) if sizes.is_truth(number) else self.number(number)


def opaque(view: p.View) -> p.View:
    """For a user that takes an input or result as it comes, whatever its layout."""
    return p.View(view.storage, whole=True) if view.whole else view


def exact(view: p.View) -> p.View:
    """For a user that relies on the layout."""
    return dataclasses.replace(view, whole=False) if view.whole else view
