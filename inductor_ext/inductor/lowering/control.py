"""`torch.cond` and `while_loop`."""

import dataclasses
from typing import Any

import torch

from ...codegen import expr
from ...codegen import program as p
from ..scope import opaque
from . import results, subgraphs
from .history import History
from .state import Lowering

aten = torch.ops.aten


def _truth(lowering: Lowering, value: Any) -> expr.Expr:
    if not isinstance(value, p.View):
        return value.value if isinstance(value, p.Literal) else value
    item = lowering.builder.symbol("item", 1)
    lowering.emit(p.Read(item, opaque(value), "item"))
    return item


def branch(lowering: Lowering, node: Any) -> None:
    is_switch = hasattr(node, "branches")
    selector = _truth(lowering, lowering.scope.value(node.selector if is_switch else node.predicate))
    made = results.storages(lowering, node)
    bodies = []
    for subgraph in node.branches if is_switch else (node.false_subgraph, node.true_subgraph):
        with lowering.body() as body:
            outputs = p.map_views(tuple(subgraphs.inline(lowering, subgraph, node.operands)), opaque)
            lowering.emit(
                p.Bind(tuple(storage for storage, _ in made.values()), tuple(outputs[path[0]] for path in made))
            )
        bodies.append(tuple(body))
    lowering.emit(p.Branch(selector, tuple(bodies)))
    results.adopt(lowering, node, made, "a result of torch.cond")


def _carry(lowering: Lowering, start: Any, mutated: set[str]) -> tuple[str, p.View | None]:
    """The storage that holds a loop's value between rounds, and the layout that its subgraphs see of a tensor."""
    builder, value = lowering.builder, lowering.scope.value(start)
    if not isinstance(value, p.View):
        storage = builder.storage("carried", p.Origin.RESULT)
        lowering.emit(p.Bind((storage,), (value,)))
        return storage, None
    source = lowering.scope.view(start)
    storage = builder.storage("carried", p.Origin.RESULT, builder.storages[source.storage].device, source.nbytes)
    if start.get_name() in mutated:
        lowering.emit(p.Bind((storage,), (value,)))
        return storage, source
    lowering.op(aten.clone.default, [source], results=[p.Result(storage)])  # a loop of no rounds must return no alias
    return storage, dataclasses.replace(source, storage=storage, offset=0, whole=True)


def loop(lowering: Lowering, node: Any) -> None:
    scope = lowering.scope
    mutated = {name for each in node.mutation_outputs for name in each.get_mutation_names()}
    carried, layouts = zip(*(_carry(lowering, each, mutated) for each in node.carried_inputs), strict=True)
    history = (
        History(scope, lowering.op, [scope.view(each) for each in node.carried_inputs]) if node.stack_output else None
    )
    rebound = [n for n, layout in enumerate(layouts) if layout is None or layout.storage == carried[n]]
    with lowering.body() as test:
        for layout in filter(None, (layouts[n] for n in rebound)):
            is_on_gpu = lowering.builder.storages[layout.storage].device >= 0
            lowering.emit(p.Expect(layout, "a value carried by while_loop", is_on_gpu))
        state = [
            layout or p.Literal("int", _truth(lowering, p.View(storage, whole=True)))
            for storage, layout in zip(carried, layouts, strict=True)
        ]
        condition = _truth(
            lowering, subgraphs.inline(lowering, node.cond_subgraph, [*state, *node.additional_inputs])[0]
        )
    with lowering.body() as body:
        outputs = subgraphs.inline(lowering, node.body_subgraph, [*state, *node.additional_inputs])
        if history:
            history.append(outputs)
        lowering.emit(
            p.Bind(tuple(carried[n] for n in rebound), p.map_views(tuple(outputs[n] for n in rebound), opaque))
        )
    lowering.emit(p.Loop(tuple(test), condition, tuple(body)))
    finals = history.stacks() if history else carried
    made = {path: (finals[path[0]], buffer) for path, (_, buffer) in results.storages(lowering, node).items()}
    results.adopt(lowering, node, made, "a result of while_loop")
