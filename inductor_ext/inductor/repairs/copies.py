"""Puts back the copies that a result depends on. Inductor drops a copy as if nothing were ever written in place."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._inductor.fx_passes import joint_graph, post_grad, reinplace
from torch._inductor.fx_utils import FakeTensorUpdater
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from ..aliases import is_dense
from ..values import is_view
from .views import RESTRIDED

aten = torch.ops.aten

_COPY = aten.copy_.default
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_OVERLAPPING = (aten.expand.default, aten.unfold.default, aten.as_strided.default, RESTRIDED)
# The ops that Inductor may carry out in their first operand's memory.
SCATTERS = (*_PUTS, *reinplace._SCATTER_OP_TO_VIEW)


def _is_in_place(node: Node) -> bool:
    formals = getattr(getattr(node.target, "_schema", None), "arguments", None)
    return bool(formals and node.args and formals[0].alias_info and formals[0].alias_info.is_write)


def lineage(node: Node) -> list[Node]:
    """The node, and each one before it whose memory it has."""
    if node.target is operator.getitem and _is_in_place(each := node.args[0]) and isinstance(each.args[0], list):
        return [node, *lineage(each.args[0][node.args[1]])]
    is_alias = is_view(node) or (_is_in_place(node) and node.target._schema.returns)
    return [node, *lineage(node.args[0])] if is_alias and isinstance(node.args[0], Node) else [node]


def _root(node: Node) -> Node:
    return lineage(node)[-1]


def _updates(graph: Graph) -> dict[Node, Node]:
    """For each mutated input, the node that stores its new value."""
    copies = graph.find_nodes(op="call_function", target=_COPY)
    return {each.args[0]: each for each in reversed(copies) if each.args[0].op == "placeholder"}


def _tensors(tree: Any) -> list[Node]:
    return [x for x in tree_leaves(tree) if isinstance(x, Node) and isinstance(x.meta.get("val"), torch.Tensor)]


def _hoist(node: Node, above: Node) -> None:
    if node > above:
        for each in node.all_input_nodes:
            _hoist(each, above)
        above.prepend(node)


def _overwriter(operand: Node, reader: Node, updates: dict[Node, Node]) -> Node | None:
    update = updates.get(_root(operand))
    return update if update and update < reader and update not in lineage(operand) else None


def _snapshot(operand: Node, reader: Node, updates: dict[Node, Node]) -> Node:
    _hoist(operand, place := _overwriter(operand, reader, updates) or reader)
    with reader.graph.inserting_before(place):
        copy = reader.graph.call_function(aten.clone.default, (operand,))
    with (value := operand.meta["val"]).fake_mode:
        copy.meta["val"] = value.clone()
    return copy


def _exchange(reader: Node, copies: dict[int, Node]) -> None:
    """`copies` has a new node for some places among the reader's tensors."""
    places = iter(range(len(_tensors((reader.args, reader.kwargs)))))
    reader.args, reader.kwargs = torch.fx.node.map_arg(
        (reader.args, reader.kwargs), lambda each: copies.get(next(places), each) if _tensors(each) else each
    )


def _written(call: Node) -> list[Node]:
    """What a user's op or Triton kernel writes to."""
    named = call.kwargs.get("kwargs", {})
    return _tensors([call.kwargs.get("_all_bases"), [named[name] for name in call.kwargs.get("tensors_to_clone", ())]])


def _memories(graph: Graph) -> dict[Node, list[Node]]:
    """For the output and each op that writes: whose memory each of its tensors is. An input owns its next value."""
    owners = {_root(each.args[1]): given for given, each in _updates(graph).items() if _tensors(each.args[1])}
    owners = {source: given for source, given in owners.items() if source.op != "placeholder"}
    return {
        call: [owners.get(root, root) for root in map(_root, _tensors((call.args, call.kwargs)))]
        for call in graph.nodes
        if call.op == "output" or _written(call)
    }


