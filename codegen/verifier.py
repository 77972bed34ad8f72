"""Rejects a Program or a plan that would read what is undefined, overlap live buffers or call a kernel wrongly."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from . import program as p
from .abreast import access
from .expr import Values, evaluate, is_integer
from .lifetimes import is_library_op, lifetimes
from .planner import Plan


class InvalidProgram(Exception):
    pass


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidProgram(message)


def verify_program(program: p.Program) -> None:
    defined = _verify_steps(program, program.steps, set(program.inputs))
    _require_defined(program.outputs, defined, "the outputs")
    for view in p.views_in((program.steps, program.outputs)):
        if view.whole and program.storages[view.storage].origin is p.Origin.BUFFER:
            raise InvalidProgram(f"{view.storage} is bare memory, and is used without a layout")


def _require_defined(value: Any, defined: set[Any], user: str) -> None:
    for name in itertools.chain((view.storage for view in p.views_in(value)), p.symbols_in(value)):
        _require(name in defined, f"{name} is used by {user} before it is defined")


def _verify_steps(program: p.Program, steps: tuple[p.Step, ...], defined: set[Any]) -> set[Any]:
    """Returns the storages and symbols that are defined after the steps."""
    defined = set(defined)
    for step in steps:
        user = getattr(step, "kernel", None) or getattr(step, "name", None) or f"a {type(step).__name__} step"
        match step:
            case p.Declare():
                _require_defined(program.storages[step.storage].nbytes, defined, f"the size of {step.storage}")
                defined.add(step.storage)
            case p.Read() | p.Let():
                _require_defined(step.source if isinstance(step, p.Read) else step.value, defined, user)
                defined.add(step.symbol)
            case p.Branch():
                _require_defined(step.selector, defined, user)
                defined = set.intersection(*(_verify_steps(program, body, defined) for body in step.bodies))
            case p.Loop():
                tested = _verify_steps(program, step.test, defined)
                _require_defined(step.condition, tested, user)
                _verify_steps(program, step.body, tested)
            case p.Region():
                defined = _verify_steps(program, step.steps, defined)
            case p.Abreast():
                _verify_steps(program, step.steps, defined)
                _require(p.only_launches(step), "only launches can run abreast")
                for one, other in itertools.combinations((access(program, each) for each in step.steps), 2):
                    _require(
                        not one.conflicts(other), f"launches abreast race for {sorted(one.touched & other.touched)}"
                    )
            case _:
                _require_defined(step, defined, user)
                defined.update(p.bound_by(step))
                if isinstance(step, p.Launch):
                    _verify_launch(program, step)
    return defined


def _verify_launch(program: p.Program, step: p.Launch) -> None:
    _require(step.kernel in program.kernels, f"{step.kernel} is launched but not defined")
    kernel = program.kernels[step.kernel]
    on_gpu = isinstance(kernel, p.GpuKernel)
    _require(len(step.grid) == (3 if on_gpu else 0), f"{kernel.name} is given a grid of {len(step.grid)} dimensions")
    _require(
        len(step.args) == len(kernel.params),
        f"{kernel.name} takes {len(kernel.params)} arguments, not {len(step.args)}",
    )
    reachable = (kernel.device, p.PINNED) if isinstance(kernel, p.GpuKernel) else (p.CPU, p.PINNED)
    for param, arg in zip(kernel.params, step.args, strict=True):
        where = f"argument {param.name} of {kernel.name}"
        if param.type == "tensormap":
            _require(isinstance(arg, p.TensorMap), f"{where} must be a tensor map")
        elif param.type == "ptr":
            _require(arg is None or isinstance(arg, p.View), f"{where} must be a tensor")
            if arg is not None:
                _require(param.dtype in (None, arg.dtype), f"{where} must be {param.dtype}, not {arg.dtype}")
                _require(program.storages[arg.storage].device in reachable, f"{where} is on another device")
        else:
            _require(param.type in p.SCALAR_TYPES, f"{where} has the unknown type {param.type}")
            _require(arg is not None and not p.views_in(arg), f"{where} must be a number")
            _require(param.type.startswith("fp") or is_integer(arg), f"{where} must be an integer")


def verify_plan(plan: Plan) -> None:
    verify_program(plan.program)
    held = _verify_holds(plan, plan.program.steps, set(plan.program.inputs))
    for view in p.views_in(plan.program.outputs):
        _require(_holder(plan, view.storage) in held, f"the output {view.storage} is not allocated")
    for values in _samples(plan.program.hints):
        _verify_overlap(plan, values)


def _holder(plan: Plan, storage: str) -> str:
    return plan.places[storage].block if storage in plan.places else storage


def _verify_holds(plan: Plan, steps: tuple[p.Step, ...], held: set[str]) -> set[str]:
    held = set(held)
    for step in steps:
        if isinstance(step, p.Allocate):
            held.add(step.block)
        elif isinstance(step, p.Release):
            held.discard(step.block)
        elif isinstance(step, p.Loop):
            after = _verify_holds(plan, step.body, _verify_holds(plan, step.test, held))
            _require(held <= after, f"a loop releases {sorted(held - after)}, which its next round may need")
        elif isinstance(step, p.Branch):
            held = set.intersection(*(_verify_holds(plan, body, held) for body in step.bodies))
        elif isinstance(step, p.Region):
            _verify_region(plan, step)
            _verify_holds(plan, step.steps, held)  # a replay skips these steps, so nothing they bind is held afterwards
        else:
            for view in p.views_in(step):
                _require(_holder(plan, view.storage) in held, f"{view.storage} is used while it is not allocated")
            held.update(p.bound_by(step))
    return held


def _verify_region(plan: Plan, region: p.Region) -> None:
    made = {name for step in region.steps for name in p.bound_by(step)}
    returned = {view.storage for view in p.views_in(plan.program.outputs)}
    for step in region.steps:
        if is_library_op(step):
            for view in p.views_in(step):
                is_own = view.storage in plan.places and view.storage not in returned
                stays = is_own or view.storage in made or plan.program.storages[view.storage].stable
                _require(
                    stays or plan.program.trains,
                    f"a recorded library op uses {view.storage}, which moves between calls",
                )
        else:
            recordable = isinstance(step, p.Declare | p.Expect | p.Release) or p.only_launches(step)
            _require(recordable, f"a {type(step).__name__} step cannot be recorded")


def _samples(hints: Values) -> Iterator[Values]:
    """The typical sizes, then each symbol made much larger in turn: that reorders buffers of different growth."""
    yield hints
    for each, value in itertools.islice(hints.items(), 4):
        yield {**hints, each: value * 16 + 16}


def _verify_overlap(plan: Plan, values: Values) -> None:
    program = plan.program
    flat = tuple(s for step in program.steps for s in (step.steps if isinstance(step, p.Region) else (step,)))
    lives = lifetimes(flat, program.outputs)
    known: dict[Any, int] = {}

    def value(expr: Any) -> int:
        if expr not in known:
            known[expr] = evaluate(expr, values)
        return known[expr]

    shared = {place.block for name, place in plan.places.items() if name != place.block}
    alive: Mapping[str, list[tuple[str, int, int]]] = defaultdict(list)
    for name in sorted(plan.places.keys() & lives.keys(), key=lives.__getitem__):
        block, offset = plan.places[name]
        if block not in shared:
            continue
        start = value(offset)
        end = start + value(program.storages[name].nbytes)
        _require(end <= value(plan.blocks[block].nbytes), f"{name} reaches past the end of {block}")
        alive[block][:] = [entry for entry in alive[block] if lives[entry[0]].overlaps(lives[name])]
        for other, other_start, other_end in alive[block]:
            _require(min(end, other_end) <= max(start, other_start), f"{name} overlaps {other} while both are alive")
        alive[block].append((name, start, end))
