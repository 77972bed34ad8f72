"""Folds a gate, sibling products, a norm and a prefetch into the built-in matmul, and copies into attention.

Each function yields the nodes that it made or changed.
"""

import collections
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ..schedule import source_line
from . import attention, matmul, templates

aten, prims = torch.ops.aten, torch.ops.prims

_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.clone.default, aten.alias.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_CAST = prims.convert_element_type.default
_TRITON = {
    aten.add.Tensor: "({} + {})",
    aten.sub.Tensor: "({} - {})",
    aten.mul.Tensor: "({} * {})",
    aten.div.Tensor: "({} / {})",
    aten.neg.default: "(-{})",
    aten.exp.default: "tl.exp({})",
    aten.sigmoid.default: "tl.sigmoid({})",
    aten.erf.default: "tl.erf({})",
    aten.tanh.default: "libdevice.tanh({})",
    aten.relu.default: "triton_helpers.maximum({}, 0.0)",
}


def source_of(node: Node) -> str:
    return source_line(node.meta.get("stack_trace"))


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def _products(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="call_function", target=matmul.OP) if node.users]


def _arguments(node: Node) -> dict[str, Any]:
    return dict(zip((formal.name for formal in matmul.OP._schema.arguments), node.args, strict=False)) | node.kwargs


def _emit(graph: Graph, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    values, named = torch.fx.node.map_arg((args, kwargs), _value)
    with _value(like).fake_mode:
        node.meta.update(
            {key: value for key, value in like.meta.items() if key not in ("tensor_meta", "eager_input_vals")},
            val=target(*values, **named),
        )
    return node


def _is_cast(node: Node) -> bool:
    """Leaving such a cast out only adds precision."""
    return node.target is _CAST and {_value(node).dtype, _value(node.args[0]).dtype} <= set(templates.FLOATS)


def _unshaped(node: Any, casts: bool = False) -> Any:
    while isinstance(node, Node) and (node.target in _RESHAPES or (casts and _is_cast(node))):
        node = node.args[0]
    return node


def _families(graph: Graph) -> Iterator[list[Node]]:
    """Plain products of one input, whose weights could be read by one kernel."""
    families = collections.defaultdict(list)
    for node in _products(graph):
        given = _arguments(node)
        if len(given["weights"]) == 1:
            weight = _value(given["weights"][0])
            families[
                _unshaped(given["x"]), weight.shape[0], weight.stride(), len(given["biases"]), given["tf32"]
            ].append(node)
    return (family for family in families.values() if len(family) > 1)


def _hoisted(nodes: list[Node], before: Node) -> bool:
    """Moves nodes ahead of another, if they are only views and casts of what is already there."""
    moving: list[Node] = []

    def movable(node: Node) -> bool:
        if node < before or node in moving:
            return True
        simple = node.op == "get_attr" or node.target is _CAST or getattr(node.target, "is_view", False)
        return simple and all(map(movable, node.all_input_nodes)) and not moving.append(node)  # type: ignore[func-returns-value]

    if not all(map(movable, nodes)):
        return False
    for node in moving:
        before.prepend(node)
    return True


def _merged(graph: Graph, family: list[Node], **more: Any) -> Node | None:
    first = min(family)
    weights, biases = ([each for node in family for each in _arguments(node)[name]] for name in ("weights", "biases"))
    if not _hoisted([*weights, *biases], first):
        return None
    with graph.inserting_before(first):
        return _emit(graph, first, matmul.OP, first.args[0], weights, biases, _arguments(first)["tf32"], **more)


def _tensors(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if isinstance(_value(each), torch.Tensor)]


def _shape_of(node: Node) -> list[Any]:
    """As the graph spells it, for a product or a node of its gate."""
    if node.target is matmul.OP:
        return [-1, _value(node).shape[1]]
    if node.target is operator.getitem:  # a half
        return [*_shape_of(node.args[0].args[0])[:-1], _value(node).shape[-1]]
    is_given = node.target in _RESHAPES and len(node.args) > 1
    return node.args[1] if is_given else _shape_of(max(_tensors(node), key=lambda each: _value(each).dim()))


def _gate(first: Node, second: Node) -> tuple[Node, str] | None:
    """The node in which two products meet and end, and its formula."""
    formulas = {first: "first", second: "second"}
    reads = {first: {first}, second: {second}}
    pending = sorted({*first.users, *second.users})
    while pending and len(formulas) < 32:
        node = pending.pop(0)
        value = _value(node)
        known = isinstance(value, torch.Tensor) and all(
            each in formulas and statically_known_true(_value(each).numel() == value.numel()) for each in _tensors(node)
        )
        if not known or node.kwargs.keys() - {"memory_format"}:
            return None
        if node.target in _RESHAPES or _is_cast(node):
            formulas[node] = formulas[node.args[0]]
        elif node.target in _TRITON and all(
            each in formulas or (isinstance(each, int | float) and math.isfinite(each)) for each in node.args
        ):
            formulas[node] = _TRITON[node.target].format(
                *(formulas[each] if isinstance(each, Node) else float(each) for each in node.args)
            )
        elif node.target is aten.pow.Tensor_Scalar and node.args[1] in (2, 3):
            formulas[node] = "(" + " * ".join([formulas[node.args[0]]] * int(node.args[1])) + ")"
        else:
            return None
        reads[node] = set().union(*(reads[each] for each in _tensors(node)))
        if len(reads[node]) == 2 and not pending:
            return (node, formulas[node]) if _value(node).dtype == _value(first).dtype else None
        pending = sorted({*pending, *node.users})
    return None


def _halves(product: Node) -> list[Node] | None:
    """Where all that uses a product is a cut of its columns in two."""
    node, width = product, _value(product).shape[1]
    while len(node.users) == 1 and (node is product or node.target in _RESHAPES):
        (node,) = node.users
    if node.target not in _SPLITS or len(node.users) != 2 or len(_value(node)) != 2:
        return None
    widths = [_value(node.args[0]).shape[-1], *(2 * each.shape[-1] for each in _value(node))]
    is_even = all(isinstance(each, int) and each == width for each in widths)
    return sorted(node.users, key=lambda half: half.args[1]) if is_even else None


def _gated_in_halves(graph: Graph, product: Node, formula: str) -> Node:
    given, half = _arguments(product), _value(product).shape[1] // 2
    with graph.inserting_before(product):
        weights, biases = (
            [_emit(graph, x, aten.slice.Tensor, x, -1, at, at + half) for x in given[name] for at in (0, half)]
            for name in ("weights", "biases")
        )
        return _emit(graph, product, matmul.OP, given["x"], weights, biases, given["tf32"], gate=formula)


def gates(graph: Graph) -> Iterator[Node]:
    def instead_of(end: Node, merged: Node) -> Node:
        with graph.inserting_before(end):
            end.replace_all_uses_with(_emit(graph, end, aten.reshape.default, merged, _shape_of(end)))
        return merged

    for product in _products(graph):
        if len(_arguments(product)["weights"]) == 1 and (halves := _halves(product)) and (found := _gate(*halves)):
            yield instead_of(found[0], _gated_in_halves(graph, product, found[1]))
    graph.eliminate_dead_code()
    for family in _families(graph):
        for pair in itertools.pairwise(family):
            if (
                all(node.users for node in pair)
                and _value(pair[0]).shape[1] == _value(pair[1]).shape[1]
                and (found := _gate(*pair))
                and (merged := _merged(graph, list(pair), gate=found[1]))
            ):
                yield instead_of(found[0], merged)
    graph.eliminate_dead_code()


def _keeps_its_own_memory(node: Node) -> bool:
    """A result that leaves the graph, or is addressed by raw strides, cannot become a slice of a wider one."""
    return any(
        user.op == "output"
        or "as_strided" in str(user.target)
        or not isinstance(user.target, torch._ops.OpOverload | type(operator.getitem))
        or ((getattr(user.target, "is_view", True) or user.target in _RESHAPES) and _keeps_its_own_memory(user))
        for user in node.users
    )


def siblings(graph: Graph) -> Iterator[Node]:
    for family in _families(graph):
        family = [node for node in family if not _keeps_its_own_memory(node)]
        for members in (family[start : start + 3] for start in range(0, len(family) - 1, 3)):
            if merged := _merged(graph, members):
                start = 0
                for node in members:
                    stop = start + _value(node).shape[1]
                    with graph.inserting_before(node):
                        node.replace_all_uses_with(_emit(graph, node, aten.slice.Tensor, merged, 1, start, stop))
                    graph.erase_node(node)
                    start = stop
                yield merged


def _factors(node: Any) -> list[Any]:
    node = _unshaped(node, casts=True)
    return (
        [each for arg in node.args for each in _factors(arg)]
        if getattr(node, "target", None) is aten.mul.Tensor
        else [node]
    )


def _operands(node: Any, target: Any) -> tuple[Any, ...] | None:
    node = _unshaped(node, casts=True)
    return (
        tuple(node.args)
        if isinstance(node, Node) and node.target is target and node.kwargs.get("alpha", 1) == 1
        else None
    )


def _over_the_row(node: Node) -> bool:
    return len(node.args) > 1 and list(node.args[1] or ()) in ([-1], [_value(node.args[0]).dim() - 1])


def _normalisation(factor: Any) -> tuple[int, Node, float, Node] | None:
    """For rsqrt(statistic + epsilon): the kind of norm, the row, epsilon, and the statistic."""
    inner = _operands(factor, aten.rsqrt.default)
    terms = inner and (_operands(inner[0], aten.add.Tensor) or _operands(inner[0], aten.add.Scalar))
    if not terms or not isinstance(terms[1], float):
        return None
    statistic = _unshaped(terms[0], casts=True)
    if statistic.target is aten.mean.dim and _over_the_row(statistic):
        power = _operands(statistic.args[0], aten.pow.Tensor_Scalar)
        squared = [_unshaped(power[0], casts=True)] * 2 if power and power[1] == 2 else _factors(statistic.args[0])
        return (1, squared[0], terms[1], statistic) if len(squared) == 2 and squared[0] is squared[1] else None
    if (
        statistic.target is operator.getitem
        and statistic.args[1] == 0
        and (moments := statistic.args[0]).target is aten.var_mean.correction
    ):
        if _over_the_row(moments) and moments.kwargs.get("correction") == 0:
            return 2, _unshaped(moments.args[0], casts=True), terms[1], moments
    return None


def _norm(x: Node) -> dict[str, Any] | None:
    """The arguments that make the matmul compute `x`, if it is one normalised row."""
    width = _value(x).shape[1]

    def is_row(node: Any) -> bool:
        value = _value(node)
        return (
            isinstance(value, torch.Tensor)
            and value.dtype in templates.FLOATS
            and value.dim() > 0
            and value.numel() == value.shape[-1] == width
        )

    scaled, shift = _operands(x, aten.add.Tensor) or (x, None)
    factors = _factors(scaled)
    found = next(((each, norm) for each in factors if (norm := _normalisation(each))), None)
    if not found or not (shift is None or is_row(shift)):
        return None
    scale, (kind, row, epsilon, statistic) = found
    factors.remove(scale)

    def is_the_row(factor: Any) -> bool:
        if kind == 1:
            return factor is row
        centred = _operands(factor, aten.sub.Tensor)
        return (
            centred is not None
            and _unshaped(centred[0], casts=True) is row
            and _operands(centred[1], operator.getitem) == (statistic, 1)
        )

    subject = next(filter(is_the_row, factors), None)
    if subject is None or _value(scale).numel() != 1 or not is_row(row) or _value(row).dtype != _value(x).dtype:
        return None
    factors.remove(subject)
    if len(factors) > 1 or not all(map(is_row, factors)):
        return None
    return {
        "x": row,
        "norm": kind,
        "epsilon": epsilon,
        "gain": factors[0] if factors else None,
        "shift": _unshaped(shift, casts=True),
    }


def norms(graph: Graph) -> Iterator[Node]:
    for node in _products(graph):
        given = _arguments(node)
        shape = _value(given["x"]).shape
        if matmul.is_vector_product(
            shape[0], shape[1], _value(node).shape[1], _value(given["weights"][0]).stride()
        ) and (norm := _norm(given["x"])):
            with graph.inserting_before(node):
                norm["x"] = _emit(graph, node, aten.reshape.default, norm["x"], list(shape))
            given |= norm
            node.args, node.kwargs = tuple(given.pop(name) for name in ("x", "weights", "biases", "tf32")), given
            yield node


def _unscaled(node: Node) -> float:
    """Takes a product with a number out of a chain of views and copies that has one user, and returns the number."""
    if len(node.users) > 1 or not node.args or not isinstance(source := node.args[0], Node):
        return 1.0
    if node.target is aten.mul.Tensor and isinstance(number := node.args[1], float) and 2**-16 <= number <= 2**16:
        if _value(source).dtype == _value(node).dtype and str(_value(source).stride()) == str(_value(node).stride()):
            node.replace_all_uses_with(source)
            return number
    return _unscaled(source) if node.target in (*_RESHAPES, aten.permute.default) else 1.0


def _uncopied(node: Node) -> Node:
    source = node.args[0] if node.target is aten.clone.default else None
    is_usable = source and templates.is_one(_value(source).stride(-1)) and templates.is_addressable(_value(source))
    return _uncopied(source) if source and is_usable else node


def attention_operands(graph: Graph) -> Iterator[Node]:
    """The kernel reads any layout of whole rows, and scales the scores in any case."""
    for node in graph.find_nodes(op="call_function", target=attention.OP):
        before, used = node.args, tree_leaves(node.args)
        factor = math.prod(_unscaled(each) for each in before[:2] if used.count(each) == 1)
        node.args = *map(_uncopied, node.args[:3]), *before[3:5], before[5] * factor, *before[6:]
        if node.args != before:
            yield node


def _is_given(node: Node) -> bool:
    """Whether a weight is an input of the graph, or a view of one."""
    is_view = getattr(node.target, "is_view", False) and node.target is not aten.reshape.default
    return node.op == "placeholder" or (is_view and _is_given(node.args[0]))


def prefetches(graph: Graph) -> Iterator[Node]:
    """One row's attention leaves the memory idle, so the product before it fetches the weights of those after."""
    steps = sorted([*_products(graph), *graph.find_nodes(op="call_function", target=attention.OP)])
    for at, node in enumerate(steps[:-2]):
        if (
            node.target is matmul.OP
            and steps[at + 1].target is attention.OP
            and templates.is_one(_value(node).shape[0])
        ):
            later = (each for each in steps[at + 2 : at + 4] if each.target is matmul.OP)
            weights = [weight for each in later for weight in _arguments(each)["weights"]]
            if weights and all(map(_is_given, weights)) and _hoisted(weights, node):
                node.kwargs = {**node.kwargs, "ahead": weights}
                yield node