def _part(call: Node, before: list[Node], after: list[Node]) -> None:
    """Gives a copy to each tensor that has come to share the memory of an input, an output or a written operand."""
    operands, written, updates = _tensors((call.args, call.kwargs)), _written(call), _updates(call.graph)
    owners = {each: each for each in call.graph.find_nodes(op="placeholder")} if call.op == "output" else {}
    snapshot, copies = functools.cache(lambda operand, _: _snapshot(operand, call, updates)), {}
    for at in sorted(range(len(after)), key=lambda at: (operands[at] not in written, before[at] is not after[at])):
        if owners.get(after[at], before[at]) is not before[at]:
            copies[at] = snapshot(operands[at], before[at])
        elif call.op == "output" or operands[at] in written:
            owners[after[at]] = before[at]
    _exchange(call, copies)


@contextlib.contextmanager
def _kept_apart(graph: Graph) -> Iterator[None]:
    before = _memories(graph)
    yield
    for call, after in _memories(graph).items():
        if after != before.get(call, after) and len(after) == len(before[call]):
            _part(call, before[call], after)


def _read_before_writing(graph: Graph, *, is_functional: bool) -> None:
    """An op that writes in place must get the values that it would have got in a functional graph."""
    updates = _updates(graph)
    for node in list(graph.nodes):
        if not (node.target in (*SCATTERS, _COPY) and (operands := _tensors((node.args, node.kwargs)))):
            continue
        target, copies = operands[0], {}
        repeats = any(each.target in _OVERLAPPING for each in lineage(target)) and not is_dense(target.meta["val"])
        if repeats and node.target is not _COPY:
            copies[0] = _snapshot(target, node, updates)
        for at, operand in enumerate(operands[1:], 1):
            is_own = _root(operand) is _root(target) and (is_functional or operand is not target)
            if (is_own and node.target in (*_PUTS, _COPY)) or _overwriter(operand, node, updates):
                copies[at] = _snapshot(operand, node, updates)
        _exchange(node, copies)


def _dropping(usual: Callable[..., None]) -> Callable[..., None]:
    def repaired(graph: Any, *args: Any) -> None:
        with _kept_apart(getattr(graph, "graph", graph)):
            usual(graph, *args)

    return repaired


def _reinplacing(updater: Any, graph: Graph, **kwargs: Any) -> None:
    _read_before_writing(graph, is_functional=True)
    reinplace.reinplace_inplaceable_ops(updater, graph, **kwargs)


def _with_operands(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Older releases tell that a node has changed by the address of its arguments, which may be used again."""
    return lambda updater, node: (usual(updater, node), *node.all_input_nodes)


def _post_grad_passes(module: GraphModule, *args: Any, **kwargs: Any) -> None:
    with _kept_apart(module.graph):
        post_grad.post_grad_passes(module, *args, **kwargs)
    _read_before_writing(module.graph, is_functional=False)
    module.recompile()


def saved_as_they_were() -> contextlib.AbstractContextManager[Any]:
    """The backward pass may be left to recompute from an input that the forward pass goes on to change."""
    partition = compile_fx.partition_fn

    def repaired(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        stored_later = [getattr(each, "mutated_input", None) for each in joint.graph.output_node().meta.get("desc", ())]
        inputs = joint.graph.find_nodes(op="placeholder")
        changed = {each.name for each in inputs if each.meta.get("desc", each) in stored_later}
        forward, backward = partition(joint, *args, **kwargs)
        output, updates = forward.graph.output_node(), _updates(forward.graph)
        changed |= {each.name for each in updates}
        changed -= {each.name for each in _updates(backward.graph)}  # which must write to the input itself
        results = list(output.args[0])
        for at in range(kwargs["num_fwd_outputs"], len(results)):
            if _tensors(saved := results[at]) and _root(saved).name in changed:
                results[at] = _snapshot(saved, output, updates)
        if results != list(output.args[0]):
            output.args = (tuple(results),)
            forward.recompile()
        return forward, backward

    return mock.patch.object(compile_fx, "partition_fn", repaired)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    with (
        mock.patch.object(post_grad, "remove_noop_ops", _dropping(post_grad.remove_noop_ops)),
        mock.patch.object(joint_graph, "remove_no_ops", _dropping(joint_graph.remove_no_ops)),
        mock.patch.object(post_grad, "reinplace_inplaceable_ops", _reinplacing),
        mock.patch.object(FakeTensorUpdater, "hash_node", _with_operands(FakeTensorUpdater.hash_node)),
        mock.patch.object(compile_fx, "post_grad_passes", _post_grad_passes),
    ):
        yield
