"""What an extern node returns: its tensors, and the sizes that depend on data."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch.fx.experimental.symbolic_shapes import CallMethodKey, ConvertIntKey, DivideByKey, resolve_unbacked_bindings

from ...codegen import expr
from ...codegen import program as p
from ...errors import FallbackError, FallbackReason
from ..scope import unbox
from ..values import device_code
from .state import Lowering


def read(lowering: Lowering, symbol: sympy.Symbol, source: p.View, path: Sequence[Any]) -> None:
    """Defines a data-dependent symbol. `path` is torch's way from a value to it."""
    what, dim = "item", 0
    if path and isinstance(path[0], CallMethodKey):
        what = path[0].name.removeprefix("storage_")
        dim, path = (path[1].idx, path[2:]) if what in ("size", "stride") else (0, path[1:])
    if what not in ("item", "size", "stride", "offset") or not all(
        isinstance(k, ConvertIntKey | DivideByKey) for k in path
    ):
        raise FallbackError(FallbackReason.EXPRESSION, f"{symbol} is found by {what} and {path}")
    value = whole = lowering.scope.define(symbol)
    lowering.emit(p.Read(whole, source, what, dim))
    for key in path:
        if isinstance(key, DivideByKey):
            divisor = lowering.scope.number(key.divisor)
            lowering.emit(
                p.Check(
                    expr.apply("eq", expr.apply("mod", value, divisor), 0),
                    f"{symbol} is not a multiple of {divisor}",
                )
            )
            value = expr.apply("floordiv", value, divisor)
    lowering.scope.assign(symbol, value)


def storages(lowering: Lowering, node: Any) -> dict[tuple[int, ...], tuple[str, Any]]:
    """A storage for each value that a node returns, with the buffer that describes it if it is a tensor."""
    found: dict[tuple[int, ...], tuple[str, Any]] = {}
    for path, buffer in described(node).items():
        if not buffer.should_allocate():
            found[path] = (
                lowering.builder.storage(buffer.get_name(), p.Origin.RESULT, device_code(buffer.get_device())),
                buffer,
            )
    for _, path, _ in _bindings(lowering, node):
        if path not in found:
            found[path] = lowering.builder.storage(node.get_name(), p.Origin.RESULT), None
    return found


def _bindings(lowering: Lowering, node: Any) -> Iterator[tuple[sympy.Symbol, tuple[int, ...], Sequence[Any]]]:
    bindings = resolve_unbacked_bindings(lowering.graph.sizevars.shape_env, getattr(node, "unbacked_bindings", None))
    for symbol, keys in (bindings or {}).items():
        depth = next((n for n, key in enumerate(keys) if not hasattr(key, "idx")), len(keys))
        yield symbol, tuple(key.idx for key in keys[:depth]), keys[depth:]


def adopt(lowering: Lowering, node: Any, results: dict[tuple[int, ...], tuple[str, Any]], label: str) -> None:
    for symbol, path, rest in _bindings(lowering, node):
        read(lowering, symbol, p.View(results[path][0], whole=True), rest)
    for storage, buffer in results.values():
        if buffer is not None and buffer.get_name() not in lowering.graph.removed_buffers:
            lowering.scope.views[buffer.get_name()] = _expect(lowering, storage, buffer, label)


def _expect(lowering: Lowering, storage: str, buffer: Any, label: str) -> p.View:
    view = lowering.scope.laid_out(storage, buffer.get_layout(), whole=True)
    lowering.builder.storages[storage] = dataclasses.replace(lowering.builder.storages[storage], nbytes=view.nbytes)
    lowering.emit_expect(view, label, buffer)
    return view


def tensors_of(node: Any) -> list[Any]:
    leaves = torch.utils._pytree.tree_leaves(list(getattr(node, "outputs", None) or ()))
    return [each for each in map(unbox, leaves) if isinstance(each, ir.MultiOutput)]


def described(node: Any) -> dict[tuple[int, ...], Any]:
    """The buffer of each tensor that a node returns, by its place among the results."""
    if isinstance(node.layout, ir.Layout) and not node.should_allocate():
        return {(): node}
    return {tuple(index for _, index in each.indices): each for each in tensors_of(node)}
