"""Where an input lies in its memory, which `as_strided` can tell. Dynamo and AOTAutograd do not keep track of that."""

from collections.abc import Iterator
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._prims_common import compute_required_storage_length
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .aliases import is_dense
from .overlaps import mutated_inputs
from .values import storage_of

_OFFSET_AT = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _windows(graph: GraphModule) -> Iterator[tuple[Node, Node, bool]]:
    """Each such call on an input's memory, that input, and whether the call gives an offset."""
    inputs = graph.graph.find_nodes(op="placeholder")
    for node in graph.graph.nodes:
        at = _OFFSET_AT.get(str(getattr(node.target, "__name__", node.target)).partition(".")[0])
        if at and node.all_input_nodes and (memory := storage_of(_value(node.all_input_nodes[0]))):
            has_offset = any(each is not None for each in (*node.args[at:], node.kwargs.get("storage_offset")))
            yield from ((node, each, has_offset) for each in inputs if storage_of(_value(each)) == memory)


def _end(x: Any) -> Any:
    return compute_required_storage_length(x.shape, x.stride(), x.storage_offset())


def is_lost_by_mutation(graph: GraphModule) -> bool:
    """AOTAutograd takes a mutated input for a new tensor, with no gaps and no memory round it."""
    inputs = graph.graph.find_nodes(op="placeholder")
    for node, given, has_offset in _windows(graph):
        if inputs.index(given) in mutated_inputs(graph):
            window, x = _value(node), _value(given)
            reaches_out = storage_of(window) == storage_of(x) and statically_known_true(_end(window) > _end(x))
            if reaches_out or not is_dense(x) or (has_offset and x.storage_offset() != 0):
                return True
    return False


def guard(graph: GraphModule) -> None:
    for given in {given: None for _, given, has_offset in _windows(graph) if has_offset}:
        if given._dynamo_source:  # a bucket of DDP's has other inputs too
            int(_value(given).storage_offset())  # no longer a symbol, so the cache's key holds it
            source = TensorPropertySource(given._dynamo_source, TensorProperty.STORAGE_OFFSET)
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
