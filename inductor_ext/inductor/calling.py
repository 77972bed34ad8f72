"""What happens between Dynamo and a Program on each call."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch.fx import GraphModule

from ..options import Options
from ..overrides import registry
from ..overrides.selection import Selector, State
from .values import storage_of

Function = Callable[..., Any]


def _placeholders(graph: GraphModule) -> list[Any]:
    return graph.graph.find_nodes(op="placeholder")


def inputs_named(graph: GraphModule, names: Collection[str]) -> set[int]:
    return {index for index, node in enumerate(_placeholders(graph)) if node.name in names}


def outputs_that_view(graph: GraphModule, inputs: Collection[int]) -> set[str]:
    """A backward graph's inputs have the names of the forward graph's outputs."""

    def storage(node: Any) -> int | None:
        return storage_of(node.meta.get("val")) if isinstance(node, torch.fx.Node) else None

    storages = {storage(node) for index, node in enumerate(_placeholders(graph)) if index in inputs} - {None}
    return {node.name for node in graph.graph.output_node().args[0] if storage(node) in storages}


def versioned_inputs(dynamo_inputs: int, graph_inputs: int) -> tuple[int, ...] | None:
    """None unless all that AOTAutograd would do around this inference graph is bump these inputs' versions."""
    context = torch._guards.TracingContext.try_get()
    meta = context and context.fw_metadata
    if not meta or dynamo_inputs != graph_inputs or context.params_flat or context.fakify_first_call:
        return None
    plain = (
        all(isinstance(each, PlainTensorMeta) for each in (*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta))
        and not context.guards_context.aotautograd_guards  # these come with inputs that were merged or removed
        and not (meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.num_intermediate_bases)
        and all(info.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias) for info in meta.output_info)
        and not (meta.tokens or meta.is_rng_op_functionalized)
        and meta.grad_enabled_mutation is None
    )
    return tuple(meta.mutated_graph_handled_indices_seen_by_autograd) if plain else None


def dynamic_outputs() -> tuple[tuple[int, set[int]], ...]:
    """The outputs of the graph being compiled that have dynamic axes, and those axes."""
    outputs = torch._guards.TracingContext.get().fw_metadata.output_info
    return tuple((index, info.dynamic_dims) for index, info in enumerate(outputs) if info.dynamic_dims)


def run_eagerly(graph: GraphModule, args: Sequence[Any], state: State) -> Any:
    """Unconditional overrides are what their ops mean, so they hold here too."""
    meanings = tuple(entry for entry in state.overrides if entry.unconditional and entry.group == registry.USER)
    if not meanings:
        return graph(*args)
    from .interception import Interceptor

    bare = dataclasses.replace(state, overrides=meanings, options=Options())
    with (
        compile_lock,
        Interceptor(Selector(bare), eager=True).installed(),
        torch._dispatch.python.enable_python_dispatcher(),
    ):
        return graph(*args)


@contextlib.contextmanager
def as_dynamo_compiles() -> Iterator[None]:
    """The state in which Dynamo calls a backend."""
    grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad), torch._dynamo.utils.preserve_rng_state():
        yield
