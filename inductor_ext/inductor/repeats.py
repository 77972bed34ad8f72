"""Finds the runs of nodes that a Dynamo graph repeats, and puts one Block in the place of each.

A run starts at a product or convolution. Its input lies in memory in any case, so no fusion is lost at the edge.
"""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from . import keys
from .blocks import Block, Weight
from .patterns import has_effects, name_of, value_of
from .values import is_parameter, storage_of, tensors_in

_PRODUCTS = {"linear", "addmm", "mm", "matmul", "conv1d", "conv2d", "conv3d", "convolution"}
_SHORTEST = 12  # nodes in a run
# The time that a block adds to a compile, and that each call of it does, in nodes that take as long.
BLOCK_COST, CALL_COST = 30, 4


def _inputs(node: Node) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def _is_free(node: Node) -> bool:
    """A size or a view."""
    value = value_of(node)
    if not isinstance(value, torch.Tensor):
        return isinstance(value, int | torch.SymInt | torch.Size)
    shares = any(storage_of(value) == storage_of(value_of(each)) for each in node.all_input_nodes)
    return shares and (name_of(node) == "dropout" or not has_effects(node))


def _operand(product: Node) -> Node:
    return _inputs(product)[name_of(product) == "addmm"]


def _viewed(node: Node) -> Node:
    return _viewed(node.all_input_nodes[0]) if _is_free(node) and node.all_input_nodes else node


def _follows(node: Node, names: Sequence[str], steps: int = 6) -> bool:
    if any(each in name_of(node) for each in names):
        return True
    is_open = steps and name_of(node) not in _PRODUCTS
    return bool(is_open) and any(_follows(each, names, steps - 1) for each in node.all_input_nodes)


def _is_clean_edge(product: Node) -> bool:
    value, source = value_of(_operand(product)), _viewed(_operand(product))
    if not isinstance(value, torch.Tensor) or not value.dim():
        return False
    if value.requires_grad:  # the gradients of several users would be added apart
        return sum(isinstance(value_of(user), torch.Tensor) for user in source.users) == 1
    # A product of one row computes its norm itself, and fetches weights for what follows an attention.
    is_one_row = statically_known_true(value.numel() == value.shape[-1])
    return not (is_one_row and _follows(source, ("norm", "rsqrt", "attention")))


def _description(node: Node) -> Any:
    """None for a value that cannot enter or leave a block."""
    value = value_of(node)
    if type(value) is FakeTensor and value.layout == torch.strided and not free_unbacked_symbols(value):
        return None if value.is_conj() or value.is_neg() else keys.layout(value)
    return str(value) if isinstance(value, torch.SymInt) and not free_unbacked_symbols(value) else None


def _token(node: Node, description: Any) -> Any:
    """None for a node that must stay in the graph: a collective, one with a subgraph, or one that changes a mode."""
    value = value_of(node)
    is_call = node.op in ("call_function", "call_method") and not isinstance(
        node.target, torch._ops.HigherOrderOperator
    )
    is_plain = description is not None or isinstance(value, tuple | list | int | torch.SymInt)
    if "c10d" in str(node.target):
        return None
    if not is_call or not (is_plain or node.target is operator.setitem) or node.meta.get("unbacked_bindings"):
        return None
    arguments = torch.fx.node.map_aggregate((node.args, node.kwargs), _spelled)
    return node.target, repr(arguments), description, repr(node.meta.get("custom"))


def _spelled(value: Any) -> Any:
    return {0} if isinstance(value, Node) else value if isinstance(value, keys.PLAIN) else {id(value)}


def _is_given(node: Node) -> bool:
    value = value_of(node)
    return node.op == "placeholder" and (
        not isinstance(value, torch.Tensor) or value.is_inference() or not value._version
    )


def _reads_past_an_input(members: Sequence[Node]) -> bool:
    """A block is given a tensor's own elements, and not the memory round them."""
    return any(
        name_of(node).startswith("as_strided") and _viewed(node.all_input_nodes[0]) not in members for node in members
    )


