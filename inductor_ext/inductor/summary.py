"""What `explain` and the logs say of one Program."""

from collections.abc import Sequence

from ..codegen import program as p
from ..codegen.lifetimes import typical
from ..codegen.planner import REPLAY_ARENA_LIMIT, Plan
from ..codegen.regions import with_regions
from ..report import GraphSummary
from ..wrappers import build
from . import workers


def _launches(program: p.Program, steps: tuple[p.Step, ...]) -> list[str]:
    return [
        step.kernel if isinstance(step, p.Launch) else step.name
        for step in p.walk(steps, program.hints)
        if isinstance(step, p.Launch | p.Op)
    ]


def _replay(program: p.Program, plan: Plan, enabled: bool) -> str:
    regions = [step for step in plan.program.steps if isinstance(step, p.Region)]
    if regions:
        rest = tuple(step for step in plan.program.steps if not isinstance(step, p.Region))
        outside = dict.fromkeys(_launches(program, rest))
        return f"yes, as {len(regions)} graph{'s' * (len(regions) > 1)}" + (
            f", around {', '.join(outside)}" if outside else ""
        )
    if len(program.gpus) != 1:
        return "no, it uses several GPUs" if program.gpus else "no, it runs on the CPU"
    if not enabled:
        return "no, cuda_graphs is off"
    if with_regions(program):
        return f"no, it would take over {REPLAY_ARENA_LIMIT >> 20} MB more"
    return "no, it has no run of launches long enough to gain"


def summarise(program: p.Program, plans: Sequence[Plan], source: str, replay: bool) -> GraphSummary:
    plan = next(each for each in plans if typical(program, each.condition))
    steps = plan.program.steps
    return GraphSummary(
        kind=program.name,
        launches=len(_launches(program, steps)),
        python_ops=tuple(
            dict.fromkeys(s.name for s in p.walk(steps) if isinstance(s, p.Op) and s.kind is p.OpKind.PYTHON)
        ),
        arena_bytes=sum(
            typical(program, block.nbytes) for block in plan.blocks.values() if block.name.startswith("arena")
        ),
        recordings=sum(isinstance(step, p.Region) for step in steps),
        replay=_replay(program, plan, replay),
        code=str(build.wrapper_source(workers.cache(), source)),
    )
