"""Gives eager's layout to each tensor that an op addresses by position in memory. Inductor would choose its own."""

import contextlib
import operator
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import auto_functionalize, triton_kernel_wrap
from torch._inductor import config, ir
from torch._prims_common import compute_required_storage_length
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ..aliases import is_dense
from ..retracing import replace
from ..values import changes_element_size, is_view
from .views import LAID_OUT, RESTRIDED

aten, prims = torch.ops.aten, torch.ops.prims

_RETYPING = (aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default)
# These factorise the transpose of a contiguous matrix, and their gradients count on it.
_FACTORISING = (aten._linalg_det.default, aten._linalg_slogdet.default, aten._linalg_solve_ex.default)
_SCATTERS = {aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default}
_COPIES = (aten.cat.default, aten.constant_pad_nd.default, aten.repeat.default, prims.convert_element_type.default)


def _call(beside: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = beside.graph.call_function(target, args, kwargs)
    node.meta.update({name: value for name, value in beside.meta.items() if name != "unbacked_bindings"})
    return node


def _pinned(node: Node) -> Node | None:
    """The tensor that `node` is a view of, from now on with eager's layout. None if that cannot be had."""
    if node.op != "call_function" or node.target is LAID_OUT:
        return node
    if is_view(node):
        root = _pinned(node.all_input_nodes[0])
        return None if node.target in _RETYPING else root
    value = node.meta["val"]
    with node.graph.inserting_after(node):
        if is_dense(value) and not free_unbacked_symbols(value.stride()):
            order = ir.get_fill_order(value.stride(), value.fake_mode.shape_env)[::-1]
            pinned = _call(node, LAID_OUT, node, list(order))
        elif not value._has_symbolic_sizes_strides:  # Inductor does keep the strides of this op's own operand
            pinned = _call(node, aten.as_strided.default, node, list(value.shape), list(value.stride()))
        else:
            return None
    node.replace_all_uses_with(pinned, lambda user: user is not pinned)
    return pinned


def _restrided(node: Node, x: Node, size: Any, stride: Any, storage_offset: Any = None) -> Node | None:
    if (root := _pinned(x)) is None:
        return None
    if storage_offset is None:
        return _call(node, RESTRIDED, node.args[0], size, stride, 0)
    given = storage_offset.meta["val"] if isinstance(storage_offset, Node) else storage_offset
    start = root.meta["val"].storage_offset()
    if isinstance(offset := given - start, torch.SymInt) and offset.node.expr.free_symbols:
        offset = _call(node, operator.sub, storage_offset, int(start))
        offset.meta["val"] = given - int(start)
    return _call(node, RESTRIDED, root, size, stride, offset if isinstance(offset, Node) else int(offset))


def _scattered(x: torch.Tensor, source: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """By way of a copy of the memory, with the gaps that it has in eager."""
    start = x.storage_offset()
    own, written = (x.shape, x.stride(), start), (size, stride, start if storage_offset is None else storage_offset)
    memory = x.new_empty(torch.sym_max(*(compute_required_storage_length(*each) for each in (own, written))))
    return memory.as_strided_scatter(x, *own).as_strided_scatter(source, *written).as_strided(*own)


def _is_expanded(x: torch.Tensor) -> bool:
    return any(statically_known_true(each == 0) for each in x.stride())


def _has_gaps(x: Node, source: Node, size: Any, stride: Any, storage_offset: Any = None) -> bool:
    """Whether Inductor's copy of `x` would put its elements elsewhere than a scatter expects them."""
    value = x.meta["val"]
    if _is_expanded(value):  # eager makes a dense copy of this too
        return False
    is_relative = x.op == "placeholder" and storage_offset is None
    return not (is_dense(value) and (is_relative or statically_known_true(value.storage_offset() == 0)))


def _copied(*args: Any, **kwargs: Any) -> Any:
    return aten.as_strided(*args, **kwargs).clone(memory_format=torch.contiguous_format)


def _reads_in_memory_order(node: Node) -> bool:
    if changes_element_size(node):
        return True
    if config.fallback_random and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return all(isinstance(getattr(each, "meta", {}).get("val"), torch.Tensor) for each in (node, node.args[0]))
    return node.target is aten.as_strided_scatter.default or node.target in _FACTORISING


def _may_be_dropped(node: Node) -> bool:
    """Inductor may put the operand in the place of a copy, or of a product with one."""
    return node.target in _COPIES or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _from_sizes(size: Node) -> Any:
    """The same number, but no longer read from a tensor, whose layout a later pass may change."""
    graph, wanted = size.graph, size.meta["val"].node.expr
    inputs = (each for each in graph.find_nodes(op="placeholder") if isinstance(each.meta.get("val"), torch.SymInt))
    tracer, mode = torch.fx.proxy.GraphAppendingTracer(graph), torch._guards.detect_fake_mode()
    symbols = {each.meta["val"].node.expr: torch.fx.proxy.MetaProxy(each, tracer, mode) for each in inputs}
    if not wanted.free_symbols <= symbols.keys():
        return size
    found = sympy_interp(PythonReferenceAnalysis, symbols, wanted)
    return getattr(found, "node", found)


def _pin_written_views(call: Node) -> None:
    """An op that writes to a view is given its base, and the view's strides and offset."""
    for base in filter(_may_be_dropped, call.kwargs["_all_bases"]):
        _pinned(base)
    with call.graph.inserting_before(call):
        for name in call.kwargs:
            if name.startswith("_") and name.endswith(("_stride", "_storage_offset")):
                call.update_kwarg(name, torch.fx.node.map_arg(call.kwargs[name], _from_sizes))


def follow_eager(graph: Graph) -> None:
    """For a graph whose values still have eager's layouts."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        if _has_gaps(*node.args, **node.kwargs):
            replace(node, _scattered)
    for node in graph.find_nodes(op="call_function", target=aten.as_strided_copy.default):
        replace(node, _copied)
    for node in list(graph.nodes):
        if node.target is aten.as_strided.default:
            with graph.inserting_before(node):
                if view := _restrided(node, *node.args, **node.kwargs):
                    node.replace_all_uses_with(view)
                    graph.erase_node(node)
        elif _reads_in_memory_order(node):
            _pinned(node.args[0])
        elif node.target is auto_functionalize.auto_functionalized_v2:
            _pin_written_views(node)


def own_elements_cloned() -> contextlib.AbstractContextManager[Any]:
    """torch copies what a Triton kernel writes to from the start of eager's memory, which may not be Inductor's."""
    usual = triton_kernel_wrap.clone_preserve_strides

    def repaired(x: torch.Tensor) -> torch.Tensor:
        return usual(x) if _is_expanded(x) else x.new_empty_strided(x.shape, x.stride()).copy_(x)

    return mock.patch.object(triton_kernel_wrap, "clone_preserve_strides", repaired)


def scatters_without_repeats() -> contextlib.AbstractContextManager[Any]:
    """Older releases give a scatter into an expanded tensor that tensor's strides, so its rows become one."""
    usual = FakeTensorMode.dispatch

    def repaired(mode: Any, op: Any, types: Any, args: Any = (), *rest: Any, **kwargs: Any) -> Any:
        if op in _SCATTERS and _is_expanded(args[0]):
            args = usual(mode, aten.clone.default, types, args[:1], {}), *args[1:]
        return usual(mode, op, types, args, *rest, **kwargs)

    return mock.patch.object(FakeTensorMode, "dispatch", repaired)


def slices_from_the_start() -> contextlib.AbstractContextManager[Any]:
    """To tell which slice of its base an op writes, torch takes that base for the start of its memory."""
    usual = auto_functionalize.try_use_slice

    def repaired(base: torch.Tensor, view: torch.Tensor) -> Any:
        return usual(base, view) if statically_known_true(base.storage_offset() == 0) else None

    return mock.patch.object(auto_functionalize, "try_use_slice", repaired)
