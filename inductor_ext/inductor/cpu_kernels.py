"""Inductor's C++ kernels. Unlike the wrapper they need torch's vector headers, so they are built together."""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor.codecache import CppCodeCache

from ..codegen import program as p
from ..errors import FallbackError, FallbackReason
from . import workers

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_SCALARS = {"int64_t": "i64", "long": "i64", "int32_t": "i32", "float": "fp32", "double": "fp64"}
_KERNELS_PER_UNIT = 8  # fewer do not repay parsing the headers again


def describe(name: str, argument_types: Sequence[str], source: str) -> p.CpuKernel:
    kinds = ["ptr" if each.endswith("*") else _SCALARS.get(each.removeprefix("const ")) for each in argument_types]
    if None in kinds:
        raise FallbackError(FallbackReason.KERNEL, f"{name} takes arguments of types {argument_types}")
    return p.CpuKernel(name, tuple(p.Param(f"arg{n}", str(kind)) for n, kind in enumerate(kinds)), source)


class _Libraries(CppCodeCache):
    cache: dict[str, Any] = {}  # noqa: RUF012
    cpp_compile_command_flags = {"include_pytorch": False, "shared": True}  # noqa: RUF012


def _units(sources: Sequence[str]) -> list[list[int]]:
    """A kernel that brings headers or helpers of its own, as templates do, gets a unit to itself."""
    plain = [
        n for n, source in enumerate(sources) if source.strip().removeprefix(_PREFIX).strip().startswith('extern "C"')
    ]
    count = min(len(os.sched_getaffinity(0)), -(-len(plain) // _KERNELS_PER_UNIT))
    return [plain[first::count] for first in range(count)] + [[n] for n in range(len(sources)) if n not in plain]


def start_building(sources: Sequence[str]) -> Callable[[], tuple[int, ...]]:
    """Returns a function that waits for the builds, and gives each kernel's address."""
    pending = []
    for unit in _units(sources):
        if len(unit) == 1:
            text, names = sources[unit[0]], ["kernel"]
        else:
            names = [f"kernel{n}" for n in range(len(unit))]
            parts = (f"#define kernel {name}\n{sources[n]}\n#undef kernel" for name, n in zip(names, unit, strict=True))
            text = "\n".join([_PREFIX, *parts])
        pending.append((unit, names, _Libraries.load_async(text, submit_fn=workers.pool().submit)))

    def addresses() -> tuple[int, ...]:
        found = {n: wait()[name] for unit, names, wait in pending for n, name in zip(unit, names, strict=True)}
        return tuple(ctypes.cast(found[n], ctypes.c_void_p).value or 0 for n in range(len(sources)))

    return addresses
