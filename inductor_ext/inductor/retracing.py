"""Exchanges a node of a traced graph for other ops."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from .values import tensors_in

_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "partitioner_tag",
    "recompute",
    "ac_graph_id",
    "seq_nr",
    "custom",
    "original_aten",
)


def replace(node: Node, function: Callable[..., Any]) -> None:
    """Puts the trace of `function`, on the node's arguments, in the node's place."""
    graph, inputs = node.graph, node.all_input_nodes

    def flat(*values: Any) -> Any:
        args, kwargs = torch.fx.node.map_arg(
            (node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__
        )
        return function(*args, **kwargs)

    values = [each.meta["val"] for each in inputs]
    with torch.no_grad(), torch._guards.detect_fake_mode([*tensors_in(values), *tensors_in(node.meta["val"])]):
        traced = make_fx(dispatch_functionalize(flat, FunctionalTensorMode()), select_decomp_table())(*values)
    traced.graph.eliminate_dead_code()
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for each in traced.graph.find_nodes(op="get_attr"):
        name = f"_override_constant{len(dir(graph.owning_module))}"
        graph.owning_module.register_buffer(name, getattr(traced, each.target))
        each.target = name
    given = set(copies)
    with graph.inserting_before(node):
        result = graph.graph_copy(traced.graph, copies)
    for original, copy in copies.items():
        if original not in given:
            copy.meta.update({key: node.meta[key] for key in _INHERITED if key in node.meta})
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    else:
        for user in list(node.users):
            assert user.target is operator.getitem
            user.replace_all_uses_with(pytree.tree_leaves(result)[user.args[1]])
            graph.erase_node(user)
    graph.erase_node(node)
