"""Shorter ways to the same float32 accuracy, for the arithmetic that stands between a product and its store."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor.lowering import make_pointwise, register_lowering
from torch._inductor.virtualized import ops
from torch.fx import Graph, Node

from ...overrides import selection
from ..values import library
from . import templates

aten = torch.ops.aten

library.define("one_plus(Tensor x, str function) -> Tensor", tags=(torch.Tag.pointwise,))
torch.library.register_fake("inductor_ext::one_plus", lambda x, function: torch.empty_like(x), lib=library)
OP = torch.ops.inductor_ext.one_plus.default

FUNCTIONS = {aten.erf.default: "erf", aten.tanh.default: "tanh"}
# Of a to a**8, in log2(erfc(a / sqrt(2))). They minimise the greatest error of erfc, which is then below its rounding.
_COEFFICIENTS = (
    *(-1.15110521, -0.459208143, -0.0524964009, 0.00706383555),
    *(-0.00013733407, -0.000185979004, 3.93267983e-05, -2.82987325e-06),
)


def _number(value: float) -> Any:
    return ops.constant(value, torch.float32)


def _erf(x: Any) -> Any:
    size = ops.abs(x)
    *lower, exponent = (_number(each * 2 ** (power / 2)) for power, each in enumerate(_COEFFICIENTS, 1))
    for each in reversed(lower):
        exponent = exponent * size + each
    tail = ops.exp2(exponent * size)
    return ops.where(ops.gt(x, _number(0)), _number(2) - tail, tail)


def _tanh(x: Any) -> Any:
    return _number(2) / (_number(1) + ops.exp2(x * _number(-2 / math.log(2))))


@register_lowering(OP, type_promotion_kind=None)
def _lower(x: Any, function: str) -> Any:
    compute, dtype = {"erf": _erf, "tanh": _tanh}[function], x.get_dtype()
    return make_pointwise(lambda value: ops.to_dtype(compute(ops.to_dtype(value, torch.float32)), dtype))(x)


def _is_taken(node: Node) -> bool:
    value = node.args[0].meta["val"]
    return value.dtype in templates.FLOATS and len(node.users) == 1 and selection.device_of([value], {}).type == "cuda"


def inverse_roots(graph: Graph) -> Iterator[Node]:
    """A correctly rounded root branches for denormal numbers, which a variance plus its epsilon never is."""
    for node in filter(_is_taken, graph.find_nodes(op="call_function", target=aten.sqrt.default)):
        (inverse,), total = node.users, node.args[0]
        has_epsilon = total.target is aten.add.Tensor and isinstance(total.args[1], float) and total.args[1] > 1e-20
        if has_epsilon and not total.kwargs and inverse.target is aten.reciprocal.default:
            inverse.target, inverse.args = aten.rsqrt.default, (total,)
            graph.erase_node(node)
            yield inverse


def gelus(graph: Graph) -> Iterator[Node]:
    """GELU adds one to erf or to tanh, which loses the bits near zero that make those two slow to compute."""
    for target, name in FUNCTIONS.items():
        for node in filter(_is_taken, graph.find_nodes(op="call_function", target=target)):
            (total,) = node.users
            if total.target is aten.add.Tensor and total.args == (node, 1) and not total.kwargs:
                total.target, total.args = OP, (node.args[0], name)
                graph.erase_node(node)
                yield total
