"""Takes a Dynamo graph through overrides and AOTAutograd, and stores what comes of it."""

import contextlib
import copy
import dataclasses
import enum
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import CompileContext, TracingContext
from torch._inductor import compile_fx, config
from torch._inductor.runtime.triton_compat import triton_key
from torch.fx import GraphModule

from .. import devices, progress, status
from ..errors import FallbackError, FallbackReason, OverrideError, PackageError
from ..overrides.selection import Selector
from ..report import Report
from ..wrappers import build
from ..wrappers.cache import digest
from . import (
    blocks,
    builtin,
    calling,
    cpu_kernels,
    delegation,
    keys,
    repairs,
    repeats,
    shortcuts,
    store,
    workers,
)
from .anticipation import uncollected
from .artifact import Code, Deferred
from .builtin import rewrites
from .graphs import GraphCompiler, publish
from .interception import Interceptor
from .lowering import Signature
from .values import graphs_in, is_trained
from .variants import copy_graph

log = logging.getLogger(__name__)

Function = Callable[..., Any]
_KEY = "inductor_ext"
_USERS_PASSES = ("pre_grad_custom_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass")


def obstacle(kinds: Collection[str]) -> FallbackError | None:
    """Why no graph on these devices can use our wrapper."""
    others = {kind for kind in kinds if devices.find(kind) is None}
    if others:
        return FallbackError(FallbackReason.DEVICE, f"the graph runs on {', '.join(sorted(others))}")
    try:
        build.compiler()
    except build.NoCompiler as error:
        return FallbackError(FallbackReason.NO_COMPILER, str(error))
    return None


@contextlib.contextmanager
def _wrappers_recorded() -> Iterator[list[Any]]:
    """AOTAutograd describes its wrappers only to its cache. That is sent here, and is never read."""
    records: list[Any] = []
    cache, save = autograd_cache.AOTAutogradCache, autograd_cache.AOTAutogradCache.save

    def keep(key: str, record: Any, remote: bool) -> None:
        records.append(record) if key == _KEY else save(key, record, remote)

    with (
        mock.patch.object(autograd_cache, "autograd_cache_key", lambda *_, **__: (_KEY, [])),
        mock.patch.object(cache, "_lookup", lambda *_: None),
        mock.patch.object(cache, "save", keep),
        torch._functorch.config.patch(enable_autograd_cache=True, bundled_autograd_cache=True),
    ):
        yield records


def _is_repeatable(graph: GraphModule) -> bool:
    """Whether the graph's own text says all that it does."""
    try:
        for module in graphs_in(graph):
            for node in module.graph.nodes:
                autograd_cache.check_node_safe(node)
    except autograd_cache.BypassAOTAutogradCache as reason:
        log.info("the graph is not cached: %s", reason)
        return False
    return True


def _may_share_blocks(selector: Selector, patches: Mapping[str, Any]) -> bool:
    """Whatever must see the graph whole rules it out."""
    names = (*_USERS_PASSES, "joint_custom_pre_pass", "post_grad_custom_post_pass", "custom_partitioner_fn", "freezing")
    return (
        selector.is_on(builtin.REPEATED_BLOCKS)
        and not any(patches.get(name, getattr(config, name)) for name in names)
        and not (torch._dynamo.config.compiled_autograd or torch._dynamo.compiled_autograd.compiled_autograd_enabled)
        and torch._functorch.config.activation_memory_budget == 1
    )


class Sharing(enum.IntEnum):
    NOTHING = 0
    BLOCKS = 1
    BLOCKS_AND_WEIGHTS = 2  # see blocks.Weight


