"""Says of an attention call what the model has spelled out: that its mask is causal or empty, or its heads grouped."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...overrides.registry import Override
from ...overrides.selection import Selector, device_of
from .. import patterns
from ..patterns import name_of, value_of
from ..schedule import source_line
from . import SDPA, templates
from .formulas import Formula, broadcast

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _kind(mask: Node, queries: Any, keys: Any) -> str | None:
    """ "none" for a mask that hides nothing, "causal" for one that hides what `is_causal` does."""
    formula = Formula(mask)
    index = [*map(formula.variable, (*formula.tensor.shape[:-2], queries, keys))]

    def element(query: Any, key: Any) -> Any:
        return formula.at(formula.tensor, broadcast(formula.tensor, [*index[:-2], query, key]))

    is_boolean = formula.tensor.dtype == torch.bool
    shown, hidden = ([True], [False]) if is_boolean else ([0], [-math.inf, torch.finfo(formula.tensor.dtype).min])
    if element(*index[-2:]) in shown:
        return "none"
    first, gap = index[-2:]
    is_causal = element(first + gap, first) in shown and element(first, first + gap + 1) in hidden
    return "causal" if is_causal and statically_known_true(queries == keys) else None


def _source(node: Node, user: Node, harmless: Sequence[Node]) -> tuple[Node, int] | None:
    """What a key or value with repeated heads was made from, and the step between its distinct heads."""
    source = node.args[0] if node.args else None
    repeated, original = value_of(node), value_of(source)
    if not isinstance(original, torch.Tensor) or repeated.dim() != 4 or not patterns.undisturbed(node, user, harmless):
        return None
    if (
        name_of(node) in ("reshape", "view", "flatten")
        and original.dim() == 5
        and isinstance(original.stride(2), int)
        and original.stride(2) == 0
    ):
        merged = (original.shape[0], original.shape[1] * original.shape[2], *original.shape[3:])
        return (source, original.shape[2]) if statically_known_true(sym_eq(tuple(repeated.shape), merged)) else None
    if name_of(node) == "repeat_interleave" and original.dim() == 4:
        given = dict(zip(("repeats", "dim"), node.args[1:], strict=False)) | node.kwargs
        return (
            (source, given["repeats"])
            if isinstance(given.get("repeats"), int) and given.get("dim") in (1, -3)
            else None
        )
    return None


def ungrouped(k: Node, v: Node, user: Node, harmless: Sequence[Node] = ()) -> tuple[Node, ...] | None:
    """The keys and values from before their heads were repeated."""
    first, second = (_source(each, user, harmless) for each in (k, v))
    if not first or not second or first[1] != second[1]:
        return None
    return tuple(
        patterns.emit(user, torch.select, x, 2, 0) if value_of(x).dim() == 5 else x for x, _ in (first, second)
    )


def simplify(module: GraphModule, selector: Selector, entry: Override, kernels: Sequence[Override]) -> None:
    kinds: dict[tuple[Node, str], str | None] = {}
    calls = [
        node for node in module.graph.nodes if node.target in (torch.nn.functional.scaled_dot_product_attention, SDPA)
    ]
    # A kernel that the user has asked for may refuse grouped heads.
    is_free = torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()
    is_free &= not (calls and any("sdpa_kernel" in name_of(node) for node in module.graph.nodes))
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
        if mask is not None and not given.get("is_causal"):
            lengths = q.shape[-2], k.shape[-2]
            if (mask, str(lengths)) not in kinds:
                kinds[mask, str(lengths)] = None
                with contextlib.suppress(Exception):  # its ancestors may be anything, and deeper than Python's stack
                    kinds[mask, str(lengths)] = _kind(mask, *lengths)
            if kind := kinds[mask, str(lengths)]:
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
        if is_free and (ours or flash) and (pair := ungrouped(given["key"], given["value"], node)):
            given.update(key=pair[0], value=pair[1], enable_gqa=True)
        if (
            mask is not None
            and not ours
            and value_of(mask).dim()
            and isinstance(value_of(mask).stride(-1), int)
            and value_of(mask).stride(-1) != 1
        ):
            # The fused kernels refuse such a mask, and torch would fall back to float32 products.
            given["attn_mask"] = patterns.emit(node, torch.Tensor.contiguous, mask)
        if given != original:
            node.args, node.kwargs = tuple(given.pop(name) for name in _NAMES[:3]), given
            selector.note_rewrite(entry, SDPA, source_line(node.meta.get("stack_trace")))
    if calls:
        module.recompile()
