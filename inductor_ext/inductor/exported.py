"""Restates a `torch.export` program as a graph like Dynamo's, on a shape environment of its own."""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ..errors import PackageError
from .values import graphs_in, storage_of
from .variants import annotate, copy_graph, forget_values

aten = torch.ops.aten
_WRITE_BACKS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


@dataclasses.dataclass
class Weight:
    names: list[str]  # tied weights are one tensor
    tensor: torch.Tensor
    device: torch.device


def _device(found: torch.device, gpu: torch.device | None, moves: bool) -> torch.device:
    """With `moves`, a program that was exported on the CPU goes to the GPU as a whole."""
    if found.type not in ("cpu", "cuda"):
        raise PackageError(f"a package cannot hold a tensor on {found}")
    return gpu if gpu is not None and (moves or found.type == "cuda") else torch.device("cpu")


def devices_of(exported: Any) -> set[torch.device]:
    values = pytree.tree_leaves([node.meta.get("val") for node in exported.graph.nodes])
    return {each.device for each in values if isinstance(each, torch.Tensor)}


def _input_names(exported: Any) -> list[str]:
    """Such as `x`, or `batch['mask']`."""
    spec = exported.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten([torch.empty(0)] * spec.num_leaves, spec)
    named = [*zip(argument_names(exported), args, strict=False), *kwargs.items()]
    try:
        return [name + pytree.keystr(path) for name, tree in named for path, _ in pytree.tree_leaves_with_path(tree)]
    except ValueError:  # a container that does not name its parts
        return [each.arg.name for each in exported.graph_signature.input_specs if each.kind is InputKind.USER_INPUT]


def argument_names(exported: Any) -> list[str]:
    """Those of the positional arguments."""
    count = exported.call_spec.in_spec.child(0).num_children
    known = exported.module_call_graph[0].signature.forward_arg_names or []
    return [known[index] if index < len(known) else f"args[{index}]" for index in range(count)]


