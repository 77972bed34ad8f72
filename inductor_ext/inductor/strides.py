"""Ops whose result depends on where their operand's elements lie. Inductor lays tensors out in its own way."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.lowering import clone, register_lowering
from torch._inductor.virtualized import V
from torch._prims_common import compute_required_storage_length, invert_perm
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from .aliases import is_dense
from .retracing import replace
from .values import is_view, library

aten = torch.ops.aten

_RETYPING = (aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default)


def _view_op(schema: str, function: Callable[..., torch.Tensor]) -> Any:
    name = library.define(schema)
    library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"inductor_ext::{name}", function, lib=library)
    return getattr(torch.ops.inductor_ext, name).default


# The tensor, dense in memory with these dimensions from the outermost to the innermost.
LAID_OUT = _view_op(
    "laid_out(Tensor(a) x, int[] order) -> Tensor(a)",
    lambda x, order: x.permute(order).contiguous().permute(invert_perm(order)),
)
# As `as_strided`, but the offset counts from the tensor's first element.
RESTRIDED = _view_op(
    "restrided(Tensor(a) x, SymInt[] size, SymInt[] stride, SymInt offset) -> Tensor(a)",
    lambda x, size, stride, offset: x.as_strided(size, stride, x.storage_offset() + offset),
)


@register_lowering(LAID_OUT, type_promotion_kind=None)
def _lay_out(x: ir.TensorBox, order: Sequence[int]) -> Any:
    """A copy that eager makes may have been dropped, for a view that starts elsewhere in its memory."""
    starts = V.graph.current_node.args[0].meta["val"].storage_offset(), getattr(x.maybe_get_layout(), "offset", 0)
    x = x if all(str(each) == "0" for each in starts) else clone(x)
    return ir.ExternKernel.require_exact_strides(x, ir.FlexibleLayout.fill_ordered(x.get_size(), order[::-1]))


@register_lowering(RESTRIDED, type_promotion_kind=None)
def _restride(x: ir.TensorBox, size: Sequence[Any], stride: Sequence[Any], offset: Any) -> ir.TensorBox:
    storage = x.data.unwrap_view() if isinstance(x.data, ir.BaseView) else x.data
    storage.realize()
    storage, _ = ir.as_storage_and_layout(storage)
    first = x.make_indexer()([sympy.S.Zero] * len(x.get_size()))
    sizes, strides = ([*map(sympy.expand, each)] for each in (size, stride))
    layout = ir.FixedLayout(x.get_device_or_error(), x.get_dtype(), sizes, strides, sympy.expand(first + offset))
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))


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
    if free_unbacked_symbols(value.stride()) or not is_dense(value):
        return None
    order = ir.get_fill_order(value.stride(), value.fake_mode.shape_env)[::-1]
    with node.graph.inserting_after(node):
        pinned = _call(node, LAID_OUT, node, list(order))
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
    start = int(x.storage_offset())
    own, written = (x.shape, x.stride(), start), (size, stride, start if storage_offset is None else storage_offset)
    memory = x.new_empty(torch.sym_max(*(compute_required_storage_length(*each) for each in (own, written))))
    return memory.as_strided_scatter(x, *own).as_strided_scatter(source, *written).as_strided(*own)


def _has_gaps(x: Node, source: Node, size: Any, stride: Any, storage_offset: Any = None) -> bool:
    """Whether Inductor's copy of `x` would put its elements elsewhere than a scatter expects them."""
    value = x.meta["val"]
    if any(statically_known_true(each == 0) for each in value.stride()):  # eager makes a dense copy of this too
        return False
    is_relative = x.op == "placeholder" and storage_offset is None
    return not (is_dense(value) and (is_relative or statically_known_true(value.storage_offset() == 0)))


def _copied(*args: Any, **kwargs: Any) -> Any:
    return aten.as_strided(*args, **kwargs).clone(memory_format=torch.contiguous_format)


def _reads_in_memory_order(node: Node) -> bool:
    if node.target is aten.view.dtype:
        return node.args[1].itemsize != node.args[0].meta["val"].itemsize
    if config.fallback_random and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return all(isinstance(getattr(each, "meta", {}).get("val"), torch.Tensor) for each in (node, node.args[0]))
    return node.target is aten.as_strided_scatter.default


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


def _is_written(node: Node) -> bool:
    return any(
        _is_written(user) if is_view(user) else user.target is aten.copy_.default and user.args[0] is node
        for user in node.users
    )


def settled_first(view: Callable[..., Any]) -> Callable[..., Any]:
    """For an index that depends on data, Inductor reads the strides of a layout that it has yet to choose."""

    def repaired(x: ir.TensorBox, *args: Any, **kwargs: Any) -> Any:
        node = V.graph.current_node
        is_picked = node.target is aten.select.int and free_unbacked_symbols([*args, *kwargs.values()])
        if is_picked or node.meta.get("unbacked_bindings"):
            stored = ir.ExternKernel.realize_input(x)
            if not _is_written(node) or stored.get_name() in x.get_read_names():  # a copy would take the write
                ir.as_storage_and_layout(stored)
                x = stored if isinstance(stored, ir.TensorBox) else ir.TensorBox(stored)
        return view(x, *args, **kwargs)

    return repaired
