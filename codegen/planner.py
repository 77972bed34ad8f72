"""Gives every buffer a place, and decides when memory is taken and given back."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from . import program as p
from .expr import Expr, apply
from .lifetimes import Lifetime, lifetimes, private_buffers, prologue_length, typical
from .packing import packed
from .regions import is_host_bound, with_regions

REPLAY_ARENA_LIMIT = 64 << 20  # what replay may hold between calls, or add to the peak of one
_BULKY = 8 << 20
_HUGE = 128 << 20
SMALL_ARENA = 1 << 20  # always worth one allocation, whatever it adds to the peak


@dataclass(frozen=True)
class Block:
    """One allocation. A call that replays takes one `scratch` block, which stays at one address."""

    name: str
    device: int
    nbytes: Expr
    scratch: bool = False


class Place(NamedTuple):
    block: str
    offset: Expr = 0


@dataclass(frozen=True)
class Plan:
    program: p.Program  # with its Allocate, Release and Region steps
    blocks: Mapping[str, Block]
    places: Mapping[str, Place]
    condition: Expr = 1  # a call takes the first plan whose condition holds


def plan(program: p.Program, *, replay: bool) -> tuple[Plan, ...]:
    """A plan that replays where that pays, and one with plain launches unless the first serves every call."""
    recorded = with_regions(program) if replay else None
    first = _Planner(recorded).for_replay() if recorded else None
    if first and not typical(program, first.condition) and is_host_bound(program):
        # A few large buffers, such as logits, should not cost the rest its replay.
        around = with_regions(program, _BULKY)
        first = _Planner(around, _BULKY).for_replay() if around else first
    if recorded and first and first.condition == 0 and not program.trains:
        first = _Planner(recorded).for_large_replay()
    if first and first.condition != 0:
        return (first,) if first.condition == 1 else (first, _Planner(program).plain())
    return (_Planner(program).plain(),)


class _Planner:
    def __init__(self, program: p.Program, largest: float = math.inf) -> None:
        self.program = program
        flat = tuple(s for step in program.steps for s in (step.steps if isinstance(step, p.Region) else (step,)))
        self.length = len(flat) + 1
        self.lives = lifetimes(flat, program.outputs)
        self.sizes = {name: typical(program, program.storages[name].nbytes) for name in self.lives}
        private = private_buffers(program, largest)
        self.private = [name for name in self.lives if name in private]
        self.blocks: dict[str, Block] = {}
        self.places: dict[str, Place] = {}

    def for_replay(self) -> Plan:
        (device,) = self.program.gpus
        arena = self._place_in_arena(device, *self._packed(self._private_on(device)), scratch=True)
        return dataclasses.replace(self._finish(), condition=apply("le", arena.nbytes, REPLAY_ARENA_LIMIT))

    def for_large_replay(self) -> Plan | None:
        """An arena too large to keep is taken for each call. Its address is part of what a recording is found by.

        Where a large result follows the last region, the arena is given back before it. None if the peak would still
        rise by much.
        """
        (device,) = self.program.gpus
        steps = self.program.steps
        regions = [step for step in steps if isinstance(step, p.Region)]
        after = list(itertools.takewhile(lambda step: step is not regions[-1], reversed(steps)))

        def ending_at(end: int) -> tuple[int, dict[str, Expr], Expr]:
            inside = [name for name in self._private_on(device) if self.lives[name].last < end]
            offsets, nbytes = self._packed(inside)
            rest = self._usage(device, self.lives.keys() - set(inside))
            return max(typical(self.program, nbytes) + max(rest[:end]), *rest), offsets, nbytes

        peak, offsets, nbytes = min(map(ending_at, (self.length, self.length - 1 - len(after))), key=lambda x: x[0])
        pooled = [name for region in regions for step in region.steps for name in p.bound_by(step)]
        if max(peak - max(self._usage(device, self.lives)), *self._usage(device, pooled)) > REPLAY_ARENA_LIMIT:
            return None
        self._place_in_arena(device, offsets, nbytes)
        self.blocks["lane"] = Block("lane", device, 0, scratch=True)
        return self._finish()

    def plain(self) -> Plan:
        for device in sorted({self.program.storages[name].device for name in self.private}):
            private = self._private_on(device)
            offsets, nbytes = self._packed(private)
            usage = self._usage(device, self.lives)
            rest = self._usage(device, self.lives.keys() - set(private))
            if typical(self.program, nbytes) + max(rest) <= max(usage) * 1.03 + SMALL_ARENA:
                self._place_in_arena(device, offsets, nbytes)
            else:
                self._place_in_stages(device, private, usage)
        return self._finish()

    def _private_on(self, device: int) -> list[str]:
        return [name for name in self.private if self.program.storages[name].device == device]

    def _usage(self, device: int, names: Iterable[str]) -> list[int]:
        """The bytes alive at each step, if every storage is freed at its last use."""
        change = [0] * (self.length + 1)
        for name in names:
            storage = self.program.storages[name]
            if storage.device == device and not storage.stable:
                change[0 if storage.origin is p.Origin.INPUT else self.lives[name].first] += self.sizes[name]
                change[self.lives[name].last + 1] -= self.sizes[name]
        return list(itertools.accumulate(change))

    def _packed(self, names: list[str]) -> tuple[dict[str, Expr], Expr]:
        largest_first = sorted(names, key=lambda name: -self.sizes[name])
        return packed({name: (self.program.storages[name].nbytes, self.lives[name]) for name in largest_first})

    def _place_in_arena(
        self, device: int, offsets: Mapping[str, Expr], nbytes: Expr, *, scratch: bool = False
    ) -> Block:
        name = "arena" if device == p.CPU else f"arena{device}"
        self.places.update({each: Place(name, offset) for each, offset in offsets.items()})
        self.blocks[name] = Block(name, device, nbytes, scratch)
        return self.blocks[name]

    def _place_in_stages(self, device: int, names: list[str], usage: list[int]) -> None:
        """A buffer inherits a dead one of its size if holding that in between does not raise the peak."""
        peak = max(usage)
        idle_from: dict[Expr, dict[str, int]] = defaultdict(dict)
        for name in names:
            nbytes, (first, last) = self.program.storages[name].nbytes, self.lives[name]
            free = [(since, block) for block, since in idle_from[nbytes].items() if since <= first]
            since, block = max(free, default=(0, name))
            if block != name and max(usage[since:first], default=0) + self.sizes[name] <= peak:
                usage[since:first] = [used + self.sizes[name] for used in usage[since:first]]
            else:
                block = name
                self.blocks[name] = Block(name, device, nbytes)
            self.places[name] = Place(block)
            idle_from[nbytes][block] = last + 1

    def _finish(self) -> Plan:
        program = self.program
        for name in self.lives:
            storage = program.storages[name]
            if storage.origin is p.Origin.BUFFER and name not in self.places:
                self.blocks[name] = Block(name, storage.device, storage.nbytes)
                self.places[name] = Place(name)
        scratch = [block.name for block in self.blocks.values() if block.scratch]
        kept = {self._holder(view.storage) for view in p.views_in(program.outputs)}
        kept.update(name for name in program.inputs if program.storages[name].stable)
        kept.update(step.view.storage for step in program.steps if isinstance(step, p.Expect) and step.write_back)
        start = prologue_length(program)
        steps = (
            *program.steps[:start],
            *map(p.Allocate, scratch),
            *self._schedule(program.steps[start:], kept | set(scratch), set(scratch)),
        )
        return Plan(dataclasses.replace(program, steps=steps), self.blocks, self.places)

    def _holder(self, storage: str) -> str:
        return self.places[storage].block if storage in self.places else storage

    def _schedule(self, steps: tuple[p.Step, ...], kept: set[str], ready: set[str]) -> tuple[p.Step, ...]:
        """Adds Allocate before a block's first use, unless it is `ready`, and Release after its last, unless `kept`."""
        lives: dict[str, Lifetime] = {}
        for name, life in lifetimes(steps).items():
            known = lives.setdefault(self._holder(name), life)
            lives[self._holder(name)] = Lifetime(min(known.first, life.first), max(known.last, life.last))
        starting, ending = defaultdict(list), defaultdict(list)
        for name, life in lives.items():
            starting[life.first].append(name)
            ending[life.last].append(name)
        fresh = self.blocks.keys() - ready
        scheduled: list[p.Step] = []
        for at, step in enumerate(steps):
            local = self._local_to(step) & set(starting[at]) & set(ending[at]) - kept
            scheduled += [p.Allocate(name) for name in starting[at] if name in fresh and name not in local]
            scheduled.append(self._schedule_inside(step, (lives.keys() | kept) - local) if p.bodies(step) else step)
            scheduled += [p.Release(name) for name in ending[at] if name not in kept and name not in local]
        declared = (step.storage for step in p.walk(steps) if isinstance(step, p.Declare))
        returned_untouched = [name for name in declared if name in fresh and name not in lives]
        return (*self._largest_first(scheduled), *map(p.Allocate, returned_untouched))

    def _largest_first(self, steps: list[p.Step]) -> Iterator[p.Step]:
        """A small block would split the allocator's free memory that a huge one, just after it, could have had."""

        def frees_nothing(step: p.Step) -> bool:
            return isinstance(step, p.Allocate | p.Declare) or p.only_launches(step)

        def rank(step: p.Step) -> int:
            nbytes = typical(self.program, self.blocks[step.block].nbytes) if isinstance(step, p.Allocate) else 0
            return -nbytes if nbytes > _HUGE else 0

        for _, run in itertools.groupby(steps, frees_nothing):
            yield from sorted(run, key=rank)

    @staticmethod
    def _local_to(step: p.Step) -> set[str]:
        """What a nested body can take and give back by itself. A region cannot allocate: a replay skips its body."""
        made: Counter[str] = Counter()
        for body in p.bodies(step):
            made.update({name for each in p.walk(body) for name in p.bound_by(each)})
            if not isinstance(step, p.Region):
                made.update(each.storage for each in p.walk(body) if isinstance(each, p.Declare))
        return {name for name, count in made.items() if count == 1}

    def _schedule_inside(self, step: p.Step, outer: set[str]) -> p.Step:
        return p.map_bodies(step, lambda body: self._schedule(body, outer, outer))
