import argparse
import json
import platform
import sys
import tempfile
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from . import report
from .runner import Row, Runner
from .worker import OURS, STOCK
from .workloads import GROUPS, WORKLOADS


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Times this backend beside eager and stock.")
    parser.add_argument(
        "workloads", nargs="*", default=["latency", "throughput"], help=", ".join([*GROUPS, *WORKLOADS])
    )
    parser.add_argument(
        "--modes", type=_names, default=["eager", *STOCK, OURS], help=f"ours takes options: {OURS}:name=value"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each mode is timed")
    parser.add_argument("--side-by-side", type=int, default=1, metavar="N", help="compile N workloads at once")
    parser.add_argument("--stock-caches", type=Path, metavar="FOLDER", help="keeps max-autotune's choices between runs")
    parser.add_argument("--output", type=Path, default=Path("results/benchmarks"), help="gets .json and .png added")
    arguments = parser.parse_args()
    chosen = [name.lower() for text in arguments.workloads for name in _names(text)]
    arguments.workloads = list(dict.fromkeys(name for each in chosen for name in GROUPS.get(each, [each])))
    unknown = [name for name in arguments.workloads if name not in WORKLOADS]
    unknown += [mode for mode in arguments.modes if mode.split(":")[0] not in ("eager", *STOCK, OURS)]
    if unknown:
        parser.error(f"unknown workload or mode: {', '.join(unknown)}")
    return arguments


def main() -> int:
    arguments = _arguments()
    machine = torch.cuda.get_device_name() if arguments.device == "cuda" else f"{platform.machine()} CPU"
    title = f"{machine}, torch {torch.__version__}"
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Progress(console=Console(stderr=True), transient=True) as progress,
    ):
        task = progress.add_task("starting", total=len(arguments.workloads))
        runner = Runner(
            arguments.modes,
            arguments.device,
            Path(folder),
            arguments.seconds,
            lambda text: progress.update(task, description=text),
            arguments.stock_caches and arguments.stock_caches.resolve(),
        )
        count = max(arguments.side_by_side, 1)
        for first in range(0, len(arguments.workloads), count):
            batch = arguments.workloads[first : first + count]
            rows += runner.run(batch)
            report.add_speedups(rows)
            report.check_errors(rows)
            Path(f"{arguments.output}.json").write_text(json.dumps({"machine": title, "rows": rows}, indent=1))
            progress.advance(task, len(batch))
    Console(width=None if sys.stdout.isatty() else 160).print(report.table(rows, title))
    if any("seconds" in row for row in rows):
        report.plot(rows, title, Path(f"{arguments.output}.png"))
    failures = [row for row in rows if "failure" in row]
    for row in failures:
        print(f"{row['workload']}, {row['mode']}:\n{row['failure'][-2000:]}", file=sys.stderr)
    if not failures and OURS in arguments.modes and len(arguments.modes) > 1:
        print(f"Checked: {OURS} is as close to the float32 reference as the other modes are.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