def _trace(
    graph: GraphModule,
    examples: Sequence[Any],
    selector: Selector,
    patches: Mapping[str, Any],
    compiler: Function,
    sharing: Sharing,
) -> Function:
    rewritten = copy_graph(graph)
    rewrites.simplify(rewritten, selector)
    interceptor = Interceptor(selector, patches.get("joint_custom_pre_pass", config.joint_custom_pre_pass))
    count = len(rewritten.graph.nodes)
    weights = repeats.outline(rewritten, sharing is Sharing.BLOCKS_AND_WEIGHTS) if sharing else {}
    is_outlined, seen = len(rewritten.graph.nodes) != count, [x for n, x in enumerate(examples) if n not in weights]
    settings = {"force_non_lazy_backward_lowering": True, "enable_remote_autograd_cache": False}
    settings["graphsafe_rng_functionalization"] = False  # random ops are not recorded, so they need no generators
    try:
        with torch._functorch.config.patch(settings), interceptor.installed(), repairs.while_tracing():
            inner = functools.partial(compiler, weights=weights)
            return compile_fx.compile_fx(rewritten, seen, inner, {**patches, "joint_custom_pre_pass": interceptor})
    except (torch._dynamo.exc.RestartAnalysis, FallbackError, OverrideError, PackageError, build.BuildError):
        raise
    except Exception:
        if not is_outlined:
            raise
        log.info("compiling again, with less shared", exc_info=True)
    selector.decisions.clear()
    return _trace(graph, examples, selector, patches, compiler, Sharing.BLOCKS if weights else Sharing.NOTHING)


def trace(
    graph: GraphModule, examples: Sequence[Any], selector: Selector, patches: Mapping[str, Any], compiler: Function
) -> Function:
    """Applies the overrides, and hands `compiler` the forward and the backward graph. `graph` is left as it was.

    `compiler` also gets `weights`, as `repeats.outline` returns them.
    """
    progress.now("tracing")
    sharing = Sharing.BLOCKS if is_trained(*examples) else Sharing.BLOCKS_AND_WEIGHTS
    is_allowed = _may_share_blocks(selector, patches)
    return _trace(graph, examples, selector, patches, compiler, sharing if is_allowed else Sharing.NOTHING)


