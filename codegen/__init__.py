"""The Program, and everything that is a function of it alone: planning, verification and printing."""

from .planner import plan
from .printer import print_cpp
from .program import Program
from .verifier import verify_plan, verify_program


def generate(program: Program, *, replay: bool) -> str:
    """Returns the C++ wrapper of a Program."""
    verify_program(program)
    plans = plan(program, replay=replay)
    for each in plans:
        verify_plan(each)
    return print_cpp(program, plans)
