"""Answers Dynamo: from the cache if it can, and otherwise by loading the compiler."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule

from .. import devices, progress, status
from ..overrides.fingerprint import is_custom
from ..overrides.selection import Selector, State
from ..report import Report
from . import aliases, builtin, calling, fastest, frames, host, keys, offsets, precompiled, store, variants, workers
from .anticipation import uncollected
from .request import Request
from .values import graphs_in

log = logging.getLogger(__name__)

Function = Callable[..., Any]


def _devices(graph: GraphModule) -> frozenset[str]:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    values += [each for value in values if isinstance(value, tuple | list) for each in value]
    return frozenset(value.device.type for value in values if isinstance(value, torch.Tensor))


@contextlib.contextmanager
def _buckets_run_on_fakes() -> Iterator[None]:
    """DDP calls each part of a split graph once with fake tensors, and sets a flag to say so.

    Older releases clear it in a destructor, which the garbage collector may run while the next part compiles.
    """
    name, context = "fakify_first_call", TracingContext.try_get()
    flag = property(
        lambda each: each is context or vars(each)[name], lambda each, value: vars(each).update({name: value})
    )
    is_split = context and context.ddp_optimizer_ctx
    with mock.patch.object(TracingContext, name, flag, create=True) if is_split else contextlib.nullcontext():
        yield


@uncollected()
@_buckets_run_on_fakes()
def compile_graph(
    graph: GraphModule, example_inputs: Sequence[Any], mode: str | None, given: Mapping[str, Any]
) -> Function:
    request = Request(mode, dict(given), _devices(graph))
    records: list[Any] | None = [] if precompiled.is_wanted() else None

    def build(graph: GraphModule, examples: Sequence[Any], real: Sequence[Any], state: State) -> Function:
        def function(selector: Selector, report: Report | None, records: list[Any] | None = None) -> Function:
            return _function(graph, examples, request, selector, report, records)

        report = state.scope.report
        timings: fastest.Timings = {}
        if fastest.is_asked_for(state):
            timings = fastest.measure(graph, real, state, lambda trial: function(trial, Report()))
        if report:
            report.timings.update(timings)
        return function(Selector(state, fastest.winners(timings)), report, records)

    aliases.skip_idle_dropouts(graph)
    if offsets.is_lost_by_mutation(graph):
        return lambda *args: calling.run_eagerly(graph, args, request.state())
    offsets.guard(graph)
    made = variants.Variants(graph, example_inputs, request.state, build)
    first, records = records, None
    is_native = bool(host.adapter.cache_info().currsize)
    frames.finish(quick=is_native and first is None and Selector(request.state()).is_on(builtin.QUICK_ENTRY))
    if places := aliases.misplaced(graph, made.mutated):
        return aliases.with_views_remade(graph, places, made.entry())
    if not first:
        return made.entry()
    called = (node.target for module in graphs_in(graph) for node in module.graph.nodes)
    ops = (each for each in called if isinstance(each, torch._ops.OpOverload | torch._ops.OpOverloadPacket))
    targets = map(str, filter(is_custom, ops))
    record = precompiled.Record.of(request, first[0], made.misfits, tuple(sorted({*targets})))
    return precompiled.offer(graph, made.entry(), record)


def _key(
    graph: GraphModule, examples: Sequence[Any], request: Request, selector: Selector, patches: Mapping[str, Any]
) -> str | None:
    def setting(name: str) -> Any:
        return patches.get(name, getattr(torch._inductor.config, name))

    context = TracingContext.try_get()
    try:
        if setting("force_disable_caches") or not setting("fx_graph_cache") or setting("freezing"):
            raise keys.Uncacheable("Inductor's settings forbid it")
        if not torch._functorch.config.enable_autograd_cache or (context and context.fakify_first_call):
            raise keys.Uncacheable("AOTAutograd's settings forbid it")
        return keys.of_graph(graph, examples, request.kinds, selector.digest, patches)
    except keys.Uncacheable as reason:
        log.info("the graph is not cached: %s", reason)
        return None


def _function(
    graph: GraphModule,
    examples: Sequence[Any],
    request: Request,
    selector: Selector,
    report: Report | None,
    records: list[Any] | None,
) -> Function:
    """`records` gets what a precompiled artifact must hold."""
    start = time.perf_counter()
    request.start(selector)
    patches, found = request.patches(selector.state), [devices.find(kind) for kind in sorted(request.kinds)]
    is_ours = all(isinstance(each, devices.Host | devices.Gpu) for each in found)
    limit = store.size_limit()
    # Nothing is decided for a graph that comes from the cache, so there would be nothing to report.
    key = _key(graph, examples, request, selector, patches) if is_ours and not report else None
    if is_ours:
        store.unpack_parcels(workers.cache())
        host.prepare(gpu="cuda" in request.kinds)
    if key and (compiled := store.load(key, examples)):
        function = store.function_of(compiled)
        if records is not None:
            records.append(store.load(key, examples))  # wrapping has added to the first
        status.note_compile("cache_hits", time.perf_counter() - start)
        return function
    with progress.shown("loading the compiler"):
        from .compile import Compilation

        function = Compilation(request.kinds, selector, patches, report, key, records).run(graph, examples)
    workers.cache().trim(limit)
    status.note_compile("compiles", time.perf_counter() - start)
    return function
