"""What the backend has done in this process."""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator

from .errors import Fallback, FallbackReason

log = logging.getLogger(__name__)

_fallbacks: collections.deque[Fallback] = collections.deque(maxlen=1000)
_compiles: collections.Counter[str] = collections.Counter()
_uncounted: collections.Counter[str] = collections.Counter()
counter_sources: list[Callable[[], dict[str, int]]] = []


def note_fallback(reason: str, detail: str, source: str) -> None:
    fallback = Fallback(FallbackReason(reason), detail, source)
    if fallback.reason is not FallbackReason.NO_COMPILER or fallback not in _fallbacks:
        log.warning("inductor_ext runs a graph on the stock wrapper: %s", fallback)
    _fallbacks.append(fallback)


def note_compile(kind: str, seconds: float) -> None:
    _compiles.update({kind: 1, "backend_microseconds": round(seconds * 1e6)})


def fallbacks() -> list[Fallback]:
    """The latest graphs that were left to the stock wrapper, oldest first."""
    return list(_fallbacks)


def counters() -> collections.Counter[str]:
    """Running totals over all compiled graphs. Subtract two readings to see what happened between them."""
    native = {name: value - _uncounted[name] for read in counter_sources for name, value in read().items()}
    return collections.Counter({**_compiles, **native})


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For the backend's own trial runs."""
    before = counters()
    try:
        yield
    finally:
        _uncounted.update(counters() - before)
