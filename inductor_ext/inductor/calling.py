"""What happens between Dynamo and a Program on each call."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch.fx import GraphModule

from . import host

Function = Callable[..., Any]


def _placeholders(graph: GraphModule) -> list[Any]:
    return graph.graph.find_nodes(op="placeholder")


def inputs_named(graph: GraphModule, names: Collection[str]) -> set[int]:
    return {index for index, node in enumerate(_placeholders(graph)) if node.name in names}


def outputs_that_view(graph: GraphModule, inputs: Collection[int]) -> set[str]:
    """A backward graph's inputs have the names of the forward graph's outputs."""

    def storage(node: Any) -> int | None:
        value = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
        return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) and torch._C._has_storage(value) else None

    storages = {storage(node) for index, node in enumerate(_placeholders(graph)) if index in inputs} - {None}
    return {node.name for node in graph.graph.output_node().args[0] if storage(node) in storages}


def versioned_inputs(dynamo_inputs: int, graph_inputs: int) -> tuple[int, ...] | None:
    """None unless all that AOTAutograd would do around this inference graph is bump these inputs' versions."""
    context = torch._guards.TracingContext.try_get()
    meta = context and context.fw_metadata
    if not meta or dynamo_inputs != graph_inputs or context.params_flat or torch._inductor.config.wrap_inductor_compiled_regions:
        return None
    plain = (
        all(isinstance(each, PlainTensorMeta) for each in (*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta))
        and not context.guards_context.aotautograd_guards  # these come with inputs that were merged or removed
        and not (meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.num_intermediate_bases)
        and all(info.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias) for info in meta.output_info)
        and not (meta.dynamic_outputs or meta.tokens or meta.is_rng_op_functionalized)
        and meta.grad_enabled_mutation is None
    )
    return tuple(meta.mutated_graph_handled_indices_seen_by_autograd) if plain else None


def _with_attributes(function: Function, compiled: Function) -> Function:
    """torch's precompile looks for `serialize` on a backend's result."""
    if hasattr(compiled, "serialize"):
        function.serialize = compiled.serialize  # type: ignore[attr-defined]
    return function


def unwrapped(function: Function, compiled: Function) -> Function:
    return _with_attributes(functools.partial(function), compiled)


def mutated_inputs(graph: GraphModule) -> tuple[int, ...]:
    """Dynamo ran the graph on its fake inputs, so their versions tell."""
    values = (node.meta.get("example_value") for node in _placeholders(graph))
    return tuple(
        index for index, value in enumerate(values) if isinstance(value, torch.Tensor) and not value.is_inference() and value._version
    )


def eager_copy(graph: GraphModule) -> Function:
    """Compiling edits the graph in place."""
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        node.meta = {}
    return torch.fx._lazy_graph_module._LazyGraphModule(graph, nodes)


def guard_aliasing(compiled: Function, eager: Function, mutated: tuple[int, ...], examples: Sequence[Any]) -> Function:
    """Kernels assume that a mutated input shares no memory with another, and no guard of Dynamo's checks that."""
    overlaps = host.adapter().overlaps
    if any(map(torch._subclasses.fake_tensor.is_fake, examples)) or overlaps(tuple(examples), mutated):
        return compiled  # compiled for this aliasing, which AOTAutograd does guard

    def call(*args: Any) -> Any:
        return eager(*args) if overlaps(args, mutated) else compiled(*args)

    return _with_attributes(call, compiled)
