"""Calls of ops, which may save or restore a generator's state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._prims import rng_prims

from ...codegen import program as p
from .. import generators
from ..values import device_code
from . import ops, results
from .state import Lowering


def call(lowering: Lowering, node: Any) -> None:
    target, args, kwargs = ops.signature(lowering.scope, node)
    made = results.storages(lowering, node)
    storages, after = {path: storage for path, (storage, _) in made.items()}, []
    if target is rng_prims.run_and_save_rng_state:
        device, (target, *args) = _drawn_on(made), args
        if state := storages.pop((0,), None):
            lowering.op(generators.GET, [device], results=[p.Result(state)])
        storages = {path[1:]: storage for path, storage in storages.items()}
    elif target is rng_prims.run_with_rng_state:
        device, (given, target, *args) = _drawn_on(made), args
        state = lowering.builder.storage("random_state", p.Origin.RESULT)
        lowering.op(generators.GET, [device], results=[p.Result(state)])
        lowering.op(generators.SET, [given, device])
        after = [p.View(state, whole=True), device]
    several = len(target._schema.returns) > 1 if hasattr(target, "_schema") else True
    places = [p.Result(storage, *(path if several else (0, *path))) for path, storage in storages.items()]
    lowering.op(target, args, kwargs, places)
    if after:
        lowering.op(generators.SET, after)
    results.adopt(lowering, node, made, f"a result of {target}")


def _drawn_on(made: Mapping[Any, tuple[str, Any]]) -> torch.device:
    """A generator's state, and attention's seed, may be on the CPU while the op runs on a GPU."""
    devices = [buffer.get_device() for _, buffer in made.values() if buffer is not None]
    return max(devices, key=device_code)
