"""Keeps Inductor's own patterns from graphs that only look like what they rewrite."""

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.pattern_matcher import Match, PatternMatcherPass
from torch.fx import Node

from ..values import changes_element_size, is_view, origin_of
from .arithmetic import is_meant_to_round
from .copies import SCATTERS

aten = torch.ops.aten


def _is_returned(node: Node) -> bool:
    return any(
        user.op == "output" or ((is_view(user) or user.target is operator.getitem) and _is_returned(user))
        for user in node.users
    )


def _needs_no_copy(match: Match) -> bool:
    """A split and a concatenation that undo each other are replaced by their operands."""
    writes = (
        node.target in (*SCATTERS, aten.copy_.default) or isinstance(node.target, torch._ops.HigherOrderOperator)
        for node in match.graph.nodes
    )
    return not (_is_returned(match.output_node()) or any(writes))


def _is_plain_count(match: Match) -> bool:
    """The running sum of a constant is worked out from the number as it was spelled, in the constant's type."""
    total, value, dtype = match.output_node(), match.kwargs["fill_value"], match.kwargs["dtype"]
    is_exact = value in (0, 1) or (dtype in (torch.int64, torch.float32, torch.float64) and isinstance(value, int))
    return is_exact and not total.kwargs and total.meta["val"].itemsize >= 4 and not _is_returned(total)


def _scales_floats(match: Match) -> bool:
    """A softmax's scale is applied after the maximum is subtracted, where integers would wrap round."""
    return isinstance(scores := match.kwargs["inp"], Node) and torch.is_floating_point(scores.meta["val"])


def _keeps_its_type(match: Match) -> bool:
    """A scatter into a constant becomes a choice between two Python numbers. A loss's gradient casts that again."""
    numbers = match.kwargs["val"], match.kwargs["background_val"]
    is_spelled = origin_of(match.output_node()).startswith("aten.scatter")
    return not is_spelled or (
        not any(isinstance(each, Node) for each in numbers) and torch.result_type(*numbers) is match.kwargs["dtype"]
    )


# By the name of a pattern's handler.
_CONDITIONS: dict[str, Callable[[Match], bool]] = {
    "splitwithsizes_cat_replace": _needs_no_copy,
    "cat_splitwithsizes_replace": _needs_no_copy,
    "pointless_cumsum_replacement": _is_plain_count,
    "pointless_convert": lambda match: not is_meant_to_round(match.output_node().args[0]),
    "unfuse_bias_add_to_pointwise": lambda match: match.kwargs["beta"] != 0,
    "mul_softmax_pattern": _scales_floats,
    "div_softmax_pattern": _scales_floats,
    "scatter_upon_const_tensor": _keeps_its_type,
}


def _both(first: Callable[[Match], bool], second: Callable[[Match], Any]) -> Callable[[Match], Any]:
    return lambda match: first(match) and second(match)


def _stored_attention(check: Any) -> Any:
    """Older releases keep a pattern for attention in which any number stands for a scale or a dimension.

    This is the variable that holds it. If that is empty, the check traces an exact pattern.
    """
    closure = getattr(check, "__closure__", None)
    cells = dict(zip(check.__code__.co_freevars, closure, strict=True)) if closure else {}
    is_attention = "search_fn" in cells and getattr(cells["search_fn"].cell_contents, "__name__", "").startswith(
        "_sfdp"
    )
    return cells.get("search_fn_pattern") if is_attention else None


_apply = PatternMatcherPass.apply


def _apply_narrowly(patterns: PatternMatcherPass, graph: Any) -> int:
    with contextlib.ExitStack() as stack:
        for entry in itertools.chain.from_iterable(patterns.patterns.values()):
            if stored := _stored_attention(check := entry.extra_check):
                stack.callback(setattr, stored, "cell_contents", stored.cell_contents)
                stored.cell_contents = None
            elif condition := _CONDITIONS.get(getattr(getattr(entry, "handler", None), "__name__", "")):
                stack.callback(setattr, entry, "extra_check", check)
                entry.extra_check = _both(condition, check)
        return _apply(patterns, graph)


def narrowed() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(PatternMatcherPass, "apply", _apply_narrowly)


def _zero_times_integers_only(add_patterns: Callable[[Any], None]) -> Callable[[Any], None]:
    """Older releases take any product with zero for zero, which hides infinities and NaNs."""

    def repaired(folder: Any) -> None:
        add_patterns(folder)
        for node in list(folder.node_replacements):
            if node.meta["val"].is_floating_point() or node.meta["val"].is_complex():
                del folder.node_replacements[node]

    return repaired


def _unless_cut_up(deduce: Callable[..., Any]) -> Callable[..., Any]:
    """The parts of a constant's elements, such as real and imaginary, are not all alike."""
    return lambda folder, node: folder.unknown_value if changes_element_size(node) else deduce(folder, node)


def constants_folded_exactly() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.multiple(
        UniformValueConstantFolder,
        _add_peephole_patterns=_zero_times_integers_only(UniformValueConstantFolder._add_peephole_patterns),
        _deduce_value=_unless_cut_up(UniformValueConstantFolder._deduce_value),
    )
