"""When each storage of a Program is in use, and which ones nothing outside the call can hold on to."""

import math
from typing import NamedTuple

from . import program as p
from .expr import Expr, evaluate, symbols_of


class Lifetime(NamedTuple):
    first: int
    last: int

    def overlaps(self, other: "Lifetime") -> bool:
        return self.first <= other.last and other.first <= self.last


def lifetimes(steps: tuple[p.Step, ...], outputs: tuple[object, ...] = ()) -> dict[str, Lifetime]:
    """Positions in `steps`, from first use to last. An output lasts until `len(steps)`."""
    lives: dict[str, Lifetime] = {}
    for position, names in enumerate([*map(p.touched_by, steps), [view.storage for view in p.views_in(outputs)]]):
        for name in names:
            lives[name] = Lifetime(lives[name].first if name in lives else position, position)
    return lives


def typical(program: p.Program, value: Expr) -> int:
    return int(evaluate(value, program.hints))


def prologue_length(program: p.Program) -> int:
    """The leading steps that only look at the inputs. Every size of the arena is known after them."""
    looks = (p.Read, p.Let, p.Check, p.Expect)
    return next((at for at, step in enumerate(program.steps) if not isinstance(step, looks)), len(program.steps))


def private_buffers(program: p.Program, largest: float = math.inf) -> set[str]:
    """The buffers that may share an arena: only kernels and library ops see them, and their size is known early."""
    prologue = program.steps[: prologue_length(program)]
    known = {step.symbol for step in prologue if isinstance(step, p.Read | p.Let)}
    exposed = {view.storage for view in p.views_in(program.outputs)}
    for step in program.steps:
        if not (isinstance(step, p.Launch | p.Read | p.Region) or p.only_launches(step) or is_library_op(step)):
            exposed.update(p.touched_by(step))
    return {
        storage.name
        for storage in program.storages.values()
        if storage.origin is p.Origin.BUFFER
        and storage.device >= p.CPU
        and storage.name not in exposed
        and symbols_of([storage.nbytes]) <= known
        and typical(program, storage.nbytes) <= largest
    }


def is_library_op(step: p.Step) -> bool:
    return isinstance(step, p.Op) and step.kind is p.OpKind.LIBRARY
