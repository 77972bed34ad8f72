"""Results as a table and as a plot."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from .runner import Row
from .worker import OURS

_ERRORS = ("error", "gradient_error")
_ROUNDING = 1e-5  # in float32, where eager is the reference itself
_MEANINGLESS = 0.2
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("µs", lambda value: f"{value * 1e6:.1f}"),
    "host_seconds": ("host µs", lambda value: f"{value * 1e6:.0f}"),
    "tokens_per_second": ("tokens/s", "{:.0f}".format),
    "speedup": ("vs best other", "{:.2f}x".format),
    "rotating_ratio": ("rotating", "{:.3f}x".format),
    "peak_bytes": ("peak MB", lambda value: f"{value / 2**20:.0f}"),
    "launches": ("launches", str),
    "error": ("error", "{:.1e}".format),
    "gradient_error": ("grad error", "{:.1e}".format),
    "failure": ("failure", lambda text: text.strip().splitlines()[-1][:60]),
}


def _rivals(row: Row, rows: Sequence[Row]) -> list[Row]:
    return [each for each in rows if each["workload"] == row["workload"] and not each["mode"].startswith(OURS)]


def add_speedups(rows: Sequence[Row]) -> None:
    """Each of our rows against the fastest of eager and stock."""
    for row in rows:
        times = [each["seconds"] for each in _rivals(row, rows) if "seconds" in each]
        if row["mode"].startswith(OURS) and "seconds" in row and times:
            row["speedup"] = min(times) / row["seconds"]


def check_errors(rows: Sequence[Row]) -> None:
    """Fails each of our rows that is further from the float32 reference than 1.5 times the worst of the others."""
    for row, key in itertools.product((each for each in rows if each["mode"].startswith(OURS)), _ERRORS):
        others = [each[key] for each in _rivals(row, rows) if key in each]
        if others and not min(others) < _MEANINGLESS:
            row.setdefault("failure", f"the others' {key} is {min(others):.1e}, so this workload checks nothing")
        elif key in row and others and not row[key] <= max(1.5 * max(others), _ROUNDING):
            row.setdefault("failure", f"its {key} is {row[key]:.1e}, and the others' at most {max(others):.1e}")


def table(rows: Sequence[Row], title: str) -> Table:
    columns = {key: column for key, column in _COLUMNS.items() if any(row.get(key) is not None for row in rows)}
    result = Table("workload", "mode", title=title, box=None)
    for heading, _ in columns.values():
        result.add_column(heading, justify="right")
    for row in rows:
        cells = ("" if row.get(key) is None else show(row[key]) for key, (_, show) in columns.items())
        result.add_row(row["workload"], row["mode"], *cells, style="bold" if row["mode"] == OURS else None)
    return result


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    times = {(row["workload"], row["mode"]): row["seconds"] for row in rows if "seconds" in row}
    workloads, modes = (list(dict.fromkeys(key[part] for key in times)) for part in (0, 1))
    figure = Figure(figsize=(max(5, 1.25 * len(workloads)), 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(modes)
    for index, mode in enumerate(modes):
        places, speeds = [], []
        for place, name in enumerate(workloads):
            others = [time for (each, rival), time in times.items() if each == name and not rival.startswith(OURS)]
            if (name, mode) in times and others:
                places.append(place + (index - (len(modes) - 1) / 2) * width)
                speeds.append(min(others) / times[name, mode])
        bars = axes.bar(
            places, speeds, width, label=mode, color="#d9480f" if mode == OURS else str(0.85 - 0.6 * index / len(modes))
        )
        if mode == OURS:
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(workloads)), workloads, fontsize=8)
    axes.set(ylabel="speed / best of eager and stock", title=title)
    axes.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=130)
