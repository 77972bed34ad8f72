"""Inductor's configuration for one compile."""

import ast
import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import config

from .. import options
from ..errors import OptionError, nearest

# Our wrapper, planner and replay stand in for these, however they were set.
_REPLACED = {
    "triton.cudagraphs": False,
    "cpp_wrapper": False,
    "fx_wrapper": False,
    "graph_partition": False,
    "memory_planning": False,
    "triton.autotune_at_compile_time": False,
    "triton.multi_kernel": 0,
}


def _known() -> dict[str, str]:
    return {options.canonical(key): key for key in config._config}


def _typed(key: str, value: Any) -> Any:
    kind = config.get_type(key)
    if kind is bool:
        with contextlib.suppress(ValueError):
            return options.parse_flag(value)
    elif kind in (int, float) and isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.strip())
    if kind in (bool, int, float, str) and not isinstance(value, (int, float) if kind is float else kind):
        raise OptionError(f"{key} cannot be {value!r}: it must be of type {kind.__name__}")
    return value


def patches(mode: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    modes = torch._inductor.list_mode_options()
    name = options.canonical(mode or "default").replace("_", "-")
    if name not in modes:
        raise OptionError(f"there is no mode {mode!r}.{nearest(name, modes)}")
    chosen = dict(modes[name])
    known = _known() if given else {}
    for key, value in given.items():
        if options.canonical(key) not in known:
            suggestion = nearest(options.canonical(key), options.names()) or nearest(key, known.values())
            raise OptionError(f"neither inductor_ext nor Inductor has an option {key!r}.{suggestion}")
        key = known[options.canonical(key)]
        chosen[key] = _typed(key, value)
    if not any(chosen.get(key, getattr(config, key)) for key in ("max_autotune", "max_autotune_gemm")):
        chosen["compile_threads"] = 1  # we compile kernels on threads, so Inductor need not start its processes
    return chosen | _REPLACED
