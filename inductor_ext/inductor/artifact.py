"""A compiled graph as one library, and the way from that to a function."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._inductor.output_code import OutputCode

from . import generators, host, workers  # noqa: F401  (a cached library may call the generators' ops)

# So that a later graph takes these axes as dynamic from the start.
_mark_dynamic = getattr(runtime_wrappers, "maybe_mark_dynamic_helper", None) or (
    runtime_wrappers.mark_dynamo_propagated_dynamic_indices
)


@dataclasses.dataclass(frozen=True)
class Artifact:
    name: str
    library: bytes
    uses_gpu: bool
    uses_native: bool = False
    constants: tuple[torch.Tensor, ...] = ()  # the Program's last inputs
    # Set if the graph can be called without AOTAutograd's wrapper: the inputs whose version that would have bumped.
    versioned_inputs: tuple[int, ...] | None = None
    overwritten: tuple[int, ...] = ()  # saved tensors whose memory a backward pass reuses
    dynamic_outputs: tuple[tuple[int, set[int]], ...] = ()  # and the axes that the wrapper would have marked

    def load(self) -> tuple[Callable[[list[Any]], Any], Callable[..., Any]]:
        """The function that takes a list and empties it, and the one that stands in for AOTAutograd's wrapper."""
        if self.uses_native:
            from . import foreign

            foreign.start()
        path = workers.cache().file(self.name, lambda draft: draft.write_bytes(self.library))
        loader = host.gpu_loader() if self.uses_gpu else 0
        boxed, plain = host.adapter().load(os.fsencode(path), self.constants, loader, self.versioned_inputs or ())

        def marking(*args: Any) -> Any:
            outputs = plain(*args)
            for index, axes in self.dynamic_outputs:
                _mark_dynamic(outputs[index], axes)
            return outputs

        return boxed, marking if self.dynamic_outputs else plain


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    memory = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class Code(OutputCode):
    """An Artifact in the form that AOTAutograd calls, and stores."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__()
        self._boxed_call = True
        self.artifact = artifact
        self.boxed, self.unwrapped = artifact.load()

    def __call__(self, inputs: list[Any]) -> Any:
        if self.artifact.overwritten and torch._C._autograd._get_current_graph_task_keep_graph():
            for index in self.artifact.overwritten:
                inputs[index] = _copy(inputs[index])
        return self.boxed(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.artifact,)

    def post_compile(self, example_inputs: Sequence[Any], constants: Any, graph_kwargs: Any) -> None:
        """It is ready as it is."""


class Deferred(OutputCode):
    """A backward pass, which is compiled when it is first needed."""

    def __init__(self, compile_now: Callable[[], Any]) -> None:
        super().__init__()
        self._boxed_call = True
        self.compile_now: Callable[[], Any] | None = compile_now
        self.code: Any = None
        self.then: Callable[[], None] | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        if not self.code:
            with torch._dynamo.convert_frame.compile_lock:
                if self.compile_now:
                    self.code, self.compile_now = self.compile_now(), None
                    if then := self.then:
                        self.then = None
                        then()
        return self.code(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.code.artifact,)
