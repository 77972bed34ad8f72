"""Fetches a graph's arguments in the adapter. Dynamo's bytecode would walk the model for each parameter."""

import collections
import dataclasses
import functools
from typing import Any
from unittest import mock

import torch
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.source import AttrSource, DictGetItemSource, GetItemSource, NNModuleSource

from .. import host
from .paths import Access, Path

Step = tuple[Access, Any]
Routes = dict[tuple[Step, ...], int]  # the argument that each leads to
_FEWEST_STEPS = 16  # that repay the extra call
_emit_call = PyCodegen.make_call_generated_code


def _route(source: Any) -> tuple[Any, tuple[Step, ...]]:
    """The source that is left to Dynamo's bytecode, and the steps from it."""
    reconstruct, index = type(source).reconstruct, getattr(source, "index", None)
    if reconstruct is NNModuleSource.reconstruct:
        return _route(source.base)
    if reconstruct is AttrSource.reconstruct and "." not in source.member:
        step = Access.ATTRIBUTE, source.member
    elif reconstruct in (DictGetItemSource.reconstruct, GetItemSource.reconstruct) and type(index) in (str, int):
        step = Access.ITEM, index
    else:
        return source, ()
    root, steps = _route(source.base)
    return root, (*steps, step)


def _merged(step: Step, routes: Routes) -> Path:
    onward: dict[Step, Routes] = collections.defaultdict(dict)
    for steps, place in routes.items():
        if steps:
            onward[steps[0]][steps[1:]] = place
    return Path(*step, slot=routes.get((), -1), children=[_merged(*each) for each in onward.items()])


@torch._dynamo.config.patch(record_runtime_overhead=False)  # the profiler's marker takes longer than what it marks
def emit_call(codegen: Any, name: str) -> None:
    """Writes the bytecode that calls the global `name` with the graph's arguments."""
    output = codegen.tx.output
    arguments = output.graphargs
    roots: dict[Any, tuple[Any, Routes]] = {}  # each with the argument that has Dynamo fetch it
    for place, argument in enumerate(arguments):
        root, steps = _route(argument.source) if argument.source else (None, ())
        if argument.pass_arg_as_tensor or root is None or (root in roots and steps in roots[root][1]):
            roots[place] = argument, {(): place}
            continue
        if root not in roots:
            roots[root] = dataclasses.replace(argument, source=root, _example=None), {}
        roots[root][1][steps] = place
    if sum(len(steps) for _, routes in roots.values() for steps in routes) < _FEWEST_STEPS:
        return _emit_call(codegen, name)
    paths = [_merged((Access.ITEM, None), routes) for _, routes in roots.values()]
    gather = host.adapter().paths(paths, len(arguments))[1]
    output.global_scope[name] = functools.partial(gather, output.global_scope[name])
    with mock.patch.object(type(output), "graphargs", [given for given, _ in roots.values()]):
        return _emit_call(codegen, name)
