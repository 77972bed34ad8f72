"""Shows on a terminal what a long compile is doing."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS = 3.0
_stage: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("stage", default=None)


def _show(stage: list[str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    spinner, console = Spinner("dots"), Console(stderr=True, markup=False)
    with Live(spinner, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        while not done.is_set():
            spinner.update(text=f"inductor_ext: {stage[0]}, {time.monotonic() - start:.0f} s")
            live.refresh()
            done.wait(0.2)


@contextlib.contextmanager
def shown(stage: str) -> Iterator[None]:
    if _stage.get() or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    done, token = threading.Event(), _stage.set([stage])
    thread = threading.Thread(target=_show, args=(_stage.get(), done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        _stage.reset(token)
        done.set()
        thread.join()


def now(stage: str) -> None:
    if current := _stage.get():
        current[0] = stage
