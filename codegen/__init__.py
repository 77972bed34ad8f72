"""The Program, and everything that is a function of it alone: planning, verification and printing."""

from .planner import Plan, plan
from .printer import print_cpp
from .program import Program
from .verifier import verify_plan, verify_program


def generate(program: Program, *, replay: bool) -> tuple[tuple[Plan, ...], str]:
    """Returns a Program's plans, and the C++ wrapper that carries them out."""
    verify_program(program)
    plans = plan(program, replay=replay)
    for each in plans:
        verify_plan(each)
    return plans, print_cpp(program, plans)
