"""Chooses among a Triton kernel's configurations, by timing them on scratch memory where a rule would do worse."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor.runtime.hints import HeuristicType
from triton.tools.tensor_descriptor import TensorDescriptor

from ..codegen import expr
from ..codegen import program as p
from ..codegen.dtypes import DTYPES

_LARGE = 1 << 22  # elements; below this a flat pointwise kernel takes the time of a launch whatever its block


def worth_timing(tuner: Any) -> bool:
    """Scratch memory holds zeros, so a kernel that checks the values it loads takes its first configuration."""
    if not torch.cuda.is_initialized() or tuner.deterministic_mode or "device_assert" in tuner.fn.src:
        return False
    hints = tuner.size_hints or {}
    large = math.prod(hints.values()) >= _LARGE
    if tuner.inductor_meta.get("coordinate_descent_tuning") and hints:
        return True
    if len(tuner.configs) == 1:  # Inductor may add a smaller block, once it has seen the registers used
        return large and tuner.heuristic_type is HeuristicType.REDUCTION
    return large or len(hints) != 1


def fastest(tuner: Any, args: Sequence[Any], storages: Mapping[str, p.Storage], hints: expr.Values) -> Any:
    """The best configuration, or None if there is no memory to find out in."""
    device = torch.device("cuda", tuner.device_props.index)

    def number(value: expr.Expr) -> Any:
        return expr.evaluate(value, hints)

    def example(arg: Any) -> Any:
        if isinstance(arg, p.TensorMap):
            return TensorDescriptor.from_tensor(example(arg.view), list(arg.box))
        if not isinstance(arg, p.View):
            return None if arg is None else number(arg)
        # A padded buffer is larger than its view.
        nbytes = max(number(arg.nbytes), number(storages[arg.storage].nbytes - arg.offset))
        memory = torch.zeros(nbytes // DTYPES[arg.dtype].itemsize, dtype=getattr(torch, arg.dtype), device=device)
        return memory.as_strided([*map(number, arg.sizes)], [*map(number, arg.strides)])

    with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch.cuda.device(device):
        tuner.precompile()
        if len(tuner.launchers) > 1 or tuner.inductor_meta.get("coordinate_descent_tuning"):
            try:
                tuner.run(*map(example, args), stream=torch.cuda.current_stream().cuda_stream)
            except torch.OutOfMemoryError:
                return None
    return tuner.launchers[0].config
