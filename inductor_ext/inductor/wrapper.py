"""The wrapper-codegen subclass that Inductor writes its schedule into.

It keeps Inductor's own lines whole, so a graph that a Program cannot express still gets the stock wrapper.
"""

import contextlib
import contextvars
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.convert_frame import compile_lock
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, SubgraphPythonWrapperCodegen
from torch._inductor.virtualized import V

from ..errors import FallbackError, FallbackReason
from . import cpu_kernels, sources
from .schedule import MixOrderFinish, Schedule, ZeroFill


@dataclasses.dataclass(frozen=True)
class Handling:
    finish: Callable[[Schedule], Any]  # returns what the graph is compiled to, or raises FallbackError
    strict: bool
    edits: sources.Edits
    prefix: str = ""  # of the kernels' names


class Finished(BaseException):
    """Carries the result past the rest of Inductor, which would write it to a file and import that."""


_handling: contextvars.ContextVar[Handling] = contextvars.ContextVar("handling")


class _Recorder(PythonWrapperCodegen):
    def __init__(self, *args: Any, outer: Schedule | None = None) -> None:
        self.schedule = Schedule(V.graph, outer)
        self.meaning: Any = None  # what the raw text being written stands for
        super().__init__(*args)

    @staticmethod
    def create(is_subgraph: bool, name: str | None, parent: Any, *rest: Any, **more: Any) -> Any:
        return _SubgraphWrapper(name, parent, *rest, outer=parent.schedule, **more) if is_subgraph else Wrapper()

    def writeline(self, line: Any) -> None:
        scheduler = getattr(V.graph, "scheduler", None)
        self.schedule.add(
            self.meaning if isinstance(line, str) and self.meaning else line, scheduler and scheduler.current_node
        )
        super().writeline(line)

    @contextlib.contextmanager
    def raw_text_means(self, meaning: Any) -> Iterator[None]:
        outer, self.meaning = self.meaning, meaning
        try:
            yield
        finally:
            self.meaning = outer

    def generate_workspace_allocation(self, ws: Any) -> None:
        with self.raw_text_means(ZeroFill(ws.get_name())):
            super().generate_workspace_allocation(ws)

    def write_provenance_debug_handle(self, *args: Any, **kwargs: Any) -> None:
        """Comments only."""

    def register_alignment_check_inputs(self) -> None:
        """Inputs are realigned before the first step, not in the midst of the schedule."""

    def defines_triton_kernels_as_code(self) -> bool:
        return False

    def define_kernel(self, kernel_name: str, kernel_body: str, *args: Any, **kwargs: Any) -> None:
        """A definition is a call to `async_compile`, which is made here to our own compilers."""
        super().define_kernel(kernel_name, kernel_body, *args, **kwargs)
        handling = _handling.get()

        def triton(function_name: str, source: str, device_str: str = "cuda") -> Any:
            if device_str != "cuda":
                raise FallbackError(FallbackReason.KERNEL, f"{kernel_name} is a Triton kernel for {device_str}")
            from .triton_kernels import TritonKernel

            return TritonKernel(handling.prefix + kernel_name, function_name, source, handling.edits)

        def cpp_pybinding(argument_types: list[str], source: str) -> Any:
            return cpu_kernels.describe(handling.prefix + kernel_name, argument_types, source)

        compilers = types.SimpleNamespace(triton=triton, cpp_pybinding=cpp_pybinding)
        kernels = self.schedule.kernels
        if not kernel_body.lstrip().startswith(tuple(f"async_compile.{name}(" for name in vars(compilers))):
            kernels[kernel_name] = FallbackError(FallbackReason.KERNEL, f"{kernel_name} is neither Triton nor C++")
            return
        try:
            kernels[kernel_name] = eval(kernel_body, {"async_compile": compilers})
        except FallbackError as error:
            kernels[kernel_name] = error


class _SubgraphWrapper(_Recorder, SubgraphPythonWrapperCodegen):
    pass


class Wrapper(_Recorder):
    def generate(self, is_inference: bool) -> Any:
        handling = _handling.get()
        try:
            raise Finished(handling.finish(self.schedule))
        except FallbackError as error:
            if handling.strict:
                raise
            reason, detail, source = error.fallback
            self.header.writeline("from inductor_ext.status import note_fallback")
            self.header.writeline(f"note_fallback{(reason.value, detail, source)!r}")
            return super().generate(is_inference)


class _MixOrderScheduling(TritonScheduling):
    """A mix-order reduction ends in raw text. This says what the text does."""

    def _generate_kernel_code_for_mix_order_reduction(self, *args: Any, for_benchmark: bool, **kwargs: Any) -> Any:
        result = super()._generate_kernel_code_for_mix_order_reduction(*args, for_benchmark=for_benchmark, **kwargs)
        if not for_benchmark:
            kernel = result[0] if len(result) == 3 else args[0]
            self._finish.kernel, self._finish.workspace = kernel, result[-2]
        return result

    def _codegen_mix_order_reduction(self, node1: Any, node2: Any) -> Any:
        self._finish = MixOrderFinish()
        for reduction in self._split_mix_order_reduction_epilogue(node2)[0]:
            if reduction.node._split_size:
                first_stage = reduction.get_outputs()[0]
                self._finish.renamed[first_stage.get_name()] = first_stage.users[0].node.get_outputs()[0].get_name()
        with V.graph.wrapper_code.raw_text_means(self._finish):
            return super()._codegen_mix_order_reduction(node1, node2)


def _with_mix_order(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def scheduling(scheduler: Any) -> Any:
        made = make(scheduler)
        if type(getattr(made, "_triton_scheduling", None)) is TritonScheduling:
            made._triton_scheduling = _MixOrderScheduling(scheduler)
        return made

    return scheduling


@contextlib.contextmanager
def installed(handling: Handling) -> Iterator[None]:
    """Stands in for the stock wrapper during one compile. Every compile that Dynamo starts holds the same lock."""
    with compile_lock:
        common.init_backend_registration()
        stock = {device: common.device_codegens[device] for device in ("cpu", "cuda")}
        token = _handling.set(handling)
        try:
            for device, entry in stock.items():
                scheduling = _with_mix_order(entry.scheduling)
                common.device_codegens[device] = dataclasses.replace(
                    entry, wrapper_codegen=Wrapper, scheduling=scheduling
                )
            yield
        finally:
            common.device_codegens.update(stock)
            _handling.reset(token)
