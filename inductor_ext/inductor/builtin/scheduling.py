"""How Inductor schedules a graph whose launches, not its arithmetic, take the time."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.scheduler import ForeachKernelSchedulerNode, Scheduler

_SMALL = 1 << 17  # elements
_LONGEST_ROW = 4096
_stock_is_persistent = InductorChoices.should_use_persistent_reduction
_stock_score = Scheduler.score_fusion_key


def _is_small(node: Any) -> bool:
    if node.is_template() or node.is_reduction() or node.is_extern() or node.is_foreach() or not hasattr(node, "group"):
        return False
    elements = node.group[1][0]
    return bool(getattr(elements, "is_Integer", isinstance(elements, int))) and 0 < elements <= _SMALL


def _score(scheduler: Any, nodes: tuple[Any, Any]) -> Any:
    """The sum of two branches joins the longer one's kernel, so that the other branch can run beside that one."""
    score = _stock_score(scheduler, nodes)
    if nodes[0].is_template() and hasattr(score, "proximity_score"):
        score.proximity_score += len(nodes[0].ancestors) * len(scheduler.nodes)
    return score


def _is_persistent(features: Any, *args: Any, **kwargs: Any) -> bool:
    """A program that holds its whole row loads it once, and loads the gain without waiting for the sum."""
    row = features.reduction_numel
    is_short = features.get_reduction_hint() == ReductionHint.INNER and row.is_number and row <= _LONGEST_ROW
    return bool(is_short and config.triton.persistent_reductions) or _stock_is_persistent(features, *args, **kwargs)


@contextlib.contextmanager
def for_few_launches(*, combine: bool) -> Iterator[None]:
    """An epilogue joins a template only if their loops are merged alike, which ordering them after fusion prevents.

    With `combine`, small pointwise kernels that do not depend on each other share one launch.
    """
    independent = ForeachKernelSchedulerNode.group_algorithm_for_combo_kernels

    def small_groups(scheduler: Any) -> list[list[Any]]:
        return [[node for node in group if _is_small(node)] for group in independent(scheduler)]

    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(loop_ordering_after_fusion=False))
        stack.enter_context(mock.patch.object(Scheduler, "score_fusion_key", _score))
        stack.enter_context(
            mock.patch.object(InductorChoices, "should_use_persistent_reduction", staticmethod(_is_persistent))
        )
        if combine and not config.combo_kernels:
            # A bound on their memory would have Inductor choose the groups itself.
            bounds = dict.fromkeys(name for name in config._config if name.startswith("combo_kernel_peak_memory_"))
            stack.enter_context(config.patch(combo_kernels=True, combo_kernels_autotune=0, **bounds))
            stack.enter_context(
                mock.patch.object(
                    ForeachKernelSchedulerNode, "group_algorithm_for_combo_kernels", staticmethod(small_groups)
                )
            )
        yield
