"""Says of an attention call what the model has spelled out: that its mask is causal or empty, or its heads grouped."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ...overrides.registry import Override
from ...overrides.selection import Selector, device_of
from .. import patterns, substitution
from ..patterns import name_of, value_of
from ..schedule import source_line
from . import SDPA, templates

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_LARGEST_MASK = 1 << 27  # elements that are worth computing at compile time


class _Deterministic(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name():
            raise NotImplementedError(op)
        return op(*args, **(kwargs or {}))


def _constant(mask: Node) -> torch.Tensor | None:
    """The value of a node that no input reaches, computed on the CPU."""

    def on_cpu(value: Any) -> Any:
        return (
            torch.device("cpu")
            if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith("cuda"))
            else value
        )

    @functools.cache
    def run(node: Node) -> Any:
        example = value_of(node)
        if (
            node.op not in ("call_function", "call_method")
            or not isinstance(example, torch.Tensor)
            or example._version
            or example.numel() > _LARGEST_MASK
        ):
            raise NotImplementedError(node)
        args, kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda each: run(each) if isinstance(each, Node) else on_cpu(each)
        )
        return (
            getattr(args[0], node.target)(*args[1:], **kwargs)
            if node.op == "call_method"
            else node.target(*args, **kwargs)
        )

    with contextlib.suppress(Exception), _disable_current_modes(), _Deterministic():
        return run(mask)
    return None


def _kind(mask: Node, queries: int, keys: int) -> str | None:
    """ "none" for a mask that hides nothing, "causal" for one that hides what `is_causal` does."""
    value = _constant(mask)
    if value is None:
        return None
    with _disable_current_modes():
        value = value[tuple(slice(None) if stride else slice(1) for stride in value.stride())]
        allowed = value if value.dtype == torch.bool else value == 0
        if allowed.all():
            return "none"
        hides = value.dtype == torch.bool or (allowed | (value <= torch.finfo(value.dtype).min)).all()
        return (
            "causal"
            if hides and queries == keys and (allowed == torch.ones(queries, keys, dtype=torch.bool).tril()).all()
            else None
        )


def _ungrouped(node: Node, user: Node) -> tuple[Node, int] | None:
    """What a key or value with repeated heads was made from, and the step between its distinct heads."""
    source = node.args[0] if node.args else None
    repeated, original = value_of(node), value_of(source)
    if not isinstance(original, torch.Tensor) or repeated.dim() != 4 or not patterns.undisturbed(node, user):
        return None
    if (
        name_of(node) in ("reshape", "view", "flatten")
        and original.dim() == 5
        and isinstance(original.stride(2), int)
        and original.stride(2) == 0
    ):
        merged = (original.shape[0], original.shape[1] * original.shape[2], *original.shape[3:])
        return (
            (source, original.shape[2])
            if torch.fx.experimental.symbolic_shapes.statically_known_true(
                torch.fx.experimental.symbolic_shapes.sym_eq(tuple(repeated.shape), merged)
            )
            else None
        )
    if name_of(node) == "repeat_interleave" and original.dim() == 4:
        given = dict(zip(("repeats", "dim"), node.args[1:], strict=False)) | node.kwargs
        return (
            (source, given["repeats"])
            if isinstance(given.get("repeats"), int) and given.get("dim") in (1, -3)
            else None
        )
    return None


def _emit(before: Node, function: Any, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    values = [value_of(each) for each in args]
    with substitution.untraced(values):
        node.meta.update(example_value=function(*values), stack_trace=before.meta.get("stack_trace"))
    return node


def simplify(module: GraphModule, selector: Selector, entry: Override, kernels: Sequence[Override]) -> None:
    kinds = functools.cache(_kind)
    calls = [
        node for node in module.graph.nodes if node.target in (torch.nn.functional.scaled_dot_product_attention, SDPA)
    ]
    for node in calls:
        original = dict(zip(_NAMES, node.args, strict=False)) | node.kwargs
        given = dict(original)
        q, k, v = (value_of(given[name]) for name in _NAMES[:3])
        if (
            q is None
            or type(q) is not torch._subclasses.FakeTensor
            or not selector.allows(entry, SDPA, device_of([q], {}))
        ):
            continue
        mask = given.get("attn_mask")
        if (
            mask is not None
            and not given.get("is_causal")
            and isinstance(q.shape[-2], int)
            and isinstance(k.shape[-2], int)
        ):
            if kind := kinds(mask, q.shape[-2], k.shape[-2]):
                given.update(attn_mask=None, is_causal=kind == "causal")
        mask = given.get("attn_mask")
        values = {name: value_of(each) for name, each in given.items()}
        usable = (each.cond for each in kernels if each.cond and selector.allows(each, SDPA, device_of([q], {})))
        ours = any(applies(q, k, v, *map(values.get, _NAMES[3:]), scale=values.get("scale")) for applies in usable)
        # Of torch's kernels only flash attention is sure to take grouped heads; the fallback is far slower than a copy.
        flash = (
            mask is None
            and q.dtype in templates.HALF
            and q.dim() == 4
            and q.shape[3] == v.shape[3] <= 256
            and templates.has_matrix_units(q)
            and "attention" not in templates.lacking.get()
        )
        sources = [_ungrouped(given[name], node) for name in ("key", "value")]
        if (ours or flash) and sources[0] and sources[1] and sources[0][1] == sources[1][1]:
            for name, (source, _) in zip(("key", "value"), sources, strict=True):  # type: ignore[misc]
                given[name] = _emit(node, torch.select, source, 2, 0) if value_of(source).dim() == 5 else source
            given["enable_gqa"] = True
        if (
            mask is not None
            and not ours
            and value_of(mask).dim()
            and isinstance(value_of(mask).stride(-1), int)
            and value_of(mask).stride(-1) != 1
        ):
            # The fused kernels refuse such a mask, and torch would fall back to float32 products.
            given["attn_mask"] = _emit(node, torch.Tensor.contiguous, mask)
        if given != original:
            node.args, node.kwargs = tuple(given.pop(name) for name in _NAMES[:3]), given
            selector.note_rewrite(entry, SDPA, source_line(node.meta.get("stack_trace")))
    if calls:
        module.recompile()
