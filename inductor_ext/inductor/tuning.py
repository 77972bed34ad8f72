"""Chooses among a Triton kernel's configurations, by timing them on scratch memory where a rule would do worse."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor.runtime.hints import HeuristicType
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import codegen, progress, status
from ..codegen import expr
from ..codegen import program as p
from ..codegen.dtypes import DTYPES
from ..codegen.packing import ALIGNMENT
from ..wrappers import build
from . import workers
from .artifact import Artifact
from .scope import Builder

_LARGE = 1 << 22  # elements; below this a flat pointwise kernel takes the time of a launch whatever its block
_PROGRAM, _PROGRAMS = 1024, 256  # elements that keep a program busy, and programs that fill a GPU
_MUCH_SCRATCH = 64 << 20
_LAUNCHES, _ROUNDS = 4, 3
_HEAD_START = 400_000  # cycles that the GPU waits, so that it finds the launches queued


def can_time(tuner: Any) -> bool:
    """Scratch memory holds zeros, so a kernel that checks the values it loads is left to `ranked`."""
    return torch.cuda.is_initialized() and not tuner.deterministic_mode and "device_assert" not in tuner.fn.src


def contenders(tuner: Any) -> list[Any]:
    """The configurations that are worth timing."""
    configs, hints = list(tuner.configs), tuner.size_hints or {}
    large = math.prod(hints.values()) >= _LARGE
    if len(configs) == 1 and large and tuner.heuristic_type is HeuristicType.REDUCTION:
        if configs[0].kwargs.get("R0_BLOCK", 0) > 64:  # with fewer registers, more programs may fit on a processor
            configs.append(copy.deepcopy(configs[0]))
            configs[1].kwargs["R0_BLOCK"] //= 2
    return configs if large or len(hints) != 1 else configs[:1]


def ranked(tuner: Any) -> list[Any]:
    """For a kernel that is not timed, the likeliest configuration first. Short rows should share a program."""
    if tuner.heuristic_type is not HeuristicType.PERSISTENT_REDUCTION or "x" not in tuner.size_hints:
        return list(tuner.configs)
    rows = tuner.size_hints["x"]
    wanted = max(1, min(_PROGRAM * rows / math.prod(tuner.size_hints.values()), rows / _PROGRAMS))
    return sorted(tuner.configs, key=lambda each: abs(math.log(each.kwargs.get("XBLOCK", 1) / wanted)))


def _extent(view: p.View, storages: Mapping[str, p.Storage], hints: expr.Values) -> int:
    """A padded buffer is larger than its view."""
    return max(expr.evaluate(each, hints) for each in (view.nbytes, storages[view.storage].nbytes - view.offset))


def _on_scratch(launch: p.Launch, builder: Builder) -> tuple[p.Launch, int]:
    """The launch at the typical sizes with each operand in memory of its own, and the bytes that takes."""
    end = 0

    def placed(value: Any) -> Any:
        nonlocal end
        if isinstance(value, p.TensorMap):
            return dataclasses.replace(value, view=placed(value.view))
        if not isinstance(value, p.View):
            return expr.evaluate(value, builder.hints)
        start, end = end, end + expr.round_up(_extent(value, builder.storages, builder.hints), ALIGNMENT)
        return p.View("memory", value.dtype, tuple(map(placed, value.sizes)), tuple(map(placed, value.strides)), start)

    return p.Launch(launch.kernel, tuple(map(placed, launch.args)), tuple(map(placed, launch.grid))), end


def _runner(trials: Sequence[tuple[p.GpuKernel, p.Launch]], device: int) -> Callable[..., Any]:
    """One Program for them all, whose first input says which to run."""
    which = expr.symbol("which")
    bodies = tuple((launch,) * _LAUNCHES for _, launch in trials)
    storages = {"which": p.Storage("which", p.Origin.INPUT), "memory": p.Storage("memory", p.Origin.INPUT, device)}
    steps = p.Read(which, p.View("which", whole=True), "item"), p.Branch(which, bodies)
    program = p.Program("timing", tuple(storages), storages, {kernel.name: kernel for kernel, _ in trials}, steps, ())
    images = [kernel.binary for kernel in program.gpu_kernels]
    cache = workers.cache()
    name = build.build_wrapper(cache, codegen.generate(program, replay=False)[1], images).name
    return Artifact(name, cache.read(name) or b"", uses_gpu=True).load()[1]


def _times(trials: Sequence[tuple[p.GpuKernel, p.Launch]], builder: Builder, device: int) -> list[float]:
    """All zeros if there is no memory to find out in."""
    placed = [_on_scratch(launch, builder) for _, launch in trials]
    run = _runner([(kernel, launch) for (kernel, _), (launch, _) in zip(trials, placed, strict=True)], device)
    try:
        memory = torch.empty(max(size for _, size in placed), dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return [0.0] * len(trials)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_ROUNDS * len(trials))]
    with status.uncounted():
        for at, (start, end) in enumerate(events):
            memory[: placed[at % len(trials)][1]].zero_()
            torch.cuda._sleep(_HEAD_START)
            start.record()
            run(at % len(trials), memory)
            end.record()
    events[-1][1].synchronize()
    if len(memory) > _MUCH_SCRATCH:  # in the allocator's cache, any lasting tensor placed in it would keep all of it
        del memory
        torch.cuda.empty_cache()
    times = [start.elapsed_time(end) for start, end in events]
    return [min(times[index :: len(trials)]) for index in range(len(trials))]


def settle(builder: Builder) -> None:
    """Tells each kernel that awaits timing which of its configurations is the quickest."""
    progress.now(f"timing {len(builder.trials)} kernels")
    for device in {kernel.device for kernel in builder.trials}:
        kernels = {kernel: trials for kernel, trials in builder.trials.items() if kernel.device == device}
        with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch.cuda.device(device):
            times = iter(_times([trial for trials in kernels.values() for trial in trials.values()], builder, device))
        for kernel, trials in kernels.items():
            kernel.choose(min(zip(itertools.islice(times, len(trials)), trials, strict=True))[1])


def descend(tuner: Any, args: Sequence[Any], builder: Builder) -> Any:
    """The configuration that Inductor's coordinate descent finds, or None if there is no memory for it."""
    device = torch.device("cuda", tuner.device_props.index)

    def number(value: expr.Expr) -> Any:
        return expr.evaluate(value, builder.hints)

    def example(arg: Any) -> Any:
        if isinstance(arg, p.TensorMap):
            return TensorDescriptor.from_tensor(example(arg.view), list(arg.box))
        if not isinstance(arg, p.View):
            return number(arg)
        count = _extent(arg, builder.storages, builder.hints) // DTYPES[arg.dtype].itemsize
        memory = torch.zeros(count, dtype=getattr(torch, arg.dtype), device=device)
        return memory.as_strided([*map(number, arg.sizes)], [*map(number, arg.strides)])

    with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch.cuda.device(device):
        tuner.precompile()
        try:
            tuner.run(*map(example, args), stream=torch.cuda.current_stream().cuda_stream)
        except torch.OutOfMemoryError:
            return None
    return tuner.launchers[0].config
