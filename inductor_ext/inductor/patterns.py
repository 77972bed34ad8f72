"""Finds, in a Dynamo graph, the places where a model spells out a function that has an override.

A loose comparison of the two graphs' shapes proposes what the pattern's parameters stand for. The match counts only
if both sides then run the same ATen ops on those values, so `x ** 2` matches `x.pow(2)` and a false match cannot.
"""

import contextlib
import functools
import inspect
import itertools
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import OverrideError
from ..overrides.registry import is_pattern, op_name
from ..overrides.selection import OWN_LOWERING, Selector
from . import interception, substitution
from .schedule import source_line
from .values import graphs_in, library, tensors_in

aten = torch.ops.aten
Binding = dict[str, Any]

_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
}
_COMMUTATIVE = {"add", "mul", "maximum", "minimum"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"}
_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift concat"
_WRITING_OPERATORS = {"setitem", "delitem", *(f"i{name}" for name in _ARITHMETIC.split())}
_PROPOSALS = 64


def name_of(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return node.op
    name = (node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")).split(".")[0]
    return "pow" if name == "square" else _SYNONYMS.get(name, name)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("example_value"), torch.Tensor | tuple | list)


@functools.lru_cache(maxsize=4096)
def _output_of(pattern: Callable[..., Any]) -> Node:
    names = list(inspect.signature(pattern).parameters)
    graph = Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    try:
        result = pattern(**{name: torch.fx.Proxy(graph.placeholder(name), tracer) for name in names})
    except Exception as error:
        raise OverrideError(f"the pattern {op_name(pattern)} must be straight-line tensor code: {error}") from error
    if not isinstance(result, torch.fx.Proxy) or _uncast(result.node)[-1].op == "placeholder":
        raise OverrideError(f"the pattern {op_name(pattern)} must compute one tensor")
    return result.node


def _uncast(node: Node) -> list[Node]:
    """The node, and what it is a cast of."""
    chain = [node]
    while name_of(chain[-1]) in CASTS and chain[-1].args and isinstance(chain[-1].args[0], Node):
        chain.append(chain[-1].args[0])
    return chain


def _propose(wanted: Any, found: Any, binding: Binding) -> Iterator[Binding]:
    if isinstance(wanted, tuple | list) and isinstance(found, tuple | list) and len(wanted) == len(found):
        yield from _propose_all(list(zip(wanted, found, strict=True)), binding)
        return
    if not isinstance(wanted, Node) or name_of(wanted) in ("getattr", "size"):
        yield binding  # constants and metadata are left to the exact comparison
        return
    wanted = _uncast(wanted)[-1]
    options = _uncast(found) if _is_tensor(found) else [found]
    if wanted.op == "placeholder":
        if wanted.name not in binding:
            yield from ({**binding, wanted.name: option} for option in reversed(options))
        elif binding[wanted.name] in options:
            yield binding
        return
    found = options[-1]
    if not _is_tensor(found):
        yield binding
    elif name_of(found) == name_of(wanted):
        # An argument may be positional on one side and named on the other, so those pair up in order.
        named = [(wanted.kwargs[key], found.kwargs[key]) for key in wanted.kwargs if key in found.kwargs]
        ours, theirs = (
            [*a.args, *(value for key, value in a.kwargs.items() if key not in b.kwargs)]
            for a, b in ((wanted, found), (found, wanted))
        )
        for order in (theirs, theirs[1::-1] + theirs[2:])[: 1 + (name_of(wanted) in _COMMUTATIVE)]:
            yield from _propose_all([*zip(ours, order, strict=False), *named], binding)


def _propose_all(pairs: Sequence[tuple[Any, Any]], binding: Binding) -> Iterator[Binding]:
    if not pairs:
        yield binding
        return
    for extended in _propose(*pairs[0], binding):
        yield from _propose_all(pairs[1:], extended)


class _Terms(TorchDispatchMode):
    """Numbers each tensor so that the same op on the same operands gets the same number."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[Any, int] = {}
        self.tensors: dict[int, tuple[torch.Tensor, int]] = {}

    def term(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return "tensor", self.tensors.setdefault(id(value), (value, -1 - len(self.tensors)))[1]
        return tuple(map(self.term, value)) if isinstance(value, tuple | list) else repr(value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
            raise NotImplementedError(op)
        result = op(*args, **(kwargs or {}))
        given = {
            formal.name: value for formal, value in torch._library.utils.zip_schema(op._schema, args, kwargs or {})
        }
        if given.get("dim") is not None and isinstance(args[0], torch.Tensor) and op is not aten.unsqueeze.default:
            given["dim"] = pytree.tree_map(lambda dim: dim % max(args[0].dim(), 1), given["dim"])
        if op is aten.pow.Tensor_Scalar and args[0].is_floating_point() and isinstance(args[1], int):
            given["exponent"] = float(args[1])
        terms = [self.term(given.get(formal.name, formal.default_value)) for formal in op._schema.arguments]
        if op is aten._to_copy.default:
            terms[1:] = [result.dtype, result.device]
        if op.overloadpacket.__name__ in _COMMUTATIVE and given.get("alpha", 1) == 1:
            terms[:2] = sorted(terms[:2], key=repr)
        for index, each in enumerate(tensors_in(result)):
            self.tensors[id(each)] = each, self.numbers.setdefault((op, index, *terms), len(self.numbers))
        return result


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def call_of(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls a node's function, or its method, on other operands."""
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _confirm(pattern: Callable[..., Any], anchor: Node, binding: Binding) -> list[Node] | None:
    """The nodes that the pattern stands for, if it computes what they do."""
    known: dict[Node, Any] = {each: value_of(each) for each in binding.values() if isinstance(each, Node)}
    members: list[Node] = []

    def run(node: Node) -> Any:
        if node not in known:
            if node.op not in ("call_function", "call_method") or not _is_tensor(node) or len(members) > 200:
                return value_of(node)
            members.append(node)
            known[node] = call_of(node, *torch.fx.node.map_arg((node.args, node.kwargs), run))
        return known[node]

    with (
        contextlib.suppress(Exception),
        substitution.untraced(list(known.values())),
        torch.no_grad(),
        _Terms() as terms,
    ):
        if terms.term(pattern(**{name: value_of(each) for name, each in binding.items()})) == terms.term(run(anchor)):
            return members
    return None


def has_effects(node: Node) -> bool:
    """Whether a node may write a tensor, or change a mode such as autocast."""
    if node.op in ("placeholder", "get_attr") or node.target is operator.getitem:
        return False
    name = name_of(node)
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    in_place = name in _WRITING_OPERATORS if is_operator else name.endswith("_") or name == "setitem"
    if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
        return bool(node.target._schema.is_mutable)
    is_op = isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket) or node.op == "call_module"
    flagged = node.kwargs.get("out") is not None or node.kwargs.get("inplace")
    return bool(
        in_place
        or is_op
        or flagged
        or value_of(node) is None
        or any(value_of(node) is value_of(each) for each in node.all_input_nodes if name not in CASTS)
    )


def emit(before: Node, function: Any, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    values = torch.fx.node.map_arg(args, value_of)
    with substitution.untraced(values):
        node.meta.update(example_value=function(*values), stack_trace=before.meta.get("stack_trace"))
    return node


def undisturbed(first: Node, last: Node, harmless: Sequence[Node] = ()) -> bool:
    """Whether what `first` read would still be the same at `last`."""
    node = first
    while node is not last and (node is first or node in harmless or not has_effects(node)):
        node = node.next
    return node is last


def _matches(pattern: Callable[..., Any], anchor: Node) -> tuple[list[Any], list[Node]] | None:
    parameters = inspect.signature(pattern).parameters
    for binding in itertools.islice(_propose(_output_of(pattern), anchor, {}), _PROPOSALS):
        binding = {name: binding.get(name, each.default) for name, each in parameters.items()}
        members = _confirm(pattern, anchor, binding)
        if members and undisturbed(min(members), anchor, members):
            return list(binding.values()), members
    return None


def rewrite(module: GraphModule, selector: Selector) -> None:
    """Replaces each match that has a winning override by a call of inductor_ext::pattern."""
    by_name: dict[str, list[tuple[int, Any]]] = {}
    for index, pattern in enumerate(selector.targets(lambda entry: is_pattern(entry.op))):
        by_name.setdefault(name_of(_uncast(_output_of(pattern))[-1]), []).append((index, pattern))
    for each in graphs_in(module) if by_name else ():
        covered: set[Node] = set()
        for node in list(reversed(each.graph.nodes)):  # from the end, so that the largest match comes first
            for index, pattern in by_name.get(name_of(_uncast(node)[-1]), ()) if _is_tensor(node) else ():
                if node not in covered and (match := _matches(pattern, node)):
                    covered.update(match[1] if _replace(node, index, pattern, *match, selector) else ())
        each.recompile()


def _replace(anchor: Node, index: int, pattern: Any, args: list[Any], members: list[Node], selector: Selector) -> bool:
    values = [value_of(each) for each in args]
    with substitution.untraced(values):
        winner, decision = selector.choose(pattern, values, {}, source_line(anchor.meta.get("stack_trace")))
    selector.note(decision)
    if winner is OWN_LOWERING:
        return False
    kinds = [
        "tensor" if isinstance(value, torch.Tensor) else "number" if isinstance(arg, Node) else "constant"
        for arg, value in zip(args, values, strict=True)
    ]
    constants = [[kind, _encoded(arg) if kind == "constant" else None] for kind, arg in zip(kinds, args, strict=True)]
    tensors, numbers = (
        [arg for arg, kind in zip(args, kinds, strict=True) if kind == wanted] for wanted in ("tensor", "number")
    )
    with anchor.graph.inserting_after(anchor):
        call = anchor.graph.call_function(
            torch.ops.inductor_ext.pattern.default, (index, winner.name, json.dumps(constants), tensors, numbers)
        )
    call.meta.update(anchor.meta)
    anchor.replace_all_uses_with(call)
    for member in sorted(members, reverse=True):
        if not member.users:
            anchor.graph.erase_node(member)
    return True


def _encoded(value: Any) -> Any:
    return {"torch": str(value).removeprefix("torch.")} if isinstance(value, torch.dtype) else value


def _trace(index: int, name: str, constants: str, tensors: list[torch.Tensor], numbers: list[Any]) -> torch.Tensor:
    interceptor = interception.active.get()
    pattern = interceptor.selector.targets(lambda entry: is_pattern(entry.op))[index]
    entry = next(each for each in interceptor.selector.by_target[pattern] if each.name == name)
    given = {"tensor": iter(tensors), "number": iter(numbers)}
    described = json.loads(constants, object_hook=lambda dtype: getattr(torch, dtype["torch"]))
    return interceptor.substitute(
        entry, pattern, [next(given[kind]) if kind in given else value for kind, value in described], {}
    )


library.define("pattern(int index, str name, str constants, Tensor[] tensors, Scalar[] numbers) -> Tensor")
library.impl("pattern", _trace, "CompositeImplicitAutograd")
