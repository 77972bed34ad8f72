"""Inductor's C++ kernels. Unlike the wrapper they need torch's vector headers, so they are built together."""

import concurrent.futures
import functools
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch._inductor import config, cpp_builder, cpu_vec_isa

from ..codegen import program as p
from ..errors import FallbackError, FallbackReason
from ..wrappers import build
from ..wrappers.cache import Cache, digest
from . import keys, workers

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_HEADER = f"{_PREFIX}\n#include <mutex>\ninline std::mutex dividing;\n"
_SCALARS = {"int64_t": "i64", "long": "i64", "int32_t": "i32", "float": "fp32", "double": "fp64"}
_KERNELS_PER_UNIT = 3  # fewer do not repay loading the headers again


def _thread_safe(source: str) -> str:
    """Newer releases report a division by zero through one global pointer, which each kernel aims at its own stack."""
    divides = re.search(r"\b(mod|\w+_integral)\(", source)
    lock = r"std::lock_guard<std::mutex> turn(dividing); \g<0>"
    flag = "inductor_cpu_integer_div_error_flag = "
    return re.sub(f"{flag}&", lock, source) if divides else re.sub(f"{flag}.*;", "", source)


def describe(name: str, argument_types: Sequence[str], source: str) -> p.CpuKernel:
    kinds = ["ptr" if each.endswith("*") else _SCALARS.get(each.removeprefix("const ")) for each in argument_types]
    if None in kinds:
        raise FallbackError(FallbackReason.KERNEL, f"{name} takes arguments of types {argument_types}")
    params = tuple(p.Param(f"arg{n}", str(kind)) for n, kind in enumerate(kinds))
    source = _thread_safe(source)
    entry = f"kernel_{digest(source)}"  # a template's helpers start with the kernel's name too
    return p.CpuKernel(name, params, entry, re.sub(r"\bkernel(?=[_(])", entry, source.replace(_PREFIX, "")).strip())


class _Flags(NamedTuple):
    compiling: tuple[str, ...]
    linking: tuple[str, ...]
    key: str


@functools.cache
def _flags(isa: cpu_vec_isa.VecISA, portable: bool, compiler: str, settings: str) -> _Flags:
    """Inductor's own. `portable` code needs only the instructions of `isa`."""
    given = cpp_builder.CppTorchOptions(vec_isa=isa, include_pytorch=False, shared=True, warning_all=False)
    words = [f"-D{each.strip()}" for each in given.get_definitions()] + [f"-{each}" for each in given.get_cflags()]
    words = shlex.split(" ".join([*words, *given.get_passthrough_args()]))
    words = [each for each in words if each not in ("-shared", "-g1") and not (portable and "=native" in each)]
    words += ["-fPIC", "-fvisibility=hidden", "-pipe", "-w"]
    openmp = [f"-l{each}" for each in given.get_libraries() if "omp" in each]
    versions = _HEADER, compiler, torch.__version__, torch.version.git_version
    key = digest(*words, *versions, "" if portable else keys.processor())
    return _Flags((*words, *(f"-I{each}" for each in given.get_include_dirs())), tuple(openmp), key)


def _header(cache: Cache, flags: _Flags) -> Path:
    """The prefix, with its precompiled form beside it."""
    name = f"prefix-{flags.key}.h"
    header = cache.text(name, _HEADER)
    arguments: list[str | Path] = [*flags.compiling, "-x", "c++-header", header]
    precompiled = cache.file(f"{name}.gch", lambda output: build.run_compiler([*arguments, "-o", output]), slow=True)
    return Cache(precompiled.parent).text(name, _HEADER)


_headers: dict[tuple[Path, _Flags], concurrent.futures.Future[Path]] = {}
os.register_at_fork(after_in_child=_headers.clear)


class Objects:
    """The kernels of one Program. Each starts to build as soon as its graph is scheduled."""

    def __init__(self, portable: bool = False) -> None:
        self.portable = portable
        self.started: set[str] = set()
        self.building: list[concurrent.futures.Future[Path]] = []

    @functools.cached_property
    def flags(self) -> _Flags:
        settings = repr([value for name, value in keys.settings_of(config).items() if name.startswith("cpp.")])
        return _flags(cpu_vec_isa.pick_vec_isa(), self.portable, shlex.join(build.compiler()), settings)

    def header(self) -> concurrent.futures.Future[Path]:
        cache = workers.cache()
        return workers.once(_headers, (cache.root, self.flags), _header, cache, self.flags)

    def start(self, kernels: Iterable[object]) -> None:
        """A kernel that brings headers or helpers of its own, as templates do, gets a unit to itself."""
        new = {each.entry: each.source for each in kernels if isinstance(each, p.CpuKernel)}
        sources = [source for entry, source in new.items() if entry not in self.started]
        self.started.update(new)
        plain = [source for source in sources if source.startswith('extern "C"')]
        count = min(len(os.sched_getaffinity(0)), -(-len(plain) // _KERNELS_PER_UNIT))
        units = ["\n".join(plain[first::count]) for first in range(count)]
        for unit in units + [source for source in sources if source not in plain]:
            # The pool takes its work in order, so the header is under way before a unit waits for it.
            self.building.append(workers.pool().submit(self._build, workers.cache(), unit, self.header()))

    def _build(self, cache: Cache, unit: str, header: concurrent.futures.Future[Path]) -> Path:
        def make(output: Path) -> None:
            output.with_name("kernels.cpp").write_text(unit)
            build.run_compiler(
                [*self.flags.compiling, "-include", header.result(), "-c", "kernels.cpp", "-o", output],
                folder=output.parent,
            )

        return cache.file(f"kernels-{digest(self.flags.key, unit)}.o", make)

    def linked(self) -> list[str | Path]:
        """Waits for the builds, and gives the linker's arguments."""
        if not self.building:
            return []
        libraries = [*build.needing(workers.cache(), "libtorch_cpu.so"), *self.flags.linking]
        return [*(each.result() for each in self.building), *libraries]
