"""A graph is compiled for one way in which its mutated inputs share memory. No guard of Dynamo's checks that."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..wrappers import build
from . import host
from .values import storage_of


def mutated_inputs(graph: GraphModule) -> tuple[int, ...]:
    """Dynamo ran the graph on its fake inputs, so their versions tell."""
    values = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    return tuple(
        index
        for index, value in enumerate(values)
        if isinstance(value, torch.Tensor) and not value.is_inference() and value._version
    )


def families(mutated: Sequence[int], args: Sequence[Any]) -> list[list[int]]:
    """The places of the inputs that share a storage, where one of them is mutated."""
    places = collections.defaultdict(list)
    for index, each in enumerate(args):
        places[storage_of(each)].append(index)
    written = {storage_of(args[index]) for index in mutated} - {None}
    return [family for storage, family in places.items() if storage in written and len(family) > 1]


def base_of(view: torch.Tensor) -> Any:
    """AOTAutograd passes this in the place of inputs that overlap, and the graph takes its own views of it."""
    base = view if view._base is None else view._base
    return base is view, base.dtype, base.shape, base.stride(), base.storage_offset(), base.untyped_storage().nbytes()


@dataclasses.dataclass
class Check:
    """Tells whether a call's inputs share memory in a way that the graph was not compiled for."""

    mutated: tuple[int, ...]
    is_merged: bool = False
    expected: Any = None

    def placement(self, args: Sequence[Any]) -> Any:
        def place(view: torch.Tensor, first: torch.Tensor) -> Any:
            start, origin = (each.storage_offset() * each.itemsize for each in (view, first))
            return (start, base_of(view)) if self.is_merged else start - origin

        return [[(n, place(args[n], args[family[0]])) for n in family] for family in families(self.mutated, args)]

    def __call__(self, args: Sequence[Any]) -> bool:
        if not (self.is_merged or _native()(args, self.mutated)):
            return False
        return not self.expected or self.placement(args) != self.expected


@functools.cache
def _native() -> Callable[..., bool]:
    try:
        return host.adapter().overlaps
    except build.NoCompiler:
        return lambda *_: False


def check_for(mutated: tuple[int, ...], examples: Sequence[Any]) -> Check | None:
    if not mutated or any(map(torch._subclasses.fake_tensor.is_fake, examples)):
        return None
    overlapping = torch._C._dynamo.guards.compute_overlapping_tensors
    found = families(mutated, examples)
    check = Check(mutated, any(overlapping([examples[n] for n in family], symbolic=False) for family in found))
    check.expected = check.placement(examples)
    return check
