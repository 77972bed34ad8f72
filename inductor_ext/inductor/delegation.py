"""Applies overrides to a graph that a vendor's own compiler then takes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ..overrides import registry
from ..overrides.selection import Selector
from . import patterns
from .interception import Interceptor
from .values import tensors_in

Function = Callable[..., Any]


def compile_with(backend: Function, graph: GraphModule, examples: Sequence[Any], selector: Selector) -> Function:
    if not selector.targets(lambda entry: entry.group == registry.USER):
        return backend(graph, examples)
    patterns.rewrite(graph, selector)
    values = tensors_in([patterns.value_of(node) for node in graph.graph.nodes])
    if any(each.requires_grad for each in values):
        # An override's gradient is not part of a forward graph, so it enters as the vendor's AOTAutograd traces.
        with Interceptor(selector).installed():
            return backend(graph, examples)
    interceptor = Interceptor(selector, eager=True)
    with values[0].fake_mode, torch._dispatch.python.enable_python_dispatcher(), interceptor.installed():
        traced = make_fx(graph)(*map(patterns.value_of, graph.graph.find_nodes(op="placeholder")))
    is_changed = any(each.winner != registry.INDUCTOR for each in selector.decisions)
    return backend(traced if is_changed else graph, examples)
