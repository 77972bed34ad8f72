"""Inductor's wrapper lines for one graph, each with the node that it was written for."""

import dataclasses
import re
from typing import Any


@dataclasses.dataclass
class ZeroFill:
    workspace: str


@dataclasses.dataclass
class MixOrderFinish:
    """Reduces the partial results that a mix-order kernel left in its workspace."""

    kernel: Any = None
    workspace: str = ""
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)

    def target(self, partial: str) -> str:
        """A reduction that had been split writes the result of its second stage."""
        return self.renamed.get(partial, partial)


class Schedule:
    def __init__(self, graph: Any, outer: "Schedule | None") -> None:
        self.graph = graph
        self.blocks: dict[str, Schedule] = {}  # the repeated blocks that the graph calls
        self.lines: list[tuple[Any, Any]] = []
        # Shared with subgraphs. A kernel that cannot be used is the error to raise if it is called.
        self.kernels: dict[str, Any] = outer.kernels if outer else {}
        self.subgraphs: dict[str, Schedule] = outer.subgraphs if outer else {}
        self.subgraphs[graph.name] = self

    def add(self, line: Any, scheduler_node: Any) -> None:
        self.lines.append((line, scheduler_node))


def source_line(stack_trace: str | None) -> str:
    """The innermost frame of an FX node's stack trace that is not torch's own, as `file:line: code`."""
    frames = re.findall(r'File "([^\n]*)", line (\d+), in [^\n]*\n\s*([^\n]*)', stack_trace or "")
    frames = [frame for frame in frames if "/site-packages/torch/" not in frame[0]] or frames
    return "{}:{}: {}".format(*frames[-1]) if frames else ""


def blame(scheduler_node: Any) -> str:
    for each in scheduler_node.get_nodes() if scheduler_node else ():
        origins = [getattr(each.node, "fx_node", None), *each.node.get_origins()]
        for origin in filter(None, origins):
            if line := source_line(origin.meta.get("stack_trace")):
                return line
    return ""
