"""Compiles Inductor's and users' Triton kernels to one binary each, and spells out their launches."""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._inductor.runtime import compile_tasks
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import GridExpr
from torch._inductor.virtualized import V
from triton import Config
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ..codegen import expr
from ..codegen import program as p
from ..codegen.abreast import BESIDE
from ..codegen.regions import COPY_BLOCK
from ..errors import FallbackError, FallbackReason
from ..kernels.columns import sum_columns
from ..kernels.copy import copy_bytes
from ..wrappers.cache import digest
from . import binaries, keys, sizes, sources, tuning, workers
from .builtin import templates
from .scope import Builder

_POINTEES = {
    **{f"{short}{bits}": f"{long}{bits}" for short, long in (("i", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
}
_TENSOR_MAP_TYPES = {8: 10, 9: 8, 10: 9}  # where the driver's numbering differs from the device's
_COLUMNS = 8  # that a program sums
_SCRATCH = ("global_scratch", "profile_scratch")


def _target(properties: Any) -> Any:
    return GPUTarget(properties.type, properties.cc, properties.warp_size)


def _record(name: str, device: int, compiled: binaries.Binary, params: list[p.Param], dependent: bool) -> p.GpuKernel:
    metadata = compiled.metadata
    return p.GpuKernel(
        name,
        (*params, *(p.Param(each, "ptr") for each in _SCRATCH)),
        device,
        entry=metadata.name,
        binary=compiled.image,
        threads=metadata.num_warps * metadata.target.warp_size,
        shared_bytes=metadata.shared,
        cluster=metadata.num_ctas,
        cooperative=metadata.launch_cooperative_grid,
        dependent_launch=dependent,
    )


def _start_own(function: Any, types: Mapping[str, str], block: int, device: int) -> Callable[[], p.GpuKernel]:
    """Starts compiling a kernel that stands outside Inductor's schedule."""
    hopper = templates.machine(torch.device("cuda", device)).hopper
    constants = {"BLOCK": block, "HOPPER": hopper}
    source = ASTSource(function, {**types, **dict.fromkeys(constants, "constexpr")}, constants)
    name = f"{function.__name__}_{types['target'][1:]}_{device}"
    target = _target(DeviceProperties.create(torch.device("cuda", device)))
    compiling = workers.pool().submit(binaries.build, workers.cache(), name, source, target, {"num_warps": 8})
    params = [p.Param(each, "ptr" if kind.startswith("*") else kind) for each, kind in types.items()]
    return lambda: _record(name, device, compiling.result(), params, hopper)


def start_copy_kernel(device: int) -> Callable[[], p.GpuKernel]:
    return _start_own(copy_bytes, {"target": "*u8", "source": "*u8", "count": "i64"}, COPY_BLOCK, device)


def column_sums(target: p.View, source: p.View, builder: Builder) -> p.Launch:
    kind = next(short for short, name in _POINTEES.items() if name == target.dtype)
    types = {"target": f"*{kind}", "source": "*fp32", "rows": "i64", "columns": "i64"}
    kernel = _start_own(sum_columns, types, _COLUMNS, builder.storages[source.storage].device)()
    builder.kernels[kernel.name] = kernel
    programs = expr.apply("floordiv", source.sizes[1] + _COLUMNS - 1, _COLUMNS)
    return p.Launch(kernel.name, (target, source, *source.sizes, None, None), (programs, 1, 1))


class TritonKernel:
    """Starts compiling when it is defined, and settles on one configuration by rule or by timing."""

    def __init__(self, name: str, function_name: str, source: str, edits: sources.Edits) -> None:
        self.name = name
        compile_tasks._set_triton_ptxas_path()
        getattr(compile_tasks, "_set_triton_libdevice_path", lambda: None)()
        is_hopper = templates.machine(V.graph.get_current_device_or_throw()).hopper
        edits = edits._replace(dependent_launch=edits.dependent_launch and is_hopper)
        self.source = sources.edited(source, function_name, edits)
        self.key = digest(self.source.text)
        path = workers.cache().text(f"kernel_{self.key}.py", self.source.text)
        module = compile_tasks._reload_python_module(self.key, str(path), set_sys_modules=False)
        self.tuner = tuner = getattr(module, function_name)
        tuner.triton_meta["signature"].update(self.source.added)
        self.ladder = [templates.Rung(*each) for each in getattr(module, "LADDER", ())]
        if self.ladder:
            tuner.configs = [Config({sources.RUNG: n}, x.warps, x.stages) for n, x in enumerate(self.ladder)]
        self.device = tuner.device_props.index
        self.descends = (
            tuning.can_time(tuner) and tuner.inductor_meta.get("coordinate_descent_tuning") and tuner.size_hints
        )
        contenders = tuning.contenders(tuner) if tuning.can_time(tuner) and not (self.descends or self.ladder) else []
        self.configs = contenders if len(contenders) > 1 else tuning.ranked(tuner)
        self.choice = f"choice-{digest(self.key, keys.machine({'cuda'}))}" if len(contenders) > 1 else None
        self.compiling: dict[int, concurrent.futures.Future[binaries.Binary]] = {}
        self.chosen: int | None = None
        if self.choice and (known := workers.cache().read(self.choice)):
            self.chosen = int(known)
        needs_all = self.ladder or (self.choice and self.chosen is None)
        for index in range(len(self.configs)) if needs_all else [self.chosen or 0]:
            self._start(index)

    def _start(self, index: int) -> concurrent.futures.Future[binaries.Binary]:
        if index not in self.compiling:
            meta = self.tuner._create_compile_meta(self.configs[index])
            source = ASTSource(self.tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
            options = self.tuner._create_compile_options(self.configs[index], meta)
            given = workers.cache(), self.key, source, _target(self.tuner.device_props), options
            self.compiling[index] = workers.pool().submit(binaries.build, *given)
        return self.compiling[index]

    @functools.cached_property
    def _launcher_names(self) -> list[str]:
        names = [param.name for param in self.tuner.fn.params if not param.is_constexpr]
        return names + list(self.tuner.inductor_meta.get("extra_launcher_args", ()))

    @property
    def argument_names(self) -> list[str]:
        """What Inductor passes to a launch, in order."""
        return [name for name in self._launcher_names if name not in self.source.added]

    def _usable(self) -> Iterator[int]:
        limit = getattr(torch.cuda.get_device_properties(self.device), "shared_memory_per_block_optin", math.inf)
        return (index for index in range(len(self.configs)) if self._start(index).result().metadata.shared <= limit)

    def choose(self, index: int) -> None:
        self.chosen = index
        workers.cache().write(str(self.choice), str(index).encode())

    def _grid(self, index: int, args: Mapping[str, Any]) -> tuple[expr.Expr, ...]:
        """Inductor states a grid as arithmetic on the arguments' names, which is run here on symbols."""
        rung = {"fixed_grid": self.ladder[index].grid} if self.ladder else {}
        grid = GridExpr.from_meta(self.tuner.inductor_meta | rung, self.configs[index])
        names: dict[str, Any] = {"max": sympy.Max, "min": sympy.Min}
        for name, value in args.items():
            if sizes.is_number(value):
                names[name] = sympy.Symbol(name, integer=True) if isinstance(value, sympy.Basic) else value
        try:
            for line in grid.prefix:
                exec(line, names)
                if "y_grid_div_" in names:  # a divisor, and zero when there is nothing to do
                    names["y_grid_div_"] = sympy.Max(1, names["y_grid_div_"])
            axes = [eval(str(axis), names) for axis in (grid.x_grid, grid.y_grid, grid.z_grid)]
        except (NameError, TypeError) as error:
            raise FallbackError(FallbackReason.KERNEL, f"the grid of {self.name} is not plain arithmetic") from error
        return tuple(sizes.convert(axis, lambda symbol: args[symbol.name]) for axis in axes)

    def _parameters(self, compiled: binaries.Binary, args: Mapping[str, Any]) -> list[tuple[p.Param, Any]]:
        """What the binary takes: constants are gone, and a tensor descriptor has become several parameters."""
        descriptors = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        pairs: list[tuple[p.Param, Any]] = []
        for position, name in enumerate(self.tuner.fn.arg_names):
            kind = compiled.source.signature.get(name, "constexpr")
            if kind == "constexpr" or (position,) in compiled.source.constants:
                continue
            value = args[name]
            if kind.startswith("*"):
                pairs.append((p.Param(name, "ptr", _POINTEES.get(kind[1:]), self.source.only_reads(name)), value))
            elif kind in p.SCALAR_TYPES:
                pairs.append((p.Param(name, kind), value))
            elif kind.startswith("tensordesc") and (found := next(descriptors, None)) and not found["fp4_padded"]:
                element = _TENSOR_MAP_TYPES.get(found["elem_type"], found["elem_type"])
                view = value.view
                pairs.append(
                    (
                        p.Param(name, "tensormap"),
                        p.TensorMap(view, tuple(found["block_size"]), element, found["swizzle"]),
                    )
                )
                pairs += [(p.Param(f"{name}_size", "i32"), size) for size in view.sizes]
                pairs += [(p.Param(f"{name}_stride", "i64"), stride) for stride in view.strides]
            else:
                raise FallbackError(FallbackReason.KERNEL, f"{self.name} takes an argument of type {kind}")
        return pairs

    def _launch(self, index: int, name: str, args: Mapping[str, Any], builder: Builder) -> tuple[p.GpuKernel, p.Launch]:
        compiled = self._start(index).result()
        if torch.version.hip and compiled.metadata.launch_cooperative_grid:
            raise FallbackError(FallbackReason.KERNEL, f"{self.name} needs a cooperative launch")
        pairs, grid = self._parameters(compiled, args), self._grid(index, args)
        kernel = builder.kernels.get(name) or _record(
            name, self.device, compiled, [param for param, _ in pairs], self.source.waits
        )
        scratch: list[p.View | None] = []
        for kind in _SCRATCH:
            nbytes = getattr(compiled.metadata, f"{kind}_size", 0) * compiled.metadata.num_ctas
            if nbytes:
                nbytes = expr.simplest(nbytes * math.prod(grid))
                storage = builder.storage(kind, p.Origin.BUFFER, self.device, nbytes)
                builder.steps.append(p.Declare(storage))
            scratch.append(p.View(storage, "uint8", (nbytes,), (1,)) if nbytes else None)
        assert isinstance(kernel, p.GpuKernel)
        return kernel, p.Launch(name, (*(value for _, value in pairs), *scratch), grid)

    def _by_size(self, args: Mapping[str, Any], builder: Builder) -> p.Branch:
        usable, launches = list(self._usable()), []
        for index in usable:
            kernel, launch = self._launch(index, f"{self.name}_{index}", args, builder)
            builder.kernels[kernel.name] = kernel
            launches.append((launch,))
        programs = math.prod(self._grid(0, args))
        return p.Branch(sum(expr.apply("gt", programs, self.ladder[n].most) for n in usable[:-1]), tuple(launches))

    def launch(self, args: Mapping[str, Any], builder: Builder) -> p.Step:
        """While the kernel awaits timing, this is only one of its possible launches."""
        args = {**args, BESIDE: 0}
        if self.descends and self.chosen is None:
            if found := tuning.descend(self.tuner, [args[name] for name in self._launcher_names], builder):
                self.chosen = len(self.configs)
                self.configs.append(found)
        index = next(self._usable(), None) if self.chosen is None else self.chosen
        if index is None:
            raise FallbackError(FallbackReason.KERNEL, f"{self.name} needs more shared memory than the device has")
        if self.ladder:
            return self._by_size(args, builder)
        if self.choice is None:
            self.chosen = index
        elif self.chosen is None and self not in builder.trials:
            builder.trials[self] = {n: self._launch(n, f"{self.name}_{n}", args, builder) for n in self._usable()}
        builder.kernels[self.name], launch = self._launch(index, self.name, args, builder)
        return launch
