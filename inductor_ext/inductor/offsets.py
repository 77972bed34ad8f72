"""Guards where an input lies in its memory, if an `as_strided` counts its offset from the start of that."""

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx import GraphModule, Node

from .values import storage_of

_PLACES = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


def _has_offset(node: Node) -> bool:
    at = _PLACES.get(str(getattr(node.target, "__name__", node.target)).partition(".")[0])
    return (
        bool(at)
        and node.op != "placeholder"
        and any(each is not None for each in (*node.args[at:], node.kwargs.get("storage_offset")))
    )


def guard(graph: GraphModule) -> None:
    operands = (each for node in graph.graph.nodes if _has_offset(node) for each in node.all_input_nodes)
    memories = {storage_of(each.meta.get("example_value")) for each in operands} - {None}
    for node in graph.graph.find_nodes(op="placeholder") if memories else ():
        value = node.meta.get("example_value")
        if storage_of(value) in memories and node._dynamo_source:  # a bucket of DDP's has other inputs too
            int(value.storage_offset())  # no longer a symbol, so the cache's key holds it
            source = TensorPropertySource(node._dynamo_source, TensorProperty.STORAGE_OFFSET)
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
