"""A repeated block, traced once. The graph round it sees one op for each repeat, which lowering spells out again."""

import dataclasses
import functools
import itertools
import logging
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import suspend_functionalization
from torch._dynamo.source import LocalSource
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch._inductor import compile_fx
from torch._inductor.output_code import MockFXGraphCacheOutput
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ..errors import OverrideError
from . import interception, keys, substitution
from .values import is_view, library, storage_of, tensors_in
from .variants import copy_graph

log = logging.getLogger(__name__)

_numbers = itertools.count()
_pieces: weakref.WeakValueDictionary[str, "Piece"] = weakref.WeakValueDictionary()
READ, WRITTEN, SIZES, WEIGHTS = range(4)  # the lists that the op takes
_OWN_MEMORY = (OutputType.non_alias, OutputType.unsafe_view_alias)


class _Unshareable(Exception):
    pass


class Weight(NamedTuple):
    """An input of the Dynamo graph that only blocks read. It goes to the Program unseen by AOTAutograd and Inductor."""

    place: int
    value: torch.Tensor


class NeedsWeights(Exception):
    """The graph cannot be compiled with its weights unseen."""


def find(key: str) -> "Piece":
    if key not in _pieces:
        raise RuntimeError(
            "a backward pass with repeated blocks cannot be traced again: set torch._dynamo.config.compiled_autograd "
            "before compiling the forward pass"
        )
    return _pieces[key]


def _result(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values) or None


def _fake(key: str, site: int, *groups: Any) -> Any:
    values = [node.meta["val"] for node in find(key).roots]
    return _result([torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in values])


def _real(key: str, site: int, *groups: Any) -> Any:
    piece = find(key)
    return _result(piece.function(piece.merged(*groups)))


@functools.cache
def _op(results: int, mutates: bool) -> Any:
    """Functionalization takes no op that returns a list. `site` keeps two calls with random numbers apart."""
    name, mark = f"block{results}{'_mutating' * mutates}", "(a!)" * mutates
    schema = f"(str key, int site, Tensor[] read, Tensor{mark}[] written, SymInt[] sizes, int[] weights)"
    library.define(f"{name}{schema} -> ({', '.join(['Tensor'] * results)})", tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"inductor_ext::{name}", _fake, lib=library)
    return getattr(torch.ops.inductor_ext, name).default


def is_call(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op.name().startswith("inductor_ext::block")


def calls(graph: GraphModule) -> list[str]:
    """A call that mutates is wrapped in a higher-order op."""
    nodes = (node for node in graph.graph.nodes if any(map(is_call, (node.target, *node.args[:1]))))
    return [node.kwargs.get("key") or node.args[0] for node in nodes]


def called_by(graph: GraphModule) -> dict[str, "Piece"]:
    return {key: find(key) for key in calls(graph)}


def without_keys(text: str) -> str:
    """The keys differ from one process to the next."""
    return re.sub(r"'piece\d+', \d+", "", text)


def _root(node: Node) -> Node:
    return _root(node.args[0]) if is_view(node) else node


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


class Piece:
    """The forward or the backward graph of a block. The op returns only tensors of its own: `value` makes the rest."""

    def __init__(
        self, graph: GraphModule, kwargs: Mapping[str, Any], still: set[str], special: Mapping[int, int]
    ) -> None:
        """`special` gives the group of each input that is WRITTEN, or is one of the WEIGHTS."""
        self.graph, self.kwargs = graph, {**kwargs, "static_input_idxs": ()}
        self.formals = graph.graph.find_nodes(op="placeholder")
        self.examples = [node.meta["val"] for node in self.formals]
        self.fake_mode = tensors_in(self.examples)[0].fake_mode
        self.computed = frozenset(node.name for node in self.formals) - still
        self.groups = [special.get(n, READ if _is_tensor(node) else SIZES) for n, node in enumerate(self.formals)]
        self.outputs = list(graph.graph.output_node().args[0])
        roots = (_root(node) for node in self.outputs if _is_tensor(node))
        self.roots = [node for node in dict.fromkeys(roots) if node.op != "placeholder"]
        if free_unbacked_symbols([node.meta["val"] for node in graph.graph.nodes if _is_tensor(node)]):
            raise _Unshareable("a size depends on data")
        output = graph.graph.output_node()
        output.args = (tuple(self.roots),)
        output.meta = {"user_visible_output_idxs": list(range(len(self.roots)))}
        graph.recompile()
        self.key, self.sites = f"piece{next(_numbers)}", itertools.count()
        self.function: Callable[[list[Any]], Any] = self._compile_alone
        _pieces[self.key] = self

    def to_lower(self) -> tuple[GraphModule, list[Any], dict[str, Any]]:
        graph = copy_graph(self.graph)
        graph.graph.eliminate_dead_code()
        return graph, self.examples, self.kwargs

    def _compile_alone(self, args: list[Any]) -> Any:
        """For a graph that another backend has taken, as compiled autograd may."""
        with torch._guards.tracing(TracingContext(self.fake_mode)), torch._dynamo.utils.get_metrics_context():
            graph, examples, kwargs = self.to_lower()
            self.function = compile_fx.compile_fx_inner(graph, examples, **{**kwargs, "cudagraphs": None})
        return self.function(args)

    def merged(self, *groups: Sequence[Any]) -> list[Any]:
        """The op's arguments in the graph's order."""
        remaining = [iter(group) for group in groups]
        return [next(remaining[group]) for group in self.groups]

    def call(self, args: Sequence[Any]) -> dict[Node, Any]:
        """Returns the values of the inputs and of the roots."""
        groups = [[arg for arg, group in zip(args, self.groups, strict=True) if group == n] for n in range(4)]
        groups[WEIGHTS] = [each.place for each in groups[WEIGHTS]]
        result = _op(len(self.roots), bool(groups[WRITTEN]))(self.key, next(self.sites), *groups)
        return dict(zip((*self.formals, *self.roots), (*args, *tensors_in(result)), strict=True))

    @staticmethod
    def value(node: Any, known: dict[Node, Any]) -> Any:
        if not isinstance(node, Node):
            return node
        if node not in known:
            if isinstance(node.meta.get("val"), torch.SymInt):
                symbols = {size.node.expr: size for size in known.values() if isinstance(size, torch.SymInt)}
                known[node] = sympy_interp(PythonReferenceAnalysis, symbols, node.meta["val"].node.expr)
            elif isinstance(node.meta.get("val"), int):
                known[node] = node.meta["val"]
            else:
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: Piece.value(each, known))
                known[node] = node.target(*args, **kwargs)
        return known[node]


