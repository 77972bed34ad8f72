"""Stores once what several repeated blocks read, such as a mask. Inductor would compute a copy for each of them."""

import contextlib
from typing import Any
from unittest import mock

from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch.fx import Node

from . import blocks
from .values import is_view


def _readers(node: Node) -> int:
    return sum(_readers(user) if is_view(user) else blocks.is_call(user.target) for user in node.users)


def stored_once() -> contextlib.AbstractContextManager[Any]:
    run_node = GraphLowering.run_node

    def run(graph: GraphLowering, node: Node) -> Any:
        result = run_node(graph, node)
        has_memory = isinstance(result, ir.TensorBox) and isinstance(result.data, ir.StorageBox)
        if has_memory and not is_view(node) and _readers(node) > 1:
            result.realize()
            if isinstance(result.maybe_get_layout(), ir.FlexibleLayout):
                ir.ExternKernel.require_exact_strides(result, node.meta["val"].stride())
        return result

    return mock.patch.object(GraphLowering, "run_node", run)
