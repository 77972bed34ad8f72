"""The entry point that `torch.compile(backend="inductor_ext")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import options as option_set

if TYPE_CHECKING:
    from torch.fx import GraphModule


def backend(
    graph: "GraphModule",
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    from .inductor import compile as compiler
    from .inductor import settings

    ours, inductors = option_set.split(options or {})
    return compiler.compile_graph(graph, example_inputs, option_set.resolve(ours), settings.patches(mode, inductors))