@dataclasses.dataclass
class Compilation:
    kinds: Collection[str]
    selector: Selector
    patches: Mapping[str, Any]
    report: Report | None
    key: str | None
    records: list[Any] | None  # gets what a precompiled artifact must hold

    def __post_init__(self) -> None:
        self.compiler = GraphCompiler(self.selector, self.report)
        self.input_count = 0
        self.floats = keys.fixed_floats()
        self.saved_parameters: set[str] = set()
        self.forward: Any = None
        self.backward: Any = None
        self.is_eager = bool(self.report or torch._functorch.config.force_non_lazy_backward_lowering)

    def run(self, graph: GraphModule, examples: Sequence[Any]) -> Function:
        function = self._run(graph, examples)
        if self.report:
            self.report.decisions += self.selector.decisions
        if self.selector.decisions:
            publish("overrides", lambda: str(Report(decisions=self.selector.decisions)), logging.INFO)
        return function

    def _run(self, graph: GraphModule, examples: Sequence[Any]) -> Function:
        for device in map(devices.find, sorted(self.kinds)):
            if isinstance(device, devices.Delegate):
                return delegation.compile_with(device.start(), copy_graph(graph), examples, self.selector)
        if error := obstacle(self.kinds):
            return self._on_stock_wrapper(graph, examples, error)
        self.input_count = len(examples)
        with shortcuts.applied(), _wrappers_recorded() as records:
            if set(self.kinds) == {"cpu"}:
                with config.patch(self.patches):
                    cpu_kernels.Objects().header()
            elif "cuda" in self.kinds:  # Inductor hashes all of Triton at its first library call
                workers.pool().submit(triton_key)
            function = trace(graph, examples, self.selector, self.patches, self._compile)
        if isinstance(self.forward, Code) and self.forward.artifact.versioned_inputs is not None:
            function, records = self.forward.unwrapped, [self.forward]
        if records:
            self._keep(graph, examples, records[-1])
        return function

    def _on_stock_wrapper(self, graph: GraphModule, examples: Sequence[Any], error: FallbackError) -> Function:
        if self.selector.state.options.strict:
            raise error
        status.note_fallback(error.fallback.reason.value, error.fallback.detail, "")
        if self.report:
            self.report.fallbacks.append(error.fallback)

        def stock(*args: Any, weights: Any, **kwargs: Any) -> Any:
            return compile_fx.compile_fx_inner(*args, **kwargs)

        # torch's cache keys know nothing of the overrides.
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return _trace(graph, examples, self.selector, self.patches, stock, Sharing.NOTHING)

    def _keep(self, graph: GraphModule, examples: Sequence[Any], record: Any) -> None:
        if not isinstance(record, Code):
            record = dataclasses.replace(record, guards_expr=None, aot_joint_graph_str=None)
            record.aot_forward_graph_str = record.aot_backward_graph_str = None
            for part in filter(None, (record.compiled_fw, record.compiled_bw)):
                if not isinstance(part.result, Code | Deferred):
                    part.pre_save()
        if self.records is not None:
            self.records.append(record)
        context, key, uses_gpu = TracingContext.try_get(), self.key, "cuda" in self.kinds
        has_aliased_inputs = context and context.guards_context.aotautograd_guards
        has_more_guards = has_aliased_inputs or keys.fixed_floats() != self.floats  # which a hit would lack
        if not key or has_more_guards or not isinstance(self.forward, Code) or not _is_repeatable(graph):
            return
        guards = store.guards_of(examples)
        if isinstance(self.backward, Deferred):
            self.backward.then = lambda: store.save(key, guards, record, uses_gpu)
            if guards is None:
                store.save(self.forward_key, None, (self.forward, self.forward_strides), uses_gpu)
        elif self.backward is None or isinstance(self.backward, Code):
            store.save(key, guards, record, uses_gpu)

    def _compile(self, graph: GraphModule, inputs: Sequence[Any], weights: Mapping[int, bool], **kwargs: Any) -> Any:
        if kwargs.get("is_backward"):
            self.backward = self._backward(graph, inputs, kwargs)
            return self.backward
        stable = set(kwargs["static_input_idxs"])
        places = [place for place in range(self.input_count) if place not in weights]
        versioned = calling.versioned_inputs(len(places), len(inputs)) if kwargs.get("is_inference") else None
        if weights and versioned is None:
            raise blocks.NeedsWeights
        if kwargs.get("is_inference"):
            versioned = versioned and tuple(places[index] for index in versioned)
            self.forward = self.compiler.code(graph, inputs, kwargs, Signature("inference", stable, weights), versioned)
            return self.forward
        self.saved_parameters = calling.outputs_that_view(graph, stable)
        # A model that is called with gradients on, but never trained, has only this much in the cache.
        texts = [each.code for each in (graph, *(piece.graph for piece in blocks.called_by(graph).values()))]
        self.forward_key = digest(str(self.key), blocks.without_keys("".join(texts)))
        strides = TracingContext.get().output_strides
        if self.key and not store.guards_of(inputs) and (known := store.load(self.forward_key, ())):
            self.forward, strides[:] = known
        else:
            self.forward = self.compiler.code(graph, inputs, kwargs, Signature("forward", stable))
        self.forward_strides = list(strides)
        return self.forward

    def _backward(self, graph: GraphModule, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Inductor still reuses donated tensors, but AOTAutograd need not refuse `retain_graph`: see Code."""
        context, compiling, settings = TracingContext.get(), CompileContext.try_get(), keys.settings_of(config)
        metadata, compiler = copy.copy(context.fw_metadata), self.compiler
        stable = calling.inputs_named(graph, self.saved_parameters)
        compiler.pieces += blocks.called_by(graph).values()
        if context.fw_metadata.bw_donated_idxs:
            metadata.bw_donated_idxs = list(context.fw_metadata.bw_donated_idxs)
            context.fw_metadata.bw_donated_idxs.clear()

        def compile_now() -> Any:
            with (
                compile_lock,
                uncollected(),
                progress.shown("lowering"),
                torch._guards.tracing(context),
                mock.patch.object(context, "fw_metadata", metadata),
                mock.patch.object(context, "output_strides", None),
                torch._guards.compile_context(compiling),
                torch._dynamo.utils.get_metrics_context(),
                torch._dynamo.utils.preserve_rng_state(),
                config.patch({name: value for name, value in settings.items() if getattr(config, name) != value}),
                torch._inductor.virtualized.V.set_fake_mode(context.fake_mode),
                torch._C._DisableAutocast(),
                torch.no_grad(),
                shortcuts.applied(),
            ):
                return compiler.code(copy_graph(graph), inputs, kwargs, Signature("backward", stable))

        if self.is_eager or self.records is not None:
            return compile_now()
        if store.guards_of(inputs):  # its guards must be known before Dynamo's are built
            try:
                return compile_now()
            except Exception:
                log.info("the backward pass does not compile, which matters only if it is run", exc_info=True)
        return Deferred(compile_now)
