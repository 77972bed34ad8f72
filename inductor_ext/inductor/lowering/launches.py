"""Launches of Triton and C++ kernels."""

from typing import Any

import torch
from torch._inductor import ir

from ...codegen import expr
from ...codegen import program as p
from ...errors import FallbackError, FallbackReason
from ..schedule import MixOrderFinish
from ..scope import exact, opaque, unbox
from .state import Lowering

aten = torch.ops.aten


def launch(lowering: Lowering, line: Any) -> None:
    kernel = lowering.schedule.kernels.get(line.kernel_name)
    if kernel is None or isinstance(kernel, FallbackError):
        raise kernel or FallbackError(FallbackReason.KERNEL, f"{line.kernel_name} is chosen at run time")
    scope = lowering.scope
    if isinstance(kernel, p.CpuKernel):
        lowering.builder.kernels[kernel.name] = kernel
        args = (
            exact(scope.named(arg)) if param.type == "ptr" else scope.number_named(arg)
            for param, arg in zip(kernel.params, line.call_args, strict=True)
        )
        lowering.emit(p.Launch(kernel.name, tuple(args)))
        return
    given = list(line.raw_args or line.call_args)
    names = kernel.argument_names
    if line.raw_keys:  # a user's kernel: by keyword, in any order, then the grid
        named = [key for key in line.raw_keys if key]
        names = named + names[len(names) - (len(given) - len(named)) :]
    if len(names) != len(given):
        raise FallbackError(FallbackReason.KERNEL, f"the grid of {kernel.name} is computed in Python")
    signature = kernel.tuner.triton_meta["signature"]
    values = {
        name: _kernel_argument(lowering, arg, signature.get(name, "")) for name, arg in zip(names, given, strict=True)
    }
    lowering.emit(kernel.launch(values, lowering.builder))


def _kernel_argument(lowering: Lowering, arg: Any, kind: str) -> Any:
    scope, arg = lowering.scope, unbox(arg)
    if isinstance(arg, ir.TMADescriptorStable):
        return p.TensorMap(exact(scope.view(arg.tensor)), tuple(map(int, arg.block_shape)), 0, 0)
    if not isinstance(arg, str | ir.Buffer | ir.ReinterpretView):
        return None if arg is None else scope.number(arg)
    view = scope.named(arg) if isinstance(arg, str) else scope.view(arg)
    if kind not in p.SCALAR_TYPES:
        return exact(view)
    # A 0-dim CPU tensor, passed by value. Reading it before the first step keeps the launches in one run.
    early = view.storage in lowering.unchanging and view.whole
    if early and view.storage in lowering.items:
        return lowering.items[view.storage]
    item = lowering.items[view.storage] = lowering.builder.symbol("item", 1.0 if kind.startswith("fp") else 1)
    (lowering.early_reads if early else lowering.builder.steps).append(p.Read(item, opaque(view), "item"))
    return item


def finish_mix_order(lowering: Lowering, finish: MixOrderFinish) -> None:
    scope, kernel = lowering.scope, finish.kernel
    rows, columns = scope.number(kernel.numels["x"]), scope.number(kernel.numels["r0_"])
    splits = expr.apply("floordiv", rows + kernel.rsplit_size - 1, kernel.rsplit_size)
    workspace = scope.named(finish.workspace)
    for index, partial in enumerate(kernel.saved_partial_accumulate):
        name = finish.target(partial.buffer_name)
        if name in lowering.graph.removed_buffers:
            continue
        offset = expr.simplest(workspace.offset + index * splits * columns * 4)
        partials = p.View(workspace.storage, "float32", (splits, columns), (columns, 1), offset)
        buffer = lowering.graph.get_buffer(name)
        if name in scope.views or isinstance(buffer.get_layout(), ir.NonOwningLayout):
            target = scope.views[name] = scope.views.get(name) or scope.view(buffer.get_layout().view)
        else:
            target = lowering.declare(buffer)
        reduce = {"sum": aten.sum, "max": aten.amax, "min": aten.amin, "prod": aten.prod}[partial.reduction_type]
        strides = tuple(map(scope.number, ir.FlexibleLayout.contiguous_strides(buffer.get_size())))
        if partial.reduction_type == "sum" and target.strides == strides and "float8" not in target.dtype:
            from ..triton_kernels import column_sums

            flat = p.View(target.storage, target.dtype, (columns,), (1,), target.offset)
            lowering.emit(column_sums(flat, partials, lowering.builder))
            continue
        device = lowering.builder.storages[workspace.storage].device
        total = lowering.builder.storage(f"{name}_total", p.Origin.BUFFER, device, expr.simplest(columns * 4))
        lowering.emit(p.Declare(total))
        lowering.op(reduce, [partials, 0], {"out": p.View(total, "float32", (columns,), (1,))})
        lowering.op(aten.copy_.default, [target, p.View(total, "float32", target.sizes, strides)])
