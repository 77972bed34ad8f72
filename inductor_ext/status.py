"""What the backend has done in this process."""

import collections
import logging
from collections.abc import Callable

from .errors import Fallback, FallbackReason

log = logging.getLogger(__name__)

_fallbacks: collections.deque[Fallback] = collections.deque(maxlen=1000)
counter_sources: list[Callable[[], dict[str, int]]] = []


def note_fallback(reason: str, detail: str, source: str) -> None:
    fallback = Fallback(FallbackReason(reason), detail, source)
    if fallback.reason is not FallbackReason.NO_COMPILER or fallback not in _fallbacks:
        log.warning("inductor_ext runs a graph on the stock wrapper: %s", fallback)
    _fallbacks.append(fallback)


def fallbacks() -> list[Fallback]:
    """The latest graphs that were left to the stock wrapper, oldest first."""
    return list(_fallbacks)


def counters() -> collections.Counter[str]:
    """Running totals over all compiled graphs. Subtract two readings to see what happened between them."""
    return collections.Counter({name: value for read in counter_sources for name, value in read().items()})
