"""Turns Inductor's schedule into a Program."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from ...codegen import program as p
from ..schedule import Schedule
from ..scope import Builder
from . import lines
from .state import Lowering


class Lowered(NamedTuple):
    program: p.Program
    constants: tuple[torch.Tensor, ...]  # the Program's last inputs
    overwritten: tuple[int, ...]  # the inputs that were donated, and whose memory the Program reuses


class Signature(NamedTuple):
    kind: str
    stable: Collection[int] = ()  # the graph's inputs that are parameters
    weights: Mapping[int, bool] = {}  # the Program's inputs that only blocks see, and whether each is a parameter


def lower(schedule: Schedule, signature: Signature) -> Lowered:
    lowered = _lower(builder := Builder(), schedule, signature)
    if not builder.trials:
        return lowered
    from .. import tuning

    tuning.settle(builder)
    return _lower(Builder(), schedule, signature)


def _lower(builder: Builder, schedule: Schedule, signature: Signature) -> Lowered:
    graph, (name, stable, weights) = schedule.graph, signature
    lowering = Lowering(builder, schedule, lines.translate)
    inputs = lowering.take_inputs(stable)
    for place, is_parameter in sorted(weights.items()):
        inputs.insert(place, builder.storage(f"weight{place}", p.Origin.INPUT, stable=is_parameter))
    prologue, builder.steps = builder.steps, []
    lines.translate(lowering)
    outputs: list[Any] = []
    for value in map(lowering.scope.value, graph.graph_outputs):
        repeated = isinstance(value, p.View) and value in outputs
        outputs.append(p.Literal("earlier_output", outputs.index(value)) if repeated else value)
    for view in builder.constants.values():
        if builder.storages[view.storage].device >= 0:
            prologue.append(p.Expect(view, "a constant", aligned=True))
    steps = _without_idle_expects((*prologue, *lowering.early_reads, *builder.steps), tuple(outputs))
    copy_kernels = {}
    for device, wait in lowering.copy_kernels.items():
        kernel = wait()
        builder.kernels[kernel.name], copy_kernels[device] = kernel, kernel.name
    inputs += [view.storage for view in builder.constants.values()]
    program = p.Program(
        name, tuple(inputs), builder.storages, builder.kernels, steps, tuple(outputs), builder.hints, copy_kernels
    )
    overwritten = tuple(index for index, each in enumerate(inputs) if each in builder.reused)
    return Lowered(program, tuple(builder.constants), overwritten)


def _without_idle_expects(steps: tuple[p.Step, ...], outputs: tuple[Any, ...]) -> tuple[p.Step, ...]:
    """Fake tensors misdescribe some results that are only handed on, such as attention's seed. They go unchecked."""
    others = [step for step in p.walk(steps) if not isinstance(step, p.Expect) and not p.bodies(step)]
    views = p.views_in((*others, outputs))
    needed = {view.storage for view in views if not view.whole}
    returned = {view.storage for view in p.views_in(outputs)}
    described = (step for step in others if not (isinstance(step, p.Op) and "unique" in step.name))
    made = {name for step in described for name in p.bound_by(step)}

    def keep(step: p.Step) -> bool:
        if not isinstance(step, p.Expect) or step.view.storage in needed:
            return True
        view = step.view
        return view.storage in returned & made and bool(view.sizes) and "float" in view.dtype

    def prune(body: tuple[p.Step, ...]) -> tuple[p.Step, ...]:
        return tuple(p.map_bodies(step, prune) for step in body if keep(step))

    return prune(steps)
