"""Ops that carry what cannot be traced through a graph: native kernels, and other languages' callables.

An op's arguments are packed by type, and `kinds` has a letter for each: (t)ensor, (w)ritten tensor, (i)nt, (f)loat,
(b)ool, (s)tring, (d)type, (n)one, or (l)ist, whose length is an int and whose items follow. The op copies a written
tensor and returns the copy after its results, so that the graph stays functional.
"""

import contextvars
import ctypes
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..codegen.dtypes import DTYPES
from ..devices import rocm
from ..errors import OverrideError
from ..overrides import languages
from ..wrappers import native
from ..wrappers.native import NativeSource
from . import host, workers
from .values import device_code, dtype_name, gpu_name, library, tensors_in

_SCHEMA = (
    "(str key, str label, int required, str kinds, Tensor[] tensors, SymInt[] ints, float[] floats, str[] strings,"
    " int[] results, SymInt[] shapes) -> Tensor[]"
)
_DTYPE_OF = {dtype.code: getattr(torch, name) for name, dtype in DTYPES.items()}
callables: dict[str, Callable[..., Any]] = {}  # by fingerprint


@dataclasses.dataclass(frozen=True)
class Site:
    """The call that an override is being traced for."""

    label: str
    function: Any
    results: Any  # fake tensors, without those that are the op's own arguments
    written: Sequence[torch.Tensor]
    required: int


site: contextvars.ContextVar[Site | None] = contextvars.ContextVar("site", default=None)


def _layouts(results: Sequence[int], shapes: Sequence[Any]) -> Iterator[tuple[Any, Any, torch.dtype, torch.device]]:
    rest = list(shapes)
    for dtype, device, rank in zip(results[::3], results[1::3], results[2::3], strict=True):
        yield (
            rest[:rank],
            rest[rank : 2 * rank],
            _DTYPE_OF[dtype],
            torch.device("cpu" if device < 0 else f"cuda:{device}"),
        )
        del rest[: 2 * rank]


def _fake(*packed: Any) -> list[torch.Tensor]:
    return [
        torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        for sizes, strides, dtype, device in _layouts(*packed[-2:])
    ]


