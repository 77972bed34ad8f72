"""What `explain` finds: data for programs, and a table when printed."""

import collections
import dataclasses
import enum
import io
import os
from typing import NamedTuple

from .errors import Fallback


class Loss(enum.Enum):
    CONDITION = "its condition is false"
    ORDER = "it comes later in the order"
    SLOWER = "it was not the fastest"
    DEVICE = "other device"
    DISABLED = "switched off"
    ABSENT = "cannot run here"


class Verdict(NamedTuple):
    name: str
    reason: Loss
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.detail or self.reason.value}"


class Decision(NamedTuple):
    op: str
    source: str  # the user's line, as "file:line: code"
    winner: str
    losers: tuple[Verdict, ...] = ()

    @property
    def candidates(self) -> list[str]:
        return [self.winner, *(each.name for each in self.losers)]

    def __str__(self) -> str:
        return f"{self.op} at {self.source or 'no line'}: {self.winner}" + "".join(f"; {each}" for each in self.losers)


class GraphSummary(NamedTuple):
    kind: str  # "inference", "forward" or "backward"
    launches: int  # of kernels and ops
    python_ops: tuple[str, ...]
    arena_bytes: int
    recordings: int  # the runs of launches that are replayed, each as one graph
    replay: str  # what is not replayed, and why
    code: str  # the generated C++ file


@dataclasses.dataclass(eq=False)
class Report:
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    graphs: list[GraphSummary] = dataclasses.field(default_factory=list)
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)
    timings: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)  # seconds, by op and candidate
    options: dict[str, object] = dataclasses.field(default_factory=dict)

    def winners(self, op: str = "") -> collections.Counter[str]:
        """How many calls each candidate won, among the ops whose name contains `op`."""
        return collections.Counter(each.winner for each in self.decisions if op in each.op)

    def __str__(self) -> str:
        from rich.console import Console
        from rich.table import Table

        console = Console(
            file=(text := io.StringIO()), width=160, markup=False, emoji=False, highlight=False, color_system=None
        )
        if self.decisions:
            table = Table("op", "source", "calls", "winner", "others", box=None, pad_edge=False)
            for each, count in collections.Counter(self.decisions).items():
                where = os.path.basename(each.source.partition(": ")[0])
                table.add_row(each.op, where, str(count), each.winner, "\n".join(map(str, each.losers)))
            console.print(table)
        lines = [
            f"{op}: " + ", ".join(f"{name} {time * 1e6:.1f} µs" for name, time in times.items())
            for op, times in self.timings.items()
        ]
        for graph in self.graphs:
            lines.append(f"{graph.kind} graph: {graph.launches} launches, an arena of {graph.arena_bytes} bytes")
            lines += [
                f"  replay: {graph.replay}",
                *(f"  calls Python: {op}" for op in graph.python_ops),
                f"  code: {graph.code}",
            ]
        lines += [f"fallback: {each}" for each in self.fallbacks]
        return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), *lines]) or "no graph was compiled"
