"""Builds, loads and calls packages beside stock AOTInductor: `python -m benchmarks.packages`."""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

STOCK, OURS, COMPILED, STANDALONE, NO_GPU = "stock", "ours", "torch.compile", "standalone", "built with no GPU"
_state: dict[str, Any] = {}  # of a process that serves one row


def _enter(folder: str, kind: str, hide_gpu: bool) -> None:
    os.environ.update(
        TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder, **({"CUDA_VISIBLE_DEVICES": ""} if hide_gpu else {})
    )
    tempfile.tempdir = None
    torch.set_grad_enabled(False)
    _state.update(path=os.path.join(folder, "model.pt2"), example=os.path.join(folder, "example"), kind=kind)


def _case(workload: str, device: str) -> Any:
    from .workloads import WORKLOADS, Setting

    torch.manual_seed(0)
    setting = Setting("cpu", full_size=True) if _state["kind"] == NO_GPU else Setting(device)
    return WORKLOADS[workload](setting)


def _build(workload: str, device: str) -> dict[str, float]:
    import inductor_ext

    case, kind = _case(workload, device), _state["kind"]
    x = (
        torch.arange(128, device=device if kind != NO_GPU else "cpu")[None]
        if workload == "bert_b1"
        else case.new_input()
    )
    torch.save((x, case.model(x)), _state["example"])
    if kind == COMPILED:
        _state.update(model=torch.compile(case.model, backend="inductor_ext"), x=x)
        _state["model"](x)
        return {}
    program, start = torch.export.export(case.model, (x,)), time.perf_counter()
    if kind == STOCK:
        torch._inductor.aoti_compile_and_package(program, package_path=_state["path"])
    else:
        settings = {"standalone": kind == STANDALONE, "target": "sm_90" if kind == NO_GPU else None}
        inductor_ext.aoti_compile_and_package(program, package_path=_state["path"], **settings)
    return {"build s": time.perf_counter() - start}


def _load(device: str) -> dict[str, float]:
    """The device is opened within the time."""
    start = time.perf_counter()
    if _state["kind"] == STOCK:
        from torch._inductor import aoti_load_package
    else:
        from inductor_ext import aoti_load_package
    _state["model"] = aoti_load_package(_state["path"])
    seconds = time.perf_counter() - start
    _state["x"] = torch.load(_state["example"])[0].to(device)
    return {"load s": seconds}


def _error() -> float:
    actual, expected = _state["model"](_state["x"]).float().cpu(), torch.load(_state["example"])[1].float().cpu()
    return float((actual - expected).norm() / expected.norm())


def _calls(device: str) -> float:
    times, deadline = [], time.perf_counter() + 0.2
    while time.perf_counter() < deadline or len(times) < 5:
        start = time.perf_counter()
        _state["model"](_state["x"])
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _from_c(folder: Path, workload: str) -> dict[str, Any]:
    library = zipfile.ZipFile(folder / "model.pt2").extract("package/data/aotinductor/model/model.wrapper.so", folder)
    found: dict[str, Any] = {"ldd has libtorch": "libtorch" in subprocess.check_output(["ldd", library], text=True)}
    if workload == "bert_b1":
        from inductor_ext.wrappers import build

        source = Path(__file__).parent.parent / "examples/run_package.c"
        build.run_compiler(["-x", "c", "-O2", f"-I{build.INCLUDE}", source, "-o", folder / "run", "-ldl"])
        start = time.perf_counter()
        with subprocess.Popen([folder / "run", folder / "model.pt2", "128"], stdout=subprocess.PIPE) as process:
            first = float(process.stdout.readline())
            found["from C s"] = time.perf_counter() - start
        found["from C, error"] = abs(first - torch.load(folder / "example", "cpu")[1].flatten()[0].item())
    return found


class Row:
    def __init__(self, workload: str, kind: str, device: str, folder: Path) -> None:
        self.workload, self.kind, self.device, self.folder = workload, kind, device, folder
        self.found: dict[str, Any] = {"workload": workload, "kind": kind}
        self.process = self._start(hide_gpu=kind == NO_GPU)

    def _start(self, hide_gpu: bool = False) -> concurrent.futures.Executor:
        self.folder.mkdir(exist_ok=True)
        context = multiprocessing.get_context("spawn")
        return concurrent.futures.ProcessPoolExecutor(1, context, _enter, (str(self.folder), self.kind, hide_gpu))

    def ask(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if "failure" in self.found else self.process.submit(function, *args).result()
        except Exception as error:
            self.found["failure"] = f"{error!r}\n{str(error.__cause__)[-1500:]}"

    def build(self) -> None:
        self.found.update(self.ask(_build, self.workload, self.device) or {})
        if self.kind != COMPILED:
            self.process.shutdown(wait=False)
            self.process = self._start()
            self.ask(int)  # it has imported torch
        print(self.found, file=sys.stderr)

    def load(self) -> None:
        if self.kind != COMPILED:
            self.found.update(self.ask(_load, self.device) or {})
        self.found["from eager"] = self.ask(_error)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.packages", description="Times packages beside stock's.")
    parser.add_argument("workloads", nargs="*", default=["bert_b1", "resnet50_b1", "llama_decode"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ours", action="store_true", help="leave stock out")
    parser.add_argument("--output", type=Path, default=Path("results/packages.json"))
    arguments = parser.parse_args()
    is_gpu = arguments.device == "cuda"
    kinds = [*[STOCK] * (not arguments.ours), OURS, COMPILED, *[STANDALONE] * is_gpu]
    wanted = [(name, kind) for kind in kinds for name in arguments.workloads] + [
        (arguments.workloads[0], NO_GPU)
    ] * is_gpu
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        rows = [Row(*pair, arguments.device, Path(folder, str(index))) for index, pair in enumerate(wanted)]
        # On a GPU machine, stock's builds go on beside three others at a time.
        with concurrent.futures.ThreadPoolExecutor(3 + len(arguments.workloads) if is_gpu else 1) as threads:
            list(threads.map(Row.build, rows))
            list(threads.map(Row.load, [row for row in rows if row.kind == STOCK]))
        for row in rows:
            if row.kind != STOCK:
                row.load()
            if row.kind == STANDALONE and "failure" not in row.found:
                row.found.update(_from_c(row.folder, row.workload))
        rounds = [[row.ask(_calls, arguments.device) for row in rows] for _ in range(3)]
        for row, times in zip(rows, zip(*rounds, strict=True), strict=True):
            row.found.update({} if None in times else {"call µs": 1e6 * statistics.median(times)})
            row.process.shutdown(wait=False)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps([row.found for row in rows], indent=1))
    print(torch.cuda.get_device_name() if is_gpu else "CPU", "torch", torch.__version__)
    for row in sorted(rows, key=lambda row: row.workload):
        print(
            ", ".join(
                f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
                for key, value in row.found.items()
            )
        )
    return int(any("failure" in row.found for row in rows))


if __name__ == "__main__":
    sys.exit(main())
