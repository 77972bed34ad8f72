"""Applies the graph rewrites that go with the built-in kernels."""

import contextlib

import torch
from torch.fx import GraphModule

from ...overrides.selection import Selector
from ..values import graphs_in
from . import ATTENTION, COMBINED_LAUNCH, FUSIONS, MASKS, MATMUL, attention, convolution, fusion, masks, scheduling


def simplify(graph: GraphModule, selector: Selector) -> None:
    """On a Dynamo graph, before attention has chosen its kernel."""
    for module in graphs_in(graph):
        masks.simplify(module, selector, MASKS, ATTENTION)


def fuse(graph: GraphModule, selector: Selector) -> None:
    """On a forward or backward graph, which is why it comes after the two are parted."""
    for module in graphs_in(graph):
        if module.graph.find_nodes(op="call_function", target=MATMUL):
            for entry, rewrite in FUSIONS.items():
                if selector.allows(entry, MATMUL, torch.device("cuda")):
                    for node in rewrite(module.graph):
                        selector.note_rewrite(entry, MATMUL, fusion.source_of(node))
            module.graph.eliminate_dead_code()
            module.recompile()


def has_kernels(graph: GraphModule) -> bool:
    ours = (convolution.OP, attention.OP, MATMUL)
    return any(module.graph.find_nodes(op="call_function", target=op) for module in graphs_in(graph) for op in ours)


def scheduled(is_small: bool, selector: Selector) -> contextlib.AbstractContextManager[None]:
    if is_small:
        return scheduling.for_few_launches(combine=selector.is_on(COMBINED_LAUNCH))
    return contextlib.nullcontext()
