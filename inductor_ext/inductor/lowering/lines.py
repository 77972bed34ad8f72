"""Goes through Inductor's schedule line by line. A line that is not understood is an error, never skipped."""

from typing import Any

import torch
from torch._inductor import ir

from ...codegen import expr
from ...codegen import program as p
from ...errors import FallbackError, FallbackReason
from .. import blocks
from ..schedule import MixOrderFinish, ZeroFill, blame
from ..scope import opaque
from . import calls, control, launches, results, subgraphs
from .state import Lowering

aten = torch.ops.aten

# Lines with nothing to add. The planner finds last uses itself, each step names its device, layouts are checked by
# Expect steps, sizes are substituted where they are used, and a division by zero raises when it is evaluated.
_IMPLIED = {
    *("CommentLine", "LineContext", "NullLine", "KernelDefinitionLine", "FreeLine", "FreeIfNotReusedLine"),
    *("EnterDeviceContextManagerLine", "ExitDeviceContextManagerLine", "SymbolicCallArgLine", "AssertDivByZeroLine"),
    *("SizeAssertLine", "AssertSizeStrideLine", "GroupedAssertSizeStrideLine", "AssertAlignmentLine"),
}
# Lines that only an extern node writes. The node is translated once, from its own fields, and stands for them all.
_EXTERN = {
    *("str", "ExternKernelAllocLine", "ExternKernelOutLine", "ExternKernelMultiOutLine", "MultiOutputLine"),
    *("IndexPutFallbackLine", "ScatterFallbackLine", "DynamicScalarLine", "UnbackedSymbolDefsLine", "ScalarAssertLine"),
    *("EnterSubgraphLine", "ExitSubgraphLine"),
}
_CALLS = (
    *(ir.ExternKernelAlloc, ir.ExternKernelOut, ir.ScatterFallback, ir.IndexPutFallback, ir.InplaceCopyFallback),
    *(ir.InplaceBernoulliFallback, ir.MutatingFirstArgExternKernel),
)


def translate(lowering: Lowering) -> None:
    done: Any = None
    for line, scheduler_node in lowering.schedule.lines:
        kind = type(line).__name__
        node = getattr(scheduler_node, "node", None)
        try:
            if kind in _EXTERN and isinstance(node, ir.ExternKernel):
                if node is not done:
                    _extern(lowering, done := node)
            elif isinstance(line, MixOrderFinish):
                if line is not done:
                    launches.finish_mix_order(lowering, done := line)
            elif kind not in _IMPLIED:
                _line(lowering, kind, line)
        except FallbackError as error:
            reason, detail, source = error.fallback
            raise FallbackError(reason, detail, source or blame(scheduler_node)) from None


def _line(lowering: Lowering, kind: str, line: Any) -> None:
    scope = lowering.scope
    if kind == "AllocateLine" and not line.comm_buffer:
        if line.node.get_name() not in lowering.graph.removed_buffers:
            lowering.declare(line.node)
    elif kind == "ReuseLine":
        if line.node.get_name() not in lowering.graph.removed_buffers:
            old = scope.named(line.node.get_name())
            lowering.builder.reused.add(old.storage)
            scope.views[line.reused_as.get_name()] = scope.laid_out(
                old.storage, line.reused_as.get_layout(), old.offset
            )
    elif kind == "ReinterpretLine":
        if line.reused_as.get_name() not in lowering.graph.removed_buffers:
            scope.views[line.reused_as.get_name()] = scope.view(line.layout.view)
    elif kind == "KernelCallLine":
        launches.launch(lowering, line)
    elif isinstance(line, ZeroFill):
        lowering.op(aten.zero_.default, [scope.named(line.workspace)])
    else:
        raise FallbackError(FallbackReason.STEP, f"Inductor's schedule has a line of type {kind}: {line!s:.80}")


def _extern(lowering: Lowering, node: Any) -> None:
    scope = lowering.scope
    kind = type(node).__name__
    if isinstance(node, ir.MultiOutput | ir.TMADescriptorStable):
        return  # bound by the step that made it, or encoded at the launch that takes it
    if blocks.is_call(node.op_overload):
        subgraphs.block(lowering, node)
    elif isinstance(node, _CALLS):
        calls.call(lowering, node)
    elif kind in ("Conditional", "Switch"):
        control.branch(lowering, node)
    elif isinstance(node, ir.WhileLoop):
        control.loop(lowering, node)
    elif isinstance(node, ir.InvokeSubgraph):
        outputs = subgraphs.inline(lowering, node.subgraph, node.inputs)
        scope.views.update((each.get_name(), outputs[each.indices[0][1]]) for each in results.tensors_of(node))
    elif isinstance(node, ir.DynamicScalar):
        results.read(lowering, node.sym, opaque(scope.view(node.inputs[0])), node.keypath)
    elif isinstance(node, ir.AssertScalar):
        lowering.emit(p.Check(scope.number(node.scalar), node.msg))
    elif isinstance(node, ir.DynamicSelectStorageOffset):
        index, size = scope.number(node.index), scope.number(node.size)
        index = _clamped(index, size) if node.clamp else _wrapped(index, size)
        offset = scope.number(node.base_offset) + scope.number(node.base_dim_stride) * index
        lowering.emit(p.Let(scope.define(node.unbacked_offset_symbol), expr.simplest(offset)))
    elif isinstance(node, ir.DynamicSliceSize):
        start, end = (_clamped(scope.number(each), scope.number(node.size)) for each in (node.start, node.end))
        step = scope.number(node.step)
        length = expr.apply("max", 0, expr.apply("floordiv", end - start + step - 1, step))
        lowering.emit(p.Let(scope.define(node.unbacked_size_symbol), length))
    else:
        raise FallbackError(FallbackReason.STEP, f"Inductor's schedule has a node of type {kind}")


def _wrapped(index: expr.Expr, size: expr.Expr) -> expr.Expr:
    return expr.apply("select", expr.apply("lt", index, 0), index + size, index)


def _clamped(index: expr.Expr, size: expr.Expr) -> expr.Expr:
    return expr.apply("max", 0, expr.apply("min", size, _wrapped(index, size)))
