"""Keeps a compiled graph true to the overrides and switches of the moment, without going back to Dynamo."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv, StatelessSymbolicContext

from .. import switches
from ..overrides import torch_native
from ..overrides.selection import State, convolution_precision
from . import calling, overlaps
from .values import graphs_in

Function = Callable[..., Any]
Build = Callable[[GraphModule, Sequence[Any], Sequence[Any], State], Function]  # graph, examples, real inputs, state
_MAX_VARIANTS = 64


def copy_graph(module: GraphModule) -> GraphModule:
    """Compiling edits a graph in place."""
    graph = copy.deepcopy(module.graph)
    for old, new in zip(module.graph.nodes, graph.nodes, strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    copied = _LazyGraphModule(module, graph)
    for name, child in list(copied.named_children()):
        if isinstance(child, GraphModule):
            setattr(copied, name, copy_graph(child))
    copied.meta.update(module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(module, name):
            setattr(copied, name, getattr(module, name))
    return copied


def forget_values(graph: GraphModule) -> None:
    """Fake tensors keep a whole compile's state alive."""
    for module in graphs_in(graph):
        for node in module.graph.nodes:
            for key in ("example_value", "val", "grapharg", "unbacked_bindings"):
                node.meta.pop(key, None)


class _Annotate(torch.fx.Interpreter):
    def run_node(self, node: Node) -> Any:
        node.meta["example_value"] = value = super().run_node(node)
        return value


def annotate(graph: GraphModule, mode: FakeTensorMode, fakes: Sequence[Any]) -> None:
    """Gives each node the `example_value` that Dynamo would."""
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), torch._dispatch.python.enable_python_dispatcher():
        _Annotate(graph).run(*fakes)


def _symbolic(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return [
            [not isinstance(each, int) for each in part]
            for part in (value.shape, value.stride() if value.layout == torch.strided else ())
        ]
    return isinstance(value, torch.SymInt)


def _fakes(mode: FakeTensorMode, args: Sequence[Any], symbolic: Sequence[Any]) -> list[Any]:
    """Dynamic where Dynamo's were."""
    fakes = []
    for index, (arg, dynamic) in enumerate(zip(args, symbolic, strict=True)):
        source = LocalSource(f"input{index}")
        if isinstance(arg, torch.Tensor):
            sizes = [DimDynamic.DUCK if each else DimDynamic.STATIC for each in dynamic[0]]
            plain = any(dynamic[0]) and not torch.utils._python_dispatch.is_traceable_wrapper_subclass(arg)
            arg = arg.detach().requires_grad_(arg.requires_grad) if plain and arg._is_view() and arg.is_leaf else arg
            context = StatelessSymbolicContext(dynamic_sizes=sizes) if plain else None
            arg = mode.from_tensor(arg, static_shapes=not plain, source=source, symbolic_context=context)
        elif dynamic:
            symbol = mode.shape_env.create_symbol(arg, source, DimDynamic.DUCK, positive=arg >= 0 or None)
            arg = mode.shape_env.create_symintnode(symbol, hint=arg, source=source)
        fakes.append(arg)
    return fakes


@dataclasses.dataclass
class _Variant:
    function: Function
    guard: Any = None  # compiled code: what this variant assumes of sizes beyond Dynamo's guards

    def accepts(self, args: Sequence[Any]) -> bool:
        return self.guard is None or eval(self.guard, SYMPY_INTERP, {"L": {f"t{n}": arg for n, arg in enumerate(args)}})


def _with_native() -> Any:
    return convolution_precision(), torch_native.token()


# torch says nothing when these change, so each call asks.
_torchs_switches = _with_native if torch_native.exists() else convolution_precision


def _key(state: State) -> State:
    """`strict` has had its say once a graph is compiled."""
    return dataclasses.replace(state, options=dataclasses.replace(state.options, strict=False))


class Variants:
    def __init__(
        self, graph: GraphModule, examples: Sequence[Any], state_now: Callable[[], State], build: Build
    ) -> None:
        self.graph = graph  # which `build` must not edit
        self.symbolic = [_symbolic(node.meta.get("example_value")) for node in graph.graph.find_nodes(op="placeholder")]
        self.is_dynamic = any(torch.utils._pytree.tree_leaves(self.symbolic))
        self.state_now, self.build = state_now, build
        self.known: collections.OrderedDict[State, list[_Variant]] = collections.OrderedDict()
        self.mutated = overlaps.mutated_inputs(graph)
        self.misfits = overlaps.check_for(self.mutated, examples)
        state = state_now()
        real = [each.node.hint if isinstance(each, torch.SymInt | torch.SymFloat) else each for each in examples]
        self._remember(state, _Variant(first := build(graph, examples, real, state)))
        self.first: tuple[State, Function] | None = state, first
        self.current: tuple[Any, ...] = (None,) * 4

    @staticmethod
    def stamp() -> tuple[int, switches.Scope, Any]:
        return switches.epoch, switches.scope.get(), _torchs_switches()

    def _remember(self, state: State, variant: _Variant) -> None:
        if state.scope.report is None:
            self.known.setdefault(_key(state), []).append(variant)
            if len(self.known) > _MAX_VARIANTS:
                self.known.popitem(last=False)

    def entry(self) -> Function:
        """What Dynamo calls."""
        scope, misfits = switches.scope.get, self.misfits

        def call(*args: Any) -> Any:
            epoch, scoped, token, function = self.current
            if epoch != switches.epoch or scoped is not scope() or token != _torchs_switches():
                function = self._refresh()
            if misfits and misfits(args):
                return calling.run_eagerly(self.graph, args, self.state_now())
            return function(*args)

        return call

    def _refresh(self) -> Function:
        stamp, state = self.stamp(), self.state_now()
        key = _key(state)
        if key in self.known:
            self.known.move_to_end(key)
        variants = list(self.known.get(key, ()))
        if first := self.first:  # by now Dynamo has done with the graph
            self.first = None
            forget_values(self.graph)
            variants = [_Variant(first[1])] if first[0] == state else variants

        def dispatch(*args: Any) -> Any:
            variant = next((each for each in variants if each.accepts(args)), None)
            if variant is None:
                with compile_lock:
                    variant = next(
                        (each for each in self.known.get(key, ()) if each.accepts(args)), None
                    ) or self._compile(args, state)
                variants.append(variant)
                if variant.guard is None and self.current[-1] is dispatch:
                    self.current = (*stamp, variant.function)
            return variant.function(*args)

        function = variants[0].function if variants and variants[0].guard is None else dispatch
        self.current = (*stamp, function)
        return function

    def _compile(self, args: Sequence[Any], state: State) -> _Variant:
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        graph = copy_graph(self.graph)
        with torch._guards.tracing(torch._guards.TracingContext(mode)), calling.as_dynamo_compiles():
            annotate(graph, mode, _fakes(mode, args, self.symbolic))
            # Running the graph may have changed those fakes' layouts or gradients, so these are new ones.
            mode = FakeTensorMode(shape_env=mode.shape_env, allow_non_fake_inputs=True)
            torch._guards.TracingContext.get().fake_mode = mode
            fakes = _fakes(mode, args, self.symbolic)
            variant = _Variant(self.build(graph, fakes, args, state))
        if self.is_dynamic:
            placeholders = [each if isinstance(each, torch.Tensor | torch.SymInt) else None for each in fakes]
            if text := mode.shape_env.produce_guards_expression(placeholders, ignore_static=False):
                variant.guard = compile(text, "<guards>", "eval")
        self._remember(state, variant)
        return variant
