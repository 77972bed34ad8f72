"""The errors that users see."""

import difflib
import enum
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class OptionError(ValueError):
    """An option's name or value is not understood."""


class OverrideError(RuntimeError):
    """An override cannot be registered, or does not do what the op that it replaces does."""


class PackageError(RuntimeError):
    """A package cannot be built from this model, or cannot be loaded here."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def require_triton(user: str) -> Path:
    """Triton's folder, found without importing it."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise ImportError(f"inductor_ext needs the package 'triton' for {user}: pip install triton", name="triton")
    return Path(spec.origin).parent


class FallbackReason(enum.Enum):
    STEP = "step"  # something in Inductor's schedule that a Program has no step for
    OP = "op"  # a call that does not go through torch's dispatcher
    VALUE = "value"  # an input, argument or output of a type that a Program cannot hold
    EXPRESSION = "expression"
    KERNEL = "kernel"
    DEVICE = "device"
    NO_COMPILER = "no_compiler"


class Fallback(NamedTuple):
    """Why a graph runs on Inductor's stock wrapper."""

    reason: FallbackReason
    detail: str
    source: str = ""  # the user's line, if one is to blame

    def __str__(self) -> str:
        return f"{self.detail} [{self.reason.value}]" + (f", at {self.source}" if self.source else "")


class FallbackError(RuntimeError):
    """A graph needs the stock wrapper. It reaches the user only under `strict`."""

    def __init__(self, reason: FallbackReason, detail: str, source: str = "") -> None:
        super().__init__(reason, detail, source)
        self.fallback = Fallback(reason, detail, source)

    def __str__(self) -> str:
        return f"inductor_ext cannot run this graph on its own wrapper: {self.fallback}"