class Restated:
    """Its graph takes the sizes, then the user's tensors, then the weights, and returns the user's outputs."""

    def __init__(self, exported: Any, gpu: torch.device | None) -> None:
        self.exported, self.gpu = exported, gpu
        self.moves = all(each.type == "cpu" for each in devices_of(exported))
        self.mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self.sizes: dict[sympy.Symbol, torch.SymInt] = {}
        self.ranges: dict[sympy.Symbol, tuple[Any, Any]] = {}  # by the new symbols
        self.leaves: list[tuple[str, Any]] = []  # the user's inputs: fake tensors, and constants
        self.weights: list[Weight] = []
        self.graph = self._graph(self._inputs())
        self._restate_guards()
        with self.mode:
            weights = [_like(each.tensor, each.device) for each in self.weights]
        self.examples = [*self.sizes.values(), *(value for _, value in self.tensors), *weights]
        annotate(self.graph, self.mode, self.examples)

    @property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, value) for name, value in self.leaves if isinstance(value, torch.Tensor)]

    def _size(self, size: int | torch.SymInt) -> int | torch.SymInt:
        if isinstance(size, int):
            return size
        shape_env = self.mode.shape_env
        for symbol in sorted(size.node.expr.free_symbols - self.sizes.keys(), key=str):
            limits = self.exported.range_constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]
            typical = size.node.shape_env.backed_var_to_val.get(symbol, 64)
            hint, source = int(min(max(typical, limits.lower, 2), limits.upper)), LocalSource(str(symbol))
            made = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
            upper = int(limits.upper) if limits.upper.is_Integer else None
            shape_env.constrain_symbol_range(made, int(max(limits.lower, 2)), upper or limits.upper)
            self.sizes[symbol] = shape_env.create_symintnode(made, hint=hint, source=source)
            self.ranges[made] = int(limits.lower) if limits.lower > 2 else 0, upper  # export takes 2 to mean any
        return sympy_interp(PythonReferenceAnalysis, self.sizes, size.node.expr)

    def _fake_input(self, name: str, value: Any) -> torch.Tensor:
        """Dense, in the example's order of dimensions."""
        if type(value) is not torch._subclasses.FakeTensor or value.layout != torch.strided:
            raise PackageError(f"input {name} is a {type(value).__name__}, and a package takes only dense tensors")
        hints = [each if isinstance(each, int) else each.node.hint for each in value.stride()]
        order = sorted(range(value.dim()), key=lambda dim: -hints[dim]) if all(hints) else list(range(value.dim()))
        sizes, device = [self._size(each) for each in value.shape], _device(value.device, self.gpu, self.moves)
        strides, step = [0] * len(sizes), 1
        for dim in reversed(order):
            strides[dim], step = step, step * (sizes[dim] or 1 if isinstance(sizes[dim], int) else sizes[dim])
        with self.mode:
            return torch.empty_strided(sizes, strides, dtype=value.dtype, device=device)

    def _inputs(self) -> list[tuple[Node, Any]]:
        """Each placeholder of the exported graph, with the leaf's value or the Weight that it stands for."""
        exported, names, found = self.exported, iter(_input_names(self.exported)), []
        known: dict[Any, Weight] = {}
        state = {**exported.constants, **exported.state_dict}
        for node, spec in zip(
            exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
        ):
            if spec.kind is InputKind.USER_INPUT:
                name, is_fixed = next(names), isinstance(spec.arg, ConstantArgument)
                value = spec.arg.value if is_fixed else self._fake_input(name, node.meta["val"])
                self.leaves.append((name, value))
            elif isinstance(spec.arg, TensorArgument) and type(tensor := state[spec.target]) in _PLAIN:
                if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
                    raise PackageError(f"{spec.target} is not a plain dense tensor, so a package cannot hold it")
                key = storage_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
                value = known.setdefault(key, Weight([], tensor.detach(), _device(tensor.device, self.gpu, self.moves)))
                value.names.append(spec.target)
            elif spec.kind is not InputKind.TOKEN:
                raise PackageError(f"a package cannot hold {spec.target}, a {type(state[spec.target]).__name__}")
            else:
                raise PackageError("the program was decomposed with ordered effects: pass it as torch.export made it")
            found.append((node, value))
        self.weights = list(known.values())
        return found

    def _graph(self, inputs: Sequence[tuple[Node, Any]]) -> GraphModule:
        graph, formals = Graph(), {}
        for index, each in enumerate((*self.sizes, *(value for _, value in self.tensors), *self.weights)):
            formals[id(each)] = graph.placeholder(f"input{index}")
        copies = {node: formals.get(id(value), value) for node, value in inputs}
        results = graph.graph_copy(self.exported.graph, copies)
        signature, outputs = self.exported.graph_signature, []
        targets = {
            spec.target or spec.arg.name: copies[node]
            for (node, _), spec in zip(inputs, signature.input_specs, strict=True)
        }
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind.name in _WRITE_BACKS:
                graph.call_function(aten.copy_.default, (targets[spec.target], result))
            elif spec.kind is OutputKind.USER_OUTPUT:
                outputs.append(result)
            else:
                raise PackageError(f"a package cannot return a {spec.kind.name.lower()}")
        self.fixed_outputs = {at: each for at, each in enumerate(outputs) if not isinstance(each, Node)}
        for at, each in self.fixed_outputs.items():
            if isinstance(each, float):  # which Inductor cannot return
                outputs[at] = graph.call_function(aten.scalar_tensor.default, (each,), {"dtype": torch.float64})
        graph.output(tuple(each if isinstance(each, Node | int) else None for each in outputs))
        module = copy_graph(torch.fx._lazy_graph_module._LazyGraphModule(self.exported.graph_module, graph))
        forget_values(module)
        for each in graphs_in(module):
            for node in list(each.graph.nodes):
                self._move(node)
            each.recompile()
        return module

    def _move(self, node: Node) -> None:
        def moved(value: Any) -> Any:
            return _device(value, self.gpu, self.moves) if isinstance(value, torch.device) else value

        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        if node.target is aten._assert_tensor_metadata.default:
            node.graph.erase_node(node)
        elif node.target is torch.ops.higher_order.wrap_with_autocast:
            node.update_arg(0, moved(torch.device(node.args[0])).type)

    def _restate_guards(self) -> None:
        """What export has assumed of the sizes, beyond their ranges."""
        if not self.sizes:
            return
        values = pytree.tree_leaves([node.meta.get("val") for node in self.exported.graph.find_nodes(op="placeholder")])
        size = next(n for each in values for n in getattr(each, "shape", ()) if isinstance(n, torch.SymInt))
        for guard in size.node.shape_env.guards:
            if (
                known := size.node.shape_env.replace(guard.expr)
            ).free_symbols and known.free_symbols <= self.sizes.keys():
                bool(sympy_interp(PythonReferenceAnalysis, self.sizes, known))
        arguments = self._arguments()
        for text in getattr(self.exported, "_guards_code", None) or ():  # all that a saved program has
            try:
                bool(eval(text, copy.copy(SYMPY_INTERP), {"L": arguments}))
            except KeyError:
                if not size.node.shape_env.guards:
                    raise PackageError(f"a package cannot check {text}: build it before saving the program") from None

    def _arguments(self) -> dict[str, Any]:
        """By the names in `forward`'s signature. Export calls the parts of `*rest` rest_0, rest_1 and so on."""
        leaves = [value for _, value in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.exported.call_spec.in_spec)
        names = argument_names(self.exported)
        starred = {name.removesuffix("_0"): args[at:] for at, name in enumerate(names) if name.endswith("_0")}
        named = {"flat_args": leaves, **starred, **dict(zip(names, args, strict=True)), **kwargs}
        return collections.defaultdict(lambda: kwargs, named)


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    extent = tensor.untyped_storage().nbytes() // tensor.itemsize
    return (
        torch.empty(extent, dtype=tensor.dtype, device=device)
        .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        .detach()
    )


@contextlib.contextmanager
def conditions_hold_throughout(selector: Any, shape_env: ShapeEnv) -> Iterator[None]:
    """A package cannot compile again, so an override applies only if its condition holds for every allowed size."""
    accepts, evaluate = selector._accepts, shape_env.evaluate_expr

    class Undecided(BaseException):
        pass

    def statically(expression: Any, *args: Any, **kwargs: Any) -> Any:
        if expression.free_symbols and shape_env._maybe_evaluate_static(expression) is None:
            raise Undecided
        return evaluate(expression, *args, **kwargs)

    def always(entry: Any, *call: Any) -> bool:
        with contextlib.suppress(Undecided), mock.patch.object(shape_env, "evaluate_expr", statically):
            return bool(accepts(entry, *call))
        return False

    with mock.patch.object(
        selector, "_accepts", lambda entry, *call: (accepts if entry.group == "builtin" else always)(entry, *call)
    ):
        yield
