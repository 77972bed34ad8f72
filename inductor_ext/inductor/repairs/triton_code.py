"""Corrections to the Triton code that Inductor prints."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor.codegen.triton import TritonKernel, TritonKernelOverrides, TritonOverrides, TritonPrinter
from torch._inductor.virtualized import V, ops

_DIVISIONS = ("floordiv", "truncdiv", "mod")
_SIZE = re.compile(r"(k?s|ps|u)\d+")


def _signed_zero(constant: Callable[..., str]) -> Callable[..., str]:
    """Older releases of Triton drop the sign of a constant zero."""

    def repaired(value: Any, dtype: torch.dtype, shape: Any) -> str:
        if not (dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0):
            return constant(value, dtype, shape)
        zero = f"tl.full({shape}, {-(2**31)}, tl.int32).to(tl.float32, bitcast=True)"
        return f"{zero}.to(({constant(0, dtype, shape)}).dtype)"

    return repaired


def _sign_bit(x: str) -> str:
    """Older releases compare a float64 with zero."""
    return f"(libdevice.signbit({x}) != 0) if ({x}).dtype.is_fp32() or ({x}).dtype.is_fp64() else {x} < 0"


def _filled(masked: Callable[..., Any]) -> Callable[..., Any]:
    """Older releases leave the fill value to a load. There is no load if the kernel has just computed the value."""

    def repaired(mask: Any, body: Any, other: Any) -> Any:
        result, (made,) = masked(mask, body, other), body.graph.output_node().args
        if made.target == "load" and made.args[1] in V.kernel.cse.store_cache:
            return ops.where(mask, result, ops.constant(other, result.dtype)).value
        return result

    return repaired


def _only_real_elements_added(store: Callable[..., None]) -> Callable[..., None]:
    """Older releases mask no access to a fixed place, so a block's spare threads add to it too."""

    def repaired(kernel: Any, name: str, index: Any, value: Any, mode: str | None = None) -> None:
        usual = kernel.indexing

        def masked(*args: Any, **kwargs: Any) -> Any:
            access = usual(*args, **kwargs)
            if access.index.is_Integer:
                trees = (
                    each for each in kernel.range_trees if not (each.is_reduction or kernel._has_constant_mask(each))
                )
                access.mask_vars.update(f"{each.prefix}mask" for each in trees)
            return access

        with mock.patch.object(kernel, "indexing", masked) if mode == "atomic_add" else contextlib.nullcontext():
            store(kernel, name, index, value, mode)

    return repaired


def _after_the_stores(load: Callable[..., Any]) -> Callable[..., Any]:
    """What one loop of a reduction stores, another warp may load in the next. Older releases do not wait between."""

    def repaired(kernel: Any, name: str, index: Any) -> Any:
        if name in kernel.cse.invalidated_stores and any(each.is_loop for each in kernel.range_trees):
            kernel.body.writeline("tl.debug_barrier()")
        return load(kernel, name, index)

    return repaired


def _disguised(x: Any) -> str:
    """The same integers. Triton would divide a run of consecutive ones as if none were negative."""
    return f"tl.where(({x}) < 0, -tl.abs({x}), tl.abs({x}))"


def _value_divided(divide: Callable[..., Any]) -> Callable[..., Any]:
    def repaired(a: Any, b: Any) -> Any:
        dtype = getattr(a, "dtype", None)
        if dtype in (torch.int8, torch.int16, torch.int32, torch.int64) and a.bounds.lower < 0:
            a = V.kernel.cse.generate(V.kernel.compute, _disguised(a), dtype=dtype, shape=a.shape)
        return divide(a, b)

    return repaired


def _position_divided(printed: Callable[..., str]) -> Callable[..., str]:
    def repaired(printer: Any, quotient: sympy.Expr) -> str:
        a, b = quotient.args
        if not a.is_nonnegative and not all(_SIZE.fullmatch(each.name) for each in a.free_symbols):
            quotient = quotient.func(sympy.Symbol(_disguised(printer._print(a)), integer=True), b, evaluate=False)
        return printed(printer, quotient)

    return repaired


@contextlib.contextmanager
def applied() -> Iterator[None]:
    constant = _signed_zero(TritonOverrides._shaped_constant)
    values: Any = {x: staticmethod(_value_divided(getattr(TritonOverrides, x))) for x in _DIVISIONS}
    positions: Any = {x: _position_divided(getattr(TritonPrinter, x)) for x in ("_print_FloorDiv", "_print_PythonMod")}
    with (
        mock.patch.multiple(TritonOverrides, **values),
        mock.patch.multiple(TritonPrinter, **positions),
        mock.patch.object(TritonOverrides, "_shaped_constant", staticmethod(constant)),
        mock.patch.object(TritonOverrides, "signbit", staticmethod(_sign_bit)),
        # Some releases draw four numbers at once, which depend on how the kernel is tiled.
        mock.patch.object(TritonOverrides, "_can_use_4x_random", staticmethod(lambda: False), create=True),
        mock.patch.object(TritonKernelOverrides, "masked", staticmethod(_filled(TritonKernelOverrides.masked))),
        mock.patch.object(TritonKernel, "store", _only_real_elements_added(TritonKernel.store)),
        mock.patch.object(TritonKernel, "load", _after_the_stores(TritonKernel.load)),
    ):
        yield