def _with_views_inside(forward: Piece, backward: GraphModule) -> tuple[GraphModule, list[Node], int]:
    """A backward graph that takes whole tensors, and makes the saved views of them itself.

    Also the forward graph's nodes that are its first inputs, and the number of gradients that follow them.
    """
    saved = {node.name: node for node in forward.outputs if isinstance(node, Node)}
    formals = backward.graph.find_nodes(op="placeholder")
    tangents = [node for node in formals if node.name not in saved]
    if not all(node.name.startswith("tangents_") for node in tangents):
        raise _Unshareable("the backward pass takes more than gradients")
    leaves = {node: None for node in forward.formals if not _is_tensor(node)}
    views: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if is_view(node):
            for each in node.all_input_nodes:
                visit(each)
        (views if is_view(node) else leaves)[node] = None

    for node in formals:
        if node.name in saved:
            visit(saved[node.name])
    graph, copies = Graph(), {}
    for node in (*leaves, *tangents):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta["val"]
    for node in views:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    copies.update({node: copies[saved[node.name]] for node in formals if node.name in saved})
    graph.output(graph.graph_copy(backward.graph, copies))
    return _LazyGraphModule(backward, graph), list(leaves), len(tangents)


@dataclasses.dataclass
class _Traced:
    forward: Piece
    results: int
    decisions: list[Any]
    backward: Piece | None = None
    saved: Sequence[Node] = ()
    differentiable: Sequence[bool] = ()

    def run(self, args: Sequence[Any]) -> tuple[list[Any], dict[Node, Any]]:
        known = self.forward.call(args)
        return [Piece.value(node, known) for node in self.forward.outputs[: self.results]], known


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, traced: _Traced, *args: Any) -> Any:
        results, known = traced.run(args)
        saved = [Piece.value(node, known) for node in traced.saved]
        context.traced, context.sizes = traced, [None if isinstance(each, torch.Tensor) else each for each in saved]
        context.save_for_backward(*tensors_in(saved))
        constant = (each for each, needed in zip(results, traced.differentiable, strict=True) if not needed)
        context.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        traced, tensors = context.traced, iter(context.saved_tensors)
        args = [next(tensors) if size is None else size for size in context.sizes]
        known = traced.backward.call([*args, *itertools.compress(gradients, traced.differentiable)])
        return None, *(Piece.value(node, known) for node in traced.backward.outputs)


