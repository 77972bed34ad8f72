"""Shortens the wait that Dynamo's tracing adds before the backend is called."""

import contextlib
import gc
from collections.abc import Iterator

from torch._dynamo import callback

from . import host, store, workers


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """A full collection walks all that torch and the model have imported, and a compile would set off several."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 100_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def install() -> None:
    """Lasts until `torch.compiler.reset`."""
    tracing = contextlib.ExitStack()

    def start(_: object) -> None:
        tracing.enter_context(uncollected())
        store.unpack_parcels(workers.cache())  # which may hold the adapter
        host.prepare(gpu=False)

    callback.on_compile_start(start)
    callback.on_compile_end(lambda _: tracing.close())
