"""`explain`: what the backend does with a function, and why."""

from collections.abc import Callable, Mapping
from typing import Any

from . import switches
from .report import Report


def explain(fn: Callable[..., Any], *, options: Mapping[str, Any] | None = None) -> Callable[..., Report]:
    """Returns a function that compiles `fn`, calls it once with the arguments given, and reports."""

    def run(*args: Any, **kwargs: Any) -> Report:
        import torch

        # The options travel with the report, so that explaining under many of them adds one entry to Dynamo's cache.
        report = Report(options=dict(options or {}))
        inner = getattr(fn, "_orig_mod", None) or getattr(fn, "_torchdynamo_orig_callable", fn)
        with switches.scoped(report=report):
            torch.compile(inner, backend="inductor_ext")(*args, **kwargs)
        return report

    return run
