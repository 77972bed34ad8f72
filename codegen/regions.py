"""Chooses the runs of steps that are replayed as one graph.

A kernel of ours can be re-pointed at any address before a replay. A library op cannot, so inside a region it may
touch only memory that stays put: the arena, parameters, and the results of other library ops of that region. A small
operand that moves is staged through the arena by a copy; a large one leaves its op outside the region.

A training loop is different. It frees all that a step has allocated, so the allocator gives the next step's large
tensors the same addresses. These become part of what a recording is found by.
"""

import dataclasses
import math
from collections.abc import Iterator

from . import program as p
from .expr import apply
from .lifetimes import is_library_op, lifetimes, private_buffers, prologue_length, typical

COPY_BLOCK = 4096  # bytes that one program of the copy kernel moves
STAGING_LIMIT = 4 << 20  # copying more takes longer than launching the op from the host
_STEADY = 1 << 20  # larger blocks have a pool of their own, where the losses that a loop keeps do not shift them
_TRAINING_COPY, _TRAINING_SLACK = 16 << 20, 64 << 20
_BRIEF = 32 << 20  # bytes that the GPU moves while the host issues an average step
SHORTEST_REGION = 3  # a graph launch costs about as much as two plain ones


def copy(program: p.Program, target: p.View, source: p.View, device: int) -> p.Launch:
    """Copies the bytes that `source` spans. The kernel's parameters are target, source, count, then nulls."""
    count = source.nbytes
    ends = (p.View(view.storage, "uint8", (count,), (1,), view.offset) for view in (target, source))
    grid = (apply("floordiv", count + COPY_BLOCK - 1, COPY_BLOCK), 1, 1)
    kernel = program.kernels[program.copy_kernels[device]]
    return p.Launch(kernel.name, (*ends, count, *[None] * (len(kernel.params) - 3)), grid)


def is_host_bound(program: p.Program) -> bool:
    work = [step for step in p.walk(program.steps, program.hints) if isinstance(step, p.Launch | p.Op)]
    touched = (program.storages[name].nbytes for step in work for name in p.touched_by(step))
    return sum(typical(program, nbytes) for nbytes in touched) <= _BRIEF * len(work)


def _with_seeds_first(steps: tuple[p.Step, ...]) -> tuple[p.Step, ...]:
    """Drawing seeds cannot be recorded. It needs no operand, so it can pass steps that leave the generator alone."""
    done: list[p.Step] = []
    pending: list[p.Step] = []
    for step in steps:
        if isinstance(step, p.Op) and step.name == "aten::randint":
            declared = [p.Declare(view.storage) for view in p.views_in(step)]
            if declared and pending[-len(declared) :] == declared:
                del pending[-len(declared) :]
                done += [*declared, step]
                continue
        pending.append(step)
        if not (p.only_launches(step) or is_library_op(step) or isinstance(step, p.Declare | p.Expect)):
            done += pending
            pending = []
    return *done, *pending


