"""A `torch.compile` backend: `torch.compile(model, backend="inductor_ext")`.

Importing this package loads neither torch's compiler nor Triton, and starts no device.
"""

from .errors import FallbackError, FallbackReason, OptionError
from .options import config
from .status import counters, fallbacks

__all__ = ["FallbackError", "FallbackReason", "OptionError", "config", "counters", "fallbacks"]
