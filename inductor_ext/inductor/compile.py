"""Takes a Dynamo graph through overrides, AOTAutograd and Inductor to our wrapper."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import compile_fx
from torch._inductor.exc import InductorError
from torch._logging import trace_structured
from torch.fx import GraphModule

from .. import codegen, devices, options, status, switches
from ..codegen.text import describe
from ..errors import FallbackError, FallbackReason
from ..overrides import languages, registry
from ..overrides.fingerprint import Fingerprint
from ..overrides.selection import Selector, State
from ..report import Report
from ..wrappers import build
from ..wrappers.cache import digest
from . import (
    artifact,
    builtin,
    calling,
    delegation,
    fastest,
    foreign,
    host,
    lowering,
    patterns,
    repairs,
    settings,
    summary,
    variants,
    wrapper,
)
from .interception import Interceptor
from .schedule import Schedule

log = logging.getLogger(__name__)

Function = Callable[..., Any]


def compile_graph(
    graph: GraphModule, example_inputs: Sequence[Any], mode: str | None, given: Mapping[str, Any]
) -> Function:
    registry.load_entry_points()

    def options_given(scope: switches.Scope) -> tuple[dict[str, Any], dict[str, Any]]:
        return options.split({**given, **(scope.report.options if scope.report else {})})

    def state_now() -> State:
        return State.now(options.resolve(options_given(switches.scope.get())[0]), builtin.OVERRIDES)

    def build_variant(graph: GraphModule, examples: Sequence[Any], real: Sequence[Any], state: State) -> Function:
        patches = settings.patches(mode, options_given(state.scope)[1])
        report = state.scope.report
        timings: fastest.Timings = {}
        if fastest.is_asked_for(state):
            timings = fastest.measure(
                graph,
                real,
                state,
                lambda trial: _compile(variants.copy_graph(graph), examples, kinds, trial, patches, Report()),
            )
        if report:
            report.timings.update(timings)
        return _compile(graph, examples, kinds, Selector(state, fastest.winners(timings)), patches, report)

    kinds = _devices(graph)
    return variants.Variants(graph, example_inputs, state_now, build_variant).entry()


def _publish(name: str, text: Callable[[], str], level: int = logging.DEBUG) -> None:
    trace_structured("artifact", lambda: {"name": f"inductor_ext_{name}", "encoding": "string"}, payload_fn=text)
    if log.isEnabledFor(level):
        log.log(level, "%s:\n%s", name, text())


@contextlib.contextmanager
def _cache_tag(tag: str) -> Iterator[None]:
    """Inductor's and AOTAutograd's cache keys ignore the backend, but not this."""
    current = torch.compiler.config.cache_key_tag
    with torch.compiler.config.patch(cache_key_tag=current if current.endswith(tag) else current + tag):
        yield


class _Compiler:
    """Compiles the forward graph now, and the backward graph when it is first needed."""

    def __init__(self, selector: Selector, dynamo_inputs: int, tag: str, report: Report | None) -> None:
        self.selector, self.options = selector, selector.state.options
        self.dynamo_inputs, self.tag, self.report = dynamo_inputs, tag, report
        self.saved_parameters: set[str] = set()

    def __call__(self, graph: GraphModule, example_inputs: Sequence[Any], **kwargs: Any) -> Any:
        if kwargs.get("is_backward"):
            kind, stable = "backward", calling.inputs_named(graph, self.saved_parameters)
        else:
            kind, stable = "inference" if kwargs.get("is_inference") else "forward", set(kwargs["static_input_idxs"])
            self.saved_parameters = calling.outputs_that_view(graph, stable)
        versioned = calling.versioned_inputs(self.dynamo_inputs, len(example_inputs)) if kind == "inference" else None
        builtin.fuse(graph, self.selector)
        finish = functools.partial(self._finish, kind, stable, versioned)
        handling = wrapper.Handling(finish, self.options.strict, self.selector.is_on(builtin.DEPENDENT_LAUNCH))
        with (
            _cache_tag(self.tag),
            wrapper.installed(handling),
            repairs.applied(),
            builtin.scheduled(graph, self.selector),
        ):
            try:
                return compile_fx.compile_fx_inner(graph, example_inputs, **kwargs)
            except InductorError as error:
                if isinstance(error.inner_exception, FallbackError):
                    raise error.inner_exception from None
                raise

    def _finish(self, kind: str, stable: set[int], versioned: tuple[int, ...] | None, schedule: Schedule) -> str:
        try:
            program, constants = lowering.lower(schedule, kind, stable)
        except FallbackError as error:
            if self.report:
                self.report.fallbacks.append(error.fallback)
            raise
        plans, source = codegen.generate(program, replay=self.options.cuda_graphs)
        summarised = functools.cache(lambda: summary.summarise(program, plans, source, self.options.cuda_graphs))
        if self.report:
            self.report.graphs.append(summarised())
        _publish("graph", lambda: str(Report(graphs=[summarised()])), logging.INFO)
        _publish("program", lambda: describe(plans[0].program))
        _publish("wrapper", lambda: source)
        if schedule.graph.inputs_to_check:
            schedule.graph.inputs_to_check.clear()  # the Program realigns its inputs, so Inductor need not
        return artifact.Artifact.of(program, source, constants, versioned).module_text()


def _nodes(graph: GraphModule) -> Iterator[Any]:
    return (node for module in graph.modules() if isinstance(module, GraphModule) for node in module.graph.nodes)


def _devices(graph: GraphModule) -> set[str]:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    return {value.device.type for value in foreign.tensors_in(values)}


def _obstacle(kinds: set[str]) -> FallbackError | None:
    """Why no graph on these devices can use our wrapper."""
    others = {kind for kind in kinds if devices.find(kind) is None}
    if others:
        return FallbackError(FallbackReason.DEVICE, f"the graph runs on {', '.join(sorted(others))}")
    try:
        build.compiler()
    except build.NoCompiler as error:
        return FallbackError(FallbackReason.NO_COMPILER, str(error))
    return None


def _start_overrides(selector: Selector) -> None:
    """A graph from the cache calls these without having traced them."""
    for entry in selector.state.overrides:
        if entry.group == registry.USER and languages.LANGUAGES[selector.language(entry)].opaque:
            foreign.callables[selector.fingerprint(entry).digest] = entry.function


def _tell(selector: Selector, report: Report | None) -> None:
    if report:
        report.decisions += selector.decisions
    if selector.decisions:
        _publish("overrides", lambda: str(Report(decisions=selector.decisions)), logging.INFO)


def _compile(
    graph: GraphModule,
    examples: Sequence[Any],
    kinds: set[str],
    selector: Selector,
    patches: Mapping[str, Any],
    report: Report | None,
) -> Function:
    _start_overrides(selector)
    for device in map(devices.find, sorted(kinds)):
        if isinstance(device, devices.Delegate):
            compiled = delegation.compile_with(device.start(), graph, examples, selector)
            _tell(selector, report)
            return compiled
    obstacle = _obstacle(kinds)
    if obstacle is None:
        host.prepare(gpu="cuda" in kinds)
    elif selector.state.options.strict:
        raise obstacle
    else:
        status.note_fallback(obstacle.fallback.reason.value, obstacle.fallback.detail, "")
        if report:
            report.fallbacks.append(obstacle.fallback)
    # Neither of torch's caches notices an edit to a custom op's schema, fake function or gradient.
    ops = Fingerprint(
        *dict.fromkeys(
            node.target
            for node in _nodes(graph)
            if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        )
    )
    tag = f":inductor_ext:{digest(calling.own_digest(), selector.digest, ops.digest, str(obstacle))}"
    builtin.simplify(graph, selector)
    patterns.rewrite(graph, selector)
    interceptor = Interceptor(
        selector, patches.get("joint_custom_pre_pass", torch._inductor.config.joint_custom_pre_pass)
    )
    patches = {**patches, "joint_custom_pre_pass": interceptor}
    compiler = compile_fx.compile_fx_inner if obstacle else _Compiler(selector, len(examples), tag, report)
    with contextlib.ExitStack() as stack:
        if report or not ops.complete:
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        if report:  # nothing is decided for a graph that comes from a cache
            patches["fx_graph_cache"] = False
            stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
        stack.enter_context(_cache_tag(tag))
        stack.enter_context(interceptor.installed())
        stack.enter_context(repairs.while_tracing())
        loaded = stack.enter_context(artifact.watch_loads())
        compiled = compile_fx.compile_fx(graph, examples, compiler, patches)
    _tell(selector, report)
    if len(loaded) == 1 and loaded[0].artifact.versioned_inputs is not None:
        return calling.unwrapped(loaded[0].unwrapped, compiled)
    return compiled
