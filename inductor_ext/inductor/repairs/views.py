"""Lowerings for the views that are taken by position in memory."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import clone, register_lowering
from torch._inductor.virtualized import V
from torch._prims_common import invert_perm
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ..values import is_view, library

aten = torch.ops.aten


def _view_op(schema: str, function: Callable[..., torch.Tensor]) -> Any:
    name = library.define(schema)
    library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"inductor_ext::{name}", function, lib=library)
    return getattr(torch.ops.inductor_ext, name).default


def _laid_out(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    dense = x.permute(order).contiguous()
    return (dense if statically_known_true(dense.storage_offset() == 0) else dense.clone()).permute(invert_perm(order))


# The tensor, dense from the start of its memory, with these dimensions from the outermost to the innermost.
LAID_OUT = _view_op("laid_out(Tensor(a) x, int[] order) -> Tensor(a)", _laid_out)
# As `as_strided`, but the offset counts from the tensor's first element.
RESTRIDED = _view_op(
    "restrided(Tensor(a) x, SymInt[] size, SymInt[] stride, SymInt offset) -> Tensor(a)",
    lambda x, size, stride, offset: x.as_strided(size, stride, x.storage_offset() + offset),
)


@register_lowering(LAID_OUT, type_promotion_kind=None)
def _lay_out(x: ir.TensorBox, order: Sequence[int]) -> Any:
    """A copy that eager makes may have been dropped, for a view that starts elsewhere in its memory."""
    x = x if _offset_of(V.graph.current_node) == getattr(x.maybe_get_layout(), "offset", 0) == 0 else clone(x)
    return ir.ExternKernel.require_exact_strides(x, ir.FlexibleLayout.fill_ordered(x.get_size(), order[::-1]))


def _offset_of(node: Node) -> sympy.Expr:
    return sympy.sympify(node.args[0].meta["val"].storage_offset())


def eagers_offset(x: ir.TensorBox) -> sympy.Expr:
    """Inductor has no lowering for this, and would ask a stand-in that starts at zero."""
    return _offset_of(V.graph.current_node)


def _storage(x: ir.TensorBox) -> Any:
    return x.data.unwrap_view() if isinstance(x.data, ir.BaseView) else x.data


@register_lowering(RESTRIDED, type_promotion_kind=None)
def _restride(x: ir.TensorBox, size: Sequence[Any], stride: Sequence[Any], offset: Any) -> ir.TensorBox:
    _storage(x).realize()
    storage, _ = ir.as_storage_and_layout(_storage(x))
    first = x.make_indexer()([sympy.S.Zero] * len(x.get_size()))
    sizes, strides = ([*map(sympy.expand, each)] for each in (size, stride))
    layout = ir.FixedLayout(x.get_device_or_error(), x.get_dtype(), sizes, strides, sympy.expand(first + offset))
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))


def from_the_operand(as_strided: Callable[..., Any]) -> Callable[..., Any]:
    """An offset counts from the start of eager's memory. Inductor's buffer may start at the operand instead."""

    def repaired(x: ir.TensorBox, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        node = V.graph.current_node
        is_given = isinstance(getattr(_storage(x), "data", None), ir.InputBuffer)
        if node.target is not aten.as_strided.default or (_offset_of(node) == 0 and not is_given):
            return as_strided(x, size, stride, storage_offset)
        return _restride(x, size, stride, 0 if storage_offset is None else storage_offset - _offset_of(node))

    return repaired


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
            stored, strides = ir.ExternKernel.realize_input(x), node.args[0].meta["val"].stride()
            if isinstance(stored.maybe_get_layout(), ir.FlexibleLayout) and not free_unbacked_symbols(strides):
                stored.freeze_layout_with_same_order([*map(sympy.sympify, strides)])
            if not _is_written(node) or stored.get_name() in x.get_read_names():  # a copy would take the write
                ir.as_storage_and_layout(stored)
                x = stored if isinstance(stored, ir.TensorBox) else ir.TensorBox(stored)
        return view(x, *args, **kwargs)

    return repaired


def frozen_when_reshaped() -> contextlib.AbstractContextManager[Any]:
    """Older releases work a view's strides out from a layout that they may still reorder or pad."""
    usual = ir.View.create

    def repaired(x: ir.IRNode, size: Sequence[Any]) -> ir.IRNode:
        if ir.is_storage_and_layout(x) and list(size) != list(x.get_size()):
            ir.as_storage_and_layout(x)
        return usual(x, size)

    return mock.patch.object(ir.View, "create", staticmethod(repaired))
