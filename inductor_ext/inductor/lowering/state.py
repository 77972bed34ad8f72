"""One graph on its way into a Program, and the steps that every kind of line needs."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.codegen.common import WorkspaceArg

from ...codegen import expr
from ...codegen import program as p
from ...codegen.dtypes import DTYPES
from ...codegen.lifetimes import is_library_op
from ..schedule import Schedule
from ..scope import Builder, Scope, unbox
from ..values import device_code
from . import ops


def formal_of(graph: Any, name: str) -> Any:
    return unbox(graph.graph_inputs_original.get(name, graph.graph_inputs.get(name)))


class Lowering:
    def __init__(
        self,
        builder: Builder,
        schedule: Schedule,
        translate: Callable[["Lowering"], None],
        outer: "Lowering | None" = None,
    ) -> None:
        self.translate = translate  # for the graphs inside this one
        self.builder = builder
        self.schedule = schedule
        self.graph = schedule.graph
        self.scope: Scope = Scope(builder, self.graph, outer.scope if outer else None)
        self.emit = self.scope.emit
        self.early_reads: list[p.Step] = outer.early_reads if outer else []
        self.copy_kernels: dict[int, Any] = outer.copy_kernels if outer else {}
        self.unchanging: set[str] = outer.unchanging if outer else set()  # inputs that the graph does not mutate
        self.items: dict[str, sympy.Symbol] = {}

    def nested(self, schedule: Schedule) -> "Lowering":
        return Lowering(self.builder, schedule, self.translate, self)

    def take_inputs(self, stable: Collection[int]) -> list[str]:
        graph, scope = self.graph, self.scope
        names = graph.graph_input_names
        values = [formal_of(graph, name) for name in names]
        for name, value in zip(names, values, strict=True):
            source = p.View(name, whole=True)
            if isinstance(value, ir.Buffer):
                for what, parts in (("size", value.get_size()), ("stride", value.get_stride())):
                    for dim, part in enumerate(parts):
                        if isinstance(part, sympy.Symbol) and part.name not in scope.symbols:
                            self.emit(p.Read(scope.define(part), source, what, dim))
            elif isinstance(value, sympy.Symbol) and value.name not in scope.symbols and not scope.is_ragged(value):
                self.emit(p.Read(scope.define(value), source, "item"))
        for index, (name, value) in enumerate(zip(names, values, strict=True)):
            if not isinstance(value, ir.Buffer):
                self.builder.storage(name, p.Origin.INPUT)
                continue
            view = scope.views[name] = scope.laid_out(name, value.get_layout(), whole=True)
            self.builder.storage(name, p.Origin.INPUT, device_code(value.get_device()), view.nbytes, index in stable)
            mutated = name in graph.mutated_inputs or name in graph.mutated_buffers
            self.unchanging.update(() if mutated or isinstance(value, ir.DonatedBuffer) else (name,))
            self.emit_expect(view, f"input {index}", value, mutated)
        return list(names)

    def assumed_aligned(self, buffer: Any) -> bool:
        return buffer.get_device().type == "cuda" and buffer.get_name() not in self.graph.unaligned_buffers

    def emit_expect(self, view: p.View, label: str, buffer: Any, write_back: bool = False) -> None:
        aligned = self.assumed_aligned(buffer)
        self.builder.unaligned.update(() if aligned else (view.storage,))
        self.emit(p.Expect(view, label, aligned, write_back))

    def declare(self, buffer: Any) -> p.View:
        scope, layout = self.scope, buffer.get_layout()
        view = scope.laid_out("", layout)
        padded = (
            view.sizes
            if isinstance(buffer, WorkspaceArg)
            else map(scope.number, self.graph.get_allocation_size(buffer))
        )
        nbytes = expr.simplest(expr.span(padded, view.strides) * DTYPES[view.dtype].itemsize)
        device = p.PINNED if layout.is_pinned else device_code(layout.device)
        name = self.builder.storage(buffer.get_name(), p.Origin.BUFFER, device, nbytes)
        view = scope.views[buffer.get_name()] = dataclasses.replace(view, storage=name)
        self.emit(p.Declare(name))
        return view

    def op(self, target: Any, args: Sequence[Any], kwargs: Any = None, results: Sequence[p.Result] = ()) -> None:
        step = ops.call(self.scope, target, args, kwargs or {}, results)
        self.emit(step)
        if is_library_op(step):
            device = self.builder.storages[p.views_in(step)[0].storage].device
            if device >= 0 and device not in self.copy_kernels:
                from ..triton_kernels import start_copy_kernel

                self.copy_kernels[device] = start_copy_kernel(device)

    @contextlib.contextmanager
    def body(self) -> Iterator[list[p.Step]]:
        outer, self.builder.steps = self.builder.steps, []
        yield self.builder.steps
        self.builder.steps = outer
