"""Corrects how AOTAutograd remakes an output that is a view of an input."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.functional_utils import gen_alias_from_base
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from .values import storage_of, tensors_in


def _placed(base: torch.Tensor, view: Any) -> Any:
    """With dynamic sizes, releases before 2.14 take an offset in a copy of the input for one in its own memory."""
    is_plain = type(view) is torch.Tensor and view.layout == torch.strided
    if is_plain and (offset := base.storage_offset()) and storage_of(view) != storage_of(base):
        offset = offset * base.itemsize // view.itemsize + view.storage_offset()
        return view.new_empty(0).set_(base.untyped_storage(), offset, view.shape, view.stride())
    return view


class _Handler(runtime_wrappers.AliasOfInputHandler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.unwrap_out: Callable[[Any], Any]
        self.given, self.unwrap_out = self.unwrap_out, lambda out: out

    def __call__(self, inputs: Any, outputs: Any, out: Any) -> Any:
        return super().__call__(inputs, outputs, _placed(inputs[self.base_idx], self.given(out)))


def _alias(base: torch.Tensor, view: Any, *args: Any, **kwargs: Any) -> Any:
    return gen_alias_from_base(base, _placed(base, view), *args, **kwargs)


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    """For the wrappers that are made meanwhile. They call a handler, or from torch 2.13 keep the function itself."""
    with (
        mock.patch.dict(runtime_wrappers._HANDLER_MAP, {OutputType.alias_of_input: _Handler}),
        mock.patch.object(runtime_wrappers, "gen_alias_from_base", _alias),
    ):
        yield


def _value(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def skip_idle_dropouts(graph: GraphModule) -> None:
    """Such a dropout returns its operand. Older releases trace it as a copy, which would not share later writes."""
    for node in [x for op in (torch.dropout, F.dropout) for x in graph.graph.find_nodes(op="call_function", target=op)]:
        named = dict(zip(("input", "p", "train"), node.args, strict=False)) | node.kwargs
        is_idle = named.get("p") == 0 or named.get("train", named.get("training")) is False
        given, made = _value(named["input"]), _value(node)
        if is_idle and storage_of(given) != storage_of(made) and not (made.is_inference() or given.is_inference()):
            if made._version or given._version:
                torch.autograd.graph.increment_version([given] * made._version)
                node.replace_all_uses_with(named["input"])
                graph.graph.erase_node(node)
                graph.recompile()


def misplaced(graph: GraphModule, mutated: Collection[int]) -> list[int]:
    """The outputs that view a mutated input with gaps. Dynamic sizes would give them a dense copy's strides."""
    inputs = [_value(node) for node in graph.graph.find_nodes(op="placeholder")]
    if not any(isinstance(each, torch.SymInt) for each in inputs):
        return []
    strided = (inputs[n] for n in mutated if inputs[n].layout == torch.strided and not inputs[n].is_nested)
    gapped = {storage_of(each) for each in strided if not is_dense(each)} - {None}
    return [at for at, node in enumerate(graph.graph.output_node().args[0]) if storage_of(_value(node)) in gapped]


def is_dense(tensor: torch.Tensor) -> bool:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return statically_known_true(span == tensor.numel())


def with_views_remade(graph: GraphModule, places: list[int], function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes those views after `function`. If they depend on what it computes, the whole graph runs eagerly."""
    views = Graph()
    formals = {node: views.placeholder(node.name) for node in graph.graph.find_nodes(op="placeholder")}
    memories = {storage_of(_value(node)) for node in formals}

    @functools.cache
    def copied(node: Node) -> Node:
        if node in formals:
            return formals[node]
        value = _value(node)
        if free_unbacked_symbols(value) or any(storage_of(each) not in memories for each in tensors_in(value)):
            raise LookupError(node)
        if isinstance(value, torch.Tensor):
            if same := next((each for each in node.all_input_nodes if _value(each) is value), None):
                return copied(same)  # an op in place, which `function` has carried out
        return views.node_copy(node, copied)

    try:
        views.output([copied(graph.graph.output_node().args[0][at]) for at in places])
    except LookupError:
        return graph.forward
    take = GraphModule({}, views)

    def call(*args: Any) -> Any:
        outputs = list(function(*args))
        for at, view in zip(places, take(*args), strict=True):
            outputs[at] = view
        return outputs

    return call
