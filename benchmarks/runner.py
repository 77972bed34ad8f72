"""Compiles side by side, and measures one process at a time."""

import concurrent.futures
import contextlib
import multiprocessing
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import worker
from .workloads import GENERATE, NEW_TOKENS, THROUGHPUT, TRAINING

ROUNDS = 5  # modes take turns, so that a slow spell of the machine falls on all of them
Row = dict[str, Any]


def seed(cache: Path, device: str) -> None:
    """Puts in an empty cache the adapter and the runtime, which a machine builds once."""
    from inductor_ext.inductor import host

    (cache / "inductor_ext").mkdir(mode=0o700, parents=True)
    for library in host.shared_libraries(gpu=device == "cuda"):
        shutil.copy(library, cache / "inductor_ext")


class Process:
    def __init__(self, workload: str, mode: str, device: str, cache: Path) -> None:
        self.row: Row = {"workload": workload, "mode": mode}
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=worker.serve, args=(theirs, str(cache), workload, mode, device))
        self.process.start()
        theirs.close()

    def ask(self, method: str, *args: Any) -> Any:
        """None once the process has failed, which its row then says."""
        if "failure" in self.row:
            return None
        try:
            self.connection.send((method, args))
            result, failure = self.connection.recv()
        except (EOFError, OSError):
            result, failure = None, f"the process died in {method}"
        if failure:
            self.row["failure"] = failure
        return result

    def stop(self) -> None:
        self.process.terminate()
        self.process.join()

    def stop_and_weigh(self) -> int:
        """The device memory that the process held, in torch's allocator or not."""
        before = torch.cuda.mem_get_info()[0]
        self.stop()
        deadline = time.perf_counter() + 2
        while torch.cuda.mem_get_info()[0] <= before and time.perf_counter() < deadline:
            time.sleep(0.02)
        time.sleep(0.1)
        return torch.cuda.mem_get_info()[0] - before


class Runner:
    def __init__(
        self,
        modes: Sequence[str],
        device: str,
        folder: Path,
        seconds: float,
        report: Callable[[str], None],
        stock_caches: Path | None = None,
    ) -> None:
        self.modes, self.device, self.folder, self.seconds, self.report = modes, device, folder, seconds, report
        self.stock_caches = stock_caches or folder
        self.context_bytes: int | None = None

    @contextlib.contextmanager
    def _start(self, workload: str, mode: str) -> Iterator[Process]:
        cache = self.stock_caches / f"{workload}-{mode}"
        if mode.startswith(worker.OURS):
            cache = self.folder / f"{workload}-{self.modes.index(mode)}"
            seed(cache, self.device)
        process = Process(workload, mode, self.device, cache)
        try:
            yield process
        finally:
            process.stop()

    def run(self, workloads: Sequence[str]) -> list[Row]:
        with contextlib.ExitStack() as stack:
            bare = (
                stack.enter_context(self._start("", "bare"))
                if self.device == "cuda" and not self.context_bytes
                else None
            )
            references = {name: stack.enter_context(self._start(name, worker.REFERENCE)) for name in workloads}
            groups = {name: [stack.enter_context(self._start(name, mode)) for mode in self.modes] for name in workloads}
            everyone = [process for group in groups.values() for process in group]
            expected = {}

            def prepare(process: Process) -> None:
                name, mode = process.row["workload"], process.row["mode"]
                if mode == worker.REFERENCE:
                    expected[name] = process.ask("values")
                    return process.stop()
                self.report(f"compiling {name}, {mode}")
                process.ask("warm_up")

            with concurrent.futures.ThreadPoolExecutor(len(everyone) * 2 if self.device == "cuda" else 1) as threads:
                list(threads.map(prepare, [*references.values(), *everyone]))
            if bare:
                bare.ask("open_device")
                self.context_bytes = bare.stop_and_weigh()
            for name, group in groups.items():
                self.report(f"timing {name}")
                self._measure(group, expected[name] or {})
            return [process.row for process in everyone]

    def _measure(self, group: list[Process], expected: dict[str, Any]) -> None:
        rounds = [[process.ask("steady", self.seconds / ROUNDS) for process in group] for _ in range(ROUNDS)]
        for process, times in zip(group, zip(*rounds, strict=True), strict=True):
            row = process.row
            if None not in times:
                row["seconds"] = statistics.median(times)
                if row["workload"] in GENERATE:  # whose tokens part ways at the first rounding
                    row["tokens_per_second"] = NEW_TOKENS / row["seconds"]
                    continue
            for name, actual in (process.ask("values") or {}).items():
                if name in expected:
                    row[name] = float(np.linalg.norm(actual - expected[name]) / np.linalg.norm(expected[name]))
            if self.device == "cuda":
                row["host_seconds"] = process.ask("host")
                if row["mode"].startswith(worker.OURS) and row["workload"] not in THROUGHPUT | TRAINING | GENERATE:
                    row.update(process.ask("rotating", self.seconds) or {})
                self._weigh(process)

    def _weigh(self, process: Process) -> None:
        """The profiler takes device memory of its own, which is left out."""
        memory = process.ask("memory")
        before = torch.cuda.mem_get_info()[0]
        kernels = process.ask("kernels")
        profiler_bytes = before - torch.cuda.mem_get_info()[0]
        held = process.stop_and_weigh()
        if memory and kernels is not None:
            outside = held - profiler_bytes - memory["reserved_current"] - (self.context_bytes or 0)
            process.row.update(memory, outside=outside, peak_bytes=memory["reserved_peak"] + outside)
            process.row.update(launches=sum(count for _, count, _ in kernels), kernels=kernels)
