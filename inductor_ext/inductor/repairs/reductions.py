"""Corrections to Inductor's reductions, whose loops it reorders and tiles after it has counted on their order."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.cpp import CppKernelProxy, CppTile2DKernel, TilingSelect
from torch._inductor.dependencies import extract_read_writes
from torch.utils._pytree import tree_map_only

_BYTES = (torch.uint8, torch.int8)


def widened_if_bytes(extreme: Callable[..., Any]) -> Callable[..., Any]:
    """The CPU's vector code fills part of a register with bytes, and takes the zeros in the rest for elements."""

    def repaired(x: ir.TensorBox, *args: Any, **kwargs: Any) -> Any:
        if (dtype := x.get_dtype()) not in _BYTES or x.get_device().type != "cpu":
            return extreme(x, *args, **kwargs)
        found = extreme(lowering.to_dtype(x, torch.int32), *args, **kwargs)
        return tree_map_only(
            ir.TensorBox,
            lambda each: lowering.to_dtype(each, dtype) if each.get_dtype() is torch.int32 else each,
            found,
        )

    return repaired


def widened_if_into_bytes(total: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a sum or a product."""

    def repaired(x: ir.TensorBox, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        if dtype not in (*_BYTES, torch.bool) or x.get_device().type != "cpu":
            return total(x, *args, dtype=dtype, **kwargs)
        return lowering.to_dtype(total(lowering.to_dtype(x, dtype), *args, dtype=torch.int64, **kwargs), dtype)

    return repaired


def flattened(position: Callable[..., Any]) -> Callable[..., Any]:
    """Older releases count the position of a maximum in the order of their loops, and cannot compare truths."""

    def repaired(x: ir.TensorBox, axis: int | None = None, keepdims: bool = False) -> Any:
        x = lowering.to_dtype(x, torch.int32) if x.get_dtype() is torch.bool else x
        if axis is not None or sum(each != 1 for each in x.get_size()) < 2:
            return position(x, axis, keepdims)
        found = position(lowering.view(lowering.clone(x), [x.get_numel()]), 0)
        return lowering.view(found, [1] * len(x.get_size())) if keepdims else found

    return repaired


def _within_the_tile(combine: Callable[..., str]) -> Callable[..., str]:
    """Older releases give each element of a tile the position of its first."""

    def repaired(kernel: Any, *args: Any, **kwargs: Any) -> str:
        if isinstance(index := kwargs.get("index"), sympy.Expr) and not hasattr(kernel, "_adjust_argreduce_index"):
            kwargs["index"] = kernel.transform_indexing(index)
        return combine(kernel, *args, **kwargs)

    return repaired


def _with_a_tail(aggregate: Callable[..., None]) -> Callable[..., None]:
    """Unless the tiled loop is just outside the reduction, its last results are stored as a whole vector."""

    def repaired(proxy: Any, has_tail: bool, tiled: Any) -> None:
        is_outside = tiled is not None and not tiled.is_reduction and proxy.loop_nest.loops[-1].is_reduction
        aggregate(proxy, has_tail or is_outside, tiled)

    return repaired


def _untiled_if_scattering(select: Callable[..., list[int]]) -> Callable[..., list[int]]:
    """Older releases add to the wrong places from a square tile, and cannot add a vector to one place."""

    def repaired(selector: Any, bodies: Any, sizes: Any, factor: int) -> list[int]:
        chosen = select(selector, bodies, sizes, factor)
        writes = (x for body, size in zip(bodies, sizes, strict=True) for x in extract_read_writes(body, *size).writes)
        if not (places := [each.index for each in writes if each.mode == "atomic_add"]):
            return chosen
        return [x for x in chosen[-1:] if all(f"d{x}" in map(str, each.free_symbols) for each in places)]

    return repaired


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    tile, proxy = CppTile2DKernel, CppKernelProxy
    select = _untiled_if_scattering(TilingSelect._select_tiling_indices)
    with (
        mock.patch.object(TilingSelect, "_select_tiling_indices", select),
        mock.patch.object(lowering, "reduce_argmax", flattened(lowering.reduce_argmax)),
        mock.patch.object(lowering, "reduce_argmin", flattened(lowering.reduce_argmin)),
        mock.patch.object(tile, "reduction_combine_vec", _within_the_tile(tile.reduction_combine_vec)),
        mock.patch.object(proxy, "aggregate_reduction_buffers", _with_a_tail(proxy.aggregate_reduction_buffers)),
    ):
        yield
