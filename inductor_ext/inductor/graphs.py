"""Takes one forward or backward graph through Inductor to a Program, and builds that."""

import dataclasses
import functools
import logging
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import compile_fx, ir
from torch._inductor.exc import InductorError
from torch._inductor.utils import set_tracing_context_output_strides
from torch._logging import trace_structured
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SymExprPrinter, free_unbacked_symbols

from .. import codegen, progress
from ..codegen.text import describe
from ..errors import FallbackError
from ..overrides.selection import Selector
from ..report import Report
from ..wrappers import build
from . import (
    blocks,
    builtin,
    calling,
    cpu_kernels,
    lowering,
    repairs,
    shared_inputs,
    sources,
    summary,
    workers,
    wrapper,
)
from .artifact import Artifact, Code
from .builtin import rewrites, templates
from .lowering import Signature
from .schedule import Schedule
from .variants import copy_graph

log = logging.getLogger(__name__)


def publish(name: str, text: Callable[[], str], level: int = logging.DEBUG) -> None:
    trace_structured("artifact", lambda: {"name": f"inductor_ext_{name}", "encoding": "string"}, payload_fn=text)
    if log.isEnabledFor(level):
        log.log(level, "%s:\n%s", name, text())


def _report_strides(graph: Any, inputs: Sequence[Any]) -> None:
    """The backward graph is compiled for the layouts that Inductor has given the saved tensors."""
    printer = SymExprPrinter()
    strides = [
        tuple(map(printer.doprint, each.get_layout().stride))
        if isinstance(each, ir.IRNode) and each.has_tensor_output() and not free_unbacked_symbols(each.get_stride())
        else None
        for each in graph.graph_outputs
    ]
    set_tracing_context_output_strides(inputs, types.SimpleNamespace(output_strides=strides))


@dataclasses.dataclass
class Printed:
    """A Program that is ready to link."""

    lowered: lowering.Lowered
    source: str
    objects: cpu_kernels.Objects

    @property
    def images(self) -> list[bytes]:
        return [kernel.binary for kernel in self.lowered.program.gpu_kernels]


@dataclasses.dataclass
class GraphCompiler:
    selector: Selector
    report: Report | None
    portable: bool = False  # for a machine whose processor is not this one
    pieces: list[blocks.Piece] = dataclasses.field(default_factory=list)  # kept alive for the backward pass

    def _inductor(
        self, graph: GraphModule, inputs: Sequence[Any], kwargs: Mapping[str, Any], small: bool, **handling: Any
    ) -> Any:
        rewrites.fuse(graph, self.selector)
        edits = sources.Edits(*map(self.selector.is_on, (builtin.DEPENDENT_LAUNCH, builtin.ONLINE_SOFTMAX)))
        with (
            wrapper.installed(wrapper.Handling(strict=self.selector.state.options.strict, edits=edits, **handling)),
            repairs.applied(),
            shared_inputs.stored_once(),
            rewrites.scheduled(small, self.selector),
        ):
            try:
                return compile_fx.compile_fx_inner(graph, inputs, **kwargs)
            except wrapper.Finished as finished:
                return finished.args[0]
            except InductorError as error:
                if isinstance(error.inner_exception, FallbackError | blocks.NeedsWeights):
                    raise error.inner_exception from None
                raise

    def _block(self, piece: blocks.Piece, calls: int, small: bool, prefix: str) -> Schedule:
        progress.now(f"lowering a block that is repeated {calls} times")
        decisions = self.selector.decisions
        known, token = len(decisions), templates.computed_inputs.set(piece.computed)
        try:
            with torch._guards.tracing(torch._guards.TracingContext(piece.fake_mode)):
                return self._inductor(*piece.to_lower(), small, finish=lambda schedule: schedule, prefix=prefix)
        finally:
            templates.computed_inputs.reset(token)
            decisions += decisions[known:] * (calls - 1)

    def printed(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        kwargs: Mapping[str, Any],
        signature: Signature,
        edit: Callable[[codegen.Program], codegen.Program] = lambda program: program,
    ) -> Any:
        """A Printed, or else the graph on Inductor's stock wrapper."""
        objects, pieces = cpu_kernels.Objects(self.portable), blocks.called_by(graph)
        graphs = graph, *(piece.graph for piece in pieces.values())
        small = rewrites.has_kernels(graphs)
        schedules = {}
        for index, (key, piece) in enumerate(pieces.items()):
            schedules[key] = self._block(piece, blocks.calls(graph).count(key), small, f"block{index}_")
            objects.start(schedules[key].kernels.values())

        def finish(schedule: Schedule) -> Printed:
            progress.now(f"compiling {sum(len(each.kernels) for each in (schedule, *schedules.values()))} kernels")
            objects.start(schedule.kernels.values())
            schedule.blocks = schedules
            try:
                lowered = lowering.lower(schedule, signature)
            except FallbackError as error:
                if signature.weights:
                    raise blocks.NeedsWeights from error
                if self.report:
                    self.report.fallbacks.append(error.fallback)
                raise
            _report_strides(schedule.graph, inputs)
            lowered = lowered._replace(program=rewrites.overlapped(edit(lowered.program), graphs, self.selector))
            return Printed(lowered, self._source(lowered.program), objects)

        progress.now("lowering")
        return self._inductor(graph, inputs, kwargs, small, finish=finish)

    def _source(self, program: codegen.Program) -> str:
        replay = self.selector.state.options.cuda_graphs
        plans, source = codegen.generate(program, replay=replay)
        summarised = functools.cache(lambda: summary.summarise(program, plans, source, replay))
        if self.report:
            self.report.graphs.append(summarised())
        publish("graph", lambda: str(Report(graphs=[summarised()])), logging.INFO)
        publish("program", lambda: describe(plans[0].program))
        publish("wrapper", lambda: source)
        return source

    def code(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        kwargs: Mapping[str, Any],
        signature: Signature,
        versioned: tuple[int, ...] | None = None,
    ) -> Any:
        pieces = blocks.called_by(graph).values()
        dynamic = () if versioned is None else calling.dynamic_outputs()
        printed = self.printed(graph, inputs, kwargs, signature)
        if not isinstance(printed, Printed):  # the stock wrapper calls each block as an op
            for piece in pieces:
                with torch._guards.tracing(torch._guards.TracingContext(piece.fake_mode)):
                    piece.function = self.code(
                        copy_graph(piece.graph), *piece.to_lower()[1:], Signature(signature.kind)
                    )
            printed.pieces = list(pieces)
            return printed
        cache, (program, constants, overwritten) = workers.cache(), printed.lowered
        linked = printed.objects.linked()
        progress.now("linking")
        name = build.build_wrapper(cache, printed.source, printed.images, linked).name
        uses = bool(program.gpus), "inductor_ext::native" in printed.source
        return Code(Artifact(name, cache.read(name) or b"", *uses, constants, versioned, overwritten, dynamic))
