"""The overrides in `torch._native`, where torch has it, as candidates."""

import functools
import sys
from typing import Any

import torch

from .registry import NATIVE, Override, find_op

_wrapped: dict[str, Override] = {}


def _registry() -> Any:
    return sys.modules.get("torch._native.registry")


def exists() -> bool:
    return _registry() is not None


def token() -> Any:
    """Cheap to compare, and different after any change to its overrides or switches."""
    registry = _registry()
    state = [getattr(sys.modules["torch._native"], "aot_enabled", bool)(), getattr(registry, "_node_id_counter", 0)]
    return [*state, *map(tuple, vars(registry._filter_state).values())]


def _holds(node: Any, *args: Any, **kwargs: Any) -> bool:
    """These conditions were written for real tensors. torch, too, takes one that fails on a fake tensor as false."""
    try:
        if not node.cond_fn(*args, **kwargs):
            return False
    except Exception:
        return False
    start = getattr(node, "try_initialize_runtime", None)
    return start is None or bool(start())


def _call(node_id: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(torch.ops._native, node_id)(*args, **kwargs)


def overrides() -> list[Override]:
    """In torch's order, which its own order function has already rearranged."""
    found = []
    for nodes in list(getattr(_registry(), "_graphs", {}).values()):
        for node in nodes:
            node_id = getattr(node, "node_id", None)
            if node_id is None or not node.active or not hasattr(torch.ops._native, node_id):
                continue
            if node_id not in _wrapped:
                overload = node.op_symbol if "." in node.op_symbol else f"{node.op_symbol}.default"
                op = find_op(f"{getattr(node, 'lib_symbol', 'aten')}::{overload}")
                if op is None:
                    continue
                unconditional = node.unconditional_override
                _wrapped[node_id] = Override(
                    f"{NATIVE}:{node.dsl_name}",
                    op,
                    functools.partial(_call, node_id),
                    device=(node.dispatch_key.lower(),),
                    cond=None if unconditional else functools.partial(_holds, node),
                    unconditional=unconditional,
                    group=NATIVE,
                    source=getattr(node.impl_fn, "__module__", None) or "",
                    targets=(op,),
                    on_request=not unconditional
                    and (getattr(node.impl_fn, "__module__", None) or "").startswith("torch."),
                )
            found.append(_wrapped[node_id])
    return found