def _call(op: Any, key: str, args: Sequence[Any], where: Site) -> Any:
    kinds: list[str] = []
    packed: dict[str, list[Any]] = {kind: [] for kind in "tifs"}
    written = []

    def pack(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            kind, store = "w" if any(value is each for each in where.written) else "t", "t"
            written.extend([value] * (kind == "w"))
        elif isinstance(value, list | tuple):
            kinds.append("l")
            packed["i"].append(len(value))
            for item in value:
                pack(item)
            return
        elif value is None:
            kinds.append("n")
            return
        elif isinstance(value, torch.dtype):
            kind, store, value = "d", "i", DTYPES[dtype_name(value)].code
        elif isinstance(value, bool | torch.SymBool):
            kind, store, value = "b", "i", int(bool(value))
        elif isinstance(value, int | torch.SymInt):
            kind = store = "i"
        elif isinstance(value, float | torch.SymFloat):
            kind, store, value = "f", "f", float(value)
        else:
            kind, store, value = "s", "s", str(value)
        kinds.append(kind)
        packed[store].append(value)

    for arg in args:
        pack(arg)
    likes = [*tensors_in(where.results), *written]
    results = [n for each in likes for n in (DTYPES[dtype_name(each.dtype)].code, device_code(each.device), each.dim())]
    shapes = [n for each in likes for n in (*each.shape, *each.stride())]
    values = iter(op(key, where.label, where.required, "".join(kinds), *packed.values(), results, shapes))
    returned = pytree.tree_map_only(torch.Tensor, lambda _: next(values), where.results)
    for target, value in zip(written, values, strict=True):
        target.copy_(value)
    return returned


def call_native(kernel: NativeSource, args: Sequence[Any], like: Any) -> Any:
    where = site.get()
    if like is None and where is None:
        raise OverrideError(f"outside an override, {kernel.function} needs like=, a tensor shaped as its result")
    where = where or Site(f"{kernel.function} ({kernel.file})", None, like, (), len(args))
    if getattr(where.function, "code", None) is not kernel or like is not None:
        where = dataclasses.replace(where, results=where.results if like is None else like, required=len(args))
    build_native(kernel)  # a source that does not build fails the compile, not the first call
    ops = torch.ops.inductor_ext
    return _call(ops.native.default if kernel.replay else ops.native_unrecorded.default, kernel.key, args, where)


def build_native(kernel: NativeSource, arch: str | None = None) -> os.PathLike[str]:
    """`arch` is such as "sm_90" or "gfx942". A CUDA source is translated for the latter."""
    if kernel.language == "cpp":
        return native.build_kernel(workers.cache(), kernel)
    arch = arch or gpu_name()
    for_amd = arch.startswith("gfx")
    vendor = languages.find_compiler(name := "hipcc" if for_amd else "nvcc")
    if vendor is None:
        raise OverrideError(f"{kernel.file} needs {name}, which is not installed")
    translation = rocm.TO_HIP if for_amd and kernel.language == "cuda" else None
    return native.build_kernel(workers.cache(), kernel, vendor, arch, translation)


@functools.cache
def _entry(key: str) -> int:
    kernel = native.sources[key]
    if kernel.language != "cpp":
        host.start_gpu()
    start()
    return host.address(ctypes.CDLL(os.fspath(build_native(kernel))).ix_kernel)


@functools.cache
def start() -> None:
    host.adapter().start_native(_entry)


def call_opaque(key: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    where = site.get()
    assert where is not None
    return _call(torch.ops.inductor_ext.opaque.default, key, [list(args), list(kwargs), list(kwargs.values())], where)


def _run_opaque(key: str, label: str, required: int, kinds: str, *packed: Any) -> list[torch.Tensor]:
    letters, (tensors, ints, floats, strings) = iter(kinds), map(iter, packed[:4])
    written = []

    def unpack() -> Any:
        kind = next(letters)
        if kind == "w":
            written.append(next(tensors).clone())
            return written[-1]
        if kind == "l":
            return [unpack() for _ in range(next(ints))]
        if kind in "bd":
            return bool(next(ints)) if kind == "b" else _DTYPE_OF[next(ints)]
        return None if kind == "n" else next({"t": tensors, "i": ints, "f": floats, "s": strings}[kind])

    args, names, values = unpack(), unpack(), unpack()
    returned = tensors_in(callables[key](*args, **dict(zip(names, values, strict=True))))
    operands = {each.untyped_storage().data_ptr() for each in packed[0]}
    results = [each for each in returned if not any(each is mutated for mutated in written)] + written
    wanted = [(dtype, tuple(sizes), device) for sizes, _, dtype, device in _layouts(*packed[4:])]
    if (found := [(each.dtype, tuple(each.shape), each.device) for each in results]) != wanted:
        raise OverrideError(f"{label} returns {found}, not {wanted}")
    return [each.clone() if each.untyped_storage().data_ptr() in operands else each for each in results]


def _verify(label: str, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Allows rounding in another order, in proportion to the size of the values."""
    if expected.is_floating_point() or expected.is_complex():
        relative = max(4 * torch.finfo(expected.dtype).eps, 1e-8 if expected.dtype.itemsize >= 8 else 1e-4)
        sizes = expected.abs().double().nan_to_num(0, 0, 0)
        tolerances = {"rtol": relative, "atol": relative * sizes.square().mean().sqrt().nan_to_num(0).item()}
    else:
        tolerances = {}
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    except AssertionError as error:
        raise OverrideError(f"{label} does not compute what the op that it replaces does. {error}") from None
    return actual.clone()


for _name in ("native", "native_unrecorded", "opaque"):
    library.define(_name + _SCHEMA)
    torch.library.register_fake(f"inductor_ext::{_name}", _fake, lib=library)
library.impl("opaque", _run_opaque, "CompositeExplicitAutograd")
library.define("verify(str label, Tensor actual, Tensor expected) -> Tensor")
library.impl("verify", _verify, "CompositeExplicitAutograd")
torch.library.register_fake("inductor_ext::verify", lambda label, actual, expected: actual.clone(), lib=library)