@dataclasses.dataclass
class _Run:
    span: range
    members: list[Node]
    inputs: list[Node]


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        self.descriptions = {node: _description(node) for node in graph.nodes}
        numbers: dict[Any, int | None] = {None: None}
        self.tokens = {
            node: numbers.setdefault(_token(node, self.descriptions[node]), len(numbers)) for node in self.nodes
        }
        self.inputs = {node: _inputs(node) for node in self.nodes}

    def edges(self) -> list[list[int]]:
        """For each kind of product, the places where a run may start."""
        operands = collections.defaultdict(list)
        for at, node in enumerate(self.nodes):
            if name_of(node) in _PRODUCTS and self.tokens[node] and len(self.inputs[node]) > 1:
                operands[_viewed(_operand(node))].append(at)
        kinds = collections.defaultdict(list)
        for first, *siblings in operands.values():
            product = self.nodes[first]
            if _is_clean_edge(product):
                start = first
                while start and _is_free(self.nodes[start - 1]):
                    start -= 1
                kinds[self.tokens[product], self.descriptions[_operand(product)], len(siblings)].append(start)
        return [starts for starts in kinds.values() if len(starts) > 1]

    def _counters(self, nodes: Sequence[Node]) -> set[Node]:
        """Arithmetic on a counter that the run updates. Left in the graph, all repeats share one launch for it."""
        inside, counting = set(nodes), set[Node]()
        for node in nodes:
            value = value_of(node)
            is_small = isinstance(value, torch.Tensor) and value.dim() <= 1 and not value.is_floating_point()
            if is_small and all(each in counting or each not in inside for each in self.inputs[node]):
                counting.add(node)

        def mutated(users: set[Node]) -> set[int | None]:
            values = tensors_in([value_of(each) for node in users for each in self.inputs[node]])
            return {storage_of(each) for each in values if not each.is_inference() and each._version}

        ours = mutated(counting)
        return counting if ours and not ours & mutated(inside - counting) else set()

    def _run(self, span: range) -> tuple[Any, _Run] | None:
        """A run, with a signature that its repeats share."""
        nodes = self.nodes[span.start : span.stop]
        if span.start < 0 or len(nodes) < len(span) or not all(map(self.tokens.get, nodes)):
            return None
        counters = self._counters(nodes)
        members = [node for node in nodes if node not in counters]
        places = {node: at for at, node in enumerate(members)}
        wiring = [[places.setdefault(each, len(places)) for each in self.inputs[node]] for node in members]
        inputs = list(places)[len(members) :]
        edge = [*inputs, *(node for node in members if not places.keys() >= node.users.keys())]
        if (
            not all(map(self.descriptions.get, edge))
            or self._relays_images(members, edge)
            or _reads_past_an_input(members)
        ):
            return None
        kinds = [(self.descriptions[node], _is_given(node)) for node in inputs]
        return repr(([self.tokens[node] for node in members], wiring, kinds)), _Run(span, members, inputs)

    @staticmethod
    def _relays_images(members: Sequence[Node], edge: Sequence[Node]) -> bool:
        """Inductor puts the channels last round convolutions, which it could not do across an edge."""
        images = (each for each in tensors_in([value_of(n) for n in edge if n.op != "placeholder"]) if each.dim() == 4)
        convolves = any(name_of(node) in ("conv2d", "convolution") for node in members)
        return convolves and not all(statically_known_true(each.stride(1) == 1) for each in images)

    def repeats(self, starts: Sequence[int], taken: set[int]) -> list[list[_Run]]:
        """The groups of equal runs between these places that are worth a block."""
        period = collections.Counter(b - a for a, b in itertools.pairwise(starts)).most_common(1)[0][0]
        step = -(-_SHORTEST // max(period, 1))
        starts = starts[::step]
        groups = collections.defaultdict(list)
        for start, stop in itertools.pairwise([starts[0] - period * step, *starts, starts[-1] + period * step]):
            if taken.isdisjoint(range(start, stop)) and (found := self._run(range(start, stop))):
                groups[found[0]].append(found[1])
        return [runs for runs in groups.values() if len(runs) > 1 and _saving(runs) > 0]


def _saving(runs: Sequence[_Run]) -> int:
    return (len(runs) - 1) * len(runs[0].members) - BLOCK_COST - CALL_COST * len(runs)


def _groups(graph: Graph) -> Iterator[list[_Run]]:
    finder = _Finder(graph)
    kinds, taken = finder.edges(), set[int]()
    found = [(starts, finder.repeats(starts, taken)) for starts in kinds]
    for starts, groups in sorted(found, key=lambda pair: -sum(map(_saving, pair[1]))):
        for runs in finder.repeats(starts, taken) if groups and taken else groups:
            taken.update(at for run in runs for at in run.span)
            yield runs


def _block(module: GraphModule, run: _Run, symbols: Sequence[Node], results: Sequence[int]) -> Block:
    graph = Graph()
    copies: dict[Node, Node] = {}
    inputs = [*run.inputs, *symbols]
    for index, node in enumerate(inputs):
        formal = graph.placeholder(f"input{index}")
        formal.meta.update({name: node.meta[name] for name in ("example_value", "tensor_dict") if name in node.meta})
        copies.setdefault(node, formal)
    for node in run.members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[run.members[at]] for at in results))
    inner = _LazyGraphModule(torch.nn.Module(), graph)
    inner.meta["dynamo_compile_id"] = module.meta.get("dynamo_compile_id")
    return Block(inner, [_is_given(node) for node in inputs])


