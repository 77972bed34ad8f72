"""Products of complex numbers that end as real pairs, as rotary embeddings are often written.

Inductor leaves each step on a complex tensor to ATen. On the real and imaginary parts they fuse, and can be replayed.
"""

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...overrides.registry import Override
from ...overrides.selection import Selector, device_of
from .. import substitution
from ..patterns import emit, name_of, value_of
from ..schedule import source_line

# These do to each part what they do to the whole.
_MOVES = {"view", "reshape", "getitem", "unsqueeze", "squeeze", "transpose", "permute", "expand", "flatten"}


def _is_complex(node: Any) -> bool:
    """And never written, so that it may be read at any time."""
    value = value_of(node)
    return (
        type(value) is torch._subclasses.FakeTensor
        and value.dtype == torch.complex64
        and not (value._version or value.is_conj() or value.is_neg())
    )


def _is_product(node: Any) -> bool:
    return _is_complex(node) and name_of(node) == "mul" and not node.kwargs and all(map(_is_complex, node.args))


def _pairs(real: torch.Tensor, imaginary: torch.Tensor, order: list[int]) -> torch.Tensor:
    """With its axes in that order in memory."""
    stacked = torch.stack([real.permute(order), imaginary.permute(order)], -1)
    return stacked.permute(*map(order.index, range(len(order))), -1)


def _parts(node: Node, known: dict[Node, list[Node]]) -> list[Node]:
    if node in known:
        return known[node]
    after = node.next
    while after.op == "placeholder":
        after = after.next
    call = functools.partial(emit, after)
    is_from_complex = node.args and _is_complex(node.args[0])
    if _is_product(node):
        (a, b), (c, d) = (_parts(each, known) for each in node.args)
        terms = [call(operator.mul, *pair) for pair in ((a, c), (b, d), (a, d), (b, c))]
        known[node] = [call(operator.sub, *terms[:2]), call(operator.add, *terms[2:])]
    elif name_of(node) == "polar" and len(node.args) == 2:
        known[node] = [call(operator.mul, node.args[0], call(each, node.args[1])) for each in (torch.cos, torch.sin)]
    elif is_from_complex and value_of(node) is value_of(node.args[0]):
        known[node] = _parts(node.args[0], known)
    elif is_from_complex and name_of(node) in _MOVES and not node.kwargs:
        function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
        function = torch.Tensor.reshape if name_of(node) == "view" else function  # a part may lie otherwise
        known[node] = [call(function, each, *node.args[1:]) for each in _parts(node.args[0], known)]
    else:
        is_cast = name_of(node) == "view_as_complex" and node.args
        pairs = node.args[0] if is_cast else call(torch.view_as_real, node)
        known[node] = [call(torch.select, pairs, -1, index) for index in range(2)]
    return known[node]


def simplify(module: GraphModule, selector: Selector, entry: Override) -> None:
    known: dict[Node, list[Node]] = {}
    for node in module.graph.find_nodes(op="call_function", target=torch.view_as_real):
        (product,) = node.all_input_nodes
        if _is_product(product) and len(product.users) == 1:
            value = value_of(product)
            if selector.allows(entry, entry.op, device_of([value], {})):
                pairs = emit(node, _pairs, *_parts(product, known), substitution.axis_order(value))
                node.replace_all_uses_with(pairs)
                module.graph.erase_node(node)
                selector.note_rewrite(entry, entry.op, source_line(node.meta.get("stack_trace")))
    if known:
        module.recompile()
