"""The entry point that `torch.compile(backend="inductor_ext")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .inductor import anticipation

if TYPE_CHECKING:
    from torch.fx import GraphModule

anticipation.install()


def backend(
    graph: "GraphModule",
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    from .inductor.entry import compile_graph

    return compile_graph(graph, example_inputs, mode, options or {})
