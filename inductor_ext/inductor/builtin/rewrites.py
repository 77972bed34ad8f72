"""Applies the graph rewrites that go with the built-in kernels."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from ...codegen import program as p
from ...codegen.abreast import side_by_side
from ...overrides import selection
from ...overrides.selection import Selector
from .. import patterns
from ..values import graphs_in
from . import (
    ATTENTION,
    COMBINED_LAUNCH,
    FUSIONS,
    MASKS,
    MATMUL,
    ROTATIONS,
    SIDE_BY_SIDE,
    SPELLED_ATTENTION,
    attention,
    attention_training,
    convolution,
    experts,
    fusion,
    masks,
    rotations,
    scheduling,
    spelled_attention,
)


def simplify(graph: GraphModule, selector: Selector) -> None:
    """On a Dynamo graph, before attention has chosen its kernel. The user's patterns see it as it was spelled."""
    for module in graphs_in(graph):
        rotations.simplify(module, selector, ROTATIONS)
        masks.simplify(module, selector, MASKS, ATTENTION)
    patterns.rewrite(graph, selector)
    for module in graphs_in(graph):
        spelled_attention.simplify(module, selector, SPELLED_ATTENTION)


def fuse(graph: GraphModule, selector: Selector) -> None:
    """On a forward or backward graph, which is why it comes after the two are parted."""
    for module in graphs_in(graph):
        changed = False
        for entry, (rewrite, ops) in FUSIONS.items():
            values = [node.meta["val"] for op in ops for node in module.graph.find_nodes(op="call_function", target=op)]
            if (
                values
                and (device := selection.device_of(values, {})).type == "cuda"
                and selector.allows(entry, entry.op, device)
            ):
                for node in rewrite(module.graph):
                    selector.note_rewrite(entry, entry.op, fusion.source_of(node))
                    changed = True
        if changed:
            module.graph.eliminate_dead_code()
            module.recompile()


def _calls(graphs: Sequence[GraphModule], *ops: Any) -> bool:
    modules = (module for graph in graphs for module in graphs_in(graph))
    return any(module.graph.find_nodes(op="call_function", target=op) for module in modules for op in ops)


def has_kernels(graphs: Sequence[GraphModule]) -> bool:
    attending = attention.OP, attention_training.FORWARD, attention_training.BACKWARD
    return _calls(graphs, convolution.OP, convolution.DEPTHWISE, *attending, experts.OP, MATMUL)


def overlapped(program: p.Program, graphs: Sequence[GraphModule], selector: Selector) -> p.Program:
    """Lets launches start sooner.

    A busy processor cannot turn L1 cache into shared memory, so early programs that need more would crowd onto the idle
    ones. Among convolutions that costs more than the cache is worth. A vector product needs the cache.
    """
    if _calls(graphs, convolution.OP, convolution.DEPTHWISE):
        waiting = {
            x.name: dataclasses.replace(x, prefers_shared=True) for x in program.gpu_kernels if x.dependent_launch
        }
        program = dataclasses.replace(program, kernels={**program.kernels, **waiting})
    return side_by_side(program) if selector.is_on(SIDE_BY_SIDE) else program


def scheduled(is_small: bool, selector: Selector) -> contextlib.AbstractContextManager[None]:
    if is_small:
        return scheduling.for_few_launches(combine=selector.is_on(COMBINED_LAUNCH))
    return contextlib.nullcontext()
