"""Times first calls, each in a new process: `python -m benchmarks.startup`."""

import argparse
import concurrent.futures
import contextlib
import json
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from .runner import Process, Row, seed
from .worker import OURS

REPEATING = ("bert_b1", "vit_b1", "llama_decode", "gpt2_train")
# A trial is a mode, and the starts that follow one another in one cache folder.
COLD_AND_WARM = [("default", "cold", "warm"), (OURS, "cold", "warm", "precompiled"), (OURS, "first ever")]
TRIALS = {
    "cuda": {
        "bert_b1": [("cpp_wrapper", "cold"), *COLD_AND_WARM],
        **dict.fromkeys(REPEATING[:0:-1], COLD_AND_WARM),
        **{name: [("reduce-overhead", "cold"), (OURS, "cold")] for name in ("resnet50_b1", "mlp")},
        "bert_b1@120": [(OURS, "cold")],
    },
    "cpu": {"bert_b1@12": COLD_AND_WARM},
}


def _ask(workload: str, mode: str, device: str, cache: Path, turn: Any, *request: Any) -> Row:
    """A process builds its model before it takes its `turn`."""
    process = Process(workload, mode, device, cache)
    try:
        process.ask("ready")
        with turn:
            return {**(process.ask(*request) or {}), **process.row}
    finally:
        process.stop()


def first_call(workload: str, mode: str, device: str, cache: Path, seeded: bool, turn: Any = None) -> Row:
    if seeded:
        seed(cache, device)
    return _ask(workload, mode, device, cache, turn or contextlib.nullcontext(), "start")


def _trial(workload: str, mode: str, starts: list[str], device: str, turn: Any) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cache, artifact = Path(folder, "cache"), str(Path(folder, "precompiled"))
        for start in starts:
            if start == "precompiled":
                row = _ask(workload, mode, device, cache, turn, "precompile", artifact)
                if "failure" not in row:
                    row = _ask(workload, mode, device, Path(folder, "empty"), turn, "start_precompiled", artifact)
            else:
                row = first_call(workload, mode, device, cache, mode == OURS and start == "cold", turn)
            rows.append({**row, "start": start})
            print(rows[-1], file=sys.stderr)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description="Times first calls beside stock's.")
    parser.add_argument("workloads", nargs="*", help="some of the usual ones, or others; bert_b1@120 has 120 layers")
    parser.add_argument("--device", choices=list(TRIALS), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--starts", nargs="+", help="only these, of: cold, warm, precompiled, 'first ever'")
    parser.add_argument("--ours", action="store_true", help="leave stock out")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="time N processes at once")
    parser.add_argument("--output", type=Path, default=Path("results/startup.json"))
    arguments = parser.parse_args()
    usual, turn = TRIALS[arguments.device], threading.Semaphore(arguments.at_once)
    trials = [
        (name, mode, [each for each in starts if each in (arguments.starts or starts)])
        for name in arguments.workloads or usual
        for mode, *starts in usual.get(name, COLD_AND_WARM)
        if mode == OURS or not arguments.ours
    ]
    # On a GPU machine there are cores to spare for the processes that are getting ready.
    with concurrent.futures.ThreadPoolExecutor(arguments.at_once + 3 * (arguments.device == "cuda")) as threads:
        rows = [
            row for each in threads.map(lambda trial: _trial(*trial, arguments.device, turn), trials) for row in each
        ]
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(rows, indent=1))
    machine = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    columns = {"first": "first call", "backend": "in the backend", "steady": "three calls"}
    table = Table(
        "workload", "mode", "start", *columns.values(), title=f"Seconds: {machine}, torch {torch.__version__}"
    )
    for row in rows:
        cells = (f"{row[key]:.2f}" if key in row else "failed" * ("failure" in row) for key in columns)
        table.add_row(row["workload"], row["mode"], row["start"], *cells)
    Console(width=None if sys.stdout.isatty() else 120).print(table)
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
