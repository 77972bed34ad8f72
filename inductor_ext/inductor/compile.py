"""Takes a Dynamo graph through AOTAutograd and Inductor to our wrapper."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import compile_fx
from torch._inductor.exc import InductorError
from torch._logging import trace_structured
from torch.fx import GraphModule

from .. import status
from ..codegen.text import describe
from ..errors import FallbackError, FallbackReason
from ..options import Options
from ..wrappers import build
from ..wrappers.cache import digest
from . import artifact, calling, host, lowering, repairs, wrapper
from .schedule import Schedule

log = logging.getLogger(__name__)


@functools.cache
def _own_digest() -> str:
    """Any change to this package changes what it generates, also where its version stays the same."""
    package = Path(__file__).parent.parent
    folders = (package, package / "codegen", package / "wrappers")
    files = {file.resolve() for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".h", ".cpp")}
    return digest(*sorted(file.read_bytes() for file in files))


@contextlib.contextmanager
def _cache_tag(tag: str) -> Iterator[None]:
    """Inductor's and AOTAutograd's cache keys ignore the backend, but not this."""
    current = torch.compiler.config.cache_key_tag
    with torch.compiler.config.patch(cache_key_tag=current if current.endswith(tag) else current + tag):
        yield


class _Compiler:
    """Compiles the forward graph now, and the backward graph when it is first needed."""

    def __init__(self, options: Options, dynamo_inputs: int) -> None:
        self.options = options
        self.dynamo_inputs = dynamo_inputs
        self.tag = f":inductor_ext:{digest(_own_digest(), repr(options))}"
        self.saved_parameters: set[str] = set()

    def __call__(self, graph: GraphModule, example_inputs: Sequence[Any], **kwargs: Any) -> Any:
        if kwargs.get("is_backward"):
            kind, stable = "backward", calling.inputs_named(graph, self.saved_parameters)
        else:
            kind, stable = "inference" if kwargs.get("is_inference") else "forward", set(kwargs["static_input_idxs"])
            self.saved_parameters = calling.outputs_that_view(graph, stable)
        versioned = calling.versioned_inputs(self.dynamo_inputs, len(example_inputs)) if kind == "inference" else None
        finish = functools.partial(self._finish, kind, stable, versioned)
        with _cache_tag(self.tag), wrapper.installed(finish, strict=self.options.strict), repairs.applied():
            try:
                return compile_fx.compile_fx_inner(graph, example_inputs, **kwargs)
            except InductorError as error:
                if isinstance(error.inner_exception, FallbackError):
                    raise error.inner_exception from None
                raise

    def _finish(self, kind: str, stable: set[int], versioned: tuple[int, ...] | None, schedule: Schedule) -> str:
        program, constants = lowering.lower(schedule, kind, stable)
        made = artifact.Artifact.of(program, constants, versioned, replay=self.options.cuda_graphs)
        for name, text in (("program", functools.partial(describe, program)), ("wrapper", lambda: made.source)):
            trace_structured("artifact", lambda name=name: {"name": f"inductor_ext_{name}", "encoding": "string"}, payload_fn=text)
            if log.isEnabledFor(logging.DEBUG):
                log.debug("%s:\n%s", name, text())
        if schedule.graph.inputs_to_check:
            schedule.graph.inputs_to_check.clear()  # the Program realigns its inputs, so Inductor need not
        return made.module_text()


def _devices(graph: GraphModule) -> set[str]:
    values = torch.utils._pytree.tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes])
    return {value.device.type for value in values if isinstance(value, torch.Tensor)}


def _obstacle(devices: set[str]) -> FallbackError | None:
    """Why no graph on these devices can use our wrapper."""
    others = devices - {"cpu", "meta"} - (set() if torch.version.hip else {"cuda"})
    if others:
        return FallbackError(FallbackReason.DEVICE, f"the graph runs on {', '.join(sorted(others))}")
    try:
        build.compiler()
    except build.NoCompiler as error:
        return FallbackError(FallbackReason.NO_COMPILER, str(error))
    return None


def compile_graph(
    graph: GraphModule, example_inputs: Sequence[Any], options: Options, patches: Mapping[str, Any]
) -> Callable[..., Any]:
    devices = _devices(graph)
    if obstacle := _obstacle(devices):
        if options.strict:
            raise obstacle
        status.note_fallback(obstacle.fallback.reason.value, obstacle.fallback.detail, "")
        return compile_fx.compile_fx(graph, example_inputs, config_patches=dict(patches))
    host.prepare(gpu="cuda" in devices)
    mutated = calling.mutated_inputs(graph)
    eager = calling.eager_copy(graph) if mutated else None
    compiler = _Compiler(options, len(example_inputs))
    with _cache_tag(compiler.tag), artifact.watch_loads() as loaded:
        compiled = compile_fx.compile_fx(graph, example_inputs, compiler, dict(patches))
    if len(loaded) == 1 and loaded[0].artifact.versioned_inputs is not None:
        compiled = calling.unwrapped(loaded[0].unwrapped, compiled)
    return calling.guard_aliasing(compiled, eager, mutated, example_inputs) if eager else compiled
