"""Finds the launches that need not wait for one another, and puts them side by side.

A kernel that is told so skips its wait for the launch before it, and waits for that just before it ends. So the work
stays one chain, which a graph launches quickest, and whatever follows a group follows all of it.
"""

import dataclasses
from typing import NamedTuple

from . import program as p
from .lifetimes import is_library_op, typical

BESIDE = "beside"  # the parameter that tells it
_LOOK_BACK, _WIDEST = 6, 4
_SMALL = 4 << 20  # bytes; a launch that writes more fills the GPU alone, and would raise the peak by starting sooner


class Access(NamedTuple):
    touched: frozenset[str]
    written: frozenset[str]

    def conflicts(self, other: "Access") -> bool:
        return bool(self.written & other.touched or other.written & self.touched)


def _launches(step: p.Step) -> list[p.Launch]:
    return [each for each in p.walk((step,)) if isinstance(each, p.Launch)]


def access(program: p.Program, step: p.Step) -> Access:
    written = (
        view.storage
        for launch in _launches(step)
        for param, arg in zip(program.kernels[launch.kernel].params, launch.args, strict=True)
        if not param.read_only
        for view in p.views_in(arg)
    )
    return Access(frozenset(p.touched_by(step)), frozenset(written))


def _can_join(program: p.Program, step: p.Step) -> bool:
    return all(any(each.name == BESIDE for each in program.kernels[x.kernel].params) for x in _launches(step))


def _told(program: p.Program, step: p.Step) -> p.Step:
    if not isinstance(step, p.Launch):
        return p.map_bodies(step, lambda body: tuple(_told(program, each) for each in body))
    pairs = zip(program.kernels[step.kernel].params, step.args, strict=True)
    return dataclasses.replace(step, args=tuple(1 if param.name == BESIDE else arg for param, arg in pairs))


class _Group(NamedTuple):
    declared: list[p.Step]
    members: list[tuple[p.Step, Access]]


class _Run:
    """Launches with nothing but declarations between them."""

    def __init__(self, program: p.Program) -> None:
        self.program = program
        self.groups: list[_Group] = []
        self.unused: dict[str, p.Step] = {}

    def _place(self, step: p.Step, used: Access) -> _Group | None:
        """The earliest group within reach that comes after all that the step depends on."""
        storages = (self.program.storages[name] for name in used.written)
        if not _can_join(self.program, step) or sum(typical(self.program, x.nbytes) for x in storages) > _SMALL:
            return None
        found = None
        for group in reversed(self.groups[-_LOOK_BACK:]):
            if any(used.conflicts(other) for _, other in group.members):
                break
            found = group if len(group.members) < _WIDEST else found
        return found

    def add(self, step: p.Step) -> None:
        used = access(self.program, step)
        group = self._place(step, used)
        if group is None:
            self.groups.append(group := _Group([], []))
        group.declared.extend(self.unused.pop(name) for name in sorted(used.touched & self.unused.keys()))
        group.members.append((_told(self.program, step) if group.members else step, used))

    def steps(self) -> list[p.Step]:
        steps: list[p.Step] = []
        for declared, members in self.groups:
            steps += [*declared, p.Abreast(tuple(step for step, _ in members)) if members[1:] else members[0][0]]
        return [*steps, *self.unused.values()]


def side_by_side(program: p.Program) -> p.Program:
    """A result that may be another name for some memory hides its dependencies, so nothing moves past its users."""
    waiting = {kernel.name for kernel in program.gpu_kernels if kernel.dependent_launch}
    if len(program.gpus) != 1 or not waiting:
        return program
    aliases = {name for step in p.walk(program.steps) if not is_library_op(step) for name in p.bound_by(step)}

    def is_movable(step: p.Step) -> bool:
        is_waiting = p.only_launches(step) and all(each.kernel in waiting for each in _launches(step))
        return is_waiting and aliases.isdisjoint(p.touched_by(step))

    steps: list[p.Step] = []
    run = _Run(program)
    for step in program.steps:
        if isinstance(step, p.Declare):
            run.unused[step.storage] = step
        elif is_movable(step):
            run.add(step)
        else:
            steps += [*run.steps(), step]
            run = _Run(program)
    return dataclasses.replace(program, steps=(*steps, *run.steps()))
