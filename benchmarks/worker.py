"""One workload in one mode, in a process of its own. The parent calls its methods through a pipe."""

import collections
import functools
import gc
import itertools
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from .workloads import WORKLOADS, Setting

OURS = "inductor_ext"
STOCK = ("default", "reduce-overhead", "max-autotune")
REFERENCE = "float32"
ROTATION = 64


def _sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    flat = tensor.detach().flatten()
    return flat[:: max(1, len(flat) // count) | 1].float().cpu()


def _call(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return model(x)


class Worker:
    def __init__(self, workload: str, mode: str, device: str) -> None:
        """A workload's name may end in a number of layers, as in bert_b1@120."""
        workload, _, layers = workload.partition("@")
        torch.manual_seed(0)
        self.gpu = device == "cuda"
        self.mode = mode
        self.case = WORKLOADS[workload](Setting(device, reference=mode == REFERENCE, layers=int(layers or 0)))
        self.input = self.case.new_input()
        torch.cuda.empty_cache()
        self.function: Callable[..., Any] = self.case.model
        torch.set_grad_enabled(self.case.trains)
        if mode == REFERENCE:
            torch.backends.cudnn.allow_tf32 = False
        elif mode in STOCK:
            self.function = self.case.compile(self.case.model, mode=mode)
        elif mode == "cpp_wrapper":
            self.function = self.case.compile(self.case.model, options={"cpp_wrapper": True})
        elif mode != "eager":  # ours, with any options after it: inductor_ext:name=value
            options = dict(pair.split("=") for pair in mode.split(":")[1:])
            self.function = self.case.compile(self.case.model, backend=OURS, options={"strict": True, **options})

    def _call(self, x: torch.Tensor) -> torch.Tensor:
        if not self.case.trains:
            return self.function(x)
        self.case.model.zero_grad()
        loss = self.function(x)
        loss.backward()
        return loss.detach()

    def _timed(self, x: torch.Tensor, keep: Callable[[Any], None] = lambda _: None) -> float:
        start = time.perf_counter()
        result = self._call(x)
        if self.gpu:
            torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        keep(result)
        return elapsed

    def ready(self) -> None:
        """The device is open, as it is wherever a model has been loaded."""
        if self.gpu:
            torch.cuda.synchronize()

    def first_call(self) -> float:
        self.ready()
        return self._timed(self.input)

    def start(self) -> dict[str, float]:
        """The first call, the backend's part of it, and the time until replay has begun."""
        first = self.first_call()
        backend = sum(torch._dynamo.utils.compilation_time_metrics["OutputGraph.call_user_compiler"])
        return {"first": first, "backend": backend, "steady": first + sum(self._timed(self.input) for _ in range(2))}

    def precompile(self, path: str) -> None:
        from torch._dynamo.guards import CheckFunctionManager

        def storable(guards: Any) -> list[bool]:
            others = set(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
            return [not (each.is_global or others & {each.guard_type, *each.derived_guard_types}) for each in guards]

        with torch._dynamo.config.patch(enable_aot_compile=True):
            function = torch.compile(_call, backend=OURS, fullgraph=True, options={"guard_filter_fn": storable})
            function.aot_compile(((self._whole(), self.input), {})).save_compiled_function(path)

    def _whole(self) -> torch.nn.Module:
        """GPT-2 warns of its default loss, which would break the graph."""
        for module in self.case.model.modules():
            if hasattr(module, "loss_type"):
                module.loss_type = "ForCausalLM"
        return self.case.model

    def start_precompiled(self, path: str) -> dict[str, float]:
        model, start = self._whole(), time.perf_counter()
        with open(path, "rb") as file:
            self.function = functools.partial(torch.compiler.load_compiled_function(file), model)
        return {"first": time.perf_counter() - start + self._timed(self.input)}

    def warm_up(self) -> None:
        if self.case.traced:
            shape, axes = self.case.traced
            layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
            first = self.input.new_ones(shape).contiguous(memory_format=layout)
            torch._dynamo.mark_dynamic(first, axes)
            self._timed(first)
        gc.collect()
        if self.gpu:
            torch.cuda.empty_cache()
        for _ in range(5):
            self._timed(self.input)
        torch.cuda.empty_cache()

    def values(self) -> dict[str, Any]:
        """Evenly spaced elements of the output and of each gradient."""
        found = {"error": _sample(self._call(self.input), 1 << 20).numpy()}
        if self.case.trains:
            found["gradient_error"] = torch.cat(
                [_sample(p.grad, 1 << 14) for p in self.case.model.parameters()]
            ).numpy()
        return found

    def _median(self, seconds: float, call: Callable[[], float]) -> float:
        deadline = time.perf_counter() + seconds
        times = [call() for _ in range(3)]
        while time.perf_counter() < deadline:
            times.append(call())
        return statistics.median(times)

    def steady(self, seconds: float) -> float:
        return self._median(seconds, lambda: self._timed(self.input))

    def host(self) -> float:
        """How long a call takes to return, with the GPU idle before it."""

        def call() -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            self._call(self.input)
            return time.perf_counter() - start

        return self._median(0.05, call)

    def rotating(self, seconds: float) -> dict[str, Any]:
        """Rotates through live inputs and keeps the latest outputs, as a server does."""
        import inductor_ext

        inputs = itertools.cycle([self.case.new_input() for _ in range(ROTATION)])
        kept: collections.deque[Any] = collections.deque(maxlen=ROTATION)
        for _ in range(2 * ROTATION):
            self._timed(next(inputs), kept.append)
        before = inductor_ext.counters()
        rotating, fixed = [], []
        for _ in range(5):
            rotating.append(self._median(seconds / 5, lambda: self._timed(next(inputs), kept.append)))
            fixed.append(self.steady(seconds / 5))
        ratio = statistics.median(a / b for a, b in zip(rotating, fixed, strict=True))
        return {"rotating_ratio": ratio, "rotating_counters": dict(inductor_ext.counters() - before)}

    def kernels(self) -> list[tuple[str, int, float]]:
        """Each kernel's name, launches and total microseconds in one call, the costliest first."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            self._timed(self.input)
        events = [each for each in profile.key_averages() if each.device_type == torch.autograd.DeviceType.CUDA]
        return sorted(((each.key, each.count, each.device_time_total) for each in events), key=lambda row: -row[2])

    def memory(self) -> dict[str, int]:
        """The peak of torch's allocator over steady calls, and what it holds now."""
        self.case.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            self._timed(self.input)
        return {
            "allocated_peak": torch.cuda.max_memory_allocated(),
            "reserved_peak": torch.cuda.max_memory_reserved(),
            "reserved_current": torch.cuda.memory_reserved(),
        }


def serve(connection: Connection, cache: str, *arguments: str) -> None:
    os.makedirs(cache, exist_ok=True)
    # Stock keeps its precompiled headers in the temporary folder.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=os.path.join(cache, "triton"), TMPDIR=cache)
    tempfile.tempdir = None
    worker = None
    for method, args in iter(connection.recv, None):
        try:
            if method == "open_device":
                connection.send((torch.zeros(1, device="cuda").item(), None))
                continue
            worker = worker or Worker(*arguments)
            connection.send((getattr(worker, method)(*args), None))
        except Exception:
            connection.send((None, traceback.format_exc()))