class Block:
    """Stands in a Dynamo graph for a run of nodes. Where the run cannot be shared, it is traced in place as usual."""

    def __init__(self, graph: GraphModule, given: Sequence[bool]) -> None:
        """`given` says which inputs come from outside the whole graph, and are never written."""
        self.graph, self.given = graph, given
        self.traces: dict[Any, _Traced | None] = {}

    def __call__(self, *args: Any) -> Any:
        weights = [n for n, each in enumerate(args) if isinstance(each, Weight)]
        traced = self._find([each.value if isinstance(each, Weight) else each for each in args], weights)
        if weights and (traced is None or traced.backward):
            raise NeedsWeights
        if traced is None:
            return torch.fx.Interpreter(self.graph).run(*args)
        if get_proxy_mode():
            interception.active.get().selector.decisions += traced.decisions
        return _Differentiated.apply(traced, *args) if traced.backward else tuple(traced.run(args)[0])

    def _find(self, args: Sequence[Any], weights: Sequence[int]) -> _Traced | None:
        tensors = [each for n, each in enumerate(args) if isinstance(each, torch.Tensor) and n not in weights]
        is_plain = all(isinstance(each, FunctionalTensor) for each in tensors) and all(
            type(each) is FakeTensor for each in substitution.unwrapped(tensors)
        )
        if (
            not is_plain
            or torch._C._functorch.peek_interpreter_stack()
            or torch.autograd.forward_ad._current_level >= 0
        ):
            return None
        key = keys.modes(), *map(keys.layout, tensors)
        if key not in self.traces:
            try:
                self.traces[key] = self._trace(args, weights)
            except (torch._dynamo.exc.RestartAnalysis, OverrideError):
                raise
            except Exception as reason:  # if it is the model's own fault, tracing in place meets it again
                log.info("a repeated block is compiled each time: %r", reason)
                self.traces[key] = None
        traced = self.traces[key]
        if traced and WRITTEN in traced.forward.groups:
            storages = [storage_of(each) for each in args]
            if any(
                storages.count(storages[n]) > 1 for n, group in enumerate(traced.forward.groups) if group == WRITTEN
            ):
                return None
        return traced

    def _graphs(self, args: Sequence[Any]) -> list[tuple[GraphModule, dict[str, Any], Any]]:
        """The forward graph, then the backward graph if there is one, each with Inductor's arguments."""
        fake_mode = TracingContext.get().fake_mode
        found = []

        def keep(graph: GraphModule, inputs: Any, **kwargs: Any) -> Any:
            found.append((graph, kwargs, TracingContext.get().fw_metadata))
            return MockFXGraphCacheOutput()

        def like(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            extent = torch._prims_common.compute_required_storage_length(x.shape, x.stride(), x.storage_offset())
            memory = torch.empty(extent, dtype=x.dtype, device=x.device)
            return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)

        graph = copy_graph(self.graph)
        for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            node._dynamo_source = LocalSource(f"input{index}")
        graph._param_name_to_source, graph._source_to_user_stacks = {}, {}
        settings = torch._functorch.config.patch(enable_autograd_cache=False, force_autograd_cache=False)
        with _disable_current_modes(), suspend_functionalization(), settings:
            with fake_mode:
                fakes = [like(each) for each in args]
            with torch._guards.tracing(TracingContext(fake_mode)), interception.active.get().nested():
                compile_fx.compile_fx(graph, fakes, keep)
        return found

    def _trace(self, args: Sequence[Any], weights: Sequence[int]) -> _Traced:
        all_decisions = interception.active.get().selector.decisions
        known = len(all_decisions)
        try:
            (graph, kwargs, meta), *rest = self._graphs(args)
            decisions = all_decisions[known:]
        finally:
            del all_decisions[known:]
        formals = graph.graph.find_nodes(op="placeholder")
        written = [n for n, info in enumerate(meta.input_info) if info.mutates_data]
        if (
            len(formals) != len(args)
            or meta.tokens
            or meta.grad_enabled_mutation is not None
            or meta.num_mutated_inp_runtime_indices
            or meta.num_intermediate_bases
            or any(info.output_type not in _OWN_MEMORY for info in meta.output_info)
            or (written and rest and any(args[n].requires_grad for n in written))
        ):
            raise _Unshareable("AOTAutograd has more to do round it than call it")
        still = {node.name for node, given in zip(formals, self.given, strict=True) if given}
        special = dict.fromkeys(written, WRITTEN) | dict.fromkeys(weights, WEIGHTS)
        traced = _Traced(Piece(graph, kwargs, still, special), len(meta.output_info), decisions)
        if rest:
            backward, traced.saved, tangents = _with_views_inside(traced.forward, rest[0][0])
            traced.backward = Piece(backward, rest[0][1], still, {})
            traced.differentiable = [info.requires_grad for info in meta.output_info]
            if sum(traced.differentiable) != tangents or {formals[n] for n in written} & set(traced.saved):
                raise _Unshareable("its backward pass takes other gradients, or a tensor that is overwritten")
        return traced
