"""What the package costs when it has nothing to do: `python -m benchmarks.overheads`."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import inductor_ext
from inductor_ext.overrides import registry

from . import startup
from .worker import OURS
from .workloads import WORKLOADS, Setting

COUNT, ROUNDS = 1000, 7
_IMPORT = "import time, torch; t = time.perf_counter(); import inductor_ext; print(time.perf_counter() - t)"


def import_seconds() -> float:
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(ROUNDS))


def _register() -> None:
    """Spread over fifty ops that the models lack."""
    names = sorted(name for name in registry.op_names() if name.startswith(("aten::special_", "aten::fft_")))[:50]
    for index in range(COUNT):
        inductor_ext.override(names[index % len(names)], name=f"idle{index}")(lambda *args, **kwargs: None)


def _timed(function: Any, *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def _round(workload: str, registered: bool, calls: int) -> tuple[float, float]:
    """The first call with torch's graph caches off, and a steady call. Kernels' binaries stay cached."""
    case = WORKLOADS[workload](Setting("cpu"))
    x = case.new_input()
    for each in inductor_ext.overrides.registered():
        inductor_ext.overrides.remove(each.name)
    if registered:
        _register()
    torch.compiler.reset()
    fast = torch.compile(case.model, backend="inductor_ext", options={"fx_graph_cache": False})
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        return _timed(fast, x), statistics.median(_timed(fast, x) for _ in range(calls))


def _compare(workload: str, part: int, calls: int) -> list[float]:
    _round(workload, False, 1)
    rounds = [[_round(workload, registered, calls)[part] for registered in (False, True)] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    print(f"import after torch: {import_seconds() * 1e3:.1f} ms")
    without, with_them = _compare("bert_b1", 0, 1)
    with tempfile.TemporaryDirectory() as folder:
        cold = startup.first_call("bert_b1", OURS, "cpu", Path(folder), seeded=True)["first"]
    added = with_them - without
    print(f"{COUNT} idle overrides add {added * 1e3:.0f} ms to compiling one BERT layer:", end=" ")
    print(f"{added / cold:.1%} of a cold {cold:.1f} s, {added / without:.1%} of {without:.2f} s with kernels cached")
    without, with_them = _compare("tiny_mlp", 1, 5000)
    print(f"{COUNT} idle overrides, calling tiny_mlp: {without * 1e6:.1f} µs without, {with_them * 1e6:.1f} µs with")


if __name__ == "__main__":
    main()