class _Regions:
    def __init__(self, program: p.Program, largest: float) -> None:
        self.program = program
        self.pins = program.trains and is_host_bound(program)
        (self.device,) = program.gpus
        self.steps = program.steps
        self.storages = dict(program.storages)
        self.lives = lifetimes(program.steps, program.outputs)
        self.private = private_buffers(program, largest)
        self.layouts = {step.view.storage: step.view for step in self.steps if isinstance(step, p.Expect)}
        self.makers = {name: at for at, step in enumerate(self.steps) for name in p.bound_by(step)}
        self.sizes = {name: typical(program, storage.nbytes) for name, storage in self.storages.items()}
        self.outside = {at for at, step in enumerate(self.steps) if not self._recordable(step)}

    def _recordable(self, step: p.Step) -> bool:
        if p.only_launches(step):
            return True
        if is_library_op(step):
            return all(self.storages[view.storage].device == self.device for view in p.views_in(step))
        return isinstance(step, p.Declare) or (isinstance(step, p.Expect) and step.view.storage in self.makers)

    def _inside(self, at: int) -> bool:
        step = self.steps[at]
        return at not in self.outside and not (
            isinstance(step, p.Expect) and self.makers[step.view.storage] in self.outside
        )

    def _runs(self) -> Iterator[range]:
        """A region allocates before its first step and frees after its last; it ends before that costs much memory."""
        shared = {name for name in self.lives if name not in self.private}
        slack = max(sum(self.sizes[name] for name in shared) // 32, _TRAINING_SLACK if self.pins else 1 << 20)
        born, dead = [0] * (len(self.steps) + 1), [0] * (len(self.steps) + 1)
        for name in shared:
            storage, life = self.storages[name], self.lives[name]
            stays_in_pool = name in self.makers and life.last < len(self.steps) and self._inside(self.makers[name])
            if not storage.stable and not stays_in_pool:
                born[life.first] += self.sizes[name] * (storage.origin is not p.Origin.INPUT)
                dead[life.last] += self.sizes[name]
        start, held, overlap = 0, 0, 0
        for at, step in enumerate(self.steps):
            overlap = min(held, overlap + born[at])
            if not self._inside(at):
                yield range(start, at)
                start, held, overlap = at + 1, 0, 0
                continue
            if overlap > slack and not isinstance(step, p.Expect):
                yield range(start, at)
                start, held, overlap = at, 0, 0
            held += dead[at]
        yield range(start, len(self.steps))

    def _escapes(self, name: str, run: range) -> bool:
        return self.lives[name].last >= run.stop

    def _moves(self, name: str, run: range) -> bool:
        if name in self.makers:
            return self.makers[name] not in run or self._escapes(name, run)
        return name not in self.private and not self.storages[name].stable

    def _to_stage(self, step: p.Step, run: range) -> list[p.View]:
        moving = (view for view in p.views_in(step) if self._moves(view.storage, run))
        return [view for view in moving if not (self.pins and self.sizes[view.storage] > _STEADY)]

    def _fits(self, step: p.Step, run: range) -> bool:
        moving = self._to_stage(step, run)
        escaping = [name for name in p.bound_by(step) if self._escapes(name, run)]
        if any(name not in self.layouts for name in escaping):
            return False
        copied = moving + [self.layouts[name] for name in escaping]
        if copied and self.device not in self.program.copy_kernels:
            return False
        limit = _TRAINING_COPY if self.pins else STAGING_LIMIT
        return all(typical(self.program, view.nbytes) <= limit for view in copied) and all(
            self._is_dense(view) for view in self._overwritten(step) if view in moving
        )

    def _is_dense(self, view: p.View) -> bool:
        sizes, strides = ([typical(self.program, each) for each in part] for part in (view.sizes, view.strides))
        return math.prod(sizes) == 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))

    @staticmethod
    def _overwritten(step: p.Step) -> list[p.View]:
        return [step.args[index] for index in step.overwrites] if isinstance(step, p.Op) else []

    def choose(self) -> list[range]:
        """Leaving one op out can make a neighbour's result escape, so this repeats until nothing changes."""
        while True:
            runs, leave = [run for run in self._runs() if run], set[int]()
            for run in runs:
                work = p.walk(self.steps[run.start : run.stop], self.program.hints)
                if sum(isinstance(step, p.Launch | p.Op) for step in work) < SHORTEST_REGION:
                    leave.update(run)
                leave.update(at for at in run if is_library_op(self.steps[at]) and not self._fits(self.steps[at], run))
            if not leave:
                return runs
            self.outside |= leave

    def _buffer_like(self, view: p.View, name: str) -> p.View:
        self.storages[name] = p.Storage(name, p.Origin.BUFFER, self.device, view.nbytes)
        return dataclasses.replace(view, storage=name, offset=0, whole=False)

    def rewrite(self, runs: list[range]) -> p.Program:
        kept: dict[str, p.View] = {}  # an escaping result, and the buffer that takes its place

        def rename(view: p.View) -> p.View:
            if view.storage not in kept:
                return view
            return kept[view.storage] if view.whole else dataclasses.replace(view, storage=kept[view.storage].storage)

        def staged(at: int, run: range) -> Iterator[p.Step]:
            step = self.steps[at]
            if isinstance(step, p.Expect) and self._escapes(step.view.storage, run):
                buffer = self._buffer_like(step.view, f"{step.view.storage}_kept")
                kept[step.view.storage] = buffer
                yield from (step, p.Declare(buffer.storage), copy(self.program, buffer, step.view, self.device))
                return
            moving = self._to_stage(step, run) if is_library_op(step) else []
            stand_ins = {
                view: self._buffer_like(view, f"staged{at}_{n}") for n, view in enumerate(dict.fromkeys(moving))
            }
            written = self._overwritten(step)
            for view, stand_in in stand_ins.items():
                yield p.Declare(stand_in.storage)
                if moving.count(view) > written.count(view):
                    yield copy(self.program, stand_in, rename(view), self.device)
            yield p.map_views(step, lambda view: stand_ins.get(view) or rename(view))
            for view in written:
                if view in stand_ins:
                    yield copy(self.program, rename(view), stand_ins[view], self.device)

        steps: list[p.Step] = []
        done = 0
        for run in runs:
            steps += p.map_views(self.steps[done : run.start], rename)
            steps.append(p.Region(tuple(step for at in run for step in staged(at, run))))
            done = run.stop
        steps += p.map_views(self.steps[done:], rename)
        outputs = p.map_views(self.program.outputs, rename)
        return dataclasses.replace(self.program, storages=self.storages, steps=tuple(steps), outputs=outputs)


def with_regions(program: p.Program, largest: float = math.inf) -> p.Program | None:
    """The Program with its replayable runs wrapped in Regions, or None if it has none.

    The arena will hold no buffer above the `largest` size.
    """
    if len(program.gpus) != 1:
        return None
    start = prologue_length(program)
    steps = *program.steps[:start], *_with_seeds_first(program.steps[start:])
    regions = _Regions(dataclasses.replace(program, steps=steps), largest)
    runs = regions.choose()
    return regions.rewrite(runs) if runs else None