def _weights(graph: Graph, groups: Sequence[Sequence[_Run]]) -> dict[Node, Weight]:
    """The inputs that only blocks read, and that stand in a place where every repeat has such an input."""
    members = {node for runs in groups for run in runs for node in run.members}
    weights = {
        node: Weight(place, value_of(node))
        for place, node in enumerate(graph.find_nodes(op="placeholder"))
        if node.users and members >= node.users.keys() and _is_given(node)
    }
    columns = [set(column) for runs in groups for column in zip(*(run.inputs for run in runs), strict=True)]
    while mixed := {node for column in columns if not column <= weights.keys() for node in column & weights.keys()}:
        weights = {node: weight for node, weight in weights.items() if node not in mixed}
    return weights


def _caller(block: Block, inputs: Sequence[Node], weights: Mapping[Node, Weight]) -> Callable[..., Any]:
    known = [weights.get(node) for node in inputs]

    def repeated_block(*args: Any) -> Any:
        rest = iter(args)
        return block(*(each or next(rest) for each in known))

    return repeated_block


def outline(module: GraphModule, hide_weights: bool) -> dict[int, bool]:
    """Returns the places of the inputs that the graph no longer takes, and whether each is a parameter."""
    graph = module.graph
    if len(graph.nodes) < BLOCK_COST or hasattr(module, "saved_tensors_hooks_pack_0"):
        return {}
    symbols = [node for node in graph.find_nodes(op="placeholder") if isinstance(value_of(node), torch.SymInt)]
    groups, planned = list(_groups(graph)), []
    weights = _weights(graph, groups) if hide_weights and groups and not symbols else {}
    for runs in groups:
        leaving = ({at for at, node in enumerate(run.members) if node.users.keys() - set(run.members)} for run in runs)
        results = sorted(set().union(*leaving))
        block = _block(module, runs[0], symbols, results)
        planned += [(run, block, results) for run in runs]
    renamed: dict[Node, Node] = {}
    for run, block, results in sorted(planned, key=lambda each: each[0].span.start):
        inputs = [*(renamed.get(each, each) for each in run.inputs), *symbols]
        with graph.inserting_before(run.members[-1].next):
            call = graph.call_function(_caller(block, inputs, weights), tuple(n for n in inputs if n not in weights))
            call.meta.update(stack_trace=run.members[0].meta.get("stack_trace"))
            call.meta["example_value"] = tuple(value_of(run.members[at]) for at in results)
            for index, at in enumerate(results):
                renamed[run.members[at]] = result = graph.call_function(operator.getitem, (call, index))
                result.meta.update(run.members[at].meta)
                run.members[at].replace_all_uses_with(result)
        for node in reversed(run.members):
            graph.erase_node(node)
    for node in weights:
        graph.erase_node(node)
    module.recompile()
    return {weight.place: is_parameter(node) for node, weight in weights.items()}
