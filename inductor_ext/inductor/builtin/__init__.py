"""The overrides that ship with the package, and the graph rewrites that go with them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from ...overrides.registry import BUILTIN, Override
from ...overrides.selection import Selector
from . import alignment, attention, convolution, fusion, masks, matmul, scheduling

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.addmm.default)
_CONVOLUTION = (aten.convolution.default,)


def _builtin(
    name: str, targets: tuple[Any, ...], function: Any = None, cond: Callable[..., bool] | None = None, **more: Any
) -> Override:
    op = targets[0] if targets else None
    fields = {"device": ("cuda",), "cond": cond, "group": BUILTIN, "targets": targets, **more}
    return Override(f"{BUILTIN}_{name}", op, function, **fields)


def _rewrite(name: str, op: Any) -> Override:
    return _builtin(name, (op,), late=True, rewrite=True)


MASKS = _rewrite("attention_mask", attention.SDPA)
ATTENTION = _builtin("attention", (attention.SDPA,), attention.compute, attention.applies, language="triton")
FUSIONS = {
    _rewrite("gated_matmul", matmul.OP): fusion.gates,
    _rewrite("sibling_matmuls", matmul.OP): fusion.siblings,
    _rewrite("norm_matvec", matmul.OP): fusion.norms,
    _rewrite("weight_prefetch", matmul.OP): fusion.prefetches,
}
DEPENDENT_LAUNCH = _builtin("dependent_launch", ())
COMBINED_LAUNCH = _builtin("combined_launch", ())
OVERRIDES = (
    _builtin("matmul", _MATMULS, matmul.compute, matmul.applies, language="triton", late=True),
    _builtin("tiny_matmul", _MATMULS, matmul.compute_tiny, matmul.is_tiny, device=("cpu",), late=True),
    _builtin("aligned_matmul", _MATMULS, alignment.compute, alignment.applies, late=True),
    _builtin("outer_product", (aten.bmm.default,), lambda a, b: a * b, matmul.is_outer_product, late=True),
    _builtin("convolution", _CONVOLUTION, convolution.compute, convolution.applies, language="triton", late=True),
    _builtin("depthwise", _CONVOLUTION, convolution.compute_depthwise, convolution.is_small_depthwise, late=True),
    MASKS,
    ATTENTION,
    *FUSIONS,
    DEPENDENT_LAUNCH,
    COMBINED_LAUNCH,
)


def simplify(graph: GraphModule, selector: Selector) -> None:
    """On a Dynamo graph, before attention has chosen its kernel."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            masks.simplify(module, selector, MASKS, ATTENTION)


def fuse(graph: GraphModule, selector: Selector) -> None:
    """On a forward or backward graph, which is why it comes after the two are parted."""
    for module in graph.modules():
        if isinstance(module, GraphModule) and module.graph.find_nodes(op="call_function", target=matmul.OP):
            for entry, rewrite in FUSIONS.items():
                if selector.allows(entry, matmul.OP, torch.device("cuda")):
                    for node in rewrite(module.graph):
                        selector.note_rewrite(entry, matmul.OP, fusion.source_of(node))
            module.graph.eliminate_dead_code()
            module.recompile()


def scheduled(graph: GraphModule, selector: Selector) -> contextlib.AbstractContextManager[None]:
    """A graph that has our kernels is a small one."""
    ours = (torch.ops.inductor_ext.convolution.default, attention.OP, matmul.OP)
    modules = (each for each in graph.modules() if isinstance(each, GraphModule))
    if any(module.graph.find_nodes(op="call_function", target=op) for module in modules for op in ours):
        return scheduling.for_few_launches(combine=selector.is_on(COMBINED_LAUNCH))
    return contextlib.nullcontext()
