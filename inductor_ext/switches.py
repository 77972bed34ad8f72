"""What a compiled function looks at on each call, to learn that it may be out of date."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

_ticks = itertools.count(1)
epoch = 0  # changes with every process-wide option, switch or override


def changed() -> None:
    global epoch
    epoch = next(_ticks)


@dataclasses.dataclass(frozen=True)
class Scope:
    """The switches that hold inside a `with`, for the thread or task that entered it."""

    disabled: frozenset[str] = frozenset()
    all_disabled: bool = False
    unconditional_masked: bool = False
    report: Any = None  # the Report that `explain` is filling


scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("scope", default=Scope())  # noqa: B039


@contextlib.contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    token = scope.set(dataclasses.replace(scope.get(), **changes))
    try:
        yield
    finally:
        scope.reset(token)
