"""Finds attention that a Dynamo graph spells out as a product, a softmax and another product, and makes it one kernel.

The kernel takes the model's own steps from the first product to the softmax, so masks keep their exact meaning.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...overrides import selection
from ...overrides.registry import Override
from ..patterns import CASTS, emit, name_of, undisturbed, value_of
from ..schedule import source_line
from . import attention, formulas, masks, templates

_MOST_OPERANDS = 3
_IN_PLACE = {"iadd": "add", "imul": "mul", "itruediv": "div"}
_FORMALS = {
    "softmax": ("dim", "dtype"),
    "dropout": ("p", "training", "inplace"),
    "baddbmm": ("batch1", "batch2"),
}


class _NoMatch(Exception):
    pass


class _Step(NamedTuple):
    """See `kernels.attention.changed`."""

    kind: str
    number: float = 0.0
    operand: Node | None = None
    rank: int = 4  # of the scores at that point


def _require(condition: Any) -> None:
    if not condition:
        raise _NoMatch


def _is_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def _is_plain(node: Any) -> bool:
    return type(value_of(node)) is FakeTensor


def _named(node: Node) -> dict[str, Any]:
    """The arguments after the first."""
    return dict(zip(_FORMALS[name_of(node)], node.args[1:], strict=False)) | node.kwargs


def _factors(node: Node) -> tuple[Node, Node, bool]:
    """Of a batch of products. The flag says that the second has the summed axis last."""
    name, operands, is_transposed = name_of(node), node.args, False
    if name == "einsum":
        _require(operands and isinstance(operands[0], str) and len(operands) == 3)
        inputs, _, result = str(operands[0]).replace(" ", "").partition("->")
        (left, _, right), operands = inputs.partition(","), operands[1:]
        _require(len(left) > 2 and "." not in inputs and len({*left, *result}) == len(left) + 1 == len(result) + 1)
        is_transposed = right == left[:-2] + result[-1] + left[-1]
        _require(left[:-1] == result[:-1] and (is_transposed or right == left[:-2] + left[-1] + result[-1]))
    elif name == "baddbmm":
        operands = tuple(map(_named(node).get, _FORMALS[name]))
    else:
        _require(name in ("matmul", "bmm") and not node.kwargs)
    _require(len(operands) == 2 and _is_plain(node) and all(map(_is_plain, operands)))
    left, right = operands
    _require(value_of(node).dim() in (3, 4) and value_of(left).dim() == value_of(right).dim() == value_of(node).dim())
    _require(_is_same(value_of(left).shape[:-1], value_of(node).shape[:-1]))
    return left, right, is_transposed


def _constant(value: Any, dtype: torch.dtype = torch.float64) -> float:
    if _is_plain(value) and value_of(value).dim() == 0:
        with contextlib.suppress(Exception):  # its ancestors may be anything
            formula = formulas.Formula(value)
            value = formula.at(formula.tensor, [])
    _require(isinstance(value, int | float) and not math.isnan(value))
    return float(formulas.computed(lambda: torch.tensor(value, dtype=torch.float64).to(dtype)))


def _step(node: Node, scores: Node) -> _Step:
    name, result = name_of(node).removesuffix("_"), value_of(node)
    _require(not node.kwargs and node.args.count(scores) == 1 and _is_same(result.shape, value_of(scores).shape))
    place, others = node.args.index(scores), [each for each in node.args if each is not scores]
    _require(place == 0 or not _writes(node))
    match _IN_PLACE.get(name, name), place, others:
        case "tanh", 0, []:
            return _Step("TANH")
        case "mul", _, [factor]:
            return _Step("TIMES", _constant(factor))
        case "div", 0, [divisor] if _constant(divisor):
            return _Step("TIMES", 1 / _constant(divisor))
        case "add", _, [Node() as bias]:
            return _Step("PLUS", 1.0, bias, result.dim())
        case "masked_fill", 0, [Node() as mask, value]:
            return _Step("FILL", _constant(value, result.dtype), mask, result.dim())
        case "where", 1 | 2, [Node() as mask, value] if node.op == "call_function":
            return _Step("KEEP" if place == 1 else "FILL", _constant(value, result.dtype), mask, result.dim())
    raise _NoMatch


def _writes(node: Node) -> bool:
    return name_of(node) in _IN_PLACE or name_of(node).endswith("_")


def _changes_nothing(node: Node, source: Node) -> bool:
    """But for the type, and how the batch is divided into axes."""
    name, before, after = name_of(node), value_of(source), value_of(node)
    if not node.args or node.args[0] is not source or after.device != before.device:
        return False
    if name == "dropout":
        given = _named(node)
        return given.get("p") == 0 or given.get("training", given.get("train")) is False
    is_regrouped = name in ("view", "reshape") and after.dtype == before.dtype and after.dim() in (3, 4)
    return name in (*CASTS, "clone") or (is_regrouped and _is_same(after.shape[-2:], before.shape[-2:]))


def _follow(first: Node) -> tuple[list[Node], list[_Step]]:
    """The nodes from the first product to the second, and the steps before the softmax."""
    members, steps, is_normalised = [first], [_Step("TIMES", 1.0)], False
    if name_of(first) == "baddbmm":
        alpha, beta = (_constant(first.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        _require(first.args)
        steps = [_Step("TIMES", alpha), *[_Step("PLUS", beta, first.args[0], 3)] * bool(beta)]
    current = first
    while True:
        node: Any = min(current.users.keys() - members, default=None)
        _require(_is_plain(node) and value_of(node).dtype in templates.FLOATS)
        members.append(node)
        if _changes_nothing(node, current):
            pass
        elif is_normalised:
            _require(name_of(node) != "baddbmm" and _factors(node)[0] is current is not _factors(node)[1])
            _require(all(each.users.keys() <= set(members) for each in members[:-1]))
            return members, steps
        elif name_of(node) == "softmax":
            _require(node.args and _named(node).get("dim") in (-1, value_of(node).dim() - 1))
            is_normalised = True
        else:
            steps.append(_step(node, current))
        current = current if _writes(node) and not node.users else node


def _keys(k: Node, last: Node) -> Node:
    """From their transpose."""
    rank = value_of(k).dim()
    is_swap = name_of(k) == "transpose" and {axis % rank for axis in k.args[1:]} == {rank - 2, rank - 1}
    return k.args[0] if is_swap else emit(last, torch.transpose, k, -2, -1)


def _kernel(members: list[Node], steps: list[_Step]) -> Node:
    """Puts the nodes that can stand for the members before the last of them."""
    first, last, result = members[0], members[-1], value_of(members[-1])
    (q, k, are_keys), (_, v, is_transposed) = _factors(first), _factors(last)
    operands = [each.operand for each in steps if each.operand]
    _require(not is_transposed and not result.requires_grad)
    _require(len(operands) <= _MOST_OPERANDS and undisturbed(first, last, members))
    _require(all(_is_plain(each) and value_of(each).device == result.device for each in operands))
    _require({v, *operands}.isdisjoint(members) and templates.is_addressable(*map(value_of, operands)))
    batches = [value_of(each).shape[:2] for each in members if value_of(each).dim() == 4] or [(result.shape[0], 1)]
    _require(isinstance(heads := batches[0][1], int) and all(_is_same(each, batches[0]) for each in batches))

    def by_head(node: Node) -> Node:
        if value_of(node).dim() == 4:
            return node
        _require(_is_same(value_of(node).shape[:1], [math.prod(batches[0])]))
        return emit(last, torch.unflatten, node, 0, (-1, heads))

    def cast(node: Node) -> Node:
        """Does what autocast would have, or undoes a widening for the first product, which the kernel sums wide."""
        if value_of(node).dtype == result.dtype:
            return node
        if node is v or value_of(first).dtype == result.dtype:
            return emit(last, torch.Tensor.to, node, result.dtype)
        _require(name_of(node) in CASTS and node.args and undisturbed(node, last, members))
        narrow = value_of(node.args[0])
        _require((narrow.dtype, narrow.device, value_of(node).dtype) == (result.dtype, result.device, torch.float32))
        return node.args[0]

    def broadcast(node: Node, rank: int) -> Node:
        return by_head(node) if rank == value_of(node).dim() and not templates.is_one(value_of(node).shape[0]) else node

    k = k if are_keys else _keys(k, last)
    q, k, v = (by_head(cast(each)) for each in (q, *(masks.ungrouped(k, v, last, members) or (k, v))))
    values = [value_of(each) for each in (q, k, v)]
    # Where the steps only scale, Inductor has a library's kernel for what is large.
    is_changed = any(each.kind != "TIMES" for each in steps) and result.dtype in templates.HALF
    is_large = is_changed and templates.is_static(*values) and attention.is_supported(*values, None, None)  # type: ignore[call-arg]
    _require(is_large or attention.applies(*values))
    kinds, numbers = " ".join(each.kind for each in steps), [each.number for each in steps]
    given = [broadcast(each.operand, each.rank) for each in steps if each.operand]
    found = emit(last, attention.OP, q, k, v, None, False, 1.0, kinds, numbers, given)
    return emit(last, torch.Tensor.contiguous, emit(last, torch.flatten, found, 0, 1) if result.dim() == 3 else found)


def simplify(module: GraphModule, selector: selection.Selector, entry: Override) -> None:
    names = {node: name_of(node) for node in module.graph.nodes}
    if "softmax" not in names.values() or any("dual" in each for each in names.values()):  # forward-mode gradients
        return
    for first in (node for node, name in names.items() if name in ("matmul", "bmm", "baddbmm", "einsum")):
        with contextlib.suppress(_NoMatch):
            _require(not first._erased and _factors(first))
            _require(selector.allows(entry, entry.op, selection.device_of([value_of(first)], {})))
            members, steps = _follow(first)
            members[-1].replace_all_uses_with(_kernel(members, steps))
            selector.note_rewrite(entry, entry.op, source_line(first.meta.get("stack_trace")))
            for node in reversed(members):
                module.graph.erase_node(node)
    module.recompile()
