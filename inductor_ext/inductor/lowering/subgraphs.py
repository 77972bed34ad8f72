"""Spells out repeated blocks and subgraphs in place."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from ...codegen import expr
from ...codegen import program as p
from .. import blocks
from ..scope import exact, unbox
from ..values import device_code
from . import ops, results
from .state import Lowering, formal_of

aten = torch.ops.aten


def _fitted(lowering: Lowering, view: p.View, buffer: Any, owner: Lowering) -> p.View:
    """The view, or a copy of it, with the strides and alignment that the owner's kernels assume of `buffer`."""
    wanted = lowering.scope.laid_out(view.storage, buffer.get_layout())
    axes = zip(wanted.sizes, view.strides, wanted.strides, strict=True)
    aligned = view.storage not in lowering.builder.unaligned and expr.round_up(view.offset, 16) == view.offset
    if all(size == 1 or ours == theirs for size, ours, theirs in axes) and (
        aligned or not owner.assumed_aligned(buffer)
    ):
        return view
    device = lowering.builder.storages[view.storage].device
    copy = dataclasses.replace(
        wanted, storage=lowering.builder.storage("fitted", p.Origin.BUFFER, device, wanted.nbytes)
    )
    lowering.emit(p.Declare(copy.storage))
    sizes = tuple(1 if stride == 0 else size for size, stride in zip(copy.sizes, copy.strides, strict=True))
    lowering.op(aten.copy_.default, [dataclasses.replace(exact(each), sizes=sizes) for each in (copy, view)])
    return copy


def _weight(lowering: Lowering, place: int, formal: Any) -> p.View:
    builder, name = lowering.builder, f"weight{place}"
    view = lowering.scope.laid_out(name, formal.get_layout(), whole=True)
    if name not in lowering.unchanging:
        lowering.unchanging.add(name)
        device = device_code(formal.get_device())
        builder.storages[name] = dataclasses.replace(builder.storages[name], device=device, nbytes=view.nbytes)
        lowering.emit_expect(view, f"input {place}", formal)
        lowering.early_reads.append(builder.steps.pop())
    return view


def block(lowering: Lowering, node: Any) -> None:
    key, _, *groups = ops.signature(lowering.scope, node)[1]
    inner = lowering.nested(lowering.schedule.blocks[key])
    operands, copied = [], []
    for name, operand in zip(inner.graph.graph_input_names, blocks.find(key).merged(*groups), strict=True):
        if isinstance(formal := formal_of(inner.graph, name), ir.Buffer):
            given = _weight(inner, operand, formal) if isinstance(operand, int) else lowering.scope.view(operand)
            operand = _fitted(lowering, given, formal, inner)
            if operand is not given and name in {*inner.graph.mutated_inputs, *inner.graph.mutated_buffers}:
                copied.append([given, operand])
        operands.append(operand)
    outputs = _run_inner(lowering, inner, operands)
    for pair in copied:
        lowering.op(aten.copy_.default, pair)
    for path, buffer in results.described(node).items():
        lowering.scope.views[buffer.get_name()] = _fitted(lowering, outputs[path[0] if path else 0], buffer, lowering)


def inline(lowering: Lowering, subgraph: Any, operands: Sequence[Any]) -> list[Any]:
    return _run_inner(lowering, lowering.nested(lowering.schedule.subgraphs[subgraph.graph.name]), operands)


def _run_inner(lowering: Lowering, inner: Lowering, operands: Sequence[Any]) -> list[Any]:
    """Lowers another graph in place, on operands that are Inductor's nodes or the Program's values."""
    for name, operand in zip(inner.graph.graph_input_names, operands, strict=True):
        formal = formal_of(inner.graph, name)
        if isinstance(formal, sympy.Symbol):
            inner.scope.assign(
                formal, operand.value if isinstance(operand, p.Literal) else lowering.scope.number(operand)
            )
        elif isinstance(formal, ir.Buffer):
            view = inner.scope.views[name] = operand if isinstance(operand, p.View) else lowering.scope.view(operand)
            for part, value in zip(
                (*formal.get_size(), *formal.get_stride()), (*view.sizes, *view.strides), strict=True
            ):
                if isinstance(part, sympy.Symbol):
                    inner.scope.assign(part, value)
    with V.set_graph_handler(inner.graph):
        inner.translate(inner)
    tensors = ir.Buffer | ir.ReinterpretView
    return [
        (inner.scope.view if isinstance(unbox(each), tensors) else inner.scope.value)(each)
        for each in inner.graph.graph_outputs
    ]
