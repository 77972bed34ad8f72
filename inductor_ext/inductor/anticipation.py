"""Shortens the wait that Dynamo's tracing adds before the backend is called."""

import contextlib
import gc
from collections.abc import Iterator

from torch._dynamo import callback

from . import host, store, workers

until_compiled = contextlib.ExitStack()  # closed when Dynamo has done with a frame


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """A full collection walks all that torch and the model have imported, and a compile would set off several."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 100_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _start(_: object) -> None:
    until_compiled.enter_context(uncollected())
    store.unpack_parcels(workers.cache())  # which may hold the adapter
    host.prepare(gpu=False)


def install() -> None:
    """Lasts until `torch.compiler.reset`."""
    if _start not in callback.callback_handler.start_callbacks:
        callback.on_compile_start(_start)
        callback.on_compile_end(lambda _: until_compiled.close())
