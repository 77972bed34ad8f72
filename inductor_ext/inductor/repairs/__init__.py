"""Corrections to Inductor's lowering, where it would give wrong numbers. They last for one compile."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import effects
from torch._inductor import compile_fx, config, ir, lowering
from torch._inductor.graph import GraphLowering
from torch.utils._pytree import tree_map_only

from .. import aliases
from . import arithmetic, bounds, copies, in_place, indexing, reductions, stock_patterns, strides, triton_code, views

aten = torch.ops.aten

_BY_VALUE = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.fmod)
_POSITIONS = (aten.argmax.default, aten.argmin.default)
_EXTREMES = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.max.dim, aten.min.dim)
_POOLS = (
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
    torch.ops.prims._low_memory_max_pool_with_offsets.default,
)
_REORDERINGS = ("reorder_for_locality", "reorder_for_peak_memory")


def _on_dense_operands(product: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor hands a quantised product's kernel operands in any layout, and scales that it has not computed yet."""

    def dense(operand: ir.IRNode) -> ir.IRNode:
        return ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(operand))

    return lambda *args, **kwargs: product(*tree_map_only(ir.IRNode, dense, args), **kwargs)


# Each repair wraps the lowerings of its ops, after those above it.
_WRAPPED: dict[Callable[..., Any], Sequence[Any]] = {
    _on_dense_operands: (aten._weight_int8pack_mm.default, aten._weight_int4pack_mm_for_cpu.default),
    views.from_the_operand: (aten.as_strided.default,),
    views.settled_first: (aten.slice.Tensor, aten.select.int),
    arithmetic.compared: (aten.eq.Tensor, aten.ne.Tensor),
    arithmetic.with_a_rounded_scalar: [each for op in _BY_VALUE for each in (op.Tensor, op.Scalar)],
    arithmetic.divided: (aten.div.Tensor_mode, aten.div.Scalar_mode),
    arithmetic.exact_remainder: (aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor),
    arithmetic.stored_if_it_may_trap: (
        aten.div.Tensor_mode,
        aten.remainder.Tensor,
        aten.remainder.Scalar_Tensor,
        aten.fmod.Tensor,
    ),
    arithmetic.typed_as_in_eager: (aten.any.default, aten.any.dim, aten.any.dims, aten.bmm.default),
    arithmetic.by_logarithm_if_large: (aten.asinh.default, aten.acosh.default),
    arithmetic.rounding_if_meant: (torch.ops.prims.convert_element_type.default,),
    arithmetic.unless_unsigned: (aten.abs.default,),
    reductions.flattened: _POSITIONS,
    reductions.widened_if_bytes: (*_POSITIONS, *_EXTREMES, *_POOLS),
    reductions.widened_if_into_bytes: (aten.sum.default, aten.sum.dim_IntList, aten.prod.default, aten.prod.dim_int),
    in_place.indices_first: (aten.index_put_.default,),
}


def _wrapped() -> dict[Any, Callable[..., Any]]:
    made = {op: _guarded(op) for op in _MISLOWERED}
    for repair, ops in _WRAPPED.items():
        made |= {op: repair(made.get(op, lowering.lowerings[op])) for op in ops}
    return made | in_place.foreach_lowerings() | {aten.sym_storage_offset.default: views.eagers_offset}


@contextlib.contextmanager
def lowered_by(replacements: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, this keeps the lowerings that are registered meanwhile."""
    usual = {op: lowering.lowerings[op] for op in replacements if op in lowering.lowerings}
    lowering.lowerings.update(replacements)
    try:
        yield
    finally:
        for op in replacements:
            del lowering.lowerings[op]
        lowering.lowerings.update(usual)


def _is_irregular(pool: Mapping[str, Any]) -> bool:
    """Inductor divides a window that reaches past the padding by its full size. It also wants each size spelled out."""
    overhangs = pool["ceil_mode"] and pool.get("count_include_pad") and pool.get("divisor_override") is None
    return overhangs or any(len(pool.get(name, ())) == 1 for name in ("kernel_size", "stride", "padding", "dilation"))


# The calls that go to eager's kernel instead.
_MISLOWERED: dict[Any, Callable[[Mapping[str, Any]], bool]] = {
    aten.avg_pool2d_backward.default: _is_irregular,
    aten.avg_pool3d_backward.default: _is_irregular,
    aten.max_pool2d_with_indices_backward.default: lambda pool: _is_irregular(pool) or len(pool["self"].shape) == 3,
    aten.fractional_max_pool3d.default: lambda _: True,  # Inductor takes the random samples in the wrong order
}


def _guarded(op: Any) -> Callable[..., Any]:
    usual, eager = lowering.lowerings[op], lowering.fallback_handler(op, add_to_fallback_set=False)

    def repaired(*args: Any, **kwargs: Any) -> Any:
        named = {formal.name: value for formal, value in zip(op._schema.arguments, args, strict=False)} | kwargs
        return (eager if _MISLOWERED[op](named) else usual)(*args, **kwargs)

    return repaired


def _only_this_thread_traces() -> contextlib.AbstractContextManager[Any]:
    """Older releases refuse every thread's compiled calls while one thread traces. Patches may be per thread."""
    return mock.patch.object(torch._dynamo.config._config["force_compile_during_fx_trace"], "default", True)


def _with_inputs(symbols: Callable[..., Any]) -> Callable[..., Any]:
    """A template that reads at a data-dependent offset must run after that offset is known."""

    def repaired(template: Any, unbacked_only: bool = False) -> Any:
        views = (each for each in template.inputs if isinstance(each, ir.ReinterpretView))
        return symbols(template, unbacked_only).union(*(each.get_free_symbol_uses(unbacked_only) for each in views))

    return repaired


@contextlib.contextmanager
def applied() -> Iterator[None]:
    template = ir.TritonTemplateBuffer
    with (
        mock.patch.object(template, "get_free_symbol_uses", _with_inputs(template.get_free_symbol_uses)),
        triton_code.applied(),
        views.frozen_when_reshaped(),
        lowered_by(_wrapped()),
        strides.own_elements_cloned(),
        strides.scatters_without_repeats(),
        mock.patch.object(GraphLowering, "call_function", arithmetic.saved_as_used(GraphLowering.call_function)),
        _only_this_thread_traces(),
        copies.kept(),
        in_place.ordered(),
        reductions.corrected(),
        stock_patterns.narrowed(),
        indexing.exact(),
        bounds.sound(),
        # A descriptor that is used again would hide what was written to its tensor meanwhile.
        mock.patch.object(ir.TMADescriptor, "create", ir.TMADescriptor._create_impl),
        # Older releases would move one of eager's draws past another.
        config.patch(dict.fromkeys(_REORDERINGS if config.fallback_random else (), False)),
    ):
        yield


@contextlib.contextmanager
def while_tracing() -> Iterator[None]:
    check = aten._linalg_check_errors.default  # older releases take it for dead code
    with contextlib.ExitStack() as stack:
        stack.enter_context(_only_this_thread_traces())
        stack.enter_context(aliases.corrected())
        stack.enter_context(strides.slices_from_the_start())
        stack.enter_context(strides.scatters_without_repeats())
        stack.enter_context(copies.kept())
        stack.enter_context(mock.patch.object(compile_fx, "select_decomp_table", arithmetic.decompositions))
        stack.enter_context(copies.saved_as_they_were())
        stack.enter_context(stock_patterns.narrowed())
        stack.enter_context(stock_patterns.constants_folded_exactly())
        if effects._get_effect(check) is None:
            stack.callback(effects._register_effectful_op(check, effects._EffectType.ORDERED).destroy)
        yield
